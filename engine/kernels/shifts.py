"""Translates the perturbation inside a window by a few pixels, which preserves its pattern but not its phase.

The window's `pattern_top` and `pattern_left` are the offsets.
"""

import numpy as np

from fissure.engine.core.arrays import Array
from fissure.engine.kernels.buffers import RUNNING, SlotBuffers, project_pixel
from fissure.engine.kernels.registry import Lane, Record, device_function, pixel_kernel
from fissure.engine.kernels.windows import get_perturbation_sign


@pixel_kernel
def shift_window(
    slot: int, lane: Lane, buffers: SlotBuffers, windows: Array, best_images: Array, shift_pattern: int
) -> None:
    """Write the shifted pixels if the window's `pattern` equals `shift_pattern`."""
    window = windows[slot]
    if buffers.slot_states[slot]["state"] != RUNNING or window["pattern"] != shift_pattern:
        return
    for channel in range(best_images.shape[1]):
        for y in range(window["top"] + lane.row, window["top"] + window["height"], lane.row_stride):
            for x in range(
                window["left"] + lane.column, window["left"] + window["width"], lane.column_stride
            ):
                buffers.candidate[slot, channel, y, x] = _compute_shifted_pixel(
                    slot, buffers, window, best_images, channel, y, x
                )


@device_function
def is_changed_by_shift(
    slot: int, lane: Lane, buffers: SlotBuffers, window: Record, best_images: Array
) -> bool:
    """Return whether the shift would modify any pixel of `lane`."""
    for y in range(window["top"] + lane.row, window["top"] + window["height"], lane.row_stride):
        for channel in range(best_images.shape[1]):
            for x in range(
                window["left"] + lane.column, window["left"] + window["width"], lane.column_stride
            ):
                if best_images[slot, channel, y, x] != _compute_shifted_pixel(
                    slot, buffers, window, best_images, channel, y, x
                ):
                    return True
    return False


@device_function
def _compute_shifted_pixel(
    slot: int, buffers: SlotBuffers, window: Record, best_images: Array, channel: int, y: int, x: int
) -> np.float32:
    row = min(max(y + window["pattern_top"], 0), best_images.shape[2] - 1)
    column = min(max(x + window["pattern_left"], 0), best_images.shape[3] - 1)
    sign = get_perturbation_sign(
        best_images[slot, channel, row, column], buffers.clean[slot, channel, row, column]
    )
    return project_pixel(buffers, buffers.clean[slot, channel, y, x], np.float32(sign) * buffers.eps)
