"""Resizing and cropping of an image to the model's input size."""

import math
from dataclasses import dataclass

from PIL import Image

from fissure.engine.core.arrays import Shape
from fissure.engine.core.errors import UnreadableImageError

MAX_PIXELS = 80_000_000


@dataclass(frozen=True)
class ResizeConfig:
    shape: Shape
    resize: str = "crop"
    """`crop` scales until the image covers `shape / crop_fraction`; `stretch` scales each axis to it."""
    crop_fraction: float = 1.0
    """Above 1, the scaled image is smaller than `shape` and is padded with black."""
    interpolation: str = "bilinear"

    def apply(self, image: Image.Image) -> Image.Image:
        """Scale and crop the centre, rounding as timm and torchvision do."""
        _, height, width = self.shape
        if image.size == (width, height):
            return image
        scaled_width, scaled_height = self._compute_scaled_size(*image.size)
        if scaled_width * scaled_height > MAX_PIXELS:
            raise UnreadableImageError(
                f"scaled to {scaled_width}x{scaled_height}, it exceeds the limit of {MAX_PIXELS:,} pixels"
            )
        left, top = _get_crop_offset(scaled_width, width), _get_crop_offset(scaled_height, height)
        scaled_image = image.resize(
            (scaled_width, scaled_height), Image.Resampling[self.interpolation.upper()]
        )
        return scaled_image.crop((left, top, left + width, top + height))

    def map_pixel_indices(self, width: int, height: int) -> tuple[list[int], list[int]]:
        """Return the index of each column and row after `apply`. Cropped ones are out of range."""
        _, output_height, output_width = self.shape
        size, output_size = (width, height), (output_width, output_height)
        scaled_size = size if size == output_size else self._compute_scaled_size(*size)
        columns, rows = (
            [
                (2 * index + 1) * scaled_side // (2 * side) - _get_crop_offset(scaled_side, output_side)
                for index in range(side)
            ]
            for side, scaled_side, output_side in zip(size, scaled_size, output_size, strict=True)
        )
        return columns, rows

    def _compute_scaled_size(self, width: int, height: int) -> tuple[int, int]:
        scaled_height, scaled_width = (
            max(math.floor(side / self.crop_fraction), 1) for side in self.shape[1:]
        )
        if self.resize == "stretch":
            return scaled_width, scaled_height
        if scaled_width == scaled_height:
            shorter_side = min(width, height)
            return scaled_width * width // shorter_side, scaled_height * height // shorter_side
        ratio = min(width / scaled_width, height / scaled_height)
        return round(width / ratio), round(height / ratio)


def _get_crop_offset(scaled_size: int, crop_size: int) -> int:
    """The offset is negative for padding, which torchvision rounds differently."""
    return (
        round((scaled_size - crop_size) / 2)
        if scaled_size >= crop_size
        else -((crop_size - scaled_size) // 2)
    )


def compute_crop_fraction(crop_size: int, scaled_size: int) -> float:
    """Solve `floor(crop_size / fraction) == scaled_size`. Plain division can be off by one."""
    fraction = crop_size / scaled_size
    return fraction if math.floor(crop_size / fraction) == scaled_size else math.nextafter(fraction, 0)
