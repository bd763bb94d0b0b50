"""GFCS: Gradient First, Coimage Second (Lord et al. 2022). L2; needs scores and gradient graphs.

It steps along each surrogate's gradient of the loss, in both directions, and accepts a step that reduces the
victim's loss. When every surrogate has failed, it uses gradients of randomly weighted logits.

Differences from the paper: the step is a fraction of eps, and the query of the clean image is counted.
"""

import math
from dataclasses import dataclass

import numpy as np

from fissure.engine.attacks.base import require_parameter
from fissure.engine.attacks.generators import PerImage, Search
from fissure.engine.attacks.l2_projection import create_l2_generator_steps, scale_to_norm
from fissure.engine.attacks.slots import SlotPool
from fissure.engine.attacks.surrogates import Ensemble, Margin, Surrogate
from fissure.engine.core.arrays import Floats
from fissure.engine.device.cpu import Step
from fissure.engine.threat.norms import GREY_LEVEL

_MIN_STEP_LEVELS = 0.5  # root mean square; 8-bit rounding would remove a shorter step


@dataclass
class Gfcs(PerImage):
    takes_surrogates = True

    rate: float = 1 / 6
    """The step length, in units of eps. The paper uses an absolute step length of 2 at eps 12.27."""

    def __post_init__(self) -> None:
        require_parameter(0 < self.rate <= 2, "rate must be above 0 and at most 2")
        self._ensemble = self.register_prior("surrogates", Ensemble(self.task, "gfcs"))

    def create_steps(self, slots: SlotPool) -> list[Step]:
        return create_l2_generator_steps(slots, self.search, fills_ball=False)

    def search(self, clean: Floats, reference_class: int, rng: np.random.Generator) -> Search:
        eps, members = self.task.eps, self._ensemble.members
        best_perturbation, margin = np.zeros_like(clean), Margin(self._ensemble, clean, reference_class)
        min_length = _MIN_STEP_LEVELS * GREY_LEVEL * math.sqrt(clean.size) * self.task.eight_bit
        step_length = max(self.rate * eps, min_length)
        best_loss, runner_up = yield best_perturbation
        untried_indices = rng.permutation(len(members)).tolist()
        while True:
            image = clean + best_perturbation
            if untried_indices:
                member = members[member_index := untried_indices.pop()]
                weights = (
                    _compute_cross_entropy_weights(member, image, reference_class)
                    if self.task.targeted and member.has_victim_classes
                    else margin.compute_weights(member_index, runner_up)
                )
            else:
                member = members[rng.integers(len(members))]
                weights = rng.uniform(-1, 1, (1, member.class_count)).astype(np.float32)
            step = scale_to_norm(member(image[None], weights)[1][0], step_length)
            for candidate in (best_perturbation - step, best_perturbation + step):
                candidate_norm = min(float(np.linalg.norm(candidate)), eps)
                perturbation = scale_to_norm(candidate, candidate_norm).clip(-clean, 1 - clean)
                result = yield perturbation
                if result.loss < best_loss:
                    best_perturbation, (best_loss, runner_up) = perturbation, result
                    untried_indices = rng.permutation(len(members)).tolist()
                    break


def _compute_cross_entropy_weights(member: Surrogate, image: Floats, target_class: int) -> Floats:
    """Return the gradient of the target's negative log-probability with respect to the logits."""
    logits = member.compute_logits(image[None])
    weights: Floats = np.exp(logits - logits.max())
    weights /= weights.sum()
    weights[0, target_class] -= 1
    return weights
