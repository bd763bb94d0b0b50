"""The prior of TREMBA, AutoZOOM and AdvFlow: an encoder and a decoder, as ONNX graphs."""

import hashlib
from dataclasses import dataclass, field
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.external_data_helper import uses_external_data

from fissure.engine.core.arrays import Shape
from fissure.engine.core.prior_files import get_shipped_prior_path, open_prior, write_prior

KINDS = ("tremba", "autozoom", "advflow")
SHIPPED_DATASET_BY_SHAPE: dict[Shape, str] = {
    (1, 28, 28): "mnist",
    (3, 32, 32): "cifar10",
    (3, 224, 224): "imagenet",
}
_MAX_BYTES = 2**29
_GRAPH_NAMES = ("encoder", "decoder", "decoder_gradient")

_TensorShapes = dict[str, tuple[int, ...]]
"""The inputs or outputs of a graph: each tensor's shape without the batch axis, by name."""


@dataclass(frozen=True)
class Generator:
    """The graphs are float32 with a dynamic batch. Conditional graphs also take `target`, int64 [N]."""

    kind: str
    shape: Shape
    latent_shape: Shape
    targets: tuple[int, ...]
    """Empty for an untargeted generator. With several targets, the generator is class-conditional."""
    eps: float
    """The eps that a TREMBA generator was trained for; 0 for the other kinds."""
    provenance: dict[str, Any]
    encoder: bytes = field(repr=False)
    """Maps `pixels` to `latent`."""
    decoder: bytes = field(repr=False)
    """Maps `latent` to `output`. TREMBA's output is in [-1, 1] up to rounding, in units of eps.

    AutoZOOM's is an image minus 0.5, unbounded, and exactly 0 for a latent of 0.
    AdvFlow's decoder is the inverse of its encoder.
    """
    decoder_gradient: bytes | None = field(default=None, repr=False)
    """TREMBA only: `latent` and `weights` (dLoss/dOutput) to `output` and `gradient` (dLoss/dLatent)."""

    @property
    def is_conditional(self) -> bool:
        return len(self.targets) > 1

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.encoder + self.decoder).hexdigest()

    def save(self, path: Path) -> None:
        header = {name: value for name, value in vars(self).items() if name not in _GRAPH_NAMES}
        graphs = {name: np.frombuffer(getattr(self, name), np.uint8) for name in self._get_signatures()}
        write_prior(path, header, **graphs)

    @classmethod
    def load(cls, source: str | Traversable) -> Generator:
        """Load a file written by `fissure prepare tremba`, `autozoom` or `advflow`."""
        path = Path(source) if isinstance(source, str) else source
        error_prefix = f"Cannot read the generator {source}"
        hint = "Give a file from `fissure prepare tremba`, `autozoom` or `advflow`."
        with open_prior(path, KINDS, _MAX_BYTES, error_prefix, hint) as (header, arrays):
            generator = cls(
                header["kind"],
                _parse_shape(header["shape"]),
                _parse_shape(header["latent_shape"]),
                tuple(map(int, header["targets"])),
                float(header["eps"]),
                dict(header["provenance"]),
                arrays["encoder"].tobytes(),
                arrays["decoder"].tobytes(),
                arrays["decoder_gradient"].tobytes() if header["kind"] == "tremba" else None,
            )
            for name, signature in generator._get_signatures().items():
                _check_graph(name, getattr(generator, name), signature)
            return generator

    @classmethod
    def load_shipped(cls, shape: Shape) -> Generator | None:
        """Load the shipped untargeted TREMBA generator for `shape`. Return None if there is none."""
        return (
            cls.load(get_shipped_prior_path(f"tremba-{SHIPPED_DATASET_BY_SHAPE[shape]}"))
            if shape in SHIPPED_DATASET_BY_SHAPE
            else None
        )

    def _get_signatures(self) -> dict[str, tuple[_TensorShapes, _TensorShapes]]:
        """Return the expected input and output shapes of each graph, by graph name."""
        target: _TensorShapes = {"target": ()} if self.is_conditional else {}
        latent: _TensorShapes = {"latent": self.latent_shape}
        output: _TensorShapes = {"output": self.shape}
        signatures = {
            "encoder": ({"pixels": self.shape} | target, latent),
            "decoder": (latent | target, output),
        }
        if self.kind == "tremba":
            inputs = latent | target | {"weights": self.shape}
            signatures["decoder_gradient"] = (inputs, output | {"gradient": self.latent_shape})
        return signatures


def _parse_shape(dimensions: list[int]) -> Shape:
    channel_count, height, width = map(int, dimensions)
    return channel_count, height, width


def _check_graph(name: str, serialized_graph: bytes, signature: tuple[_TensorShapes, _TensorShapes]) -> None:
    try:
        onnx.checker.check_model(serialized_graph)
    except ValueError, onnx.checker.ValidationError:
        raise ValueError(f"its {name} is not a valid ONNX graph") from None
    graph = onnx.load_model_from_string(serialized_graph).graph
    if any(map(uses_external_data, graph.initializer)):
        raise ValueError(f"its {name} refers to external data files")
    actual_signature = tuple(
        {
            tensor.name: tuple(axis.dim_value for axis in tensor.type.tensor_type.shape.dim[1:])
            for tensor in tensors
        }
        for tensors in (graph.input, graph.output)
    )
    if actual_signature != signature:
        raise ValueError(
            f"its {name} maps {actual_signature[0]} to {actual_signature[1]}, not {signature[0]} to "
            f"{signature[1]}"
        )
