"""Training the generators of TREMBA (Huang and Zhang 2020) and AutoZOOM (Tu et al. 2019)."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, mse_loss

from fissure.engine.core.arrays import Shape
from fissure.engine.core.errors import InputError
from fissure.engine.data.images import open_images
from fissure.engine.generator import Generator
from fissure.engine.model_setup import MAX_SIDE, Setup
from fissure.exporters.training.augmentation import NO_AUGMENTATION, Augmentation, zoom_randomly
from fissure.exporters.training.dataset import TrainingData, TrainingSet
from fissure.exporters.training.generator_export import export_generator
from fissure.exporters.training.generator_start import initialise_generator
from fissure.exporters.training.loop import Schedule, choose_device, move_to_device, run_training
from fissure.exporters.training.surrogates import Surrogate, compute_margin, load_surrogate
from fissure.models.generators import Autoencoder, TrembaGenerator

_BATCH_NORM_WARM_UP_STEPS = 100
"""Steps after which the initial values of batch normalisation's running statistics are negligible."""
_TEXTURE_PHASE_FRACTION = 0.2
"""Fraction of the steps in which a generator initialised from textures is trained to reproduce them."""


@dataclass(frozen=True)
class Goal:
    """The training objective of a TREMBA generator."""

    eps: float = 8 / 255
    targets: tuple[int, ...] = ()
    """With several targets, one is sampled per image and step, and the generator is conditioned on it."""
    kappa: float = 200.0
    """The margin at which the hinge loss saturates."""
    one_at_a_time: bool = False
    """Sample one surrogate per step instead of summing over all."""
    diversity: float = 10.0
    """The weight of the cosine similarity penalty between perturbations in a batch. The paper omits it."""
    keep_first_surrogate: bool = False
    """With `one_at_a_time`, each step uses the first surrogate and samples one of the others."""
    saturation_penalty: float = 0.0
    """The weight of the mean squared input of the final tanh. It decays linearly to 0 during training."""
    surrogate_zoom: float = 0.0
    """Each perturbed image is randomly rescaled by up to this fraction before the surrogates classify it."""

    def __post_init__(self) -> None:
        if not (0 < self.eps < 1 and 0 <= self.kappa < math.inf and 0 <= self.diversity < math.inf):
            raise InputError(
                "--eps must be between 0 and 1, and --kappa and --diversity 0 or more, "
                f"got --eps {self.eps:g}, --kappa {self.kappa:g} and --diversity {self.diversity:g}."
            )
        if len(set(self.targets)) < len(self.targets):
            raise InputError(f"--target contains a duplicate class: {self.targets}.")
        if not 0 <= self.saturation_penalty < math.inf:
            raise InputError(f"--saturation-penalty is {self.saturation_penalty}. It must be 0 or more.")
        if not 0 <= self.surrogate_zoom < 1:
            raise InputError(f"--surrogate-zoom is {self.surrogate_zoom}. It must be in [0, 1).")
        if self.keep_first_surrogate and not self.one_at_a_time:
            raise InputError("--keep-first-surrogate requires --one-at-a-time.")

    def select_surrogates(self, surrogates: list[Surrogate]) -> list[Surrogate]:
        """Return the surrogates for one training step."""
        fixed_count = int(self.keep_first_surrogate)
        if not self.one_at_a_time or len(surrogates) == fixed_count:
            return surrogates
        return [*surrogates[:fixed_count], surrogates[torch.randint(fixed_count, len(surrogates), [])]]


def _compute_overlap(output: Tensor) -> Tensor:
    """Return the mean squared cosine similarity between adjacent perturbations in the batch.

    At 1 the decoder ignores its latent and outputs one texture, so a latent search has no effect.
    """
    vectors = output.flatten(1)
    return cosine_similarity(vectors, vectors.roll(1, 0)).square().mean()


def prepare_tremba(
    sources: Sequence[str | nn.Module],
    data: TrainingData,
    out: str | Path,
    schedule: Schedule,
    goal: Goal = Goal(),
    *,
    setup: Setup = Setup(),
    size: tuple[int, int] | None = None,
    grey: bool | None = None,
    width: float = 1.0,
    augmentation: Augmentation = NO_AUGMENTATION,
    start: str | Path | None = None,
    device: str = "auto",
) -> Generator:
    """Train a generator against the surrogates in `sources`. The input shape defaults to `sources[0]`'s.

    `start` is a TREMBA generator file with the initial weights, or a textures file to pretrain on.
    """
    if not 0 < width <= 8:
        raise InputError(f"--width is {width}. It must be above 0 and at most 8.")
    if goal.diversity and schedule.batch_size < 2:
        raise InputError(
            f"--diversity requires a --batch-size of 2 or more, got {schedule.batch_size}. "
            "Increase --batch-size, or pass --diversity 0."
        )
    out, torch_device = Path(out), choose_device(device)
    torch.manual_seed(schedule.seed)
    surrogates = [load_surrogate(source, setup) for source in sources]
    class_count = _validate_class_count(surrogates, goal.targets)
    first_model = surrogates[0].model
    shape = _resolve_shape(first_model.shape, size, grey)
    classify = partial(surrogates[0].compute_logits, shape=shape)
    images = TrainingSet(
        data, shape, first_model.setup, None if goal.targets else class_count, schedule.seed, classify
    )
    for surrogate in surrogates:
        surrogate.require_window(shape, augmentation)
        move_to_device(surrogate.model.module, torch_device)
    network = TrembaGenerator(shape, goal.targets, width)
    start_digest, texture_loss = (
        initialise_generator(network, Path(start), shape, torch_device) if start else (None, None)
    )

    def compute_metrics(pixels: Tensor, labels: Tensor | None, progress: float) -> dict[str, Tensor]:
        pixels = augmentation(pixels)
        target = None
        if goal.targets:
            target = torch.tensor(goal.targets)[torch.randint(len(goal.targets), [len(pixels)])].to(
                torch_device
            )
        preactivation = network.compute_preactivation(pixels, target)
        output = preactivation.tanh()
        overlap = _compute_overlap(output)
        penalty = goal.diversity * overlap
        if texture_loss and progress < _TEXTURE_PHASE_FRACTION:
            return {"loss": texture_loss(output) + penalty, "overlap": overlap}
        if goal.saturation_penalty:
            penalty = penalty + goal.saturation_penalty * (1 - progress) * preactivation.square().mean()
        adversarial = (pixels + goal.eps * output).clamp(0, 1)
        if goal.surrogate_zoom:
            adversarial = zoom_randomly(adversarial, 1 - goal.surrogate_zoom, 1 + goal.surrogate_zoom)
        margins = []
        for surrogate in goal.select_surrogates(surrogates):
            logits = surrogate.compute_logits(adversarial, shape)
            if target is not None:
                margins.append(-compute_margin(logits, target))
            else:
                margins.append(
                    compute_margin(
                        logits,
                        surrogate.compute_logits(pixels, shape).argmax(1) if labels is None else labels,
                    )
                )
        margin_matrix = torch.stack(margins)
        return {
            "loss": margin_matrix.clamp(min=-goal.kappa).mean(1).sum() + penalty,
            "fooled": (margin_matrix < 0).float().mean(),
            "overlap": overlap,
            "magnitude": output.detach().abs().mean(),
        }

    settings = {
        "surrogates": [surrogate.provenance for surrogate in surrogates],
        "shape": shape,
        "width": width,
        "start": start_digest,
    }
    settings |= asdict(goal) | asdict(augmentation)
    with run_training(network, compute_metrics, images, schedule, torch_device, out, settings) as provenance:
        has_statistics = start_digest is not None and texture_loss is None
        if (
            not has_statistics
            and schedule.epochs * len(images) / schedule.batch_size < _BATCH_NORM_WARM_UP_STEPS
        ):
            _calibrate_batch_norm(network, images, goal.targets)
        return export_generator(network, "tremba", out, shape, provenance, goal.targets, goal.eps)


def prepare_autozoom(
    data: TrainingData,
    out: str | Path,
    schedule: Schedule,
    *,
    size: tuple[int, int] | None = None,
    grey: bool | None = None,
    device: str = "auto",
) -> Generator:
    """Train an autoencoder to reconstruct the images. It needs no labels and no surrogate."""
    out, shape = Path(out), _resolve_shape(open_images(data.images).get_native_shape(), size, grey)
    images = TrainingSet(data, shape, Setup(), None, schedule.seed)
    torch.manual_seed(schedule.seed)
    network = Autoencoder(shape)

    def compute_metrics(pixels: Tensor, labels: Tensor | None, progress: float) -> dict[str, Tensor]:
        return {"loss": mse_loss(network(pixels).float(), pixels - 0.5)}

    with run_training(
        network, compute_metrics, images, schedule, choose_device(device), out, {"shape": shape}
    ) as provenance:
        return export_generator(network, "autozoom", out, shape, provenance)


def _resolve_shape(default_shape: Shape, size: tuple[int, int] | None, grey: bool | None) -> Shape:
    size, grey = size or default_shape[1:], default_shape[0] == 1 if grey is None else grey
    if not all(8 <= side <= MAX_SIDE for side in size):
        raise InputError(f"The --size values must each be from 8 to {MAX_SIDE}, got {size}.")
    return (1 if grey else 3, *size)


def _validate_class_count(surrogates: Sequence[Surrogate], targets: Sequence[int]) -> int:
    class_counts = {surrogate.classes for surrogate in surrogates}
    if len(class_counts) != 1:
        raise InputError(
            f"Expected one or more surrogates with the same classes, got class counts {sorted(class_counts)}."
        )
    (class_count,) = class_counts
    if invalid_targets := [target for target in targets if not 0 <= target < class_count]:
        raise InputError(
            f"--target is {invalid_targets[0]}, but the surrogates' classes are 0 to {class_count - 1}."
        )
    return class_count


def _calibrate_batch_norm(network: TrembaGenerator, images: TrainingSet, targets: Sequence[int]) -> None:
    """Estimate the running statistics from one batch. The defaults give a near-constant output."""
    pixels, _ = images.load_batch(np.arange(min(len(images), 32)), torch.device("cpu"))
    target = torch.tensor(targets)[torch.arange(len(pixels)) % len(targets)] if targets else None
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        network.train()(pixels, target)
    network.eval()
