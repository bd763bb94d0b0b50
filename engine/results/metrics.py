"""Computation of a run's metrics and verdict from its per-image results."""

import hashlib
import operator
import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from fissure.engine.data.class_names import ClassFinder
from fissure.engine.data.text import format_first_items
from fissure.engine.results.intervals import compute_wilson_interval
from fissure.engine.results.result import (
    ERROR,
    FOOLED,
    HELD,
    MIN_SAMPLE_COUNT,
    MISCLASSIFIED,
    UNFINISHED,
    Result,
)
from fissure.engine.results.summary import Gate, Interval, Metrics

COMPLETE, INCONCLUSIVE = "complete", "inconclusive"


def _compute_rate_interval(event_count: int, image_count: int, unfinished_count: int) -> Interval:
    """Return a Wilson interval widened for either outcome of the unfinished images, which are not random."""
    return [
        compute_wilson_interval(event_count, image_count + unfinished_count)[0],
        compute_wilson_interval(event_count + unfinished_count, image_count + unfinished_count)[1],
    ]


def compute_metrics(
    results: Sequence[Result], budget: int, is_labelled: bool, is_targeted: bool, doubts: list[str]
) -> Metrics:
    status_counts = Counter(result.status for result in results)
    fooled_count, held_count = status_counts[FOOLED], status_counts[HELD]
    correct_count = fooled_count + held_count
    evaluated_count = correct_count + status_counts[MISCLASSIFIED]
    query_costs = [result.get_cost(budget) for result in results if result.status in (FOOLED, HELD)]
    success_queries = [result.queries for result in results if result.status == FOOLED]
    has_robust_accuracy = is_labelled and not is_targeted and not doubts and evaluated_count > 0
    return {
        "verdict": INCONCLUSIVE if doubts else UNFINISHED if evaluated_count < len(results) else COMPLETE,
        "doubts": doubts,
        "images": len(results),
        "evaluated": evaluated_count,
        "errors": status_counts[ERROR],
        "unfinished": status_counts[UNFINISHED],
        "clean_correct": correct_count,
        "fooled": fooled_count,
        "held": held_count,
        "clean_accuracy": correct_count / evaluated_count if is_labelled and evaluated_count else None,
        "clean_accuracy_interval": (
            _compute_rate_interval(correct_count, evaluated_count, status_counts[UNFINISHED])
            if is_labelled and evaluated_count
            else None
        ),
        "robust_accuracy": held_count / evaluated_count if has_robust_accuracy else None,
        "robust_accuracy_interval": _compute_rate_interval(
            held_count, evaluated_count, status_counts[UNFINISHED]
        )
        if has_robust_accuracy
        else None,
        "success_rate": fooled_count / correct_count if correct_count else None,
        "success_rate_interval": _compute_rate_interval(
            fooled_count, correct_count, status_counts[UNFINISHED]
        )
        if correct_count
        else None,
        "mean_queries": statistics.fmean(query_costs) if query_costs else None,
        "mean_queries_fooled": statistics.fmean(success_queries) if success_queries else None,
        "median_queries": statistics.median(query_costs) if query_costs else None,
        "total_queries": sum(result.queries for result in results),
        "total_budget": budget,
        "inherited": sum(result.inherited_from is not None for result in results),
    }


def evaluate_gate(metrics: Metrics, minimum: float | None) -> Gate | None:
    if minimum is None:
        return None
    accuracy = metrics["robust_accuracy"]
    is_passed = metrics["verdict"] == COMPLETE and accuracy is not None and accuracy >= minimum
    return {"minimum": minimum, "passed": is_passed}


def hash_images(digests: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(digests)).hexdigest()


def find_setup_faults(
    results: Sequence[Result], class_count: int | None, is_labelled: bool, trust_setup: bool
) -> list[str]:
    """Return a message if the clean predictions in `results` indicate a misconfigured model."""
    if not results:
        return ["Every image's label equals --target, so no image can be attacked."]
    # An interrupted run over-represents misclassified images, because they finish first.
    if any(result.status == UNFINISHED for result in results):
        return []
    evaluated_results = [result for result in results if result.status != ERROR]
    predictions = [result.clean_prediction for result in evaluated_results]
    labels = [result.label for result in evaluated_results] if is_labelled else None
    cause = find_classification_fault(predictions, labels, class_count, trust_setup)
    return [cause] if cause else []


def find_name_faults(
    results: Sequence[Result], open_set_names: Mapping[str, str], trust_setup: bool
) -> list[str]:
    """Detect labels that count as misclassified only because an open-set model spells them differently."""
    if trust_setup or not open_set_names:
        return []
    predicted_classes = {
        index for result in results for index in (result.clean_prediction, result.prediction)
    }
    unmatched_pairs = [
        (open_set_names[str(result.label)], open_set_names.get(str(result.clean_prediction), ""))
        for result in results
        if result.status == MISCLASSIFIED
        and result.label not in predicted_classes
        and str(result.label) in open_set_names
    ]
    label_counts = Counter(label for label, _ in unmatched_pairs)
    frequent_labels = [label for label, count in label_counts.most_common() if count >= 3]
    misspelled_labels = [
        pair[0]
        for pair in unmatched_pairs
        if any(ClassFinder([a]).find_indices(b) for a, b in (pair, pair[::-1]))
    ]
    max_count = max(label_counts.values(), default=0)
    frequent_count = sum(label_counts[label] for label in frequent_labels)
    if max_count >= MIN_SAMPLE_COUNT or frequent_count >= max(MIN_SAMPLE_COUNT, len(results) / 10):
        misspelled_labels += frequent_labels
    if not misspelled_labels:
        return []
    return [
        f"The model never predicts {format_first_items(dict.fromkeys(misspelled_labels))}. "
        "Use its spelling in the labels, pass its class names with --classes, or pass --trust-setup."
    ]


def find_classification_fault(
    predictions: Sequence[int | None],
    labels: Sequence[int | None] | None,
    class_count: int | None,
    trust_setup: bool,
) -> str | None:
    """Return a message if the clean `predictions` are implausible for a correctly configured model."""
    image_count, predicted_classes = len(predictions), set(predictions)
    correct_count = sum(map(operator.eq, predictions, labels or predictions, strict=True))
    if image_count and not correct_count:
        return "The model classifies none of the images correctly. Check the preprocessing and the labels."
    if trust_setup or image_count < MIN_SAMPLE_COUNT:
        return None
    # A constant prediction is plausible only if `labels` shows that all images have one class.
    if len(predicted_classes) == 1 and (labels is None or len(set(labels)) > 1):
        return (
            f"The model predicts class {predicted_classes.pop()} for all {image_count} images. "
            "Check the preprocessing, or pass --trust-setup if this is expected."
        )
    if not is_plausible_accuracy(correct_count / image_count, class_count):
        return (
            f"The model classifies only {correct_count} of {image_count} clean images correctly, so the "
            "preprocessing or the labels are probably wrong. Pass --trust-setup if this accuracy is expected."
        )
    return None


def is_plausible_accuracy(accuracy: float, class_count: int | None) -> bool:
    """True if `accuracy` is at least chance plus a quarter of the range from chance to 1."""
    chance_accuracy = 1 / class_count if class_count else 0
    return accuracy >= chance_accuracy + (1 - chance_accuracy) / 4
