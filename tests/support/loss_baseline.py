"""Checks that an attack uses the victim's outputs, by comparing its query count with random signs."""

import functools
from dataclasses import dataclass
from unittest import mock

import numpy as np
from devices import get_attack_options
from victims import LinearVictim

from fissure.engine import evaluate
from fissure.engine.attacks.generators import PerImage
from fissure.engine.attacks.prgf import Prgf
from fissure.engine.attacks.registry import ATTACKS

MAX_QUERY_RATIO = 0.6
_SHAPE, _EPS_LEVELS, _BUDGET, _IMAGE_COUNT = (3, 8, 8), 12, 2000, 4
# Subspace searches only along surrogate gradients, so they must be informative. With this noise, about 68%
# of their signs are correct, which is too few for a success by transfer alone.
_SURROGATE_NOISE = 1.5


@dataclass
class RandomSigns(PerImage):
    """Queries independent random vertices of the eps-ball, and ignores the loss."""

    def search(self, clean, reference_class, rng):
        while True:
            yield np.float32(self.task.eps) * rng.choice(np.float32([-1, 1]), clean.shape)


def measure_query_ratio(attack, parameters, directory):
    """Return the total queries of `attack` divided by those of RandomSigns."""
    victim = _create_victim()
    options = get_attack_options(attack, victim, directory)
    # P-RGF would skip its gradient estimate at _SURROGATE_NOISE, so use the noisier default surrogate for it.
    if "surrogates" in options and not issubclass(ATTACKS[attack], Prgf):
        options["surrogates"] = [victim.save_surrogate(directory / "noisy.onnx", noise=_SURROGATE_NOISE)]
    return _count_queries(parameters=parameters, **options) / _count_baseline_queries()


def _create_victim():
    """Weights are ±1 on 2x2 blocks. A success needs the correct sign on about 75% of the pixels."""
    signs = np.kron(np.random.default_rng(0).choice([-1, 1], (3, 4, 4)), np.ones((2, 2))).ravel()
    weights = np.column_stack([signs, np.zeros_like(signs)])
    bias = [-128 * signs.sum() + signs.size * _EPS_LEVELS // 2, 0]
    return LinearVictim(np.float32(weights), np.float32(bias), _SHAPE)


def _count_queries(**options):
    victim = _create_victim()
    images, labels = victim.generate_images(_IMAGE_COUNT, spread=2)
    run = evaluate(victim, images, labels=labels, eps=f"{_EPS_LEVELS}/255", budget=_BUDGET, **options)
    return run.summary["total_queries"]


@functools.cache
def _count_baseline_queries():
    with mock.patch.dict(ATTACKS, {"random-signs": RandomSigns}):
        return _count_queries(attack="random-signs")
