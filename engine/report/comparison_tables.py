"""Text formatting of a run comparison, shared by the terminal and the HTML page."""

from collections import Counter
from collections.abc import Sequence

from fissure.engine.report.formatting import format_count, format_median_min_eps, format_percent, format_title
from fissure.engine.results.comparison import ComparisonEntry, Difference, has_comparable_queries
from fissure.engine.results.summary import RateKey
from fissure.engine.results.task_text import format_thresholds

_RATE_KEYS: tuple[RateKey, ...] = ("clean_accuracy", "robust_accuracy", "success_rate")


def format_overview(entries: Sequence[ComparisonEntry]) -> list[list[str]]:
    """Return a table with one row per metric and one column per run."""
    has_min_eps = "eps_curve" in entries[0].run.summary

    def format_column(entry: ComparisonEntry) -> list[str]:
        summary = entry.run.summary
        query_statistics = (
            summary[key] if has_comparable_queries(summary) else None
            for key in ("mean_queries", "median_queries")
        )
        names = [entry.name, summary["model"], summary["settings"]["attack"], summary["settings"]["feedback"]]
        return [
            *names,
            *(format_percent(summary[key]) for key in _RATE_KEYS),
            *(
                [format_median_min_eps(summary)]
                if has_min_eps
                else map(format_count, (*query_statistics, entry.adjusted_mean))
            ),
        ]

    row_headers = ["Run", "Model", "Attack", "Feedback", *map(format_title, _RATE_KEYS)]
    row_headers += (
        ["Median min eps"] if has_min_eps else ["Mean queries", "Median queries", "Success-adjusted mean"]
    )
    table = [list(row) for row in zip(row_headers, *map(format_column, entries), strict=True)]
    if criteria := [c for entry in entries if (c := entry.run.summary["settings"].get("criterion"))]:
        table.insert(2, ["Threshold", *map(format_thresholds, criteria)])
    return table


def format_differences(entry: ComparisonEntry) -> dict[str, str]:
    return {
        format_title(key): _format_difference(key, difference)
        for key, difference in entry.differences.items()
    }


def _format_difference(key: str, difference: Difference) -> str:
    scale, unit = (
        (100, " points") if key in _RATE_KEYS else (255, " grey levels") if key == "mean_min_eps" else (1, "")
    )
    value, low, high = (f"{estimate * scale:+,.1f}" for estimate in difference[:3])
    verdict = (
        "no significant difference"
        if not difference.is_significant
        else "higher"
        if difference.low > 0
        else "lower"
    )
    return f"{value}{unit} ({low} to {high}, on {difference.images:,} images): {verdict}"


def format_changes(entry: ComparisonEntry) -> str:
    transition_counts = Counter((change.before, change.after) for change in entry.changes).most_common()
    return (
        ", ".join(f"{count} from {before} to {after}" for (before, after), count in transition_counts)
        or "none"
    )
