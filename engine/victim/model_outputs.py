"""A model's outputs for one batch."""

from typing import NamedTuple

import numpy as np

from fissure.engine.core.arrays import Floats


class ModelOutputs(NamedTuple):
    raw: Floats
    """The model's unmodified output. Predictions and verification use only `raw`."""
    scores: Floats
    """The input of the search's loss: `raw`, or the logits before a final softmax."""
    decision: Floats
    """The predicted class, if the model outputs one. For a top-k list, the class of each score."""

    @classmethod
    def from_scores(cls, scores: Floats) -> ModelOutputs:
        return cls(scores, scores, np.empty((len(np.atleast_1d(scores)), 0), np.float32))

    @classmethod
    def concatenate(cls, batches: list[ModelOutputs]) -> ModelOutputs:
        return batches[0] if len(batches) == 1 else cls(*map(np.concatenate, zip(*batches, strict=True)))

    @property
    def is_list(self) -> bool:
        """Top-k lists are sorted by score, and padded with score -inf and class -1."""
        return bool(self.decision.shape[1] > 1)
