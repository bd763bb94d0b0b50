"""Label-only Mosaic. L-infinity. Its loss is the radius at which a proposal's signs are adversarial."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fissure.engine.attacks.base import Attack
from fissure.engine.attacks.mosaic import Mosaic
from fissure.engine.attacks.slots import SlotPool
from fissure.engine.device.cpu import Step
from fissure.engine.kernels.buffers import SLOT_STATE
from fissure.engine.kernels.dither import create_dither
from fissure.engine.kernels.radius_search import RADIUS_STATE, choose_radius, scale_proposal


@dataclass
class MosaicLabel(Attack):
    prior_kind = "textures"
    supports_min_eps = True

    def __post_init__(self) -> None:
        self._mosaic = Mosaic(self.task)

    @property
    def label_only(self) -> bool:
        return True

    def get_settings(self) -> dict[str, Any]:
        return self._mosaic.get_settings()

    def create_steps(self, slots: SlotPool) -> list[Step]:
        buffers, shape = slots.buffers, self.task.shape
        inner_slot_states, states = slots.allocate(SLOT_STATE), slots.allocate(RADIUS_STATE)
        proposals, dither = slots.allocate(np.float32, shape), slots.device.upload(create_dither(shape))
        inner_slots = slots.create_view(inner_slot_states)
        inner_slots.buffers = inner_slots.buffers._replace(candidate=proposals)
        return [
            slots.bind(choose_radius, buffers, inner_slot_states, states, slots.radii, self._mosaic.opening),
            *self._mosaic.create_steps(inner_slots),
            slots.bind(scale_proposal, buffers, proposals, states, dither),
        ]
