"""The sources and command of a run, with which it can be repeated and verified."""

import os
import shlex
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from fissure.engine.core.validation import format_flag
from fissure.engine.preflight.result import PreflightResult
from fissure.engine.results.run import CLASSES_FILE
from fissure.engine.scheduler.run_config import RunConfig
from fissure.engine.victim.remote.config import is_url


def describe_sources(model: object, data: object, preflight: PreflightResult) -> dict[str, Any]:
    """Return the paths and `Setup` fields from which `verify` reopens `model` and `data`."""
    opened_model, preprocessing = preflight.model, preflight.preprocessing
    setup = replace(opened_model.setup, class_names=None)
    if setup.preprocessing is None:
        setup = replace(setup, preprocess=preprocessing.name, channels="bgr" if preprocessing.bgr else "rgb")
    if opened_model.is_size_inferred:
        setup = replace(setup, size=opened_model.shape[1:])
    return {
        "model": opened_model.name if is_url(model) else _get_absolute_path(model),
        "data": _get_absolute_path(data),
        "setup": {
            name: np.asarray(value).tolist() for name, value in asdict(setup).items() if value is not None
        },
    }


def _get_absolute_path(source: object) -> str | None:
    return str(Path(source).absolute()) if isinstance(source, str | os.PathLike) else None


def format_command(
    model: object, data: object, output_directory: Path, config: RunConfig, setup_values: Mapping[str, Any],
    classes_directory: Path,
) -> str | None:  # fmt: skip
    """Return the command that repeats the run in a new directory, or None for an in-memory input."""
    sources = [
        model,
        data,
        *(s for s in (config.labels, config.pairs, config.baseline, config.baseline_model) if s is not None),
    ]
    if not all(isinstance(source, str | os.PathLike) for source in sources):
        return None
    argv = ["fissure", "attack", *(f"./{path}" if str(path)[0] == "-" else path for path in (model, data))]
    setup_flags = (
        ("--classes", value and str(classes_directory / CLASSES_FILE))
        if name == "class_names"
        else (format_flag(name), value)
        for name, value in setup_values.items()
    )
    for flag, value in (*setup_flags, *config.iter_flags()):
        if value is not None and value is not False:
            argv += [flag] if value is True else [flag, ",".join(map(str, np.ravel(value)))]
    directory = output_directory if output_directory.name not in ("", "..") else output_directory.resolve()
    return shlex.join(map(str, [*argv, "--out", f"{directory}-again"]))
