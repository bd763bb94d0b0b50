"""Loading of a Setup from a model's metadata and adjacent config files."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

from fissure.engine.core.errors import InputError
from fissure.engine.data.text import parse_json, read_text, wrap_read_errors
from fissure.engine.model_setup import METADATA_FORMAT, METADATA_KEY, Setup
from fissure.engine.victim.config_formats.hub_config import HubConfig, read_hub_config
from fissure.engine.victim.config_formats.image_processor import read_image_processor
from fissure.engine.victim.config_formats.onnx_metadata import is_multi_label_metadata, read_onnx_metadata
from fissure.engine.victim.config_formats.schema import (
    Deviations,
    Means,
    Number,
    PositiveNumber,
    Sides,
    convert_config,
    parse_class_names,
    to_size,
)

_METADATA_SOURCE = "the model's metadata"


class _Versioned(Struct):
    format: Number | None = None


class _FissureConfig(Struct):
    """The schema of fissure's config keys. `Setup` validates their values."""

    preprocess: str | None = None
    mean: Means | None = None
    std: Deviations | None = None
    channels: str | None = None
    size: Sides | None = None
    resize: str | None = None
    crop_fraction: PositiveNumber | None = None
    interpolation: str | None = None
    layout: str | None = None
    output: str | None = None
    output_kind: str | None = None
    threshold: Number | list[Number] | None = None
    task: str | None = None
    class_names: Any = None


def load_configured_setup(model_path: Path, metadata: Mapping[str, str]) -> tuple[Setup, str | None]:
    """Return the merged Setup, and the source of its preprocessing if it has any."""
    with wrap_read_errors(f"the metadata of {model_path}"):
        embedded_setup = _parse_fissure_config(metadata.get(METADATA_KEY, "{}"))
        third_party_setup = Setup() if embedded_setup.preprocessing else read_onnx_metadata(metadata)
    setup_layers = [
        (embedded_setup, _METADATA_SOURCE),
        *_read_files(
            [model_path.with_suffix(".fissure.json")], lambda path: _parse_fissure_config(read_text(path))
        ),
        (third_party_setup, _METADATA_SOURCE),
    ]
    if not embedded_setup.preprocessing:
        setup_layers += _read_files(_find_files(model_path, "preprocessor_config.json"), read_image_processor)
        setup_layers += _read_files(
            _find_files(model_path, "config.json"), lambda path: read_hub_config(path).to_setup()
        )
    setup = Setup()
    for overrides, _ in reversed(setup_layers):
        setup = overrides.merge_defaults(setup)
    return setup, next((source for layer, source in setup_layers if layer.preprocessing), None)


def find_unsupported_setting(model_path: Path, metadata: Mapping[str, str], setup: Setup) -> str | None:
    """Describe a third-party setting that fissure cannot reproduce. `setup` includes the flags."""
    if METADATA_KEY in metadata:
        return None
    configs = _read_files(_find_files(model_path, "config.json"), read_hub_config)
    config = configs[0][0] if configs else HubConfig()
    if setup.task is None and (config.is_multi_label or is_multi_label_metadata(metadata)):
        return (
            "The model's config specifies that it is multi-label, so a changed top class need not change its "
            "labels. Pass --task multilabel."
        )
    if config.pretrained_cfg and config.pretrained_cfg.crop_mode == "border" and setup.resize is None:
        return (
            'config.json specifies "crop_mode": "border", a padding that fissure does not apply. '
            "Pad the images to the model's size first, and pass --resize crop."
        )
    return None


def _find_files(model_path: Path, name: str) -> list[Path]:
    directory = model_path.absolute().parent
    return [directory / name, directory.parent / name] if directory.name == "onnx" else [directory / name]


def _read_files[T](paths: list[Path], read_file: Callable[[Path], T]) -> list[tuple[T, str]]:
    contents = []
    for path in filter(Path.is_file, paths):
        with wrap_read_errors(path):
            contents.append((read_file(path), path.name))
    return contents


def _parse_fissure_config(text: str) -> Setup:
    values = parse_json(text)
    version = convert_config(values, _Versioned).format
    if version is not None and version > METADATA_FORMAT:
        raise InputError(
            f"it has format {version:g}, and this fissure reads up to {METADATA_FORMAT}. Upgrade fissure"
        )
    values.pop("format", None)
    config = convert_config(values, _FissureConfig)
    parsed_fields = {
        "size": config.size and to_size(config.size),
        "class_names": parse_class_names("class_names", config.class_names),
    }
    return Setup.from_values(values | asdict(config) | parsed_fields)
