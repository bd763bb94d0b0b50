"""Compatibility with every released format version. Each version has a directory in tests/formats."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from stored_runs import PAUSED_ATTACKS, VICTIM, evaluate_run, predict_labels
from victims import count_reported_rows, get_outcomes, to_nchw_pixels

from fissure.engine import InputError, evaluate, load_run, verify, write_report
from fissure.engine.core import prior_files
from fissure.engine.results import run
from fissure.engine.results.result import NO_BOUNDARY

FORMATS = Path(__file__).parents[1] / "formats"


@pytest.fixture
def use_format_directory(tmp_path, monkeypatch):
    return lambda name: monkeypatch.chdir(shutil.copytree(FORMATS / name, tmp_path / "stored"))


@pytest.fixture(params=["1-runs", "2"])
def stored_runs(request, use_format_directory):
    use_format_directory(request.param)


def test_current_formats_have_fixtures():
    assert load_run(FORMATS / str(run.FORMAT) / "complete").summary["format"] == run.FORMAT
    assert (FORMATS / str(prior_files.FORMAT) / "basis.npz").is_file()


def test_format_1_run_loads_verifies_and_resumes_without_queries(use_format_directory, ort_row_counts):
    use_format_directory("1")
    stored_run = load_run("run")
    assert {result.status for result in stored_run.results} == {"misclassified", "fooled", "held"}
    assert stored_run.get_class_name(2) == "c" and "data:image/png" in write_report("run").read_text()
    assert verify("run").passed
    flags = {"preprocess": "unit", "attack": "square", "eps": "4/255", "budget": 30}
    assert evaluate("model.onnx", "data.npz", out="run", **flags).results == stored_run.results
    assert ort_row_counts.bound == []


def test_inconclusive_run_keeps_reason_and_fails_gate_on_resume(stored_runs, ort_row_counts):
    stored_run = load_run("inconclusive")
    assert {result.reason for result in stored_run.results} == {None, NO_BOUNDARY}
    for _ in range(2):
        resumed_run = evaluate_run("inconclusive")
        assert resumed_run.results == stored_run.results == load_run("inconclusive").results
        assert resumed_run.summary["verdict"] == "inconclusive" and not resumed_run.summary["gate"]["passed"]
    assert ort_row_counts.bound == []
    with closing(sqlite3.connect("inconclusive/run.sqlite")) as database:
        assert database.execute("PRAGMA user_version").fetchone() == (run.FORMAT,)


def test_complete_run_keeps_successes_on_resume(stored_runs):
    stored_run = load_run("complete")
    assert verify("complete").passed
    resumed_run = evaluate_run("complete")
    assert resumed_run.summary["verdict"] == "complete" and verify("complete").passed
    assert {result for result in stored_run.results if result.file} <= set(resumed_run.results)


@pytest.mark.parametrize("attack", PAUSED_ATTACKS)
def test_paused_run_resumes_without_repeated_queries(stored_runs, attack):
    run_name = f"paused-{attack}"
    assert load_run(run_name).summary["other_queries"]["abandoned"] > 0
    resumed_run = evaluate_run(run_name)
    assert resumed_run.summary["other_queries"]["abandoned"] == 0
    assert get_outcomes(resumed_run) == get_outcomes(evaluate_run(run_name, out=None))


def test_corrupt_adversarial_file_is_regenerated(stored_runs):
    zeroed_path, replaced_path, *other_paths = sorted(
        Path("complete/adversarial").iterdir(), key=lambda file_path: -file_path.stat().st_size
    )
    expected = {path: path.read_bytes() for path in (zeroed_path, replaced_path, *other_paths)}
    zeroed_path.write_bytes(bytes(len(expected[zeroed_path])))
    replaced_path.write_bytes(expected[other_paths[0]].ljust(len(expected[replaced_path]), b"\0"))
    evaluate_run("complete")
    assert {path: path.read_bytes() for path in expected} == expected


def test_format_1_run_of_label_only_callable_is_reevaluated_once(use_format_directory):
    use_format_directory("1-runs")
    stored_run, row_counts = load_run("label-only"), []
    stored_csv = Path("label-only/results.csv").read_bytes()

    def predict(batch):
        row_counts.append(len(batch))
        return predict_labels(batch)

    resumed_run = evaluate_run("label-only", predict)
    assert resumed_run.results == stored_run.results
    assert count_reported_rows(resumed_run) == count_reported_rows(stored_run) + sum(row_counts)
    assert resumed_run.summary["other_queries"]["abandoned"] == 200 * stored_run.summary["held"] > 0
    assert Path("label-only/unverified-results.csv").read_bytes() == stored_csv
    assert (
        evaluate_run("label-only").summary["other_queries"]["clean"]
        == resumed_run.summary["other_queries"]["clean"]
    )


def test_format_1_run_detects_replaced_callable(use_format_directory):
    use_format_directory("1-runs")
    stored_run = load_run("label-only")
    held_images = to_nchw_pixels(
        np.load("data.npz")["x"][
            [int(result.image) for result in stored_run.results if result.status == "held"]
        ]
    )

    def predict(batch):
        """Return the stored model's label, plus 1 at an L-inf distance of 1/255 from `held_images`."""
        distance = np.abs(batch[:, None] - held_images).max(axis=(2, 3, 4)).min(axis=1) * 255
        return (predict_labels(batch) + (np.rint(distance) == 1)) % 4

    assert stored_run.summary["gate"]["passed"]
    with pytest.raises(InputError, match="the model has changed"):
        evaluate_run("label-only", lambda batch: (-VICTIM(batch)).argmax(axis=1), trust_setup=True)
    summary = evaluate_run("label-only", predict).summary
    assert summary["held"] < stored_run.summary["held"]


def test_verdict_is_independent_of_detail_text(use_format_directory, monkeypatch):
    use_format_directory("2")
    with monkeypatch.context() as patch:
        patch.setattr("fissure.engine.scheduler.requests.REASON_MESSAGES", {NO_BOUNDARY: "Another wording."})
        evaluate_run("inconclusive", out="reworded")
    resumed_run = evaluate_run("inconclusive", out="reworded")
    assert "Another wording." in {result.detail for result in resumed_run.results}
    assert resumed_run.summary["verdict"] == "inconclusive"


@pytest.mark.parametrize(
    ("attack", "prior"),
    [("energy", "basis"), ("mosaic", "textures"), ("tremba", "tremba"), ("advflow", "advflow")],
)
def test_format_1_prior_yields_successes(use_format_directory, attack, prior):
    use_format_directory("1")
    flags = {"preprocess": "unit", "eps": "32/255", "budget": 500}
    assert (
        evaluate("model.onnx", "data.npz", attack=attack, prior=f"{prior}.npz", **flags).summary["fooled"]
        >= 3
    )
