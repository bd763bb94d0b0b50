"""Tests of the CI interface: exit statuses, JSON output and eps series."""

import json
import shlex

import pytest
from victims import count_reported_rows, get_outcomes

from fissure.engine import InputError, evaluate, load_run


def test_gate_passes_at_minimum_and_fails_above_it(fissure, small_run):
    robust_accuracy = small_run.run().summary["robust_accuracy"]
    assert 0 < robust_accuracy < 0.99
    command = [*small_run.command, "--eps", "3/255", "--json", "--min-robust-accuracy"]
    exit_status, stdout, _ = fissure(*command, repr(robust_accuracy))
    assert (exit_status, json.loads(stdout)["gate"]) == (0, {"minimum": robust_accuracy, "passed": True})
    exit_status, stdout, _ = fissure(*command, f"{100 * robust_accuracy + 1:.0f}%")
    assert exit_status == 1 and json.loads(stdout) == json.loads(
        (small_run.output_directory / "summary.json").read_text()
    )
    assert "gate failed" in (small_run.output_directory / "report.html").read_text()


@pytest.mark.parametrize(
    ("flags", "verdict"),
    [
        (["--time-limit", "0.01", "--budget", "1000000000"], "unfinished"),
        (["--feedback", "label", "--attack", "square"], "inconclusive"),
    ],
)
def test_unfinished_or_inconclusive_run_fails_gate(fissure, small_run, flags, verdict):
    exit_status, stdout, _ = fissure(
        *small_run.command, "--eps", "1/255", "--min-robust-accuracy", "0", "--json", *flags
    )
    assert (exit_status, json.loads(stdout)["verdict"], json.loads(stdout)["gate"]["passed"]) == (
        3,
        verdict,
        False,
    )


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"min_robust_accuracy": 40}, "40%"),
        ({"min_robust_accuracy": "nan"}, "--min-robust-accuracy"),
        ({"min_robust_accuracy": 0.4, "target": 1}, "target"),
    ],
)
def test_invalid_gate_options_raise_input_error(small_run, options, expected_message):
    with pytest.raises(InputError, match=expected_message):
        small_run.run(**options)
    assert not small_run.output_directory.exists()


def test_gate_requires_labels(small_run):
    with pytest.raises(InputError, match="needs labels"):
        evaluate(small_run.victim, small_run.images, min_robust_accuracy=0.1)


def test_resume_with_smaller_budget_raises_and_preserves_run(small_run):
    original_run = small_run.run()
    with pytest.raises(InputError, match="budget"):
        small_run.run(budget=50)
    assert load_run(small_run.output_directory) == original_run


def test_successes_are_reused_at_larger_eps_without_queries(small_run, ort_row_counts):
    series = small_run.run(eps=["4/255", "1/255,2/255"], min_robust_accuracy=0.2)
    assert count_reported_rows(series) == ort_row_counts.total
    assert [eps_run.directory.name for eps_run in series.parts] == ["eps-1-255", "eps-2-255", "eps-4-255"]
    first_run, second_run, last_run = series.parts
    assert 0 < first_run.summary["fooled"] == second_run.summary["inherited"] < second_run.summary["fooled"]
    assert first_run.summary["robust_accuracy"] > 0.2 > last_run.summary["robust_accuracy"]
    assert not series.summary["gate"]["passed"]
    single_eps_run = small_run.run(eps="2/255", out=None)
    for first_result, second_result, *outcomes in zip(
        first_run.results,
        second_run.results,
        get_outcomes(second_run),
        get_outcomes(single_eps_run),
        strict=True,
    ):
        if first_result.status == "fooled":
            assert (second_run.directory / second_result.file).read_bytes() == (
                first_run.directory / first_result.file
            ).read_bytes()
        else:
            assert outcomes[0] == outcomes[1]
    assert load_run(small_run.output_directory) == series and load_run(second_run.directory) == second_run


def test_resumed_series_equals_uninterrupted_series(large_run):
    eps = ["1/255", "3/255"]
    assert large_run.run(eps=eps, time_limit=0.01, batch_size=1).summary["verdict"] == "unfinished"
    assert (
        large_run.run(eps=eps).results
        == large_run.run(eps=eps, out=large_run.directory / "uninterrupted").results
    )


def test_single_eps_run_and_series_cannot_share_directory(small_run):
    small_run.run()
    with pytest.raises(InputError, match="single --eps"):
        small_run.run(eps="3/255,4/255")
    small_run.run(eps="3/255,4/255", out=small_run.directory / "series")
    with pytest.raises(InputError, match="several --eps"):
        small_run.run(out=small_run.directory / "series")


@pytest.mark.parametrize(
    "options",
    [
        {"attack": ["square", "rays"], "parameters": {"rescale": False}, "limit": 12, "seed": 3},
        {"eps": ["1/255", 0.01], "target": "it's", "class_names": ["a", "it's", "c", "d"]},
        {"preprocess": None, "mean": (0, 0, 0), "std": 1, "pixels": "float", "trust_setup": True},
    ],
    ids=str,
)
def test_recorded_command_reproduces_results(fissure, small_run, options):
    run = small_run.run(**options)
    exit_status, _, stderr = fissure(*shlex.split(run.summary["command"])[1:])
    assert exit_status == 0, stderr
    assert load_run(small_run.directory / "run-again").results == run.results


def test_series_extends_only_to_larger_eps_and_deletes_stale_summary(small_run):
    first_run = small_run.run(eps="2/255,3/255", min_robust_accuracy=0)
    for eps, seed in (("4/255,5/255", 0), ("1/255,2/255,3/255", 0), ("2/255,3/255,4/255", 1)):
        with pytest.raises(InputError, match="Cannot resume"):
            small_run.run(eps=eps, seed=seed)
    assert (
        load_run(small_run.output_directory) == first_run
        and len(list(small_run.output_directory.glob("eps-*"))) == 2
    )

    def raise_interrupt(progress):
        raise KeyboardInterrupt

    extended_options = {"eps": "2/255,3/255,4/255"}
    with pytest.raises(KeyboardInterrupt):
        small_run.run(progress=raise_interrupt, **extended_options)
    assert not (small_run.output_directory / "summary.json").exists()
    assert get_outcomes(small_run.run(**extended_options)) == get_outcomes(
        small_run.run(out=None, **extended_options)
    )
