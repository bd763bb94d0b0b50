"""`fissure bench`: a model's throughput and latency, and the duration of a planned run."""

import contextlib
import math
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fissure.engine.attacks.registry import ATTACKS, AUTO
from fissure.engine.core.errors import InputError
from fissure.engine.core.validation import require_in_range
from fissure.engine.data.images import ImageDataset, ImageSource, open_images
from fissure.engine.data.splits import open_evaluation_images
from fissure.engine.device.choice import choose_device
from fissure.engine.job.job import JobInputs, Progress, run_job
from fissure.engine.model_setup import Setup
from fissure.engine.preflight.checks import run_preflight
from fissure.engine.preflight.result import LabelOptions, PreflightResult
from fissure.engine.scheduler.run_config import MAX_BATCH, MAX_BUDGET, RunConfig
from fissure.engine.scheduler.sizing import (
    choose_batch_size,
    halve_batch_size,
    is_batch_too_large,
    measure_step_seconds,
)
from fissure.engine.victim.opening import ModelSource, is_onnx_source
from fissure.engine.victim.remote.config import ClientConfig
from fissure.engine.victim.victim import Victim

_ROUND_COUNT = 3
_ACCELERATOR_WARM_UP_SECONDS = 1.0  # time to fill the slots and build each execution plan
_BENCHMARK_EPS = 1e-6  # almost no image finishes, so that only the search loop is timed
_DEFAULT_IMAGE_COUNT = 1000
_LABEL_CHECK_FRACTION = 1 / 8  # label-only check queries per `held` image, as a fraction of the budget
_RUN_OPTIONS = (
    "budget", "limit", "feedback", "surrogates", "workers", "max_rate", "max_queries", "timeout", "retries",
)  # fmt: skip


@dataclass(frozen=True)
class Timing:
    device: str
    batch_size: int
    attack: str
    queries_per_second: float
    bare_per_second: float
    outside_victim: float
    """The engine's overhead: 1 - `queries_per_second` / `bare_per_second`."""
    latency_p50: float
    latency_p90: float | None
    latency_p99: float | None
    """Seconds per call of `batch_size` images. None if too few calls were timed for that percentile."""
    planned_queries: int
    estimated_seconds: float
    """`planned_queries` / `queries_per_second`."""


def run_benchmark(
    model: ModelSource,
    setup: Setup | None = None,
    devices: Sequence[str] = (),
    batch_sizes: Sequence[int] = (),
    attacks: Sequence[str] = (AUTO,),
    seconds: float = 1.0,
    *,
    data: ImageSource | None = None,
    mean_queries: float | None = None,
    **options: Any,
) -> Iterator[Timing]:
    """Yield timings. `devices` defaults to the CPU and any GPU, `batch_sizes` to 1 and a run's default.

    The planned run's image count is `limit`, else the size of `data`, else 1,000. Each image costs
    `mean_queries` queries, which defaults to `budget`.
    """
    if not 0 < seconds < math.inf:
        raise InputError(f"--seconds must be above 0 and finite, got {seconds}.")
    if unknown_names := options.keys() - set(_RUN_OPTIONS):
        raise InputError(
            f"run_benchmark has no option {min(unknown_names)}. It has: {', '.join(_RUN_OPTIONS)}."
        )
    config = RunConfig.from_keywords(options | {"pixels": "float"})[0]
    attack_configs = [replace(config, attack=(name,)) for name in attacks]
    if mean_queries is not None:
        require_in_range("mean_queries", mean_queries, 1, config.budget)
    for batch_size in batch_sizes:
        require_in_range("batch_size", batch_size, 1, MAX_BATCH, integer=True)
    client_config = ClientConfig.from_flags(model, **vars(config))
    images = None if data is None else open_evaluation_images(data)
    image_count = (
        min(config.limit or len(images), len(images)) if images else config.limit or _DEFAULT_IMAGE_COUNT
    )
    default_devices = ("cpu", choose_device("auto")[0].name) if is_onnx_source(model) else ("cpu",)
    for device in devices or dict.fromkeys(default_devices):
        preflight = run_preflight(
            model, images, setup or Setup(), LabelOptions("none"), device, trust_setup=True,
            client_config=client_config, use_raw_scores=config.top_k > 0,
        )  # fmt: skip
        preflight = replace(preflight, decoded_images={})  # the timed images are noise
        plans = [
            _plan_run(preflight, attack_config, image_count, mean_queries) for attack_config in attack_configs
        ]
        yield from _time_device(preflight, plans, batch_sizes, image_count, seconds)


@dataclass(frozen=True)
class _PlannedRun:
    config: RunConfig
    """`config.attack` is the first attack of the planned run."""
    query_count: int


def _plan_run(
    preflight: PreflightResult, config: RunConfig, image_count: int, mean_queries: float | None
) -> _PlannedRun:
    """Estimate the query count from a job at eps 0, which selects the attacks but runs no search."""
    summary = run_job(JobInputs(preflight, _create_noise_images(preflight.victim, 1), config), 0).summary
    max_image_cost = config.budget * (1 + _LABEL_CHECK_FRACTION * bool(summary.get("label_check")))
    first_attack = next(iter(summary["settings"]["parameters"]))
    query_count = image_count * max_image_cost * (mean_queries or config.budget) / config.budget
    return _PlannedRun(
        replace(config, attack=(first_attack,), budget=MAX_BUDGET, limit=None), round(query_count)
    )


def _create_noise_images(victim: Victim, image_count: int) -> ImageDataset:
    return open_images(np.random.default_rng(0).integers(0, 256, (image_count, *victim.shape), np.uint8))


def _time_device(
    preflight: PreflightResult, plans: Sequence[_PlannedRun], batch_sizes: Sequence[int], image_count: int,
    seconds: float,
) -> Iterator[Timing]:  # fmt: skip
    victim = preflight.victim
    worker_count = victim.device.worker_count or min(
        plans[0].config.workers or preflight.model.thread_count, image_count
    )
    if not batch_sizes:
        max_slots = ATTACKS[plans[0].config.attack[0]].max_slots or MAX_BATCH
        batch_sizes = 1, choose_batch_size(victim, min(math.ceil(image_count / worker_count), max_slots))
    for batch_size in dict.fromkeys(
        _fit_batch_size(victim, requested_size + -requested_size % victim.row_multiple)
        for requested_size in batch_sizes
    ):
        images = _create_noise_images(victim, 2 * batch_size * worker_count)
        latencies = measure_latencies(victim, batch_size, worker_count, seconds)
        for plan in plans:
            inputs = JobInputs(
                preflight, images, replace(plan.config, batch_size=batch_size, workers=worker_count)
            )
            rates = [
                (
                    _measure_job_rate(inputs, seconds),
                    measure_bare_rate(victim, batch_size, worker_count, seconds),
                )
                for _ in range(_ROUND_COUNT)
            ]
            engine_rate, bare_rate = map(statistics.median, zip(*rates, strict=True))
            yield Timing(
                victim.device.name, batch_size, plan.config.attack[0], engine_rate, bare_rate,
                1 - engine_rate / bare_rate, statistics.median(latencies), _compute_percentile(latencies, 90),
                _compute_percentile(latencies, 99), plan.query_count, plan.query_count / engine_rate,
            )  # fmt: skip


def _compute_percentile(values: Sequence[float], percent: int) -> float | None:
    return float(np.percentile(values, percent)) if len(values) * (100 - percent) >= 100 else None


def _fit_batch_size(victim: Victim, batch_size: int) -> int:
    """Halve `batch_size` until an accelerator can run it, as the scheduler does."""
    while victim.device.uses_fixed_batch_sizes and batch_size > victim.row_multiple:
        try:
            measure_step_seconds(victim, batch_size)
            break
        except Exception as error:
            if not is_batch_too_large(error):
                raise
            batch_size = halve_batch_size(batch_size, victim.row_multiple)
    return batch_size


def _measure_job_rate(inputs: JobInputs, seconds: float) -> float:
    """Stop the job through `should_stop`: an exception would permanently cancel the HTTP client."""
    is_done = threading.Event()

    def run_until_done(record_progress: Callable[[Progress], None]) -> None:
        def handle_progress(progress: Progress) -> None:
            try:
                if not is_done.is_set():
                    record_progress(progress)
            except _MeasurementDoneError:
                is_done.set()

        run_job(replace(inputs, on_progress=handle_progress, should_stop=is_done.is_set), _BENCHMARK_EPS)

    warm_up_seconds = _ACCELERATOR_WARM_UP_SECONDS * inputs.preflight.device.runs_asynchronously
    return measure_engine_rate(run_until_done, seconds, warm_up_seconds)


class _MeasurementDoneError(Exception):
    pass


def measure_engine_rate(
    run: Callable[[Callable[[Progress], None]], object], seconds: float, warm_up_seconds: float = 0
) -> float:
    """Return the queries per second of `run` over `seconds`, from its first query after the warm-up."""
    samples: list[Progress] = []

    def record_progress(progress: Progress) -> None:
        if progress.seconds >= warm_up_seconds and progress.queries > (samples[-1].queries if samples else 0):
            samples.append(progress)
            if progress.seconds - samples[0].seconds >= seconds:
                raise _MeasurementDoneError

    with contextlib.suppress(_MeasurementDoneError):
        run(record_progress)
    if len(samples) < 2:
        raise InputError("The model's outputs end the attack immediately, so there is nothing to time.")
    return (samples[-1].queries - samples[0].queries) / (samples[-1].seconds - samples[0].seconds)


def measure_bare_rate(victim: Victim, batch_size: int, worker_count: int, seconds: float) -> float:
    """Return the rows per second of the model alone, with bound buffers and a thread per worker."""
    durations = _time_calls(victim, batch_size, worker_count, seconds, synchronises=False)
    return sum(len(thread_durations) * batch_size / sum(thread_durations) for thread_durations in durations)


def measure_latencies(victim: Victim, batch_size: int, worker_count: int, seconds: float) -> list[float]:
    """Return the duration of each call in seconds, with `worker_count` calls in flight."""
    durations = _time_calls(victim, batch_size, worker_count, seconds, victim.device.runs_asynchronously)
    return [duration for thread_durations in durations for duration in thread_durations]


def _time_calls(
    victim: Victim, batch_size: int, worker_count: int, seconds: float, synchronises: bool
) -> list[list[float]]:
    """Return each thread's call durations. If not `synchronises`, the last one includes all queued work."""
    device, barrier = victim.device, threading.Barrier(worker_count)

    def time_thread(_: int) -> list[float]:
        try:
            noise = np.random.default_rng(0).random((batch_size, *victim.shape), np.float32)
            inference, scores = victim.bind(device.upload(noise))
            inference(batch_size)
            device.read(scores, [0])
        finally:
            barrier.wait()
        timestamps = [time.perf_counter()]
        while timestamps[-1] - timestamps[0] < seconds:
            inference(batch_size)
            if synchronises:
                device.read(scores, [0])
            timestamps.append(time.perf_counter())
        device.read(scores, [0])
        return np.diff([*timestamps[:-1], time.perf_counter()]).tolist()  # type: ignore[no-any-return]

    with ThreadPoolExecutor(worker_count) as executor:
        return list(executor.map(time_thread, range(worker_count)))
