"""Derivation of a multi-label or embedding model's criterion from its flags and its outputs."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np

from fissure.engine.core.arrays import Floats
from fissure.engine.core.errors import InputError
from fissure.engine.data.thresholds import read_thresholds
from fissure.engine.model_setup import Setup
from fissure.engine.threat.criteria import EmbeddingCriterion, MultiLabelCriterion
from fissure.engine.victim.model import Model

_DEFAULT_PROBABILITY = 0.5


def get_cosine_threshold(setup: Setup) -> float:
    if (threshold := setup.get_single_threshold()) is None:
        raise InputError(
            "--task embedding needs --threshold: the cosine similarity above which your application treats "
            "two images as a match. It depends on the model and the data, so it has no default."
        )
    if not -1 < threshold < 1:
        raise InputError(f"--threshold is {threshold:g}. Give a cosine similarity, above -1 and below 1.")
    return threshold


def create_embedding_criterion(model: Model, width: int) -> EmbeddingCriterion:
    if width < 2:
        raise InputError("--task embedding needs a vector per image, and the model outputs one value.")
    return EmbeddingCriterion(width, get_cosine_threshold(model.setup))


def create_multi_label_criterion(model: Model, outputs: Floats, reads_logits: bool) -> MultiLabelCriterion:
    """Build the criterion from the raw `outputs`. If `reads_logits`, the search uses the input of the final
    sigmoid.
    """
    setup, width = model.setup, outputs.shape[1]
    if model.final_activation == "LogSoftmax" or setup.output_kind in ("log-probabilities", "label"):
        raise InputError("--task multilabel needs a logit or a probability per label.")
    is_in_unit_range = bool(outputs.min() >= 0 and outputs.max() <= 1)
    is_probability = is_in_unit_range
    if setup.output_kind:
        is_probability = setup.output_kind in ("sigmoid", "probabilities")
    if is_probability and not is_in_unit_range:
        raise InputError(f"--output-kind {setup.output_kind} is invalid: the outputs are not all in [0, 1].")
    if model.has_integer_output and not is_probability and setup.threshold is None:
        raise InputError("The model outputs integers, which have no default threshold. Give --threshold.")
    thresholds = list_thresholds(setup, width)
    # Thresholds are almost always tuned on probabilities, even for a model that outputs logits.
    are_probabilities = is_probability or (
        setup.output_kind != "logit" and min(thresholds) >= 0 and 0 < max(thresholds) <= 1
    )
    if are_probabilities and not 0 < min(thresholds) <= max(thresholds) < 1:
        hint = "" if is_probability else " For thresholds on the logits, pass --output-kind logit."
        raise InputError(f"--threshold must be a probability, above 0 and below 1.{hint}")
    # Treated as logits, scores such as percentages would keep every label active, so no attack could succeed.
    if not is_probability and outputs.min() >= 0 and (are_probabilities or setup.threshold is None):
        raise InputError(
            f"The model's outputs are from {outputs.min():.3g} to {outputs.max():.3g} and never negative, so "
            "they may not be logits. Pass --output-kind logit, and --threshold in the units of the outputs."
        )
    if setup.threshold is None:
        thresholds = (_DEFAULT_PROBABILITY * is_probability,) * width
    elif are_probabilities and not is_probability:
        thresholds = tuple(math.log(threshold / (1 - threshold)) for threshold in thresholds)
    searches_logits = reads_logits or not is_probability
    return MultiLabelCriterion(width, thresholds, is_probability, searches_logits, setup.threshold is None)


def list_thresholds(setup: Setup, label_count: int) -> tuple[float, ...]:
    """Return one threshold per label, as configured."""
    threshold = _DEFAULT_PROBABILITY if setup.threshold is None else setup.threshold
    if isinstance(threshold, str):
        return read_thresholds(Path(threshold), setup.class_names or (), label_count)
    if isinstance(threshold, tuple) and len(threshold) != label_count:
        raise InputError(f"--threshold has {len(threshold)} values, but the model has {label_count} labels.")
    return tuple(map(float, np.broadcast_to(threshold, label_count)))


def pin_thresholds(setup: Setup, criterion: MultiLabelCriterion) -> Setup:
    """Return a setup that gives `criterion`'s thresholds without a file, on any sample of images."""
    output_kind = "sigmoid" if criterion.outputs_probabilities else "logit"
    return replace(setup, threshold=criterion.thresholds, output_kind=output_kind)
