"""Statistics derived from a run's results: the success curve and per-class success rates."""

import statistics
from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

from fissure.engine.results.intervals import compute_wilson_interval
from fissure.engine.results.result import FOOLED, HELD, Result
from fissure.engine.results.run import Run

_MAX_POINTS = 200
_MAX_CLASS_COUNT, _MAX_PREDICTION_COUNT = 10, 3


class ClassStatistics(NamedTuple):
    name: str
    fooled_count: int
    attacked_count: int
    median_queries: float
    top_predictions: list[tuple[str, int]]


def compute_success_curve(run: Run) -> list[tuple[int, float]]:
    """Return (query count, fraction of the attacked images fooled within that count) pairs."""
    budget, attacked_count = run.summary["total_budget"], run.summary["clean_correct"]
    success_queries = np.sort([result.queries for result in run.results if result.status == FOOLED])
    query_counts = np.unique(success_queries)
    if len(query_counts) > _MAX_POINTS:
        query_counts = np.geomspace(1, budget, _MAX_POINTS).round()
    query_counts = np.union1d(query_counts, [1, budget]).astype(int)
    success_rates = np.searchsorted(success_queries, query_counts, side="right") / max(attacked_count, 1)
    return list(zip(query_counts.tolist(), success_rates.tolist(), strict=True))


def count_late_successes(run: Run) -> int:
    """Count the successes in the second half of the budget. Return 0 if they are under 1% of the images that
    still held at half the budget.
    """
    half_budget = run.summary["total_budget"] / 2
    late_count = sum(result.status == FOOLED and result.queries > half_budget for result in run.results)
    return late_count if run.summary["held"] and 100 * late_count >= late_count + run.summary["held"] else 0


def get_regressed_results(run: Run) -> list[Result]:
    """Return the results of the images that held only in the baseline."""
    change = (baseline := run.summary.get("baseline")) and baseline["change"]
    names = set(change["regressed"] if change else ())
    return [result for result in run.results if result.image in names]


def find_weakest_classes(run: Run) -> list[ClassStatistics]:
    """Rank classes by the lower bound of their success rate, so that a single image cannot rank first."""
    if run.summary["settings"].get("criterion") and not any(result.reference for result in run.results):
        return []  # only a --pairs run has classes: match and mismatch
    results_by_label: dict[int | None, list[Result]] = defaultdict(list)
    for result in run.results:
        if result.status in (FOOLED, HELD):
            results_by_label[result.label].append(result)
    class_statistics = []
    for label, results in results_by_label.items():
        if prediction_counts := Counter(result.prediction for result in results if result.status == FOOLED):
            median_queries = statistics.median(
                result.get_cost(run.summary["total_budget"]) for result in results
            )
            top_predictions = [
                (run.get_class_name(index), count)
                for index, count in prediction_counts.most_common(_MAX_PREDICTION_COUNT)
            ]
            class_statistics.append(
                ClassStatistics(
                    run.get_class_name(label),
                    prediction_counts.total(),
                    len(results),
                    median_queries,
                    top_predictions,
                )
            )
    class_statistics.sort(
        key=lambda row: (
            -compute_wilson_interval(row.fooled_count, row.attacked_count)[0],
            row.median_queries,
        )
    )
    return class_statistics[:_MAX_CLASS_COUNT]
