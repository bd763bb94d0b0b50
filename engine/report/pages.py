"""HTML pages for a run, a run comparison and bases. Each is one self-contained file without scripts."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from fissure.engine.core.errors import InputError, get_first_line
from fissure.engine.core.files import atomic_write
from fissure.engine.report import (
    analysis,
    bases,
    charts,
    comparison_tables,
    formatting,
    gallery,
    markdown,
    mitigations,
    release_text,
)
from fissure.engine.report.label_flips import format_label_flips
from fissure.engine.report.surrogate_advice import format_surrogate_advice
from fissure.engine.results.comparison import ComparisonEntry, has_comparable_queries
from fissure.engine.results.database import wrap_write_errors
from fissure.engine.results.mitigations import Mitigation
from fissure.engine.results.result import ERROR
from fissure.engine.results.run import MARKDOWN_FILE, REPORT_FILE, Run, load_run
from fissure.engine.results.similarity import Similarity
from fissure.engine.results.summary import Settings, Summary

_GENERATOR_TAG = '<meta name="generator" content="fissure comparison">'
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("fissure.engine.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals |= {
    "formatting": formatting,
    "comparison_tables": comparison_tables,
    "bases": bases,
    "mitigations": mitigations,
    "release_text": release_text,
}


def publish_run(run: Run, prepare_report: Callable[[], None] = lambda: None) -> None:
    """Write the result files, and then the report. A failure in the report is logged, not raised."""
    assert run.directory
    for name in (REPORT_FILE, MARKDOWN_FILE):  # prevents a stale file if rendering fails
        (run.directory / name).unlink(missing_ok=True)
    run.write_files()
    try:
        _write_markdown(run)
        prepare_report()
        _write_run_report(run)
    except Exception as error:
        logging.getLogger("fissure").warning(
            f"The results are saved, but {REPORT_FILE} could not be written: {type(error).__name__}: "
            f"{get_first_line(error)}. Rerun the command to write it."
        )


def write_report(run: Run | str | Path) -> Path:
    """Regenerate report.html and summary.md. Neither the model nor the data is required."""
    run = load_run(run)
    if run.directory is None:
        raise InputError("This run has no directory. Pass `out` to `evaluate`.")
    try:
        for eps_run in (*run.parts, run):
            _write_run_report(eps_run)
            _write_markdown(eps_run)
    except (LookupError, TypeError, ValueError, jinja2.UndefinedError) as error:
        raise InputError(
            f"The run in {run.directory} is corrupt: {get_first_line(error)}. "
            "Rerun its command to rewrite the files."
        ) from error
    return run.directory / REPORT_FILE


def _write_markdown(run: Run) -> None:
    assert run.directory
    with atomic_write(run.directory / MARKDOWN_FILE) as temporary_path:
        temporary_path.write_text(markdown.render_summary(run), encoding="utf-8")


def _write_run_report(run: Run) -> None:
    assert run.directory
    largest_eps_run = run.parts[-1] if run.parts else run
    _write_page(
        run.directory / REPORT_FILE,
        "report.html",
        run=run,
        surrogate_advice=format_surrogate_advice(run.summary),
        curve=_plot_success_curves([largest_eps_run]),
        late_success_count=analysis.count_late_successes(largest_eps_run),
        eps_chart=_plot_eps_series(run.summary),
        weakest_classes=analysis.find_weakest_classes(largest_eps_run),
        regressed_results=analysis.get_regressed_results(run),
        label_flips=format_label_flips(largest_eps_run),
        examples=gallery.load_examples(largest_eps_run),
        errors=[result for result in run.results if result.status == ERROR],
    )


def write_comparison(entries: Sequence[ComparisonEntry], path: Path) -> None:
    runs = [entry.run for entry in entries]
    curves = _plot_success_curves(runs) if all(has_comparable_queries(run.summary) for run in runs) else None
    _write_comparison_page(
        path,
        "comparison.html",
        entries=entries,
        curves=curves,
        eps_curves=_plot_eps_curves([run.summary for run in runs]),
    )


def write_mitigations(entries: Sequence[Mitigation], path: Path) -> None:
    _write_comparison_page(path, "mitigations.html", entries=entries)


def write_bases(similarities: Sequence[Similarity], path: Path) -> None:
    _write_comparison_page(path, "bases.html", similarities=similarities)


def _write_comparison_page(path: Path, template: str, **context: Any) -> None:
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(f"Cannot write the page {path}. --out must be a file in an existing directory.")
    if path.exists() and path.stat().st_size:
        with path.open("rb") as file:
            if _GENERATOR_TAG.encode() not in file.read(1000):
                raise InputError(
                    f"{path} is not a comparison page, and would be overwritten. Use a new --out."
                )
    with wrap_write_errors(path.parent):
        _write_page(path, template, generator_tag=Markup(_GENERATOR_TAG), **context)


def _plot_success_curves(runs: Sequence[Run]) -> Markup:
    return charts.plot_success_by_queries(
        [*map(analysis.compute_success_curve, runs)], runs[0].summary["total_budget"]
    )


def _get_eps_curve(summary: Summary) -> tuple[charts.Points, charts.Points, charts.Points]:
    """The primary metric by eps, with its lower and upper bounds."""
    metric_key = formatting.get_metric_key(summary)
    rates, lower_bounds, upper_bounds = [], [], []
    for row in formatting.get_eps_rows(summary):
        rate, interval = formatting.get_rate_estimate(row, metric_key)
        if row["verdict"] == "complete" and rate is not None and interval:
            rates.append((row["eps"], rate))
            lower_bounds.append((row["eps"], interval[0]))
            upper_bounds.append((row["eps"], interval[1]))
    return rates, lower_bounds, upper_bounds


def _plot_eps_series(summary: Summary) -> Markup | None:
    return _plot_by_eps(_get_eps_curve(summary), summary["settings"])


def _plot_eps_curves(summaries: Sequence[Summary]) -> Markup | None:
    return _plot_by_eps([_get_eps_curve(summary)[0] for summary in summaries], summaries[0]["settings"])


def _plot_by_eps(curves: Sequence[charts.Points], settings: Settings) -> Markup | None:
    if min(map(len, curves)) < 2:
        return None
    labels = {eps: formatting.format_eps(eps, settings) for curve in curves for eps, _ in curve}
    return charts.plot_by_eps(labels, curves)


def _write_page(path: Path, template: str, **context: Any) -> None:
    page = _TEMPLATES.get_template(template).render(context)
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(page, encoding="utf-8", errors="backslashreplace")
