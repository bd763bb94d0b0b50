"""Allocation, launch and binding on the CPU. Other devices subclass `Device`."""

import functools
import hashlib
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime as ort
from numpy.typing import DTypeLike, NDArray

from fissure.engine.core.arrays import Array

type Rows = NDArray[Any] | Sequence[NDArray[Any]]
type Step = Callable[[int], object]
"""A callable that takes `slot_count` and processes the first `slot_count` slots."""


def count_cores() -> int:
    return os.process_cpu_count() or 1


class SessionSpec(NamedTuple):
    """The inputs and options of a search session."""

    input_shapes: dict[str, tuple[int, ...]]
    """The shape of each input at the largest batch size."""
    replayable: bool = False
    """True if every run uses the same addresses, so that it may be captured as a CUDA graph."""
    channels_last: bool = False
    has_external_weights: bool = False


class Device:
    name = "cpu"
    memory = "cpu"
    """onnxruntime's name for the memory that the arrays are in."""
    worker_count: int | None = None
    """The fixed number of worker threads, or None for one per CPU core."""
    runs_asynchronously = False
    """True if the host is idle during inference, so that background threads decode, verify and save."""
    uses_fixed_batch_sizes = False
    """True if each new batch size is expensive, so that only the sizes from `list_batch_sizes` are used."""
    has_search_session = False
    """True if the search opens a separate session, which may have reduced precision."""
    may_copy_bound_inputs = False
    """True if onnxruntime may copy an input when it is bound, and not when the session runs."""
    shares_host_memory = True
    """False if arrays are copied to and from the device."""
    plans_per_shape = False
    """True if a session rebuilds its execution plan whenever the batch size changes."""
    batch_values: int | None = None
    """The number of input values per batch that saturates the device. If None, a benchmark selects the batch
    size.
    """
    chunk_values = 2**20
    """The number of input values in one full-precision call outside the search."""
    float16_delay_seconds: float | None = None
    """Seconds of search after which a float16 copy of the model is benchmarked. None disables float16."""

    def describe(self) -> str:
        return f"{self.name} ({count_cores()} cores)"

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        return np.zeros(shape, dtype)

    def upload(self, values: NDArray[Any]) -> Array:
        """Allocate an array that holds `values`."""
        return np.ascontiguousarray(values)

    def read(self, array: Array, row_indices: Sequence[int] | None = None) -> NDArray[Any]:
        """Return `array`, or a copy of its `row_indices`, after all queued work has finished."""
        host_array: NDArray[Any] = array if row_indices is None else array[row_indices]
        return host_array

    def write(self, array: Array, values: NDArray[Any]) -> None:
        array[...] = values

    def write_rows(self, array: Array, row_indices: Sequence[int], values: Rows) -> None:
        array[row_indices] = values

    def swap_rows(
        self, arrays: Sequence[Array], row_indices: Sequence[int], other_row_indices: Sequence[int]
    ) -> None:
        for array in arrays:
            array[row_indices], array[other_row_indices] = array[other_row_indices], array[row_indices]

    def acquire_exclusive(self) -> AbstractContextManager[object]:
        """Return the lock for full-precision runs and graph captures. A concurrent CUDA call aborts a
        capture.
        """
        return nullcontext()

    def get_address(self, array: Array) -> int:
        return int(array.ctypes.data)

    def bind(self, kernel: Callable[..., None], *arguments: Any) -> Step:
        import numba

        launch = _compile_launcher(kernel).compile((numba.int64, numba.typeof(arguments)))
        return lambda slot_count: launch(slot_count, arguments)

    def get_max_steps_per_poll(self, step_seconds: float) -> int:
        return 1

    def open_exact_session(self, model: bytes, options: ort.SessionOptions) -> ort.InferenceSession:
        """Open a model in full precision, for the clean pass and verification."""
        return ort.InferenceSession(model, options, providers=["CPUExecutionProvider"], enable_fallback=0)

    def open_search_session(
        self, model: bytes, options: ort.SessionOptions, spec: SessionSpec
    ) -> ort.InferenceSession:
        """Open a model for the search."""
        return self.open_exact_session(model, options)

    def create_run_options(self, binding_index: int) -> ort.RunOptions:
        return ort.RunOptions()


class Accelerator(Device):
    """The scheduling traits that all devices other than the CPU share."""

    worker_count = 1
    runs_asynchronously = uses_fixed_batch_sizes = has_search_session = may_copy_bound_inputs = True


@functools.cache
def _compile_launcher(kernel: Callable[..., None]) -> Any:
    import numba

    from fissure.engine.kernels.registry import PIXEL_KERNELS, Lane

    def run_slot_kernel(slot_count: int, arguments: tuple[Any, ...]) -> None:
        for slot in range(slot_count):
            kernel(slot, *arguments)

    def run_pixel_kernel(slot_count: int, arguments: tuple[Any, ...]) -> None:
        for slot in range(slot_count):
            kernel(slot, Lane(0, 1, 0, 1), *arguments)

    launcher = run_pixel_kernel if kernel in PIXEL_KERNELS else run_slot_kernel
    return jit_with_cache(functools.partial(numba.njit, nogil=True), launcher, kernel)


def jit_with_cache(jit: Callable[..., Any], launcher: Callable[..., Any], kernel: Callable[..., Any]) -> Any:
    # Numba checks only the launcher's file for edits, so the cache key includes a hash of the kernels.
    launcher.__qualname__ = f"{kernel.__name__}_{_hash_sources(kernel)}"
    try:
        return jit(launcher, cache=True)
    except RuntimeError:  # no cache directory is writable
        return jit(launcher)


def _hash_sources(kernel: Callable[..., None]) -> str:
    shared_files = sorted((Path(__file__).parents[1] / "kernels").glob("*.py"))
    sources = [
        path.read_bytes() for path in (*shared_files, Path(kernel.__code__.co_filename)) if path.is_file()
    ]
    return hashlib.blake2b(b"".join(sources) + kernel.__code__.co_code, digest_size=6).hexdigest()
