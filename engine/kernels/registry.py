"""Decorators and types for declaring kernels.

A kernel is a function of one slot. The CPU calls it in a loop over the slots; CUDA assigns each slot a
thread, or blocks of threads. To behave identically on both, a kernel allocates nothing, wraps its float
constants in `np.float32`, and never reads another lane's writes without a barrier in between.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba.extending import overload, register_jitable

type Record = Any
"""One slot's element of an array whose dtype comes from `create_record_dtype`."""
type Kernel = Callable[..., None]

SLOT_KERNELS: list[Kernel] = []
PIXEL_KERNELS: list[Kernel] = []
COOPERATIVE_KERNELS: list[Kernel] = []


class Lane(NamedTuple):
    """The pixels assigned to one thread: every `row_stride`-th row from `row`, and likewise for columns."""

    row: int
    row_stride: int
    column: int
    column_stride: int


def device_function[Function: Callable[..., Any]](function: Function) -> Function:
    """Make a function callable from kernels."""
    # With _nrt=False, passing an array incurs no atomic reference counting.
    register_jitable(_nrt=False, error_model="numpy")(function)
    return function


def slot_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Register `function(slot, ...)`, which runs once for each slot."""
    SLOT_KERNELS.append(function)
    return device_function(function)


def pixel_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Register `function(slot, lane, ...)`, whose lanes partition one slot's pixels."""
    PIXEL_KERNELS.append(function)
    return device_function(function)


def cooperative_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Register a pixel kernel whose lanes form one thread block, and so may call `reduce_any`."""
    COOPERATIVE_KERNELS.append(function)
    return pixel_kernel(function)


def reduce_any(condition: bool) -> bool:
    """Return whether `condition` is true in any lane. It is a barrier: every lane must call it."""
    return condition


@overload(reduce_any, target="cpu", strict=False)  # type: ignore[untyped-decorator]
def _reduce_any_on_cpu(condition: Any) -> Callable[[Any], Any]:
    return lambda condition: condition


def multiply_unfused(left: np.float32, right: np.float32) -> np.float32:
    """A product that CUDA does not fuse with a following addition, so that it rounds as on the CPU."""
    return left * right


@overload(multiply_unfused, target="cpu", strict=False)  # type: ignore[untyped-decorator]
def _multiply_unfused_on_cpu(left: Any, right: Any) -> Callable[[Any, Any], Any]:
    return lambda left, right: left * right


@device_function
def synchronize_lanes() -> None:
    """Make the writes of every lane visible to the others."""
    reduce_any(False)


@device_function
def is_first_lane(lane: Lane) -> bool:
    return lane.row == 0 and lane.column == 0


@device_function
def get_flat_range(lane: Lane) -> tuple[int, int]:
    """Return the first index and the stride of the elements of a vector that `lane` processes."""
    return lane.row * lane.column_stride + lane.column, lane.row_stride * lane.column_stride


@device_function
def get_column_range(lane: Lane, width: int) -> tuple[np.uint64, np.uint64, np.uint64]:
    """The arguments of `range` for `lane`. Unsigned indices need no wraparound, so the CPU vectorises."""
    return np.uint64(lane.column), np.uint64(width), np.uint64(lane.column_stride)


def create_record_dtype(**fields: type) -> np.dtype[np.void]:
    return np.dtype(list(fields.items()), align=True)
