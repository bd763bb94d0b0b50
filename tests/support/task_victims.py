"""Multi-label and embedding victims whose smallest adversarial perturbation is known."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from PIL import Image
from victims import LinearVictim, to_nchw_pixels

SHAPE, MIN_LEVELS, LABEL_NAMES = (1, 6, 6), 4, ("cat", "dog", "hot dog")
_SIGNS = np.kron([[1, -1], [1, 1]], np.ones((3, 3))).ravel()
_MARGIN = 36 * MIN_LEVELS - 0.5
"""The clean margin. `_SIGNS @ perturbation` exceeds it only if eps is at least `MIN_LEVELS` grey levels."""


def create_victim(weights, offsets):
    """Each output is its offset at mid-grey, plus a multiple of the pixels' sum weighted by `_SIGNS`."""
    matrix = np.outer(_SIGNS, weights)
    return LinearVictim(np.float32(matrix), np.float32(offsets - 128 * matrix.sum(axis=0)), SHAPE)


def create_images(image_count=4):
    """Return `image_count` distinct images with the same outputs as a mid-grey image.

    One more image, whose embedding is far from theirs, is appended.
    """
    images = np.full((image_count + 1, 6, 6, 1), 128, np.uint8)
    for index in range(image_count):
        images[index, 0, :2, 0] = 128 + index, 128 - index
    images[-1] = (128 + 100 * _SIGNS).reshape(6, 6, 1)
    return images


def compute_cosine(embedding, reference):
    return embedding @ reference / np.linalg.norm(embedding) / np.linalg.norm(reference)


def load_saved_pixels(run, result):
    return to_nchw_pixels(np.atleast_3d(Image.open(run.directory / result.file))[None])


@dataclass
class TaskCase:
    victim: LinearVictim
    options: dict
    is_success: Callable
    """Takes the outputs for an adversarial image and for the last image that `create_images` returns."""

    @property
    def images(self):
        return create_images() if "pairs" in self.options else create_images()[:-1]


TAGGER = create_victim([1, -1, 0], np.array([_MARGIN, -5 * _MARGIN, 512]))
"""Predicts {cat, hot dog}. Removing cat requires eps `MIN_LEVELS`; adding dog requires `5 * MIN_LEVELS`."""
EMBEDDER = create_victim([0, 1], np.array([_MARGIN, 0]))
_COSINE = 0.5**0.5
CASES = {
    "any-label": TaskCase(
        TAGGER, {"task": "multilabel"}, lambda output, _: (output > 0).tolist() != [True, False, True]
    ),
    "two-targets": TaskCase(
        create_victim([1, -1, 1], np.array([_MARGIN / 2, -_MARGIN, 1])),
        {"task": "multilabel", "target": "hide:0,add:1"},
        lambda output, _: output[0] <= 0 < output[1],
    ),
    "own-embedding": TaskCase(
        EMBEDDER,
        {"task": "embedding", "threshold": _COSINE},
        lambda output, _: compute_cosine(output, [1, 0]) <= _COSINE,
    ),
    "forced-match": TaskCase(
        EMBEDDER,
        {"task": "embedding", "threshold": _COSINE, "pairs": [(index, 4, False) for index in range(4)]},
        lambda output, reference: compute_cosine(output, reference) > _COSINE,
    ),
}
