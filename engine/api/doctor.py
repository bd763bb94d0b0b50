"""`fissure doctor`: list the installed versions, load each provider, and test the device against the CPU."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from onnx import helper

from fissure.engine.api.evaluation import evaluate
from fissure.engine.core.arrays import Floats
from fissure.engine.core.errors import DeviceError
from fissure.engine.core.versions import get_versions
from fissure.engine.device.choice import choose_device, find_onnxruntime_wheels, open_device
from fissure.engine.device.provider import list_installed_providers
from fissure.engine.device.small_models import build_small_model

_IMAGE_SHAPE = (3, 12, 12)


@dataclass(frozen=True)
class Diagnosis:
    versions: dict[str, str]
    providers: dict[str, str]
    """For each provider that onnxruntime lists: "loads", or the load error."""
    device: str
    self_test: str
    problems: list[str]


def diagnose_installation(device: str = "auto") -> Diagnosis:
    wheels = find_onnxruntime_wheels()
    problems = []
    if len(wheels) > 1:
        problems.append(
            f"{' and '.join(wheels)} are both installed, and overwrite each other's files. "
            f"Run: pip uninstall -y {' '.join(wheels)}, then install one of them."
        )
    providers = {name: _check_provider(name) for name in list_installed_providers()}
    try:
        selected_device, fallback_reasons = choose_device(device)
    except DeviceError as error:
        return Diagnosis(get_versions() | wheels, providers, "none", "not run", [*problems, str(error)])
    mismatch_count, image_count = _run_self_test(selected_device.name)
    if mismatch_count:
        problems.append(
            f"{selected_device.name} and the CPU disagree on a model with exact arithmetic. Use --device cpu."
        )
    self_test = f"{image_count - mismatch_count} of {image_count} attack results equal the CPU reference"
    return Diagnosis(
        get_versions() | wheels, providers, selected_device.describe(), self_test, problems + fallback_reasons
    )


def _check_provider(provider: str) -> str:
    try:
        open_device(provider)
    except DeviceError as error:
        return f"does not load. {error}"
    return "loads"


def _run_self_test(device: str) -> tuple[int, int]:
    """Return (mismatch count, image count) for one attack on a linear model, on `device` and in numpy.

    Small integer weights and pixels make the arithmetic exact in both.
    """
    rng = np.random.default_rng(0)
    weights = rng.integers(-1, 2, (int(np.prod(_IMAGE_SHAPE)), 4)).astype(np.float32)
    images = rng.integers(0, 16, (24, *_IMAGE_SHAPE), np.uint8)

    def predict_reference(batch: Floats) -> Floats:
        scores: Floats = batch.reshape(len(batch), -1) @ weights
        return scores

    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "linear.onnx"
        path.write_bytes(_build_linear_model(weights))
        actual, expected = (
            evaluate(model, images, eps="1/255", budget=200, batch_size=8, device=name, preprocess="byte")
            for model, name in ((path, device), (predict_reference, "cpu"))
        )
    return sum(a != b for a, b in zip(actual.results, expected.results, strict=True)), len(images)


def _build_linear_model(weights: Floats) -> bytes:
    nodes = [
        helper.make_node("Flatten", ["x"], ["flat"]),
        helper.make_node("MatMul", ["flat", "weights"], ["y"]),
    ]
    return build_small_model(
        nodes, ("x", ["N", *_IMAGE_SHAPE]), ("y", ["N", weights.shape[1]]), weights=weights
    )
