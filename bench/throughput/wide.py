"""Time every command on held-out workloads, against a lower bound for each."""

import itertools
import json
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from bench.common import WORK, create_argument_parser, export_once, print_table
from bench.throughput.scale import measure_command, write_mnist_datasets
from fissure.engine import Setup, evaluate
from fissure.engine.api.benchmark import measure_bare_rate
from fissure.engine.data.images import open_images
from fissure.engine.device.cpu import count_cores
from fissure.engine.preflight.checks import run_preflight

OUTPUT_DIRECTORY = WORK / "wide"


class Workload(NamedTuple):
    model: Path
    data: Path
    flags: dict[str, Any]


def export_untrained_model(name: str, side: int, class_count: int) -> Path:
    """Export a small seeded network, for shapes that no available public model has."""
    path = OUTPUT_DIRECTORY / f"{name}.onnx"
    if not path.exists():
        import torch
        from torch import nn

        from fissure.exporters.export import export

        torch.manual_seed(0)
        widths = [3, 16, 32, 64, 64]
        layers = [
            layer for pair in itertools.pairwise(widths) for layer in (nn.Conv2d(*pair, 3, 2), nn.ReLU())
        ]
        network = nn.Sequential(
            *layers,
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.BatchNorm1d(64, momentum=1),
            nn.Linear(64, class_count),
        )
        # One training-mode pass centres the features, so that predictions vary
        network(torch.rand(16, 3, 1, 1).expand(16, 3, side, side))
        export(network.eval(), path, setup=Setup(size=(side, side), preprocess="unit"))
    return path


def quantise_model(source: Path) -> Path:
    path = OUTPUT_DIRECTORY / "int8.onnx"
    if not path.exists():
        from onnxruntime.quantization import quantize_dynamic

        quantize_dynamic(source, path)
    return path


def write_large_jpegs(image_directory: Path) -> Path:
    directory = OUTPUT_DIRECTORY / "jpegs"
    if not directory.exists():
        directory.mkdir()
        for path in sorted(image_directory.iterdir())[:40]:
            Image.open(path).resize((4000, 3000)).save(directory / f"{path.stem}.jpg", quality=92)
    return directory


def list_workloads(data_directory: Path) -> dict[str, Callable[[], Workload]]:
    OUTPUT_DIRECTORY.mkdir(exist_ok=True)
    onnx_directory, image_directory = data_directory / "onnx", data_directory / "nips17" / "report"
    keras_model, cifar_data = onnx_directory / "mnist_keras_rank3.onnx", data_directory / "cifar10_test.npz"
    unit_flags, label_flags = {"preprocess": "unit"}, {"labels": f"{image_directory}.csv"}

    def export_mobilenet() -> Path:
        return export_once("timm:mobilenetv3_small_100.lamb_in1k", "mobilenetv3")

    def create_mnist_workload(image_count: int, **flags: Any) -> Workload:
        return Workload(
            keras_model,
            write_mnist_datasets(data_directory / "mnist_train.npz", image_count)[
                "PNG files in class directories"
            ],
            unit_flags | flags,
        )

    squeezenet = onnx_directory / "imagenet_squeezenet_fp16.onnx"
    return {
        "1 photo": lambda: Workload(export_mobilenet(), min(image_directory.iterdir()), {}),
        "1 of 150 photos, float16": lambda: Workload(
            squeezenet, image_directory, label_flags | {"preprocess": "caffe", "limit": 1}
        ),
        "2,000 digits": lambda: create_mnist_workload(2000, eps="0.1", budget=20),
        "20,000 digits": lambda: create_mnist_workload(20_000, eps="0.1", budget=20),
        "5,000 digits that fall at once": lambda: create_mnist_workload(5000, eps="0.9"),
        "512 px": lambda: Workload(
            export_untrained_model("512", 512, 10),
            image_directory,
            {"limit": 40, "budget": 50, "eps": "2/255"},
        ),
        "2 classes": lambda: Workload(
            export_untrained_model("2", 32, 2), cifar_data, {"labels": "none", "budget": 100, "eps": "2/255"}
        ),
        "21,000 classes": lambda: Workload(
            export_untrained_model("21000", 32, 21_000),
            cifar_data,
            {"labels": "none", "budget": 100, "limit": 500, "target": "random"},
        ),
        "40 JPEGs of 12 megapixels": lambda: Workload(
            export_mobilenet(), write_large_jpegs(image_directory), {"budget": 20}
        ),
        "A fixed batch of 1": lambda: Workload(
            onnx_directory / "cifar10_resnet2b_adv.onnx",
            cifar_data,
            {"preprocess": "cifar10", "limit": 500, "budget": 200},
        ),
        "Dynamic int8": lambda: Workload(
            quantise_model(keras_model),
            data_directory / "mnist_test.npz",
            unit_flags | {"limit": 100, "eps": "0.1", "budget": 100},
        ),
        "The last image takes the whole budget": lambda: Workload(
            export_mobilenet(),
            image_directory,
            label_flags | {"limit": 4, "eps": "4/255", "budget": 1000, "attack": "square"},
        ),
    }


def measure_lower_bound(workload: Workload, summary: dict[str, Any]) -> float:
    """Return the time in seconds for onnxruntime inference plus one decode per image, on all cores."""
    setup, core_count = Setup.from_values(summary["sources"]["setup"]), count_cores()
    preflight, images = (
        run_preflight(workload.model, None, setup, device="cpu"),
        open_images(workload.data),
    )
    batch_sizes = [batch_size for batch_size in (1, 8, 128) if batch_size <= preflight.victim.chunk_size]
    rate = max(measure_bare_rate(preflight.victim, batch_size, core_count, 0.4) for batch_size in batch_sizes)
    start_time = time.perf_counter()
    indices_per_core = np.array_split(images.sample_indices(workload.flags.get("limit"), 0), core_count)
    with ThreadPoolExecutor(core_count) as executor:
        list(
            executor.map(
                lambda indices: [images.load(index, preflight.resize_config).size for index in indices],
                indices_per_core,
            )
        )
    row_count = summary["total_queries"] + summary["images"] + summary["fooled"]
    return time.perf_counter() - start_time + row_count / rate


def measure_workload(workload: Workload) -> list[str]:
    flags = [token for name, value in workload.flags.items() for token in (f"--{name}", value)]
    with tempfile.TemporaryDirectory() as directory:
        # Warm-up: loads or compiles the kernels.
        evaluate(workload.model, workload.data, **workload.flags | {"limit": 2, "budget": 40})
        start_time = time.perf_counter()
        evaluate(workload.model, workload.data, out=f"{directory}/python", **workload.flags)
        api_seconds, run_directory = time.perf_counter() - start_time, f"{directory}/command"
        command_seconds, peak_mb = measure_command(
            "attack", workload.model, workload.data, "--out", run_directory, *flags
        )
        summary = json.loads(Path(run_directory, "summary.json").read_text())
        follow_up_seconds = [measure_command(name, run_directory)[0] for name in ("verify", "report")]
    assert summary["evaluated"] == summary["images"]
    durations = (measure_lower_bound(workload, summary), api_seconds, command_seconds, *follow_up_seconds)
    return [
        f"{summary['total_queries']:,}",
        f"{summary['held']:,}",
        *(f"{duration:.1f}" for duration in durations),
        f"{peak_mb:.0f}",
    ]


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="substrings of the workload names to run")
    args = parser.parse_args()
    workloads = {
        name: create_workload
        for name, create_workload in list_workloads(args.data).items()
        if any(token in name for token in args.only)
    }
    header = ["Job", "Queries", "Held", "Floor", "`evaluate`", "`attack`", "`verify`", "`report`", "Peak MB"]
    print_table(
        header, ([name, *measure_workload(create_workload())] for name, create_workload in workloads.items())
    )
    if "1 photo" in workloads:
        with tempfile.TemporaryDirectory() as directory:
            os.environ["NUMBA_CACHE_DIR"] = directory
            cold_start_seconds = measure_command(
                "attack", *workloads["1 photo"]()[:2], "--out", f"{directory}/run"
            )[0]
        print(f"1 photo, with no kernels cached: {cold_start_seconds:.1f} s")


if __name__ == "__main__":
    main()
