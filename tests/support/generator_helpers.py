"""Images, a surrogate and helpers that the tests of generator training share."""

import numpy as np
import onnxruntime
import torch

from fissure.engine.model_setup import Setup

IMAGES = np.random.default_rng(0).integers(100, 156, (16, 9, 14, 3), np.uint8)
PIXELS = (IMAGES.transpose(0, 3, 1, 2) / 255).astype(np.float32)


class ChannelMeanClassifier(torch.nn.Module):
    """Logit i is the mean of channel i. A positive `red` bias makes every image in IMAGES class 0."""

    fissure_setup = Setup(preprocess="unit")

    def __init__(self, size=(9, 14), red=0.0):
        super().__init__()
        self.input_shape, self.bias = (3, *size), torch.tensor([red, 0, 0])

    def forward(self, pixels):
        if pixels.shape[1:] != self.input_shape:
            raise ValueError(f"Expected input shape {self.input_shape}, got {pixels.shape[1:]}.")
        return 10 * (pixels.mean((2, 3)) + self.bias)


def run_graph(graph, **feed):
    return onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"]).run(None, feed)


def compute_perturbation(generator, pixels, **condition):
    (latent,) = run_graph(generator.encoder, pixels=pixels, **condition)
    return run_graph(generator.decoder, latent=latent, **condition)[0]
