"""Identification of a model that has no file to hash, by its outputs on a set of probe images.

A probe lies on a segment from one of the run's images towards another image, `step` grey levels from the
start in L-infinity. Labels on clean images are the same for any accurate model, so unless the scores
identify the model, each segment is bisected and probed on both sides of the decision boundary.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import ZipFile

import numpy as np
from numpy.lib.npyio import NpzFile
from numpy.typing import NDArray

from fissure.engine.core.arrays import Floats, Integers, Shape
from fissure.engine.core.files import atomic_write
from fissure.engine.core.prior_files import CORRUPT_ARCHIVE_ERRORS
from fissure.engine.preflight.behaviour import compute_score_magnitude
from fissure.engine.results.run import CANDIDATE_FINGERPRINT_FILE, IMAGE_FINGERPRINT_FILE
from fissure.engine.victim.output_decoder import NO_PREDICTION, OutputDecoder
from fissure.engine.victim.victim import Victim

type Levels = NDArray[np.uint8]

SEGMENT_COUNT = 8
SCORED_SEGMENT_COUNT = 4
"""The number of segments when deterministic scores identify the model."""
_MAX_STEP = 255
_BOUNDARY_OFFSETS = (-4, -1, 0, 3)  # relative to the step at which the class changes
_CORNER_GRID_SIDES = (1, 4, 16, 256)
_MAX_PROBE_COUNT = SEGMENT_COUNT * (len(_BOUNDARY_OFFSETS) + 2)
_VOTE_COUNT, _ROUND_COUNT = 5, 12  # per bisection step and per probe, for a randomised model
_PERMUTATION_COUNT = 20_000
_TOLERANCE_FACTOR = 4  # the preflight measures rounding error on only four images
_MAX_SCORE = 1e6


class Outputs(NamedTuple):
    predictions: Integers
    """[round, probe]. Each round is a separate call, since a model may sample its noise once per batch."""
    scores: Floats
    """[round, probe, k]: from `select_identifying_scores`. k is 0 for a label."""


class Fingerprint(NamedTuple):
    """The field names are the array names of the stored file."""

    segments: Levels
    """[segment, 2, C, H, W]: the start and the end."""
    probes: Integers
    """[probe, 3]: the segment's index, the step, and 1 if the probe is adjacent to the boundary."""
    predictions: Integers
    scores: Floats

    def save(self, path: Path) -> None:
        with atomic_write(path) as temporary_path, temporary_path.open("wb") as file:
            np.savez(file, allow_pickle=False, **self._asdict())


def load_fingerprint(path: Path, shape: Shape) -> Fingerprint | None:
    """Return None if `path` is missing or corrupt, or if most of its probes have no valid prediction."""
    max_bytes = 2 * SEGMENT_COUNT * int(np.prod(shape)) + 2**20
    try:
        with path.open("rb") as file, ZipFile(file) as zip_file, NpzFile(file) as archive:
            if sum(entry.file_size for entry in zip_file.infolist()) > max_bytes:
                return None
            fingerprint = Fingerprint(*(archive[name] for name in Fingerprint._fields))
        segments, probes, predictions, scores = fingerprint
        is_valid = (
            segments.shape[1:] == (2, *shape)
            and 0 < len(predictions) <= _ROUND_COUNT
            and 0 < len(probes) <= _MAX_PROBE_COUNT
            and probes.shape == (predictions.shape[1], 3)
            and scores.shape[:-1] == predictions.shape
            and set(probes[:, 0].tolist()) <= set(range(len(segments)))
            and np.mean(predictions == NO_PREDICTION) < 0.5
        )
    except (*CORRUPT_ARCHIVE_ERRORS, LookupError):
        return None
    return fingerprint if is_valid else None


def load_fingerprints(directory: Path, shape: Shape) -> dict[str, Fingerprint]:
    """Load the valid fingerprints in the run `directory`, keyed by file name."""
    names = IMAGE_FINGERPRINT_FILE, CANDIDATE_FINGERPRINT_FILE
    return {name: fingerprint for name in names if (fingerprint := load_fingerprint(directory / name, shape))}


@dataclass(frozen=True)
class Prober:
    """Queries one model to record a fingerprint, or to compare the model with one."""

    victim: Victim
    decoder: OutputDecoder
    is_randomised: bool
    tolerance: float
    """The maximum relative score error that is attributed to rounding."""

    def record_from_images(self, images: Sequence[Floats], eps: float) -> Fingerprint:
        """Half of the segments end at an image of another class, and the others at a random corner."""
        starts = _quantise_images(np.stack([images[index % len(images)] for index in range(SEGMENT_COUNT)]))
        rng = np.random.default_rng(0)
        ends = np.stack([_draw_corner(starts.shape[1:], index // 2, rng) for index in range(SEGMENT_COUNT)])
        segments = np.stack([starts, ends], axis=1)
        if fingerprint := self._record_scores(segments[:SCORED_SEGMENT_COUNT], eps):
            return fingerprint
        classes = self._predict_majority(segments, np.zeros(SEGMENT_COUNT, np.int64))
        for index in range(0, SEGMENT_COUNT, 2):
            if len(other_indices := np.flatnonzero(classes != classes[index])):
                segments[index, 1] = starts[rng.choice(other_indices)]
        return self._record_boundaries(segments, eps)

    def record_from_candidates(self, pairs: Sequence[tuple[Floats, Floats]], eps: float) -> Fingerprint:
        """Record a fingerprint from `pairs` of (clean image, failed candidate). Each perturbation defines the
        direction of one segment.
        """
        segments = _quantise_images(np.array(pairs))
        starts, candidates = segments[:, 0], segments[:, 1]
        segments[:, 1] = np.where(candidates == starts, starts, (candidates > starts) * _MAX_STEP)
        return self._record_scores(segments, eps) or self._record_boundaries(segments, eps)

    def detect_model_change(self, fingerprint: Fingerprint) -> bool:
        """Return True if two independent samples of the model's outputs both differ from `fingerprint`."""
        return self._differs_from_fingerprint(fingerprint) and self._differs_from_fingerprint(fingerprint)

    def _record_scores(self, segments: Levels, eps: float) -> Fingerprint | None:
        """Record a fingerprint of the scores. Return None unless they are deterministic and change under a
        perturbation of `eps` on at least half of the segments.
        """
        if self.is_randomised or self.decoder.kind == "label":
            return None
        steps = 0, _convert_eps_to_step(eps)
        probes = np.array([(index, step, 0) for index in range(len(segments)) for step in steps])
        outputs = self._sample_outputs(segments, probes, 1)
        score_change = np.abs(outputs.scores[0, ::2] - outputs.scores[0, 1::2]).max(axis=1)
        is_responsive = np.mean(score_change > 4 * self._get_score_tolerance(outputs.scores)) >= 0.5
        is_valid = (outputs.predictions != NO_PREDICTION).all()
        return Fingerprint(segments, probes, *outputs) if is_responsive and is_valid else None

    def _record_boundaries(self, segments: Levels, eps: float) -> Fingerprint:
        probe_rows = []
        for index, boundary in enumerate(self._bisect_segments(segments).tolist()):
            boundary_steps = [boundary + offset for offset in _BOUNDARY_OFFSETS] if boundary else [_MAX_STEP]
            steps = np.unique(np.clip([0, _convert_eps_to_step(eps), *boundary_steps], 0, _MAX_STEP))
            probe_rows += [(index, step, boundary > 0 and step in (boundary - 1, boundary)) for step in steps]
        probes = np.array(probe_rows, np.int64)
        outputs = self._sample_outputs(segments, probes, 2)
        if self.is_randomised or (outputs.predictions[0] != outputs.predictions[1]).any():
            return Fingerprint(segments, probes, *self._sample_outputs(segments, probes, _ROUND_COUNT))
        return Fingerprint(segments, probes, outputs.predictions[:1], outputs.scores[:1])

    def _bisect_segments(self, segments: Levels) -> Integers:
        """Return per segment a step at which the predicted class changes, or 0 if both ends share a class."""
        low, high = np.zeros(len(segments), np.int64), np.full(len(segments), _MAX_STEP)
        start_classes = self._predict_majority(segments, low)
        high[self._predict_majority(segments, high) == start_classes] = 0
        while len(active_indices := np.flatnonzero(high - low > 1)):
            midpoint = (low[active_indices] + high[active_indices]) // 2
            has_start_class = (
                self._predict_majority(segments[active_indices], midpoint) == start_classes[active_indices]
            )
            low[active_indices[has_start_class]], high[active_indices[~has_start_class]] = (
                midpoint[has_start_class],
                midpoint[~has_start_class],
            )
        return high

    def _predict_majority(self, segments: Levels, steps: Integers) -> Integers:
        probes = np.column_stack([np.arange(len(steps)), steps])
        return _find_modes(
            self._sample_outputs(segments, probes, _VOTE_COUNT if self.is_randomised else 1)[0]
        )

    def _sample_outputs(self, segments: Levels, probes: Integers, round_count: int) -> Outputs:
        images = np.stack(
            [_interpolate_segment(segments[index], step) for index, step in probes[:, :2].tolist()]
        )
        rounds = [self.victim.predict(images, "preflight") for _ in range(round_count)]
        scores = np.stack([self.decoder.select_identifying_scores(outputs.raw) for outputs in rounds])
        scores = np.where(np.abs(scores) < _MAX_SCORE, scores, 0)
        predictions = np.stack([self.decoder.predict(outputs) for outputs in rounds])
        return Outputs(predictions, scores[..., :0] if self.decoder.kind == "label" else scores)

    def _get_score_tolerance(self, scores: Floats) -> float:
        return _TOLERANCE_FACTOR * self.tolerance * compute_score_magnitude(scores)

    def _differs_from_fingerprint(self, fingerprint: Fingerprint) -> bool:
        expected = Outputs(fingerprint.predictions, fingerprint.scores)
        actual = self._sample_outputs(fingerprint.segments, fingerprint.probes, len(expected.predictions))
        if actual.scores.shape != expected.scores.shape:
            return True
        tolerance = self._get_score_tolerance(expected.scores)
        if len(expected.predictions) > 1:
            return _has_distribution_mismatch(expected, actual, tolerance)
        return _has_value_mismatch(expected, actual, tolerance, fingerprint.probes[:, 2] > 0)


def _has_value_mismatch(
    expected: Outputs, actual: Outputs, tolerance: float, is_adjacent: NDArray[np.bool]
) -> bool:
    """Return True if `actual` differs from `expected`. One differing probe is tolerated, as are differing
    boundary probes on up to half of the segments.
    """
    is_valid = (expected.predictions[0] != NO_PREDICTION) & (actual.predictions[0] != NO_PREDICTION)
    class_differs = is_valid & (expected.predictions[0] != actual.predictions[0])
    score_differs = is_valid & (np.abs(expected.scores[0] - actual.scores[0]) > tolerance).any(axis=1)
    is_mismatch = class_differs | score_differs
    return bool((is_mismatch & ~is_adjacent).sum() > 1 or is_mismatch.sum() > max(is_adjacent.sum() // 4, 1))


def _has_distribution_mismatch(expected: Outputs, actual: Outputs, tolerance: float) -> bool:
    """Each kind of feature is tested separately, so that noise in one cannot mask a change in another."""
    predictions = np.concatenate([expected.predictions, actual.predictions])
    scores = np.concatenate([expected.scores, actual.scores], dtype=np.float64).reshape(len(predictions), -1)
    scores = scores[:, scores.std(axis=0) > tolerance]
    deviations = np.abs(scores - np.median(scores, axis=0))  # detects a change in the noise scale
    return any(map(_has_group_difference, (predictions == _find_modes(predictions), scores, deviations)))


def _has_group_difference(features: NDArray[Any]) -> bool:
    """A permutation test over the rows of [round, feature], at a significance level of 1e-4."""
    features = features[:, features.std(axis=0) > 1e-12]
    features = (features - features.mean(axis=0)) / features.std(axis=0)
    group_signs = np.tile(np.repeat([1.0, -1.0], len(features) // 2), (_PERMUTATION_COUNT + 1, 1))
    group_signs[1:] = np.random.default_rng(0).permuted(group_signs[1:], axis=1)
    # exp(z² / 4) responds both to one large difference and to many small ones.
    statistics = np.exp(np.square(group_signs @ features) / (4 * len(features))).sum(axis=1)
    return bool((statistics[1:] >= statistics[0] * (1 - 1e-9)).sum() <= 1)


def _find_modes(predictions: Integers) -> Integers:
    """Return the most frequent class per column. Ties resolve to the lowest, independent of row order."""
    return np.array([max(sorted(column), key=column.count) for column in predictions.T.tolist()])


def _interpolate_segment(segment: Levels, step: int) -> Floats:
    start, end = segment.astype(np.float32)
    image: Floats = np.clip(end, start - step, start + step) / np.float32(_MAX_STEP)
    return image


def _draw_corner(shape: Sequence[int], grid_index: int, rng: np.random.Generator) -> Levels:
    """A corner of the pixel cube: each cell of a grid is 0 or 255 in each channel."""
    (channel_count, height, width), grid_size = shape, _CORNER_GRID_SIDES[grid_index]
    cells = rng.integers(2, size=(channel_count, grid_size, grid_size), dtype=np.uint8) * np.uint8(_MAX_STEP)
    return cells[:, np.arange(height) * grid_size // height][:, :, np.arange(width) * grid_size // width]


def _quantise_images(images: Floats) -> Levels:
    levels: Levels = np.rint(images * _MAX_STEP).astype(np.uint8)
    return levels


def _convert_eps_to_step(eps: float) -> int:
    return max(round(eps * _MAX_STEP), 1)
