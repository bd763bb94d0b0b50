"""Conversion of pixels of any dtype and channel count to float32 CHW in [0, 1]."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fissure.engine.core.arrays import Floats
from fissure.engine.core.errors import InputError, UnreadableImageError
from fissure.engine.data.resize_config import ResizeConfig

TOLERANCE = 1e-3
"""Maximum rounding error by which a float pixel may lie outside [0, 1]."""
_MAX_LEVEL = np.float32(255)
_LUMINANCE = np.array([0.299, 0.587, 0.114], np.float32).reshape(3, 1, 1)


def scale_to_unit_range(values: NDArray[Any]) -> NDArray[Any]:
    """Convert integers to uint8 and floats to float32 in [0, 1]. Raise if they are out of range."""
    if values.dtype == np.uint8:
        return values
    minimum, maximum = float(values.min()), float(values.max())
    is_integer = values.dtype.kind in "iu"
    if is_integer and minimum >= 0 and maximum <= 255:
        return values.astype(np.uint8)
    if not is_integer and minimum >= -TOLERANCE and maximum <= 1 + TOLERANCE:
        float_pixels = values.astype(np.float32)
        return float_pixels if minimum >= 0 and maximum <= 1 else float_pixels.clip(0, 1)
    if not np.isfinite((minimum, maximum)).all():
        raise UnreadableImageError("it contains NaN or infinite values")
    if is_integer:
        hint = "but integer pixels must be in 0..255. Scale them to floats in [0, 1]"
    elif minimum >= -TOLERANCE and 16 < maximum <= 255 + TOLERANCE:
        hint = "but float pixels must be in [0, 1]. Divide them by 255, or save them as uint8"
    else:
        hint = (
            "so they look already normalised, and eps would not be measured in pixels. Give the original "
            "pixels (uint8, or floats in [0, 1]), and the normalisation as --preprocess or --mean and --std"
        )
    raise UnreadableImageError(f"its values range from {minimum:.4g} to {maximum:.4g}, {hint}")


def convert_pil_image(image: Image.Image, resize_config: ResizeConfig) -> Floats:
    """Convert an 8-bit `image` to CHW floats. Alpha is dropped, as in training pipelines."""
    channel_count, height, width = resize_config.shape
    if channel_count not in (1, 3):
        raise InputError(
            f"The model takes {channel_count} channels. Give its images as an array of that shape."
        )
    mode = "RGB" if channel_count == 3 else "L"
    pixels = np.asarray(resize_config.apply(image if image.mode == mode else image.convert(mode)))
    return _convert_to_float(pixels.reshape(height, width, channel_count).transpose(2, 0, 1))


def convert_planes(planes: NDArray[Any], resize_config: ResizeConfig) -> Floats:
    """Resize and convert `planes`, a CHW array returned by `scale_to_unit_range`."""
    if planes.shape == resize_config.shape:
        return _convert_to_float(planes)
    channel_count = resize_config.shape[0]
    if len(planes) != channel_count:
        if len(planes) not in (1, 3, 4) or channel_count not in (1, 3):
            raise InputError(f"The images have {len(planes)} channels, but the model takes {channel_count}.")
        planes = planes[:3]
    if planes.dtype == np.uint8 and channel_count in (1, 3):
        image = Image.fromarray(planes[0] if len(planes) == 1 else planes.transpose(1, 2, 0))
        return convert_pil_image(image, resize_config)
    float_pixels = _convert_to_float(planes)
    if len(float_pixels) > channel_count:
        float_pixels = (float_pixels * _LUMINANCE).sum(axis=0, keepdims=True)
    resized_planes = np.stack(
        [np.asarray(resize_config.apply(Image.fromarray(plane))) for plane in float_pixels]
    )
    return resized_planes.clip(0, 1).repeat(channel_count // len(resized_planes), axis=0)


def _convert_to_float(planes: NDArray[Any]) -> Floats:
    float_pixels = planes.astype(np.float32, order="C")
    if planes.dtype == np.uint8:
        float_pixels /= _MAX_LEVEL
    return float_pixels
