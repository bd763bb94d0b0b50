"""Tests of the minimal-eps search, `--eps min`."""

import csv
import json
import statistics

import numpy as np
import pytest
from devices import HostAccelerator, use_device
from mock_server import MockServer
from victims import LinearVictim, count_reported_rows, get_outcomes, to_nchw_pixels

from fissure.engine import InputError, compare, evaluate, load_run, verify
from fissure.engine.results.min_eps import compute_min_eps_metrics
from fissure.engine.results.result import Result

VICTIM = LinearVictim.create_random((3, 5, 6), classes=2)
IMAGES, LABELS = VICTIM.generate_images(16, spread=60)


def compute_exact_levels():
    """For two classes, the smallest L-infinity norm is the margin over the L1 norm of its gradient."""
    margins = np.abs(np.diff(VICTIM(to_nchw_pixels(IMAGES)))).ravel() * 256
    ratios = margins / np.abs(np.diff(VICTIM.weights)).sum()
    return np.where(LABELS == 0, np.floor(ratios) + 1, np.ceil(ratios)).astype(int)  # a tie gives class 0


EXACT_LEVELS = compute_exact_levels()


def run_attack(model=VICTIM, **options):
    return evaluate(model, IMAGES, labels=LABELS, **{"eps": "min", "budget": 400} | options)


def get_levels(run):
    return [result.linf and round(result.linf * 255) for result in run.results]


@pytest.mark.parametrize(
    "options",
    [{}, {"attack": "square", "budget": 2000}, {"target": "random"}, {"perturb": "source"}],
    ids=str,
)
def test_search_finds_the_exact_minimum(options):
    run = run_attack(**options)
    assert get_levels(run) == EXACT_LEVELS.tolist() and len(set(EXACT_LEVELS)) > 5
    assert run.summary["verdict"] == "complete"
    assert run.summary["median_min_eps"] == statistics.median_low(EXACT_LEVELS) / 255
    assert [row["held"] for row in run.summary["eps_curve"]] == [
        (level < EXACT_LEVELS).sum() for level in range(33)
    ]


def test_label_only_search_approaches_the_exact_minimum():
    run = run_attack(feedback="label", budget=1500)
    assert run.summary["auto"].startswith("mosaic-label")
    assert set(get_levels(run) - EXACT_LEVELS) <= {0, 1}


def test_images_beyond_max_eps_are_censored():
    run = run_attack(max_eps="2/255")
    assert get_levels(run) == [level if level <= 2 else None for level in EXACT_LEVELS]
    assert run.summary["held"] > 8 and run.summary["median_min_eps"] is None


def test_median_interval_inverts_the_success_rate_interval():
    results = [Result(str(level), 0, "fooled", linf=level / 255) for level in range(1, 101)]
    metrics = compute_min_eps_metrics(results, 100 / 255, True, False, [])
    assert (metrics["median_min_eps"], metrics["median_min_eps_interval"]) == (50 / 255, [41 / 255, 60 / 255])
    censored_results = [r if r.linf <= 55 / 255 else r._replace(status="held", linf=None) for r in results]
    metrics = compute_min_eps_metrics(censored_results, 55 / 255, True, False, [])
    assert (metrics["median_min_eps"], metrics["median_min_eps_interval"]) == (50 / 255, [41 / 255, None])


def test_label_check_detects_misleading_scores_when_every_image_is_fooled():
    def mirror_margin(batch):
        """Return scores with VICTIM's label and a margin that increases towards the boundary."""
        margins = np.diff(VICTIM(batch))
        return np.hstack([margins * 0, np.where(margins > 0, 1, -1) * (100 - np.abs(margins))])

    run = run_attack(mirror_margin, max_eps="64/255", budget=1024)
    assert run.summary["verdict"] == "inconclusive" and run.summary["median_min_eps"] is None
    assert "found a smaller eps" in run.summary["doubts"][0]


def test_results_are_equal_on_an_accelerator_and_a_server(tmp_path):
    options = {"budget": 64, "max_eps": "16/255", "preprocess": "unit"}
    expected_outcomes = get_outcomes(run_attack(**options))
    with use_device(HostAccelerator()):
        assert (
            get_outcomes(run_attack(VICTIM.save(tmp_path / "m.onnx"), batch_size=5, **options))
            == expected_outcomes
        )
    with MockServer(VICTIM, (-1, *VICTIM.shape)) as server:
        run = run_attack(server.url, workers=2, **options)
    assert get_outcomes(run) == expected_outcomes and count_reported_rows(run) == server.row_count


def test_checkpoint_keeps_the_best_success(tmp_path):
    options = {"out": tmp_path / "run", "preprocess": "unit", "workers": 1, "limit": 4, "budget": 200}
    with MockServer(VICTIM, (-1, *VICTIM.shape)) as server:
        expected_run = run_attack(server.url, **options | {"out": None})
        queries_per_call = expected_run.summary["total_queries"] // 2
        with pytest.raises(Exception, match="max-queries"):
            run_attack(server.url, max_queries=queries_per_call + 150, **options)
        assert load_run(options["out"]).summary["other_queries"]["abandoned"] > 50
        resumed_run = run_attack(server.url, **options)
        assert (
            get_outcomes(resumed_run) == get_outcomes(expected_run)
            and verify(resumed_run, server.url, IMAGES).passed
        )
        assert resumed_run.summary["other_queries"]["abandoned"] == 0


def test_command_line_run_is_verified_compared_and_reported(fissure, small_run):
    exit_status, stdout, _ = fissure(*small_run.command, "--eps", "min", "--max-eps", "12/255")
    assert exit_status == 0 and "Median min eps" in stdout and "eps min, up to 12/255" in stdout
    run = load_run(small_run.output_directory)
    assert run.summary["label_check"]["images"] and verify(run).passed
    with (run.directory / "results.csv").open() as file:
        assert [row["min_eps"] for row in csv.DictReader(file)] == [str(r.linf or "") for r in run.results]
    assert "Robust accuracy against eps" in (run.directory / "report.html").read_text()
    repeated_run = small_run.run(eps="min", max_eps="12/255")
    assert repeated_run.summary["other_queries"] == run.summary["other_queries"] | {
        "preflight": repeated_run.summary["other_queries"]["preflight"]
    }

    weaker_run = small_run.run(eps="min", max_eps="12/255", attack="mosaic-label", out=None)
    difference = compare(run, weaker_run, out=(comparison_path := small_run.directory / "page.html"))[
        1
    ].differences["mean_min_eps"]
    assert difference.low > 0 and "Robust accuracy against eps" in comparison_path.read_text()
    with pytest.raises(InputError, match="eps min, up to 12/255, but"):
        compare(run, small_run.run(eps="12/255", out=None))
    with pytest.raises(InputError, match="max_eps was"):
        small_run.run(eps="12/255")

    (run.directory / "summary.json").write_text(json.dumps(run.summary | {"median_min_eps": 0.5}))
    assert "median_min_eps" in verify(run.directory).mismatches[0].problem


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eps": "8/255", "max_eps": "9/255"}, "--max-eps needs --eps min"),
        ({"eps": "min,8/255"}, "other values of --eps"),
        ({"max_eps": 8}, "--max-eps is 8"),
        ({"pixels": "float"}, "does not support --pixels float"),
        ({"attack": ["mosaic", "square"]}, "several --attack"),
        ({"attack": "nes"}, "nes does not support --eps min"),
        ({"model": lambda batch: VICTIM(batch) + np.random.default_rng().normal(size=2)}, "randomised model"),
    ],
)
def test_unsupported_options_raise_input_error(options, message):
    with pytest.raises(InputError, match=message):
        run_attack(**options)
