"""Selection of the score and label tensors among a server's outputs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fissure.engine.core.errors import InputError
from fissure.engine.victim.graph_outputs import has_score_name
from fissure.engine.victim.model_outputs import ModelOutputs
from fissure.engine.victim.partial_outputs import Vocabulary

type Outputs = Mapping[str, NDArray[Any]]


@dataclass(frozen=True)
class OutputSelection:
    """Names of the outputs to read: per-class scores, labels, or both for a top-k list."""

    scores: str | None
    labels: str | None
    classes: int = 0
    decision: str | None = None
    """The name of a predicted-class output, which may differ from the argmax of `scores`."""

    @property
    def names(self) -> list[str]:
        return [name for name in (self.decision, self.labels, self.scores) if name]

    def __call__(self, outputs: Outputs, row_count: int, vocabulary: Vocabulary) -> ModelOutputs:
        *_, last_array = arrays = [_reshape_to_rows(name, outputs, row_count) for name in self.names]
        if self.labels and self.scores:
            pairs = zip(*(array.tolist() for array in arrays), strict=True)
            return vocabulary.encode_lists([list(zip(*pair, strict=True)) for pair in pairs])
        if self.labels:
            return vocabulary.encode_labels(last_array[:, 0].tolist())
        if last_array.shape[1] != self.classes:
            raise ValueError(
                f"{self.scores} has {last_array.shape[1]} scores per image, expected {self.classes}"
            )
        model_outputs = ModelOutputs.from_scores(last_array.astype(np.float32))
        return (
            model_outputs._replace(decision=arrays[0][:, :1].astype(np.float32))
            if self.decision
            else model_outputs
        )


def _reshape_to_rows(name: str, outputs: Outputs, row_count: int) -> NDArray[Any]:
    if name not in outputs:
        raise ValueError(f"it has no output {name}")
    values = outputs[name]
    if row_count > 1 and values.shape[:1] != (row_count,):
        raise ValueError(f"{name} has the shape {list(values.shape)} for {row_count} images")
    return values.reshape(row_count, values.size // row_count)


def select_outputs(outputs: Outputs, row_count: int, output_name: str | None) -> OutputSelection:
    """Select outputs from the first response, for a batch of `row_count` images."""
    output_summary = ", ".join(f"{name!r} {list(values.shape)}" for name, values in outputs.items()) or "none"
    names = (
        list(outputs)
        if output_name is None
        else [output_name]
        if output_name in outputs
        else output_name.split(",")
    )
    if missing_names := [name for name in names if name not in outputs]:
        raise InputError(
            f"The server returns no output named {missing_names[0]}. It returns: {output_summary}."
        )
    if len(names) == 2 and output_name:
        labels_name, scores_name = names[:: -1 if outputs[names[1]].dtype.kind != "f" else 1]
        return OutputSelection(scores_name, labels_name)
    if selection := _infer_selection(
        {name: outputs[name] for name in names}, row_count, output_name is not None
    ):
        return selection
    raise InputError(
        f"Cannot identify the classifier output among the server's outputs: {output_summary}. "
        "Name the scores of all classes, or a label, as --output NAME, "
        "and a top-k list as --output LABELS,SCORES."
    )


def _infer_selection(outputs: Outputs, row_count: int, is_named: bool) -> OutputSelection | None:
    matrices = {
        name: values.reshape(row_count, values.size // row_count)
        for name, values in outputs.items()
        if sum(size > 1 for size in values.shape) <= 1 + (row_count > 1) and values.size % row_count == 0
    }
    score_names = [name for name, table in matrices.items() if table.dtype.kind == "f"]
    labels = {name: table for name, table in matrices.items() if name not in score_names}
    match list(filter(has_score_name, score_names)) or score_names, list(labels.items()):
        case [name], _:
            return _match_labels_to_scores(name, matrices[name], labels)
        case [], [(name, table)] if table.shape[1] == 1 or table.dtype == object:
            return OutputSelection(None, name)
        case [], [(name, table)] if is_named:
            return OutputSelection(name, None, table.shape[1])
    return None


def _match_labels_to_scores(name: str, scores: NDArray[Any], labels: Outputs) -> OutputSelection | None:
    """`labels` may contain the class of each score (top-k), or the predicted class."""
    score_count = scores.shape[1]
    # Indices that accompany unsorted scores are a ranking of all classes, not a top-k list.
    is_sorted = not (np.diff(scores) > 0).any()
    top_k_outputs = [
        label_name
        for label_name, matrix in labels.items()
        if matrix.shape[1] == score_count and (is_sorted or matrix.dtype == object)
    ]
    if top_k_outputs:
        # One label with one score is ambiguous: top-1, or a binary prediction and its sigmoid.
        return (
            OutputSelection(name, top_k_outputs[0]) if len(top_k_outputs) == 1 and score_count > 1 else None
        )
    argmax_classes = scores.argmax(axis=1).tolist()
    decision_names = [
        label_name
        for label_name, matrix in labels.items()
        if matrix.ravel().tolist() == argmax_classes and score_count > 1
    ]
    return OutputSelection(name, None, score_count, decision_names[0] if len(decision_names) == 1 else None)
