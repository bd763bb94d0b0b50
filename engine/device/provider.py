"""Execution providers other than CPU and CUDA. They run search inference; kernels run on the CPU."""

import functools
import hashlib
import importlib
import importlib.util
from typing import Any

import onnxruntime as ort
import platformdirs

from fissure.engine.core.errors import DeviceError
from fissure.engine.device.cpu import Accelerator, SessionSpec

_SUFFIX = "ExecutionProvider"
_ALIASES = {"directml": "dml"}
PLUGINS = ("webgpu", "openvino")
"""Providers that are separate packages, named onnxruntime-ep-NAME."""


def get_short_name(provider: str) -> str:
    name = provider.lower().removesuffix(_SUFFIX.lower())
    return _ALIASES.get(name, name)


def list_installed_providers() -> list[str]:
    """Return the short names of the installed providers. A listed provider may still fail to load."""
    builtin_names = [get_short_name(provider) for provider in ort.get_available_providers()]
    plugin_names = [name for name in PLUGINS if importlib.util.find_spec(f"onnxruntime_ep_{name}")]
    # Azure's provider runs no operators of its own.
    return [name for name in dict.fromkeys(builtin_names + plugin_names) if name != "azure"]


@functools.cache  # a library can be registered only once
def _find_plugin_devices(name: str) -> list[Any] | None:
    """Return the first device of the plugin provider `name`, or None for a built-in provider."""
    if not importlib.util.find_spec(f"onnxruntime_ep_{name}"):
        return None
    ort.register_execution_provider_library(
        name, importlib.import_module(f"onnxruntime_ep_{name}").get_library_path()
    )
    return [device for device in ort.get_ep_devices() if get_short_name(device.ep_name) == name][:1]


def _get_tensorrt_options(model: bytes, spec: SessionSpec) -> dict[str, str]:
    """Return the options for one cached TensorRT engine that covers all batch sizes of `spec`."""

    def format_shapes(batch_size: int | None) -> str:
        return ",".join(
            f"{name}:{'x'.join(map(str, (batch_size or shape[0], *shape[1:])))}"
            for name, shape in spec.input_shapes.items()
        )

    # onnxruntime's cache key covers only the graph structure, so each set of weights needs a directory.
    digest = hashlib.sha256(model + format_shapes(None).encode()).hexdigest()
    cache_directory = platformdirs.user_cache_path("fissure") / "tensorrt" / digest
    cache_directory.mkdir(parents=True, exist_ok=True)
    return {
        "trt_profile_min_shapes": format_shapes(1),
        "trt_profile_opt_shapes": format_shapes(None),
        "trt_profile_max_shapes": format_shapes(None),
        # The digest does not cover weights in external files.
        "trt_engine_cache_enable": str(not spec.has_external_weights),
        "trt_engine_cache_path": str(cache_directory),
    }


class ProviderDevice(Accelerator):
    """The clean pass and verification stay on the CPU, since many providers lower the precision."""

    def __init__(self, name: str) -> None:
        self.name = name
        if name not in list_installed_providers():
            hint = f" Run: pip install onnxruntime-ep-{name}" if name in PLUGINS else ""
            raise DeviceError(
                f"The provider {name} is not installed. "
                f"This onnxruntime has only: {', '.join(list_installed_providers())}.{hint}"
            )
        self._plugin_devices = _find_plugin_devices(name)
        if self._plugin_devices == []:
            raise DeviceError(f"The provider {name} is installed, but detected no supported hardware.")

    def describe(self) -> str:
        return f"{self.name} (kernels on the CPU)"

    def open_search_session(
        self, model: bytes, options: ort.SessionOptions, spec: SessionSpec
    ) -> ort.InferenceSession:
        providers = None
        if self._plugin_devices:
            options.add_provider_for_devices(self._plugin_devices, {})
        else:
            provider_options = _get_tensorrt_options(model, spec) if self.name == "tensorrt" else {}
            names = [name for name in ort.get_available_providers() if get_short_name(name) == self.name]
            providers = [(name, provider_options) for name in names]
        session = ort.InferenceSession(model, options, providers=providers, enable_fallback=0)
        if get_short_name(session.get_providers()[0]) != self.name:
            raise DeviceError(f"The provider {self.name} is installed, but its libraries did not load.")
        return session
