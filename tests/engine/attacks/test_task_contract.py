"""The attack contract under the multi-label and embedding criteria."""

import numpy as np
import pytest
from devices import HostAccelerator, get_attack_options, use_device
from task_victims import CASES, MIN_LEVELS, create_images, load_saved_pixels
from victims import count_reported_rows, get_outcomes, to_nchw_pixels

from fissure.engine import evaluate, verify
from fissure.engine.attacks.registry import ATTACKS
from fissure.engine.scheduler.worker import Worker

pytestmark = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
SURROGATE_FREE_ATTACKS = [name for name, attack in ATTACKS.items() if not attack.takes_surrogates]


@pytest.fixture
def run_case(case, tmp_path):
    model = case.victim.save(tmp_path / "victim.onnx")

    def evaluate_case(attack, levels, **options):
        if attack != "auto":
            options |= get_attack_options(attack, case.victim, tmp_path)
        defaults = {"eps": f"{levels}/255", "batch_size": 4, "workers": 1, "trust_setup": True}
        return evaluate(model, case.images, preprocess="unit", **defaults | case.options | options)

    return evaluate_case


@pytest.mark.parametrize("attack", SURROGATE_FREE_ATTACKS)
def test_attack_fails_below_known_minimal_eps_and_succeeds_well_above(
    run_case, case, attack, ort_row_counts, tmp_path
):
    failed_run = run_case(attack, MIN_LEVELS - 1, budget=45)
    assert [(result.status, result.queries) for result in failed_run.results] == [("held", 45)] * 4
    run = run_case(attack, 3 * MIN_LEVELS, budget=3000, out=tmp_path / "run")
    assert count_reported_rows(failed_run) + count_reported_rows(run) == ort_row_counts.total
    assert run.summary["fooled"] == 4
    *clean_images, reference_image = to_nchw_pixels(create_images())
    for result, clean_image in zip(run.results, clean_images, strict=True):
        saved_image = load_saved_pixels(run, result)
        assert MIN_LEVELS <= np.rint(np.abs(saved_image - clean_image).max() * 255) <= 3 * MIN_LEVELS
        assert case.is_success(case.victim(saved_image)[0], case.victim(reference_image[None])[0])


@pytest.mark.parametrize("feedback", ["scores", "label"])
def test_min_eps_finds_known_minimum(run_case, case, feedback, tmp_path):
    run = run_case("auto", 0, eps="min", feedback=feedback, budget=500, out=tmp_path / "run")
    assert [result.linf for result in run.results] == [MIN_LEVELS / 255] * 4
    assert verify(run, data=case.images).passed


def test_l2_fails_below_known_minimal_distance_and_succeeds_above(run_case):
    min_distance = 6 * MIN_LEVELS / 255
    assert run_case("auto", 0, norm="l2", eps=0.9 * min_distance, budget=60).summary["fooled"] == 0
    assert run_case("auto", 0, norm="l2", eps=2 * min_distance, budget=1000).summary["fooled"] == 4


@pytest.mark.parametrize("attack", ["mosaic", "nes"])
def test_results_do_not_depend_on_batch_size_device_or_interruptions(run_case, attack, tmp_path, monkeypatch):
    options = {"attack": attack, "levels": MIN_LEVELS + 1, "budget": 60}
    expected_outcomes = get_outcomes(run_case(**options))
    assert get_outcomes(run_case(**options, batch_size=1, workers=2)) == expected_outcomes
    with use_device(HostAccelerator()):
        assert get_outcomes(run_case(**options)) == expected_outcomes
    run_worker, runs = Worker.run, []
    query_limit = sum(outcome[2] for outcome in expected_outcomes) // 3

    def run_until_query_limit(worker, context, _):
        run_worker(worker, context, lambda: setattr(context, "stopped", worker.counts.queries >= query_limit))

    monkeypatch.setattr(Worker, "run", run_until_query_limit)
    while not runs or runs[-1].summary["unfinished"]:
        assert len(runs) < 20
        runs.append(run_case(**options, out=tmp_path / "run"))
    assert len(runs) > 1 and get_outcomes(runs[-1]) == expected_outcomes
    assert runs[-1].summary["other_queries"]["abandoned"] == 0
