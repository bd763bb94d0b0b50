"""Selection of the preprocessing and the label mapping by their accuracy on the sample."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fissure.engine.core.arrays import Floats, Integers
from fissure.engine.core.preprocessing import PRESETS, Preprocessing
from fissure.engine.preflight.label_mapping import LabelMapping, is_out_of_range
from fissure.engine.preflight.sample import MAX_SAMPLE_SIZE, Sample
from fissure.engine.results.metrics import is_plausible_accuracy
from fissure.engine.victim.model import Model
from fissure.engine.victim.model_outputs import ModelOutputs
from fissure.engine.victim.output_decoder import OutputDecoder
from fissure.engine.victim.victim import Victim

CorrectMask = NDArray[np.bool_]

_MIN_CORRECT_GAIN = 3
"""Minimum number of additional correct images for an alternative to be tested further."""
_NOT_PREDICTED = -2
_MAX_CLASS_FRACTION = 0.8
_SCREENING_IMAGE_COUNT = 5
"""A variant is rejected if it misclassifies this many images that the current one classifies correctly."""

DISTORTIONS: dict[str, Callable[[Floats], Floats]] = {
    "reversed (rotated by 180 degrees)": lambda images: images[:, :, ::-1, ::-1],
    "upside down": lambda images: images[:, :, ::-1],
    "mirrored": lambda images: images[:, :, :, ::-1],
    "transposed": lambda images: images.swapaxes(2, 3).reshape(images.shape),
    "inverted (negated intensities)": lambda images: 1 - images,
}


class InputVariant(NamedTuple):
    """A preprocessing, with an optional key of `DISTORTIONS` that is applied before it."""

    preprocessing: Preprocessing
    distortion: str | None = None


@dataclass
class PredictionCache:
    """Lazily computed predictions of the model on the sample, per input variant."""

    victim: Victim
    runner_preprocessing: Preprocessing
    decoder: OutputDecoder
    score_decoder: OutputDecoder
    sample: Sample
    label_mappings: list[LabelMapping]
    executor: Executor
    predictions: dict[InputVariant, Integers] = field(default_factory=dict)
    margins: dict[InputVariant, NDArray[np.float64]] = field(default_factory=dict)
    """[label mapping, row]: the label's logit minus the largest other logit."""

    def predict(self, variant: InputVariant, row_mask: CorrectMask | None = None) -> Integers:
        sample_size = len(self.sample.indices)
        cached_predictions = self.predictions.get(variant, np.empty(0, np.int64))
        cached_predictions = self.predictions[variant] = np.pad(
            cached_predictions, (0, sample_size - len(cached_predictions)), constant_values=_NOT_PREDICTED
        )
        missing_rows = np.flatnonzero(
            (cached_predictions == _NOT_PREDICTED) & (True if row_mask is None else row_mask)
        )
        if len(missing_rows):
            outputs = self._predict_rows(variant, missing_rows)
            cached_predictions[missing_rows] = self.decoder.predict(outputs)
            self._record_margins(variant, missing_rows, outputs)
        return cached_predictions

    def _record_margins(self, variant: InputVariant, row_indices: Integers, outputs: ModelOutputs) -> None:
        shape = (len(self.label_mappings), MAX_SAMPLE_SIZE)
        margins = self.margins.setdefault(variant, np.zeros(shape))
        logits = self.score_decoder.to_logits(outputs.scores)
        for mapping, mapping_margins in zip(self.label_mappings, margins, strict=True):
            labels = mapping.labels[self.sample.indices[row_indices]]
            if logits is None or is_out_of_range(labels, logits.shape[1]).any():
                mapping_margins[row_indices] = np.where(
                    self.predictions[variant][row_indices] == labels, 1, -1
                )
            else:
                is_label = labels[:, None] == np.arange(logits.shape[1])
                with np.errstate(invalid="ignore"):
                    row_margins = logits[is_label] - np.where(is_label, -np.inf, logits).max(axis=1)
                mapping_margins[row_indices] = np.where(np.isfinite(row_margins), row_margins, 0)

    def compute_margins(self, variant: InputVariant, row_indices: Integers) -> NDArray[np.float64]:
        """Return the margins of `row_indices` under the label mapping with the most positive margins."""
        self.predict(variant, np.isin(np.arange(len(self.sample.indices)), row_indices))
        margins: NDArray[np.float64] = max(
            self.margins[variant][:, row_indices], key=lambda row_margins: (row_margins > 0).sum()
        )
        return margins

    def get_labels(self) -> Integers:
        return self.label_mappings[0].labels[self.sample.indices]

    @property
    def has_diverse_labels(self) -> bool:
        """False if a preprocessing that collapses all predictions to one class would have high accuracy."""
        _, class_counts = np.unique(self.get_labels(), return_counts=True)
        return (
            len(class_counts) >= self._min_class_count
            and class_counts.max() <= _MAX_CLASS_FRACTION * class_counts.sum()
        )

    @property
    def _min_class_count(self) -> int:
        return min(self.decoder.classes or 2, 3)

    def compute_best_accuracy(self) -> float:
        """Return the maximum accuracy over the variants that were evaluated on the full sample."""
        sample_size = len(self.sample.indices)
        complete_variants = [
            variant
            for variant, cached_predictions in self.predictions.items()
            if (cached_predictions != _NOT_PREDICTED).sum() == sample_size
        ]
        return max(
            (float(self.get_correct_mask(variant).mean()) for variant in complete_variants), default=0.0
        )

    def compute_balanced_accuracy(self, variant: InputVariant) -> float:
        _, classes, class_counts = np.unique(self.get_labels(), return_inverse=True, return_counts=True)
        return float((np.bincount(classes, self.get_correct_mask(variant)) / class_counts).mean())

    def _predict_rows(self, variant: InputVariant, row_indices: Integers) -> ModelOutputs:
        images = self.sample.pixels[row_indices]
        if variant.distortion:
            images = DISTORTIONS[variant.distortion](images)
        if variant.preprocessing != self.runner_preprocessing:
            images = self.runner_preprocessing.invert(variant.preprocessing.apply(images))
        return self.victim.predict(images, "preflight", self.executor)

    def get_correct_mask(
        self,
        variant: InputVariant,
        label_mapping: LabelMapping | None = None,
        row_mask: CorrectMask | None = None,
    ) -> CorrectMask:
        """Return a mask of the correct predictions under `label_mapping` (default: the most accurate one)."""
        predictions = self.predict(variant, row_mask)
        mappings = [label_mapping] if label_mapping else self.label_mappings
        masks: list[CorrectMask] = [
            predictions == mapping.labels[self.sample.indices] for mapping in mappings
        ]
        return max(masks, key=lambda mask: mask.sum())

    def is_significantly_better(self, mask: CorrectMask, baseline_mask: CorrectMask) -> bool:
        """True if `mask` is 5 percentage points more accurate than `baseline_mask`, with sign test p < 0.01.

        The gain is averaged over classes, of which there must be several. Otherwise a wrong variant that
        is biased towards the majority class would be selected.
        """
        _, classes, class_sizes = np.unique(self.get_labels(), return_inverse=True, return_counts=True)
        accuracy_gain = (np.bincount(classes, mask.astype(int) - baseline_mask) / class_sizes).mean()
        gain_count, loss_count = int((mask & ~baseline_mask).sum()), int((baseline_mask & ~mask).sum())
        binomial_tail = sum(math.comb(gain_count + loss_count, count) for count in range(loss_count + 1))
        return (
            len(class_sizes) >= self._min_class_count
            and accuracy_gain >= 0.05
            and 100 * binomial_tail < 2 ** (gain_count + loss_count)
        )

    def rank_presets(self, preprocessing: Preprocessing) -> list[tuple[Preprocessing, int, int]]:
        """List (preprocessing, correct count, sample size) for `preprocessing` and each worse preset."""
        if not self.has_diverse_labels:
            return []
        correct_mask = self.get_correct_mask(InputVariant(preprocessing))
        ranking = []
        for variant, predictions in self.predictions.items():
            if variant.distortion is None and (predictions != _NOT_PREDICTED).all():
                sample_size = len(predictions)
                labels = [
                    mapping.labels[self.sample.indices[:sample_size]] for mapping in self.label_mappings
                ]
                other_mask = max((predictions == mapped_labels for mapped_labels in labels), key=np.sum)
                # Rows that were not evaluated under this variant count as ties.
                if variant.preprocessing == preprocessing or self.is_significantly_better(
                    correct_mask, np.append(other_mask, correct_mask[sample_size:])
                ):
                    ranking.append((variant.preprocessing, int(other_mask.sum()), sample_size))
        return sorted(ranking, key=lambda row: (row[0] != preprocessing, -row[1] / row[2]))


def list_presets(model: Model) -> Iterator[Preprocessing]:
    channel_count, height, width = model.shape
    for name, preset in PRESETS.items():
        is_implausible = (name == "mnist" and channel_count > 1) or (
            name == "cifar10" and min(height, width) > 64
        )
        if preset.supports_channels(channel_count) and not is_implausible:
            configured_order = model.setup.channels
            yield (
                preset
                if configured_order in (None, "bgr" if preset.bgr else "rgb")
                else preset.swap_channels()
            )


def find_best_presets(cache: PredictionCache, model: Model) -> list[Preprocessing]:
    """Return the most accurate preset, followed by those that are not significantly worse."""
    variants = [InputVariant(preprocessing) for preprocessing in list_presets(model)]
    for sample_size in (0, MAX_SAMPLE_SIZE):
        cache.sample.grow(sample_size)
        variants.sort(key=cache.compute_balanced_accuracy, reverse=True)
        best_mask = cache.get_correct_mask(variants[0])
        variants = [
            variant
            for variant in variants
            if not cache.is_significantly_better(best_mask, cache.get_correct_mask(variant))
        ]
        if len(variants) == 1:
            break
    return [variant.preprocessing for variant in variants]


def choose_channel_order(cache: PredictionCache, model: Model, preprocessing: Preprocessing) -> Preprocessing:
    if model.shape[0] == 3 and model.setup.channels is None:
        swapped_variant = InputVariant(preprocessing.swap_channels())
        if cache.is_significantly_better(
            cache.get_correct_mask(swapped_variant), cache.get_correct_mask(InputVariant(preprocessing))
        ):
            return swapped_variant.preprocessing
    return preprocessing


def find_better_variant(
    cache: PredictionCache, model: Model, preprocessing: Preprocessing
) -> InputVariant | None:
    """Return a variant that is significantly more accurate than `preprocessing`, if there is one."""
    current_variant = InputVariant(preprocessing)
    if model.includes_preprocessing and cache.get_correct_mask(current_variant).mean() >= 0.6:
        return None
    alternatives = [InputVariant(preprocessing, distortion) for distortion in DISTORTIONS]
    if model.shape[0] == 3:
        alternatives.append(InputVariant(preprocessing.swap_channels()))
    if not (model.includes_preprocessing or model.has_integer_input):
        alternatives += [InputVariant(preset) for preset in list_presets(model) if preset != preprocessing]

    is_misclassified = ~cache.get_correct_mask(current_variant)
    screening_mask = ~is_misclassified & (np.cumsum(~is_misclassified) <= _SCREENING_IMAGE_COUNT)
    if is_misclassified.sum() > 2 * _SCREENING_IMAGE_COUNT and is_misclassified.mean() < 0.7:
        alternatives = [
            variant
            for variant in alternatives
            if cache.get_correct_mask(variant, row_mask=screening_mask)[screening_mask].any()
        ]
    # An alternative can gain only on misclassified images, so those are evaluated first.
    alternatives = [
        variant
        for variant in alternatives
        if is_misclassified.sum()
        >= _MIN_CORRECT_GAIN
        <= cache.get_correct_mask(variant, row_mask=is_misclassified)[is_misclassified].sum()
    ]
    for sample_size in (0, MAX_SAMPLE_SIZE):
        if alternatives:
            cache.sample.grow(sample_size)
        alternatives = [
            variant
            for variant in alternatives
            if cache.get_correct_mask(variant).sum()
            >= cache.get_correct_mask(current_variant).sum() + _MIN_CORRECT_GAIN
        ]
        best_variant = max(
            alternatives, key=lambda variant: cache.get_correct_mask(variant).sum(), default=None
        )
        if best_variant and cache.is_significantly_better(
            cache.get_correct_mask(best_variant), cache.get_correct_mask(current_variant)
        ):
            # If the labels are wrong, a variant that randomises the predictions can be more accurate.
            return (
                best_variant
                if is_plausible_accuracy(cache.get_correct_mask(best_variant).mean(), cache.decoder.classes)
                else None
            )
    return None


def choose_label_mapping(
    cache: PredictionCache, preprocessing: Preprocessing
) -> tuple[LabelMapping, LabelMapping | None]:
    """Return the mapping to use, and an alternative that is more accurate but not significantly so."""
    variant, default_mapping = InputVariant(preprocessing), cache.label_mappings[0]
    for sample_size in (0, MAX_SAMPLE_SIZE):
        cache.sample.grow(sample_size)
        best_mapping = max(
            cache.label_mappings, key=lambda mapping: cache.get_correct_mask(variant, mapping).sum()
        )
        best_mask, default_mask = (
            cache.get_correct_mask(variant, best_mapping),
            cache.get_correct_mask(variant, default_mapping),
        )
        if cache.is_significantly_better(best_mask, default_mask):
            return best_mapping, None
        # An alternative needs over 50% accuracy, which excludes chance agreement.
        if best_mapping is default_mapping or best_mask.mean() <= 0.5:
            return default_mapping, None
    min_gain = min(_MIN_CORRECT_GAIN, len(best_mask) / 2)
    return default_mapping, best_mapping if best_mask.sum() >= default_mask.sum() + min_gain else None
