"""The stages of a run: the attacks, their order and their query budgets."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import dropwhile
from typing import Any

from fissure.engine.attacks.base import Attack
from fissure.engine.attacks.context import AttackContext
from fissure.engine.attacks.registry import AUTO, create_attack, get_attack_classes, get_parameter_names
from fissure.engine.core.errors import InputError
from fissure.engine.core.prior_files import read_prior_kind
from fissure.engine.results.result import HELD, Result
from fissure.engine.scheduler.auto import (
    FALLBACK_ATTACKS,
    OutputTraits,
    choose_label_search,
    choose_primary_attack,
    choose_stages,
)
from fissure.engine.scheduler.label_check import MIN_BUDGET, STAGE_NAME, LabelCheck, get_check_budget
from fissure.engine.scheduler.stage import Stage


class Plan:
    """Each stage attacks the images that are still `held` after the previous stages."""

    def __init__(
        self, names: Sequence[str], context: AttackContext, parameters: Mapping[str, Any],
        coarse_scores: bool = False, noisy: bool = False, noisy_labels: bool = False,
    ) -> None:  # fmt: skip
        self.traits = traits = OutputTraits(coarse_scores, noisy, noisy_labels)
        auto_name = choose_primary_attack(context, traits)
        resolved_names = [auto_name if name == AUTO else name for name in names]
        _validate_attack_options(resolved_names, names, context, parameters)
        # Only attacks with a matching `prior_kind` get the prior. If none matches, loading it
        # raises an error.
        attack_classes = get_attack_classes(context.norm)
        prior_kinds = {attack_classes[name].prior_kind for name in resolved_names}
        prior_kind = context.prior and read_prior_kind(context.prior)

        def create_stage_attack(name: str, attack_parameters: Mapping[str, Any]) -> Attack:
            omits_prior = prior_kind in prior_kinds - {None} and attack_classes[name].prior_kind != prior_kind
            return create_attack(
                name, replace(context, prior=None) if omits_prior else context, attack_parameters
            )

        self.stages: list[Stage] = []
        self.reason: str | None = None
        """The stages that `auto` selected, each with its reason."""
        for stage_count, (requested_name, name) in enumerate(
            zip(names, resolved_names, strict=True), start=1
        ):
            attack_parameters = {
                key: parameters[key]
                for key in parameters.keys() & get_parameter_names(requested_name, context.norm)
            }
            stage = Stage(name, create_stage_attack(name, attack_parameters), stage_count * context.budget)
            if self.stages and stage.attack.group_size:
                raise InputError(
                    f"With these settings {name} processes images in groups, so it must come first."
                )
            if requested_name != AUTO:
                self.stages.append(stage)
                continue
            # An explicitly requested attack runs once, with its own budget.
            choices = choose_stages(name, context, traits, excluded_names=set(names) - {name})
            self.reason = "; then ".join(choice.name + choice.reason for choice in choices)
            for choice in choices:
                attack = (
                    stage.attack
                    if choice.name == name
                    else create_stage_attack(choice.name, choice.parameters)
                )
                cumulative_budget = stage.cumulative_budget - context.budget + choice.cumulative_budget
                self.stages.append(Stage(choice.name, attack, cumulative_budget, choice.stall_timeout))

        self.stages = [replace(stage, continues_after_success=context.minimises_eps) for stage in self.stages]

        self.fallback_settings: dict[str, dict[str, Any]] = {}
        """Settings of `auto`'s conditional stages, by name. They are part of the run's identity."""
        if AUTO in names:
            self.fallback_settings = {
                name: create_stage_attack(name, {}).get_settings()
                for name in FALLBACK_ATTACKS
                if name in attack_classes
            }
            self.fallback_settings[STAGE_NAME] = {"budget": get_check_budget(context.budget)}

        self.label_check: LabelCheck | None = None
        checked_attacks = {stage.name for stage in self.stages} - self.stages_from_label_search
        name = choose_label_search(context, traits)
        # A targeted run reports no robust accuracy, and a label-only search rarely reaches a target class.
        is_checkable = context.has_scores and not context.targeted
        if checked_attacks and is_checkable and context.budget >= MIN_BUDGET:
            stage = Stage(STAGE_NAME, create_stage_attack(name, {}), get_check_budget(context.budget))
            extension = (
                replace(stage, cumulative_budget=context.budget)
                if AUTO in names and not context.minimises_eps
                else None
            )
            self.label_check = LabelCheck(
                name, stage, extension, checked_attacks, traits.noisy and not traits.noisy_labels
            )

    @property
    def all_stages(self) -> list[Stage]:
        """`stages`, followed by the stages of the label check."""
        label_check = self.label_check
        return [
            *self.stages,
            *filter(None, (label_check.stage, label_check.extension) if label_check else ()),
        ]

    @property
    def label_only_stages(self) -> set[str]:
        return {stage.name for stage in self.all_stages if stage.attack.label_only}

    @property
    def stages_from_label_search(self) -> set[str]:
        """Names of the first label-only stage, which flat scores cannot affect, and of all later stages."""
        return self.get_stages_from(lambda attack: attack.label_only)

    def get_stages_from(self, predicate: Callable[[Attack], bool]) -> set[str]:
        """Return the names of the first stage whose attack satisfies `predicate`, and of all later stages."""
        return {stage.name for stage in dropwhile(lambda stage: not predicate(stage.attack), self.all_stages)}

    def get_next_stage(self, result: Result | None) -> Stage | None:
        """Return the next of `stages` for the image of `result`. None if only the label check may follow."""
        if result is None:
            return self.stages[0]
        if result.status != HELD or result.attack is None:
            return None
        if result.attack == STAGE_NAME:
            return None
        for index, stage in enumerate(self.stages):
            if stage.name == result.attack and result.queries <= stage.cumulative_budget:
                return next(
                    (
                        later_stage
                        for later_stage in self.stages[index + 1 :]
                        if later_stage.cumulative_budget > result.queries
                    ),
                    None,
                )
        return self.stages[0]  # the result is from an earlier release's `auto`, which had other stages


def _validate_attack_options(
    resolved_names: Sequence[str],
    requested_names: Sequence[str],
    context: AttackContext,
    parameters: Mapping[str, Any],
) -> None:
    """Raise InputError if an attack is repeated, or none uses `prior`, `surrogates` or a parameter."""
    if duplicate_names := [name for name in resolved_names if resolved_names.count(name) > 1]:
        auto_suffix = " (auto selects it)" * (
            AUTO in requested_names and requested_names.count(duplicate_names[0]) == 1
        )
        raise InputError(
            f"The attack {duplicate_names[0]} is given twice{auto_suffix}, and would repeat its queries."
        )
    attack_classes = get_attack_classes(context.norm)
    if unsupported_names := [name for name in resolved_names if name not in attack_classes]:
        raise InputError(
            f"The attack {unsupported_names[0]} does not support --norm {context.norm}. "
            f"Supported attacks: {', '.join(attack_classes)}."
        )
    if context.minimises_eps and not attack_classes[resolved_names[0]].supports_min_eps:
        supported = ", ".join(name for name, attack in attack_classes.items() if attack.supports_min_eps)
        raise InputError(f"The attack {resolved_names[0]} does not support --eps min. Use: {supported}.")
    subject = f"The attack {' + '.join(dict.fromkeys(requested_names))}"
    if context.prior and not any(attack_classes[name].prior_kind for name in resolved_names):
        raise InputError(f"{subject} uses no --prior.")
    if context.surrogates and not any(attack_classes[name].takes_surrogates for name in resolved_names):
        raise InputError(f"{subject} uses no --surrogate.")
    valid_keys = [key for name in requested_names for key in get_parameter_names(name, context.norm)]
    if unknown_keys := parameters.keys() - valid_keys:
        raise InputError(
            f"{subject} has no parameter {min(unknown_keys)}. It has: {', '.join(valid_keys) or 'none'}."
        )
