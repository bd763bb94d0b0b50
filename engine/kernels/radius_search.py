"""Label-only loss for a random search: the radius at which a proposal's signs are adversarial.

The inner search has separate slot states and candidates. A proposal is queried slightly below the incumbent's
radius. If it is adversarial, it is accepted and queried at decreasing radii until it no longer is.
"""

import numpy as np

from fissure.engine.core.arrays import Array
from fissure.engine.kernels.buffers import EMPTY, RUNNING, SlotBuffers
from fissure.engine.kernels.dither import perturb_pixel
from fissure.engine.kernels.registry import (
    Lane,
    Record,
    create_record_dtype,
    device_function,
    pixel_kernel,
    slot_kernel,
)
from fissure.engine.kernels.windows import get_perturbation_sign

RADIUS_STATE = create_record_dtype(
    radius=np.float32,  # radius at which the incumbent is adversarial; 0 if unknown
    trial_radius=np.float32,  # radius of the current query
    relative_step=np.float32,  # 1 - trial_radius / radius
    gain=np.float32,  # sum of the current proposal's successful relative steps
)
_MIN_STEP, _INITIAL_STEP, _MAX_STEP = np.float32(0.001), np.float32(0.05), np.float32(0.25)
_RADIUS_GROWTH_FACTOR = np.float32(1.5)


@slot_kernel
def choose_radius(
    slot: int,
    buffers: SlotBuffers,
    inner_slot_states: Array,
    states: Array,
    radii: Array,
    initial_query_count: int,
) -> None:
    """Set the next query's radius. The first `initial_query_count` queries are at eps."""
    slot_state, inner_state, state = buffers.slot_states[slot], inner_slot_states[slot], states[slot]
    inner_state["state"] = EMPTY  # RUNNING only when a new proposal is needed
    if slot_state["state"] != RUNNING:
        return
    eps = radii[slot]
    if slot_state["queries"] == 0:
        inner_state["state"], inner_state["key"], inner_state["reference_class"] = (
            RUNNING,
            slot_state["key"],
            slot_state["reference_class"],
        )
        inner_state["queries"], inner_state["loss"] = 0, np.float32(0)
        state["radius"], state["trial_radius"] = np.float32(0), eps
        state["relative_step"], state["gain"] = _INITIAL_STEP, np.float32(0)
    elif slot_state["loss"] == 0 and state["trial_radius"] > eps:
        state["gain"] += state["relative_step"]
        state["radius"], state["relative_step"] = (
            state["trial_radius"],
            min(state["relative_step"] * np.float32(2), _MAX_STEP),
        )
    else:
        _reject_query(state, slot_state["queries"] >= initial_query_count)
        inner_state["state"], inner_state["queries"] = RUNNING, inner_state["queries"] + 1
        inner_state["loss"] -= state["gain"]
        state["gain"] = np.float32(0)
    if state["radius"] > 0:
        state["trial_radius"] = max(state["radius"] * (np.float32(1) - state["relative_step"]), eps)
    buffers.is_probe[slot] = state["trial_radius"] > eps


@device_function
def _reject_query(state: Record, may_grow: bool) -> None:
    if state["gain"] > 0:
        state["relative_step"] = max(state["relative_step"] / np.float32(4), _MIN_STEP)
    elif state["radius"] > 0:
        state["relative_step"] = max(state["relative_step"] * np.float32(0.9), _MIN_STEP)
    elif state["trial_radius"] >= 1:  # no adversarial radius: accept every proposal (random walk)
        state["gain"] = _MIN_STEP
    elif may_grow:
        state["trial_radius"] = min(state["trial_radius"] * _RADIUS_GROWTH_FACTOR, np.float32(1))


@pixel_kernel
def scale_proposal(
    slot: int, lane: Lane, buffers: SlotBuffers, proposals: Array, states: Array, dither: Array
) -> None:
    """Write the candidate from the signs of the inner search's proposal, scaled to `trial_radius`."""
    if buffers.slot_states[slot]["state"] != RUNNING:
        return
    _, channel_count, height, width = proposals.shape
    radius = states[slot]["trial_radius"]
    for channel in range(channel_count):
        for y in range(lane.row, height, lane.row_stride):
            clean, candidate = buffers.clean[slot, channel, y], buffers.candidate[slot, channel, y]
            proposal, dither_row = proposals[slot, channel, y], dither[channel, y]
            for x in range(lane.column, width, lane.column_stride):
                is_positive = get_perturbation_sign(proposal[x], clean[x]) > 0
                candidate[x] = perturb_pixel(buffers, clean[x], is_positive, radius, dither_row[x])
