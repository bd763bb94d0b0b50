"""Text formatting of a run's summary, shared by the terminal and the HTML report."""

from collections.abc import Sequence

from fissure.engine.report import release_text
from fissure.engine.results.summary import (
    CurveRow,
    EpsMetrics,
    Interval,
    LabelCheckSummary,
    Settings,
    Summary,
    has_eps_in_grey_levels,
)
from fissure.engine.results.task_text import format_criterion


def escape_control_characters(text: object) -> str:
    """Escape non-printable characters, so that a file name cannot inject terminal codes or log lines."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def capitalise(text: str) -> str:
    return text[:1].upper() + text[1:]


def format_eps(eps: float, settings: Settings) -> str:
    return f"{eps * 255:.0f}/255" if has_eps_in_grey_levels(settings) else f"{eps:.4g}"


def format_eps_setting(settings: Settings) -> str:
    prefix, suffix = "min, up to " * bool(settings.get("max_eps")), " (L2)" * bool(settings.get("norm"))
    return prefix + format_eps(settings["eps"], settings) + suffix


def format_median_min_eps(summary: Summary) -> str:
    if not (interval := summary["median_min_eps_interval"]):
        return "n/a"
    median, low, high = (
        format_eps(eps, summary["settings"])
        if eps
        else f"over {format_eps(summary['settings']['eps'], summary['settings'])}"
        for eps in (summary["median_min_eps"], *interval)
    )
    return f"{median} (95% interval {low} to {high})"


def get_eps_rows(summary: Summary) -> Sequence[CurveRow]:
    """The metrics by eps, of an eps series or of `--eps min`. Empty for a single eps."""
    return summary.get("by_eps") or summary.get("eps_curve", [])


def format_perturbation_point(settings: Settings) -> str:
    """The point in the input pipeline at which eps applies."""
    if quality := settings.get("jpeg_quality"):
        return f"before JPEG compression at quality {quality} and resizing"
    return "before resizing" if settings.get("perturb") else "after resizing"


def format_objective(target: int | str | None) -> str:
    if isinstance(target, int):
        return f"target class {target}"
    return "untargeted" if target is None else f"target {target}"


def format_interval(interval: Interval | None) -> str:
    return f"{interval[0]:.1%} to {interval[1]:.1%}" if interval else ""


def get_outcome(summary: Summary) -> str:
    """Return the verdict, or for a complete run with a gate or a baseline, the worse of their outcomes."""
    outcomes = [baseline["outcome"]] if (baseline := summary.get("baseline")) else []
    if gate := summary["gate"]:
        outcomes.append("passed" if gate["passed"] else "failed")
    if summary["verdict"] != "complete" or not outcomes:
        return summary["verdict"]
    return min(outcomes, key=("failed", "undecided", "passed").index)


def format_outcome(summary: Summary) -> str:
    outcome = get_outcome(summary)
    return outcome if outcome == summary["verdict"] else f"gate {outcome}"


def format_headline(summary: Summary) -> str:
    fooled_count, correct_count = summary["fooled"], summary["clean_correct"]
    if summary["doubts"]:
        return "This run does not measure the model's robustness."
    if summary["verdict"] != "complete":
        return "This run is not finished, so its metrics are not final."
    images_text = (
        f"the {correct_count:,} images that it classifies correctly"
        if summary["labelled"]
        else f"{correct_count:,} images"
    )
    fooled_text = (
        "none" if not fooled_count else "all" if fooled_count == correct_count else f"{fooled_count:,}"
    )
    has_target_class = summary["settings"]["target"] is not None and not summary["settings"].get("criterion")
    verb = "predicted the target" if has_target_class else "was fooled"
    if median := summary.get("median_min_eps"):
        eps_text = format_eps(median, summary["settings"])
        return f"The model {verb} on at least half of {images_text} within eps {eps_text}."
    return f"The model {verb} on {fooled_text} of {images_text}."


def format_gate(summary: Summary) -> str:
    assert summary["gate"]
    minimum_text = f"{summary['gate']['minimum'] * 100:g}%"
    if summary["verdict"] != "complete":
        return f"not passed: an {summary['verdict']} run cannot show {minimum_text}"
    if summary["gate"]["passed"]:
        return f"passed: robust accuracy is at least {minimum_text}"
    return f"failed: robust accuracy is below {minimum_text}"


def format_gate_sentence(summary: Summary) -> str:
    """With a baseline, the gate is two tests, whose outcomes may differ."""
    return (
        f"The {'test against the minimum' if summary.get('baseline') else 'gate'} has {format_gate(summary)}."
    )


def format_threat_model(summary: Summary) -> str:
    settings = summary["settings"]
    feedback = settings["feedback"]
    top_k_text = f"only the top {feedback.removeprefix('top')} of the labels, with their scores"
    feedback_text = {"label": "only the label", "scores": "only the model's outputs"}.get(
        feedback, top_k_text
    )
    eps = settings["eps"]
    bound_text = (
        f"{eps * 255:.0f} of 255 grey levels" if settings["pixels"] == "uint8" else f"{eps:.4g} of its range"
    )
    if settings.get("max_eps"):
        bound_text = f"as little as possible, and at most {bound_text}"
    bound_text = f"Each pixel may change by {bound_text} (L∞)"
    if settings.get("norm"):
        bound_text = f"The image may change by {eps:.4g} in the L2 norm, with pixels in [0, 1]"
    criterion_text = (
        "Any wrong class counts" if settings["target"] is None else "Only the target class counts"
    ) + " as a success"
    if criterion := settings.get("criterion"):  # label indices, since summary.md does not escape this text
        criterion_text = capitalise(format_criterion(criterion, "label {}".format))
    return (
        f"The attacker sees {feedback_text}, and has a budget of {summary['total_budget']:,} queries "
        f"per image. {bound_text}, {format_perturbation_point(settings)}. "
        f"{criterion_text}."
    )


def format_metrics(summary: Summary) -> dict[str, str]:
    evaluated_count, correct_count = summary["evaluated"], summary["clean_correct"]
    fields = {}
    if summary["clean_accuracy"] is not None:
        fields["clean accuracy"] = f"{summary['clean_accuracy']:.1%} ({correct_count} of {evaluated_count})"
    if summary["robust_accuracy"] is not None:
        fields["robust accuracy"] = (
            f"{'so far' if summary['unfinished'] else 'at most'} {summary['robust_accuracy']:.1%} "
            f"({summary['held']} of {evaluated_count}; "
            f"95% interval {format_interval(summary['robust_accuracy_interval'])})"
        )
    if correct_count:
        fields["fooled"] = (
            f"{summary['success_rate']:.1%} ({summary['fooled']} of {correct_count}; "
            f"95% interval {format_interval(summary['success_rate_interval'])})"
        )
        if summary.get("median_min_eps_interval"):
            fields["median min eps"] = format_median_min_eps(summary)
        if spread := release_text.format_restart_spread(summary):
            fields["restarts"] = spread
        fields |= format_query_cost(summary)
    if exclusions := format_excluded_images(summary):
        fields["not counted"] = exclusions
    return fields


def format_query_cost(summary: Summary) -> dict[str, str]:
    fields = {}
    if "+" in summary["settings"]["attack"] or sum(map(bool, summary["fooled_by"].values())) > 1:
        fields["fooled by"] = ", then ".join(
            f"{name} {count}" for name, count in summary["fooled_by"].items()
        )
    if (label_check := summary.get("label_check")) and label_check["images"]:  # format 1 has no such key
        subject = "images at a smaller eps" if "eps_curve" in summary else "held images"
        fields["label check"] = format_label_check(label_check, summary["other_queries"], subject)
    fields["queries"] = f"{format_query_counts(summary)}, in {sum(summary['seconds'].values()):,.1f} s"
    if earlier_budgets := summary.get("earlier_budgets"):
        fields["continued"] = f"from a budget of {earlier_budgets[-1]:,}"
    if summary["inherited"]:
        fields["inherited"] = f"{summary['inherited']} successes from a smaller eps, with their query counts"
    return fields


def format_query_counts(summary: Summary) -> str:
    return (
        f"mean {summary['mean_queries']:,.1f}, median {summary['median_queries']:,g}, "
        f"{summary['total_queries']:,} in total"
    )


def format_label_check(label_check: LabelCheckSummary, other_queries: dict[str, int], subject: str) -> str:
    budget_text = "the whole budget" if label_check["extended"] else f"{label_check['budget']:,} queries each"
    images_text = f"{label_check['fooled']:,} of {label_check['images']:,} {subject}"
    extra_query_count = other_queries["label_check"] + other_queries["superseded"]
    return (
        f"{label_check['attack']} fooled {images_text}, with {budget_text}; "
        f"{extra_query_count:,} queries are counted separately"
    )


def format_excluded_images(summary: Summary) -> str:
    is_task = summary["settings"].get("criterion")
    counts_by_reason = {
        "with errors": summary["errors"],
        "unfinished": summary["unfinished"],
        "that already satisfy the target" if is_task else "whose label is the target": summary["left_out"],
    }
    exclusions = [f"{count} {reason}" for reason, count in counts_by_reason.items() if count]
    return f"images: {', '.join(exclusions)}" if exclusions else ""


def get_metric_key(summary: Summary) -> str:
    """Return the summary key of the run's primary metric."""
    return (
        "robust_accuracy" if summary["labelled"] and summary["settings"]["target"] is None else "success_rate"
    )


def get_rate_estimate(metrics: EpsMetrics, key: str) -> tuple[float | None, Interval | None]:
    """Return the value and the interval of the metric `key`, a result of `get_metric_key`."""
    if key == "robust_accuracy":
        return metrics["robust_accuracy"], metrics["robust_accuracy_interval"]
    return metrics["success_rate"], metrics["success_rate_interval"]


def format_eps_table(summary: Summary) -> list[list[str]]:
    metric_key = get_metric_key(summary)
    table = [["eps", format_title(metric_key), "95% interval", "Fooled", "Verdict"]]
    rows = get_eps_rows(summary)
    if "eps_curve" in summary:  # only the powers of two, and the maximum
        rows = [row for level, row in enumerate(rows) if level.bit_count() == 1 or row is rows[-1]]
    for row in rows:
        rate, interval = get_rate_estimate(row, metric_key)
        eps, fooled_text = (
            format_eps(row["eps"], summary["settings"]),
            f"{row['fooled']} of {row['clean_correct']}",
        )
        table.append([eps, format_percent(rate), format_interval(interval), fooled_text, row["verdict"]])
    return table


def format_title(key: str) -> str:
    return key.replace("_", " ").capitalize()


def format_percent(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.1%}"


def format_count(value: float | None) -> str:
    return "n/a" if value is None else f"{value:,.1f}"
