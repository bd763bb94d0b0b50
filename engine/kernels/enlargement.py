"""Bilinear upsampling. As a kernel it needs no session, and rounds identically on every device."""

import numpy as np

from fissure.engine.core.arrays import Array
from fissure.engine.kernels.buffers import RUNNING, SlotBuffers
from fissure.engine.kernels.registry import Lane, device_function, pixel_kernel


@pixel_kernel
def upsample_bilinear(
    slot: int,
    lane: Lane,
    buffers: SlotBuffers,
    grids: Array,
    grid_height: int,
    grid_width: int,
    outputs: Array,
) -> None:
    """Upsample a flattened [channel, grid_height, grid_width] grid to the flattened image shape."""
    if buffers.slot_states[slot]["state"] != RUNNING:
        return
    _, channel_count, height, width = buffers.clean.shape
    for row in range(lane.row, channel_count * height, lane.row_stride):
        channel, y = divmod(row, height)
        near_y, far_y, y_weight = _get_taps(y, height, grid_height)
        near_row = grids[slot, (channel * grid_height + near_y) * grid_width :]
        far_row = grids[slot, (channel * grid_height + far_y) * grid_width :]
        for x in range(lane.column, width, lane.column_stride):
            near_x, far_x, x_weight = _get_taps(x, width, grid_width)
            near_value = _interpolate(near_row[near_x], near_row[far_x], x_weight)
            far_value = _interpolate(far_row[near_x], far_row[far_x], x_weight)
            outputs[slot, row * width + x] = _interpolate(near_value, far_value, y_weight)


@device_function
def _get_taps(index: int, size: int, grid_size: int) -> tuple[int, int, np.float32]:
    """Return the nearest grid index, its neighbour and the neighbour's weight, with half-pixel centres."""
    nearest_index = (2 * index + 1) * grid_size // (2 * size)
    offset = (2 * index + 1) * grid_size - (2 * nearest_index + 1) * size
    neighbour_index = min(max(nearest_index + (1 if offset > 0 else -1), 0), grid_size - 1)
    return nearest_index, neighbour_index, np.float32(abs(offset)) / np.float32(2 * size)


@device_function
def _interpolate(nearest: np.float32, neighbour: np.float32, weight: np.float32) -> np.float32:
    # At the default scale of 2 the weight is 1/4, so a fused multiply-add produces a bit-identical result.
    return np.float32(nearest + (neighbour - nearest) * weight)
