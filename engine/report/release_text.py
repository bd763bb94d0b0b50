"""Text about a run's baseline and restarts, shared by the terminal, summary.md and the HTML report."""

from collections.abc import Mapping

from fissure.engine.results.summary import BaselineSummary, Summary


def format_points(difference: Mapping[str, float]) -> str:
    value, low, high = (f"{difference[key] * 100:+.1f}" for key in ("value", "low", "high"))
    return f"{value} points (95% interval {low} to {high})"


def format_baseline_outcome(baseline: BaselineSummary) -> str:
    points = f"{baseline['max_drop'] * 100:g}"
    margin = f" by more than {points} point{'s' * (points != '1')}" * bool(baseline["max_drop"])
    if baseline["outcome"] == "undecided":
        cause = "the runs used different searches" if baseline["change"] else "the comparison is not complete"
        return f"undecided: {cause}"
    negation = " not" * baseline["passed"]
    return (
        f"{baseline['outcome']}: robust accuracy is{negation} significantly lower than the baseline's{margin}"
    )


def format_baseline_figures(baseline: BaselineSummary) -> dict[str, str]:
    """The values contain no user-supplied text."""
    metric_texts = {}
    if change := baseline["change"]:
        image_count = change["robust_accuracy"]["images"]
        old_accuracy, new_accuracy = (
            f"{count / image_count:.1%}" for count in (change["held_before"], change["held_after"])
        )
        scope = (
            "each side's own search"
            if change["pairing"] == "own-searches"
            else "both sides' adversarial images"
        )
        metric_texts = {
            "robust change": f"{format_points(change['robust_accuracy'])}, "
            f"from {old_accuracy} to {new_accuracy} against {scope}",
            "clean change": format_points(change["clean_accuracy"]),
            "images changed": f"{len(change['regressed']):,} no longer hold, "
            f"{len(change['improved']):,} now hold",
        }
    replay_text = f"{baseline['replay_fooled']:,} of {baseline['replayed']:,} baseline images fool this model"
    return metric_texts | {"replay": replay_text}


def format_restart_spread(summary: Summary) -> str | None:
    if not (restarts := summary.get("restarts")):
        return None
    count_text = f"{len(restarts)} of {summary['settings'].get('restarts')} finished"
    if len(restarts) == summary["settings"].get("restarts"):
        count_text = f"the worst case of {len(restarts)}"
    has_accuracy = all(row["robust_accuracy"] is not None for row in restarts)
    rates = [(row["robust_accuracy"] if has_accuracy else row["success_rate"]) or 0 for row in restarts]
    metric = "robust accuracy" if has_accuracy else "success rate"
    return (
        f"{count_text}; one alone gives a {metric} of {min(rates):.1%} to {max(rates):.1%}, "
        f"mean {sum(rates) / len(rates):.1%}"
    )
