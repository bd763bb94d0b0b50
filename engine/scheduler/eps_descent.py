"""`--eps min`: after each verified success, the search continues one grey level below its distance."""

import json
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from fissure.engine.attacks.base import Attack
from fissure.engine.attacks.slots import SlotPool
from fissure.engine.device.cpu import Step
from fissure.engine.kernels.buffers import SLOT_STATE
from fissure.engine.kernels.eps_descent import DESCENT_STATE, clip_proposal, forward_loss
from fissure.engine.scheduler.requests import AttackRequest, VerifiedSuccess


def create_descent_steps(attack: Attack, slots: SlotPool) -> list[Step]:
    """Return the steps of `attack`, with perturbations clipped to `slots.radii`."""
    if attack.label_only:  # a label-only attack has its own radius search, which reads `slots.radii`
        return attack.create_steps(slots)
    buffers, inner_slot_states = slots.buffers, slots.allocate(SLOT_STATE)
    states, proposals = slots.allocate(DESCENT_STATE), slots.allocate(np.float32, attack.task.shape)
    inner_slots = slots.create_view(inner_slot_states)
    inner_slots.buffers = inner_slots.buffers._replace(candidate=proposals)
    return [
        slots.bind(forward_loss, buffers, inner_slot_states, states, slots.radii),
        *attack.create_steps(inner_slots),
        slots.bind(clip_proposal, buffers, proposals, slots.radii),
    ]


@dataclass(frozen=True)
class BestSuccessState:
    """Includes each slot's best success in its checkpoint, as a line of JSON followed by the file."""

    requests: Mapping[int, AttackRequest]
    """The active requests, keyed by slot index."""

    def save_slot(self, slot: int) -> np.ndarray:
        best_success = self.requests[slot].best_success
        return np.frombuffer(
            json.dumps(best_success[1:]).encode() + b"\n" + best_success.file if best_success else b"",
            np.uint8,
        )

    def restore_slot(self, slot: int, state: np.ndarray, /) -> None:
        if state.size:
            fields, _, encoded_image = state.tobytes().partition(b"\n")
            self.requests[slot].shrink_radius(VerifiedSuccess(encoded_image, *json.loads(fields)))
