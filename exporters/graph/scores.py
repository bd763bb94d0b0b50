"""Detection of a classifier's output kind, and removal of its final activation."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, NodeProto

from fissure.engine.core.arrays import Floats
from fissure.engine.core.errors import InputError

_VALUE_PRESERVING_OPS = ("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
_QUANTISATION_OPS = ("QuantizeLinear", "DequantizeLinear")
_OUTPUT_KIND_BY_OP = {"Softmax": "probabilities", "Sigmoid": "sigmoid"}


def reshape_to_rows(scores: NDArray[Any], image_count: int) -> Floats:
    """Reshape `scores` to [image_count, classes]. Raise InputError if they are not class scores."""
    if scores.shape[:1] != (image_count,) or sum(size > 1 for size in scores.shape[1:]) > 1:
        raise InputError(
            f"{image_count} image(s) produced an output of shape {scores.shape}, which is not one score per "
            "class for each. fissure tests classifiers, not detectors or segmenters."
        )
    if scores.dtype.kind != "f":
        raise InputError(f"The model returns {scores.dtype} values. Export it with its class scores instead.")
    return scores.reshape(image_count, -1).astype(np.float32)


def infer_output_kind(scores: Floats) -> str:
    """Infer the output kind from the values in `scores`."""
    is_in_unit_range = scores.min() >= 0 and scores.max() <= 1
    if scores.shape[1] > 1:
        return (
            "probabilities"
            if is_in_unit_range and np.allclose(scores.sum(axis=1), 1, atol=2e-3)
            else "logits"
        )
    if is_in_unit_range:
        raise InputError("The model returns one score per image. Pass --output-kind sigmoid or logit.")
    return "logit"


def find_final_activation(graph: GraphProto) -> str | None:
    """Return `probabilities` if the graph ends in a softmax, `sigmoid` if in a sigmoid, otherwise None."""
    node = _find_last_node(graph, (*_VALUE_PRESERVING_OPS, *_QUANTISATION_OPS))
    return _OUTPUT_KIND_BY_OP.get(node.op_type) if node else None


def remove_final_activation(graph: GraphProto) -> bool:
    """Remove a final softmax or sigmoid. A quantised one is kept, as its rounding affects the scores."""
    node = _find_last_node(graph, _VALUE_PRESERVING_OPS)
    if node is None or node.op_type not in _OUTPUT_KIND_BY_OP:
        return False
    node.op_type = "Identity"
    del node.attribute[:]
    return True


def _find_last_node(graph: GraphProto, skipped_ops: tuple[str, ...]) -> NodeProto | None:
    producers = {name: node for node in graph.node for name in node.output}
    node = producers.get(graph.output[0].name)
    while node is not None and node.op_type in skipped_ops:
        node = producers.get(node.input[0])
    return node


def apply_softmax(logits: Floats) -> Floats:
    exponentials: Floats = np.exp(logits - logits.max(axis=1, keepdims=True))
    exponentials /= exponentials.sum(axis=1, keepdims=True)
    return exponentials


def apply_sigmoid(logits: Floats) -> Floats:
    return np.exp(-np.logaddexp(np.float32(0), -logits))
