"""Checks that the model's output depends on its input. A constant model would appear robust."""

from collections.abc import Callable

import numpy as np

from fissure.engine.core.arrays import Floats, Integers, Shape
from fissure.engine.threat.norms import to_eight_bit
from fissure.engine.victim.model_outputs import ModelOutputs
from fissure.engine.victim.output_decoder import NO_PREDICTION, OutputDecoder

_DOMINANT_FRACTION = 0.9
MIN_MINORITY_COUNT, MAX_MINORITY_COUNT = 4, 16
_MIN_VARIATION = 0.1
_MIN_REPEATED_MINORITY_COUNT = 2  # noise alone can repeat a single minority prediction
_MASKED_LOGIT = 1e5
_PROBE_COUNT, _PROBES_PER_ROUND = 32, 8


def find_dominant_class(predictions: Integers) -> int | None:
    classes, class_counts = np.unique(predictions[predictions != NO_PREDICTION], return_counts=True)
    is_dominated = len(class_counts) and class_counts.max() >= _DOMINANT_FRACTION * class_counts.sum()
    return int(classes[class_counts.argmax()]) if is_dominated else None


def check_minority_predictions(predictions: Integers, dominant_class: int) -> str | None:
    """`predictions` are for images whose labels are not `dominant_class`."""
    hit_count = int((predictions == dominant_class).sum())
    if hit_count < _DOMINANT_FRACTION * len(predictions):
        return None
    return (
        f"predicts class {dominant_class} for {hit_count} of {len(predictions)} images that have other labels"
    )


def check_response(
    predict: Callable[[Floats], ModelOutputs],
    decoders: tuple[OutputDecoder, OutputDecoder],
    images: Floats,
    outputs: ModelOutputs,
    is_randomised: bool,
) -> str | None:
    """Return a message if the output is constant over `images` and synthetic probes, or else None.

    `outputs` are the model's for `images`. `decoders` decode the raw output and the search's scores.
    Probing stops as soon as the output varies, unless `is_randomised`: the noise estimate needs all probes.
    """
    decoder, score_decoder = decoders
    batches, predictions, scores = [images], decoder.predict(outputs), outputs.scores
    for seed in range(_PROBE_COUNT // _PROBES_PER_ROUND + 1):
        if seed:
            batches.append(generate_probes(images.shape[1:], images, seed))
            outputs = predict(batches[-1])
            predictions = np.append(predictions, decoder.predict(outputs))
            scores = np.concatenate([scores, outputs.scores])
        is_valid = predictions != NO_PREDICTION
        logits = score_decoder.to_logits(scores[is_valid])
        if not is_randomised and _is_responsive(predictions[is_valid], logits, 0.0):
            return None
    if is_randomised:
        repeated_outputs = predict(np.concatenate(batches))
        noise_variance: np.ndarray | float = 0.0
        if logits is not None and len(logits):
            differences = np.nan_to_num(
                logits - np.asarray(score_decoder.to_logits(repeated_outputs.scores[is_valid]))
            )
            noise_variance = np.mean((differences - differences.mean(axis=1, keepdims=True)) ** 2, axis=0) / 2
        # Multiplicative noise (a random temperature) can mask the logits' variation but not the argmax.
        has_repeatable_classes = _has_repeatable_classes(predictions, decoder.predict(repeated_outputs))
        if has_repeatable_classes or _is_responsive(predictions[is_valid], logits, noise_variance):
            return None
    return "gives almost the same output for your images as for black, white and noise"


def _has_repeatable_classes(predictions: Integers, repeated_predictions: Integers) -> bool:
    """True if the predicted class differs between images and is identical in both calls."""
    _, class_counts = np.unique(predictions[predictions != NO_PREDICTION], return_counts=True)
    minority_count = int(class_counts.sum() - class_counts.max(initial=0))
    return minority_count >= _MIN_REPEATED_MINORITY_COUNT and np.array_equal(
        predictions, repeated_predictions
    )


def _is_responsive(
    predictions: Integers, logits: np.ndarray | None, noise_variance: np.ndarray | float
) -> bool:
    has_multiple_classes = len(set(predictions.tolist())) > 1
    if logits is None or not len(logits):
        return has_multiple_classes
    is_unmasked = (np.abs(logits) < _MASKED_LOGIT).all(axis=0)
    if is_unmasked.sum() < 2:
        return has_multiple_classes
    noise_variance = np.broadcast_to(noise_variance, is_unmasked.shape)[is_unmasked]
    logits = logits[:, is_unmasked] - logits[:, is_unmasked].mean(axis=1, keepdims=True)
    # Compare the image-dependent component of the logits with the constant component.
    logit_std = np.sqrt(np.median(np.maximum(logits.var(axis=0) - 2 * noise_variance, 0)))
    class_means = logits.mean(axis=0)
    if logit_std < _MIN_VARIATION * np.median(np.abs(class_means - np.median(class_means))):
        return False
    margins = np.diff(np.sort(logits, axis=1)[:, -2:], axis=1)
    return has_multiple_classes or bool(margins.min() < margins.max() / 2)


def generate_probes(shape: Shape, images: Floats, seed: int) -> Floats:
    """Return black, white and inverted images, and saturated random blocks of several sizes."""
    rng = np.random.default_rng(seed)
    channel_count, height, width = shape
    probes = np.empty((_PROBES_PER_ROUND, *shape), np.float32)
    for probe, fraction in zip(probes, np.linspace(0, 1, _PROBES_PER_ROUND), strict=True):
        block_size = max(round((max(height, width) / 2) ** fraction), 1)
        blocks = rng.random((channel_count, height, width)) < rng.uniform(0.1, 0.9, (channel_count, 1, 1))
        probe[:] = blocks[:, np.arange(height) // block_size][:, :, np.arange(width) // block_size]
    probes[1] = 1 - images[seed % len(images)]
    if seed == 1:
        probes[2], probes[4] = 0, 1
    return to_eight_bit(probes)
