"""Tests of the CUDA path that need no GPU."""

import ctypes
import json
import os
import re
import shutil
import subprocess
import sys
import types
from pathlib import Path
from unittest import mock

import numba
import numpy as np
import onnxruntime as ort
import pytest
from devices import HostAccelerator, run_small_jobs, use_device
from victims import LinearVictim, count_reported_rows, get_outcomes

from fissure.engine import InputError, evaluate
from fissure.engine.api.demo import DIGITS, MODEL
from fissure.engine.api.doctor import diagnose_installation
from fissure.engine.core.errors import DeviceError
from fissure.engine.device import choice, provider
from fissure.engine.device.cpu import Device, SessionSpec
from fissure.engine.device.network import BoundNetwork, Buffer, Network, list_batch_sizes
from fissure.engine.kernels.registry import PIXEL_KERNELS, SLOT_KERNELS
from fissure.engine.kernels.rows import copy_rows, swap_rows

skip_if_gpu_present = pytest.mark.skipif(
    choice.get_driver_version() is not None, reason="this machine has an NVIDIA driver"
)


@pytest.fixture
def cuda():
    pytest.importorskip("numba_cuda", reason="the cuda extra is not installed")
    from fissure.engine.device import cuda

    return cuda


@pytest.fixture
def run_attack(tmp_path):
    victim = LinearVictim.create_random()
    model, (images, labels) = victim.save(tmp_path / "m.onnx"), victim.generate_images(40)
    options = {"labels": labels, "preprocess": "unit", "eps": "3/255", "budget": 100}
    return lambda **overrides: evaluate(model, images, **options | overrides)


def test_every_kernel_matches_the_cpu_in_the_simulator(tmp_path, cuda):
    script = Path(__file__).parents[2].joinpath("support", "run_cuda_simulator.py")
    environment = os.environ | {"NUMBA_ENABLE_CUDASIM": "1"}
    process = subprocess.run(
        [sys.executable, script, tmp_path], env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    assert process.stdout == f"{len(SLOT_KERNELS) + len(PIXEL_KERNELS)} kernels\n"


def test_every_kernel_compiles_to_ptx_without_float64(tmp_path, cuda):
    int32_array = np.zeros((2, 2), np.int32)
    signatures = {
        (copy_rows, numba.typeof((int32_array,) * 3)),
        (swap_rows, numba.typeof((int32_array,) * 2)),
    }

    class RecordingDevice(Device):
        def bind(self, kernel, *arguments):
            signatures.add((kernel, numba.typeof(arguments)))
            return super().bind(kernel, *arguments)

    with use_device(RecordingDevice()):
        run_small_jobs(tmp_path)
    assert {kernel for kernel, _ in signatures} == {*SLOT_KERNELS, *PIXEL_KERNELS}
    gpu_properties = types.SimpleNamespace(compute_capability=(8, 0))
    with mock.patch("numba.cuda.dispatcher.get_current_device", return_value=gpu_properties):
        for kernel, arguments in signatures:
            ptx, _ = cuda.cuda.compile_ptx(cuda.create_launcher(kernel), (numba.int64, arguments), cc=(8, 0))
            assert "st.global" in ptx, kernel.__name__
            assert not re.findall(r".*\.f64.*", ptx), kernel.__name__


@pytest.mark.parametrize("rows_per_call", [None, 1, 2])
def test_bound_network_writes_outputs_of_leading_rows_in_place(rows_per_call):
    victim = LinearVictim.create_random()
    network = Network(victim.build_graph(batch=rows_per_call or "N").SerializeToString(), HostAccelerator())
    images, scores = np.zeros((6, *victim.shape), np.float32), np.full((6, 4), np.nan, np.float32)
    bound_network = BoundNetwork(
        network, {"t0": Buffer.from_array(images)}, {"t7": Buffer.from_array(scores)}, rows_per_call
    )
    for seed in range(2):
        images[:] = np.random.default_rng(seed).random(images.shape)
        bound_network(4)
        np.testing.assert_array_equal(scores[:4], victim(images[:4]))
        assert np.isnan(scores[4:]).all()


def test_accelerator_uses_fixed_batch_sizes_and_counts_padding(run_attack, ort_row_counts):
    with use_device(HostAccelerator()):
        run = run_attack(batch_size=20)
    assert set(ort_row_counts.bound) == set(list_batch_sizes(20)) == {20, 5, 2, 1}
    assert run.summary["other_queries"]["padding"] > 0
    assert count_reported_rows(run) == ort_row_counts.total
    assert get_outcomes(run) == get_outcomes(run_attack(device="cpu"))


@pytest.mark.parametrize("eps", ["1/255", "32/255", "64/255", "128/255"])
def test_padding_stays_under_a_quarter_of_the_queries(eps):
    class RarelyPolledDevice(HostAccelerator):
        def get_max_steps_per_poll(self, step_seconds):
            return 32

    with use_device(RarelyPolledDevice()):
        summary = evaluate(MODEL, DIGITS, attack="mosaic", eps=eps, budget=100, batch_size=128).summary
    assert summary["other_queries"]["padding"] < summary["total_queries"] / 4


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("gcc"), reason="needs gcc on Linux")
@skip_if_gpu_present
def test_search_makes_no_allocations_and_few_synchronisations(tmp_path, cuda):
    source_path = Path(__file__).parents[2].joinpath("support", "stub_driver.c")
    flags = ["-shared", "-fPIC", "-w", "-Wl,-soname,libcuda.so.1", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(["gcc", *flags, source_path], check=True)
    command = [sys.executable, source_path.with_name("run_on_stub_driver.py"), tmp_path]
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    counters = json.loads(process.stdout)
    assert counters["alloc_count"] == 0
    assert 0 < counters["sync_count"] < counters["steps"] / 4
    assert counters["padding"] < counters["queries"] / 4


def test_provider_failure_halves_batch_size(run_attack, monkeypatch):
    run_bound, bind_input = ort.InferenceSession.run_with_iobinding, ort.IOBinding.bind_input

    def record_row_count(binding, name, memory, device_id, dtype, shape, address):
        binding.row_count = shape[0]
        bind_input(binding, name, memory, device_id, dtype, shape, address)

    def fail_above_six_rows(session, binding, options):
        if binding.row_count > 6:
            raise RuntimeError("Non-zero status code returned while running MaxPool node. CUDNN failure 3000")
        run_bound(session, binding, options)

    expected_outcomes = get_outcomes(run_attack(device="cpu"))
    monkeypatch.setattr(ort.IOBinding, "bind_input", record_row_count)
    monkeypatch.setattr(ort.InferenceSession, "run_with_iobinding", fail_above_six_rows)
    with use_device(HostAccelerator()):
        run = run_attack()
    assert (run.summary["batch_size"], get_outcomes(run)) == (5, expected_outcomes)


def test_batched_verification_rechecks_near_ties_unbatched(run_attack, ort_row_counts):
    class PerShapePlanDevice(HostAccelerator):
        plans_per_shape = True

    with use_device(PerShapePlanDevice()):
        run = run_attack(eps="6/255")
    assert count_reported_rows(run) == ort_row_counts.total
    assert run.results == run_attack(eps="6/255", device="cpu").results
    assert run.summary["fooled"] < run.summary["other_queries"]["recheck"] < 2 * run.summary["fooled"]


def test_tensorrt_session_has_shape_profile_and_per_model_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / name)
    monkeypatch.setattr(ort, "get_available_providers", lambda: ["TensorrtExecutionProvider"])
    session_class = mock.Mock(**{"return_value.get_providers.return_value": ["TensorrtExecutionProvider"]})
    monkeypatch.setattr(ort, "InferenceSession", session_class)
    for model in (b"one", b"two"):
        provider.ProviderDevice("tensorrt").open_search_session(
            model, None, SessionSpec({"pixels": (64, 3, 8, 8)})
        )
    first_options, second_options = (call.kwargs["providers"][0][1] for call in session_class.call_args_list)
    assert first_options["trt_profile_min_shapes"] == "pixels:1x3x8x8"
    assert first_options["trt_profile_max_shapes"] == "pixels:64x3x8x8"
    assert first_options["trt_engine_cache_enable"] == "True"
    assert first_options["trt_engine_cache_path"] != second_options["trt_engine_cache_path"]


def test_out_of_memory_lowers_the_batch_size(run_attack):
    class LowMemoryDevice(HostAccelerator):
        def zeros(self, shape, dtype):
            if shape[0] > 6:
                raise RuntimeError("[2] Call to cuMemAlloc results in CUDA_ERROR_OUT_OF_MEMORY")
            return super().zeros(shape, dtype)

    with use_device(LowMemoryDevice()):
        run = run_attack(batch_size=32)
    assert run.summary["batch_size"] == 4
    assert get_outcomes(run) == get_outcomes(run_attack(device="cpu"))


def test_low_precision_successes_are_verified_in_full_precision(run_attack, tmp_path):
    class ImpreciseDevice(HostAccelerator):
        def open_search_session(self, model, options, spec):
            biased_victim = LinearVictim.create_random()
            biased_victim.bias[0] += 300
            from fissure.engine.core.preprocessing import UNIT
            from fissure.engine.model_setup import Setup
            from fissure.engine.victim.onnx_file import open_onnx

            biased_model = open_onnx(biased_victim.save(tmp_path / "wrong.onnx"), Setup(), None)
            return biased_model.create_runner(UNIT, Device(), dynamic_batch=False).network.get_exact_session(
                1
            )

    with use_device(ImpreciseDevice()):
        run = run_attack(out=tmp_path / "run", pixels="float")
    successes = [result for result in run.results if result.status == "fooled"]
    assert run.summary["other_queries"]["recheck"] > len(successes) > 0
    for result in successes:
        assert (
            LinearVictim.create_random()(np.load(run.directory / result.file)[None]).argmax() != result.label
        )


@skip_if_gpu_present
def test_cuda_never_falls_back_to_the_cpu(run_attack, cuda):
    with pytest.raises(InputError, match=r"Cannot use --device cuda\. No NVIDIA driver"):
        run_attack(device="cuda")
    # Without a driver, onnxruntime creates a CPU session, which `_open_session` must reject.
    with pytest.raises(Exception, match=r"(?i)cuda") as exception_info:
        cuda._open_session(
            LinearVictim.create_random().build_graph().SerializeToString(), ort.SessionOptions()
        )
    assert not isinstance(exception_info.value, AssertionError)


def test_cpu_fallback_session_raises_device_error(cuda):
    session = mock.Mock(**{"get_providers.return_value": ["CPUExecutionProvider"]})
    with (
        mock.patch.object(ort, "InferenceSession", return_value=session),
        pytest.raises(DeviceError, match="pip install"),
    ):
        cuda._open_session(b"", ort.SessionOptions())


def test_cuda_sessions_share_stream_and_exact_session_disables_tf32(cuda):
    provider_options = []

    def create_session(model, options, providers, enable_fallback):
        provider_options.append(providers[0][1])
        if "enable_cuda_graph" in provider_options[-1]:
            raise RuntimeError("This session cannot use the graph capture feature")
        return mock.Mock(**{"get_providers.return_value": [cuda.PROVIDER]})

    with (
        mock.patch.object(cuda.cuda, "stream", return_value=1234),
        mock.patch.object(cuda.CudaDevice, "zeros"),
        mock.patch.object(ort, "InferenceSession", create_session),
    ):
        device = cuda.CudaDevice()
        device.open_search_session(b"", ort.SessionOptions(), SessionSpec({}, replayable=True))
        device.open_exact_session(b"", ort.SessionOptions())
    graph_options, fallback_options, exact_options = provider_options
    assert graph_options["user_compute_stream"] == fallback_options["user_compute_stream"] == "1234"
    assert "enable_cuda_graph" not in fallback_options
    assert exact_options["use_tf32"] == "0"


def test_auto_device_reports_unsupported_driver_version(run_attack):
    with mock.patch.object(choice, "get_driver_version", return_value=12040):
        run = run_attack()
    assert run.summary["device"] == "cpu"
    assert any("CUDA 12.4, not 13" in note for note in run.summary["preflight"]["notes"])


def test_unknown_provider_error_lists_installed_providers(run_attack):
    with pytest.raises(InputError, match=r"has only: .*cpu"):
        run_attack(device="abacus")


def test_non_cuda_provider_uses_cpu_kernels(run_attack):
    with use_device(provider.ProviderDevice("cpu")):
        run = run_attack()
    assert "kernels on the CPU" in run.summary["preflight"]["facts"]["device"]
    assert get_outcomes(run) == get_outcomes(run_attack(device="cpu"))


def test_doctor_passes_cpu_and_reports_conflicting_wheels():
    assert diagnose_installation("cpu").problems == []
    wheels = {"onnxruntime": "1.31.0", "onnxruntime-gpu": "1.31.0"}
    with mock.patch("fissure.engine.api.doctor.find_onnxruntime_wheels", return_value=wheels):
        (problem,) = diagnose_installation("cpu").problems
    assert "pip uninstall -y onnxruntime onnxruntime-gpu" in problem


def test_doctor_reports_incorrect_kernel_results():
    class KernelSkippingDevice(HostAccelerator):
        def bind(self, kernel, *arguments):
            return (
                (lambda slot_count: None)
                if kernel.__name__ == "paste_window"
                else super().bind(kernel, *arguments)
            )

    with use_device(KernelSkippingDevice()):
        assert "disagree" in diagnose_installation("cpu").problems[0]


@pytest.mark.parametrize("batch", [1, 5])
def test_accelerator_supports_fixed_batch_dimension(tmp_path, ort_row_counts, batch):
    class NonEmptyGridDevice(HostAccelerator):
        def bind(self, kernel, *arguments):
            launch = super().bind(kernel, *arguments)
            return lambda slot_count: (
                launch(slot_count) if slot_count else pytest.fail("CUDA rejects an empty grid")
            )

    victim = LinearVictim.create_random()
    fixed_batch_head = [("Reshape", [np.array([batch * 4])], {}), ("Reshape", [np.array([-1, 4])], {})]
    model, (images, labels) = (
        victim.save(tmp_path / "m.onnx", batch=batch, head=fixed_batch_head),
        victim.generate_images(12),
    )
    options = {"labels": labels, "preprocess": "unit", "eps": "5/255", "budget": 60, "batch_size": 8}
    with use_device(NonEmptyGridDevice()):
        run = evaluate(model, images, **options)
    assert count_reported_rows(run) == ort_row_counts.total
    assert get_outcomes(run) == get_outcomes(evaluate(victim, images, **options))


def test_provider_that_copies_input_at_bind_receives_each_query(run_attack):
    expected_outcomes, bind_input = get_outcomes(run_attack(device="cpu")), ort.IOBinding.bind_input

    def bind_input_copy(binding, name, memory, device_id, dtype, shape, address):
        content = ctypes.string_at(address, 4 * int(np.prod(shape)))
        binding.copy = np.frombuffer(content, np.float32).copy()
        bind_input(binding, name, memory, device_id, dtype, shape, binding.copy.ctypes.data)

    with mock.patch.object(ort.IOBinding, "bind_input", bind_input_copy), use_device(HostAccelerator()):
        assert get_outcomes(run_attack()) == expected_outcomes


def test_stale_device_input_raises_device_error(run_attack):
    class StaleInputDevice(HostAccelerator):
        def write(self, array, values):
            if not array.any():
                super().write(array, values)

    with use_device(StaleInputDevice()), pytest.raises(DeviceError, match="do not follow its input"):
        run_attack()
