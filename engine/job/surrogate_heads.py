"""Linear heads for surrogates whose classes differ from the victim's: fitted once per run, then stored."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fissure.engine.attacks.context import AttackContext
from fissure.engine.attacks.linear_head import LinearHead
from fissure.engine.attacks.resizing import Bilinear
from fissure.engine.attacks.surrogates import GradientGraph, Surrogate
from fissure.engine.core.arrays import Floats
from fissure.engine.core.errors import InputError, UnreadableImageError
from fissure.engine.core.prior_files import open_prior, write_prior
from fissure.engine.data.images import ImageDataset
from fissure.engine.preflight.result import PreflightResult
from fissure.engine.preflight.sample import to_eight_bit
from fissure.engine.results.database import wrap_write_errors
from fissure.engine.results.store import RunStore
from fissure.engine.victim.output_decoder import NO_PREDICTION

HEADS_FILE = "surrogate-heads.npz"
_KIND = "surrogate-heads"
_MAX_FILE_BYTES = 2**30
_MIN_SAMPLE_SIZE, _MAX_SAMPLE_SIZE, _SAMPLES_PER_CLASS = 128, 1024, 4
_MAX_UNTARGETED_CLASS_COUNT = _MAX_SAMPLE_SIZE // _SAMPLES_PER_CLASS
"""Above this class count, an untargeted attack fits no head and uses the surrogate's prediction."""
_MIN_CROP_SIDE = 0.4

type Heads = dict[int, LinearHead]


def prepare_heads(
    context: AttackContext, preflight: PreflightResult, images: ImageDataset, store: RunStore, feedback: str
) -> Heads:
    """Return the heads, keyed by index in `context.surrogates`. Reuse any saved in the run directory."""
    class_count = context.class_count
    if (
        class_count is None
        or not context.eps
        or (class_count > _MAX_UNTARGETED_CLASS_COUNT and not context.targeted)
        or store.get_metadata("migrated_from") == 1  # format 1 runs have no heads
    ):
        return {}
    class_counts = [GradientGraph.load(path).class_count for path in context.surrogates]
    shapes = {
        index: (source_count, class_count)
        for index, source_count in enumerate(class_counts)
        if source_count != class_count
    }
    if not shapes:
        return {}
    path = store.directory / HEADS_FILE if store.directory else None
    if path and path.exists():
        return _load_heads(path, shapes)
    heads = _fit_heads(context, preflight, images, list(shapes), feedback)
    if path:
        with wrap_write_errors(store.directory):
            _save_heads(path, heads)
    return heads


def _fit_heads(
    context: AttackContext, preflight: PreflightResult, images: ImageDataset, indices: Sequence[int],
    feedback: str,
) -> Heads:  # fmt: skip
    """Regress on the victim's logits, or on its one-hot predictions if the attacker cannot see all scores."""
    assert context.class_count
    surrogates = [Surrogate(context.surrogates[index], replace(context, targets=None)) for index in indices]
    sample_size = min(max(_SAMPLES_PER_CLASS * context.class_count, _MIN_SAMPLE_SIZE), _MAX_SAMPLE_SIZE)
    sample = itertools.islice(_generate_sample(images, preflight), sample_size)
    victim_rows: list[NDArray[np.float64]] = []
    surrogate_rows: list[tuple[Floats, ...]] = []
    uses_labels = feedback != "scores" or not context.has_scores
    for chunk in itertools.batched(sample, preflight.victim.chunk_size, strict=False):
        pixels = np.stack(chunk)
        outputs = preflight.victim.predict(pixels, "surrogate_fit")
        predictions = preflight.decoder.predict(outputs)
        logits = None if uses_labels else preflight.search_decoder.to_logits(outputs.scores)
        if uses_labels := logits is None:
            logits = (predictions[:, None] == np.arange(context.class_count)).astype(np.float64)
        chunk_logits = [surrogate.compute_logits(pixels) for surrogate in surrogates]
        is_valid = (predictions != NO_PREDICTION) & np.isfinite(np.hstack([logits, *chunk_logits])).all(1)
        victim_rows.extend(logits[is_valid])
        surrogate_rows.extend(zip(*(values[is_valid] for values in chunk_logits), strict=True))
    if not victim_rows:
        raise InputError(
            "Cannot fit --surrogate to the victim's classes: no sampled image is readable and gives finite "
            "outputs on both models."
        )
    victim_logits = np.array(victim_rows)
    if uses_labels:
        predicted_classes = set(np.flatnonzero(victim_logits.any(axis=0)).tolist())
        if missing_targets := (context.targets or frozenset()) - predicted_classes:
            raise InputError(
                f"Cannot fit --surrogate to the target class {min(missing_targets)}: the attack does not see "
                f"all scores, and the victim predicts that class for none of {len(victim_rows)} sampled "
                "images. Add images of that class, or give a surrogate with the victim's classes."
            )
        if len(predicted_classes) < 2:
            return {}  # the head would be constant
    return {
        index: LinearHead.fit(np.array(rows), victim_logits)
        for index, rows in zip(indices, zip(*surrogate_rows, strict=True), strict=True)
    }


def _generate_sample(images: ImageDataset, preflight: PreflightResult) -> Iterator[Floats]:
    """Yield the images in a fixed random order, then random crops. --seed and --limit have no effect."""
    rng = np.random.default_rng(0)
    indices, is_first_pass = rng.permutation(images.sample_indices(_MAX_SAMPLE_SIZE, 0)).tolist(), True
    while indices:
        for index in list(indices):
            try:
                image = images.load(index, preflight.resize_config)
            except UnreadableImageError:
                indices.remove(index)
                continue
            if not is_first_pass:
                crop_fraction = rng.uniform(_MIN_CROP_SIDE, 1)
                crop_window = [(start, crop_fraction) for start in rng.uniform(0, 1 - crop_fraction, 2)]
                image = Bilinear(image.shape[1:], image.shape[1:], crop_window)(image)
            yield to_eight_bit(image)
        is_first_pass = False


def _save_heads(path: Path, heads: Heads) -> None:
    arrays = {f"{name}_{index}": array for index, head in heads.items() for name, array in vars(head).items()}
    write_prior(path, {"kind": _KIND, "surrogates": list(heads)}, **arrays)


def _load_heads(path: Path, shapes: dict[int, tuple[int, int]]) -> Heads:
    hint = "Delete it to fit the heads again."
    with open_prior(path, [_KIND], _MAX_FILE_BYTES, f"Cannot read {path}", hint) as (header, arrays):
        heads = {}
        for index in header["surrogates"]:
            matrix, bias = (arrays[f"{name}_{index}"].astype(np.float32) for name in ("matrix", "bias"))
            if (matrix.shape, bias.shape) != (shapes[index], shapes[index][1:]):
                raise ValueError(f"matrix_{index} and bias_{index} do not match the shape {shapes[index]}")
            heads[index] = LinearHead(matrix, bias)
        return heads
