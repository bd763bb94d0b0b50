"""Compare every kernel in numba's CUDA simulator with the CPU. test_cuda.py runs this in a subprocess."""

import ctypes
import sys
from pathlib import Path

import numpy as np
from devices import create_checked_device_class, run_small_jobs, use_device
from numba.cuda.simulator.cudadrv.devicearray import FakeCUDAArray

from fissure.engine.device.cpu import Device
from fissure.engine.device.cuda import CudaDevice
from fissure.engine.kernels.registry import PIXEL_KERNELS, SLOT_KERNELS, reduce_any

# The simulator cannot assign one record to another.
FakeCUDAArray.__setitem__ = lambda array, index, value: array._ary.__setitem__(
    index, getattr(value, "_ary", value)
)


def reduce_any_in_simulator(condition):
    import threading

    thread = threading.current_thread()
    return bool(thread.syncthreads_or(condition)) if hasattr(thread, "syncthreads_or") else condition


# The simulator runs kernels as plain Python, where numba overloads do not apply. The kernel modules have
# already imported `reduce_any`, so replace its code in place.
reduce_any.__code__ = reduce_any_in_simulator.__code__


class SimulatedDevice(CudaDevice):
    """The simulator's arrays are in host memory, so onnxruntime's I/O binding uses CPU buffers."""

    memory = "cpu"
    block = cooperative_block = (2, 2)
    min_block_count = 2
    staging_bytes = 2**12
    float16_delay_seconds = None
    describe, open_exact_session, open_search_session = (
        Device.describe,
        Device.open_exact_session,
        Device.open_search_session,
    )
    acquire_exclusive = Device.acquire_exclusive

    def zeros(self, shape, dtype):
        return self.upload(np.zeros(shape, dtype))

    def _copy_to_device(self, address, values):
        ctypes.memmove(address, values.ctypes.data, values.nbytes)

    def _copy_to_host(self, host_array, address):
        ctypes.memmove(host_array.ctypes.data, address, host_array.nbytes)

    def bind(self, kernel, *arguments):
        return lambda slot_count: self.launch(kernel, arguments, slot_count, self.stream)  # no CUDA graphs

    def get_address(self, array):
        return array._ary.ctypes.data


directory = Path(sys.argv[1])
device = create_checked_device_class(SimulatedDevice)()
with use_device(Device()):
    expected = run_small_jobs(directory)
with use_device(device):
    assert run_small_jobs(directory) == expected
assert {row[1] for job in expected for row in job} == {"fooled", "held"}
unlaunched_kernels = {*SLOT_KERNELS, *PIXEL_KERNELS} - device.launched
assert not unlaunched_kernels, f"never launched: {[kernel.__name__ for kernel in unlaunched_kernels]}"
print(len(device.launched), "kernels")
