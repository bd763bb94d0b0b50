"""SignHunter (Al-Dujaili and O'Reilly 2020). L-infinity; needs scores. It is deterministic.

Differences from the paper: the loss is the margin and not cross-entropy, and after the finest level it
restarts with the same signs instead of recentring the eps-ball.
"""

from dataclasses import dataclass

import numpy as np

from fissure.engine.attacks.generators import PerImage, Search
from fissure.engine.core.arrays import Floats


@dataclass
class SignHunter(PerImage):
    def search(self, clean: Floats, reference_class: int, rng: np.random.Generator) -> Search:
        channel_count, height, width = clean.shape
        flat_perturbation = np.full(clean.size, self.task.eps, np.float32)
        # Channels-last layout, as in the paper's victims, so a chunk is a band across all channels.
        perturbation = flat_perturbation.reshape(height, width, channel_count).transpose(2, 0, 1)
        best_loss, _ = yield perturbation
        chunk_length = flat_perturbation.size
        while True:
            for start in range(0, flat_perturbation.size, chunk_length):
                flat_perturbation[start : start + chunk_length] *= -1
                loss, _ = yield perturbation
                if loss > best_loss:
                    flat_perturbation[start : start + chunk_length] *= -1
                best_loss = min(best_loss, loss)
            chunk_length = (chunk_length + 1) // 2 if chunk_length > 1 else flat_perturbation.size
