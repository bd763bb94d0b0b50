"""Time the commands other than `attack`, on a small and a large input, from the shell and from Python."""

import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import timm
import torch

from bench.common import create_argument_parser, get_victim, print_table
from bench.throughput.scale import measure_command, write_mnist_datasets
from fissure.engine import compare, compare_bases, evaluate, inspect
from fissure.engine.api.demo import MODEL
from fissure.exporters.classifier import prepare_classifier
from fissure.exporters.export import export
from fissure.exporters.training.dataset import TrainingData
from fissure.exporters.training.loop import Schedule
from fissure.models.mnist import lenet

LENET = "fissure.models.mnist:lenet"
type Job = tuple[str, list[object], Callable[[], object], Callable[[], object] | None]
"""A name, the command-line arguments, the equivalent API call, and the torch-only baseline."""


def export_with_torch(name: str, output_path: Path) -> None:
    network, dynamic_shapes = timm.create_model(name, pretrained=True).eval(), ({0: "batch"},)
    torch.onnx.export(
        network, (torch.zeros(2, 3, 224, 224),), output_path, dynamic_shapes=dynamic_shapes, verbose=False
    )


def train_with_torch(image_count: int) -> None:
    network = lenet()
    optimiser = torch.optim.Adam(network.parameters(), fused=True)
    for pixels in torch.rand(image_count, 1, 28, 28).split(64):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(network(pixels), torch.arange(len(pixels)) % 10).backward()
        optimiser.step()


def generate_jobs(data_directory: Path, directory: Path) -> Iterator[Job]:
    model_path, weights_path, train_path = (
        directory / "out.onnx",
        directory / "out.safetensors",
        data_directory / "mnist_train.npz",
    )
    report_path = directory / "page.html"
    for name in ("resnet18.a1_in1k", "resnet50.a1_in1k"):
        source = f"timm:{name}"
        api_call, torch_call = (
            partial(export, source, model_path),
            partial(export_with_torch, name, directory / "bare.onnx"),
        )
        yield f"`export`, {name}", ["export", source, "--out", model_path], api_call, torch_call
    for image_count in (6000, 60_000):
        command = [
            "prepare",
            "classifier",
            LENET,
            train_path,
            "--limit",
            image_count,
            "--epochs",
            1,
            "--out",
            weights_path,
        ]
        api_call = partial(
            prepare_classifier, LENET, TrainingData(train_path, limit=image_count), weights_path, Schedule(1)
        )
        yield (
            f"`prepare classifier`, {image_count:,} digits",
            command,
            api_call,
            partial(train_with_torch, image_count),
        )
    for image_count in (2000, 20_000):
        images = write_mnist_datasets(train_path, image_count)["compressed .npz"]
        run_directories = [directory / f"{image_count}-{attack}" for attack in ("square", "energy")]
        for run_directory in run_directories:
            evaluate(
                MODEL, images, attack=run_directory.name.split("-")[1], eps=0.2, budget=20, out=run_directory
            )
        yield (
            f"`compare`, {image_count:,} digits",
            ["compare", *run_directories, "--out", report_path],
            partial(compare, *run_directories, out=report_path),
            None,
        )
        yield (
            f"`inspect`, {image_count:,} digits",
            ["inspect", MODEL, images],
            partial(inspect, MODEL, images),
            None,
        )
    resnet_path, image_directory = get_victim("resnet18"), data_directory / "nips17" / "report"
    api_call = partial(inspect, resnet_path, image_directory, labels=f"{image_directory}.csv")
    yield (
        "`inspect`, ResNet-18",
        ["inspect", resnet_path, image_directory, "--labels", f"{image_directory}.csv"],
        api_call,
        None,
    )
    bases = "robust", "non-robust"
    yield (
        "`bases`",
        ["bases", *bases, "--out", report_path],
        partial(compare_bases, *bases, out=report_path),
        None,
    )


def time_second_call(call: Callable[[], object]) -> str:
    """Time the second call, to exclude imports."""
    call()
    start_time = time.perf_counter()
    call()
    return f"{time.perf_counter() - start_time:.1f}"


def main() -> None:
    data_directory = create_argument_parser(__doc__).parse_args().data
    with tempfile.TemporaryDirectory() as directory:
        table_rows = [
            [
                name,
                time_second_call(torch_call) if torch_call else "",
                time_second_call(api_call),
                f"{measure_command(*command)[0]:.1f}",
            ]
            for name, command, api_call, torch_call in generate_jobs(data_directory, Path(directory))
        ]
    print_table(["Job", "Bare torch", "Python", "Command"], table_rows)


if __name__ == "__main__":
    main()
