"""Data augmentation, sampled independently for each image."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import grid_sample, pad

from fissure.engine.core.errors import InputError

MIN_CROP = 32
_ZOOM_RANGE = 0.6, 1.15
_MAX_ASPECT_RATIO = 1.25


@dataclass(frozen=True)
class Augmentation:
    flip: bool = False
    """Flip each image horizontally with probability 0.5."""
    shift: int = 0
    """Translate each image by up to this many pixels along each axis."""
    crop: int | None = None
    """Side of a random square crop. It reduces the cost of a step for a fully convolutional network."""
    zoom: bool = False
    """Resize a random window, with a side of 0.6 to 1.15 times the image's and a random aspect ratio."""
    brightness: float = 0.0
    """Multiply each image by a factor from `1 - brightness` to `1 + brightness`."""

    def __post_init__(self) -> None:
        if not 0 <= self.brightness < 1:
            raise InputError(f"--brightness is {self.brightness}. It must be in [0, 1).")

    def __call__(self, pixels: Tensor) -> Tensor:
        height, width = pixels.shape[2:]
        if not 0 <= self.shift < min(height, width):
            raise InputError(f"--shift is {self.shift}. It must be from 0 to {min(height, width) - 1}.")
        if self.crop is not None and not MIN_CROP <= self.crop <= min(height, width):
            raise InputError(
                f"--crop is {self.crop}. It must be {MIN_CROP} or more, and fit in {height}x{width}."
            )
        if self.zoom:
            pixels = zoom_randomly(pixels, *_ZOOM_RANGE, _MAX_ASPECT_RATIO)
        if self.brightness:
            factors = torch.empty_like(pixels[:, :1, :1, :1]).uniform_(-self.brightness, self.brightness) + 1
            pixels = (pixels * factors).clamp(0, 1)
        if self.flip:
            pixels = torch.where(torch.rand_like(pixels[:, :1, :1, :1]) < 0.5, pixels.flip(3), pixels)
        if self.shift or self.crop:
            pixels = _crop_randomly(pad(pixels, [self.shift] * 4), self.crop or height, self.crop or width)
        return pixels


NO_AUGMENTATION = Augmentation()


def zoom_randomly(pixels: Tensor, min_side: float, max_side: float, max_aspect_ratio: float = 1.0) -> Tensor:
    """Resize a random window of each image to the image's size. Sides are fractions of the image size.

    A window that exceeds the image is filled by reflection.
    """
    image_count, _, height, width = pixels.shape
    side_fraction = pixels.new_empty(image_count, 1, 1).uniform_(min_side, max_side)
    aspect_factor = max_aspect_ratio ** torch.empty_like(side_fraction).uniform_(-0.5, 0.5)

    def sample_coordinates(length: int, extent: Tensor) -> Tensor:
        pixel_centres = (2 * torch.arange(length, device=pixels.device) + 1) / length - 1
        return extent * pixel_centres + (1 - extent) * torch.empty_like(extent).uniform_(-1, 1)

    # affine_grid multiplies matrices, which autocast would round to bfloat16.
    x_coordinates, y_coordinates = (
        sample_coordinates(width, side_fraction * aspect_factor),
        sample_coordinates(height, side_fraction / aspect_factor).mT,
    )
    grid = torch.stack([x_coordinates.expand(-1, height, -1), y_coordinates.expand(-1, -1, width)], dim=3)
    zoomed_pixels = grid_sample(pixels, grid, padding_mode="reflection", align_corners=False)
    return zoomed_pixels.contiguous(memory_format=torch.channels_last)


def _crop_randomly(pixels: Tensor, height: int, width: int) -> Tensor:
    top_offsets = torch.randint(pixels.shape[2] - height + 1, [len(pixels)]).tolist()
    left_offsets = torch.randint(pixels.shape[3] - width + 1, [len(pixels)]).tolist()
    windows = [
        image[:, top : top + height, left : left + width]
        for image, top, left in zip(pixels, top_offsets, left_offsets, strict=True)
    ]
    return torch.stack(windows).contiguous(memory_format=torch.channels_last)
