"""Encoding of partial outputs: a single label, or the top-k labels with their scores."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fissure.engine.core.errors import ModelError
from fissure.engine.data.class_names import ClassFinder, normalise_name
from fissure.engine.data.class_resolver import parse_integer
from fissure.engine.victim.model_outputs import ModelOutputs

MAX_TOP_K = 100
OPEN_CLASSES = range(2**20, 2**24)
"""Index range for names that are not in `class_names`. float32 represents all of it exactly."""
_EMBEDDED_SCORE = re.compile(r"^\s*[\[{]|\d\.\d")
_RECORD_KEYS = {"label", "labels", "class", "class_id", "score", "scores", "confidence", "probability"}
_EMPTY_LIST_PLACEHOLDER = [("(no label)", 1.0)]


class Vocabulary:
    """Maps labels to class indices. An index depends only on the name, so it is stable across runs."""

    def __init__(self, class_names: Sequence[str] | None) -> None:
        self.has_names = False
        self.open_set_names: dict[int, str] = {}
        self._finder = ClassFinder(class_names or ())
        self._index_by_name: dict[str, int] = {}

    def get_index(self, label: Any) -> int:
        if (
            isinstance(label, int | float | np.number)
            and 0 <= label < OPEN_CLASSES.stop
            and label == int(label)
        ):
            return int(label)
        if not isinstance(label, str | bytes):
            raise ModelError(f"The model returned the label {label!r}, which is neither a name nor an index.")
        name = label.decode(errors="replace") if isinstance(label, bytes) else str(label)
        if name not in self._index_by_name:
            self.has_names, self._index_by_name[name] = True, self._compute_index(name)
        return self._index_by_name[name]

    def _compute_index(self, name: str) -> int:
        if class_indices := self._finder.find_indices(name):
            return class_indices[0]
        if (index := parse_integer(name)) is not None and 0 <= index < OPEN_CLASSES.start:
            return index
        if _EMBEDDED_SCORE.search(name):  # each distinct score would be treated as a different class
            raise ModelError(
                f"The model returned {name[:100]!r}, which contains more than a label. Parse it in a "
                "Python callable or, if it is a class name, list the names with --classes."
            )
        digest = hashlib.sha256(normalise_name(name).encode(errors="replace")).digest()
        index = OPEN_CLASSES[int.from_bytes(digest) % len(OPEN_CLASSES)]
        self.open_set_names.setdefault(index, name.encode(errors="replace").decode())
        return index

    def encode_labels(self, labels: Sequence[Any]) -> ModelOutputs:
        return ModelOutputs.from_scores(np.array([[self.get_index(label)] for label in labels], np.float32))

    def encode_lists(self, top_k_lists: Sequence[Sequence[tuple[Any, Any]]]) -> ModelOutputs:
        """Encode each image's (label, score) pairs, which may be in any order."""
        scores = np.full((len(top_k_lists), MAX_TOP_K), -np.inf, np.float32)
        class_indices = np.full_like(scores, -1)
        for row, pairs in enumerate(top_k_lists):
            labels, values = zip(*pairs or _EMPTY_LIST_PLACEHOLDER, strict=True)
            row_scores = np.array(values, np.float32)
            sort_order = np.argsort(-np.nan_to_num(row_scores, nan=np.inf), kind="stable")[:MAX_TOP_K]
            scores[row, : len(sort_order)] = row_scores[sort_order]
            class_indices[row, : len(sort_order)] = [self.get_index(labels[index]) for index in sort_order]
        return ModelOutputs(scores, scores, class_indices)

    def parse_output(self, output: Any) -> ModelOutputs:
        """Convert a callable's return value for one batch to ModelOutputs."""
        if isinstance(output, list | tuple) and all(map(_is_top_k_row, output)):
            return self.encode_lists(list(map(_convert_to_pairs, output)))
        values = np.asarray(output)
        if values.dtype.kind in "USO" and all(isinstance(value, str | bytes) for value in values.flat):
            return self.encode_labels(values.reshape(len(values), -1)[:, 0].tolist())
        return ModelOutputs.from_scores(values.astype(np.float32))


def _is_pair(item: Any) -> bool:
    if not (
        isinstance(item, list | tuple) and len(item) == 2 and isinstance(item[1], int | float | np.number)
    ):
        return False
    return isinstance(item[0], str | bytes | int | np.integer)


def _is_single_pair(row: Any) -> bool:
    """A list of two numbers is treated as two scores, not as a (label, score) pair."""
    return _is_pair(row) and (
        isinstance(row[0], str | bytes)
        or (isinstance(row, tuple) and isinstance(row[1], float | np.floating))
    )


def _is_top_k_row(row: Any) -> bool:
    has_entries = isinstance(row, list | tuple) and all(
        _is_pair(item) or isinstance(item, Mapping) for item in row
    )
    return has_entries or isinstance(row, Mapping) or _is_single_pair(row)


def _convert_to_pairs(row: Any) -> list[tuple[Any, Any]]:
    if isinstance(row, Mapping) and _RECORD_KEYS.isdisjoint(str(key).lower() for key in row):
        return list(row.items())
    items = [row] if isinstance(row, Mapping) or _is_single_pair(row) else row
    if any(isinstance(item, Mapping) and not item.keys() >= {"label", "score"} for item in items):
        raise ValueError('a record must have the keys "label" and "score"')
    return [(item["label"], item["score"]) if isinstance(item, Mapping) else tuple(item) for item in items]
