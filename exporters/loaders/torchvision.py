"""`torchvision:NAME` or `torchvision:NAME.WEIGHTS`: a model with the transforms of its weights."""

from pathlib import Path
from typing import Any

from torch import nn
from torchvision import models

from fissure.engine.core.errors import InputError
from fissure.engine.data.resize_config import compute_crop_fraction
from fissure.engine.model_setup import Setup
from fissure.exporters.graph.error_handling import wrap_errors
from fissure.exporters.loaders.torch_weights import build_for_weights, read_weights


def load_torchvision(name: str, weights: Path | None) -> tuple[nn.Module, Setup]:
    """Return the network, and the setup from its weights' transforms."""
    architecture, _, tag = name.partition(".")
    if architecture not in models.list_models(models):
        raise InputError(
            f"torchvision has no classifier {architecture}. torchvision.models.list_models() lists them."
        )
    versions = models.get_model_weights(architecture).__members__
    version = versions.get(tag.upper() or "DEFAULT")
    if version is None:
        raise InputError(f"torchvision's {architecture} has no weights {tag}. It has: {', '.join(versions)}.")
    transform = version.transforms()
    (side,), (resized_side,) = transform.crop_size, transform.resize_size
    if weights:
        state_dict = read_weights(weights)
        options = _get_pretrained_options(architecture, side, state_dict)
        network = build_for_weights(
            state_dict, lambda **head_options: models.get_model(architecture, **options, **head_options)
        )
    else:
        with wrap_errors(f"Cannot download torchvision:{name}", "Pass a local weights file as --weights."):
            network = models.get_model(architecture, weights=version)
    return network, Setup(
        mean=tuple(transform.mean),
        std=tuple(transform.std),
        size=(side, side),
        resize="crop",
        crop_fraction=compute_crop_fraction(side, resized_side),
        interpolation=transform.interpolation.value,
        # A `weights` file may have been trained on different classes.
        class_names=None if weights else tuple(version.meta["categories"]),
    )


def _get_pretrained_options(architecture: str, side: int, state_dict: dict[str, Any]) -> dict[str, Any]:
    """Return the options that torchvision's builders set only when they load pretrained weights."""
    if architecture in ("googlenet", "inception_v3"):
        has_auxiliary_heads = any("aux" in name.lower() for name in state_dict)
        return {"transform_input": True, "init_weights": False, "aux_logits": has_auxiliary_heads}
    return {"image_size": side} if architecture.startswith("vit_") else {}
