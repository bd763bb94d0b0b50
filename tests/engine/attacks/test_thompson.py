"""Tests of Thompson's posterior, prior and phases."""

import numpy as np
import pytest

from fissure.engine.attacks.context import AttackContext
from fissure.engine.attacks.gradient_prior import create_gradient_prior
from fissure.engine.attacks.slots import SlotPool
from fissure.engine.attacks.thompson import Thompson
from fissure.engine.kernels import posterior as kalman
from fissure.engine.kernels.buffers import RUNNING
from fissure.engine.kernels.registry import Lane

EPS = 4 / 255


def record_queries(compute_loss, query_count, shape=(3, 12, 12), **parameters):
    """Return the perturbations in units of eps. `compute_loss` takes the query index and the perturbation."""
    context = AttackContext(shape, EPS, True, query_count)
    slots = SlotPool(context.device, 1, context)
    steps, buffers, queries = Thompson(context, **parameters).create_steps(slots), slots.buffers, []
    buffers.clean[:], buffers.slot_states["state"] = 128 / 255, RUNNING
    for query_index in range(query_count):
        for step in steps:
            step(1)
        queries.append(np.rint((buffers.candidate[0] - buffers.clean[0]) / EPS))
        buffers.slot_states["loss"] = compute_loss(query_index, queries[-1])
        buffers.slot_states["queries"] += 1
    return queries


@pytest.mark.parametrize(("factor_type", "tolerance"), [(np.float32, 1e-3), (np.int8, 0.1)])
def test_posterior_mean_matches_closed_form_gaussian_posterior(monkeypatch, factor_type, tolerance):
    """Kernels run as plain Python here, so float32 factors can remove the quantisation error."""
    if factor_type is np.float32:
        monkeypatch.setattr(kalman, "encode_factor", lambda value: value / kalman.FACTOR_UNIT)
    monkeypatch.setattr(kalman, "_MAX_INNOVATION_RATIO", 1e6)
    rng, covariance = np.random.default_rng(0), create_gradient_prior((1, 4, 5)).covariance
    posterior = kalman.Posterior(
        prior_covariance=covariance,
        states=np.zeros(1, kalman.POSTERIOR_STATE),
        means=np.zeros((1, 20), np.float32),
        scales=np.float32(rng.uniform(0.5, 1.5, (1, 20))),
        factors=np.zeros((1, 12, 20), factor_type),
        changed_cells=np.zeros((1, 20), np.int32),
        coefficients=np.zeros((1, 12), np.float32),
        cross_covariances=np.zeros((1, 20), np.float32),
    )
    posterior.factors[0, : kalman.PATTERN_COUNT] = rng.integers(-40, 40, (kalman.PATTERN_COUNT, 20))
    patterns, scales = posterior.factors[0, : kalman.PATTERN_COUNT] * kalman.FACTOR_UNIT, posterior.scales[0]
    covariance = covariance * np.outer(scales, scales) + patterns.T @ patterns
    steps = rng.choice(np.float32([-2, 0, 0, 2]), (10, 20))
    loss_differences = steps @ np.float32(rng.multivariate_normal(np.zeros(20), covariance))
    for step, loss_difference in zip(steps, loss_differences, strict=True):
        kalman.update_posterior(0, Lane(0, 1, 0, 1), posterior, step, loss_difference)
    noise_covariance = np.diag(kalman._NOISE_VARIANCE * np.square(steps * scales).sum(axis=1))
    gain = covariance @ steps.T @ np.linalg.inv(steps @ covariance @ steps.T + noise_covariance)
    expected_mean = gain @ loss_differences
    assert np.linalg.norm(posterior.means[0] - expected_mean) < tolerance * np.linalg.norm(expected_mean)


@pytest.mark.parametrize(
    ("shape", "cell_side", "cell_count"),
    [((1, 28, 28), 1, 784), ((3, 32, 32), 2, 768), ((3, 1, 700), 3, 702)],
)
def test_noise_table_has_covariance_of_prior(shape, cell_side, cell_count):
    prior = create_gradient_prior(shape)
    assert (prior.cell_side, len(prior.covariance)) == (cell_side, cell_count)
    sample_covariance = prior.noise_table.T @ prior.noise_table / len(prior.noise_table)
    assert np.abs(sample_covariance - prior.covariance).mean() < 0.05
    assert np.diagonal(sample_covariance, 1).mean() == pytest.approx(
        np.diagonal(prior.covariance, 1).mean(), abs=0.05
    )


def test_search_follows_gradient_beyond_memory_with_partial_cells():
    """The side of 33 leaves cells of one pixel at two borders, and 400 queries overwrite every gain."""
    rows, columns = np.indices((33, 33))
    gradient = np.stack([np.sin(rows / 3 + channel) * np.cos(columns / 4) for channel in range(3)])
    queries = record_queries(lambda _, query: (gradient * query).sum(), 400, gradient.shape)
    assert np.all(np.abs(queries) == 1)
    assert min((gradient * query).sum() for query in queries) < -0.9 * np.abs(gradient).sum()


@pytest.mark.parametrize("patience", [1, 5])
def test_mosaic_continues_from_best_query_after_patience_samples(patience):
    """Query 1 has the lowest loss. Mosaic modifies one window of it; a Thompson sample is image-wide."""

    def record_thompson_queries(patience):
        return record_queries(lambda index, _: -float(index == 1), 12, patience=patience, opening=1)

    queries, sampled_queries = record_thompson_queries(patience), record_thompson_queries(100)
    switch_index = 2 + patience
    np.testing.assert_array_equal(queries[:switch_index], sampled_queries[:switch_index])
    assert not np.array_equal(queries[switch_index], sampled_queries[switch_index])
    is_changed = (np.array(queries[switch_index:]) != queries[1]).any(axis=1)
    assert is_changed.any(axis=(1, 2)).all() and np.median(is_changed.mean(axis=(1, 2))) < 0.4


def test_outlier_loss_does_not_stop_search():
    gradient = np.kron(np.random.default_rng(0).normal(size=(3, 3, 3)), np.ones((4, 4)))
    queries = record_queries(lambda index, query: 1e30 if index == 6 else (gradient * query).sum(), 300)
    assert min((gradient * query).sum() for query in queries) < -0.8 * np.abs(gradient).sum()
