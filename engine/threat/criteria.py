"""Success criteria: the host's rule, which verifies what the search kernels report.

A classifier's prediction is a class. A `Criterion` turns any other model into a binary classifier, whose
class is MATCH while the output agrees with the image's reference. `is_adversarial` applies to both.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import numpy as np

from fissure.engine.core.arrays import Array, Floats
from fissure.engine.core.tasks import (
    EMBEDDING,
    MULTILABEL,
    CriterionSettings,
    format_label_set,
    parse_label_set,
)
from fissure.engine.device.cpu import Device, Step
from fissure.engine.kernels.buffers import SlotBuffers
from fissure.engine.kernels.slot_update import LOGITS, SIGMOID
from fissure.engine.kernels.task_margins import compute_cosine_margin, compute_label_margin

_COSINE_DECIMALS = 6


def is_adversarial(prediction: int | None, label: int | None, target: int | None) -> bool:
    """Return whether `prediction` is a success. None or a negative value denotes an invalid output."""
    return prediction is not None and prediction >= 0 and prediction != label and target in (None, prediction)


class Prediction(NamedTuple):
    class_index: int
    score: float | None
    """The probability of the class, or the cosine similarity of an embedding."""
    label_set: str | None = None
    """The labels that a multi-label model predicts."""


class Reference(NamedTuple):
    values: Floats
    """One value per output of the model."""
    label_set: str | None = None
    is_applicable: bool = True
    """False if the image's own labels already satisfy `--target`."""


@dataclass(frozen=True)
class Criterion(ABC):
    width: int
    """The number of values in the model's output."""
    task: ClassVar[str]
    uses_reference_output: ClassVar[bool]
    """True if a reference is the model's output itself, so that it depends on rounding."""

    @abstractmethod
    def create_reference(self, output: Floats, label_set: str | None) -> Reference:
        """Create a reference from the reference image's `output` and its ground-truth `label_set`."""

    @abstractmethod
    def is_valid_output(self, output: Floats) -> bool: ...

    @abstractmethod
    def predict(self, output: Floats, reference: Reference) -> Prediction:
        """Classify one image's raw `output` against `reference`, independently of the kernel."""

    @abstractmethod
    def bind_kernel(
        self, device: Device, buffers: SlotBuffers, scores: Array, references: Array, margins: Array
    ) -> Step:
        """Return the step that writes each running slot's margin, which is positive for MATCH."""

    @abstractmethod
    def get_settings(self) -> CriterionSettings:
        """Return the parameters that determine this criterion's decisions, to store in the run's settings."""


@dataclass(frozen=True)
class MultiLabelCriterion(Criterion):
    """The output matches until any label changes or, with `targets`, until all of those have changed."""

    task = MULTILABEL
    uses_reference_output = False

    thresholds: tuple[float, ...]
    """In the units of the raw output. A label is active if its output exceeds its threshold."""
    outputs_probabilities: bool
    searches_logits: bool
    """True if the search reads logits, either as the output or before a final sigmoid."""
    uses_default_threshold: bool = False
    targets: Mapping[int, int] = field(default_factory=dict)
    """HIDE, ADD or FLIP, by label index."""

    def find_active_labels(self, output: Floats) -> Array:
        return output > np.array(self.thresholds, np.float32)

    def create_reference(self, output: Floats, label_set: str | None) -> Reference:
        if label_set is None:
            label_set = format_label_set(np.flatnonzero(self.find_active_labels(output)))
        label_signs = np.full(self.width, -1, np.float32)
        label_signs[parse_label_set(label_set)] = 1
        if not self.targets:
            return Reference(label_signs, label_set)
        signs = np.zeros_like(label_signs)
        for label, action in self.targets.items():
            signs[label] = action or label_signs[label]
        return Reference(signs, label_set, bool((signs == label_signs).any()))

    def is_valid_output(self, output: Floats) -> bool:
        return bool(np.isfinite(output.max()))

    def predict(self, output: Floats, reference: Reference) -> Prediction:
        is_active = self.find_active_labels(output)
        is_unchanged = (is_active == (reference.values > 0))[reference.values != 0]
        is_match = is_unchanged.any() if self.targets else is_unchanged.all()
        return Prediction(int(is_match), None, format_label_set(np.flatnonzero(is_active)))

    def bind_kernel(
        self, device: Device, buffers: SlotBuffers, scores: Array, references: Array, margins: Array
    ) -> Step:
        thresholds = np.array(self.thresholds)
        if self.outputs_probabilities and self.searches_logits:
            thresholds = np.log(thresholds / (1 - thresholds))
        return device.bind(
            compute_label_margin, buffers, scores, references, margins,
            device.upload(thresholds.astype(np.float32)), LOGITS if self.searches_logits else SIGMOID,
            bool(self.targets),
        )  # fmt: skip

    def get_settings(self) -> CriterionSettings:
        return {
            "task": self.task,
            "thresholds": list(self.thresholds),
            "units": "probability" if self.outputs_probabilities else "logit",
            "targets": [[label, action] for label, action in sorted(self.targets.items())],
        }


@dataclass(frozen=True)
class EmbeddingCriterion(Criterion):
    """The output matches while its cosine similarity to the reference embedding is above `threshold`."""

    task = EMBEDDING
    uses_reference_output = True

    threshold: float

    def create_reference(self, output: Floats, label_set: str | None) -> Reference:
        return Reference(normalise_embeddings(output).astype(np.float32))

    def is_valid_output(self, output: Floats) -> bool:
        return bool(np.isfinite(output).all())

    def predict(self, output: Floats, reference: Reference) -> Prediction:
        cosine = float(normalise_embeddings(output) @ reference.values)
        return Prediction(int(cosine > self.threshold), round(cosine, _COSINE_DECIMALS))

    def bind_kernel(
        self, device: Device, buffers: SlotBuffers, scores: Array, references: Array, margins: Array
    ) -> Step:
        threshold = np.float32(self.threshold)
        return device.bind(compute_cosine_margin, buffers, scores, references, margins, threshold)

    def get_settings(self) -> CriterionSettings:
        return {"task": self.task, "thresholds": [self.threshold], "units": "cosine", "targets": []}


def restore_criterion(settings: CriterionSettings, width: int) -> Criterion:
    """Return the criterion of a stored run. It can predict, but not search."""
    thresholds = tuple(settings["thresholds"])
    if settings["task"] == EMBEDDING:
        return EmbeddingCriterion(width, thresholds[0])
    outputs_probabilities = settings["units"] == "probability"
    return MultiLabelCriterion(width, thresholds, outputs_probabilities, False, targets=get_targets(settings))


def get_targets(settings: CriterionSettings) -> dict[int, int]:
    return {pair[0]: pair[1] for pair in settings["targets"]}


def normalise_embeddings(embeddings: Floats) -> Array:
    """Scale the last axis to unit length, in float64. A zero vector stays zero, so its cosines are 0."""
    values = embeddings.astype(np.float64)
    return values / np.maximum(np.linalg.norm(values, axis=-1, keepdims=True), np.finfo(np.float64).tiny)
