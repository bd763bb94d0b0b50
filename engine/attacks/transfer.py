"""Gradient descent on the surrogates for one image, tuned to transfer to other models."""

import math

import numpy as np

from fissure.engine.attacks.context import AttackContext
from fissure.engine.attacks.l2_projection import scale_to_norm
from fissure.engine.attacks.resizing import Crop
from fissure.engine.attacks.surrogates import Ensemble, Margin
from fissure.engine.core.arrays import Floats
from fissure.engine.textures import is_small_image

_STEP_SIZE, _L2_STEP_SIZE = 0.2, 0.5  # in units of eps
_MOMENTUM = 0.97
_CROP_SCALE_RANGE = 0.7, 2.0
"""Minimum and maximum side of a surrogate's crop, as a multiple of the image's. Zooming out yields
lower-frequency gradients, which transfer far better than those of zoomed-in crops."""
_MAX_LOG_STRETCH = 0.15


def sample_crop(rng: np.random.Generator, scale_range: tuple[float, float]) -> Crop:
    """Return a crop whose side is `scale_range` times the image's. It is mirrored with probability 0.5."""
    crop_size = np.exp(
        rng.uniform(*np.log(scale_range)) + rng.uniform(-_MAX_LOG_STRETCH, _MAX_LOG_STRETCH, 2)
    )
    (top, left), (height, width) = rng.random(2) * (1 - crop_size), crop_size
    return (top, height), (left + width, -width) if rng.random() < 0.5 else (left, width)


class TransferDescent:
    """Signed steps with momentum. A random crop per step avoids overfitting the surrogates."""

    def __init__(
        self,
        ensemble: Ensemble,
        task: AttackContext,
        clean: Floats,
        reference_class: int,
        rng: np.random.Generator,
    ) -> None:
        self._members, self._task, self._rng = ensemble.members, task, rng
        self._clean, self._reference_class = clean, reference_class
        self._is_large_image = not is_small_image(task.shape)
        self._perturbation, self._momentum = np.zeros_like(clean), np.zeros_like(clean)
        self._margin = Margin(ensemble, clean, reference_class)

    @property
    def perturbation(self) -> Floats:
        """The nearest vertex of the eps-ball, from which a random search can continue."""
        return np.where(self._perturbation < 0, -1, 1).astype(np.float32) * np.float32(self._task.eps)

    def take_step(self, member_index: int, runner_up: int) -> None:
        """Take one step on surrogate `member_index`. A `runner_up` of -1 selects the surrogate's own."""
        image = (self._clean + self._perturbation).clip(0, 1)
        crop = sample_crop(self._rng, _CROP_SCALE_RANGE) if self._is_large_image else None
        gradient = self._margin.compute_gradient(
            member_index, image, self._compute_logit_weights(member_index, runner_up), crop
        )
        mean_magnitude = float(np.abs(gradient).mean())
        if 0 < mean_magnitude < math.inf:  # skip a zero or non-finite gradient
            self._momentum = _MOMENTUM * self._momentum + gradient / mean_magnitude
            self._perturbation = self._apply_momentum_step()

    def _apply_momentum_step(self) -> Floats:
        eps = self._task.eps
        return np.asarray((self._perturbation - _STEP_SIZE * eps * np.sign(self._momentum)).clip(-eps, eps))

    def _compute_logit_weights(self, member_index: int, runner_up: int) -> Floats:
        """Return the loss as one weight per logit of surrogate `member_index`."""
        if not (self._task.targeted and self._is_large_image):
            return self._margin.compute_weights(member_index, runner_up)
        # The runner-up varies with the crop, so the loss is the mean logit minus the target's.
        class_count = self._members[member_index].class_count
        weights = np.full((1, class_count), 1 / class_count, np.float32)
        weights[0, self._reference_class] -= 1
        return weights


class L2TransferDescent(TransferDescent):
    """Normalised steps with momentum, on the sphere of radius eps."""

    @property
    def perturbation(self) -> Floats:
        return self._perturbation

    def _apply_momentum_step(self) -> Floats:
        step = scale_to_norm(self._momentum, _L2_STEP_SIZE * self._task.eps)
        return scale_to_norm((self._perturbation - step).clip(-self._clean, 1 - self._clean), self._task.eps)
