import json

import numpy as np
import pytest

from fissure.engine import compare_bases
from fissure.engine.basis import Basis
from fissure.engine.results.similarity import compute_cosines, compute_transferability, create_reference_bases


def create_one_hot_basis(order):
    """Return a basis of one-hot components in `order`, each with half the energy of the previous one."""
    energies = 0.5 ** np.arange(12)
    return Basis(np.eye(12, dtype=np.float32)[order].reshape(12, 3, 2, 2), energies / energies.sum(), {})


def test_transferability_is_1_for_same_subspace_and_negative_for_orthogonal():
    basis = create_one_hot_basis(np.arange(12))
    shuffled_basis, reversed_basis = (
        create_one_hot_basis([3, 2, 1, 0, *range(4, 12)]),
        create_one_hot_basis(np.arange(12)[::-1]),
    )
    assert compute_transferability(shuffled_basis, basis) == pytest.approx(1)
    np.testing.assert_array_equal(compute_cosines(shuffled_basis, basis), np.eye(4)[::-1])
    assert compute_transferability(reversed_basis, basis) == pytest.approx(
        (15 / 4095 - 1 / 3) / (3840 / 4095 - 1 / 3)
    )


def test_random_reference_scores_near_0_and_square_reference_has_rank_3():
    robust_basis, reference_bases = Basis.load("robust"), create_reference_bases(5)
    assert abs(compute_transferability(reference_bases["(random)"], robust_basis)) < 0.1
    assert compute_cosines(reference_bases["(plain squares)"], robust_basis).shape == (3, 25)
    assert compute_transferability(reference_bases["(plain squares)"], robust_basis) > 0.8


def test_bases_command_groups_by_patch_size_and_escapes_names(fissure, tmp_path):
    create_one_hot_basis(np.arange(12)).convert_channels(1).save(tmp_path / "<script>.npz")
    exit_status, stdout, _ = fissure("bases", "robust", "<script>.npz", "non-robust", "--json")
    scores = json.loads(stdout)
    assert exit_status == 0 and list(scores) == ["2", "5"]
    assert scores["5"] == compare_bases("robust", "non-robust")[0].compute_scores()
    html = (tmp_path / "bases.html").read_text()
    assert "<script" not in html and html.count("data:image/png") == 3 + 3 * 3 + 4 * 4
    assert fissure("bases", "missing.npz")[0] == 2
