"""Standard or PGD adversarial training of a classifier (Madry et al. 2018)."""

import json
from dataclasses import asdict
from pathlib import Path

import torch
from safetensors.torch import save_model
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from fissure.engine.core.errors import InputError
from fissure.engine.core.files import atomic_write
from fissure.engine.model_setup import Setup
from fissure.exporters.graph.error_handling import wrap_errors
from fissure.exporters.loaders.torch_model import load_torch
from fissure.exporters.training.augmentation import NO_AUGMENTATION, Augmentation
from fissure.exporters.training.dataset import TrainingData, TrainingSet
from fissure.exporters.training.loop import Schedule, choose_device, run_training
from fissure.exporters.training.surrogates import count_classes, get_source_name

_EPS_WARM_UP_FRACTION = 0.25
"""Fraction of training over which eps increases. Without a warm-up, small networks collapse."""


def run_pgd(module: nn.Module, pixels: Tensor, labels: Tensor, eps: float, steps: int) -> Tensor:
    """Run signed gradient ascent on the cross-entropy from a random start. The steps span the eps-ball."""
    lower_bound, upper_bound = (pixels - eps).clamp(min=0), (pixels + eps).clamp(max=1)
    step_size = eps * min(2.5 / steps, 1.25)
    images = (pixels + torch.empty_like(pixels).uniform_(-eps, eps)).clamp(lower_bound, upper_bound)
    for _ in range(steps):
        images.requires_grad_()
        (gradient,) = torch.autograd.grad(cross_entropy(module(images), labels), images)
        images = (images.detach() + step_size * gradient.sign()).clamp(lower_bound, upper_bound)
    return images


def prepare_classifier(
    source: str | nn.Module,
    data: TrainingData,
    out: str | Path,
    schedule: Schedule,
    *,
    setup: Setup = Setup(),
    augmentation: Augmentation = NO_AUGMENTATION,
    eps: float = 0.0,
    pgd_steps: int = 7,
    device: str = "auto",
) -> None:
    """Train the network that `source` builds, and write its weights as safetensors."""
    out = Path(out)
    if out.suffix != ".safetensors":
        raise InputError(
            f"--out {out} must end in .safetensors. `fissure export --weights` converts that file to ONNX."
        )
    if not 0 <= eps <= 1 or pgd_steps < 1:
        raise InputError(
            "--eps must be from 0 to 1, and --pgd-steps at least 1, "
            f"got --eps {eps:g} and --pgd-steps {pgd_steps}."
        )
    torch.manual_seed(schedule.seed)
    model = load_torch(source, setup)
    module = model.module
    images = TrainingSet(data, model.shape, model.setup, count_classes(model), schedule.seed)
    if not images.has_labels:
        raise InputError("A classifier needs labelled images. Pass --labels, or use class subdirectories.")

    def compute_metrics(pixels: Tensor, labels: Tensor | None, progress: float) -> dict[str, Tensor]:
        assert labels is not None
        pixels = augmentation(pixels)
        if eps:
            # Eval mode disables dropout and batch normalisation updates during the attack.
            pixels = run_pgd(
                module.eval(), pixels, labels, eps * min(progress / _EPS_WARM_UP_FRACTION, 1), pgd_steps
            )
        logits = module.train()(pixels)
        return {
            "loss": cross_entropy(logits, labels),
            "accuracy": (logits.argmax(1) == labels).float().mean(),
        }

    settings = {
        "network": get_source_name(source),
        "eps": eps,
        "pgd_steps": pgd_steps,
        **asdict(augmentation),
    }
    with (
        run_training(
            module, compute_metrics, images, schedule, choose_device(device), out, settings
        ) as provenance,
        wrap_errors(f"Cannot write {out}"),
        atomic_write(out) as temporary_path,
    ):
        save_model(
            module.get_submodule("network"), str(temporary_path), {"provenance": json.dumps(provenance)}
        )
