"""Image datasets backed by an array, with one image per row."""

import math
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fissure.engine.core.arrays import Floats, Shape
from fissure.engine.core.errors import InputError, UnreadableImageError
from fissure.engine.data.array_files import StoredArray
from fissure.engine.data.dataset import MAX_IMAGES, EncodedImage, ImageDataset
from fissure.engine.data.pixels import convert_planes, scale_to_unit_range
from fissure.engine.data.resize_config import MAX_PIXELS, ResizeConfig

_CHANNEL_COUNTS = (1, 3, 4)
_RANGE_SAMPLE_SIZE = 32


class ImageArray(ImageDataset):
    def __init__(self, rows: NDArray[Any] | StoredArray) -> None:
        shape = rows.shape
        if rows.dtype.kind not in "buif" or not 2 <= len(shape) <= 4 or min(shape) <= 0:
            raise InputError(
                f"it is {rows.dtype} of shape {shape}, not numbers in the layout NHWC, NCHW, NHW or [N, D]"
            )
        if shape[0] > MAX_IMAGES or math.prod(shape[1:]) > MAX_PIXELS:
            raise InputError(f"{shape} exceeds the limit of {MAX_IMAGES:,} images of {MAX_PIXELS:,} values")
        self._rows = rows.read_all() if isinstance(rows, StoredArray) and rows.fortran_order else rows
        self.names = [str(index) for index in range(shape[0])]
        self.notes = []
        self._check_value_range()

    def _check_value_range(self) -> None:
        row_count = self._rows.random_access_row_count if isinstance(self._rows, StoredArray) else len(self)
        sampled_rows = (
            self._rows[index] for index in range(0, row_count, math.ceil(row_count / _RANGE_SAMPLE_SIZE))
        )
        # NaN invalidates only its row, whereas a wrong value range invalidates the entire array.
        row_ranges = np.array([(row.min(), row.max()) for row in sampled_rows if np.isfinite(row).all()])
        if row_ranges.size:
            max_value = scale_to_unit_range(row_ranges).max()
            if 0 < max_value <= (1 if max_value.dtype == np.uint8 else 1.001 / 255):
                self.notes.append("The images are nearly black. Were they divided by 255 once too often?")

    def fetch(self, index: int) -> EncodedImage:
        row = np.ascontiguousarray(self._read_row(index))
        return EncodedImage(row, partial(decode_row, index, row, self._rows.shape))

    def get_native_shape(self, start: int = 0) -> Shape:
        return infer_native_shape(self._rows.shape)

    def _read_row(self, index: int) -> NDArray[Any]:
        try:
            return np.asarray(self._rows[index])
        except (OSError, ValueError) as error:
            raise UnreadableImageError(f"Cannot read image {index}: {error}.") from error


def infer_native_shape(array_shape: tuple[int, ...]) -> Shape:
    stored_shape, (channel_axis, height_axis, width_axis) = _infer_layout(array_shape, None)
    return min(stored_shape[channel_axis], 3), stored_shape[height_axis], stored_shape[width_axis]


def decode_row(index: int, row: NDArray[Any], shape: tuple[int, ...], resize_config: ResizeConfig) -> Floats:
    stored_shape, axes = _infer_layout(shape, resize_config.shape)
    try:
        return convert_planes(scale_to_unit_range(row).reshape(stored_shape).transpose(axes), resize_config)
    except UnreadableImageError as error:
        raise UnreadableImageError(f"Cannot read image {index}: {error}.") from error


@lru_cache
def _infer_layout(shape: tuple[int, ...], expected_shape: Shape | None) -> tuple[tuple[int, ...], Shape]:
    """Return the 3-D shape of a stored row, and the axis permutation that converts it to CHW."""
    row_shape = shape[1:]
    if len(row_shape) == 1:
        side = math.isqrt(row_shape[0])
        channel_count, height, width = expected_shape or (1, side, side)
        if height * width == row_shape[0]:
            return (1, height, width), (0, 1, 2)
        is_colour = channel_count * height * width == row_shape[0]
        ambiguity = (
            "whether its colours are interleaved or in planes"
            if is_colour
            else "its images' height and width"
        )
    elif len(row_shape) == 2:
        is_single_colour_image = row_shape[1] in _CHANNEL_COUNTS or (shape == expected_shape and shape[0] > 1)
        if expected_shape == (1, *row_shape) or not is_single_colour_image:
            return (1, *row_shape), (0, 1, 2)
        ambiguity = "whether it is many grey images or one image, which needs a first axis of length 1"
    else:
        axes_by_shape: dict[tuple[int, ...], Shape] = {
            (row_shape[2], row_shape[0], row_shape[1]): (2, 0, 1),
            row_shape: (0, 1, 2),
        }
        candidates = [chw for chw in axes_by_shape if chw[0] in _CHANNEL_COUNTS]
        if expected_shape and expected_shape in axes_by_shape:
            candidates = [expected_shape]
        if len(candidates) == 1 and (len(axes_by_shape) == 2 or row_shape[0] == 1):
            return row_shape, axes_by_shape[candidates[0]]
        ambiguity = "which axis is the channel axis"
    raise InputError(
        f"The array's shape {shape} does not determine {ambiguity}"
        + (f", for a model that takes {'x'.join(map(str, expected_shape))}" if expected_shape else "")
        + ". Reshape it to [images, height, width, channels], with 1 or 3 channels."
    )
