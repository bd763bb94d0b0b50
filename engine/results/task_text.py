"""Descriptions of a multi-label or embedding run's criterion and predictions."""

import math
from collections.abc import Callable

from fissure.engine.core.tasks import ADD, EMBEDDING, FLIP, HIDE, CriterionSettings, parse_label_set

type GetName = Callable[[int], str]

_ACTION_VERBS = {HIDE: "hide", ADD: "add", FLIP: "flip"}


def format_label_names(label_set: str | None, get_name: GetName) -> str | None:
    return label_set and ("; ".join(map(get_name, parse_label_set(label_set))) or "(no label)")


def format_thresholds(criterion: CriterionSettings) -> str:
    def format_range(values: list[float]) -> str:
        return " to ".join(dict.fromkeys(f"{bound:.6g}" for bound in (min(values), max(values))))

    thresholds = criterion["thresholds"]
    text = f"{criterion['units']} {format_range(thresholds)}"
    if criterion["units"] == "logit":
        text += f" (probability {format_range([(1 + math.tanh(logit / 2)) / 2 for logit in thresholds])})"
    return text


def format_criterion(criterion: CriterionSettings, get_name: GetName) -> str:
    if criterion["task"] == EMBEDDING:
        return f"two embeddings match above {format_thresholds(criterion)}; a changed decision is a success"
    goal = format_targets(criterion, get_name) or "change any label"
    return f"a label is on above {format_thresholds(criterion)}; the attack must {goal}"


def format_targets(criterion: CriterionSettings, get_name: GetName) -> str:
    """Empty without `--target`."""
    actions = (f"{_ACTION_VERBS[action]} {get_name(label)}" for label, action in criterion["targets"])
    return " and ".join(actions)
