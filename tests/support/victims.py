"""Victims with analytically known outputs, as callables and as ONNX files."""

from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from fissure.engine.generator import Generator


@dataclass
class LinearVictim:
    """Integer weights on integer pixel levels, so that every float32 sum is exact in any order."""

    weights: np.ndarray
    bias: np.ndarray
    shape: tuple

    @classmethod
    def create_random(cls, shape=(3, 8, 10), classes=4, seed=0):
        weights = np.random.default_rng(seed).integers(-2, 3, (int(np.prod(shape)), classes))
        return cls(weights.astype(np.float32), -128 * weights.sum(axis=0).astype(np.float32), shape)

    def __call__(self, batch):
        levels = np.rint(batch.reshape(len(batch), -1) * 255)
        return ((levels @ self.weights + self.bias) / 256).astype(np.float32)

    def generate_images(self, image_count, seed=0, spread=20):
        """Return `image_count` NHWC uint8 images within 128 ± `spread`, and their labels."""
        channels, height, width = self.shape
        rng = np.random.default_rng(seed)
        images = rng.integers(128 - spread, 129 + spread, (image_count, height, width, channels)).astype(
            np.uint8
        )
        return images, self(to_nchw_pixels(images)).argmax(axis=1)

    def save(self, path, **options):
        onnx.save(self.build_graph(**options), path)
        return path

    def save_surrogate(self, path, noise=0):
        """Write a `fissure export --gradient` model. `noise` is the standard deviation on the weights."""
        noisy_weights = self.weights + np.random.default_rng(1).normal(0, noise, self.weights.shape)
        constants = {"matrix": noisy_weights * 255 / 256, "bias": -noisy_weights.sum(axis=0) / 2}
        nodes = [
            ("Flatten", ["pixels"], "flat", {}),
            ("Gemm", ["flat", "matrix", "bias"], "logits", {}),
            ("Gemm", ["weights", "matrix"], "back", {"transB": 1}),
            ("Shape", ["pixels"], "shape", {}),
            ("Reshape", ["back", "shape"], "gradient", {}),
        ]
        class_shape = self.bias.shape
        graph = build_onnx_model(
            nodes,
            {"pixels": self.shape, "weights": class_shape},
            {"logits": class_shape, "gradient": self.shape},
            constants,
        )
        onnx.save(graph, path)
        return path

    def build_graph(self, layout="nchw", dtype=np.float32, head=(), batch="N", opset=18, output_dims=None):
        """`head` lists (operator, constants, attributes) that follow the logits. uint8 inputs are 0..255."""
        channels, height, width = self.shape
        dims = {
            "nchw": self.shape,
            "nhwc": (height, width, channels),
            "plain": (height, width),
            "flat": (channels * height * width,),
        }[layout]
        weights = self.weights
        if layout == "nhwc":
            weights = weights.reshape(*self.shape, -1).transpose(1, 2, 0, 3).reshape(weights.shape)
        scaling_steps = [] if dtype == np.uint8 else [("Mul", [np.float32(255)], {}), ("Round", [], {})]
        steps = [
            ("Cast", [], {"to": TensorProto.FLOAT}),
            ("Reshape", [np.array([-1 if batch == "N" else batch, len(weights)])], {}),
            *(scaling_steps if opset >= 11 else scaling_steps[:1]),
            ("MatMul", [weights], {}),
            ("Add", [self.bias], {}),
            ("Div", [np.float32(256)], {}),
            *head,
        ]
        return build_sequential_model(
            steps, dtype, [batch, *dims], output_dims or [batch, weights.shape[1]], opset
        )


def build_sequential_model(steps, dtype, input_dims, output_dims, opset=18):
    """Build a model in which each node's output is the next one's input. Step i writes t<i+1>."""
    nodes, constants = [], []
    for step_index, (operator, values, attributes) in enumerate(steps):
        constant_names = [f"c{step_index}_{value_index}" for value_index in range(len(values))]
        constants += [
            numpy_helper.from_array(np.asarray(value), name)
            for value, name in zip(values, constant_names, strict=True)
        ]
        nodes.append(
            helper.make_node(
                operator, [f"t{step_index}", *constant_names], [f"t{step_index + 1}"], **attributes
            )
        )
    operator, _, attributes = steps[-1]
    output_type = TensorProto.INT64 if operator == "ArgMax" else attributes.get("to", TensorProto.FLOAT)
    input_info = helper.make_tensor_value_info(
        "t0", helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), input_dims
    )
    output_info = helper.make_tensor_value_info(f"t{len(steps)}", output_type, output_dims)
    graph = helper.make_graph(nodes, "test", [input_info], [output_info], constants)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)])


def build_onnx_model(nodes, inputs, outputs, constants):
    """Build a model from (operator, inputs, output, attributes) nodes. Shapes omit the batch axis."""

    def create_value_infos(shapes):
        return [
            helper.make_tensor_value_info(
                name, TensorProto.INT64 if name == "target" else TensorProto.FLOAT, ["N", *shape]
            )
            for name, shape in shapes.items()
        ]

    graph = helper.make_graph(
        [
            helper.make_node(operator, input_names, [output], **attributes)
            for operator, input_names, output, attributes in nodes
        ],
        "test",
        create_value_infos(inputs),
        create_value_infos(outputs),
        [numpy_helper.from_array(np.asarray(value, np.float32), name) for name, value in constants.items()],
    )
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])


def write_linear_generator(path, shape, targets=(), table=None):
    """Write a generator whose perturbation is tanh(latent), or tanh(latent + `table[target]`)."""
    targets = tuple(targets)
    target_inputs = {"target": ()} if len(targets) > 1 else {}
    shift_nodes = (
        [("Gather", ["table", "target"], "shift", {})]
        if target_inputs
        else [("Identity", ["zero"], "shift", {})]
    )
    constants = {
        "zero": 0,
        "high": 1,
        "table": np.zeros((len(targets), *shape)) if table is None else table,
    }
    decoder_nodes = [*shift_nodes, ("Add", ["latent", "shift"], "sum", {}), ("Tanh", ["sum"], "output", {})]
    backward_nodes = [
        ("Mul", ["output", "output"], "square", {}),
        ("Sub", ["high", "square"], "slope", {}),
        ("Mul", ["weights", "slope"], "gradient", {}),
    ]
    latent_inputs, outputs = {"latent": shape} | target_inputs, {"output": shape}
    graphs = (
        build_onnx_model(
            [("Mul", ["pixels", "zero"], "latent", {})],
            {"pixels": shape} | target_inputs,
            {"latent": shape},
            constants,
        ),
        build_onnx_model(decoder_nodes, latent_inputs, outputs, constants),
        build_onnx_model(
            [*decoder_nodes, *backward_nodes],
            latent_inputs | {"weights": shape},
            outputs | {"gradient": shape},
            constants,
        ),
    )
    Generator(
        "tremba", shape, shape, targets, 0.1, {}, *(graph.SerializeToString() for graph in graphs)
    ).save(path)
    return path


def write_identity_flow(path, shape):
    """Write a flow whose encoder and decoder are the identity."""
    encoder, decoder = (
        build_onnx_model(
            [("Identity", [source], result, {})], {source: shape}, {result: shape}, {}
        ).SerializeToString()
        for source, result in (("pixels", "latent"), ("latent", "output"))
    )
    Generator("advflow", shape, shape, (), 0, {}, encoder, decoder).save(path)
    return path


def to_nchw_pixels(images):
    return images.transpose(0, 3, 1, 2) / np.float32(255)


def get_outcomes(run):
    return [
        (result.label, result.status, result.queries, result.prediction, result.linf)
        for result in run.results
    ]


def count_reported_rows(run):
    return run.summary["total_queries"] + sum(run.summary["other_queries"].values())
