"""Encoding of a run's saved images: PNG for 8-bit pixels, and .npy for float pixels."""

import io
import math
import zlib
from pathlib import Path

import numpy as np
from PIL import Image

from fissure.engine.core.arrays import Floats, Shape
from fissure.engine.core.errors import UnreadableImageError, get_first_line
from fissure.engine.data.resize_config import MAX_PIXELS


def get_suffix(eight_bit: bool) -> str:
    return ".png" if eight_bit else ".npy"


def to_pil_image(image: Floats) -> Image.Image:
    pixels = np.rint(image.clip(0, 1) * 255).astype(np.uint8).transpose(1, 2, 0)
    return Image.fromarray(pixels[..., 0] if len(image) == 1 else pixels)


def encode_png(image: Image.Image) -> bytes:
    stream = io.BytesIO()
    # Adversarial noise has few repeated sequences, so LZ77 matching is slower than RLE and compresses worse.
    image.save(stream, "PNG", compress_level=1, compress_type=zlib.Z_RLE)
    return stream.getvalue()


def encode_image(image: Floats, eight_bit: bool) -> bytes:
    if eight_bit:
        return encode_png(to_pil_image(image))
    stream = io.BytesIO()
    np.save(stream, image)
    return stream.getvalue()


def decode_image(content: bytes, shape: Shape | None) -> Floats:
    """Decode a PNG. It must have `shape`, unless that is None."""
    with Image.open(io.BytesIO(content), formats=["PNG"]) as pil_image:
        actual_shape = {"L": 1, "RGB": 3}.get(pil_image.mode), pil_image.height, pil_image.width
        if actual_shape[0] is None or actual_shape != tuple(shape or actual_shape):
            raise ValueError(f"it has mode {pil_image.mode} and size {pil_image.height}x{pil_image.width}")
        pixels = np.asarray(pil_image).reshape(*actual_shape[1:], -1).transpose(2, 0, 1)
    return np.asarray(pixels / np.float32(255))


def read_image(directory: Path, file: str | None, shape: Shape | None) -> Floats:
    """Read `file`, which must resolve inside `directory`: a run directory is untrusted input."""
    try:
        path = (directory / (file or "")).resolve()
        if not (path.is_relative_to(directory.resolve()) and path.is_file()):
            raise ValueError("the run directory contains no such file")
        if path.stat().st_size > 8 * math.prod(shape or (3, MAX_PIXELS)) + 2**20:
            raise ValueError("it exceeds the size limit for the image shape")
        if path.suffix == ".png":
            return decode_image(path.read_bytes(), shape)
        image = np.load(path, mmap_mode="r")
        if (image.shape, image.dtype) != (tuple(shape or image.shape), np.float32):
            raise ValueError(f"it is {image.dtype} of shape {image.shape}")
        return np.array(image)
    except Exception as error:  # the decoders' errors share no base class
        raise UnreadableImageError(f"Cannot read {file}: {get_first_line(error)}.") from error
