"""Run all GPU checks and benchmarks. Each stage runs in a subprocess, so its failure is isolated."""

import contextlib
import json
import subprocess
import sys
import time
from pathlib import Path

from bench.common import create_argument_parser

_TEST_DIRECTORY = Path(__file__).parents[2] / "tests" / "engine"
_FISSURE_COMMAND = [sys.executable, "-c", "from fissure.cli.main import main; main()"]


def list_stages(data_directory: Path, peer_python: Path, device: str) -> dict[str, tuple[list[object], int]]:
    """Return the command and the timeout in seconds of each stage, by stage name."""
    base_command = [
        sys.executable,
        "-m",
        "bench.throughput.gpu_parts",
        data_directory,
        "--peers",
        peer_python,
        "--device",
        device,
    ]
    pytest_arguments = [
        "-m",
        "pytest",
        "-q",
        "-n",
        "auto",
        "--maxprocesses",
        12,
        "--tb",
        "short",
        "-k",
        "gpu or cuda",
    ]
    pytest_arguments += [
        _TEST_DIRECTORY / "device" / "test_gpu.py",
        _TEST_DIRECTORY / "attacks" / "test_contract.py",
    ]
    return {
        "doctor": ([*_FISSURE_COMMAND, "doctor", "--device", device], 60),
        "main_job": ([*base_command, "run_main_job"], 60),
        "settings": ([*base_command, "time_settings"], 60),
        "throughput": ([*base_command, "time_throughput"], 110),
        "peer": ([*base_command, "time_peer"], 45),
        "tests": ([sys.executable, *pytest_arguments], 120),
        "race": ([*base_command, "race_peer"], 120),
        "profile": ([*base_command, "profile_phases"], 30),
        "padding": ([*base_command, "count_padding"], 60),
    }


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--out", type=Path, required=True, help="the log file to append stage output to")
    parser.add_argument(
        "--peers", type=Path, default=Path(".venv-peers/bin/python"), help="the peers' interpreter"
    )
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--parts", nargs="+", help="default: all")
    args = parser.parse_args()
    stages, failed_stages = list_stages(args.data, args.peers, args.device), []
    with args.out.open("a", buffering=1) as log:
        for name in args.parts or stages:
            command, timeout = stages[name]
            print(f"## {name}", file=log)
            start_time, exit_code = time.perf_counter(), None
            with contextlib.suppress(subprocess.TimeoutExpired):
                exit_code = subprocess.run(
                    list(map(str, command)), stdout=log, stderr=log, timeout=timeout
                ).returncode
            outcome = json.dumps(
                {"part": name, "status": exit_code, "seconds": round(time.perf_counter() - start_time)}
            )
            print(outcome, file=log)
            print(outcome, flush=True)
            failed_stages += [name] * (exit_code != 0)
    sys.exit(bool(failed_stages))


if __name__ == "__main__":
    main()
