"""Tests of the `guided` stage that searches along randomly weighted surrogate gradients."""

import numpy as np
import pytest
from victims import LinearVictim, to_nchw_pixels

from fissure.engine import InputError, evaluate
from fissure.engine.attacks.context import AttackContext
from fissure.engine.attacks.generators import QueryResult
from fissure.engine.attacks.gradient_sampling import run_gradient_sampling
from fissure.engine.attacks.registry import create_attack
from fissure.engine.attacks.surrogates import Ensemble

SHAPE, EPS = (3, 66, 66), 8 / 255
VICTIM = LinearVictim.create_random(SHAPE)
CLEAN_IMAGE = to_nchw_pixels(VICTIM.generate_images(1)[0])[0]
INITIAL_PERTURBATION = np.full(SHAPE, EPS, np.float32)


@pytest.fixture
def create_context(tmp_path):
    surrogates = (VICTIM.save_surrogate(tmp_path / "s.onnx"),)
    return lambda **options: AttackContext(SHAPE, EPS, True, 1000, 4, surrogates=surrogates, **options)


def run_search(search, get_loss):
    """Return the queries and the result of `search`. `get_loss` takes the number of queries so far."""
    queries = [next(search)]
    while len(queries) < 200:
        try:
            queries.append(search.send(QueryResult(get_loss(len(queries)), 1)))
        except StopIteration as stop:
            return queries, stop.value
    return queries, None


def start_sampling(context, best_loss=5.0):
    ensemble, rng = Ensemble(context, "guided"), np.random.default_rng(0)
    return run_gradient_sampling(ensemble, context, CLEAN_IMAGE, 0, INITIAL_PERTURBATION, best_loss, 10, rng)


@pytest.mark.parametrize("loss", [7.0, np.nan])
def test_stalled_search_returns_initial_perturbation_after_gain_window(create_context, loss):
    queries, (perturbation, best_loss) = run_search(start_sampling(create_context()), lambda _: loss)
    assert (len(queries), best_loss) == (11, 5.0) and perturbation is INITIAL_PERTURBATION
    assert np.abs(queries).max() <= np.float32(EPS)


def test_search_continues_only_while_gain_exceeds_a_tenth(create_context):
    assert run_search(start_sampling(create_context()), lambda query_count: 4 * 0.98**query_count)[1] is None
    queries, (perturbation, loss) = run_search(
        start_sampling(create_context()), lambda query_count: 4 * 0.995**query_count
    )
    assert (len(queries), loss) == (11, 4 * 0.995**11) and perturbation is queries[-1]


def test_rejected_step_is_followed_by_negated_step(create_context):
    (centre, first_probe, second_probe, *_), _ = run_search(start_sampling(create_context()), lambda _: 7.0)
    assert np.corrcoef((first_probe - centre).ravel(), (second_probe - centre).ravel())[0, 1] < -0.9


def test_descent_with_higher_loss_than_texture_continues_while_loss_decreases(create_context):
    search = create_attack("guided", create_context(), {"patience": 2})._run_search(
        CLEAN_IMAGE, 0, np.random.default_rng(0)
    )
    queries, _ = run_search(
        search, lambda query_count: 1.0 if query_count == 1 else max(10.0 - query_count, 4)
    )
    is_vertex = [bool((np.abs(query) == np.float32(EPS)).all()) for query in queries]
    assert is_vertex.index(False) == 8


@pytest.mark.parametrize("options", [{"targets": frozenset([1])}, {"has_scores": False}])
def test_gain_window_is_a_setting_only_where_it_applies(create_context, options):
    assert create_attack("guided", create_context(), {}).get_settings()["gain_window"] == 60
    assert "gain_window" not in create_attack("guided", create_context(**options), {}).get_settings()
    with pytest.raises(InputError, match="gain_window must be at least 0"):
        create_attack("guided", create_context(), {"gain_window": -1})


def test_sampling_exploits_surrogate_with_matching_features_and_negated_weights(tmp_path):
    patterns = np.random.default_rng(0).integers(-2, 3, (3, 1, 1, 4)) + np.zeros((*SHAPE, 4))
    weights = (patterns * np.cos(np.arange(66) / 40)[:, None]).reshape(-1, 4).astype(np.float32)
    victim = LinearVictim(weights, -128 * weights.sum(axis=0) + np.float32([40_000, 0, 0, 0]), SHAPE)
    surrogate = LinearVictim(-weights, victim.bias, SHAPE).save_surrogate(tmp_path / "s.onnx")
    images, labels = victim.generate_images(4)
    options = {
        "labels": labels,
        "attack": "guided",
        "surrogates": surrogate,
        "budget": 60,
        "trust_setup": True,
    }
    with_sampling, without_sampling = (
        evaluate(victim, images, parameters={"gain_window": window}, **options).summary["total_queries"]
        for window in (60, 0)
    )
    assert with_sampling < 0.8 * without_sampling
