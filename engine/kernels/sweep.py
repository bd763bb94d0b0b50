"""Flips the blocks of a grid one at a time, and refines the grid after each pass.

A robust model is nearly linear inside the eps-ball, so each block has an optimal sign. Visiting every block
once finds those signs in far fewer queries than randomly positioned windows do.
"""

import numpy as np

from fissure.engine.kernels.buffers import SlotBuffers
from fissure.engine.kernels.philox import PROPOSAL, draw_index, draw_words
from fissure.engine.kernels.registry import Record, create_record_dtype, device_function
from fissure.engine.kernels.windows import get_perturbation_sign

SWEEP = create_record_dtype(
    side=np.int32, is_per_channel=np.int32, visited_count=np.int32, pass_count=np.int32
)
_INITIAL_BLOCKS_PER_SIDE = 8  # along the longer side
_PRIME_STRIDE = 2_654_435_761  # exceeds any block_count, so each block is visited once per pass
_SAMPLES_PER_SIDE = 8  # pixels sampled along a block's side to estimate its majority sign


@device_function
def initialize_sweep(buffers: SlotBuffers, sweep: Record) -> None:
    longer_side = max(buffers.clean.shape[2], buffers.clean.shape[3])
    sweep["side"] = (longer_side + _INITIAL_BLOCKS_PER_SIDE - 1) // _INITIAL_BLOCKS_PER_SIDE
    sweep["is_per_channel"] = sweep["visited_count"] = sweep["pass_count"] = 0


@device_function
def select_next_flip(
    slot: int, buffers: SlotBuffers, sweep: Record, window: Record, first_pattern: int
) -> None:
    """Set `window` to the next block, with the opposite of that block's majority sign."""
    _, channel_count, height, width = buffers.clean.shape
    block_side = sweep["side"]
    row_count, column_count = (height + block_side - 1) // block_side, (width + block_side - 1) // block_side
    block_count = row_count * column_count * (channel_count if sweep["is_per_channel"] else 1)
    start_block = draw_index(
        draw_words(buffers.slot_states[slot], PROPOSAL, sweep["pass_count"], 2**31)[0], block_count
    )
    block_index = (start_block + np.int64(sweep["visited_count"]) * _PRIME_STRIDE) % block_count
    window["top"], window["left"] = (
        block_index // column_count % row_count * block_side,
        block_index % column_count * block_side,
    )
    window["height"], window["width"] = (
        min(block_side, height - window["top"]),
        min(block_side, width - window["left"]),
    )
    window["pattern_top"] = window["pattern_left"] = colour_index = 0
    for channel in range(channel_count):
        is_selected = not sweep["is_per_channel"] or channel == block_index // (row_count * column_count)
        colour_index = 3 * colour_index + (
            1 - _compute_majority_sign(slot, buffers, window, channel) if is_selected else 1
        )
    window["pattern"], window["sign"] = first_pattern + colour_index, np.float32(1)

    sweep["visited_count"] += 1
    if sweep["visited_count"] == block_count:
        sweep["visited_count"], sweep["pass_count"] = 0, sweep["pass_count"] + 1
        if sweep["pass_count"] == 2 and channel_count > 1:
            sweep["is_per_channel"] = 1
        else:
            sweep["side"] = (block_side + 1) // 2 if block_side > 1 else 1 + sweep["pass_count"] % 2


@device_function
def _compute_majority_sign(slot: int, buffers: SlotBuffers, window: Record, channel: int) -> int:
    sign_sum, stride = 0, max(window["height"], window["width"]) // _SAMPLES_PER_SIDE + 1
    for y in range(window["top"], window["top"] + window["height"], stride):
        for x in range(window["left"], window["left"] + window["width"], stride):
            sign_sum += get_perturbation_sign(
                buffers.candidate[slot, channel, y, x], buffers.clean[slot, channel, y, x]
            )
    return -1 if sign_sum < 0 else 1
