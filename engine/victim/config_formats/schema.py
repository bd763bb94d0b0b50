"""Field types and conversions that the config schemas share."""

import re
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from fissure.engine.core.errors import InputError
from fissure.engine.data.class_names import parse_json_class_names
from fissure.engine.model_setup import MAX_SIDE, Setup

Number = Annotated[float, Meta(gt=-1e30, lt=1e30)]
PositiveNumber = Annotated[float, Meta(gt=0, lt=1e30)]
Means = Number | Annotated[tuple[Number, ...], Meta(min_length=1)]
Deviations = PositiveNumber | Annotated[tuple[PositiveNumber, ...], Meta(min_length=1)]
Side = Annotated[float, Meta(ge=1, le=MAX_SIDE, multiple_of=1)]
Sides = Side | Annotated[tuple[Side, ...], Meta(min_length=1, max_length=2)]


def convert_config[T](values: Any, schema: type[T]) -> T:
    """Validate parsed JSON against `schema`. The InputError names the key."""
    if not isinstance(values, dict):
        raise InputError("it must contain a JSON object")
    try:
        return msgspec.convert(values, schema)
    except msgspec.ValidationError as error:
        error_message, _, path = str(error).partition(" - at `$")
        key_path = ".".join(f'"{key}"' for key in re.findall(r"\.([^\[.`]+)", path))
        raise InputError(f"{key_path} is invalid: {error_message}" if key_path else error_message) from error


def to_tuple(values: float | tuple[float, ...]) -> tuple[float, ...]:
    return values if isinstance(values, tuple) else (values,)


def to_size(sides: float | tuple[float, ...]) -> tuple[int, int]:
    """Return the height and width: the last two values of `sides`, or a single value for both."""
    height, width = (to_tuple(sides) * 2)[-2:]
    return int(height), int(width)


def parse_class_names(key: str, value: Any) -> tuple[str, ...] | None:
    try:
        return None if value is None else parse_json_class_names(value)
    except InputError as error:
        raise InputError(f'in "{key}", {error}') from error


def build_normalisation(mean: tuple[float, ...], std: tuple[float, ...], pixel_scale: float = 1.0) -> Setup:
    """Express `(pixels * pixel_scale - mean) / std` in the scale that Setup infers from the values."""
    scale_factor = (255.0 if max(*mean, *std) > pixel_scale else 1.0) / pixel_scale
    return Setup(
        mean=tuple(value * scale_factor for value in mean), std=tuple(value * scale_factor for value in std)
    )
