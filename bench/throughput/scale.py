"""Start-up time and peak memory of `fissure attack` by dataset size. Linux only."""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from bench.common import WORK, create_argument_parser, get_victim, print_table
from fissure.engine.api.demo import MODEL

FISSURE_EXECUTABLE = str(Path(sys.executable).with_name("fissure"))
_LAUNCHER_SCRIPT = """
import resource, subprocess, sys, time
started = time.perf_counter()
status = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL)
print(status, time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def measure_command(*flags: object) -> tuple[float, float]:
    """Return the command's duration in seconds and its peak resident memory in MB."""
    # A process inherits its parent's peak RSS, so a minimal launcher process starts the command.
    command = [sys.executable, "-S", "-c", _LAUNCHER_SCRIPT, FISSURE_EXECUTABLE, *map(str, flags)]
    exit_code, seconds, kilobytes = subprocess.check_output(command).split()
    assert int(exit_code) in (0, 3)
    return float(seconds), int(kilobytes) / 1024


def measure_attack_command(model: Path, data: Path, *flags: object) -> tuple[float, float, dict]:
    with tempfile.TemporaryDirectory() as output_directory:
        seconds, peak_mb = measure_command("attack", model, data, "--out", output_directory, *flags)
        return seconds, peak_mb, json.loads((Path(output_directory) / "summary.json").read_text())


def write_mnist_datasets(source: Path, image_count: int) -> dict[str, Path]:
    directory = WORK / "scale" / str(image_count)
    if not directory.with_suffix(".npz").exists():
        with np.load(source) as archive:
            images, labels = archive["x"][:image_count], archive["y"][:image_count]
        for index, (image, label) in enumerate(zip(images, labels, strict=True)):
            (directory / str(label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image[..., 0]).save(directory / str(label) / f"{index}.png")
        np.savez_compressed(directory.with_suffix(".npz"), x=images, y=labels)
    return {"PNG files in class directories": directory, "compressed .npz": directory.with_suffix(".npz")}


def main() -> None:
    data_directory = create_argument_parser(__doc__).parse_args().data
    single_query_flags = ("--limit", 1, "--budget", 1)

    def measure_median_seconds(model: Path, source: Path, *flags: object) -> str:
        durations = [measure_attack_command(model, source, *single_query_flags, *flags)[0] for _ in range(3)]
        return f"{statistics.median(durations):.2f} s"

    table_rows = []
    for image_count in (500, 50_000):
        for format_name, source in write_mnist_datasets(
            data_directory / "mnist_train.npz", image_count
        ).items():
            startup_seconds = measure_median_seconds(MODEL, source)
            seconds, peak_mb, summary = measure_attack_command(MODEL, source, "--budget", 10, "--eps", 0.2)
            assert summary["evaluated"] == image_count
            table_rows.append(
                [f"{image_count:,}", format_name, startup_seconds, f"{seconds:.1f} s", f"{peak_mb:.0f} MB"]
            )
    print_table(
        ["Digits", "As", "Whole command, one query", "All, 10 queries each", "Peak memory"], table_rows
    )

    image_directory = data_directory / "nips17" / "report"
    print(
        "ResNet-18, one query:",
        measure_median_seconds(get_victim("resnet18"), image_directory, "--labels", f"{image_directory}.csv"),
    )
    print(f"--help: {statistics.median(measure_command('--help')[0] for _ in range(5)):.2f} s")


if __name__ == "__main__":
    main()
