"""Verification of a success: its file, decoded again, is within eps and is misclassified by the model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fissure.engine.core.arrays import Floats
from fissure.engine.preflight.behaviour import compute_score_magnitude
from fissure.engine.scheduler.requests import (
    AttackRequest,
    RequestProcessor,
    VerifiedSuccess,
)
from fissure.engine.threat import norms
from fissure.engine.threat.criteria import Prediction, Reference, is_adversarial
from fissure.engine.victim.output_decoder import NO_PREDICTION

_MIN_MARGIN_FACTOR = 10  # multiplies the preflight's tolerance for score changes due to batching


@dataclass
class SuccessCandidate:
    """An image that was misclassified during the search."""

    request: AttackRequest
    pixels: Floats
    queries: int
    """The search's query count. Verification on a randomised model increases it."""
    moves: int
    is_recorded: bool = False
    """True if the candidate passed verification and its result was recorded."""
    has_invalid_output: bool = False
    """True if the model returned NaN, in which case the image must not get the status `held`."""


def verify_candidates(processor: RequestProcessor, candidates: Sequence[SuccessCandidate]) -> None:
    """Record the `candidates` that pass verification. Each phase loops over them all for cache locality."""
    context, repeat_count = processor.config.context, processor.config.repeat_count
    encoded_images, saved_images = zip(
        *(
            candidate_item.request.image.encode_candidate(candidate_item.pixels)
            for candidate_item in candidates
        ),
        strict=True,
    )
    images, distances = (
        np.stack([image.model_input for image in saved_images]),
        [image.distance for image in saved_images],
    )
    row_indices = [
        row_index
        for row_index, candidate in enumerate(candidates)
        if norms.is_within_eps(distances[row_index], candidate.request.radius)
        and candidate.queries + repeat_count <= candidate.request.budget
    ]
    for _ in range(repeat_count or 1):
        if not row_indices:
            return
        references = [candidates[row_index].request.reference for row_index in row_indices]
        predictions, successes = _predict_unbatched(processor, images[row_indices], references), {}
        for row_index, prediction in zip(row_indices, predictions, strict=True):
            candidates[row_index].queries += bool(repeat_count)
            candidates[row_index].has_invalid_output = prediction.class_index == NO_PREDICTION
            result = candidates[row_index].request.result
            if is_adversarial(prediction.class_index, result.label, result.target):
                successes[row_index] = prediction
        row_indices = list(successes)
    for row_index, prediction in successes.items():
        candidate = candidates[row_index]
        linf = (
            round(saved_images[row_index].linf * 255) / 255
            if context.eight_bit
            else min(saved_images[row_index].linf, context.eps)
        )
        distance = linf if context.norm == norms.LINF else distances[row_index]
        request, success = (
            candidate.request,
            VerifiedSuccess(encoded_images[row_index], linf, distance, *prediction),
        )
        if processor.stage.continues_after_success and linf > norms.GREY_LEVEL:
            request.shrink_radius(success)
        else:
            request.best_success = success
            processor.finish_request(request, None, candidate.queries, moves=candidate.moves)
            candidate.is_recorded = True


def _predict_unbatched(
    processor: RequestProcessor, images: Floats, references: Sequence[Reference | None]
) -> list[Prediction]:
    """Return the prediction for each of `images` at batch size 1, from one call each.

    GPU latency barely depends on the batch size, so a classifier reruns only low-margin images unbatched.
    """
    victim, decoder, is_randomised = processor.victim, processor.config.decoder, processor.config.repeat_count
    predictor = replace(processor.predictor, repeat_count=0)
    has_class_margin = not (decoder.is_single or predictor.criterion)
    if is_randomised or not victim.device.plans_per_shape or victim.rows_per_call or not has_class_margin:
        return predictor.predict(images, references, "repeat" if is_randomised else "recheck", unbatched=True)
    outputs = victim.predict(images, "recheck")
    predictions = predictor.describe_classes(outputs, decoder.predict(outputs))
    second_score, top_score = np.partition(outputs.scores, -2, axis=1)[:, -2:].T
    has_large_margin = (
        top_score - second_score
        > _MIN_MARGIN_FACTOR * victim.tolerance * compute_score_magnitude(outputs.scores)
    )
    if row_indices := np.flatnonzero(~has_large_margin | bool(outputs.decision.size)).tolist():
        unbatched_predictions = predictor.predict(
            images[row_indices], [None] * len(row_indices), "recheck", unbatched=True
        )
        for row_index, prediction in zip(row_indices, unbatched_predictions, strict=True):
            predictions[row_index] = prediction
    return predictions
