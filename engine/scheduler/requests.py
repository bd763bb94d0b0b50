"""The clean pass, which turns an image into an attack request, and the recording of its result."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fissure.engine.core.arrays import Floats
from fissure.engine.core.errors import UnreadableImageError
from fissure.engine.results.result import (
    ERROR,
    FOOLED,
    HELD,
    LEFT_OUT,
    MIN_SAMPLE_COUNT,
    MISCLASSIFIED,
    NO_BOUNDARY,
    REASON_MESSAGES,
    Result,
)
from fissure.engine.scheduler.label_check import get_check_radius
from fissure.engine.scheduler.predictor import CleanInput, Predictor, load_reference_pixels
from fissure.engine.scheduler.search_config import SearchConfig, SearchResources
from fissure.engine.scheduler.stage import Stage
from fissure.engine.threat.criteria import Prediction, Reference
from fissure.engine.threat.pipeline import CleanImage
from fissure.engine.victim.output_decoder import NO_PREDICTION
from fissure.engine.victim.victim import Victim

INVALID_OUTPUT_MESSAGE = "The model returned NaN or infinity."


class VerifiedSuccess(NamedTuple):
    file: bytes
    """The encoded image. The other fields are those of `Result`."""
    linf: float
    distance: float
    prediction: int
    score: float | None
    prediction_set: str | None = None


@dataclass
class AttackRequest:
    """A correctly classified image under attack."""

    image_index: int
    digest: bytes
    result: Result
    rng_key: int
    image: CleanImage
    budget: int
    """The maximum query count of this stage for the image."""
    radius: float
    """The bound on the next success's distance. It is eps, except with `--eps min`."""
    best_success: VerifiedSuccess | None = None
    initial_state: list[np.ndarray] = field(default_factory=list)
    """The image's row of each array from `Attack.create_initial_state`, followed by its `reference` row."""
    reference: Reference | None = None
    """The reference against which the run's criterion compares each model output."""

    def shrink_radius(self, success: VerifiedSuccess) -> None:
        self.best_success, self.radius = success, round(success.linf * 255 - 1) / 255

    @property
    def reference_class(self) -> int:
        reference_class = self.result.label if self.result.target is None else self.result.target
        assert reference_class is not None
        return reference_class


class _LoadedImage(NamedTuple):
    image_index: int
    digest: bytes
    clean: CleanImage
    reference_name: str | None
    reference_pixels: Floats | None


@dataclass(frozen=True)
class RequestProcessor:
    """Creates attack requests from image indices, and records their results. Thread-safe."""

    config: SearchConfig
    stage: Stage
    victim: Victim
    resources: SearchResources

    @property
    def predictor(self) -> Predictor:
        return Predictor(self.victim, self.config.decoder, self.config.criterion, self.config.repeat_count)

    def prepare_requests(self, indices: Sequence[int]) -> list[AttackRequest]:
        """Decode and classify images. Those that need no search are recorded, and get no request."""
        images = [image for image in map(self._load_image, indices) if image]
        if not images:
            return []
        optional_requests = map(
            self._create_request, images, *self._get_clean_predictions(images), strict=True
        )
        requests = [request for request in optional_requests if request]
        if requests:
            state_arrays = self.stage.attack.create_initial_state(
                np.stack([request.image.pixels for request in requests]),
                np.array([request.reference_class for request in requests], np.int64),
            )
            for row_index, request in enumerate(requests):
                request.initial_state = [array[row_index] for array in state_arrays]
                if request.reference:
                    request.initial_state.append(request.reference.values)
        return requests

    def finish_request(
        self, request: AttackRequest, encoded_image: bytes | None, query_count: int, **fields: Any
    ) -> None:
        """Record the result of `request` with its `query_count`. `fields` are fields of `Result`."""
        if (success := request.best_success) and fields.get("status") != ERROR:
            fields |= {"status": FOOLED, **success._asdict()}
            encoded_image = fields.pop("file")
        reason = request.result.reason  # preserved across later score-based stages
        if fields.get("status", HELD) != HELD:
            reason = None
        elif self.stage.attack.label_only:
            reason = NO_BOUNDARY if query_count >= MIN_SAMPLE_COUNT and not fields["moves"] else None
        fields = {"reason": reason, "detail": reason and REASON_MESSAGES[reason]} | fields
        result = request.result._replace(
            queries=request.result.queries + query_count, attack_queries=query_count, **fields
        )
        self.resources.record(request.image_index, request.digest, result, encoded_image)

    def _get_clean_predictions(
        self, images: Sequence[_LoadedImage]
    ) -> tuple[list[Prediction], Sequence[Reference | None]]:
        if not (previous_results := self.resources.previous_results):
            label_sets = self.config.label_sets
            return self._run_clean_pass(
                images, [label_sets[image.image_index] if label_sets else None for image in images]
            )
        results = [previous_results[image.image_index] for image in images]
        references: Sequence[Reference | None] = [None] * len(images)
        if self.config.criterion:
            _, references = self._run_clean_pass(images, [result.label_set for result in results])
        return [
            Prediction(
                previous_result.clean_prediction or 0,
                previous_result.clean_score,
                previous_result.clean_prediction_set,
            )
            for previous_result in results
        ], references

    def _run_clean_pass(
        self, images: Sequence[_LoadedImage], label_sets: Sequence[str | None]
    ) -> tuple[list[Prediction], Sequence[Reference | None]]:
        inputs = [
            CleanInput(image.clean.compute_model_input(image.clean.pixels), image.reference_pixels, label_set)
            for image, label_set in zip(images, label_sets, strict=True)
        ]
        return self.predictor.predict_clean(inputs, "clean")

    def _get_label(self, index: int) -> int | None:
        return None if self.config.labels is None else int(self.config.labels[index])

    def _record_error(self, index: int, digest: bytes, message: str) -> None:
        result = Result(self.resources.images.get_name(index), self._get_label(index), ERROR, detail=message)
        self.resources.record(index, digest, result, None)

    def _load_image(self, index: int) -> _LoadedImage | None:
        try:
            encoded_image = self.resources.images.fetch(index)
            clean_pixels = self.config.pipeline.load_image(
                encoded_image, self.resources.decoded_images.get(index)
            )
            reference_pixels = load_reference_pixels(self.config.pipeline, encoded_image)
        except UnreadableImageError as error:
            self._record_error(index, b"", str(error))
            return None
        reference_name = encoded_image.reference[0] if encoded_image.reference else None
        return _LoadedImage(index, encoded_image.digest, clean_pixels, reference_name, reference_pixels)

    def _create_request(
        self, image: _LoadedImage, clean_prediction: Prediction, reference: Reference | None
    ) -> AttackRequest | None:
        index, digest, clean_pixels, reference_name, _ = image
        prediction, score, predicted_set = clean_prediction
        if prediction == NO_PREDICTION or (self.config.criterion and not reference):
            self._record_error(index, digest, INVALID_OUTPUT_MESSAGE)
            return None
        if (label := self._get_label(index)) is None:
            label = prediction
        # Keyed by the pixels, so that the random stream depends on neither the image's name nor its index.
        hasher = hashlib.sha256(f"{self.config.run.seed}:".encode())
        hasher.update(clean_pixels.pixels.data)
        rng_key, target_key = (int.from_bytes(hasher.digest()[start : start + 8]) for start in (0, 8))
        target = self._choose_target(index, label, target_key)
        result = Result(
            self.resources.images.get_name(index), label, HELD, target=target, prediction=prediction,
            clean_prediction=prediction, score=score, clean_score=score, reference=reference_name,
            label_set=reference.label_set if reference else None, clean_prediction_set=predicted_set,
            prediction_set=predicted_set,
        )  # fmt: skip
        if target == label or (reference and not reference.is_applicable):
            result = result._replace(status=LEFT_OUT)
        elif prediction != label:
            result = result._replace(status=MISCLASSIFIED)
        elif self.config.context.eps > 0:
            previous_result = self.resources.previous_results.get(index, result)
            result = result._replace(
                queries=previous_result.queries, reason=previous_result.reason, attack=self.stage.name
            )
            budget = self.stage.cumulative_budget - previous_result.queries
            radius = (
                get_check_radius(previous_result)
                if previous_result.status == FOOLED
                else self.config.context.eps
            )
            return AttackRequest(
                index, digest, result, rng_key, clean_pixels, budget, radius, reference=reference
            )
        self.resources.record(index, digest, result, None)
        return None

    def _choose_target(self, index: int, label: int, target_key: int) -> int | None:
        targets, class_count = self.config.targets, self.config.decoder.classes
        if isinstance(targets, np.ndarray):
            return int(targets[index])
        if targets is None and self.config.context.targeted and class_count:
            return (label + 1 + target_key % (class_count - 1)) % class_count
        return targets
