"""Effective bit depth of 16-bit image files. Sensors and DICOM converters often use only 12 or 14 bits."""

import re
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from fissure.engine.core.arrays import Floats
from fissure.engine.core.errors import UnreadableImageError

FULL_BIT_DEPTH = 16
BIT_DEPTH_SAMPLE_SIZE = 64
_REDUCED_BIT_DEPTHS = (8, 10, 12, 14)
# Bytes 24 and 25 of a PNG are its bit depth and colour type.
_16_BIT_COLOUR_PNG = re.compile(rb"\x89PNG.{20}\x10[\x02\x06]", re.DOTALL)
_16_BIT_FORMATS = re.compile(rb"\x89PNG.{20}\x10|II[*+]|MM\0[*+]|P[25]|....jP  |\xff\x4f\xff\x51", re.DOTALL)


def may_be_16_bit(content: bytes) -> bool:
    """True for a 16-bit PNG, and for any TIFF, PGM or JPEG 2000 file."""
    return _16_BIT_FORMATS.match(content) is not None


def is_16_bit_colour_png(content: bytes) -> bool:
    return _16_BIT_COLOUR_PNG.match(content) is not None


def infer_bit_depth(maxima: Iterable[int]) -> int:
    """Return the smallest standard bit depth that represents all `maxima`, which is consumed lazily."""
    bit_count = 0
    for maximum in maxima:
        bit_count = max(bit_count, maximum.bit_length())
        if bit_count > _REDUCED_BIT_DEPTHS[-1]:
            break
    return next((depth for depth in _REDUCED_BIT_DEPTHS if 0 < bit_count <= depth), FULL_BIT_DEPTH)


def scale_to_unit(values: NDArray[np.uint16], bit_depth: int) -> Floats:
    if values.max() >= 2**bit_depth:
        raise UnreadableImageError(
            f"it has the value {values.max():,}, but the other sampled files contain {bit_depth}-bit "
            "values. Scale all the files to the full 16-bit range"
        )
    return np.asarray(values / np.float32(2**bit_depth - 1), np.float32)
