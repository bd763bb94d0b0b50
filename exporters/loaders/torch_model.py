"""Loading any torch source as a module that maps pixels in [0, 1] to logits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fissure.engine.core.arrays import Shape
from fissure.engine.core.errors import InputError, require_extra
from fissure.engine.core.preprocessing import UNIT, Preprocessing, to_channel_array
from fissure.engine.core.tasks import EMBEDDING
from fissure.engine.model_setup import Setup
from fissure.exporters.graph.agreement import create_probe_pixels
from fissure.exporters.graph.scores import infer_output_kind, reshape_to_rows
from fissure.exporters.loaders.converted import select_output
from fissure.exporters.loaders.export_setup import (
    create_exported_setup,
    find_accepted_shape,
    require_preprocessing,
    require_size,
)
from fissure.exporters.loaders.frameworks import locate_source
from fissure.exporters.loaders.torch_weights import load_weights, read_weights


@dataclass(frozen=True)
class TorchModel:
    module: nn.Module
    """The network in eval mode. It maps NCHW pixels in [0, 1] to logits."""
    shape: Shape
    setup: Setup
    """Describes `module`, so its preprocessing is always `unit`."""


def load_torch(source: object, setup: Setup = Setup(), weights: Path | None = None) -> TorchModel:
    """Load timm:NAME, hf:NAME, torchvision:NAME, a factory or a module, and prepend its preprocessing.

    `setup` overrides the source's configuration. A user module may declare its configuration in the
    attributes `fissure_setup` (a Setup) and `input_shape` (channels, height, width).
    """
    module, shape, setup = load_with_preprocessing(source, setup, weights)
    if not setup.is_classifier:
        raise InputError(f"A single-label classifier is required, but the model's task is {setup.task}.")
    with torch.no_grad():
        scores = reshape_to_rows(module(torch.from_numpy(create_probe_pixels(2, shape))).numpy(), 2)
    output_kind = setup.output_kind or infer_output_kind(scores)
    if scores.shape[1] == 1 or output_kind in ("probabilities", "sigmoid"):
        module = nn.Sequential(module, _LogitAdapter(output_kind, setup.get_single_threshold())).eval()
    return TorchModel(module, shape, replace(create_exported_setup(setup, shape, "logits"), threshold=None))


def load_with_preprocessing(
    source: object, overrides: Setup, weights: Path | None, prompts: Sequence[str] = ()
) -> tuple[nn.Module, Shape, Setup]:
    """Like `load_torch`, but keep the source's output kind, and return the source's setup."""
    network, configured_setup = _load_network(locate_source(source), overrides, weights, prompts)
    setup = overrides.merge_defaults(configured_setup)
    preprocessing, size = require_preprocessing(setup), require_size(setup)
    module = _PreprocessedModel(network, preprocessing, setup).cpu().float().eval()
    declared_shape = getattr(network, "input_shape", None)
    with torch.no_grad():
        shape = find_accepted_shape(
            lambda shape: tuple(module(torch.zeros(2, *shape)).shape),
            preprocessing,
            size,
            (declared_shape[0],) if declared_shape else (3, 1),
        )
    return module, shape, setup


def _load_network(
    source: object, overrides: Setup, weights: Path | None, prompts: Sequence[str]
) -> tuple[nn.Module, Setup]:
    if isinstance(source, nn.Module):
        return _load_user_module(source, weights)
    if not isinstance(source, str):
        raise InputError(
            "The source must be a torch model: timm:NAME, hf:NAME, torchvision:NAME or a module's factory, "
            f"got {type(source).__name__}."
        )
    library, _, name = source.partition(":")
    if library == "hf":
        if weights:
            raise InputError(
                "hf: does not support --weights. Save the model with save_pretrained, and pass hf:DIRECTORY."
            )
        with require_extra("transformers"):
            from fissure.exporters.loaders.transformers import load_transformers
        return load_transformers(name, overrides, prompts)
    if library == "torchvision" and overrides.task == EMBEDDING:
        raise InputError("torchvision: does not support --task embedding. Use timm:NAME, or a module.")
    with require_extra("torch"):
        from fissure.exporters.loaders.timm import load_timm
        from fissure.exporters.loaders.torchvision import load_torchvision
    return load_timm(name, overrides, weights) if library == "timm" else load_torchvision(name, weights)


def _load_user_module(network: nn.Module, weights: Path | None) -> tuple[nn.Module, Setup]:
    if weights:
        load_weights(network, read_weights(weights))
    shape = getattr(network, "input_shape", None)
    if shape is not None and not (isinstance(shape, tuple | list) and len(shape) == 3):
        raise InputError(f"The module's input_shape is {shape}, not (channels, height, width).")
    size_setup = Setup(size=(shape[1], shape[2]) if shape else None)
    return network, getattr(network, "fissure_setup", Setup()).merge_defaults(size_setup)


class _PreprocessedModel(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, network: nn.Module, preprocessing: Preprocessing, setup: Setup) -> None:
        super().__init__()
        self.network, self.preprocessing = network, preprocessing
        self.layout, self.output, self.prefers_logits = setup.layout, setup.output, setup.task != EMBEDDING
        self.register_buffer(
            "mean", torch.from_numpy(to_channel_array(preprocessing.mean)) / preprocessing.scale
        )
        self.register_buffer(
            "std", torch.from_numpy(to_channel_array(preprocessing.std)) / preprocessing.scale
        )

    def forward(self, pixels: Tensor) -> Tensor:
        images = pixels.flip(1) if self.preprocessing.bgr else pixels
        if self.preprocessing != UNIT:
            images = (images - self.mean) / self.std
        output = self.network(images.permute(0, 2, 3, 1) if self.layout == "nhwc" else images)
        scores = _extract_scores(output, self.output, self.prefers_logits)
        # Drop axes of length 1. A single score per image may have no class axis.
        if scores.ndim == 1:
            return scores[:, None]
        return scores.flatten(1) if sum(axis > 1 for axis in scores.shape[1:]) <= 1 else scores


def _extract_scores(output: Any, output_name: str | None, prefers_logits: bool) -> Tensor:
    if isinstance(output, tuple | list):
        output_names = getattr(output, "_fields", map(str, range(len(output))))
        output = dict(zip(output_names, output, strict=True))
    if isinstance(output, Mapping):
        default_name = "logits" if prefers_logits and "logits" in output else None
        output = output[select_output(list(output), output_name or default_name)]
    if not isinstance(output, Tensor):
        raise InputError(f"The model returns a {type(output).__name__}, not a tensor of class scores.")
    return output


class _LogitAdapter(nn.Module):
    """Converts probabilities, or a single score, to logits with the same predicted class."""

    def __init__(self, kind: str, threshold: float | None) -> None:
        super().__init__()
        self.kind = kind
        self.logit_threshold = (
            0.0 if threshold is None else float(self._invert_activation(torch.tensor(threshold)))
        )

    def forward(self, scores: Tensor) -> Tensor:
        logits = self._invert_activation(scores)
        return functional.pad(logits - self.logit_threshold, (1, 0)) if logits.shape[1] == 1 else logits

    def _invert_activation(self, scores: Tensor) -> Tensor:
        min_positive = torch.finfo(torch.float32).tiny
        if self.kind == "probabilities":
            return (scores + min_positive).log()
        return (
            (scores + min_positive).log() - (1 - scores + min_positive).log()
            if self.kind == "sigmoid"
            else scores
        )
