"""Random search along surrogate gradients of randomly weighted logits. The victim selects each step's sign.

A descent on the surrogates' own margin ends where they disagree with the victim. Random weights keep
producing new directions to which the surrogates' features, and therefore probably the victim's, respond.
"""

import itertools
import math
from collections import deque

import numpy as np

from fissure.engine.attacks.context import AttackContext
from fissure.engine.attacks.generators import Search
from fissure.engine.attacks.surrogates import Ensemble, Margin
from fissure.engine.attacks.transfer import sample_crop
from fissure.engine.core.arrays import Floats

_INITIAL_SCALE = 0.6
"""The search starts inside the eps-ball, since clipping at a vertex discards the useful half of a step."""
_STEP_SIZE = 0.3  # root mean square, in units of eps
_MARGIN_WEIGHT = 0.3  # relative to the random weights
_CROP_SCALE_RANGE = 0.8, 1.3
_MIN_RELATIVE_GAIN = 0.1


def run_gradient_sampling(
    ensemble: Ensemble, task: AttackContext, clean: Floats, reference_class: int, best_perturbation: Floats,
    best_loss: float, gain_window: int, rng: np.random.Generator,
) -> Search:  # fmt: skip
    """Return when the relative loss reduction over `gain_window` queries is below `_MIN_RELATIVE_GAIN`."""
    eps, margin = np.float32(task.eps), Margin(ensemble, clean, reference_class)
    # `latent` is not clipped, so a pixel with many accepted steps of equal sign rarely flips.
    latent = best_perturbation * (_INITIAL_SCALE / eps)
    perturbation = latent * eps
    loss, runner_up = yield perturbation
    recent_losses = deque([loss], maxlen=gain_window + 1)
    for member_index, member in itertools.cycle(enumerate(ensemble.members)):
        if loss < best_loss:
            best_perturbation, best_loss = perturbation, loss
        if len(recent_losses) > gain_window and not recent_losses[0] - loss > _MIN_RELATIVE_GAIN * abs(loss):
            break
        gradient = member.sample_gradient(
            (clean + perturbation).clip(0, 1), margin.compute_weights(member_index, runner_up),
            _MARGIN_WEIGHT, sample_crop(rng, _CROP_SCALE_RANGE), rng,
        )  # fmt: skip
        # The square root equalises the per-pixel magnitudes, which is optimal near an L-infinity bound.
        mean_magnitude = float(np.abs(gradient).mean())
        if not 0 < mean_magnitude < math.inf:
            break
        step = np.copysign(np.sqrt(np.abs(gradient) / mean_magnitude), gradient) * np.float32(_STEP_SIZE)
        for candidate_latent in (latent - step, latent + step):
            candidate = candidate_latent.clip(-1, 1) * eps
            result = yield candidate
            if is_accepted := result.loss < loss:
                latent, perturbation, (loss, runner_up) = candidate_latent, candidate, result
            recent_losses.append(loss)
            if is_accepted:
                break
    return best_perturbation, best_loss
