"""Tests of configuration errors that clean accuracy does not reveal."""

import numpy as np
import onnx
import pytest
from mock_server import MockServer
from scipy.special import expit, softmax
from victims import LinearVictim, build_sequential_model, get_outcomes, to_nchw_pixels

from fissure.engine import InputError, evaluate, inspect
from fissure.engine.core.preprocessing import PRESETS

FAST_OPTIONS = {"eps": "2/255", "budget": 20}
POOLING_STEPS = [("GlobalAveragePool", [], {}), ("Flatten", [], {})]


def save_model(path, steps, input_dims=("N", 3, 8, 8), output_name=None):
    model = build_sequential_model(steps, np.float32, list(input_dims), ["N", "K"])
    if output_name:
        model.graph.output[0].name = model.graph.node[-1].output[0] = output_name
    onnx.save(model, path)
    return path


def generate_noise(image_count, side=8):
    return np.random.default_rng(0).integers(0, 256, (image_count, side, side, 3), np.uint8)


@pytest.fixture
def byte_model(tmp_path):
    """Return a model for inputs in 0..255, images, labels, and the predicted class of a black image."""
    victim = LinearVictim.create_random()
    steps = [("Flatten", [], {}), ("Gemm", [victim.weights / 256, victim.bias / 256], {})]
    path = save_model(tmp_path / "m.onnx", steps, ("N", 3, 8, 10))
    return path, *victim.generate_images(400), int(victim.bias.argmax())


def test_wrong_input_scale_on_single_class_is_inconclusive(byte_model):
    model, images, labels, black_class = byte_model
    image_indices = np.flatnonzero(labels == black_class)[:20]
    options = {"labels": labels[image_indices], "label_offset": 0, "budget": 100, "min_robust_accuracy": 0.9}
    unit_summary = evaluate(model, images[image_indices], preprocess="unit", **options).summary
    assert (unit_summary["held"], unit_summary["verdict"], unit_summary["gate"]["passed"]) == (
        20,
        "inconclusive",
        False,
    )
    assert "almost the same output" in unit_summary["doubts"][0]
    byte_summary = evaluate(model, images[image_indices], preprocess="byte", **options).summary
    assert (byte_summary["verdict"], byte_summary["robust_accuracy"]) == ("complete", 0)
    assert not inspect(
        model, images[image_indices], labels=labels[image_indices], preprocess="unit", trust_setup=True
    ).doubts


def test_collapsed_predictions_are_detected_in_limit_sample_of_imbalanced_data(byte_model):
    model, images, labels, black_class = byte_model
    image_indices = [
        *np.resize(np.flatnonzero(labels == black_class), 2000),
        *np.flatnonzero(labels != black_class)[:6],
    ]
    options = {"labels": labels[image_indices], "limit": 10, **FAST_OPTIONS}
    run = evaluate(model, images[image_indices], preprocess="unit", **options)
    assert {result.label for result in run.results} == {black_class}
    assert run.summary["robust_accuracy"] is None
    assert "6 of 6 images that have other labels" in run.summary["doubts"][0]
    assert (
        evaluate(model, images[image_indices], preprocess="byte", **options).summary["verdict"] == "complete"
    )


@pytest.mark.parametrize(
    "transform",
    [
        lambda scores: scores.argmax(axis=1),
        lambda scores: softmax(scores / 20, axis=1),
        lambda scores: scores + np.random.default_rng().normal(0, 2, scores.shape),
    ],
    ids=["label", "probabilities", "noise"],
)
@pytest.mark.parametrize("gain", [1, 1 / 255])
def test_input_sensitivity_is_checked_for_each_output_kind(transform, gain):
    victim = LinearVictim.create_random()
    images, labels = victim.generate_images(200, spread=127)
    black_class = victim.bias.argmax()
    scores = victim(to_nchw_pixels(images))
    images = images[(labels == black_class) & (np.diff(np.sort(scores))[:, -1] > 10)]
    report = inspect(
        lambda batch: transform(victim(batch * gain)), images, labels=[black_class] * len(images)
    )
    assert bool(report.doubts) == (gain < 1)


def test_nearly_black_images_are_inconclusive():
    victim = LinearVictim.create_random()
    images = victim.generate_images(10)[0] / np.float32(255 * 255)
    summary = evaluate(victim, images, labels=[victim.bias.argmax()] * 10, **FAST_OPTIONS).summary
    assert summary["verdict"] == "inconclusive" and "nearly black" in summary["doubts"][0]


@pytest.mark.parametrize("minority_count", [0, 3])
def test_presets_are_not_ranked_on_imbalanced_data(byte_model, minority_count):
    model, images, labels, black_class = byte_model
    image_indices = [
        *np.flatnonzero(labels == black_class)[:40],
        *np.flatnonzero(labels != black_class)[:minority_count],
    ]
    report = inspect(model, images[image_indices], labels=labels[image_indices])
    assert report.ranking == [] and "too many images of one" in report.refusal and "%" not in report.refusal


def build_imagenet_model(path, batch_norm, offset=0.8):
    """Build a 4-class model with equal accuracy under the `unit` and `imagenet` presets.

    The bias is calibrated for `imagenet`. Under `unit`, it changes every margin but no prediction.
    """
    rng = np.random.default_rng(0)
    patterns = np.linalg.qr(rng.normal(size=(192, 5)) * [0, 1, 1, 1, 1] + [1, 0, 0, 0, 0])[0][:, 1:].T
    labels = np.arange(64) % 4
    flat_images = 0.45 + 2.8 * patterns[labels] + rng.normal(0, 0.03, (64, 192))
    images = (
        (flat_images.clip(0, 1).reshape(64, 3, 8, 8).transpose(0, 2, 3, 1) * 255).round().astype(np.uint8)
    )
    inputs = PRESETS["imagenet"].apply(to_nchw_pixels(images))
    mean, variance = inputs.mean(axis=(0, 2, 3)), inputs.var(axis=(0, 2, 3))
    steps = [("BatchNormalization", [np.sqrt(variance), mean, mean, variance], {})] * batch_norm
    bias = np.float32([offset, offset, 0, 0])
    steps += [("Flatten", [], {}), ("Gemm", [patterns.T.astype(np.float32), bias], {})]
    return save_model(path, steps), images, labels


@pytest.mark.parametrize(
    ("batch_norm", "offset", "reason"), [(False, 2.3, "lower log-loss"), (True, 0, "BatchNormalization")]
)
def test_wrong_preprocessing_with_equal_accuracy_is_rejected(tmp_path, batch_norm, offset, reason):
    model, images, labels = build_imagenet_model(tmp_path / "m.onnx", batch_norm, offset)
    unit_report, imagenet_report = (
        inspect(model, images, labels=labels, preprocess=name) for name in ("unit", "imagenet")
    )
    assert (
        unit_report.facts["sample accuracy"] == imagenet_report.facts["sample accuracy"] == "100% (64 of 64)"
    )
    assert reason in unit_report.refusal and imagenet_report.refusal is None
    trusted_run = evaluate(model, images, labels=labels, preprocess="unit", trust_setup=True, eps=0)
    assert trusted_run.summary["verdict"] == "complete"


def test_batch_norm_statistics_validate_preprocessing_without_labels(tmp_path):
    model, images, _ = build_imagenet_model(tmp_path / "m.onnx", batch_norm=True)
    assert "--preprocess imagenet gives" in inspect(model, images, preprocess="unit").refusal
    assert inspect(model, images, preprocess="imagenet").notes == []
    # Out-of-domain images match no preset, so `notes` has an entry and `refusal` is None.
    report = inspect(model, images // 16 + 200, preprocess="imagenet")
    assert report.refusal is None and "could not be confirmed" in report.notes[0]


def test_tied_presets_are_reported_as_unconfirmed(tmp_path):
    model, images, labels = build_imagenet_model(tmp_path / "m.onnx", batch_norm=False, offset=0)
    report = inspect(model, images, labels=labels, preprocess="unit")
    assert report.refusal is None and [row["flags"] for row in report.ranking] == ["--preprocess unit"]
    assert "could not be confirmed" in report.notes[0] and "imagenet" in report.notes[0]
    assert "These tie" in inspect(model, images, labels=labels).refusal


def test_batch_norm_statistics_eliminate_tied_presets(tmp_path):
    model, images, labels = build_imagenet_model(tmp_path / "m.onnx", batch_norm=True, offset=0)
    preset_lines = inspect(model, images, labels=labels).refusal.splitlines()[1:-1]
    assert [line.split()[-1] for line in preset_lines] == ["cifar10", "clip", "imagenet"]


def test_dynamic_input_size_requires_size_option(tmp_path):
    steps = [*POOLING_STEPS, ("Gemm", [np.eye(3, dtype=np.float32)], {})]
    model, images = save_model(tmp_path / "m.onnx", steps, ("N", 3, "H", "W")), generate_noise(20, side=12)
    options = {"preprocess": "unit", "out": tmp_path / "run", **FAST_OPTIONS}
    with pytest.raises(InputError, match=r"any size.*--size 12,12"):
        evaluate(model, images, **options)
    trusted_run = evaluate(model, images, trust_setup=True, **options)
    assert get_outcomes(evaluate(model, images, size=(12, 12), **options)) == get_outcomes(trusted_run)


def test_remote_model_with_dynamic_size_requires_size_option():
    with MockServer(lambda batch: batch.mean(axis=(2, 3)), (-1, 3, -1, -1), "FP32") as server:
        assert "--size 8,8" in inspect(server.url, generate_noise(4), preprocess="unit").refusal
        assert inspect(server.url, generate_noise(4), preprocess="unit", size=8).refusal is None


def build_projection(output_count, scale=0.1):
    weights = np.random.default_rng(1).normal(0, scale, (192, output_count)).astype(np.float32)
    return [("Flatten", [], {}), ("Sub", [np.float32(0.5)], {}), ("MatMul", [weights], {})]


@pytest.mark.parametrize(
    ("width", "head", "name", "reason"),
    [
        (100, [("LpNormalization", [], {})], None, "unit length"),
        (100, [], "image_embeds", "named image_embeds"),
        (512, [("Relu", [], {})], None, "activation layer"),
        (384, [("LayerNormalization", [np.full(384, 30, np.float32)], {})], None, "normalisation"),
        (128, [], None, "distinct maximum"),
    ],
)
def test_embedding_model_raises_input_error(tmp_path, width, head, name, reason):
    model = save_model(tmp_path / "m.onnx", build_projection(width) + head, output_name=name)
    with pytest.raises(InputError, match=f"embedding of {width} values.*{reason}.*--trust-setup"):
        evaluate(model, generate_noise(20), preprocess="unit", **FAST_OPTIONS)
    assert evaluate(model, generate_noise(20), preprocess="unit", trust_setup=True, budget=50).summary[
        "fooled"
    ]


@pytest.mark.parametrize("is_labelled", [False, True])
@pytest.mark.parametrize("is_callable", [False, True])
def test_multi_label_model_raises_input_error(tmp_path, is_callable, is_labelled):
    steps, images = build_projection(12, scale=1), generate_noise(20)

    def predict(batch):
        return expit((batch.reshape(-1, 192) - 0.5) @ steps[-1][1][0])

    model = predict if is_callable else save_model(tmp_path / "m.onnx", [*steps, ("Sigmoid", [], {})])
    labels = predict(to_nchw_pixels(images)).argmax(axis=1) if is_labelled else None
    with pytest.raises(InputError, match=r"multi-label.*--trust-setup"):
        evaluate(model, images, labels=labels, preprocess="unit", **FAST_OPTIONS)


@pytest.mark.parametrize(
    ("width", "scale", "head"),
    [
        (1, 1, [("Sigmoid", [], {})]),
        (10, 0.1, [("Relu", [], {})]),
        (1000, 0.1, [("Relu", [], {})]),
        (21000, 0.1, []),
        (21843, 0.1, []),
        (256, 10, []),
        (512, 0.1, [("Softmax", [], {})]),
        (8, 100, [("Softmax", [], {})]),
        (8, 0.01, [("Add", [np.float32(0.7)], {})]),
    ],
)
def test_classifiers_are_accepted_on_unlabelled_data(tmp_path, width, scale, head):
    model = save_model(tmp_path / "m.onnx", build_projection(width, scale) + head)
    assert inspect(model, generate_noise(20), preprocess="unit").refusal is None


def test_single_label_sigmoid_classifier_is_accepted(tmp_path):
    steps = [
        *POOLING_STEPS,
        ("Sub", [np.float32(0.5)], {}),
        ("Mul", [np.float32(20)], {}),
        ("Sigmoid", [], {}),
    ]
    images = generate_noise(21) // 8 + np.eye(3, dtype=np.uint8)[np.arange(21) % 3, None, None] * 200
    report = inspect(save_model(tmp_path / "m.onnx", steps), images, preprocess="unit")
    assert report.refusal is None and not report.doubts


def test_plausible_accuracy_overrides_embedding_detection(tmp_path):
    steps, images = build_projection(128), generate_noise(20)
    labels = ((to_nchw_pixels(images).reshape(-1, 192) - 0.5) @ steps[-1][1][0]).argmax(axis=1)
    model = save_model(tmp_path / "m.onnx", steps, output_name="features")
    assert inspect(model, images, labels=labels, preprocess="unit").refusal is None


@pytest.mark.parametrize("gain", [1, 0])
def test_random_temperature_is_reported_as_unresponsive_only_for_constant_model(gain):
    victim, rng = LinearVictim.create_random(), np.random.default_rng(0)

    def predict(batch):
        logits = gain * victim(batch) + np.float32([45, 45.01, -45, -45])
        return logits * rng.uniform(0.25, 4, (len(batch), 1))

    doubts = inspect(predict, victim.generate_images(10)[0]).doubts
    assert any("almost the same output" in cause for cause in doubts) == (gain == 0)


def test_output_noise_of_constant_model_is_not_counted_as_input_sensitivity():
    rng = np.random.default_rng(0)
    logits = np.float32([45, 45, -45, -45])
    report = inspect(lambda batch: logits + rng.normal(0, 1, (len(batch), 4)), generate_noise(10))
    assert "almost the same output" in report.doubts[0]
