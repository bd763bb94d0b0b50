"""The Model and Runner implementations for an Open Inference Protocol server."""

import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper

from fissure.engine.core.arrays import Floats
from fissure.engine.core.errors import InputError
from fissure.engine.core.preprocessing import Preprocessing
from fissure.engine.data.images import ImageDataset
from fissure.engine.device.cpu import Device
from fissure.engine.device.network import Network
from fissure.engine.model_setup import Setup
from fissure.engine.victim.graph import PIXELS, wrap_input
from fissure.engine.victim.graph_inputs import BYTE_TYPES, ImageInput, read_input
from fissure.engine.victim.model import Model, Runner
from fissure.engine.victim.model_outputs import ModelOutputs
from fissure.engine.victim.onnx_file import resolve_input
from fissure.engine.victim.partial_outputs import Vocabulary
from fissure.engine.victim.remote.client import Client
from fissure.engine.victim.remote.config import ClientConfig
from fissure.engine.victim.remote.endpoint import Endpoint, fetch_metadata
from fissure.engine.victim.remote.tensors import DTYPES
from fissure.engine.victim.remote.upload import open_upload_model
from fissure.engine.victim.victim import QueryCounter

_INPUT_SPEC = re.compile(r"(.+):(\w+):\[?((?:(?:-1|N|\d{1,9}), ?)*(?:-1|N|\d{1,9}))]?", re.IGNORECASE)
_INPUT_USAGE = "--input NAME:TYPE:SHAPE, such as --input pixels:FP32:N,3,224,224"
_REQUEST_TENSOR = "sent"


@dataclass
class RemoteRunner(Runner):
    is_remote = True

    model: RemoteModel
    adapter: Network
    """Converts pixels to the server's input, with the same graph nodes as for a local file."""

    def __call__(self, images: Floats) -> ModelOutputs:
        model = self.model
        (values,) = self.adapter.run({PIXELS: images}, [_REQUEST_TENSOR])
        return model.endpoint.predict(values, len(images), model.fixed_batch is None, model.vocabulary)

    @property
    def max_rows(self) -> int:
        return self.model.endpoint.max_rows


@dataclass(kw_only=True)
class RemoteModel(Model):
    endpoint: Endpoint
    identity_model: onnx.ModelProto

    def cancel(self) -> None:
        self.endpoint.client.throttle.shutdown("The run was interrupted.")

    def probe_server(self) -> bool:
        image_input = read_input(self.identity_model, self.setup.layout, self.shape[1:])
        return self.endpoint.accepts_input(_create_black_input(image_input), image_input.batch or 1)

    def create_runner(self, preprocessing: Preprocessing, device: Device, dynamic_batch: bool) -> Runner:
        wrapped_model = wrap_input(self.identity_model, preprocessing, self.setup.layout, self.shape[1:])
        return RemoteRunner(self, Network(wrapped_model.SerializeToString(), device))


def open_remote_model(
    url: str,
    setup: Setup,
    images: ImageDataset | None,
    client_config: ClientConfig,
    query_counter: QueryCounter,
) -> Model:
    client = Client(url, client_config, query_counter, is_upload=bool(setup.upload_fields))
    if not client.uses_open_inference:
        return open_upload_model(client, setup, images)
    input_name, datatype, dims = (
        _parse_input_spec(setup.input) if setup.input else _read_input_metadata(client)
    )
    identity_model = _build_identity_model(datatype, dims)
    image_input, is_size_inferred, preprocessing, source = resolve_input(
        identity_model, setup, "flags", images
    )
    endpoint = Endpoint(
        client, input_name, datatype, _create_black_input(image_input), image_input.batch or 1, setup.output
    )
    model_name = client.url.rpartition("/v2/models/")[2].partition("/")[0]
    encoding = "binary tensors" if endpoint.binary else "JSON"
    return RemoteModel(
        name=client.url,
        sha256=None,
        version=f"{model_name} {endpoint.version or ''}".strip(),
        setup=setup,
        shape=image_input.shape,
        preprocessing=preprocessing,
        preprocessing_source=source,
        is_size_inferred=is_size_inferred,
        has_integer_input=image_input.element_type in BYTE_TYPES,
        has_integer_output=endpoint.output_selection.scores is None,
        is_half_precision=True,  # the precision is unknown, and server-side batching affects rounding
        fixed_batch=image_input.batch,
        thread_count=client_config.workers,
        vocabulary=Vocabulary(setup.class_names),
        properties={
            "server": f"{encoding}, up to {client_config.workers} requests in flight",
            "input": replace(image_input, name=input_name).describe(),
            "output": ", ".join(endpoint.output_selection.names),
        },
        endpoint=endpoint,
        identity_model=identity_model,
    )


def _create_black_input(image_input: ImageInput) -> NDArray[Any]:
    dims = [image_input.batch or 1] * image_input.has_batch_axis + [*image_input.dims]
    return np.zeros(dims, helper.tensor_dtype_to_np_dtype(image_input.element_type))


def _parse_input_spec(text: str) -> tuple[str, str, list[int]]:
    if not (match := _INPUT_SPEC.fullmatch(text.strip())):
        raise InputError(f"--input is {text!r}. Give it as {_INPUT_USAGE}.")
    return match[1], match[2].upper(), [int(size) for size in match[3].upper().replace("N", "-1").split(",")]


def _read_input_metadata(client: Client) -> tuple[str, str, list[int]]:
    inputs = fetch_metadata(client).get("inputs")
    if isinstance(inputs, list) and len(inputs) > 1:
        inputs = [tensor for tensor in inputs if not (isinstance(tensor, dict) and tensor.get("optional"))]
    match inputs:
        case [{"name": str(name), "datatype": str(datatype), "shape": [*dims]}] if dims:
            return _parse_input_spec(f"{name}:{datatype}:{','.join(map(str, dims))}")
        case [_, _, *_]:
            raise InputError(
                f"The model has {len(inputs or ())} inputs. "
                f"If only the image is needed, name it as {_INPUT_USAGE}."
            )
    raise InputError(
        f"The server does not describe the model's input. "
        f"Check the model's name in the URL, or pass {_INPUT_USAGE}.{client.version_hint}"
    )


def _build_identity_model(datatype: str, dims: list[int]) -> onnx.ModelProto:
    """Build an Identity graph whose input matches the server's."""
    if datatype not in DTYPES:
        raise InputError(
            f"The input's type is {datatype}. fissure sends FP32, FP16, FP64, UINT8, INT32 or INT64."
        )
    element_type = helper.np_dtype_to_tensor_dtype(DTYPES[datatype])
    input_info = helper.make_tensor_value_info(
        "image", element_type, [size if size > 0 else None for size in dims]
    )
    node = helper.make_node("Identity", ["image"], [_REQUEST_TENSOR])
    graph = helper.make_graph(
        [node], "identity", [input_info], [helper.make_tensor_value_info(_REQUEST_TENSOR, element_type, None)]
    )
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])
