"""Thompson sampling on a linear model of the loss. L-infinity; needs scores.

A random search uses one bit per query: whether the loss decreased. Inside the eps-ball a small or robust
network is nearly linear, so each loss is a linear measurement of its gradient. This attack maintains a
Gaussian posterior over the gradient on a grid of cells, and queries the vertex that minimises its mean plus
noise. Mosaic makes the first queries, and continues from the best one once the sampling stalls.
"""

from dataclasses import dataclass

import numpy as np

from fissure.engine.attacks.base import Attack, require_parameter
from fissure.engine.attacks.gradient_prior import create_gradient_prior
from fissure.engine.attacks.mosaic import Mosaic
from fissure.engine.attacks.slots import SlotPool
from fissure.engine.device.cpu import Step
from fissure.engine.kernels.buffers import SLOT_STATE
from fissure.engine.kernels.posterior import POSTERIOR_STATE, Posterior
from fissure.engine.kernels.vertex_sampling import (
    SAMPLER_STATE,
    SamplerBuffers,
    SamplerConfig,
    sample_vertex,
    select_phase,
)

_FACTOR_COUNT = 192  # rows of a slot's low-rank covariance, which determine its memory and time per query


@dataclass
class Thompson(Attack):
    prior_kind = "textures"
    max_slots = 2048
    supports_min_eps = True

    patience: int = 100
    """Number of consecutive samples without a loss reduction before switching to Mosaic."""
    opening: int = 3
    """Number of initial queries that tile a pattern over the whole image."""

    def __post_init__(self) -> None:
        require_parameter(1 <= self.patience <= 10**9, "patience must be from 1 to 1,000,000,000")
        self._mosaic = Mosaic(self.task, opening=self.opening)
        self.derived_settings["then"] = self._mosaic.get_settings()

    def create_steps(self, slots: SlotPool) -> list[Step]:
        prior, upload = create_gradient_prior(self.task.shape), slots.device.upload
        cell_count = len(prior.covariance)
        posterior = Posterior(
            prior_covariance=upload(prior.covariance),
            states=slots.allocate(POSTERIOR_STATE),
            means=slots.allocate(np.float32, (cell_count,)),
            scales=slots.allocate(np.float32, (cell_count,)),
            factors=slots.allocate(np.int8, (_FACTOR_COUNT, cell_count)),
            changed_cells=slots.device.zeros((slots.count, cell_count), np.int32),
            coefficients=slots.device.zeros((slots.count, _FACTOR_COUNT), np.float32),
            cross_covariances=slots.device.zeros((slots.count, cell_count), np.float32),
        )
        sampler = SamplerBuffers(
            states=slots.allocate(SAMPLER_STATE),
            best_images=slots.allocate(np.float32, self.task.shape),
            signs=slots.allocate(np.float32, (cell_count,)),
            steps=slots.allocate(np.float32, (cell_count,)),
        )
        config = SamplerConfig(
            prior.cell_side,
            self.opening,
            self.patience,
            upload(prior.noise_table),
            upload(prior.position_weights),
        )
        mosaic_states = slots.allocate(SLOT_STATE)
        return [
            slots.bind(select_phase, slots.buffers, mosaic_states, sampler.states, config),
            slots.bind(sample_vertex, slots.buffers, sampler, posterior, config),
            *self._mosaic.create_steps(slots.create_view(mosaic_states)),
        ]
