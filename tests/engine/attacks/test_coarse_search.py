"""Tests of CoarseSearch for models with large inputs, with all sizes scaled down by a factor of 32."""

import numpy as np
import pytest
from devices import HostAccelerator, scale_down_coarse_search, use_device
from mock_server import MockServer
from victims import LinearVictim, count_reported_rows, get_outcomes

from fissure.engine import evaluate, verify
from fissure.engine.attacks.coarse_search import CoarseSearch, create_coarse_context
from fissure.engine.attacks.context import AttackContext
from fissure.engine.core.errors import ServerError
from fissure.engine.scheduler.plan import Plan

NETWORK = LinearVictim.create_random((3, 8, 10), classes=2)
SMALL_IMAGES, LABELS = NETWORK.generate_images(6, spread=40)
IMAGES = SMALL_IMAGES.repeat(4, axis=1).repeat(4, axis=2)
# At this size, `auto` would select thompson.
DEFAULT_OPTIONS = {"attack": "mosaic", "eps": "2/255", "preprocess": "unit"}


def classify_downscaled(batch):
    return NETWORK(batch.reshape(len(batch), 3, 8, 4, 10, 4).mean(axis=(3, 5)))


def run_attack(model=classify_downscaled, **options):
    with scale_down_coarse_search(8):
        return evaluate(model, IMAGES, labels=LABELS, **DEFAULT_OPTIONS | options)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((3, 960, 1280), (3, 256, 341)),
        ((1, 640, 480), (1, 341, 256)),
        ((3, 518, 518), None),
        ((3, 300, 4000), None),
    ],
)
def test_only_large_inputs_have_a_coarse_size(shape, expected):
    context = create_coarse_context(AttackContext(shape, 0.1, True, 1))
    assert (context and context.shape) == expected


@pytest.mark.parametrize(
    "options", [{}, {"has_scores": False}, {"norm": "l2"}, {"minimises_eps": True}], ids=str
)
def test_every_stage_of_auto_has_the_coarse_search_for_a_large_input(options):
    plan = Plan(["auto"], AttackContext((3, 960, 1280), 8 / 255, True, 1000, **options), {})
    assert {type(stage.attack) for stage in plan.all_stages} == {CoarseSearch}


@pytest.mark.parametrize("options", [{}, {"attack": "mosaic-label"}, {"eps": "min"}], ids=str)
def test_queries_alternate_between_coarse_and_full_resolution(options):
    queries = []

    def record_queries(batch):
        queries.extend(batch.copy())
        return classify_downscaled(batch) + np.float32([1000, 0])

    with scale_down_coarse_search(8):
        evaluate(record_queries, IMAGES[:1], budget=24, trust_setup=True, **DEFAULT_OPTIONS | options)
    cells = np.reshape(queries[-24:], (24, 3, 8, 4, 10, 4))
    is_fine = np.ptp(cells, axis=(3, 5)).any(axis=(1, 2, 3))
    assert np.flatnonzero(is_fine).tolist() == list(range(8, 16))


@pytest.mark.parametrize(
    "options", [{"eps": "min", "max_eps": "16/255"}, {"norm": "l2", "eps": 1.2}], ids=str
)
def test_coarse_search_matches_direct_search_at_network_input_size(options):
    run = run_attack(budget=500, **options)
    is_l2 = "norm" in options
    direct_run = evaluate(
        NETWORK, SMALL_IMAGES, labels=LABELS, budget=500, **options | ({"eps": 0.3} if is_l2 else {})
    )
    assert run.summary["fooled"] == direct_run.summary["fooled"] >= 4
    for result, direct_result in zip(run.results, direct_run.results, strict=True):
        assert (result.distance or 0) <= (1.2 if is_l2 else direct_result.distance + 1.01 / 255)


def test_model_that_is_invariant_to_coarse_perturbations_is_fooled():
    signs = np.tile(np.float32([[1, -1], [-1, 1]]), (3, 16, 20)).ravel()
    victim = LinearVictim(np.column_stack([signs, 0 * signs]), np.float32([1500, 0]), (3, 32, 40))
    with scale_down_coarse_search(8):
        run = evaluate(victim, IMAGES[:2], attack="mosaic", eps="8/255", budget=600, trust_setup=True)
    assert run.summary["fooled"] == 2


@pytest.mark.parametrize(
    "options", [{"surrogates": True}, {"norm": "l2", "eps": 0.3, "attack": "mosaic-label"}], ids=str
)
def test_results_do_not_depend_on_device_server_or_interruption(options, tmp_path):
    options = options | {"budget": 60, "workers": 1}
    if "surrogates" in options:
        options |= {
            "surrogates": [NETWORK.save_surrogate(tmp_path / "surrogate.onnx", noise=6)],
            "attack": "guided",
            "eps": "1/255",
        }
    expected_run = run_attack(batch_size=1, **options)
    assert expected_run.summary["held"]
    with use_device(HostAccelerator()):
        assert get_outcomes(run_attack(batch_size=4, **options)) == get_outcomes(expected_run)
    with MockServer(classify_downscaled, (-1, 3, 32, 40)) as server:
        run = run_attack(server.url, out=tmp_path / "whole", **options)
        assert count_reported_rows(run) == server.row_count
        with pytest.raises(ServerError, match="max-queries"):
            max_queries = server.row_count - run.summary["total_queries"] // 2
            run_attack(server.url, out=tmp_path / "run", max_queries=max_queries, **options)
        run = run_attack(server.url, out=tmp_path / "run", **options)
        assert get_outcomes(run) == get_outcomes(expected_run) and verify(run, server.url, IMAGES).passed
