"""AutoZOOM (Tu et al. 2019) as in the TREMBA paper: low-dimensional NES. It needs scores.

The search vector is decoded by bilinear upsampling or, given `--prior`, by an autoencoder's decoder.
Differences from the paper: the decoded perturbation is in units of eps, and gradients are normalised.
"""

import math
from dataclasses import dataclass

import numpy as np

from fissure.engine.attacks.base import require_parameter
from fissure.engine.attacks.evolution import NesAttack
from fissure.engine.attacks.priors import load_matching_generator
from fissure.engine.attacks.resizing import get_coarse_shape
from fissure.engine.attacks.slots import SlotPool
from fissure.engine.core.arrays import Array, Floats, Integers
from fissure.engine.device.cpu import Step
from fissure.engine.device.network import Network
from fissure.engine.kernels.enlargement import upsample_bilinear


@dataclass
class AutoZoom(NesAttack):
    prior_kind = "autozoom"

    side: int | None = None
    """The longer side of the bilinear grid. Default: half the image's, and at most 32."""

    def __post_init__(self) -> None:
        generator = load_matching_generator(self.task, "autozoom") if self.task.prior else None
        self._generator = self.register_prior("prior", generator)
        if self._generator:
            require_parameter(
                self.side is None, "side applies to the bilinear decoder only, not with --prior"
            )
            self._search_shape = self._generator.latent_shape
            self._decoder = Network(self._generator.decoder, self.task.device)
        else:
            longer_side = max(self.task.shape[1:])
            self.side = min(math.ceil(longer_side / 2), 32) if self.side is None else self.side
            require_parameter(1 <= self.side <= longer_side, f"side must be from 1 to {longer_side}")
            self._search_shape = get_coarse_shape(self.task.shape, self.side)
        super().__post_init__()

    def get_defaults(self) -> dict[str, float]:
        return {"sigma": 0.5, "rate": 1.0, "momentum": 0.7}

    @property
    def search_shape(self) -> tuple[int, ...]:
        return self._search_shape

    def create_initial_state(self, images: Floats, reference_classes: Integers) -> list[np.ndarray]:
        return [np.zeros((len(images), math.prod(self.search_shape)), np.float32)]

    def create_decoder_steps(self, slots: SlotPool, probes: Array) -> tuple[list[Step], Array]:
        if self._generator:
            return self.bind_decoder(self._decoder, slots, probes)
        perturbations = slots.device.zeros((slots.count, math.prod(self.task.shape)), np.float32)
        return [
            slots.bind(upsample_bilinear, slots.buffers, probes, *self.search_shape[1:], perturbations)
        ], perturbations
