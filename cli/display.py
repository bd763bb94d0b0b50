"""Terminal output. Results go to standard output, and progress to standard error."""

import io
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TextIO

from fissure.engine.report import formatting, release_text
from fissure.engine.report.formatting import escape_control_characters

if TYPE_CHECKING:
    from fissure.engine import Progress, Run
    from fissure.engine.results.summary import BaselineSummary

_MAX_PRINTED_ERRORS = 3
_MAX_TABLE_WIDTH = 1_000_000  # so that rich never wraps or truncates a cell


def print_message(text: str = "", file: TextIO | None = None) -> None:
    print("\n".join(map(escape_control_characters, text.split("\n"))), file=file)


def print_pairs(pairs: Mapping[str, Any]) -> None:
    name_width = max(map(len, pairs))
    for name, value in pairs.items():
        print_message(f"{name[0].upper() + name[1:]:<{name_width}}  {escape_control_characters(value)}")


def print_table(rows: Sequence[Sequence[str]], left_aligned_count: int = 0) -> None:
    """Print `rows` as plain text. Columns after the first `left_aligned_count` are right-aligned."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table.grid(padding=(0, 2))
    for index in range(len(rows[0])):
        table.add_column(justify="left" if index < left_aligned_count else "right")
    for row in rows:
        table.add_row(
            *(Text(escape_control_characters(cell)) for cell in row)
        )  # Text is not parsed as markup
    # Render to a buffer: on a closed pipe, rich exits with status 1, which is reserved for a failed gate.
    buffer = io.StringIO()
    Console(file=buffer, width=_MAX_TABLE_WIDTH, force_terminal=False).print(table)
    print(buffer.getvalue(), end="")


@contextmanager
def open_progress_bar() -> Iterator[Callable[[Progress], None]]:
    from rich import progress as rich
    from rich.console import Console

    columns = (
        rich.BarColumn(bar_width=20),
        rich.MofNCompleteColumn(),
        "{task.description}",
        rich.TimeRemainingColumn(),
    )
    console = Console(stderr=True)
    with rich.Progress(
        *columns, console=console, transient=True, auto_refresh=False, disable=not console.is_terminal
    ) as progress_bar:
        task_id, next_log_seconds = progress_bar.add_task("starting", total=None), 30.0
        start_time, next_refresh_seconds = time.monotonic(), 0.0

        def update_progress(progress: Progress) -> None:
            nonlocal next_log_seconds, next_refresh_seconds
            # Rate-limited, since rendering holds the GIL that the workers need between steps.
            # `progress.seconds` is reset for each eps and restart.
            if (seconds := time.monotonic() - start_time) < next_refresh_seconds:
                return
            next_refresh_seconds = seconds + 0.25
            query_rate = progress.queries / max(progress.seconds, 1e-9)
            attacked_count = progress.fooled + progress.held
            description = f"images, {progress.fooled} of {attacked_count} fooled, {query_rate:,.0f} queries/s"
            progress_bar.update(
                task_id, total=progress.images, completed=progress.done, description=description, refresh=True
            )
            if not console.is_terminal and seconds >= next_log_seconds:
                next_log_seconds = seconds + 30
                print_message(f"{progress.done}/{progress.images} {description}", sys.stderr)

        progress_bar.refresh()
        yield update_progress


def _format_baseline(baseline: BaselineSummary) -> dict[str, str]:
    return {
        "baseline": release_text.format_baseline_outcome(baseline),
        **release_text.format_baseline_figures(baseline),
    }


def print_run(run: Run) -> None:
    from fissure.engine.report.surrogate_advice import format_surrogate_advice

    summary, settings = run.summary, run.summary["settings"]
    facts, eps = summary["preflight"]["facts"], formatting.format_eps_setting(settings)
    baseline = summary.get("baseline")
    eps += " on float pixels" * (settings["pixels"] == "float")
    fields = {
        "model": f"{summary['model']} on {facts['device']}",
        **{name: facts.get(name) for name in ("preprocessing", "resizing", "task", "labels")},
        "attack": f"{settings['attack']}, {formatting.format_objective(settings['target'])}, "
        f"eps {eps} {formatting.format_perturbation_point(settings)}, budget {settings['budget']:,}",
        "auto selected": summary["auto"],
        **formatting.format_metrics(summary),
        "verdict": summary["verdict"],
        "gate": summary["gate"] and formatting.format_gate(summary),
        **(_format_baseline(baseline) if baseline else {}),
        "report": run.directory and run.directory / "report.html",
    }
    print_pairs({name: value for name, value in fields.items() if value})
    if formatting.get_eps_rows(summary):
        print_message()
        print_table(formatting.format_eps_table(summary))
    messages = [
        f"Note: {note}" for note in (*summary["preflight"]["notes"], *(baseline["notes"] if baseline else ()))
    ]
    if advice := format_surrogate_advice(summary):
        messages.append(advice)
    errors = [result for result in run.results if result.status == "error"]
    messages += [f"Error in {result.image}: {result.detail}" for result in errors[:_MAX_PRINTED_ERRORS]]
    if summary["unfinished"]:
        messages.append(
            "Images that need fewer queries finish first, so these rates are biased. "
            "Rerun the command to resume."
        )
    for message in (*messages, *(f"Inconclusive: {cause}" for cause in summary["doubts"])):
        print_message(escape_control_characters(message))
