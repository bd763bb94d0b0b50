"""A CUDA device without onnxruntime's CUDA provider: bound buffers are copied to the host and back."""

import numpy as np
from numba import cuda

from fissure.engine.device.cpu import Device
from fissure.engine.device.cuda import CudaDevice


class HostInference(CudaDevice):
    open_exact_session, create_run_options = Device.open_exact_session, Device.create_run_options

    float16_delay_seconds = None
    inference_count = 0

    def open_search_session(self, model, options, spec):
        return HostSession(self.open_exact_session(model, options), self)


class HostSession:
    def __init__(self, session, device):
        self._session, self._device, self._stream = session, device, device.stream

    def io_binding(self):
        return HostBinding(self._session.io_binding())

    def run_with_iobinding(self, binding, options):
        for device_array, host_array in binding.inputs.values():
            device_array.copy_to_host(host_array, stream=self._stream)
        self._stream.synchronize()
        self._device.inference_count += 1
        self._session.run_with_iobinding(binding.host_binding, options)
        for device_array, host_array in binding.outputs.values():
            device_array.copy_to_device(host_array, stream=self._stream)


class HostBinding:
    def __init__(self, host_binding):
        self.host_binding, self.inputs, self.outputs = host_binding, {}, {}

    def bind_input(self, *arguments):
        self._bind_host_copy(self.inputs, self.host_binding.bind_input, *arguments)

    def bind_output(self, *arguments):
        self._bind_host_copy(self.outputs, self.host_binding.bind_output, *arguments)

    def _bind_host_copy(self, buffer_pairs, bind, name, device_type, device_id, dtype, shape, address):
        assert device_type == "cuda"
        host_array = np.empty(shape, dtype)
        interface = {
            "shape": host_array.shape,
            "typestr": host_array.dtype.str,
            "data": (address, False),
            "version": 3,
        }
        buffer_pairs[name] = cuda.from_cuda_array_interface(interface), host_array
        bind(name, "cpu", 0, dtype, shape, host_array.ctypes.data)
