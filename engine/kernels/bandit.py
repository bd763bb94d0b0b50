"""Multi-armed bandit that selects a proposal type by its discounted loss reduction on one image."""

import numpy as np

from fissure.engine.core.arrays import Array
from fissure.engine.kernels.registry import Record, create_record_dtype, device_function

ARM = create_record_dtype(gain=np.float32, pull_count=np.float32)
_DISCOUNT_FACTOR = np.float32(0.99)  # discount factor per query
_PRIOR_PULL_COUNT = np.float32(3)  # pseudo-count at the mean gain, so that no arm's weight reaches 0
_MAX_GAIN = np.float32(1e6)  # a finite substitute for an infinite score would overflow the sums


@device_function
def update_arm(arms: Array, pulled_arm: int, gain: np.float32) -> None:
    for arm in range(len(arms)):
        arms[arm]["gain"] *= _DISCOUNT_FACTOR
        arms[arm]["pull_count"] *= _DISCOUNT_FACTOR
    arms[pulled_arm]["gain"] += min(gain, _MAX_GAIN)
    arms[pulled_arm]["pull_count"] += np.float32(1)


@device_function
def sample_arm(arms: Array, prior_weights: Array, uniform_sample: np.float32) -> int:
    """Return the arm selected by `uniform_sample` in [0, 1). `prior_weights` apply before any update."""
    total_gain = total_pulls = total_weight = np.float32(0)
    for arm in range(len(arms)):
        total_gain, total_pulls = total_gain + arms[arm]["gain"], total_pulls + arms[arm]["pull_count"]
    mean_gain = (total_gain + np.float32(1e-20)) / (total_pulls + np.float32(1))
    for arm in range(len(arms)):
        total_weight += prior_weights[arm] * _compute_arm_weight(arms[arm], mean_gain)
    sampled_arm, remaining_weight = 0, uniform_sample * total_weight
    for arm in range(len(arms)):
        if prior_weights[arm] > 0 and remaining_weight >= 0:
            sampled_arm, remaining_weight = (
                arm,
                remaining_weight - prior_weights[arm] * _compute_arm_weight(arms[arm], mean_gain),
            )
    return sampled_arm


@device_function
def _compute_arm_weight(arm: Record, mean_gain: np.float32) -> np.float32:
    relative_gain = (arm["gain"] / mean_gain + _PRIOR_PULL_COUNT) / (arm["pull_count"] + _PRIOR_PULL_COUNT)
    return np.float32(relative_gain * relative_gain)
