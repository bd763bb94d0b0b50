"""`fissure mitigations`."""

import json
from dataclasses import asdict
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from fissure.cli import attack, options
from fissure.cli.display import open_progress_bar, print_message, print_table
from fissure.engine.report import mitigations as formatting
from fissure.engine.report.formatting import escape_control_characters

_FLAG_ANNOTATIONS = {
    "out": Annotated[Path, Option(metavar="DIR", help="Output directory. Rerun the command to resume.")],
    "eps": Annotated[list[str] | None, Option(metavar="E", help="The perturbation's bound. Default: 8/255.")],
    "jpeg_quality": Annotated[
        int | None, Option(metavar="Q", help="The service's JPEG quality. Default: 75.")
    ],
    "query_caps": Annotated[
        list[int] | None,
        Option(
            "--query-cap", metavar="N", help="Query limit per client. Repeatable. Default: 10, 100 and 1000."
        ),
    ],
}


def _create_signature() -> Signature:
    """Return the applicable parameters of `fissure attack`, with `setup` replacing the model flags."""
    model_flags = signature(options.add_model_flags()(lambda setup: None)).parameters
    added_parameters = (
        Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=None) for name in ("query_caps", "setup")
    )
    parameters = [*signature(attack.attack).parameters.values(), *added_parameters]
    return Signature(
        [
            parameter.replace(annotation=_FLAG_ANNOTATIONS.get(parameter.name, parameter.annotation))
            for parameter in parameters
            if parameter.name not in (*model_flags, *formatting.UNSUPPORTED_OPTIONS)
        ]
    )


def _print_mitigations(setup: Any, as_json: bool, **keywords: Any) -> None:
    """Measure the robustness gained by label-only output, query limits and JPEG re-encoding."""
    from fissure.engine.api.mitigations import MITIGATIONS_FILE, measure_mitigations

    if keywords["jpeg_quality"] is None:
        del keywords["jpeg_quality"]
    with open_progress_bar() as progress:
        entries = measure_mitigations(**keywords, progress=progress, **asdict(setup))
    if as_json:
        print(json.dumps([entry.to_json() for entry in entries], indent=2))
    else:
        print_table(formatting.format_table(entries), left_aligned_count=1)
        print_message()
        for message in (
            *formatting.list_notes(entries),
            formatting.CAVEAT,
            f"Wrote {keywords['out'] / MITIGATIONS_FILE}",
        ):
            print_message(escape_control_characters(message))
    raise Exit(0 if all(entry.is_final for entry in entries) else 3)


_print_mitigations.__signature__ = _create_signature()  # type: ignore[attr-defined]
mitigations = options.add_model_flags()(_print_mitigations)
