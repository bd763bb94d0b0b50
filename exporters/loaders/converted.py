"""The result type of the framework converters."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray
from onnx import ModelProto

from fissure.engine.core.errors import InputError
from fissure.engine.model_setup import Setup

OPSET = 18
"""The highest opset that tf2onnx supports."""


@dataclass(frozen=True)
class Converted:
    graph: ModelProto
    """The ONNX model, with the source model's input and its class scores as the only output."""
    run: Callable[[NDArray[Any]], NDArray[Any]]
    """Runs the source model in its framework on a batch in that input format."""
    configured_setup: Setup = field(default_factory=Setup)
    is_quantised: bool = False
    input_range: tuple[float, float] | None = None
    """The range of real values that a quantised input can represent."""


def select_output(names: Sequence[str], requested_name: str | None) -> str:
    if requested_name is None and len(names) == 1:
        return names[0]
    if requested_name is None or requested_name not in names:
        raise InputError(f"Select the class score output with --output: {', '.join(names)}.")
    return requested_name


def require_one_input(input_count: int) -> None:
    if input_count != 1:
        raise InputError(f"The model has {input_count} inputs. Exactly one image input is required.")
