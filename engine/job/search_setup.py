"""The attack context and the search configuration of one run."""

from collections.abc import Sequence

import numpy as np

from fissure.engine.attacks.context import AttackContext
from fissure.engine.core.arrays import Integers
from fissure.engine.core.errors import InputError
from fissure.engine.job.surrogate_cache import resolve_surrogate
from fissure.engine.preflight.result import PreflightResult
from fissure.engine.scheduler.plan import Plan
from fissure.engine.scheduler.run_config import RunConfig
from fissure.engine.scheduler.search_config import SearchConfig
from fissure.engine.threat.norms import LINF


def create_search_config(
    preflight: PreflightResult, config: RunConfig, context: AttackContext, targets: Integers | int | None
) -> SearchConfig:
    return SearchConfig(
        config.without_baseline(), context, config.create_pipeline(preflight.resize_config), preflight.labels,
        targets, preflight.decoder, preflight.search_decoder, preflight.repeat_count, preflight.criterion,
        preflight.label_sets,
    )  # fmt: skip


def create_context(
    preflight: PreflightResult, config: RunConfig, eps: float, targets: Integers | int | None,
    indices: Sequence[int],
) -> AttackContext:  # fmt: skip
    class_count, target_classes = preflight.decoder.classes, None
    if isinstance(targets, np.ndarray):
        target_classes = frozenset(targets[indices].tolist())
    elif config.target is not None and not preflight.criterion:
        target_classes = frozenset(range(class_count or 0) if targets is None else [targets])
    # Without labels, an image's predicted class may be a name that --classes lacks.
    may_be_unlisted = (
        preflight.labels is None and config.target is None and preflight.model.vocabulary.has_names
    )
    return AttackContext(
        shape=preflight.model.shape,
        eps=eps,
        eight_bit=config.eight_bit,
        budget=config.budget,
        class_count=None if may_be_unlisted else class_count,
        targets=target_classes,
        has_scores=preflight.has_scores and config.feedback != "label",
        prior=config.prior,
        surrogates=tuple(map(resolve_surrogate, config.surrogates)),
        norm=config.norm or LINF,
        minimises_eps=config.max_eps is not None,
        device=preflight.device,
    )


def require_verifiable(preflight: PreflightResult, context: AttackContext, plan: Plan) -> None:
    repeat_count = preflight.repeat_count
    if repeat_count and context.minimises_eps:
        raise InputError("--eps min does not support a randomised model. Give several values of --eps.")
    if context.eps and context.budget <= repeat_count:
        raise InputError(
            f"The model is randomised, so verification takes {repeat_count} queries. Raise --budget."
        )
    if repeat_count and any(stage.attack.success_period > 1 for stage in plan.stages):
        raise InputError(
            "The model is randomised, so the papers' counting cannot apply. Omit check_probes=false."
        )
