"""Detection of embedding and multi-label models, for which a changed argmax is not a success."""

import re

import numpy as np

from fissure.engine.core.arrays import Floats
from fissure.engine.victim.graph_outputs import has_score_name
from fissure.engine.victim.model import Model
from fissure.engine.victim.output_decoder import OutputDecoder

_EMBEDDING_NAME = re.compile(r"embed|feat|pooler|hidden|descriptor|latent", re.IGNORECASE)
_MIN_EMBEDDING_WIDTH = 16
_MAX_MULTI_LABEL_FRACTION = 0.25


def may_be_multi_label(model: Model, decoder: OutputDecoder, outputs: Floats) -> bool:
    """True if `outputs` could be independent class probabilities: in [0, 1] and not summing to 1."""
    if decoder.is_single or decoder.is_list or outputs.min() < 0 or outputs.max() > 1:
        return False
    return model.final_activation == "Sigmoid" or (
        model.final_activation is None
        and model.setup.output_kind != "logits"
        and not np.allclose(outputs.sum(axis=1), 1, atol=0.1)
    )


def check_multi_label(model: Model, outputs: Floats, is_accuracy_plausible: bool) -> str | None:
    """Return an error message unless most rows have one active class, as with a sigmoid classifier."""
    active_counts = (outputs > 0.5).sum(axis=1)
    # Without the graph, values in [0, 1] may also be similarities, which stay within [0.2, 0.8].
    if model.final_activation is None and not (outputs.min() < 0.2 and outputs.max() > 0.8):
        return None
    is_not_single_label = (
        active_counts > 1 if is_accuracy_plausible or model.final_activation is None else active_counts != 1
    )
    if is_not_single_label.mean() <= _MAX_MULTI_LABEL_FRACTION:
        return None
    return (
        "The model looks multi-label: each class has its own probability, and "
        f"{is_not_single_label.sum()} of {len(is_not_single_label)} images do not have exactly one above "
        "0.5. A changed top class need not change its labels. Pass --task multilabel."
    )


def may_be_embedding(model: Model, decoder: OutputDecoder) -> bool:
    width = decoder.classes or 0
    has_class_scores = (
        decoder.kind != "logits" or decoder.is_list or model.final_activation or model.setup.class_names
    )
    return width >= _MIN_EMBEDDING_WIDTH and not has_class_scores


def is_layer_width(width: int) -> bool:
    """True if `width` is typical of a hidden layer and rare for a class count."""
    return width >= 64 and width % 32 == 0


def check_embedding(model: Model, outputs: Floats, sample_outputs: Floats | None) -> str | None:
    """Return an error message if `outputs` look like embeddings. If `sample_outputs` (for real images) are
    given, also test them for a distinct maximum.
    """
    width, output_name = outputs.shape[1], model.properties["output"]
    if _EMBEDDING_NAME.search(output_name.rpartition("/")[2]) and not has_score_name(output_name):
        reason = f"it is named {output_name}"
    elif np.allclose(np.linalg.norm(outputs, axis=1), 1, atol=5e-3):
        reason = "they have unit length"
    elif is_layer_width(width) and (model.ends_in_features or outputs.min() >= 0):
        reason = "they come from a pooling, normalisation or activation layer"
    elif sample_outputs is not None and not _has_distinct_top_value(sample_outputs):
        reason = "no value is a distinct maximum"
    else:
        return None
    return (
        f"The model's output looks like an embedding of {width} values: {reason}. A change in its largest "
        "value is not a misclassification. Pass --task embedding and a cosine similarity as --threshold."
    )


def _has_distinct_top_value(outputs: Floats) -> bool:
    """True if the median top probability exceeds 0.5, or the maximum is an outlier for a normal sample."""
    maxima = outputs.max(axis=1)
    top_probabilities = 1 / np.exp(outputs - maxima[:, None]).sum(axis=1)
    z_scores = (maxima - outputs.mean(axis=1)) / (outputs.std(axis=1) + 1e-30)
    normal_bound = np.sqrt(2 * np.log(outputs.shape[1]))
    return bool(np.median(top_probabilities) > 0.5 or np.median(z_scores) > normal_bound)
