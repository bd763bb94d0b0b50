import json

import numpy as np
import pytest
import torch

from fissure.engine.basis import SHIPPED_BASIS_NAMES, Basis
from fissure.engine.core.errors import InputError
from fissure.engine.model_setup import Setup
from fissure.exporters.basis import PatchCovariance, prepare_basis, run_frank_wolfe
from fissure.exporters.training.dataset import TrainingData

SETUP = Setup(preprocess="unit", size=(8, 10))


def build_linear_model(direction):
    """Build a two-class model whose second logit increases along `direction`."""
    network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(direction.numel(), 2, bias=False))
    network[1].weight.data = torch.stack([-direction.flatten(), direction.flatten()]) / 100
    return network


def create_grey_images(image_count=6):
    return np.full((image_count, 8, 10, 3), 128, np.uint8)


def test_frank_wolfe_reaches_optimal_vertex_within_pixel_range():
    torch.manual_seed(0)
    direction, pixels = torch.randn(3, 8, 10), torch.rand(2, 3, 8, 10)
    perturbation = run_frank_wolfe(
        build_linear_model(direction), pixels, torch.tensor([0, 1]), eps=0.1, steps=5
    )
    expected = (pixels + 0.1 * torch.stack([direction, -direction]).sign()).clamp(0, 1)
    torch.testing.assert_close(pixels + perturbation, expected)


def test_frank_wolfe_averages_vertices_with_decaying_step_sizes():
    def compute_peaked_logits(images):
        distance = (images.flatten(1) - 0.52).abs()
        return torch.cat([distance, -distance], dim=1)

    # The vertices are +eps, -eps, +eps, with steps of 1, 2/3 and 1/2.
    perturbation = run_frank_wolfe(
        compute_peaked_logits, torch.full((1, 1, 1, 1), 0.5), torch.tensor([0]), eps=0.09, steps=3
    )
    assert perturbation.item() == pytest.approx(0.03, abs=1e-6)


@pytest.mark.parametrize(("channels", "side"), [(1, 1), (3, 5), (3, 8)])
def test_running_covariance_matches_covariance_about_scalar_mean(channels, side):
    images = np.random.default_rng(0).normal(0.3, 1, (5, channels, 8, 11))
    covariance = PatchCovariance(channels, side, torch.device("cpu"))
    for chunk in np.array_split(images, 2):
        covariance.add_patches(torch.from_numpy(chunk))
    patches = np.array(
        [
            image[:, top : top + side, left : left + side].ravel()
            for image in images
            for top in range(8 - side + 1)
            for left in range(11 - side + 1)
        ]
    )
    patches -= patches.mean()
    np.testing.assert_allclose(covariance.get_covariance(), patches.T @ patches / len(patches), atol=1e-12)


@pytest.mark.parametrize("labels", [None, np.array([0, 1] * 3)])
def test_first_component_matches_striped_model_weights(tmp_path, labels):
    stripes = torch.tensor([1.0, -1.0]).repeat(3, 8, 5)
    data = TrainingData(create_grey_images(), labels)
    prepare_basis(build_linear_model(stripes), data, tmp_path / "new" / "basis.npz", setup=SETUP, patch=4)
    basis = Basis.load(tmp_path / "new" / "basis.npz")
    assert basis.patches.shape == (48, 3, 4, 4)
    assert basis.energies[0] == pytest.approx(1)
    np.testing.assert_allclose(basis.patches[0], stripes[:, :4, :4] / 48**0.5, atol=1e-6)
    assert basis.provenance["misclassified"] == 6


@pytest.mark.parametrize(
    ("direction", "options", "message"),
    [(1.0, {"patch": 9}, "from 1 to 8"), (1.0, {"eps": 0}, "--eps"), (0.0, {}, "gradient is zero")],
)
def test_invalid_basis_options_raise_and_write_nothing(tmp_path, direction, options, message):
    network = build_linear_model(torch.full((3, 8, 10), direction))
    with pytest.raises(InputError, match=message):
        prepare_basis(network, TrainingData(create_grey_images()), tmp_path / "b.npz", setup=SETUP, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", SHIPPED_BASIS_NAMES)
def test_shipped_bases_are_orthonormal_and_sorted(name):
    basis = Basis.load(name)
    assert basis.patches.shape == (75, 3, 5, 5)
    components = basis.patches.reshape(75, 75)
    np.testing.assert_allclose(components @ components.T, np.eye(75), atol=1e-5)
    assert basis.energies.sum() == pytest.approx(1)
    assert (np.diff(basis.energies) <= 0).all()


def test_robust_basis_has_one_signed_first_patch_and_more_concentrated_energy():
    robust, non_robust = map(Basis.load, SHIPPED_BASIS_NAMES)
    assert (robust.patches[0] > 0).all()
    assert robust.energies[:8].sum() > 0.5 > non_robust.energies[:8].sum()


def test_basis_converts_between_rgb_and_greyscale():
    grey_basis = Basis.load("robust").convert_channels(1)
    assert grey_basis.patches.shape == (25, 1, 5, 5)
    assert (grey_basis.patches[0] > 0).all()
    rgb_basis = grey_basis.convert_channels(3)
    np.testing.assert_allclose(rgb_basis.patches[:, 2] * 3**0.5, grey_basis.patches[:, 0], atol=1e-6)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"header": None}, "not a prior"),
        ({"header": json.dumps({"kind": "tremba", "format": 1})}, "kind 'tremba'"),
        ({"header": json.dumps({"kind": "basis", "format": 2})}, "format is 2"),
        ({"energies": None}, "missing.*energies"),
        ({"energies": np.ones(3)}, "one non-negative value per patch"),
        ({"energies": np.array([1, -1])}, "one non-negative value per patch"),
        ({"patches": np.ones((2, 1, 2, 3))}, "not square"),
        ({"patches": np.full((2, 1, 2, 2), np.nan)}, "not finite"),
        ({"patches": np.array([{}])}, "allow_pickle"),
    ],
)
def test_corrupt_basis_raises_input_error(tmp_path, overrides, message):
    header = json.dumps({"kind": "basis", "format": 1, "provenance": {}})
    arrays = {"header": header, "patches": np.ones((2, 1, 2, 2)), "energies": np.ones(2)} | overrides
    np.savez(tmp_path / "b.npz", **{name: array for name, array in arrays.items() if array is not None})
    with pytest.raises(InputError, match=message):
        Basis.load(tmp_path / "b.npz")


def test_missing_basis_error_lists_shipped_bases(tmp_path):
    with pytest.raises(InputError, match="robust, non-robust"):
        Basis.load(tmp_path / "robbust")
