"""Inference of a model's output kind, and decoding of outputs to predictions."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fissure.engine.core.arrays import Floats, Integers
from fissure.engine.core.errors import InputError
from fissure.engine.core.tasks import DECISION_NAMES
from fissure.engine.victim.model import Model
from fissure.engine.victim.model_outputs import ModelOutputs

NO_PREDICTION = -1
_MIN_PROBABILITY = 1e-12
_MAX_IDENTIFYING_COUNT = 256
_SCALAR_KINDS = ("sigmoid", "logit", "label")


@dataclass(frozen=True)
class OutputDecoder:
    kind: str
    """An `--output-kind`, or a `--task` whose predictions come from a `Criterion` instead."""
    classes: int | None
    """The class count. None for label or top-k output without class names."""
    threshold: float = 0.0
    is_list: bool = False

    @property
    def is_single(self) -> bool:
        return self.kind in _SCALAR_KINDS

    def predict(self, outputs: ModelOutputs) -> Integers:
        """Return each image's class index, or NO_PREDICTION if its output is NaN or infinite."""
        raw, _, decision = outputs
        is_valid = np.isfinite(raw.max(axis=1)) & np.isfinite(decision).all(axis=1)
        predictions: np.ndarray
        if decision.size or self.kind == "label":
            predictions = (decision if decision.size else raw)[:, 0]
        elif self.is_single:
            predictions = raw[:, 0] > np.float32(self.threshold)
        else:
            predictions = raw.argmax(axis=1)
        return np.where(is_valid, predictions, NO_PREDICTION).astype(np.int64)

    def get_confidence(self, outputs: ModelOutputs, predictions: Integers) -> list[float | None]:
        """Return each prediction's probability, rounded to 3 decimals, or None if it is unavailable."""
        if self.kind == "label" or (self.is_list and self.kind == "logits"):
            return [None] * len(predictions)
        scores = outputs.raw.astype(np.float64)
        if self.is_list:
            top_scores = scores[:, 0] if self.kind == "probabilities" else np.exp(scores[:, 0])
            return list(top_scores.round(3).tolist())
        if self.is_single:
            scores = np.column_stack(
                [1 - scores if self.kind == "sigmoid" else np.zeros_like(scores), scores]
            )
        if self.kind not in ("probabilities", "sigmoid"):
            with np.errstate(invalid="ignore"):  # a row of NaN or infinity has no prediction
                scores = np.exp(scores - scores.max(axis=1, keepdims=True))
                scores /= scores.sum(axis=1, keepdims=True)
        confidences: list[float | None] = scores[np.arange(len(scores)), predictions].round(3).tolist()
        return confidences

    def select_identifying_scores(self, raw: Floats) -> Floats:
        """Return the values that a fingerprint stores: a classifier's top two, or else all of them."""
        if self.kind not in DECISION_NAMES:
            return np.sort(raw, axis=1)[:, -2:]
        starts = np.arange(0, raw.shape[1], math.ceil(raw.shape[1] / _MAX_IDENTIFYING_COUNT))
        sums: Floats = np.add.reduceat(raw, starts, axis=1)
        return sums

    def to_logits(self, scores: Floats) -> NDArray[np.float64] | None:
        """Return per-class logits, up to a constant per image. None for label or top-k output."""
        if self.kind == "label" or self.is_list:
            return None
        values = scores.astype(np.float64)
        if self.kind == "logit":
            return np.column_stack([np.full_like(values, self.threshold), values])
        if self.kind == "sigmoid":
            values = np.column_stack([(1 - values) * self.threshold, values * (1 - self.threshold)])
        is_probability = self.kind in ("probabilities", "sigmoid")
        return np.log(np.maximum(values, _MIN_PROBABILITY)) if is_probability else values

    def create_logit_decoder(self) -> OutputDecoder:
        """Create the decoder for the logits before the model's final softmax or sigmoid."""
        if self.kind == "sigmoid":
            return OutputDecoder("logit", 2, math.log(self.threshold / (1 - self.threshold)))
        return OutputDecoder("logits", self.classes)


def infer_decoder(model: Model, outputs: Floats) -> OutputDecoder:
    setup, output_width = model.setup, outputs.shape[1]
    kind = setup.output_kind or _infer_kind(model, outputs[np.isfinite(outputs.max(axis=1))])
    if (kind in _SCALAR_KINDS) != (output_width == 1):
        raise InputError(
            f"--output-kind {kind} is invalid for a model that outputs {output_width} value(s) per image."
        )
    if kind in ("probabilities", "sigmoid") and (outputs < 0).any():
        raise InputError(f"--output-kind {kind} is invalid for this model, which outputs negative values.")
    if setup.threshold is not None and kind not in ("sigmoid", "logit"):
        raise InputError(
            f"--threshold is for a model with a single score, but this model's output kind is {kind}. "
            "For a threshold per label or on a similarity, pass --task multilabel or --task embedding."
        )
    if (threshold := setup.get_single_threshold()) is None:
        threshold = 0.5 * (kind == "sigmoid")
    if kind == "sigmoid" and not 0 < threshold < 1:
        raise InputError(f"--threshold must be between 0 and 1 for a sigmoid, got {threshold:g}.")

    class_names = setup.class_names
    if kind == "label":
        return OutputDecoder(kind, len(class_names) if class_names else None)
    class_count = max(output_width, 2)
    # `class_count - 1` names imply a background class, which the label offset accounts for.
    if class_names and len(class_names) not in (class_count, class_count - 1):
        raise InputError(
            f"There are {len(class_names)} class names, but the model has {class_count} classes."
        )
    return OutputDecoder(kind, class_count, threshold)


def infer_list_decoder(model: Model, outputs: Floats) -> OutputDecoder:
    """Infer the decoder for top-k output, whose probabilities need not sum to 1."""
    scores, class_names = outputs[np.isfinite(outputs)], model.setup.class_names
    kind = model.setup.output_kind or ("probabilities" if ((scores >= 0) & (scores <= 1)).all() else "logits")
    if kind in _SCALAR_KINDS or model.setup.threshold is not None:
        raise InputError(
            "The model outputs a top-k list. Omit --threshold and --output-kind sigmoid, logit or label."
        )
    return OutputDecoder(kind, len(class_names) if class_names else None, is_list=True)


def _infer_kind(model: Model, outputs: Floats) -> str:
    in_unit_range = bool(((outputs >= 0) & (outputs <= 1)).all())
    if model.vocabulary.has_names:
        return "label"
    if outputs.shape[1] == 1:
        if model.final_activation == "Sigmoid":
            return "sigmoid"
        if model.has_integer_output or (outputs.min(initial=0) >= 0 and (outputs == outputs.round()).all()):
            return "sigmoid" if in_unit_range and not model.has_integer_output else "label"
        return "sigmoid" if in_unit_range else "logit"
    # The tolerance allows for rounded probabilities.
    if in_unit_range and (model.final_activation or np.allclose(outputs.sum(axis=1), 1, atol=0.1)):
        return "probabilities"
    if (outputs <= 0).all() and np.allclose(np.exp(outputs).sum(axis=1), 1, atol=0.01):
        return "log-probabilities"
    return "logits"
