"""Subspace Attack (Yan, Guo and Zhang 2019). L-infinity; needs scores and gradient graphs.

It is Bandits with a surrogate's gradient in place of the random direction. Differences from the paper: a
gradient graph has no dropout layers, so they are approximated by noise on the logit weights and dropout on
the gradient. The query at each new iterate is counted, so an iteration costs 3 queries.
"""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from fissure.engine.attacks.finite_differences import (
    DerivativeEstimator,
    FiniteDifferenceAttack,
    normalise_vector,
)
from fissure.engine.attacks.generators import Search
from fissure.engine.attacks.surrogates import Ensemble, Margin
from fissure.engine.core.arrays import Floats

_EXPLORATION = 0.1
_WARMUP_ITERATIONS = 10  # iterations without dropout


@dataclass
class Subspace(FiniteDifferenceAttack):
    takes_surrogates = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._ensemble = self.register_prior("surrogates", Ensemble(self.task, "subspace"))

    def search(self, clean: Floats, reference_class: int, rng: np.random.Generator) -> Search:
        margin, estimator = Margin(self._ensemble, clean, reference_class), DerivativeEstimator(self, rng)
        perturbation, gradient_estimate = np.zeros_like(clean), np.zeros_like(clean)
        runner_up, iteration_counter = -1, itertools.count()
        while True:
            dropout_rate = 0.5 * (1 - math.exp(-0.01 * max(next(iteration_counter) - _WARMUP_ITERATIONS, 0)))
            member_index = int(rng.integers(len(self._ensemble.members)))
            logit_weights = margin.compute_weights(member_index, runner_up)
            noise_std = math.sqrt(2 * dropout_rate / (1 - dropout_rate) / logit_weights.size)
            logit_weights += noise_std * rng.standard_normal(logit_weights.shape, np.float32)
            gradient = margin.compute_gradient(member_index, (clean + perturbation).clip(0, 1), logit_weights)
            direction = normalise_vector(gradient * (rng.random(clean.shape, np.float32) >= dropout_rate))
            offset = direction * np.float32(_EXPLORATION / math.sqrt(clean.size))
            derivative = yield from estimator.estimate_between(
                perturbation, gradient_estimate + offset, gradient_estimate - offset
            )
            gradient_estimate += direction * np.float32(np.sign(derivative) / max(np.abs(direction).sum(), 1))
            perturbation = self.apply_step(clean, perturbation, gradient_estimate)
            _, runner_up = yield perturbation
