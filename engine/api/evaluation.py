"""`evaluate` and `inspect`."""

import logging
import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fissure.engine.cluster.connection import connect_to_cluster
from fissure.engine.core.errors import InputError
from fissure.engine.core.parsing import parse_eps
from fissure.engine.data.images import ImageSource
from fissure.engine.data.pairs import PairSource, open_pairs
from fissure.engine.data.splits import open_evaluation_images
from fissure.engine.job import provenance
from fissure.engine.job.baseline import load_baseline_run
from fissure.engine.job.job import JobInputs, Progress, run_job
from fissure.engine.model_setup import Setup
from fissure.engine.preflight.checks import run_preflight
from fissure.engine.preflight.reporting import PreflightReport
from fissure.engine.preflight.result import LabelOptions, LabelSource, PreflightResult
from fissure.engine.report.pages import publish_run
from fissure.engine.results import eps_series
from fissure.engine.results.database import wrap_write_errors
from fissure.engine.results.run import Run
from fissure.engine.scheduler.run_config import RunConfig
from fissure.engine.threat.norms import round_eps
from fissure.engine.victim.opening import ModelSource, is_onnx_source
from fissure.engine.victim.remote.config import ClientConfig, is_url

_LABEL_CHECK_BUDGET_FACTOR = 9 / 8  # queries of the extended label-only check, as a multiple of --budget


def evaluate(
    model: ModelSource,
    data: ImageSource,
    *,
    out: str | Path | None = None,
    progress: Callable[[Progress], None] | None = None,
    **options: Any,
) -> Run:
    """Attack `model` on `data`, and return the contents of the run directory.

    `model` is the path of an ONNX file, the URL of a served model, or a callable from a float32 batch (NCHW,
    in [0, 1]) to its outputs. `data` is a directory, an image, an .npz or .npy file, an array, or a list of
    paths. `options` are the flags of `fissure attack`: the fields of `RunConfig` and of `Setup`.

    With `out`, each result is stored when its image finishes, and repeating the call resumes the run. A
    larger `budget` resumes the searches of images with status `held`. Invalid input raises `InputError`,
    and a server or cluster failure raises `ServerError`.
    """
    start_time = time.perf_counter()
    config, setup_values = RunConfig.from_keywords(options)
    client_config = ClientConfig.from_flags(model, **vars(config))
    if config.ray and not is_onnx_source(model):
        raise InputError("--ray needs an .onnx file. For concurrent requests to a server, use --workers.")
    directory = None if out is None else Path(out)
    eps_directories = _plan_directories(directory, data, config)
    baseline_run = None if config.baseline is None else load_baseline_run(config.baseline, directory)
    setup, images = Setup.from_values(setup_values), open_evaluation_images(data, config.split)
    if config.pairs is not None:
        images = open_pairs(images, config.pairs)
    if is_url(model):
        _log_query_bound(min(len(images), config.limit or len(images)), config, client_config)
    preflight = run_preflight(
        model, images, setup, config.label_options, "cpu" if config.ray else config.device,
        config.trust_setup, client_config, use_raw_scores=config.top_k > 0,
    )  # fmt: skip
    if preflight.report.refusal:
        raise InputError(preflight.report.refusal)
    command = None
    if directory and (first_directory := eps_directories[0]):
        command = provenance.format_command(model, data, directory, config, asdict(setup), first_directory)
    sources = provenance.describe_sources(model, data, preflight)
    run_provenance = {
        "sources": sources | ({"split": config.split} if config.split else {}),
        "command": command,
    }
    inputs = JobInputs(
        _add_rounding_note(preflight, config), images, config, start_time, run_provenance, progress,
        baseline_run, directory if len(eps_directories) > 1 else None,
    )  # fmt: skip

    runs: list[Run] = []
    with connect_to_cluster(config.ray) if config.ray else nullcontext():
        for eps, eps_directory in zip(config.eps_values, eps_directories, strict=True):
            runs.append(run_job(inputs, eps, eps_directory, runs[-1] if runs else None))
            if directory and len(eps_directories) > 1:
                eps_series.delete_stale_summary(directory)
    if len(runs) == 1:
        return runs[0]
    series = eps_series.combine_runs(runs, directory)
    if directory:
        with wrap_write_errors(directory):
            publish_run(series)
    return series


def _plan_directories(directory: Path | None, data: ImageSource, config: RunConfig) -> list[Path | None]:
    """Return the run directory for each of `config.eps_values`."""
    directory_names = [
        eps_series.get_directory_name(eps, config.eight_bit and not config.norm) for eps in config.eps_values
    ]
    if directory is None:
        return [None] * len(directory_names)
    if isinstance(data, str | Path) and directory.resolve() == Path(data).resolve():
        raise InputError(f"--out {directory} is the data itself. Specify a separate output directory.")
    eps_series.require_compatible_directory(directory, directory_names)
    return [directory / name for name in directory_names] if len(directory_names) > 1 else [directory]


def _add_rounding_note(preflight: PreflightResult, config: RunConfig) -> PreflightResult:
    if config.norm or config.max_eps:
        return preflight
    eps_pairs = ((eps, round_eps(eps, config.eight_bit)) for eps in map(parse_eps, config.eps))
    levels_text = ", ".join(
        f"{rounded * 255:.0f}/255" for eps, rounded in eps_pairs if abs(eps - rounded) > 1e-6
    )
    return (
        preflight.add_note(f"eps is rounded down to whole grey levels: {levels_text}.")
        if levels_text
        else preflight
    )


def _log_query_bound(image_count: int, config: RunConfig, client_config: ClientConfig) -> None:
    budget_count = (len(config.attack) + _LABEL_CHECK_BUDGET_FACTOR * (config.target is None)) * len(
        config.eps_values
    )
    queries_per_image = math.ceil(config.budget * budget_count * (config.restarts or 1)) + (
        config.baseline is not None
    )
    logging.getLogger("fissure").warning(
        f"At worst the attack sends the server {image_count * queries_per_image:,} queries: "
        f"{queries_per_image:,} for each of {image_count:,} images. Checks and retries included, this call "
        f"stops at {client_config.max_queries:,.0f} (--max-queries)."
    )


def inspect(
    model: ModelSource,
    data: ImageSource | None = None,
    *,
    labels: LabelSource = None,
    label_offset: int | None = None,
    label_reading: str | None = None,
    label_column: str | None = None,
    split: str | None = None,
    pairs: PairSource | None = None,
    device: str = "auto",
    max_rate: float | None = None,
    trust_setup: bool = False,
    **setup: Any,
) -> PreflightReport:
    """Return the preflight report of `evaluate` for `model` and `data`, including any `refusal`."""
    client_config = ClientConfig.from_flags(model, max_rate=max_rate)
    images = None if data is None else open_evaluation_images(data, split)
    if images and pairs is not None:
        images = open_pairs(images, pairs)
    label_options = LabelOptions(labels, label_reading, label_offset, label_column)
    return run_preflight(
        model, images, Setup.from_values(setup), label_options, device, trust_setup, client_config,
        check_predictions=True,
    ).report  # fmt: skip
