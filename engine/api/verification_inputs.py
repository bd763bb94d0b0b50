"""The inputs of `fissure verify`: a run's clean images, and the model under test."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np

from fissure.engine.core.arrays import Floats
from fissure.engine.core.errors import InputError, UnreadableImageError
from fissure.engine.core.tasks import CLASSIFICATION
from fissure.engine.data.images import ImageSource, open_images
from fissure.engine.data.pairs import restore_pairs
from fissure.engine.data.resize_config import ResizeConfig
from fissure.engine.data.splits import reopen_evaluation_images
from fissure.engine.job.fingerprint import Prober
from fissure.engine.model_setup import Setup
from fissure.engine.preflight.checks import run_preflight
from fissure.engine.preflight.inherited_setup import run_inheriting_preflight
from fissure.engine.preflight.result import LabelOptions, PreflightResult
from fissure.engine.preflight.sample import MAX_SAMPLE_SIZE
from fissure.engine.results import metrics
from fissure.engine.results.result import EVALUATED, Result
from fissure.engine.results.run import Run
from fissure.engine.scheduler.predictor import CleanInput, Predictor, load_reference_pixels
from fissure.engine.threat import norms
from fissure.engine.threat.criteria import (
    MultiLabelCriterion,
    Prediction,
    Reference,
    get_targets,
    restore_criterion,
)
from fissure.engine.threat.pipeline import CleanImage, InputPipeline
from fissure.engine.victim.onnx_file import load_onnx
from fissure.engine.victim.opening import ModelSource, is_onnx_source
from fissure.engine.victim.output_decoder import NO_PREDICTION, OutputDecoder
from fissure.engine.victim.remote.config import ClientConfig, is_python_source, is_url

_CLASS_INDEX_LIMIT = 2**31


class CleanImages:
    """The clean images, resized and quantised as in the run."""

    def __init__(self, run: Run, data: ImageSource | None) -> None:
        settings = run.summary["settings"]
        source = _get_recorded_source(run, "data") if data is None else data
        self._images = reopen_evaluation_images(source, run.summary["sources"].get("split"))
        if pair_rows := [(result.image, result.reference) for result in run.results if result.reference]:
            self._images = restore_pairs(self._images, pair_rows)
        self._indices = {name: index for index, name in enumerate(self._images.names)}
        geometry = settings["geometry"]
        channels, height, width = geometry["shape"]
        self.resize_config = ResizeConfig(
            (channels, height, width),
            geometry["resize"],
            geometry["crop_fraction"],
            geometry["interpolation"],
        )
        self._pipeline = InputPipeline(
            self.resize_config, settings["pixels"] == "uint8", bool(settings.get("perturb")),
            settings.get("jpeg_quality"), settings.get("norm") or norms.LINF,
        )  # fmt: skip
        evaluated_results = [result for result in run.results if result.status in EVALUATED]
        if missing_names := [
            result.image for result in evaluated_results if result.image not in self._indices
        ]:
            raise InputError(
                f"The data has no image {missing_names[0]}. Give the run's own images with --data."
            )

    def open_image(
        self, result: Result, resize_config: ResizeConfig | None = None
    ) -> tuple[CleanImage, CleanInput]:
        """The tested model's `resize_config` is applied to full-size files with the same channel count."""
        if result.image not in self._indices:
            raise UnreadableImageError(f"The data has no image {result.image}.")
        pipeline = self._pipeline
        if (
            pipeline.perturbs_source
            and resize_config
            and resize_config.shape[0] == self.resize_config.shape[0]
        ):
            pipeline = replace(pipeline, resize_config=resize_config)
        encoded_image = self._images.fetch(self._indices[result.image])
        clean_image, reference = (
            pipeline.load_image(encoded_image),
            load_reference_pixels(pipeline, encoded_image),
        )
        return clean_image, CleanInput(
            clean_image.compute_model_input(clean_image.pixels), reference, result.label_set
        )

    def hash_images(self, results: Sequence[Result]) -> str:
        names = (result.image for result in results if result.status in EVALUATED)
        indices = (self._indices[name] for name in names if name in self._indices)
        return metrics.hash_images(map(self._images.get_digest, indices))


class ModelUnderTest:
    """Wraps the model, and maps its predictions to the run's class indices."""

    def __init__(
        self, run: Run, clean_images: CleanImages, model: ModelSource | None, setup: Setup, device: str,
        trust_setup: bool, client_config: ClientConfig,
    ) -> None:  # fmt: skip
        settings, source = (
            run.summary["settings"],
            _get_recorded_source(run, "model") if model is None else model,
        )
        self.is_run_model = settings["model_sha256"] == (
            load_onnx(Path(str(source)))[1] if is_onnx_source(source) else None
        )
        if model is None and not self.is_run_model:
            raise InputError(f"{source} has changed since the run. To test it anyway, give it as --model.")
        evaluated_results = [result for result in run.results if result.status in EVALUATED]
        if not evaluated_results:
            raise InputError("No image of this run has a result, so there is nothing to verify.")
        sample = evaluated_results[
            :: -(-len(evaluated_results) // (4 if self.is_run_model else MAX_SAMPLE_SIZE // 4))
        ]
        images = open_images(np.stack([clean_images.open_image(result)[1].pixels for result in sample]))
        run_setup = Setup.from_values(run.summary["sources"]["setup"])
        criterion_settings = settings.get("criterion")
        if self.is_run_model:
            if setup != Setup():
                raise InputError("The run's own model uses the run's stored setup. Omit the model flags.")
            run_setup = replace(run_setup, class_names=run.class_names or None, task=_get_task(run))
            self.preflight = run_preflight(
                source, images, run_setup, LabelOptions(), device, client_config=client_config
            )
            if run.summary["randomised"]:
                self.preflight = self.preflight.mark_randomised()
            output = settings["output"]
            decoder = OutputDecoder(output["kind"], output["classes"], output["threshold"], output["is_list"])
            criterion = criterion_settings and restore_criterion(criterion_settings, output["classes"] or 0)
        else:
            setup, labels = _configure_other_model(run, sample, source, setup)
            self.preflight = run_inheriting_preflight(
                lambda flags: run_preflight(
                    source, images, flags, labels, device, trust_setup, client_config, check_predictions=True
                ),
                setup, run_setup, clean_images.resize_config.shape,
            )  # fmt: skip
            _require_same_outputs(run, self.preflight)
            decoder, criterion = self.preflight.decoder, self.preflight.criterion
            if criterion_settings and isinstance(criterion, MultiLabelCriterion):
                criterion = replace(criterion, targets=get_targets(criterion_settings))
        label_mapping = self.preflight.label_mapping
        self._offset = label_mapping.offset if label_mapping else 0
        self._predictor = Predictor(self.preflight.victim, decoder, criterion, self.preflight.repeat_count)

    def create_prober(self) -> Prober:
        preflight = self.preflight
        return Prober(
            preflight.victim, self._predictor.decoder, bool(preflight.repeat_count), preflight.model.tolerance
        )

    def predict_clean(self, clean_input: CleanInput) -> tuple[Prediction, Reference | None]:
        reference_pixels = (
            None if clean_input.reference_pixels is None else self._resize_image(clean_input.reference_pixels)
        )
        clean_input = CleanInput(
            self._resize_image(clean_input.pixels), reference_pixels, clean_input.label_set
        )
        (prediction,), (reference,) = self._predictor.predict_clean([clean_input], "recheck", unbatched=True)
        return self._remove_offset(prediction), reference

    def predict(self, image: Floats, reference: Reference | None) -> Prediction:
        (prediction,) = self._predictor.predict(self._resize_image(image)[None], [reference], "recheck", True)
        return self._remove_offset(prediction)

    def _resize_image(self, image: Floats) -> Floats:
        if image.shape == self.preflight.model.shape:
            return image
        return open_images(image[None]).load(0, self.preflight.resize_config)

    def _remove_offset(self, prediction: Prediction) -> Prediction:
        """Subtract the label offset. A background class wraps to a large index, not to NO_PREDICTION."""
        if prediction.class_index == NO_PREDICTION:
            return prediction
        return prediction._replace(class_index=(prediction.class_index - self._offset) % _CLASS_INDEX_LIMIT)


def _get_task(run: Run) -> str:
    return run.summary.get("task", CLASSIFICATION)


def _configure_other_model(
    run: Run, sample: Sequence[Result], source: ModelSource, setup: Setup
) -> tuple[Setup, LabelOptions]:
    """Return the `Setup` for a model other than the run's, and the labels of `sample` for its preflight."""
    if _get_task(run) != CLASSIFICATION:
        return replace(setup, task=setup.task or _get_task(run)), LabelOptions()
    is_open_set, may_return_names = bool(run.summary["open_classes"]), not is_onnx_source(source)
    classes = [run.get_class_name(result.label) if is_open_set else result.label for result in sample]
    if may_return_names and not setup.class_names:
        setup = replace(setup, class_names=run.class_names or None)
    return setup, LabelOptions(np.array(classes), None if is_open_set or may_return_names else "index")


def _require_same_outputs(run: Run, preflight: PreflightResult) -> None:
    """Raise InputError unless the predictions of `preflight`'s model are comparable with the run's."""
    model, criterion, settings = preflight.model, preflight.criterion, run.summary["settings"]
    if (task := model.setup.task or CLASSIFICATION) != _get_task(run):
        raise InputError(f"The run has --task {_get_task(run)}, but {model.name} has --task {task}.")
    if run.summary["open_classes"] and not (model.open_set or run.class_names):
        raise InputError("The run's classes are names from an open set, so the model must return names.")
    if isinstance(criterion, MultiLabelCriterion):
        names = model.setup.class_names
        has_other_names = names and run.class_names and names != run.class_names
        if criterion.width != settings["output"]["classes"] or has_other_names:
            raise InputError(f"{model.name} does not have the run's labels, in the run's order.")
        run_criterion = settings.get("criterion")
        assert run_criterion
        default_threshold = 0.5 if run_criterion["units"] == "probability" else 0
        if criterion.uses_default_threshold and set(run_criterion["thresholds"]) != {default_threshold}:
            raise InputError(f"The run has its own thresholds. Give those of {model.name} with --threshold.")
    if cause := preflight.report.refusal or next(iter(preflight.report.doubts), None):
        raise InputError(cause)


def _get_recorded_source(run: Run, source_kind: Literal["model", "data"]) -> str:
    path: str | None = run.summary["sources"][source_kind]
    if path is None:
        raise InputError(
            f"The run's {source_kind} was not a file. Pass it to `verify` in Python, or give --{source_kind}."
        )
    if is_url(path):  # the run is untrusted: its URL would receive the images and the token
        raise InputError(
            f"The run's {source_kind} is a server. To query it, give its URL as --{source_kind}: {path}"
        )
    if is_python_source(path):  # an untrusted run must not select code to execute
        raise InputError(
            f"The run's {source_kind} is Python code. To execute it, give it as --{source_kind}: {path}"
        )
    if not Path(path).exists():
        raise InputError(
            f"The run's {source_kind} is no longer at {path}. Give its path with --{source_kind}."
        )
    return path
