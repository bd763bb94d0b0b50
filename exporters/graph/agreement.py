"""Numerical comparison of an exported graph with its source model."""

from pathlib import Path

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from fissure.engine.core.arrays import Floats, Shape
from fissure.engine.core.errors import InputError
from fissure.exporters.graph.error_handling import wrap_errors

BATCH_SIZES = (1, 2, 5)
OUTPUT_TOLERANCE = 1e-3
GRADIENT_TOLERANCE = 5e-2
"""Exceeds OUTPUT_TOLERANCE, since rounding selects the subgradient of ReLU and max pooling at ties."""


def create_probe_pixels(image_count: int, shape: Shape) -> Floats:
    """Create seeded noise with a random brightness per image and channel, so that the outputs differ."""
    rng = np.random.default_rng(image_count)
    brightness = rng.uniform(0.3, 1, (image_count, shape[0], 1, 1))
    return (rng.random((image_count, *shape)) * brightness).astype(np.float32)


def open_session(model: bytes | Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    with wrap_errors("onnxruntime cannot load the converted model"):
        return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def run_session(session: onnxruntime.InferenceSession, *inputs: NDArray[np.generic]) -> list[Floats]:
    feed = {model_input.name: value for model_input, value in zip(session.get_inputs(), inputs, strict=True)}
    with wrap_errors(f"The converted model fails on a batch of {len(inputs[0])}"):
        return list(session.run(None, feed))


def require_close(output_name: str, actual: Floats, expected: Floats, tolerance: float) -> float:
    """Return the relative L2 error of `actual`. Raise InputError if it exceeds `tolerance`."""
    message_prefix = f"On a batch of {len(expected)}, the converted model's {output_name}"
    if not np.isfinite(expected).all():
        raise InputError(
            f"The source model's {output_name} contains NaN or infinity. Check its weights and preprocessing."
        )
    if actual.shape != expected.shape:
        raise InputError(f"{message_prefix} has shape {actual.shape}, and the source's has {expected.shape}.")
    expected_float64 = expected.astype(np.float64)
    error = float(
        np.linalg.norm(actual - expected_float64)
        / max(np.linalg.norm(expected_float64), np.finfo(np.float32).tiny)
    )
    if not error <= tolerance:
        raise InputError(
            f"{message_prefix} differs from the source's by {error:.2%}; {tolerance:.2%} is allowed. "
            "Check that the model is deterministic and was saved in eval mode."
        )
    return error
