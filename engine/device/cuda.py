"""Allocation, launch and binding on an NVIDIA GPU. The kernels and onnxruntime share one stream."""

import functools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnxruntime as ort
from cuda import core
from cuda.bindings import driver
from numba import cuda
from numba.cuda import libdevice
from numba.cuda.core import config
from numba.cuda.extending import overload
from numpy.typing import DTypeLike, NDArray

from fissure.engine.core.arrays import Array
from fissure.engine.core.errors import DeviceError, is_out_of_memory
from fissure.engine.device.cpu import Accelerator, Rows, SessionSpec, Step, jit_with_cache
from fissure.engine.kernels import rows as row_kernels
from fissure.engine.kernels.registry import (
    COOPERATIVE_KERNELS,
    PIXEL_KERNELS,
    Kernel,
    Lane,
    multiply_unfused,
    reduce_any,
)

# Small grids are expected when few images remain.
config.CUDA_LOW_OCCUPANCY_WARNINGS = 0

PROVIDER = "CUDAExecutionProvider"
_POLL_SECONDS = 0.025
_MAX_STEPS_PER_POLL = 32
_MAX_INDEX_PAIRS = 2**13
_MAX_BLOCKS_PER_SLOT = 64


class CudaDevice(Accelerator):
    name = "cuda"
    memory = "cuda"
    shares_host_memory = False
    plans_per_shape = True
    batch_values = 2**25
    chunk_values = 2**22
    float16_delay_seconds = 1.0
    block = (32, 8)
    """Threads in x and y. A warp runs along a row of pixels, so its accesses coalesce."""
    cooperative_block = (32, 4)
    min_block_count = 1024
    """With fewer slots than this, each slot gets several blocks, to occupy the GPU."""
    staging_bytes = 2**23
    max_staged_row_bytes = 2**16
    """Rows below this size are transferred together through the staging buffer, and larger
    rows individually.
    """

    def __init__(self) -> None:
        self.stream = cuda.stream()
        self._lock = threading.RLock()
        self._staging = self.zeros((self.staging_bytes // 4,), np.int32)
        self._pairs = self.zeros((_MAX_INDEX_PAIRS, 2), np.int32)

    def describe(self) -> str:
        name = cuda.get_current_device().name
        return f"cuda ({name.decode() if isinstance(name, bytes) else name})"

    @contextmanager
    def acquire_exclusive(self) -> Iterator[None]:
        # Freeing memory aborts a capture, and the garbage collector may do so from any thread.
        with self._lock, cuda.defer_cleanup():
            yield

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        array = cuda.device_array(shape, np.dtype(dtype), stream=self.stream)
        _check_status(driver.cuMemsetD8Async(self.get_address(array), 0, array.nbytes, int(self.stream)))
        return array

    def upload(self, values: NDArray[Any]) -> Array:
        return cuda.to_device(np.ascontiguousarray(values), stream=self.stream)

    def read(self, array: Array, row_indices: Sequence[int] | None = None) -> NDArray[Any]:
        host_array = np.empty(
            array.shape if row_indices is None else (len(row_indices), *array.shape[1:]), array.dtype
        )
        if row_indices is None:
            self._copy_to_host(host_array, self.get_address(array))
        elif array.strides[0] > self.max_staged_row_bytes:
            for index, row_index in enumerate(row_indices):
                self._copy_to_host(host_array[index], self.get_address(array) + row_index * array.strides[0])
        else:
            for row_slice, staging in self._split_for_staging(array, len(row_indices)):
                indices = row_indices[row_slice]
                self._launch_on_pairs(
                    row_kernels.copy_rows, [(staging, _view_as_words(array))], range(len(indices)), indices
                )
                self._copy_to_host(host_array[row_slice], self.get_address(staging))
        self.stream.synchronize()
        return host_array

    def write(self, array: Array, values: NDArray[Any]) -> None:
        assert values.shape == array.shape
        self._copy_to_device(self.get_address(array), np.ascontiguousarray(values, array.dtype))

    def write_rows(self, array: Array, row_indices: Sequence[int], values: Rows) -> None:
        assert len(values) == len(row_indices) and np.shape(values[0]) == array.shape[1:]
        if array.strides[0] > self.max_staged_row_bytes:
            for row_index, value in zip(row_indices, values, strict=True):
                address = self.get_address(array) + row_index * array.strides[0]
                self._copy_to_device(address, np.ascontiguousarray(value, array.dtype))
            return
        for row_slice, staging in self._split_for_staging(array, len(row_indices)):
            indices = row_indices[row_slice]
            self._copy_to_device(
                self.get_address(staging), np.ascontiguousarray(values[row_slice], array.dtype)
            )
            self._launch_on_pairs(
                row_kernels.copy_rows, [(_view_as_words(array), staging)], indices, range(len(indices))
            )

    def swap_rows(
        self, arrays: Sequence[Array], row_indices: Sequence[int], other_row_indices: Sequence[int]
    ) -> None:
        launch_arguments = [(_view_as_words(array),) for array in arrays]
        for start in range(0, len(row_indices), _MAX_INDEX_PAIRS):
            row_slice = slice(start, start + _MAX_INDEX_PAIRS)
            self._launch_on_pairs(
                row_kernels.swap_rows, launch_arguments, row_indices[row_slice], other_row_indices[row_slice]
            )

    def _split_for_staging(self, array: Array, row_count: int) -> Iterator[tuple[slice, Array]]:
        """Yield ranges of rows that fit the staging buffer, and a view of it with `array`'s row size."""
        words_per_row = array.strides[0] // 4
        capacity = min(len(self._staging) // words_per_row, _MAX_INDEX_PAIRS)
        staging = self._staging[: capacity * words_per_row].reshape((capacity, words_per_row))
        for start in range(0, row_count, capacity):
            yield slice(start, start + capacity), staging

    def _launch_on_pairs(
        self,
        kernel: Kernel,
        launch_arguments: Sequence[tuple[Array, ...]],
        first_indices: Sequence[int],
        second_indices: Sequence[int],
    ) -> None:
        self._copy_to_device(
            self.get_address(self._pairs), np.column_stack([first_indices, second_indices]).astype(np.int32)
        )
        for arrays in launch_arguments:
            self.launch(kernel, (*arrays, self._pairs), len(first_indices), self.stream)

    def _copy_to_device(self, address: int, values: NDArray[Any]) -> None:
        # The driver stages pageable memory before it returns, so `values` may be modified immediately.
        _check_status(driver.cuMemcpyHtoDAsync(address, values.ctypes.data, values.nbytes, int(self.stream)))

    def _copy_to_host(self, host_array: NDArray[Any], address: int) -> None:
        _check_status(
            driver.cuMemcpyDtoHAsync(host_array.ctypes.data, address, host_array.nbytes, int(self.stream))
        )

    def get_address(self, array: Array) -> int:
        return int(array.__cuda_array_interface__["data"][0])

    def bind(self, kernel: Kernel, *arguments: Any) -> Step:
        """Numba packs the arguments on every call, so each launch is captured as a graph and replayed."""
        stream, graphs = core.Stream.from_handle(int(self.stream)), dict[int, Any]()

        def replay_launch(slot_count: int) -> None:
            if slot_count in graphs:
                graphs[slot_count].launch(stream)
                return
            self.launch(kernel, arguments, slot_count, self.stream)
            with self.acquire_exclusive():
                builder = _get_current_gpu().create_graph_builder().begin_building("relaxed")
                self.launch(kernel, arguments, slot_count, builder.stream)
                graphs[slot_count] = builder.end_building().complete()

        return replay_launch

    def launch(self, kernel: Kernel, arguments: tuple[Any, ...], slot_count: int, stream: Any) -> None:
        grid: tuple[int, ...]
        if kernel in COOPERATIVE_KERNELS:
            grid, block = (slot_count, 1), self.cooperative_block
        elif kernel in PIXEL_KERNELS:
            grid, block = (
                (slot_count, min(max(1, self.min_block_count // slot_count), _MAX_BLOCKS_PER_SLOT)),
                self.block,
            )
        else:
            grid, block = (math.ceil(slot_count / self.block[0]),), (self.block[0], 1)
        _compile_kernel(kernel)[grid, block, stream](slot_count, arguments)

    def get_max_steps_per_poll(self, step_seconds: float) -> int:
        """Return the number of steps per `_POLL_SECONDS`. Each poll synchronises the stream."""
        return min(math.ceil(_POLL_SECONDS / (step_seconds or 1)), _MAX_STEPS_PER_POLL)

    def open_exact_session(self, model: bytes, options: ort.SessionOptions) -> ort.InferenceSession:
        return _open_session(model, options, use_tf32="0")

    def open_search_session(
        self, model: bytes, options: ort.SessionOptions, spec: SessionSpec
    ) -> ort.InferenceSession:
        provider_options = {
            "user_compute_stream": str(int(self.stream)),
            "prefer_nhwc": str(int(spec.channels_last)),
        }
        if spec.replayable:
            try:
                return _open_session(model, options, **provider_options, enable_cuda_graph="1")
            except Exception as error:  # control flow, or a node on the CPU, prevents graph capture
                if isinstance(error, DeviceError) or is_out_of_memory(error):
                    raise
        return _open_session(model, options, **provider_options)

    def create_run_options(self, binding_index: int) -> ort.RunOptions:
        options = ort.RunOptions()
        options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        options.add_run_config_entry("gpu_graph_id", str(binding_index + 1))
        return options


def _open_session(model: bytes, options: ort.SessionOptions, **provider_options: str) -> ort.InferenceSession:
    provider_options |= {"cudnn_conv_algo_search": "HEURISTIC", "arena_extend_strategy": "kSameAsRequested"}
    session = ort.InferenceSession(
        model, options, providers=[(PROVIDER, provider_options)], enable_fallback=0
    )
    # Where the provider's library does not load, onnxruntime only logs it, and uses the CPU.
    if session.get_providers()[0] != PROVIDER:
        raise DeviceError(
            "onnxruntime's CUDA provider did not load, most often because CUDA 13 or cuDNN 9 is missing. "
            'In your fissure checkout, run: pip install ".[cuda]"'
        )
    return session


def _check_status(result: tuple[Any, ...]) -> None:
    if result[0] != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"A CUDA driver call failed with {result[0].name}.")


@overload(reduce_any, strict=False)  # type: ignore[untyped-decorator]
def _reduce_any_on_cuda(condition: Any) -> Callable[[Any], Any]:
    return lambda condition: cuda.syncthreads_or(np.int32(condition)) != 0


@overload(multiply_unfused, strict=False)  # type: ignore[untyped-decorator]
def _multiply_unfused_on_cuda(left: Any, right: Any) -> Callable[[Any, Any], Any]:
    return lambda left, right: libdevice.fmul_rn(left, right)


def _get_current_gpu() -> Any:
    gpu = core.Device(0)
    gpu.set_current()
    return gpu


def _view_as_words(array: Array) -> Array:
    """View `array` as rows of 32-bit words, so that one compiled kernel copies every dtype."""
    return array.reshape((array.shape[0], array.size // array.shape[0])).view(np.int32)


def create_launcher(kernel: Kernel) -> Callable[[int, tuple[Any, ...]], None]:
    def run_slot_kernel(slot_count: int, arguments: tuple[Any, ...]) -> None:
        slot = cuda.grid(1)
        if slot < slot_count:
            kernel(slot, *arguments)

    def run_pixel_kernel(slot_count: int, arguments: tuple[Any, ...]) -> None:
        row = np.int64(cuda.blockIdx.y * cuda.blockDim.y + cuda.threadIdx.y)
        row_stride = np.int64(cuda.gridDim.y * cuda.blockDim.y)
        lane = Lane(row, row_stride, np.int64(cuda.threadIdx.x), np.int64(cuda.blockDim.x))  # type: ignore[arg-type]
        kernel(np.int64(cuda.blockIdx.x), lane, *arguments)

    return run_pixel_kernel if kernel in PIXEL_KERNELS else run_slot_kernel


@functools.cache
def _compile_kernel(kernel: Kernel) -> Any:
    return jit_with_cache(cuda.jit, create_launcher(kernel), kernel)
