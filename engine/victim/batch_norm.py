"""The running statistics of a graph's first BatchNormalization, which record its training data's scale."""

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from fissure.engine.core.arrays import Floats
from fissure.engine.device.network import Network
from fissure.engine.victim.graph import PIXELS, NodeChain

_OUTPUT_NAMES = ["fissure_activations", "fissure_running_mean", "fissure_running_variance"]
_WEIGHTED_OPERATORS = ("Conv", "Gemm", "MatMul")


def extract_first_batch_norm(model: ModelProto) -> ModelProto | None:
    """Return the subgraph up to the first BatchNormalization, with that node's inputs as outputs.

    Return None if more than one weighted layer precedes it: deeper statistics depend little on the input
    scale.
    """
    graph = model.graph
    batch_norm = next((node for node in graph.node if node.op_type == "BatchNormalization"), None)
    if batch_norm is None:
        return None
    tensor_names = [batch_norm.input[index] for index in (0, 3, 4)]
    nodes = _find_ancestors(graph, tensor_names)
    required_names = {*tensor_names, *(name for node in nodes for name in node.input)}
    has_subgraph = any(attribute.HasField("g") for node in nodes for attribute in node.attribute)
    if has_subgraph or sum(node.op_type in _WEIGHTED_OPERATORS for node in nodes) > 1:
        return None
    subgraph = helper.make_graph(
        nodes,
        "first_batch_norm",
        [value for value in graph.input if value.name in required_names],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in _OUTPUT_NAMES],
        [tensor for tensor in graph.initializer if tensor.name in required_names],
    )
    for tensor, name in zip(tensor_names, _OUTPUT_NAMES, strict=True):
        NodeChain(subgraph, tensor, len(subgraph.node)).append_node("Cast", to=TensorProto.FLOAT, name=name)
    return helper.make_model(
        subgraph, ir_version=model.ir_version, opset_imports=model.opset_import, functions=model.functions
    )


def _find_ancestors(graph: GraphProto, tensor_names: list[str]) -> list[NodeProto]:
    required_names, nodes = set(tensor_names), []
    for node in reversed(graph.node):
        if required_names.intersection(node.output):
            required_names.update(node.input)
            nodes.append(node)
    return nodes[::-1]


def measure_mismatch(network: Network, inputs: Floats, batch_size: int) -> float:
    """Measure the distance of the activations for `inputs` from the running statistics (0 if equal).

    It is the sum of two medians over channels: the absolute log ratio of the standard deviations, and the
    mean shift in standard deviations.
    """
    moments = []
    for start in range(0, len(inputs), batch_size):
        batch = np.resize(inputs[start : start + batch_size], (batch_size, *inputs.shape[1:]))
        activations, running_mean, running_variance = network.run({PIXELS: batch}, _OUTPUT_NAMES)
        channel_values = activations.swapaxes(0, 1).reshape(len(running_mean), -1)
        moments.append(
            (channel_values.mean(axis=1), np.vecdot(channel_values, channel_values) / channel_values.shape[1])
        )
    mean, mean_square = np.array(moments, np.float64).mean(axis=0)
    is_active = running_variance > 1e-6 * running_variance.max()
    if not is_active.any():
        return np.inf
    variance_ratio = np.maximum(mean_square - mean**2, 1e-30)[is_active] / running_variance[is_active]
    mean_shift = np.abs(mean - running_mean)[is_active] / np.sqrt(running_variance[is_active])
    return float(np.median(np.abs(np.log(variance_ratio))) / 2 + np.median(mean_shift))
