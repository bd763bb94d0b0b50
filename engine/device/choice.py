"""Device selection. A requested device is tested, and never replaced by another."""

import contextlib
import ctypes
import importlib.metadata
import importlib.util
import io
import sys

import onnxruntime as ort
from onnx import helper

from fissure.engine.core.errors import DeviceError, get_first_line
from fissure.engine.device.cpu import Device, SessionSpec
from fissure.engine.device.provider import ProviderDevice, get_short_name, list_installed_providers
from fissure.engine.device.small_models import build_small_model

_WHEEL_SUFFIXES = ("", "-gpu", "-directml", "-openvino", "-qnn", "-rocm", "-migraphx", "-training")
_MIN_DRIVER_VERSION = 13000  # CUDA 13.0, in the driver's encoding


def choose_device(name: str) -> tuple[Device, list[str]]:
    """Return the device for `name`, and a note if `auto` could not use a GPU."""
    name = get_short_name(name)
    if name != "auto":
        try:
            return open_device(name), []
        except DeviceError as error:
            raise DeviceError(f"Cannot use --device {name}. {error}") from error
    if get_driver_version() is None:
        return Device(), []
    try:
        return open_device("cuda"), []
    except DeviceError as error:
        return Device(), [f"An NVIDIA driver is installed, but the CPU is used. {error}"]


def open_device(name: str) -> Device:
    if name == "cpu":
        return Device()
    try:
        # onnxruntime prints load failures to stdout; DeviceError reports them instead.
        with contextlib.redirect_stdout(io.StringIO()):
            device = _open_cuda() if name == "cuda" else ProviderDevice(name)
            ort.set_default_logger_severity(4)
            device.open_search_session(_build_test_model(), ort.SessionOptions(), SessionSpec({"x": (1,)}))
    except DeviceError:
        raise
    except Exception as error:  # drivers and providers raise their own exception types
        raise DeviceError(f"Initialisation of {name} failed: {get_first_line(error)}") from error
    return device


def _open_cuda() -> Device:
    driver_version = get_driver_version()
    if driver_version is None:
        raise DeviceError("No NVIDIA driver was found. Install driver version 580 or later.")
    if driver_version < _MIN_DRIVER_VERSION:
        version = f"{driver_version // 1000}.{driver_version % 1000 // 10}"
        raise DeviceError(
            f"The NVIDIA driver supports CUDA {version}, not 13. Update it to series 580 or later."
        )
    if "cuda" not in list_installed_providers():
        raise DeviceError(
            "The onnxruntime in use has no CUDA provider. "
            "Run: pip uninstall -y onnxruntime onnxruntime-gpu && pip install onnxruntime-gpu"
        )
    if not importlib.util.find_spec("numba_cuda"):
        raise DeviceError('numba-cuda is not installed. In your fissure checkout, run: pip install ".[cuda]"')
    from fissure.engine.device.cuda import CudaDevice

    ort.preload_dlls()
    return CudaDevice()


def get_driver_version() -> int | None:
    """Return the CUDA version from the driver library, which is faster than importing numba's target."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    return version.value if driver.cuDriverGetVersion(ctypes.byref(version)) == 0 else None


def find_onnxruntime_wheels() -> dict[str, str]:
    """Return the version of each installed wheel. They install to one directory, so they conflict."""
    wheels = {}
    for suffix in _WHEEL_SUFFIXES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            wheels[f"onnxruntime{suffix}"] = importlib.metadata.version(f"onnxruntime{suffix}")
    return wheels


def _build_test_model() -> bytes:
    return build_small_model([helper.make_node("Relu", ["x"], ["y"])], ("x", [1]), ("y", [1]))
