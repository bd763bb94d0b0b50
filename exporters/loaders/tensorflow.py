"""Conversion of Keras 3 models, TensorFlow SavedModels and TFLite files, with tf2onnx."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import keras
import numpy as np
import onnx
import tensorflow as tf
import tf2onnx
from numpy.typing import NDArray
from onnx import GraphProto, TensorProto, helper, numpy_helper

from fissure.exporters.graph.error_handling import wrap_errors
from fissure.exporters.loaders.converted import OPSET, Converted, require_one_input, select_output


def convert_tensorflow(source: Any, output: str | None) -> Converted:
    if not isinstance(source, Path):
        converted = _convert_keras(source, output)
    elif source.suffix == ".tflite":
        converted = _convert_tflite(source, output)
    elif (source / "saved_model.pb").is_file():
        converted = _convert_saved_model(source, output)
    else:
        hint = "If it has custom layers, load it in a function and export file.py:function."
        with wrap_errors(f"Keras cannot load {source}", hint):
            model = keras.saving.load_model(source, compile=False, safe_mode=True)
        converted = _convert_keras(model, output)
    _replace_erfc(converted.graph.graph)
    return converted


def _convert_keras(model: Any, output_name: str | None) -> Converted:
    if getattr(model, "outputs", None):
        require_one_input(len(model.inputs))
        (images,) = model.inputs
        output_names = getattr(model, "output_names", None) or [model.layers[-1].name]
        model = keras.Model(
            images, model.outputs[output_names.index(select_output(output_names, output_name))]
        )
        shape, dtype = images.shape, images.dtype
    else:
        with wrap_errors("The Keras model has no known input shape", "Call it on a batch first."):
            shape, dtype = model.get_build_config()["input_shape"], "float32"
    with wrap_errors("Keras cannot export this model to ONNX"), TemporaryDirectory() as directory:
        path = str(Path(directory, "model.onnx"))
        signature = [keras.InputSpec(dtype, (None, *shape[1:]))]
        model.export(path, format="onnx", verbose=False, input_signature=signature, opset_version=OPSET)
        graph = onnx.load(path)
    return Converted(graph, lambda batch: np.asarray(keras.ops.convert_to_numpy(model(batch))))


def _convert_saved_model(directory: Path, output_name: str | None) -> Converted:
    with wrap_errors(f"TensorFlow cannot load {directory} and its serving_default signature"):
        model = tf.saved_model.load(str(directory))
        signature = model.signatures["serving_default"]
    inputs = signature.structured_input_signature[1]
    require_one_input(len(inputs))
    ((input_name, spec),) = inputs.items()
    output_name = select_output(list(signature.structured_outputs), output_name)

    def compute_scores(images: Any) -> Any:
        # The closure references `model`, so that the signature's variables are not garbage-collected.
        return model.signatures["serving_default"](**{input_name: images})[output_name]

    with wrap_errors("tf2onnx cannot convert this model"):
        graph, _ = tf2onnx.convert.from_function(tf.function(compute_scores), [spec], opset=OPSET)
    return Converted(graph, lambda batch: np.asarray(compute_scores(tf.constant(batch))))


def _convert_tflite(path: Path, output_name: str | None) -> Converted:
    with wrap_errors(f"TensorFlow cannot load {path}"):
        interpreter = tf.lite.Interpreter(model_path=str(path))
    require_one_input(len(interpreter.get_input_details()))
    (input_details,) = interpreter.get_input_details()
    outputs = {details["name"]: details for details in interpreter.get_output_details()}
    output_details = outputs[select_output(list(outputs), output_name)]
    with wrap_errors("tf2onnx cannot convert this model"):
        model, _ = tf2onnx.convert.from_tflite(str(path), output_names=[output_details["name"]], opset=OPSET)

    # A scale of 0 means that the tensor is not quantised.
    (scale, zero_point), (output_scale, output_zero_point) = (
        input_details["quantization"],
        output_details["quantization"],
    )
    input_range = None
    if scale:
        dtype_limits = np.iinfo(input_details["dtype"])
        input_range = (scale * (dtype_limits.min - zero_point), scale * (dtype_limits.max - zero_point))
        _convert_io_to_float(model.graph, model.graph.input[0], "QuantizeLinear", input_details)
    if output_scale:
        _convert_io_to_float(model.graph, model.graph.output[0], "DequantizeLinear", output_details)

    def run_model(batch: NDArray[Any]) -> NDArray[Any]:
        if scale:
            batch = np.clip(np.round(batch / scale) + zero_point, dtype_limits.min, dtype_limits.max).astype(
                input_details["dtype"]
            )
        interpreter.resize_tensor_input(input_details["index"], batch.shape)
        interpreter.allocate_tensors()
        interpreter.set_tensor(input_details["index"], batch)
        interpreter.invoke()
        scores = np.asarray(interpreter.get_tensor(output_details["index"]))
        return (scores.astype(np.float32) - output_zero_point) * output_scale if output_scale else scores

    is_quantised = any(
        len(tensor["quantization_parameters"]["scales"]) for tensor in interpreter.get_tensor_details()
    )
    return Converted(model, run_model, is_quantised=is_quantised, input_range=input_range)


def _convert_io_to_float(
    graph: GraphProto, value_info: onnx.ValueInfoProto, operator: str, details: dict[str, Any]
) -> None:
    """Insert `operator` so that the quantised input or output `value_info` has float32 values."""
    scale, zero_point = details["quantization"]
    float_name = f"{value_info.name}/real"
    constants = {
        f"{float_name}/scale": np.array(scale, np.float32),
        f"{float_name}/zero": np.array(zero_point, details["dtype"]),
    }
    graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in constants.items())
    if operator == "QuantizeLinear":
        graph.node.insert(0, helper.make_node(operator, [float_name, *constants], [value_info.name]))
    else:
        graph.node.append(helper.make_node(operator, [value_info.name, *constants], [float_name]))
    value_info.name, value_info.type.tensor_type.elem_type = float_name, TensorProto.FLOAT


def _replace_erfc(graph: GraphProto) -> None:
    """Keras's GELU uses Erfc, which ONNX lacks and tf2onnx leaves in the graph."""
    for index, node in reversed(list(enumerate(graph.node))):
        if node.op_type == "Erfc":
            output_name = node.output[0]
            node.op_type, node.output[0] = "Erf", f"{output_name}/erf"
            graph.initializer.append(numpy_helper.from_array(np.array(1, np.float32), f"{output_name}/one"))
            graph.node.insert(
                index + 1, helper.make_node("Sub", [f"{output_name}/one", node.output[0]], [output_name])
            )
