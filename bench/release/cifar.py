"""The model and images of the release benchmarks: an adversarially trained ResNet-2B on CIFAR-10."""

from pathlib import Path
from typing import Any

from bench.common import load_rows

SETUP = {"mean": (0.4914, 0.4822, 0.4465), "std": (0.2471, 0.2435, 0.2616)}


def get_model(data_directory: Path) -> Path:
    return data_directory / "onnx" / "cifar10_resnet2b_adv.onnx"


def load_options(data_directory: Path, image_count: int) -> dict[str, Any]:
    return (
        load_rows(data_directory / "cifar10_test.npz", image_count) | SETUP | {"eps": "4/255", "workers": 1}
    )
