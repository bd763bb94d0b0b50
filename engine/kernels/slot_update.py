"""The scheduler's kernel: counts the query, decodes the victim's output, and marks finished slots."""

import math
from typing import NamedTuple

import numpy as np

from fissure.engine.core.arrays import Array
from fissure.engine.kernels.buffers import (
    BUDGET_EXHAUSTED,
    INVALID_OUTPUT,
    PENDING_VERIFICATION,
    RUNNING,
    SlotBuffers,
)
from fissure.engine.kernels.registry import device_function, slot_kernel

LOGITS, PROBABILITIES, LOGIT, SIGMOID, LABEL = range(5)
OUTPUT_KINDS = {
    "logits": LOGITS,
    "log-probabilities": LOGITS,
    "probabilities": PROBABILITIES,
    "logit": LOGIT,
    "sigmoid": SIGMOID,
    "label": LABEL,
}

_RELATIVE_TOLERANCE = np.float32(5e-7)  # 4 ULP of a float32
_MIN_PROBABILITY = np.float32(1e-44)
_MIN_LOGIT = np.float32(-1e30)  # replaces a log-probability of -inf
_UNLISTED_CLASS_LOSS = np.float32(64)  # exceeds any margin within a top-k list
_INFINITY = np.float32(np.inf)


class OutputSpec(NamedTuple):
    kind: int
    threshold: np.float32
    targeted: bool
    period: int = 1
    """Only the queries whose zero-based index is a multiple of `period` can be successes."""
    label_only: bool = False
    """If true, the loss is 0 for an adversarial output and 1 for any other."""
    stall_timeout: int = 0
    """If above 0, the query count after which a search with a stalled loss is terminated."""
    max_queries_per_loss_change: int = 0
    """The loss counts as stalled when `queries / moves` exceeds this value."""
    top_k: int = 0
    """If above 0, each row has the layout of `select_top_scores`, and its first `top_k` entries are read."""
    truncates_scores: bool = False
    """Whether the worker must compute the top-k list from the model's full scores."""


@slot_kernel
def update_slot_state(slot: int, buffers: SlotBuffers, scores: Array, output_spec: OutputSpec) -> None:
    slot_state = buffers.slot_states[slot]
    if slot_state["state"] != RUNNING:
        return
    prediction, loss, runner_up = decode_output(scores[slot], slot_state["reference_class"], output_spec)
    is_adversarial = (prediction == slot_state["reference_class"]) == output_spec.targeted
    if output_spec.label_only:
        loss, runner_up = np.float32(not is_adversarial), -1
    # A targeted loss includes the logarithm of a value near 1, whose last bits differ between devices.
    rounding_error = _RELATIVE_TOLERANCE * (abs(loss) + np.float32(output_spec.targeted))
    if slot_state["queries"] > 0 and abs(loss - slot_state["loss"]) > rounding_error:
        slot_state["moves"] += 1
    slot_state["queries"] += 1
    slot_state["loss"], slot_state["runner_up"] = loss, runner_up
    is_stalled = (
        0 < output_spec.stall_timeout <= slot_state["queries"]
        and slot_state["moves"] * output_spec.max_queries_per_loss_change < slot_state["queries"]
    )
    if prediction < 0:
        slot_state["state"] = INVALID_OUTPUT
    elif (
        is_adversarial
        and not buffers.is_probe[slot]
        and (slot_state["queries"] - 1) % output_spec.period == 0
    ):
        slot_state["state"] = PENDING_VERIFICATION
    elif slot_state["queries"] >= slot_state["budget"] or is_stalled:
        slot_state["state"] = BUDGET_EXHAUSTED


@device_function
def decode_output(
    scores: Array, reference_class: int, output_spec: OutputSpec
) -> tuple[int, np.float32, int]:
    """Return the predicted class (-1 for NaN or infinity), the loss, and the runner-up class.

    The untargeted loss is the margin. The targeted loss is the margin to the log-sum-exp of all other
    classes, which is monotonic in the cross-entropy.
    """
    if output_spec.top_k:
        return _decode_top_k(scores, reference_class, output_spec)
    prediction, runner_up, max_score, runner_up_score = 0, int(reference_class == 0), -_INFINITY, -_INFINITY
    for index in range(len(scores)):
        score = scores[index]
        if not score <= runner_up_score:  # rarely true, but always true for NaN
            if not score < _INFINITY:
                return -1, np.float32(0), -1
            if score > max_score:
                prediction, max_score = index, score
            if index != reference_class:
                runner_up, runner_up_score = index, score
    if max_score == -_INFINITY:
        return -1, np.float32(0), -1
    if output_spec.kind == LABEL:
        return int(scores[0]), np.float32(0), -1
    if output_spec.kind >= LOGIT:
        prediction = int(scores[0] > output_spec.threshold)
        threshold_margin = convert_to_logit(scores[0], output_spec.kind) - convert_to_logit(
            output_spec.threshold, output_spec.kind
        )
        return (
            prediction,
            threshold_margin if (reference_class == 1) != output_spec.targeted else -threshold_margin,
            1 - reference_class,
        )

    runner_up_logit = convert_to_logit(scores[runner_up], output_spec.kind)
    margin = convert_to_logit(scores[reference_class], output_spec.kind) - runner_up_logit
    if not output_spec.targeted:
        return prediction, margin, runner_up
    exp_sum = np.float32(0)
    for index in range(len(scores)):
        if index != reference_class:
            exp_sum += np.float32(
                math.exp(convert_to_logit(scores[index], output_spec.kind) - runner_up_logit)
            )
    return prediction, np.float32(math.log(exp_sum)) - margin, runner_up


@device_function
def _decode_top_k(row: Array, reference_class: int, output_spec: OutputSpec) -> tuple[int, np.float32, int]:
    """Compute the results of `decode_output` from the entries of a top-k list."""
    entry_count = len(row) // 2
    if not abs(row[0]) < _INFINITY:
        return -1, np.float32(0), -1
    reference_rank, runner_up, last_rank = -1, -1, 0
    runner_up_logit, exp_sum = np.float32(0), np.float32(0)
    for rank in range(min(output_spec.top_k, entry_count)):
        if row[entry_count + rank] < 0:
            break
        last_rank = rank
        if int(row[entry_count + rank]) != reference_class:
            if runner_up < 0:
                runner_up, runner_up_logit = (
                    int(row[entry_count + rank]),
                    convert_to_logit(row[rank], output_spec.kind),
                )
            exp_sum += np.float32(math.exp(convert_to_logit(row[rank], output_spec.kind) - runner_up_logit))
        elif reference_rank < 0:
            reference_rank = rank
    prediction = int(row[entry_count])
    if output_spec.targeted and reference_rank < 0:
        return prediction, _UNLISTED_CLASS_LOSS, runner_up
    score = row[last_rank if reference_rank < 0 else reference_rank]
    if runner_up < 0:
        log_odds = convert_to_logit(score, SIGMOID if output_spec.kind == PROBABILITIES else LOGITS)
        return prediction, -log_odds if output_spec.targeted else _UNLISTED_CLASS_LOSS + log_odds, runner_up
    margin = convert_to_logit(score, output_spec.kind) - runner_up_logit
    return prediction, np.float32(math.log(exp_sum)) - margin if output_spec.targeted else margin, runner_up


@device_function
def convert_to_logit(score: np.float32, kind: int) -> np.float32:
    if kind == PROBABILITIES:
        return _compute_clamped_log(score)
    if kind == SIGMOID:
        return _compute_clamped_log(score) - _compute_clamped_log(np.float32(1) - score)
    return max(score, _MIN_LOGIT)


@device_function
def _compute_clamped_log(probability: np.float32) -> np.float32:
    return np.float32(math.log(max(probability, _MIN_PROBABILITY)))
