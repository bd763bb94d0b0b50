"""AdvFlow (Dolatabadi, Erfani and Leckie 2020): NES in a normalising flow's latent space. It needs scores.

Differences from the paper: every probe is inside the eps-ball and can be a success, whereas the paper
evaluates only the mean, every tenth iteration. Those evaluations count as queries here.
"""

import itertools
from dataclasses import dataclass

import numpy as np

from fissure.engine.attacks.base import require_parameter
from fissure.engine.attacks.finite_differences import normalise_vector
from fissure.engine.attacks.generators import PerImage, Search
from fissure.engine.attacks.priors import load_matching_generator
from fissure.engine.attacks.resizing import Bilinear
from fissure.engine.core.arrays import Floats
from fissure.engine.device.network import Network

_ITERATIONS_PER_MEAN_QUERY = 10


@dataclass
class AdvFlow(PerImage):
    prior_kind = "advflow"

    samples: int = 20
    sigma: float = 0.1
    rate: float = 0.02

    def __post_init__(self) -> None:
        require_parameter(2 <= self.samples <= 1000, "samples must be from 2 to 1,000")
        require_parameter(
            all(1e-6 <= value <= 100 for value in (self.sigma, self.rate)),
            "sigma and rate must be 1e-6 to 100",
        )
        flow = self.register_prior("prior", load_matching_generator(self.task, "advflow"))
        self._encoder, self._decoder = (
            Network(graph, self.task.device) for graph in (flow.encoder, flow.decoder)
        )
        self._resize_to_flow = Bilinear(flow.shape[1:], self.task.shape[1:])
        self._resize_to_victim = Bilinear(self.task.shape[1:], flow.shape[1:])

    def search(self, clean: Floats, reference_class: int, rng: np.random.Generator) -> Search:
        resized_image = self._resize_to_flow(clean)
        ((mean,),) = self._encoder.run_rows({"pixels": resized_image[None]}, ["latent"])
        mean, iteration_counter = (
            mean + 0.001 * rng.standard_normal(mean.shape, np.float32),
            itertools.count(1),
        )

        def decode_perturbation(latent: Floats) -> Floats:
            ((image,),) = self._decoder.run_rows({"latent": latent[None]}, ["output"])
            return self._resize_to_victim(np.nan_to_num(image).clip(0, 1) - resized_image)

        while True:
            noise = rng.standard_normal((self.samples, *mean.shape), np.float32)
            losses = np.empty(self.samples, np.float32)
            for index in range(self.samples):
                losses[index], _ = yield decode_perturbation(mean + self.sigma * noise[index])
            step_size = self.rate / (self.samples * self.sigma)
            mean = mean - step_size * np.tensordot(normalise_vector(losses - losses.mean()), noise, 1)
            if next(iteration_counter) % _ITERATIONS_PER_MEAN_QUERY == 0:
                yield decode_perturbation(mean)
