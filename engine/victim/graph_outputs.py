"""Selection of an ONNX model's score output, and of the logits before its final activation."""

import re
from dataclasses import dataclass

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper

from fissure.engine.core.errors import InputError
from fissure.engine.victim.graph import NodeChain, create_unique_name
from fissure.engine.victim.graph_inputs import get_declared_dims

RAW_OUTPUT, SCORES = "fissure_answer", "fissure_scores"

_FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE, TensorProto.BFLOAT16)
_SCORE_NAME = re.compile(r"logit|prob|score|softmax|predict", re.IGNORECASE)
_DETECTOR_NAME = re.compile(r"box|detection|mask", re.IGNORECASE)
_FEATURE_OPERATOR = re.compile(r"Pool|ReduceMean|Normalization|Relu|Gelu|Swish|Tanh")
_FINAL_ACTIVATIONS = ("Softmax", "LogSoftmax", "Sigmoid")
_RESHAPES = ("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Normalizer")
_ORDER_PRESERVING = (*_RESHAPES, "QuantizeLinear", "DequantizeLinear")


@dataclass(frozen=True)
class ScoreOutput:
    name: str
    is_integer: bool
    class_names: tuple[str, ...] | None
    final_activation: str | None
    """The model's final operator, if its input logits are exposed to the search."""
    decision: str | None
    """The name of a predicted-class output, which may differ from the argmax, as in an SVM."""
    quantised: bool
    ends_in_features: bool


def expose_scores(graph: GraphProto, output_name: str | None, expose_logits: bool) -> ScoreOutput:
    """Replace the graph's outputs with two float32 tensors: RAW_OUTPUT, and SCORES for the search."""
    value_info = _select_output(graph, output_name)
    name, element_type = value_info.name, value_info.type.tensor_type.elem_type
    tensor_name, class_names = name, _read_class_names(graph)
    if _is_map(value_info):
        producer = _find_producer(graph, _trace_upstream(graph, tensor_name, ("Identity",)))
        if producer is None or producer.op_type != "ZipMap":
            raise InputError(
                f"The output {name} is not a tensor of class scores. Select the score output with --output."
            )
        tensor_name, element_type = producer.input[0], TensorProto.FLOAT
    elif element_type == TensorProto.STRING:
        tensor_name = _append_label_encoder(graph, tensor_name, class_names)
    elif element_type not in _FLOAT_TYPES and not _has_class_axis(value_info):
        class_names = None  # the output is the class label itself, not an index into `class_names`

    decision = _find_decision_output(graph, value_info) if class_names and output_name is None else None
    last_node = _find_producer(graph, _trace_upstream(graph, tensor_name, (*_RESHAPES, *_FINAL_ACTIVATIONS)))
    is_quantised = last_node is not None and last_node.op_type in ("QuantizeLinear", "DequantizeLinear")
    last_layer = _find_producer(graph, _trace_upstream(graph, tensor_name, _ORDER_PRESERVING))
    ends_in_features = last_layer is not None and bool(_FEATURE_OPERATOR.search(last_layer.op_type))
    tensor_name = _correct_svm_sign(graph, tensor_name, class_names)
    logits, final_activation = _find_logits(graph, tensor_name) if expose_logits else (tensor_name, None)
    decision_outputs = (
        [helper.make_tensor_value_info(decision.name, decision.type.tensor_type.elem_type, None)]
        if decision
        else []
    )
    del graph.output[:]
    graph.output.extend(decision_outputs)
    for source, output in ((tensor_name, RAW_OUTPUT), (logits, SCORES)):
        NodeChain(graph, source, len(graph.node)).append_node("Cast", to=TensorProto.FLOAT, name=output)
        graph.output.append(helper.make_tensor_value_info(output, TensorProto.FLOAT, None))
    _drop_unused_nodes(graph)
    is_integer, decision_name = (
        element_type not in _FLOAT_TYPES,
        decision_outputs[0].name if decision_outputs else None,
    )
    return ScoreOutput(
        name, is_integer, class_names, final_activation, decision_name, is_quantised, ends_in_features
    )


def _find_decision_output(graph: GraphProto, scores: ValueInfoProto) -> ValueInfoProto | None:
    if not any(node.op_type.endswith("Classifier") for node in graph.node):
        return None
    label_types = (TensorProto.INT64, TensorProto.STRING)
    other_outputs = (value for value in graph.output if value.name != scores.name)
    return next((value for value in other_outputs if value.type.tensor_type.elem_type in label_types), None)


def _correct_svm_sign(graph: GraphProto, tensor_name: str, class_names: tuple[str, ...] | None) -> str:
    """Negate the scores of a binary SVM without probabilities: its predicted class has the lower score."""
    origin = _trace_upstream(graph, tensor_name, _ORDER_PRESERVING)
    node = _find_producer(graph, origin)
    if (
        node is None
        or node.op_type != "SVMClassifier"
        or len(class_names or ()) != 2
        or origin == node.output[0]
    ):
        return tensor_name
    if any(attribute.name == "prob_a" and attribute.floats for attribute in node.attribute):
        return tensor_name
    return NodeChain(graph, tensor_name, len(graph.node)).append_node("Neg").output_name


def _select_output(graph: GraphProto, output_name: str | None) -> ValueInfoProto:
    outputs = {value.name: value for value in graph.output}
    output_summary = ", ".join(f"{name} {_format_shape(value)}".strip() for name, value in outputs.items())
    if output_name is not None:
        if output_name not in outputs:
            raise InputError(f"The model has no output named {output_name}. It has: {output_summary}.")
        return outputs[output_name]
    if _is_detector(graph):
        raise InputError(
            f"This looks like a detector or a segmenter (outputs: {output_summary}); "
            "fissure tests classifiers. If one output contains class scores, name it with --output."
        )
    usable_outputs = [value for value in graph.output if _is_per_class(value) and not _is_top_k(graph, value)]
    if not usable_outputs:
        raise InputError(
            f"No output has one score per class for each image (outputs: {output_summary}). "
            "fissure tests classifiers, not detectors, segmenters or top-k lists."
        )
    score_outputs = [
        value
        for value in usable_outputs
        if _is_map(value) or value.type.tensor_type.elem_type in _FLOAT_TYPES
    ]
    candidates = score_outputs or usable_outputs
    # Logits and their softmax count as one candidate.
    outputs_by_source = {
        _trace_upstream(graph, value.name, (*_ORDER_PRESERVING, *_FINAL_ACTIVATIONS)): value
        for value in candidates
    }
    candidates = list(outputs_by_source.values())
    if len(candidates) > 1:
        candidates = [value for value in candidates if has_score_name(value.name)]
    if len(candidates) != 1:
        raise InputError(
            f"Several outputs could be the class scores: {output_summary}. Name one with --output."
        )
    return candidates[0]


def has_score_name(name: str) -> bool:
    return bool(_SCORE_NAME.search(name)) and "aux" not in name.lower()


def _is_map(value_info: ValueInfoProto) -> bool:
    return not value_info.type.HasField("tensor_type")


def _count_non_unit_axes(value_info: ValueInfoProto) -> int:
    return sum(size != 1 for size in (get_declared_dims(value_info) or (None, None))[1:])


def _is_per_class(value_info: ValueInfoProto) -> bool:
    """Dynamic axes are accepted here. The shape is validated again on the first inference."""
    return sum(size not in (1, None) for size in (get_declared_dims(value_info) or ())[1:]) <= 1


def _has_class_axis(value_info: ValueInfoProto) -> bool:
    return _is_map(value_info) or _count_non_unit_axes(value_info) > 0


def _is_top_k(graph: GraphProto, value_info: ValueInfoProto) -> bool:
    producer = _find_producer(graph, value_info.name)
    return producer is not None and producer.op_type == "TopK" and _has_class_axis(value_info)


def _is_detector(graph: GraphProto) -> bool:
    has_boxes = any(
        len(dims := get_declared_dims(value) or ()) == 3 and dims[1] != 1 and dims[2] == 4
        for value in graph.output
    )
    has_detector_name = len(graph.output) > 1 and any(
        _DETECTOR_NAME.search(value.name) for value in graph.output
    )
    return has_boxes or has_detector_name or any(node.op_type == "NonMaxSuppression" for node in graph.node)


def _format_shape(value_info: ValueInfoProto) -> str:
    dims = get_declared_dims(value_info)
    return "" if dims is None else f"[{', '.join(str(size or '?') for size in dims)}]"


def _find_producer(graph: GraphProto, tensor_name: str) -> NodeProto | None:
    return next((node for node in graph.node if tensor_name in node.output), None)


def _read_class_names(graph: GraphProto) -> tuple[str, ...] | None:
    """Read the class labels of a scikit-learn classifier, which need not be 0, 1, 2, ..."""
    for node in reversed(graph.node):
        for attribute in node.attribute:
            if attribute.name.startswith("classlabels_"):
                return tuple(text.decode() for text in attribute.strings) or tuple(map(str, attribute.ints))
    return None


def _append_label_encoder(graph: GraphProto, tensor_name: str, class_names: tuple[str, ...] | None) -> str:
    if not class_names:
        raise InputError(
            f"The output {tensor_name} is text, and the model lists no classes. Export its scores."
        )
    index_name = create_unique_name(graph)
    graph.node.append(
        helper.make_node(
            "LabelEncoder", [tensor_name], [index_name], domain="ai.onnx.ml",
            keys_strings=class_names, values_int64s=np.arange(len(class_names)).tolist(),
        )
    )  # fmt: skip
    return index_name


def _trace_upstream(graph: GraphProto, tensor_name: str, operators: tuple[str, ...]) -> str:
    """Follow `tensor_name` upstream through nodes whose type is in `operators`, and return the source."""
    while (node := _find_producer(graph, tensor_name)) is not None and node.op_type in operators:
        tensor_name = node.input[0]
    return tensor_name


def _find_logits(graph: GraphProto, tensor_name: str) -> tuple[str, str | None]:
    """Return the input and type of a final softmax or sigmoid, whose output can saturate."""
    node = _find_producer(graph, _trace_upstream(graph, tensor_name, _ORDER_PRESERVING))
    if node is not None and node.op_type in _FINAL_ACTIVATIONS:
        return node.input[0], node.op_type
    if node is not None and node.op_type == "LinearClassifier":
        raw_node = NodeProto()
        raw_node.CopyFrom(node)
        raw_node.name, raw_node.output[:] = "", ["fissure_label", "fissure_decision"]
        for attribute in raw_node.attribute:
            if attribute.name == "post_transform" and attribute.s != b"NONE":
                attribute.s = b"NONE"
                graph.node.append(raw_node)
                return raw_node.output[1], "Softmax"
    return tensor_name, None


def _drop_unused_nodes(graph: GraphProto) -> None:
    """Remove dead nodes: unused outputs add latency, and ZipMap cannot run on a GPU."""
    if any(attribute.HasField("g") for node in graph.node for attribute in node.attribute):
        return  # subgraphs reference outer tensors implicitly
    required_names = {output.name for output in graph.output}
    while True:
        input_names = {
            name for node in graph.node if required_names.intersection(node.output) for name in node.input
        }
        if input_names <= required_names:
            break
        required_names |= input_names
    for index in reversed(range(len(graph.node))):
        if required_names.isdisjoint(graph.node[index].output):
            del graph.node[index]
