"""TREMBA (Huang and Zhang 2020): NES in the latent space of a generator of perturbations. It needs
scores and a generator. TREMBA-OSP first optimises the initial latent on surrogates.

Differences from the paper: gradients are normalised (`normalise=false` disables that), a probe can be a
success (`check_probes=false` disables that), and the targeted loss is the margin to the log-sum-exp of the
other classes. The loss is not clipped at -5, which only a successful probe could reach.
"""

from dataclasses import dataclass

import numpy as np

from fissure.engine.attacks.base import require_parameter
from fissure.engine.attacks.evolution import NesAttack
from fissure.engine.attacks.priors import load_matching_generator
from fissure.engine.attacks.slots import SlotPool
from fissure.engine.attacks.surrogates import Ensemble, Hinge
from fissure.engine.core.arrays import Array, Floats, Integers
from fissure.engine.device.cpu import Step
from fissure.engine.device.network import Buffer, Network

_MAX_LATENT_OFFSET = 2
"""Maximum offset of a latent coordinate in OSP. Beyond it the decoder saturates, and the search stalls."""


@dataclass
class Tremba(NesAttack):
    prior_kind = "tremba"

    def __post_init__(self) -> None:
        self._generator = self.register_prior("prior", load_matching_generator(self.task, "tremba"))
        self._encoder = Network(self._generator.encoder, self.task.device)
        self._decoder = Network(self._generator.decoder, self.task.device)
        super().__post_init__()

    def get_defaults(self) -> dict[str, float]:
        return {"sigma": 0.7, "rate": 0.6, "momentum": 0.0}

    @property
    def search_shape(self) -> tuple[int, ...]:
        return self._generator.latent_shape

    def create_initial_state(self, images: Floats, reference_classes: Integers) -> list[np.ndarray]:
        condition = {"target": reference_classes} if self._generator.is_conditional else {}
        (latent,) = self._encoder.run_rows({"pixels": images, **condition}, ["latent"])
        latent = self._refine_latent(latent, images, reference_classes, condition)
        return [latent.reshape(len(images), -1), *condition.values()]

    def _refine_latent(
        self, latent: Floats, images: Floats, reference_classes: Integers, condition: dict[str, Integers]
    ) -> Floats:
        return latent

    def create_decoder_steps(self, slots: SlotPool, probes: Array) -> tuple[list[Step], Array]:
        condition = {}
        if self._generator.is_conditional:
            condition["target"] = Buffer.from_array(slots.allocate(np.int64, from_start=True))
        return self.bind_decoder(self._decoder, slots, probes, **condition)


@dataclass
class TrembaOsp(Tremba):
    takes_surrogates = True

    start_steps: int = 100
    start_rate: float | None = None
    """Step size of the descent on the surrogates' hinge loss. With `normalise` it decays linearly to 0 from
    a default of 0.3. Otherwise the default is 1, the paper's value for CIFAR-10 (2 for ImageNet)."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.start_rate is None:
            self.start_rate = 0.3 if self.normalise else 1.0
        require_parameter(
            self.start_steps >= 0 and self.start_rate > 0, "start_steps and start_rate must be positive"
        )
        assert self._generator.decoder_gradient
        self._decoder_gradient = Network(self._generator.decoder_gradient, self.task.device)
        self._ensemble = self.register_prior("surrogates", Ensemble(self.task, "tremba-osp"))

    def _refine_latent(
        self, latent: Floats, images: Floats, reference_classes: Integers, condition: dict[str, Integers]
    ) -> Floats:
        hinge, eps = Hinge(self._ensemble, images, reference_classes), np.float32(self.task.pixel_eps)
        max_offset = np.float32(_MAX_LATENT_OFFSET if self.normalise else np.inf)
        lower_bound, upper_bound = latent - max_offset, latent + max_offset
        for step_index in range(self.start_steps):
            (perturbation,) = self._decoder.run_rows({"latent": latent, **condition}, ["output"])
            perturbed_images = images + eps * perturbation
            clipped_images = perturbed_images.clip(0, 1)
            weights = eps * hinge.compute_gradient(clipped_images) * (perturbed_images == clipped_images)
            (gradient,) = self._decoder_gradient.run_rows(
                {"latent": latent, **condition, "weights": weights}, ["gradient"]
            )
            if self.normalise:
                rms = np.sqrt(np.square(gradient).mean(axis=(1, 2, 3), keepdims=True))
                gradient *= (1 - step_index / self.start_steps) / np.maximum(rms, 1e-20)
            latent = (latent - np.float32(self.start_rate) * gradient).clip(lower_bound, upper_bound)
        return latent
