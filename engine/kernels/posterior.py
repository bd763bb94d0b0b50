"""A Gaussian posterior over the loss gradient on a grid of cells: a Kalman filter with limited memory.

The covariance is never stored. It is a prior that all slots share, scaled per cell, plus the outer products
of the `PATTERN_COUNT` patterns, minus those of the latest Kalman gains. Overwriting an old gain restores the
variance in its direction, so the mean follows a gradient that changes during the search.

Every sum has a fixed order and unfused products, so all devices compute the same bits.
"""

import math
from typing import NamedTuple

import numpy as np

from fissure.engine.core.arrays import Array
from fissure.engine.kernels.registry import (
    Lane,
    Record,
    create_record_dtype,
    device_function,
    get_flat_range,
    is_first_lane,
    multiply_unfused,
    synchronize_lanes,
)

PATTERN_COUNT = 2
FACTOR_UNIT = np.float32(2**-6)
"""The real value that an integer 1 represents in the int8 `factors`."""
POSTERIOR_STATE = create_record_dtype(
    observation_count=np.int32,
    changed_count=np.int32,  # length of the valid part of `changed_cells`
    mean_weight=np.float32,  # coefficient of `cross_covariance` in the update of the mean
    gain_weight=np.float32,  # coefficient of `cross_covariance` in the new row of `factors`
    mean_innovation=np.float32,  # moving average of the absolute innovation, in standard deviations
)
_NOISE_VARIANCE = np.float32(0.01)
"""Residual variance of the linear model, as a fraction of the changed cells' prior variance."""
_MAX_FACTOR = np.float32(127)
_MAX_INNOVATION = np.float32(1e6)  # a finite substitute for an infinite loss would overflow the mean
_MAX_INNOVATION_RATIO = np.float32(5)  # relative to mean_innovation
_AVERAGED_INNOVATION_COUNT = 16


class Posterior(NamedTuple):
    prior_covariance: Array
    """[cell, cell]"""
    states: Array
    """[slot]"""
    means: Array
    """[slot, cell]"""
    scales: Array
    """[slot, cell]. The prior standard deviation."""
    factors: Array
    """[slot, row, cell]. The patterns, followed by a ring buffer of gains."""
    changed_cells: Array
    """[slot, cell]. Scratch space, as are the following arrays."""
    coefficients: Array
    """[slot, row]"""
    cross_covariances: Array
    """[slot, cell]. The covariance of the gradient with the observation."""


@device_function
def encode_factor(value: np.float32) -> np.int8:
    return np.int8(min(max(value / FACTOR_UNIT, -_MAX_FACTOR), _MAX_FACTOR))


@device_function
def clear_factors(slot: int, lane: Lane, posterior: Posterior) -> None:
    first_index, stride = get_flat_range(lane)
    for row in range(posterior.factors.shape[1]):
        for cell in range(first_index, posterior.factors.shape[2], stride):
            posterior.factors[slot, row, cell] = 0


@device_function
def update_posterior(
    slot: int, lane: Lane, posterior: Posterior, step: Array, loss_difference: np.float32
) -> None:
    """Condition on `gradient @ step == loss_difference`. Every lane of the block must call it."""
    state, mean, factors = posterior.states[slot], posterior.means[slot], posterior.factors[slot]
    changed_cells, cross_covariance = posterior.changed_cells[slot], posterior.cross_covariances[slot]
    scales, observation_count = posterior.scales[slot], state["observation_count"]
    first_index, stride = get_flat_range(lane)
    if is_first_lane(lane):
        changed_count = 0
        for cell in range(len(step)):
            changed_cells[changed_count] = cell
            changed_count += step[cell] != 0
        state["changed_count"] = changed_count
    synchronize_lanes()
    _compute_cross_covariance(slot, lane, posterior, step)
    synchronize_lanes()
    if is_first_lane(lane):
        variance, prior_variance, prediction = np.float32(0), np.float32(0), np.float32(0)
        for index in range(state["changed_count"]):
            cell = changed_cells[index]
            variance += multiply_unfused(step[cell], cross_covariance[cell])
            prior_variance += multiply_unfused(step[cell] * scales[cell], step[cell] * scales[cell])
            prediction += multiply_unfused(step[cell], mean[cell])
        variance = max(variance, np.float32(0)) + multiply_unfused(_NOISE_VARIANCE, prior_variance)
        variance = max(variance, np.float32(1e-6))
        std = np.float32(math.sqrt(variance))
        state["mean_weight"] = _clip_innovation(state, (loss_difference - prediction) / std) / std
        state["gain_weight"] = np.float32(1) / std
        state["observation_count"] += 1
    synchronize_lanes()
    gain = factors[PATTERN_COUNT + observation_count % (len(factors) - PATTERN_COUNT)]
    mean_weight, gain_weight = state["mean_weight"], state["gain_weight"]
    for cell in range(first_index, len(mean), stride):
        mean[cell] += multiply_unfused(mean_weight, cross_covariance[cell])
        gain[cell] = encode_factor(gain_weight * cross_covariance[cell])
    synchronize_lanes()


@device_function
def _clip_innovation(state: Record, innovation: np.float32) -> np.float32:
    """Clip an outlier `innovation`, such as a loss discontinuity when a class leaves a top-k list."""
    if state["observation_count"] == 0:
        state["mean_innovation"] = np.float32(0)
    max_innovation = _MAX_INNOVATION
    if state["mean_innovation"] > 0:
        max_innovation = min(_MAX_INNOVATION_RATIO * state["mean_innovation"], max_innovation)
    innovation = min(max(innovation, -max_innovation), max_innovation)
    window_length = np.float32(min(state["observation_count"] + 1, _AVERAGED_INNOVATION_COUNT))
    state["mean_innovation"] += (abs(innovation) - state["mean_innovation"]) / window_length
    return innovation


@device_function
def _compute_cross_covariance(slot: int, lane: Lane, posterior: Posterior, step: Array) -> None:
    """Multiply the covariance by the sparse `step`."""
    state, factors, scales = posterior.states[slot], posterior.factors[slot], posterior.scales[slot]
    changed_cells, coefficients = posterior.changed_cells[slot], posterior.coefficients[slot]
    product, changed_count = posterior.cross_covariances[slot], state["changed_count"]
    first_index, stride = get_flat_range(lane)
    row_count = min(PATTERN_COUNT + state["observation_count"], len(factors))
    for row in range(first_index, row_count, stride):
        projection = np.float32(0)
        for index in range(changed_count):
            changed_cell = np.uint32(changed_cells[index])  # unsigned, so that numba omits the wraparound
            projection += multiply_unfused(step[changed_cell], np.float32(factors[row, changed_cell]))
        coefficients[row] = (projection if row < PATTERN_COUNT else -projection) * FACTOR_UNIT * FACTOR_UNIT
    for cell in range(first_index, len(product), stride):
        product[cell] = np.float32(0)
    for index in range(changed_count):
        cell = changed_cells[index]
        _add_row(lane, product, step[cell] * scales[cell], posterior.prior_covariance[cell])
    for cell in range(first_index, len(product), stride):
        product[cell] *= scales[cell]
    synchronize_lanes()
    for row in range(row_count):
        _add_row(lane, product, coefficients[row], factors[row])


@device_function
def _add_row(lane: Lane, accumulator: Array, weight: np.float32, row: Array) -> None:
    first_index, stride = get_flat_range(lane)
    if stride == 1:  # LLVM vectorises only a loop with a constant stride
        for cell in range(len(accumulator)):
            accumulator[cell] += multiply_unfused(weight, np.float32(row[cell]))
        return
    for cell in range(first_index, len(accumulator), stride):
        accumulator[cell] += multiply_unfused(weight, np.float32(row[cell]))
