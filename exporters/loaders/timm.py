"""`timm:NAME`: a timm model with the preprocessing of its pretrained configuration."""

from functools import partial
from pathlib import Path
from typing import Any, cast

import timm
from timm.data.imagenet_info import ImageNetInfo, infer_imagenet_subset
from torch import nn

from fissure.engine.core.errors import InputError
from fissure.engine.core.tasks import EMBEDDING
from fissure.engine.model_setup import Setup
from fissure.engine.victim.config_formats.hub_config import TIMM_RESIZE_RULES
from fissure.exporters.graph.error_handling import wrap_errors
from fissure.exporters.loaders.torch_weights import build_for_weights, read_weights


def load_timm(name: str, overrides: Setup, weights: Path | None) -> tuple[nn.Module, Setup]:
    """Return the network, and the setup from its pretrained configuration."""
    with wrap_errors(f"Cannot load timm:{name}", "timm.list_pretrained() lists the names."):
        if weights:
            network = build_for_weights(read_weights(weights), partial(timm.create_model, name))
        else:
            network = timm.create_model(name, pretrained=True)
    is_embedding = overrides.task == EMBEDDING
    if is_embedding:
        cast(Any, network).reset_classifier(0)
    elif not network.num_classes:
        raise InputError(
            f"timm:{name} is a feature extractor: it has no classes to predict. Pass --task embedding."
        )
    config: Any = network.pretrained_cfg
    if config["crop_mode"] not in TIMM_RESIZE_RULES and overrides.resize is None:
        raise InputError(
            f"timm:{name} pads its images, which is not supported. Pass --resize crop or stretch."
        )
    return network, Setup(
        mean=tuple(config["mean"]),
        std=tuple(config["std"]),
        size=tuple(config["input_size"][1:]),
        resize=TIMM_RESIZE_RULES.get(config["crop_mode"]),
        crop_fraction=config["crop_pct"],
        interpolation=config["interpolation"],
        # A `weights` file may have been trained on different classes.
        class_names=None if weights or is_embedding else _get_class_names(config),
    )


def _get_class_names(config: dict[str, Any]) -> tuple[str, ...] | None:
    if config.get("label_names"):
        return tuple(config["label_names"])
    subset = infer_imagenet_subset(config)
    if subset is None:
        return None
    imagenet_info = ImageNetInfo(subset)
    return tuple(
        f"{imagenet_info.index_to_label_name(index)} {imagenet_info.index_to_description(index)}"
        for index in range(config["num_classes"])
    )
