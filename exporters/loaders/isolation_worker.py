"""Worker process of `isolation`: converts a model, then runs it on request. Messages are JSON lines.

It runs as a script with `python -P`, in an environment that may lack fissure and its dependencies. So it
may import, directly or transitively, only the standard library, numpy, onnx and the converter.
"""

import json
import os
import sys
from dataclasses import asdict
from pathlib import Path
from types import ModuleType
from typing import TextIO


def serve_requests(directory: Path, requests: TextIO, responses: TextIO) -> None:
    import numpy as np
    import onnx

    from fissure.engine.core.errors import InputError
    from fissure.engine.model_setup import Setup
    from fissure.exporters.graph.error_handling import wrap_errors
    from fissure.exporters.loaders.frameworks import convert_model, locate_source

    request = json.loads(requests.readline())
    try:
        converted = convert_model(locate_source(request["source"]), Setup.from_values(request["setup"]))
        with wrap_errors("Cannot save the converted model"):
            onnx.save(converted.graph, directory / "graph.onnx")
        metadata = {"is_quantised": converted.is_quantised, "input_range": converted.input_range}
        print(json.dumps(metadata | {"configured_setup": asdict(converted.configured_setup)}), file=responses)
        for _ in requests:
            with wrap_errors("The source model fails on a batch of images"):
                np.save(
                    directory / "output.npy",
                    converted.run(np.load(directory / "input.npy")),
                    allow_pickle=False,
                )
            print("{}", file=responses)
    except InputError as error:
        cause = error.__cause__
        if request["is_external_environment"] and isinstance(cause, ModuleNotFoundError):
            message = f"{sys.executable} cannot import {cause.name}. Install it in that environment."
        else:
            message = str(error)
        print(json.dumps({"error": message}), file=responses)


if __name__ == "__main__":
    package = sys.modules["fissure"] = ModuleType("fissure")
    package.__path__ = [str(Path(__file__).parents[2])]
    # Redirect stdout to stderr, so that framework output is not parsed as a response.
    with os.fdopen(os.dup(1), "w", buffering=1) as response_stream:
        os.dup2(2, 1)
        serve_requests(Path(sys.argv[1]), sys.stdin, response_stream)
