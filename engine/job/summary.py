"""Assembly of summary.json from a job's results, settings and counters."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, cast

from fissure.engine.core.tasks import CLASSIFICATION
from fissure.engine.core.versions import get_versions
from fissure.engine.job import search_checks
from fissure.engine.job.extension import EARLIER_BUDGETS
from fissure.engine.job.task_setup import find_task_faults
from fissure.engine.job.tracker import LABEL_CHECK, SUPERSEDED, ResultTracker
from fissure.engine.job.worst_case import WorstCase
from fissure.engine.preflight.result import PreflightResult
from fissure.engine.results import metrics
from fissure.engine.results.min_eps import compute_min_eps_metrics
from fissure.engine.results.result import EVALUATED, FOOLED, LEFT_OUT, REPLAY, Result
from fissure.engine.results.run import FORMAT
from fissure.engine.results.store import RunStore
from fissure.engine.results.summary import Metrics, RestartRow, Summary
from fissure.engine.scheduler.plan import Plan
from fissure.engine.scheduler.run_config import RunConfig
from fissure.engine.victim.victim import PURPOSES, QueryCounter


def build_summary(
    preflight: PreflightResult, config: RunConfig, plan: Plan, store: RunStore, tracker: ResultTracker,
    worst_case: WorstCase, score_limitation: str | None, job_causes: list[str],
    seconds: dict[str, float], provenance: Mapping[str, Any],
) -> Summary:  # fmt: skip
    """Build the summary. Drain `preflight.query_counter`, and add it and `seconds` to `store`'s totals."""
    report, criterion = preflight.report, preflight.criterion
    is_labelled, is_targeted = preflight.labels is not None, config.target is not None
    search_results = list(worst_case.search_rows.values())
    restart_summaries = [run.summary for run in worst_case.restart_runs]
    search_check_messages = [
        *report.doubts,
        *job_causes,
        *_find_setup_faults(search_results, preflight, config.trust_setup),
        *metrics.find_name_faults(search_results, tracker.open_set_names, config.trust_setup),
        *search_checks.find_inconclusive_causes(search_results, plan, score_limitation),
    ]
    doubts = search_check_messages or next((s["doubts"] for s in restart_summaries if s["doubts"]), [])
    rows, results = worst_case.rows, list(worst_case.rows.values())
    run_metrics = metrics.compute_metrics(results, config.total_budget, is_labelled, is_targeted, doubts)
    fooled_by = Counter(result.attack for result in results if result.attack and result.status == FOOLED)
    other_queries, digests = store_query_counts(preflight.query_counter, store), store.get_digests()
    other_queries |= {
        key: other_queries.get(key, 0) + count for key, count in worst_case.query_counts.items()
    }
    parameters = {stage.name: stage.attack.get_settings() for stage in plan.stages}
    summary = {
        "format": FORMAT,
        **run_metrics,
        "gate": metrics.evaluate_gate(run_metrics, config.min_robust_accuracy),
        "baseline": None,
        "fooled_by": {stage.name: 0 for stage in plan.stages} | fooled_by,
        "auto": plan.reason,
        "label_check": _summarise_label_check(plan, search_results, restart_summaries, doubts),
        "left_out": tracker.statuses[LEFT_OUT],
        "other_queries": other_queries,
        "open_classes": tracker.open_set_names,
        "labelled": is_labelled,
        "randomised": preflight.behaviour.randomised,
        "norm": config.norm or "linf",
        "perturb": config.perturb or "input",
        "task": criterion.task if criterion else CLASSIFICATION,
        "model": preflight.model.name,
        "device": preflight.device.name,
        **store.get_metadata("crew", {}),
        "settings": store.get_metadata("settings") | {"parameters": parameters},
        "images_sha256": metrics.hash_images(
            digests[index] for index, row in rows.items() if row.status in EVALUATED
        ),
        **provenance,
        "preflight": {"facts": dict(report.facts), "ranking": report.ranking, "notes": list(report.notes)},
        "versions": get_versions(),
        "seconds": _add_to_totals(store, "seconds", seconds),
    }
    if preflight.label_mapping and preflight.label_mapping.class_names:
        summary["label_names"] = preflight.label_mapping.class_names
    if config.max_eps:
        summary |= compute_min_eps_metrics(results, config.max_eps, is_labelled, is_targeted, doubts)
    if config.restarts:
        search_metrics = metrics.compute_metrics(
            search_results, 0, is_labelled, is_targeted, search_check_messages
        )
        summary["restarts"] = _list_restarts(config, [search_metrics, *restart_summaries])
    if earlier_budgets := store.get_metadata(EARLIER_BUDGETS):
        summary[EARLIER_BUDGETS] = earlier_budgets
    return cast(Summary, summary)


def _find_setup_faults(results: Sequence[Result], preflight: PreflightResult, trust_setup: bool) -> list[str]:
    if preflight.criterion:
        return find_task_faults(results, preflight.criterion, trust_setup)
    return metrics.find_setup_faults(
        results, preflight.decoder.classes, preflight.labels is not None, trust_setup
    )


def _summarise_label_check(
    plan: Plan, results: Sequence[Result], restart_summaries: Sequence[Summary], doubts: list[str]
) -> dict[str, Any] | None:
    if not plan.label_check:
        return None
    totals = plan.label_check.create_summary(results)
    for check_summary in filter(None, (summary["label_check"] for summary in restart_summaries)):
        totals["images"] += check_summary["images"]
        totals["fooled"] += check_summary["fooled"]
        totals["extended"] |= check_summary["extended"]
    return totals | {"only_doubt": doubts == [search_checks.find_failed_check(results, plan)]}


def _list_restarts(config: RunConfig, search_metrics: Sequence[Metrics]) -> list[RestartRow]:
    return [
        {
            "seed": config.create_restart(index).seed if index else config.seed,
            "fooled": row["fooled"],
            "robust_accuracy": row["robust_accuracy"],
            "success_rate": row["success_rate"],
        }
        for index, row in enumerate(search_metrics)
        if not row["unfinished"]
    ]


def store_query_counts(query_counter: QueryCounter, store: RunStore) -> dict[str, int]:
    """Drain `query_counter` into the `other_queries` totals in `store`, and return the updated totals."""
    row_counts = query_counter.drain()
    keys = (*PURPOSES, LABEL_CHECK, SUPERSEDED, *[REPLAY] * (REPLAY in row_counts))
    return _add_to_totals(store, "other_queries", {key: row_counts[key] for key in keys})


def _add_to_totals[T: (int, float)](store: RunStore, name: str, increments: Mapping[str, T]) -> dict[str, T]:
    """Add `increments` to the totals stored under `name`, and return the updated totals."""
    stored_totals = store.get_metadata(name, {})
    totals = {
        key: increments.get(key, 0) + stored_totals.get(key, 0) for key in {**increments, **stored_totals}
    }
    store.set_metadata(name, totals)
    return totals
