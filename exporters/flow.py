"""Training AdvFlow's prior: a normalising flow, by maximum likelihood on clean images."""

from pathlib import Path

import torch
from torch import Tensor

from fissure.engine.core.errors import InputError
from fissure.engine.data.images import open_images
from fissure.engine.generator import Generator
from fissure.engine.model_setup import Setup
from fissure.exporters.training.dataset import TrainingData, TrainingSet
from fissure.exporters.training.generator_export import export_generator
from fissure.exporters.training.loop import Schedule, choose_device, run_training
from fissure.models.flow import Flow

_NOISE_STD = 0.02
_MAX_DEFAULT_SIDE, _MAX_SIDE = 64, 128


def prepare_advflow(
    data: TrainingData,
    out: str | Path,
    schedule: Schedule,
    *,
    size: tuple[int, int] | None = None,
    grey: bool | None = None,
    width: int = 128,
    device: str = "auto",
) -> Generator:
    """Train a flow without labels or surrogates. `size` defaults to the first image's, capped at 64."""
    channels, *native_size = open_images(data.images).get_native_shape()
    height, image_width = size or (min(side + side % 2, _MAX_DEFAULT_SIDE) for side in native_size)
    if not all(4 <= side <= _MAX_SIDE and side % 2 == 0 for side in (height, image_width)):
        raise InputError(
            f"The --size values must be even and from 4 to {_MAX_SIDE}, got {height},{image_width}."
        )
    if not 1 <= width <= 1024:
        raise InputError(f"--width is {width}. It must be from 1 to 1024.")
    out, shape = Path(out), (channels if grey is None else 1 if grey else 3, height, image_width)
    images = TrainingSet(data, shape, Setup(), None, schedule.seed)
    torch.manual_seed(schedule.seed)
    flow = Flow(shape, width)

    def compute_metrics(pixels: Tensor, labels: Tensor | None, progress: float) -> dict[str, Tensor]:
        return {"loss": flow(pixels + _NOISE_STD * torch.randn_like(pixels))}

    settings = {"shape": shape, "width": width}
    with run_training(
        flow, compute_metrics, images, schedule, choose_device(device), out, settings
    ) as provenance:
        return export_generator(flow, "advflow", out, shape, provenance)
