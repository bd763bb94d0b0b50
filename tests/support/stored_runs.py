"""The run directories in tests/formats. `python tests/support/stored_runs.py DIRECTORY` writes them.

Never regenerate the directory of a released format.
"""

import json
import shutil
import sys
from contextlib import chdir, suppress
from itertools import count
from pathlib import Path

import numpy as np
import onnx
from victims import LinearVictim, build_onnx_model

from fissure.engine import ServerError, evaluate

VICTIM = LinearVictim.create_random((3, 5, 6))
PAUSED_ATTACKS = ("auto", "square", "nes", "rays")


def predict_labels(batch):
    return VICTIM(batch).argmax(axis=1)


RUNS = {
    "complete": ("model.onnx", {}),
    "inconclusive": ("saturating.onnx", {"attack": "rays", "min_robust_accuracy": 0.1}),
    "label-only": (predict_labels, {"min_robust_accuracy": 0.1}),
    **{f"paused-{attack}": (VICTIM, {"attack": attack}) for attack in PAUSED_ATTACKS},
}


def evaluate_run(name, model=None, **options):
    """Repeat the call that wrote the run `name`. The working directory must be its parent."""
    default_model, run_options = RUNS[name]
    defaults = {"out": name, "preprocess": "unit", "eps": "1/255", "budget": 200, "workers": 1}
    return evaluate(model or default_model, "data.npz", **defaults | run_options | options)


def build_saturating_model():
    """VICTIM, except that any pixel outside 128 ± 25 gives class 0: rays finds no boundary for that class."""
    nodes = [
        ("Flatten", ["pixels"], "flat", {}),
        ("Mul", ["flat", "max_level"], "scaled", {}),
        ("Round", ["scaled"], "levels", {}),
        ("Sub", ["levels", "mid_level"], "centred", {}),
        ("Abs", ["centred"], "deviation", {}),
        ("Sub", ["deviation", "threshold"], "difference", {}),
        ("Relu", ["difference"], "excess", {}),
        ("MatMul", ["excess", "class_zero"], "bonus", {}),
        ("Gemm", ["centred", "matrix", "bonus"], "logits", {}),
    ]
    constants = {"max_level": 255, "mid_level": 128, "threshold": 25, "matrix": VICTIM.weights / 256}
    constants["class_zero"] = np.tile([1, 0, 0, 0], (len(VICTIM.weights), 1))
    return build_onnx_model(nodes, {"pixels": VICTIM.shape}, {"logits": (4,)}, constants)


def write_paused_run(name):
    """Fail the 12th call after the first stored result, which pauses the searches in progress."""
    call_counter = count(1)

    def predict(batch):
        if any(Path(name).glob("adversarial/*")) and next(call_counter) >= 12:
            raise ServerError("The test server is down.")
        return VICTIM(batch)

    with suppress(ServerError):
        evaluate_run(name, predict, batch_size=4)


def write_runs(directory):
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    with chdir(directory):
        images, labels = VICTIM.generate_images(10, spread=22)
        labels[0] = (labels[0] + 1) % 4
        np.savez("data.npz", x=images, y=labels)
        VICTIM.save("model.onnx")
        onnx.save(build_saturating_model(), "saturating.onnx")
        for name in RUNS:
            (write_paused_run if name.startswith("paused") else evaluate_run)(name)
            Path(name, "report.html").unlink()
            shutil.rmtree(Path(name, "gallery"), ignore_errors=True)
            path = Path(name, "summary.json")
            summary = path.read_text().replace(json.dumps(str(Path.cwd() / "_"))[1:-2], "")  # relative paths
            path.write_text(summary)


if __name__ == "__main__":
    write_runs(Path(sys.argv[1]))
