import os
import sys
from pathlib import Path

import pytest
from hypothesis import settings
from run_fixture import RunFixture

from fissure.cli.main import main  # disables telemetry before any test imports onnxruntime

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared_data():
    directory = Path(os.environ.get("FISSURE_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not directory.is_dir():
        pytest.skip("the public data directory is missing; set FISSURE_DATA to its path")
    return directory


@pytest.fixture
def fissure(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["fissure", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, *capsys.readouterr()

    return run_command


@pytest.fixture
def small_run(tmp_path):
    return RunFixture(tmp_path)


@pytest.fixture
def large_run(tmp_path):
    return RunFixture(tmp_path, 1200)


@pytest.fixture
def gpu():
    from fissure.engine.core.errors import DeviceError
    from fissure.engine.device.choice import open_device

    try:
        device = open_device("cuda")
    except DeviceError as error:
        pytest.skip(f"needs a GPU: {error}")
    device.float16_delay_seconds = None  # the test victims' outputs are exact only in float32
    return device


@pytest.fixture
def cuda_device(request):
    """The CUDA device, or `HostInference` if onnxruntime has no CUDA provider."""
    from fissure.engine.device import choice, provider

    if choice.get_driver_version() is None or "cuda" in provider.list_installed_providers():
        return request.getfixturevalue("gpu")
    pytest.importorskip("numba_cuda", reason="the cuda extra is not installed")
    from host_inference import HostInference

    return HostInference()


@pytest.fixture
def ort_row_counts(monkeypatch):
    """Count the rows that onnxruntime receives as `pixels`, independently of the engine's counters."""
    import onnxruntime as ort

    class RowCounts:
        def __init__(self):
            self.unbound, self.bound = [], []

        @property
        def total(self):
            return sum(self.unbound) + sum(self.bound)

    row_counts = RowCounts()
    run, run_bound, bind_input = (
        ort.InferenceSession.run,
        ort.InferenceSession.run_with_iobinding,
        ort.IOBinding.bind_input,
    )

    def run_and_count(session, outputs, feeds, *arguments):
        if "fissure_answer" in outputs:
            row_counts.unbound.append(len(feeds["pixels"]))
        return run(session, outputs, feeds, *arguments)

    def bind_and_record(binding, name, device_type, device_id, dtype, shape, address):
        if name == "pixels":
            binding.row_count = shape[0]
        bind_input(binding, name, device_type, device_id, dtype, shape, address)

    def run_bound_and_count(session, binding, options):
        if hasattr(binding, "row_count"):
            row_counts.bound.append(binding.row_count)
        run_bound(session, binding, options)

    monkeypatch.setattr(ort.InferenceSession, "run", run_and_count)
    monkeypatch.setattr(ort.InferenceSession, "run_with_iobinding", run_bound_and_count)
    monkeypatch.setattr(ort.IOBinding, "bind_input", bind_and_record)
    return row_counts
