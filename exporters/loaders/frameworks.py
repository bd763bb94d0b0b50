"""Dispatch of a source to its framework's loader. Frameworks are imported lazily."""

import os
from pathlib import Path

from fissure.engine.core.errors import InputError, require_extra
from fissure.engine.model_setup import Setup
from fissure.exporters.loaders.converted import Converted
from fissure.exporters.loaders.factories import call_factory, is_factory

_TORCH_PREFIXES = ("timm:", "hf:", "torchvision:")
_SAVED_MODEL_SUFFIXES = (".pt2", ".skops", ".keras", ".h5", ".hdf5", ".tflite")
_EXTERNAL_FRAMEWORKS = ("jax", "flax", "equinox", "keras", "tensorflow")
_CHECKPOINT_MESSAGE = (
    "contains weights but no network. Pass the network as SOURCE, and this file as --weights."
)
_PICKLE_MESSAGE = (
    "is a pickle, which can run code when it is read. If you trust it, load it in a function of your own "
    "and export file.py:function. For scikit-learn, a .skops file works too."
)
_ERROR_MESSAGE_BY_SUFFIX = {
    **dict.fromkeys((".pt", ".pth", ".ckpt", ".bin", ".safetensors"), _CHECKPOINT_MESSAGE),
    **dict.fromkeys((".pkl", ".pickle", ".joblib"), _PICKLE_MESSAGE),
    ".onnx": "is ONNX already. Pass it directly to `fissure attack`.",
    ".py": "is a Python file. Specify the model factory as file.py:function.",
    ".pb": "is part of a SavedModel. Pass its parent directory as SOURCE.",
}


def locate_source(source: object, call_factories: bool = True) -> object:
    """Resolve a saved model to a Path and, if `call_factories`, a factory to its return value."""
    if not isinstance(source, str | Path):
        return source
    name, path = str(source), Path(source)
    if name.startswith(_TORCH_PREFIXES):
        return name
    if not os.path.exists(path):  # noqa: PTH110  (Path.exists raises on a name that is too long)
        if not is_factory(name):
            raise InputError(
                f"There is no file {name}. The other sources are timm:NAME, hf:NAME, torchvision:NAME, "
                "package.module:factory and file.py:factory."
            )
        return _create_model(name) if call_factories else name
    if (path / "saved_model.pb").is_file() or path.suffix in _SAVED_MODEL_SUFFIXES:
        return path
    if (path / "config.json").is_file():
        raise InputError(f"For a transformers directory, the source is hf:{path}.")
    default_message = (
        "is not a supported model: .pt2, .keras, .h5, .tflite, .skops or a SavedModel directory."
    )
    raise InputError(f"{path} {_ERROR_MESSAGE_BY_SUFFIX.get(path.suffix, default_message)}")


def _create_model(factory: str) -> object:
    try:
        model = call_factory(factory)
    except InputError as error:
        cause = error.__cause__
        if isinstance(cause, ModuleNotFoundError) and cause.name in _EXTERNAL_FRAMEWORKS:
            raise InputError(f"{error} Pass --python with an interpreter that has {cause.name}.") from cause
        raise
    if not callable(model) and "sklearn" not in _get_base_packages(model):
        raise InputError(f"{factory} returned a {type(model).__name__}, not a model.")
    return model


def is_torch(source: object) -> bool:
    if isinstance(source, str):
        return source.startswith(_TORCH_PREFIXES)
    packages = _get_base_packages(source)
    return "torch" in packages and "keras" not in packages


def _get_base_packages(model: object) -> set[str]:
    return {base.__module__.partition(".")[0] for base in type(model).__mro__}


def convert_model(source: object, setup: Setup) -> Converted:
    """Convert a result of `locate_source`, other than a torch module, with its framework's converter."""
    packages, suffix = _get_base_packages(source), source.suffix if isinstance(source, Path) else None
    if isinstance(source, Path) and suffix == ".pt2":
        with require_extra("torch"):
            from fissure.exporters.loaders.torch_program import convert_program
        return convert_program(source)
    if suffix == ".skops" or "sklearn" in packages:
        with require_extra("sklearn"):
            from fissure.exporters.loaders.sklearn import convert_sklearn
        return convert_sklearn(source)
    if isinstance(source, Path) or "keras" in packages:
        with require_extra("tensorflow"):
            from fissure.exporters.loaders.tensorflow import convert_tensorflow
        return convert_tensorflow(source, setup.output)
    if packages & {"tensorflow", "torch"} or not callable(source):
        raise InputError(
            f"Cannot convert an in-memory {type(source).__name__}. Save the model, and export the file."
        )
    from fissure.exporters.loaders.jax import convert_jax

    return convert_jax(source, setup)
