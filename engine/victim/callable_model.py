"""Adapter for a Python callable that takes a batch of images."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fissure.engine.core.arrays import Floats
from fissure.engine.core.errors import InputError, ModelError
from fissure.engine.core.preprocessing import UNIT, Preprocessing
from fissure.engine.core.tasks import EMBEDDING
from fissure.engine.data.images import ImageDataset
from fissure.engine.device.cpu import Device
from fissure.engine.model_setup import Setup
from fissure.engine.victim.callable_retries import ThrottledFunction
from fissure.engine.victim.model import Model, Runner, infer_shape_from_images
from fissure.engine.victim.model_outputs import ModelOutputs
from fissure.engine.victim.partial_outputs import Vocabulary
from fissure.engine.victim.remote.config import ClientConfig
from fissure.engine.victim.torch_module import TorchFunction, convert_tensor, is_torch_module
from fissure.engine.victim.victim import QueryCounter


@dataclass
class CallableRunner(Runner):
    model: CallableModel
    preprocessing: Preprocessing

    @property
    def max_rows(self) -> int | None:
        return self.model.max_rows

    def _create_batch(self, images: Floats) -> Floats:
        batch = self.preprocessing.apply(images)  # a copy, so `function` may mutate it
        return np.ascontiguousarray(
            batch.transpose(0, 2, 3, 1) if self.model.setup.layout == "nhwc" else batch
        )

    def __call__(self, images: Floats) -> ModelOutputs:
        output = convert_tensor(self.model.function(lambda: self._create_batch(images), len(images)))
        try:
            return self.model.vocabulary.parse_output(output)
        except (TypeError, ValueError, RuntimeError, LookupError) as error:
            raise ModelError(
                "The callable must return an array of scores, a row per image; or for each image a label, "
                f"or a list of (label, score): {error}"
            ) from error


@dataclass(kw_only=True)
class CallableModel(Model):
    function: ThrottledFunction
    max_rows: int | None

    def cancel(self) -> None:
        self.function.throttle.shutdown("The run was interrupted.")

    def create_runner(self, preprocessing: Preprocessing, device: Device, dynamic_batch: bool) -> Runner:
        return CallableRunner(self, preprocessing)


def open_callable(
    function: Callable[[Floats], Any],
    setup: Setup,
    images: ImageDataset,
    client_config: ClientConfig,
    query_counter: QueryCounter,
) -> CallableModel:
    name = getattr(function, "__qualname__", type(function).__qualname__)
    module = (
        TorchFunction(function, setup.output, setup.task != EMBEDDING) if is_torch_module(function) else None
    )
    # With `max_rate` or `max_queries` set, measuring the best batch size would consume the query quota.
    max_rows = min(client_config.max_rate, client_config.max_queries)
    if setup.size:
        shape = (images.get_native_shape()[0], *setup.size)
    else:
        shape = infer_shape_from_images(
            images, InputError("A callable declares no input size. Give it as size=(H, W).")
        )
    preprocessing = setup.preprocessing or (UNIT.swap_channels() if setup.channels == "bgr" else UNIT)
    if not preprocessing.supports_channels(shape[0]):
        raise ModelError(f"{preprocessing.flags} is incompatible with images with {shape[0]} channel(s).")
    return CallableModel(
        name=name,
        sha256=None,
        setup=setup,
        shape=shape,
        preprocessing=preprocessing,
        preprocessing_source="flags" if setup.preprocessing else "the convention for callables",
        includes_preprocessing=module is None,  # most modules expect normalised input
        is_half_precision=module is not None and module.is_half_precision,
        thread_count=1,
        vocabulary=Vocabulary(setup.class_names),
        properties={"input": f"float32 [N, {', '.join(map(str, shape))}]", "output": "the return value"},
        function=ThrottledFunction(module or function, name, client_config, query_counter, bool(module)),
        max_rows=max(int(max_rows), 1) if math.isfinite(max_rows) else None,
    )
