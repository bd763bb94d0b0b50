"""Tests of the effect of each `--set` parameter on an attack's queries."""

from dataclasses import replace

import numpy as np
import pytest
from victims import LinearVictim, to_nchw_pixels, write_linear_generator

from fissure.engine import evaluate
from fissure.engine.attacks.context import AttackContext
from fissure.engine.attacks.generators import QueryResult
from fissure.engine.attacks.mosaic import create_initial_perturbation
from fissure.engine.attacks.registry import create_attack
from fissure.engine.attacks.transfer import TransferDescent

SHAPE, EPS = (3, 12, 12), 8 / 255
VICTIM = LinearVictim.create_random(SHAPE)
IMAGES, LABELS = VICTIM.generate_images(1)
CLEAN_IMAGE = to_nchw_pixels(IMAGES)[0]


@pytest.fixture
def surrogates(tmp_path):
    return tuple(VICTIM.save_surrogate(tmp_path / f"{noise}.onnx", noise=noise) for noise in (1, 2))


@pytest.fixture
def surrogate_steps(monkeypatch):
    """Record (surrogate index, runner-up class) for each `TransferDescent.take_step` call."""
    calls, take_step = [], TransferDescent.take_step

    def record_step(descent, surrogate_index, runner_up):
        calls.append((surrogate_index, runner_up))
        take_step(descent, surrogate_index, runner_up)

    monkeypatch.setattr(TransferDescent, "take_step", record_step)
    return calls


def create_context(**options):
    return AttackContext(SHAPE, EPS, False, 1000, 4, **options)


def run_search(search, losses, runner_up=2):
    """Send `losses` to a search generator, and return the queries that it yields."""
    queries = [next(search)]
    queries.extend(search.send(QueryResult(loss, runner_up)) for loss in losses)
    return queries


def start_guided_search(surrogates, has_scores=True, **parameters):
    attack = create_attack("guided", create_context(surrogates=surrogates, has_scores=has_scores), parameters)
    return attack._run_search(CLEAN_IMAGE, 0, np.random.default_rng(0))


def start_search(name, parameters, **options):
    attack = create_attack(name, create_context(**options), parameters)
    return attack.search(CLEAN_IMAGE, 0, np.random.default_rng(0))


def count_queries_at_constant_loss(search):

    next(search)
    for query_count in range(1, 1000):
        try:
            search.send(QueryResult(1.0, -1))
        except StopIteration:
            return query_count
    pytest.fail("the search did not return within 1,000 queries")


def test_guided_by_default_starts_from_texture_and_adapts_to_victim_outputs(surrogates, surrogate_steps):
    queries = run_search(start_guided_search(surrogates), [9, 8, 8.5])
    np.testing.assert_array_equal(queries[0], create_initial_perturbation(create_context()))
    surrogate_indices, runner_ups = np.array(surrogate_steps).T
    assert set(runner_ups) == {2}
    # Odd steps use the preferred surrogate, which changes when the loss increases from 8 to 8.5.
    assert surrogate_indices[1::2].tolist() == [0, 0, 0, 0, 1, 1]


def test_guided_without_steer_alternates_surrogates_and_ignores_runner_up(surrogates, surrogate_steps):
    run_search(start_guided_search(surrogates, steer=False), [8, 8.5])
    assert surrogate_steps == [(0, -1), (1, -1)] * 6


@pytest.mark.parametrize("stride", [1, 7])
def test_guided_takes_stride_surrogate_steps_per_query(surrogates, surrogate_steps, stride):
    run_search(start_guided_search(surrogates, stride=stride), [9, 8, 7])
    assert len(surrogate_steps) == 3 * stride


@pytest.mark.parametrize("patience", [1, 5])
def test_guided_returns_after_patience_queries_without_improvement(surrogates, patience):
    search = start_guided_search(surrogates, has_scores=False, patience=patience)
    assert count_queries_at_constant_loss(search) == 1 + patience


def test_mosaic_adapt_reduces_queries_on_linear_victim():
    images, labels = VICTIM.generate_images(60, spread=60)
    options = {"labels": labels, "attack": "mosaic", "eps": "4/255", "budget": 600}
    adaptive_queries, fixed_queries = (
        evaluate(VICTIM, images, parameters={"adapt": adapt}, **options).summary["total_queries"]
        for adapt in (True, False)
    )
    assert adaptive_queries < fixed_queries


def test_bandits_exploration_scales_difference_between_paired_probes():
    def measure_probe_distance(exploration):
        search = start_search("bandits", {"exploration": exploration})
        # The first pair saturates the gradient prior, around which the second pair is drawn.
        *_, first_probe, second_probe = run_search(search, [1000, 0, 0, 0])
        return np.linalg.norm(first_probe.change - second_probe.change)

    assert measure_probe_distance(1) == pytest.approx(10 * measure_probe_distance(0.1), rel=0.05)


@pytest.mark.parametrize(("data_prior", "expected_fraction"), [(True, 1), (False, 1 / 9)])
def test_prgf_data_prior_draws_probes_on_coarse_grid(surrogates, data_prior, expected_fraction):
    search = start_search("prgf", {"data_prior": data_prior, "side": 4}, surrogates=surrogates)
    # Skip 12 queries: the iterate, 10 norm probes and 1 prior probe. A constant loss gives prior weight 0.
    probe = run_search(search, [1] * 12)[-1]
    cell_means = probe.change.reshape(3, 4, 3, 4, 3).mean(axis=(2, 4))
    coarse_energy_fraction = np.square(cell_means).mean() / np.square(probe.change).mean()
    assert coarse_energy_fraction == pytest.approx(expected_fraction, abs=0.06)


@pytest.mark.parametrize(("targets", "expected_step"), [(None, 0.005), (frozenset([0]), 0.003)])
def test_prgf_default_step_is_that_of_tremba_paper(surrogates, targets, expected_step):
    context = replace(create_context(surrogates=surrogates), eps=0.03125, targets=targets)
    step = create_attack("prgf", context, {}).apply_step(
        CLEAN_IMAGE, np.zeros_like(CLEAN_IMAGE), np.ones_like(CLEAN_IMAGE)
    )
    assert np.abs(step).max() == pytest.approx(expected_step, rel=1e-3)


@pytest.mark.parametrize("blocks", [2, 4])
def test_parsimonious_blocks_sets_size_of_first_flip(blocks):
    initial_query, flipped_query = run_search(start_search("parsimonious", {"blocks": blocks}), [1])
    assert np.count_nonzero(initial_query != flipped_query) == (12 // blocks) ** 2


@pytest.mark.parametrize(("start_steps", "start_rate"), [(0, 0.1), (1, 0.1), (1, 0.02), (3, 0.02)])
def test_tremba_osp_latent_offset_follows_start_steps_and_start_rate(
    tmp_path, surrogates, start_steps, start_rate
):
    context = create_context(surrogates=surrogates, prior=write_linear_generator(tmp_path / "p.npz", SHAPE))
    attack = create_attack("tremba-osp", context, {"start_steps": start_steps, "start_rate": start_rate})
    (latent,) = attack.create_initial_state(CLEAN_IMAGE[None], LABELS)
    # The encoder returns 0, and the RMS of a step decays linearly from start_rate.
    expected_rms = sum(start_rate * (1 - step / start_steps) for step in range(start_steps))
    assert np.sqrt(np.square(latent).mean()) == pytest.approx(expected_rms, rel=0.02)
