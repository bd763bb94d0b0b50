"""Choice of the batch size."""

import math
import time

import numpy as np

from fissure.engine.core.errors import ModelError, is_out_of_memory
from fissure.engine.scheduler.run_config import MAX_BATCH
from fissure.engine.victim.victim import Victim

_MAX_BATCH_VALUES = 2**27  # 512 MiB for each array of images
_STEP_OVERHEAD_SECONDS = 2e-4  # time for kernel launches and GIL acquisition
_TARGET_STEP_SECONDS = 4e-3
_MAX_UNMEASURED_BATCH = 8192


def is_batch_too_large(error: BaseException) -> bool:
    """Return whether `error` is due to the batch size, given that small batches passed the preflight."""
    return is_out_of_memory(error) or isinstance(error, ModelError)


def halve_batch_size(batch_size: int, row_multiple: int) -> int:
    return math.ceil(batch_size / 2 / row_multiple) * row_multiple


def measure_step_seconds(victim: Victim, row_count: int) -> float:
    inference, scores = victim.bind(victim.device.zeros((row_count, *victim.shape), np.float32))
    durations: list[float] = []
    # The first call includes building the execution plan.
    while len(durations) < 2 or (len(durations) < 5 and durations[-1] < _TARGET_STEP_SECONDS):
        start_time = time.perf_counter()
        victim.query_counter.add("preflight", row_count)
        inference(row_count)
        victim.device.read(scores, [0])
        durations.append(time.perf_counter() - start_time)
    return min(durations)


def choose_batch_size(victim: Victim, image_count: int) -> int:
    """Return the smallest batch size whose time per row is near the minimum."""
    if max_rows := victim.runner.max_rows:  # measuring would send queries to the server
        return victim.rows_per_call or min(max_rows, victim.chunk_size, image_count)
    values_per_image, row_multiple = math.prod(victim.shape), victim.row_multiple
    max_size = min(image_count, MAX_BATCH, max(_MAX_BATCH_VALUES // values_per_image, 1))
    if batch_values := victim.device.batch_values:  # each measured size would need an execution plan
        return min(
            max_size,
            2 ** math.ceil(math.log2(max(batch_values / values_per_image, 1))),
            _MAX_UNMEASURED_BATCH,
        )
    has_fixed_sizes = victim.device.uses_fixed_batch_sizes
    batch_size = 64 if has_fixed_sizes and not victim.rows_per_call else row_multiple
    best_size, best_row_seconds = min(batch_size, max_size), math.inf
    while best_size < max_size:
        try:
            step_seconds = measure_step_seconds(victim, min(batch_size, max_size + -max_size % row_multiple))
        except Exception as error:
            if not is_batch_too_large(error):
                raise
            break
        row_seconds = (step_seconds + _STEP_OVERHEAD_SECONDS) / min(batch_size, max_size)
        if row_seconds > 0.97 * best_row_seconds:
            break
        best_size, best_row_seconds = min(batch_size, max_size), row_seconds
        if step_seconds > _TARGET_STEP_SECONDS * (8 if has_fixed_sizes else 1):
            break
        batch_size *= 4 if has_fixed_sizes or step_seconds < _TARGET_STEP_SECONDS / 8 else 2
    return best_size
