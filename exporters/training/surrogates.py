"""The frozen classifiers that a prior is trained against."""

import hashlib
import math
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from fissure.engine.core.arrays import Shape
from fissure.engine.core.errors import InputError
from fissure.engine.model_setup import Setup
from fissure.exporters.graph.error_handling import wrap_errors
from fissure.exporters.loaders.torch_model import TorchModel, load_torch
from fissure.exporters.training.augmentation import Augmentation


@dataclass(frozen=True)
class Surrogate:
    model: TorchModel
    classes: int
    provenance: dict[str, str]

    def compute_logits(self, pixels: Tensor, shape: Shape) -> Tensor:
        """Classify images of `shape`, or crops of them, converted to the model's scale and channel count."""
        channels, *model_size = self.model.shape
        scaled_size = [
            round(side * model_side / image_side)
            for side, model_side, image_side in zip(pixels.shape[2:], model_size, shape[1:], strict=True)
        ]
        if scaled_size != list(pixels.shape[2:]):
            pixels = interpolate(pixels, scaled_size, mode="bilinear")
        if channels != shape[0]:
            pixels = pixels.mean(1, keepdim=True).expand(-1, channels, -1, -1)
        logits: Tensor = self.model.module(pixels)
        return logits.float()

    def require_window(self, shape: Shape, augmentation: Augmentation) -> None:
        if augmentation.crop is None:
            return
        cropped_batch = augmentation(torch.zeros(2, *shape))
        error_message = f"{self.provenance['source']} cannot classify a crop of {augmentation.crop} px"
        with wrap_errors(error_message, "Leave out --crop, or that surrogate."):
            self.compute_logits(cropped_batch, shape)


def compute_margin(logits: Tensor, classes: Tensor) -> Tensor:
    """Return each row's logit of `classes` minus its largest other logit."""
    runner_up_logits = logits.scatter(1, classes[:, None], -math.inf).amax(1)
    return logits.gather(1, classes[:, None])[:, 0] - runner_up_logits


def load_surrogate(source: str | nn.Module, setup: Setup = Setup()) -> Surrogate:
    """Load `source`: any torch source of `fissure export`, optionally as `SOURCE=WEIGHTS`."""
    weights = None
    if isinstance(source, str) and str(source).endswith(".onnx"):
        raise InputError(
            f"{source} is an ONNX file, but a prior is learned from a torch model. "
            "Pass timm:NAME, package.module:factory=WEIGHTS or file.py:factory=WEIGHTS."
        )
    if isinstance(source, str) and "=" in source:
        source, _, weights_file = source.partition("=")
        weights = Path(weights_file).expanduser()
    model = load_torch(source, setup, weights)
    model.module.requires_grad_(False)
    return Surrogate(
        model,
        count_classes(model),
        {
            "source": get_source_name(source),
            "weights": _hash_weights(model.module),
            "shape": "x".join(map(str, model.shape)),
        },
    )


def count_classes(model: TorchModel) -> int:
    with torch.no_grad():
        class_count: int = model.module(torch.zeros(2, *model.shape)).shape[1]
    if class_count < 2:
        raise InputError("The model has a single output, but training needs a logit for each class.")
    return class_count


def get_source_name(source: str | nn.Module) -> str:
    """Return the name of `source` without directories, because prior files are shared."""
    if isinstance(source, nn.Module):
        return type(source).__name__
    prefix, _, name = source.partition(":")
    if prefix in ("timm", "hf"):
        return f"{prefix}:{Path(name).name}" if Path(name).expanduser().exists() else source
    return Path(source).name


def _hash_weights(module: nn.Module) -> str:
    digest = hashlib.sha256()
    for tensor in module.state_dict().values():
        digest.update(tensor.numpy().tobytes())
    return digest.hexdigest()[:16]
