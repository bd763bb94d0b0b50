"""The last step of every L2 attack: an unrounded proposal becomes a valid image within eps."""

import math

import numpy as np

from fissure.engine.attacks.generators import SearchFactory, create_generator_steps
from fissure.engine.attacks.slots import SlotPool
from fissure.engine.core.arrays import Floats
from fissure.engine.device.cpu import Step
from fissure.engine.kernels.dither import create_dither
from fissure.engine.kernels.l2_projection import MAX_LANE_COUNT, ProjectionBuffers, project_proposal

_FLOAT_LEVEL_COUNT = 2**18  # the resolution of a perturbation with --pixels float
_DITHER_RANGE = 0.25  # in levels. Rounding to nearest minimises the norm of the rounding error.


class L2Projection:
    """An attack writes proposals to `view`; `step` projects them into the victim's input buffer."""

    def __init__(self, slots: SlotPool, fills_ball: bool = True) -> None:
        """With `fills_ball`, a shorter perturbation is extended to eps, and a probe to its radius."""
        buffers, device, shape = slots.buffers, slots.device, slots.buffers.clean.shape[1:]
        self.view = slots.create_view(buffers.slot_states)
        self.view.buffers = buffers._replace(candidate=slots.allocate(np.float32, shape), eight_bit=False)
        self.scales = slots.allocate(np.float32)
        self.probe_radii = (
            slots.allocate(np.float32)
            if fills_ball
            else device.upload(np.full(slots.count, np.inf, np.float32))
        )
        projection = ProjectionBuffers(
            proposals=self.view.buffers.candidate,
            radii=slots.radii,
            probe_radii=self.probe_radii,
            scales=self.scales,
            partial_sums=device.zeros((slots.count, MAX_LANE_COUNT), np.int64),
            dither=device.upload((create_dither(shape) - 0.5) * _DITHER_RANGE + 0.5),
            level_count=np.float32(255 if buffers.eight_bit else _FLOAT_LEVEL_COUNT),
            max_scale=np.float32(math.inf if fills_ball else 1),
        )
        self.step = slots.bind(project_proposal, buffers, projection)


def create_l2_generator_steps(
    slots: SlotPool, create_search: SearchFactory, fills_ball: bool = True
) -> list[Step]:
    projection = L2Projection(slots, fills_ball)
    return [*create_generator_steps(projection.view, create_search), projection.step]


def scale_to_norm(vector: Floats, norm: float) -> Floats:
    """Return zeros if `vector` is zero or not finite."""
    current_norm = float(np.linalg.norm(vector))
    return vector * np.float32(norm / current_norm) if 0 < current_norm < math.inf else np.zeros_like(vector)
