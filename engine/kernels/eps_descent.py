"""Runs a score-based search inside a radius that shrinks after each success.

The inner search proposes perturbations at the maximum eps, which are clipped to the slot's radius. When the
radius shrinks, the successful proposal is queried again. The resulting jump of the loss is subtracted from
all later losses, so that the inner search continues from that proposal.
"""

import numpy as np

from fissure.engine.core.arrays import Array
from fissure.engine.kernels.buffers import EMPTY, RUNNING, SlotBuffers, quantise_pixel
from fissure.engine.kernels.registry import Lane, create_record_dtype, pixel_kernel, slot_kernel

DESCENT_STATE = create_record_dtype(
    radius=np.float32,  # radius of the last query
    is_repeat=np.int32,  # 1 if the last query repeated a successful proposal at a smaller radius
    loss_offset=np.float32,  # inner search's loss minus the model's loss
    min_loss=np.float32,  # lowest loss that the inner search has received
)
_SUCCESS_GAIN = np.float32(0.01)


@slot_kernel
def forward_loss(
    slot: int, buffers: SlotBuffers, inner_slot_states: Array, states: Array, radii: Array
) -> None:
    """Pass the last loss to the inner search, which is paused while a successful proposal is repeated."""
    slot_state, inner_state, state = buffers.slot_states[slot], inner_slot_states[slot], states[slot]
    inner_state["state"] = EMPTY
    if slot_state["state"] != RUNNING:
        return
    if slot_state["queries"] == 0:
        inner_state["key"], inner_state["queries"], inner_state["loss"] = slot_state["key"], 0, np.float32(0)
        state["radius"], state["loss_offset"] = radii[slot], np.float32(0)
        state["min_loss"] = np.float32(np.inf)
    elif state["is_repeat"]:
        state["loss_offset"] = inner_state["loss"] - slot_state["loss"]
    else:
        inner_state["queries"] += 1
        inner_state["loss"] = slot_state["loss"] + state["loss_offset"]
        state["min_loss"] = min(state["min_loss"], inner_state["loss"])
    state["is_repeat"], state["radius"] = radii[slot] < state["radius"], radii[slot]
    if state["is_repeat"]:
        # A success must be accepted, although with a target it need not have the lowest loss.
        inner_state["loss"] = state["min_loss"] = state["min_loss"] - _SUCCESS_GAIN
    else:
        inner_state["state"] = RUNNING


@pixel_kernel
def clip_proposal(slot: int, lane: Lane, buffers: SlotBuffers, proposals: Array, radii: Array) -> None:
    if buffers.slot_states[slot]["state"] != RUNNING:
        return
    _, channel_count, height, width = proposals.shape
    radius = radii[slot]
    for channel in range(channel_count):
        for y in range(lane.row, height, lane.row_stride):
            clean, candidate = buffers.clean[slot, channel, y], buffers.candidate[slot, channel, y]
            proposal = proposals[slot, channel, y]
            for x in range(lane.column, width, lane.column_stride):
                pixel = min(max(proposal[x], clean[x] - radius), clean[x] + radius)
                candidate[x] = quantise_pixel(buffers, pixel)
