"""A Ray actor: a `Scheduler` that receives its images from the driver and returns its results."""

import itertools
import tempfile
import threading
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np

from fissure.engine.attacks.registry import ATTACKS
from fissure.engine.cluster.messages import ActorConfig, ActorRequest, ActorResponse, FileBundle, WorkItem
from fissure.engine.core.errors import InputError, UnreadableImageError
from fissure.engine.core.versions import get_versions
from fissure.engine.data.dataset import EncodedImage
from fissure.engine.device.choice import choose_device
from fissure.engine.device.network import Network
from fissure.engine.preflight.behaviour import require_live_binding
from fissure.engine.preflight.sample import create_probes
from fissure.engine.results.result import Result
from fissure.engine.scheduler.plan import Plan
from fissure.engine.scheduler.requests import RequestProcessor
from fissure.engine.scheduler.scheduler import Scheduler
from fissure.engine.scheduler.search_config import SearchResources
from fissure.engine.victim.onnx_file import GraphRunner
from fissure.engine.victim.victim import QueryCounter, Victim

_LONG_POLL_SECONDS = 0.25


class WorkQueue:
    """Work items from the driver that have no result yet. `condition` guards access to the queue."""

    def __init__(self, condition: threading.Condition) -> None:
        self.pending: deque[int] = deque()
        self.previous_results: dict[int, Result] = {}
        self.is_closed = False
        self._condition, self._requested_count = condition, 0
        self._items: dict[int, WorkItem] = {}

    @property
    def requested_count(self) -> int:
        """The number of images that blocked workers are waiting for."""
        return 0 if self.pending or self.is_closed else self._requested_count

    def add_item(self, item: WorkItem) -> None:
        self._items[item.image_index] = item
        self.pending.append(item.image_index)
        if item.previous_result:
            self.previous_results[item.image_index] = item.previous_result

    def remove_item(self, index: int) -> None:
        del self._items[index]
        self.previous_results.pop(index, None)

    def take_indices(self, max_count: int) -> list[int]:
        with self._condition:
            if not (self.pending or self.is_closed):
                self._requested_count += max_count
                self._condition.notify_all()
                self._condition.wait_for(lambda: self.pending or self.is_closed)
                self._requested_count -= max_count
            return [self.pending.popleft() for _ in range(min(max_count, len(self.pending)))]

    def get_name(self, index: int) -> str:
        return self._items[index].name

    def get_checkpoint(self, index: int) -> bytes | None:
        return self._items[index].checkpoint

    def fetch(self, index: int) -> EncodedImage:
        if isinstance(image := self._items[index].image, UnreadableImageError):
            raise image
        return image


class ResponseBuffer:
    """Collects results and checkpoints until the driver's next request."""

    def __init__(self, condition: threading.Condition, queue: WorkQueue, keeps_checkpoints: bool) -> None:
        self.keeps_checkpoints = keeps_checkpoints
        self._condition, self._queue, self._response = condition, queue, ActorResponse()

    def record_result(self, index: int, digest: bytes, result: Result, encoded_image: bytes | None) -> None:
        with self._condition:
            self._response.records.append((index, digest, result, encoded_image))
            self._queue.remove_item(index)

    def save_checkpoint(self, index: int, state: bytes) -> None:
        with self._condition:
            self._response.checkpoints.append((index, state))

    def save_final_state(self, index: int, state: bytes) -> None:
        with self._condition:
            self._response.final_states.append((index, state))

    def load_checkpoint(self, index: int) -> bytes | None:
        return self._queue.get_checkpoint(index)

    def take_response(self) -> ActorResponse:
        response, self._response = self._response, ActorResponse()
        return response


class Actor:
    def __init__(self) -> None:
        self._directory = tempfile.TemporaryDirectory(prefix="fissure-")
        self._executor = ThreadPoolExecutor(1)
        self._condition = threading.Condition()
        self._queue = WorkQueue(self._condition)
        self._search_future: Future[None] | None = None
        self._scheduler: Scheduler | None = None
        self._reported_query_count = 0

    def initialize(self, config: ActorConfig, device_name: str, core_count: int) -> None:
        if (version := get_versions()["fissure"]) != config.version:
            raise InputError(
                f"A node of the cluster has fissure {version}, but the driver has {config.version}."
            )
        bundle_ids = itertools.count()

        def unpack_bundle(bundle: FileBundle) -> Path:
            return bundle.unpack(Path(self._directory.name) / str(next(bundle_ids)))

        ATTACKS.update(config.attacks)
        device, graph_path = choose_device(device_name)[0], unpack_bundle(config.graph)
        context = replace(
            config.search_config.context,
            device=device,
            prior=unpack_bundle(config.prior) if config.prior else None,
            surrogates=tuple(map(unpack_bundle, config.surrogates)),
        )
        self._search_config, self._core_count = replace(config.search_config, context=context), core_count
        run_config = config.search_config.run
        self._stages = Plan(
            run_config.attack, context, run_config.parameters, *config.output_traits
        ).all_stages
        self._responses = ResponseBuffer(self._condition, self._queue, config.keeps_checkpoints)
        runner = GraphRunner(Network(graph_path.read_bytes(), device, graph_path.parent), config.output)
        self._victim = Victim(runner, context.shape, device, QueryCounter(), **config.victim_fields)
        images = np.ascontiguousarray(create_probes(context.shape, None)[2:])
        scores = self._victim.predict(images, "preflight").scores
        if device.may_copy_bound_inputs and not config.search_config.repeat_count:
            require_live_binding(self._victim, images, scores)

    def handle_request(self, request: ActorRequest) -> ActorResponse:
        """Returns when a worker needs images, when the search ends, or after _LONG_POLL_SECONDS."""
        queue = self._queue
        with self._condition:
            for item in request.items:
                queue.add_item(item)
            queue.is_closed = request.queue_empty or request.stop
            if request.stop:
                queue.pending.clear()
            if queue.pending and not self._search_future:
                self._start_search(request)
            if self._scheduler and request.stop:
                self._scheduler.stopped = True
            self._condition.notify_all()
            self._condition.wait_for(
                lambda: queue.requested_count or self._is_search_done, _LONG_POLL_SECONDS
            )
            return self._create_response()

    def shutdown(self) -> None:
        self._directory.cleanup()

    def _start_search(self, request: ActorRequest) -> None:
        queue, responses = self._queue, self._responses
        resources = SearchResources(
            queue.take_indices, queue, queue.previous_results, responses.record_result, responses
        )
        stage, self._reported_query_count = self._stages[request.stage_index], 0
        processor = RequestProcessor(self._search_config, stage, self._victim, resources)
        self._scheduler = Scheduler(processor, request.pending_count, request.total_count, self._core_count)
        self._search_future = self._executor.submit(self._scheduler.run, lambda: None)
        self._search_future.add_done_callback(self._notify_waiters)

    def _notify_waiters(self, future: Future[None]) -> None:
        with self._condition:
            self._condition.notify_all()

    @property
    def _is_search_done(self) -> bool:
        return self._search_future is None or self._search_future.done()

    def _create_response(self) -> ActorResponse:
        is_done, response = self._is_search_done, self._responses.take_response()
        response.other_rows, response.device = self._victim.query_counter.drain(), self._victim.device.name
        if self._scheduler:
            response.query_count = self._scheduler.query_count - self._reported_query_count
            response.parallelism = self._scheduler.parallelism
            self._reported_query_count += response.query_count
        if is_done and self._search_future:
            self._search_future.result()
            self._search_future = self._scheduler = None
        response.requested_count = self._queue.requested_count
        response.is_idle = is_done and not self._queue.pending
        return response
