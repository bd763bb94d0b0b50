"""Run the CUDA device on stub_driver.c. test_cuda.py starts this script in a subprocess."""

import ctypes
import json
import sys
import warnings
from pathlib import Path

import numpy as np
from devices import run_small_jobs, use_device
from host_inference import HostInference
from victims import get_outcomes

from fissure.engine import evaluate
from fissure.engine.api.demo import DIGITS, MODEL
from fissure.engine.device.cpu import Device
from fissure.engine.scheduler.worker import Worker

DRIVER = ctypes.CDLL("libcuda.so.1")


class StubDevice(HostInference):
    """The stub's launches compute nothing, so the CPU kernel runs on the same addresses."""

    def bind(self, kernel, *arguments):
        replay, compute = (
            super().bind(kernel, *arguments),
            Device().bind(kernel, *self.map_to_host(arguments)),
        )
        return lambda slot_count: (replay(slot_count), compute(slot_count))

    def launch(self, kernel, arguments, slot_count, stream):
        super().launch(kernel, arguments, slot_count, stream)
        if arguments[-1] is self._pairs:
            Device().bind(kernel, *self.map_to_host(arguments))(slot_count)

    def map_to_host(self, value):
        if isinstance(value, tuple):
            fields = map(self.map_to_host, value)
            return type(value)(*fields) if hasattr(value, "_fields") else tuple(fields)
        if not hasattr(value, "copy_to_host"):
            return value
        memory = (ctypes.c_byte * value.nbytes).from_address(self.get_address(value))
        return np.frombuffer(memory, value.dtype).reshape(value.shape)


def read_counter(name):
    return ctypes.c_long.in_dll(DRIVER, name).value


def count_driver_calls():
    """Count the driver calls of the demo's search, excluding warm-up."""
    call_counts = {"sync_count": 0, "alloc_count": 0}
    run_worker = Worker.run

    def run_and_count(*arguments):
        initial_counts = {name: read_counter(name) for name in call_counts}
        run_worker(*arguments)
        for name in call_counts:
            call_counts[name] += read_counter(name) - initial_counts[name]

    Worker.run, device = run_and_count, StubDevice()
    with use_device(device):
        summary = evaluate(MODEL, DIGITS, attack="mosaic", eps="32/255", budget=300, batch_size=64).summary
    Worker.run = run_worker
    call_counts["sync_count"] -= device.inference_count  # copying to the host model waits for the stream
    return (
        call_counts
        | {"steps": device.inference_count, "queries": summary["total_queries"]}
        | summary["other_queries"]
    )


def compare_with_cpu(directory):
    with use_device(Device()):
        expected = run_small_jobs(directory, ["mosaic", "nes", "bandits"])
    with use_device(StubDevice()):
        assert run_small_jobs(directory, ["mosaic", "nes", "bandits"]) == expected
    results = []
    for device in (Device(), StubDevice(), type("Unstaged", (StubDevice,), {"max_staged_row_bytes": 64})()):
        with use_device(device):
            results.append(
                get_outcomes(evaluate(MODEL, DIGITS, attack="square", eps="64/255", budget=20, limit=40))
            )
    assert results[0] == results[1] == results[2]


warnings.filterwarnings("error", message="Grid size")
compare_with_cpu(Path(sys.argv[1]))
print(json.dumps(count_driver_calls()))
