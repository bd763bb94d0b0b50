"""Probes of a model's batching, determinism and sensitivity to a small perturbation."""

from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, replace

import numpy as np

from fissure.engine.core.arrays import Floats
from fissure.engine.core.errors import DeviceError, ModelError, ServerError, is_out_of_memory
from fissure.engine.core.preprocessing import Preprocessing
from fissure.engine.device.cpu import Device
from fissure.engine.preflight.rounding import find_rounding_step
from fissure.engine.threat.norms import to_eight_bit
from fissure.engine.victim.model import Model
from fissure.engine.victim.model_outputs import ModelOutputs
from fissure.engine.victim.output_decoder import OutputDecoder
from fissure.engine.victim.victim import QueryCounter, Victim

VERIFICATION_REPEAT_COUNT = 10
"""The number of consecutive misclassifications that verify a success on a randomised model."""
LABEL_ONLY, ONE_HOT = "gives only a label", "gives one-hot scores"
_MIN_MASK_SCORE = 1e6  # a score of this magnitude is a mask value
_PROBE_EPS = np.float32(8 / 255)
_BISECTION_STEPS, _BOUNDARY_REPEATS = 8, 6
_NEGLIGIBLE_NOISE = 0.01  # as a fraction of the scores' response to _PROBE_EPS


@dataclass(frozen=True)
class Behaviour:
    victim: Victim
    """Configured with the fastest batching that leaves the outputs unchanged."""
    probe_outputs: ModelOutputs
    batching: str
    randomised: bool
    is_flat: bool
    """True if a perturbation of 8 grey levels changes the scores no more than a repeated query does."""
    noisy: bool
    """True if `randomised`, and the noise is large enough to stall a greedy search."""
    noisy_labels: bool
    """True if `noisy`, and the predicted class also varies, which a random temperature cannot cause."""


def probe_model(
    model: Model,
    preprocessing: Preprocessing,
    device: Device,
    probes: Floats,
    query_counter: QueryCounter,
    executor: Executor,
) -> Behaviour:
    # One image per call is correct for every model, so it is the reference.
    runner = model.create_runner(preprocessing, device, dynamic_batch=False)
    victim = Victim(
        runner,
        model.shape,
        device,
        query_counter,
        model.fixed_batch,
        unbatched=True,
        tolerance=model.tolerance,
        cancel=model.cancel,
    )
    unbatched_outputs = victim.predict(probes, "preflight", executor)
    if not np.isfinite(unbatched_outputs.raw.max(axis=1)).any():
        raise ModelError("The model returns NaN or infinity for every image. Check its preprocessing.")
    if not _are_logits_consistent(model, unbatched_outputs):
        victim = victim.without_logits()
    scores = unbatched_outputs.scores if victim.reads_logits else unbatched_outputs.raw
    # Class indices have no distance, and those of an open set would be mistaken for masked scores.
    is_label = scores.shape[1] == 1 and (model.has_integer_output or model.vocabulary.has_names)
    compute_difference, tolerance = (
        (_compute_mismatch, 0.0)
        if is_label
        else (_compute_max_difference, model.tolerance * compute_score_magnitude(scores))
    )

    noise_level = compute_difference(scores, victim.predict(probes, "preflight", executor).scores)
    signs = np.random.default_rng(0).choice(
        [-_PROBE_EPS, _PROBE_EPS], (*probes.shape[:2], 1, probes.shape[3])
    )
    score_change = compute_difference(
        scores, victim.predict(to_eight_bit((probes + signs).clip(0, 1)), "preflight", executor).scores
    )
    randomised = bool(noise_level > tolerance)
    is_flat = bool(score_change <= 2 * noise_level if randomised else score_change == 0)
    noisy = randomised and noise_level > _NEGLIGIBLE_NOISE * score_change
    is_integral = np.array_equal(scores, scores.round(), equal_nan=True)
    if not randomised and is_integral:
        randomised = noisy = _is_noisy_at_boundary(victim, probes, scores)
    noisy_labels = noisy and (is_integral or _is_noisy_at_boundary(victim, probes, scores, _find_top_classes))
    traits = randomised, is_flat, noisy, noisy_labels

    if model.has_batch_dependence:
        return Behaviour(
            victim,
            unbatched_outputs,
            "one by one, since its quantisation depends on the whole batch",
            *traits,
        )
    for batched_victim, description in _iter_batching_modes(model, preprocessing, victim, randomised):
        try:
            batched_scores = batched_victim.predict(probes, "preflight").scores
        except Exception as error:  # a callable that takes one image at a time may raise any exception
            if is_out_of_memory(error) or isinstance(error, ServerError):
                raise
            continue
        if batched_scores.shape == scores.shape and compute_difference(scores, batched_scores) <= max(
            tolerance, 4 * noise_level
        ):
            return Behaviour(batched_victim, unbatched_outputs, description, *traits)
    reason = "it takes no other batch" if model.fixed_batch == 1 else "batches fail or change its outputs"
    return Behaviour(victim, unbatched_outputs, f"one by one, since {reason}", *traits)


def _find_top_classes(scores: Floats) -> Floats:
    classes: Floats = scores.argmax(axis=1, keepdims=True).astype(np.float32)
    return classes


def _is_noisy_at_boundary(
    victim: Victim, probes: Floats, scores: Floats, to_labels: Callable[[Floats], Floats] = np.asarray
) -> bool:
    """Return whether repeated queries differ at a decision boundary, where noise can change the label."""
    outputs = to_labels(scores)
    differing_rows = [row for row, output in enumerate(outputs) if _compute_mismatch(output, outputs[0])]
    if not differing_rows:
        return False
    endpoints, endpoint_outputs = (
        [probes[0], probes[differing_rows[0]]],
        [outputs[0], outputs[differing_rows[0]]],
    )
    for _ in range(_BISECTION_STEPS):
        midpoint = (endpoints[0] + endpoints[1]) / 2
        (output,) = to_labels(victim.predict(to_eight_bit(midpoint)[None], "preflight").scores)
        endpoint_index = int(_compute_mismatch(output, outputs[0]))
        endpoints[endpoint_index], endpoint_outputs[endpoint_index] = midpoint, output
    repeated_outputs = to_labels(
        victim.predict(to_eight_bit(np.stack(endpoints * _BOUNDARY_REPEATS)), "preflight").scores
    )
    # A saturated softmax is non-integral at the boundary, so `atol` excludes its rounding error.
    return not np.allclose(
        repeated_outputs, np.stack(endpoint_outputs * _BOUNDARY_REPEATS), rtol=0, atol=0.5, equal_nan=True
    )


def _iter_batching_modes(
    model: Model, preprocessing: Preprocessing, unbatched_victim: Victim, randomised: bool
) -> Iterator[tuple[Victim, str]]:
    fixed_batch = model.fixed_batch
    if fixed_batch is None:
        yield replace(unbatched_victim, unbatched=False), "any size"
    if unbatched_victim.runner.network and not randomised:  # random outputs cannot validate a graph rewrite
        runner = model.create_runner(preprocessing, unbatched_victim.device, dynamic_batch=True)
        description = f"any size (fixed at {fixed_batch or 1} in the file; batches give the same outputs)"
        yield replace(unbatched_victim, runner=runner, fixed_batch=None, unbatched=False), description
    if fixed_batch and fixed_batch > 1:
        yield replace(unbatched_victim, unbatched=False), f"fixed at {fixed_batch}"


def compute_score_magnitude(scores: Floats) -> float:
    """Return the largest absolute value among each image's top two scores."""
    top_scores = np.sort(scores, axis=-1)[..., -2:]
    return float(np.abs(top_scores[np.abs(top_scores) < _MIN_MASK_SCORE]).max(initial=0))


def require_live_binding(victim: Victim, probes: Floats, expected: Floats) -> None:
    """Raise DeviceError if inference with I/O binding ignores writes to the input buffer."""
    row_count = victim.row_multiple
    images = victim.device.zeros((row_count, *victim.shape), np.float32)
    inference, scores = victim.bind(images)
    for probe_index in (0, -1):
        victim.device.write(images, np.resize(probes[probe_index], images.shape))
        victim.query_counter.add("preflight", row_count)
        inference(row_count)
    output = victim.device.read(scores)[0]
    if _compute_max_difference(output, expected[-1]) > _compute_max_difference(output, expected[0]):
        raise DeviceError(
            f"On {victim.device.name}, the model's outputs do not follow its input. Use --device cpu."
        )


def _compute_mismatch(outputs: Floats, other_outputs: Floats) -> float:
    return float(not np.array_equal(outputs, other_outputs, equal_nan=True))


def _compute_max_difference(scores: Floats, other_scores: Floats) -> float:
    is_unmasked = (np.abs(scores) < _MIN_MASK_SCORE) & (np.abs(other_scores) < _MIN_MASK_SCORE)
    return float(np.abs(scores[is_unmasked] - other_scores[is_unmasked]).max(initial=0))


def _are_logits_consistent(model: Model, outputs: ModelOutputs) -> bool:
    """Whether the input of the final activation ranks the classes as the raw output does."""
    if model.final_activation is None or outputs.raw.shape != outputs.scores.shape:
        return False
    sorted_raw = np.take_along_axis(outputs.raw, outputs.scores.argsort(axis=1), axis=1)
    return not (sorted_raw[:, 1:] < sorted_raw[:, :-1] - 1e-3).any()


def detect_rounding(model: Model, scores: Floats, decoder: OutputDecoder) -> str | None:
    """Return a description of how the scores are quantised, or None."""
    values = scores[np.isfinite(scores)].astype(np.float64)
    if decoder.kind == "label":
        return LABEL_ONLY
    if np.isin(values, (0, 1)).all():
        return ONE_HOT
    if model.has_quantised_output:
        return "rounds its scores to 8 bits"
    if decoder.kind in ("probabilities", "sigmoid"):
        # `atol=0`, so that near-zero probabilities of a saturated model are not treated as rounded.
        for decimals in range(1, 5):
            if np.allclose(values, values.round(decimals), rtol=1e-6, atol=0):
                return f"rounds its scores to {decimals} decimal(s)"
    if step := find_rounding_step(scores, decoder.kind):
        return f"rounds its scores to multiples of {step:.3g}"
    return None
