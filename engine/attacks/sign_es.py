"""Sign-ES: an evolution strategy over the vertices of the eps-ball. For noisy or rounded outputs.

A greedy search stalls at its lowest noisy loss and rejects every proposal. Sign-ES has no incumbent,
and averages over all queries. Each sample changes many pixels by 2 * eps, so its effect exceeds the noise.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fissure.engine.attacks.base import Attack, require_parameter
from fissure.engine.attacks.mosaic import Mosaic, create_initial_perturbation
from fissure.engine.attacks.slots import SlotPool
from fissure.engine.core.arrays import Shape
from fissure.engine.device.cpu import Step
from fissure.engine.kernels.buffers import SLOT_STATE
from fissure.engine.kernels.dither import create_dither
from fissure.engine.kernels.handover import HANDOVER_STATE, route_query
from fissure.engine.kernels.sign_es import (
    NOISE_SCALE,
    SAMPLE,
    SEARCH_STATE,
    WEIGHT_SCALE,
    StrategyConfig,
    choose_sample,
    write_sample,
)
from fissure.engine.textures import Textures

_MAX_OFFSET = 256  # maximum offset of a crop in the noise table


@dataclass
class SignEs(Attack):
    prior_kind = "textures"
    tolerates_coarse_scores = tolerates_noise = True

    rate: float = 0.02
    """Step size of the mean per sample. All three parameters are in standard deviations of the noise."""
    max_mean: float = 4.0
    """Bound on the absolute mean, so that the noise can still flip a sample's signs."""
    initial_mean: float = 0.1
    """Magnitude of the initial mean. Its signs are those of the first query."""

    def __post_init__(self) -> None:
        require_parameter(0.001 <= self.rate <= 10, "rate must be from 0.001 to 10")
        require_parameter(0 < self.max_mean <= 1000, "max_mean must be above 0 and at most 1000")
        require_parameter(0 <= self.initial_mean <= self.max_mean, "initial_mean must be from 0 to max_mean")
        self.register_prior("textures", Textures.load(self.task.prior, self.task.shape))

    def create_steps(self, slots: SlotPool) -> list[Step]:
        shape, upload, mean_scale = self.task.shape, slots.device.upload, NOISE_SCALE * WEIGHT_SCALE
        config = StrategyConfig(
            self.label_only,
            np.float32(self.rate * WEIGHT_SCALE),
            np.int32(self.max_mean * mean_scale),
            np.int32(max(self.initial_mean * mean_scale, 1)),
        )
        search_states, samples = slots.allocate(SEARCH_STATE), slots.allocate(SAMPLE, (2,))
        common_arguments = slots.buffers, search_states, samples, upload(create_noise_table(shape)), config
        means, texture = slots.allocate(np.int32, shape), upload(create_initial_perturbation(self.task))
        return [
            slots.bind(choose_sample, *common_arguments),
            slots.bind(write_sample, *common_arguments, means, texture, upload(create_dither(shape))),
        ]


@dataclass
class SignEsLabel(SignEs):
    """Label-only Sign-ES. It samples at the radius at which half of the samples are adversarial."""

    rate: float = 0.04
    max_mean: float = 16.0

    @property
    def label_only(self) -> bool:
        return True


@dataclass
class MosaicEs(SignEs):
    """Runs Mosaic until an image's loss stalls, and then Sign-ES from the last query."""

    initial_mean: float = 0.2
    max_rejections: int | None = None
    """Consecutive rejections that end Mosaic. Default: 1/32 of the budget, from 16 to 200."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_rejections is None:
            self.max_rejections = min(max(self.task.budget // 32, 16), 200)
        require_parameter(1 <= self.max_rejections <= 10**9, "max_rejections must be from 1 to 1,000,000,000")

    def create_steps(self, slots: SlotPool) -> list[Step]:
        mosaic_states, sign_es_states, search_states = (
            slots.allocate(SLOT_STATE),
            slots.allocate(SLOT_STATE),
            slots.allocate(HANDOVER_STATE),
        )
        return [
            slots.bind(
                route_query, slots.buffers, mosaic_states, sign_es_states, search_states, self.max_rejections
            ),
            *Mosaic(self.task).create_steps(slots.create_view(mosaic_states)),
            *super().create_steps(slots.create_view(sign_es_states)),
        ]


def create_noise_table(shape: Shape) -> NDArray[np.int8]:
    """Return white noise plus noise blurred by 1 px, half of whose variance is common to all channels."""
    channel_count, height, width = shape
    rng, table_shape = np.random.default_rng(0), (channel_count, height + _MAX_OFFSET, width + _MAX_OFFSET)
    blurred_noise = rng.standard_normal(table_shape) + rng.standard_normal(table_shape[1:])
    for axis in (1, 1, 2, 2):
        blurred_noise = np.roll(blurred_noise, -1, axis) + 2 * blurred_noise + np.roll(blurred_noise, 1, axis)
    noise = 0.4 * rng.standard_normal(table_shape) + 0.92 * blurred_noise / blurred_noise.std()
    noise_table: NDArray[np.int8] = (noise * NOISE_SCALE).round().clip(-127, 127).astype(np.int8)
    return noise_table
