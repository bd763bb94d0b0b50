"""Comparison of equally accurate presets, by log-loss and by the first BatchNormalization's statistics."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fissure.engine.core.preprocessing import Preprocessing
from fissure.engine.preflight.calibration import InputVariant, PredictionCache, list_presets
from fissure.engine.preflight.sample import MAX_SAMPLE_SIZE, Sample
from fissure.engine.victim.model import Model

_SAMPLE_SIZES = (16, 64, MAX_SAMPLE_SIZE)
_MARGIN_SCALE = 3
_MIN_LOSS_GAIN, _MIN_RELATIVE_LOSS_GAIN = 0.02, 0.15
_CONTINUATION_Z, _REJECTION_Z = 1.0, 2.0
# Selecting a preset automatically needs a higher z-score than refusing the configured one.
_REFUSAL_Z, _SELECTION_Z = 1.65, 2.5
MIN_LOSS_IMAGE_COUNT = 32
_BATCH_NORM_IMAGE_COUNT, _MIN_BATCH_NORM_IMAGE_COUNT = 12, 4
_MAX_MATCHING_MISMATCH, _MIN_MISMATCH_GAP = 0.5, 0.4


class Confirmation(NamedTuple):
    unresolved: list[Preprocessing]
    """The presets that the tests did not reject."""
    better: Preprocessing | None = None
    reason: str = ""
    """The criterion by which the `better` preset was selected."""


@dataclass
class TieBreaker:
    model: Model
    sample: Sample
    cache: PredictionCache | None
    """None without labels."""

    @property
    def can_compare_losses(self) -> bool:
        has_enough_images = len(self.sample.indices) >= MIN_LOSS_IMAGE_COUNT
        return bool(self.cache and self.cache.has_diverse_labels and has_enough_images)

    def confirm(self, preprocessing: Preprocessing) -> Confirmation:
        """Compare `preprocessing` with each preset of another scale, growing the sample as needed."""
        unresolved_presets: list[Preprocessing] = []
        for preset in list_presets(self.model):
            if not any(_are_similar(preset, other) for other in (preprocessing, *unresolved_presets)):
                unresolved_presets.append(preset)
        unresolved_presets = [
            alternative
            for alternative in unresolved_presets
            if not self._matches_batch_norm_better(preprocessing, alternative)
        ]
        remaining_presets = unresolved_presets if self.can_compare_losses else []
        for sample_size in _SAMPLE_SIZES:
            if not remaining_presets:
                break
            self.sample.grow(sample_size)
            z_scores = {
                alternative: self._compare_losses(alternative, preprocessing, sample_size)
                for alternative in remaining_presets
            }
            best_preset = max(z_scores, key=z_scores.__getitem__)
            if sample_size > _SAMPLE_SIZES[0] and self._has_lower_loss(
                best_preset, preprocessing, sample_size, _REFUSAL_Z
            ):
                return Confirmation(unresolved_presets, best_preset, "a lower log-loss")
            unresolved_presets = [
                alternative
                for alternative in unresolved_presets
                if z_scores.get(alternative, 0) > -_REJECTION_Z
            ]
            threshold = -_REJECTION_Z if sample_size == _SAMPLE_SIZES[0] else _CONTINUATION_Z
            remaining_presets = [
                alternative for alternative in remaining_presets if z_scores[alternative] > threshold
            ]
        if matching_presets := [
            alternative
            for alternative in unresolved_presets
            if self._matches_batch_norm_better(alternative, preprocessing)
        ]:
            best_preset = min(matching_presets, key=self._mismatches.__getitem__)
            return Confirmation(
                unresolved_presets, best_preset, "inputs that match its first BatchNormalization's statistics"
            )
        return Confirmation(unresolved_presets)

    def eliminate(self, presets: list[Preprocessing]) -> list[Preprocessing]:
        """Return the equally accurate `presets`, without any that is significantly worse than another."""

        def is_better(candidate: Preprocessing, baseline: Preprocessing) -> bool:
            return not _are_similar(candidate, baseline) and (
                self._matches_batch_norm_better(candidate, baseline)
                or self._has_lower_loss(candidate, baseline, MAX_SAMPLE_SIZE, _SELECTION_Z)
            )

        return [
            preprocessing
            for preprocessing in presets
            if not any(is_better(other, preprocessing) for other in presets)
        ] or presets

    @cached_property
    def _mismatches(self) -> dict[Preprocessing, float]:
        if len(self.sample.indices) < _MIN_BATCH_NORM_IMAGE_COUNT:
            return {}
        presets = {*list_presets(self.model), *filter(None, [self.model.preprocessing])}
        images = self.sample.pixels[self.sample.select_rows(_BATCH_NORM_IMAGE_COUNT)]
        return self.model.measure_batch_norm_mismatch(presets, images)

    def _matches_batch_norm_better(self, candidate: Preprocessing, baseline: Preprocessing) -> bool:
        """Return True if `candidate` matches the BatchNormalization statistics better than `baseline`, and
        also in absolute terms, since out-of-domain data matches no preset.
        """
        mismatch = self._mismatches.get(candidate, math.inf)
        return mismatch <= min(_MAX_MATCHING_MISMATCH, self._mismatches.get(baseline, 0) - _MIN_MISMATCH_GAP)

    def _has_lower_loss(
        self, candidate: Preprocessing, baseline: Preprocessing, sample_size: int, min_z_score: float
    ) -> bool:
        if not self.can_compare_losses:
            return False
        assert self.cache
        row_indices = self.sample.select_rows(sample_size)
        margins = [
            self.cache.compute_margins(InputVariant(preprocessing), row_indices)
            for preprocessing in (candidate, baseline)
        ]
        candidate_loss, baseline_loss = (np.logaddexp(0, -values).mean() for values in margins)
        return (
            bool(candidate_loss < baseline_loss)
            and self._compare_losses(candidate, baseline, sample_size) >= min_z_score
        )

    def _compare_losses(self, candidate: Preprocessing, baseline: Preprocessing, sample_size: int) -> float:
        """Return a paired z-score, positive if `candidate` has the lower loss, or 0 for a negligible gap."""
        assert self.cache
        row_indices = self.sample.select_rows(sample_size)
        _, classes, class_counts = np.unique(
            self.cache.get_labels()[row_indices], return_inverse=True, return_counts=True
        )
        weights = len(row_indices) / (len(class_counts) * class_counts[classes])
        candidate_losses, baseline_losses = (
            weights
            * _compute_scaled_losses(self.cache.compute_margins(InputVariant(preprocessing), row_indices))
            for preprocessing in (candidate, baseline)
        )
        loss_reductions = baseline_losses - candidate_losses
        larger_loss = max(candidate_losses.mean(), baseline_losses.mean())
        if abs(loss_reductions.mean()) < max(_MIN_LOSS_GAIN, _MIN_RELATIVE_LOSS_GAIN * larger_loss):
            return 0.0
        return float(
            loss_reductions.mean() * math.sqrt(len(row_indices) - 1) / (loss_reductions.std() + 1e-12)
        )


def _compute_scaled_losses(margins: np.ndarray) -> np.ndarray:
    """Return the log-loss of the label against the runner-up, at a fixed RMS margin.

    Unscaled, it would favour any preprocessing that amplifies the input of an underconfident model.
    """
    losses: np.ndarray = np.logaddexp(0, -_MARGIN_SCALE * margins / (np.sqrt(np.mean(margins**2)) + 1e-30))
    return losses


def _are_similar(candidate: Preprocessing, baseline: Preprocessing) -> bool:
    """True if both preprocessings map pixel values 0 and 1 to the same outputs, within 20% of the output
    range. The presets imagenet, cifar10 and clip are similar in this sense.
    """
    black_and_white = np.broadcast_to(np.array([0, 1], np.float32).reshape(2, 1, 1, 1), (2, 3, 1, 1))
    candidate_range, baseline_range = (
        np.sort(preprocessing.apply(black_and_white), axis=1) for preprocessing in (candidate, baseline)
    )
    return bool(np.abs(candidate_range - baseline_range).max() <= 0.2 * np.ptp(candidate_range))
