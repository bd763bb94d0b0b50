"""Continuation of a stored run with a larger `--budget` or more `--restarts`."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from fissure.engine.core.errors import InputError
from fissure.engine.job.stage_storage import get_state_name
from fissure.engine.job.tracker import LABEL_CHECK, SUPERSEDED, get_pending_stages
from fissure.engine.results.database import wrap_write_errors
from fissure.engine.results.result import HELD, Result
from fissure.engine.results.run import delete_published_files
from fissure.engine.results.store import RunStore
from fissure.engine.scheduler.label_check import STAGE_NAME
from fissure.engine.scheduler.plan import Plan

EARLIER_BUDGETS = "earlier_budgets"


def get_extensible_settings(
    stored_settings: Mapping[str, Any], settings: dict[str, Any],
    collect_earlier_settings: Callable[[int], dict[str, Any]],
) -> dict[str, Any]:  # fmt: skip
    """Return `settings` at the stored budget and restart count, where those are smaller.

    `collect_earlier_settings` returns the settings at a budget, on which some parameters depend.
    """
    stored_budget, stored_restarts = stored_settings.get("budget"), stored_settings.get("restarts")
    if stored_budget and stored_budget < settings["budget"]:
        if settings["max_eps"] and stored_settings.get("max_eps"):
            raise InputError("--eps min cannot continue with a larger --budget. Use a new --out.")
        settings = collect_earlier_settings(stored_budget)
    if (stored_restarts or 1) < (settings["restarts"] or 1):
        settings = settings | {"restarts": stored_restarts}
    return settings


def extend_run(
    store: RunStore, results: dict[int, Result], indices: Sequence[int], create_plan: Callable[[int], Plan],
    series_directory: Path | None,
) -> None:  # fmt: skip
    """Store the new settings, and remove the old budget's `held` results from `store` and `results`.

    Those images pass through every stage again, and each stage continues from its final state.
    """
    # Delete the published files first, so that a crash cannot leave stale metrics with new results.
    for directory in filter(None, (series_directory, store.directory)):
        with wrap_write_errors(directory):
            delete_published_files(directory)
    old_settings = store.get_metadata("settings")
    if (old_budget := old_settings["budget"]) == store.requested_settings["budget"]:
        store.apply_requested_settings([], {}, {})
        return
    state_names = {}
    if store.states.has_checkpoints:
        plan = create_plan(old_budget)
        stages = get_pending_stages(plan, results, indices, old_settings["seed"])
        state_names = {index: get_state_name(plan, stages[index]) for index in stages.keys() & results.keys()}
    held_results = {index: r for index, r in results.items() if r.status == HELD and r.attack}
    metadata = {
        EARLIER_BUDGETS: [*store.get_metadata(EARLIER_BUDGETS, []), old_budget],
        "other_queries": _count_as_abandoned(
            store.get_metadata("other_queries", {}),
            list(held_results.values()),
            old_budget * len(old_settings["attack"].split(" + ")),
        ),
    }
    store.apply_requested_settings(held_results, state_names, metadata)
    for index in held_results:
        del results[index]


def _count_as_abandoned(
    totals: Mapping[str, int], held_results: Sequence[Result], total_budget: int
) -> dict[str, int]:
    """Move the query counts of `held_results` to the `abandoned` total. A continued search later subtracts
    its own queries from that total.
    """
    replaced_count = sum(result.attack == STAGE_NAME for result in held_results)
    superseded_count = min(totals.get(SUPERSEDED, 0), replaced_count * total_budget)
    moved_count = sum(r.queries for r in held_results) + totals.get(LABEL_CHECK, 0) + superseded_count
    return {
        **totals,
        "abandoned": totals.get("abandoned", 0) + moved_count,
        LABEL_CHECK: 0,
        SUPERSEDED: totals.get(SUPERSEDED, 0) - superseded_count,
    }
