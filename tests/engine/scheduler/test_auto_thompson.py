"""Tests of how `auto` selects thompson or mosaic, and of resuming runs that were stored with mosaic."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from stored_runs import evaluate_run
from victims import LinearVictim, get_outcomes

from fissure.engine import evaluate, load_run
from fissure.engine.attacks.context import AttackContext
from fissure.engine.scheduler import auto

VICTIM = LinearVictim.create_random((1, 16, 16))
IMAGES, LABELS = VICTIM.generate_images(12, spread=30)


def run_attack(model=VICTIM, **options):
    return evaluate(model, IMAGES, **{"labels": LABELS, "eps": "3/255", "budget": 60} | options)


@pytest.mark.parametrize(
    ("shape", "options", "expected_attack"),
    [
        ((1, 28, 28), {}, "thompson"),
        ((3, 32, 32), {"minimises_eps": True}, "thompson"),
        ((3, 36, 36), {}, "thompson"),
        ((1, 64, 64), {}, "thompson"),
        ((3, 37, 37), {}, "mosaic"),
        ((3, 15, 32), {}, "mosaic"),
        ((3, 32, 32), {"norm": "l2"}, "mosaic"),
        ((3, 32, 32), {"has_scores": False}, "rays"),
    ],
)
def test_primary_attack_depends_on_image_size(shape, options, expected_attack):
    context = AttackContext(shape, 8 / 255, True, 100, **options)
    assert auto.choose_primary_attack(context, auto.OutputTraits()) == expected_attack


def test_auto_results_equal_those_of_thompson():
    assert get_outcomes(run_attack()) == get_outcomes(run_attack(attack="thompson"))
    assert get_outcomes(run_attack()) != get_outcomes(run_attack(attack="mosaic"))


def test_auto_selects_mosaic_if_thompson_is_also_named():
    assert run_attack(attack=["auto", "thompson"]).summary["auto"].startswith("mosaic")


def test_constant_scores_switch_to_label_only_search():
    """Scores near the clean images depend only on the label, but preflight probes return exact logits."""

    def predict(batch):
        logits, is_near = VICTIM(batch), np.abs(batch - 0.5).max(axis=(1, 2, 3)) < 0.15
        return np.where(is_near[:, None], np.eye(4, dtype=np.float32)[logits.argmax(axis=1)] * 3.3, logits)

    summary = run_attack(predict, budget=400, eps="6/255").summary
    assert (
        summary["fooled"] >= run_attack(budget=300, eps="6/255", feedback="label").summary["fooled"] - 1 > 0
    )


def test_auto_reuses_mosaic_from_stored_run_or_baseline(tmp_path, monkeypatch):
    options = {"model": VICTIM.save(tmp_path / "model.onnx"), "preprocess": "unit"}
    with monkeypatch.context() as patch:
        patch.setattr(auto, "_THOMPSON_MIN_SIDE", 1000)
        stored_run = run_attack(out=tmp_path / "run", **options)
    assert stored_run.summary["auto"].startswith("mosaic")
    assert run_attack(out=tmp_path / "run", **options).results == stored_run.results
    assert run_attack(baseline=tmp_path / "run", **options).summary["auto"].startswith("mosaic")
    run_attack(out=tmp_path / "run", restarts=2, **options)
    assert load_run(tmp_path / "run" / "restart-2").summary["auto"].startswith("mosaic")
    assert run_attack(out=tmp_path / "new", **options).summary["auto"].startswith("thompson")


@pytest.mark.parametrize("format_name", ["1-runs", "2"])
def test_paused_run_resumes_with_mosaic(tmp_path, monkeypatch, format_name):
    monkeypatch.chdir(
        shutil.copytree(Path(__file__).parents[2] / "formats" / format_name, tmp_path / "stored")
    )
    expected_outcomes = get_outcomes(evaluate_run("paused-auto", out=None))
    monkeypatch.setattr(auto, "_THOMPSON_MIN_SIDE", 1)
    assert get_outcomes(evaluate_run("paused-auto", out=None)) != expected_outcomes
    resumed_run = evaluate_run("paused-auto")
    assert get_outcomes(resumed_run) == expected_outcomes
    assert resumed_run.summary["other_queries"]["abandoned"] == 0
