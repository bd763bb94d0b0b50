"""The effect of one mitigation, as a paired difference from the unprotected model."""

from dataclasses import dataclass
from typing import Any, Final

from fissure.engine.results.comparison import Difference, compute_differences
from fissure.engine.results.metrics import COMPLETE
from fissure.engine.results.run import Run

_JSON_KEYS: Final = ("verdict", "clean_accuracy", "robust_accuracy", "success_rate", "median_queries")


@dataclass(frozen=True)
class Mitigation:
    name: str
    """The name of the run's subdirectory."""
    title: str
    run: Run | None
    """None if it was not measured."""
    reference: Mitigation | None = None
    """The unprotected baseline for `differences`. None if this entry is itself unprotected."""
    reason: str | None = None
    """The reason that the mitigation does not apply to this model or threat model."""

    @property
    def differences(self) -> dict[str, Difference]:
        """By summary key, this run minus the reference. Empty unless both are complete."""
        run, reference_run = self.run, self.reference and self.reference.run
        if not (
            run and reference_run and run.summary["verdict"] == reference_run.summary["verdict"] == COMPLETE
        ):
            return {}
        pairs = list(zip(reference_run.results, run.results, strict=True))
        return compute_differences(reference_run, run, pairs, compares_queries=False)

    @property
    def is_final(self) -> bool:
        """True if the mitigation has a complete run, or is not applicable."""
        return self.run.summary["verdict"] == COMPLETE if self.run else self.reason is not None

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "title": self.title,
            **{key: self.run.summary[key] if self.run else None for key in _JSON_KEYS},
            "reference": self.reference and self.reference.name,
            "differences": {key: difference._asdict() for key, difference in self.differences.items()},
            "reason": self.reason,
        }
