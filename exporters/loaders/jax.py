"""Conversion of a JAX function on a batch of images, with jax2onnx."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fissure.engine.core.arrays import Shape
from fissure.engine.core.errors import InputError
from fissure.engine.model_setup import Setup
from fissure.exporters.graph.error_handling import wrap_errors
from fissure.exporters.loaders.converted import Converted
from fissure.exporters.loaders.export_setup import find_accepted_shape, require_preprocessing, require_size

_OPSET = 23
"""jax2onnx's default. It does not fully support older opsets."""


def convert_jax(function: Callable[..., Any], setup: Setup) -> Converted:
    try:
        import jax
        from jax2onnx import to_onnx
    except ModuleNotFoundError as error:
        raise InputError(
            "A plain function is treated as a JAX model, which needs jax2onnx. Its onnxruntime dependency "
            "conflicts with fissure's, so install jax2onnx in your JAX environment and pass "
            "--python THAT_ENVIRONMENT/bin/python."
        ) from error
    if setup.layout is None:
        raise InputError("A JAX function does not specify its axis order. Pass --layout nhwc or nchw.")

    def apply_layout(shape: Shape) -> Shape:
        return shape if setup.layout == "nchw" else (*shape[1:], shape[0])

    def get_output_shape(shape: Shape) -> tuple[int, ...]:
        batch = jax.ShapeDtypeStruct((2, *apply_layout(shape)), np.float32)
        # The lambda prevents JAX from hashing the model, which fails if it contains arrays.
        return tuple(jax.eval_shape(lambda images: function(images), batch).shape)

    shape = find_accepted_shape(get_output_shape, require_preprocessing(setup), require_size(setup))
    with wrap_errors("jax2onnx cannot convert this function"):
        graph = to_onnx(function, [("N", *apply_layout(shape))], opset=_OPSET)
    return Converted(graph, lambda batch: np.asarray(function(jax.numpy.asarray(batch))))
