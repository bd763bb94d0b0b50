"""Model configuration from flags, the model's metadata or an adjacent config file."""

import json
import math
import os
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

import numpy as np

from fissure.engine.core.errors import InputError
from fissure.engine.core.parsing import parse_numbers
from fissure.engine.core.preprocessing import PRESETS, Preprocessing
from fissure.engine.core.tasks import CLASSIFICATION, TASKS

METADATA_KEY = "fissure"
METADATA_FORMAT = 1
MAX_SIDE = 8192
MAX_CROP_FRACTION = 2

CHOICES = {
    "preprocess": tuple(PRESETS),
    "channels": ("rgb", "bgr"),
    "resize": ("crop", "stretch"),
    "interpolation": ("nearest", "box", "bilinear", "hamming", "bicubic", "lanczos"),
    "layout": ("nchw", "nhwc"),
    "output_kind": ("logits", "log-probabilities", "probabilities", "sigmoid", "logit", "label"),
    "request_format": ("multipart", "raw", "base64"),
    "task": TASKS,
}
UPLOAD_FIELDS = ("request_format", "request_field", "response_path")
_PREPROCESSING_FIELDS = ("preprocess", "mean", "std")


@dataclass(frozen=True)
class Setup:
    """Each field corresponds to the flag of the same name. None means unset."""

    preprocess: str | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    channels: str | None = None
    size: tuple[int, int] | None = None
    resize: str | None = None
    crop_fraction: float | None = None
    interpolation: str | None = None
    layout: str | None = None
    input: str | None = None
    output: str | None = None
    output_kind: str | None = None
    threshold: float | tuple[float, ...] | str | None = None
    """A number. For `task="multilabel"`, also one number per label, or the path of a file that lists them."""
    class_names: tuple[str, ...] | None = None
    request_format: str | None = None
    request_field: str | None = None
    response_path: str | None = None
    task: str | None = None

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            value = getattr(self, name)
            if value is not None and value not in choices:
                flag = name.replace("_", "-")
                raise InputError(f"--{flag} is {value!r}. Choose one of: {', '.join(choices)}.")
        if self.preprocess and (self.mean or self.std):
            raise InputError("Give either --preprocess or --mean and --std, not both.")
        thresholds = () if isinstance(self.threshold, str | None) else np.ravel(self.threshold)
        if not all(map(math.isfinite, (*(self.mean or ()), *(self.std or ()), *thresholds))):
            raise InputError("--mean, --std and --threshold must be finite numbers.")
        if self.std and min(self.std) <= 0:
            raise InputError(f"--std must be above 0, got {self.std}.")
        if self.size is not None and (len(self.size) != 2 or not all(0 < n <= MAX_SIDE for n in self.size)):
            raise InputError(
                f"--size must be a height and a width, each from 1 to {MAX_SIDE}, got {self.size}."
            )
        if self.crop_fraction is not None and not 0 < self.crop_fraction <= MAX_CROP_FRACTION:
            raise InputError(
                f"--crop-fraction must be above 0 and at most {MAX_CROP_FRACTION}, got {self.crop_fraction}."
            )
        if self.request_format == "raw" and self.request_field:
            raise InputError(
                "--request-format raw sends the image as the body, so it has no --request-field."
            )

    @property
    def is_classifier(self) -> bool:
        return self.task in (None, CLASSIFICATION)

    def get_single_threshold(self) -> float | None:
        if isinstance(self.threshold, tuple | str):
            raise InputError(
                f"--threshold is {self.threshold!r}. Give one number: only --task multilabel takes several, "
                "or a file."
            )
        return self.threshold

    @property
    def upload_fields(self) -> list[str]:
        """The names of the configured fields that describe an upload endpoint."""
        return [name for name in UPLOAD_FIELDS if getattr(self, name) is not None]

    @property
    def preprocessing(self) -> Preprocessing | None:
        if self.preprocess:
            preset = PRESETS[self.preprocess]
            return (
                preset if self.channels in (None, "bgr" if preset.bgr else "rgb") else preset.swap_channels()
            )
        if not (self.mean or self.std):
            return None
        mean, std = self.mean or (0.0,), self.std or (1.0,)
        # A mean or std above 1 is impossible for pixels in [0, 1], so the scale must be 0..255.
        scale = 255.0 if max(*mean, *std) > 1 else 1.0
        return Preprocessing("custom", scale, mean, std, bgr=self.channels == "bgr")

    def merge_defaults(self, defaults: Setup) -> Setup:
        """Fill unset fields from `defaults`. The preprocessing fields are all taken from the same Setup.

        A default `channels` is kept under other preprocessing, unless that is a preset with its own channel
        order.
        """
        configured_fields = self._get_configured_fields()
        if preprocessing := self.preprocessing:
            configured_fields = (
                dict.fromkeys(_PREPROCESSING_FIELDS + ("channels",) * preprocessing.bgr) | configured_fields
            )
        if self.task and defaults.task not in (None, self.task):
            configured_fields.setdefault("threshold", None)
        if self.resize == "stretch":
            configured_fields.setdefault("crop_fraction", None)
        return replace(defaults, **configured_fields)

    def to_json(self) -> str:
        return json.dumps({"format": METADATA_FORMAT, **self._get_configured_fields()})

    @classmethod
    def from_values(cls, values: dict[str, Any]) -> Setup:
        unknown_keys = values.keys() - {field.name for field in fields(cls)}
        if unknown_keys:
            raise InputError(f"Unknown setting: {', '.join(sorted(unknown_keys))}.")
        configured_fields: dict[str, Any] = {key: _convert_field(key, value) for key, value in values.items()}
        return cls(**configured_fields)

    def _get_configured_fields(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}


def _convert_field(name: str, value: Any) -> Any:
    """Convert lists and arrays to tuples. A scalar applies to all channels or to both dimensions."""
    if name == "threshold" and isinstance(value, str | os.PathLike):
        return _parse_threshold(os.fspath(value))
    if value is None or name not in ("mean", "std", "size", "class_names", "threshold"):
        return value.item() if isinstance(value, np.generic) else value
    values = tuple(np.ravel(value).tolist())
    if name == "class_names":
        return tuple(map(str, values))
    if not all(isinstance(number, int if name == "size" else int | float) for number in values):
        raise InputError(f"{name} must be numbers, not {value!r}.")
    if name == "threshold" and len(values) == 1:
        return values[0]
    return values * 2 if name == "size" and np.ndim(value) == 0 else values


def _parse_threshold(text: str) -> float | tuple[float, ...] | str:
    """Return the numbers in `text`, or `text` itself if it is a path."""
    try:
        numbers = parse_numbers(text, "--threshold")
    except InputError:
        if os.path.isfile(text):  # noqa: PTH113  (Path.is_file raises on a name that is too long)
            return text
        raise InputError(
            f"--threshold is {text!r}. Give a number, one per label, or the path of an existing file."
        ) from None
    return numbers if len(numbers) > 1 else numbers[0]
