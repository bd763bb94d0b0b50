"""95% confidence intervals."""

import math
import statistics

import numpy as np
from numpy.typing import ArrayLike

_Z_SCORE = statistics.NormalDist().inv_cdf(0.975)
_RESAMPLE_COUNT, _RESAMPLE_BATCH_SIZE = 10_000, 100


def compute_wilson_interval(success_count: int, total_count: int) -> tuple[float, float]:
    centre = (success_count + _Z_SCORE**2 / 2) / (total_count + _Z_SCORE**2)
    half_width = (
        _Z_SCORE
        * math.sqrt(success_count * (total_count - success_count) / total_count + _Z_SCORE**2 / 4)
        / (total_count + _Z_SCORE**2)
    )
    return (
        centre - half_width if success_count else 0.0,
        centre + half_width if success_count < total_count else 1.0,
    )


def compute_paired_interval(
    both_count: int, first_only_count: int, second_only_count: int, neither_count: int
) -> tuple[float, float]:
    """Return the interval of the second rate minus the first, on paired images. Newcombe (1998), method 10.

    Unlike a bootstrap interval, it has a nonzero width when no pair is discordant.
    """
    total_count = both_count + first_only_count + second_only_count + neither_count
    first_count, second_count = both_count + first_only_count, both_count + second_only_count
    phi_numerator = float(both_count * neither_count - first_only_count * second_only_count)
    if phi_numerator > 0:
        phi_numerator = max(phi_numerator - total_count / 2, 0)
    phi_denominator = math.sqrt(
        first_count * (total_count - first_count) * second_count * (total_count - second_count)
    )
    correlation = phi_numerator / phi_denominator if phi_denominator else 0

    def compute_margin(bound_index: int) -> float:
        second_margin = abs(
            compute_wilson_interval(second_count, total_count)[bound_index] - second_count / total_count
        )
        first_margin = abs(
            compute_wilson_interval(first_count, total_count)[1 - bound_index] - first_count / total_count
        )
        return math.sqrt(
            max(second_margin**2 + first_margin**2 - 2 * correlation * second_margin * first_margin, 0)
        )

    difference = (second_count - first_count) / total_count
    return difference - compute_margin(0), difference + compute_margin(1)


def compute_mean_interval(values: ArrayLike) -> tuple[float, float]:
    """Return the percentile bootstrap interval. Resample counts of the distinct `values`, which are few."""
    distinct_values, counts = np.unique(values, return_counts=True)
    rng, total_count = np.random.default_rng(0), counts.sum()
    resample_sums = [
        rng.multinomial(total_count, counts / total_count, _RESAMPLE_BATCH_SIZE) @ distinct_values
        for _ in range(_RESAMPLE_COUNT // _RESAMPLE_BATCH_SIZE)
    ]
    low, high = np.percentile(resample_sums, [2.5, 97.5]) / total_count
    return float(low), float(high)
