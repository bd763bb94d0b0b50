"""Tests of summary.md, parsed by a CommonMark parser with the GFM table extension."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from victims import LinearVictim

from fissure.engine import evaluate
from fissure.engine.report.formatting import escape_control_characters
from fissure.engine.report.markdown import quote_text, render_summary

PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"])
MARKUP = "`x` | <img src=x> [a](b) @team #1 **b**\n\n# c ``"


@pytest.fixture(scope="module")
def run():
    victim = LinearVictim.create_random()
    images, labels = victim.generate_images(20)
    options = {"labels": labels, "eps": "3/255", "budget": 12, "restarts": 2, "min_robust_accuracy": 0.9}
    return evaluate(victim, images, baseline=evaluate(victim, images, **options), **options)


def list_tokens(text):
    return [child for token in PARSER.parse(text) for child in token.children or [token]]


@given(st.text("`|\\<>*_[]()@#&; \n\r\x1b\u202ea", min_size=1, max_size=12).filter(str.strip))
def test_quoted_text_is_one_code_span(text):
    (paragraph,) = [token for token in PARSER.parse(f"> {quote_text(text)}") if token.children]
    assert [(child_token.type, child_token.content) for child_token in paragraph.children] == [
        ("code_inline", escape_control_characters(text))
    ]


def test_summary_contains_verdict_metrics_and_baseline_difference(run):
    text = render_summary(run)
    assert text.startswith("## Robustness: gate failed\n")
    assert f"| Robust accuracy | at most {run.summary['robust_accuracy']:.1%} (" in text
    assert (
        "| Robust change | +0.0 points (95% interval" in text and "| Restarts | the worst case of 2;" in text
    )


def test_names_and_messages_add_no_markup(run):
    def render_with_name(name):
        baseline = run.summary["baseline"]
        comparison = baseline["change"] | {"regressed": [name]}
        summary = run.summary | {
            "model": name,
            "doubts": [name],
            "preflight": {"notes": [name]},
            "baseline": baseline | {"run": name, "model": name, "notes": [name], "change": comparison},
        }
        results = [run.results[0]._replace(image=name), *run.results[1:]]
        return list_tokens(
            render_summary(replace(run, summary=summary, results=results, class_names=(name,) * 4))
        )

    plain_tokens, tokens = render_with_name("name"), render_with_name(MARKUP)
    assert sum(token.content == "name" for token in plain_tokens) > 8
    assert [(token.type, token.content) for token in tokens] == [
        (token.type, escape_control_characters(MARKUP) if token.content == "name" else token.content)
        for token in plain_tokens
    ]
