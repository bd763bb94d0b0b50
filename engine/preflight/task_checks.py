"""Checks that a failed attack on a multi-label or embedding model would be evidence of robustness."""

from collections.abc import Sequence

import numpy as np

from fissure.engine.core.arrays import Floats
from fissure.engine.core.tasks import parse_label_set
from fissure.engine.results.result import MIN_SAMPLE_COUNT
from fissure.engine.threat.criteria import EmbeddingCriterion, MultiLabelCriterion, normalise_embeddings

_MIN_INFORMEDNESS = 0.25  # as `is_plausible_accuracy`: a quarter of the range from chance to perfect
_MAX_PROBE_MATCH_RATE, _MAX_IMAGE_MATCH_RATE = 0.9, 0.5
_MIN_PROBABILITY = 1e-12
_HINT = "Check the preprocessing and --threshold, or pass --trust-setup if both are correct."


def find_multi_label_fault(
    criterion: MultiLabelCriterion, outputs: Floats, probe_outputs: Floats, label_sets: Sequence[str] | None
) -> str | None:
    """`outputs` are for sampled images with the true `label_sets`, and `probe_outputs` for synthetic ones."""
    values = np.vstack([criterion.thresholds, outputs, probe_outputs])
    if criterion.outputs_probabilities:
        values = values.clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
        values = np.log(values / (1 - values))
    offsets = values[1:] - values[0]
    margins = np.abs(offsets).min(axis=1)
    if len(np.unique(offsets > 0, axis=0)) == 1 and margins.min() >= margins.max() / 2:
        return (
            "The model gives almost the same output for your images as for black, white and noise, so a "
            f"failed attack is inconclusive. {_HINT}"
        )
    if label_sets is None:
        return None
    is_true = np.zeros(outputs.shape, np.bool_)
    for row, label_set in zip(is_true, label_sets, strict=True):
        row[parse_label_set(label_set)] = True
    is_active, positive_counts, negative_counts = (
        criterion.find_active_labels(outputs),
        is_true.sum(0),
        (~is_true).sum(0),
    )
    weights = np.minimum(positive_counts, negative_counts)
    if weights.sum() < MIN_SAMPLE_COUNT:
        return None
    # Per label, so that a model cannot score by always predicting the frequent labels.
    recall = np.average((is_active & is_true).sum(0) / np.maximum(positive_counts, 1), weights=weights)
    false_positive_rate = np.average(
        (is_active & ~is_true).sum(0) / np.maximum(negative_counts, 1), weights=weights
    )
    if recall - false_positive_rate >= _MIN_INFORMEDNESS:
        return None
    return (
        f"On {len(outputs)} sampled images, the model predicts a label for {recall:.0%} of those that have "
        f"it, and for {false_positive_rate:.0%} of the others, so the labels or their order may be wrong. "
        f"{_HINT}"
    )


def find_embedding_fault(
    criterion: EmbeddingCriterion, outputs: Floats, probe_outputs: Floats, has_negative_pairs: bool
) -> str | None:
    """Return a message if unrelated images match, in which case no perturbation can cause a mismatch."""
    embeddings, threshold = normalise_embeddings(np.unique(outputs, axis=0)), criterion.threshold
    probe_cosines = embeddings @ normalise_embeddings(probe_outputs).T
    if (probe_cosines > threshold).mean() > _MAX_PROBE_MATCH_RATE:
        return (
            f"At --threshold {threshold:g}, your images match black, white and noise (median cosine "
            f"{np.median(probe_cosines):.4g}), so a failed attack is inconclusive. {_HINT}"
        )
    if has_negative_pairs or len(embeddings) < MIN_SAMPLE_COUNT:
        return None
    cosines = (embeddings @ embeddings.T)[np.triu_indices(len(embeddings), 1)]
    if (match_rate := (cosines > threshold).mean()) <= _MAX_IMAGE_MATCH_RATE:
        return None
    return (
        f"At --threshold {threshold:g}, {match_rate:.0%} of the pairs of different sampled images match "
        f"(median cosine {np.median(cosines):.4g}), so a failed attack is inconclusive. {_HINT}"
    )
