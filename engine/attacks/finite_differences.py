"""Shared code of the finite-difference attacks: Bandits, Subspace and P-RGF."""

import math
from collections.abc import Generator
from dataclasses import dataclass

import numpy as np

from fissure.engine.attacks.base import require_parameter
from fissure.engine.attacks.generators import PerImage, Probe, QueryResult
from fissure.engine.core.arrays import Floats

type DerivativeQuery = Generator[Probe, QueryResult, float]

_GREY_LEVEL = 1 / 255
_MAX_DERIVATIVE = 1e12  # a finite substitute for an infinite score would overflow the sums


def normalise_vector(vector: Floats) -> Floats:
    """Scale `vector` to a root mean square of 1. Return zeros if its norm is 0 or not finite."""
    rms = math.sqrt(np.vdot(vector, vector) / vector.size)
    return vector / np.float32(rms) if 0 < rms < math.inf else np.zeros_like(vector)


@dataclass
class FiniteDifferenceAttack(PerImage):
    rate: float = 0.2
    """The size of a signed step, in units of eps."""
    sigma: float = 3e-4
    """Root mean square of a probe's offset. With 8-bit pixels it is at least 1/255."""

    def __post_init__(self) -> None:
        require_parameter(
            0 < self.rate <= 2 and 0 < self.sigma <= 1, "rate must be above 0 and up to 2, sigma up to 1"
        )
        self.sigma = max(self.sigma, _GREY_LEVEL * self.task.eight_bit)

    def apply_step(self, clean: Floats, perturbation: Floats, gradient: Floats) -> Floats:
        eps = self.task.eps
        perturbation = (perturbation - np.float32(self.rate * eps) * np.sign(gradient)).clip(-eps, eps)
        return np.asarray((clean + perturbation).clip(0, 1) - clean)


class DerivativeEstimator:
    """Finite differences for one image. Sigma grows while the loss difference is 0 (rounded inputs)."""

    def __init__(self, attack: FiniteDifferenceAttack, rng: np.random.Generator) -> None:
        self._sigma = self._min_sigma = attack.sigma
        self._eight_bit, self._rng = attack.task.eight_bit, rng

    def estimate_along(self, perturbation: Floats, loss: float, direction: Floats) -> DerivativeQuery:
        """Estimate the derivative along the normalised `direction`, given the `loss` at `perturbation`."""
        probe_loss, _ = yield Probe(perturbation + np.float32(self._sigma) * direction)
        return self._compute_derivative(probe_loss - loss)

    def estimate_between(
        self, perturbation: Floats, first_direction: Floats, second_direction: Floats
    ) -> DerivativeQuery:
        """Estimate the derivative along unit `first_direction` minus that along `second_direction`."""
        if self._eight_bit:  # dither: otherwise both probes would round to the same image
            perturbation = (
                perturbation
                + (self._rng.random(perturbation.shape, np.float32) - np.float32(0.5)) * _GREY_LEVEL
            )
        first_loss, _ = yield Probe(
            perturbation + np.float32(self._sigma) * normalise_vector(first_direction)
        )
        second_loss, _ = yield Probe(
            perturbation + np.float32(self._sigma) * normalise_vector(second_direction)
        )
        return self._compute_derivative(first_loss - second_loss) / math.sqrt(perturbation.size)

    def _compute_derivative(self, loss_difference: float) -> float:
        derivative = min(max(loss_difference / self._sigma, -_MAX_DERIVATIVE), _MAX_DERIVATIVE)
        self._sigma = max(
            0.97 * self._sigma if loss_difference else min(2 * self._sigma, _GREY_LEVEL), self._min_sigma
        )
        return derivative
