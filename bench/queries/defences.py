"""Defences that mislead query attacks without adding robustness, as edits of an ONNX logit model."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper, version_converter


class GraphBuilder:
    """Collects nodes for `graph`. A number passed as an input becomes a float32 initializer."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.graph, self.nodes = graph, list[onnx.NodeProto]()

    def add_constant(self, value: object, dtype: type = np.float32) -> str:
        name = f"defence_constant_{len(self.graph.initializer)}"
        self.graph.initializer.append(numpy_helper.from_array(np.array(value, dtype), name))
        return name

    def add_node(
        self, op_type: str, *inputs: str | float, output_count: int = 1, **attributes: object
    ) -> str:
        input_names = [value if isinstance(value, str) else self.add_constant(value) for value in inputs]
        outputs = [f"defence_{len(self.nodes)}_{index}" for index in range(output_count)]
        self.nodes.append(helper.make_node(op_type, input_names, outputs, **attributes))
        return outputs[0]


type Transform = Callable[[GraphBuilder, str], str]


class Defence(NamedTuple):
    transform_input: Transform | None = None
    transform_logits: Transform | None = None


def apply_defence(source: Path, defence: Defence, destination: Path) -> Path:
    model = onnx.load(source)
    model.ir_version = 10
    model = version_converter.convert_version(model, 20)
    graph, builder = model.graph, GraphBuilder(model.graph)
    weight_names = {tensor.name for tensor in graph.initializer}
    input_name = next(value.name for value in graph.input if value.name not in weight_names)
    new_input = defence.transform_input(builder, input_name) if defence.transform_input else input_name
    for node in graph.node:
        node.input[:] = [new_input if name == input_name else name for name in node.input]
        builder.nodes.append(onnx.NodeProto.FromString(node.SerializeToString()))
    if defence.transform_logits:
        graph.output[0].name = defence.transform_logits(builder, graph.output[0].name)
    del graph.node[:], graph.value_info[:]
    graph.node.extend(builder.nodes)
    onnx.save(model, destination)
    return destination


def add_noise(sigma: float) -> Transform:
    return lambda builder, tensor: builder.add_node(
        "Add", tensor, builder.add_node("RandomNormalLike", tensor, scale=sigma)
    )


def round_to_step(step: float) -> Transform:
    return lambda builder, tensor: builder.add_node(
        "Mul", builder.add_node("Round", builder.add_node("Div", tensor, step)), step
    )


def scale_randomly(max_factor: float) -> Transform:
    """Apply a random temperature to each row."""

    def append_nodes(builder: GraphBuilder, logits: str) -> str:
        row_max = builder.add_node("ReduceMax", logits, builder.add_constant([1], np.int64))
        return builder.add_node(
            "Mul", logits, builder.add_node("RandomUniformLike", row_max, low=1 / max_factor, high=max_factor)
        )

    return append_nodes


def round_to_percentages(builder: GraphBuilder, logits: str) -> str:
    return builder.add_node(
        "Round", builder.add_node("Mul", builder.add_node("Softmax", logits, axis=1), 100.0)
    )


def encode_one_hot(builder: GraphBuilder, logits: str) -> str:
    return builder.add_node("Hardmax", logits, axis=1)


def remap_margin(remap: Transform) -> Transform:
    """Change only the top logit. `remap` returns a positive margin, so no prediction changes."""

    def append_nodes(builder: GraphBuilder, logits: str) -> str:
        top_two = builder.add_node(
            "TopK", logits, builder.add_constant([2], np.int64), output_count=2, axis=1
        )
        top_logit, second_logit = (
            builder.add_node("Gather", top_two, builder.add_constant([i], np.int64), axis=1) for i in (0, 1)
        )
        margin = builder.add_node("Sub", top_logit, second_logit)
        is_top = builder.add_node("Cast", builder.add_node("Equal", logits, top_logit), to=TensorProto.FLOAT)
        return builder.add_node(
            "Add",
            logits,
            builder.add_node("Mul", is_top, builder.add_node("Sub", remap(builder, margin), margin)),
        )

    return append_nodes


def mirror_intervals(period: float) -> Transform:
    """AAA-linear (Chen et al. 2022)."""

    def compute_margin(builder: GraphBuilder, margin: str) -> str:
        interval_index = builder.add_node("Floor", builder.add_node("Div", margin, period))
        return builder.add_node(
            "Sub", builder.add_node("Mul", builder.add_node("Add", interval_index, 0.5), 2 * period), margin
        )

    return remap_margin(compute_margin)


def add_sine(period: float) -> Transform:
    """AAA-sine (Chen et al. 2022)."""

    def compute_margin(builder: GraphBuilder, margin: str) -> str:
        sine = builder.add_node("Sin", builder.add_node("Mul", margin, 2 * math.pi / period))
        return builder.add_node(
            "Max", builder.add_node("Add", margin, builder.add_node("Mul", sine, 0.7 * period)), 0.01
        )

    return remap_margin(compute_margin)


def create_defences(
    period: float = 6.0,
    input_sigma: float = 0.02,
    logit_sigma: float = 0.1,
    max_temperature: float = 2.0,
    coarse_step: float = 1.0,
    fine_step: float = 0.1,
) -> dict[str, Defence]:
    return {
        "aaa-linear": Defence(None, mirror_intervals(period)),
        "aaa-sine": Defence(None, add_sine(period)),
        "input-noise": Defence(add_noise(input_sigma)),
        "logit-noise": Defence(None, add_noise(logit_sigma)),
        "random-temperature": Defence(None, scale_randomly(max_temperature)),
        "input-noise-one-hot": Defence(add_noise(input_sigma), encode_one_hot),
        "coarse-logits": Defence(None, round_to_step(coarse_step)),
        "fine-logits": Defence(None, round_to_step(fine_step)),
        "whole-percentages": Defence(None, round_to_percentages),
    }
