"""The config.json of a timm or a transformers model."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from fissure.engine.data.text import parse_json, read_text
from fissure.engine.model_setup import Setup
from fissure.engine.victim.config_formats.schema import (
    Deviations,
    Means,
    PositiveNumber,
    Side,
    build_normalisation,
    convert_config,
    parse_class_names,
    to_size,
    to_tuple,
)

_KNOWN_KEYS = ("pretrained_cfg", "architecture", "architectures", "id2label")
TIMM_RESIZE_RULES = {"center": "crop", "squash": "stretch"}


class TimmConfig(Struct):
    mean: Means | None = None
    std: Deviations | None = None
    input_size: tuple[Side, Side, Side] | None = None
    interpolation: Literal["nearest", "box", "bilinear", "hamming", "bicubic", "lanczos"] | None = None
    crop_mode: Literal["center", "squash", "border"] | None = None
    crop_pct: PositiveNumber | None = None

    def to_setup(self) -> Setup:
        setup = Setup(size=self.input_size and to_size(self.input_size), interpolation=self.interpolation)
        if self.mean is not None and self.std is not None:
            setup = build_normalisation(to_tuple(self.mean), to_tuple(self.std)).merge_defaults(setup)
        resize = TIMM_RESIZE_RULES.get(self.crop_mode or "center")
        if resize and self.crop_pct:
            return replace(setup, resize=resize, crop_fraction=self.crop_pct)
        return setup


class HubConfig(Struct):
    pretrained_cfg: TimmConfig | None = None
    label_names: Any = None
    id2label: Any = None
    model_type: Any = None
    problem_type: Any = None

    def to_setup(self) -> Setup:
        class_names = parse_class_names("id2label", self.id2label)
        class_names = class_names or parse_class_names("label_names", self.label_names)
        # transformers generates these placeholder names by default.
        if class_names and all(name == f"LABEL_{index}" for index, name in enumerate(class_names)):
            class_names = None
        return replace(
            self.pretrained_cfg.to_setup() if self.pretrained_cfg else Setup(), class_names=class_names
        )

    @property
    def is_multi_label(self) -> bool:
        """Whether `problem_type` is multi-label. A single `id2label` entry is a binary classifier."""
        is_binary = isinstance(self.id2label, dict) and len(self.id2label) == 1
        return self.problem_type == "multi_label_classification" and not is_binary


def read_hub_config(path: Path) -> HubConfig:
    """Parse `path`. A config.json without any of `_KNOWN_KEYS` is ignored without parsing."""
    text = read_text(path) if path.is_file() else ""
    values = parse_json(text) if any(f'"{key}"' in text for key in _KNOWN_KEYS) else None
    if not isinstance(values, dict):
        return HubConfig()
    if {"architecture", "input_size", "crop_pct"} <= values.keys():  # older timm has no nested object
        values = {"pretrained_cfg": values} | values
    return convert_config(values, HubConfig)
