"""The preflight of a multi-label or embedding model. It selects nothing by accuracy."""

from concurrent.futures import Executor
from dataclasses import dataclass, replace

import numpy as np

from fissure.engine.core.arrays import Floats
from fissure.engine.core.errors import InputError, ModelError
from fissure.engine.core.preprocessing import UNIT
from fissure.engine.core.tasks import EMBEDDING, MATCH
from fissure.engine.data.images import ImageDataset
from fissure.engine.data.label_sets import read_label_sets
from fissure.engine.data.pairs import PairedImages
from fissure.engine.data.resize_config import ResizeConfig
from fissure.engine.device.cpu import Device
from fissure.engine.preflight import reporting, response, task_checks, task_criteria
from fissure.engine.preflight.behaviour import (
    ONE_HOT,
    Behaviour,
    detect_rounding,
    probe_model,
    require_live_binding,
)
from fissure.engine.preflight.label_mapping import LabelMapping
from fissure.engine.preflight.reporting import PreflightReport
from fissure.engine.preflight.result import LabelOptions, PreflightResult
from fissure.engine.preflight.sample import Sample
from fissure.engine.preflight.setup_checks import check_input_size, confirm_preprocessing
from fissure.engine.threat.criteria import Criterion, EmbeddingCriterion, MultiLabelCriterion
from fissure.engine.victim.graph_outputs import has_score_name
from fissure.engine.victim.model import Model
from fissure.engine.victim.output_decoder import OutputDecoder
from fissure.engine.victim.victim import QueryCounter, Victim

_MAX_SAMPLE_SIZE = 64


@dataclass
class TaskInspector:
    model: Model
    images: ImageDataset | None
    sample: Sample | None
    probes: Floats
    resize_config: ResizeConfig
    executor: Executor
    report: PreflightReport

    def run(
        self, device: Device, query_counter: QueryCounter, label_options: LabelOptions, trust_setup: bool
    ) -> PreflightResult:
        report, sample, is_embedding = self.report, self.sample, self.model.setup.task == EMBEDDING
        preprocessing, behaviour = self.model.preprocessing or UNIT, self._probe_model(device, query_counter)
        victim, probe_outputs = behaviour.victim, behaviour.probe_outputs
        width, outputs, row_indices = probe_outputs.raw.shape[1], probe_outputs.raw[:0], np.empty(0, np.int64)
        if sample and self.model.preprocessing:
            row_indices = sample.select_rows(_MAX_SAMPLE_SIZE)
            outputs = self._predict_raw_outputs(victim, sample.pixels[row_indices])

        criterion: Criterion
        if is_embedding:
            criterion = task_criteria.create_embedding_criterion(self.model, width)
            label_mapping, label_sets, score_limitation = self._read_pair_labels(label_options), None, None
        else:
            label_sets = self._read_label_sets(label_options, width)
            label_mapping = _create_mapping([MATCH] * len(label_sets)) if label_sets else None
            all_outputs = np.vstack([probe_outputs.raw, outputs])
            criterion = task_criteria.create_multi_label_criterion(
                self.model, all_outputs[np.isfinite(all_outputs.max(axis=1))], victim.reads_logits
            )
            self.model = replace(self.model, setup=task_criteria.pin_thresholds(self.model.setup, criterion))
            scores = probe_outputs.scores if victim.reads_logits else probe_outputs.raw
            kind = "logits" if criterion.searches_logits else "sigmoid"
            score_limitation = detect_rounding(self.model, scores, OutputDecoder(kind, width))

        model, decoder = self.model, OutputDecoder(criterion.task, width)
        if sample and model.preprocessing is None:
            report.refusal = reporting.describe_missing_task_preprocessing(model)
        elif not trust_setup:
            if reason := model.unsupported_setting:
                report.refusal = f"{reason} To test it as it is, pass --trust-setup."
            report.refusal = report.refusal or check_input_size(model, preprocessing, query_counter)
            if sample and not report.refusal:
                confirm_preprocessing(model, preprocessing, sample, None, report)
                sampled_sets = [label_sets[i] for i in sample.indices[row_indices]] if label_sets else None
                report.doubts += filter(
                    None, [self._find_inconclusive_cause(victim, criterion, outputs, sampled_sets)]
                )
        report.notes[:0] = self.images.notes if self.images else ()
        report.describe_model(model, decoder, behaviour, self.resize_config)
        report.describe_scores(score_limitation, behaviour.is_flat)
        return PreflightResult(
            model=model,
            preprocessing=preprocessing,
            resize_config=self.resize_config,
            behaviour=behaviour,
            decoder=decoder,
            search_decoder=decoder,
            has_scores=score_limitation != ONE_HOT,
            label_mapping=label_mapping,
            report=report,
            decoded_images=dict(zip(sample.indices.tolist(), sample.pixels, strict=True)) if sample else {},
            criterion=criterion,
            label_sets=label_sets,
        ).describe_criterion()

    def _predict_raw_outputs(self, victim: Victim, images: Floats) -> Floats:
        return victim.predict(images, "preflight", self.executor).raw

    def _probe_model(self, device: Device, query_counter: QueryCounter) -> Behaviour:
        model, flag = self.model, f"--task {self.model.setup.task}"
        if model.setup.task == EMBEDDING:
            _require_embedding_setup(model)
        behaviour = probe_model(
            model, model.preprocessing or UNIT, device, self.probes, query_counter, self.executor
        )
        victim, outputs = behaviour.victim, behaviour.probe_outputs
        if outputs.is_list or model.vocabulary.has_names:
            raise ModelError(
                f"{flag} does not support a model that returns names or a top-k list. Convert its output to "
                "a fixed-length vector in a Python callable: file.py:function."
            )
        if behaviour.randomised:
            raise ModelError(f"{flag} does not support a randomised model: its output varies for one image.")
        # A config file may declare a sigmoid's output as logits. The thresholds then apply to that output.
        has_probabilities = model.final_activation == "Sigmoid" and "logit" not in (
            model.setup.output_kind or ""
        )
        if model.setup.task == EMBEDDING or not has_probabilities:
            victim = victim.without_logits()
        if device.may_copy_bound_inputs:
            require_live_binding(victim, self.probes, outputs.scores if victim.reads_logits else outputs.raw)
        return replace(behaviour, victim=victim)

    def _read_pair_labels(self, options: LabelOptions) -> LabelMapping | None:
        has_labels = options.source is not None and str(options.source) != "none"
        if has_labels or (options.reading, options.offset, options.column) != (None, None, None):
            raise InputError("--task embedding takes no labels. List the images that match with --pairs.")
        if self.images is None:
            return None
        if not isinstance(self.images, PairedImages):
            self.report.facts["labels"] = "each image must match its own clean embedding"
            return None if options.source else _create_mapping([MATCH] * len(self.images))
        labels = [int(pair.must_match) for pair in self.images.pairs]
        self.report.facts["labels"] = (
            f"{self.images.source}: {sum(labels):,} pairs must match, and {labels.count(0):,} must not"
        )
        return _create_mapping(labels)

    def _read_label_sets(self, options: LabelOptions, label_count: int) -> list[str] | None:
        names = self.model.setup.class_names or ()
        if names and len(names) != label_count:
            raise InputError(f"There are {len(names)} class names, but the model has {label_count} labels.")
        if options.reading is not None:
            raise InputError("--task multilabel does not support --label-reading.")
        if self.images is None:
            return None
        label_sets = read_label_sets(
            self.images, options.source, names, label_count, options.column, options.offset or 0
        )
        if label_sets is None:
            if options.offset is not None:
                raise InputError("--label-offset needs labels, and there are none.")
            self.report.facts["labels"] = "none, so each image's own clean prediction is its label set"
            return None
        self.report.facts["labels"] = f"{label_sets.source}, a set per image"
        self.report.notes += dict.fromkeys(label_sets.notes)
        setup = replace(self.model.setup, class_names=names or label_sets.class_names or None)
        self.model = replace(self.model, setup=setup)
        return label_sets.texts

    def _find_inconclusive_cause(
        self, victim: Victim, criterion: Criterion, outputs: Floats, label_sets: list[str] | None
    ) -> str | None:
        probe_outputs = self._predict_raw_outputs(
            victim, response.generate_probes(self.model.shape, self.probes, 1)
        )
        probe_outputs = probe_outputs[list(map(criterion.is_valid_output, probe_outputs))]
        valid_rows = [row for row, output in enumerate(outputs) if criterion.is_valid_output(output)]
        if not (valid_rows and len(probe_outputs)):
            return None  # the run records each invalid output as an error
        if isinstance(criterion, MultiLabelCriterion):
            valid_sets = [label_sets[row] for row in valid_rows] if label_sets else None
            return task_checks.find_multi_label_fault(
                criterion, outputs[valid_rows], probe_outputs, valid_sets
            )
        assert isinstance(criterion, EmbeddingCriterion)
        pairs = self.images.pairs if isinstance(self.images, PairedImages) else ()
        has_negative_pairs = not all(pair.must_match for pair in pairs)
        return task_checks.find_embedding_fault(
            criterion, outputs[valid_rows], probe_outputs, has_negative_pairs
        )


def _require_embedding_setup(model: Model) -> None:
    task_criteria.get_cosine_threshold(model.setup)
    # Among several outputs, the default is the one that is named like class scores.
    name, setup = model.properties["output"], model.setup
    if has_score_name(name) and not (setup.output or setup.response_path):
        raise InputError(
            f"--task embedding would read {name}, which is named like class scores. Select the embedding "
            "with --output, or with --response-path in a JSON response."
        )


def _create_mapping(labels: list[int]) -> LabelMapping:
    return LabelMapping("index", 0, np.array(labels, np.int64), None)
