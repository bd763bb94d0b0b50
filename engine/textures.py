"""Mosaic's prior: small sign tiles that are adversarial for many images when tiled over them."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fissure.engine.core.arrays import Shape
from fissure.engine.core.prior_files import get_shipped_prior_path, open_prior, write_prior

MAX_TEXTURES = 1024
MAX_SIDE = 256
SMALL_SIDE = 64
"""Maximum shorter side, in pixels, for which `is_small_image` is true."""
_MAX_BYTES = MAX_TEXTURES * 3 * MAX_SIDE**2 + 2**20

Tile = NDArray[np.int8]
"""Signs, as [channel, row, column]."""


@dataclass(frozen=True)
class Textures:
    tiles: list[Tile]
    """In greedy set-cover order: each is adversarial for the most images that earlier tiles do not cover."""
    provenance: dict[str, Any]

    @property
    def sha256(self) -> str:
        return hashlib.sha256(b"".join(array.tobytes() for array in stack_tiles(self.tiles))).hexdigest()

    def convert_channels(self, channel_count: int) -> list[Tile]:
        """Replicate a greyscale tile across the channels, or reduce a colour tile to its majority sign."""
        grey_tiles = (
            np.where(tile.sum(axis=0, keepdims=True) < 0, -1, 1).astype(np.int8) for tile in self.tiles
        )
        return (
            self.tiles
            if len(self.tiles[0]) == channel_count
            else [grey_tile.repeat(channel_count, 0) for grey_tile in grey_tiles]
        )

    def save(self, path: Path) -> None:
        signs, sizes = stack_tiles(self.tiles)
        write_prior(path, {"kind": "textures", "provenance": self.provenance}, signs=signs, sizes=sizes)

    @classmethod
    def load(cls, path: Path | None, shape: Shape) -> Textures:
        """Load a file written by `fissure prepare textures`, or by default the shipped set for `shape`."""
        dataset_name = "imagenet" if not is_small_image(shape) else "mnist" if shape[0] == 1 else "cifar10"
        source = path or get_shipped_prior_path(f"textures-{dataset_name}")
        error_prefix, hint = (
            f"Cannot read the textures {source}",
            "Give a file from `fissure prepare textures`.",
        )
        with open_prior(source, ["textures"], _MAX_BYTES, error_prefix, hint) as (header, arrays):
            signs, sizes = arrays["signs"], arrays["sizes"]
            if signs.ndim != 4 or not 0 < len(signs) <= MAX_TEXTURES or sizes.shape != (len(signs), 2):
                raise ValueError(f"its signs {signs.shape} and sizes {sizes.shape} have invalid shapes")
            tiles = [tile[:, :height, :width] for tile, (height, width) in zip(signs, sizes, strict=True)]
            if not all(tile.size and np.isin(tile, (-1, 1)).all() for tile in tiles):
                raise ValueError("its tiles are empty or contain values other than -1 and 1")
            return cls([tile.astype(np.int8) for tile in tiles], header["provenance"])


def is_small_image(shape: Shape) -> bool:
    return min(shape[1:]) <= SMALL_SIDE


def tile_texture(tile: Tile, shape: Shape) -> Tile:
    row_indices, column_indices = (
        np.arange(size) % period for size, period in zip(shape[1:], tile.shape[1:], strict=True)
    )
    return tile[:, row_indices[:, None], column_indices]


def stack_tiles(tiles: list[Tile]) -> tuple[NDArray[np.int8], NDArray[np.int32]]:
    """Return the tiles zero-padded into one array, and the height and width of each."""
    sizes = np.array([tile.shape[1:] for tile in tiles], np.int32)
    signs = np.zeros((len(tiles), len(tiles[0]), *sizes.max(axis=0)), np.int8)
    for padded_tile, tile in zip(signs, tiles, strict=True):
        padded_tile[:, : tile.shape[1], : tile.shape[2]] = tile
    return signs, sizes
