"""An ONNX graph on a device: run on host arrays, or bound to the buffers that the kernels use."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime as ort
from numpy.typing import NDArray

from fissure.engine.core.arrays import Array
from fissure.engine.core.errors import InputError, ModelError, get_first_line, is_out_of_memory
from fissure.engine.device.cpu import Device, SessionSpec
from fissure.engine.device.external_data import iterate_location_entries


class Buffer(NamedTuple):
    array: Array
    dims: tuple[int, ...]
    """The tensor's shape in the graph, with -1 for the number of rows."""

    @classmethod
    def from_array(cls, array: Array) -> Buffer:
        return cls(array, (-1, *array.shape[1:]))

    def get_shape(self, row_count: int) -> tuple[int, ...]:
        return tuple(row_count if dim == -1 else dim for dim in self.dims)


def list_batch_sizes(max_size: int) -> list[int]:
    """The batch sizes for an accelerator, in descending order. Each needs its own execution plan."""
    return [max_size, *list_batch_sizes(math.ceil(max_size / 4))] if max_size > 1 else [1]


class Network:
    def __init__(
        self, model: bytes, device: Device, weights_directory: Path | None = None, channels_last: bool = False
    ) -> None:
        self.device, self.channels_last = device, channels_last
        self.load_seconds = 0.0
        self.model, self._weights_directory = model, weights_directory
        self._exact_sessions: dict[int, ort.InferenceSession] = {}
        self._lock = threading.Lock()

    def run(self, feeds: dict[str, NDArray[Any]], output_names: list[str]) -> list[NDArray[Any]]:
        """Run in full precision. Thread-safe."""
        # On a GPU, concurrent runs would each need memory that is already allocated to the batch.
        with self.device.acquire_exclusive(), _wrap_errors("run"):
            session = self.get_exact_session(len(next(iter(feeds.values()))))
            results: list[NDArray[Any]] = session.run(output_names, feeds)
        return results

    def run_rows(self, feeds: dict[str, NDArray[Any]], output_names: list[str]) -> list[NDArray[Any]]:
        """Run `feeds` in fixed-size batches, so that a row's rounding is independent of the other rows."""
        row_count, batch_size = len(next(iter(feeds.values()))), 16 if self.device.plans_per_shape else 1
        batch_outputs = []
        for start_row in range(0, row_count, batch_size):
            batch_feeds = {
                name: np.resize(values[start_row : start_row + batch_size], (batch_size, *values.shape[1:]))
                for name, values in feeds.items()
            }
            batch_outputs.append(self.run(batch_feeds, output_names))
        return [np.concatenate(batches)[:row_count] for batches in zip(*batch_outputs, strict=True)]

    def get_exact_session(self, row_count: int) -> ort.InferenceSession:
        key = row_count if self.device.plans_per_shape else 0
        with self._lock:
            if key not in self._exact_sessions:
                start_time = time.perf_counter()
                with _wrap_errors("load"):
                    self._exact_sessions[key] = self.device.open_exact_session(
                        self.model, self._create_session_options(thread_count=1)
                    )
                self.load_seconds = time.perf_counter() - start_time
            return self._exact_sessions[key]

    def open_search_session(self, thread_count: int, spec: SessionSpec) -> ort.InferenceSession:
        if thread_count == 1 and not self.device.has_search_session:
            return self.get_exact_session(row_count=1)
        spec = spec._replace(channels_last=self.channels_last, has_external_weights=self.has_external_weights)
        with self.device.acquire_exclusive(), _wrap_errors("load"):
            return self.device.open_search_session(
                self.model, self._create_session_options(thread_count), spec
            )

    @cached_property
    def has_external_weights(self) -> bool:
        with _wrap_errors("load"):
            return any(True for _ in iterate_location_entries(onnx.load_model_from_string(self.model)))

    def _create_session_options(self, thread_count: int) -> ort.SessionOptions:
        options = ort.SessionOptions()
        options.intra_op_num_threads = thread_count
        options.log_severity_level = 4
        # Threads that spin between runs would compete with the other workers.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if self._weights_directory:
            key = "session.model_external_initializers_file_folder_path"
            options.add_session_config_entry(key, str(self._weights_directory))
        return options


class BoundNetwork:
    """Runs inference on the leading rows of fixed buffers, with no copy. Not thread-safe."""

    def __init__(
        self,
        network: Network,
        inputs: dict[str, Buffer],
        outputs: dict[str, Buffer],
        rows_per_call: int | None = None,
    ) -> None:
        self._network, self._inputs, self._outputs = network, inputs, outputs
        self._rows_per_call = rows_per_call
        # A captured graph has fixed addresses, so it cannot be replayed at several offsets of the buffer.
        capacity = len(next(iter(inputs.values())).array)
        self._is_replayable = not network.device.shares_host_memory and rows_per_call in (None, capacity)
        self._input_shapes = {
            name: buffer.get_shape(rows_per_call or capacity) for name, buffer in inputs.items()
        }
        self.set_thread_count(1)

    def rebind(self, network: Network) -> BoundNetwork:
        """Bind another graph to the same buffers."""
        return BoundNetwork(network, self._inputs, self._outputs, self._rows_per_call)

    def set_thread_count(self, thread_count: int) -> None:
        self._session = self._network.open_search_session(
            thread_count, SessionSpec(self._input_shapes, self._is_replayable)
        )
        self._bindings: dict[tuple[int, int], tuple[ort.IOBinding, ort.RunOptions]] = {}

    def __call__(self, row_count: int) -> int:
        batch_size = self._rows_per_call or row_count
        for start_row in range(0, row_count, batch_size):
            if (start_row, batch_size) in self._bindings:
                self._run_binding(start_row, batch_size)
            else:
                self._bind_and_run(start_row, batch_size)
        return row_count

    def _bind_and_run(self, start_row: int, batch_size: int) -> None:
        binding = self._session.io_binding()
        self._bind_buffers(binding.bind_input, self._inputs, start_row, batch_size)
        self._bind_buffers(binding.bind_output, self._outputs, start_row, batch_size)
        self._bindings[start_row, batch_size] = (
            binding,
            self._network.device.create_run_options(len(self._bindings)),
        )
        try:
            with self._network.device.acquire_exclusive():
                self._run_binding(start_row, batch_size)
        except ModelError:
            if not self._is_replayable:
                raise
            self._is_replayable = (
                False  # some graphs load with graph capture enabled, and fail only during the capture
            )
            self.set_thread_count(1)
            self._bind_and_run(start_row, batch_size)

    def _run_binding(self, start_row: int, batch_size: int) -> None:
        binding, options = self._bindings[start_row, batch_size]
        if self._network.device.may_copy_bound_inputs and not self._is_replayable:
            # If the input's first node is on another device, onnxruntime copies it when it is bound.
            self._bind_buffers(binding.bind_input, self._inputs, start_row, batch_size)
        with _wrap_errors("run"):
            self._session.run_with_iobinding(binding, options)

    def _bind_buffers(
        self, bind: Callable[..., None], buffers: dict[str, Buffer], start_row: int, batch_size: int
    ) -> None:
        device = self._network.device
        for name, buffer in buffers.items():
            array, shape = buffer.array, buffer.get_shape(batch_size)
            # onnxruntime does not validate a raw pointer, so the bounds are checked here.
            assert start_row + batch_size <= len(array) and math.prod(shape) == batch_size * math.prod(
                array.shape[1:]
            )
            address = device.get_address(array) + start_row * array.strides[0]
            bind(name, device.memory, 0, np.dtype(array.dtype).type, shape, address)


@contextmanager
def _wrap_errors(action: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # onnxruntime's errors share no base class
        if is_out_of_memory(error):
            raise MemoryError(get_first_line(error)) from error
        raise ModelError(f"onnxruntime cannot {action} the model: {get_first_line(error)}") from error
