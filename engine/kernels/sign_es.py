"""An evolution strategy over the vertices of the eps-ball, with no incumbent.

A sample is `clean + radius * sign(mean + noise)`, where `noise` is a random crop of a table that all slots
share. `mean`, the noise and the weights are integers, so the update is exact on every device.
"""

import math
from typing import NamedTuple

import numpy as np

from fissure.engine.core.arrays import Array
from fissure.engine.kernels.buffers import RUNNING, SlotBuffers
from fissure.engine.kernels.dither import perturb_pixel
from fissure.engine.kernels.philox import PROPOSAL, draw_index, draw_words
from fissure.engine.kernels.registry import (
    Lane,
    Record,
    create_record_dtype,
    device_function,
    pixel_kernel,
    slot_kernel,
)
from fissure.engine.kernels.windows import get_perturbation_sign

NOISE_SCALE = 32
"""The standard deviation of the int8 noise table."""
WEIGHT_SCALE = 4096
"""The fixed-point value of a weight of 1. `mean` is in units of 1 / (NOISE_SCALE * WEIGHT_SCALE)."""

ITERATION_LENGTH = 21
"""Queries per iteration: `sign(mean)` at eps, followed by the samples."""

SAMPLE = create_record_dtype(
    top=np.int32,  # offset of the crop in the noise table
    left=np.int32,
    weight=np.int32,  # fixed-point coefficient of the noise crop
)
SEARCH_STATE = create_record_dtype(
    radius=np.float32,  # L-infinity radius of the samples
    mean_loss=np.float32,  # moving average of the samples' loss
    mean_deviation=np.float32,  # moving average of the samples' absolute distance from mean_loss
    observation_count=np.int32,  # count of samples; if label_only, of adversarial samples
)
UPDATE, QUERY = range(2)
"""Indices of a slot's SAMPLE records: UPDATE is added to `mean`, and QUERY is queried next."""

_AVERAGED_SAMPLE_COUNT = 16
_MAX_DEVIATION = np.float32(3)  # in units of mean_deviation
_RADIUS_FACTOR = np.float32(1.015)
_INITIAL_RADIUS_FACTOR = np.float32(1.25)  # applies until the first adversarial sample


class StrategyConfig(NamedTuple):
    label_only: bool
    rate: np.float32
    """In units of 1 / WEIGHT_SCALE."""
    max_mean: np.int32
    initial_mean: np.int32


@slot_kernel
def choose_sample(
    slot: int, buffers: SlotBuffers, states: Array, samples: Array, noise: Array, config: StrategyConfig
) -> None:
    """Convert the last loss into the weight of its sample, and draw the next sample."""
    slot_state, state = buffers.slot_states[slot], states[slot]
    if slot_state["state"] != RUNNING:
        return
    update_sample, query_sample = samples[slot, UPDATE], samples[slot, QUERY]
    phase = slot_state["queries"] % ITERATION_LENGTH
    if slot_state["queries"] <= 1:  # query 0 may come from a preceding attack
        state["radius"], state["observation_count"] = buffers.eps, 0
        query_sample["top"] = query_sample["left"] = 0
    update_sample["top"], update_sample["left"] = query_sample["top"], query_sample["left"]
    update_sample["weight"] = 0
    if slot_state["queries"] > 0 and phase != 1:
        if config.label_only:
            update_sample["weight"] = _compute_label_weight(
                state, slot_state["loss"] == 0, buffers.eps, config
            )
        else:
            update_sample["weight"] = _compute_loss_weight(state, slot_state["loss"], config)

    if phase == 0:
        query_sample["weight"] = 0
    else:
        top_word, left_word, _, _ = draw_words(slot_state, PROPOSAL, slot_state["queries"], 0)
        query_sample["weight"] = WEIGHT_SCALE
        query_sample["top"] = draw_index(top_word, noise.shape[1] - buffers.clean.shape[2] + 1)
        query_sample["left"] = draw_index(left_word, noise.shape[2] - buffers.clean.shape[3] + 1)
    buffers.is_probe[slot] = phase > 0 and state["radius"] > buffers.eps


@device_function
def _compute_loss_weight(state: Record, loss: np.float32, config: StrategyConfig) -> int:
    """Weight `loss` against a moving average, which needs half as many queries as antithetic sampling."""
    state["observation_count"] += 1
    if state["observation_count"] == 1:
        state["mean_loss"], state["mean_deviation"] = loss, np.float32(0)
    deviation = state["mean_loss"] - loss
    window_length = np.float32(min(state["observation_count"], _AVERAGED_SAMPLE_COUNT))
    state["mean_loss"] -= deviation / window_length
    state["mean_deviation"] += (abs(deviation) - state["mean_deviation"]) / window_length
    if not 0 < state["mean_deviation"] < math.inf:
        return 0
    return int(config.rate * min(max(deviation / state["mean_deviation"], -_MAX_DEVIATION), _MAX_DEVIATION))


@device_function
def _compute_label_weight(
    state: Record, is_adversarial: bool, eps: np.float32, config: StrategyConfig
) -> int:
    """Track the radius at which half of the samples are adversarial, where a label is most informative."""
    if is_adversarial:
        state["observation_count"] += 1
        state["radius"] = max(state["radius"] / _RADIUS_FACTOR, eps / np.float32(8))
        return int(config.rate)
    growth_factor = _RADIUS_FACTOR if state["observation_count"] else _INITIAL_RADIUS_FACTOR
    state["radius"] = min(state["radius"] * growth_factor, np.float32(1))
    return -int(config.rate) if state["observation_count"] else 0


@pixel_kernel
def write_sample(
    slot: int,
    lane: Lane,
    buffers: SlotBuffers,
    states: Array,
    samples: Array,
    noise: Array,
    config: StrategyConfig,
    means: Array,
    texture: Array,
    dither: Array,
) -> None:
    """Add the weighted last sample to `mean`, and write the next candidate."""
    slot_state, update_sample, query_sample = (
        buffers.slot_states[slot],
        samples[slot, UPDATE],
        samples[slot, QUERY],
    )
    if slot_state["state"] != RUNNING:
        return
    _, channel_count, height, width = means.shape
    update_weight, query_weight, max_mean = update_sample["weight"], query_sample["weight"], config.max_mean
    radius = states[slot]["radius"] if query_weight else buffers.eps
    for channel in range(channel_count):
        for y in range(lane.row, height, lane.row_stride):
            mean_row, clean = means[slot, channel, y], buffers.clean[slot, channel, y]
            update_noise = noise[channel, update_sample["top"] + y, update_sample["left"] :]
            query_noise = noise[channel, query_sample["top"] + y, query_sample["left"] :]
            candidate, dither_row = buffers.candidate[slot, channel, y], dither[channel, y]
            if slot_state["queries"] == 0:
                for x in range(lane.column, width, lane.column_stride):
                    mean_row[x] = 1 if texture[channel, y, x] > 0 else -1
            elif slot_state["queries"] == 1:
                for x in range(lane.column, width, lane.column_stride):
                    mean_row[x] = config.initial_mean * get_perturbation_sign(candidate[x], clean[x])
            for x in range(lane.column, width, lane.column_stride):
                mean = min(max(mean_row[x] + update_weight * update_noise[x], -max_mean), max_mean)
                mean_row[x] = mean
                is_positive = mean + query_weight * query_noise[x] >= 0
                candidate[x] = perturb_pixel(buffers, clean[x], is_positive, radius, dither_row[x])
