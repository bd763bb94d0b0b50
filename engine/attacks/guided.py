"""Guided: gradient descent on surrogates, interleaved with queries. L-infinity; needs gradient graphs.

The victim's outputs select the runner-up class and the preferred surrogate. Once the loss stalls, Mosaic
continues from the best perturbation, or Rays with label-only feedback. With scores, Thompson runs before
Mosaic on small images, and gradient sampling on large images without a target.
"""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from fissure.engine.attacks.base import Attack, require_parameter
from fissure.engine.attacks.generators import Search, create_generator_steps
from fissure.engine.attacks.gradient_sampling import run_gradient_sampling
from fissure.engine.attacks.mosaic import Mosaic, create_initial_perturbation
from fissure.engine.attacks.rays import Rays
from fissure.engine.attacks.slots import SlotPool
from fissure.engine.attacks.surrogates import Ensemble
from fissure.engine.attacks.thompson import Thompson
from fissure.engine.attacks.transfer import TransferDescent
from fissure.engine.core.arrays import Floats
from fissure.engine.device.cpu import Step
from fissure.engine.textures import is_small_image


@dataclass
class Guided(Attack):
    prior_kind = "textures"
    takes_surrogates = True
    max_slots = 32

    stride: int | None = None
    """Surrogate steps between two queries. Default: 4, or 8 with a target."""
    patience: int | None = None
    """Consecutive queries without improvement before the next attack starts. Default: 6; 40 if targeted."""
    steer: bool = True
    """`false` is a transfer attack: equal weights, no texture, and the loss determines only when to stop."""
    gain_window: int = 60
    """Gradient sampling ends when the loss decreases by under 10% in this many queries. 0 disables it."""

    def __post_init__(self) -> None:
        task = self.task
        self.stride = (8 if task.targeted else 4) if self.stride is None else self.stride
        self.patience = (40 if task.targeted else 6) if self.patience is None else self.patience
        require_parameter(self.stride >= 1 and self.patience >= 1, "stride and patience must be at least 1")
        require_parameter(self.gain_window >= 0, "gain_window must be at least 0")
        self._samples_gradients = bool(
            self.gain_window
            and self.steer
            and task.has_scores
            and not (task.targeted or is_small_image(task.shape))
        )
        self._ensemble = self.register_prior("surrogates", Ensemble(task, "guided"))
        score_attack = Thompson if is_small_image(task.shape) else Mosaic
        self._next_attack: Attack = score_attack(task, opening=1) if task.has_scores else Rays(task)
        self.derived_settings["then"] = self._next_attack.get_settings()
        self._texture = create_initial_perturbation(task)

    @property
    def label_only(self) -> bool:
        return self._next_attack.label_only

    def get_settings(self) -> dict[str, Any]:
        """Omit `gain_window` where it has no effect, so that it cannot prevent a resume."""
        return {
            name: value
            for name, value in super().get_settings().items()
            if name != "gain_window" or self._samples_gradients
        }

    def create_steps(self, slots: SlotPool) -> list[Step]:
        return create_generator_steps(
            slots, self._run_search, create_next_steps=self._next_attack.create_steps
        )

    def _run_search(self, clean: Floats, reference_class: int, rng: np.random.Generator) -> Search:
        assert self.stride and self.patience
        best_perturbation, best_loss, runner_up = np.zeros_like(clean), np.inf, -1
        if self.steer and not self.task.targeted:
            best_perturbation = self._texture  # adversarial for most images, and needs no surrogate step
            best_loss, runner_up = yield best_perturbation
        descent = TransferDescent(self._ensemble, self.task, clean, reference_class, rng)
        member_count = len(self._ensemble.members)
        member_cycle, preferred_member, stall_count, previous_loss = (
            itertools.cycle(range(member_count)),
            0,
            0,
            np.inf,
        )
        # A decreasing descent loss does not count as a stall, even if the texture's loss is lower.
        descent_loss = np.inf if self._samples_gradients else best_loss
        while stall_count < self.patience:
            for step_index in range(self.stride):
                use_preferred = self.steer and self.task.has_scores and step_index % 2 == 1
                descent.take_step(
                    preferred_member if use_preferred else next(member_cycle), runner_up if self.steer else -1
                )
            perturbation = descent.perturbation
            loss, runner_up = yield perturbation
            preferred_member, previous_loss = (
                (preferred_member + (loss >= previous_loss)) % member_count,
                loss,
            )
            stall_count = 0 if loss < descent_loss else stall_count + 1
            descent_loss = min(descent_loss, loss)
            if loss <= best_loss:
                best_perturbation, best_loss = perturbation, loss
        if self._samples_gradients:
            return (
                yield from run_gradient_sampling(
                    self._ensemble, self.task, clean, reference_class, best_perturbation, best_loss,
                    self.gain_window, rng,
                )
            )  # fmt: skip
        return best_perturbation, best_loss
