"""Loading of a model that is written as `file.py:function`."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import module_from_spec, spec_from_file_location
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from fissure.engine.core.errors import InputError, get_first_line
from fissure.engine.victim.remote.config import PYTHON_SOURCE


def load_callable(source: str) -> Callable[..., Any]:
    """Return the callable that `source` names.

    A class, or a function without required parameters, is called as a factory, and its result is returned.
    """
    match = PYTHON_SOURCE.fullmatch(source)
    assert match
    file, name = Path(match[1]), match[2]
    if not file.is_file():
        raise InputError(f"There is no Python file at {file}.")
    if not name:
        raise InputError(f"Name the function or torch module in {file}, as in {file}:predict.")
    directory = file.resolve().parent
    try:
        with prepend_import_path(directory):
            attribute = attrgetter(name)(import_file(file.resolve()))
            function = attribute() if _is_factory(attribute) else attribute
    except (Exception, SystemExit) as error:
        raise InputError(
            f"Cannot load {source} ({type(error).__name__}: {get_first_line(error)})."
        ) from error
    if not callable(function):
        raise InputError(
            f"{source} resolves to a {type(function).__name__}. It must be a function that takes a batch, "
            "a torch module, or a function without parameters that returns either."
        )
    if str(directory) not in sys.path:
        sys.path.append(str(directory))  # for imports that run only when the function is called
    return function  # type: ignore[no-any-return]


def _is_factory(attribute: object) -> bool:
    if not inspect.isfunction(attribute):
        return inspect.isclass(attribute)
    return all(
        parameter.default is not parameter.empty or parameter.kind is parameter.VAR_KEYWORD
        for parameter in inspect.signature(attribute).parameters.values()
    )


@contextmanager
def prepend_import_path(directory: Path) -> Iterator[None]:
    """Put `directory` first on `sys.path`, so that user code can import its sibling modules."""
    sys.path.insert(0, str(directory))
    try:
        yield
    finally:
        sys.path.remove(str(directory))


def import_file(file: Path) -> ModuleType:
    # The prefix prevents a file such as `random.py` from replacing the module of that name.
    spec = spec_from_file_location(f"fissure_source_{file.stem}", file)
    assert spec and spec.loader
    module = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
