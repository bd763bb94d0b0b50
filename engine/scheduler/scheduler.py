"""Distribution of one stage's images over worker threads: one per core, or one for an accelerator."""

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, Executor, Future, ThreadPoolExecutor, wait
from typing import Any, Protocol

from fissure.engine.core.errors import InputError, is_out_of_memory
from fissure.engine.device.network import BoundNetwork
from fissure.engine.scheduler.requests import RequestProcessor
from fissure.engine.scheduler.sizing import choose_batch_size, halve_batch_size, is_batch_too_large
from fissure.engine.scheduler.worker import Worker

TICK_SECONDS = 0.1
_MAX_BACKGROUND_THREADS = 16
_MIN_MULTITHREADED_SECONDS = 0.003  # a shorter inference call gains nothing from more threads


class StageRunner(Protocol):
    """Runs one stage, in this process or on a cluster."""

    stopped: bool

    @property
    def query_count(self) -> int: ...

    @property
    def parallelism(self) -> dict[str, int]:
        """The worker count and batch size, under their keys in summary.json."""

    def run(self, on_tick: Callable[[], None]) -> None:
        """Return when every image has finished or `stopped` is set. Calls `on_tick` every TICK_SECONDS."""


class _InlineExecutor(Executor):
    """Runs a task in the calling thread, which is fastest when every core already runs a worker."""

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_result(function(*arguments, **keywords))
        return future


class Scheduler:
    def __init__(
        self, processor: RequestProcessor, pending_count: int, total_count: int, core_count: int
    ) -> None:
        """`pending_count` of `total_count` images remain."""
        self.stopped = False
        self._processor, self._victim, self._core_count = processor, processor.victim, core_count
        self._victim.reserve_memory()
        group_count = math.ceil(pending_count / (processor.stage.attack.group_size or 1))
        requested_workers = processor.config.run.workers or core_count
        self._worker_count = self._victim.device.worker_count or min(requested_workers, group_count)
        self._slot_count = self._choose_slot_count(pending_count, total_count)
        self._workers: list[Worker] = []
        self._lock = threading.Lock()
        self._active_count, self._last_resize_time = self._worker_count, time.perf_counter()
        self.background_executor: Executor = _InlineExecutor()
        if self._victim.device.runs_asynchronously or self._victim.runner.is_remote:
            self.background_executor = ThreadPoolExecutor(min(core_count, _MAX_BACKGROUND_THREADS))

    @property
    def parallelism(self) -> dict[str, int]:
        return {"workers": self._worker_count, "batch_size": self._slot_count}

    @property
    def query_count(self) -> int:
        return sum(worker.counts.queries for worker in self._workers)

    def run(self, on_tick: Callable[[], None]) -> None:
        with self.background_executor, ThreadPoolExecutor(self._worker_count) as executor:
            try:
                futures = [executor.submit(self._run_worker) for _ in range(self._worker_count)]
                while wait(futures, TICK_SECONDS, FIRST_EXCEPTION).not_done and not self.stopped:
                    on_tick()
            except BaseException:
                self._victim.cancel()
                raise
            finally:
                self.stopped = True
        for future in futures:
            future.result()

    def _choose_slot_count(self, pending_count: int, total_count: int) -> int:
        attack, victim = self._processor.stage.attack, self._victim
        if not (slot_count := attack.group_size):
            # Based on `total_count`, so that a resumed run also avoids batches of one row.
            images_per_worker = max(math.ceil(total_count / self._worker_count), min(total_count, 2))
            max_slot_count = min(images_per_worker, attack.max_slots or images_per_worker)
            if self._processor.config.pipeline.perturbs_source:
                # Each slot holds a full-size image, and the host's cores limit the throughput.
                max_slot_count = min(max_slot_count, max(self._core_count // self._worker_count, 2))
            batch_size = self._processor.config.run.batch_size or choose_batch_size(victim, max_slot_count)
            slot_count = min(
                batch_size, images_per_worker, max(math.ceil(pending_count / self._worker_count), 2)
            )
        return slot_count + -slot_count % victim.row_multiple

    def _run_worker(self) -> None:
        try:
            worker = self._create_worker()
            thread_count, self._last_resize_time = 1, time.perf_counter()

            def use_idle_cores() -> None:
                nonlocal thread_count
                available_cores = self._core_count // self._active_count
                if available_cores >= 2 * thread_count and self._should_reopen_session(worker):
                    assert isinstance(worker.inference, BoundNetwork)
                    worker.inference.set_thread_count(thread_count := available_cores)

            worker.run(self, use_idle_cores)
        except BaseException as error:
            self.stopped = True
            if isinstance(error, MemoryError) and self._slot_count > self._victim.row_multiple:
                error.add_note(f"The batch size is {self._slot_count}: lower it with --batch-size.")
            raise
        finally:
            with self._lock:
                self._active_count, self._last_resize_time = self._active_count - 1, time.perf_counter()

    def _create_worker(self) -> Worker:
        """Called in the worker's thread, since a CUDA graph belongs to the thread that captured it."""
        min_slot_count = self._processor.stage.attack.group_size or self._victim.row_multiple
        while True:
            worker = None  # frees the buffers of a failed attempt
            try:
                worker = Worker(self._processor, self._slot_count, self.background_executor)
                worker.warm_up()
            except Exception as error:
                if self._slot_count > min_slot_count and is_batch_too_large(error):
                    self._slot_count = halve_batch_size(self._slot_count, min_slot_count)
                elif is_out_of_memory(error):
                    raise InputError(f"Out of memory at batch size {self._slot_count}.") from error
                else:
                    raise
            else:
                self._workers.append(worker)
                return worker

    def _should_reopen_session(self, worker: Worker) -> bool:
        """Return whether cores have been idle for `load_seconds`, the time to reopen with more threads."""
        victim = self._victim
        if victim.device.worker_count or not isinstance(worker.inference, BoundNetwork):
            return False
        assert victim.runner.network
        return (
            victim.rows_per_call in (None, self._slot_count)
            and worker.step_seconds > _MIN_MULTITHREADED_SECONDS
            and time.perf_counter() - self._last_resize_time > victim.runner.network.load_seconds
        )
