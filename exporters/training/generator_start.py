"""Initialising a TREMBA generator from another prior: a generator's weights, or textures."""

import hashlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

import onnx
import torch
from onnx.numpy_helper import to_array
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from fissure.engine.core.arrays import Shape
from fissure.engine.core.errors import InputError
from fissure.engine.core.prior_files import read_prior_kind
from fissure.engine.generator import Generator
from fissure.engine.textures import Textures, tile_texture
from fissure.models.generators import TrembaGenerator

_TEXTURE_LOSS_WEIGHT = 10
"""Matches the scale of the hinge loss, so that Adam's moment estimates stay valid when the loss switches."""
_TEXTURE_COUNT = 4
_MAX_PATCH_SIDE = 24
_MAX_PHASES = 48
"""Maximum offsets per tile axis. It bounds the memory used by the patches of a large tile."""


def initialise_generator(
    network: TrembaGenerator, start_path: Path, shape: Shape, device: torch.device
) -> tuple[str, Callable[[Tensor], Tensor] | None]:
    """Load a generator's weights, or build a texture loss. Return the hash of `start_path` and that loss."""
    kind, texture_loss = read_prior_kind(start_path), None
    if kind == "textures":
        patches = _extract_texture_patches(Textures.load(start_path, shape), shape)
        texture_loss = partial(_compute_texture_loss, patches.to(device))
    elif kind == "tremba":
        generator = Generator.load(start_path)
        _load_initialisers(network.encoder, generator.encoder, start_path)
        _load_initialisers(network.decoder, generator.decoder, start_path)
    else:
        raise InputError(
            f"--start {start_path} is a prior of kind {kind!r}. It must be 'tremba' or 'textures'."
        )
    return hashlib.sha256(start_path.read_bytes()).hexdigest()[:16], texture_loss


def _load_initialisers(module: nn.Module, graph: bytes, start_path: Path) -> None:
    """Copy weights by their torch names, which the exporter keeps unless it merges equal tensors."""
    stored_weights = {
        initialiser.name: to_array(initialiser)
        for initialiser in onnx.load_model_from_string(graph).graph.initializer
    }
    state = {name: tensor for name, tensor in module.state_dict().items() if tensor.is_floating_point()}
    if "embedding.weight" in stored_weights and "embedding.weight" not in state:
        raise InputError(f"--start {start_path} is class-conditional, so --target must name several classes.")
    for name, tensor in state.items():
        stored_shape = stored_weights[name].shape if name in stored_weights else None
        if stored_shape != tensor.shape:
            raise InputError(
                f"--start {start_path} does not match this network: the shape of {name} is {stored_shape}, "
                f"not {tuple(tensor.shape)}. Use the same --width, --size and channel count as that file."
            )
        tensor.copy_(torch.tensor(stored_weights[name]))


def _extract_texture_patches(textures: Textures, shape: Shape) -> Tensor:
    """Return the top-ranked textures at each phase, as [patch, channel, row, column]."""
    side = min(_MAX_PATCH_SIDE, min(shape[1:]) // 2)
    patches = []
    for tile in textures.convert_channels(shape[0])[:_TEXTURE_COUNT]:
        height, width = (min(period, _MAX_PHASES) + side - 1 for period in tile.shape[1:])
        image = torch.tensor(tile_texture(tile, (shape[0], height, width)), dtype=torch.float32)
        patches.append(_extract_patches(image[None], side, stride=1))
    return torch.cat(patches)


def _extract_patches(images: Tensor, side: int, stride: int) -> Tensor:
    return images.unfold(2, side, stride).unfold(3, side, stride).permute(0, 2, 3, 1, 4, 5).flatten(0, 2)


def _compute_texture_loss(texture_patches: Tensor, output: Tensor) -> Tensor:
    """The mean squared distance from each patch of `output` to the nearest of `texture_patches`.

    A convolutional network has no absolute position, so it cannot reproduce a tiling at a fixed phase.
    """
    side = texture_patches.shape[2]
    patches = _extract_patches(output, side, stride=side // 2)
    # All texture patches have equal L2 norm, so the nearest has the largest dot product.
    nearest_indices = (patches.detach().flatten(1) @ texture_patches.flatten(1).T).argmax(1)
    return _TEXTURE_LOSS_WEIGHT * mse_loss(patches, texture_patches[nearest_indices])
