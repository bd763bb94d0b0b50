"""A dataset as torch batches. Images are decoded lazily, and cached up to a size limit."""

import hashlib
import json
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fissure.engine.core.arrays import Floats, Integers, Shape
from fissure.engine.core.errors import InputError, UnreadableImageError
from fissure.engine.data.images import ImageSource, open_images
from fissure.engine.data.labels import read_labels
from fissure.engine.data.resize_config import ResizeConfig
from fissure.engine.model_setup import Setup
from fissure.engine.preflight.label_mapping import LabelMapping, list_label_mappings, require_in_range
from fissure.engine.results.metrics import is_plausible_accuracy

_HASHED_IMAGE_COUNT = 64
_LABEL_CHECK_IMAGE_COUNT = 64
_MAX_CACHED_VALUES = 2**28  # 1 GiB of float32


@dataclass(frozen=True)
class TrainingData:
    """The DATA argument and the dataset flags of `fissure prepare`."""

    images: ImageSource
    labels: Path | Integers | None = None
    label_offset: int | None = None
    limit: int | None = None
    label_reading: str | None = None

    def __post_init__(self) -> None:
        if self.limit is not None and self.limit < 1:
            raise InputError(f"--limit must be at least 1, got {self.limit}.")


class TrainingSet:
    def __init__(
        self,
        data: TrainingData,
        shape: Shape,
        setup: Setup,
        class_count: int | None,
        seed: int,
        classify: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        """Labels are read only if `class_count` is set. `classify`, a trained model, validates them."""
        self._images = open_images(data.images)
        resize_options = {name: getattr(setup, name) for name in ("resize", "crop_fraction", "interpolation")}
        self._resize_config = ResizeConfig(
            shape, **{name: value for name, value in resize_options.items() if value}
        )
        self._image_indices = self._images.sample_indices(data.limit, seed)
        self._unreadable_indices: set[int] = set()
        self._cache: dict[tuple[int, torch.device], tuple[int, Tensor]] = {}
        _print_notes(*self._images.notes)
        self._labels: Integers | None = None
        if class_count is not None:
            self._labels = self._read_labels(data, setup, class_count, classify)

    def _read_labels(
        self, data: TrainingData, setup: Setup, class_count: int, classify: Callable[[Tensor], Tensor] | None
    ) -> Integers | None:
        labels = read_labels(self._images, data.labels, setup.class_names, class_count)
        if labels is None:
            _print_notes("The images have no labels.")
            return None
        name_count = len(setup.class_names or ())
        # Inferring a label offset requires a trained model.
        offset = data.label_offset if classify else data.label_offset or 0
        mappings = list_label_mappings(labels, class_count, name_count, data.label_reading, offset)
        mapping = self._select_label_mapping(mappings, class_count, classify) if classify else mappings[0]
        _print_notes(*labels.notes, f"Labels: {labels.source}, {mapping.flags}.")
        require_in_range(mapping.labels, class_count, self._images.names, "labels")
        return mapping.labels

    def _select_label_mapping(
        self, mappings: list[LabelMapping], class_count: int, classify: Callable[[Tensor], Tensor]
    ) -> LabelMapping:
        indices = np.unique(np.linspace(0, len(self) - 1, _LABEL_CHECK_IMAGE_COUNT).astype(int))
        image_indices, images = zip(*map(self._load_next_readable, indices.tolist()), strict=True)
        sampled_labels = [mapping.labels[list(image_indices)] for mapping in mappings]
        if len(image_indices) < _LABEL_CHECK_IMAGE_COUNT / 2 or len(set(sampled_labels[0])) < min(
            class_count, 3
        ):
            return mappings[0]  # too few images or classes to compare the mappings
        with torch.no_grad():
            batches = torch.split(torch.from_numpy(np.stack(images)), 8)
            predictions = torch.cat([classify(batch).argmax(1) for batch in batches]).numpy()
        accuracies = [float((predictions == sample).mean()) for sample in sampled_labels]
        if not is_plausible_accuracy(max(accuracies), class_count):
            raise InputError(
                f"The surrogate's accuracy on a sample is {max(accuracies):.0%}. Check its weights, its "
                "preprocessing and the labels, or pass --labels none to use its own predictions."
            )
        return mappings[int(np.argmax(accuracies))]

    def __len__(self) -> int:
        return len(self._image_indices)

    @property
    def has_labels(self) -> bool:
        return self._labels is not None

    @property
    def provenance(self) -> dict[str, Any]:
        """The hash covers every name and label, and the content of a sample of the images."""
        labels = None if self._labels is None else self._labels.tolist()
        digest = hashlib.sha256(
            json.dumps([list(self._images.names), labels, vars(self._resize_config)]).encode()
        )
        for image_index in self._image_indices[:: -(-len(self) // _HASHED_IMAGE_COUNT)]:
            with suppress(UnreadableImageError):
                digest.update(self._images.get_digest(int(image_index)))
        return {"images": len(self), "labelled": self.has_labels, "data": digest.hexdigest()[:16]}

    def load_batch(self, indices: Integers, device: torch.device) -> tuple[Tensor, Tensor | None]:
        """Return the pixels and labels at `indices`, each less than `len(self)`."""
        image_indices, images = zip(
            *(self._load_cached(index, device) for index in indices.tolist()), strict=True
        )
        pixels = torch.stack(images).to(memory_format=torch.channels_last)
        return pixels, None if self._labels is None else torch.from_numpy(
            self._labels[list(image_indices)]
        ).to(device)

    def _load_cached(self, index: int, device: torch.device) -> tuple[int, Tensor]:
        """Cache images on `device`: decoding a batch takes several times as long as a GPU training step."""
        if (index, device) in self._cache:
            return self._cache[index, device]
        image_index, pixels = self._load_next_readable(index)
        entry = image_index, torch.tensor(pixels, device=device)
        if len(self._cache) * pixels.size < _MAX_CACHED_VALUES:
            self._cache[index, device] = entry
        return entry

    def _load_next_readable(self, start_index: int) -> tuple[int, Floats]:
        """Load the first readable image from `start_index`, so a corrupt file does not abort training."""
        for index in chain(range(start_index, len(self)), range(start_index)):
            image_index = int(self._image_indices[index])
            if image_index not in self._unreadable_indices:
                try:
                    return image_index, self._images.load(image_index, self._resize_config)
                except UnreadableImageError as error:
                    self._unreadable_indices.add(image_index)
                    _print_notes(f"{error} It is skipped.")
        raise InputError(f"None of the {len(self)} images can be read.")


def _print_notes(*notes: str) -> None:
    for note in notes:
        print(note, file=sys.stderr)
