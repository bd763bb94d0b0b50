"""The single interface to the model under test. It counts every row that it sends."""

import copy
import math
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from fissure.engine.core.arrays import Array, Floats, Shape
from fissure.engine.core.errors import ModelError, ServerError
from fissure.engine.device.cpu import Device
from fissure.engine.device.network import BoundNetwork, Buffer, list_batch_sizes
from fissure.engine.kernels.buffers import RUNNING
from fissure.engine.victim.graph import PIXELS
from fissure.engine.victim.graph_outputs import RAW_OUTPUT, SCORES
from fissure.engine.victim.model import Runner
from fissure.engine.victim.model_outputs import ModelOutputs

PURPOSES = ("preflight", "clean", "recheck", "padding", "abandoned", "retried", "surrogate_fit")
"""Query counter keys for the rows that are not search queries of finished images."""


def get_chunk_size(shape: Shape, max_values: int = Device.chunk_values) -> int:
    """Return the batch size for model calls outside the search: a power of 2, at most 256."""
    return 1 << int(math.log2(min(max(max_values // math.prod(shape), 1), 256)))


class QueryCounter:
    def __init__(self) -> None:
        self.rows: Counter[str] = Counter()
        self._lock = threading.Lock()

    def add(self, purpose: str, row_count: int) -> None:
        with self._lock:
            self.rows[purpose] += row_count

    @contextmanager
    def count_call(self, purpose: str, row_count: int, padding_count: int) -> Iterator[None]:
        """Count one call of the model. After a ServerError, the HTTP client has counted the sent rows."""
        try:
            yield
        except ServerError:
            row_count = padding_count = 0
            raise
        finally:
            with self._lock:
                self.rows.update({purpose: row_count, "padding": padding_count})

    def drain(self) -> Counter[str]:
        """Return the counts, and reset them."""
        with self._lock:
            row_counts, self.rows = self.rows, Counter()
        return row_counts


@dataclass
class Victim:
    runner: Runner
    shape: Shape
    device: Device
    query_counter: QueryCounter
    fixed_batch: int | None = None
    """The runner's fixed batch size, or None if it is dynamic."""
    unbatched: bool = False
    """True if an output depends on the rest of the batch, so that each call has a batch size of 1."""
    reads_logits: bool = True
    """True if the search reads `ModelOutputs.scores`, and false if it reads the raw output."""
    tolerance: float = 4e-3
    """The relative change of the scores that batching may cause."""
    cancel: Callable[[], None] = lambda: None
    """Aborts the model's pending calls."""
    _dims: tuple[tuple[int, ...], ...] = field(default=(), init=False)
    _returns_lists: bool = field(default=False, init=False)

    @property
    def chunk_size(self) -> int:
        return get_chunk_size(self.shape, self.device.chunk_values)

    @property
    def verification_chunk_size(self) -> int:
        """Candidates per verification task: 1 for a remote model, so that a failure loses no result."""
        return 1 if self.runner.is_remote else self.chunk_size

    def predict(
        self, images: Floats, purpose: str, executor: Executor | None = None, unbatched: bool = False
    ) -> ModelOutputs:
        """Return the outputs for `images` as [image, value], in full precision."""
        batch_sizes = [1 if unbatched else self._images_per_call or self.chunk_size]
        if self.device.plans_per_shape and not self.fixed_batch:
            batch_sizes = list_batch_sizes(batch_sizes[0])
        batches = []
        while len(images):
            batch_size = next(
                (batch_size for batch_size in batch_sizes if batch_size <= len(images)), batch_sizes[-1]
            )
            batches.append(images[:batch_size])
            images = images[batch_size:]
        batch_outputs = (executor.map if executor else map)(
            lambda batch: self._predict_batch(batch, purpose), batches
        )
        return ModelOutputs.concatenate(list(batch_outputs))

    def _predict_batch(self, images: Floats, purpose: str) -> ModelOutputs:
        image_count, row_count = len(images), self.fixed_batch or len(images)
        # Padding with copies, not zeros, keeps a batch-dependent output equal to the single-image output.
        padded_images = np.resize(images, (row_count, *self.shape)) if row_count > image_count else images
        with self.query_counter.count_call(purpose, image_count, row_count - image_count):
            outputs = self.runner(np.ascontiguousarray(padded_images))
        if not self._dims:
            self._returns_lists = outputs.is_list
            self._dims = _get_dims(outputs.raw, row_count), _get_dims(outputs.scores, row_count)
        raw, scores = (
            _flatten_rows(values, row_count)[:image_count] for values in (outputs.raw, outputs.scores)
        )
        decision = outputs.decision[:image_count] if outputs.decision.size else raw[:, :0]
        return ModelOutputs(raw, scores if self.reads_logits else raw, decision)

    def without_logits(self) -> Victim:
        """Return a copy with `reads_logits=False`, whose search reads the raw output."""
        victim = copy.copy(self)
        victim.reads_logits = False
        return victim

    def reserve_memory(self) -> None:
        """On a GPU, allocate memory for the clean pass and verification before the batch size is chosen."""
        if self.device.plans_per_shape and not self.rows_per_call:
            for batch_size in list_batch_sizes(self.chunk_size):
                self.predict(np.zeros((batch_size, *self.shape), np.float32), "preflight")

    @property
    def rows_per_call(self) -> int | None:
        return self.fixed_batch or (1 if self.unbatched else None)

    @property
    def row_multiple(self) -> int:
        """The row count of a step from `bind` must be a multiple of this value."""
        return self._images_per_call or 1

    @property
    def _images_per_call(self) -> int | None:
        """The image count per call, excluding padding. None if any batch size is valid."""
        return 1 if self.unbatched else self.fixed_batch

    def bind(self, images: Array, slot_states: Array | None = None) -> tuple[Callable[[int], int], Array]:
        """Return a step that runs the model on the leading rows of `images`, and its score buffer.

        The step returns the number of rows sent. The caller counts them by purpose.
        Given `slot_states`, it may skip the slots that are not RUNNING.
        """
        dims = self._dims[self.reads_logits]
        scores = self.device.zeros(
            (len(images), abs(math.prod(dims)) * (1 + self._returns_lists)), np.float32
        )
        network = self.runner.network
        if network is None or (self.unbatched and (self.fixed_batch or 1) > 1):
            return partial(self._predict_on_host, images, slot_states, scores), scores
        buffers = {SCORES if self.reads_logits else RAW_OUTPUT: Buffer(scores, dims)}
        return BoundNetwork(network, {PIXELS: Buffer.from_array(images)}, buffers, self.rows_per_call), scores

    def _predict_on_host(
        self, images: Array, slot_states: Array | None, scores: Array, row_count: int
    ) -> int:
        device = self.device
        running_slots = np.arange(row_count)
        if slot_states is not None:
            running_slots = np.flatnonzero(device.read(slot_states)["state"][:row_count] == RUNNING)
        batch_size = self._images_per_call or len(images)
        for start in range(0, len(running_slots), batch_size):
            batch_slots = running_slots[start : start + batch_size].tolist()
            try:
                outputs = self._predict_batch(device.read(images, batch_slots), "search")
            except ServerError:
                self.query_counter.add("retried", start)  # the entire step is retried
                raise
            values = np.hstack([outputs.scores, outputs.decision]) if outputs.is_list else outputs.scores
            if values.shape[1] != scores.shape[1]:
                raise ModelError(
                    f"The model returned {values.shape[1]} scores per image, expected {scores.shape[1]}."
                )
            device.write_rows(scores, batch_slots, values)
        return len(running_slots)


def _get_dims(values: Floats, row_count: int) -> tuple[int, ...]:
    return (-1, *values.shape[1:]) if values.shape[:1] == (row_count,) else values.shape


def _flatten_rows(values: Floats, row_count: int) -> Floats:
    """Drop unit axes, but never the batch axis."""
    has_batch_axis = values.shape[:1] == (row_count,)
    non_unit_axes = sum(axis_length != 1 for axis_length in values.shape[has_batch_axis:])
    if not values.size or non_unit_axes > 1 or not (has_batch_axis or row_count == 1):
        raise ModelError(
            f"For {row_count} image(s) the model returns an output of shape {list(values.shape)}, not one "
            "score per class for each. fissure tests classifiers, not detectors or segmenters."
        )
    return values.reshape(row_count, -1)
