"""NES (Ilyas et al. 2018) and Trans-NES, as in the TREMBA paper. They need scores.

Differences from the papers: probes stay in the eps-ball and `sigma` is a large fraction of eps, since 8-bit
rounding would remove smaller offsets. `sigma` and `rate` are in units of eps, and gradients are normalised.
"""

import math
from dataclasses import dataclass

import numpy as np

from fissure.engine.attacks.base import require_parameter
from fissure.engine.attacks.evolution import NesAttack
from fissure.engine.attacks.l2_projection import scale_to_norm
from fissure.engine.attacks.surrogates import Ensemble, Hinge, run_white_box_attack
from fissure.engine.core.arrays import Floats, Integers
from fissure.engine.threat.norms import LINF


@dataclass
class Nes(NesAttack):
    bound = 1.0

    def get_defaults(self) -> dict[str, float]:
        # On the boundary of the eps-ball, an offset below half a grey level leaves the pixel unchanged.
        grey_level_sigma = 1 / (255 * self.task.pixel_eps) if self.task.eight_bit and self.task.eps else 0
        return {"sigma": max(0.25, grey_level_sigma), "rate": 0.3, "momentum": 0.8}

    @property
    def search_shape(self) -> tuple[int, ...]:
        return self.task.shape

    def create_initial_state(self, images: Floats, reference_classes: Integers) -> list[np.ndarray]:
        return [np.zeros((len(images), math.prod(self.search_shape)), np.float32)]


@dataclass
class TransNes(Nes):
    """NES initialised by a white-box attack on the surrogates."""

    takes_surrogates = True

    start: str = "pgd"
    """`pgd` takes 50 steps; `fgsm` takes one step of size eps."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_parameter(self.start in ("pgd", "fgsm"), "start must be pgd or fgsm")
        self._ensemble = self.register_prior("surrogates", Ensemble(self.task, "trans-nes"))

    def create_initial_state(self, images: Floats, reference_classes: Integers) -> list[np.ndarray]:
        perturbations = (
            run_white_box_attack(self._ensemble, images, reference_classes, self.task.eps, self.start)
            if self.task.norm == LINF
            else self._run_l2_attack(images, reference_classes)
        )
        return [perturbations.reshape(len(images), -1)]

    def _run_l2_attack(self, images: Floats, reference_classes: Integers) -> Floats:
        """Return perturbations with a root mean square of 1, from normalised steps on the surrogates."""
        step_count, step_size = (1, 1.0) if self.start == "fgsm" else (50, 0.25)
        hinge, perturbations = Hinge(self._ensemble, images, reference_classes), np.zeros_like(images)
        norm = math.sqrt(images[0].size)
        for _ in range(step_count):
            gradients = hinge.compute_gradient((images + self.task.pixel_eps * perturbations).clip(0, 1))
            for perturbation, gradient in zip(perturbations, gradients, strict=True):
                perturbation[:] = scale_to_norm(
                    perturbation - scale_to_norm(gradient, step_size * norm), norm
                )
        return perturbations
