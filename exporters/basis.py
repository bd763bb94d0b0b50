"""Energy Attack's prior: the PCA of patches of a surrogate's white-box perturbations (Shi et al. 2021)."""

import math
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from fissure.engine.basis import MAX_PATCH_SIDE, Basis
from fissure.engine.core.errors import InputError
from fissure.engine.model_setup import Setup
from fissure.exporters.graph.error_handling import wrap_errors
from fissure.exporters.training.dataset import TrainingData, TrainingSet
from fissure.exporters.training.loop import (
    check_seed,
    check_writable,
    choose_device,
    move_to_device,
    open_progress_bar,
)
from fissure.exporters.training.surrogates import load_surrogate

_LOGIT_SCALES = (0.3, *range(1, 11))
_MAX_OFFSETS = 32
"""Maximum number of patch offsets sampled per axis. Adjacent patches are highly correlated."""


def run_frank_wolfe(module: nn.Module, pixels: Tensor, labels: Tensor, eps: float, steps: int) -> Tensor:
    """Return the perturbation after Frank-Wolfe ascent, as in the paper's code: no momentum or early stop."""
    perturbation = torch.zeros_like(pixels)
    for step in range(steps):
        images = (pixels + perturbation).requires_grad_()
        logits = module(images)
        # At least one scale leaves the softmax unsaturated, for any logit magnitude.
        losses = [
            scale**2 * cross_entropy(scale * logits, labels, reduction="sum") for scale in _LOGIT_SCALES
        ]
        (gradient,) = torch.autograd.grad(torch.stack(losses).sum(), images)
        perturbation.lerp_(eps * gradient.sign(), 2 / (step + 2))
    return (pixels + perturbation).clamp(0, 1) - pixels


class PatchCovariance:
    """Running covariance of square patches, centred on a scalar mean so that constant patches contribute."""

    def __init__(self, channels: int, side: int, device: torch.device) -> None:
        value_count = channels * side**2
        self.side, self.patch_count = side, 0
        self.sums = torch.zeros(value_count, dtype=torch.float64, device=device)
        self.products = self.sums.new_zeros(value_count, value_count)

    def add_patches(self, perturbations: Tensor) -> None:
        for perturbation in perturbations:
            windows = perturbation.unfold(1, self.side, 1).unfold(2, self.side, 1).permute(1, 2, 0, 3, 4)
            row_offsets, column_offsets = (
                torch.randperm(offset_count)[:_MAX_OFFSETS] for offset_count in windows.shape[:2]
            )
            patches = windows[row_offsets[:, None], column_offsets].reshape(-1, len(self.sums)).double()
            self.patch_count += len(patches)
            self.sums += patches.sum(0)
            self.products.addmm_(patches.T, patches)

    def get_covariance(self) -> NDArray[np.float64]:
        means = self.sums / self.patch_count
        mean = means.mean()
        return (self.products / self.patch_count - mean * (means[:, None] + means - mean)).cpu().numpy()


def prepare_basis(
    source: str | nn.Module,
    data: TrainingData,
    out: str | Path,
    *,
    setup: Setup = Setup(),
    patch: int = 5,
    eps: float = 8 / 255,
    steps: int = 20,
    batch_size: int = 64,
    seed: int = 0,
    device: str = "auto",
) -> Basis:
    """Attack the surrogate `source` on each image, and write the PCA of the perturbations' patches."""
    if not 0 < eps < 1 or min(steps, batch_size) < 1:
        raise InputError(
            "--eps must be between 0 and 1, and --steps and --batch-size must be positive, "
            f"got --eps {eps:g}, --steps {steps} and --batch-size {batch_size}."
        )
    check_seed(seed)
    out = Path(out)
    check_writable(out)
    torch_device = choose_device(device)
    torch.manual_seed(seed)
    surrogate = load_surrogate(source, setup)
    shape = surrogate.model.shape
    if not 1 <= patch <= (max_patch := min(MAX_PATCH_SIDE, *shape[1:])):
        raise InputError(f"--patch is {patch}. For this surrogate it must be from 1 to {max_patch}.")
    images = TrainingSet(data, shape, surrogate.model.setup, surrogate.classes, seed, surrogate.model.module)
    module = move_to_device(surrogate.model.module, torch_device)
    covariance = PatchCovariance(shape[0], patch, torch_device)
    misclassified_count = 0
    with open_progress_bar() as progress:
        task_id = progress.add_task("Attacking", total=len(images), status="")
        for indices in np.array_split(np.arange(len(images)), math.ceil(len(images) / batch_size)):
            pixels, labels = images.load_batch(indices, torch_device)
            labels = module(pixels).argmax(1) if labels is None else labels
            perturbations = run_frank_wolfe(module, pixels, labels, eps, steps)
            covariance.add_patches(perturbations)
            misclassified_count += int((module(pixels + perturbations).argmax(1) != labels).sum())
            progress.update(task_id, advance=len(indices), status=f"{misclassified_count} misclassified")
    covariance_matrix = covariance.get_covariance()
    if not covariance_matrix.trace() > 0:
        raise InputError(
            "The surrogate's gradient is zero or NaN on these images. Check its weights and preprocessing."
        )
    settings = {"eps": eps, "steps": steps, "seed": seed, "misclassified": misclassified_count}
    basis = Basis.from_covariance(
        covariance_matrix, shape[0], {"surrogate": surrogate.provenance, **images.provenance, **settings}
    )
    with wrap_errors(f"Cannot write {out}"):
        basis.save(out)
    return basis
