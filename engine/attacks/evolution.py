"""The loop shared by NES, AutoZOOM and TREMBA, which differ in initialisation and search space.

With the L2 norm the centre is unbounded, and each query is rescaled to eps. As the centre grows, the probes
and the steps therefore shrink relative to it.
"""

import math
from abc import abstractmethod
from dataclasses import dataclass

import numpy as np

from fissure.engine.attacks.base import Attack, require_parameter
from fissure.engine.attacks.l2_projection import L2Projection
from fissure.engine.attacks.slots import SlotPool
from fissure.engine.core.arrays import Array
from fissure.engine.device.cpu import Step
from fissure.engine.device.network import BoundNetwork, Buffer, Network
from fissure.engine.kernels import evolution as kernels
from fissure.engine.threat.norms import LINF


@dataclass
class NesAttack(Attack):
    samples: int = 20
    """Probes per iteration, drawn as antithetic pairs."""
    sigma: float | None = None
    rate: float | None = None
    momentum: float | None = None
    normalise: bool = True
    """Normalise the gradient, so that `rate` is independent of the logit scale. TREMBA's code does not."""
    plateau: int | None = None
    """Halve the rate if the loss increased over this many iterations. Default: 20, or 30 with a target."""
    check_probes: bool = True
    """Whether a probe can be a success. The papers check only the centre of each iteration."""

    def __post_init__(self) -> None:
        defaults = self.get_defaults() | {"plateau": 30 if self.task.targeted else 20}
        for name, value in defaults.items():
            if getattr(self, name) is None:
                setattr(self, name, value)
        require_parameter(
            2 <= self.samples <= 10_000 and self.samples % 2 == 0, "samples must be even, from 2 to 10,000"
        )
        require_parameter(
            all(0 < (value or 0) <= 1e6 for value in (self.sigma, self.rate)),
            "sigma and rate must be above 0, up to 1e6",
        )
        require_parameter(0 <= (self.momentum or 0) < 1, "momentum must be from 0 to below 1")
        require_parameter(2 <= (self.plateau or 0) <= 10_000, "plateau must be from 2 to 10,000")

    @abstractmethod
    def get_defaults(self) -> dict[str, float]:
        """Return the default `sigma`, `rate` and `momentum` for `self.task`."""

    @property
    @abstractmethod
    def search_shape(self) -> tuple[int, ...]:
        """Shape of the search space. The first array of `create_initial_state` is the flattened centre."""

    bound = math.inf
    """Maximum absolute value of each coordinate of the search space, with the L-infinity norm."""

    def create_decoder_steps(self, slots: SlotPool, probes: Array) -> tuple[list[Step], Array]:
        """Return the steps that decode `probes` to perturbations in units of `pixel_eps`, and their array."""
        return [], probes

    @property
    def success_period(self) -> int:
        return 1 if self.check_probes else self.samples + 1

    def create_steps(self, slots: SlotPool) -> list[Step]:
        if self.task.norm == LINF:
            return self._create_search_steps(slots, self.bound)
        projection = L2Projection(slots)
        return [*self._create_search_steps(projection.view, math.inf), projection.step]

    def _create_search_steps(self, slots: SlotPool, bound: float) -> list[Step]:
        vector_shape, slot_states = (math.prod(self.search_shape),), slots.buffers.slot_states
        rate = np.float32(self.rate)
        config = kernels.NesConfig(
            pair_count=self.samples // 2,
            sigma=np.float32(self.sigma),
            rate=rate,
            min_rate=rate / np.float32(50),
            momentum=np.float32(self.momentum),
            normalise=self.normalise,
            bound=np.float32(bound),
            plateau_threshold=np.float32(0.1 if self.task.targeted else 0.3),
        )
        centre = slots.allocate(np.float32, vector_shape, from_start=True)
        vectors = kernels.NesVectors(centre, *(slots.allocate(np.float32, vector_shape) for _ in range(4)))
        iteration_states, loss_histories = (
            slots.allocate(kernels.ITERATION_STATE),
            slots.allocate(np.float32, (self.plateau or 0,)),
        )
        decoder_steps, perturbations = self.create_decoder_steps(slots, vectors.probe)
        return [
            slots.bind(kernels.record_loss, slot_states, iteration_states, loss_histories, config),
            slots.bind(kernels.accumulate_gradient, slot_states, iteration_states, vectors, config),
            slots.bind(
                kernels.sample_noise,
                slot_states,
                iteration_states,
                vectors.noise,
                slots.device.upload(kernels.NORMAL_QUANTILES),
            ),
            slots.bind(kernels.compute_probe, slot_states, iteration_states, vectors, config),
            *decoder_steps,
            slots.bind(
                kernels.apply_perturbation, slots.buffers, perturbations, np.float32(self.task.pixel_eps)
            ),
        ]

    def bind_decoder(
        self, decoder: Network, slots: SlotPool, probes: Array, **inputs: Buffer
    ) -> tuple[list[Step], Array]:
        """Bind `decoder` to run once per step for all slots. Its calls do not count as queries."""
        perturbations = slots.device.zeros((slots.count, math.prod(self.task.shape)), np.float32)
        inputs["latent"] = Buffer(probes, (-1, *self.search_shape))
        return [
            BoundNetwork(decoder, inputs, {"output": Buffer(perturbations, (-1, *self.task.shape))})
        ], perturbations
