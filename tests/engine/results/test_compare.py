import json
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from fissure.engine import InputError, compare, evaluate
from fissure.engine.results.comparison import compute_adjusted_mean


def test_differences_match_per_image_results(fissure, small_run):
    nes_run, mosaic_run = (
        small_run.run(attack=name, out=small_run.directory / name) for name in ("nes", "mosaic")
    )
    exit_status, stdout, _ = fissure("compare", "nes", "mosaic", "--json")
    nes_entry, mosaic_entry = json.loads(stdout)
    assert exit_status == 0 and nes_entry["differences"] == {}
    result_pairs = list(zip(nes_run.results, mosaic_run.results, strict=True))
    assert mosaic_entry["changed"] == [
        {"image": before.image, "before": before.status, "after": after.status}
        for before, after in result_pairs
        if before.status != after.status
    ]
    accuracy_delta, query_delta = (
        mosaic_entry["differences"]["robust_accuracy"],
        mosaic_entry["differences"]["mean_queries"],
    )
    assert accuracy_delta["value"] == pytest.approx(
        mosaic_run.summary["robust_accuracy"] - nes_run.summary["robust_accuracy"]
    )
    assert accuracy_delta["low"] < accuracy_delta["value"] < accuracy_delta["high"] < 0
    query_differences = np.array(
        [mosaic_result.queries - nes_result.queries for nes_result, mosaic_result in result_pairs]
    )
    expected_interval = stats.bootstrap(
        [query_differences], np.mean, method="percentile", rng=0
    ).confidence_interval
    assert [query_delta[key] for key in ("value", "low", "high")] == pytest.approx(
        [query_differences.mean(), *expected_interval], abs=1
    )
    assert mosaic_entry["success_adjusted_mean"] == pytest.approx(mosaic_run.summary["mean_queries_fooled"])
    assert "lower" in fissure("compare", "nes", "mosaic")[1]
    assert (small_run.directory / "comparison.html").read_text().count('class="line ') == 2


def test_adjusted_mean_counts_failures_at_full_budget_up_to_best_success_rate():
    summary = {"success_rate": 0.6, "mean_queries_fooled": 100, "total_budget": 1000}
    assert compute_adjusted_mean(summary, 0.8) == pytest.approx((60 * 100 + 20 * 1000) / 80)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"eps": "4/255"}, "eps"),
        ({"budget": 50}, "budget"),
        ({"target": 1}, "target"),
        ({"pixels": "float"}, "pixels"),
        ({"limit": 20}, "different images"),
        ({"time_limit": 0.01, "budget": 10**9, "eps": "1/255"}, "unfinished"),
        ({"feedback": "label", "attack": "square"}, "inconclusive"),
    ],
    ids=str,
)
def test_incomparable_runs_raise_input_error(small_run, options, reason):
    with pytest.raises(InputError, match=f"cannot be compared.*{reason}"):
        compare(small_run.run(), small_run.run(out=None, **options))


def test_same_names_with_different_pixels_or_labels_raise_input_error(small_run):
    def evaluate_images(images, labels):
        return evaluate(small_run.victim, images, labels=labels, budget=20)

    baseline_run = evaluate_images(small_run.images, small_run.labels)
    with pytest.raises(InputError, match="different content"):
        compare(baseline_run, evaluate_images(small_run.images + 1, small_run.labels))
    with pytest.raises(InputError, match="0 has different labels"):
        compare(
            baseline_run,
            evaluate_images(small_run.images, [(small_run.labels[0] + 1) % 4, *small_run.labels[1:]]),
        )


def fail_label_check(run, is_only_doubt):
    overrides = {
        "verdict": "inconclusive",
        "doubts": ["The label check failed."],
        "robust_accuracy": None,
        "label_check": run.summary["label_check"] | {"only_doubt": is_only_doubt},
    }
    return replace(run, summary=run.summary | overrides)


def test_failed_label_check_is_comparable_only_as_sole_warning_on_same_model(small_run):
    run = small_run.run()
    inconclusive_run = fail_label_check(run, is_only_doubt=True)
    for runs in ((run, inconclusive_run), (inconclusive_run, run)):
        entries = compare(*runs, out=small_run.directory / "page.html")
        assert entries[1].differences.keys() == {"clean_accuracy", "success_rate", "mean_queries"}
    other_settings = run.summary["settings"] | {"model_sha256": "0" * 64}
    other_model_run = replace(run, summary=run.summary | {"settings": other_settings})
    for runs in ((other_model_run, inconclusive_run), (run, fail_label_check(run, is_only_doubt=False))):
        with pytest.raises(InputError, match="is inconclusive"):
            compare(*runs)


def test_output_overwrites_only_a_comparison_page(small_run):
    run = small_run.run()
    for _ in range(2):
        compare(run, run, out=small_run.directory / "page.html")
    with pytest.raises(InputError, match="would be overwritten"):
        compare(run, run, out=small_run.output_directory / "report.html")
