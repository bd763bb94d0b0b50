"""The paired test of a run against its baseline."""

from collections.abc import Sequence, Set

from fissure.engine.results import searches
from fissure.engine.results.comparison import compute_rate_difference
from fissure.engine.results.result import FOOLED, HELD, MISCLASSIFIED, REPLAY, Result
from fissure.engine.results.run import Run
from fissure.engine.results.summary import BaselineChange

PASSED, FAILED, UNDECIDED = "passed", "failed", "undecided"
ALL_IMAGES, OWN_SEARCHES = "all-adversarial-images", "own-searches"
_OTHER_SEARCHES_NOTE = (
    "The drop is due to searches that the baseline did not have, so it may not be the model's. Give "
    "--baseline-model, or repeat the baseline's run."
)
_NO_MARGIN_NOTE = "No image held in the baseline, so no model can be worse. Use a smaller --eps."


def compare_with_baseline(
    baseline: Run, run: Run, max_drop: float, fooled_baseline_images: Set[str] | None
) -> tuple[str, BaselineChange, list[str]]:
    """Return the outcome, the change and notes. Both runs are complete, and have the same images.

    `fooled_baseline_images` are the successes of `run` that also fool the baseline's model. If it is None,
    that model was not evaluated on them, so replayed successes are ignored in both runs.
    """
    old_results, new_results = baseline.results, run.results
    if fooled_baseline_images is None:
        old_results, new_results = (_ignore_successes(rows, {REPLAY}) for rows in (old_results, new_results))
    else:
        old_results = [
            result._replace(status=FOOLED) if result.image in fooled_baseline_images else result
            for result in old_results
        ]
    change = _compute_change(old_results, new_results, fooled_baseline_images is not None)
    outcome = FAILED if change["robust_accuracy"]["high"] < -max_drop else PASSED
    notes = [searches.describe_auto_difference("the baseline", baseline.summary, "this run", run.summary)]
    if outcome == FAILED and fooled_baseline_images is None:
        common_names = searches.find_common_searches(baseline.summary, run.summary)
        new_results = _ignore_successes(
            new_results, searches.describe_searches(run.summary).keys() - common_names
        )
        if _compute_change(old_results, new_results, False)["robust_accuracy"]["high"] >= -max_drop:
            outcome, notes = UNDECIDED, [*notes, _OTHER_SEARCHES_NOTE]
    if not change["held_before"]:
        notes.append(_NO_MARGIN_NOTE)
    return outcome, change, [note for note in notes if note]


def _ignore_successes(results: Sequence[Result], attack_names: Set[str]) -> list[Result]:
    return [
        r._replace(status=HELD) if r.status == FOOLED and r.attack in attack_names else r for r in results
    ]


def _compute_change(
    old_results: Sequence[Result], new_results: Sequence[Result], counts_replays: bool
) -> BaselineChange:
    pairs = list(zip(old_results, new_results, strict=True))
    return {
        "pairing": ALL_IMAGES if counts_replays else OWN_SEARCHES,
        "held_before": sum(result.status == HELD for result in old_results),
        "held_after": sum(result.status == HELD for result in new_results),
        "robust_accuracy": compute_rate_difference(pairs, lambda r: r.status == HELD)._asdict(),
        "clean_accuracy": compute_rate_difference(pairs, lambda r: r.status != MISCLASSIFIED)._asdict(),
        "regressed": [new.image for old, new in pairs if old.status == HELD != new.status],
        "improved": [new.image for old, new in pairs if new.status == HELD != old.status],
    }
