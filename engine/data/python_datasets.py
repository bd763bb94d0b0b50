"""Adapters for torch datasets and loaders, and Hugging Face datasets. Neither library is imported."""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fissure.engine.core.arrays import Shape
from fissure.engine.core.errors import InputError, UnreadableImageError, get_first_line
from fissure.engine.data.column_roles import find_image_column, find_label_column
from fissure.engine.data.dataset import MAX_IMAGES, EncodedImage, ImageDataset, StoredLabels, stack_labels
from fissure.engine.data.image_arrays import decode_row, infer_native_shape
from fissure.engine.data.pixels import scale_to_unit_range
from fissure.engine.data.split_names import SplitRequest
from fissure.engine.data.text import wrap_read_errors

MAX_STREAMED_BYTES = 2**31
"""A dataset without random access is read into memory."""
_PROBE_COUNT = 24
"""Items checked for random transforms. A random flip is undetected with probability 2**-24."""


def convert_to_array(value: Any) -> NDArray[Any]:
    """Convert a PIL image, a tensor on any device, or anything that numpy accepts."""
    if isinstance(value, Image.Image) and not value.mode.startswith(("I", "F")):
        value = value.convert("L" if value.mode in ("1", "L", "LA") else "RGB")
    elif hasattr(value, "detach"):
        value = (value.float() if value.is_floating_point() else value).detach().cpu()
    return np.asarray(value)


def is_python_dataset(source: Any) -> bool:
    if hasattr(source, "__array__") or isinstance(source, bytes):
        return False
    if isinstance(source, Sequence):
        return bool(source) and isinstance(source[0], tuple | Mapping | Image.Image)
    return hasattr(source, "__getitem__") or isinstance(source, Iterable)


def open_python_dataset(source: Any, request: SplitRequest) -> ImageDataset:
    if isinstance(source, Mapping):  # a DatasetDict
        split = request.choose_split(list(map(str, source)), lambda name: _has_labels(source[name]))
        images = open_python_dataset(source[split], request)
        images.split = split
        images.notes += request.describe_choice(list(source), split)
        return images
    if hasattr(source, "batch_sampler"):  # a DataLoader
        return _open_loader(source)
    return RecordDataset(source if _has_random_access(source) else _collect_records(source), source)


def _has_random_access(dataset: Any) -> bool:
    # Iterable datasets inherit a __getitem__ that does not return an item.
    is_iterable_dataset = any(base.__name__ == "IterableDataset" for base in type(dataset).__mro__)
    return hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__") and not is_iterable_dataset


def _has_labels(dataset: Any) -> bool:
    """False for a split whose labels are withheld, which the Hub writes as -1."""
    record = next(iter(dataset), None)
    return not isinstance(record, Mapping) or np.any(record.get("label", 0) != -1).item()


def _open_loader(loader: Any) -> ImageDataset:
    """Read the loader's dataset in index order, so that shuffling does not affect names or a resume."""
    dataset = loader.dataset
    has_default_collation = getattr(loader.collate_fn, "__name__", "") == "default_collate"
    if not (has_default_collation and _has_random_access(dataset)):
        is_batched = loader.batch_sampler is not None
        batches = chain.from_iterable(map(_split_batch, loader)) if is_batched else loader
        return RecordDataset(_collect_records(batches), dataset)
    # drop_last would discard different images on each shuffle.
    sampler = getattr(loader.batch_sampler, "sampler", None)
    indices = chain.from_iterable(loader.batch_sampler) if sampler is None else sampler
    return RecordDataset(dataset, dataset, sorted(set(map(int, indices))))


def _split_batch(batch: Any) -> Iterable[Any]:
    if isinstance(batch, Mapping):
        return (dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True))
    is_columns = isinstance(batch, list | tuple) and not isinstance(batch[0], tuple | Mapping | Image.Image)
    return zip(*batch, strict=True) if is_columns else batch


def _convert_to_record(item: Any) -> dict[str, Any]:
    if isinstance(item, Mapping):
        return dict(item)
    if isinstance(item, tuple | list) and _is_image(item[0]):
        return dict(zip(("image", "label"), item, strict=False))
    return {"image": item}


def _is_image(value: Any) -> bool:
    is_nested_list = isinstance(value, list) and bool(value) and isinstance(value[0], list)
    return isinstance(value, Image.Image) or is_nested_list or getattr(value, "ndim", 0) >= 2


def _find_image_column(record: Mapping[str, Any]) -> str:
    return find_image_column(record, [name for name, value in record.items() if _is_image(value)])


def _collect_records(items: Iterable[Any]) -> list[dict[str, Any]]:
    records, byte_count = [], 0
    for record in map(_convert_to_record, items):
        column = _find_image_column(record)
        record[column] = convert_to_array(record[column]).copy()  # an iterator may reuse its buffer
        records.append(record)
        byte_count += record[column].nbytes
        if byte_count > MAX_STREAMED_BYTES or len(records) > MAX_IMAGES:
            raise InputError(
                f"a dataset without random access is read into memory, and this one exceeds the limit of "
                f"{MAX_STREAMED_BYTES >> 30} GiB or {MAX_IMAGES:,} images. Pass a part of it, such as "
                "itertools.islice(dataset, 1000)"
            )
    return records


class RecordDataset(ImageDataset):
    """Items that are an image, an (image, label) tuple or a dict. An image's name is its index in `items`."""

    def __init__(self, items: Any, source: Any, indices: Sequence[int] | None = None) -> None:
        """`source` is the user's dataset, which may declare class names."""
        self._items, self._source, self._lock = items, source, threading.Lock()
        self._indices = range(len(items)) if indices is None else indices
        if not 0 < len(self._indices) <= MAX_IMAGES:
            raise InputError(f"there are {len(self._indices):,} items, but expected from 1 to {MAX_IMAGES:,}")
        self.names, self.notes = list(map(str, self._indices)), []
        self._probe_index, record = next(self._iter_readable_records(0))
        self._image_column = _find_image_column(record)
        self._other_columns = [name for name in record if name != self._image_column]
        self._require_constant_pixels()

    def _require_constant_pixels(self) -> None:
        for index in np.linspace(self._probe_index, len(self) - 1, _PROBE_COUNT).astype(int).tolist():
            try:
                pixels, reread_pixels = self._read_pixels(index), self._read_pixels(index)
            except UnreadableImageError:
                continue
            if pixels.tobytes() != reread_pixels.tobytes():
                raise InputError(
                    f"item {self.names[index]} differs on each access, so the clean image is undefined. "
                    "Remove the random transforms"
                )
            if np.isfinite(pixels).all():
                scale_to_unit_range(pixels)  # raises if a transform has normalised the pixels

    def _read_record(self, index: int) -> dict[str, Any]:
        try:
            with self._lock:  # datasets are written for worker processes, and need not be thread-safe
                return _convert_to_record(self._items[self._indices[index]])
        except Exception as error:  # the user's code may raise any type
            raise UnreadableImageError(
                f"Cannot read item {self.names[index]}: {type(error).__name__}: {get_first_line(error)}."
            ) from error

    def _iter_readable_records(self, start: int) -> Iterator[tuple[int, dict[str, Any]]]:
        for index in chain(range(start, len(self)), range(start)):
            with suppress(UnreadableImageError):
                yield index, self._read_record(index)
        yield start, self._read_record(start)  # no record is readable, so this raises the read error

    def _read_pixels(self, index: int) -> NDArray[Any]:
        image = self._read_record(index)[self._image_column]
        try:
            with self._lock:  # a PIL image decodes its file on first use
                pixels = np.ascontiguousarray(convert_to_array(image))
        except (OSError, ValueError) as error:
            raise UnreadableImageError(f"Cannot read item {self.names[index]}: {error}.") from error
        if pixels.dtype.kind not in "buif" or pixels.ndim not in (2, 3) or not pixels.size:
            raise UnreadableImageError(
                f"Cannot read item {self.names[index]}: it is {pixels.dtype} of shape {pixels.shape}, "
                "not one image in the layout HWC, CHW or HW."
            )
        return pixels

    def fetch(self, index: int) -> EncodedImage:
        pixels = self._read_pixels(index)
        decode = partial(decode_row, self._indices[index], pixels, (1, *pixels.shape))
        return EncodedImage(pixels, decode, repr(pixels.shape).encode())

    def get_native_shape(self, start: int = 0) -> Shape:
        index, _ = next(self._iter_readable_records(start))
        return infer_native_shape((1, *self._read_pixels(index).shape))

    def get_stored_labels(self, column: str | None = None) -> StoredLabels | None:
        features = getattr(self._source, "features", None)
        class_names = {
            name: names
            for name, feature in (features.items() if isinstance(features, Mapping) else ())
            # A list of labels has its names in its element type.
            if (names := getattr(getattr(feature, "feature", feature), "names", None))
            and name in self._other_columns
        }
        with wrap_read_errors("the dataset's labels"):
            if not (column := find_label_column(self._other_columns, list(class_names), column)):
                return None
            labels, names = self._read_declared_labels(column)
            if labels is None:
                labels = stack_labels([self._read_label(index, column) for index in range(len(self))])
        return StoredLabels(f"{column} in the dataset", labels, None, names or class_names.get(column, ()))

    def _read_label(self, index: int, column: str) -> Any:
        return convert_to_array(self._read_record(index)[column])

    def _read_declared_labels(self, column: str) -> tuple[NDArray[Any] | None, Sequence[str]]:
        """Read the labels and class names from attributes, which avoids decoding every image."""
        dataset, indices = self._items, np.asarray(self._indices)
        while hasattr(dataset, "indices") and hasattr(dataset, "dataset"):  # torch's Subset
            dataset, indices = dataset.dataset, convert_to_array(dataset.indices)[indices]
        if column in (getattr(dataset, "column_names", None) or ()):
            values = dataset.with_format(None).select_columns([column])[:][column]
        elif getattr(dataset, "target_transform", None) is None and column == "label":
            values = getattr(dataset, "targets", None)
        else:
            values = None
        if values is None or len(values) != len(dataset):
            return None, ()
        labels = (stack_labels(values) if isinstance(values, list) else convert_to_array(values))[indices]
        # A subclass or a transform may return other labels than it declares. Check one image of each class.
        for index in {str(label): index for index, label in enumerate(labels.tolist())}.values():
            with suppress(UnreadableImageError):
                if not np.array_equal(self._read_label(index, column), labels[index]):
                    return None, ()
        # torchvision's ImageNet lists each class as a tuple of synonyms.
        classes = getattr(dataset, "wnids", None) or getattr(dataset, "classes", ())
        return labels, list(map(str, classes)) if labels.dtype.kind in "iu" and labels.ndim == 1 else ()
