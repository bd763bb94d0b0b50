"""Compare the time to an equal success rate of a peer library's attack and the `fissure attack` command."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from bench.common import (
    WORK,
    create_argument_parser,
    get_photo_source,
    get_victim,
    measure_attack,
    print_table,
)
from fissure.engine import Run
from fissure.engine.data.images import open_images
from fissure.engine.data.resize_config import ResizeConfig
from fissure.engine.threat.norms import to_eight_bit

BUDGET = 1000


def time_peer_attack(
    python: Path, model: str, peer: str, variant: str, run: Run, device: str = "cpu"
) -> dict:
    """Time `peer` on the correctly classified images of `run`, decoded in advance."""
    images, settings = open_images(run.summary["sources"]["data"]), run.summary["settings"]
    resize_config = ResizeConfig(**settings["geometry"] | {"shape": tuple(settings["geometry"]["shape"])})
    records = [result for result in run.results if result.status != "misclassified"]
    pixels = [
        to_eight_bit(images.load(images.names.index(record.image), resize_config)) for record in records
    ]
    np.savez(WORK / "race.npz", x=pixels, y=[record.label for record in records])
    command = [
        python,
        Path(__file__).parents[1] / "peers" / "peer_race.py",
        model,
        peer,
        variant,
        WORK / "race.npz",
    ]
    return json.loads(
        subprocess.check_output([*command, str(settings["eps"]), str(settings["budget"]), device])
    )


def time_attack_command(data_directory: Path, budget: int) -> tuple[float, int]:
    source, executable = get_photo_source(data_directory), Path(sys.executable).with_name("fissure")
    with tempfile.TemporaryDirectory() as output_directory:
        command = [executable, "attack", get_victim("resnet18"), source["data"], "--labels", source["labels"]]
        start_time = time.perf_counter()
        summary = subprocess.check_output(
            [*command, "--budget", str(budget), "--out", output_directory, "--json"]
        )
        return time.perf_counter() - start_time, json.loads(summary)["fooled"]


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--peer", default="autoattack", choices=["autoattack", "torchattacks", "art"])
    parser.add_argument("--memory", default="default", choices=["default", "channels_last"])
    parser.add_argument(
        "--python", type=Path, default=Path(".venv-peers/bin/python"), help="the peers' interpreter"
    )
    args = parser.parse_args()
    run = measure_attack("race", get_victim("resnet18"), **get_photo_source(args.data), budget=BUDGET).run
    peer_metrics = time_peer_attack(args.python, "resnet18", args.peer, args.memory, run)
    costs = sorted(result.queries for result in run.results if result.status == "fooled")
    if len(costs) < peer_metrics["fooled"]:
        sys.exit(f"fissure has fewer successes than {args.peer}: {len(costs)} < {peer_metrics['fooled']}.")
    budget = costs[peer_metrics["fooled"] - 1]
    durations, success_counts = zip(*(time_attack_command(args.data, budget) for _ in range(3)), strict=True)
    median_seconds = statistics.median(durations)
    table_rows = [
        [
            args.peer,
            BUDGET,
            peer_metrics["fooled"],
            f"{peer_metrics['seconds']:.0f}",
            f"{peer_metrics['queries']:,} queries",
        ],
        [
            "fissure",
            budget,
            min(success_counts),
            f"{median_seconds:.1f}",
            f"{peer_metrics['seconds'] / median_seconds:.1f}× sooner",
        ],
    ]
    print_table(["", "Budget", "Fooled", "Seconds", ""], table_rows)


if __name__ == "__main__":
    main()
