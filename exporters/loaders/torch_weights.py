"""Loading a checkpoint into a torch module without running code from the file."""

from collections.abc import Callable, Mapping
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import safetensors.torch
import torch
from torch import nn

from fissure.engine.core.errors import InputError
from fissure.exporters.graph.error_handling import wrap_errors

_STATE_KEYS = ("state_dict", "model_state_dict", "model", "net")
"""Keys under which training scripts commonly store the state dict in a checkpoint."""
_WRAPPER_PREFIXES = ("_orig_mod.", "module.", "model.")
"""Prefixes that torch.compile, DataParallel and training wrappers add to state-dict keys."""


def read_weights(path: Path) -> dict[str, Any]:
    with wrap_errors(f"Cannot read the weights in {path}"):
        checkpoint = _read_checkpoint(path)
        return dict(
            next(
                (checkpoint[key] for key in _STATE_KEYS if isinstance(checkpoint.get(key), Mapping)),
                checkpoint,
            )
        )


def load_weights(module: nn.Module, state_dict: dict[str, Any]) -> None:
    with wrap_errors("The weights do not match the model"):
        module.load_state_dict(_strip_wrapper_prefixes(module, state_dict))


def build_for_weights(state_dict: dict[str, Any], build_network: Callable[..., nn.Module]) -> nn.Module:
    """Build a network with the class count of `state_dict`, and load `state_dict` into it."""
    network = build_network()
    with wrap_errors("The weights do not match the model"):
        state_dict = _strip_wrapper_prefixes(network, state_dict)
        # The classifier head is the last layer whose first dimension differs.
        for name, tensor in reversed(network.state_dict().items()):
            if name in state_dict and state_dict[name].shape[:1] != tensor.shape[:1]:
                network = build_network(num_classes=len(state_dict[name]))
                break
    load_weights(network, state_dict)
    return network


def _strip_wrapper_prefixes(module: nn.Module, state_dict: dict[str, Any]) -> dict[str, Any]:
    expected_keys = module.state_dict().keys()
    for prefix in _WRAPPER_PREFIXES:
        if expected_keys.isdisjoint(state_dict):
            state_dict = {name.removeprefix(prefix): tensor for name, tensor in state_dict.items()}
    return state_dict


def _read_checkpoint(path: Path) -> Any:
    if path.suffix == ".safetensors":
        return safetensors.torch.load_file(path)
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except UnpicklingError:
        raise InputError(
            f"{path} is not a plain file of tensors, and unpickling anything else could run code. "
            "Save only the weights: torch.save(model.state_dict(), FILE)."
        ) from None
