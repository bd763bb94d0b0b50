"""`export`: convert any supported source to an ONNX file that embeds its setup."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import onnx

from fissure.engine.core.arrays import Shape
from fissure.engine.core.errors import InputError, require_extra
from fissure.engine.model_setup import METADATA_KEY, Setup
from fissure.exporters.graph.agreement import create_probe_pixels, open_session
from fissure.exporters.graph.error_handling import suppress_output
from fissure.exporters.graph.onnx_files import stage_output, strip_metadata
from fissure.exporters.loaders.candidate import Candidate, create_converted_candidate, create_torch_candidate
from fissure.exporters.loaders.frameworks import convert_model, is_torch, locate_source
from fissure.exporters.loaders.isolation import convert_in_subprocess, needs_subprocess


@dataclass(frozen=True)
class Exported:
    shape: Shape
    classes: int
    setup: Setup
    """The setup stored in the file's metadata."""
    error: float
    """Maximum relative error against the source's outputs or, for a surrogate, its gradient."""


def export(
    source: object,
    out: str | Path,
    setup: Setup = Setup(),
    weights: Path | None = None,
    gradient: bool = False,
    python: Path | None = None,
    prompts: Sequence[str] = (),
) -> Exported:
    """Write `source` to `out`, after checking that onnxruntime reproduces the source's outputs.

    `source` is a `fissure export` source, a torch module, a Keras model, a scikit-learn classifier or a
    JAX function. `setup` overrides the source's configuration. `python` is the converter's interpreter.
    `prompts` are the templates of a zero-shot classifier, with `{}` for the class name.
    """
    out = Path(out)
    if out.suffix != ".onnx" or out.is_dir():
        raise InputError(f"--out must name an .onnx file, got {out}.")
    if prompts and (gradient or not (isinstance(source, str) and source.startswith("hf:"))):
        raise InputError("--prompt needs hf:NAME of a CLIP-style model, and does not support --gradient.")
    with suppress_output():
        source = locate_source(source, call_factories=python is None)
        if gradient:
            if python or not is_torch(source):
                raise InputError("--gradient needs timm:NAME, hf:NAME, torchvision:NAME or a torch module.")
            return _export_gradient(source, out, setup, weights)
        with _open_candidate(source, setup, weights, python, prompts) as candidate:
            with _stage_with_metadata(
                candidate.graph, candidate.setup, candidate.classes, out
            ) as staged_path:
                error = candidate.check_outputs(open_session(staged_path))
            return Exported(candidate.shape, candidate.classes, candidate.setup, error)


@contextmanager
def _open_candidate(
    source: object, setup: Setup, weights: Path | None, python: Path | None, prompts: Sequence[str]
) -> Iterator[Candidate]:
    if is_torch(source):
        if python:
            raise InputError(
                "--python applies only to TensorFlow, Keras and JAX models, not to torch models."
            )
        yield create_torch_candidate(source, setup, weights, prompts)
    elif weights:
        raise InputError("--weights applies only to timm:NAME, torchvision:NAME and torch modules.")
    elif python or needs_subprocess(source):
        with convert_in_subprocess(source, setup, python) as converted:
            yield create_converted_candidate(converted, setup)
    else:
        yield create_converted_candidate(convert_model(source, setup), setup)


def _export_gradient(source: object, output_path: Path, setup: Setup, weights: Path | None) -> Exported:
    with require_extra("torch"):
        import torch

        from fissure.exporters.gradient import check_gradient, trace_gradient
        from fissure.exporters.loaders.torch_model import load_torch

    model = load_torch(source, setup, weights)
    pixels = [torch.from_numpy(create_probe_pixels(5, model.shape))]
    graph = trace_gradient(model.module, pixels, ["pixels"], "logits")
    class_count = graph.graph.output[0].type.tensor_type.shape.dim[1].dim_value
    with _stage_with_metadata(graph, model.setup, class_count, output_path) as staged_path:
        error = check_gradient(open_session(staged_path), model.module, pixels)
    return Exported(model.shape, class_count, model.setup, error)


@contextmanager
def _stage_with_metadata(
    graph: onnx.ModelProto, setup: Setup, class_count: int, output_path: Path
) -> Iterator[Path]:
    if setup.class_names is not None and len(setup.class_names) != class_count:
        raise InputError(
            f"There are {len(setup.class_names)} class names, but the model has {class_count} classes. "
            "Pass one name per class in --classes."
        )
    strip_metadata(graph)
    onnx.helper.set_model_props(graph, {METADATA_KEY: setup.to_json()})
    with stage_output(graph, output_path) as staged_path:
        yield staged_path
