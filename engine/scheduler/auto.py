"""The selection of attacks and budgets for `--attack auto`."""

from collections.abc import Mapping, Set
from typing import Any, NamedTuple

from fissure.engine.attacks.context import AttackContext
from fissure.engine.attacks.gradient_prior import choose_cell_side
from fissure.engine.threat.norms import L2

FALLBACK_ATTACKS = ("mosaic-es", "mosaic-label", "sign-es-label")
"""Selected only for models with noisy, coarse or misleading outputs."""
_THOMPSON_MIN_SIDE, _THOMPSON_MAX_CELL_SIDE = 16, 2
_MAX_STALL_TIMEOUT = 32
_NOISY_MAX_REJECTIONS = 16
_RAYS_BUDGET_DIVISOR = 16  # with noisy labels, only the initial texture queries of rays are effective
_FLAT_SCORES_REASON = " if the scores go flat"


class OutputTraits(NamedTuple):
    """Properties of the model's outputs, measured by the preflight. The field names are stored."""

    coarse_scores: bool = False
    noisy: bool = False
    noisy_labels: bool = False


class StageChoice(NamedTuple):
    """The specification of a `Stage`. `cumulative_budget` counts from the first stage of `auto`."""

    name: str
    cumulative_budget: int
    stall_timeout: int
    reason: str
    """Appended to `name` in the summary."""
    parameters: Mapping[str, Any] = {}


def choose_primary_attack(context: AttackContext, traits: OutputTraits) -> str:
    if context.surrogates:
        return "guided"
    if context.minimises_eps and (traits.coarse_scores or not context.has_scores):
        return "mosaic-label"
    if not context.has_scores:
        return _choose_label_attack(context)
    return "thompson" if _is_thompson_suitable(context) else "mosaic"


def _is_thompson_suitable(context: AttackContext) -> bool:
    """Return whether `context` matches Thompson's natural-image prior and its grid resolves textures."""
    return (
        context.norm != L2
        and "thompson" not in context.excluded_attacks
        and min(context.shape[1:]) >= _THOMPSON_MIN_SIDE
        and choose_cell_side(context.shape) <= _THOMPSON_MAX_CELL_SIDE
    )


def _choose_label_attack(context: AttackContext) -> str:
    return "mosaic-label" if context.norm == L2 else "rays"


def choose_label_search(context: AttackContext, traits: OutputTraits) -> str:
    """For the L2 norm, `mosaic-label` has no incumbent, so it tolerates noise."""
    return "sign-es-label" if traits.noisy_labels and context.norm != L2 else "mosaic-label"


def choose_stages(
    primary_name: str, context: AttackContext, traits: OutputTraits, excluded_names: Set[str]
) -> list[StageChoice]:
    """Return at least one stage, omitting `excluded_names`. The last runs until `context.budget`."""
    candidates = _list_candidate_stages(primary_name, context, traits)
    choices = [choice for choice in candidates if choice.name not in excluded_names]
    choices = choices or [StageChoice(primary_name, context.budget, 0, "")]
    return [*choices[:-1], choices[-1]._replace(cumulative_budget=context.budget, stall_timeout=0)]


def _list_candidate_stages(
    primary_name: str, context: AttackContext, traits: OutputTraits
) -> list[StageChoice]:
    budget, has_scores = context.budget, context.has_scores
    if context.minimises_eps:
        input_description = "the scores are coarse" if traits.coarse_scores else _describe_inputs(context)
        return [StageChoice(primary_name, budget, 0, f", since {input_description}")]
    is_noisy = traits.noisy_labels or (traits.noisy and has_scores)
    stall_timeout = max(min(_MAX_STALL_TIMEOUT, budget // 4), 2) * has_scores
    primary_stage = StageChoice(primary_name, budget, stall_timeout, f", since {_describe_inputs(context)}")
    if not is_noisy and not (traits.coarse_scores and has_scores):
        return (
            [primary_stage, StageChoice(_choose_label_attack(context), budget, 0, _FLAT_SCORES_REASON)]
            if has_scores
            else [primary_stage]
        )

    reason = f", since {'the model is randomised' if is_noisy else 'the scores are coarse'}"
    primary_budget = max(budget // (2 if context.surrogates else _RAYS_BUDGET_DIVISOR), 1)
    primary_stage = primary_stage._replace(cumulative_budget=primary_budget)
    label_search = choose_label_search(context, traits)
    if label_search == primary_name:
        return [primary_stage]
    if not has_scores:
        return [primary_stage, StageChoice(label_search, budget, 0, reason)]
    # Noise produces spurious loss decreases, which would prolong the greedy phase.
    parameters = {"max_rejections": _NOISY_MAX_REJECTIONS} if is_noisy and context.norm != L2 else {}
    # The stall timeout lets the Sign-ES phase start, whose samples change far more pixels than one patch.
    return [primary_stage] * bool(context.surrogates) + [
        StageChoice("mosaic-es", budget, max(budget // 8, 2), reason, parameters),
        StageChoice(label_search, budget, 0, _FLAT_SCORES_REASON),
    ]


def _describe_inputs(context: AttackContext) -> str:
    if not context.has_scores:
        return "the output is label-only" + " and --surrogate is given" * bool(context.surrogates)
    return "--surrogate is given" if context.surrogates else "there are scores and no --surrogate"
