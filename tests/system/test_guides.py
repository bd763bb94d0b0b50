"""The code blocks in docs/guides run unmodified, and produce the results that the guides describe."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fissure.engine import load_run
from fissure.engine.api.demo import DIGITS, MODEL

GUIDE_DIRECTORY = Path(__file__).parents[2] / "docs" / "guides"
INTERPRETERS = {"sh": ["sh", "-ec"], "python": [sys.executable, "-c"]}
IMAGE_COUNT = 24

pytestmark = pytest.mark.skipif(os.name != "posix", reason="the commands require a POSIX shell")


@pytest.fixture
def workspace(tmp_path):
    """A directory with the model, image and label files that the guides refer to."""
    for name in ("model.onnx", "last-release.onnx"):
        shutil.copy(MODEL, tmp_path / name)
    (tmp_path / "images").mkdir()
    with np.load(DIGITS) as digits, (tmp_path / "labels.csv").open("w") as labels_file:
        for index in range(IMAGE_COUNT):
            Image.fromarray(digits["x"][index, ..., 0]).save(tmp_path / "images" / f"{index}.png")
            print(f"{index}.png,{digits['y'][index]}", file=labels_file)
    return tmp_path


def run_guide(guide_name, workspace, epilogue=""):
    """Run the guide's code blocks and then `epilogue` in one process, and return its standard output."""
    code_blocks = re.findall(
        r"```(\w+)\n(.*?)```", (GUIDE_DIRECTORY / f"{guide_name}.md").read_text(), re.DOTALL
    )
    code_blocks = [block for block in code_blocks if block[0] != "yaml"]
    (language,) = {language for language, _ in code_blocks}
    process = subprocess.run(
        [*INTERPRETERS[language], "".join(code for _, code in code_blocks) + epilogue],
        cwd=workspace,
        env=os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def load_complete_summary(run_directory):
    summary = load_run(run_directory).summary
    assert (summary["verdict"], summary["evaluated"]) == ("complete", IMAGE_COUNT)
    assert (run_directory / "report.html").exists()
    return summary


def test_every_guide_with_code_blocks_has_a_test():
    guide_names = {path.stem for path in GUIDE_DIRECTORY.iterdir() if "```" in path.read_text()}
    assert guide_names == {"gate-a-release", "harden-a-model", "python", "test-your-model", "write-an-attack"}


def test_model_guide_produces_verified_eps_series_and_comparison(workspace):
    stdout = run_guide("test-your-model", workspace)

    sample_summary = load_complete_summary(workspace / "sample")
    accuracies = [row["robust_accuracy"] for row in sample_summary["by_eps"]]
    assert len(accuracies) == 3 and accuracies == sorted(accuracies, reverse=True)
    assert accuracies[-1] < accuracies[0]
    assert re.search(r"\b[1-9]\d* saved images: no mismatch", stdout)
    score_summary, label_summary = (
        load_complete_summary(workspace / name) for name in ("scores", "labels-only")
    )
    assert score_summary["fooled"] >= label_summary["fooled"]
    assert score_summary["mean_queries"] < label_summary["mean_queries"]
    assert "labels-only" in (workspace / "comparison.html").read_text()


def test_gate_guide_passes_the_gate_and_reproduces_results_for_an_identical_model(workspace):
    run_guide("gate-a-release", workspace)

    summary = load_complete_summary(workspace / "gate")
    assert json.loads((workspace / "result.json").read_text()) == summary
    assert summary["gate"] == {"minimum": 0.4, "passed": True}
    assert summary["baseline"]["passed"] and summary["baseline"]["change"]["regressed"] == []
    assert 0.4 <= summary["robust_accuracy"] <= summary["clean_accuracy"]
    assert load_run(workspace / "last-release").results == load_run(workspace / "gate").results
    assert "last-release" in (workspace / "comparison.html").read_text()


def test_hardening_guide_measures_mitigations_and_loads_the_dataset(workspace):
    stdout = run_guide("harden-a-model", workspace)

    assert re.search(r"^JPEG at quality 75 +\d", stdout, re.MULTILINE)
    fooled_count = load_complete_summary(workspace / "training-run")["fooled"]
    assert fooled_count and stdout.splitlines()[-1].startswith(f"{fooled_count} (1, 28, 28) ")


def test_python_guide_prints_the_stored_metrics(workspace):
    accuracy_line, difference_line, success_rate_line = run_guide("python", workspace).splitlines()

    summary = load_complete_summary(workspace / "run")
    assert summary["fooled"] > 0
    assert float(accuracy_line.split()[0]) == summary["robust_accuracy"]
    difference, low, high = map(int, re.findall(r"[+-]\d+", difference_line))
    assert low <= difference <= high and low < high
    # The channel means of uniform noise differ by less than 2 * eps, so every image can be fooled.
    assert float(success_rate_line) == 1


def test_attack_guide_fools_images_within_eps_and_budget(workspace):
    epilogue = "import json; print(json.dumps([result._asdict() for result in custom.results]))"
    difference_line, results_line = run_guide("write-an-attack", workspace, epilogue).splitlines()

    assert difference_line.startswith("Difference(")
    successes = [result for result in json.loads(results_line) if result["status"] == "fooled"]
    assert any(result["queries"] > 1 for result in successes)
    for result in successes:
        assert result["attack"] == "blocks" and result["queries"] <= 300
        assert result["linf"] == pytest.approx(64 / 255)


def test_custom_attack_of_released_guide_still_runs(workspace):
    script = Path(__file__).parents[1] / "support" / "released_attack.py"
    process = subprocess.run([sys.executable, script], cwd=workspace, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert process.stdout.startswith("Difference(value=")
