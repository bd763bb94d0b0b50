"""summary.md, for a pull request. Text from the user appears only in code spans, which stay literal."""

import re
from collections.abc import Iterable, Sequence

from fissure.engine.report import analysis, formatting, release_text
from fissure.engine.report.label_flips import format_label_flips
from fissure.engine.results.run import Run
from fissure.engine.results.summary import BaselineSummary

_MAX_NAME_LENGTH, _MAX_MESSAGE_LENGTH = 120, 1000
_MAX_IMAGE_COUNT, _MAX_CLASS_COUNT, _MAX_MESSAGE_COUNT = 10, 5, 10
_BOUND_TEXT = " Robust accuracy is an upper bound: a stronger attack can only lower it."


def quote_text(text: str, max_length: int = _MAX_NAME_LENGTH) -> str:
    """Return a code span. Backslash escapes would not prevent GitHub's mentions and automatic links."""
    text = formatting.escape_control_characters(text)
    text = text if len(text) <= max_length else f"{text[: max_length - 1]}…"
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence} {text} {fence}" if "`" in text or text != text.strip() or not text else f"`{text}`"


def render_summary(run: Run) -> str:
    summary, settings = run.summary, run.summary["settings"]
    metric_texts = formatting.format_metrics(summary)
    # Omit attack names, which may be user-supplied, and the duration, which changes on every resume.
    metric_texts = {
        name: value for name, value in metric_texts.items() if name not in ("fooled by", "label check")
    }
    if "queries" in metric_texts:
        metric_texts["queries"] = formatting.format_query_counts(summary)
    blocks = [
        f"## Robustness: {formatting.format_outcome(summary)}",
        f"{quote_text(summary['model'])} at eps {formatting.format_eps_setting(settings)}, with "
        f"{quote_text(settings['attack'])}. {formatting.format_headline(summary)}",
        *_render_messages(summary["doubts"]),
        summary["gate"] and f"**{formatting.format_gate_sentence(summary)}**",
        metric_texts and _render_table([["Metric", "Value"], *_format_pairs(metric_texts)]),
        formatting.get_eps_rows(summary) and _render_table(formatting.format_eps_table(summary)),
        *(_render_baseline(run, baseline) if (baseline := summary.get("baseline")) else ()),
        *_render_weakest_classes(run),
        "### Threat model",
        formatting.format_threat_model(summary) + _BOUND_TEXT * (summary["robust_accuracy"] is not None),
        *_render_messages(summary["preflight"]["notes"]),
    ]
    return "\n\n".join(str(block) for block in blocks if block) + "\n"


def _render_baseline(run: Run, baseline: BaselineSummary) -> list[str]:
    blocks = [
        "### Against the baseline",
        f"**{formatting.capitalise(release_text.format_baseline_outcome(baseline))}.** The baseline is "
        f"{quote_text(baseline['run'])}, with {quote_text(baseline['model'])}.",
        _render_table([["Metric", "Value"], *_format_pairs(release_text.format_baseline_figures(baseline))]),
        *_render_messages(baseline["notes"]),
    ]
    if results := analysis.get_regressed_results(run):
        items = [
            f"- {quote_text(result.image)}: {result.status}, "
            f"{quote_text(run.describe_prediction(result.label, result.label_set))} → "
            f"{quote_text(run.describe_prediction(result.prediction, result.prediction_set))}"
            for result in results[:_MAX_IMAGE_COUNT]
        ]
        if results[_MAX_IMAGE_COUNT:]:
            items.append(f"- and {len(results) - _MAX_IMAGE_COUNT:,} more, listed in `summary.json`")
        blocks += ["Images that no longer hold:", "\n".join(items)]
    return blocks


def _render_weakest_classes(run: Run) -> list[str]:
    if label_rows := format_label_flips(run)[1:]:
        lines = (f"- {quote_text(name)}: flipped in {count}" for name, count, *_ in label_rows)
        return ["### Labels that flip most easily", "\n".join(list(lines)[:_MAX_CLASS_COUNT])]
    if "eps_curve" in run.summary or not (rows := analysis.find_weakest_classes(run)):
        return []
    items = (
        f"- {quote_text(row.name)}: {row.fooled_count:,} of {row.attacked_count:,} fooled"
        for row in rows[:_MAX_CLASS_COUNT]
    )
    return ["### Weakest classes", "\n".join(items)]


def _render_messages(messages: Sequence[str]) -> list[str]:
    return [f"> {quote_text(message, _MAX_MESSAGE_LENGTH)}" for message in messages[:_MAX_MESSAGE_COUNT]]


def _format_pairs(pairs: dict[str, str]) -> Iterable[list[str]]:
    return ([formatting.capitalise(name), value] for name, value in pairs.items())


def _render_table(rows: Sequence[Sequence[str]]) -> str:
    """The cells are not escaped, so they must contain no user-supplied text."""
    return "\n".join(f"| {' | '.join(row)} |" for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]))
