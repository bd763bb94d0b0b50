"""The number of rows in a worker's step, and the number of steps between polls."""

from bisect import bisect_left
from dataclasses import dataclass

from fissure.engine.device.network import list_batch_sizes
from fissure.engine.victim.victim import Victim

_MAX_PADDING_RATIO = 0.2  # padding rows per query
_ROUND_UP_RATIO = 0.1  # padding rows per query above which the batch size is rounded down
_QUERIES_PER_UNPOLLED_STEP = 6  # a finished slot idles for half a poll interval: 1/12 of its queries


@dataclass(slots=True)
class WorkerCounts:
    queries: int = 0
    padding: int = 0
    finished: int = 0
    """The count of images with a recorded result."""
    recorded_queries: int = 0
    """The total query count of the `finished` images, including queries from earlier calls."""


class BatchPolicy:
    def __init__(self, victim: Victim, slot_count: int, lockstep: bool) -> None:
        """With `lockstep`, every running slot must be included in every step."""
        self._device, self._lockstep = victim.device, lockstep
        # Calls of a fixed size take the same time per row, so padding never saves time.
        self._round_up_ratio = 0 if victim.rows_per_call else _ROUND_UP_RATIO
        row_multiple = victim.row_multiple
        if victim.device.uses_fixed_batch_sizes:
            self.batch_sizes = [
                size * row_multiple for size in reversed(list_batch_sizes(slot_count // row_multiple))
            ]
        else:
            # onnxruntime rounds a batch of one differently, so results would depend on which image ends last.
            skips_size_one = victim.runner.network and slot_count > 1 and not victim.rows_per_call
            self.batch_sizes = list(
                range(2 if skips_size_one else row_multiple, slot_count + 1, row_multiple)
            )

    def choose_row_count(self, running_count: int, counts: WorkerCounts) -> int:
        """Round `running_count` up to a batch size if within the padding limit; otherwise round down."""
        index = bisect_left(self.batch_sizes, running_count)
        padded_size = self.batch_sizes[index]
        if (
            padded_size == running_count
            or index == 0
            or self._lockstep
            or not self._device.uses_fixed_batch_sizes
        ):
            return padded_size
        total_padding = counts.padding + padded_size - running_count
        is_allowed = total_padding <= self._round_up_ratio * (counts.queries + running_count)
        return padded_size if is_allowed else self.batch_sizes[index - 1]

    def choose_step_count(
        self, row_count: int, step_seconds: float, counts: WorkerCounts, finished_count: int
    ) -> int:
        """Return the steps until the next poll: fewer for short searches, as finished slots are padding."""
        mean_queries = counts.queries // (finished_count + 1)
        # Even if every slot ends in the first step, the padding stays within its limit.
        max_unpolled_steps = int((_MAX_PADDING_RATIO * counts.queries - counts.padding) / row_count)
        unpolled_steps = max(min(mean_queries // _QUERIES_PER_UNPOLLED_STEP, max_unpolled_steps), 0)
        return min(1 + unpolled_steps, self._device.get_max_steps_per_poll(step_seconds))
