"""The versions of fissure and of the libraries that affect its results."""

import importlib.metadata
import platform

import onnxruntime


def get_versions() -> dict[str, str]:
    packages = {
        name: importlib.metadata.version(name) for name in ("fissure", "numba", "numpy", "onnx", "pillow")
    }
    return packages | {"onnxruntime": onnxruntime.__version__, "python": platform.python_version()}
