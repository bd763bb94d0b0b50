"""The sample of images on which the preflight runs."""

from concurrent.futures import Executor

import numpy as np

from fissure.engine.core.arrays import Floats, Integers, Shape
from fissure.engine.core.errors import InputError, UnreadableImageError
from fissure.engine.data.images import ImageDataset
from fissure.engine.data.resize_config import ResizeConfig
from fissure.engine.threat.norms import to_eight_bit as to_eight_bit

MAX_SAMPLE_SIZE = 256
_MAX_VALUES = 2**26


class Sample:
    """A fixed random sample, since files are often sorted by class. Images are decoded on demand."""

    def __init__(self, images: ImageDataset, resize_config: ResizeConfig, executor: Executor) -> None:
        self._images, self._resize_config, self._executor = images, resize_config, executor
        max_count = min(
            len(images), MAX_SAMPLE_SIZE, max(_MAX_VALUES // int(np.prod(resize_config.shape)), 8)
        )
        self._pending_indices: list[int] = (
            np.random.default_rng(0).choice(len(images), max_count, replace=False).tolist()
        )
        self._draw_order = {index: order for order, index in enumerate(self._pending_indices)}
        self._last_error: UnreadableImageError | None = None
        self.indices: Integers = np.empty(0, np.int64)
        self.pixels: Floats = np.empty((0, *resize_config.shape), np.float32)

    def grow(self, sample_size: int) -> None:
        while self._pending_indices and len(self.indices) < sample_size:
            missing_count = sample_size - len(self.indices)
            next_indices, self._pending_indices = (
                sorted(self._pending_indices[:missing_count]),
                self._pending_indices[missing_count:],
            )
            indices, pixels = self.load(next_indices)
            self.indices = np.append(self.indices, indices)
            self.pixels = np.concatenate([self.pixels, pixels])
        if not len(self.indices):
            raise InputError(f"None of the sampled images can be read. For example: {self._last_error}")

    def select_rows(self, row_count: int) -> Integers:
        """Return up to `row_count` rows in a fixed random order, which `grow` preserves."""
        return np.argsort([self._draw_order[index] for index in self.indices.tolist()])[:row_count]

    def load(self, indices: list[int]) -> tuple[Integers, Floats]:
        """Return the readable `indices` and their pixels, without adding them to the sample."""
        indexed_images = zip(indices, self._executor.map(self._load_image, indices), strict=True)
        readable_images = {index: pixels for index, pixels in indexed_images if pixels is not None}
        batch = np.array(list(readable_images.values()), np.float32).reshape(-1, *self._resize_config.shape)
        return np.array(list(readable_images), np.int64), batch

    def _load_image(self, index: int) -> Floats | None:
        try:
            return self._images.load(index, self._resize_config)
        except UnreadableImageError as error:
            self._last_error = error
            return None


def create_probes(shape: Shape, images: Floats | None) -> Floats:
    """Return four images that differ in content and range, to detect a dependence on the batch."""
    probes = np.random.default_rng(0).random((4, *shape), np.float32)
    if images is not None:
        probes[: min(len(images), 3)] = images[:3]
    probes[2] *= 0.25
    return to_eight_bit(probes)
