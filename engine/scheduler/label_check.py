"""The label check: detection of misleading scores, independent of the type of defence.

Images that are `held` after score-based attacks only get a short label-only search. It rarely succeeds
on an image that is `held` after the full budget, unless the scores were misleading.
"""

import hashlib
import math
from collections.abc import Collection, Mapping, Set
from dataclasses import dataclass
from typing import Any

from fissure.engine.results.result import (
    FOOLED,
    HELD,
    LABEL_CHECK_FAILED,
    LABEL_CHECK_PASSED,
    MAX_MISSED_FRACTION,
    Result,
)
from fissure.engine.scheduler.stage import Stage

STAGE_NAME = "label-check"
MIN_BUDGET = 64
"""The check is skipped below this `--budget`, where a label-only search cannot reach the boundary."""
_COST_DIVISOR = 8  # the check costs budget / _COST_DIVISOR queries per held image
_MIN_EFFECTIVE_BUDGET = 512
_CHECK_RADIUS_FRACTION = 0.75  # closer to the minimum, any other search may succeed by chance


def get_check_budget(budget: int) -> int:
    """Return the queries per checked image. If they exceed `budget / _COST_DIVISOR`, only a sample of the
    images is checked.
    """
    return max(budget // _COST_DIVISOR, min(budget // 2, _MIN_EFFECTIVE_BUDGET))


def get_check_radius(result: Result) -> float:
    """With `--eps min`, the eps at which the check attacks an image that was fooled."""
    return math.floor(round((result.linf or 0) * 255) * _CHECK_RADIUS_FRACTION) / 255


@dataclass(frozen=True)
class LabelCheck:
    """Both stages start an image from 0 queries, so a result never exceeds the budget."""

    attack_name: str
    stage: Stage
    extension: Stage | None
    """The same search with the full budget. None unless --attack is `auto`, so that the results of an
    explicitly requested attack are kept.
    """
    checked_attacks: Set[str]
    """Names of the stages that precede every label-only stage."""
    always_extends: bool
    """True for noisy scores with deterministic labels, which are then more informative than the scores."""

    @property
    def sample_fraction(self) -> float:
        return self.stage.attack.task.budget // _COST_DIVISOR / self.stage.cumulative_budget

    def get_pending_stages(self, results: Mapping[int, Result], seed: int) -> dict[int, Stage]:
        """Map each pending image index to `stage` or `extension`. `results` are those of the images that have
        completed all other stages.
        """
        minimises_eps = self.stage.attack.task.minimises_eps
        held_results = {
            image_index: image_result
            for image_index, image_result in results.items()
            if image_result.has_failed_search(minimises_eps) and image_result.attack in self.checked_attacks
        }
        if self.extension and self.always_extends:
            return dict.fromkeys(held_results, self.extension)
        population_indices = [
            *held_results,
            *(index for index, result in results.items() if result.attack == STAGE_NAME),
        ]
        population_indices.sort(key=lambda index: hashlib.sha256(f"{seed}:{index}".encode()).digest())
        sample_indices = population_indices[: math.ceil(len(population_indices) * self.sample_fraction)]
        is_extended = self.extension and self.is_extended(results.values())
        pending_stages = dict.fromkeys(held_results, self.extension) if self.extension and is_extended else {}
        return pending_stages | {
            index: self.stage
            for index in sample_indices
            if index in held_results and not held_results[index].reason
        }

    def outperforms_scores(self, results: Collection[Result]) -> bool:
        """Return whether the check's success rate exceeds `MAX_MISSED_FRACTION / sample_fraction`."""
        fooled_count, checked_count = self.count_images(results)
        return fooled_count > checked_count * MAX_MISSED_FRACTION / self.sample_fraction

    def is_extended(self, results: Collection[Result]) -> bool:
        """Return whether `extension` applies. Once True, it stays True as results are added."""
        has_started = any(result.status == HELD and result.attack == STAGE_NAME for result in results)
        return bool(self.extension) and (
            self.always_extends or has_started or self.outperforms_scores(results)
        )

    def create_summary(self, results: Collection[Result]) -> dict[str, Any]:
        fooled_count, checked_count = self.count_images(results)
        return {
            "attack": self.attack_name,
            "budget": self.stage.cumulative_budget,
            "images": checked_count,
            "fooled": fooled_count,
            "extended": self.is_extended(results),
        }

    @staticmethod
    def count_images(results: Collection[Result]) -> tuple[int, int]:
        """Return the numbers of images that the label-only search fooled and attacked."""
        checked_results = [
            result
            for result in results
            if result.attack == STAGE_NAME or result.reason in (LABEL_CHECK_PASSED, LABEL_CHECK_FAILED)
        ]
        fooled_count = sum(
            (checked_result.status, checked_result.attack) == (FOOLED, STAGE_NAME)
            or checked_result.reason == LABEL_CHECK_FAILED
            for checked_result in checked_results
        )
        return fooled_count, len(checked_results)
