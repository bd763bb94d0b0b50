"""Comparison of the searches of two runs. `auto` selects them per model, so they may differ."""

from fissure.engine.results.summary import Summary

LABEL_CHECK_ATTACK = "label-check"
"""The `Result.attack` of the label check."""


def describe_searches(summary: Summary) -> dict[str, str]:
    """Return a description of each search, by its `Result.attack`."""
    searches = {name: name for name in summary["settings"]["parameters"]}
    if label_check := summary.get("label_check"):
        scope = "with the whole budget" if label_check["extended"] else "as a label check"
        searches[LABEL_CHECK_ATTACK] = f"{label_check['attack']} {scope}"
    return searches


def find_common_searches(first_summary: Summary, second_summary: Summary) -> set[str]:
    """Return the `Result.attack` of the searches that both runs made with the same parameters."""
    common_names = dict(describe_searches(first_summary).items() & describe_searches(second_summary).items())
    return {name for name in common_names if not find_changed_parameter(first_summary, second_summary, name)}


def find_changed_parameter(first_summary: Summary, second_summary: Summary, attack_name: str) -> str | None:
    """Return the first parameter of `attack_name` that both runs record with different values."""
    first_values, second_values = (
        s["settings"]["parameters"].get(attack_name, {}) for s in (first_summary, second_summary)
    )
    return next((key for key, value in first_values.items() if second_values.get(key, value) != value), None)


def describe_auto_difference(
    first_name: str, first_summary: Summary, second_name: str, second_summary: Summary
) -> str | None:
    """None unless both runs use `auto`, and it ran different searches."""
    if not all(
        "auto" in summary["settings"]["attack"].split(" + ") for summary in (first_summary, second_summary)
    ):
        return None
    common_names = find_common_searches(first_summary, second_summary)
    if describe_searches(first_summary).keys() == describe_searches(second_summary).keys() == common_names:
        return None
    first_text, second_text = (
        ", then ".join(describe_searches(s).values()) for s in (first_summary, second_summary)
    )
    if first_text == second_text:
        name = min(describe_searches(first_summary).keys() - common_names)
        second_text += (
            f", with another {find_changed_parameter(first_summary, second_summary, name)} for {name}"
        )
    return f"auto ran different searches. For {first_name}: {first_text}. For {second_name}: {second_text}."
