"""`fissure mitigations`: the effect of hidden scores, a query cap and JPEG re-encoding on robustness."""

import math
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from fissure.engine.api.evaluation import evaluate
from fissure.engine.core.errors import DeviceError, InputError, ModelError
from fissure.engine.core.validation import format_flag, require_in_range
from fissure.engine.data.images import ImageDataset, ImageSource
from fissure.engine.data.pairs import open_pairs
from fissure.engine.data.splits import open_evaluation_images
from fissure.engine.job.job import Progress
from fissure.engine.report.mitigations import UNSUPPORTED_OPTIONS
from fissure.engine.report.pages import write_mitigations
from fissure.engine.results.database import DATABASE
from fissure.engine.results.mitigations import Mitigation
from fissure.engine.results.result import EVALUATED
from fissure.engine.results.run import Run, load_run
from fissure.engine.scheduler.run_config import RunConfig
from fissure.engine.victim.opening import ModelSource, is_onnx_source
from fissure.engine.victim.remote.config import ClientConfig

MITIGATIONS_FILE = "mitigations.html"
DEFAULT_QUERY_CAPS = (10, 100, 1000)
_HIDDEN_SCORES = "hidden-scores", "Hide the scores"


def measure_mitigations(
    model: ModelSource,
    data: ImageSource,
    *,
    out: str | Path | None = None,
    query_caps: Sequence[int] | None = None,
    jpeg_quality: int = 75,
    progress: Callable[[Progress], None] | None = None,
    **options: Any,
) -> list[Mitigation]:
    """Attack `model` unprotected and under each mitigation, with `auto` selecting each run's search.

    `options` are those of `evaluate`, except the choice of attack and the gates. With `out`, each run has a
    subdirectory, and repeating the call resumes the runs.
    """
    config = _validate_options(options, query_caps, jpeg_quality)
    images = open_evaluation_images(data, config.split)
    if not isinstance(data, str | os.PathLike):  # an iterator can be read only once
        data, options = images, options | {"split": None}
    if config.pairs is not None:
        images = open_pairs(images, config.pairs)
    runner = _MitigationRunner(
        model, data, None if out is None else Path(out), config, options | {"progress": progress}
    )
    unprotected = runner.measure_mitigation("unprotected", "Unprotected", None)
    assert unprotected.run
    if config.feedback == "label" or unprotected.run.summary["settings"]["output"]["kind"] == "label":
        hidden_scores = Mitigation(*_HIDDEN_SCORES, None, unprotected, "The attacker already sees no scores.")
    else:
        hidden_scores = runner.measure_mitigation(*_HIDDEN_SCORES, unprotected, feedback="label")
    mitigations = [unprotected, hidden_scores]
    for cap in sorted({cap for cap in query_caps or DEFAULT_QUERY_CAPS if cap < config.budget}, reverse=True):
        mitigations.append(
            runner.measure_mitigation(f"cap-{cap}", f"Query cap of {cap:,}", unprotected, budget=cap)
        )
    reference, jpeg_options = unprotected, dict[str, Any](jpeg_quality=jpeg_quality, perturb="source")
    if not _has_resized_images(images, unprotected.run):
        # The default batch for uploads is small, to fit large photos in memory.
        jpeg_options["batch_size"] = unprotected.run.summary.get("batch_size") or config.batch_size
    elif not config.perturb:
        # JPEG implies --perturb source, a different threat model, so it needs its own reference run.
        reference = runner.measure_mitigation(
            "uploads", "Unprotected, eps on the file", None, perturb="source"
        )
        mitigations += [reference] * (reference.reason is None)
    title = f"JPEG at quality {jpeg_quality}"
    mitigations.append(runner.measure_mitigation(f"jpeg-{jpeg_quality}", title, reference, **jpeg_options))
    if out is not None:
        write_mitigations(mitigations, Path(out) / MITIGATIONS_FILE)
    return mitigations


def _validate_options(
    options: dict[str, Any], query_caps: Sequence[int] | None, jpeg_quality: int
) -> RunConfig:
    if name := next((name for name in UNSUPPORTED_OPTIONS if options.get(name) is not None), None):
        raise InputError(
            f"{UNSUPPORTED_OPTIONS[name]} does not apply to the mitigations. Use `fissure attack`."
        )
    config = RunConfig.from_keywords(options)[0]
    if config.max_eps or len(config.eps_values) > 1:
        raise InputError("The mitigations do not support --eps min or several --eps. Give one value.")
    require_in_range("jpeg_quality", jpeg_quality, 1, 100, integer=True)
    for cap in query_caps or ():
        require_in_range("query_cap", cap, 1, integer=True)
        if cap >= config.budget:
            raise InputError(
                f"{format_flag('query_cap')} {cap} must be below --budget, which is {config.budget}."
            )
    return config


def _has_resized_images(images: ImageDataset, run: Run) -> bool:
    names = {result.image for result in run.results if result.status in EVALUATED}
    input_size = tuple(run.summary["settings"]["geometry"]["shape"][1:])
    return any(
        images.get_native_shape(index)[1:] != input_size
        for index, name in enumerate(images.names)
        if name in names
    )


class _MitigationRunner:
    """Shares one `time_limit` and one `max_queries` between the runs."""

    def __init__(
        self, model: ModelSource, data: ImageSource, directory: Path | None, config: RunConfig,
        options: dict[str, Any],
    ) -> None:  # fmt: skip
        self._model, self._data, self._directory, self._options = model, data, directory, options
        self._deadline = time.monotonic() + (config.time_limit or math.inf)
        client_config = ClientConfig.from_flags(model, **vars(config))
        self._remaining_queries = math.inf if is_onnx_source(model) else client_config.max_queries
        self._is_stopped = False

    def measure_mitigation(
        self, name: str, title: str, reference: Mitigation | None, **option_overrides: Any
    ) -> Mitigation:
        """Evaluate the model with `option_overrides`, the options that the mitigation sets."""
        if self._is_stopped:
            return Mitigation(name, title, None, reference)
        directory, options = self._directory and self._directory / name, self._options | option_overrides
        if self._deadline < math.inf:
            options["time_limit"] = max(self._deadline - time.monotonic(), 1e-3)
        if self._remaining_queries < math.inf:
            options["max_queries"] = max(int(self._remaining_queries), 1)
        earlier_row_count = 0
        with suppress(InputError):
            earlier_row_count = _count_rows(load_run(directory)) if directory else 0
        try:
            run = evaluate(self._model, self._data, out=directory, **options)
        except DeviceError, ModelError:
            raise
        except InputError as error:
            # The first run validated the other options. An invalid override raises before a store exists.
            if not option_overrides or (directory and (directory / DATABASE).exists()):
                raise
            return Mitigation(name, title, None, reference, str(error))
        self._remaining_queries -= _count_rows(run) - earlier_row_count
        self._is_stopped = bool(run.summary["unfinished"])
        return Mitigation(name, title, run, reference)


def _count_rows(run: Run) -> int:
    return run.summary["total_queries"] + sum(run.summary["other_queries"].values())
