"""Square Attack (Andriushchenko et al. 2020). L-infinity; needs scores.

Differences from the paper: a square may touch the lower and right edges, and its side is capped by the
image's shorter side.
"""

import itertools
from dataclasses import dataclass

import numpy as np

from fissure.engine.attacks.base import Attack, require_parameter
from fissure.engine.attacks.random_search import create_random_search_steps
from fissure.engine.attacks.slots import SlotPool
from fissure.engine.core.arrays import Array
from fissure.engine.device.cpu import Step
from fissure.engine.kernels.buffers import RUNNING, SlotBuffers
from fissure.engine.kernels.philox import PROPOSAL, draw_index, draw_words
from fissure.engine.kernels.registry import (
    Lane,
    cooperative_kernel,
    is_first_lane,
    reduce_any,
    synchronize_lanes,
)
from fissure.engine.kernels.windows import Patterns, is_changed_by_paste
from fissure.engine.textures import is_small_image

# Iterations at which the square's area is halved, for a budget of 10,000.
HALVING_ITERATIONS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)
_MAX_DRAW_ATTEMPTS = 32


@dataclass
class Square(Attack):
    supports_min_eps = True

    p_init: float | None = None
    """Initial area fraction of a square. Default: 0.8 for small images, else 0.05 (0.01 with a target)."""
    rescale: bool = True
    """Scale the schedule to the budget. AutoAttack's variant is `rescale=false` with `p_init=0.8`."""

    def __post_init__(self) -> None:
        if self.p_init is None:
            self.p_init = 0.8 if is_small_image(self.task.shape) else 0.01 if self.task.targeted else 0.05
        require_parameter(0 < self.p_init <= 1, "p_init must be above 0 and at most 1")

    def create_steps(self, slots: SlotPool) -> list[Step]:
        channel_count = self.task.shape[0]
        colours = np.array(list(itertools.product((-1, 1), repeat=channel_count)), np.int8)
        schedule = slots.device.upload(self._create_schedule())
        return create_random_search_steps(
            slots,
            list(colours.reshape(-1, channel_count, 1, 1)),
            lambda windows, patterns, _: [
                slots.bind(propose_square, slots.buffers, windows, patterns, schedule)
            ],
        )

    def _create_schedule(self) -> np.ndarray:
        """Return one row of (first iteration, square side) per stage."""
        _, height, width = self.task.shape
        schedule_length = self.task.budget if self.rescale else 10_000
        start_iterations = [
            0,
            *(-(-(iteration + 1) * schedule_length // 10_000) for iteration in HALVING_ITERATIONS),
        ]
        square_areas = (self.p_init or 0) * height * width / 2.0 ** np.arange(len(start_iterations))
        square_sides = np.sqrt(square_areas).round().clip(1, max(min(height, width) - 1, 1))
        return np.column_stack([start_iterations, square_sides]).astype(np.int32)


@cooperative_kernel
def propose_square(
    slot: int, lane: Lane, buffers: SlotBuffers, windows: Array, colours: Patterns, schedule: Array
) -> None:
    slot_state, window = buffers.slot_states[slot], windows[slot]
    if slot_state["state"] != RUNNING:
        return
    square_side = np.int32(0)  # query 0 is the stripe initialisation, with no square
    for stage in range(len(schedule)):
        if slot_state["queries"] > schedule[stage, 0]:
            square_side = schedule[stage, 1]
    if is_first_lane(lane):
        top_word, left_word, _, _ = draw_words(slot_state, PROPOSAL, slot_state["queries"], 0)
        window["top"] = draw_index(top_word, buffers.clean.shape[2] - square_side + 1)
        window["left"] = draw_index(left_word, buffers.clean.shape[3] - square_side + 1)
        window["height"] = window["width"] = square_side
        window["sign"] = np.float32(1)
    for attempt in range(_MAX_DRAW_ATTEMPTS):
        if is_first_lane(lane):
            window["pattern"] = draw_index(
                draw_words(slot_state, PROPOSAL, slot_state["queries"], attempt)[2], len(colours.sizes)
            )
        synchronize_lanes()
        if reduce_any(square_side == 0 or is_changed_by_paste(slot, lane, buffers, window, colours)):
            return
