"""Fault injection: killed processes and corrupt files. `make test-faults` runs more iterations."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

IS_THOROUGH = bool(os.environ.get("FISSURE_THOROUGH"))
requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="uses fork and a memory limit")


def run_script(script_name, *arguments):
    command = [
        sys.executable,
        Path(__file__).parents[1].joinpath("support", script_name),
        *map(str, arguments),
    ]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr[-3000:]
    print(process.stdout)
    return process.stdout


@requires_linux
@pytest.mark.parametrize(
    "job", ["attack", "classifier", *(["release", "basis", "textures", "tremba"] * IS_THOROUGH)]
)
def test_killed_command_resumes_to_identical_files(tmp_path, job):
    if job not in ("attack", "release"):
        pytest.importorskip("torch")
    assert "kills" in run_script(
        "check_crash_recovery.py", tmp_path, job, (50 if job == "attack" else 13) if IS_THOROUGH else 3
    )


@requires_linux
def test_corrupt_file_is_rejected_without_data_loss(tmp_path):
    assert "refused" in run_script("fuzz_input_files.py", tmp_path, 40 if IS_THOROUGH else 2)
