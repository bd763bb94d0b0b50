"""Square Attack for the L2 norm (Andriushchenko et al. 2020). It needs scores.

Each step moves the perturbation's mass from one window to another. Unlike the paper's, each query is rounded
to 8 bits and rescaled to stay within eps, while the search continues from the unrounded perturbation.
"""

import bisect
import functools
import itertools
import math
from dataclasses import dataclass

import numpy as np

from fissure.engine.attacks.base import require_parameter
from fissure.engine.attacks.generators import PerImage, Search
from fissure.engine.attacks.l2_projection import create_l2_generator_steps, scale_to_norm
from fissure.engine.attacks.slots import SlotPool
from fissure.engine.attacks.square import HALVING_ITERATIONS
from fissure.engine.core.arrays import Floats
from fissure.engine.device.cpu import Step
from fissure.engine.textures import is_small_image

_GRID_SIDE = 5
_MIN_NORM = 1e-10


@dataclass
class SquareL2(PerImage):
    p_init: float | None = None
    """Initial area fraction of a window. Default: 0.8 for small images, else 0.1."""
    rescale: bool = True
    """Scale the schedule to the budget."""

    def __post_init__(self) -> None:
        if self.p_init is None:
            self.p_init = 0.8 if is_small_image(self.task.shape) else 0.1
        require_parameter(0 < self.p_init <= 1, "p_init must be above 0 and at most 1")

    def create_steps(self, slots: SlotPool) -> list[Step]:
        return create_l2_generator_steps(slots, self.search)

    def search(self, clean: Floats, reference_class: int, rng: np.random.Generator) -> Search:
        eps, best_perturbation, best_loss = self.task.eps, np.zeros_like(clean), math.inf
        proposal, step_counter = _tile_dipoles(clean.shape, rng), itertools.count(1)
        while True:
            proposal = scale_to_norm(proposal, eps)
            loss, _ = yield proposal
            if loss < best_loss:
                best_perturbation, best_loss = proposal.clip(-clean, 1 - clean), loss
            proposal = _move_mass(best_perturbation, self._compute_window_side(next(step_counter)), eps, rng)

    def _compute_window_side(self, step: int) -> int:
        _, height, width = self.task.shape
        iteration = step * 10_000 // self.task.budget if self.rescale else step
        area = (self.p_init or 0) * height * width / 2 ** bisect.bisect_left(HALVING_ITERATIONS, iteration)
        return min(max(round(math.sqrt(area)), 3) | 1, height, width)


def _create_bump(height: int, width: int) -> Floats:
    """Return a unit-norm array of concentric rectangles whose values increase towards the centre."""
    rings = np.maximum.outer(*(np.abs(np.arange(side) - side // 2) for side in (height, width)))
    values = np.cumsum(1 / np.arange(max(height, width) // 2 + 1, 0, -1) ** 2)[::-1][rings]
    return np.asarray(values / max(float(np.linalg.norm(values)), _MIN_NORM), np.float32)


@functools.cache
def _create_dipole(side: int) -> Floats:
    dipole = np.vstack([_create_bump(side // 2, side), -_create_bump(side - side // 2, side)])
    return np.asarray(dipole / np.linalg.norm(dipole))


def _draw_dipole(channel_count: int, side: int, rng: np.random.Generator) -> Floats:
    """Return a `side` x `side` dipole with a random orientation and a random sign per channel."""
    is_transposed, *signs = rng.integers(2, size=channel_count + 1)
    dipole = _create_dipole(side)
    return np.multiply.outer(2 * np.array(signs, np.float32) - 1, dipole.T if is_transposed else dipole)


def _tile_dipoles(shape: tuple[int, ...], rng: np.random.Generator) -> Floats:
    channel_count, height, width = shape
    side, perturbation = max(min(height, width) // _GRID_SIDE, 1), np.zeros(shape, np.float32)
    start_offsets = (range(length % side // 2, length - side + 1, side) for length in (height, width))
    for top, left in itertools.product(*start_offsets):
        perturbation[:, top : top + side, left : left + side] = _draw_dipole(channel_count, side, rng)
    return perturbation


def _move_mass(best_perturbation: Floats, side: int, eps: float, rng: np.random.Generator) -> Floats:
    """Zero two windows, and write a dipole to the first with their squared norm plus the unused norm."""
    channel_count, height, width = best_perturbation.shape
    corners = rng.integers([height - side + 1, width - side + 1], size=(2, 2))
    destination, source = (np.s_[:, top : top + side, left : left + side] for top, left in corners)
    proposal, energies = (
        best_perturbation.copy(),
        max(eps**2 - float(np.vdot(best_perturbation, best_perturbation)), 0) / channel_count,
    )
    for window in (destination, source):
        energies = energies + np.square(proposal[window]).sum(axis=(1, 2), keepdims=True)
        proposal[window] = 0
    pattern = _draw_dipole(channel_count, side, rng) + _normalise_channels(best_perturbation[destination])
    proposal[destination] = _normalise_channels(pattern) * np.sqrt(energies)
    return proposal


def _normalise_channels(window: Floats) -> Floats:
    return np.asarray(window / (np.sqrt(np.square(window).sum(axis=(1, 2), keepdims=True)) + _MIN_NORM))
