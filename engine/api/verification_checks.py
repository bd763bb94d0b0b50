"""The checks of `fissure verify`, and their result."""

import json
import textwrap
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

from fissure.engine.api.verification_inputs import CleanImages, ModelUnderTest
from fissure.engine.core.arrays import Floats
from fissure.engine.core.errors import UnreadableImageError
from fissure.engine.job.fingerprint import load_fingerprints
from fissure.engine.job.identity import MAX_VOTE_COUNT
from fissure.engine.results import metrics
from fissure.engine.results.min_eps import compute_min_eps_metrics
from fissure.engine.results.result import FOOLED, HELD, MISCLASSIFIED, Result
from fissure.engine.results.run import IMAGE_FINGERPRINT_FILE, RESULTS_FILE, SUMMARY_FILE, Run
from fissure.engine.scheduler.predictor import CleanInput
from fissure.engine.threat import norms
from fissure.engine.threat.criteria import (
    Prediction,
    is_adversarial,
)
from fissure.engine.threat.pipeline import SavedImage
from fissure.engine.victim.output_decoder import NO_PREDICTION

_MAX_RANDOMISED_CLEAN_COUNT = 64
_MAX_PROBLEM_LENGTH = 240


class Mismatch(NamedTuple):
    file: str
    problem: str


@dataclass
class Verification:
    checked: int = 0
    """The number of saved adversarial images that were checked."""
    mismatches: list[Mismatch] = field(default_factory=list)
    other_model: str | None = None
    """The model's name, if it is not the run's model."""
    eligible: int = 0
    """The number of successes whose clean image the model classifies correctly."""
    fooled: int = 0
    """The number of `eligible` successes that are adversarial for the model."""
    clean_checked: int = 0
    """The number of `held` and `misclassified` images whose clean prediction was checked."""
    probes_checked: int = 0
    """The number of fingerprint probes that were checked, for a model that has no file."""

    @property
    def passed(self) -> bool:
        return not self.mismatches


def check_successes(
    run: Run, prefix: str, clean_images: CleanImages, tested_model: ModelUnderTest,
    executor: ThreadPoolExecutor, verification: Verification,
) -> None:  # fmt: skip
    successes, status_counts = [result for result in run.results if result.status == FOOLED], Counter[str]()
    verification.mismatches += [
        Mismatch(prefix + file, message) for file, message in _check_summary(run, clean_images)
    ]
    outcomes = executor.map(
        lambda result: (result, *_check_success(run, result, clean_images, tested_model)),
        successes,
        buffersize=2 * tested_model.preflight.model.thread_count,  # so that memory does not grow with the run
    )
    for result, message, outcome in outcomes:
        status_counts[outcome] += 1
        if message:
            verification.mismatches.append(Mismatch(prefix + (result.file or result.image), message))
    verification.checked += len(successes)
    # The largest eps comes last, and includes the successes of the smaller ones.
    verification.eligible, verification.fooled = (
        status_counts["fooled"] + status_counts["held"],
        status_counts["fooled"],
    )


def check_clean_predictions(
    run: Run,
    clean_images: CleanImages,
    tested_model: ModelUnderTest,
    executor: ThreadPoolExecutor,
    verification: Verification,
) -> None:
    """Check that the clean prediction equals the label for `held` results, but not for `misclassified`."""
    results = [result for result in run.results if result.status in (HELD, MISCLASSIFIED)]
    is_randomised = bool(tested_model.preflight.repeat_count)
    if is_randomised:
        results = results[:: len(results) // _MAX_RANDOMISED_CLEAN_COUNT + 1]

    def check_result(result: Result) -> Mismatch | None:
        try:
            _, clean_input = clean_images.open_image(result)
        except UnreadableImageError as error:
            return Mismatch(result.image, str(error))
        for _ in range(MAX_VOTE_COUNT if is_randomised else 1):
            prediction, _ = tested_model.predict_clean(clean_input)
            if (prediction.class_index == result.label) == (result.status == HELD):
                return None
        predicted_class = _describe_prediction(run, prediction)
        message = f"the model predicts {predicted_class}, and {RESULTS_FILE} says {result.status}"
        return Mismatch(result.image, message)

    outcomes = executor.map(check_result, results, buffersize=2 * tested_model.preflight.model.thread_count)
    mismatches = [mismatch for mismatch in outcomes if mismatch]
    # A randomised model's recorded class may itself be a low-probability sample.
    if not is_randomised or len(mismatches) > len(results) // 4 + 1:
        verification.mismatches += mismatches
    verification.clean_checked = len(results)


def check_fingerprints(run: Run, tested_model: ModelUnderTest, verification: Verification) -> None:
    """Compare the model with the run's fingerprints, since clean predictions do not identify a model."""
    eps_run, prober = (run.parts or [run])[-1], tested_model.create_prober()
    assert eps_run.directory
    prefix = f"{eps_run.directory.name}/" if run.parts else ""
    fingerprints = load_fingerprints(eps_run.directory, tested_model.preflight.model.shape)
    for name, fingerprint in fingerprints.items():
        verification.probes_checked += len(fingerprint.probes)
        if prober.detect_model_change(fingerprint):
            message = "the model's outputs differ from those recorded: it is not the run's model"
            verification.mismatches.append(Mismatch(prefix + name, message))
    if IMAGE_FINGERPRINT_FILE not in fingerprints and (
        eps_run.summary["format"] > 1 or not verification.checked
    ):
        message = "it is missing or corrupt, so the model cannot be identified. Repeat the run's command"
        verification.mismatches.append(Mismatch(prefix + IMAGE_FINGERPRINT_FILE, message))


def _check_summary(run: Run, clean_images: CleanImages) -> Iterator[Mismatch]:
    """Check the summary against the result rows, and the rows against the images."""
    summary = run.summary
    targeted = summary["settings"]["target"] is not None
    expected_metrics = metrics.compute_metrics(
        run.results, summary["total_budget"], summary["labelled"], targeted, summary["doubts"]
    )
    gate = summary["gate"] and metrics.evaluate_gate(expected_metrics, summary["gate"]["minimum"])
    expected_values: dict[str, object] = {**expected_metrics, "gate": gate}
    if max_eps := summary["settings"].get("max_eps"):
        expected_values |= compute_min_eps_metrics(
            run.results, max_eps, summary["labelled"], targeted, summary["doubts"]
        )
    for key, expected in expected_values.items():
        if _round_floats(expected) != _round_floats(actual := summary.get(key)):
            message = f"its {key} is {actual}, but {RESULTS_FILE} gives {expected}"
            yield Mismatch(SUMMARY_FILE, textwrap.shorten(message, _MAX_PROBLEM_LENGTH))
    if clean_images.hash_images(run.results) != summary["images_sha256"]:
        yield Mismatch(
            RESULTS_FILE, "its images are not those that the run saw: the data or the rows have changed"
        )


def _round_floats(value: object) -> object:
    """Round the floats in `value` to 9 significant digits, since the last digits vary by platform."""
    return json.loads(json.dumps(value), parse_float=lambda text: f"{float(text):.9g}")


def _check_success(
    run: Run, result: Result, clean_images: CleanImages, tested_model: ModelUnderTest
) -> tuple[str | None, str]:
    """Return a mismatch message or None, and the status of `result` on `tested_model`."""
    assert run.directory
    try:
        clean_image, clean_input = clean_images.open_image(result, tested_model.preflight.resize_config)
        saved_image = clean_image.read_saved_image(run.directory, result.file)
    except UnreadableImageError as error:
        return str(error), "invalid"
    if message := _check_distance(run, result, saved_image):
        return message, "invalid"
    return _check_predictions(run, result, clean_input, saved_image.model_input, tested_model)


def _check_distance(run: Run, result: Result, saved_image: SavedImage) -> str | None:
    eps, (_, linf, distance) = run.summary["settings"]["eps"], saved_image
    if not norms.is_within_eps(distance, eps):
        if run.summary["settings"].get("norm"):
            return f"its L2 distance from the clean image is {distance:.6g}, and eps is {eps:g}"
        return f"it is {linf * 255:.4g}/255 from the clean image, and eps is {eps * 255:.4g}/255"
    for actual, recorded in ((linf, result.linf), (distance, result.distance)):
        if not norms.is_same_distance(actual, recorded):
            return f"it is {actual:.6f} from the clean image, and {RESULTS_FILE} says {recorded}"
    return None


def _check_predictions(
    run: Run, result: Result, clean_input: CleanInput, image: Floats, tested_model: ModelUnderTest
) -> tuple[str | None, str]:
    clean_prediction, reference = tested_model.predict_clean(clean_input)
    prediction = tested_model.predict(image, reference)
    is_correct = clean_prediction.class_index == result.label
    is_success = is_adversarial(prediction.class_index, result.label, result.target)
    outcome = MISCLASSIFIED if not is_correct else FOOLED if is_success else HELD
    if not tested_model.is_run_model:
        return None, outcome
    recorded_prediction = Prediction(result.prediction or 0, result.score, result.prediction_set)
    if tested_model.preflight.repeat_count:
        votes = (tested_model.predict(image, reference).class_index for _ in range(MAX_VOTE_COUNT - 1))
        is_success = is_success or any(is_adversarial(vote, result.label, result.target) for vote in votes)
    elif not is_correct:
        return (
            f"the model classifies the clean image as {_describe_prediction(run, clean_prediction)}",
            outcome,
        )
    elif (prediction.class_index, prediction.label_set) != (result.prediction, result.prediction_set):
        is_success = False
    if is_success:
        return None, outcome
    actual_text, recorded_text = (
        _describe_prediction(run, prediction),
        _describe_prediction(run, recorded_prediction),
    )
    return f"the model predicts {actual_text}, and {RESULTS_FILE} says {recorded_text}", outcome


def _describe_prediction(run: Run, prediction: Prediction) -> str:
    if prediction.class_index == NO_PREDICTION:
        return "NaN or infinity"
    return run.describe_prediction(prediction.class_index, prediction.label_set)
