"""Thompson sampling over the vertices of the eps-ball whose signs are constant on square cells."""

import math
from typing import NamedTuple

import numpy as np

from fissure.engine.core.arrays import Array
from fissure.engine.kernels.buffers import EMPTY, RUNNING, SlotBuffers, project_pixel
from fissure.engine.kernels.philox import PROPOSAL, draw_index, draw_sign, draw_words
from fissure.engine.kernels.posterior import Posterior, clear_factors, encode_factor, update_posterior
from fissure.engine.kernels.registry import (
    Lane,
    cooperative_kernel,
    create_record_dtype,
    device_function,
    get_flat_range,
    is_first_lane,
    multiply_unfused,
    reduce_any,
    slot_kernel,
    synchronize_lanes,
)
from fissure.engine.kernels.windows import get_perturbation_sign

INITIAL, SAMPLING, HANDOVER, FINAL = range(4)
"""Phases. The inner search proposes the queries except in SAMPLING. In HANDOVER it restarts from the query
with the lowest loss.
"""
SAMPLER_STATE = create_record_dtype(
    phase=np.int32,
    sample_count=np.int32,  # samples that have been queried
    stall_count=np.int32,  # samples since best_loss last decreased
    is_best=np.int32,  # 1 if the last query has the lowest loss of all queries
    is_reference=np.int32,  # 1 if the last query has the lowest loss of all samples
    best_loss=np.float32,
    reference_loss=np.float32,
    loss_difference=np.float32,  # last sample's loss minus the previous reference_loss
    edge_rms=np.float32,
    scale_rms=np.float32,
    noise_scale=np.float32,
)
_MAX_DRAW_ATTEMPTS = 8  # each retry doubles the noise scale
_NOISE_FLOOR, _DECAYING_NOISE = np.float32(0.12), np.float32(0.3)
"""The initial noise scale is the sum of both constants, relative to the posterior mean's root mean square."""
_NOISE_DECAY_SAMPLES = np.float32(10)
_BLUR_RADIUS = 2
_CONTRAST_OFFSET = np.float32(1.2)
_START_PATTERN_STD, _EDGE_PATTERN_STD = np.float32(0.15), np.float32(0.3)
_INITIAL_MEAN = np.float32(1e-6)
_MIN_RMS = np.float32(1e-12)


class SamplerConfig(NamedTuple):
    cell_side: int
    initial_query_count: int
    max_stalled_samples: int
    noise_table: Array
    """[sample, cell]. Draws from the prior that all slots share."""
    position_weights: Array
    """[cell]. A factor on the prior standard deviation."""


class SamplerBuffers(NamedTuple):
    states: Array
    """[slot]"""
    best_images: Array
    """[slot, channel, row, column]"""
    signs: Array
    """[slot, cell]. The vertex in the candidate."""
    steps: Array
    """[slot, cell]. `signs` minus the reference vertex."""


@slot_kernel
def select_phase(
    slot: int, buffers: SlotBuffers, inner_slot_states: Array, states: Array, config: SamplerConfig
) -> None:
    """Record the last loss, and set the inner search RUNNING if it proposes the next query."""
    slot_state, inner_state, state = buffers.slot_states[slot], inner_slot_states[slot], states[slot]
    inner_state["state"] = EMPTY
    if slot_state["state"] != RUNNING:
        return
    query_count, loss = slot_state["queries"], slot_state["loss"]
    if query_count <= 1:  # query 0 may come from a preceding attack
        state["phase"], state["sample_count"], state["stall_count"] = INITIAL, 0, 0
    state["is_best"] = query_count == 1 or (query_count > 1 and loss < state["best_loss"])
    if state["is_best"]:
        state["best_loss"] = loss
    inner_state["key"], inner_state["loss"] = slot_state["key"], loss
    if state["phase"] == INITIAL:
        inner_state["queries"] = query_count
        if query_count >= config.initial_query_count:
            state["phase"] = SAMPLING
    elif state["phase"] == SAMPLING:
        state["sample_count"] += 1
        state["loss_difference"] = (
            loss - state["reference_loss"] if state["sample_count"] > 1 else np.float32(0)
        )
        state["is_reference"] = state["sample_count"] == 1 or loss < state["reference_loss"]
        if state["is_reference"]:
            state["reference_loss"] = loss
        state["stall_count"] = 0 if state["is_best"] else state["stall_count"] + 1
        if state["stall_count"] >= config.max_stalled_samples:
            state["phase"], inner_state["queries"], inner_state["loss"] = HANDOVER, 1, state["best_loss"]
    else:
        state["phase"] = FINAL
        inner_state["queries"] += 1
    if state["phase"] != SAMPLING:
        inner_state["state"] = RUNNING


@cooperative_kernel
def sample_vertex(
    slot: int,
    lane: Lane,
    buffers: SlotBuffers,
    sampler: SamplerBuffers,
    posterior: Posterior,
    config: SamplerConfig,
) -> None:
    """Update the posterior with the last sample, and write the next sample."""
    state = sampler.states[slot]
    if buffers.slot_states[slot]["state"] != RUNNING or state["phase"] == FINAL:
        return
    if state["is_best"]:
        _copy_image(lane, sampler.best_images[slot], buffers.candidate[slot])
    if state["phase"] == HANDOVER:
        _copy_image(lane, buffers.candidate[slot], sampler.best_images[slot])
        clear_factors(slot, lane, posterior)  # so that a stored search state compresses well
    if state["phase"] != SAMPLING:
        return
    synchronize_lanes()
    if state["sample_count"] == 0:
        _initialise_prior(slot, lane, buffers, sampler, posterior, config)
    elif state["sample_count"] > 1:
        update_posterior(slot, lane, posterior, sampler.steps[slot], state["loss_difference"])
    if is_first_lane(lane):
        decay = np.float32(1) + np.float32(state["sample_count"]) / _NOISE_DECAY_SAMPLES
        relative_noise = _NOISE_FLOOR + _DECAYING_NOISE / np.float32(math.sqrt(decay))
        state["noise_scale"] = relative_noise * _compute_rms(posterior.means[slot])
    if state["sample_count"] == 0 or state["is_reference"]:
        first_index, stride = get_flat_range(lane)
        for cell in range(first_index, sampler.steps.shape[1], stride):
            sampler.steps[slot, cell] = np.float32(0)
    synchronize_lanes()
    for attempt in range(_MAX_DRAW_ATTEMPTS):
        if reduce_any(_draw_vertex(slot, lane, buffers, sampler, posterior, config, attempt)):
            return


@device_function
def _copy_image(lane: Lane, destination: Array, source: Array) -> None:
    for channel in range(source.shape[0]):
        for y in range(lane.row, source.shape[1], lane.row_stride):
            for x in range(lane.column, source.shape[2], lane.column_stride):
                destination[channel, y, x] = source[channel, y, x]


@device_function
def _compute_rms(values: Array) -> np.float32:
    square_sum = np.float32(0)
    for index in range(len(values)):
        square_sum += multiply_unfused(values[index], values[index])
    return max(np.float32(math.sqrt(square_sum / np.float32(len(values)))), _MIN_RMS)


@device_function
def _draw_vertex(
    slot: int,
    lane: Lane,
    buffers: SlotBuffers,
    sampler: SamplerBuffers,
    posterior: Posterior,
    config: SamplerConfig,
    attempt: int,
) -> bool:
    """Write the vertex that minimises the linear loss under the posterior mean plus noise. Return True if it
    differs from the reference vertex in `lane`.
    """
    slot_state, signs, step = buffers.slot_states[slot], sampler.signs[slot], sampler.steps[slot]
    mean, scales = posterior.means[slot], posterior.scales[slot]
    first_word, second_word, first_sign_word, second_sign_word = draw_words(
        slot_state, PROPOSAL, slot_state["queries"], attempt
    )
    first_noise = config.noise_table[draw_index(first_word, len(config.noise_table))]
    second_noise = config.noise_table[draw_index(second_word, len(config.noise_table))]
    noise_scale = sampler.states[slot]["noise_scale"] * np.float32(1 << attempt) * draw_sign(first_sign_word)
    second_sign, is_changed = draw_sign(second_sign_word), False
    first_index, stride = get_flat_range(lane)
    for cell in range(first_index, len(signs), stride):
        noise = multiply_unfused(
            noise_scale * scales[cell], first_noise[cell] + second_sign * second_noise[cell]
        )
        sign = np.float32(-1) if mean[cell] + noise > 0 else np.float32(1)
        if sign != signs[cell]:
            step[cell] += sign - signs[cell]
            signs[cell] = sign
            channel, top, bottom, left, right = _get_cell_bounds(buffers, config, cell)
            for y in range(top, bottom):
                for x in range(left, right):
                    buffers.candidate[slot, channel, y, x] = project_pixel(
                        buffers, buffers.clean[slot, channel, y, x], sign * buffers.eps
                    )
        is_changed |= step[cell] != 0
    return is_changed


@device_function
def _get_grid_size(buffers: SlotBuffers, config: SamplerConfig) -> tuple[int, int]:
    height, width = buffers.clean.shape[2:]
    return (height - 1) // config.cell_side + 1, (width - 1) // config.cell_side + 1


@device_function
def _get_cell_bounds(
    buffers: SlotBuffers, config: SamplerConfig, cell: int
) -> tuple[int, int, int, int, int]:
    """Return the channel, and the start and end of the pixel rows and columns."""
    row_count, column_count = _get_grid_size(buffers, config)
    top, left = cell // column_count % row_count * config.cell_side, cell % column_count * config.cell_side
    height, width = buffers.clean.shape[2:]
    bottom, right = min(top + config.cell_side, height), min(left + config.cell_side, width)
    return cell // (row_count * column_count), top, bottom, left, right


@device_function
def _compute_local_mean(buffers: SlotBuffers, config: SamplerConfig, values: Array, cell: int) -> np.float32:
    """Average the absolute `values` of one channel within `_BLUR_RADIUS` cells of `cell`."""
    row_count, column_count = _get_grid_size(buffers, config)
    row, column, radius = cell // column_count % row_count, cell % column_count, _BLUR_RADIUS
    absolute_sum, cell_count = np.float32(0), 0
    for row_offset in range(-min(radius, row), min(radius + 1, row_count - row)):
        for column_offset in range(-min(radius, column), min(radius + 1, column_count - column)):
            absolute_sum += abs(values[cell + row_offset * column_count + column_offset])
            cell_count += 1
    return absolute_sum / np.float32(cell_count)


@device_function
def _initialise_prior(
    slot: int,
    lane: Lane,
    buffers: SlotBuffers,
    sampler: SamplerBuffers,
    posterior: Posterior,
    config: SamplerConfig,
) -> None:
    """Scale the prior by each cell's contrast and clipped range, and set its two patterns.

    The gradient is often correlated with the best signs so far, and with the image's edges.
    """
    state, scales, mean = sampler.states[slot], posterior.scales[slot], posterior.means[slot]
    brightness, edges, signs = sampler.steps[slot], posterior.cross_covariances[slot], sampler.signs[slot]
    first_index, stride = get_flat_range(lane)
    for cell in range(first_index, len(scales), stride):
        channel, top, bottom, left, right = _get_cell_bounds(buffers, config, cell)
        pixel_sum, range_sum, sign_sum = np.float32(0), np.float32(0), 0
        for y in range(top, bottom):
            for x in range(left, right):
                pixel = buffers.clean[slot, channel, y, x]
                pixel_sum += pixel
                range_sum += min(pixel, buffers.eps) + min(np.float32(1) - pixel, buffers.eps)
                sign_sum += get_perturbation_sign(sampler.best_images[slot, channel, y, x], pixel)
        brightness[cell] = pixel_sum / np.float32((bottom - top) * (right - left))
        scales[cell], signs[cell] = range_sum / buffers.eps, np.float32(-1 if sign_sum < 0 else 1)
    synchronize_lanes()
    for cell in range(first_index, len(scales), stride):
        edges[cell] = (brightness[cell] - _compute_local_mean(buffers, config, brightness, cell)) * scales[
            cell
        ]
    synchronize_lanes()
    if is_first_lane(lane):
        state["edge_rms"], posterior.states[slot]["observation_count"] = _compute_rms(edges), 0
    synchronize_lanes()
    for cell in range(first_index, len(scales), stride):
        contrast = _compute_local_mean(buffers, config, edges, cell) / state["edge_rms"]
        scales[cell] *= np.float32(math.sqrt(contrast + _CONTRAST_OFFSET)) * config.position_weights[cell]
    synchronize_lanes()
    if is_first_lane(lane):
        state["scale_rms"] = _compute_rms(scales)
    synchronize_lanes()
    for cell in range(first_index, len(scales), stride):
        scales[cell] /= state["scale_rms"]
        mean[cell] = -_INITIAL_MEAN * signs[cell] * scales[cell]
        posterior.factors[slot, 0, cell] = encode_factor(_START_PATTERN_STD * signs[cell] * scales[cell])
        posterior.factors[slot, 1, cell] = encode_factor(_EDGE_PATTERN_STD * edges[cell] / state["edge_rms"])
        signs[cell] = np.float32(0)  # differs from any sample, so the first writes every pixel
    synchronize_lanes()
