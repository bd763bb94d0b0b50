"""Switches a slot to a second search after `max_rejections` consecutive rejected queries."""

import numpy as np

from fissure.engine.core.arrays import Array
from fissure.engine.kernels.buffers import EMPTY, RUNNING, SlotBuffers
from fissure.engine.kernels.registry import create_record_dtype, slot_kernel

HANDOVER_STATE = create_record_dtype(best_loss=np.float32, rejection_count=np.int32)


@slot_kernel
def route_query(
    slot: int,
    buffers: SlotBuffers,
    first_slot_states: Array,
    second_slot_states: Array,
    states: Array,
    max_rejections: int,
) -> None:
    """Set the slot to RUNNING in the active search. The second search starts from the last query."""
    slot_state, first_state, second_state, state = (
        buffers.slot_states[slot],
        first_slot_states[slot],
        second_slot_states[slot],
        states[slot],
    )
    first_state["state"] = second_state["state"] = EMPTY
    if slot_state["state"] != RUNNING:
        return
    if slot_state["queries"] == 0:
        second_state["queries"] = 0
    if slot_state["queries"] <= 1 or slot_state["loss"] < state["best_loss"]:
        state["best_loss"], state["rejection_count"] = slot_state["loss"], 0
    else:
        state["rejection_count"] += 1
    if second_state["queries"] > 0 or state["rejection_count"] >= max_rejections:
        second_state["state"], second_state["key"], second_state["loss"] = (
            RUNNING,
            slot_state["key"],
            slot_state["loss"],
        )
        second_state["queries"] += 1
    else:
        first_state["state"], first_state["key"], first_state["loss"] = (
            RUNNING,
            slot_state["key"],
            slot_state["loss"],
        )
        first_state["queries"] = slot_state["queries"]
