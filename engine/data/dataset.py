"""The interface of an image dataset."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Buffer, Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fissure.engine.core.arrays import Floats, Shape
from fissure.engine.data.resize_config import ResizeConfig

MAX_IMAGES = 2_000_000
_DIGEST_BYTES = 16


class EncodedImage(NamedTuple):
    """One undecoded image. It can be pickled."""

    content: Buffer
    decode: Callable[[ResizeConfig], Floats]
    decoder_settings: bytes = b""
    """Decoder parameters that affect the decoded pixels. They are hashed with `content`."""
    reference: tuple[str, EncodedImage] | None = None
    """With `--pairs`, the name and the content of the image that this one is compared with."""

    @property
    def digest(self) -> bytes:
        hasher = hashlib.sha256(self.content)
        hasher.update(self.decoder_settings)
        if self.reference:
            hasher.update(self.reference[1].digest)
        return hasher.digest()[:_DIGEST_BYTES]


class StoredLabels(NamedTuple):
    source: str
    labels: NDArray[Any]
    targets: NDArray[Any] | None = None
    class_names: Sequence[str] = ()
    """If `class_names` is not empty, `labels` are indices into `class_names`."""


def stack_labels(values: Sequence[Any]) -> NDArray[Any]:
    """Stack each image's labels. Lists of unequal length become the objects of a one-dimensional array."""
    try:
        return np.array(values)
    except ValueError:
        return np.fromiter(values, object, len(values))


class ImageDataset(ABC):
    """Images that are read one at a time, on demand, from any thread."""

    names: Sequence[str]
    """Unique image names, in platform-independent order: relative POSIX paths or row indices."""
    notes: list[str]
    directories: Sequence[str] = ()
    """The scanned subdirectories, including empty ones, which are also assigned a class index."""

    split: str | None = None
    """The name of the selected split, if the source has splits."""
    has_file_names = False
    """False if `names` are row indices."""

    def add_note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def __len__(self) -> int:
        return len(self.names)

    def sample_indices(self, limit: int | None, seed: int) -> Sequence[int]:
        """Return `limit` sorted indices, sampled at random because files are often sorted by class."""
        if limit is None or limit >= len(self):
            return range(len(self))
        return sorted(np.random.default_rng(seed).permutation(len(self))[:limit].tolist())

    def get_name(self, index: int) -> str:
        return self.names[index]

    def load(self, index: int, resize_config: ResizeConfig) -> Floats:
        """Return C-contiguous CHW pixels in [0, 1]. Raise UnreadableImageError if only this image fails."""
        return self.fetch(index).decode(resize_config)

    def get_digest(self, index: int) -> bytes:
        return self.fetch(index).digest

    @abstractmethod
    def fetch(self, index: int) -> EncodedImage: ...

    @abstractmethod
    def get_native_shape(self, start: int = 0) -> Shape:
        """Return the shape of the first readable image, searching from index `start`."""

    def get_stored_labels(self, column: str | None = None) -> StoredLabels | None:
        """Return the labels stored in the same file as the images, or None. `column` is `--label-column`."""
        return None
