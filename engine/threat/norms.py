"""The L-infinity and L2 norms: the distance between two images, and the valid values of eps."""

import math

import numpy as np

from fissure.engine.core.arrays import Floats
from fissure.engine.core.errors import InputError

LINF, L2 = "linf", "l2"
GREY_LEVEL = 1 / 255
_ROUNDING_TOLERANCE = 2e-7  # rounding error of float32 pixels near 1


def round_eps(eps: float, is_eight_bit: bool) -> float:
    """Round `eps` down to a multiple of 1/255 if `is_eight_bit`, since 8-bit pixels are integers."""
    if not is_eight_bit:
        return eps
    grey_levels = math.floor(eps * 255 + 1e-4)  # 0.0313725 must round to 8/255
    if eps > 0 and grey_levels == 0:
        raise InputError(
            f"--eps {eps:g} is under one grey level (1/255). Increase it, or use --pixels float."
        )
    return grey_levels / 255


def to_eight_bit(images: Floats) -> Floats:
    rounded_images: Floats = np.rint(images * np.float32(255)) / np.float32(255)
    return rounded_images


def compute_distance(image: Floats, clean: Floats, norm: str = LINF) -> float:
    """Return the distance in `norm`, or infinity if `image` has a value outside [0, 1]."""
    if not (image.min() >= 0 and image.max() <= 1):
        return np.inf
    if norm == L2:
        return math.sqrt(np.square(image.astype(np.float64) - clean).sum())
    return float(np.abs(image - clean).max())


def is_same_distance(linf: float, recorded_linf: float | None) -> bool:
    return recorded_linf is not None and abs(linf - recorded_linf) <= 1e-6


def is_within_eps(linf: float, eps: float) -> bool:
    return linf <= eps + _ROUNDING_TOLERANCE
