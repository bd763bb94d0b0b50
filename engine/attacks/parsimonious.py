"""The Parsimonious attack, or CombOpt (Moon, An and Song 2019). L-infinity; needs scores.

Differences from the paper: the loss is the margin and not cross-entropy, the first grid has `blocks` blocks
along the longer side of any image, and a loss that is already known is not queried again.
"""

import heapq
from collections.abc import Generator
from dataclasses import dataclass

import numpy as np

from fissure.engine.attacks.base import require_parameter
from fissure.engine.attacks.generators import PerImage, QueryResult, Search
from fissure.engine.attacks.resizing import get_coarse_shape, upsample_nearest
from fissure.engine.core.arrays import Floats


@dataclass
class Parsimonious(PerImage):
    blocks: int = 8
    group: int = 64
    """Number of blocks per local search."""

    def __post_init__(self) -> None:
        require_parameter(self.blocks >= 1 and self.group >= 1, "blocks and group must be at least 1")

    def search(self, clean: Floats, reference_class: int, rng: np.random.Generator) -> Search:
        shape = self.task.shape
        grid = np.full(get_coarse_shape(shape, self.blocks), -self.task.eps, np.float32)
        loss, _ = yield upsample_nearest(grid, shape)
        while True:
            block_order = rng.permutation(grid.size)
            for start in range(0, grid.size, self.group):
                block_group = block_order[start : start + self.group]
                for sign in (-1, 1):
                    loss = yield from self._run_lazy_greedy(
                        grid, block_group[grid.flat[block_group] * sign > 0].tolist(), loss
                    )
            grid = upsample_nearest(
                grid, (shape[0], min(2 * grid.shape[1], shape[1]), min(2 * grid.shape[2], shape[2]))
            )

    def _run_lazy_greedy(
        self, grid: Floats, blocks: list[int], loss: float
    ) -> Generator[Floats, QueryResult, float]:
        """Flip `blocks` by lazy greedy selection, with stale gains as bounds. Return the new loss."""

        def flip_block(block: int) -> Floats:
            flipped_grid = grid.copy()
            flipped_grid.flat[block] *= -1
            return upsample_nearest(flipped_grid, self.task.shape)

        heap: list[tuple[float, int]] = []
        for block in blocks:
            heapq.heappush(heap, ((yield flip_block(block)).loss - loss, block))
        while heap:
            loss_increase, block = heapq.heappop(heap)
            if len(heap) + 1 < len(blocks):
                loss_increase = (yield flip_block(block)).loss - loss
                if heap and loss_increase > heap[0][0]:
                    heapq.heappush(heap, (loss_increase, block))
                    continue
                if loss_increase > 0 or (loss_increase == 0 and grid.flat[block] > 0):
                    break
            grid.flat[
                block
            ] *= -1  # the first block is flipped even if the loss increases, to escape local minima
            loss += loss_increase
        return loss
