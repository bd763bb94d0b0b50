"""Deliberately faulty attacks, which the contract suite or the verification must reject."""

from dataclasses import dataclass

import numpy as np
import pytest
from loss_baseline import MAX_QUERY_RATIO, RandomSigns, measure_query_ratio

from fissure.engine import evaluate
from fissure.engine.attacks.base import Attack
from fissure.engine.attacks.generators import PerImage
from fissure.engine.attacks.registry import ATTACKS


@dataclass
class RandomWalk(PerImage):
    """Flips one row per query, and accepts every flip regardless of the loss."""

    def search(self, clean, reference_class, rng):
        perturbation = np.float32(self.task.eps) * rng.choice(np.float32([-1, 1]), clean.shape)
        while True:
            yield perturbation
            perturbation[rng.integers(clean.shape[0]), rng.integers(clean.shape[1])] *= -1


@dataclass
class UnprojectedOffset(Attack):
    """Writes `clean + levels / 255` directly to the candidate buffer, without projection."""

    levels: int = 0

    def create_steps(self, slots):
        def write_candidates(row_count):
            slots.buffers.candidate[:] = slots.buffers.clean + np.float32(self.levels / 255)

        return [write_candidates]


@pytest.mark.parametrize("attack_class", [RandomSigns, RandomWalk])
def test_attack_that_ignores_loss_fails_query_ratio_check(monkeypatch, tmp_path, attack_class):
    monkeypatch.setitem(ATTACKS, "faulty", attack_class)
    assert measure_query_ratio("faulty", {}, tmp_path) >= MAX_QUERY_RATIO


def test_transfer_alone_fails_query_ratio_check(tmp_path):
    parameters = {"steer": False, "patience": 10**6, "stride": 1}
    assert measure_query_ratio("guided", parameters, tmp_path) >= MAX_QUERY_RATIO


@pytest.mark.parametrize("pixel_type", ["uint8", "float"])
@pytest.mark.parametrize(("levels", "expected_successes"), [(4, 1), (5, 0)])
def test_verification_rejects_adversarial_candidate_beyond_eps(
    monkeypatch, pixel_type, levels, expected_successes
):
    def predict(batch):
        margin = 130 - 255 * batch.mean(axis=(1, 2, 3))
        return np.stack([margin, -margin], 1)

    monkeypatch.setitem(ATTACKS, "faulty", UnprojectedOffset)
    image = np.full((1, 6, 6, 3), 128, np.uint8)
    options = {"eps": "4/255", "budget": 5, "pixels": pixel_type, "device": "cpu"}
    run = evaluate(predict, image, attack="faulty", parameters={"levels": levels}, **options)
    assert run.summary["fooled"] == expected_successes
