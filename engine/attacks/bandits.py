"""Bandits-TD (Ilyas, Engstrom and Madry 2019). L-infinity; needs scores.

Differences from the paper: the loss is the margin and not cross-entropy. Each new iterate is queried to
check for success, so an iteration costs 3 queries where the paper counts 2.
"""

import math
from dataclasses import dataclass

import numpy as np

from fissure.engine.attacks.base import require_parameter
from fissure.engine.attacks.finite_differences import DerivativeEstimator, FiniteDifferenceAttack
from fissure.engine.attacks.generators import Search
from fissure.engine.attacks.resizing import get_coarse_shape, upsample_nearest
from fissure.engine.core.arrays import Floats


@dataclass
class Bandits(FiniteDifferenceAttack):
    side: int | None = None
    """The longer side of the gradient prior's grid. Default: half the image's, and at most 50."""
    exploration: float = 1.0
    learning_rate: float = 100.0
    """Step size of the gradient prior's update."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.side = min(math.ceil(max(self.task.shape[1:]) / 2), 50) if self.side is None else self.side
        require_parameter(self.side >= 1, "side must be at least 1")
        values = self.exploration, self.learning_rate
        require_parameter(
            all(1e-6 <= value <= 1e6 for value in values), "exploration and learning_rate must be 1e-6 to 1e6"
        )

    def search(self, clean: Floats, reference_class: int, rng: np.random.Generator) -> Search:
        assert self.side
        shape, perturbation, estimator = self.task.shape, np.zeros_like(clean), DerivativeEstimator(self, rng)
        # An exponentiated-gradient step on gradient_prior is an additive step on its inverse tanh.
        prior_parameters = np.zeros(get_coarse_shape(shape, self.side), np.float32)
        while True:
            noise = rng.standard_normal(prior_parameters.shape, np.float32) / np.float32(
                math.sqrt(prior_parameters.size)
            )
            gradient_prior, offset = np.tanh(prior_parameters), np.float32(self.exploration) * noise
            derivative = yield from estimator.estimate_between(
                perturbation,
                upsample_nearest(gradient_prior + offset, shape),
                upsample_nearest(gradient_prior - offset, shape),
            )
            prior_parameters += np.float32(self.learning_rate * derivative) * noise
            perturbation = self.apply_step(clean, perturbation, upsample_nearest(prior_parameters, shape))
            yield perturbation
