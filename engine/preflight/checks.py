"""The preflight: open the model, and determine its preprocessing, label mapping and behaviour."""

import math
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fissure.engine.core.errors import InputError
from fissure.engine.core.preprocessing import UNIT, Preprocessing
from fissure.engine.core.tasks import EMBEDDING
from fissure.engine.data.images import ImageDataset
from fissure.engine.data.labels import Labels, read_labels
from fissure.engine.data.pairs import PairedImages
from fissure.engine.data.resize_config import ResizeConfig
from fissure.engine.device.cpu import Device
from fissure.engine.model_setup import Setup
from fissure.engine.preflight import calibration, reporting
from fissure.engine.preflight.behaviour import (
    LABEL_ONLY,
    ONE_HOT,
    Behaviour,
    detect_rounding,
    probe_model,
    require_live_binding,
)
from fissure.engine.preflight.calibration import PredictionCache
from fissure.engine.preflight.label_mapping import LabelMapping, list_label_mappings, require_in_range
from fissure.engine.preflight.reporting import PreflightReport
from fissure.engine.preflight.result import LabelOptions, PreflightResult
from fissure.engine.preflight.sample import MAX_SAMPLE_SIZE, Sample, create_probes
from fissure.engine.preflight.setup_checks import SetupChecks
from fissure.engine.preflight.task_inspector import TaskInspector
from fissure.engine.preflight.tie_breaking import TieBreaker
from fissure.engine.results.metrics import find_classification_fault
from fissure.engine.victim.model import Model
from fissure.engine.victim.opening import ModelSource, choose_model_device, open_model
from fissure.engine.victim.output_decoder import OutputDecoder, infer_decoder, infer_list_decoder
from fissure.engine.victim.remote.config import ClientConfig
from fissure.engine.victim.victim import QueryCounter

_MAX_SMALL_IMAGE_VALUES = 3 * 64 * 64


def run_preflight(
    source: ModelSource,
    images: ImageDataset | None = None,
    setup: Setup = Setup(),
    label_options: LabelOptions = LabelOptions(),
    device: str = "auto",
    trust_setup: bool = False,
    client_config: ClientConfig = ClientConfig(),
    use_raw_scores: bool = False,
    check_predictions: bool = False,
) -> PreflightResult:
    """With `use_raw_scores`, the search may not read the logits before a final softmax.

    With `check_predictions`, the report includes a run's `doubts`, estimated from the sample.
    """
    query_counter = QueryCounter()
    model = open_model(source, setup, images, client_config, query_counter)
    if isinstance(images, PairedImages) and model.setup.task != EMBEDDING:
        raise InputError("--pairs needs --task embedding.")
    chosen_device, notes = choose_model_device(device, source)
    with ThreadPoolExecutor(model.thread_count) as executor:
        try:
            inspector = _Inspector(model, images, chosen_device, query_counter, executor, use_raw_scores)
            inspector.report.notes += notes
            return inspector.run(label_options, trust_setup, check_predictions)
        except KeyboardInterrupt:
            model.cancel()
            raise


class _ProbedModel(NamedTuple):
    """The model under one preprocessing."""

    preprocessing: Preprocessing
    behaviour: Behaviour
    decoder: OutputDecoder
    search_decoder: OutputDecoder
    score_limitation: str | None


class _Inspector:
    def __init__(
        self, model: Model, images: ImageDataset | None, device: Device, query_counter: QueryCounter,
        executor: Executor, use_raw_scores: bool,
    ) -> None:  # fmt: skip
        self.report = PreflightReport(dict(model.properties))
        self._model, self._images, self._device = model, images, device
        self._query_counter, self._executor, self._use_raw_scores = query_counter, executor, use_raw_scores
        setup = model.setup
        self._resize_config = ResizeConfig(
            model.shape, setup.resize or "crop", setup.crop_fraction or 1.0, setup.interpolation or "bilinear"
        )
        self._sample = None if images is None else Sample(images, self._resize_config, executor)
        if self._sample:
            is_small = math.prod(model.shape) <= _MAX_SMALL_IMAGE_VALUES
            self._sample.grow(MAX_SAMPLE_SIZE if is_small else 16 if model.includes_preprocessing else 64)
        self._probes = create_probes(model.shape, self._sample.pixels if self._sample else None)

    def run(self, label_options: LabelOptions, trust_setup: bool, check_predictions: bool) -> PreflightResult:
        model, report, sample = self._model, self.report, self._sample
        if not model.setup.is_classifier:
            return TaskInspector(
                model, self._images, sample, self._probes, self._resize_config, self._executor, report
            ).run(self._device, self._query_counter, label_options, trust_setup)
        is_preprocessing_configured = model.preprocessing is not None
        probed_model = self._probe_model(model.preprocessing or UNIT)
        cache = label_mapping = None
        if sample and (labels := self._read_labels(label_options, probed_model.decoder.classes)):
            name_count = len(model.setup.class_names or ())
            mappings = list_label_mappings(
                labels, probed_model.decoder.classes, name_count, label_options.reading, label_options.offset
            )
            cache = PredictionCache(
                probed_model.behaviour.victim, probed_model.preprocessing, probed_model.decoder,
                probed_model.search_decoder, sample, mappings, self._executor,
            )  # fmt: skip
            preprocessing, label_mapping = self._calibrate_setup(cache, labels, trust_setup)
            model = self._model  # `_calibrate_setup` has set its preprocessing
            if preprocessing != probed_model.preprocessing and not report.refusal:
                probed_model = self._probe_model(preprocessing)
        if not trust_setup:
            SetupChecks(
                model=model, preprocessing=probed_model.preprocessing, behaviour=probed_model.behaviour,
                sample=sample, is_preprocessing_configured=is_preprocessing_configured,
                decoder=probed_model.decoder,
                score_decoder=probed_model.search_decoder, probes=self._probes, label_mapping=label_mapping,
                prediction_cache=cache, executor=self._executor,
            ).run(report)  # fmt: skip
        report.notes[:0] = self._images.notes if self._images else ()  # decoding may add a note
        report.describe_model(model, probed_model.decoder, probed_model.behaviour, self._resize_config)
        report.describe_scores(probed_model.score_limitation, probed_model.behaviour.is_flat)
        if check_predictions and sample and not (report.refusal or report.doubts):
            predictions = probed_model.decoder.predict(
                probed_model.behaviour.victim.predict(sample.pixels, "preflight")
            )
            expected_labels = label_mapping.labels[sample.indices].tolist() if label_mapping else None
            cause = find_classification_fault(
                predictions.tolist(), expected_labels, probed_model.decoder.classes, trust_setup
            )
            report.doubts += filter(None, [cause])
        return PreflightResult(
            model=model,
            preprocessing=probed_model.preprocessing,
            resize_config=self._resize_config,
            behaviour=probed_model.behaviour,
            decoder=probed_model.decoder,
            search_decoder=probed_model.search_decoder,
            has_scores=probed_model.score_limitation not in (LABEL_ONLY, ONE_HOT),
            label_mapping=label_mapping,
            report=report,
            decoded_images=dict(zip(sample.indices.tolist(), sample.pixels, strict=True)) if sample else {},
        )

    def _read_labels(self, options: LabelOptions, class_count: int | None) -> Labels | None:
        assert self._images is not None
        model = self._model
        labels = read_labels(
            self._images, options.source, model.setup.class_names, class_count, model.open_set, options.column
        )
        if labels:
            self.report.notes += labels.notes
            return labels
        if options.reading is not None or options.offset is not None:
            raise InputError("--label-offset and --label-reading need labels, and there are none.")
        self.report.facts["labels"] = "none, so each image's own clean prediction is its label"
        if model.preprocessing is None:
            self.report.refusal = reporting.describe_missing_preprocessing(model)
        return None

    def _probe_model(self, preprocessing: Preprocessing) -> _ProbedModel:
        model = self._model
        behaviour = probe_model(
            model, preprocessing, self._device, self._probes, self._query_counter, self._executor
        )
        victim, outputs = behaviour.victim, behaviour.probe_outputs
        raw_outputs = outputs.raw
        if (
            raw_outputs.shape[1] == 1
            and self._sample
            and not (model.final_activation or model.setup.output_kind)
        ):
            # A few logits may all lie between 0 and 1, and be mistaken for a sigmoid's output.
            sample_outputs = victim.predict(self._sample.pixels, "preflight", self._executor)
            raw_outputs = np.concatenate([raw_outputs, sample_outputs.raw])
        decoder = (infer_list_decoder if outputs.is_list else infer_decoder)(model, raw_outputs)
        if self._use_raw_scores or decoder.kind == "label":
            victim = victim.without_logits()
        search_decoder = decoder.create_logit_decoder() if victim.reads_logits else decoder
        scores = outputs.scores if victim.reads_logits else outputs.raw
        if self._device.may_copy_bound_inputs and not behaviour.randomised:
            require_live_binding(victim, self._probes, scores)
        score_limitation = detect_rounding(model, scores, search_decoder)
        return _ProbedModel(
            preprocessing, replace(behaviour, victim=victim), decoder, search_decoder, score_limitation
        )

    def _calibrate_setup(
        self, cache: PredictionCache, labels: Labels, trust_setup: bool
    ) -> tuple[Preprocessing, LabelMapping]:
        """Choose by accuracy on the sample. An ambiguous or contradicted choice sets `report.refusal`."""
        assert self._images is not None
        model, report = self._model, self.report
        if model.preprocessing:
            preprocessing, tied_presets = model.preprocessing, [model.preprocessing]
        else:
            tied_presets = TieBreaker(model, cache.sample, cache).eliminate(
                calibration.find_best_presets(cache, model)
            )
            preprocessing = calibration.choose_channel_order(cache, model, tied_presets[0])
        better_variant = None if trust_setup else calibration.find_better_variant(cache, model, preprocessing)
        mapping, runner_up = calibration.choose_label_mapping(cache, preprocessing)
        report.describe_labels(labels, mapping, cache, preprocessing)
        if better_variant:
            report.refusal = reporting.describe_wrong_setup(cache, preprocessing, better_variant)
        elif len(tied_presets) > 1:
            report.refusal = reporting.describe_ambiguous_preprocessing(cache, tied_presets)
        elif runner_up:
            report.refusal = reporting.describe_ambiguous_label_mapping(
                cache, preprocessing, mapping, runner_up
            )
        if report.refusal:
            return preprocessing, mapping

        require_in_range(mapping.labels, cache.decoder.classes, self._images.names, "labels")
        if mapping.offset and len(cache.label_mappings) > 1:
            report.notes.append(
                f"The labels match the model with --label-offset {mapping.offset}, which is used."
            )
        if model.preprocessing is None:
            self._model = replace(
                model, preprocessing=preprocessing, preprocessing_source="accuracy on your images"
            )
            report.notes.append(
                f"No preprocessing is configured. {preprocessing.flags} clearly wins, and is used."
            )
        return preprocessing, mapping
