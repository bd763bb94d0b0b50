"""DIRECTORY JOB COUNT: kill a command after COUNT random delays, and check that resumed output is equal.

Each command is forked from this process, so that SIGKILL arrives after the imports have completed.
"""

import os
import random
import shutil
import signal
import sys
import time
from pathlib import Path

import numpy as np
from run_fixture import RunFixture

from fissure.cli.main import main

LENET = "fissure.models.mnist:lenet"


def list_prepare_commands(directory):
    from fissure.engine.api.demo import DIGITS

    shared_arguments = [DIGITS, "--surrogate", f"{LENET}={directory}/lenet.safetensors", "--limit", 64]
    return {
        "classifier": ["classifier", LENET, DIGITS, "--epochs", 6, "--batch-size", 16],
        "basis": ["basis", *shared_arguments],
        "textures": [
            "textures",
            *shared_arguments,
            "--drafts",
            8,
            "--count",
            4,
            "--steps",
            10,
            "--judged",
            16,
        ],
        "tremba": ["tremba", *shared_arguments, "--epochs", 3, "--batch-size", 16, "--width", 0.25],
    }


def run_forked(arguments, timeout=None):
    """Return the exit status, which is negative if the command was killed after `timeout` seconds."""
    if not (child_pid := os.fork()):
        sys.argv, sys.stdout = ["fissure", *map(str, arguments)], Path(os.devnull).open("w")  # noqa: SIM115
        try:
            main()
        except SystemExit as system_exit:
            os._exit(system_exit.code or 0)
        finally:
            os._exit(99)
    if timeout is not None:
        time.sleep(timeout)
        os.kill(child_pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])


def read_directory(directory):
    def read_file(path):
        if path.suffix == ".npz":
            with np.load(path) as archive:
                return {name: array.tobytes() for name, array in archive.items()}
        if path.suffix == ".safetensors":
            from safetensors.numpy import load_file

            return {name: array.tobytes() for name, array in load_file(path).items()}
        return None if path.name in ("summary.json", "report.html", "run.sqlite") else path.read_bytes()

    return {
        str(path.relative_to(directory)): read_file(path) for path in directory.rglob("*") if path.is_file()
    }


def check_resume_after_kills(command, output_path, min_kill_count, initial_path=None):
    """`initial_path` is an existing run directory from which `command` resumes."""

    def reset_output():
        shutil.rmtree(output_path, ignore_errors=True)
        if initial_path:
            shutil.copytree(initial_path, output_path)

    rng = random.Random(0)
    for _ in range(2):  # the first run may include JIT compilation
        reset_output()
        start_time = time.perf_counter()
        assert run_forked(command) == 0
    run_seconds, expected, kill_count = time.perf_counter() - start_time, read_directory(output_path), 0
    while kill_count < min_kill_count:
        reset_output()
        for _ in range(2):  # the second kill interrupts a resumed run
            kill_count += run_forked(command, rng.uniform(0, run_seconds)) < 0
        assert run_forked(command) == 0
        actual = read_directory(output_path)
        assert actual == expected, [
            name for name in actual | expected if actual.get(name) != expected.get(name)
        ]
    print(f"{kill_count} kills")


directory, job, requested_kill_count = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
if job == "attack":
    fixture = RunFixture(directory, 600)
    check_resume_after_kills(
        [*fixture.command, "--eps", "3/255", "--attack", "square", "--attack", "auto"],
        fixture.output_directory,
        requested_kill_count,
    )
elif job == "release":
    fixture = RunFixture(directory, 200)
    command = [*fixture.command, "--eps", "3/255", "--attack", "square"]
    assert run_forked([*command, "--budget", 20, "--restarts", 2, "--out", directory / "short"]) == 0
    command += ["--budget", 40, "--restarts", 3]
    assert run_forked([*command, "--seed", 9, "--out", directory / "baseline"]) == 0
    check_resume_after_kills(
        [*command, "--baseline", directory / "baseline"],
        fixture.output_directory,
        requested_kill_count,
        directory / "short",
    )
else:
    import torch
    import torch._dynamo  # the optimisers import it at their first step

    from fissure.exporters.training import loop

    torch.set_num_threads(1)
    loop.CHECKPOINT_SECONDS = 0.05
    jobs = list_prepare_commands(directory)
    assert run_forked(["prepare", *jobs["classifier"], "--out", directory / "lenet.safetensors"]) == 0
    output_path = directory / "out" / ("made.safetensors" if job == "classifier" else "made.npz")
    check_resume_after_kills(
        ["prepare", *jobs[job], "--out", output_path], output_path.parent, requested_kill_count
    )
