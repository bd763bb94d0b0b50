"""The attack runtime. `evaluate` is the main entry point."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from fissure.engine.core.errors import InputError, ServerError

# onnxruntime reads ORT_DISABLE_TELEMETRY once, at its first import.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

if TYPE_CHECKING:
    from fissure.engine.api.benchmark import run_benchmark
    from fissure.engine.api.comparison import compare, compare_bases
    from fissure.engine.api.evaluation import evaluate, inspect
    from fissure.engine.api.mitigations import measure_mitigations
    from fissure.engine.api.verification import verify
    from fissure.engine.job.job import Progress
    from fissure.engine.model_setup import Setup
    from fissure.engine.report.pages import write_report
    from fissure.engine.results.result import Result
    from fissure.engine.results.run import Run, load_run

__all__ = [
    "InputError",
    "Progress",
    "Result",
    "Run",
    "ServerError",
    "Setup",
    "compare",
    "compare_bases",
    "evaluate",
    "inspect",
    "load_run",
    "measure_mitigations",
    "run_benchmark",
    "verify",
    "write_report",
]

_MODULES = {
    "evaluate": "api.evaluation",
    "inspect": "api.evaluation",
    "Progress": "job.job",
    "Run": "results.run",
    "load_run": "results.run",
    "compare": "api.comparison",
    "compare_bases": "api.comparison",
    "measure_mitigations": "api.mitigations",
    "run_benchmark": "api.benchmark",
    "verify": "api.verification",
    "write_report": "report.pages",
    "Setup": "model_setup",
    "Result": "results.result",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `fissure --help` does not wait for onnxruntime and numba."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
