"""An eps series: one run per eps in ascending order, and a top-level summary that combines them."""

from pathlib import Path
from typing import cast

from fissure.engine.core.errors import InputError
from fissure.engine.results.database import DATABASE
from fissure.engine.results.metrics import COMPLETE
from fissure.engine.results.result import UNFINISHED
from fissure.engine.results.run import MARKDOWN_FILE, REPORT_FILE, SUMMARY_FILE, Run, create_series_run
from fissure.engine.results.summary import EpsMetrics, EpsRow, Summary, has_eps_in_grey_levels

MAX_EPS_COUNT = 64
_TOP_LEVEL_FILES = (SUMMARY_FILE, REPORT_FILE, MARKDOWN_FILE)


def get_directory_name(eps: float, is_in_grey_levels: bool) -> str:
    return f"eps-{round(eps * 255)}-255" if is_in_grey_levels else f"eps-{eps!r}"


def require_compatible_directory(output_directory: Path, run_names: list[str]) -> None:
    """Raise InputError unless `output_directory` is unused, or its runs are a prefix of `run_names`.

    Runs execute in ascending eps order, so the first validates the other settings before any file is written.
    """
    is_series = len(run_names) > 1
    stored_names = {path.parent.name for path in output_directory.glob(f"eps-*/{DATABASE}")}
    prefix = f"Cannot resume {output_directory}: it was created with"
    if is_series and stored_names != set(run_names[: len(stored_names)]):
        raise InputError(
            f"{prefix} {', '.join(sorted(stored_names))}. "
            "Only larger eps values can be added. Use a new --out."
        )
    if stored_names and not is_series:
        raise InputError(f"{prefix} several --eps. Use a new --out.")
    if is_series and (output_directory / DATABASE).exists():
        raise InputError(f"{prefix} a single --eps. Use a new --out.")
    existing_names = [name for name in _TOP_LEVEL_FILES if (output_directory / name).exists()]
    if is_series and not stored_names and existing_names:
        raise InputError(
            f"{output_directory} is not a run directory, and its {existing_names[0]} would be overwritten. "
            "Use a new --out."
        )


def delete_stale_summary(directory: Path) -> None:
    """Delete the top-level summary and report, whose verdict is stale once a per-eps run changes."""
    for name in _TOP_LEVEL_FILES:
        (directory / name).unlink(missing_ok=True)


def combine_runs(eps_runs: list[Run], directory: Path | None) -> Run:
    """Combine `eps_runs`. Metrics and gate come from the largest eps; queries and seconds are summed."""
    summaries = [eps_run.summary for eps_run in eps_runs]
    last_summary = summaries[-1]
    inherited_query_count = sum(
        result.queries for eps_run in eps_runs for result in eps_run.results if result.inherited_from
    )
    series_summary: Summary = {
        **last_summary,
        "total_queries": sum(summary["total_queries"] for summary in summaries) - inherited_query_count,
        "other_queries": _sum_by_key([summary["other_queries"] for summary in summaries]),
        "seconds": _sum_by_key([summary["seconds"] for summary in summaries]),
        "by_eps": [_create_eps_row(summary) for summary in summaries],
    }
    # An inconclusive smaller eps does not affect the largest, since inherited successes are verified.
    if last_summary["verdict"] == COMPLETE and any(summary["verdict"] == UNFINISHED for summary in summaries):
        series_summary["verdict"] = UNFINISHED
        if gate := last_summary["gate"]:
            series_summary["gate"] = {**gate, "passed": False}
    return create_series_run(series_summary, eps_runs, directory)


def _sum_by_key[T: (int, float)](counters: list[dict[str, T]]) -> dict[str, T]:
    return {key: sum(counter[key] for counter in counters) for key in counters[0]}


def _create_eps_row(summary: Summary) -> EpsRow:
    eps, is_in_grey_levels = summary["settings"]["eps"], has_eps_in_grey_levels(summary["settings"])
    metrics = cast(EpsMetrics, {key: summary.get(key) for key in EpsMetrics.__annotations__})
    return {"eps": eps, "folder": get_directory_name(eps, is_in_grey_levels), **metrics}
