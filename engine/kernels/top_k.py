"""Truncation of the model's scores to the k highest, for `--feedback topK`."""

import numpy as np

from fissure.engine.core.arrays import Array
from fissure.engine.kernels.registry import slot_kernel

_INFINITY = np.float32(np.inf)


@slot_kernel
def select_top_scores(slot: int, scores: Array, top_k_rows: Array) -> None:
    """Write k scores in descending order, followed by their k class indices, to `top_k_rows[slot]`."""
    row, entry_count = top_k_rows[slot], top_k_rows.shape[1] // 2
    for rank in range(entry_count):
        row[rank], row[entry_count + rank] = -_INFINITY, -1
    for index in range(scores.shape[1]):
        score, rank = scores[slot, index], entry_count
        if not score < _INFINITY:
            row[0] = score
            return
        while rank > 0 and score > row[rank - 1]:
            if rank < entry_count:
                row[rank], row[entry_count + rank] = row[rank - 1], row[entry_count + rank - 1]
            rank -= 1
        if rank < entry_count:
            row[rank], row[entry_count + rank] = score, index
