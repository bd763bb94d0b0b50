"""Mosaic's prior: tiles optimised on surrogates by evolutionary search.

Gradient descent from random noise converges to local optima whose success rates differ by a large factor.
Many candidates are therefore trained for a few steps, most from a mutation of a top-ranked tile.
"""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, interpolate

from fissure.engine.core.errors import InputError
from fissure.engine.model_setup import Setup
from fissure.engine.textures import MAX_SIDE, MAX_TEXTURES, SMALL_SIDE, Textures
from fissure.exporters.graph.error_handling import wrap_errors
from fissure.exporters.training.augmentation import Augmentation
from fissure.exporters.training.dataset import TrainingData, TrainingSet
from fissure.exporters.training.loop import (
    Checkpoint,
    check_seed,
    check_writable,
    choose_device,
    move_to_device,
    open_progress_bar,
    seed_step,
)
from fissure.exporters.training.surrogates import Surrogate, compute_margin, load_surrogate

_LEARNING_RATE = 0.2
_RANDOM_RESTART_PROBABILITY = 0.3  # applies when the parent list is non-empty
_PARENT_COUNT = 10
_SCALE_JITTER = 0.15  # maximum log scale factor of a tile in training
_MUTATION_SCALE = 0.4  # maximum log scale factor of a parent's sides
_RANKING_EPS_FACTOR = 0.6  # a reduced eps simulates images with larger margins


@dataclass(frozen=True)
class Breeding:
    count: int = 32
    """Number of textures to keep."""
    drafts: int = 128
    steps: int = 60
    """Optimisation steps per candidate tile."""
    batch_size: int = 4
    judged: int = 32
    """Number of images on which each candidate tile is ranked."""
    eps: float = 8 / 255
    crop: int | None = None
    bf16: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        check_seed(self.seed)
        if not 1 <= self.count <= MAX_TEXTURES or self.drafts < 1:
            raise InputError(
                f"--count must be from 1 to {MAX_TEXTURES}, and --drafts above 0, "
                f"got --count {self.count} and --drafts {self.drafts}."
            )
        if not 0 < self.eps < 1 or min(self.steps, self.batch_size, self.judged) < 1:
            raise InputError(
                "--eps must be between 0 and 1, and --steps, --batch-size and --judged above 0, "
                f"got --eps {self.eps:g}, --steps {self.steps}, --batch-size {self.batch_size} "
                f"and --judged {self.judged}."
            )


class _Population(nn.Module):
    """The candidate tiles, and each one's margins per surrogate and ranking image."""

    def __init__(self) -> None:
        super().__init__()
        self.tiles: list[Tensor] = []
        self.margins: list[Tensor] = []

    def get_extra_state(self) -> tuple[list[Tensor], list[Tensor]]:
        return self.tiles, self.margins

    def set_extra_state(self, state: tuple[list[Tensor], list[Tensor]]) -> None:
        self.tiles, self.margins = state

    def select_top_tiles(self, tile_count: int) -> list[Tensor]:
        return [self.tiles[index] for index in sort_by_coverage(torch.stack(self.margins))[:tile_count]]


def sort_by_coverage(margins: Tensor) -> list[int]:
    """Order the rows by greedy coverage of the columns. The coverage is reset when no row improves it."""
    failure_probabilities = torch.sigmoid(margins)
    order: list[int] = []
    residual = torch.ones(failure_probabilities.shape[1])
    while len(order) < len(failure_probabilities):
        residual_sums = torch.minimum(failure_probabilities, residual).sum(1)
        residual_sums[order] = math.inf
        order.append(int(residual_sums.argmin()))
        has_improved = residual_sums.min() < 0.99 * residual.sum()
        residual = (
            torch.minimum(failure_probabilities[order[-1]], residual)
            if has_improved
            else torch.ones_like(residual)
        )
    return order


def prepare_textures(
    sources: Sequence[str | nn.Module],
    data: TrainingData,
    out: str | Path,
    breeding: Breeding = Breeding(),
    *,
    start: str | Path | None = None,
    setup: Setup = Setup(),
    device: str = "auto",
) -> Textures:
    """Optimise tiles at the first surrogate's input size, without labels, and write the top-ranked ones.

    The textures in the file `start` are the initial parents, and are ranked with the new candidates.
    """
    out = Path(out)
    check_writable(out)
    if not sources:
        raise InputError("At least one --surrogate is required.")
    surrogates = [load_surrogate(source, setup) for source in sources]
    first_model = surrogates[0].model
    images = TrainingSet(data, first_model.shape, first_model.setup, None, breeding.seed)
    settings = {
        "surrogates": [surrogate.provenance for surrogate in surrogates],
        **asdict(breeding),
        **images.provenance,
    }
    initial_tiles = []
    if start:
        start_textures = Textures.load(Path(start), first_model.shape)
        initial_tiles = [
            torch.tensor(tile).float() for tile in start_textures.convert_channels(first_model.shape[0])
        ]
        settings["start"] = start_textures.provenance | {"sha256": start_textures.sha256}
    if breeding.count > (max_count := breeding.drafts + len(initial_tiles)):
        raise InputError(
            f"--count must be at most {max_count}, which is --drafts plus the number of textures "
            f"in --start, got {breeding.count}."
        )
    checkpoint, population = Checkpoint.from_output_path(out, settings), _Population()
    completed_count = checkpoint.restore(drafts=population)
    trainer = _TileTrainer(surrogates, images, breeding, choose_device(device))
    with open_progress_bar() as progress:
        task_id = progress.add_task("Training", total=breeding.drafts, completed=completed_count, status="")
        if not completed_count:
            population.tiles, population.margins = (
                initial_tiles[:],
                [trainer.compute_margins(tile) for tile in initial_tiles],
            )
        for index in range(completed_count, breeding.drafts):
            seed_step(breeding.seed, index)
            parents = (
                population.select_top_tiles(_PARENT_COUNT)
                if initial_tiles or index >= max(breeding.drafts / 6, 1)
                else []
            )
            with wrap_errors(f"Training of tile {index + 1} failed"):
                tile = trainer.optimise_tile(trainer.create_initial_tile(parents))
                population.margins.append(trainer.compute_margins(tile))
            population.tiles.append(tile.cpu())
            checkpoint.save(index + 1, drafts=population)
            success_rate = (torch.stack(population.margins) < 0).any(0).float().mean()
            progress.update(task_id, advance=1, status=f"{success_rate:.0%} of the ranking images fooled")
    tiles = [
        _binarise_tile(tile).to(torch.int8).numpy() for tile in population.select_top_tiles(breeding.count)
    ]
    textures = Textures(tiles, settings)
    with wrap_errors(f"Cannot write {out}"):
        textures.save(out)
    checkpoint.path.unlink()
    return textures


class _TileTrainer:
    def __init__(
        self, surrogates: list[Surrogate], images: TrainingSet, config: Breeding, device: torch.device
    ) -> None:
        self._surrogates, self._images, self._config, self._device = surrogates, images, config, device
        self._shape = surrogates[0].model.shape
        self._augment = Augmentation(crop=config.crop)
        for surrogate in surrogates:
            surrogate.require_window(self._shape, self._augment)
            move_to_device(surrogate.model.module, device)
        indices = np.unique(np.linspace(0, len(images) - 1, config.judged).astype(int))
        self._ranking_pixels, _ = images.load_batch(indices, device)
        self._clean_logits = [
            self._predict_logits(surrogate, self._ranking_pixels) for surrogate in surrogates
        ]

    def create_initial_tile(self, parents: list[Tensor]) -> Tensor:
        channels, side = self._shape[0], min(self._shape[1:])
        if not parents or torch.rand(()) < _RANDOM_RESTART_PROBABILITY:
            min_side, max_side = (4, side) if side <= SMALL_SIDE else (16, 44)
            return 0.1 * torch.randn(
                channels, *[int(torch.randint(min(min_side, max_side), max_side + 1, ()))] * 2
            )
        tile = parents[int(torch.randint(len(parents), ()))]
        should_transpose, should_flip, should_permute, should_negate = (torch.rand(4) < 0.25).tolist()
        tile = tile.mT if should_transpose else tile
        tile = tile.flip(1) if should_flip else tile
        tile = tile[torch.randperm(channels)] if should_permute else tile
        scale_factor = _sample_scale_factor(_MUTATION_SCALE)
        new_size = [
            min(length * scale_factor * _sample_scale_factor(_SCALE_JITTER), side, MAX_SIDE)
            for length in tile.shape[1:]
        ]
        return _resize_tile(tile, new_size) * (-0.4 if should_negate else 0.4)

    def optimise_tile(self, initial_tile: Tensor) -> Tensor:
        """Minimise the cosine similarity of perturbed and clean logits. The loss has no target class."""
        config = self._config
        tile = initial_tile.to(self._device).contiguous().requires_grad_()
        optimiser = torch.optim.Adam([tile], _LEARNING_RATE, betas=(0.8, 0.99))
        # Training on a subset of the surrogates makes the ranking measure transferability too.
        training_surrogates = [
            self._surrogates[0],
            self._surrogates[int(torch.randint(len(self._surrogates), ()))],
        ]
        for step in range(config.steps):
            indices = torch.randint(len(self._images), [config.batch_size]).numpy()
            pixels = self._augment(self._images.load_batch(indices, self._device)[0])
            perturbation = torch.stack([_repeat_tile_randomly(tile, pixels.shape[2:]) for _ in pixels])
            surrogate = training_surrogates[step % 2]
            perturbed_logits = self._compute_logits(
                surrogate, (pixels + config.eps * perturbation).clamp(0, 1)
            )
            clean_logits = self._predict_logits(surrogate, pixels)
            loss = cosine_similarity(
                perturbed_logits - perturbed_logits.mean(1, keepdim=True),
                clean_logits - clean_logits.mean(1, keepdim=True),
            )
            (gradient,) = torch.autograd.grad(loss.mean(), tile)
            if not gradient.isfinite().all():
                raise InputError("The surrogate's gradient is NaN. Check its weights and preprocessing.")
            tile.grad = gradient / gradient.norm().clamp(min=1e-20)
            optimiser.param_groups[0]["lr"] = _LEARNING_RATE * min(1, 2.05 - 2 * step / config.steps)
            optimiser.step()
            tile.detach().clamp_(-1, 1)
        return tile.detach()

    def compute_margins(self, tile: Tensor) -> Tensor:
        """Return the margins with `tile` applied, normalised by each surrogate's mean clean margin."""
        perturbation = (
            _RANKING_EPS_FACTOR
            * self._config.eps
            * _repeat_tile(_binarise_tile(tile.to(self._device)), self._shape[1:])
        )
        pixels, margins = (self._ranking_pixels + perturbation).clamp(0, 1), []
        for surrogate, clean_logits in zip(self._surrogates, self._clean_logits, strict=True):
            labels = clean_logits.argmax(1)
            mean_clean_margin = compute_margin(clean_logits, labels).mean().clamp(min=1e-12)
            margins.append(
                2 * compute_margin(self._predict_logits(surrogate, pixels), labels) / mean_clean_margin
            )
        return torch.cat(margins).cpu()

    def _compute_logits(self, surrogate: Surrogate, pixels: Tensor) -> Tensor:
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self._config.bf16):
            return surrogate.compute_logits(pixels.contiguous(memory_format=torch.channels_last), self._shape)

    def _predict_logits(self, surrogate: Surrogate, pixels: Tensor) -> Tensor:
        with torch.no_grad():
            return torch.cat([self._compute_logits(surrogate, batch) for batch in torch.split(pixels, 8)])


def _binarise_tile(tile: Tensor) -> Tensor:
    return torch.where(tile < 0, -1.0, 1.0)


def _sample_scale_factor(max_log_scale: float) -> float:
    return math.exp(max_log_scale * (2 * float(torch.rand(())) - 1))


def _resize_tile(tile: Tensor, size: Sequence[float]) -> Tensor:
    resized_tile: Tensor = interpolate(tile[None], [max(round(side), 1) for side in size], mode="bilinear")
    return resized_tile[0]


def _repeat_tile(tile: Tensor, size: Sequence[int]) -> Tensor:
    repeat_counts = [
        math.ceil(image_side / side) for image_side, side in zip(size, tile.shape[1:], strict=True)
    ]
    return tile.repeat(1, *repeat_counts)[:, : size[0], : size[1]]


def _repeat_tile_randomly(tile: Tensor, size: Sequence[int]) -> Tensor:
    """Repeat `tile` at a random scale and offset, so that it does not overfit one network's strides."""
    scale_factor = _sample_scale_factor(_SCALE_JITTER)
    tile = _resize_tile(tile, [side * scale_factor for side in tile.shape[1:]])
    return _repeat_tile(tile.roll(torch.randint(MAX_SIDE, [2]).tolist(), (1, 2)), size)
