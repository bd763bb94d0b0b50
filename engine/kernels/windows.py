"""Random search over windows. Proposals are written and reverted in place, so a step costs O(window area)."""

from typing import NamedTuple

import numpy as np

from fissure.engine.core.arrays import Array
from fissure.engine.kernels.buffers import RUNNING, SlotBuffers, project_pixel
from fissure.engine.kernels.philox import STRIPES, Words, draw_index, draw_sign, draw_words
from fissure.engine.kernels.registry import (
    Lane,
    Record,
    create_record_dtype,
    device_function,
    pixel_kernel,
    slot_kernel,
)

WINDOW = create_record_dtype(
    top=np.int32,
    left=np.int32,
    height=np.int32,
    width=np.int32,
    pattern=np.int32,  # index of the pattern that is tiled over the window
    pattern_top=np.int32,  # pattern coordinate at the window's top left corner
    pattern_left=np.int32,
    sign=np.float32,
    best_loss=np.float32,
    rejection_count=np.int32,  # consecutive rejections; 0 if the last window was accepted
)


class Patterns(NamedTuple):
    signs: Array
    """[pattern, channel, row, column]. A sign of 0 leaves the pixel unchanged."""
    sizes: Array
    """[pattern, 2]: each pattern's vertical and horizontal period."""


@device_function
def position_window(
    buffers: SlotBuffers,
    window: Record,
    patterns: Patterns,
    window_height: int,
    window_width: int,
    words: Words,
) -> None:
    """Draw a window position inside the image and a pattern offset from `words`."""
    height, width = buffers.clean.shape[2:]
    window["height"], window["width"] = min(max(window_height, 1), height), min(max(window_width, 1), width)
    window["top"] = draw_index(words[0], height - window["height"] + 1)
    window["left"] = draw_index(words[1], width - window["width"] + 1)
    window["pattern_top"] = draw_index(words[2], patterns.sizes[window["pattern"], 0])
    window["pattern_left"] = draw_index(words[3], patterns.sizes[window["pattern"], 1])
    window["sign"] = np.float32(1)


@device_function
def position_window_uniformly(
    buffers: SlotBuffers,
    window: Record,
    patterns: Patterns,
    window_height: int,
    window_width: int,
    words: Words,
) -> None:
    """Like `position_window`, but the window may be clipped by the border, so edge pixels are covered too."""
    position_window(buffers, window, patterns, window_height, window_width, words)
    window["top"], window["height"] = _draw_clipped_span(words[0], window["height"], buffers.clean.shape[2])
    window["left"], window["width"] = _draw_clipped_span(words[1], window["width"], buffers.clean.shape[3])


@device_function
def _draw_clipped_span(word: np.uint64, length: int, image_side: int) -> tuple[int, int]:
    start = int(draw_index(word, image_side)) - length // 2
    return max(start, 0), min(start + length, image_side) - max(start, 0)


@slot_kernel
def accept_window(slot: int, buffers: SlotBuffers, windows: Array) -> None:
    """Accept the whole image of the first query, and any later window that reduces the loss."""
    slot_state, window = buffers.slot_states[slot], windows[slot]
    if slot_state["state"] != RUNNING:
        return
    if slot_state["queries"] == 1:
        window["top"] = window["left"] = 0
        window["height"], window["width"] = buffers.clean.shape[2:]
    if slot_state["queries"] <= 1 or slot_state["loss"] < window["best_loss"]:
        window["best_loss"] = slot_state["loss"]
        window["rejection_count"] = 0
    else:
        window["rejection_count"] += 1


@pixel_kernel
def commit_or_revert_window(
    slot: int, lane: Lane, buffers: SlotBuffers, best_images: Array, windows: Array
) -> None:
    """Synchronise the candidate and `best_images` in the window. Initialise a new image with stripes."""
    slot_state, window = buffers.slot_states[slot], windows[slot]
    if slot_state["state"] != RUNNING:
        return
    if slot_state["queries"] == 0:
        _write_stripes(slot, lane, buffers, best_images)
        return
    source, destination = (
        (buffers.candidate, best_images)
        if window["rejection_count"] == 0
        else (best_images, buffers.candidate)
    )
    for channel in range(best_images.shape[1]):
        for y in range(window["top"] + lane.row, window["top"] + window["height"], lane.row_stride):
            for x in range(
                window["left"] + lane.column, window["left"] + window["width"], lane.column_stride
            ):
                destination[slot, channel, y, x] = source[slot, channel, y, x]


@device_function
def _write_stripes(slot: int, lane: Lane, buffers: SlotBuffers, best_images: Array) -> None:
    _, channel_count, height, width = best_images.shape
    for channel in range(channel_count):
        for x in range(lane.column, width, lane.column_stride):
            perturbation = (
                draw_sign(draw_words(buffers.slot_states[slot], STRIPES, channel, x)[0]) * buffers.eps
            )
            for y in range(lane.row, height, lane.row_stride):
                pixel = project_pixel(buffers, buffers.clean[slot, channel, y, x], perturbation)
                buffers.candidate[slot, channel, y, x] = best_images[slot, channel, y, x] = pixel


@pixel_kernel
def paste_window(slot: int, lane: Lane, buffers: SlotBuffers, windows: Array, patterns: Patterns) -> None:
    """Tile the window with its pattern."""
    window = windows[slot]
    if buffers.slot_states[slot]["state"] != RUNNING:
        return
    top, left = window["top"], window["left"]
    for channel in range(buffers.clean.shape[1]):
        for y in range(lane.row, window["height"], lane.row_stride):
            for x in range(lane.column, window["width"], lane.column_stride):
                pixel = _compute_tiled_pixel(slot, buffers, window, patterns, channel, y, x)
                buffers.candidate[slot, channel, top + y, left + x] = pixel


@device_function
def is_changed_by_paste(
    slot: int, lane: Lane, buffers: SlotBuffers, window: Record, patterns: Patterns
) -> bool:
    """Return whether pasting `window` would modify any pixel of `lane`."""
    for y in range(lane.row, window["height"], lane.row_stride):
        for channel in range(buffers.clean.shape[1]):
            for x in range(lane.column, window["width"], lane.column_stride):
                current_pixel = buffers.candidate[slot, channel, window["top"] + y, window["left"] + x]
                if current_pixel != _compute_tiled_pixel(slot, buffers, window, patterns, channel, y, x):
                    return True
    return False


@device_function
def _compute_tiled_pixel(
    slot: int, buffers: SlotBuffers, window: Record, patterns: Patterns, channel: int, y: int, x: int
) -> np.float32:
    sign, pixel_index = (
        get_tiled_sign(window, patterns, channel, y, x),
        (slot, channel, window["top"] + y, window["left"] + x),
    )
    return (
        project_pixel(buffers, buffers.clean[pixel_index], sign * buffers.eps)
        if sign
        else buffers.candidate[pixel_index]
    )


@device_function
def get_perturbation_sign(pixel: np.float32, clean: np.float32) -> int:
    """Return the sign of the perturbation of `pixel`, including where it was clipped to 0 or 1."""
    return -1 if pixel < clean or pixel == 0 else 1


@device_function
def get_tiled_sign(window: Record, patterns: Patterns, channel: int, y: int, x: int) -> np.float32:
    pattern_index = window["pattern"]
    # Unsigned 32-bit modulo is several times faster than Python's signed modulo.
    row = np.uint32(window["pattern_top"] + y) % np.uint32(patterns.sizes[pattern_index, 0])
    column = np.uint32(window["pattern_left"] + x) % np.uint32(patterns.sizes[pattern_index, 1])
    return np.float32(patterns.signs[pattern_index, channel, row, column]) * np.float32(window["sign"])
