"""Guided for the L2 norm: descent on the surrogates, gradient sampling, then Mosaic. Needs gradient graphs.

With label-only feedback there is no gradient sampling, and the label-only Mosaic continues the descent.
"""

import itertools
import math
from collections import deque
from dataclasses import dataclass

import numpy as np

from fissure.engine.attacks.base import Attack, require_parameter
from fissure.engine.attacks.generators import Search, create_generator_steps
from fissure.engine.attacks.l2_projection import L2Projection, scale_to_norm
from fissure.engine.attacks.mosaic_l2 import MosaicL2, MosaicLabelL2
from fissure.engine.attacks.resizing import FULL_CROP
from fissure.engine.attacks.slots import SlotPool
from fissure.engine.attacks.surrogates import Ensemble, Margin
from fissure.engine.attacks.transfer import L2TransferDescent, sample_crop
from fissure.engine.core.arrays import Floats
from fissure.engine.device.cpu import Step
from fissure.engine.textures import is_small_image

_SAMPLING_STEP = 0.3  # in units of eps
_MARGIN_WEIGHT = 1.0  # relative to the random weights
_CROP_SCALE_RANGE = 0.8, 1.3
_MIN_RELATIVE_GAIN = 0.1


@dataclass
class GuidedL2(Attack):
    prior_kind = "textures"
    takes_surrogates = True

    stride: int = 4
    """Surrogate steps between two queries."""
    patience: int | None = None
    """Consecutive queries without improvement that end the descent. Default: 4, or 12 with a target."""
    gain_window: int = 60
    """Gradient sampling ends when the loss decreases by under 10% in this many queries. 0 disables it."""

    def __post_init__(self) -> None:
        task = self.task
        self.patience = (12 if task.targeted else 4) if self.patience is None else self.patience
        require_parameter(self.stride >= 1 and self.patience >= 1, "stride and patience must be at least 1")
        require_parameter(self.gain_window >= 0, "gain_window must be at least 0")
        self._ensemble = self.register_prior("surrogates", Ensemble(task, "guided"))
        self._mosaic = (MosaicL2 if task.has_scores else MosaicLabelL2)(task, opening=1)
        self.derived_settings["then"] = self._mosaic.get_settings()
        self._texture = self._mosaic.create_initial_perturbation()

    @property
    def label_only(self) -> bool:
        return self._mosaic.label_only

    def create_steps(self, slots: SlotPool) -> list[Step]:
        projection = L2Projection(slots)
        steps = create_generator_steps(
            projection.view,
            self._run_search,
            lambda view: self._mosaic.create_proposal_steps(view, projection),
        )
        return [*steps, projection.step]

    def _run_search(self, clean: Floats, reference_class: int, rng: np.random.Generator) -> Search:
        best_perturbation, best_loss = yield from self._run_descent(clean, reference_class, rng)
        if self.task.has_scores and self.gain_window:
            return (
                yield from self._sample_gradients(clean, reference_class, best_perturbation, best_loss, rng)
            )
        return best_perturbation, best_loss

    def _run_descent(self, clean: Floats, reference_class: int, rng: np.random.Generator) -> Search:
        assert self.patience
        best_perturbation, (best_loss, runner_up) = self._texture, (yield self._texture)
        descent = L2TransferDescent(self._ensemble, self.task, clean, reference_class, rng)
        member_indices = itertools.cycle(range(len(self._ensemble.members)))
        descent_loss, stall_count = math.inf, 0
        while stall_count < self.patience:
            for member_index in itertools.islice(member_indices, self.stride):
                descent.take_step(member_index, runner_up)
            if not (perturbation := descent.perturbation).any():  # the surrogates have no gradient
                break
            loss, runner_up = yield perturbation
            descent_loss, stall_count = min(descent_loss, loss), 0 if loss < descent_loss else stall_count + 1
            if loss <= best_loss:
                best_perturbation, best_loss = perturbation, loss
        return best_perturbation, best_loss

    def _sample_gradients(
        self,
        clean: Floats,
        reference_class: int,
        best_perturbation: Floats,
        best_loss: float,
        rng: np.random.Generator,
    ) -> Search:
        """Step along gradients of randomly weighted logits. The victim selects the sign of each step."""
        eps, margin, runner_up = self.task.eps, Margin(self._ensemble, clean, reference_class), -1
        recent_losses = deque([best_loss], maxlen=self.gain_window + 1)
        for member_index, member in itertools.cycle(enumerate(self._ensemble.members)):
            has_gain = recent_losses[0] - best_loss > _MIN_RELATIVE_GAIN * abs(best_loss)
            if len(recent_losses) > self.gain_window and not has_gain:
                break
            gradient = member.sample_gradient(
                (clean + best_perturbation).clip(0, 1), margin.compute_weights(member_index, runner_up),
                _MARGIN_WEIGHT,
                FULL_CROP if is_small_image(self.task.shape) else sample_crop(rng, _CROP_SCALE_RANGE), rng,
            )  # fmt: skip
            if not (step := scale_to_norm(gradient, _SAMPLING_STEP * eps)).any():
                break
            for direction in (best_perturbation - step, best_perturbation + step):
                candidate = scale_to_norm(direction.clip(-clean, 1 - clean), eps)
                result = yield candidate
                if is_accepted := result.loss < best_loss:
                    best_perturbation, (best_loss, runner_up) = candidate, result
                recent_losses.append(best_loss)
                if is_accepted:
                    break
        return best_perturbation, best_loss
