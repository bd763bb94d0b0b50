"""Resizing of perturbations, gradients and surrogate inputs."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numba
import numpy as np

from fissure.engine.core.arrays import Floats, Integers, Shape
from fissure.engine.device.cpu import jit_with_cache

type Crop = Sequence[tuple[float, float]]
"""(start, length) for the rows and for the columns, as fractions of the image's side.
The area outside the image is zero-padded. A negative length mirrors the axis."""

FULL_CROP = ((0.0, 1.0), (0.0, 1.0))


class Bilinear:
    """An antialiased resize of the last two axes."""

    def __init__(self, size: Sequence[int], source_size: Sequence[int], crop: Crop = FULL_CROP) -> None:
        self._sizes = source_size, size
        self._taps = list(map(_compute_taps, size, source_size, crop, strict=True))

    def __call__(self, images: Floats) -> Floats:
        return self._resize_planes(images, is_forward=True)

    def apply_transpose(self, gradients: Floats) -> Floats:
        """Apply the transposed resize, which backpropagates `gradients` to the source size."""
        return self._resize_planes(gradients, is_forward=False)

    def _resize_planes(self, images: Floats, is_forward: bool) -> Floats:
        planes = images.reshape(-1, *images.shape[-2:])
        for target_size, (target_indices, source_indices, weights) in zip(
            self._sizes[is_forward], self._taps, strict=True
        ):
            resized_planes = np.zeros((len(planes), target_size, planes.shape[2]), np.float32)
            row_indices = (target_indices, source_indices) if is_forward else (source_indices, target_indices)
            _compile_add_rows()(resized_planes, np.ascontiguousarray(planes), *row_indices, weights)
            planes = resized_planes.swapaxes(1, 2)
        return np.ascontiguousarray(planes).reshape(*images.shape[:-2], *planes.shape[1:])


def _compute_taps(
    target_size: int, source_size: int, span: tuple[float, float]
) -> tuple[Integers, Integers, Floats]:
    """Return the rows, columns and weights of the non-zero entries of one axis's resize matrix."""
    scale = span[1] * source_size / target_size
    filter_radius = max(abs(scale), 1)
    centres = span[0] * source_size + (np.arange(target_size)[:, None] + 0.5) * scale - 0.5
    source_indices = np.ceil(centres - filter_radius).astype(np.int64) + np.arange(
        math.ceil(2 * filter_radius) + 1
    )
    weights = (1 - np.abs(source_indices - centres) / filter_radius).clip(0) * (
        (source_indices >= 0) & (source_indices < source_size)
    )
    weights /= weights.sum(axis=1, keepdims=True).clip(1e-6)
    nonzero_indices = weights.nonzero()
    return (
        nonzero_indices[0].copy(),
        source_indices[nonzero_indices],
        weights[nonzero_indices].astype(np.float32),
    )


@functools.cache
def _compile_add_rows() -> Any:
    def add_rows(
        destination: Floats,
        source: Floats,
        target_indices: Integers,
        source_indices: Integers,
        weights: Floats,
    ) -> None:
        for plane_index in range(len(destination)):
            for tap_index in range(len(weights)):
                row, source_row, weight = (
                    destination[plane_index, target_indices[tap_index]],
                    source[plane_index, source_indices[tap_index]],
                    weights[tap_index],
                )
                for column in range(len(row)):
                    row[column] += weight * source_row[column]

    return jit_with_cache(functools.partial(numba.njit, nogil=True), add_rows, add_rows)


def get_coarse_shape(shape: Shape, max_side: int) -> Shape:
    """Return `shape` scaled down so that its longer side is at most `max_side`."""
    channel_count, height, width = shape
    longer_side = max(height, width, max_side)
    return channel_count, -(-height * max_side // longer_side), -(-width * max_side // longer_side)


def upsample_nearest(grid: Floats, shape: Shape) -> Floats:
    """Upsample `grid` to `shape` by nearest-neighbour interpolation."""
    for axis in (2, 1):
        grid = grid.take(compute_cell_indices(shape[axis], grid.shape[axis]), axis)
    return grid


def sum_pool(image: Floats, grid_shape: Shape) -> Floats:
    """Sum `image` over each cell of `grid_shape`. It is the transpose of `upsample_nearest`."""
    for axis in (1, 2):
        cell_starts = compute_cell_indices(image.shape[axis], grid_shape[axis]).searchsorted(
            np.arange(grid_shape[axis])
        )
        image = np.add.reduceat(image, cell_starts, axis)
    return image


def compute_cell_indices(axis_length: int, cell_count: int) -> Integers:
    return np.arange(axis_length) * cell_count // axis_length
