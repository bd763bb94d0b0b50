"""Tests of the regression gate options `--baseline` and `--max-drop`."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from interruptions import CountingVictim, copy_while_running, read_result_files
from victims import LinearVictim, count_reported_rows

from fissure.engine import InputError, ServerError, compare, evaluate, load_run, verify
from fissure.engine.report.formatting import get_outcome

VICTIM = LinearVictim.create_random()
IMAGES = VICTIM.generate_images(60)[0] & 0xFE
LABELS = VICTIM(IMAGES.transpose(0, 3, 1, 2) / np.float32(255)).argmax(axis=1)
OPTIONS = {"labels": LABELS, "eps": "3/255", "budget": 12, "attack": "square"}


def predict_weakened(batch):
    """Return VICTIM's logits, with class 0 raised by twice the fraction of odd pixel levels in `batch`."""
    parity = np.rint(batch * 255).reshape(len(batch), -1) % 2
    return VICTIM(batch) + (parity.mean(axis=1, keepdims=True) * [2, 0, 0, 0]).astype(np.float32)


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    """Return a stored run on a callable, so later runs cannot reload its model from a path."""
    return evaluate(VICTIM, IMAGES, out=tmp_path_factory.mktemp("baseline"), **OPTIONS)


def test_equal_model_file_does_not_differ_under_another_seed(small_run, fissure, ort_row_counts):
    flags = ["--eps", "3/255", "--attack", "square", "--budget", "12"]
    assert fissure(*small_run.command, *flags, "--out", "old")[0] == 0
    baseline_row_count = ort_row_counts.total
    exit_status, stdout, _ = fissure(*small_run.command, *flags, "--seed", "1", "--baseline", "old")
    assert exit_status == 0 and "not significantly lower" in stdout
    run, baseline_run = load_run(small_run.output_directory), load_run("old")
    assert ort_row_counts.total - baseline_row_count == count_reported_rows(run)
    baseline_summary = run.summary["baseline"]
    assert baseline_summary["replayed"] == baseline_summary["replay_fooled"] == baseline_run.summary["fooled"]
    assert baseline_summary["change"]["regressed"] == baseline_summary["change"]["improved"] == []
    replayed_results = [
        baseline_summary for baseline_summary in run.results if baseline_summary.attack == "replay"
    ]
    assert replayed_results and {baseline_summary.queries for baseline_summary in replayed_results} == {1}
    assert run.summary["fooled"] > baseline_run.summary["fooled"] and verify(run).passed
    assert "are replayed" in compare("old", run)[1].notes[0]

    assert fissure(*small_run.command, *flags, "--seed", "1")[0] == 0
    assert len(small_run.read_adversarial_images()) == run.summary["fooled"] - len(replayed_results)


def test_recorded_baseline_model_is_evaluated_on_new_adversarial_images(small_run):
    options = {"attack": "square", "budget": 12}
    baseline_run = small_run.run(out=small_run.directory / "old", **options)
    small_run.model = small_run.victim.save(small_run.directory / "new.onnx", opset=17)
    comparison = small_run.run(baseline=baseline_run, seed=1, **options).summary["baseline"]["change"]
    assert comparison["pairing"] == "all-adversarial-images" and comparison["robust_accuracy"]["value"] == 0
    assert comparison["held_before"] < baseline_run.summary["held"]

    shutil.copy(small_run.model, small_run.directory / "m.onnx")
    comparison = small_run.run(baseline=baseline_run, seed=1, **options).summary["baseline"]["change"]
    assert (
        comparison["pairing"] == "own-searches" and comparison["held_before"] == baseline_run.summary["held"]
    )
    with pytest.raises(InputError, match="--baseline-model is not the model of"):
        small_run.run(baseline=baseline_run, baseline_model=small_run.model, seed=1, **options)


def test_comparison_without_baseline_model_excludes_replayed_successes(baseline):
    victim = CountingVictim(VICTIM)
    run = evaluate(victim, IMAGES, baseline=baseline, seed=1, **OPTIONS)
    assert victim.row_count == count_reported_rows(run)
    search_only_run, comparison = (
        evaluate(VICTIM, IMAGES, seed=1, **OPTIONS),
        run.summary["baseline"]["change"],
    )
    assert comparison["held_after"] == search_only_run.summary["held"] > run.summary["held"]
    # Replayed successes of an in-memory baseline are excluded from both runs' counts.
    comparison = evaluate(VICTIM, IMAGES, baseline=run, seed=1, **OPTIONS).summary["baseline"]["change"]
    assert comparison["regressed"] == comparison["improved"] == []


@pytest.mark.parametrize("baseline_model", [None, VICTIM], ids=["own searches", "both sides"])
def test_weakened_model_fails_unless_drop_is_within_max_drop(baseline, baseline_model):
    options = OPTIONS | {"baseline": baseline, "baseline_model": baseline_model}
    baseline_summary = evaluate(predict_weakened, IMAGES, **options).summary["baseline"]
    assert (
        baseline_summary["outcome"],
        baseline_summary["passed"],
        baseline_summary["change"]["clean_accuracy"]["value"],
    ) == (
        "failed",
        False,
        0,
    )
    min_drop = -baseline_summary["change"]["robust_accuracy"]["high"]
    for max_drop, is_passed in ((min_drop - 0.001, False), (min_drop + 0.001, True)):
        run = evaluate(predict_weakened, IMAGES, max_drop=max_drop, **options)
        assert run.summary["baseline"]["passed"] == is_passed


def test_baseline_model_must_match_the_fingerprint(baseline):
    with pytest.raises(InputError, match="--baseline-model is not the model of"):
        evaluate(predict_weakened, IMAGES, baseline=baseline, baseline_model=predict_weakened, **OPTIONS)


def test_regression_exits_with_1_even_if_min_robust_accuracy_passes(small_run, fissure):
    flags = ["--eps", "2/255", "--budget", "12", "--trust-setup", "--min-robust-accuracy", "0"]
    fissure(*small_run.command, *flags, "--out", "old")
    replace(small_run.victim, bias=small_run.victim.bias + np.float32([4000, 0, 0, 0])).save(small_run.model)
    exit_status, stdout, _ = fissure(*small_run.command, *flags, "--baseline", "old", "--max-drop", "1%")
    assert exit_status == 1 and "passed: robust accuracy is at least 0%" in stdout
    assert "by more than 1 point." in (small_run.output_directory / "report.html").read_text()
    assert (small_run.output_directory / "summary.md").read_text().startswith("## Robustness: gate failed")


def test_drop_between_runs_with_different_auto_plans_is_undecided():
    options = OPTIONS | {"attack": "auto"}
    baseline_run = evaluate(VICTIM, IMAGES, **options)
    baseline_run.summary["settings"]["parameters"] = {"square": {}}  # an earlier release's auto plan
    run = evaluate(predict_weakened, IMAGES, baseline=baseline_run, **options)
    assert (run.summary["baseline"]["outcome"], get_outcome(run.summary)) == ("undecided", "undecided")
    expected_note = "auto ran different searches. For run 1: square. For run 2: mosaic, then rays."
    assert compare(baseline_run, run)[1].notes[0] == expected_note
    run = evaluate(predict_weakened, IMAGES, baseline=baseline_run, baseline_model=VICTIM, **options)
    assert run.summary["baseline"]["outcome"] == "failed"


def test_different_input_size_disables_replay(baseline):
    def predict_enlarged(batch):
        return VICTIM(batch[:, :, ::2, ::2])

    run = evaluate(
        predict_enlarged,
        IMAGES,
        baseline=baseline,
        baseline_model=VICTIM,
        size=(16, 20),
        interpolation="nearest",
        **OPTIONS,
    )
    baseline_summary = run.summary["baseline"]
    assert (baseline_summary["replayed"], baseline_summary["change"]["pairing"]) == (0, "own-searches")
    assert "not within eps" in baseline_summary["notes"][0]


@pytest.mark.parametrize(
    "options",
    [{"pixels": "float"}, {"jpeg_quality": 100}, {"restarts": 2}, {"norm": "l2", "eps": 0.3}],
    ids=str,
)
def test_every_kind_of_saved_image_is_replayed(small_run, options):
    options = options | {"attack": "square", "budget": 8, "limit": 16, "sample_seed": 0}
    baseline_run = small_run.run(out=None, **options)
    run = small_run.run(baseline=baseline_run, seed=7, **options)
    assert run.summary["baseline"]["replay_fooled"] == baseline_run.summary["fooled"] > 0
    assert run.summary["baseline"]["change"]["regressed"] == [] and verify(run).passed


def test_kill_during_replay_resumes_to_same_files_without_repeating_it(baseline, tmp_path, monkeypatch):
    monkeypatch.setattr("fissure.engine.victim.victim.Victim.verification_chunk_size", 4)
    options = OPTIONS | {"baseline": baseline, "seed": 1}
    replay_counts = []
    for directory in copy_while_running(VICTIM, IMAGES, 15, out=tmp_path / "run", **options)[:3]:
        run = evaluate(CountingVictim(VICTIM), IMAGES, out=directory, **options)
        assert read_result_files(directory) == read_result_files(tmp_path / "run")
        replay_counts.append(run.summary["other_queries"]["replay"] + run.summary["fooled_by"]["replay"])
    assert any(0 < replay_count < baseline.summary["fooled"] for replay_count in replay_counts)


def test_time_limit_during_replay_is_unfinished(baseline, tmp_path, monkeypatch):
    monkeypatch.setattr("fissure.engine.victim.victim.Victim.verification_chunk_size", 1)
    evaluate(VICTIM, IMAGES, out=tmp_path, seed=1, **OPTIONS)
    run = evaluate(
        VICTIM, IMAGES, out=tmp_path, seed=1, baseline=baseline, time_limit=1e-9, workers=1, **OPTIONS
    )
    assert (run.summary["verdict"], run.summary["baseline"]["outcome"]) == ("unfinished", "undecided")
    assert run.summary["baseline"]["replayed"] == 1


def test_format_1_baseline(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[2] / "formats" / "1", tmp_path / "stored"))
    options = {"preprocess": "unit", "attack": "square", "eps": "4/255", "budget": 30}
    baseline_summary = evaluate("model.onnx", "data.npz", baseline="run", seed=1, **options).summary[
        "baseline"
    ]
    assert (
        baseline_summary["passed"]
        and baseline_summary["replay_fooled"] == load_run("run").summary["fooled"] > 0
    )
    assert baseline_summary["change"]["pairing"] == "all-adversarial-images"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": 13}, "the baseline has --budget 12, but this run has 13"),
        ({"attack": "mosaic"}, "--attack square"),
        ({"restarts": 2}, "--restarts 1"),
        ({"feedback": "top2"}, "--feedback scores"),
        ({"parameters": {"p_init": 0.1}}, "the parameter p_init of square differs"),
        ({"eps": "2/255"}, "eps 3/255"),
        ({"limit": 30}, "use the same --sample-seed"),
        ({"data": IMAGES[::-1], "labels": LABELS[::-1]}, "different content"),
        ({"labels": None}, "so does --baseline"),
        ({"eps": "min"}, "--baseline does not support --eps min"),
        ({"eps": "2/255,3/255"}, "--baseline does not support several --eps"),
        ({"target": 1}, "cannot have a --baseline"),
        ({"max_drop": 1}, "use 0.01 or 1%"),
        ({"baseline": None, "max_drop": "1%"}, "--max-drop needs --baseline"),
    ],
)
def test_incomparable_run_raises_input_error_before_writing_output(baseline, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        evaluate(
            VICTIM, **{"data": IMAGES, "baseline": baseline, "out": tmp_path / "run"} | OPTIONS | options
        )
    assert not (tmp_path / "run").exists()


def test_incomplete_baseline_raises_input_error(baseline, tmp_path):
    with pytest.raises(InputError, match="--baseline is in --out"):
        evaluate(VICTIM, IMAGES, baseline=baseline, out=baseline.directory, **OPTIONS)
    directory = shutil.copytree(baseline.directory, tmp_path / "copy")
    next(directory.glob("adversarial/*")).unlink()
    with pytest.raises(InputError, match="has no file adversarial/"):
        evaluate(VICTIM, IMAGES, baseline=directory, **OPTIONS)


def test_baseline_model_failure_writes_summary_with_undecided_outcome(baseline, tmp_path):
    def predict_until_first_success(batch):
        if any(tmp_path.glob("adversarial/*")):
            raise ConnectionError
        return VICTIM(batch)

    options = OPTIONS | {"baseline": baseline, "baseline_model": predict_until_first_success, "retries": 0}
    with pytest.raises(ServerError):
        evaluate(VICTIM, IMAGES, out=tmp_path, seed=1, **options)
    summary = load_run(tmp_path).summary
    assert (summary["verdict"], get_outcome(summary)) == ("complete", "undecided")
    assert "undecided: the comparison is not complete" in (tmp_path / "summary.md").read_text().lower()


def test_corrupt_baseline_image_raises_input_error(baseline, tmp_path):
    directory = shutil.copytree(baseline.directory, tmp_path / "copy")
    path = next(directory.glob("adversarial/*"))
    path.write_bytes(path.read_bytes()[:60])
    with pytest.raises(InputError, match=f"Cannot read adversarial/{path.name}.*Rerun"):
        evaluate(VICTIM, IMAGES, baseline=directory, **OPTIONS)
