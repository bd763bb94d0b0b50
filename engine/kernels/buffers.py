"""The buffers that all kernels receive, and the projection of a pixel onto the valid set."""

from typing import NamedTuple

import numpy as np

from fissure.engine.core.arrays import Array
from fissure.engine.kernels.registry import Lane, create_record_dtype, device_function

EMPTY, RUNNING, PENDING_VERIFICATION, BUDGET_EXHAUSTED, INVALID_OUTPUT = range(5)
"""Slot states. Kernels modify only RUNNING slots, so a finished slot is unchanged until it is read."""
PENDING_RETRY = -1
"""State of a checkpointed slot whose candidate was written, but for which the model returned no output."""

SLOT_STATE = create_record_dtype(
    key=np.uint64,  # Philox key of the image
    state=np.int32,
    reference_class=np.int32,  # the label, or the target class in a targeted attack
    budget=np.int32,
    queries=np.int32,
    moves=np.int32,  # count of queries whose loss differed from the previous query's
    loss=np.float32,  # loss of the last query
    runner_up=np.int32,  # highest-scoring class of the last query, excluding reference_class
)


class SlotBuffers(NamedTuple):
    slot_states: Array
    """[slot]. Read-only for attacks; written by the scheduler and by `update_slot_state`."""
    clean: Array
    """[slot, channel, row, column]"""
    candidate: Array
    """The victim's input buffer, with the same shape as `clean`."""
    is_probe: Array
    """[slot]. Set by an attack while its candidate is outside the eps-ball, and so cannot be a success."""
    eps: np.float32
    eight_bit: bool


@device_function
def project_pixel(buffers: SlotBuffers, clean: np.float32, perturbation: np.float32) -> np.float32:
    """Project `clean + perturbation` onto the eps-ball, [0, 1] and, if `eight_bit`, the 8-bit grid."""
    return quantise_pixel(buffers, clean + min(max(perturbation, -buffers.eps), buffers.eps))


@device_function
def quantise_pixel(buffers: SlotBuffers, pixel: np.float32) -> np.float32:
    pixel = min(max(pixel, np.float32(0)), np.float32(1))
    if buffers.eight_bit:
        return np.float32(np.int32(pixel * np.float32(255) + np.float32(0.5))) / np.float32(255)
    return np.float32(pixel)


@device_function
def write_candidate_row(
    slot: int,
    lane: Lane,
    buffers: SlotBuffers,
    channel: int,
    y: int,
    perturbation: Array,
    scale: np.float32,
    is_probe: bool,
) -> None:
    """Write `clean + scale * perturbation` to row `y`. Unless `is_probe`, project it onto the eps-ball."""
    clean, candidate = buffers.clean[slot, channel, y], buffers.candidate[slot, channel, y]
    for x in range(lane.column, len(clean), lane.column_stride):
        offset = perturbation[x] * scale
        candidate[x] = (
            quantise_pixel(buffers, clean[x] + offset)
            if is_probe
            else project_pixel(buffers, clean[x], offset)
        )
