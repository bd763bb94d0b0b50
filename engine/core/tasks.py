"""The values of `--task`, and the stored forms of a criterion and of a label set."""

from collections.abc import Iterable
from typing import TypedDict

CLASSIFICATION, MULTILABEL, EMBEDDING = TASKS = "classification", "multilabel", "embedding"
MISMATCH, MATCH = 0, 1
"""The class indices of a multi-label or embedding run: whether the output matches the image's reference."""
DECISION_NAMES = {MULTILABEL: ("other labels", "same labels"), EMBEDDING: ("no match", "match")}
HIDE, ADD, FLIP = 1, -1, 0
"""The `--target` action for a label. HIDE and ADD equal the sign of the label's margin before the attack."""
_EMPTY_SET = "none"


class CriterionSettings(TypedDict):
    """The key `settings.criterion` of summary.json."""

    task: str
    thresholds: list[float]
    units: str
    """The units of `thresholds`: `probability`, `logit` or `cosine`."""
    targets: list[list[int]]
    """Pairs of a label index and HIDE, ADD or FLIP."""


def format_label_set(indices: Iterable[int]) -> str:
    return " ".join(map(str, sorted(indices))) or _EMPTY_SET


def parse_label_set(text: str) -> list[int]:
    return [] if text == _EMPTY_SET else list(map(int, text.split()))
