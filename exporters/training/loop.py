"""The training loop for classifiers and generators: seeded, and resumable at any step."""

import json
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any
from zipfile import BadZipFile, ZipFile

import numpy as np
import torch
from rich.console import Console
from rich.progress import Progress, TextColumn
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from fissure.engine.core.errors import InputError
from fissure.engine.core.files import atomic_write
from fissure.exporters.graph.error_handling import wrap_errors
from fissure.exporters.training.dataset import TrainingSet

CHECKPOINT_SECONDS = 20.0
_CHECKPOINT_FORMAT = 1
_OPTIMISERS = ("adam", "sgd")
_WARM_UP_FRACTION = 0.05
_SEED_STRIDE = 1_000_003

Objective = Callable[[Tensor, Tensor | None, float], dict[str, Tensor]]
"""Maps pixels, labels and training progress in [0, 1] to `loss` and other metrics to display."""


@dataclass(frozen=True)
class Schedule:
    epochs: int
    batch_size: int = 64
    learning_rate: float = 0.003
    optimiser: str = "adam"
    """`adam` uses warm-up and cosine decay. `sgd` halves the rate every 10% of training, as TREMBA does."""
    bf16: bool = False
    seed: int = 0
    max_gradient_norm: float | None = None
    """The gradient clipping threshold, as an L2 norm. None disables clipping."""

    def __post_init__(self) -> None:
        check_seed(self.seed)
        if self.epochs < 0:
            raise InputError(f"--epochs must be 0 or more, got {self.epochs}.")
        if self.batch_size < 1 or not 0 < self.learning_rate < math.inf:
            raise InputError(
                "--batch-size and --learning-rate must be above 0, "
                f"got --batch-size {self.batch_size} and --learning-rate {self.learning_rate:g}."
            )
        if self.max_gradient_norm is not None and not 0 < self.max_gradient_norm < math.inf:
            raise InputError(f"--max-gradient-norm is {self.max_gradient_norm}. It must be above 0.")
        if self.optimiser not in _OPTIMISERS:
            raise InputError(f"--optimiser is {self.optimiser!r}. Choose one of: {', '.join(_OPTIMISERS)}.")

    def get_learning_rate(self, progress: float) -> float:
        if self.optimiser == "sgd":
            return self.learning_rate * 0.5 ** math.floor(10 * progress)
        return (
            self.learning_rate
            * min(0.1 + progress / _WARM_UP_FRACTION, 1)
            * (1 + math.cos(math.pi * progress))
            / 2
        )

    def create_optimiser(self, module: nn.Module) -> torch.optim.Optimizer:
        if self.optimiser == "sgd":
            return torch.optim.SGD(module.parameters(), self.learning_rate, momentum=0.9, nesterov=True)
        return torch.optim.Adam(module.parameters(), self.learning_rate, fused=True)


def check_seed(seed: int) -> None:
    # torch's CPU generator uses only the low 32 bits of `seed`.
    if not 0 <= seed < 2**32:
        raise InputError(f"--seed is {seed}. It must be from 0 to {2**32 - 1}.")


def seed_step(seed: int, step: int) -> None:
    """Seed each step, so that a resumed run draws the same random numbers as an uninterrupted one."""
    torch.manual_seed(seed * _SEED_STRIDE + step)


def choose_device(name: str) -> torch.device:
    if name not in ("auto", "cpu", "cuda"):
        raise InputError(f"--device is {name!r}. Choose one of: auto, cpu, cuda.")
    if name == "cuda" and not torch.cuda.is_available():
        raise InputError("--device cuda was requested, but torch finds no GPU.")
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")


def move_to_device(module: nn.Module, device: torch.device) -> nn.Module:
    return module.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload,no-any-return]


def check_writable(output_path: Path) -> None:
    """Raise InputError if `output_path` cannot be written, or is not a `fissure prepare` output."""
    if output_path.is_dir():
        raise InputError(f"--out {output_path} is a directory. Pass a file path.")
    if output_path.exists() and not _is_prepare_output(output_path):
        raise InputError(
            f"--out {output_path} exists, and `fissure prepare` did not create it. Choose another name."
        )
    with wrap_errors(f"Cannot write {output_path}"):
        output_path.parent.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=output_path.parent).close()


def _is_prepare_output(path: Path) -> bool:
    """Inspect the content, because datasets and other weights use the same suffixes."""
    with suppress(OSError, BadZipFile, SafetensorError):
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as weights:
                return "provenance" in (weights.metadata() or {})
        with ZipFile(path) as archive:
            return "header.npy" in archive.namelist()
    return False


def open_progress_bar() -> Progress:
    status_column = TextColumn("{task.fields[status]}")
    console = Console(stderr=True)
    return Progress(
        *Progress.get_default_columns(), status_column, console=console, disable=not console.is_terminal
    )


@dataclass(frozen=True)
class Checkpoint:
    """Training state, stored next to the output file. It can be restored only with identical `settings`."""

    path: Path
    settings: dict[str, Any]

    @classmethod
    def from_output_path(cls, output_path: Path, settings: dict[str, Any]) -> Checkpoint:
        return cls(
            output_path.with_name(f"{output_path.name}.checkpoint"), settings | {"format": _CHECKPOINT_FORMAT}
        )

    def save(self, step: int, **components: nn.Module | torch.optim.Optimizer) -> None:
        state = {"step": step, **{name: component.state_dict() for name, component in components.items()}}
        with wrap_errors(f"Cannot write {self.path}"), atomic_write(self.path) as temporary_path:
            torch.save({"settings": json.dumps(self.settings), **state}, temporary_path)

    def restore(self, **components: nn.Module | torch.optim.Optimizer) -> int:
        """Load the saved state into `components`, and return the number of completed steps."""
        if not self.path.exists():
            return 0
        with wrap_errors(f"Cannot resume from {self.path}", "Delete it to start again."):
            state = torch.load(self.path, map_location="cpu", weights_only=True)
            stored_settings, new_settings = (
                json.loads(state["settings"]),
                json.loads(json.dumps(self.settings)),
            )
            # An option missing from the checkpoint was added in a later release, so treat it as disabled.
            stored_settings = {
                key: value for key, value in new_settings.items() if not value
            } | stored_settings
            if changed_keys := sorted(
                key
                for key in stored_settings | new_settings
                if stored_settings.get(key) != new_settings.get(key)
            ):
                raise InputError(
                    f"{self.path} contains unfinished training with other settings "
                    f"({', '.join(changed_keys)}). "
                    "Repeat that command, choose another --out, or delete the checkpoint."
                )
            for name, component in components.items():
                component.load_state_dict(state[name])
            return int(state["step"])


@contextmanager
def run_training(
    module: nn.Module,
    objective: Objective,
    data: TrainingSet,
    schedule: Schedule,
    device: torch.device,
    output_path: Path,
    settings: dict[str, Any],
) -> Iterator[dict[str, Any]]:
    """Train `module`, move it to the CPU in eval mode, and yield the training settings.

    The `with` block writes `output_path`. If it raises, the checkpoint is kept for resuming.
    """
    check_writable(output_path)
    settings = settings | asdict(schedule) | data.provenance
    checkpoint = Checkpoint.from_output_path(output_path, settings)
    _train_module(move_to_device(module, device).train(), objective, data, schedule, device, checkpoint)
    module.to("cpu", memory_format=torch.contiguous_format).eval()  # type: ignore[call-overload]
    yield settings
    checkpoint.path.unlink()


def _train_module(
    module: nn.Module,
    objective: Objective,
    data: TrainingSet,
    schedule: Schedule,
    device: torch.device,
    checkpoint: Checkpoint,
) -> None:
    optimiser = schedule.create_optimiser(module)
    steps_per_epoch = math.ceil(len(data) / schedule.batch_size)
    total_steps = schedule.epochs * steps_per_epoch
    step = checkpoint.restore(module=module, optimiser=optimiser)
    last_save_time = time.monotonic()
    with open_progress_bar() as progress:
        task_id = progress.add_task("Training", total=total_steps, completed=step, status="")
        if step:
            progress.console.print(f"Resuming at step {step} of {total_steps}.")
        for epoch in range(step // steps_per_epoch, schedule.epochs):
            order = np.random.default_rng([schedule.seed, epoch]).permutation(len(data))
            metric_sums: Counter[str] = Counter()
            for batch_count, indices in enumerate(
                np.array_split(order, steps_per_epoch)[step % steps_per_epoch :], start=1
            ):
                seed_step(schedule.seed, step)
                optimiser.param_groups[0]["lr"] = schedule.get_learning_rate(step / total_steps)
                with wrap_errors(f"Training failed at step {step + 1}"):
                    with torch.autocast(device.type, torch.bfloat16, enabled=schedule.bf16):
                        metrics = objective(*data.load_batch(indices, device), step / total_steps)
                    metric_sums.update(_apply_gradient_step(optimiser, metrics, schedule.max_gradient_norm))
                step += 1
                metrics_text = ", ".join(
                    f"{name} {value / batch_count:.4g}" for name, value in metric_sums.items()
                )
                progress.update(task_id, completed=step, status=metrics_text)
                if time.monotonic() - last_save_time > CHECKPOINT_SECONDS:
                    checkpoint.save(step, module=module, optimiser=optimiser)
                    last_save_time = time.monotonic()
            progress.console.print(f"Epoch {epoch + 1} of {schedule.epochs}: {metrics_text}", highlight=False)
    checkpoint.save(step, module=module, optimiser=optimiser)


def _apply_gradient_step(
    optimiser: torch.optim.Optimizer, metrics: dict[str, Tensor], max_gradient_norm: float | None
) -> dict[str, float]:
    metric_values = {name: metric.item() for name, metric in metrics.items()}
    if not math.isfinite(metric_values["loss"]):
        raise InputError(f"Training diverged: the loss is {metric_values['loss']}. Lower --learning-rate.")
    optimiser.zero_grad()
    torch.autograd.backward(metrics["loss"])
    if max_gradient_norm is not None:
        nn.utils.clip_grad_norm_(optimiser.param_groups[0]["params"], max_gradient_norm)
    optimiser.step()
    return metric_values
