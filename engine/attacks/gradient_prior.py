"""The prior over the loss gradient that `thompson` shares between images."""

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

from fissure.engine.core.arrays import Floats, Shape

_MAX_CELL_COUNT = 1024  # summed over channels; the covariance matrix is quadratic in the cell count
_WHITE_NOISE_WEIGHT = 0.2
_SMOOTH_COMPONENTS = ((0.65, 1 / 21), (0.3, 1 / 9), (0.2, 1 / 4))
"""The weight of each Gaussian kernel, and its standard deviation as a fraction of the grid's side."""
_CHANNEL_CORRELATION = 0.35
_BORDER_OFFSET, _CENTRE_EXPONENT = 0.2, 0.3
_NOISE_SAMPLE_COUNT = 512


class GradientPrior(NamedTuple):
    """Cells are in the order channel, row, column."""

    cell_side: int
    covariance: Floats
    """[cell, cell], with a unit diagonal."""
    noise_table: Floats
    """[sample, cell]. Gaussian samples whose covariance is `covariance`."""
    position_weights: Floats
    """[cell]. A factor on the standard deviation, which is highest at the image's centre."""


def choose_cell_side(shape: Shape) -> int:
    """Return the smallest side, in pixels, for which the image has at most `_MAX_CELL_COUNT` square cells."""
    channel_count, height, width = shape
    return next(
        cell_side
        for cell_side in itertools.count(1)
        if channel_count * math.ceil(height / cell_side) * math.ceil(width / cell_side) <= _MAX_CELL_COUNT
    )


@functools.lru_cache(maxsize=4)
def create_gradient_prior(shape: Shape) -> GradientPrior:
    channel_count, *image_size = shape
    cell_side = choose_cell_side(shape)
    grid_size = [math.ceil(side / cell_side) for side in image_size]
    positions = np.indices(grid_size).reshape(2, -1)
    squared_distances = np.square(positions[:, :, None] - positions[:, None]).sum(axis=0) / math.prod(
        grid_size
    )
    spatial_covariance = _WHITE_NOISE_WEIGHT * np.eye(len(squared_distances)) + sum(
        weight * np.exp(-squared_distances / (2 * std**2)) for weight, std in _SMOOTH_COMPONENTS
    )
    spatial_covariance /= spatial_covariance[0, 0]
    channel_covariance = _CHANNEL_CORRELATION + (1 - _CHANNEL_CORRELATION) * np.eye(channel_count)
    noise = np.random.default_rng(0).standard_normal(
        (_NOISE_SAMPLE_COUNT * channel_count, len(spatial_covariance))
    )
    noise = (noise @ np.linalg.cholesky(spatial_covariance).T).reshape(_NOISE_SAMPLE_COUNT, channel_count, -1)
    noise = (np.linalg.cholesky(channel_covariance) @ noise).reshape(_NOISE_SAMPLE_COUNT, -1)
    centrality = np.sin(np.pi * (positions + 0.5) / np.c_[grid_size]).prod(axis=0)
    position_weights = np.tile((centrality + _BORDER_OFFSET) ** _CENTRE_EXPONENT, channel_count)
    return GradientPrior(
        cell_side,
        *map(_round_values, (np.kron(channel_covariance, spatial_covariance), noise, position_weights)),
    )


def _round_values(values: np.ndarray) -> Floats:
    """Round `values` to multiples of 1/4096, removing BLAS-dependent low bits and slow subnormals."""
    return np.asarray(np.round(values * 4096) / 4096, np.float32)
