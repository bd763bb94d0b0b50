"""Opening a model from any supported source, and choosing its device."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fissure.engine.core.arrays import Floats
from fissure.engine.core.errors import InputError
from fissure.engine.core.validation import format_flag
from fissure.engine.data.images import ImageDataset
from fissure.engine.device.choice import choose_device
from fissure.engine.device.cpu import Device
from fissure.engine.model_setup import Setup
from fissure.engine.victim.callable_model import open_callable
from fissure.engine.victim.model import Model
from fissure.engine.victim.onnx_file import open_onnx
from fissure.engine.victim.python_source import load_callable
from fissure.engine.victim.remote.config import ClientConfig, is_callable_source, is_url
from fissure.engine.victim.victim import QueryCounter

type ModelSource = str | Path | Callable[[Floats], Any]


def is_onnx_source(source: object) -> bool:
    return not (is_callable_source(source) or is_url(source))


def choose_model_device(name: str, source: ModelSource) -> tuple[Device, list[str]]:
    if is_onnx_source(source):
        return choose_device(name)
    if name not in ("auto", "cpu"):
        raise InputError(
            f"--device {name} cannot apply to a callable or a served model, which has its own device."
        )
    return Device(), []


def open_model(
    source: ModelSource,
    setup: Setup,
    images: ImageDataset | None,
    client_config: ClientConfig,
    query_counter: QueryCounter,
) -> Model:
    if is_url(source):
        from fissure.engine.victim.remote.model import open_remote_model

        return open_remote_model(str(source), setup, images, client_config, query_counter)
    if server_fields := ["input"] if setup.input else setup.upload_fields:
        raise InputError(f"{format_flag(server_fields[0])} applies only to a model URL.")
    if is_callable_source(source):
        if images is None:
            raise InputError("A callable declares no input shape, so `images` is required to infer it.")
        function = source if callable(source) else load_callable(str(source))
        return open_callable(function, setup, images, client_config, query_counter)
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"The model must be the path of an .onnx file, a URL or a callable, not {type(source).__name__}."
        )
    return open_onnx(Path(source), setup, images)
