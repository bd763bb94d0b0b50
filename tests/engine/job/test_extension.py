"""Tests of resuming a run with a larger `--budget` in the same output directory."""

import shutil
import time
from pathlib import Path

import numpy as np
import pytest
from interruptions import CountingVictim, copy_while_running, interrupt_run, read_result_files
from victims import LinearVictim, count_reported_rows, get_outcomes

from fissure.engine import InputError, evaluate, load_run, verify
from fissure.engine.attacks import final_state

VICTIM = LinearVictim.create_random()
IMAGES, LABELS = VICTIM.generate_images(20)
OPTIONS = {"labels": LABELS, "eps": "2/255"}


@pytest.mark.parametrize(
    "options",
    [{}, {"feedback": "label"}, {"attack": "nes"}, {"pixels": "float"}, {"target": "random"},
     {"jpeg_quality": 100},
     {"attack": "square", "parameters": {"rescale": False}, "norm": "l2", "eps": 0.15}],
    ids=str,
)  # fmt: skip
def test_continued_run_equals_fresh_run_and_repeats_no_query(small_run, options, ort_row_counts):
    options = {"eps": "2/255", "limit": 12} | options
    short_run = small_run.run(budget=20, **options)
    continued_run = small_run.run(budget=60, **options)
    assert ort_row_counts.total == count_reported_rows(continued_run)
    assert continued_run.summary["other_queries"]["abandoned"] == 0
    assert short_run.summary["held"] and continued_run.summary["earlier_budgets"] == [20]
    fresh_run = small_run.run(budget=60, out=None, **options)
    assert get_outcomes(continued_run) == get_outcomes(fresh_run)
    for key in ("mean_queries", "total_queries", "total_budget", "settings"):
        assert continued_run.summary[key] == fresh_run.summary[key]


def test_each_of_several_attacks_and_the_label_check_continue(small_run, ort_row_counts):
    options = {"attack": ["mosaic", "signhunter"], "eps": "1/255", "limit": 12}
    label_check_queries = small_run.run(budget=64, **options).summary["other_queries"]["label_check"]
    continued_run = small_run.run(budget=96, **options)
    assert ort_row_counts.total == count_reported_rows(continued_run)
    # Label-check queries are abandoned only for images that are no longer in the label-check sample.
    assert 0 <= continued_run.summary["other_queries"]["abandoned"] <= label_check_queries
    assert {result.queries for result in continued_run.results if result.status == "held"} == {192}
    assert verify(continued_run).passed


def test_stalled_search_stays_finished_and_its_fallback_continues(tmp_path):
    def predict_flat_scores(batch):
        scores = VICTIM(batch)
        is_clean = (np.rint(batch * 255) % 2 == 0).all(axis=(1, 2, 3))
        return np.where(is_clean[:, None], scores, 3 * np.eye(4, dtype=np.float32)[scores.argmax(axis=1)])

    options = {"data": IMAGES[:8] & 0xFE, "eps": "1/255", "trust_setup": True}
    evaluate(predict_flat_scores, out=tmp_path, budget=128, **options)
    continued_run = evaluate(predict_flat_scores, out=tmp_path, budget=160, **options)
    assert "rays" in {result.attack for result in continued_run.results}
    assert get_outcomes(continued_run) == get_outcomes(evaluate(predict_flat_scores, budget=160, **options))


def test_search_whose_state_is_too_large_restarts(small_run, monkeypatch):
    monkeypatch.setattr(final_state, "MAX_ARRAY_BYTES", 0)
    held_count = small_run.run(budget=20).summary["held"]
    continued_run = small_run.run(budget=60)
    assert continued_run.summary["other_queries"]["abandoned"] == 20 * held_count > 0
    assert get_outcomes(continued_run) == get_outcomes(small_run.run(budget=60, out=None))


def test_several_eps_continue_together(small_run):
    small_run.run(budget=20, eps="1/255,3/255")
    continued_run = small_run.run(budget=60, eps="1/255,3/255")
    fresh_run = small_run.run(budget=60, eps="1/255,3/255", out=None)
    assert continued_run.summary["by_eps"][0] == fresh_run.summary["by_eps"][0]
    assert [eps_run.summary["total_budget"] for eps_run in continued_run.parts] == [60, 60]
    assert continued_run.summary["fooled"] == fresh_run.summary["fooled"] and verify(continued_run).passed


def test_kill_during_extension_leaves_no_stale_summary_and_resumes_to_same_files(tmp_path):
    options = OPTIONS | {"attack": "square"}
    evaluate(VICTIM, IMAGES, out=tmp_path / "run", budget=20, **options)
    snapshot_directories = copy_while_running(
        VICTIM, IMAGES, 25, out=tmp_path / "run", budget=60, batch_size=4, **options
    )
    assert (
        not (snapshot_directories[-1] / "summary.json").exists()
        and not (snapshot_directories[-1] / "report.html").exists()
    )
    for directory in (
        snapshot_directories[0],
        snapshot_directories[len(snapshot_directories) // 2],
        snapshot_directories[-1],
    ):
        evaluate(CountingVictim(VICTIM), IMAGES, out=directory, budget=60, **options)
        assert read_result_files(directory) == read_result_files(tmp_path / "run")


def test_interrupted_run_continues_with_larger_budget(tmp_path, monkeypatch):
    monkeypatch.setattr("fissure.engine.scheduler.scheduler.TICK_SECONDS", 0.002)
    victim, options = CountingVictim(VICTIM), OPTIONS | {"out": tmp_path, "batch_size": 4, "workers": 1}
    victim.on_call = lambda: time.sleep(0.0005)
    interrupt_run(victim, IMAGES, 250, budget=30, **options)
    interrupt_run(victim, IMAGES, 200, budget=50, **options)
    assert {r.queries for r in load_run(tmp_path).results if r.status == "held"} <= {50}
    run = evaluate(victim, IMAGES, budget=60, **options)
    assert victim.row_count == count_reported_rows(run) and run.summary["other_queries"]["abandoned"] == 0
    assert get_outcomes(run) == get_outcomes(evaluate(VICTIM, IMAGES, budget=60, **OPTIONS))


def test_format_1_run_keeps_its_successes(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[2] / "formats" / "1", tmp_path / "stored"))
    successes = {result for result in load_run("run").results if result.file}
    run = evaluate(
        "model.onnx", "data.npz", out="run", preprocess="unit", attack="square", eps="4/255", budget=31
    )
    assert successes <= set(run.results) and verify("run").passed
    assert {result.queries for result in run.results if result.status == "held"} == {31}


@pytest.mark.parametrize(
    ("first_options", "second_options", "message"),
    [
        ({}, {"budget": 10}, "budget was 20 and is now 10"),
        ({}, {"budget": 40, "seed": 1}, "seed was 0 and is now 1. Use"),
        ({"eps": "min"}, {"eps": "min", "budget": 40}, "--eps min cannot continue"),
    ],
)
def test_rejected_extension_modifies_no_file(small_run, first_options, second_options, message):
    small_run.run(budget=20, limit=8, **first_options)
    original_files = read_result_files(small_run.output_directory)
    with pytest.raises(InputError, match=message):
        small_run.run(limit=8, **second_options)
    assert read_result_files(small_run.output_directory) == original_files


def test_series_with_two_budgets_is_not_loaded(tmp_path):
    evaluate(VICTIM, IMAGES[:4], out=tmp_path, eps="1/255,2/255", budget=4)
    evaluate(VICTIM, IMAGES[:4], out=tmp_path / "eps-2-255", eps="2/255", budget=8)
    with pytest.raises(InputError, match="eps-2-255 has a budget of 8, and the series has 4"):
        load_run(tmp_path)
