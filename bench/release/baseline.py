"""Run the baseline gate (seed 0) on an identical model with 20 seeds, and on two less robust models."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from bench.common import create_argument_parser, print_table
from bench.release.cifar import get_model, load_options
from fissure.engine import evaluate
from fissure.engine.report.release_text import format_points

SEED_COUNT = 20
UNIT_SETUP = {"mean": None, "std": None, "preprocess": "unit"}


def save_copy(source_path: Path, path: Path, noise_scale: float) -> Path:
    """Add relative noise to the first layer. The file hash changes even if `noise_scale` is 0."""
    model = onnx.load(source_path)
    model.doc_string = "copy"
    name = next(node for node in model.graph.node if node.op_type == "Conv").input[1]
    tensor = next(tensor for tensor in model.graph.initializer if tensor.name == name)
    weights = numpy_helper.to_array(tensor)
    offsets = np.random.default_rng(0).normal(0, noise_scale * weights.std(), weights.shape)
    offsets -= offsets.mean(axis=(2, 3), keepdims=True)
    tensor.CopyFrom(numpy_helper.from_array((weights + offsets).astype(np.float32), name))
    onnx.save(model, path)
    return path


def main() -> None:
    data_directory = create_argument_parser(__doc__).parse_args().data
    options, table_rows = load_options(data_directory, 200) | {"budget": 200}, []
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        old_model = Path(shutil.copy(get_model(data_directory), directory / "old.onnx"))
        baseline = evaluate(old_model, out=directory / "baseline", **options)
        old_model.unlink()
        candidates = [
            ("equal", save_copy(get_model(data_directory), directory / "equal.onnx", 0), {}, SEED_COUNT),
            ("noisy weights", save_copy(get_model(data_directory), directory / "noisy.onnx", 2), {}, 3),
            ("undefended", data_directory / "onnx" / "cifar10_marabou_small_nhwc.onnx", UNIT_SETUP, 3),
        ]
        for name, model, setup, seed_count in candidates:
            # The second iteration loads the completed runs of the first, so it runs no search.
            for baseline_model in (get_model(data_directory), None):
                runs = [
                    evaluate(
                        model, out=directory / f"{name}-{seed}", seed=seed, baseline=baseline,
                        baseline_model=baseline_model, **options | setup,
                    )
                    for seed in range(1, seed_count + 1)
                ]  # fmt: skip
                results = [result for run in runs if (result := run.summary["baseline"])]
                changes = [result["change"] for result in results if result["change"]]
                worst_change = min(changes, key=lambda change: change["robust_accuracy"]["high"])
                table_rows.append(
                    [
                        name,
                        worst_change["pairing"],
                        f"{sum(result['passed'] for result in results)} of {seed_count}",
                        format_points(worst_change["robust_accuracy"]),
                        format_points(worst_change["clean_accuracy"]),
                    ]
                )
    print(f"The baseline's robust accuracy is {baseline.summary['robust_accuracy']:.1%}.")
    print_table(["Model", "Pairing", "Passed", "Largest drop", "Clean accuracy"], table_rows)


if __name__ == "__main__":
    main()
