"""Selection and decoding of the prediction in an endpoint's JSON response."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from fissure.engine.core.errors import InputError
from fissure.engine.victim.model_outputs import ModelOutputs
from fissure.engine.victim.partial_outputs import Vocabulary

ROOT_PATH = "."
# In order of preference, after `_normalise_key`.
_LABEL_KEYS = (
    "label", "classname", "predictedlabel", "predictedclass", "class", "tagname", "displayname", "category",
    "prediction", "name", "description", "classid", "classindex", "classidx", "labelid", "index",
)  # fmt: skip
_SCORE_KEYS = ("score", "confidence", "probability", "prob", "proba", "conf", "logit")
_OUTPUT_KEYS = (*_SCORE_KEYS, "prediction", "output", "result")
_AMBIGUOUS_LABEL_KEYS = ("name", "description", "index")
_MAX_DEPTH = 6
_MAX_LISTED_PATHS = 8


class Kind(Enum):
    LABEL = auto()
    LIST = auto()
    SCORES = auto()


class _Prediction(NamedTuple):
    kind: Kind
    values: list[Any]
    """One label, (label, score) pairs, or a score per class."""


@dataclass(frozen=True)
class ResponseSelection:
    """The path and the kind of the prediction, which every response must share with the first."""

    path: str
    kind: Kind
    score_count: int
    label_path: str | None = None
    """The path of the service's predicted label, if it accompanies automatically selected scores."""

    def decode(self, response: Any, vocabulary: Vocabulary) -> ModelOutputs:
        prediction = _parse_prediction(_get_value(response, self.path))
        if prediction and (self.kind, prediction.kind) == (Kind.SCORES, Kind.LABEL):
            is_score = _is_score(prediction.values[0])  # JavaScript writes the score 1.0 as 1
            prediction = prediction._replace(kind=Kind.SCORES) if is_score else None
        if prediction is None or prediction.kind != self.kind:
            raise ValueError(f"the value at {self.path} differs in type from that of the first response")
        if self.kind == Kind.LABEL:
            return vocabulary.encode_labels(prediction.values)
        if self.kind == Kind.LIST:
            return vocabulary.encode_lists([prediction.values])
        if len(prediction.values) != self.score_count:
            raise ValueError(f"{self.path} has {len(prediction.values)} scores, expected {self.score_count}")
        return ModelOutputs.from_scores(np.array([prediction.values], np.float32))


class DecisionChecker:
    """Detects a service whose label is not a function of its top score, as with a custom threshold."""

    def __init__(self, selection: ResponseSelection) -> None:
        self._selection = selection
        self._label_by_top_class: dict[int, Any] = {}

    def check_response(self, response: Any, outputs: ModelOutputs) -> None:
        if (label_path := self._selection.label_path) is None:
            return
        runner_up_score, top_score = np.sort(outputs.raw[0])[-2:]
        if not top_score > runner_up_score:  # a tie after rounding, or NaN
            return
        top_class = int(outputs.decision[0, 0] if outputs.is_list else outputs.raw[0].argmax())
        try:
            label = _get_value(response, label_path)
        except ValueError:
            label = None
        if self._label_by_top_class.setdefault(top_class, label) != label:
            raise InputError(
                f"The endpoint's {label_path} does not always follow the top score in "
                f"{self._selection.path}. Pass --response-path {label_path} to test its decision, or "
                f"{self._selection.path} for the scores."
            )


class SelectionError(InputError):
    """The first response has no unambiguous prediction. The message may quote the response."""


def select_prediction(response: Any, path: str | None) -> ResponseSelection:
    """Select the prediction at `path` or, if `path` is None, the unique most informative one."""
    nodes = {
        node_path: (value, prediction)
        for node_path, value in _iterate_nodes(response)
        if (prediction := _parse_prediction(value))
    }
    label_path = None
    if path is None:
        ranks = {
            node_path: _rank_prediction(node_path, value, prediction)
            for node_path, (value, prediction) in nodes.items()
            if _is_plausible(node_path, value, prediction)
        }
        best_paths = [node_path for node_path, rank in ranks.items() if rank == max(ranks.values())]
        # Prefer the outermost candidate, which contains at least the information of its descendants.
        outermost_paths = [p for p in best_paths if not any(_is_descendant(p, other) for other in best_paths)]
        outermost_paths = list(filter(_has_output_key, outermost_paths)) or outermost_paths
        if len(outermost_paths) != 1:
            raise SelectionError(
                f"Cannot identify the prediction. {_describe_paths(outermost_paths or [*nodes])}"
            )
        (path,) = outermost_paths
        if len(nodes[path][1].values) > 1:
            parent_path = path.rpartition(".")[0]
            label_paths = (p for p in ranks if nodes[p][1].kind == Kind.LABEL)
            label_path = next((p for p in label_paths if p.rpartition(".")[0] == parent_path), None)
    try:
        prediction = _parse_prediction(_get_value(response, path))
    except ValueError:
        prediction = None
    if prediction is None:
        raise SelectionError(f"There is no prediction at --response-path {path}. {_describe_paths([*nodes])}")
    return ResponseSelection(path, prediction.kind, len(prediction.values), label_path)


def _rank_prediction(path: str, value: Any, prediction: _Prediction) -> int:
    """Return a rank: named scores > scored label > label > unnamed scores > single score."""
    if len(prediction.values) > 1:
        is_named = _has_output_key(path) or not _get_last_key(path)
        return 4 if is_named or (prediction.kind == Kind.LIST and _is_entries(value)) else 1
    return {Kind.LIST: 3, Kind.LABEL: 2, Kind.SCORES: 0}[prediction.kind]


def _describe_paths(paths: list[str]) -> str:
    if not paths:
        return "Parse the response in a Python callable: file.py:function."
    return f"Pass --response-path with one of: {', '.join(map(repr, paths[:_MAX_LISTED_PATHS]))}."


def _is_descendant(path: str, ancestor: str) -> bool:
    return path != ancestor and (ancestor == ROOT_PATH or path.startswith(f"{ancestor}."))


def _get_value(response: Any, path: str) -> Any:
    value = response
    for key in filter(None, path.split(".")):
        try:
            value = value[int(key) if isinstance(value, list) else key]
        except LookupError, TypeError, ValueError:
            raise ValueError(f"it has no value at {path}") from None
    return value


def _iterate_nodes(value: Any, keys: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Yield (path, value) recursively. Only single-item lists, such as a batch of 1, are traversed."""
    yield ".".join(keys) or ROOT_PATH, value
    if len(keys) < _MAX_DEPTH:
        if isinstance(value, Mapping):
            for key, child in value.items():
                yield from _iterate_nodes(child, (*keys, key))
        elif isinstance(value, list) and len(value) == 1:
            yield from _iterate_nodes(value[0], (*keys, "0"))


def _normalise_key(key: str) -> str:
    """Map `classNames`, `class_name` and `ClassName` to one singular form."""
    word = "".join(filter(str.isalnum, key)).lower()
    for plural, singular in (("sses", "ss"), ("ies", "y"), ("ss", "ss"), ("s", "")):
        if word.endswith(plural):
            return word.removesuffix(plural) + singular
    return word


def _get_last_key(path: str) -> str:
    return _normalise_key(next((key for key in reversed(path.split(".")) if not key.isdigit()), ""))


def _has_output_key(path: str) -> bool:
    return _get_last_key(path).endswith((*_OUTPUT_KEYS, "label", "class", "classname"))


def _is_plausible(path: str, value: Any, prediction: _Prediction) -> bool:
    """False for a value that may be a request ID, a latency or an image size."""
    key = _get_last_key(path)
    if _has_output_key(path):
        return True
    if not key:  # the root: a map of integers is more likely metadata than scores
        is_score_map = isinstance(value, Mapping) and not _is_entries(value)
        return not is_score_map or any(isinstance(score, float) for score in value.values())
    if prediction.kind == Kind.LABEL:
        return key in _LABEL_KEYS and key not in _AMBIGUOUS_LABEL_KEYS
    if prediction.kind == Kind.LIST and _is_entries(value):
        return bool(prediction.values)
    scores = [item[1] if prediction.kind == Kind.LIST else item for item in prediction.values]
    return len(scores) > 1 and None not in scores and min(scores) >= 0 and abs(sum(scores) - 1) < 0.1


def _is_entries(value: Any) -> bool:
    """True for a record or a list of entries, whose structure identifies it as a prediction."""
    return isinstance(value, list) or (isinstance(value, Mapping) and _parse_record(value) is not None)


def _is_score(value: Any) -> bool:
    """Serialisers write NaN as null."""
    return value is None or (isinstance(value, int | float) and not isinstance(value, bool))


def _is_label(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, int) and not isinstance(value, bool) and value >= 0)


def _parse_prediction(value: Any) -> _Prediction | None:
    if isinstance(value, bool):
        return _Prediction(Kind.LABEL, [int(value)])
    if _is_label(value):
        return _Prediction(Kind.LABEL, [value])
    if isinstance(value, float):
        return _Prediction(Kind.SCORES, [value])
    if isinstance(value, Mapping):
        if (pairs := _parse_record(value)) is not None:
            return _Prediction(Kind.LIST, pairs)
        is_score_map = all(map(_is_score, value.values())) and not any(
            _normalise_key(key).endswith((*_OUTPUT_KEYS, "label", "class", "classid", "classindex"))
            for key in value
        )
        return _Prediction(Kind.LIST, list(value.items())) if is_score_map else None
    if not isinstance(value, list):
        return None
    entries = [_parse_entry(item) for item in value]
    if all(entries):
        return _Prediction(Kind.LIST, [pair for entry in entries for pair in entry or ()])
    if len(value) == 1:
        return _parse_prediction(value[0])
    if all(map(_is_score, value)):
        return _Prediction(Kind.SCORES, value)
    if pair := _parse_entry(value):
        return _Prediction(Kind.LIST, pair)
    return None


def _parse_entry(item: Any) -> list[tuple[Any, Any]] | None:
    if isinstance(item, Mapping):
        return _parse_record(item)
    is_pair = isinstance(item, list) and len(item) == 2 and isinstance(item[0], str) and _is_score(item[1])
    return [(item[0], item[1])] if is_pair else None


def _parse_record(record: Mapping[str, Any]) -> list[tuple[Any, Any]] | None:
    """Return the pairs of a record with a label and its score, or with parallel lists of both."""
    fields = [(_normalise_key(key), value) for key, value in record.items()]
    labels, scores = (
        [value for name in names for key, value in fields if key == name]
        for names in (_LABEL_KEYS, _SCORE_KEYS)
    )
    for label, score in ((label, score) for label in labels for score in scores):
        are_parallel = isinstance(label, list) and isinstance(score, list) and len(label) == len(score)
        if are_parallel and all(map(_is_label, label)) and all(map(_is_score, score)):
            return list(zip(label, score, strict=True))
    return next(
        ([(label, score)] for label in filter(_is_label, labels) for score in filter(_is_score, scores)), None
    )
