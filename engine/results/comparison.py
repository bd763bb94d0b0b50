"""Paired, per-image comparison of runs."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Final, NamedTuple

from fissure.engine.core.errors import InputError
from fissure.engine.core.tasks import CLASSIFICATION
from fissure.engine.results.intervals import compute_mean_interval, compute_paired_interval
from fissure.engine.results.result import ERROR, FOOLED, HELD, MISCLASSIFIED, REPLAY, Result
from fissure.engine.results.run import Run, load_run
from fissure.engine.results.searches import describe_auto_difference
from fissure.engine.results.summary import Summary
from fissure.engine.results.task_text import format_targets

ResultPairs = Sequence[tuple[Result, Result]]

_JSON_KEYS: Final = (
    "model",
    "clean_accuracy",
    "robust_accuracy",
    "success_rate",
    "mean_queries",
    "median_queries",
)


class Difference(NamedTuple):
    """A run's metric minus the baseline run's, with its 95% interval over `images` paired images."""

    value: float
    low: float
    high: float
    images: int

    @property
    def is_significant(self) -> bool:
        return not self.low <= 0 <= self.high


class StatusChange(NamedTuple):
    image: str
    before: str
    after: str


@dataclass(frozen=True)
class ComparisonEntry:
    name: str
    run: Run
    adjusted_mean: float | None
    """The success-adjusted mean query count of the TREMBA paper."""
    differences: dict[str, Difference]
    """Keyed by the metric's summary key. Empty for the baseline run."""
    changes: list[StatusChange]
    """The images whose status differs from that in the baseline run."""
    notes: list[str] = field(default_factory=list)
    """Causes of a difference other than the model and the options."""

    def to_json(self) -> dict[str, Any]:
        summary = self.run.summary
        return {
            "run": self.name,
            "attack": summary["settings"]["attack"],
            **{key: summary[key] for key in _JSON_KEYS},
            **({"median_min_eps": summary["median_min_eps"]} if "eps_curve" in summary else {}),
            "success_adjusted_mean": self.adjusted_mean,
            "differences": {key: difference._asdict() for key, difference in self.differences.items()},
            "changed": [change._asdict() for change in self.changes],
            "notes": self.notes,
        }


def compare_runs(*runs: Run | str | Path) -> list[ComparisonEntry]:
    """Compare each run with the first, the baseline. Raise InputError if they are not comparable."""
    if len(runs) < 2:
        raise InputError(f"compare requires at least two runs, but got {len(runs)}.")
    loaded_runs = [load_run(run) for run in runs]
    names = [str(run.directory or f"run {index + 1}") for index, run in enumerate(loaded_runs)]
    is_same_model = len({run.summary["settings"]["model_sha256"] for run in loaded_runs}) == 1
    for name, run in zip(names, loaded_runs, strict=True):
        if reason := find_incomplete_reason(name, run, is_same_model) or find_mismatch(
            names[0], loaded_runs[0], name, run
        ):
            raise InputError(f"These runs cannot be compared: {reason}.")
    compares_queries = all(has_comparable_queries(run.summary) for run in loaded_runs)
    best_rate = max(run.summary["success_rate"] or 0 for run in loaded_runs)
    entries = []
    for index, (name, run) in enumerate(zip(names, loaded_runs, strict=True)):
        pairs = list(zip(loaded_runs[0].results, run.results, strict=True)) if index else []
        changes = [
            StatusChange(old.image, old.status, new.status) for old, new in pairs if old.status != new.status
        ]
        adjusted_mean = compute_adjusted_mean(run.summary, best_rate) if compares_queries else None
        entries.append(
            ComparisonEntry(
                name,
                run,
                adjusted_mean,
                compute_differences(loaded_runs[0], run, pairs, compares_queries),
                changes,
                _find_notes(names[0], loaded_runs[0].summary, name, run.summary) if index else [],
            )
        )
    return entries


def _find_notes(baseline_name: str, baseline: Summary, name: str, summary: Summary) -> list[str]:
    notes = [describe_auto_difference(baseline_name, baseline, name, summary)]
    notes += [
        f"{count:,} successes of {run_name} are replayed from its --baseline, and not from its own search."
        for run_name, run_summary in ((baseline_name, baseline), (name, summary))
        if (count := run_summary["fooled_by"].get(REPLAY))
    ]
    return [note for note in notes if note]


def has_comparable_queries(summary: Summary) -> bool:
    """Return False if `summary` has inherited successes, whose queries were made at a smaller eps, or is from
    `--eps min`, which continues after a success.
    """
    return not (summary["inherited"] or "eps_curve" in summary)


def compute_adjusted_mean(summary: Summary, best_rate: float) -> float | None:
    """Return the mean query count, with failures charged the budget only up to success rate `best_rate`."""
    if not best_rate or summary["success_rate"] is None:
        return None
    rate, mean_queries = summary["success_rate"], summary["mean_queries_fooled"] or 0
    return float(((best_rate - rate) * summary["total_budget"] + rate * mean_queries) / best_rate)


def find_incomplete_reason(name: str, run: Run, is_same_model: bool) -> str | None:
    # A failed label check invalidates the model's robust accuracy, but not the attack's own metrics.
    label_check = run.summary.get("label_check")
    is_attack_comparable = is_same_model and label_check and label_check.get("only_doubt")
    if (doubts := run.summary["doubts"]) and not is_attack_comparable:
        return f"{name} is inconclusive. {doubts[0].removesuffix('.')}"
    if error_result := next((result for result in run.results if result.status == ERROR), None):
        return (
            f"{name} has an error for {error_result.image} (see its results.csv). Repair or remove that image"
        )
    if run.summary["evaluated"] < run.summary["images"]:
        return f"{name} is unfinished, so its metrics are biased. Rerun its command to resume it"
    return None


def _describe_threat_model(run: Run) -> dict[str, object]:
    summary, settings = run.summary, run.summary["settings"]
    target = settings["target"]
    if criterion := settings.get("criterion"):
        target = format_targets(criterion, "label {}".format)
    eps_text = f"{settings['eps']:g}" if settings.get("norm") else f"{settings['eps'] * 255:g}/255"
    return {
        "--task": criterion["task"] if criterion else CLASSIFICATION,
        "--pixels": settings["pixels"],
        "--norm": settings.get("norm") or "linf",
        "--perturb": settings.get("perturb") or "input",
        "--jpeg-quality": settings.get("jpeg_quality") or "none",
        "eps": "min, up to " * ("eps_curve" in summary) + eps_text,
        "total budget": summary["total_budget"],
        "target": _remove_label_offset(run, target) if isinstance(target, int) else target or "none",
        "labels from": "the data" if summary["labelled"] else "the model's predictions",
    }


def _get_sample_seed(run: Run) -> int:
    sample_seed = run.summary["settings"].get("sample_seed")
    return run.summary["settings"]["seed"] if sample_seed is None else sample_seed


def _remove_label_offset(run: Run, index: int | None) -> int | None:
    """Convert class `index` to the labels' numbering. Two models may differ by a background class."""
    return None if index is None else index - (run.summary["settings"]["label_offset"] or 0)


def find_mismatch(baseline_name: str, baseline: Run, name: str, run: Run) -> str | None:
    for (setting, expected), actual in zip(
        _describe_threat_model(baseline).items(), _describe_threat_model(run).values(), strict=True
    ):
        if expected != actual:
            return f"{baseline_name} has {setting} {expected}, but {name} has {actual}"
    if [result.image for result in baseline.results] != [result.image for result in run.results]:
        return (
            f"{baseline_name} and {name} contain different images "
            f"({len(baseline.results)} and {len(run.results)}). "
            f"With --limit, use the same --sample-seed ({_get_sample_seed(baseline)} for {baseline_name})"
        )
    if baseline.summary["images_sha256"] != run.summary["images_sha256"]:
        return f"the images of {baseline_name} and {name} have the same names, but different content"
    for baseline_row, row in zip(baseline.results, run.results, strict=True):
        if baseline.summary["labelled"] and (
            _remove_label_offset(baseline, baseline_row.label) != _remove_label_offset(run, row.label)
            or baseline_row.label_set != row.label_set
        ):
            return f"{baseline_row.image} has different labels in {baseline_name} and {name}"
        if _remove_label_offset(baseline, baseline_row.target) != _remove_label_offset(run, row.target):
            return f"{baseline_row.image} has different targets in {baseline_name} and {name}"
    return None


def compute_differences(
    baseline: Run, run: Run, pairs: ResultPairs, compares_queries: bool
) -> dict[str, Difference]:
    differences = {}
    if pairs and run.summary["labelled"]:
        differences["clean_accuracy"] = compute_rate_difference(
            pairs, lambda result: result.status != MISCLASSIFIED
        )
    if pairs and None not in (baseline.summary["robust_accuracy"], run.summary["robust_accuracy"]):
        differences["robust_accuracy"] = compute_rate_difference(pairs, lambda result: result.status == HELD)
    if attacked_pairs := [pair for pair in pairs if MISCLASSIFIED not in (pair[0].status, pair[1].status)]:
        differences["success_rate"] = compute_rate_difference(
            attacked_pairs, lambda result: result.status == FOOLED
        )
        if max_eps := run.summary["settings"].get("max_eps"):
            # An image that held counts as one grey level above the maximum.
            levels = [[round(255 * (r.linf or max_eps + 1 / 255)) for r in pair] for pair in attacked_pairs]
            differences["mean_min_eps"] = _compute_mean_difference([(new - old) / 255 for old, new in levels])
        if compares_queries:
            budget = run.summary["total_budget"]
            query_differences = [new.get_cost(budget) - old.get_cost(budget) for old, new in attacked_pairs]
            differences["mean_queries"] = _compute_mean_difference(query_differences)
    return differences


def _compute_mean_difference(values: Sequence[float]) -> Difference:
    return Difference(sum(values) / len(values), *compute_mean_interval(values), len(values))


def compute_rate_difference(pairs: ResultPairs, predicate: Callable[[Result], bool]) -> Difference:
    contingency = Counter((predicate(old), predicate(new)) for old, new in pairs)
    baseline_only_count, run_only_count = contingency[True, False], contingency[False, True]
    interval = compute_paired_interval(
        contingency[True, True], baseline_only_count, run_only_count, contingency[False, False]
    )
    return Difference((run_only_count - baseline_only_count) / len(pairs), *interval, len(pairs))
