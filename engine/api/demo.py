"""`fissure demo`: an attack on the bundled MNIST model and images."""

from collections.abc import Callable
from importlib.resources import files
from pathlib import Path

from fissure.engine.api.evaluation import evaluate
from fissure.engine.job.job import Progress
from fissure.engine.results.run import Run

MODEL = Path(str(files("fissure.models.artefacts") / "demo-lenet.onnx"))
DIGITS = MODEL.with_name("demo-digits.npz")


def run_demo(
    output_directory: Path, progress: Callable[[Progress], None] | None = None, device: str = "auto"
) -> Run:
    return evaluate(
        MODEL, DIGITS, out=output_directory, eps="32/255", budget=1000, device=device, progress=progress
    )
