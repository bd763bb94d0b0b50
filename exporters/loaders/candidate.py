"""An export candidate: a graph in the exported format, with reference outputs from its source."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, TensorProto, helper

from fissure.engine.core.arrays import Floats, Shape
from fissure.engine.core.errors import InputError, require_extra
from fissure.engine.core.preprocessing import Preprocessing
from fissure.engine.core.tasks import EMBEDDING
from fissure.engine.model_setup import Setup
from fissure.engine.preflight.task_criteria import get_cosine_threshold, list_thresholds
from fissure.engine.victim.graph import PIXELS, NodeChain, make_batch_dynamic, rename_tensor, wrap_input
from fissure.engine.victim.graph_inputs import BYTE_TYPES, ImageInput, read_input
from fissure.exporters.graph.agreement import (
    BATCH_SIZES,
    OUTPUT_TOLERANCE,
    create_probe_pixels,
    open_session,
    require_close,
    run_session,
)
from fissure.exporters.graph.batch_loop import loop_over_batches
from fissure.exporters.graph.error_handling import wrap_errors
from fissure.exporters.graph.scores import (
    apply_sigmoid,
    apply_softmax,
    find_final_activation,
    infer_output_kind,
    remove_final_activation,
    reshape_to_rows,
)
from fissure.exporters.loaders.converted import Converted
from fissure.exporters.loaders.export_setup import (
    create_exported_setup,
    require_preprocessing,
)

_QUANTISED_TOLERANCE = 0.1
"""Runtimes round differently in each quantised layer."""


@dataclass(frozen=True)
class Candidate:
    graph: ModelProto
    shape: Shape
    classes: int
    setup: Setup
    reference_outputs: list[tuple[Floats, Floats]]
    """Pairs of a pixel batch and the source's scores for it."""
    to_source_scores: Callable[[Floats], Floats]
    """Converts the graph's output to the source's output kind."""
    tolerance: float

    def check_outputs(self, session: onnxruntime.InferenceSession) -> float:
        """Return the maximum relative error against the source."""
        return max(
            require_close(
                "output", self.to_source_scores(run_session(session, pixels)[0]), scores, self.tolerance
            )
            for pixels, scores in self.reference_outputs
        )


def create_torch_candidate(
    source: object, setup: Setup, weights: Path | None, prompts: Sequence[str]
) -> Candidate:
    with require_extra("torch"):
        import torch

        from fissure.exporters.graph.torch_graph import export_torch_graph
        from fissure.exporters.loaders.torch_model import load_with_preprocessing

    module, shape, setup = load_with_preprocessing(source, setup, weights, prompts)
    with torch.no_grad():
        reference_outputs = _compute_reference_outputs(
            lambda pixels: module(torch.tensor(pixels)).numpy(), shape
        )
    graph = export_torch_graph(module, [torch.zeros(2, *shape)], [PIXELS], ["scores"])
    return _create_logit_candidate(graph, shape, setup, reference_outputs, OUTPUT_TOLERANCE)


def create_converted_candidate(converted: Converted, overrides: Setup) -> Candidate:
    setup = overrides.merge_defaults(converted.configured_setup)
    image_input = read_input(converted.graph, setup.layout, setup.size)
    preprocessing = require_preprocessing(setup)
    graph = wrap_input(converted.graph, preprocessing, setup.layout, setup.size)
    if converted.input_range:
        _require_range(preprocessing, image_input.shape[0], *converted.input_range)
    reference_outputs = _compute_reference_outputs(
        lambda pixels: _predict_with_source(converted, preprocessing.apply(pixels), image_input),
        image_input.shape,
    )
    is_float16 = image_input.element_type == TensorProto.FLOAT16
    tolerance = _QUANTISED_TOLERANCE if converted.is_quantised or is_float16 else OUTPUT_TOLERANCE
    candidate = _create_logit_candidate(graph, image_input.shape, setup, reference_outputs, tolerance)
    return _make_candidate_batch_dynamic(candidate, image_input.batch) if image_input.batch else candidate


def _compute_reference_outputs(
    source: Callable[[Floats], NDArray[Any]], shape: Shape
) -> list[tuple[Floats, Floats]]:
    batches = [create_probe_pixels(batch_size, shape) for batch_size in BATCH_SIZES]
    with wrap_errors("The source model fails on a batch of images"):
        return [(pixels, reshape_to_rows(source(pixels), len(pixels))) for pixels in batches]


def _predict_with_source(converted: Converted, values: Floats, image_input: ImageInput) -> NDArray[Any]:
    """Convert the layout and dtype in numpy, so that the check also covers the graph's preprocessing."""
    values = values.transpose(0, 2, 3, 1) if image_input.layout == "nhwc" else values
    values = values.round() if image_input.element_type in BYTE_TYPES else values
    inputs = values.reshape(-1, *image_input.dims).astype(
        helper.tensor_dtype_to_np_dtype(image_input.element_type), "C"
    )
    if not image_input.has_batch_axis:
        return np.stack([converted.run(sample) for sample in inputs])
    batch_size = image_input.batch or len(inputs)
    padded_inputs = np.resize(inputs, (len(inputs) + -len(inputs) % batch_size, *image_input.dims))
    outputs = [converted.run(group) for group in np.split(padded_inputs, len(padded_inputs) // batch_size)]
    return np.concatenate(outputs)[: len(inputs)]


def _require_range(
    preprocessing: Preprocessing, channel_count: int, min_value: float, max_value: float
) -> None:
    """Reject a wrong input scale. Quantisation would distort it identically in the source and the export."""
    bounds = preprocessing.apply(
        np.arange(2, dtype=np.float32).repeat(channel_count).reshape(2, channel_count, 1, 1)
    )
    if abs(bounds.min() - min_value) + abs(bounds.max() - max_value) > 0.4 * (max_value - min_value):
        raise InputError(
            f"The model's quantised input represents values from {min_value:.3g} to {max_value:.3g}, but "
            f"{preprocessing.flags} gives {bounds.min():.3g} to {bounds.max():.3g}. "
            "Set --preprocess, or --mean and --std, to those of the unquantised model."
        )


def _create_logit_candidate(
    model: ModelProto,
    shape: Shape,
    setup: Setup,
    reference_outputs: list[tuple[Floats, Floats]],
    tolerance: float,
) -> Candidate:
    graph = model.graph
    scores = np.concatenate([rows for _, rows in reference_outputs])
    if not setup.is_classifier:
        _reshape_graph_output(
            graph, "embedding" if setup.task == EMBEDDING else "scores", scores.shape[1], False
        )
        task_setup = _create_task_setup(setup, shape, scores, find_final_activation(graph))
        return Candidate(model, shape, scores.shape[1], task_setup, reference_outputs, np.asarray, tolerance)
    threshold = setup.get_single_threshold()
    output_kind = find_final_activation(graph) or setup.output_kind or infer_output_kind(scores)
    column_count = scores.shape[1]
    if output_kind == "label" or (output_kind == "probabilities" and np.all(scores == 1)):
        raise InputError(
            "The model returns a label, or a softmax over one unit. Export it with its class scores."
        )
    final_activation: Callable[[Floats], Floats] = np.asarray
    if output_kind == "sigmoid" and column_count > 1:
        output_kind = (
            "probabilities"  # the sigmoids are kept, so that the preflight detects a multi-label model
        )
    # A threshold is in the units of the source's output.
    elif threshold is None and remove_final_activation(graph):
        final_activation = apply_softmax if output_kind == "probabilities" else apply_sigmoid
        output_kind = "logits"
    expand_binary_logit = column_count == 1 and output_kind in ("logit", "logits") and threshold is None
    if expand_binary_logit or output_kind == "log-probabilities":
        output_kind = "logits"
    _reshape_graph_output(
        graph, "logits" if output_kind == "logits" else "scores", column_count, expand_binary_logit
    )
    return Candidate(
        model,
        shape,
        max(column_count, 2),
        create_exported_setup(setup, shape, output_kind),
        reference_outputs,
        lambda output: final_activation(output[:, 1:] if expand_binary_logit else output),
        tolerance,
    )


def _create_task_setup(setup: Setup, shape: Shape, outputs: Floats, final_activation: str | None) -> Setup:
    """Return the exported setup of a multi-label or embedding model, whose `outputs` are left unchanged."""
    if setup.task == EMBEDDING:
        threshold = None if setup.threshold is None else get_cosine_threshold(setup)
        return replace(create_exported_setup(setup, shape, None), threshold=threshold, class_names=None)
    is_in_unit_range = outputs.min() >= 0 and outputs.max() <= 1
    output_kind = final_activation or setup.output_kind or ("sigmoid" if is_in_unit_range else "logits")
    thresholds = None if setup.threshold is None else list_thresholds(setup, outputs.shape[1])
    return replace(create_exported_setup(setup, shape, output_kind), threshold=thresholds)


def _reshape_graph_output(graph: GraphProto, name: str, column_count: int, expand_binary_logit: bool) -> None:
    """Make the output float32 [batch, classes]. `expand_binary_logit` maps one logit z to (0, z)."""
    rename_tensor(graph, name)
    chain = NodeChain(graph, graph.output[0].name, len(graph.node))
    chain.append_node("Reshape", np.array([-1, column_count], np.int64))
    if expand_binary_logit:
        chain.append_node("Pad", np.array([0, 1, 0, 0], np.int64))
    chain.append_node("Cast", to=TensorProto.FLOAT, name=name)
    batch_dim = graph.input[0].type.tensor_type.shape.dim[0]
    del graph.output[:]
    output_dims = [batch_dim.dim_value or batch_dim.dim_param, column_count + expand_binary_logit]
    graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, output_dims))


def _make_candidate_batch_dynamic(candidate: Candidate, batch_size: int) -> Candidate:
    """Make the batch axis dynamic if the outputs still match. Otherwise use a Scan loop, which is slower."""
    dynamic_graph = ModelProto()
    dynamic_graph.CopyFrom(candidate.graph)
    make_batch_dynamic(dynamic_graph)
    try:
        with wrap_errors("The model cannot be serialised"):
            candidate.check_outputs(open_session(dynamic_graph.SerializeToString()))
    except InputError:
        return replace(candidate, graph=loop_over_batches(candidate.graph, batch_size))
    return replace(candidate, graph=dynamic_graph)
