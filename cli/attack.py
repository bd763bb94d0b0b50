"""`fissure attack`, `fissure demo` and `fissure inspect`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from fissure.cli import options
from fissure.cli.display import open_progress_bar, print_message, print_pairs, print_run
from fissure.engine.core.parsing import parse_assignments
from fissure.engine.report.formatting import get_outcome

if TYPE_CHECKING:
    from fissure.engine import Run

OutputDirectory = Annotated[
    Path, Option(metavar="DIR", help="The run directory. Rerun the command to resume.")
]
LabelColumn = Annotated[
    str | None, Option(metavar="NAME", help="The column or key that contains the labels. Default: inferred.")
]
MaxQueries = Annotated[
    int | None, Option(metavar="N", help="Maximum number of queries to a server. Default: 1000000.")
]
Timeout = Annotated[float | None, Option(metavar="S", help="Server request timeout in seconds. Default: 60.")]
Retries = Annotated[int | None, Option(metavar="N", help="Maximum retries per failed request. Default: 6.")]
Pairs = Annotated[
    Path | None, Option(metavar="FILE", help="For --task embedding: image, reference and match columns.")
]
Split = Annotated[
    str | None, Option(metavar="NAME", help="The split of DATA, such as train. Default: the held-out split.")
]


@options.add_model_flags()
def attack(
    model: options.Model,
    data: Annotated[Path, Argument(metavar="DATA", help=options.DATA_HELP)],
    out: OutputDirectory,
    attack: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Attack name (docs/attacks.md). Repeat for an ensemble. Default: auto."),
    ] = None,
    eps: Annotated[
        list[str] | None,
        Option(
            metavar="E|min",
            help="Perturbation bound. Default: 8/255. Repeatable. `min` minimises eps per image.",
        ),
    ] = None,
    max_eps: Annotated[
        str | None, Option(metavar="E", help="Upper bound of the `--eps min` search. Default: 32/255.")
    ] = None,
    norm: Annotated[
        str | None, Option(metavar="linf|l2", help="The norm that eps bounds. Default: linf.")
    ] = None,
    budget: Annotated[
        int, Option(metavar="N", help="Maximum queries per image. A larger value extends the run in --out.")
    ] = 5000,
    target: Annotated[
        str | None,
        Option(
            metavar="CLASS|random|labels",
            help="The target class; `labels` reads the target column. Multi-label: hide:NAME or add:NAME.",
        ),
    ] = None,
    labels: options.Labels = None,
    label_offset: options.LabelOffset = None,
    label_reading: options.LabelReading = None,
    label_column: LabelColumn = None,
    split: Split = None,
    pairs: Pairs = None,
    setup: Any = None,
    trust_setup: options.TrustSetup = False,
    parameters: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="A parameter of the attack. Repeatable.")
    ] = None,
    prior: Annotated[Path | None, Option(metavar="FILE", help="A prior from `fissure prepare`.")] = None,
    surrogates: Annotated[
        list[Path] | None,
        Option(
            "--surrogate",
            metavar="FILE|timm:NAME",
            help="A model from `fissure export --gradient`, or a timm model. Repeatable.",
        ),
    ] = None,
    pixels: Annotated[
        str, Option(metavar="uint8|float", help="Pixel type. Use `float` to reproduce published results.")
    ] = "uint8",
    perturb: Annotated[
        str | None,
        Option(metavar="input|source", help="`source` applies eps to the file's pixels, before resizing."),
    ] = None,
    jpeg_quality: Annotated[
        int | None,
        Option(metavar="Q", help="JPEG-compress each image before resizing. Implies --perturb source."),
    ] = None,
    feedback: Annotated[
        str,
        Option(
            metavar="scores|label|topK",
            help="Outputs exposed to the attack. topK: the top K labels and scores.",
        ),
    ] = "scores",
    limit: Annotated[int | None, Option(metavar="N", help="Attack a seeded sample of N images.")] = None,
    seed: Annotated[
        int, Option(metavar="N", help="Random seed of the attack. Also the default --sample-seed.")
    ] = 0,
    sample_seed: Annotated[
        int | None, Option(metavar="N", help="Random seed of the --limit sample. Default: --seed.")
    ] = None,
    restarts: Annotated[
        int | None, Option(metavar="N", help="Search with N seeds, and report the worst case per image.")
    ] = None,
    batch_size: Annotated[
        int | None, Option(metavar="N", help="Inference batch size. Default: auto-tuned.")
    ] = None,
    workers: Annotated[
        int | None, Option(metavar="N", help="Worker count. Default: one per core, or 16 for a server.")
    ] = None,
    time_limit: Annotated[
        float | None, Option(metavar="S", help="Stop after S seconds. The run can be resumed.")
    ] = None,
    min_robust_accuracy: Annotated[
        str | None, Option(metavar="P", help="Exit with 1 if robust accuracy is below P, such as 0.4 or 40%.")
    ] = None,
    baseline: Annotated[
        Path | None,
        Option(metavar="RUN", help="Exit with 1 if robust accuracy is significantly below that of RUN."),
    ] = None,
    max_drop: Annotated[
        str | None,
        Option(metavar="P", help="Allowed robust accuracy drop from --baseline, such as 2%. Default: 0."),
    ] = None,
    baseline_model: Annotated[
        str | None, Option(metavar="MODEL", help="The model of --baseline, if it has moved or is not a file.")
    ] = None,
    device: options.Device = "auto",
    ray: Annotated[
        str | None,
        Option(metavar="ADDRESS|local", help="Distribute the images over a Ray cluster's GPUs or cores."),
    ] = None,
    max_rate: options.MaxRate = None,
    max_queries: MaxQueries = None,
    timeout: Timeout = None,
    retries: Retries = None,
    as_json: options.Json = False,
) -> None:
    """Measure a model's robust accuracy on DATA under black-box attack."""
    keywords = dict(locals())
    from fissure.engine import evaluate

    # Every other parameter is a keyword of `evaluate` under the same name.
    del keywords["as_json"], keywords["setup"]
    keywords["parameters"] = parse_assignments(parameters or ())
    with open_progress_bar() as progress:
        run = evaluate(**keywords, progress=progress, **asdict(setup))
    _print_and_exit(run, as_json)


def demo(
    out: OutputDirectory = Path("fissure-demo"),
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Attack a bundled MNIST network, offline."""
    from fissure.engine.api.demo import run_demo

    with open_progress_bar() as progress:
        run = run_demo(out, progress, device)
    _print_and_exit(run, as_json)


def _print_and_exit(run: Run, as_json: bool) -> None:
    if as_json:
        print(json.dumps(run.summary, indent=2))
    else:
        print_run(run)
    raise Exit({"complete": 0, "passed": 0, "failed": 1}.get(get_outcome(run.summary), 3))


@options.add_model_flags()
def inspect(
    model: options.Model,
    data: Annotated[Path | None, Argument(metavar="[DATA]", help=options.DATA_HELP)] = None,
    labels: options.Labels = None,
    label_offset: options.LabelOffset = None,
    label_reading: options.LabelReading = None,
    label_column: LabelColumn = None,
    split: Split = None,
    pairs: Pairs = None,
    setup: Any = None,
    trust_setup: options.TrustSetup = False,
    device: options.Device = "auto",
    max_rate: options.MaxRate = None,
    as_json: options.Json = False,
) -> None:
    """Print the inferred setup of MODEL, and validate it on DATA."""
    from fissure import engine

    report = engine.inspect(
        model, data, labels=labels, label_offset=label_offset, label_reading=label_reading, device=device,
        label_column=label_column, split=split, pairs=pairs, max_rate=max_rate, trust_setup=trust_setup,
        **asdict(setup),
    )  # fmt: skip
    if as_json:
        print(json.dumps(asdict(report), indent=2))
    else:
        print_pairs(report.facts)
        if len(report.ranking) > 1 and not report.refusal:
            print_message("Preprocessing presets, by accuracy:")
            for preset_result in report.ranking:
                print_message(
                    f"  {preset_result['correct']:>4} of {preset_result['images']:<4} "
                    f"{preset_result['flags']}"
                )
        for note in report.notes:
            print_message(f"Note: {note}")
        if report.weakness:
            print_message(f"Needs --attack auto: {report.weakness}")
        for cause in report.doubts:
            print_message(f"Inconclusive: {cause}")
    if report.refusal:
        raise engine.InputError(report.refusal)
    raise Exit(3 if report.doubts else 0)
