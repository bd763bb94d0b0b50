"""Tests that defences which alter only the outputs are not reported as robustness."""

import importlib.util
import math
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mock_server import MockServer
from scipy.special import log_softmax, softmax
from stored_runs import evaluate_run
from victims import LinearVictim, build_onnx_model, count_reported_rows, get_outcomes, to_nchw_pixels

from fissure.engine import ServerError, evaluate, inspect, load_run, verify
from fissure.engine.preflight.rounding import find_rounding_step
from fissure.engine.results.result import LABEL_CHECK_FAILED, LABEL_CHECK_PASSED

VICTIM = LinearVictim.create_random((3, 5, 6))
BUDGET = 2000


def select_images(image_count):
    """Return `image_count` images. The minimal eps is 2/255 to 4/255, and above 9/255 for the last 4."""
    images, labels = VICTIM.generate_images(2000, spread=110)
    logits, weights = VICTIM(to_nchw_pixels(images)), VICTIM.weights
    margins = logits.max(axis=1, keepdims=True) - logits
    gradient_norms = np.abs(weights[:, labels, None] - weights[:, None]).sum(axis=0) / 256
    min_levels = np.where(gradient_norms > 0, margins / np.maximum(gradient_norms, 1e-9), np.inf).min(axis=1)
    weak_indices, robust_indices = (
        np.flatnonzero((min_levels > 2) & (min_levels < 4)),
        np.flatnonzero(min_levels > 9),
    )
    image_indices = [*weak_indices[: image_count - 4], *robust_indices[:4]]
    return images[image_indices], labels[image_indices]


IMAGES, LABELS = select_images(24)
OPTIONS = {"labels": LABELS, "eps": "6/255", "budget": BUDGET, "preprocess": "unit", "workers": 1}


def run_attack(model, **options):
    return evaluate(model, IMAGES, **OPTIONS | options)


def remap_margin(remap):
    def predict(batch):
        logits = VICTIM(batch)
        margins = np.diff(np.sort(logits))[:, -1]
        logits[np.arange(len(logits)), logits.argmax(axis=1)] += remap(margins) - margins
        return logits

    return predict


predict_aaa_linear = remap_margin(lambda margin: (2 * np.floor(margin / 4) + 1) * 4 - margin)
predict_aaa_sine = remap_margin(lambda margin: np.maximum(margin + 0.7 * np.sin(2 * np.pi * margin), 0.01))


def create_defence(name):
    rng = np.random.default_rng(0)
    return {
        "aaa-linear": predict_aaa_linear,
        "aaa-sine": predict_aaa_sine,
        "input-noise": lambda x: VICTIM(x + rng.normal(0, 0.008, x.shape)),
        "logit-noise": lambda x: VICTIM(x) + rng.normal(0, 0.15, (len(x), 4)),
        "random-temperature": lambda x: VICTIM(x) * rng.uniform(0.5, 2, (len(x), 1)),
        "input-noise-one-hot": lambda x: np.eye(4)[VICTIM(x + rng.normal(0, 0.008, x.shape)).argmax(axis=1)],
        "integer-logits": lambda x: VICTIM(x).round(),
        "half-logits": lambda x: (2 * VICTIM(x)).round() / 2,
        "integer-percentages": lambda x: (100 * softmax(VICTIM(x), axis=1)).round(),
    }[name]


class RowCounter:
    def __init__(self, model, max_rows=np.inf):
        self.model, self.row_count, self.max_rows = model, 0, max_rows

    def __call__(self, batch):
        if self.row_count >= self.max_rows:
            self.max_rows = np.inf
            raise ServerError("The test server is down.")
        self.row_count += len(batch)
        return self.model(batch)


@pytest.mark.parametrize(
    ("defence", "greedy_attack"),
    [
        ("aaa-linear", "square"),
        ("aaa-sine", "mosaic"),
        ("input-noise", "mosaic"),
        ("logit-noise", "square"),
        ("random-temperature", "mosaic"),
        ("input-noise-one-hot", "rays"),
        ("integer-logits", "mosaic"),
        ("half-logits", "square"),
        ("integer-percentages", "mosaic"),
    ],
)
def test_auto_finds_the_true_robust_accuracy_and_a_greedy_attack_is_inconclusive(defence, greedy_attack):
    model = RowCounter(create_defence(defence))
    run = run_attack(model, budget=5000)
    assert run.summary["verdict"] == "complete", run.summary["doubts"]
    assert [result.status for result in run.results] == ["fooled"] * 20 + ["held"] * 4
    assert count_reported_rows(run) == model.row_count and max(r.queries for r in run.results) == 5000

    summary = run_attack(create_defence(defence), attack=greedy_attack, min_robust_accuracy=0.1).summary
    assert summary["verdict"] == "inconclusive" and not summary["gate"]["passed"]
    assert "--attack auto" in summary["doubts"][0]


@pytest.mark.parametrize("name", ["auto", "square"])
def test_label_check_on_undefended_model_changes_no_result_and_costs_an_eighth(name):
    summary = run_attack(VICTIM, attack=name).summary
    assert (summary["verdict"], summary["held"]) == ("complete", 4)
    assert summary["label_check"] == {
        "attack": "mosaic-label", "budget": 512, "images": 2, "fooled": 0, "extended": False,
        "only_doubt": False,
    }  # fmt: skip
    assert summary["other_queries"]["label_check"] == 2 * 512 < 0.15 * summary["total_queries"]


def test_failed_label_check_preserves_results_of_named_attack():
    model = RowCounter(predict_aaa_linear)
    run = run_attack(model, attack="square")
    assert run.summary["label_check"]["only_doubt"]
    failed_results = [result for result in run.results if result.reason == LABEL_CHECK_FAILED]
    assert (
        len(failed_results) == run.summary["label_check"]["fooled"] > 5
        and count_reported_rows(run) == model.row_count
    )
    assert {(result.status, result.attack, result.queries) for result in failed_results} == {
        ("held", "square", BUDGET)
    }


def test_extended_label_check_matches_label_only_search():
    run, label_only_run = run_attack(predict_aaa_linear), run_attack(VICTIM, attack="mosaic-label")
    image_indices = [
        image_index for image_index, result in enumerate(run.results) if result.attack == "label-check"
    ]
    assert run.summary["label_check"]["extended"] and len(image_indices) > 15
    assert [get_outcomes(run)[image_index] for image_index in image_indices] == [
        get_outcomes(label_only_run)[image_index] for image_index in image_indices
    ]
    assert run.summary["other_queries"]["superseded"] == BUDGET * len(image_indices)


def test_a_search_that_has_not_converged_is_inconclusive():
    summary = run_attack(predict_aaa_linear, eps="5/255", budget=200).summary
    assert summary["verdict"] == "inconclusive" and "has not converged" in summary["doubts"][0]


def test_results_do_not_depend_on_batch_size_workers_or_interruptions(tmp_path):
    options = {"budget": 400}
    reference_run = run_attack(predict_aaa_linear, **options)
    assert get_outcomes(run_attack(predict_aaa_linear, batch_size=3, workers=2, **options)) == get_outcomes(
        reference_run
    )

    model, call_count = RowCounter(predict_aaa_linear), 0
    while True:
        model.max_rows, call_count = model.row_count + 900, call_count + 1
        try:
            resumed_run = run_attack(model, out=tmp_path, batch_size=8, **options)
            break
        except ServerError:
            summary = load_run(tmp_path).summary
            assert summary["verdict"] == "unfinished" and call_count < 50
    assert call_count > 10 and get_outcomes(resumed_run) == get_outcomes(reference_run)
    assert (
        count_reported_rows(resumed_run) == model.row_count
        and resumed_run.summary["other_queries"]["abandoned"] == 0
    )
    assert resumed_run.summary["label_check"] == reference_run.summary["label_check"]


def test_label_check_on_remote_model_matches_callable():
    with MockServer(predict_aaa_linear, (-1, *VICTIM.shape)) as server:
        run = run_attack(server.url, budget=200)
    assert (
        get_outcomes(run) == get_outcomes(run_attack(predict_aaa_linear, budget=200))
        and count_reported_rows(run) == server.row_count
    )
    assert run.summary["label_check"]["extended"]


def save_mirrored_model(path):
    """Save VICTIM to `path`, with 64 - max(logits) as the predicted class's score and 0 elsewhere."""
    nodes = [
        ("Flatten", ["pixels"], "flat", {}),
        ("Mul", ["flat", "max_level"], "scaled", {}),
        ("Round", ["scaled"], "levels", {}),
        ("Gemm", ["levels", "matrix", "bias"], "logits", {}),
        ("Hardmax", ["logits"], "one_hot", {}),
        ("Sub", ["offset", "logits"], "mirrored", {}),
        ("Mul", ["one_hot", "mirrored"], "scores", {}),
    ]
    constants = {"max_level": 255, "matrix": VICTIM.weights / 256, "bias": VICTIM.bias / 256, "offset": 64}
    onnx.save(build_onnx_model(nodes, {"pixels": VICTIM.shape}, {"scores": (4,)}, constants), path)
    return path


@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="the ray extra is not installed")
def test_label_check_on_cluster_matches_local_run(tmp_path):
    model = save_mirrored_model(tmp_path / "mirrored.onnx")
    local_run, cluster_run = (run_attack(model, budget=400, ray=ray) for ray in (None, "local"))
    assert (
        get_outcomes(cluster_run) == get_outcomes(local_run) and local_run.summary["label_check"]["extended"]
    )
    for key in ("label_check", "superseded"):
        assert cluster_run.summary["other_queries"][key] == local_run.summary["other_queries"][key]


def test_resuming_format_1_run_performs_label_check(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[2] / "formats" / "1-runs", tmp_path / "runs"))
    stored_run, resumed_run = load_run("complete"), evaluate_run("complete")
    assert "label_check" not in stored_run.summary and get_outcomes(resumed_run) == get_outcomes(stored_run)
    checked_count = sum(result.reason == LABEL_CHECK_PASSED for result in resumed_run.results)
    assert (
        resumed_run.summary["label_check"]["images"]
        == checked_count
        == math.ceil(stored_run.summary["held"] / 4)
    )
    for run in (resumed_run, evaluate_run("complete")):
        assert run.summary["other_queries"]["label_check"] == 100 * checked_count
    assert verify("complete").passed


@pytest.mark.parametrize("defence", ["aaa-linear", "logit-noise", "half-logits"])
def test_resume_reevaluates_held_results_of_earlier_auto_plan(tmp_path, monkeypatch, defence):
    model = RowCounter(create_defence(defence))
    with monkeypatch.context() as patch:  # as in release 0.1: mosaic, then rays, and no label check
        patch.setattr("fissure.engine.scheduler.plan.MIN_BUDGET", 10**9)
        patch.setattr("fissure.engine.job.job.Job._adapt_plan", lambda job, plan: plan)
        stale_run = run_attack(model, out=tmp_path)
    resumed_run = run_attack(model, out=tmp_path)
    assert (
        stale_run.summary["held"] > resumed_run.summary["held"] == 4
        and count_reported_rows(resumed_run) == model.row_count
    )


def test_finely_quantised_scores_give_same_results_as_mosaic():
    def predict(batch):
        return (VICTIM(batch) / 0.0137).round() * 0.0137

    run, mosaic_run = run_attack(predict), run_attack(predict, attack="mosaic")
    assert run.summary["auto"].startswith("mosaic-es, since the scores are coarse")
    assert run.summary["fooled"] == 20 and get_outcomes(run)[:20] == get_outcomes(mosaic_run)[:20]


@pytest.mark.parametrize(
    ("defence", "label_search", "is_extended"),
    [("random-temperature", "mosaic-label", True), ("logit-noise", "sign-es-label", False)],
)
def test_label_search_selection_depends_on_label_noise(defence, label_search, is_extended):
    label_check = run_attack(create_defence(defence)).summary["label_check"]
    assert (label_check["attack"], label_check["extended"]) == (label_search, is_extended)


def test_negligible_noise_keeps_the_greedy_search():
    rng = np.random.default_rng(0)
    summary = run_attack(lambda x: VICTIM(x) + rng.normal(0, 1e-3, (len(x), 4))).summary
    assert summary["randomised"] and summary["auto"].startswith("mosaic, ")
    assert (summary["verdict"], summary["held"]) == ("complete", 4)


@pytest.mark.parametrize(
    ("transform", "step"),
    [
        (np.round, "1"),
        (lambda logits: logits.round(1), "0.1"),
        (lambda logits: softmax((4 * logits).round() / 4, axis=1), "0.25"),
        (lambda logits: (100 * softmax(logits, axis=1)).round(), "1"),
        (lambda logits: (100 * softmax(50 * logits, axis=1)).round(), "1"),
    ],
)
def test_preflight_reports_rounding_step(transform, step):
    assert f"multiples of {step}," in inspect(lambda x: transform(VICTIM(x)), IMAGES).weakness


@given(st.integers(0, 2**32), st.floats(0.02, 1), st.integers(10, 100))
def test_rounding_step_is_invariant_to_offset_and_softmax(seed, step, class_count):
    logits = (np.random.default_rng(seed).normal(0, 3, (4, class_count)) / step).round() * step
    for scores, kind in ((log_softmax(logits, axis=1), "logits"), (softmax(logits, axis=1), "probabilities")):
        assert find_rounding_step(scores.astype(np.float32), kind) == pytest.approx(step, rel=1e-3)


@given(st.integers(0, 2**32), st.floats(0.01, 1000), st.sampled_from([1, 2, 10, 1000]))
def test_unrounded_scores_have_no_rounding_step(seed, scale, class_count):
    logits = np.random.default_rng(seed).normal(0, scale, (4, class_count)).astype(np.float32)
    assert find_rounding_step(logits, "logits") is None
    assert find_rounding_step(softmax(logits, axis=1), "probabilities") is None
