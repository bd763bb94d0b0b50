"""One worker's loop: assign images to free slots, query the victim, and collect finished searches.

Only the worker holds the victim and writes the slot states. An attack only proposes candidates.
"""

import math
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from itertools import batched
from typing import Any, Protocol

import numpy as np

from fissure.engine.attacks.slots import SlotPool
from fissure.engine.core.errors import ServerError
from fissure.engine.data import image_codec
from fissure.engine.device.network import BoundNetwork
from fissure.engine.kernels.buffers import (
    BUDGET_EXHAUSTED,
    EMPTY,
    INVALID_OUTPUT,
    PENDING_RETRY,
    PENDING_VERIFICATION,
    RUNNING,
)
from fissure.engine.kernels.slot_update import update_slot_state
from fissure.engine.kernels.top_k import select_top_scores
from fissure.engine.results.result import ERROR
from fissure.engine.scheduler.batching import BatchPolicy, WorkerCounts
from fissure.engine.scheduler.eps_descent import BestSuccessState, create_descent_steps
from fissure.engine.scheduler.float16 import Float16Switch
from fissure.engine.scheduler.requests import INVALID_OUTPUT_MESSAGE, AttackRequest, RequestProcessor
from fissure.engine.scheduler.verification import SuccessCandidate, verify_candidates


class SchedulerContext(Protocol):
    """The state that a scheduler's workers share."""

    stopped: bool
    background_executor: Executor


class Worker:
    def __init__(self, processor: RequestProcessor, slot_count: int, pipeline_executor: Executor) -> None:
        self._pipeline_executor = pipeline_executor
        self.counts = WorkerCounts()
        self.step_seconds = 0.0
        self._processor, self._victim, self._device = processor, processor.victim, processor.victim.device
        self._checkpoints = processor.resources.checkpoints
        config, attack = processor.config, processor.stage.attack
        self._group_size = attack.group_size
        self._slots = slots = SlotPool(self._device, slot_count, config.context)
        self._buffers = buffers = slots.buffers
        self._perturbs_source, self._model_input = config.pipeline.perturbs_source, buffers.candidate
        if self._perturbs_source:
            self._model_input = self._device.zeros(buffers.candidate.shape, np.float32)
        self.inference, scores = self._victim.bind(self._model_input, buffers.slot_states)
        self._active_requests: dict[int, AttackRequest] = {}
        self._minimises_eps = config.context.minimises_eps
        if self._minimises_eps:
            slots.register_host_state(BestSuccessState(self._active_requests))
        self._attack_steps = (
            create_descent_steps(attack, slots) if self._minimises_eps else attack.create_steps(slots)
        )
        spec, visible_scores, self._update_steps = config.create_output_spec(processor.stage), scores, []
        if criterion := config.criterion:
            references = slots.allocate(np.float32, (criterion.width,), from_start=True)
            visible_scores = self._device.zeros((slot_count, 1), np.float32)
            self._update_steps.append(
                criterion.bind_kernel(self._device, buffers, scores, references, visible_scores)
            )
        elif spec.truncates_scores:
            visible_scores = self._device.zeros((slot_count, 2 * spec.top_k), np.float32)
            self._update_steps.append(slots.bind(select_top_scores, scores, visible_scores))
        self._update_steps.append(slots.bind(update_slot_state, buffers, visible_scores, spec))

        self._states = self._device.read(buffers.slot_states)
        """The host's copy of the slot states. It is written back after the host has changed it."""
        self._compacted_row_count = self._slot_queries = 0
        """The row count of the last compaction (0 after a change), and the slots' total query count."""
        self._ready_requests: deque[AttackRequest] = deque()
        self._loading_futures: deque[Future[list[AttackRequest]]] = deque()
        self._pending_verifications: dict[int, tuple[Future[None], SuccessCandidate]] = {}
        self._is_queue_empty = self._has_pending_retry = False
        self._policy = BatchPolicy(self._victim, slot_count, lockstep=bool(self._group_size))
        self._float16 = None
        # A group cannot be partially restarted, and float16 cannot represent a float pixel's perturbation.
        # Float16Switch bounds the error relative to a classifier's top score, so `criterion` must be None.
        is_eligible = config.run.eight_bit and not (config.repeat_count or self._group_size or criterion)
        if (
            is_eligible
            and not (self._perturbs_source or self._minimises_eps)
            and isinstance(self.inference, BoundNetwork)
        ):
            self._float16 = Float16Switch(self._victim, self.inference, buffers.candidate, scores)

    def warm_up(self) -> None:
        """On an accelerator, plan and allocate for every batch size before any image is dequeued."""
        for row_count in reversed(self._policy.batch_sizes) if self._device.uses_fixed_batch_sizes else ():
            self._victim.query_counter.add("preflight", self._run_step(row_count))
            self._device.read(self._buffers.slot_states)

    def run(self, scheduler: SchedulerContext, before_steps: Callable[[], None]) -> None:
        server_error = None
        try:
            self._refill_slots(scheduler)
            while not scheduler.stopped and (self._active_requests or self._loading_futures):
                if len(self._active_requests) > len(self._pending_verifications):
                    before_steps()
                    self._run_steps()
                else:
                    futures: list[Future[Any]] = [
                        future for future, _ in self._pending_verifications.values()
                    ]
                    wait([*futures, *list(self._loading_futures)[:1]], return_when=FIRST_COMPLETED)
                if self._collect_finished_slots(scheduler) or self._loading_futures:
                    self._refill_slots(scheduler)
        except ServerError as error:
            server_error = error
        finally:
            self._flush_query_counts()
        self._save_checkpoints()
        if server_error:
            raise server_error

    def _run_steps(self) -> None:
        """Run the steps until the next poll, and read the slot states."""
        running_count = len(self._active_requests) - len(self._pending_verifications)
        row_count = self._policy.choose_row_count(running_count, self.counts)
        finished_count = self.counts.finished + len(self._pending_verifications)
        step_count = self._policy.choose_step_count(row_count, self.step_seconds, self.counts, finished_count)
        if row_count != self._compacted_row_count:
            self._compact_slots(row_count)
            self._device.write(self._buffers.slot_states, self._states)
            self._compacted_row_count, self._slot_queries = row_count, int(self._states["queries"].sum())
        start_time = time.perf_counter()
        sent_count = sum(self._run_step(row_count) for _ in range(step_count))
        self._states = self._device.read(self._buffers.slot_states)
        elapsed_seconds = time.perf_counter() - start_time
        self.step_seconds = elapsed_seconds / step_count
        # Only the slot states on the device record which rows were running.
        query_count = int(self._states["queries"].sum()) - self._slot_queries
        self._slot_queries += query_count
        self.counts.queries += query_count
        self.counts.padding += sent_count - query_count
        if self._float16:
            self._check_float16(self._float16, row_count, elapsed_seconds)

    def _run_step(self, row_count: int) -> int:
        """Run one step on `row_count` rows. Return the number of rows sent to the model."""
        for step in self._attack_steps:
            step(row_count)
        if self._has_pending_retry:
            self._replace_state(PENDING_RETRY, RUNNING)
        if self._perturbs_source:
            self._write_model_inputs(row_count)
        try:
            sent_count = (self._float16.inference if self._float16 else self.inference)(row_count)
        except ServerError:
            self._replace_state(RUNNING, PENDING_RETRY)
            raise
        for step in self._update_steps:
            step(row_count)
        return sent_count

    def _write_model_inputs(self, row_count: int) -> None:
        """Pass the running slots' candidates through the input pipeline, which runs on the host."""
        states = self._device.read(self._buffers.slot_states)["state"][:row_count]
        if slots := np.flatnonzero(states == RUNNING).tolist():
            model_inputs = self._pipeline_executor.map(
                lambda slot, candidate: self._active_requests[slot].image.compute_model_input(candidate),
                slots,
                self._device.read(self._buffers.candidate, slots),
            )
            self._device.write_rows(self._model_input, slots, list(model_inputs))

    def _replace_state(self, old_state: int, new_state: int) -> None:
        self._states = self._device.read(self._buffers.slot_states)
        self._states["state"][self._states["state"] == old_state] = new_state
        self._device.write(self._buffers.slot_states, self._states)
        self._has_pending_retry = new_state == PENDING_RETRY

    def _check_float16(self, float16: Float16Switch, row_count: int, elapsed_seconds: float) -> None:
        """Accept a failed float16 search only if its scores match the float32 model's. Otherwise restart."""
        if not float16.is_active:
            float16.update(row_count, elapsed_seconds)
            return
        states = self._states
        is_last_query = (states["state"] == PENDING_VERIFICATION) & (states["queries"] >= states["budget"])
        ending_slots = np.flatnonzero((states["state"] >= BUDGET_EXHAUSTED) | is_last_query).tolist()
        ending_slots = [slot for slot in ending_slots if slot not in self._pending_verifications]
        if ending_slots and not float16.matches_float32_scores(ending_slots):
            float16.deactivate()
            self._wait_for_verification()
            self._load_slots(self._active_requests)  # every search without a verified success restarts

    def _collect_finished_slots(self, scheduler: SchedulerContext) -> bool:
        """Record failed searches, and verify success candidates. True if a slot may have become free."""
        states = self._states
        if states["state"].max() <= RUNNING:
            return False
        self._compacted_row_count = 0
        pending_slots = np.flatnonzero(states["state"] == PENDING_VERIFICATION).tolist()
        if new_slots := [slot for slot in pending_slots if slot not in self._pending_verifications]:
            self._start_verification(scheduler, new_slots)
        for slot in [slot for slot, (future, _) in self._pending_verifications.items() if future.done()]:
            self._apply_verification(slot)
        self._save_final_states(np.flatnonzero(states["state"] == BUDGET_EXHAUSTED).tolist())
        for slot in np.flatnonzero(states["state"] >= BUDGET_EXHAUSTED).tolist():
            state, fields, last_candidate = states[slot], {}, None
            if state["state"] == INVALID_OUTPUT:
                fields = {"status": ERROR, "detail": INVALID_OUTPUT_MESSAGE}
            else:
                last_candidate = self._encode_last_candidate(slot)
            self._processor.finish_request(
                self._active_requests[slot],
                last_candidate,
                int(state["queries"]),
                moves=int(state["moves"]),
                **fields,
            )
            self._release_slot(slot)
        return True

    def _save_final_states(self, slots: list[int]) -> None:
        """Save the final state of each failed search in `slots`.

        A run with a larger `budget` resumes each search from its saved state.
        """
        if slots and self._checkpoints.keeps_checkpoints and not (self._group_size or self._minimises_eps):
            for slot, state in zip(slots, self._slots.save_final_states(slots, self._states), strict=True):
                self._checkpoints.save_final_state(self._active_requests[slot].image_index, state)

    def _encode_last_candidate(self, slot: int) -> bytes | None:
        """Encode the last candidate of `slot`, for the fingerprint of a model that has no file."""
        if self._victim.runner.network or not self._checkpoints.keeps_checkpoints:
            return None
        return image_codec.encode_image(self._device.read(self._buffers.candidate, [slot])[0], True)

    def _start_verification(self, scheduler: SchedulerContext, slots: list[int]) -> None:
        images, states = self._device.read(self._buffers.candidate, slots), self._states[slots]
        slot_records = zip(slots, images, states["queries"].tolist(), states["moves"].tolist(), strict=True)
        candidates = [
            (slot, SuccessCandidate(self._active_requests[slot], *values)) for slot, *values in slot_records
        ]
        for chunk in batched(candidates, self._victim.verification_chunk_size, strict=False):
            arguments = self._processor, [candidate for _, candidate in chunk]
            future = scheduler.background_executor.submit(verify_candidates, *arguments)
            self._pending_verifications |= {slot: (future, candidate) for slot, candidate in chunk}

    def _apply_verification(self, slot: int) -> None:
        future, candidate = self._pending_verifications.pop(slot)
        future.result()
        state = self._states[slot]
        self.counts.queries += candidate.queries - int(state["queries"])
        state["queries"] = candidate.queries
        if candidate.is_recorded:
            self._release_slot(slot)
        elif candidate.has_invalid_output:
            state["state"] = INVALID_OUTPUT
        else:
            state["state"] = RUNNING if candidate.queries < state["budget"] else BUDGET_EXHAUSTED
            self._write_radii({slot: candidate.request})

    def _write_radii(self, requests: dict[int, AttackRequest]) -> None:
        if self._minimises_eps:
            radii = np.array([request.radius for request in requests.values()], np.float32)
            self._device.write_rows(self._slots.radii, list(requests), radii)

    def _wait_for_verification(self) -> None:
        wait([future for future, _ in self._pending_verifications.values()])
        for slot in [
            slot for slot, (future, _) in self._pending_verifications.items() if not future.exception()
        ]:
            self._apply_verification(slot)

    def _release_slot(self, slot: int) -> None:
        self.counts.recorded_queries += int(self._states["queries"][slot])
        self.counts.finished += 1
        self._states[slot] = 0
        del self._active_requests[slot]

    def _refill_slots(self, scheduler: SchedulerContext) -> None:
        self._prefetch_requests(scheduler)
        free_slots = np.flatnonzero(self._states["state"] == EMPTY).tolist()
        requests = {slot: self._ready_requests.popleft() for slot in free_slots[: len(self._ready_requests)]}
        self._active_requests |= requests
        self._load_slots(requests)
        for slot, request in requests.items():
            checkpoint = self._checkpoints.load_checkpoint(request.image_index)
            if (
                checkpoint
                and (state := self._slots.restore_slot(slot, checkpoint, request.rng_key)) is not None
            ):
                self._states[slot] = state
                self._states["budget"][slot] = request.budget
                # A search that stopped early, with queries left in its budget, is not resumed.
                if (
                    state["state"] == BUDGET_EXHAUSTED
                    and state["budget"] <= state["queries"] < request.budget
                ):
                    self._states["state"][slot] = RUNNING
                self._has_pending_retry |= state["state"] == PENDING_RETRY

    def _load_slots(self, requests: dict[int, AttackRequest]) -> None:
        if requests:
            self._compacted_row_count = 0
            self._write_radii(requests)
            self._slots.load_images(
                list(requests),
                [
                    (loaded_request.image.pixels, *loaded_request.initial_state)
                    for loaded_request in requests.values()
                ],
            )
        for slot, request in requests.items():
            self._states[slot] = (
                request.rng_key,
                RUNNING,
                request.reference_class,
                request.budget,
                0,
                0,
                0,
                0,
            )

    def _prefetch_requests(self, scheduler: SchedulerContext) -> None:
        slot_count = self._slots.count
        if self._group_size:
            chunk_size, required_count = self._group_size, 0 if self._active_requests else 1
        else:
            chunk_size = min(self._victim.chunk_size, math.ceil(slot_count / 4))
            # The next batch of images is decoded while an asynchronous device searches.
            required_count = (
                slot_count - len(self._active_requests) + slot_count * self._device.runs_asynchronously
            )
        while not scheduler.stopped:
            while self._loading_futures and self._loading_futures[0].done():
                self._ready_requests += self._loading_futures.popleft().result()
            if (
                self._is_queue_empty
                or len(self._ready_requests) + chunk_size * len(self._loading_futures) >= required_count
            ):
                return
            if indices := self._processor.resources.take_indices(chunk_size):
                self._loading_futures.append(
                    scheduler.background_executor.submit(self._processor.prepare_requests, indices)
                )
            else:
                self._is_queue_empty = True

    def _compact_slots(self, row_count: int) -> None:
        """Swap running slots into the first `row_count` rows, since a step processes only those."""
        state_codes = self._states["state"]
        is_running = (state_codes == RUNNING) | (state_codes == PENDING_RETRY)
        outer_slots = np.flatnonzero(is_running[row_count:]) + row_count
        if not len(outer_slots):
            return
        idle_slots = np.flatnonzero(~is_running[:row_count])[: len(outer_slots)].tolist()
        moved_slots = outer_slots[: len(idle_slots)].tolist()
        self._slots.swap_slots(idle_slots, moved_slots)
        self._states[idle_slots + moved_slots] = self._states[moved_slots + idle_slots]
        destinations = dict(zip(idle_slots + moved_slots, moved_slots + idle_slots, strict=True))
        _move_keys(self._active_requests, destinations)
        _move_keys(self._pending_verifications, destinations)

    def _save_checkpoints(self) -> None:
        """Checkpoint the active searches, so that a run progresses even if its time limit interrupts all."""
        if self._group_size or not self._checkpoints.keeps_checkpoints:
            return
        self._device.write(self._buffers.slot_states, self._states)
        for slot, request in self._active_requests.items():
            self._checkpoints.save_checkpoint(request.image_index, self._slots.save_slot(slot))

    def _flush_query_counts(self) -> None:
        wait(self._loading_futures)
        self._wait_for_verification()
        # Negative if this call finished searches whose first queries an earlier call counted as abandoned.
        self._victim.query_counter.add("abandoned", self.counts.queries - self.counts.recorded_queries)
        self._victim.query_counter.add("padding", self.counts.padding)


def _move_keys[Value](mapping: dict[int, Value], destinations: dict[int, int]) -> None:
    mapping |= {
        new_key: mapping.pop(old_key) for old_key, new_key in destinations.items() if old_key in mapping
    }
