"""Checks for `held` results caused by an ineffective search. Any failed check makes a run inconclusive."""

from collections.abc import Sequence

from fissure.engine.results.result import (
    EVALUATED,
    FOOLED,
    HELD,
    LABEL_CHECK_FAILED,
    MAX_MISSED_FRACTION,
    MAX_QUERIES_PER_LOSS_CHANGE,
    MIN_SAMPLE_COUNT,
    NO_BOUNDARY,
    UNFINISHED,
    Result,
)
from fissure.engine.scheduler.plan import Plan

_MIN_EPS_HINT = "--attack mosaic-label needs no scores."


def find_inconclusive_causes(
    results: Sequence[Result], plan: Plan, score_limitation: str | None
) -> list[str]:
    """Return at most one message. `score_limitation` describes coarse or hidden scores."""
    held_results = [
        result for result in results if result.has_failed_search(_minimises_eps(plan)) and result.queries
    ]
    if not held_results:
        return []
    cause = _find_flat_scores(held_results, plan, score_limitation) or _find_stalled_search(
        held_results, plan
    )
    # The remaining checks use a fraction of all images, which is biased while any is unfinished.
    if not cause and not any(result.status == UNFINISHED for result in results):
        cause = find_failed_check(results, plan) or _find_non_convergence(results, plan)
    return [cause] if cause else []


def _minimises_eps(plan: Plan) -> bool:
    return plan.stages[0].continues_after_success


def _find_flat_scores(held_results: Sequence[Result], plan: Plan, score_limitation: str | None) -> str | None:
    label_only_stages, stages_from_label_search = plan.label_only_stages, plan.stages_from_label_search
    tolerant_stages = plan.get_stages_from(lambda attack: attack.tolerates_coarse_scores)
    score_based_results = [result for result in held_results if result.attack not in stages_from_label_search]
    hint = (
        _MIN_EPS_HINT
        if _minimises_eps(plan)
        else "--attack auto selects a search that needs no precise scores."
    )
    if score_limitation and any(result.attack not in tolerant_stages for result in score_based_results):
        return f"{score_limitation} {hint}"
    flat_results = [result for result in score_based_results if _has_flat_loss(result)]
    if flat_results:
        return (
            f"The scores rarely changed for {len(flat_results)} of the {len(held_results)} images that "
            "held, such as "
            f"{flat_results[0].image}. They are flat, rounded or saturated, and give no signal. {hint}"
        )
    no_boundary_results = [
        result
        for result in held_results
        if result.reason == NO_BOUNDARY
        and (result.attack in label_only_stages or score_limitation or _has_flat_loss(result))
    ]
    if no_boundary_results:
        return (
            f"For {len(no_boundary_results)} of the {len(held_results)} images that held, such as "
            f"{no_boundary_results[0].image}, the label-only search never reached the decision boundary, "
            "even far beyond eps. Raise --budget, or pass a --surrogate."
        )
    return None


def _has_flat_loss(result: Result) -> bool:
    return (
        result.attack_queries >= MIN_SAMPLE_COUNT
        and result.moves * MAX_QUERIES_PER_LOSS_CHANGE < result.attack_queries
    )


def _find_stalled_search(held_results: Sequence[Result], plan: Plan) -> str | None:
    tolerant_stages = plan.get_stages_from(lambda attack: attack.tolerates_noise)
    if not plan.traits.noisy_labels:
        tolerant_stages |= plan.stages_from_label_search
    if plan.traits.noisy and (
        stalled_results := [result for result in held_results if result.attack not in tolerant_stages]
    ):
        return (
            f"The model is randomised, and its noise can stall {stalled_results[0].attack}, against which "
            f"{len(stalled_results)} images held. --attack auto selects a search that tolerates noise."
        )
    return None


def _get_tolerated_count(results: Sequence[Result]) -> float:
    return MAX_MISSED_FRACTION * sum(result.status in EVALUATED for result in results)


def find_failed_check(results: Sequence[Result], plan: Plan) -> str | None:
    failed_results = [result for result in results if result.reason == LABEL_CHECK_FAILED]
    label_check = plan.label_check
    if (
        label_check
        and label_check.outperforms_scores(results)
        and len(failed_results) / label_check.sample_fraction > _get_tolerated_count(results)
    ):
        if _minimises_eps(plan):
            return (
                f"A short label-only search found a smaller eps for {len(failed_results)} images, such as "
                f"{failed_results[0].image}. Either the scores are misleading or --budget is too small. "
                f"{_MIN_EPS_HINT}"
            )
        return (
            f"A short label-only search fooled {len(failed_results)} images that had held, such as "
            f"{failed_results[0].image}. Either the scores are misleading or {failed_results[0].attack} is "
            "too weak for this model. --attack auto continues with the label-only search."
        )
    return None


def _find_non_convergence(results: Sequence[Result], plan: Plan) -> str | None:
    """A defence-tolerant search needs more queries, so its result is valid only after convergence."""
    label_check = plan.label_check
    if label_check and label_check.extension and label_check.is_extended(results):
        cause, stages = "The scores are misleading", [label_check.extension]
    elif plan.traits.noisy_labels:
        cause, stages = "The model is randomised", plan.stages
    else:
        return None
    # `slowdown` approximates the query cost relative to mosaic. That multiple of the budget is expected to
    # fool the same fraction of the remaining images as the queries after `early_count` did.
    slowdown = 3 if plan.traits.noisy_labels else 2
    early_count, stage_names = stages[-1].cumulative_budget // slowdown, {stage.name for stage in stages}
    late_count = sum(
        r.status == FOOLED and r.attack in stage_names and r.queries > early_count for r in results
    )
    held_count = sum(result.status == HELD for result in results)
    if held_count * late_count / (held_count + late_count) > max(_get_tolerated_count(results), 1):
        return (
            f"{cause}, and the search has not converged: it fooled {late_count} images after more "
            f"than {early_count:,} queries. Raise --budget."
        )
    return None
