"""The Model and Runner for an endpoint that takes one encoded image and responds in JSON."""

import base64
import json
from dataclasses import dataclass
from typing import Any

import numpy as np
import urllib3

from fissure.engine.core.arrays import Floats, Shape
from fissure.engine.core.errors import InputError, UnreadableImageError
from fissure.engine.core.preprocessing import UNIT, Preprocessing
from fissure.engine.core.validation import format_flag
from fissure.engine.data.image_codec import encode_image
from fissure.engine.data.images import ImageDataset
from fissure.engine.data.resize_config import ResizeConfig
from fissure.engine.device.cpu import Device
from fissure.engine.model_setup import Setup
from fissure.engine.victim.model import Model, Runner, infer_shape_from_images
from fissure.engine.victim.model_outputs import ModelOutputs
from fissure.engine.victim.partial_outputs import Vocabulary
from fissure.engine.victim.remote.client import Client, RequestError
from fissure.engine.victim.remote.json_outputs import (
    DecisionChecker,
    Kind,
    ResponseSelection,
    SelectionError,
    select_prediction,
)

_DEFAULT_FIELDS = {"multipart": "file", "base64": "image", "raw": ""}
_MAX_PROBE_ATTEMPTS = 16


@dataclass(frozen=True)
class RequestEncoder:
    request_format: str
    field: str

    def encode(self, image: Floats) -> tuple[bytes, dict[str, str]]:
        """Return the body and headers. PNG is lossless, so the server decodes exactly the attack's pixels."""
        content = encode_image(image, eight_bit=True)
        if self.request_format == "raw":
            body, content_type = content, "image/png"
        elif self.request_format == "multipart":
            fields = {self.field: ("image.png", content, "image/png")}
            body, content_type = urllib3.encode_multipart_formdata(fields)
        else:
            document: Any = base64.b64encode(content).decode()
            for key in reversed(self.field.split(".")):
                document = [document] if key == "0" else {key: document}
            body, content_type = json.dumps(document).encode(), "application/json"
        return body, {"Content-Type": content_type, "Accept": "application/json"}

    @property
    def flags(self) -> str:
        return f"--request-format {self.request_format}" + f" --request-field {self.field}" * bool(self.field)


@dataclass
class UploadRunner(Runner):
    is_remote = True

    model: UploadModel
    preprocessing: Preprocessing

    def __call__(self, images: Floats) -> ModelOutputs:
        model, (image,) = self.model, self.preprocessing.apply(images)

        def parse_response(body: bytes, _: object) -> tuple[Any, ModelOutputs]:
            response = json.loads(body)
            return response, model.selection.decode(response, model.vocabulary)

        response, outputs = model.client.request(
            "", parse_response, lambda error: False, *model.encoder.encode(image), rows=1
        )
        model.decision_checker.check_response(response, outputs)
        return outputs

    @property
    def max_rows(self) -> int:
        return 1


@dataclass(kw_only=True)
class UploadModel(Model):
    client: Client
    encoder: RequestEncoder
    selection: ResponseSelection
    decision_checker: DecisionChecker

    def cancel(self) -> None:
        self.client.throttle.shutdown("The run was interrupted.")

    def create_runner(self, preprocessing: Preprocessing, device: Device, dynamic_batch: bool) -> Runner:
        return UploadRunner(self, preprocessing)


def open_upload_model(client: Client, setup: Setup, images: ImageDataset | None) -> UploadModel:
    preprocessing = _resolve_preprocessing(setup)
    request_format = setup.request_format or "multipart"
    encoder = RequestEncoder(request_format, setup.request_field or _DEFAULT_FIELDS[request_format])
    shape = _resolve_shape(setup, images)
    selection = _probe_endpoint(client, encoder, _load_probe(images, shape), setup.response_path)
    worker_count = client.client_config.workers
    return UploadModel(
        name=client.url,
        sha256=None,
        setup=setup,
        shape=shape,
        preprocessing=preprocessing,
        preprocessing_source="the convention for uploads: the server applies its own",
        includes_preprocessing=True,
        has_integer_input=True,
        has_integer_output=selection.kind == Kind.LABEL,
        is_half_precision=True,  # the precision is unknown, and server-side batching affects rounding
        fixed_batch=1,
        thread_count=worker_count,
        vocabulary=Vocabulary(setup.class_names),
        properties={
            "server": f"{encoder.flags}, up to {worker_count} requests in flight",
            "input": f"a PNG file of {shape[1]}x{shape[2]} {'grey' if shape[0] == 1 else 'RGB'} pixels",
            "output": f"--response-path {client.redact_token(selection.path)}",
        },
        client=client,
        encoder=encoder,
        selection=selection,
        decision_checker=DecisionChecker(selection),
    )


def _resolve_preprocessing(setup: Setup) -> Preprocessing:
    names = [name for name in ("mean", "std", "layout", "input", "output") if getattr(setup, name)]
    if names := names + ["preprocess"] * (setup.preprocess not in (None, UNIT.name)):
        raise InputError(
            f"{format_flag(names[0])} does not apply to this URL, which is sent image files and does its own "
            "preprocessing. --response-path selects its output. For tensors, the URL must end in "
            "/v2/models/NAME."
        )
    return UNIT.swap_channels() if setup.channels == "bgr" else UNIT


def _resolve_shape(setup: Setup, images: ImageDataset | None) -> Shape:
    error = InputError(
        "The endpoint declares no input size, and there is no uniform image size of at most 1,024 to use. "
        "Pass the size to upload as --size H,W, preferably that of the model."
    )
    if setup.size:
        channels, height, width = (images.get_native_shape()[0] if images else 3), *setup.size
    else:
        channels, height, width = infer_shape_from_images(images, error)
    return 1 if channels == 1 else 3, height, width


def _load_probe(images: ImageDataset | None, shape: Shape) -> Floats:
    """Prefer a real image: for a blank one, a service with a confidence threshold may return nothing."""
    for index in range(min(len(images or ()), _MAX_PROBE_ATTEMPTS)):
        assert images
        try:
            return images.load(index, ResizeConfig(shape, "crop", 1.0, "bilinear"))
        except UnreadableImageError:
            continue
    return np.zeros(shape, np.float32)


def _probe_endpoint(
    client: Client, encoder: RequestEncoder, image: Floats, path: str | None
) -> ResponseSelection:
    def parse_response(body: bytes, _: object) -> ResponseSelection:
        excerpt = client.sanitise_text(body[:4096].decode(errors="replace"))
        try:
            return select_prediction(json.loads(body), path)
        except SelectionError as error:
            raise InputError(f"{client.url} returned {excerpt}. {client.redact_token(str(error))}") from None
        except ValueError:
            raise InputError(
                f"{client.url} returned {excerpt}, which is not JSON. Check the URL, or parse the response "
                "in a Python callable: file.py:function."
            ) from None

    client.query_counter.add("preflight", 1)
    try:
        return client.request(
            "", parse_response, lambda error: not error.is_temporary, *encoder.encode(image), rows=1
        )
    except RequestError as error:
        hint = "the URL's path" if error.status in (404, 405) else "--request-format and --request-field"
        raise InputError(
            f"{client.url} {error.message}. It was sent a POST with {encoder.flags}. Check {hint}. "
            "The formats are multipart, raw and base64."
        ) from None
