"""The ranking of a multi-label model's labels by their number of flips."""

import statistics
from collections import Counter, defaultdict

from fissure.engine.core.tasks import parse_label_set
from fissure.engine.report.formatting import format_eps
from fissure.engine.results.result import FOOLED, HELD
from fissure.engine.results.run import Run

_MAX_ROW_COUNT = 20


def format_label_flips(run: Run) -> list[list[str]]:
    """Return a table of the labels that changed in a success, the most frequent first. Empty if none did."""
    has_min_eps = "eps_curve" in run.summary
    attacked_results = [r for r in run.results if r.status in (FOOLED, HELD) and r.clean_prediction_set]
    active_counts, hidden_counts, added_counts = Counter[int](), Counter[int](), Counter[int]()
    costs: dict[int, list[float]] = defaultdict(list)
    for result in attacked_results:
        clean_labels, labels = (
            set(parse_label_set(text or "")) for text in (result.clean_prediction_set, result.prediction_set)
        )
        active_counts.update(clean_labels)
        hidden_counts.update(clean_labels - labels)
        added_counts.update(labels - clean_labels)
        for label in clean_labels ^ labels:
            costs[label].append((result.linf or 0) if has_min_eps else result.queries)
    median_costs = {label: statistics.median_high(values) for label, values in costs.items()}
    ranking = sorted(costs, key=lambda label: (-len(costs[label]), median_costs[label], label))
    rows = [
        [
            run.get_label_name(label),
            f"{len(costs[label]):,} of {len(attacked_results):,}",
            f"{hidden_counts[label]:,} of {active_counts[label]:,}",
            f"{added_counts[label]:,} of {len(attacked_results) - active_counts[label]:,}",
            format_eps(median_costs[label], run.summary["settings"])
            if has_min_eps
            else f"{median_costs[label]:,}",
        ]
        for label in ranking[:_MAX_ROW_COUNT]
    ]
    header = ["Label", "Flipped", "Hidden", "Added", "Median min eps" if has_min_eps else "Median queries"]
    return rows and [header, *rows]
