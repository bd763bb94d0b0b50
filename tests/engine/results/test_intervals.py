import numpy as np
import pytest
from scipy import stats

from fissure.engine.results.intervals import compute_mean_interval, compute_paired_interval


def test_mean_interval_matches_scipy_bootstrap():
    query_counts = np.random.default_rng(0).geometric(0.02, 300).clip(max=150)
    expected_interval = stats.bootstrap(
        [query_counts], np.mean, method="percentile", rng=0
    ).confidence_interval
    assert compute_mean_interval(query_counts) == pytest.approx(expected_interval, rel=0.01)


@pytest.mark.parametrize(("table", "first", "second"), [((12, 18, 8, 12), 30, 20), ((2, 8, 8, 32), 10, 10)])
def test_uncorrelated_paired_interval_matches_combined_wilson_intervals(table, first, second):
    (low, high), (other_low, other_high) = (
        np.subtract(stats.binomtest(success_count, 50).proportion_ci(method="wilson"), success_count / 50)
        for success_count in (second, first)
    )
    difference = (second - first) / 50
    expected_interval = difference - np.hypot(low, other_high), difference + np.hypot(high, other_low)
    assert compute_paired_interval(*table) == pytest.approx(expected_interval)


@pytest.mark.parametrize(
    "probabilities", [(0.5, 0.1, 0.03, 0.37), (0.05, 0.02, 0.06, 0.87), (0.3, 0.2, 0.2, 0.3)]
)
def test_paired_interval_has_95_percent_coverage(probabilities):
    contingency_tables = stats.multinomial(150, probabilities).rvs(2000, random_state=0).tolist()
    true_difference = probabilities[2] - probabilities[1]
    coverage = np.mean(
        [
            low <= true_difference <= high
            for low, high in (compute_paired_interval(*table) for table in contingency_tables)
        ]
    )
    assert 0.935 < coverage < 0.975


def test_paired_interval_has_nonzero_width_without_discordant_pairs():
    low, high = compute_paired_interval(10, 0, 0, 10)
    assert low == -high < -0.03
