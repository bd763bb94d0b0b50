"""Reduces the output of a multi-label or embedding model to one signed margin.

The margin is positive while the output matches the slot's reference, and NaN for an invalid output.
`update_slot_state` reads it as the logit of a binary classifier.
"""

import math

import numpy as np

from fissure.engine.core.arrays import Array
from fissure.engine.kernels.buffers import RUNNING, SlotBuffers
from fissure.engine.kernels.registry import multiply_unfused, slot_kernel
from fissure.engine.kernels.slot_update import convert_to_logit

_INFINITY, _NAN = np.float32(np.inf), np.float32(np.nan)
_TIE_MARGIN = np.float32(1e-30)
_ASYMMETRY = np.float32(2**-10)  # the factor is positive for up to 2**20 dimensions
_HINGE_OFFSET = np.float32(0.5)  # in logits; without it, a flipped label would stay at its threshold


@slot_kernel
def compute_label_margin(
    slot: int, buffers: SlotBuffers, scores: Array, signs: Array, margins: Array, thresholds: Array,
    kind: int, requires_all: bool,
) -> None:  # fmt: skip
    """`signs[slot]` is 1 for a label expected active, -1 for one expected inactive, and 0 if ignored."""
    if buffers.slot_states[slot]["state"] != RUNNING:
        return
    min_margin, max_margin, hinge_sum, max_score = _INFINITY, -_INFINITY, np.float32(0), -_INFINITY
    for label in range(scores.shape[1]):
        score, sign = scores[slot, label], signs[slot, label]
        if not score < _INFINITY:
            margins[slot, 0] = _NAN
            return
        max_score = max(max_score, score)
        if sign != 0:
            margin = sign * (convert_to_logit(score, kind) - convert_to_logit(thresholds[label], kind))
            if margin == 0 and sign < 0:  # a score that equals its threshold is inactive
                margin = _TIE_MARGIN
            min_margin, max_margin = min(min_margin, margin), max(max_margin, margin)
            hinge_sum += max(margin + _HINGE_OFFSET, np.float32(0))
    if max_score == -_INFINITY:
        margins[slot, 0] = _NAN
    elif requires_all:
        margins[slot, 0] = hinge_sum if max_margin > 0 else max_margin
    else:
        margins[slot, 0] = min_margin


@slot_kernel
def compute_cosine_margin(
    slot: int, buffers: SlotBuffers, embeddings: Array, references: Array, margins: Array,
    threshold: np.float32,
) -> None:  # fmt: skip
    """`references[slot]` has unit length.

    The cosine to an image's own embedding is stationary at the clean image, where antithetic probes cancel.
    A factor near 1, which is linear in the embedding, breaks that symmetry and keeps the margin's sign.
    """
    if buffers.slot_states[slot]["state"] != RUNNING:
        return
    dot_product, squared_norm, alternating_sum = np.float32(0), np.float32(0), np.float32(0)
    for index in range(embeddings.shape[1]):
        component = embeddings[slot, index]
        dot_product += multiply_unfused(component, references[slot, index])
        squared_norm += multiply_unfused(component, component)
        alternating_sum = component - alternating_sum
    if not squared_norm < _INFINITY:
        margins[slot, 0] = _NAN
    elif squared_norm == 0:
        margins[slot, 0] = -threshold
    else:
        norm = np.float32(math.sqrt(squared_norm))
        asymmetry_factor = np.float32(1) + multiply_unfused(_ASYMMETRY, alternating_sum / norm)
        margins[slot, 0] = (dot_product / norm - threshold) * asymmetry_factor
