"""`fissure bench` and `fissure doctor`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from fissure.cli import attack as attack_command
from fissure.cli import options
from fissure.cli.display import print_message, print_pairs, print_table

if TYPE_CHECKING:
    from fissure.engine.api.benchmark import Timing

_TIME_UNITS = (("days", 86_400), ("h", 3600), ("min", 60))


@options.add_model_flags()
def bench(
    model: options.Model,
    data: Annotated[
        Path | None, Argument(metavar="[DATA]", help="The dataset that sets the image count and size.")
    ] = None,
    device: Annotated[
        list[str] | None, Option(metavar="NAME", help="Device to time. Repeatable. Default: cpu and any GPU.")
    ] = None,
    batch_size: Annotated[
        list[int] | None,
        Option(metavar="N", help="Batch size. Repeatable. Default: 1 and the auto-tuned size."),
    ] = None,
    attack: Annotated[
        list[str] | None, Option(metavar="NAME", help="Attack to time. Repeatable. Default: auto.")
    ] = None,
    seconds: Annotated[float, Option(metavar="S", help="The duration of each round.")] = 1.0,
    limit: Annotated[
        int | None, Option(metavar="N", help="Image count for the estimate. Default: all of DATA, or 1000.")
    ] = None,
    budget: Annotated[int, Option(metavar="N", help="Query budget per image for the estimate.")] = 5000,
    mean_queries: Annotated[
        float | None, Option(metavar="Q", help="Expected mean queries per image. Default: the full --budget.")
    ] = None,
    feedback: Annotated[
        str, Option(metavar="scores|label|topK", help="Model outputs exposed to the attack.")
    ] = "scores",
    surrogates: Annotated[
        list[Path] | None,
        Option("--surrogate", metavar="FILE|timm:NAME", help="A surrogate of the planned run. Repeatable."),
    ] = None,
    workers: Annotated[
        int | None, Option(metavar="N", help="Worker count. Default: one per core, or 16 for a server.")
    ] = None,
    max_rate: options.MaxRate = None,
    max_queries: attack_command.MaxQueries = None,
    timeout: attack_command.Timeout = None,
    retries: attack_command.Retries = None,
    setup: Any = None,
    as_json: options.Json = False,
) -> None:
    """Measure a model's throughput and latency, and estimate a run's duration."""
    from fissure.engine import run_benchmark

    timings = list(
        run_benchmark(
            model, setup, device or (), batch_size or (), attack or ("auto",), seconds, data=data,
            mean_queries=mean_queries, limit=limit, budget=budget, feedback=feedback, surrogates=surrogates,
            workers=workers, max_rate=max_rate, max_queries=max_queries, timeout=timeout, retries=retries,
        )
    )  # fmt: skip
    if as_json:
        print(json.dumps([asdict(timing) for timing in timings], indent=2))
        return
    header = (
        "device",
        "batch",
        "attack",
        "queries/s",
        "model alone",
        "outside it",
        "p50",
        "p90",
        "p99",
        "run",
    )
    print_table([header, *map(_format_timing, timings)])
    assumption = (
        "if every image holds" if mean_queries is None else f"at a mean of {mean_queries:g} per image"
    )
    print_message(
        f"\np50 to p99 are the milliseconds per call. The run has {timings[-1].planned_queries:,} queries, "
        f"{assumption}."
    )


def _format_timing(timing: Timing) -> list[str]:
    latencies = timing.latency_p50, timing.latency_p90, timing.latency_p99
    return [
        timing.device,
        str(timing.batch_size),
        timing.attack,
        *(_format_number(rate) for rate in (timing.queries_per_second, timing.bare_per_second)),
        f"{timing.outside_victim:z.0%}",
        *("n/a" if latency is None else _format_number(latency * 1000) for latency in latencies),
        _format_duration(timing.estimated_seconds),
    ]


def _format_number(value: float) -> str:
    """Format `value` with at least three significant digits, so that printed ratios are consistent."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def _format_duration(seconds: float) -> str:
    unit, unit_seconds = next((unit for unit in _TIME_UNITS if seconds >= 2 * unit[1]), ("s", 1))
    return f"{seconds / unit_seconds:,.1f} {unit}"


def doctor(device: options.Device = "auto", as_json: options.Json = False) -> None:
    """Check the installation, and test the device against the CPU."""
    from fissure.engine.api.doctor import diagnose_installation

    diagnosis = diagnose_installation(device)
    if as_json:
        print(json.dumps(asdict(diagnosis), indent=2))
    else:
        versions = ", ".join(f"{name} {version}" for name, version in diagnosis.versions.items())
        providers = {f"provider {name}": load_status for name, load_status in diagnosis.providers.items()}
        print_pairs(
            {"versions": versions, **providers, "device": diagnosis.device, "self-test": diagnosis.self_test}
        )
        for problem in diagnosis.problems:
            print_message(f"Problem: {problem}")
    raise Exit(1 if diagnosis.problems else 0)
