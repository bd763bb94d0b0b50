"""Fingerprints of callable and remote models: resume accepts the same model and rejects a replaced one."""

import json
from dataclasses import replace
from itertools import count

import numpy as np
import pytest
from mock_server import MockServer
from victims import LinearVictim, get_outcomes, to_nchw_pixels

from fissure.engine import InputError, evaluate, load_run, verify
from fissure.engine.data import image_codec
from fissure.engine.preflight import checks
from fissure.engine.results.run import IMAGE_FINGERPRINT_FILE

RNG = np.random.default_rng(0)
IMAGES = RNG.integers(-8, 9, (12, 6, 6, 3)) + np.tile([60, 190], 6)[:, None, None, None]
IMAGES, LABELS = IMAGES.astype(np.uint8), np.tile([0, 1], 6)
OPTIONS = {"preprocess": "unit", "eps": "8/255", "budget": 100, "min_robust_accuracy": 0.9}


def compute_robust_logits(batch):
    margin = (batch.mean(axis=(1, 2, 3)) - 0.47) * 40
    return np.stack([-margin, margin], axis=1)


def compute_weak_logits(batch):
    """Return `compute_robust_logits`, negated at an L-inf distance of 3 to 12 grey levels from IMAGES."""
    distance = np.abs(batch[:, None] - to_nchw_pixels(IMAGES)).max(axis=(2, 3, 4)).min(axis=1) * 255
    return compute_robust_logits(batch) * np.where((distance > 2.5) & (distance < 12.5), -1, 1)[:, None]


def compute_shifted_logits(batch):
    """Return `compute_robust_logits` with the boundary shifted by 12/255. No label changes within eps."""
    return compute_robust_logits(batch + 12 / 255)


def add_noise(logits, noise_std, rng):
    return logits + rng.normal(0, noise_std, logits.shape)


OUTPUT_TRANSFORMS = {
    "label": lambda logits, rng: logits.argmax(axis=1),
    "one-hot": lambda logits, rng: np.eye(2, dtype=np.float32)[logits.argmax(axis=1)],
    "saturated": lambda logits, rng: (1 + np.tanh(logits * 50)) / 2,
    "scores": lambda logits, rng: logits,
    "rounding error": lambda logits, rng: add_noise(logits, 1e-4, rng),
    "label with rounding error": lambda logits, rng: add_noise(logits, 1e-4, rng).argmax(axis=1),
    "noisy scores": lambda logits, rng: add_noise(logits, 0.5, rng),
    "noisy label": lambda logits, rng: add_noise(logits, 1, rng).argmax(axis=1),
    "temperature per batch": lambda logits, rng: logits * rng.uniform(0.5, 2),
}


def build_model(compute_logits, output_kind="label", seed=0):
    rng = np.random.default_rng(seed)
    return lambda batch: OUTPUT_TRANSFORMS[output_kind](compute_logits(batch), rng)


@pytest.fixture
def run_attack(tmp_path):
    def evaluate_model(model, **options):
        return evaluate(model, IMAGES, labels=LABELS, **{"out": tmp_path / "run"} | OPTIONS | options)

    return evaluate_model


@pytest.mark.parametrize("output", OUTPUT_TRANSFORMS)
def test_same_model_resumes_and_replacement_raises_input_error(run_attack, output):
    first_run = run_attack(build_model(compute_robust_logits, output))
    assert first_run.summary["held"] == 12
    for seed in (1, 2):
        same_model = build_model(compute_robust_logits, output, seed)
        assert run_attack(same_model).results == first_run.results
    verification = verify(first_run, same_model, IMAGES)
    assert (
        verification.passed
        and (verification.checked, verification.clean_checked) == (0, 12)
        and verification.probes_checked >= 8
    )
    for compute_logits in (compute_weak_logits, compute_shifted_logits):
        replacement_model = build_model(compute_logits, output)
        with pytest.raises(InputError, match="the model has changed"):
            run_attack(replacement_model)
        assert IMAGE_FINGERPRINT_FILE in dict(verify(first_run, replacement_model, IMAGES).mismatches)
    assert load_run(first_run.directory).results == first_run.results


def test_resume_rejects_model_with_noise_removed(run_attack):
    run_attack(build_model(compute_robust_logits, "noisy scores"))
    with pytest.raises(InputError, match="the model has changed"):
        run_attack(build_model(compute_robust_logits, "scores"))


def test_noise_detected_on_resume_reverifies_stored_successes(small_run, monkeypatch):
    options = {"labels": small_run.labels, "eps": "3/255", "budget": 100, "out": small_run.output_directory}
    first_run = evaluate(small_run.victim, small_run.images, **options)
    unstable_result, *stable_results = (result for result in first_run.results if result.file)
    unstable_image, call_counter = (
        image_codec.read_image(small_run.output_directory, unstable_result.file, small_run.victim.shape),
        count(),
    )

    def predict(batch):
        """Return the true label for every second query of `unstable_image`."""
        scores = small_run.victim(batch)
        if np.array_equal(batch[0], unstable_image) and next(call_counter) % 2:
            scores[0, unstable_result.label] += 100
        return scores

    probe_model = checks.probe_model
    monkeypatch.setattr(
        checks, "probe_model", lambda *arguments: replace(probe_model(*arguments), randomised=True)
    )
    resumed_run = evaluate(predict, small_run.images, **options)
    assert (
        resumed_run.summary["randomised"]
        and resumed_run.summary["other_queries"]["abandoned"] == unstable_result.queries
    )
    assert set(stable_results) <= set(resumed_run.results) and unstable_result not in resumed_run.results


def test_replaced_remote_model_fails_resume_and_verify(fissure):
    np.savez("data.npz", x=IMAGES, y=LABELS)
    flags = ["--preprocess", "unit", "--budget", 100, "--min-robust-accuracy", 0.9, "--json"]
    with MockServer(build_model(compute_robust_logits), (-1, 3, 6, 6), "FP32") as server:
        exit_status, stdout, _ = fissure("attack", server.url, "data.npz", "--out", "run", *flags)
        assert (exit_status, json.loads(stdout)["robust_accuracy"]) == (0, 1)
        server.predict = build_model(compute_weak_logits)
        exit_status, stdout, stderr = fissure("attack", server.url, "data.npz", "--out", "run", *flags)
        assert (exit_status, stdout) == (2, "") and "changed" in stderr
        assert fissure("verify", "run", "--model", server.url)[0] == 1


def test_interrupted_run_has_fingerprint(run_attack, tmp_path):
    def raise_interrupt(progress):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_attack(build_model(compute_robust_logits), progress=raise_interrupt)
    with pytest.raises(InputError, match="the model has changed"):
        run_attack(build_model(compute_weak_logits))


def test_replacement_during_run_fails_gate_and_prevents_resume(run_attack, tmp_path):
    def predict(batch):
        is_replaced = (tmp_path / "run" / IMAGE_FINGERPRINT_FILE).exists()
        return (compute_shifted_logits if is_replaced else compute_robust_logits)(batch).argmax(axis=1)

    summary = run_attack(predict).summary
    assert not summary["gate"]["passed"] and "changed during the run" in summary["doubts"][0]
    with pytest.raises(InputError, match="changed during"):
        run_attack(build_model(compute_robust_logits))


@pytest.mark.parametrize("content", [None, b"", bytes(5000)], ids=["missing", "empty", "zeroed"])
def test_missing_fingerprint_fails_verify_and_restarts_attacks(run_attack, content):
    robust_model, weak_model = build_model(compute_robust_logits), build_model(compute_weak_logits)
    first_run = run_attack(robust_model)
    path = first_run.directory / IMAGE_FINGERPRINT_FILE
    path.unlink() if content is None else path.write_bytes(content)
    path.with_name("fingerprint-candidates.npz").unlink(missing_ok=True)
    assert "cannot be identified" in verify(first_run, robust_model, IMAGES).mismatches[0].problem
    second_run = run_attack(weak_model)
    assert (
        get_outcomes(second_run) == get_outcomes(run_attack(weak_model, out=None))
        and second_run.summary["fooled"] > 0
    )
    assert json.loads((first_run.directory / "unverified-summary.json").read_text()) == first_run.summary
    assert verify(second_run, weak_model, IMAGES).passed


def test_resume_rejects_retrained_label_only_model(small_run):
    victim, options = small_run.victim, {"eps": "1/255", "budget": 20, "out": small_run.output_directory}
    weights = victim.weights * (np.random.default_rng(0).random(victim.weights.shape) > 0.05)
    retrained_victim = LinearVictim(weights, -128 * weights.sum(axis=0), victim.shape)
    images = small_run.images[
        retrained_victim(to_nchw_pixels(small_run.images)).argmax(axis=1) == small_run.labels
    ]
    evaluate(lambda batch: victim(batch).argmax(axis=1), images, **options)
    with pytest.raises(InputError, match="the model has changed"):
        evaluate(lambda batch: retrained_victim(batch).argmax(axis=1), images, **options)


def test_resume_rejects_model_that_differs_only_at_failed_candidates(run_attack):
    queried_images, original_model = set(), build_model(compute_robust_logits, "scores")
    options = {"attack": "square", "budget": 30}

    def record_queries(batch):
        queried_images.update(image.tobytes() for image in batch)
        return original_model(batch)

    def predict_replacement(batch):
        is_candidate = np.array([image.tobytes() in candidates for image in batch])
        return original_model(batch) * np.where(is_candidate, -1, 1)[:, None]

    run_attack(record_queries, out=None, **options)
    candidates, queried_images = queried_images, set()
    run_attack(record_queries, out=None, eps=0)
    candidates -= queried_images  # exclude the preflight and clean-image queries
    run = run_attack(original_model, **options)
    assert not any((run.directory / "adversarial").iterdir())
    assert list(dict(verify(run, predict_replacement, IMAGES).mismatches)) == ["fingerprint-candidates.npz"]
    with pytest.raises(InputError, match="the model has changed"):
        run_attack(predict_replacement, **options)
