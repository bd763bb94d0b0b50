"""ONNX graph transformations that give every model the same input: NCHW pixels in [0, 1]."""

from itertools import count
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto, helper, numpy_helper, version_converter

from fissure.engine.core.errors import InputError, get_first_line
from fissure.engine.core.preprocessing import Preprocessing, to_channel_array
from fissure.engine.victim.graph_inputs import BYTE_TYPES, ImageInput, read_input

PIXELS = "pixels"
_MIN_OPSET = 7  # required by onnxruntime, and for broadcasting in the inserted nodes


class NodeChain:
    """Inserts a sequence of nodes into `graph`, each consuming the previous node's output."""

    def __init__(self, graph: GraphProto, source: str, insert_index: int) -> None:
        self.graph, self.output_name, self._insert_index = graph, source, insert_index

    def append_node(
        self, operator: str, *constants: np.ndarray, name: str = "", **attributes: Any
    ) -> NodeChain:
        inputs = [self.output_name, *(add_constant(self.graph, constant) for constant in constants)]
        self.output_name = name or create_unique_name(self.graph)
        self.graph.node.insert(
            self._insert_index, helper.make_node(operator, inputs, [self.output_name], **attributes)
        )
        self._insert_index += 1
        return self


def create_unique_name(graph: GraphProto) -> str:
    existing_names = {name for node in graph.node for name in (*node.input, *node.output)}
    existing_names |= {tensor.name for tensor in graph.initializer}
    return next(name for index in count() if (name := f"fissure_{index}") not in existing_names)


def add_constant(graph: GraphProto, value: np.ndarray) -> str:
    name = create_unique_name(graph)
    graph.initializer.append(numpy_helper.from_array(value, name))
    return name


def rename_tensor(graph: GraphProto, name: str) -> str:
    """Rename the tensor `name`, if it exists, to a unique name, and return that name."""
    new_name = create_unique_name(graph)
    _rename_recursively(graph, name, new_name)
    return new_name


def _rename_recursively(graph: GraphProto, old_name: str, new_name: str) -> None:
    for node in graph.node:
        for names in (node.input, node.output):
            if old_name in names:
                names[:] = [new_name if name == old_name else name for name in names]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _rename_recursively(attribute.g, old_name, new_name)
    for values in (graph.input, graph.output, graph.value_info, graph.initializer):
        for value in values:
            if value.name == old_name:
                value.name = new_name


def wrap_input(
    model: ModelProto,
    preprocessing: Preprocessing,
    layout: str | None = None,
    size: tuple[int, int] | None = None,
) -> ModelProto:
    """Return a copy of `model` that takes `pixels` and applies preprocessing, layout and dtype."""
    image_input = read_input(model, layout, size)
    if not preprocessing.supports_channels(image_input.shape[0]):
        raise InputError(
            f"{preprocessing.flags} is incompatible with the model, which takes {image_input.shape[0]} "
            "channel(s)."
        )
    wrapped_model = _copy_and_upgrade(model)
    graph = wrapped_model.graph
    rename_tensor(graph, PIXELS)
    input_name = read_input(wrapped_model, layout, size).name

    chain = NodeChain(graph, PIXELS, insert_index=0)
    _add_preprocessing(chain, preprocessing, image_input)
    if image_input.layout == "nhwc":
        chain.append_node("Transpose", perm=[0, 2, 3, 1])
    channel_count, *spatial_dims = image_input.shape
    dims = (*spatial_dims, channel_count) if image_input.layout == "nhwc" else image_input.shape
    if image_input.dims != dims or not image_input.has_batch_axis:
        chain.append_node(
            "Reshape", np.array([-1] * image_input.has_batch_axis + [*image_input.dims], np.int64)
        )
    chain.append_node("Cast", to=image_input.element_type, name=input_name)

    # Also remove initializers listed as inputs: they prevent constant folding in onnxruntime.
    del graph.input[:]
    graph.input.append(
        helper.make_tensor_value_info(
            PIXELS, TensorProto.FLOAT, [image_input.batch or "N", *image_input.shape]
        )
    )
    return wrapped_model


def _copy_and_upgrade(model: ModelProto) -> ModelProto:
    model_copy = ModelProto()
    model_copy.CopyFrom(model)
    model_copy.ir_version = max(model_copy.ir_version, 4)  # IR < 4 requires listing every weight as an input
    opset = next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), None)
    if opset is not None and opset < _MIN_OPSET:
        try:
            return version_converter.convert_version(model_copy, _MIN_OPSET)
        except Exception as error:  # the converter's errors share no base class
            raise InputError(
                f"The model has opset {opset} and cannot be upgraded ({get_first_line(error)}): "
                "export it again."
            ) from error
    if opset is None:
        model_copy.opset_import.append(helper.make_opsetid("", 13))
    return model_copy


def _add_preprocessing(chain: NodeChain, preprocessing: Preprocessing, image_input: ImageInput) -> None:
    if preprocessing.bgr and image_input.shape[0] == 3:
        chain.append_node("Gather", np.array([2, 1, 0], np.int64), axis=1)
    if preprocessing.scale != 1:
        chain.append_node("Mul", np.array(preprocessing.scale, np.float32))
    if any(preprocessing.mean):
        chain.append_node("Sub", to_channel_array(preprocessing.mean))
    if set(preprocessing.std) != {1}:
        chain.append_node("Div", to_channel_array(preprocessing.std))
    if image_input.element_type in BYTE_TYPES:
        if preprocessing.scale != 255 or any(preprocessing.mean) or set(preprocessing.std) != {1}:
            raise InputError(
                f"The model takes integer input, so {preprocessing.flags} cannot apply. Omit it."
            )
        chain.append_node("Add", np.array(0.5, np.float32))  # Cast truncates, so adding 0.5 rounds


def make_batch_dynamic(wrapped_model: ModelProto) -> None:
    """Replace a fixed batch size with a dynamic axis. The caller must validate the outputs."""
    graph = wrapped_model.graph
    batch_axis = graph.input[0].type.tensor_type.shape.dim[0]
    fixed_batch = batch_axis.dim_value or 1
    batch_axis.dim_param = "N"
    del graph.value_info[:]
    for output in graph.output:
        for axis in output.type.tensor_type.shape.dim[:1]:
            axis.dim_param = "N"

    constants = {tensor.name: tensor for tensor in graph.initializer}
    constants |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    input_dependents = {PIXELS}
    for node in graph.node:
        if input_dependents.isdisjoint(node.input):
            continue
        input_dependents.update(node.output)
        shape_tensor = constants.get(node.input[1]) if node.op_type == "Reshape" else None
        if shape_tensor is None or shape_tensor.data_type != TensorProto.INT64 or shape_tensor.external_data:
            continue
        target_dims = numpy_helper.to_array(shape_tensor).tolist()
        if target_dims[:1] == [fixed_batch]:
            # Without `allowzero`, a size of 0 copies the input dimension.
            node.input[1] = add_constant(graph, np.array([0, *target_dims[1:]], np.int64))
            del node.attribute[:]
