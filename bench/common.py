"""Shared benchmark helpers: arguments, models and statistics."""

import argparse
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fissure.engine import Run, evaluate, load_run
from fissure.engine.results.intervals import compute_mean_interval

WORK = Path(__file__).parent / "work"
VICTIMS = {
    "resnet18": "timm:resnet18.tv_in1k",
    "resnet34": "timm:resnet34.tv_in1k",
    "densenet121": "timm:densenet121.tv_in1k",
    "inception_v3": "timm:inception_v3.tv_in1k",
    "mobilenetv2": "timm:mobilenetv2_100.ra_in1k",
    "vit-base": "hf:google/vit-base-patch16-224",
}
GENERATOR_SURROGATES = ("resnet18.a1_in1k", "mobilenetv3_small_100.lamb_in1k")


def create_argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="the directory of public data (see docs/benchmarks.md)")
    return parser


def export_once(source: str, model_name: str, weights: str | None = None, gradient: bool = False) -> Path:
    """Export a model unless its ONNX file exists, and return the path."""
    path = WORK / f"{model_name}{'.gradient' * gradient}.onnx"
    if not path.exists():
        from fissure.exporters.export import export

        WORK.mkdir(exist_ok=True)
        export(source, path, weights=WORK / weights if weights else None, gradient=gradient)
    return path


def get_victim(name: str) -> Path:
    return export_once(VICTIMS[name], name)


def get_surrogates() -> list[Path]:
    """Return three small ImageNet networks, none of them a victim of `guided` or TREMBA."""
    names = ("resnet18.tv_in1k", "resnet18.a1_in1k", "efficientnet_b0.ra_in1k")
    return [export_once(f"timm:{name}", name, gradient=True) for name in names]


def get_small_surrogates() -> list[Path]:
    """Return the surrogates that the shipped ImageNet generator was trained on."""
    return [export_once(f"timm:{name}", name, gradient=True) for name in GENERATOR_SURROGATES]


def get_trained_surrogate(factory: str, name: str) -> Path:
    """Return the gradient graph of a network trained by `bench/train.sh`."""
    return export_once(factory, name, f"{name}.safetensors", gradient=True)


def get_photo_source(data_directory: Path, split: str = "report") -> dict[str, Any]:
    return {"data": data_directory / "nips17" / split, "labels": data_directory / "nips17" / f"{split}.csv"}


def load_rows(path: Path, row_count: int, start_row: int = 0) -> dict[str, Any]:
    with np.load(path) as archive:
        return {
            "data": archive["x"][start_row : start_row + row_count],
            "labels": archive["y"][start_row : start_row + row_count],
        }


def format_mean_interval(values: Sequence[float] | np.ndarray) -> str:
    """Format the mean with its 95% bootstrap interval over images."""
    low, high = compute_mean_interval(values)
    return f"{np.mean(values):,.1f} ({low:,.1f} to {high:,.1f})"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in chain([header, ["---"] * len(header)], rows):
        print("|", " | ".join(map(str, row)), "|", flush=True)


class Measurement(NamedTuple):
    run: Run
    queries: np.ndarray
    """Query cost per correctly classified image. An image with status `held` costs the full budget."""

    @property
    def cells(self) -> list[str]:
        """The table cells for the success count, mean cost and median cost."""
        success_cell = f"{self.run.summary['fooled']} of {len(self.queries)}"
        return [success_cell, format_mean_interval(self.queries), f"{np.median(self.queries):g}"]


def measure_attack(run_name: str, model: Path, **options: Any) -> Measurement:
    """Run an attack in the run directory `WORK / name`, or load the completed run stored there."""
    run_directory = WORK / run_name.replace("/255", "_255")
    run = load_run(run_directory) if (run_directory / "summary.json").exists() else None
    if run is None or run.summary["unfinished"]:
        run = evaluate(model, out=run_directory, **options)
    attacked_results = [result for result in run.results if result.status in ("fooled", "held")]
    return Measurement(
        run, np.array([result.get_cost(run.summary["total_budget"]) for result in attacked_results])
    )
