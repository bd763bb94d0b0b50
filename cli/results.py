"""`fissure report`, `fissure compare`, `fissure verify` and `fissure bases`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from fissure.cli import options
from fissure.cli.display import print_message, print_pairs, print_table
from fissure.engine.report.formatting import escape_control_characters

RunDirectory = Annotated[Path, Argument(metavar="RUN", help="An output directory of `fissure attack`.")]
_MAX_PRINTED_ROWS = 10


def report(run: RunDirectory) -> None:
    """Regenerate a run's report.html and summary.md. Neither the model nor the images are required."""
    from fissure.engine import write_report

    print_message(f"Wrote {write_report(run)}")


def compare(
    runs: Annotated[
        list[Path], Argument(metavar="RUN RUN...", help="Run directories. The first is the reference.")
    ],
    out: Annotated[Path, Option(metavar="FILE", help="The HTML page to write.")] = Path("comparison.html"),
    as_json: options.Json = False,
) -> None:
    """Compare attacks or models on the same images."""
    from fissure import engine
    from fissure.engine.report import comparison_tables

    entries = engine.compare(*runs, out=out)
    if as_json:
        print(json.dumps([entry.to_json() for entry in entries], indent=2))
        return
    print_table(comparison_tables.format_overview(entries), left_aligned_count=1)
    for entry in entries[1:]:
        print_message(
            f"\n{escape_control_characters(entry.name)} minus "
            f"{escape_control_characters(entries[0].name)}, with paired 95% intervals:"
        )
        print_pairs(
            comparison_tables.format_differences(entry)
            | {"status changes": comparison_tables.format_changes(entry)}
        )
        for image, old_status, new_status in entry.changes[:_MAX_PRINTED_ROWS]:
            print_message(f"  {escape_control_characters(image)}: from {old_status} to {new_status}")
        if entry.changes[_MAX_PRINTED_ROWS:]:
            print_message(f"  and {len(entry.changes) - _MAX_PRINTED_ROWS} more")
        for note in entry.notes:
            print_message(escape_control_characters(f"Note: {note}"))
    print_message(f"\nWrote {out}")


@options.add_model_flags()
def verify(
    run: RunDirectory,
    model: Annotated[
        str | None,
        Option(
            metavar="MODEL",
            help="The run's server or callable, or another model to measure the transfer rate.",
        ),
    ] = None,
    data: Annotated[Path | None, Option(metavar="PATH", help="The dataset path, if it has changed.")] = None,
    setup: Any = None,
    trust_setup: options.TrustSetup = False,
    device: options.Device = "auto",
    max_rate: options.MaxRate = None,
    as_json: options.Json = False,
) -> None:
    """Verify every saved success: its distance from the clean image, and the model's prediction."""
    from fissure import engine

    verification = engine.verify(
        run, model, data, device=device, max_rate=max_rate, trust_setup=trust_setup, **asdict(setup)
    )
    if as_json:
        mismatches = [mismatch._asdict() for mismatch in verification.mismatches]
        print(
            json.dumps(
                asdict(verification) | {"mismatches": mismatches, "passed": verification.passed}, indent=2
            )
        )
    else:
        for file, message in verification.mismatches[:_MAX_PRINTED_ROWS]:
            print_message(escape_control_characters(f"Mismatch in {file}: {message}"))
        checks_text = "distance" if verification.other_model else "distance and prediction"
        result_text = (
            "no mismatch"
            if verification.passed
            else f"FAILED, with {len(verification.mismatches)} mismatch(es)"
        )
        if verification.clean_checked:
            print_message(
                f"Checked the clean prediction of {verification.clean_checked} held or misclassified images."
            )
        if verification.probes_checked:
            print_message(
                f"Compared the model with the run's fingerprint on {verification.probes_checked} probes."
            )
        print_message(f"Checked the {checks_text} of {verification.checked} saved images: {result_text}.")
        if verification.other_model:
            rate_text = (
                f" ({verification.fooled / verification.eligible:.1%})" if verification.eligible else ""
            )
            print_message(
                f"{verification.fooled} of {verification.eligible}{rate_text} transfer to "
                f"{escape_control_characters(verification.other_model)}, "
                "counting those whose clean image it classifies correctly."
            )
    raise Exit(0 if verification.passed else 1)


def bases(
    sources: Annotated[
        list[str], Argument(metavar="BASIS...", help="A basis file, or the name robust or non-robust.")
    ],
    out: Annotated[Path, Option(metavar="FILE", help="The HTML page to write.")] = Path("bases.html"),
    as_json: options.Json = False,
) -> None:
    """Plot patch bases with their energies, and score the transferability between them."""
    from fissure.engine import compare_bases
    from fissure.engine.report.bases import format_score_table

    similarities = compare_bases(*sources, out=out)
    if as_json:
        print(
            json.dumps(
                {similarity.side: similarity.compute_scores() for similarity in similarities}, indent=2
            )
        )
        return
    for similarity in similarities:
        print_table(format_score_table(similarity), left_aligned_count=1)
        print_message()
    print_message(f"Wrote {out}")
