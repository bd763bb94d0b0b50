"""Construction of the small ONNX models that the engine uses internally."""

from collections.abc import Sequence

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

TensorSpec = tuple[str, Sequence[int | str]]
"""A float32 tensor's name and shape."""


def build_small_model(
    nodes: Sequence[NodeProto], input_spec: TensorSpec, output_spec: TensorSpec, **constants: np.ndarray
) -> bytes:
    inputs, outputs = (
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, dims)]
        for name, dims in (input_spec, output_spec)
    )
    weights = [numpy_helper.from_array(value, name) for name, value in constants.items()]
    graph = helper.make_graph(nodes, "fissure", inputs, outputs, weights)
    # onnx's default IR version and opset are newer than onnxruntime supports.
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])
    return bytes(model.SerializeToString())
