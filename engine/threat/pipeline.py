"""The steps between an image file and the model, and the step at which the perturbation is added.

An attack always searches at the model's input size. With `--perturb source`, each candidate's perturbation is
upsampled to the file's size and added to its pixels, and the model receives that image after the pipeline.
"""

import io
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fissure.engine.core.arrays import Floats, Shape
from fissure.engine.core.errors import InputError, UnreadableImageError
from fissure.engine.data import image_codec
from fissure.engine.data.dataset import EncodedImage
from fissure.engine.data.pixels import convert_pil_image
from fissure.engine.data.resize_config import ResizeConfig
from fissure.engine.threat import norms

_FILTER_RADIUS = 2  # in output pixels; a bicubic resize reads this far beyond the crop
_MAX_JPEG_SIDE = 65_500

type Levels = NDArray[np.uint8]
"""8-bit pixels as [row, column, channel]."""


class SavedImage(NamedTuple):
    model_input: Floats
    linf: float
    distance: float
    """Distance from the clean image in the run's norm, at the resolution at which eps applies."""


class CleanImage:
    """A clean image that is perturbed after resizing, so that a candidate is the model's input."""

    def __init__(self, pixels: Floats, eight_bit: bool, norm: str = norms.LINF) -> None:
        self.pixels = pixels
        """The centre of the search, at the model's input size."""
        self._eight_bit, self._norm = eight_bit, norm

    @property
    def file_shape(self) -> Shape:
        channel_count, height, width = self.pixels.shape
        return channel_count, height, width

    def compute_model_input(self, candidate: Floats) -> Floats:
        return candidate

    def encode_candidate(self, candidate: Floats) -> tuple[bytes, SavedImage]:
        """Return the encoded bytes of `candidate`, and the image decoded from those bytes."""
        content = image_codec.encode_image(candidate, self._eight_bit)
        decoded_image = image_codec.decode_image(content, self.file_shape) if self._eight_bit else candidate
        return content, self._measure_image(decoded_image)

    def read_saved_image(self, directory: Path, file: str | None) -> SavedImage:
        return self._measure_image(image_codec.read_image(directory, file, self.file_shape))

    def _measure_image(self, image: Floats) -> SavedImage:
        linf = norms.compute_distance(image, self.pixels)
        is_linf = self._norm == norms.LINF
        return SavedImage(
            image, linf, linf if is_linf else norms.compute_distance(image, self.pixels, self._norm)
        )


class SourceImage(CleanImage):
    """A clean image that is perturbed at its file's size, before JPEG compression and resizing."""

    def __init__(self, levels: Levels, resize_config: ResizeConfig, jpeg_quality: int | None) -> None:
        super().__init__(convert_pil_image(_to_pil_image(levels), resize_config), eight_bit=True)
        self._levels, self._resize_config, self._jpeg_quality = levels, resize_config, jpeg_quality
        column_indices, row_indices = resize_config.map_pixel_indices(levels.shape[1], levels.shape[0])
        self._columns = _index_padded_axis(column_indices, resize_config.shape[2])
        self._row_runs = [
            (row, len(list(run)))
            for row, run in groupby(_index_padded_axis(row_indices, resize_config.shape[1]))
        ]

    @property
    def file_shape(self) -> Shape:
        height, width, channel_count = self._levels.shape
        return channel_count, height, width

    def compute_model_input(self, candidate: Floats) -> Floats:
        return self._apply_pipeline(self._upsample_candidate(candidate))

    def encode_candidate(self, candidate: Floats) -> tuple[bytes, SavedImage]:
        content = image_codec.encode_png(_to_pil_image(self._upsample_candidate(candidate)))
        return content, self._measure_image(image_codec.decode_image(content, self.file_shape))

    def _measure_image(self, image: Floats) -> SavedImage:
        levels = _to_levels(image)
        linf = int((np.maximum(levels, self._levels) - np.minimum(levels, self._levels)).max()) / 255
        return SavedImage(self._apply_pipeline(levels), linf, linf)

    def _upsample_candidate(self, candidate: Floats) -> Levels:
        """Upsample the perturbation by nearest neighbour, which keeps its L-infinity norm, and add it."""
        offsets = np.rint((candidate - self.pixels) * 255).astype(np.int16).transpose(1, 2, 0)
        offsets = np.pad(offsets, [(_FILTER_RADIUS, _FILTER_RADIUS)] * 2 + [(0, 0)], "edge")
        offsets = np.pad(offsets, [(1, 1), (1, 1), (0, 0)]).take(self._columns, axis=1)
        # Saturating addition in 8 bits: clip to the range in which the sum fits, then add modulo 256.
        lower_bounds, upper_bounds, addends = (
            values.astype(np.uint8) for values in (-offsets.clip(max=0), 255 - offsets.clip(min=0), offsets)
        )
        perturbed_levels, start_row = np.empty_like(self._levels), 0
        for row, row_count in self._row_runs:
            band = perturbed_levels[start_row : start_row + row_count]
            np.maximum(self._levels[start_row : start_row + row_count], lower_bounds[row], out=band)
            np.minimum(band, upper_bounds[row], out=band)
            band += addends[row]
            start_row += row_count
        return perturbed_levels

    def _apply_pipeline(self, levels: Levels) -> Floats:
        image = _to_pil_image(levels)
        if self._jpeg_quality is not None:
            image.save(file := io.BytesIO(), "JPEG", quality=self._jpeg_quality)
            image = Image.open(file, formats=["JPEG"])
        return convert_pil_image(image, self._resize_config)


@dataclass(frozen=True)
class InputPipeline:
    resize_config: ResizeConfig
    eight_bit: bool
    perturbs_source: bool = False
    jpeg_quality: int | None = None
    norm: str = norms.LINF

    def __post_init__(self) -> None:
        if self.perturbs_source and (channel_count := self.resize_config.shape[0]) not in (1, 3):
            raise InputError(f"--perturb source needs 1 or 3 channels, and the model takes {channel_count}.")

    def load_image(self, encoded_image: EncodedImage, resized_pixels: Floats | None = None) -> CleanImage:
        """`resized_pixels` is the result of `encoded_image.decode`, if already computed."""
        if not self.perturbs_source:
            pixels = encoded_image.decode(self.resize_config) if resized_pixels is None else resized_pixels
            return CleanImage(
                norms.to_eight_bit(pixels) if self.eight_bit else pixels, self.eight_bit, self.norm
            )
        levels = _decode_source(encoded_image, self.resize_config)
        if self.jpeg_quality is not None and max(levels.shape) > _MAX_JPEG_SIDE:
            raise UnreadableImageError(
                f"--jpeg-quality needs sides of at most {_MAX_JPEG_SIDE:,} pixels, got {max(levels.shape):,}."
            )
        return SourceImage(levels, self.resize_config, self.jpeg_quality)


@dataclass(frozen=True)
class _RecordingResizeConfig(ResizeConfig):
    """Records what a decoder resizes: an 8-bit image, or one float image per channel."""

    inputs: list[Image.Image] = field(default_factory=list)

    def apply(self, image: Image.Image) -> Image.Image:
        self.inputs.append(image)
        return Image.new(image.mode, (self.shape[2], self.shape[1]))


def _decode_source(encoded_image: EncodedImage, resize_config: ResizeConfig) -> Levels:
    """Decode `encoded_image` at its original size, with EXIF orientation and the model's channels."""
    recorder = _RecordingResizeConfig(resize_config.shape)
    pixels = encoded_image.decode(recorder)
    if not recorder.inputs:  # no resize: the image is an array that already has the model's input shape
        return _to_levels(pixels)
    if recorder.inputs[0].mode != "F":
        return np.atleast_3d(np.asarray(recorder.inputs[0]))
    planes = np.stack([np.asarray(plane) for plane in recorder.inputs])
    return _to_levels(planes.repeat(len(pixels) // len(planes), axis=0))


def _index_padded_axis(indices: list[int], side: int) -> list[int]:
    """Convert indices of an axis of length `side` to those of the padded perturbation, whose border is 0."""
    padding = _FILTER_RADIUS + 1
    return [min(max(index + padding, 0), side + 2 * padding - 1) for index in indices]


def _to_levels(image: Floats) -> Levels:
    levels: NDArray[Any] = np.empty((*image.shape[1:], len(image)), np.uint8)
    for channel, plane in enumerate(image):  # one plane at a time, to limit the float temporaries
        levels[..., channel] = np.rint(plane.clip(0, 1) * 255)
    return levels


def _to_pil_image(levels: Levels) -> Image.Image:
    return Image.fromarray(levels[..., 0] if levels.shape[2] == 1 else levels)
