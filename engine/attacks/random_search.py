"""The loop shared by the random-search attacks."""

from collections.abc import Callable

import numpy as np

from fissure.engine.attacks.patterns import upload_patterns
from fissure.engine.attacks.slots import SlotPool
from fissure.engine.core.arrays import Array
from fissure.engine.device.cpu import Step
from fissure.engine.kernels.windows import (
    WINDOW,
    Patterns,
    accept_window,
    commit_or_revert_window,
    paste_window,
)
from fissure.engine.textures import Tile


def create_random_search_steps(
    slots: SlotPool, tiles: list[Tile], create_proposal_steps: Callable[[Array, Patterns, Array], list[Step]]
) -> list[Step]:
    """Return steps that start from stripes, paste a window of signs, and accept it if the loss decreases.

    `create_proposal_steps(windows, patterns, best_images)` returns the steps that select the next windows.
    """
    buffers = slots.buffers
    windows, best_images = slots.allocate(WINDOW), slots.allocate(np.float32, buffers.clean.shape[1:])
    patterns = upload_patterns(slots.device, tiles)
    return [
        slots.bind(accept_window, buffers, windows),
        slots.bind(commit_or_revert_window, buffers, best_images, windows),
        *create_proposal_steps(windows, patterns, best_images),
        slots.bind(paste_window, buffers, windows, patterns),
    ]
