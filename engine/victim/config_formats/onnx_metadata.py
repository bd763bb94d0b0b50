"""Metadata inside an ONNX file: the standard's image keys, Custom Vision's and Ultralytics'."""

import ast
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from msgspec import Struct

from fissure.engine.core.errors import InputError
from fissure.engine.model_setup import Setup
from fissure.engine.victim.config_formats.schema import (
    Deviations,
    Means,
    Sides,
    build_normalisation,
    convert_config,
    parse_class_names,
    to_size,
    to_tuple,
)

_PIXEL_RANGES = {
    "nominalrange_0_255": Setup(preprocess="byte"),
    "normalized_0_1": Setup(preprocess="unit"),
    "normalized_1_1": Setup(preprocess="symmetric"),
    "nominalrange_16_235": Setup(mean=(-16 / 219,), std=(1 / 219,)),
}
_CHANNEL_ORDERS = {"rgb8": "rgb", "bgr8": "bgr"}
_CUSTOM_VISION_MEAN = "customvision.preprocess.normalizemean"
_CUSTOM_VISION_STD = "customvision.preprocess.normalizestd"


class _LiteralValues(Struct, rename={"mean": _CUSTOM_VISION_MEAN, "std": _CUSTOM_VISION_STD}):
    """The keys whose values are written as Python literals."""

    imgsz: Sides | None = None
    mean: Means | None = None
    std: Deviations | None = None


def read_onnx_metadata(metadata: Mapping[str, str]) -> Setup:
    entries = _lowercase_keys(metadata)
    return _read_image_keys(entries).merge_defaults(_read_ultralytics_keys(entries))


def is_multi_label_metadata(metadata: Mapping[str, str]) -> bool:
    method = _lowercase_keys(metadata).get("customvision.postprocess.method", "")
    return method.lower() == "classificationmultilabel"


def _lowercase_keys(metadata: Mapping[str, str]) -> dict[str, str]:
    """Lowercase the keys of `metadata`: the ONNX standard defines them as case-insensitive."""
    return {key.lower(): value.strip() for key, value in metadata.items()}


def _read_image_keys(entries: Mapping[str, str]) -> Setup:
    pixel_range = entries.get("image.nominalpixelrange", "")
    if pixel_range and pixel_range.lower() not in _PIXEL_RANGES:
        raise InputError(f'"Image.NominalPixelRange" has the unknown value {pixel_range!r:.60}')
    setup = _PIXEL_RANGES.get(pixel_range.lower(), Setup())
    values = _convert_literals(entries, _CUSTOM_VISION_MEAN, _CUSTOM_VISION_STD)
    mean, std = to_tuple(values.mean or 0.0), to_tuple(values.std or 1.0)
    if setup.preprocessing and (any(mean) or set(std) != {1}):
        setup = build_normalisation(mean, std, setup.preprocessing.scale)
    return replace(setup, channels=_CHANNEL_ORDERS.get(entries.get("image.bitmappixelformat", "").lower()))


def _read_ultralytics_keys(entries: Mapping[str, str]) -> Setup:
    """YOLOv5 writes only `stride` and `names`, and normalises differently from its successors."""
    if not entries.keys() & {"imgsz", "stride"}:
        return Setup()
    size, names = _convert_literals(entries, "imgsz").imgsz, _parse_literal(entries, "names")
    if isinstance(names, dict):
        names = {str(index): name for index, name in names.items()}
    setup = Setup(size=to_size(size) if size else None, class_names=parse_class_names("names", names))
    if entries.get("author") == "Ultralytics" and entries.get("task") == "classify":
        return replace(setup, preprocess="unit", resize="crop", interpolation="bilinear")
    return setup


def _convert_literals(entries: Mapping[str, str], *keys: str) -> _LiteralValues:
    return convert_config({key: _parse_literal(entries, key) for key in keys}, _LiteralValues)


def _parse_literal(entries: Mapping[str, str], key: str) -> Any:
    if entries.get(key, "") in ("", "null"):
        return None
    try:
        return ast.literal_eval(entries[key])
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError) as error:
        raise InputError(f'"{key}" is not a Python literal: {entries[key]!r:.60}') from error
