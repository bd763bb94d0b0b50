"""Tests of the Mosaic, Thompson, Guided and Rays attacks and of their texture priors."""

import numpy as np
import pytest
import torch
from victims import LinearVictim

from fissure.engine import InputError, Setup, evaluate
from fissure.engine.attacks.context import AttackContext
from fissure.engine.attacks.rays import Rays
from fissure.engine.attacks.surrogates import Surrogate
from fissure.engine.core.prior_files import get_shipped_prior_path
from fissure.engine.kernels import bandit
from fissure.engine.textures import Textures, tile_texture
from fissure.exporters.textures import Breeding, prepare_textures, sort_by_coverage
from fissure.exporters.training.dataset import TrainingData

VICTIM = LinearVictim.create_random((3, 12, 12))
IMAGES, LABELS = VICTIM.generate_images(30, spread=60)


def measure_mean_queries(**options):
    return evaluate(VICTIM, IMAGES, labels=LABELS, eps="4/255", budget=600, **options).summary["mean_queries"]


def record_queried_images(victim, image, **options):
    queried_images = []

    def record_queries(batch):
        queried_images.extend(batch.copy())
        return victim(batch)

    run = evaluate(record_queries, image[None], eps="2/255", **options)
    search_end = len(queried_images) - run.summary["other_queries"].get("label_check", 0)
    return np.array(queried_images[search_end - run.results[0].queries : search_end])


def test_mosaic_with_flips_matches_square_on_linear_victim():
    mosaic_queries = measure_mean_queries(attack="mosaic")
    assert mosaic_queries < 0.95 * measure_mean_queries(attack="mosaic", parameters={"without": "flips"})
    assert mosaic_queries < 1.1 * measure_mean_queries(attack="square")


def test_mosaic_never_requeries_best_image():
    victim = LinearVictim.create_random((3, 12, 12))
    victim.bias[0] += 50_000
    queries = record_queried_images(victim, IMAGES[0], attack="mosaic", budget=400)
    scores = victim(queries)
    losses = scores[:, 0] - scores[:, 1:].max(axis=1)
    assert len(queries) == 400
    assert not any(np.array_equal(queries[step], queries[losses[:step].argmin()]) for step in range(7, 400))


@pytest.mark.parametrize("target", [None, "random"])
def test_thompson_needs_fewer_queries_than_random_search_on_a_linear_victim(target):
    assert measure_mean_queries(attack="thompson", target=target) < 0.8 * measure_mean_queries(
        attack="mosaic", target=target
    )


def test_thompson_does_not_repeat_initial_query():
    victim = LinearVictim.create_random((3, 12, 12))
    victim.bias[0] += 50_000
    queries = record_queried_images(victim, IMAGES[0], attack="thompson", budget=20)
    assert len(np.unique(queries, axis=0)) == 20


@pytest.mark.parametrize("attack", ["mosaic", "thompson", "rays"])
def test_first_query_uses_first_texture_of_prior(tmp_path, attack):
    tile = np.array([1, -1, 1], np.int8).reshape(3, 1, 1)
    Textures([tile, -tile], {}).save(tmp_path / "own.npz")
    victim = LinearVictim.create_random((3, 12, 12))
    victim.bias[0] += 50_000
    first_query = record_queried_images(
        victim, IMAGES[0], attack=attack, prior=tmp_path / "own.npz", budget=3
    )[0]
    np.testing.assert_array_equal(
        np.rint(first_query * 255), IMAGES[0].transpose(2, 0, 1) + 2 * tile.astype(int)
    )


def test_bandit_prefers_rewarded_arm_and_keeps_sampling_the_other():
    arms, prior_weights = np.zeros(3, bandit.ARM), np.array([1, 1, 0], np.float32)

    def count_pulls():
        return np.bincount(
            [
                bandit.sample_arm(arms, prior_weights, uniform_sample)
                for uniform_sample in np.arange(0, 1, 1e-3)
            ],
            minlength=3,
        )

    assert count_pulls().tolist() == pytest.approx([500, 500, 0], abs=1)
    for _ in range(15):
        bandit.update_arm(arms, 0, np.float32(0))
        bandit.update_arm(arms, 1, np.float32(2))
    assert 0 < count_pulls()[0] < 50 and count_pulls()[2] == 0


@pytest.mark.parametrize("target", [None, "random"])
def test_accurate_surrogate_halves_query_count(tmp_path, target):
    surrogate = VICTIM.save_surrogate(tmp_path / "s.onnx", noise=0.5)
    assert measure_mean_queries(surrogates=surrogate, target=target) < 0.5 * measure_mean_queries(
        target=target
    )


@pytest.mark.parametrize("classes", [4, 7])
def test_unrelated_surrogate_adds_few_queries(tmp_path, classes):
    surrogate = LinearVictim.create_random((3, 9, 9), classes, seed=5).save_surrogate(tmp_path / "s.onnx")
    assert measure_mean_queries(surrogates=surrogate) < 1.15 * measure_mean_queries()


def test_surrogate_crop_supports_mirroring_and_padding(tmp_path):
    surrogate = Surrogate(
        VICTIM.save_surrogate(tmp_path / "s.onnx"), AttackContext(VICTIM.shape, 0.1, True, 1, 4)
    )
    image, weights = (
        np.random.default_rng(0).random((1, 3, 12, 12), np.float32),
        np.eye(1, 4, dtype=np.float32),
    )
    mirrored_logits, _ = surrogate(image, weights, [(0, 1), (1, -1)])
    np.testing.assert_allclose(mirrored_logits, surrogate(image[..., ::-1].copy(), weights)[0], atol=1e-4)
    crop = [(-0.5, 2), (0.9, -0.7)]
    (logits, gradient), (black_logits, _) = (
        surrogate(image, weights, crop),
        surrogate(0 * image, weights, crop),
    )
    assert (gradient * image).sum() == pytest.approx(logits[0, 0] - black_logits[0, 0], abs=1e-3)


def test_rays_outperforms_square_with_label_only_feedback():
    def count_successes(attack):
        options = {"labels": LABELS, "eps": "6/255", "budget": 1500, "feedback": "label"}
        return evaluate(VICTIM, IMAGES, attack=attack, **options).summary["fooled"]

    assert count_successes("rays") >= count_successes("square") + 8


@pytest.mark.parametrize(
    ("side", "prior", "expected"),
    [(32, None, False), (224, None, True), (32, get_shipped_prior_path("textures-cifar10"), True)],
)
def test_rays_enables_textures_for_large_images_or_explicit_prior(side, prior, expected):
    assert Rays(AttackContext((3, side, side), 0.1, True, 1, 4, prior=prior)).textures is expected


def test_textures_are_sorted_by_marginal_coverage():
    margins = torch.tensor([[-9.0, -9, 9, 9], [9, 9, 9, -9], [-9, -9, -9, 9]])
    assert sort_by_coverage(margins) == [2, 1, 0]


def test_prepared_textures_fool_model_that_is_robust_to_noise(tmp_path):
    class Detector(torch.nn.Module):
        """Predicts class 1 if the mean brightness of even and odd rows differs."""

        def forward(self, images):
            row_contrast = 100 * (images[:, :, ::2] - images[:, :, 1::2]).mean((1, 2, 3)).abs()
            return torch.stack(
                [torch.full_like(row_contrast, 2.0), row_contrast, torch.zeros_like(row_contrast)], 1
            )

    images = np.random.default_rng(0).integers(126, 131, (16, 16, 16, 3), np.uint8)
    np.save(tmp_path / "images.npy", images)
    setup, search_config = Setup(preprocess="unit", size=(16, 16)), Breeding(count=2, drafts=8, steps=20)
    training_data = TrainingData(tmp_path / "images.npy")
    prepare_textures(
        [Detector()], training_data, tmp_path / "own.npz", search_config, setup=setup, device="cpu"
    )
    tiles = Textures.load(tmp_path / "own.npz", (3, 16, 16)).tiles
    perturbation = torch.tensor(tile_texture(tiles[0], (3, 16, 16))[None] * 8 / 255)
    assert len(tiles) == 2 and Detector()(perturbation).argmax() == 1
    assert (
        Detector()(torch.tensor(np.random.default_rng(0).choice([-8, 8], perturbation.shape) / 255)).argmax()
        == 0
    )

    uniform_tile = np.ones((3, 2, 2), np.int8)
    Textures([uniform_tile, tiles[0]], {}).save(tmp_path / "start.npz")
    search_config = Breeding(count=3, drafts=1, steps=1)
    refined_textures = prepare_textures(
        [Detector()],
        training_data,
        tmp_path / "more.npz",
        search_config,
        start=tmp_path / "start.npz",
        setup=setup,
    )
    assert (
        Detector()(
            torch.tensor(tile_texture(refined_textures.tiles[0], (3, 16, 16))[None] * 8 / 255)
        ).argmax()
        == 1
    )


def test_prior_of_wrong_kind_raises_input_error():
    with pytest.raises(InputError, match="fissure prepare textures"):
        measure_mean_queries(prior=get_shipped_prior_path("basis-robust"))
