"""`--baseline`: the checks that two runs are comparable, and the exchange of their adversarial images."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

from fissure.engine.core.errors import InputError, UnreadableImageError
from fissure.engine.data.images import ImageDataset
from fissure.engine.job.fingerprint import Prober, load_fingerprints
from fissure.engine.job.replay import Replay
from fissure.engine.model_setup import Setup
from fissure.engine.preflight.checks import run_preflight
from fissure.engine.preflight.result import PreflightResult
from fissure.engine.results import comparison, metrics, regression, searches
from fissure.engine.results.result import FOOLED, HELD, UNFINISHED, Result
from fissure.engine.results.run import Run, load_run
from fissure.engine.results.store import RunStore
from fissure.engine.results.summary import BaselineSummary, Settings, Summary
from fissure.engine.scheduler.run_config import RunConfig
from fissure.engine.scheduler.search_config import SearchConfig
from fissure.engine.victim.onnx_file import load_onnx
from fissure.engine.victim.opening import ModelSource, is_onnx_source
from fissure.engine.victim.remote.config import ClientConfig

_MODEL_KEYS = ("model_sha256", "preprocessing", "geometry", "layout", "output", "label_offset", "criterion")
_NO_MODEL_NOTE = (
    "The baseline's model is not available to classify this run's adversarial images, so the test counts "
    "only each side's own search. --baseline-model makes it more precise."
)
_UNUSABLE_NOTE = (
    "{count:,} adversarial images are not within eps of the other side's clean image, as with another input "
    "size or resizing, so the test counts only each side's own search."
)


def load_baseline_run(source: Run | str | Path, directory: Path | None) -> Run:
    """Raise InputError unless `source` is a complete run at one eps, other than the one in `directory`."""
    run = load_run(source)
    if directory and run.directory and run.directory.resolve().is_relative_to(directory.resolve()):
        raise InputError(
            f"--baseline is in --out: {run.directory} is within {directory}. Use a separate --out directory."
        )
    reason = comparison.find_incomplete_reason("it", run, False)
    if run.parts or run.summary["inherited"]:
        reason = "it is from a run with several --eps, whose images were searched more often"
    if reason:
        raise InputError(f"Cannot use {_get_name(run)} as --baseline: {reason}.")
    return run


def _get_name(run: Run) -> str:
    return str(run.directory or "the baseline")


@dataclass(frozen=True)
class Baseline:
    run: Run
    is_same_model: bool
    preflight: PreflightResult | None
    """The preflight result of the baseline's model. None if it is the run's model, or is unavailable."""

    @classmethod
    def open(
        cls, run: Run, config: RunConfig, settings: Mapping[str, Any], preflight: PreflightResult,
        images: ImageDataset, indices: Sequence[int],
    ) -> Baseline:  # fmt: skip
        """Raise InputError unless the run that `settings` describe will be comparable with `run`."""
        planned_run = _plan_run(config, settings, preflight, images, indices)
        if reason := _find_search_mismatch(run.summary, planned_run.summary) or comparison.find_mismatch(
            "the baseline", run, "this run", planned_run
        ):
            raise InputError(f"Cannot use {_get_name(run)} as --baseline: {reason}.")
        old_settings: Mapping[str, Any] = run.summary["settings"]
        new_settings: Mapping[str, Any] = planned_run.summary["settings"]
        if settings["model_sha256"] and all(
            old_settings.get(key) == new_settings[key] for key in _MODEL_KEYS
        ):
            return cls(run, True, None)
        source = _find_recorded_model(run) if config.baseline_model is None else config.baseline_model
        return cls(run, False, None if source is None else _open_model(run, source, config, images))

    def get_successes(self, indices: Sequence[int]) -> dict[int, Result]:
        return {i: r for i, r in zip(indices, self.run.results, strict=True) if r.status == FOOLED}

    def summarise_replay(self, replay: Replay, max_drop: float) -> BaselineSummary:
        """Return a summary whose outcome is undecided, for `compare_run` to complete."""
        outcomes = list(replay.outcomes.values())
        return {
            "run": _get_name(self.run),
            "model": self.run.summary["model"],
            "max_drop": max_drop,
            "outcome": regression.UNDECIDED,
            "passed": False,
            "replayed": sum(outcome.result.queries > 0 for outcome in outcomes),
            "replay_fooled": sum(outcome.result.status == FOOLED for outcome in outcomes),
            "change": None,
            "notes": [],
        }

    def compare_run(
        self, run: Run, replay: Replay, summary: BaselineSummary, images: ImageDataset,
        indices: Sequence[int], create_search_config: Callable[[PreflightResult], SearchConfig],
    ) -> None:  # fmt: skip
        """Write the outcome of the paired test to `summary`. `run` and `replay` must be complete."""
        outcomes = list(replay.outcomes.values())
        new_successes = {
            index: new
            for index, old, new in zip(indices, self.run.results, run.results, strict=True)
            if (old.status, new.status) == (HELD, FOOLED)
        }
        fooled_images = {result.image for result in new_successes.values()} if self.is_same_model else None
        if self.preflight:
            with closing(RunStore(None, {})) as store:
                search_config = create_search_config(self.preflight)
                reverse_replay = Replay(run, new_successes, self.preflight, search_config, images, store)
                reverse_replay.run(lambda: False, lambda _: None)
            outcomes += reverse_replay.outcomes.values()
            fooled_images = {
                o.result.image for o in reverse_replay.outcomes.values() if o.result.status == FOOLED
            }
        if unusable_count := sum(not outcome.is_usable for outcome in outcomes):
            fooled_images = None
            summary["notes"].append(_UNUSABLE_NOTE.format(count=unusable_count))
        elif fooled_images is None:
            summary["notes"].append(_NO_MODEL_NOTE)
        outcome, summary["change"], notes = regression.compare_with_baseline(
            self.run, run, summary["max_drop"], fooled_images
        )
        summary["outcome"], summary["passed"] = outcome, outcome == regression.PASSED
        summary["notes"] += notes


def _plan_run(
    config: RunConfig, settings: Mapping[str, Any], preflight: PreflightResult, images: ImageDataset,
    indices: Sequence[int],
) -> Run:  # fmt: skip
    """Build a `Run` from the fields that are known before the first query."""
    labels = preflight.labels
    rows = [Result(images.names[i], None if labels is None else int(labels[i]), UNFINISHED) for i in indices]
    if label_sets := preflight.label_sets:
        rows = [row._replace(label_set=label_sets[index]) for index, row in zip(indices, rows, strict=True)]
    try:
        images_hash = metrics.hash_images(map(images.get_digest, indices))
    except UnreadableImageError as error:
        raise InputError(f"--baseline needs every image. {error}") from error
    summary = {
        "settings": json.loads(json.dumps(settings)),
        "total_budget": config.total_budget,
        "labelled": labels is not None,
        "images_sha256": images_hash,
    }
    return Run(cast(Summary, summary), rows, None)


def _describe_search_options(settings: Settings) -> dict[str, object]:
    hashes = filter(None, (values.get("surrogates_sha256") for values in settings["parameters"].values()))
    return {
        "--attack": settings["attack"],
        "--budget": settings["budget"],
        "--restarts": settings.get("restarts") or 1,
        "--feedback": settings["feedback"],
        "--surrogate": next((f"SHA-256 {sha256:.12}" for sha256 in hashes), "none"),
    }


def _find_search_mismatch(old_summary: Summary, new_summary: Summary) -> str | None:
    """Describe an option that would give one run a stronger search."""
    old_options, new_options = (
        _describe_search_options(summary["settings"]) for summary in (old_summary, new_summary)
    )
    for flag, value in old_options.items():
        if value != new_options[flag]:
            return f"the baseline has {flag} {value}, but this run has {new_options[flag]}"
    for name in old_summary["settings"]["attack"].split(" + "):
        if key := searches.find_changed_parameter(old_summary, new_summary, name):
            return f"the parameter {key} of {name} differs"
    return None


def _find_recorded_model(run: Run) -> str | None:
    """Return the model path recorded in the untrusted `run`, only if it is an ONNX file with the recorded
    hash.
    """
    path = run.summary["sources"]["model"]
    with suppress(InputError):
        if path and is_onnx_source(path) and Path(path).is_file():
            return path if load_onnx(Path(path))[1] == run.summary["settings"]["model_sha256"] else None
    return None


def _open_model(run: Run, source: ModelSource, config: RunConfig, images: ImageDataset) -> PreflightResult:
    settings, is_file = run.summary["settings"], is_onnx_source(source)
    mismatch_error = InputError(f"--baseline-model is not the model of {_get_name(run)}.")
    if settings["model_sha256"] != (load_onnx(Path(str(source)))[1] if is_file else None):
        raise mismatch_error
    setup = Setup.from_values(run.summary["sources"]["setup"] | {"class_names": run.class_names or None})
    label_offset = config.label_offset if settings.get("criterion") else settings["label_offset"]
    preflight = run_preflight(
        source, images, setup, replace(config.label_options, offset=label_offset),
        config.device if is_file and not config.ray else "cpu", trust_setup=True,
        client_config=ClientConfig() if is_file else ClientConfig.from_flags(source, **vars(config)),
        use_raw_scores=config.top_k > 0,
    )  # fmt: skip
    if preflight.report.refusal:
        raise InputError(f"--baseline-model: {preflight.report.refusal}")
    if run.summary["randomised"]:
        preflight = preflight.mark_randomised()
    if run.directory and not is_file:
        prober = Prober(
            preflight.victim, preflight.decoder, bool(preflight.repeat_count), preflight.model.tolerance
        )
        fingerprints = load_fingerprints(run.directory, preflight.model.shape)
        if any(map(prober.detect_model_change, fingerprints.values())):
            raise mismatch_error
    return preflight
