"""Adapter for attacks that are implemented as one Python generator per image."""

import array
import itertools
from abc import abstractmethod
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fissure.engine.attacks.base import Attack
from fissure.engine.attacks.slots import SlotPool
from fissure.engine.core.arrays import Array, Floats
from fissure.engine.core.errors import InputError
from fissure.engine.device.cpu import Step
from fissure.engine.kernels.buffers import EMPTY, RUNNING, SLOT_STATE, SlotBuffers, write_candidate_row
from fissure.engine.kernels.registry import (
    Lane,
    create_record_dtype,
    is_first_lane,
    pixel_kernel,
    slot_kernel,
)

_DELEGATED_ID = -1  # search_id of a slot that the next attack controls
# Slots are reordered, so each stores the ID of its search.
_SEARCH_HANDLE = create_record_dtype(search_id=np.int64, is_probe=np.int64)


class QueryResult(NamedTuple):
    loss: float
    runner_up: int
    """The highest-scoring class other than the reference class, or -1 with label-only feedback."""


class Probe(NamedTuple):
    """A perturbation that may exceed eps. It counts as a query, but cannot be a success."""

    change: Floats


type Search = Generator[Floats | Probe, QueryResult, tuple[Floats, float]]
"""Yields perturbations and receives their results. It may return its best perturbation and its loss."""
type SearchFactory = Callable[[Floats, int, np.random.Generator], Search]


@dataclass
class PerImage(Attack):
    @abstractmethod
    def search(self, clean: Floats, reference_class: int, rng: np.random.Generator) -> Search:
        """`reference_class` is the label, or the target class. All random draws must come from `rng`."""

    def create_steps(self, slots: SlotPool) -> list[Step]:
        return create_generator_steps(slots, self.search)


def create_generator_steps(
    slots: SlotPool,
    create_search: SearchFactory,
    create_next_steps: Callable[[SlotPool], list[Step]] | None = None,
) -> list[Step]:
    """Run one generator per image. When it returns, the steps from `create_next_steps` run instead."""
    runner = _GeneratorRunner(slots, create_search, has_next_attack=create_next_steps is not None)
    buffers, handles, next_slot_states = slots.buffers, runner.handles, runner.next_slot_states
    steps = [
        runner.advance_searches,
        slots.bind(apply_generator_perturbation, buffers, runner.perturbations, handles),
    ]
    if create_next_steps:
        steps += [
            slots.bind(update_next_slot_state, buffers, next_slot_states, handles),
            *create_next_steps(slots.create_view(next_slot_states)),
        ]
    return steps


class _GeneratorRunner:
    """Generators are not serialisable, so their query results are saved and replayed on resume."""

    def __init__(self, slots: SlotPool, create_search: SearchFactory, has_next_attack: bool) -> None:
        self._buffers, self._device, self._create_search, self._has_next_attack = (
            slots.buffers,
            slots.device,
            create_search,
            has_next_attack,
        )
        self.perturbations = slots.allocate(np.float32, slots.buffers.clean.shape[1:])
        self.handles, self.next_slot_states = slots.allocate(_SEARCH_HANDLE), slots.allocate(SLOT_STATE)
        self._search_ids = itertools.count(1)
        self._searches: dict[int, Search] = {}
        self._histories: dict[int, array.array[float]] = {}
        slots.register_host_state(self)

    def advance_searches(self, row_count: int) -> None:
        device = self._device
        slot_states, handles, next_states = map(
            device.read, (self._buffers.slot_states, self.handles, self.next_slot_states)
        )
        for finished_id in self._histories.keys() - set(
            handles["search_id"][slot_states["state"] != EMPTY].tolist()
        ):
            del self._histories[finished_id]
            self._searches.pop(finished_id, None)
        updated_slots, perturbations = [], []
        for slot in np.flatnonzero(slot_states["state"][:row_count] == RUNNING).tolist():
            slot_state, handle = slot_states[slot], handles[slot]
            if slot_state["queries"] == 0:
                handle["search_id"], next_states[slot] = self._register_history(array.array("f")), 0
            elif next_states[slot]["queries"]:
                handle["search_id"] = _DELEGATED_ID
                continue
            try:
                perturbation = self._advance_search(slot, slot_state, int(handle["search_id"]))
            except StopIteration as stop:
                if not self._has_next_attack:
                    raise InputError(
                        "The attack's search() returned. It must yield perturbations until it is closed."
                    ) from None
                perturbation, next_states["loss"][slot] = stop.value
                next_states["queries"][slot] = 1
            handle["is_probe"] = isinstance(perturbation, Probe)
            updated_slots.append(slot)
            perturbations.append(perturbation.change if isinstance(perturbation, Probe) else perturbation)
        if updated_slots:
            device.write_rows(self.perturbations, updated_slots, perturbations)
        device.write(self.handles, handles)
        device.write(self.next_slot_states, next_states)

    def _register_history(self, history: array.array[float]) -> int:
        search_id = next(self._search_ids)
        self._histories[search_id] = history
        return search_id

    def _advance_search(self, slot: int, slot_state: np.void, search_id: int) -> Floats | Probe:
        history, search = self._histories[search_id], self._searches.get(search_id)
        if search is None:
            rng = np.random.Generator(np.random.Philox(key=int(slot_state["key"])))
            clean = self._device.read(self._buffers.clean, [slot])[0]
            search = self._searches[search_id] = self._create_search(
                clean, int(slot_state["reference_class"]), rng
            )
            first_perturbation = next(search)
            if slot_state["queries"] == 0:
                return first_perturbation
            for loss, runner_up in zip(history[::2], history[1::2], strict=True):
                search.send(QueryResult(loss, int(runner_up)))
        result = QueryResult(float(slot_state["loss"]), int(slot_state["runner_up"]))
        history.extend(result)
        return search.send(result)

    def save_slot(self, slot: int) -> np.ndarray:
        search_id = int(self._device.read(self.handles, [slot])[0]["search_id"])
        return np.array(self._histories.get(search_id, ()), np.float32)

    def restore_slot(self, slot: int, history: np.ndarray) -> None:
        handle = self._device.read(self.handles, [slot])
        if handle[0]["search_id"] != _DELEGATED_ID:
            handle[0]["search_id"] = self._register_history(array.array("f", history.tolist()))
            self._device.write_rows(self.handles, [slot], handle)


@pixel_kernel
def apply_generator_perturbation(
    slot: int, lane: Lane, buffers: SlotBuffers, perturbations: Array, handles: Array
) -> None:
    if buffers.slot_states[slot]["state"] != RUNNING or handles[slot]["search_id"] == _DELEGATED_ID:
        return
    is_probe = handles[slot]["is_probe"] != 0
    if is_first_lane(lane):
        buffers.is_probe[slot] = is_probe
    for channel in range(perturbations.shape[1]):
        for y in range(lane.row, perturbations.shape[2], lane.row_stride):
            row_values = perturbations[slot, channel, y]
            write_candidate_row(slot, lane, buffers, channel, y, row_values, np.float32(1), is_probe)


@slot_kernel
def update_next_slot_state(slot: int, buffers: SlotBuffers, next_slot_states: Array, handles: Array) -> None:
    """Maintain the next attack's slot state, in which the generator's result is the first query."""
    slot_state, next_state = buffers.slot_states[slot], next_slot_states[slot]
    next_state["state"] = slot_state["state"] if next_state["queries"] else EMPTY
    next_state["key"], next_state["reference_class"] = slot_state["key"], slot_state["reference_class"]
    if slot_state["state"] == RUNNING and handles[slot]["search_id"] == _DELEGATED_ID:
        next_state["queries"] += 1
        next_state["loss"] = slot_state["loss"]
