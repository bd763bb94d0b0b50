"""Sources written as `package.module:factory` or `file.py:factory`."""

import importlib
import inspect
from operator import attrgetter
from pathlib import Path

from fissure.engine.victim.python_source import import_file, prepend_import_path
from fissure.exporters.graph.error_handling import wrap_errors


def is_factory(source: str) -> bool:
    module_name, _, name = source.rpartition(":")
    return bool(module_name) and all(part.isidentifier() for part in name.split("."))


def call_factory(source: str) -> object:
    """Call the named function or class without arguments. Return any other attribute unchanged."""
    module_name, _, name = source.rpartition(":")
    path = Path(module_name).resolve() if module_name.endswith(".py") else None
    with prepend_import_path(path.parent if path else Path.cwd()):
        with wrap_errors(f"Cannot import {module_name}"):
            module = import_file(path) if path else importlib.import_module(module_name)
        with wrap_errors(f"Cannot find {name} in {module_name}"):
            attribute = attrgetter(name)(module)
        if not (inspect.isroutine(attribute) or inspect.isclass(attribute)):
            return attribute
        with wrap_errors(f"Calling {source} without arguments failed"):
            return attribute()
