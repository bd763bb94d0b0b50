"""A torch module as a self-contained ONNX graph with a dynamic batch."""

from collections.abc import Sequence

import onnx
import torch
from torch import Tensor, nn

from fissure.exporters.graph.error_handling import suppress_output, wrap_errors
from fissure.exporters.graph.onnx_files import strip_metadata

OPSET = 20


def export_torch_graph(
    module: nn.Module, inputs: Sequence[Tensor], input_names: Sequence[str], output_names: Sequence[str]
) -> onnx.ModelProto:
    """Export with a dynamic axis 0. `inputs` need a batch size above 1, as torch specialises size 1."""
    with suppress_output(), wrap_errors("torch cannot export this model to ONNX"):
        program = torch.onnx.export(
            module,
            tuple(inputs),
            input_names=input_names,
            output_names=output_names,
            opset_version=OPSET,
            dynamic_shapes=tuple({0: "batch"} for _ in inputs),
            verbose=False,
        )
    assert program is not None
    graph = program.model_proto
    strip_metadata(graph)
    return graph
