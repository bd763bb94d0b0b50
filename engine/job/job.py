"""One run at one eps, from a preflight result to the published files."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fissure.engine.core.errors import InputError
from fissure.engine.data import image_codec
from fissure.engine.data.images import ImageDataset
from fissure.engine.job.auto_history import list_excluded_attacks
from fissure.engine.job.baseline import Baseline
from fissure.engine.job.extension import extend_run, get_extensible_settings
from fissure.engine.job.identity import (
    MODEL_CHANGED,
    ResumeValidator,
    collect_settings,
    is_stored_as_randomised,
)
from fissure.engine.job.replay import Replay
from fissure.engine.job.search_setup import create_context, create_search_config, require_verifiable
from fissure.engine.job.stage_storage import RecordWithState, StageStorage, get_state_name
from fissure.engine.job.summary import build_summary, store_query_counts
from fissure.engine.job.surrogate_heads import prepare_heads
from fissure.engine.job.targets import resolve_targets
from fissure.engine.job.task_setup import configure_task
from fissure.engine.job.tracker import LABEL_CHECK, ResultTracker
from fissure.engine.job.worst_case import WorstCase
from fissure.engine.preflight.result import PreflightResult
from fissure.engine.report.gallery import save_example_images
from fissure.engine.report.pages import publish_run
from fissure.engine.results.database import read_stored_settings, wrap_write_errors
from fissure.engine.results.metrics import COMPLETE
from fissure.engine.results.result import FOOLED, HELD, UNFINISHED
from fissure.engine.results.run import Run
from fissure.engine.results.store import RunStore
from fissure.engine.scheduler.auto import OutputTraits
from fissure.engine.scheduler.pending_queue import PendingQueue
from fissure.engine.scheduler.plan import Plan
from fissure.engine.scheduler.requests import RequestProcessor
from fissure.engine.scheduler.run_config import RunConfig
from fissure.engine.scheduler.scheduler import Scheduler, StageRunner
from fissure.engine.scheduler.search_config import SearchConfig, SearchResources
from fissure.engine.scheduler.stage import Stage

if TYPE_CHECKING:
    from fissure.engine.cluster.driver import Cluster

_SCORES_HIDDEN = "--feedback label hides the scores."
_NO_PROGRESS = (
    "No image finished within --time-limit, and this attack restarts interrupted searches. "
    "Raise the limit, or lower --batch-size."
)


@dataclass(frozen=True)
class Progress:
    images: int
    done: int
    fooled: int
    held: int
    queries: int
    """The query count since this call started. `seconds` covers the same period."""
    seconds: float


@dataclass(frozen=True)
class JobInputs:
    """The inputs that all jobs of one `evaluate` call share."""

    preflight: PreflightResult
    images: ImageDataset
    config: RunConfig
    started: float = field(default_factory=time.perf_counter)
    provenance: Mapping[str, Any] = field(default_factory=dict)
    """Copied into the summary."""
    on_progress: Callable[[Progress], None] | None = None
    baseline_run: Run | None = None
    series_directory: Path | None = None
    """The parent of the run directories, if there are several eps."""
    parent_settings: Mapping[str, Any] | None = None
    """For a restart, the settings of the parent run."""
    should_stop: Callable[[], bool] = lambda: False
    """If it returns True, the run stops as if `time_limit` had expired."""


def run_job(
    inputs: JobInputs, eps: float, directory: Path | None = None, previous_run: Run | None = None
) -> Run:
    """Run the job at `eps`. `previous_run`, at the next smaller eps, supplies inherited successes."""
    config, images = inputs.config, inputs.images
    preflight = configure_task(inputs.preflight, config)
    start_time = time.perf_counter() if previous_run or inputs.parent_settings else inputs.started
    if config.gate_flag and preflight.labels is None:
        raise InputError(f"Robust accuracy needs labels, and so does {config.gate_flag}. Give --labels.")
    indices = images.sample_indices(config.limit, config.sampling_seed)
    config.create_pipeline(preflight.resize_config)  # raises before a directory is created
    targets = resolve_targets(config.target, preflight, images)
    baseline_settings = dict(inputs.baseline_run.summary["settings"]) if inputs.baseline_run else {}
    earlier_settings = read_stored_settings(directory) or inputs.parent_settings or baseline_settings
    context = replace(
        create_context(preflight, config, eps, targets, indices),
        excluded_attacks=list_excluded_attacks(config.attack, earlier_settings),
    )
    # This plan identifies the run, so it ignores the traits of the model's outputs.
    plan = Plan(config.attack, context, config.parameters)
    require_verifiable(preflight, context, plan)
    settings = collect_settings(preflight, config, images, eps, targets, plan, len(indices))
    baseline = None
    if inputs.baseline_run:
        baseline = Baseline.open(inputs.baseline_run, config, settings, preflight, images, indices)

    def collect_earlier_settings(budget: int) -> dict[str, Any]:
        earlier_plan = Plan(config.attack, replace(context, budget=budget), config.parameters)
        earlier_config = replace(config, budget=budget)
        return collect_settings(preflight, earlier_config, images, eps, targets, earlier_plan, len(indices))

    store = RunStore(
        directory,
        settings,
        lambda old: get_extensible_settings(old, settings, collect_earlier_settings),
    )
    with closing(store):
        if is_stored_as_randomised(store, preflight, previous_run):
            preflight = preflight.mark_randomised()
        if heads := prepare_heads(context, preflight, images, store, config.feedback):
            context = replace(context, surrogate_heads=heads)
            plan = Plan(config.attack, context, config.parameters)
        search_config = create_search_config(preflight, config, context, targets)
        job = Job(inputs, preflight, search_config, plan, store, indices, baseline)
        return job.run(previous_run, start_time)


class Job:
    """Runs the stages of a plan against an open store."""

    def __init__(
        self, inputs: JobInputs, preflight: PreflightResult, search_config: SearchConfig, plan: Plan,
        store: RunStore, indices: Sequence[int], baseline: Baseline | None,
    ) -> None:  # fmt: skip
        self._inputs, self._preflight, self._search_config = inputs, preflight, search_config
        self._config, self._images, self._store, self._indices = inputs.config, inputs.images, store, indices
        self._score_limitation = (
            _SCORES_HIDDEN if self._config.feedback == "label" else preflight.report.weakness
        )
        self._validator = ResumeValidator(preflight, self._images, store, search_config, indices)
        results = self._validator.load_results()
        self._plan = self._adapt_plan(plan)
        self._baseline, self._restart_runs = baseline, list[Run]()
        self._replay: Replay | None = None
        if baseline:
            successes = baseline.get_successes(indices)
            self._replay = Replay(baseline.run, successes, preflight, search_config, self._images, store)
        if store.has_other_settings:
            extend_run(store, results, indices, self._create_plan, inputs.series_directory)
        self._tracker = ResultTracker(
            store, results, preflight, self._images, self._plan, indices, self._config
        )
        self._cluster: Cluster | None = None
        self._cleanup = ExitStack()
        self._search_started, self._check_seconds, self._query_count = time.perf_counter(), 0.0, 0

    def run(self, previous_run: Run | None, start_time: float) -> Run:
        notes, doubts, is_interrupted = list(self._validator.notes), [], True
        try:
            with self._cleanup:
                if self._replay:
                    self._replay.run(self._handle_replay_tick, self._tracker.store_class_names)
                if previous_run:
                    self._tracker.inherit_successes(previous_run)
                is_blocked = (previous_run and previous_run.summary["unfinished"]) or (
                    self._replay and not self._replay.is_complete
                )
                is_timed_out = not (is_blocked or all(map(self._run_stage, self._plan.all_stages)))
                is_unchanged = self._validator.update_fingerprint(self._tracker.results)
                if not is_unchanged or (previous_run and MODEL_CHANGED in previous_run.summary["doubts"]):
                    doubts.append(MODEL_CHANGED)
                if is_timed_out and not (self._tracker.recorded_count or self._store.states.has_checkpoints):
                    notes.append(_NO_PROGRESS)
            if not (is_blocked or is_timed_out):
                self._run_restarts()
            is_interrupted = False
        finally:
            # An interrupted run is published too, as unfinished.
            run = self._publish_results(start_time, notes, doubts, is_interrupted)
        return run

    def _create_baseline_config(self, preflight: PreflightResult) -> SearchConfig:
        context = create_context(
            preflight, self._config, self._search_config.context.eps, None, self._indices
        )
        return create_search_config(preflight, self._config, context, None)

    def _run_restarts(self) -> None:
        """Run each restart as a separate job, in its own subdirectory."""
        directory = self._store.directory
        for index in range(1, self._config.restarts or 1):
            store_query_counts(self._preflight.query_counter, self._store)
            inputs = replace(
                self._inputs, preflight=self._preflight, config=self._config.create_restart(index),
                baseline_run=None, parent_settings=self._store.requested_settings,
            )  # fmt: skip
            run = run_job(
                inputs, self._search_config.context.eps, directory and directory / f"restart-{index + 1}"
            )
            self._restart_runs.append(run)
            self._tracker.add_open_set_names(run.summary["open_classes"])
            if run.summary["unfinished"]:
                return

    def _create_plan(self, budget: int) -> Plan:
        context = replace(self._search_config.context, budget=budget)
        return Plan(self._config.attack, context, self._config.parameters, *self._plan.traits)

    def _adapt_plan(self, plan: Plan) -> Plan:
        """Adapt `plan` to the model's output traits. A resumed run reuses the stored traits, since their
        detection is not deterministic.
        """
        behaviour, context = self._preflight.behaviour, self._search_config.context
        has_coarse_scores = bool(self._score_limitation) and context.has_scores
        detected_traits = OutputTraits(has_coarse_scores, behaviour.noisy, behaviour.noisy_labels)
        traits = OutputTraits(**self._store.get_metadata("output_traits", detected_traits._asdict()))
        self._store.set_metadata("output_traits", traits._asdict())
        return Plan(self._config.attack, context, self._config.parameters, *traits) if any(traits) else plan

    def _run_stage(self, stage: Stage) -> bool:
        """Run `stage`. Return False if `time_limit` expired before it finished."""
        if not (groups := self._tracker.get_pending_groups(stage)):
            return True
        start_time = time.perf_counter()
        runner = self._create_stage_runner(stage, PendingQueue(groups))
        runner.run(lambda: self._handle_tick(runner))
        self._handle_tick(runner)
        self._query_count += runner.query_count
        if self._plan.label_check and stage is self._plan.label_check.stage:
            self._check_seconds = time.perf_counter() - start_time
        if stage is self._plan.stages[0]:
            self._store.set_metadata("crew", runner.parallelism)
        return not self._tracker.get_pending_groups(stage)

    @property
    def _is_time_limit_expired(self) -> bool:
        time_limit = self._config.time_limit or math.inf
        return time.perf_counter() - self._inputs.started >= time_limit or self._inputs.should_stop()

    def _handle_replay_tick(self) -> bool:
        self._report_progress(0)
        return self._is_time_limit_expired

    def _handle_tick(self, runner: StageRunner) -> None:
        query_count = self._query_count + runner.query_count
        # Stop only after at least one query or result, even if `time_limit` has expired.
        if self._is_time_limit_expired:
            runner.stopped |= bool(query_count or self._tracker.recorded_count)
        self._report_progress(query_count)

    def _report_progress(self, query_count: int) -> None:
        if on_progress := self._inputs.on_progress:
            status_counts = self._tracker.statuses
            counts = (
                status_counts.total() - status_counts[UNFINISHED],
                status_counts[FOOLED],
                status_counts[HELD],
                query_count,
            )
            on_progress(Progress(len(self._indices), *counts, time.perf_counter() - self._search_started))

    def _create_resources(self, stage: Stage, queue: PendingQueue) -> SearchResources:
        tracker, label_check = self._tracker, self._plan.label_check
        results = {} if stage is self._plan.stages[0] else dict(tracker.results)
        record: RecordWithState = tracker.record
        if label_check and stage in (label_check.stage, label_check.extension):
            results = {index: result._replace(queries=0) for index, result in results.items()}
            record = tracker.record_check if stage is label_check.stage else tracker.record_replacement
        decoded_images = self._preflight.decoded_images
        storage = StageStorage(self._store, get_state_name(self._plan, stage), record)
        return SearchResources(queue.take, self._images, results, storage.record, storage, decoded_images)

    def _create_stage_runner(self, stage: Stage, queue: PendingQueue) -> StageRunner:
        preflight, resources = self._preflight, self._create_resources(stage, queue)
        if not self._config.ray:
            processor = RequestProcessor(self._search_config, stage, preflight.victim, resources)
            return Scheduler(processor, len(queue), len(self._indices), preflight.model.thread_count)
        from fissure.engine.cluster import driver, messages

        if self._cluster is None:
            actor_config = messages.ActorConfig.create(
                self._search_config, self._plan.traits, preflight, self._store.keeps_checkpoints
            )
            self._cluster = self._cleanup.enter_context(closing(driver.Cluster(actor_config)))
        return driver.Dispatcher(
            self._cluster, self._plan.all_stages.index(stage), stage.attack.group_size, queue,
            len(self._indices), resources, preflight.query_counter,
        )  # fmt: skip

    def _publish_results(
        self, start_time: float, notes: list[str], doubts: list[str], is_interrupted: bool
    ) -> Run:
        preflight, store = self._preflight, self._store
        seconds = {
            "preflight": self._search_started - start_time,
            "search": time.perf_counter() - self._search_started - self._check_seconds,
            LABEL_CHECK: self._check_seconds,
        }
        worst_case = WorstCase(
            self._tracker.get_rows(), self._restart_runs, self._config.restarts or 1, self._replay
        )
        worst_case.copy_successes(store, image_codec.get_suffix(self._config.eight_bit))
        summary = build_summary(
            preflight, self._config, self._plan, store, self._tracker, worst_case, self._score_limitation,
            doubts, seconds, self._inputs.provenance,
        )  # fmt: skip
        summary["preflight"]["notes"] += notes
        if self._cluster and self._cluster.devices:
            summary["device"] = device = min(self._cluster.devices)
            summary["preflight"]["facts"]["device"] = f"{device}, on {len(self._cluster.actors)} Ray actor(s)"
        class_names = preflight.model.setup.class_names or ()
        run = Run(
            summary, list(worst_case.rows.values()), store.directory, class_names, (), store.image_spool
        )
        try:
            self._compare_with_baseline(run, is_interrupted)
        finally:
            # If the baseline's model fails, the run is published with an undecided outcome.
            if store.directory:
                store.flush()
                with wrap_write_errors(store.directory):
                    pipeline = self._search_config.pipeline
                    publish_run(run, lambda: save_example_images(run, self._images, pipeline))
        return run

    def _compare_with_baseline(self, run: Run, is_interrupted: bool) -> None:
        if not (self._baseline and self._replay):
            return
        summary = self._baseline.summarise_replay(self._replay, self._config.max_drop or 0)
        run.summary["baseline"] = summary
        if not is_interrupted and self._replay.is_complete and run.summary["verdict"] == COMPLETE:
            self._baseline.compare_run(
                run, self._replay, summary, self._images, self._indices, self._create_baseline_config
            )
