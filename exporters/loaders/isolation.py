"""Running a converter in a subprocess, optionally in another Python environment.

jax2onnx installs an onnxruntime wheel that would overwrite fissure's. TensorFlow's logs cannot be disabled.
"""

import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from fissure.engine.core.errors import InputError
from fissure.engine.model_setup import Setup
from fissure.exporters.loaders.converted import Converted

_WORKER_PATH = Path(__file__).with_name("isolation_worker.py")


def needs_subprocess(source: object) -> bool:
    return isinstance(source, Path) and source.suffix not in (".pt2", ".skops")


@contextmanager
def convert_in_subprocess(source: object, setup: Setup, python: Path | None) -> Iterator[Converted]:
    """Convert `source` in a worker process. The result's `run` is valid until the `with` block exits."""
    if not isinstance(source, str | Path):
        raise InputError("--python does not support an in-memory model. Pass a model file or a factory.")
    with (
        TemporaryDirectory() as directory_name,
        _start_worker(python or Path(sys.executable), Path(directory_name)) as worker,
    ):
        directory = Path(directory_name)

        def run_model(batch: NDArray[Any]) -> NDArray[Any]:
            np.save(directory / "input.npy", batch)
            _send_request(worker, directory, {})
            return np.asarray(np.load(directory / "output.npy"))

        try:
            request = {
                "source": str(source),
                "setup": asdict(setup),
                "is_external_environment": python is not None,
            }
            metadata = _send_request(worker, directory, request)
            configured_setup = Setup.from_values(metadata.pop("configured_setup"))
            yield Converted(onnx.load(directory / "graph.onnx"), run_model, configured_setup, **metadata)
        finally:
            worker.kill()


def _start_worker(python: Path, directory: Path) -> subprocess.Popen[bytes]:
    with (directory / "log").open("wb") as log:
        try:
            # -P omits the script directory from sys.path, where jax.py etc. would shadow real packages.
            command = [str(python), "-P", str(_WORKER_PATH), str(directory)]
            return subprocess.Popen(
                command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log
            )
        except OSError as error:
            raise InputError(
                f"Cannot run {python}: {error.strerror}. --python must name an interpreter."
            ) from error


def _send_request(
    worker: subprocess.Popen[bytes], directory: Path, request: dict[str, Any]
) -> dict[str, Any]:
    assert worker.stdin and worker.stdout
    with suppress(BrokenPipeError):
        worker.stdin.write(json.dumps(request).encode() + b"\n")
    try:
        response: dict[str, Any] = json.loads(worker.stdout.readline())
    except ValueError:
        last_log_line = (directory / "log").read_text(errors="replace").strip().rpartition("\n")[2]
        raise InputError(
            f"The converter's process sent no response ({last_log_line or 'its log is empty'}). "
            "Its environment needs Python 3.14 or later, onnx and the converter."
        ) from None
    if "error" in response:
        raise InputError(response["error"])
    return response
