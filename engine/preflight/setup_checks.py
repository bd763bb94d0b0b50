"""Checks for configuration errors that clean accuracy does not reveal. --trust-setup skips them."""

from concurrent.futures import Executor
from dataclasses import dataclass, replace

import numpy as np

from fissure.engine.core.arrays import Floats, Integers
from fissure.engine.core.errors import InputError
from fissure.engine.core.preprocessing import Preprocessing
from fissure.engine.device.cpu import Device
from fissure.engine.preflight import output_type, reporting, response
from fissure.engine.preflight.behaviour import Behaviour
from fissure.engine.preflight.calibration import InputVariant, PredictionCache
from fissure.engine.preflight.label_mapping import LabelMapping
from fissure.engine.preflight.reporting import PreflightReport
from fissure.engine.preflight.sample import Sample
from fissure.engine.preflight.tie_breaking import TieBreaker
from fissure.engine.results.metrics import is_plausible_accuracy
from fissure.engine.victim.model import Model
from fissure.engine.victim.model_outputs import ModelOutputs
from fissure.engine.victim.output_decoder import NO_PREDICTION, OutputDecoder
from fissure.engine.victim.victim import QueryCounter, Victim

_OUTPUT_SAMPLE_SIZE = 32
_SIZE_INCREMENT = 32
_MAX_BLACK_VALUE = 16 / 255


@dataclass(kw_only=True)
class SetupChecks:
    model: Model
    preprocessing: Preprocessing
    is_preprocessing_configured: bool
    behaviour: Behaviour
    decoder: OutputDecoder
    score_decoder: OutputDecoder
    probes: Floats
    sample: Sample | None
    prediction_cache: PredictionCache | None
    label_mapping: LabelMapping | None
    executor: Executor

    def run(self, report: PreflightReport) -> None:
        """Add the refusal, doubts and notes to `report`."""
        reason = self.model.unsupported_setting
        if self.model.setup.task is None:
            reason = reason or self._check_embedding() or self._check_multi_label()
        if reason:
            report.refusal = f"{reason} To test it as it is, pass --trust-setup."
        query_counter = self.behaviour.victim.query_counter
        report.refusal = report.refusal or check_input_size(self.model, self.preprocessing, query_counter)
        if self.sample is None or report.refusal:
            return
        if self.is_preprocessing_configured:
            confirm_preprocessing(self.model, self.preprocessing, self.sample, self.prediction_cache, report)
        if report.refusal:
            return
        if message := self._check_response(self.sample):
            report.doubts.append(reporting.format_no_response(self._predict_sample(self.sample), message))

    def _predict_images(self, images: Floats) -> ModelOutputs:
        return self.behaviour.victim.predict(images, "preflight", self.executor)

    def _predict_sample(self, sample: Sample) -> Integers:
        if self.prediction_cache:
            return self.prediction_cache.predict(InputVariant(self.preprocessing))
        return self.decoder.predict(self._predict_images(sample.pixels))

    def _get_valid_outputs(self, outputs: ModelOutputs) -> Floats:
        valid_outputs: Floats = outputs.raw[self.decoder.predict(outputs) != NO_PREDICTION]
        return valid_outputs

    def _compute_sample_outputs(self) -> Floats | None:
        """Return the outputs for real images, or None without a sample or a configured preprocessing."""
        if self.sample is None or self.model.preprocessing is None:
            return None
        images = self.sample.pixels[self.sample.select_rows(_OUTPUT_SAMPLE_SIZE)]
        outputs = self._get_valid_outputs(self._predict_images(images))
        return outputs if len(outputs) else None

    def _has_plausible_accuracy(self) -> bool:
        return bool(
            self.prediction_cache
            and is_plausible_accuracy(self.prediction_cache.compute_best_accuracy(), self.decoder.classes)
        )

    def _check_embedding(self) -> str | None:
        outputs = self._get_valid_outputs(self.behaviour.probe_outputs)
        if (
            not (len(outputs) and output_type.may_be_embedding(self.model, self.decoder))
            or self._has_plausible_accuracy()
        ):
            return None
        # With labels and low accuracy, wrong preprocessing is the likelier cause of indistinct outputs.
        needs_sample_check = self.prediction_cache is None and output_type.is_layer_width(outputs.shape[1])
        sample_outputs = self._compute_sample_outputs() if needs_sample_check else None
        return output_type.check_embedding(self.model, outputs, sample_outputs)

    def _check_multi_label(self) -> str | None:
        outputs = self._get_valid_outputs(self.behaviour.probe_outputs)
        if not (len(outputs) and output_type.may_be_multi_label(self.model, self.decoder, outputs)):
            return None
        sample_outputs = self._compute_sample_outputs()
        if sample_outputs is None:
            return None
        return output_type.check_multi_label(self.model, sample_outputs, self._has_plausible_accuracy())

    def _check_response(self, sample: Sample) -> str | None:
        max_pixel = float(sample.pixels.max())
        separates_classes = (
            self.prediction_cache
            and self.prediction_cache.has_diverse_labels
            and self._has_plausible_accuracy()
        )
        if max_pixel <= _MAX_BLACK_VALUE and not separates_classes:
            return f"is given nearly black images (the brightest pixel is {255 * max_pixel:.2g}/255)"
        dominant_class = (
            response.find_dominant_class(self._predict_sample(sample)) if self.prediction_cache else None
        )
        if self.label_mapping and dominant_class is not None:
            # Draw from the full dataset, since a sample of imbalanced data may have no minority image.
            indices = np.random.default_rng(0).permutation(
                np.flatnonzero(self.label_mapping.labels != dominant_class)
            )
            _, images = sample.load(indices[: response.MAX_MINORITY_COUNT].tolist())
            if len(images) >= response.MIN_MINORITY_COUNT:
                predictions = self.decoder.predict(self._predict_images(images))
                if message := response.check_minority_predictions(predictions, dominant_class):
                    return message
        outputs = self.behaviour.probe_outputs
        if not self.behaviour.victim.reads_logits:
            outputs = outputs._replace(scores=outputs.raw)
        decoders = self.decoder, self.score_decoder
        return response.check_response(
            self._predict_images, decoders, self.probes, outputs, self.behaviour.randomised
        )


def check_input_size(model: Model, preprocessing: Preprocessing, query_counter: QueryCounter) -> str | None:
    """Return an error message if the input size was inferred from the images, unless the model rejects a
    different size.
    """
    if not model.is_size_inferred:
        return None
    channel_count, height, width = model.shape
    shape = (channel_count, height + _SIZE_INCREMENT, width + _SIZE_INCREMENT)
    resized_model = replace(model, shape=shape)
    try:
        if (is_accepted := resized_model.probe_server()) is None:
            runner = resized_model.create_runner(preprocessing, Device(), dynamic_batch=False)
            victim = Victim(runner, shape, Device(), query_counter, resized_model.fixed_batch)
            victim.predict(np.zeros((1, *shape), np.float32), "preflight")
    except InputError:
        return None
    return None if is_accepted is False else reporting.format_unknown_size(model)


def confirm_preprocessing(
    model: Model, preprocessing: Preprocessing, sample: Sample, cache: PredictionCache | None,
    report: PreflightReport,
) -> None:  # fmt: skip
    """Add a refusal to `report` if a preset fits better, or a note if some cannot be ruled out."""
    if model.includes_preprocessing or model.has_integer_input:
        return
    tie_breaker = TieBreaker(model, sample, cache)
    unresolved_presets, better_preset, reason = tie_breaker.confirm(preprocessing)
    if better_preset:
        report.refusal = reporting.format_better_preprocessing(preprocessing, better_preset, reason)
    elif unresolved_presets:
        report.notes.append(
            reporting.format_unconfirmed_preprocessing(
                preprocessing, unresolved_presets, tie_breaker.can_compare_losses, model.setup.is_classifier
            )
        )
