"""Adapter for a torch module. It uses the caller's torch from `sys.modules`, and never imports it."""

import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any

from fissure.engine.core.arrays import Floats
from fissure.engine.core.errors import ModelError
from fissure.engine.victim.graph_outputs import has_score_name


def is_torch_module(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)


def convert_tensor(value: Any) -> Any:
    """Convert a torch tensor on any device to an array. Return any other value unchanged."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return value
    return (value.float() if value.is_floating_point() else value).numpy(force=True)


class TorchFunction:
    """Calls `module` in eval mode and without gradients, on the device and dtype of its weights."""

    def __init__(self, module: Any, output_name: str | None, prefers_scores: bool = True) -> None:
        """Without `prefers_scores`, a module with several outputs needs `output_name`."""
        self._torch, self._module, self._output_name = sys.modules["torch"], module, output_name
        self._prefers_scores = prefers_scores
        weights = list(chain(module.parameters(), module.buffers()))
        self._device = weights[0].device if weights else None
        self._dtype = next(
            (weight.dtype for weight in weights if weight.is_floating_point()), self._torch.float32
        )
        self._lock = threading.Lock()  # the training flags are shared state

    @property
    def is_half_precision(self) -> bool:
        """True for weights below 32 bits, or on an accelerator, where convolutions default to TF32."""
        return bool(self._dtype.itemsize < 4 or (self._device and self._device.type != "cpu"))

    def __call__(self, batch: Floats) -> Any:
        with self._lock, self._torch.no_grad(), _enter_eval_mode(self._module):
            output = self._module(self._torch.from_numpy(batch).to(self._device, self._dtype))
        return self._select_output(output)

    def _select_output(self, output: Any) -> Any:
        if isinstance(output, tuple | list) and output and self._torch.is_tensor(output[0]):
            matrices = [item for item in output if getattr(item, "ndim", 0) == 2]
            # Outputs of equal shape are probabilities with their logits, or a main and an auxiliary head.
            if (
                self._output_name is None
                and self._prefers_scores
                and len({matrix.shape for matrix in matrices}) == 1
            ):
                return matrices[0]
            output = dict(zip(getattr(output, "_fields", map(str, range(len(output)))), output, strict=True))
        if not isinstance(output, Mapping):
            return output
        names = [name for name in output if name == self._output_name]
        if self._output_name is None:
            names = [name for name in output if self._prefers_scores and has_score_name(str(name))] or list(
                output
            )
        if len(names) != 1:
            raise ModelError(
                f"The module's outputs are named {', '.join(map(str, output))}. "
                f"Select the {'class scores' if self._prefers_scores else 'embedding'} with --output NAME."
            )
        return output[names[0]]


@contextmanager
def _enter_eval_mode(module: Any) -> Iterator[None]:
    """Restore each submodule's mode on exit, so that a training loop can continue."""
    training_modules = [child for child in module.modules() if getattr(child, "training", False)]
    if training_modules:
        with suppress(NotImplementedError):  # a torch.export module has a fixed mode
            module.eval()
    try:
        yield
    finally:
        for child in training_modules:
            child.training = True
