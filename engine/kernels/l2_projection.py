"""Rescales a perturbation so that its L2 norm, after clipping and rounding, is just below a radius.

The norm is a sum of squared integers, so it does not depend on the order in which lanes add them.
"""

import math
from typing import NamedTuple

import numpy as np

from fissure.engine.core.arrays import Array
from fissure.engine.kernels.buffers import RUNNING, SlotBuffers, quantise_pixel
from fissure.engine.kernels.registry import (
    Lane,
    cooperative_kernel,
    device_function,
    get_column_range,
    get_flat_range,
    is_first_lane,
    multiply_unfused,
    synchronize_lanes,
)

MAX_LANE_COUNT = 1024
_MAX_NORM_FRACTION = np.float32(1 - 2e-5)  # fraction of the radius; allows for float32 rounding error
_TOLERANCE = np.float32(4e-4)  # relative; a larger error would outweigh the effect of a small step
_MAX_PASS_COUNT = 20
_MAX_GROWTH_FACTOR = np.float32(4)


class ProjectionBuffers(NamedTuple):
    proposals: Array
    """Images that are neither rounded nor bounded, with the shape of the candidates."""
    radii: Array
    probe_radii: Array
    """[slot]. Replaces the radius of a slot whose candidate is a probe."""
    scales: Array
    """[slot]. Receives the factor by which the proposal's perturbation was multiplied."""
    partial_sums: Array
    """[slot, lane]. All zero between launches."""
    dither: Array
    """[channel, row, column]. Rounding offsets near 1/2, so that equal values round differently."""
    level_count: np.float32
    """Perturbations are quantised to multiples of `1 / level_count`."""
    max_scale: np.float32


@cooperative_kernel
def project_proposal(slot: int, lane: Lane, buffers: SlotBuffers, projection: ProjectionBuffers) -> None:
    if buffers.slot_states[slot]["state"] != RUNNING:
        return
    proposals = projection.proposals
    start, stop, stride = get_column_range(lane, proposals.shape[3])
    radius = projection.probe_radii[slot] if buffers.is_probe[slot] else projection.radii[slot]
    scale = _find_scale(slot, lane, buffers, radius * projection.level_count * _MAX_NORM_FRACTION, projection)
    gain = scale * projection.level_count
    if is_first_lane(lane):
        projection.scales[slot] = scale
    for channel in range(proposals.shape[1]):
        for y in range(lane.row, proposals.shape[2], lane.row_stride):
            clean, candidate = buffers.clean[slot, channel, y], buffers.candidate[slot, channel, y]
            proposal, dither = proposals[slot, channel, y], projection.dither[channel, y]
            for x in range(start, stop, stride):
                levels = _round_offset(clean[x], proposal[x], gain, dither[x], projection.level_count)
                candidate[x] = quantise_pixel(buffers, clean[x] + np.float32(levels) / projection.level_count)


@device_function
def _find_scale(
    slot: int, lane: Lane, buffers: SlotBuffers, max_norm: np.float32, projection: ProjectionBuffers
) -> np.float32:
    """Return the largest scale found with a norm of at most `max_norm`, by bracketed secant iteration."""
    min_norm = multiply_unfused(max_norm, np.float32(1) - _TOLERANCE)
    target_norm = multiply_unfused(min_norm + max_norm, np.float32(0.5))
    lower_bound = previous_scale = previous_norm = np.float32(0)
    scale, upper_bound = np.float32(1), np.float32(np.inf)
    for _ in range(_MAX_PASS_COUNT):
        norm = _measure_norm(slot, lane, buffers, scale * projection.level_count, projection)
        if norm > max_norm:
            upper_bound = scale
        elif norm >= min_norm or scale >= projection.max_scale:
            return scale
        else:
            lower_bound = scale
        if upper_bound - lower_bound < lower_bound * _TOLERANCE * np.float32(0.25):  # norm discontinuity
            break
        next_scale = max_next_scale = min(scale * _MAX_GROWTH_FACTOR, projection.max_scale)
        if norm != previous_norm:
            inverse_slope = (scale - previous_scale) / (norm - previous_norm)
            next_scale = min(scale + multiply_unfused(target_norm - norm, inverse_slope), max_next_scale)
        if not lower_bound < next_scale < upper_bound:
            next_scale = min((lower_bound + upper_bound) * np.float32(0.5), max_next_scale)
        previous_scale, previous_norm, scale = scale, norm, next_scale
    return lower_bound


@device_function
def _measure_norm(
    slot: int, lane: Lane, buffers: SlotBuffers, gain: np.float32, projection: ProjectionBuffers
) -> np.float32:
    """Return the norm of the rounded perturbation in levels. It is a barrier: every lane must call it."""
    proposals, lane_sum = projection.proposals, np.int64(0)
    start, stop, stride = get_column_range(lane, proposals.shape[3])
    for channel in range(proposals.shape[1]):
        for y in range(lane.row, proposals.shape[2], lane.row_stride):
            clean, proposal = buffers.clean[slot, channel, y], proposals[slot, channel, y]
            dither = projection.dither[channel, y]
            for x in range(start, stop, stride):
                levels = np.int64(
                    _round_offset(clean[x], proposal[x], gain, dither[x], projection.level_count)
                )
                lane_sum += levels * levels
    lane_index, lane_count = get_flat_range(lane)
    partial_sums, squared_norm = projection.partial_sums[slot], np.int64(0)
    partial_sums[lane_index] = lane_sum
    synchronize_lanes()
    for index in range(lane_count):
        squared_norm += partial_sums[index]
    synchronize_lanes()
    partial_sums[lane_index] = 0
    return np.float32(math.sqrt(np.float32(squared_norm)))


@device_function
def _round_offset(
    clean: np.float32, proposal: np.float32, gain: np.float32, dither: np.float32, level_count: np.float32
) -> np.int32:
    """Return `(proposal - clean) * gain` in whole levels, clipped so that the pixel stays in [0, 1]."""
    clean_level = np.int32(clean * level_count + np.float32(0.5))
    level = multiply_unfused(proposal - clean, gain) + dither + np.float32(clean_level)
    return np.int32(np.int32(min(max(level, np.float32(0)), level_count)) - clean_level)
