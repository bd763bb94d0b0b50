"""Tests of the float16 model copy that accelerators use for search queries."""

from unittest import mock

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from devices import HostAccelerator, use_device
from victims import LinearVictim, count_reported_rows, get_outcomes

from fissure.engine import evaluate
from fissure.engine.api.demo import DIGITS, MODEL
from fissure.engine.scheduler import float16


class ImmediateFloat16Device(HostAccelerator):
    float16_delay_seconds = 0


@pytest.fixture
def attack_with_copy(tmp_path, monkeypatch):
    """Return an attack runner whose float16 copy is the model after `edit(proto)`, with _MIN_SPEEDUP 0."""
    victim = LinearVictim.create_random()
    model, (images, labels) = victim.save(tmp_path / "m.onnx"), victim.generate_images(40)
    monkeypatch.setattr(float16, "_MIN_SPEEDUP", 0)

    def run_attack(edit=None):
        def convert_with_edit(content):
            proto = onnx.load_model_from_string(content)
            edit(proto)
            return proto.SerializeToString()

        options = {"preprocess": "unit", "eps": "3/255", "budget": 100, "attack": "mosaic", "batch_size": 8}
        with (
            use_device(ImmediateFloat16Device() if edit else HostAccelerator()),
            mock.patch.object(float16, "convert_to_float16", convert_with_edit),
        ):
            return evaluate(model, images, labels=labels, **options)

    return run_attack


def zero_weights(proto):
    (weights,) = (tensor for tensor in proto.graph.initializer if len(tensor.dims) == 2)
    weights.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weights) * 0, weights.name))


def test_converted_model_has_float16_weights_and_float32_logits():
    float16_model = float16.convert_to_float16(MODEL.read_bytes())
    data_types = [tensor.data_type for tensor in onnx.load_model_from_string(float16_model).graph.initializer]
    assert data_types.count(onnx.TensorProto.FLOAT16) > data_types.count(onnx.TensorProto.FLOAT) > 0
    images = np.load(DIGITS)["x"][:16].reshape(16, 1, 28, 28) / np.float32(255)
    actual, expected = (
        ort.InferenceSession(model, providers=["CPUExecutionProvider"]).run(None, {"pixels": images})[0]
        for model in (float16_model, MODEL)
    )
    assert 0 < float16.compute_relative_error(actual, expected) < 1 / 500
    assert (actual != actual.astype(np.float16)).mean() > 0.9


def test_held_images_are_rechecked_on_original_model(attack_with_copy, ort_row_counts):
    run = attack_with_copy(lambda proto: None)
    assert count_reported_rows(run) == ort_row_counts.total
    assert run.summary["held"] > 0
    assert run.summary["other_queries"]["recheck"] >= run.summary["fooled"] + run.summary["held"]
    assert get_outcomes(run) == get_outcomes(attack_with_copy())


def test_copy_with_initial_mismatch_is_not_used(attack_with_copy):
    run = attack_with_copy(zero_weights)
    assert (get_outcomes(run), run.summary["other_queries"]["abandoned"]) == (
        get_outcomes(attack_with_copy()),
        0,
    )


def test_searches_restart_on_original_model_when_copy_diverges(attack_with_copy, ort_row_counts, monkeypatch):
    monkeypatch.setattr(float16.Float16Switch, "_try_copy", force_float16_copy)
    run = attack_with_copy(zero_weights)
    assert count_reported_rows(run) == ort_row_counts.total
    assert run.summary["other_queries"]["abandoned"] > 0
    assert get_outcomes(run) == get_outcomes(attack_with_copy())


def force_float16_copy(switch, row_count):
    network = switch._victim.runner.network
    switch.inference = switch.inference.rebind(
        type(network)(float16.convert_to_float16(network.model), network.device)
    )


@pytest.mark.parametrize("score", [np.nan, np.inf, -np.inf])
def test_non_finite_score_gives_non_finite_error(score):
    expected = np.array([[1, 2, -np.inf]], np.float32)
    assert float16.compute_relative_error(expected, expected) == 0
    assert not np.isfinite(
        float16.compute_relative_error(np.array([[score, 2, -np.inf]], np.float32), expected)
    )


def test_error_is_relative_to_per_image_score_spread():
    expected = np.array([[100, 0, 0], [0.5, 0, 0]], np.float32)
    assert float16.compute_relative_error(expected + np.float32(0.25), expected) == 0.5
