"""P-RGF (Cheng et al. 2019) and Trans-P-RGF. L-infinity; they need scores and gradient graphs.

Differences from the paper: the loss is the margin and not cross-entropy, the gradient's norm is estimated
along random signs, and a probe with a zero difference is not repeated. The weight with the data prior is
the authors' corrected formula of 2023. The defaults are those of the TREMBA paper.
"""

import itertools
import math
from collections.abc import Callable, Generator
from dataclasses import dataclass
from functools import partial

import numpy as np

from fissure.engine.attacks.base import require_parameter
from fissure.engine.attacks.finite_differences import (
    DerivativeEstimator,
    DerivativeQuery,
    FiniteDifferenceAttack,
    normalise_vector,
)
from fissure.engine.attacks.generators import Probe, QueryResult, Search
from fissure.engine.attacks.resizing import get_coarse_shape, sum_pool, upsample_nearest
from fissure.engine.attacks.surrogates import Ensemble, Margin, run_white_box_attack
from fissure.engine.core.arrays import Floats

_NORM_PROBE_COUNT = 10


@dataclass
class Prgf(FiniteDifferenceAttack):
    takes_surrogates = True

    rate: float = None  # type: ignore[assignment]
    """Step size in units of eps. Default: 0.16, or 0.096 with a target. At eps 1/32, these equal the TREMBA
    paper's 0.005 and 0.003."""
    sigma: float = 1e-4
    samples: int = 20
    data_prior: bool = True
    side: int = 50
    """With the data prior, the probes are drawn on a grid with this longer side."""

    def __post_init__(self) -> None:
        if self.rate is None:
            self.rate = 0.096 if self.task.targeted else 0.16
        super().__post_init__()
        require_parameter(2 <= self.samples <= 10_000, "samples must be from 2 to 10,000")
        require_parameter(self.side >= 1, "side must be at least 1")
        self._ensemble = self.register_prior("surrogates", Ensemble(self.task, "P-RGF"))
        self._grid_shape = (
            get_coarse_shape(self.task.shape, self.side) if self.data_prior else self.task.shape
        )
        self._cell_areas = sum_pool(np.ones(self.task.shape, np.float32), self._grid_shape)

    def compute_initial_perturbation(self, clean: Floats, reference_class: int) -> Floats:
        return np.zeros_like(clean)

    def search(self, clean: Floats, reference_class: int, rng: np.random.Generator) -> Search:
        margin, perturbation = (
            Margin(self._ensemble, clean, reference_class),
            self.compute_initial_perturbation(clean, reference_class),
        )
        estimator, iteration_counter, squared_norm = DerivativeEstimator(self, rng), itertools.count(), 0.0

        while True:
            loss, runner_up = yield perturbation
            if (iteration := next(iteration_counter)) == 3 or iteration % 10 == 0:
                squared_norm = 0.0
                for _ in range(_NORM_PROBE_COUNT):
                    noise = rng.integers(0, 2, clean.shape, np.bool_) * np.float32(2) - 1
                    derivative = yield from estimator.estimate_along(perturbation, loss, noise)
                    squared_norm += derivative**2 / _NORM_PROBE_COUNT
            image, member_indices = (clean + perturbation).clip(0, 1), range(len(self._ensemble.members))
            prior = normalise_vector(
                np.sum(
                    [
                        margin.compute_gradient(
                            member_index, image, margin.compute_weights(member_index, runner_up)
                        )
                        for member_index in member_indices
                    ],
                    0,
                )
            )
            derivative = yield from estimator.estimate_along(perturbation, loss, prior)
            squared_cosine = derivative**2 / max(clean.size * squared_norm, 1e-30)
            gradient = prior = prior if derivative >= 0 else -prior
            prior_weight = compute_prior_weight(
                squared_cosine, clean.size, math.prod(self._grid_shape), self.samples
            )
            if prior_weight < 1:
                gradient = yield from self._estimate_gradient(
                    partial(estimator.estimate_along, perturbation, loss), prior, prior_weight, rng
                )
            perturbation = self.apply_step(clean, perturbation, gradient)

    def _estimate_gradient(
        self,
        estimate_derivative: Callable[[Floats], DerivativeQuery],
        prior: Floats,
        prior_weight: float,
        rng: np.random.Generator,
    ) -> Generator[Probe, QueryResult, Floats]:
        """Estimate the gradient from probes that mix `prior` with orthogonal noise, summed on the grid."""
        shape, pooled_prior = prior.shape, sum_pool(prior, self._grid_shape)
        noise_sum, prior_sum = np.zeros(self._grid_shape, np.float32), 0.0
        for _ in range(self.samples):
            noise = rng.standard_normal(self._grid_shape, np.float32)
            projection = float(np.vdot(noise, pooled_prior)) / prior.size
            orthogonal_variance = float(np.vdot(noise, noise * self._cell_areas)) / prior.size - projection**2
            scale = math.sqrt((1 - prior_weight) / max(orthogonal_variance, 1e-6))
            noise, prior_coefficient = scale * noise, math.sqrt(prior_weight) - scale * projection
            derivative = yield from estimate_derivative(
                upsample_nearest(noise, shape) + prior_coefficient * prior
            )
            noise_sum, prior_sum = noise_sum + derivative * noise, prior_sum + derivative * prior_coefficient
        return upsample_nearest(noise_sum, shape) + prior_sum * prior


@dataclass
class TransPrgf(Prgf):
    """P-RGF initialised by 50 steps of PGD on the surrogates."""

    def compute_initial_perturbation(self, clean: Floats, reference_class: int) -> Floats:
        eps = self.task.eps
        (perturbation,) = run_white_box_attack(
            self._ensemble, clean[None], np.array([reference_class]), eps, "pgd"
        )
        return np.asarray((clean + eps * perturbation).clip(0, 1) - clean)


def compute_prior_weight(
    squared_cosine: float, pixel_count: int, dimension_count: int, sample_count: int
) -> float:
    """Return the paper's λ*: the fraction of each probe's squared norm along the surrogates' gradient."""
    cosine_squared, dimension, probe_count = squared_cosine, dimension_count, sample_count
    # Fraction of the gradient's squared norm in the subspace of the probes.
    subspace_fraction = min(3.5 * dimension / pixel_count, 1)
    if cosine_squared <= subspace_fraction / (dimension + 2 * probe_count - 2):
        return 0
    if dimension == pixel_count:
        if cosine_squared >= (2 * probe_count - 1) / (dimension + 2 * probe_count - 2):
            return 1
        weight = (
            (1 - cosine_squared)
            * (1 - cosine_squared * (dimension + 2 * probe_count - 2))
            / (
                cosine_squared**2 * dimension * (dimension + 2 * probe_count - 2)
                - 2 * cosine_squared * dimension * probe_count
                + 1
            )
        )
    else:
        if cosine_squared >= subspace_fraction * (2 * probe_count - 1) / dimension:
            return 1
        weight = (
            subspace_fraction
            * (subspace_fraction - cosine_squared * (dimension + 2 * probe_count - 2))
            / (
                subspace_fraction**2
                + (cosine_squared * dimension) ** 2
                - 2 * subspace_fraction * cosine_squared * (probe_count + dimension * probe_count - 1)
            )
        )
    return min(max(weight, 0), 1)
