"""A linear map from a surrogate's logits to the victim's classes, and its ridge regression."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fissure.engine.core.arrays import Floats

_RELATIVE_PENALTY = 0.1
"""The ridge penalty, as a multiple of the mean squared norm of the centred surrogate logits."""


@dataclass(frozen=True, eq=False)
class LinearHead:
    """An affine map of logits. It uses einsum, not BLAS, so rounding is independent of the batch size."""

    matrix: Floats
    """[surrogate class, victim class]"""
    bias: Floats

    @classmethod
    def fit(cls, surrogate_logits: Floats, victim_logits: NDArray[np.float64]) -> LinearHead:
        """Fit one row per image. `victim_logits` may be shifted by any constant per row."""
        centred_outputs = victim_logits - victim_logits.mean(axis=1, keepdims=True)
        input_mean, output_mean = (
            surrogate_logits.mean(axis=0, dtype=np.float64),
            centred_outputs.mean(axis=0),
        )
        centred_inputs = surrogate_logits - input_mean
        # The dual form solves one equation per image, regardless of the surrogate's class count.
        gram_matrix = centred_inputs @ centred_inputs.T
        penalty = _RELATIVE_PENALTY * gram_matrix.diagonal().mean() or 1.0
        matrix = centred_inputs.T @ np.linalg.solve(
            gram_matrix + penalty * np.eye(len(gram_matrix)), centred_outputs - output_mean
        )
        return cls(matrix.astype(np.float32), (output_mean - input_mean @ matrix).astype(np.float32))

    def __call__(self, surrogate_logits: Floats) -> Floats:
        return np.asarray(np.einsum("ns,sv->nv", surrogate_logits, self.matrix) + self.bias)

    def apply_transpose(self, weights: Floats) -> Floats:
        """Backpropagate one weight per victim class to one weight per surrogate class."""
        return np.asarray(np.einsum("nv,sv->ns", weights, self.matrix))
