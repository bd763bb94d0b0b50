"""A `.pt2` file from `torch.export.save`."""

import os
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from numpy.typing import NDArray
from torch.export.passes import move_to_device_pass
from torch.export.pt2_archive import PT2ArchiveReader, constants
from torch.utils._pytree import tree_leaves

from fissure.engine.core.errors import InputError
from fissure.exporters.graph.error_handling import wrap_errors
from fissure.exporters.graph.torch_graph import OPSET
from fissure.exporters.loaders.converted import Converted, require_one_input

_EXECUTABLE_ENTRY_MARKERS = (
    constants.CUSTOM_OBJ_FILENAME_PREFIX,
    constants.OPAQUE_OBJ_FILENAME_PREFIX,
    constants.AOTINDUCTOR_DIR,
)


def convert_program(path: Path) -> Converted:
    program = _load_program(path)
    require_one_input(len(program.graph_signature.user_inputs))
    if len(program.graph_signature.user_outputs) != 1:
        raise InputError(f"{path} has several outputs. Export a module that returns only its class scores.")
    with wrap_errors("torch cannot export this program to ONNX"):
        exported = torch.onnx.export(program, opset_version=OPSET, verbose=False)
        # The guards require a dynamic batch of 2 or more, but the program also runs a batch of 1.
        module = program.module(check_guards=False)
    assert exported is not None
    input_spec = program.call_spec.in_spec

    def run_model(batch: NDArray[Any]) -> NDArray[Any]:
        arguments, kwargs = input_spec.unflatten([torch.from_numpy(batch)])
        with torch.no_grad():
            return np.asarray(tree_leaves(module(*arguments, **kwargs))[0].numpy())

    return Converted(exported.model_proto, run_model)


def _load_program(path: Path) -> Any:
    """Call `torch.export.load` without unpickling objects or loading compiled code."""
    with wrap_errors(f"Cannot read {path} as a file from torch.export.save"):
        with PT2ArchiveReader(str(path)) as archive:
            # torch looks up entries case-insensitively.
            entry_names = " ".join(archive.get_file_names()).lower()
        if any(marker in entry_names for marker in _EXECUTABLE_ENTRY_MARKERS):
            raise InputError(
                f"{path} contains pickled objects or compiled code, which fissure does not load."
            )
        with patch.dict(os.environ, TORCH_FORCE_WEIGHTS_ONLY_LOAD="1"):
            return move_to_device_pass(torch.export.load(path), "cpu")
