"""The Ray driver: sends images to actors on demand, and requeues those of an actor that dies."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import ray

from fissure.engine.cluster.actor import Actor
from fissure.engine.cluster.connection import ActorResources, plan_actor_resources
from fissure.engine.cluster.messages import ActorConfig, ActorRequest, ActorResponse, WorkItem
from fissure.engine.core.errors import InputError, ServerError, UnreadableImageError, get_first_line
from fissure.engine.data.dataset import EncodedImage
from fissure.engine.scheduler.pending_queue import PendingQueue
from fissure.engine.scheduler.scheduler import TICK_SECONDS
from fissure.engine.scheduler.search_config import SearchResources
from fissure.engine.victim.victim import QueryCounter

START_TIMEOUT_SECONDS = 600.0
"""The timeout for the cluster to schedule any actor."""
_MAX_RESTARTS_PER_ACTOR = 3
_MAX_PREFETCH_COUNT = 64
_SHUTDOWN_TIMEOUT_SECONDS = 10
_ACTOR_LOSS_ERRORS = (
    ray.exceptions.RayActorError,
    ray.exceptions.OutOfMemoryError,
    ray.exceptions.NodeDiedError,
    ray.exceptions.ObjectLostError,  # the call returned, but its node died before the response was fetched
)

log = logging.getLogger("fissure")


@dataclass(eq=False)
class ActorHandle:
    handle: Any
    resources: ActorResources
    pending_call: Any
    """The `ObjectRef` of the actor's in-flight call, or None."""
    last_response: ActorResponse | None = None
    """None until the actor is initialised."""
    assigned_groups: dict[int, Sequence[int]] = field(default_factory=dict)
    """Maps each unfinished image index to the indices to requeue if the actor dies."""
    unrecorded_query_count: int = 0
    """The actor's query count for the images in `assigned_groups`."""


class Cluster:
    """The actors of one run."""

    def __init__(self, config: ActorConfig) -> None:
        run_config = config.search_config.run
        self._config, self._device = ray.put(config), run_config.device
        self.actors = list(map(self._start_actor, plan_actor_resources(self._device, run_config.workers)))
        self._remaining_restarts = _MAX_RESTARTS_PER_ACTOR * len(self.actors)
        self.devices: set[str] = set()

    def _start_actor(self, resources: ActorResources) -> ActorHandle:
        handle = ray.remote(Actor).options(num_cpus=resources.cores, num_gpus=resources.gpus).remote()
        # Every GPU is visible to an actor unless it was assigned one.
        device = self._device if self._device != "auto" else "cuda" if resources.gpus else "cpu"
        call = handle.initialize.remote(self._config, device, max(resources.cores, 1))
        return ActorHandle(handle, resources, call)

    def restart_actor(self, actor: ActorHandle, cause: BaseException) -> None:
        ray.kill(actor.handle)
        self.actors.remove(actor)
        self._remaining_restarts -= 1
        if self._remaining_restarts < 0:
            raise ServerError(
                f"Ray actor restart limit exceeded: {get_first_line(cause)} Run the same command to resume."
            )
        log.warning(f"An actor was lost. Its {len(actor.assigned_groups)} images will run again.")
        self.actors.append(self._start_actor(actor.resources))

    def close(self) -> None:
        with suppress(Exception):  # the cluster itself may be down
            calls = [actor.handle.shutdown.remote() for actor in self.actors if actor.last_response]
            ray.wait(calls, num_returns=len(calls), timeout=_SHUTDOWN_TIMEOUT_SECONDS)
            for actor in self.actors:
                ray.kill(actor.handle)


class Dispatcher:
    """The `StageRunner` for a cluster."""

    def __init__(
        self, cluster: Cluster, stage_index: int, group_size: int | None, queue: PendingQueue,
        total_count: int, resources: SearchResources, query_counter: QueryCounter,
    ) -> None:  # fmt: skip
        self.stopped, self.query_count = False, 0
        self._cluster, self._group_size, self._queue = cluster, group_size, queue
        self._resources, self._query_counter = resources, query_counter
        per_actor_counts = (math.ceil(count / len(cluster.actors)) for count in (len(queue), total_count))
        self._request_template = ActorRequest(
            stage_index, next(per_actor_counts), next(per_actor_counts), [], False, False
        )
        self._actor_parallelism: dict[ActorHandle, dict[str, int]] = {}

    @property
    def parallelism(self) -> dict[str, int]:
        entries = self._actor_parallelism.values()
        return {
            "actors": len(entries),
            "workers": sum(entry["workers"] for entry in entries),
            "batch_size": max((entry["batch_size"] for entry in entries), default=0),
        }

    def run(self, on_tick: Callable[[], None]) -> None:
        try:
            self._run_event_loop(on_tick, math.inf)
        except KeyboardInterrupt:
            self.stopped = True
            self._run_event_loop(lambda: None, time.monotonic() + _SHUTDOWN_TIMEOUT_SECONDS)
            raise
        except ray.exceptions.RayError as error:
            raise ServerError(
                f"Ray failed: {get_first_line(error)} Run the same command to resume."
            ) from error

    def _run_event_loop(self, on_tick: Callable[[], None], deadline: float) -> None:
        actors, last_active_time = self._cluster.actors, time.monotonic()
        while time.monotonic() < deadline:
            for actor in actors:
                if actor.pending_call is None:
                    self._send_request(actor)
            is_active = any(actor.pending_call is not None and actor.last_response for actor in actors)
            if not is_active and (self.stopped or not self._queue):
                return
            if is_active:
                last_active_time = time.monotonic()
            elif time.monotonic() - last_active_time > START_TIMEOUT_SECONDS:
                raise ServerError(
                    f"Timed out after {START_TIMEOUT_SECONDS:g} s waiting for Ray to schedule an actor."
                )
            calls = {actor.pending_call: actor for actor in actors if actor.pending_call is not None}
            for call in ray.wait(list(calls), timeout=TICK_SECONDS)[0]:
                self._handle_response(calls[call])
            on_tick()

    def _send_request(self, actor: ActorHandle) -> None:
        assert actor.last_response
        is_idle, requested_count = actor.last_response.is_idle, actor.last_response.requested_count
        if is_idle and (self.stopped or not self._queue):
            return
        indices = []
        if (is_idle or requested_count) and not self.stopped:
            # Prefetching hides the latency, and is limited so that no other actor is starved.
            prefetch_count = min(len(self._queue) // (8 * len(self._cluster.actors)), _MAX_PREFETCH_COUNT)
            indices = self._queue.take(self._group_size or max(requested_count, prefetch_count, 1))
        actor.assigned_groups |= {index: indices if self._group_size else [index] for index in indices}
        items = list(map(self._create_work_item, indices))
        request = self._request_template._replace(items=items, queue_empty=not self._queue, stop=self.stopped)
        actor.pending_call = actor.handle.handle_request.remote(request)

    def _create_work_item(self, index: int) -> WorkItem:
        resources = self._resources
        image: EncodedImage | UnreadableImageError
        try:
            image = resources.images.fetch(index)
        except UnreadableImageError as error:
            image = error
        previous_result, checkpoint = (
            resources.previous_results.get(index),
            resources.checkpoints.load_checkpoint(index),
        )
        return WorkItem(index, resources.images.get_name(index), image, previous_result, checkpoint)

    def _handle_response(self, actor: ActorHandle) -> None:
        try:
            response: ActorResponse = ray.get(actor.pending_call) or ActorResponse()
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, InputError | MemoryError):
                raise error.cause from None
            raise
        except _ACTOR_LOSS_ERRORS as error:
            self._handle_actor_death(actor, error)
            return
        actor.pending_call, actor.last_response = None, response
        self.query_count += response.query_count
        actor.unrecorded_query_count += response.query_count
        for index, state in response.final_states:
            self._resources.checkpoints.save_final_state(index, state)
        for index, digest, result, encoded_image in response.records:
            self._resources.record(index, digest, result, encoded_image)
            actor.unrecorded_query_count -= result.attack_queries
            del actor.assigned_groups[index]
        for index, state in response.checkpoints:
            self._resources.checkpoints.save_checkpoint(index, state)
        for purpose, row_count in response.other_rows.items():
            self._query_counter.add(purpose, row_count)
        if response.parallelism:
            self._actor_parallelism[actor] = response.parallelism
            self._cluster.devices.add(response.device)

    def _handle_actor_death(self, actor: ActorHandle, cause: BaseException) -> None:
        if actor.last_response is None and "No module named" in str(cause):
            raise InputError(
                f"fissure must be installed on every node. {str(cause).strip().splitlines()[-1]}"
            )
        self._query_counter.add("abandoned", max(actor.unrecorded_query_count, 0))
        for group in dict.fromkeys(map(tuple, actor.assigned_groups.values())):
            self._queue.requeue(group)
        self._cluster.restart_actor(actor, cause)
