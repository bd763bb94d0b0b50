"""Conversion of a fitted scikit-learn classifier or pipeline on flattened pixels, with skl2onnx."""

from pathlib import Path
from typing import Any

import numpy as np
import skops.io
from numpy.typing import NDArray
from onnx import GraphProto, TensorProto, helper
from skl2onnx import to_onnx
from sklearn.base import is_classifier
from sklearn.pipeline import Pipeline

from fissure.engine.core.errors import InputError
from fissure.engine.model_setup import Setup
from fissure.exporters.graph.error_handling import wrap_errors
from fissure.exporters.loaders.converted import OPSET, Converted

_ML_OPSET = 3


def convert_sklearn(source: Any) -> Converted:
    model = _load_skops_file(source) if isinstance(source, Path) else source
    if not is_classifier(model) or not hasattr(model, "classes_"):
        raise InputError(f"This {type(model).__name__} is not a fitted classifier.")
    # If a classifier has both methods, `decision_function` returns the logits of `predict_proba`.
    has_decision_function = hasattr(model, "decision_function")

    def run_model(batch: NDArray[Any]) -> NDArray[Any]:
        scores = np.asarray(
            model.decision_function(batch) if has_decision_function else model.predict_proba(batch)
        )
        return np.stack([-scores, scores], axis=1) if scores.ndim == 1 else scores

    with wrap_errors("skl2onnx cannot convert this model"):
        graph = to_onnx(
            model,
            np.zeros((1, model.n_features_in_), np.float32),
            target_opset={"": OPSET, "ai.onnx.ml": _ML_OPSET},
            options={id(_unwrap_classifier(model)): {"raw_scores": True}} if has_decision_function else None,
        )
    _select_score_output(graph.graph)
    return Converted(graph, run_model, Setup(class_names=tuple(map(str, model.classes_))))


def _select_score_output(graph: GraphProto) -> None:
    """Drop skl2onnx's label output, and the ZipMap that converts the scores to dictionaries."""
    output_name = graph.output[1].name
    for node in graph.node:
        if node.op_type == "ZipMap":
            node.op_type, node.domain = "Identity", ""
            del node.attribute[:]
    del graph.output[:]
    graph.output.append(helper.make_tensor_value_info(output_name, TensorProto.FLOAT, None))


def _load_skops_file(path: Path) -> Any:
    hint = "If you trust the file, load it in a function of your own and export file.py:function."
    with wrap_errors(f"Cannot load {path}", hint):
        return skops.io.load(path)


def _unwrap_classifier(model: Any) -> Any:
    while isinstance(model, Pipeline) or hasattr(model, "best_estimator_"):
        model = model[-1] if isinstance(model, Pipeline) else model.best_estimator_
    return model
