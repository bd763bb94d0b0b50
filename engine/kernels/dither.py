"""Dithering of perturbations whose radius is not a multiple of 1/255."""

import numpy as np

from fissure.engine.core.arrays import Floats, Shape
from fissure.engine.kernels.buffers import SlotBuffers, quantise_pixel
from fissure.engine.kernels.registry import device_function


def create_dither(shape: Shape) -> Floats:
    """Return a fixed offset per pixel in (0, 1), which leaves a radius of a multiple of 1/255 unchanged."""
    return np.random.default_rng(0).uniform(0.01, 0.99, shape).astype(np.float32)


@device_function
def perturb_pixel(
    buffers: SlotBuffers, clean: np.float32, is_positive: bool, radius: np.float32, dither: np.float32
) -> np.float32:
    """Return `clean` ± `radius`. With 8-bit pixels, `dither` determines whether `radius` is rounded up."""
    magnitude = radius
    if buffers.eight_bit:
        magnitude = np.float32(np.int32(radius * np.float32(255) + dither)) * np.float32(1 / 255)
    return quantise_pixel(buffers, clean + magnitude if is_positive else clean - magnitude)
