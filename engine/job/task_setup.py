"""A multi-label or embedding run's options, target and doubts."""

import re
from collections.abc import Sequence
from dataclasses import replace

from fissure.engine.core.errors import InputError
from fissure.engine.core.tasks import ADD, FLIP, HIDE, MATCH, MISMATCH, MULTILABEL
from fissure.engine.data.class_resolver import ClassResolver
from fissure.engine.preflight.result import PreflightResult
from fissure.engine.results.metrics import is_plausible_accuracy
from fissure.engine.results.result import EVALUATED, MIN_SAMPLE_COUNT, MISCLASSIFIED, UNFINISHED, Result
from fissure.engine.scheduler.run_config import RunConfig
from fissure.engine.threat.criteria import Criterion, MultiLabelCriterion

_ACTION_PREFIX = re.compile(r"\s*(hide|add)\s*:", re.IGNORECASE)


def configure_task(preflight: PreflightResult, config: RunConfig) -> PreflightResult:
    """Reject the options that the task does not support, and add `--target` to its criterion."""
    criterion = preflight.criterion
    if criterion is None:
        return preflight
    flag = f"--task {criterion.task}"
    if config.surrogates:
        raise InputError(f"{flag} does not support --surrogate, whose gradient is that of a class margin.")
    if config.top_k:
        raise InputError(f"{flag} does not support --feedback {config.feedback}. Choose scores or label.")
    if config.target is None:
        return preflight
    if not isinstance(criterion, MultiLabelCriterion):
        raise InputError(
            f"{flag} does not support --target. To force a match, add the image pair to --pairs with "
            "`match` set to 0."
        )
    resolver = ClassResolver(preflight.model.setup.class_names, criterion.width)
    targets = _parse_targets(str(config.target), resolver, criterion.width)
    return replace(preflight, criterion=replace(criterion, targets=targets)).describe_criterion()


def _parse_targets(text: str, resolver: ClassResolver, label_count: int) -> dict[int, int]:
    """Parse `cat`, `hide:cat,dog` or `hide:cat,add:dog`. A prefix applies until the next one."""
    is_one_label = resolver.list_interpretations([_ACTION_PREFIX.sub("", text, 1).strip()]).keys() >= {"name"}
    targets, action = dict[int, int](), FLIP
    for item in [text] if is_one_label else text.split(","):
        if prefix := _ACTION_PREFIX.match(item):
            action = HIDE if prefix[1].lower() == "hide" else ADD
        name = item[prefix.end() if prefix else 0 :].strip()
        if not (interpretations := resolver.list_interpretations([name])):
            if name in ("random", "labels"):
                raise InputError(f"--task multilabel does not support --target {name}. Name a label.")
            cause = str(resolver.create_mismatch_error([name])).removesuffix(", or --labels none")
            raise InputError(f"--target: {cause}.")
        index = next(iter(interpretations.values()))[name]
        if not 0 <= index < label_count:
            raise InputError(f"--target has {index}, but the model's labels are 0 to {label_count - 1}.")
        if targets.setdefault(index, action) != action:
            raise InputError(f"--target lists {name!r} twice.")
    return targets


def find_task_faults(results: Sequence[Result], criterion: Criterion, trust_setup: bool) -> list[str]:
    """Return a message if the clean predictions in `results` make the run inconclusive."""
    if not results:
        return ["Every image already has the labels that --target asks for, so no image can be attacked."]
    evaluated_results = [result for result in results if result.status in EVALUATED]
    if not evaluated_results or any(result.status == UNFINISHED for result in results):
        return []
    correct_count = sum(result.status != MISCLASSIFIED for result in evaluated_results)
    if criterion.task == MULTILABEL:
        message = (
            "The model predicts no image's labels correctly. Check the preprocessing, the labels and "
            "--threshold, or pass --labels none to attack its own predictions."
        )
        return [] if correct_count else [message]
    decisions = {result.clean_prediction for result in evaluated_results}
    is_constant = len(decisions) == 1 and {result.label for result in evaluated_results} == {MATCH, MISMATCH}
    is_implausible = is_constant or not is_plausible_accuracy(correct_count / len(evaluated_results), 2)
    if correct_count and (trust_setup or len(evaluated_results) < MIN_SAMPLE_COUNT or not is_implausible):
        return []
    return [
        f"The model decides {correct_count} of {len(evaluated_results)} clean pairs correctly"
        + ", by giving all the same decision" * is_constant
        + ". Check the preprocessing, --threshold and --pairs"
        + ", or pass --trust-setup if this is expected" * bool(correct_count)
        + "."
    ]
