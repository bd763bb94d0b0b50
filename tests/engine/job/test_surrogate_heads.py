"""Tests of surrogates whose classes differ from the victim's, and of `--surrogate timm:NAME`."""

import shutil
import subprocess
import time

import numpy as np
import pytest
from victims import LinearVictim, count_reported_rows

from fissure.engine import InputError, evaluate
from fissure.engine.attacks.context import AttackContext
from fissure.engine.attacks.linear_head import LinearHead
from fissure.engine.attacks.surrogates import Surrogate
from fissure.engine.job import job, surrogate_cache
from fissure.engine.job.surrogate_heads import HEADS_FILE

BACKBONE = LinearVictim.create_random((3, 10, 10), classes=12)
MIXING_MATRIX = np.random.default_rng(1).integers(-1, 2, (12, 3)).astype(np.float32)
VICTIM = LinearVictim(BACKBONE.weights @ MIXING_MATRIX, BACKBONE.bias @ MIXING_MATRIX, BACKBONE.shape)
IMAGES, LABELS = VICTIM.generate_images(130)


@pytest.fixture
def surrogate_path(tmp_path):
    return BACKBONE.save_surrogate(tmp_path / "backbone.onnx")


@pytest.fixture
def run_attack(surrogate_path):
    def evaluate_model(model=VICTIM, image_count=None, **options):
        defaults = {
            "attack": "guided",
            "surrogates": [surrogate_path],
            "eps": "6/255",
            "budget": 3,
            "limit": 20,
        }
        return evaluate(model, IMAGES[:image_count], labels=LABELS[:image_count], **defaults | options)

    return evaluate_model


def test_head_recovers_linear_map_despite_constant_per_row():
    rng = np.random.default_rng(0)
    inputs = rng.normal(5, 1, (500, 12)).astype(np.float32)
    outputs = inputs @ MIXING_MATRIX + [1, 2, 3]
    head = LinearHead.fit(inputs, outputs + rng.normal(0, 100, (500, 1)))
    assert head(inputs) == pytest.approx(outputs - outputs.mean(axis=1, keepdims=True), abs=0.1)


def test_surrogate_backpropagates_through_head(surrogate_path):
    head = LinearHead(MIXING_MATRIX, np.float32([1, 2, 3]))
    surrogate = Surrogate(surrogate_path, AttackContext(VICTIM.shape, 0.1, True, 1, 3), head)
    image, offset = np.random.default_rng(0).random((2, 1, *VICTIM.shape), np.float32)
    weights = np.float32([[1, 0, -2]])
    logits, gradient = surrogate(image, weights)
    logit_difference = surrogate.compute_logits(image + offset) - logits
    assert (gradient * offset).sum() == pytest.approx((logit_difference * weights).sum(), rel=1e-3)


@pytest.mark.parametrize("feedback", ["scores", "label", "top2"])
@pytest.mark.parametrize("target", [None, 1])
def test_head_makes_surrogate_with_other_classes_effective(run_attack, monkeypatch, feedback, target):
    assert run_attack(feedback=feedback, target=target).summary["success_rate"] == 1
    monkeypatch.setattr(job, "prepare_heads", lambda *_: {})
    assert run_attack(feedback=feedback, target=target).summary["success_rate"] < 0.7


def test_head_training_sample_is_counted_and_augmented_with_crops(run_attack):
    batches = []
    run = run_attack(lambda batch: batches.append(batch.copy()) or VICTIM(batch), image_count=10)
    assert run.summary["other_queries"]["surrogate_fit"] == 128
    assert count_reported_rows(run) == sum(map(len, batches))
    (sample,) = (batch for batch in batches if len(batch) == 128)
    assert len(np.unique(sample, axis=0)) == 128


def test_surrogate_with_victim_classes_gets_no_head(run_attack, tmp_path):
    run = run_attack(surrogates=[VICTIM.save_surrogate(tmp_path / "same.onnx")], out=tmp_path / "run")
    assert run.summary["other_queries"]["surrogate_fit"] == 0 and not (tmp_path / "run" / HEADS_FILE).exists()


def test_head_does_not_depend_on_seed_or_limit(run_attack, tmp_path):
    run_attack(out=tmp_path / "first")
    run_attack(out=tmp_path / "second", seed=1, limit=3)
    with (
        np.load(tmp_path / "first" / HEADS_FILE) as first_heads,
        np.load(tmp_path / "second" / HEADS_FILE) as second_heads,
    ):
        assert np.array_equal(first_heads["matrix_0"], second_heads["matrix_0"])


def test_resume_loads_stored_head_and_rejects_corrupt_one(run_attack, tmp_path):
    options = {"out": tmp_path / "run", "batch_size": 2, "workers": 1, "limit": 60}

    def predict_slowly(batch):
        time.sleep(0.02)  # the scheduler polls `time_limit`, so a fast run could finish first
        return VICTIM(batch)

    assert run_attack(predict_slowly, time_limit=1e-6, **options).summary["unfinished"]
    resumed_run = run_attack(**options)
    assert (resumed_run.summary["success_rate"], resumed_run.summary["other_queries"]["surrogate_fit"]) == (
        1,
        128,
    )
    (tmp_path / "run" / HEADS_FILE).write_bytes(b"truncated")
    with pytest.raises(InputError, match="Delete it to fit the heads again"):
        run_attack(**options)


def test_label_feedback_rejects_target_class_absent_from_sample(run_attack):
    def predict_without_last_class(batch):
        return np.column_stack([VICTIM(batch), np.full(len(batch), -1000, np.float32)])

    with pytest.raises(InputError, match="target class 3: the attack does not see all scores"):
        run_attack(predict_without_last_class, feedback="label", target=3)


@pytest.fixture
def export_commands(monkeypatch, tmp_path, surrogate_path):
    """Replace the export subprocess, which succeeds only for `timm:org/known`, and record its commands."""
    commands = []

    def run_export(command, **_):
        commands.append(command)
        if "timm:org/known" not in command:
            return subprocess.CompletedProcess(command, 2, "", "Error: Cannot load it.\n")
        (tmp_path / "cache" / "surrogates").mkdir(parents=True)
        shutil.copy(surrogate_path, command[-1])
        return subprocess.CompletedProcess(command, 0, "", "")

    monkeypatch.setattr(surrogate_cache.platformdirs, "user_cache_path", lambda _: tmp_path / "cache")
    monkeypatch.setattr(surrogate_cache.subprocess, "run", run_export)
    return commands


def test_timm_surrogate_is_exported_once(run_attack, export_commands):
    assert [run_attack(surrogates="timm:org/known").summary["success_rate"] for _ in range(2)] == [1, 1]
    assert len(export_commands) == 1


def test_failed_export_reports_its_cause(run_attack, export_commands):
    with pytest.raises(InputError, match=r"Cannot export --surrogate timm:unknown\. Cannot load it\."):
        run_attack(surrogates="timm:unknown")
