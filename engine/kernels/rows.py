"""Batched copies and swaps of slot rows in GPU memory, in one launch each."""

from fissure.engine.core.arrays import Array
from fissure.engine.kernels.registry import Lane, get_flat_range, pixel_kernel


@pixel_kernel
def copy_rows(pair_index: int, lane: Lane, destination: Array, source: Array, pairs: Array) -> None:
    """Copy row `pairs[pair_index, 1]` of `source` to row `pairs[pair_index, 0]` of `destination`."""
    first_index, stride = get_flat_range(lane)
    for index in range(first_index, source.shape[1], stride):
        destination[pairs[pair_index, 0], index] = source[pairs[pair_index, 1], index]


@pixel_kernel
def swap_rows(pair_index: int, lane: Lane, array: Array, pairs: Array) -> None:
    """Exchange rows `pairs[pair_index, 0]` and `pairs[pair_index, 1]`. No row may appear in two pairs."""
    first_index, stride = get_flat_range(lane)
    row, other_row = pairs[pair_index, 0], pairs[pair_index, 1]
    for index in range(first_index, array.shape[1], stride):
        array[row, index], array[other_row, index] = array[other_row, index], array[row, index]
