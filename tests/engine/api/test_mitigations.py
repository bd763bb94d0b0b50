"""Tests of the `fissure mitigations` command."""

import html
import json
import re
import shlex

import pytest
from interruptions import CountingVictim
from victims import LinearVictim, get_outcomes

from fissure.engine import InputError, ServerError, evaluate, load_run, measure_mitigations

VICTIM = LinearVictim.create_random()
IMAGES, LABELS = VICTIM.generate_images(16)
OPTIONS = {"labels": LABELS, "eps": "4/255", "budget": 30}


def test_command_in_the_report_measures_each_mitigation(small_run, fissure):
    run = small_run.run(eps="6/255", budget=40, attack="square", min_robust_accuracy=0.1, limit=24)
    report_html = (run.directory / "report.html").read_text()
    command = html.unescape(re.search(r"<pre>fissure (mitigations .*)</pre>", report_html)[1])
    exit_status, stdout, _ = fissure(
        *shlex.split(command), "--query-cap", "1", "--jpeg-quality", "99", "--json"
    )
    rows_by_name, directory = (
        {row["name"]: row for row in json.loads(stdout)},
        small_run.directory / "run-mitigations",
    )
    assert exit_status == 0 and list(rows_by_name) == ["unprotected", "hidden-scores", "cap-1", "jpeg-99"]
    for name, options in (
        ("hidden-scores", {"feedback": "label"}),
        ("cap-1", {"budget": 1}),
        ("jpeg-99", {"jpeg_quality": 99}),
    ):
        expected_run = small_run.run(**{"out": None, "eps": "6/255", "budget": 40, "limit": 24} | options)
        assert get_outcomes(load_run(directory / name)) == get_outcomes(expected_run)
        expected_difference = (
            expected_run.summary["robust_accuracy"] - rows_by_name["unprotected"]["robust_accuracy"]
        )
        assert rows_by_name[name]["differences"]["robust_accuracy"]["value"] == pytest.approx(
            expected_difference
        )
    assert re.search(
        r"Query cap of 1</a></td>\s*<td>.*?<td><b>helps", (directory / "mitigations.html").read_text()
    )


def test_jpeg_on_resized_files_is_compared_with_an_unprotected_upload():
    large_images = IMAGES.repeat(2, axis=1).repeat(2, axis=2)
    *_, unprotected_upload, jpeg_mitigation = measure_mitigations(
        VICTIM, large_images, size=(8, 10), interpolation="box", **OPTIONS
    )
    assert jpeg_mitigation.reference is unprotected_upload
    assert (
        unprotected_upload.run.summary["perturb"],
        unprotected_upload.run.summary["settings"]["jpeg_quality"],
    ) == (
        "source",
        None,
    )


def test_unsupported_mitigation_reports_reason():
    mitigations = measure_mitigations(VICTIM, IMAGES, pixels="float", feedback="label", **OPTIONS)
    reasons = {mitigation.name: mitigation.reason for mitigation in mitigations}
    assert "already sees no scores" in reasons.pop("hidden-scores")
    assert "do not support --pixels float" in reasons.pop("jpeg-75") and set(reasons.values()) == {None}


def test_max_queries_covers_all_runs():
    victim = CountingVictim(VICTIM)
    evaluate(victim, IMAGES, **OPTIONS)
    max_queries, victim.row_count = victim.row_count * 3 // 2, 0
    with pytest.raises(ServerError, match="--max-queries"):
        measure_mitigations(victim, IMAGES, max_queries=max_queries, **OPTIONS)
    assert victim.row_count <= max_queries


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attack": "square"}, "--attack does not apply"),
        ({"eps": "min"}, "--eps min or several --eps"),
        ({"query_caps": [30]}, "--query-cap 30 must be below --budget"),
    ],
)
def test_unsupported_option_raises_input_error_naming_flag(options, message):
    with pytest.raises(InputError, match=message):
        measure_mitigations(VICTIM, IMAGES, **OPTIONS | options)


def test_model_failure_is_not_reported_as_an_inapplicable_mitigation():
    victim = CountingVictim(VICTIM)

    def inject_invalid_output(progress):
        if progress.done == progress.images:
            victim.victim = lambda batch: batch

    with pytest.raises(InputError, match="not detectors or segmenters"):
        measure_mitigations(victim, IMAGES, progress=inject_invalid_output, **OPTIONS)
