"""The coarse search, for a model whose input is so large that it probably downscales it.

Textures are effective at the scale of the network's input, and downscaling removes finer ones. An attack
therefore also runs on the image at a typical such scale, and its perturbations are upsampled.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fissure.engine.attacks.base import Attack
from fissure.engine.attacks.context import AttackContext
from fissure.engine.attacks.l2_projection import L2Projection
from fissure.engine.attacks.resizing import compute_cell_indices, sum_pool
from fissure.engine.attacks.slots import SlotPool
from fissure.engine.core.arrays import Array, Floats, Integers
from fissure.engine.device.cpu import Step
from fissure.engine.kernels.buffers import SLOT_STATE
from fissure.engine.kernels.coarse_search import SCALE_STATE, choose_scale, upsample_candidate
from fissure.engine.threat.norms import L2, to_eight_bit

COARSE_SIDE = 256
"""The shorter side of the downscaled image. Most classifiers resize to about this."""
MIN_PIXEL_COUNT = 640 * 480
_MIN_SCALE_FACTOR = 1.5


def create_coarse_context(task: AttackContext) -> AttackContext | None:
    """Return `task` at the coarse size, or None if its input is not large."""
    channel_count, height, width = task.shape
    scale_factor = min(height, width) / COARSE_SIDE
    if height * width < MIN_PIXEL_COUNT or scale_factor < _MIN_SCALE_FACTOR:
        return None
    shape = channel_count, round(height / scale_factor), round(width / scale_factor)
    eps_factor = math.sqrt(math.prod(shape) / math.prod(task.shape)) if task.norm == L2 else 1
    return replace(task, shape=shape, eps=task.eps * eps_factor)


@dataclass
class CoarseSearch(Attack):
    """Delegates traits and settings to `coarse`. `fine` handles models that do not downscale the input."""

    coarse: Attack
    fine: Attack

    def __post_init__(self) -> None:
        for trait in Attack.__annotations__.keys() - {"task"}:
            setattr(self, trait, getattr(self.coarse, trait))

    @property
    def label_only(self) -> bool:
        return self.coarse.label_only

    def get_settings(self) -> dict[str, Any]:
        return self.coarse.get_settings()

    def create_initial_state(self, images: Floats, reference_classes: Integers) -> list[np.ndarray]:
        shape = self.coarse.task.shape
        cell_sizes = sum_pool(np.ones_like(images[0, :1]), shape)
        coarse_images = np.stack([sum_pool(image, shape) / cell_sizes for image in images])
        return [to_eight_bit(coarse_images) if self.task.eight_bit else coarse_images]

    def create_steps(self, slots: SlotPool) -> list[Step]:
        coarse_clean = slots.allocate(np.float32, self.coarse.task.shape, from_start=True)
        views = [
            self._create_view(slots, self.coarse.task, coarse_clean),
            self._create_view(slots, self.fine.task, slots.buffers.clean),
        ]
        inner_states = (view.buffers.slot_states for view in views)
        steps = [
            slots.bind(choose_scale, slots.buffers.slot_states, *inner_states, slots.allocate(SCALE_STATE))
        ]
        # The cells differ in size, so upsampling changes the L2 norm slightly.
        projection = L2Projection(slots, fills_ball=False) if self.task.norm == L2 else None
        buffers = (projection.view if projection else slots).buffers
        for attack, view in zip((self.coarse, self.fine), views, strict=True):
            cell_indices = map(compute_cell_indices, self.task.shape[1:], attack.task.shape[1:], strict=True)
            steps += attack.create_steps(view)
            steps.append(
                slots.bind(upsample_candidate, buffers, view.buffers, *map(slots.device.upload, cell_indices))
            )
        return [*steps, projection.step] if projection else steps

    def _create_view(self, slots: SlotPool, task: AttackContext, clean: Array) -> SlotPool:
        view = slots.create_view(slots.allocate(SLOT_STATE))
        view.buffers = view.buffers._replace(
            clean=clean,
            candidate=slots.allocate(np.float32, task.shape),
            is_probe=slots.allocate(np.int32),
            eps=np.float32(task.eps),
        )
        if task.eps != self.task.eps:
            view.radii = slots.device.upload(np.full(slots.count, task.eps, np.float32))
        return view
