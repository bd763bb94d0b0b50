"""Tests specific to each published baseline attack. test_contract.py tests the shared contract."""

import numpy as np
import pytest
from victims import LinearVictim, to_nchw_pixels

from fissure.engine import InputError, evaluate
from fissure.engine.attacks.bandits import Bandits
from fissure.engine.attacks.context import AttackContext
from fissure.engine.attacks.prgf import compute_prior_weight
from fissure.engine.device.cpu import Device
from fissure.engine.device.network import Network
from fissure.engine.generator import Generator

VICTIM = LinearVictim.create_random((3, 12, 12))
IMAGES, LABELS = VICTIM.generate_images(30, spread=60)


def predict_unrounded(batch):
    """Return VICTIM's logits without input rounding, which would remove probes below one grey level."""
    return (batch.reshape(len(batch), -1).astype(float) * 255 @ VICTIM.weights + VICTIM.bias) / 256


def record_perturbations(attack, weights, budget, **options):
    """Return each query's perturbation in grey levels, for a linear margin that cannot reach 0."""
    queried_images, image = [], np.full((1, *weights.shape[1:], len(weights)), 128, np.uint8)

    def predict(batch):
        queried_images.extend(batch.copy())
        margin = (batch.astype(float) * weights).sum((1, 2, 3)) + np.abs(weights).sum()
        return np.stack([margin, 0 * margin], 1)

    run = evaluate(predict, image, attack=attack, eps="8/255", budget=budget, **options)
    search_end = len(queried_images) - run.summary["other_queries"].get("label_check", 0)
    return (np.array(queried_images[search_end - budget : search_end]) - to_nchw_pixels(image)) * 255


def test_signhunter_flips_bands_across_channels_and_keeps_improving_flips():
    weights = np.ones((3, 8, 6))
    weights[:, 2:4] = -1
    row_signs = record_perturbations("signhunter", weights, 8).round().mean((1, 3))[:, ::2] / 8
    assert row_signs.tolist() == [
        [1, 1, 1, 1], [-1, -1, -1, -1], [1, 1, -1, -1], [1, 1, 1, 1],
        [-1, 1, -1, -1], [-1, -1, -1, -1], [-1, 1, 1, -1], [-1, 1, -1, 1],
    ]  # fmt: skip


def test_parsimonious_finds_optimal_vertex_of_first_grid_with_lazy_evaluation():
    block_weights = np.random.default_rng(0).normal(size=(1, 8, 8))
    weights = np.kron(block_weights, np.ones((2, 2)))
    beneficial_count = np.count_nonzero(block_weights < 0)
    # Budget: 1 initial query, 1 per block (64), and 1 more per beneficial block except the first.
    queries = record_perturbations("parsimonious", weights, 1 + 64 + beneficial_count - 1)
    np.testing.assert_allclose(queries[-1], -8 * np.sign(weights), atol=1e-3)


@pytest.mark.parametrize("pixel_type", ["float", "uint8"])
def test_bandits_perturbation_aligns_with_low_frequency_gradient(pixel_type):
    weights = np.kron(np.random.default_rng(0).choice([-1, 1], (3, 6, 6)), np.ones((2, 2)))
    iterate = record_perturbations("bandits", weights, 900, pixels=pixel_type)[-1]
    assert np.mean(np.sign(iterate) == -weights) > 0.8


@pytest.mark.parametrize("attack", ["prgf", "trans-prgf", "subspace"])
def test_accurate_surrogate_needs_fewer_queries_than_unrelated_surrogate(tmp_path, attack):
    def measure_mean_queries(surrogate):
        options = {"eps": "6/255", "budget": 500, "pixels": "float", "surrogates": surrogate}
        return evaluate(predict_unrounded, IMAGES, labels=LABELS, attack=attack, **options).summary[
            "mean_queries"
        ]

    unrelated_surrogate = LinearVictim.create_random((3, 12, 12), seed=5).save_surrogate(
        tmp_path / "useless.onnx"
    )
    assert measure_mean_queries(
        VICTIM.save_surrogate(tmp_path / "good.onnx", noise=0.3)
    ) < 0.3 * measure_mean_queries(unrelated_surrogate)


def test_probe_outside_eps_ball_is_not_a_success(tmp_path):
    def predict(batch):
        excess_distance = np.abs(batch - 0.5).max((1, 2, 3)) - 0.0101
        return np.stack([-excess_distance, excess_distance], 1) * 100

    image, parameters = np.full((1, 3, 6, 6), 0.5, np.float32), {"sigma": 0.05}
    run = evaluate(
        predict, image, attack="bandits", eps=0.01, budget=30, pixels="float", parameters=parameters
    )
    assert run.summary["held"] == 1 and run.summary["other_queries"]["recheck"] == 0


@pytest.mark.parametrize("dimensions", [3072, 300])
def test_prior_weight_maximises_expected_squared_cosine(dimensions):
    """The reference is a grid search over the paper's formula for the expected squared cosine."""
    weights, sample_count = np.linspace(0, 1, 10_001), 20
    subspace_fraction = min(3.5 * dimensions / 3072, 1)
    for prior_squared_cosine in np.geomspace(1e-5, 0.2, 25):
        orthogonal_term = (
            (1 - prior_squared_cosine) / (dimensions - 1)
            if dimensions == 3072
            else subspace_fraction / dimensions
        )
        numerator = weights * prior_squared_cosine + (1 - weights) * orthogonal_term
        second_moment = weights**2 * prior_squared_cosine + (1 - weights) ** 2 * orthogonal_term / (
            dimensions - (dimensions == 3072)
        )
        expected_squared_cosine = numerator**2 / (
            (1 - 1 / sample_count) * second_moment + numerator / sample_count
        )
        assert compute_prior_weight(prior_squared_cosine, 3072, dimensions, sample_count) == pytest.approx(
            weights[expected_squared_cosine.argmax()], abs=0.01
        )


def test_advflow_without_prior_raises_error_naming_prepare_command():
    with pytest.raises(InputError, match="fissure prepare advflow"):
        evaluate(VICTIM, IMAGES, attack="advflow")


def test_prepared_flow_is_invertible_and_attacks_victim_of_other_size(fissure, tmp_path):
    np.save("images.npy", IMAGES)
    flags = ["--size", "6,8", "--width", "4", "--epochs", "8", "--batch-size", "10", "--device", "cpu"]
    exit_status, _, stderr = fissure("prepare", "advflow", "images.npy", "--out", "flow.npz", *flags)
    losses = [float(line.split()[-1]) for line in stderr.splitlines() if line.startswith("Epoch")]
    assert exit_status == 0 and losses[-1] < losses[0] - 0.1

    flow, cropped_images = Generator.load("flow.npz"), to_nchw_pixels(IMAGES[:3, :6, :8])
    encoder, decoder = (Network(graph, Device()) for graph in (flow.encoder, flow.decoder))
    (latent,) = encoder.run_rows({"pixels": cropped_images}, ["latent"])
    np.testing.assert_allclose(decoder.run_rows({"latent": latent}, ["output"])[0], cropped_images, atol=1e-4)
    options = {"labels": LABELS, "attack": "advflow", "prior": "flow.npz", "eps": "16/255"}
    small_budget_successes, large_budget_successes = (
        evaluate(VICTIM, IMAGES, budget=budget, **options).summary["fooled"] for budget in (20, 400)
    )
    assert large_budget_successes >= small_budget_successes + 8


def test_apply_step_clips_perturbation_to_valid_pixel_range():
    attack = Bandits(AttackContext((1, 1, 3), 0.5, False, 1), rate=1)
    clean_image, gradient = np.array([0, 0.5, 0.9], np.float32), np.array([1, 1, -1], np.float32)
    assert attack.apply_step(clean_image, 0 * clean_image, gradient) == pytest.approx([0, -0.5, 0.1])
