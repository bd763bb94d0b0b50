"""NES, Trans-NES, AutoZOOM and TREMBA: tests of the shared NES loop and of each variant."""

import numpy as np
import pytest
from PIL import Image
from scipy.stats import norm
from victims import LinearVictim, to_nchw_pixels, write_linear_generator

from fissure.engine import InputError, evaluate
from fissure.engine.api.demo import DIGITS, MODEL
from fissure.engine.attacks.context import AttackContext
from fissure.engine.attacks.registry import create_attack
from fissure.engine.attacks.slots import SlotPool
from fissure.engine.attacks.surrogates import Surrogate
from fissure.engine.device.cpu import Device
from fissure.engine.kernels import evolution, philox
from fissure.engine.kernels.buffers import RUNNING, SLOT_STATE

SHAPE = (3, 5, 6)


def compute_reference_noise(slot_state, iteration, pair_index, size):
    random_words = [
        philox.draw_words(slot_state, philox.NOISE + 2 * pair_index + 1, iteration, start)
        for start in range(0, size, 16)
    ]
    return norm.ppf((np.array(random_words, "<u4").view(np.uint8).ravel()[:size] + 0.5) / 256)


@pytest.mark.parametrize("normalise", [False, True])
@pytest.mark.parametrize("momentum", [0, 0.8])
def test_kernels_match_antithetic_nes_with_momentum(normalise, momentum):
    context, rng = AttackContext(SHAPE, 0.1, False, 100), np.random.default_rng(0)
    parameters = {"samples": 6, "sigma": 0.3, "rate": 0.4, "momentum": momentum, "normalise": normalise}
    slots = SlotPool(Device(), 1, context)
    steps, buffers = create_attack("nes", context, parameters).create_steps(slots), slots.buffers
    buffers.clean[:] = rng.random(SHAPE)
    buffers.slot_states[0] = (12345, RUNNING, 0, 0, 0, 0, 0, 0)
    true_gradient = rng.normal(size=90)

    def check_query(output_difference):
        for step in steps:
            step(1)
        expected = (buffers.clean.ravel() + 0.1 * output_difference.clip(-1, 1)).clip(0, 1)
        np.testing.assert_allclose(buffers.candidate.ravel(), expected, atol=1e-5)
        buffers.slot_states["loss"] = 50 + true_gradient @ expected
        buffers.slot_states["queries"] += 1
        return true_gradient @ expected

    centre, velocity = np.zeros(90), np.zeros(90)
    for iteration in range(4):
        check_query(centre)
        noises = np.array(
            [
                compute_reference_noise(buffers.slot_states[0], iteration, pair_index, 90)
                for pair_index in range(3)
            ]
        )
        pair_weights = (
            np.array(
                [check_query(centre + 0.3 * noise) - check_query(centre - 0.3 * noise) for noise in noises]
            )
            / 6
        )
        gradient = pair_weights @ noises / (np.linalg.norm(pair_weights) if normalise else 1)
        velocity = momentum * velocity + (1 - momentum) * gradient
        centre = (centre - 0.4 * velocity).clip(-1, 1)


@pytest.mark.parametrize(
    ("losses", "rates"),
    [
        ([5, 4, 3, 2, 1], [8, 8, 8, 8, 8]),
        ([5, 5, 5.2, 5.2, 5.6], [8, 8, 8, 8, 4]),
        ([5, 6, 7, 8, 9, 10, 11, 12, 13], [8, 8, 4, 4, 4, 3, 3, 3, 3]),
        ([0.4, 0.9, 0.5], [8, 8, 4]),
    ],
)
def test_plateau_halves_rate_down_to_min_rate(losses, rates):
    slot_states, iteration_states, loss_history = (
        np.zeros(1, SLOT_STATE),
        np.zeros(1, evolution.ITERATION_STATE),
        np.zeros((1, 3), np.float32),
    )
    config_values = np.float32([1, 8, 3, 0, 1, 0.3])
    record_loss_step = Device().bind(
        evolution.record_loss,
        slot_states,
        iteration_states,
        loss_history,
        evolution.NesConfig(1, *config_values[:4], True, *config_values[4:]),
    )
    slot_states["state"], recorded_rates = RUNNING, []
    record_loss_step(1)
    for loss in losses:
        slot_states["loss"], slot_states["queries"] = loss, 1
        for _ in range(3):
            record_loss_step(1)
        recorded_rates.append(iteration_states["rate"][0])
    assert recorded_rates == rates


@pytest.fixture
def run_attack(tmp_path):
    victim = LinearVictim.create_random(SHAPE)
    images, labels = victim.generate_images(30, spread=60)

    def evaluate_attack(name, **options):
        return evaluate(
            victim, images, **{"labels": labels, "attack": name, "eps": "12/255", "budget": 400} | options
        )

    evaluate_attack.victim = victim
    return evaluate_attack


def test_check_probes_false_counts_only_centres_as_successes(run_attack):
    centre_results, probe_results = (
        run_attack("nes", parameters={"check_probes": check_probes}).results for check_probes in (False, True)
    )
    assert {result.queries % 21 for result in centre_results if result.status == "fooled"} == {1}
    assert all(
        probe_result.queries <= centre_result.queries
        for probe_result, centre_result in zip(probe_results, centre_results, strict=True)
    )
    assert sum(result.queries for result in probe_results) < sum(result.queries for result in centre_results)


@pytest.mark.parametrize("target", [None, "random"])
def test_exact_surrogate_succeeds_on_first_query(run_attack, tmp_path, target):
    options = {
        "target": target,
        "eps": "40/255",
        "surrogates": run_attack.victim.save_surrogate(tmp_path / "s.onnx"),
    }
    prior = write_linear_generator(tmp_path / "p.npz", SHAPE, range(4) if target else ())
    assert run_attack("nes", target=target, eps="40/255").summary["mean_queries"] > 3
    assert run_attack("trans-nes", **options).summary["mean_queries"] == 1
    assert run_attack("trans-nes", parameters={"start": "fgsm"}, **options).summary["median_queries"] == 1
    assert run_attack("tremba-osp", prior=prior, **options).summary["mean_queries"] == 1


def test_surrogate_with_other_class_count_is_accepted(run_attack, tmp_path):
    surrogate = LinearVictim.create_random(SHAPE, classes=7).save_surrogate(tmp_path / "s.onnx")
    assert run_attack("trans-nes", surrogates=[surrogate]).summary["fooled"] > 10
    assert run_attack("trans-nes", surrogates=[surrogate], target=1).summary["fooled"] > 0


@pytest.mark.parametrize("size", [(3, 4), (11, 9)])
def test_surrogate_of_other_size_resizes_input_and_backpropagates_gradient(tmp_path, size):
    model = LinearVictim.create_random((3, *size))
    surrogate = Surrogate(model.save_surrogate(tmp_path / "s.onnx"), AttackContext(SHAPE, 0.1, True, 1, 4))
    image, offset = np.random.default_rng(0).random((2, 1, *SHAPE), np.float32)
    weights = np.float32([[1, -1, 0, 0]])
    logits, gradient = surrogate(image, weights)
    resized_image = np.array(
        [Image.fromarray(plane).resize(size[::-1], Image.Resampling.BILINEAR) for plane in image[0]]
    )
    np.testing.assert_allclose(
        logits[0], (resized_image.ravel() * 255 - 128) @ model.weights / 256, atol=1e-4
    )
    output_difference = ((surrogate(image + offset, weights)[0] - logits) * weights).sum()
    assert output_difference == pytest.approx((gradient * offset).sum(), abs=1e-3)


def test_conditional_generator_receives_target_of_each_image(run_attack, tmp_path):
    weights = run_attack.victim.weights
    target_perturbations = 9 * np.sign(4 * weights - weights.sum(axis=1, keepdims=True)).T.reshape(4, *SHAPE)
    prior = write_linear_generator(tmp_path / "p.npz", SHAPE, range(4), target_perturbations)
    run = run_attack("tremba", prior=prior, target="random", eps="50/255", batch_size=4)
    assert len({result.target for result in run.results}) == 4 and run.summary["mean_queries"] == 1


@pytest.mark.parametrize(
    ("name", "shape", "targets", "target", "expected_message"),
    [
        ("tremba", (3, 6, 6), (), None, "is for 3x6x6 images, but the victim takes 3x5x6"),
        ("tremba", SHAPE, (1,), None, "trained for target class 1, so it needs --target"),
        ("tremba", SHAPE, (), 1, "is untargeted"),
        ("tremba", SHAPE, (1,), 2, "trained for target class 1, not 2"),
        ("tremba", SHAPE, (0, 1, 3), "random", "class 0, 1, 3, not 2"),
        ("autozoom", SHAPE, (), None, "a prior for tremba, not for autozoom"),
        ("energy", SHAPE, (), None, "Cannot read the basis"),
        ("nes", SHAPE, (), None, "uses no --prior"),
        ("tremba-osp", SHAPE, (), None, "needs --surrogate"),
    ],
)
def test_mismatched_prior_raises_input_error(
    run_attack, tmp_path, name, shape, targets, target, expected_message
):
    with pytest.raises(InputError, match=expected_message):
        run_attack(name, prior=write_linear_generator(tmp_path / "p.npz", shape, targets), target=target)


def test_missing_generator_or_invalid_surrogate_raises_input_error(run_attack, tmp_path):
    with pytest.raises(InputError, match=r"Generators ship for 1x28x28.*fissure prepare tremba"):
        run_attack("tremba")
    with pytest.raises(InputError, match="not a surrogate"):
        run_attack("trans-nes", surrogates=[run_attack.victim.save(tmp_path / "m.onnx")])
    with pytest.raises(InputError, match="uses no --surrogate"):
        run_attack("square", surrogates=[tmp_path / "m.onnx"])


def test_nes_probes_change_pixels_at_eps_of_one_grey_level():
    victim, queried_images = LinearVictim.create_random(SHAPE), []
    victim.bias[0] += 50_000
    images, _ = victim.generate_images(1)
    evaluate(lambda x: queried_images.extend(x) or victim(x), images, attack="nes", eps="1/255", budget=21)
    assert (np.array(queried_images[-20:]) != to_nchw_pixels(images)).mean() > 0.5


def test_tremba_with_shipped_generator_outperforms_nes_on_unseen_model():
    options = {"eps": 0.2, "budget": 100, "limit": 40}
    tremba_summary, nes_summary = (
        evaluate(MODEL, DIGITS, attack=name, **options).summary for name in ("tremba", "nes")
    )
    assert tremba_summary["fooled"] > 2 * nes_summary["fooled"] + 5
