"""Compact encoding of a failed search's final state, so that a run with a larger `budget` can resume it.

Unlike a checkpoint, the final state is stored for every image with status `held`. To reduce its size, an
8-bit pixel array is stored as its difference from the clean image. That difference has few distinct values.
"""

import io
from collections.abc import Sequence
from compression import zstd

import numpy as np

from fissure.engine.core.arrays import Floats

MAGIC = b"fissure-state-2\n"
MAX_ARRAY_BYTES = 2**19
"""Maximum compressed size of the arrays of one search. A larger state is not stored."""
_COMPRESSION_LEVEL = 1
_RAW, _LEVEL_DIFFERENCE = b"r", b"d"


def encode_state(rows: Sequence[np.ndarray], host_state: np.ndarray, clean: Floats, layout: bytes) -> bytes:
    """Return the encoding, or empty bytes if it exceeds `MAX_ARRAY_BYTES`. `layout` identifies the arrays."""
    clean_levels, encoded_chunks = _to_levels(clean), list[bytes]()
    for row in rows:
        if row.size == clean.size and row.dtype == np.float32:
            levels = _to_levels(row).reshape(clean.shape)
            if _to_pixels(levels).tobytes() == row.tobytes():
                encoded_chunks += _LEVEL_DIFFERENCE, (levels - clean_levels).tobytes()
                continue
        encoded_chunks += _RAW, row.tobytes()
    # Uses zstd, since zlib compression would be slower than a short search on a small model.
    if len(content := zstd.compress(b"".join(encoded_chunks), _COMPRESSION_LEVEL)) > MAX_ARRAY_BYTES:
        return b""
    np.save(stream := io.BytesIO(), host_state)
    return MAGIC + layout + content + zstd.compress(stream.getvalue(), _COMPRESSION_LEVEL)


def decode_state(
    content: bytes, row_templates: Sequence[np.ndarray], clean: Floats, layout: bytes
) -> tuple[list[np.ndarray], np.ndarray] | None:
    """Return the rows and the host state, or None if `content` is corrupt or has another `layout`."""
    if not content.startswith(MAGIC + layout):
        return None
    try:
        stream = io.BytesIO(zstd.decompress(content[len(MAGIC + layout) :]))
    except zstd.ZstdError:
        return None
    rows: list[np.ndarray] = []
    for template in row_templates:
        if stream.read(1) == _RAW:
            row = np.frombuffer(bytearray(stream.read(template.nbytes)), template.dtype)
        else:
            row = _to_pixels(np.frombuffer(stream.read(clean.size), np.uint8) + _to_levels(clean).ravel())
        rows.append(row.reshape(template.shape))
    return rows, np.load(stream)


def _to_levels(pixels: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore", over="ignore"):  # the caller detects non-pixel values
        levels: np.ndarray = (pixels * np.float32(255) + np.float32(0.5)).astype(np.uint8)
    return levels


def _to_pixels(levels: np.ndarray) -> Floats:
    pixels: Floats = levels / np.float32(255)
    return pixels
