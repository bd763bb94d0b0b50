"""Host functions that build the sign patterns which the window kernels paste."""

import itertools

import numpy as np

from fissure.engine.device.cpu import Device
from fissure.engine.kernels.windows import Patterns
from fissure.engine.textures import Tile, stack_tiles


def upload_patterns(device: Device, tiles: list[Tile]) -> Patterns:
    signs, sizes = stack_tiles(tiles)
    return Patterns(device.upload(signs), device.upload(sizes))


def create_flip_tiles(channel_count: int) -> list[Tile]:
    """Return all uniform colour tiles in base-3 order. A sign of 0 leaves its channel unchanged."""
    colours = np.array(list(itertools.product((-1, 0, 1), repeat=channel_count)), np.int8)
    return list(colours.reshape(-1, channel_count, 1, 1))
