"""The checks that a resumed run has the same settings, data and model."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from fissure.engine.core.arrays import Floats, Integers
from fissure.engine.core.errors import InputError, UnreadableImageError
from fissure.engine.data import image_codec
from fissure.engine.data.images import ImageDataset
from fissure.engine.job.fingerprint import (
    SEGMENT_COUNT,
    Fingerprint,
    Prober,
    load_fingerprint,
    load_fingerprints,
)
from fissure.engine.preflight.behaviour import compute_score_magnitude
from fissure.engine.preflight.result import PreflightResult
from fissure.engine.results.database import wrap_write_errors
from fissure.engine.results.result import REPLAY, Result
from fissure.engine.results.run import (
    CANDIDATE_FINGERPRINT_FILE,
    IMAGE_FINGERPRINT_FILE,
    RESULTS_FILE,
    SUMMARY_FILE,
    Run,
    delete_published_files,
)
from fissure.engine.results.store import RunStore
from fissure.engine.scheduler.plan import Plan
from fissure.engine.scheduler.predictor import CleanInput, Predictor, load_reference_pixels
from fissure.engine.scheduler.run_config import RunConfig
from fissure.engine.scheduler.search_config import SearchConfig
from fissure.engine.threat import norms
from fissure.engine.threat.criteria import is_adversarial
from fissure.engine.threat.pipeline import CleanImage

MODEL_CHANGED = (
    "The model's outputs changed during the run, so the results are those of more than one model. "
    "Repeat the run with a new --out."
)
MAX_VOTE_COUNT = 9
"""The maximum number of predictions that recheck a success on a randomised model."""
_SAMPLED_SUCCESS_COUNT = 8
_SATURATED_PROBABILITY = 0.99


def collect_settings(
    preflight: PreflightResult, config: RunConfig, images: ImageDataset, eps: float,
    targets: Integers | int | None, plan: Plan, image_count: int,
) -> dict[str, Any]:  # fmt: skip
    """Return every setting that affects the results. A run resumes only if all are unchanged."""
    data_hash = hashlib.sha256("\0".join(images.names).encode())
    for values in (preflight.labels, targets):
        data_hash.update(values.tobytes() if isinstance(values, np.ndarray) else b"-")
    data_hash.update(",".join(preflight.label_sets or ()).encode())
    return {
        "model_sha256": preflight.model.sha256,
        "model_version": preflight.model.version,
        "data_sha256": data_hash.hexdigest(),
        "attack": " + ".join(config.attack),
        "parameters": plan.fallback_settings | {s.name: s.attack.get_settings() for s in plan.stages},
        "eps": eps,
        **config.get_stored_settings(),
        "target": targets if isinstance(targets, int) else config.target,
        "limit": config.limit if image_count < len(images) else None,
        "sample_seed": config.sample_seed if image_count < len(images) else None,
        "preprocessing": asdict(preflight.preprocessing),
        "geometry": asdict(preflight.resize_config),
        "layout": preflight.model.setup.layout,
        "output": {"name": preflight.model.setup.output, **asdict(preflight.decoder)},
        "label_offset": preflight.label_mapping.offset if preflight.label_mapping else None,
        "criterion": preflight.criterion.get_settings() if preflight.criterion else None,
    }


def is_stored_as_randomised(store: RunStore, preflight: PreflightResult, previous_run: Run | None) -> bool:
    """Return the `randomised` flag of `store` or `previous_run`, since a preflight may miss low noise.

    A new store records the flag. If only a later preflight detects noise, `ResumeValidator` updates it.
    """
    is_inherited = bool(previous_run and previous_run.summary["randomised"])
    if store.get_metadata("randomised") is None:
        store.set_metadata("randomised", is_inherited or preflight.behaviour.randomised)
    return is_inherited or bool(store.get_metadata("randomised"))


class ResumeValidator:
    """Determines which stored results are valid for the current model."""

    def __init__(
        self,
        preflight: PreflightResult,
        images: ImageDataset,
        store: RunStore,
        search_config: SearchConfig,
        indices: Sequence[int],
    ) -> None:
        self.notes: list[str] = []
        self._preflight, self._images, self._store = preflight, images, store
        self._context, self._pipeline, self._indices = search_config.context, search_config.pipeline, indices
        self._directory = None if preflight.model.sha256 else store.directory
        """The fingerprints' directory. None for a model file, which the settings identify by its hash."""
        self._prober = Prober(
            preflight.victim, preflight.decoder, preflight.behaviour.randomised, preflight.model.tolerance
        )
        self._is_newly_randomised = preflight.behaviour.randomised and not store.get_metadata("randomised")
        self._loaded_results: dict[int, Result] = {}

    def load_results(self) -> dict[int, Result]:
        """Return the reusable results by image index. Raise InputError if the model or an image changed."""
        results = self._store.load_valid_results(self._images.get_digest)
        if self._directory:
            self._identify_model(self._directory, results)
        for index in self._store.find_unhashed_files():
            if index in results and self._verify_success(index, results[index]):
                self._store.set_file_verified(index, results[index], True)
            else:
                self._discard_results(results, [index])
        if self._is_newly_randomised:
            self._reverify_successes(results)
        self._loaded_results = dict(results)
        return results

    def update_fingerprint(self, results: Mapping[int, Result]) -> bool:
        """Add the failed candidates to the fingerprint. Return False if the model changed
        during the search.
        """
        if not self._directory or results == self._loaded_results:
            return True
        fingerprint = load_fingerprint(self._directory / IMAGE_FINGERPRINT_FILE, self._context.shape)
        if fingerprint and self._prober.detect_model_change(fingerprint):
            self._store.set_metadata("model_changed", True)
            return False
        path = self._directory / CANDIDATE_FINGERPRINT_FILE
        pairs = [
            (clean_image.pixels, image_codec.decode_image(candidate, self._context.shape))
            for index, candidate in sorted(self._store.failed_candidates.items())
            if (clean_image := self._load_image(index)) is not None
        ]
        if pairs and not load_fingerprint(path, self._context.shape):
            self._save_fingerprint(self._prober.record_from_candidates(pairs, self._context.pixel_eps), path)
        return True

    def _identify_model(self, directory: Path, results: dict[int, Result]) -> None:
        """Validate or record the fingerprint in `directory`, before the first result is stored."""
        if self._store.get_metadata("model_changed"):
            raise self._create_error("the model has changed during the run")
        fingerprints = load_fingerprints(directory, self._context.shape)
        if any(map(self._prober.detect_model_change, fingerprints.values())):
            raise self._create_error(
                "the model has changed" + ", and is now randomised" * self._is_newly_randomised
            )
        if IMAGE_FINGERPRINT_FILE in fingerprints:
            return
        if results or self._store.states.has_checkpoints:
            self._require_consistent_outputs(results)
            if not self._is_identified_by_stored_scores():
                self._invalidate_results(directory, results)
        shuffled_indices = np.random.default_rng(0).permutation(self._indices).tolist()
        readable_images = (
            image.pixels for image in map(self._load_image, shuffled_indices) if image is not None
        )
        if images := list(islice(readable_images, SEGMENT_COUNT)):
            self._save_fingerprint(
                self._prober.record_from_images(images, self._context.pixel_eps),
                directory / IMAGE_FINGERPRINT_FILE,
            )

    def _require_consistent_outputs(self, results: Mapping[int, Result]) -> None:
        """Check the model of a run without a fingerprint, against the outputs that run format 1 stored for
        one noise image and against the stored successes.
        """
        preflight, probe_outputs = self._preflight, self._preflight.behaviour.probe_outputs
        if preflight.behaviour.randomised:
            return
        actual = np.nan_to_num(probe_outputs.raw[-1])  # the last probe is noise for any dataset
        expected = np.array(self._store.get_metadata("answer", actual))
        tolerance = (
            preflight.model.tolerance * compute_score_magnitude(actual) * (preflight.decoder.kind != "label")
        )
        decision = np.nan_to_num(probe_outputs.decision[-1, :1]).tolist()
        successes = islice(((i, r) for i, r in results.items() if r.file), _SAMPLED_SUCCESS_COUNT)
        match_flags = [
            self._predict_class(image, index, result) == result.prediction
            for index, result in successes
            if (image := self._load_adversarial_input(index, result)) is not None
        ]
        if (
            expected.shape != actual.shape
            or not np.allclose(expected, actual, rtol=0, atol=tolerance)
            or self._store.get_metadata("decision", decision) != decision
            or 4 * match_flags.count(False)
            > len(match_flags)  # a server's rounding may alter a few predictions
        ):
            raise self._create_error("the model has changed")

    def _is_identified_by_stored_scores(self) -> bool:
        """Format 1's scores on the noise image identify a model unless they are coarse or saturated."""
        preflight, probe_outputs = self._preflight, self._preflight.behaviour.probe_outputs
        if self._store.get_metadata("answer") is None or preflight.report.weakness or preflight.repeat_count:
            return False
        confidence = preflight.decoder.get_confidence(
            probe_outputs, preflight.decoder.predict(probe_outputs)
        )[-1]
        return preflight.decoder.kind in ("logits", "logit") or (confidence or 1) < _SATURATED_PROBABILITY

    def _invalidate_results(self, directory: Path, results: dict[int, Result]) -> None:
        """Discard `results`, which have no fingerprint, except successes, which are marked for
        reverification.
        """
        with wrap_write_errors(directory):
            for name in (SUMMARY_FILE, RESULTS_FILE):
                if (directory / name).exists() and not (directory / f"unverified-{name}").exists():
                    (directory / name).replace(directory / f"unverified-{name}")
            delete_published_files(directory)
        successes = {index: result for index, result in results.items() if result.file}
        for index, result in successes.items():
            self._store.set_file_verified(index, result, False)
        self._discard_results(results, [index for index in self._indices if index not in successes])
        self._store.flush()
        self.notes.append(
            f"{directory} had no fingerprint of the model. Its successes were verified again, and the other "
            f"images evaluated again. The earlier results are in unverified-{RESULTS_FILE}."
        )

    def _reverify_successes(self, results: dict[int, Result]) -> None:
        """Keep the successes that pass verification on a randomised model. The others are attacked again."""
        victim, decoder = self._preflight.victim, self._preflight.decoder
        for index, result in list(results.items()):
            if result.file and (image := self._load_adversarial_input(index, result)) is not None:
                outputs = (
                    victim.predict(image[None], "preflight") for _ in range(self._preflight.repeat_count)
                )
                votes = (int(decoder.predict(output)[0]) for output in outputs)
                if not all(is_adversarial(vote, result.label, result.target) for vote in votes):
                    self._discard_results(results, [index])
        self._store.states.delete_attachments(REPLAY)
        self._store.set_metadata("randomised", True)

    def _discard_results(self, results: dict[int, Result], indices: Sequence[int]) -> None:
        self._store.discard_results(indices)
        discarded_results = [results.pop(index) for index in indices if index in results]
        self._preflight.query_counter.add(
            "abandoned", sum(r.queries for r in discarded_results if not r.inherited_from)
        )

    def _verify_success(self, index: int, result: Result) -> bool:
        image, clean_image = self._load_adversarial_input(index, result), self._load_image(index)
        if image is None or clean_image is None:
            return False
        if self._preflight.repeat_count:
            votes = (self._predict_class(image, index, result) for _ in range(MAX_VOTE_COUNT))
            return any(is_adversarial(vote, result.label, result.target) for vote in votes)
        images = clean_image.compute_model_input(clean_image.pixels), image
        return [self._predict_class(i, index, result) for i in images] == [result.label, result.prediction]

    def _predict_class(self, image: Floats, index: int, result: Result) -> int:
        """`image` is the model's input for the clean or the adversarial image at `index`."""
        preflight, reference = self._preflight, None
        predictor = Predictor(
            preflight.victim, preflight.decoder, preflight.criterion, preflight.repeat_count
        )
        if preflight.criterion and (clean_image := self._load_image(index)):
            reference_pixels = load_reference_pixels(self._pipeline, self._images.fetch(index))
            inputs = [
                CleanInput(
                    clean_image.compute_model_input(clean_image.pixels), reference_pixels, result.label_set
                )
            ]
            _, (reference,) = predictor.predict_clean(inputs, "preflight")
        return predictor.predict(image[None], [reference], "preflight")[0].class_index

    def _load_image(self, index: int) -> CleanImage | None:
        try:
            return self._pipeline.load_image(self._images.fetch(index))
        except UnreadableImageError:
            return None

    def _load_adversarial_input(self, index: int, result: Result) -> Floats | None:
        """Return the model's input, or None unless the file decodes and is at the recorded distance."""
        assert self._store.directory
        try:
            clean_image = self._pipeline.load_image(self._images.fetch(index))
            saved_image = clean_image.read_saved_image(self._store.directory, result.file)
        except UnreadableImageError:
            return None
        return saved_image.model_input if norms.is_same_distance(saved_image.linf, result.linf) else None

    def _save_fingerprint(self, fingerprint: Fingerprint, path: Path) -> None:
        with wrap_write_errors(self._directory):
            fingerprint.save(path)

    def _create_error(self, cause: str) -> InputError:
        return InputError(f"Cannot resume {self._store.directory}: {cause}. Use a new --out.")
