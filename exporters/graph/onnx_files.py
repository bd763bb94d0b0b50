"""Atomic writing of ONNX files, without machine-specific metadata."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnx
from onnx.external_data_helper import set_external_data

from fissure.engine.core.errors import InputError

MAX_EMBEDDED_BYTES = 2_000_000_000
"""A protocol buffer is limited to 2 GiB."""
_SMALL_TENSOR_BYTES = 1024
"""Smaller tensors, such as shapes and axes, stay embedded so that shape inference can read them."""


def strip_metadata(model: onnx.ModelProto) -> None:
    """Remove the converters' metadata, which contains stack traces and local paths."""
    _clear_metadata(model)
    model.graph.name = "main"
    _strip_graph_metadata(model.graph)
    for function in model.functions:
        _strip_graph_metadata(function)


def _strip_graph_metadata(graph: onnx.GraphProto | onnx.FunctionProto) -> None:
    graph_values = (
        (*graph.input, *graph.output, *graph.initializer) if isinstance(graph, onnx.GraphProto) else ()
    )
    for proto in (graph, *graph_values, *graph.value_info, *graph.node):
        _clear_metadata(proto)
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _strip_graph_metadata(attribute.g)


def _clear_metadata(proto: Any) -> None:
    proto.ClearField("doc_string")
    proto.ClearField("metadata_props")


@contextmanager
def stage_output(model: onnx.ModelProto, output_path: Path) -> Iterator[Path]:
    """Yield a temporary file with `model`, and move it to `output_path` unless the `with` block raises.

    It is staged in a temporary directory, because the model refers to its external data by file name.
    """
    needs_external_data = sum(len(tensor.raw_data) for tensor in model.graph.initializer) > MAX_EMBEDDED_BYTES
    data_path = output_path.with_name(f"{output_path.name}.data")
    try:
        existing_parent = next(
            directory for directory in output_path.absolute().parents if directory.exists()
        )
        with TemporaryDirectory(prefix=".export-", dir=existing_parent) as directory:
            staged_path = Path(directory, output_path.name)
            if needs_external_data:
                # `save_as_external_data` rejects a name that exists in the working directory.
                for tensor in model.graph.initializer:
                    if len(tensor.raw_data) >= _SMALL_TENSOR_BYTES:
                        set_external_data(tensor, data_path.name)
            onnx.save(model, staged_path)
            yield staged_path
            output_path.parent.mkdir(parents=True, exist_ok=True)
            if needs_external_data:
                shutil.copymode(staged_path, Path(directory, data_path.name))  # onnx sets mode 0600
                Path(directory, data_path.name).replace(data_path)
            staged_path.replace(output_path)
    except OSError as error:
        raise InputError(f"Cannot write {output_path}: {error.strerror or error}.") from error
