"""Shares a slot's queries between a search on the downscaled image and one at the model's input size.

The search with the lower loss receives most queries. The other is paused as PENDING_VERIFICATION.
"""

import numpy as np

from fissure.engine.core.arrays import Array
from fissure.engine.kernels.buffers import PENDING_VERIFICATION, RUNNING, SlotBuffers, quantise_pixel
from fissure.engine.kernels.registry import (
    Lane,
    create_record_dtype,
    is_first_lane,
    pixel_kernel,
    slot_kernel,
)

SCALE_STATE = create_record_dtype(
    is_fine=np.int32,  # 1 if the current query is from the search at the input size
    coarse_min_loss=np.float32,
    fine_min_loss=np.float32,
)
_QUERIES_PER_SLICE = 8  # consecutive queries of one search
_SLICES_PER_CYCLE = 8  # the search with the higher loss runs in slice 1 of each cycle


@slot_kernel
def choose_scale(
    slot: int, slot_states: Array, coarse_states: Array, fine_states: Array, states: Array
) -> None:
    """Pass the last result to the search that proposed it, and set the slot to RUNNING in the search that
    proposes the next query.
    """
    slot_state, state = slot_states[slot], states[slot]
    coarse_state, fine_state = coarse_states[slot], fine_states[slot]
    coarse_state["state"] = fine_state["state"] = slot_state["state"]
    if slot_state["state"] != RUNNING:
        return
    if slot_state["queries"] == 0:
        coarse_state["key"] = fine_state["key"] = slot_state["key"]
        coarse_state["reference_class"] = fine_state["reference_class"] = slot_state["reference_class"]
        coarse_state["queries"] = fine_state["queries"] = 0
        state["coarse_min_loss"] = state["fine_min_loss"] = np.float32(np.inf)
    else:
        last_state = fine_state if state["is_fine"] else coarse_state
        last_state["queries"] += 1
        last_state["loss"], last_state["runner_up"] = slot_state["loss"], slot_state["runner_up"]
        if state["is_fine"]:
            state["fine_min_loss"] = min(state["fine_min_loss"], slot_state["loss"])
        else:
            state["coarse_min_loss"] = min(state["coarse_min_loss"], slot_state["loss"])
    slice_index = slot_state["queries"] // _QUERIES_PER_SLICE
    if state["fine_min_loss"] == state["coarse_min_loss"]:  # equal losses: alternate the searches
        state["is_fine"] = slice_index % 2
    else:
        state["is_fine"] = (state["fine_min_loss"] < state["coarse_min_loss"]) != (
            slice_index % _SLICES_PER_CYCLE == 1
        )
    paused_state = coarse_state if state["is_fine"] else fine_state
    paused_state["state"] = PENDING_VERIFICATION


@pixel_kernel
def upsample_candidate(
    slot: int,
    lane: Lane,
    buffers: SlotBuffers,
    inner_buffers: SlotBuffers,
    row_indices: Array,
    column_indices: Array,
) -> None:
    """Upsample the inner search's perturbation, sampled at `row_indices` and `column_indices`."""
    if inner_buffers.slot_states[slot]["state"] != RUNNING:
        return
    if is_first_lane(lane):
        buffers.is_probe[slot] = inner_buffers.is_probe[slot]
    for channel in range(buffers.clean.shape[1]):
        for y in range(lane.row, len(row_indices), lane.row_stride):
            clean, candidate = buffers.clean[slot, channel, y], buffers.candidate[slot, channel, y]
            inner_clean = inner_buffers.clean[slot, channel, row_indices[y]]
            inner_candidate = inner_buffers.candidate[slot, channel, row_indices[y]]
            for x in range(lane.column, len(column_indices), lane.column_stride):
                offset = inner_candidate[column_indices[x]] - inner_clean[column_indices[x]]
                candidate[x] = quantise_pixel(buffers, clean[x] + offset)
