"""Natural evolution strategies over a vector, one query at a time.

An iteration queries the centre, then `pair_count` antithetic pairs of probes around it. After the last
probe, the centre takes a step against the estimated gradient.
"""

import math
import statistics
from typing import NamedTuple

import numpy as np

from fissure.engine.core.arrays import Array
from fissure.engine.kernels.buffers import RUNNING, SlotBuffers, write_candidate_row
from fissure.engine.kernels.philox import NOISE, draw_words
from fissure.engine.kernels.registry import (
    Lane,
    Record,
    create_record_dtype,
    device_function,
    get_flat_range,
    multiply_unfused,
    pixel_kernel,
    slot_kernel,
)

ITERATION_STATE = create_record_dtype(
    iteration=np.int32,
    phase=np.int32,  # next query: 0 is the centre, odd adds the noise, even subtracts it
    rate=np.float32,
    first_loss=np.float32,  # loss of the current pair's first probe
    weight=np.float32,  # coefficient of the last pair's noise in the gradient estimate
    squared_weight_sum=np.float32,  # sum of weight**2 over the current iteration
    history_count=np.int32,  # centre losses recorded since the last rate change
)

NORMAL_QUANTILES = np.array(
    [statistics.NormalDist().inv_cdf((n + 0.5) / 256) for n in range(256)], np.float32
)
"""Lookup table indexed by a random byte: 16 normal samples per Philox draw, identical on every device."""
_NORMALS_PER_DRAW = 16
_LOW_LOSS_THRESHOLD = np.float32(0.6)  # below this loss, any increase counts as a plateau


class NesConfig(NamedTuple):
    pair_count: int
    sigma: np.float32
    rate: np.float32
    min_rate: np.float32
    momentum: np.float32
    normalise: bool
    """Scale each gradient to a root mean square of 1, so that `rate` is independent of the logit scale."""
    bound: np.float32
    """Maximum absolute value of each coordinate of the centre."""
    plateau_threshold: np.float32


class NesVectors(NamedTuple):
    """Each array has the shape [slot, coordinate]."""

    centre: Array
    noise: Array
    gradient: Array
    velocity: Array
    probe: Array


@slot_kernel
def record_loss(
    slot: int, slot_states: Array, iteration_states: Array, loss_histories: Array, config: NesConfig
) -> None:
    """Record the loss of the last query, and advance `phase`."""
    slot_state, state = slot_states[slot], iteration_states[slot]
    if slot_state["state"] != RUNNING:
        return
    if slot_state["queries"] == 0:
        state["iteration"] = state["phase"] = state["history_count"] = 0
        state["rate"] = config.rate
        return
    if state["phase"] == 0:
        _reduce_rate_on_plateau(state, loss_histories[slot], slot_state["loss"], config)
        state["squared_weight_sum"] = np.float32(0)
    elif state["phase"] % 2 == 1:
        state["first_loss"] = slot_state["loss"]
    else:
        state["weight"] = (state["first_loss"] - slot_state["loss"]) / np.float32(2 * config.pair_count)
        state["squared_weight_sum"] += multiply_unfused(state["weight"], state["weight"])
    state["phase"] += 1
    if state["phase"] > 2 * config.pair_count:
        state["phase"] = 0
        state["iteration"] += 1


@device_function
def _reduce_rate_on_plateau(state: Record, loss_history: Array, loss: np.float32, config: NesConfig) -> None:
    """Halve the rate if the loss has increased over the last `len(loss_history)` iterations."""
    loss_history[state["history_count"] % len(loss_history)] = loss
    state["history_count"] += 1
    if state["history_count"] >= len(loss_history):
        oldest_loss = loss_history[state["history_count"] % len(loss_history)]
        if loss > oldest_loss + config.plateau_threshold or oldest_loss < loss < _LOW_LOSS_THRESHOLD:
            state["rate"] = max(state["rate"] * np.float32(0.5), config.min_rate)
            state["history_count"] = 0


@pixel_kernel
def accumulate_gradient(
    slot: int, lane: Lane, slot_states: Array, iteration_states: Array, vectors: NesVectors, config: NesConfig
) -> None:
    """Add a completed pair to the gradient estimate, and update the centre at the end of an iteration."""
    slot_state, state = slot_states[slot], iteration_states[slot]
    if slot_state["state"] != RUNNING:
        return
    centre, noise, gradient, velocity = (
        vectors.centre[slot],
        vectors.noise[slot],
        vectors.gradient[slot],
        vectors.velocity[slot],
    )
    first_index, stride = get_flat_range(lane)
    weight = state["weight"]
    if slot_state["queries"] == 0:
        for index in range(first_index, len(centre), stride):
            gradient[index] = velocity[index] = np.float32(0)
    elif state["phase"] == 0:
        gradient_scale = np.float32(1) - config.momentum
        if config.normalise and state["squared_weight_sum"] > 0:
            # The noise vectors are independent with unit variance, so the weights determine the RMS.
            gradient_scale /= np.float32(math.sqrt(state["squared_weight_sum"]))
        for index in range(first_index, len(centre), stride):
            gradient_sum = gradient[index] + multiply_unfused(weight, noise[index])
            decayed_velocity = multiply_unfused(config.momentum, velocity[index])
            velocity[index] = decayed_velocity + multiply_unfused(gradient_scale, gradient_sum)
            step = multiply_unfused(state["rate"], velocity[index])
            centre[index] = min(max(centre[index] - step, -config.bound), config.bound)
            gradient[index] = np.float32(0)
    elif state["phase"] > 1 and state["phase"] % 2 == 1:
        for index in range(first_index, len(centre), stride):
            gradient[index] += multiply_unfused(weight, noise[index])


@pixel_kernel
def sample_noise(
    slot: int, lane: Lane, slot_states: Array, iteration_states: Array, noise: Array, quantiles: Array
) -> None:
    slot_state, state = slot_states[slot], iteration_states[slot]
    if slot_state["state"] != RUNNING or state["phase"] % 2 == 0:
        return
    first_index, stride = get_flat_range(lane)
    dimension_count = noise.shape[1]
    for start in range(first_index * _NORMALS_PER_DRAW, dimension_count, stride * _NORMALS_PER_DRAW):
        words = draw_words(slot_state, NOISE + state["phase"], state["iteration"], start)
        for byte_index in range(min(_NORMALS_PER_DRAW, dimension_count - start)):
            noise[slot, start + byte_index] = quantiles[
                (words[byte_index >> 2] >> np.uint64(8 * (byte_index & 3))) & np.uint64(255)
            ]


@pixel_kernel
def compute_probe(
    slot: int, lane: Lane, slot_states: Array, iteration_states: Array, vectors: NesVectors, config: NesConfig
) -> None:
    phase = iteration_states[slot]["phase"]
    if slot_states[slot]["state"] != RUNNING:
        return
    noise_scale = np.float32(0) if phase == 0 else config.sigma if phase % 2 == 1 else -config.sigma
    centre, noise, probe = vectors.centre[slot], vectors.noise[slot], vectors.probe[slot]
    first_index, stride = get_flat_range(lane)
    for index in range(first_index, len(probe), stride):
        probe[index] = centre[index] + multiply_unfused(noise_scale, noise[index])


@pixel_kernel
def apply_perturbation(
    slot: int, lane: Lane, buffers: SlotBuffers, perturbations: Array, scale: np.float32
) -> None:
    """Write the candidate from `perturbations`, which has the shape [slot, value], times `scale`."""
    if buffers.slot_states[slot]["state"] != RUNNING:
        return
    _, channel_count, height, width = buffers.clean.shape
    for row in range(lane.row, channel_count * height, lane.row_stride):
        channel, y = divmod(row, height)
        row_values = perturbations[slot, row * width : (row + 1) * width]
        write_candidate_row(slot, lane, buffers, channel, y, row_values, scale, False)
