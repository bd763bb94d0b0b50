"""Edits of one window of a real-valued perturbation: the proposals of the L2 searches."""

import math
from typing import NamedTuple

import numpy as np

from fissure.engine.core.arrays import Array
from fissure.engine.kernels.buffers import RUNNING, SlotBuffers
from fissure.engine.kernels.philox import PROPOSAL, draw_index, draw_sign, draw_uniform, draw_words
from fissure.engine.kernels.registry import (
    Lane,
    Record,
    create_record_dtype,
    device_function,
    get_column_range,
    multiply_unfused,
    pixel_kernel,
)
from fissure.engine.kernels.windows import Patterns, get_tiled_sign

REPLACE, PASTE, AMPLIFY, ADD_PATTERN, ADD_DETAIL = range(5)
"""REPLACE tiles a pattern over the image, and PASTE over a window, at that window's root mean square. The
others taper towards the window's border, and can be negated. ADD_DETAIL adds a finite difference of the
clean image, with which the gradient of a robust model correlates."""
GRADIENT, CURVATURE, ANISOTROPY = range(3)
"""The patterns of ADD_DETAIL: a first difference, a second difference, and a second difference minus the
perpendicular second difference.
"""
PATTERN_SCALE = 32
"""The root mean square of each int8 pattern."""

EDIT_KIND = create_record_dtype(
    operation=np.int32,
    first_pattern=np.int32,
    pattern_count=np.int32,
    side=np.float32,  # typical window side, in pixels
    step=np.float32,  # initial step size
)
EDIT = create_record_dtype(
    operation=np.int32,
    top=np.int32,  # the window may extend past the image
    left=np.int32,
    height=np.int32,
    width=np.int32,
    pattern=np.int32,
    pattern_top=np.int32,  # pattern coordinate at the window's corner; for ADD_DETAIL, a neighbour's offset
    pattern_left=np.int32,
    sign=np.float32,  # amplitude of the pattern
    weight=np.float32,  # interpolation weight from the centre to the previous proposal
    rescales=np.int32,  # 1 if the centre is multiplied by the previous proposal's scale
)

_ONE = np.float32(1)
_REPLACE_SIDE = np.float32(1.6)  # relative to the image side; the pattern tapers slightly at the border
_REPLACE_GAIN = np.float32(1.3)  # the inverse root mean square of the taper weights inside the image
_WINDOW_GAIN = np.float32(15 / 8)  # the inverse root mean square of the taper weights in a window
_DETAIL_SATURATION = np.float32(0.06)
_MAX_POSITION_COUNT = 10
_SAMPLES_PER_SIDE = 8
_MAX_OVERSHOOT = np.float32(0.25)
"""Maximum distance of the centre outside [0, 1], so that a small step leaves a clipped pixel unchanged."""


class EditBuffers(NamedTuple):
    edits: Array
    centres: Array
    """[slot, channel, row, column]. The perturbation that is edited."""
    patterns: Patterns


@device_function
def draw_replacement(
    slot: int, buffers: SlotBuffers, edit_buffers: EditBuffers, pattern: int, radius: np.float32
) -> None:
    edit, (channel_count, height, width) = edit_buffers.edits[slot], buffers.clean.shape[1:]
    edit["operation"], edit["pattern"] = REPLACE, pattern
    edit["height"] = int(np.float32(height) * _REPLACE_SIDE) + 1
    edit["width"] = int(np.float32(width) * _REPLACE_SIDE) + 1
    edit["top"], edit["left"] = (height - edit["height"]) // 2, (width - edit["width"]) // 2
    edit["sign"] = radius * _REPLACE_GAIN / _compute_sqrt(channel_count * height * width)
    _draw_pattern_offset(buffers.slot_states[slot], edit, edit_buffers.patterns)


@device_function
def draw_edit(
    slot: int, buffers: SlotBuffers, edit_buffers: EditBuffers, kind: Record, preferred_pattern: int,
    step: np.float32, radius: np.float32,
) -> None:  # fmt: skip
    """Sample an edit of `kind`. `step` is the peak gain minus 1 for AMPLIFY, a multiplier of the window side
    for PASTE, and otherwise a fraction of `radius`.
    """
    slot_state, edit = buffers.slot_states[slot], edit_buffers.edits[slot]
    pattern_word, choice_word, height_word, width_word = draw_words(
        slot_state, PROPOSAL, slot_state["queries"], 1
    )
    edit["operation"] = kind["operation"]
    edit["pattern"] = kind["first_pattern"] + draw_index(pattern_word, kind["pattern_count"])
    is_paste = kind["operation"] == PASTE
    if is_paste and draw_index(choice_word, 2) == 0:
        edit["pattern"] = preferred_pattern
    side = kind["side"] * (step if is_paste else _ONE)
    edit["height"], edit["width"] = _draw_side(side, height_word), _draw_side(side, width_word)
    _draw_position(slot, buffers, edit, 1 if is_paste else _MAX_POSITION_COUNT)
    _draw_pattern_offset(slot_state, edit, edit_buffers.patterns)
    if is_paste:
        edit["sign"] = _sample_root_mean_square(slot, buffers, edit_buffers)
    elif kind["operation"] == AMPLIFY:
        edit["sign"] = step * draw_sign(choice_word)
    else:
        root_size = _compute_sqrt(buffers.clean.shape[1] * edit["height"] * edit["width"])
        edit["sign"] = step * draw_sign(choice_word) * radius * _WINDOW_GAIN / root_size


@device_function
def _compute_sqrt(value_count: int) -> np.float32:
    return np.float32(math.sqrt(np.float32(value_count)))


@device_function
def _draw_side(side: np.float32, word: np.uint64) -> int:
    """Return a random length from 2/3 to 3/2 of `side`."""
    return int(side * np.float32(5 / 6) * (np.float32(0.8) + draw_uniform(word))) + 1


@device_function
def _draw_position(slot: int, buffers: SlotBuffers, edit: Record, max_position_count: int) -> None:
    """Centre the window on the most perturbed of a few pixels: gradients are concentrated in few regions."""
    slot_state, (channel_count, height, width) = buffers.slot_states[slot], buffers.clean.shape[1:]
    count_word = draw_words(slot_state, PROPOSAL, slot_state["queries"], 2)[2]
    max_magnitude = np.float32(-1)
    for index in range(1 + draw_index(count_word, max_position_count)):
        row_word, column_word, _, _ = draw_words(slot_state, PROPOSAL, slot_state["queries"], 3 + index)
        y, x, magnitude = draw_index(row_word, height), draw_index(column_word, width), np.float32(0)
        for channel in range(channel_count):
            magnitude += abs(buffers.candidate[slot, channel, y, x] - buffers.clean[slot, channel, y, x])
        if magnitude > max_magnitude:
            max_magnitude = magnitude
            edit["top"], edit["left"] = y - edit["height"] // 2, x - edit["width"] // 2


@device_function
def _draw_pattern_offset(slot_state: Record, edit: Record, patterns: Patterns) -> None:
    row_word, column_word, _, _ = draw_words(slot_state, PROPOSAL, slot_state["queries"], 2)
    if edit["operation"] == ADD_DETAIL:
        direction = draw_index(row_word, 4)  # (0, 1), (1, -1), (1, 0) or (1, 1)
        edit["pattern_top"], edit["pattern_left"] = min(direction, 1), direction - 2 if direction else 1
    else:
        edit["pattern_top"] = draw_index(row_word, patterns.sizes[edit["pattern"], 0])
        edit["pattern_left"] = draw_index(column_word, patterns.sizes[edit["pattern"], 1])


@device_function
def _sample_root_mean_square(slot: int, buffers: SlotBuffers, edit_buffers: EditBuffers) -> np.float32:
    """Estimate the root mean square of the centre inside the edit window, from a grid of pixels."""
    edit, (channel_count, height, width) = edit_buffers.edits[slot], buffers.clean.shape[1:]
    stride = max(edit["height"], edit["width"]) // _SAMPLES_PER_SIDE + 1
    square_sum, sample_count = np.float32(0), 0
    for channel in range(channel_count):
        for y in range(max(edit["top"], 0), min(edit["top"] + edit["height"], height), stride):
            for x in range(max(edit["left"], 0), min(edit["left"] + edit["width"], width), stride):
                offset = _blend_pixel(
                    edit["weight"], edit_buffers.centres[slot, channel, y, x],
                    buffers.candidate[slot, channel, y, x], buffers.clean[slot, channel, y, x],
                )  # fmt: skip
                square_sum, sample_count = square_sum + multiply_unfused(offset, offset), sample_count + 1
    return np.float32(math.sqrt(square_sum / np.float32(sample_count)))


@device_function
def _blend_pixel(
    weight: np.float32, centre: np.float32, proposal: np.float32, clean: np.float32
) -> np.float32:
    return multiply_unfused(_ONE - weight, centre) + multiply_unfused(weight, proposal - clean)


@pixel_kernel
def apply_edit(slot: int, lane: Lane, buffers: SlotBuffers, edit_buffers: EditBuffers, scales: Array) -> None:
    """Move the centre towards the previous proposal, and write the next proposal to the candidate."""
    edit = edit_buffers.edits[slot]
    if buffers.slot_states[slot]["state"] != RUNNING:
        return
    _, channel_count, height, width = buffers.clean.shape
    start, stop, stride = get_column_range(lane, width)
    weight, scale = edit["weight"], scales[slot] if edit["rescales"] else _ONE
    for channel in range(channel_count):
        for y in range(lane.row, height, lane.row_stride):
            clean, proposal = buffers.clean[slot, channel, y], buffers.candidate[slot, channel, y]
            centre = edit_buffers.centres[slot, channel, y]
            for column in range(start, stop, stride):
                offset = _blend_pixel(weight, centre[column], proposal[column], clean[column]) * scale
                offset = max(offset, -_MAX_OVERSHOOT - clean[column])
                centre[column] = offset = min(offset, _ONE + _MAX_OVERSHOOT - clean[column])
                proposal[column] = clean[column] + offset
            if not 0 <= y - edit["top"] < edit["height"]:
                continue
            for x in range(lane.column, min(edit["left"] + edit["width"], width), lane.column_stride):
                if x >= edit["left"]:
                    proposal[x] = clean[x] + _edit_pixel(
                        slot, buffers, edit_buffers, centre[x], channel, y, x
                    )


@device_function
def _edit_pixel(
    slot: int,
    buffers: SlotBuffers,
    edit_buffers: EditBuffers,
    offset: np.float32,
    channel: int,
    y: int,
    x: int,
) -> np.float32:
    edit = edit_buffers.edits[slot]
    operation, row, column = edit["operation"], y - edit["top"], x - edit["left"]
    taper_weight = _compute_taper_weight(row, edit["height"]) * _compute_taper_weight(column, edit["width"])
    if operation == AMPLIFY:
        gain = _ONE + multiply_unfused(abs(edit["sign"]), taper_weight)
        return multiply_unfused(offset, gain) if edit["sign"] > 0 else offset / gain
    if operation == ADD_DETAIL:
        return offset + multiply_unfused(
            edit["sign"] * taper_weight, _compute_detail(buffers.clean[slot, channel], edit, y, x)
        )
    pattern_value = get_tiled_sign(edit, edit_buffers.patterns, channel, row, column) / np.float32(
        PATTERN_SCALE
    )
    tapered_value = multiply_unfused(pattern_value, taper_weight)
    return (
        pattern_value
        if operation == PASTE
        else tapered_value
        if operation == REPLACE
        else offset + tapered_value
    )


@device_function
def _compute_taper_weight(index: int, length: int) -> np.float32:
    """Return a parabolic weight for `index`: 1 at the centre of `length`, and 0 at its ends."""
    position = np.float32(2 * index + 1 - length) / np.float32(length)
    return _ONE - multiply_unfused(position, position)


@device_function
def _compute_detail(plane: Array, edit: Record, y: int, x: int) -> np.float32:
    """Return a finite difference of `plane`, compressed to (-2, 2)."""
    row_offset, column_offset = edit["pattern_top"], edit["pattern_left"]
    backward_difference, forward_difference = _compute_neighbour_differences(
        plane, y, x, row_offset, column_offset
    )
    difference = (
        forward_difference - backward_difference
        if edit["pattern"] == GRADIENT
        else forward_difference + backward_difference
    )
    if edit["pattern"] == ANISOTROPY:
        backward_difference, forward_difference = _compute_neighbour_differences(
            plane, y, x, column_offset, -row_offset
        )
        difference -= forward_difference + backward_difference
    return np.float32((difference + difference) / (abs(difference) + _DETAIL_SATURATION))


@device_function
def _compute_neighbour_differences(
    plane: Array, y: int, x: int, row_offset: int, column_offset: int
) -> tuple[np.float32, np.float32]:
    """Return the pixels at minus and plus the offset, relative to the one at (`y`, `x`)."""
    max_y, max_x = plane.shape[0] - 1, plane.shape[1] - 1
    before = plane[min(max(y - row_offset, 0), max_y), min(max(x - column_offset, 0), max_x)]
    after = plane[min(max(y + row_offset, 0), max_y), min(max(x + column_offset, 0), max_x)]
    return before - plane[y, x], after - plane[y, x]
