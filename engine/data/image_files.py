"""Image datasets with one file per image."""

import copy
import io
import math
import os
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain
from pathlib import Path
from unicodedata import normalize

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from fissure.engine.core.arrays import Floats, Shape
from fissure.engine.core.errors import InputError, UnreadableImageError
from fissure.engine.data.bit_depth import (
    BIT_DEPTH_SAMPLE_SIZE,
    FULL_BIT_DEPTH,
    infer_bit_depth,
    is_16_bit_colour_png,
    may_be_16_bit,
    scale_to_unit,
)
from fissure.engine.data.dataset import MAX_IMAGES, EncodedImage, ImageDataset
from fissure.engine.data.file_readers import DirectoryReader, FileReader
from fissure.engine.data.pixels import convert_pil_image, convert_planes, scale_to_unit_range
from fissure.engine.data.resize_config import MAX_PIXELS, ResizeConfig
from fissure.engine.data.text import format_first_items

FORMATS = ("PNG", "JPEG", "BMP", "GIF", "PPM", "WEBP", "TIFF", "JPEG2000", "AVIF")
_BIT_DEPTH_LOCK = threading.Lock()


class ImageFiles(ImageDataset):
    has_file_names = True

    def __init__(self, reader: FileReader, paths: Sequence[str]) -> None:
        self._reader = reader
        self._paths = self._unfiltered_paths = paths
        self._bit_depth: int | None = None
        self.names = _deduplicate_names([path if path.isascii() else _escape_path(path) for path in paths])
        self.notes = []

    @classmethod
    def from_listing(
        cls,
        reader: FileReader,
        paths: Sequence[str],
        directories: Sequence[str],
        skipped_paths: Sequence[str],
    ) -> ImageFiles:
        skipped_summary = format_first_items(sorted(map(_escape_path, skipped_paths)))
        if not paths:
            raise InputError(
                "it contains no images" + (f", only {skipped_summary}" if skipped_summary else "")
            )
        # Some file systems store names in NFD, which must not affect the sort order.
        images = cls(reader, sorted(sorted(paths), key=lambda path: normalize("NFC", path)))
        images.directories = [_escape_path(directory) for directory in directories]
        if skipped_summary:
            images.notes.append(f"Not read as images: {skipped_summary}.")
        return images

    @classmethod
    def from_paths(cls, paths: Sequence[str | Path]) -> ImageFiles:
        if not 0 < len(paths) <= MAX_IMAGES:
            raise InputError(f"there are {len(paths):,} paths, but expected from 1 to {MAX_IMAGES:,}")
        absolute_paths = [Path(os.path.abspath(path)) for path in paths]  # noqa: PTH100  (links keep their names)
        root = Path(os.path.commonpath(list({path.parent for path in absolute_paths})))
        return cls(
            DirectoryReader(root), ["/".join(path.parts[len(root.parts) :]) for path in absolute_paths]
        )

    def fetch(self, index: int) -> EncodedImage:
        content = self._read_content(index)
        bit_depth = self._get_bit_depth() if may_be_16_bit(content) else FULL_BIT_DEPTH
        decode = partial(_decode_pixels, self.names[index], content, bit_depth)
        return EncodedImage(content, decode, b"" if bit_depth == FULL_BIT_DEPTH else bytes([bit_depth]))

    def select_subset(self, indices: Sequence[int]) -> ImageFiles:
        """Return the images at `indices`, with unchanged names, digests and pixels."""
        subset = copy.copy(self)
        subset._paths = [self._paths[index] for index in indices]
        subset.names = [self.names[index] for index in indices]
        subset.notes = list(self.notes)
        return subset

    def _get_bit_depth(self) -> int:
        """Return one bit depth for the dataset: per-image scaling would brighten dark images."""
        with _BIT_DEPTH_LOCK:
            if self._bit_depth is None:
                self._bit_depth = infer_bit_depth(self._read_16_bit_maxima())
                if self._bit_depth != FULL_BIT_DEPTH:
                    self.notes.append(
                        f"The 16-bit files contain {self._bit_depth}-bit values, "
                        f"so they are divided by {2**self._bit_depth - 1:,}."
                    )
            return self._bit_depth

    def _read_16_bit_maxima(self) -> Iterator[int]:
        paths = self._unfiltered_paths
        for path in paths[:: math.ceil(len(paths) / BIT_DEPTH_SAMPLE_SIZE)]:
            with suppress(UnreadableImageError):
                content = self._read_file(path, path)
                values = (
                    _get_16_bit_values(_open_pil_image(content), content) if may_be_16_bit(content) else None
                )
                yield 0 if values is None else int(values.max())

    def get_native_shape(self, start: int = 0) -> Shape:
        for index in chain(range(start, len(self)), range(start)):
            with suppress(UnreadableImageError):
                image = _open_pil_image(self._read_content(index))
                is_grey = image.mode != "P" and Image.getmodebase(image.mode) == "L"
                return 1 if is_grey else 3, image.height, image.width
        raise InputError(f"None of the images can be read: {format_first_items(self.names)}.")

    def _read_content(self, index: int) -> bytes:
        return self._read_file(self._paths[index], self.names[index])

    def _read_file(self, path: str, name: str) -> bytes:
        with _wrap_image_errors(name):
            return self._reader.read_file(path)


@contextmanager
def _wrap_image_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, UnreadableImageError) as error:
        raise UnreadableImageError(
            f"Cannot read {name}: {getattr(error, 'strerror', None) or error}."
        ) from error


def _decode_pixels(name: str, content: bytes, bit_depth: int, resize_config: ResizeConfig) -> Floats:
    with _wrap_image_errors(name):
        image = _open_pil_image(content)
        # Pillow keeps the high byte of a colour value, which suffices at FULL_BIT_DEPTH.
        needs_16_bits = _is_16_bit_grey(image) or bit_depth != FULL_BIT_DEPTH
        if needs_16_bits and (values := _get_16_bit_values(image, content)) is not None:
            return convert_planes(scale_to_unit(values, bit_depth), resize_config)
        if image.mode in ("I", "F"):  # Pillow's conversion would clip these modes to 255
            return convert_planes(scale_to_unit_range(np.asarray(image)[None]), resize_config)
        return convert_pil_image(image, resize_config)


def _is_16_bit_grey(image: Image.Image) -> bool:
    return image.mode.startswith("I;16") or (image.format == "PPM" and image.mode == "I")


def _get_16_bit_values(image: Image.Image, content: bytes) -> NDArray[np.uint16] | None:
    """Return CHW values without alpha, or None if not 16-bit. `image` is the decoded `content`."""
    if _is_16_bit_grey(image):
        return np.asarray(image).astype(np.uint16)[None]
    if not is_16_bit_colour_png(content):
        return None
    values = np.array(image, np.uint16) << 8 | np.asarray(_open_pil_image(content, low_bytes=True))
    return np.asarray(values.transpose(2, 0, 1)[:3], np.uint16)


def _open_pil_image(content: bytes, low_bytes: bool = False) -> Image.Image:
    """`low_bytes` reads a 16-bit colour PNG as little-endian, so that Pillow keeps each value's low byte."""
    try:
        image = Image.open(io.BytesIO(content), formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise ValueError(f"at {image.width}x{image.height} it exceeds the limit of {MAX_PIXELS:,} pixels")
        if low_bytes:
            image.tile = [tile._replace(args=f"{image.mode};16L") for tile in image.tile]
        ImageOps.exif_transpose(image, in_place=True)
    except UnidentifiedImageError as error:
        raise UnreadableImageError(
            f"it is corrupt, or in none of the formats {', '.join(FORMATS)}"
        ) from error
    except Exception as error:  # Pillow's decoders raise many exception types on corrupt files.
        raise UnreadableImageError(str(error).rstrip(".")) from error
    image.info.pop("transparency", None)
    return image.convert("RGB") if image.mode == "LAB" else image


def _escape_path(path: str) -> str:
    """Backslash-escape the bytes of `path` that are not valid UTF-8."""
    return os.fsencode(path).decode(errors="backslashreplace")


def _deduplicate_names(names: list[str]) -> list[str]:
    existing_names = set(names)
    if len(existing_names) < len(names):
        occurrences: Counter[str] = Counter()
        for index, name in enumerate(names):
            occurrences[name] += 1
            if occurrences[name] > 1:
                while f"{name}#{occurrences[name]}" in existing_names:
                    occurrences[name] += 1
                names[index] = f"{name}#{occurrences[name]}"
    return names
