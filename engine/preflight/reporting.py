"""The preflight's report and its messages."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fissure.engine.core.arrays import Integers
from fissure.engine.core.preprocessing import Preprocessing
from fissure.engine.data.labels import Labels
from fissure.engine.data.resize_config import ResizeConfig
from fissure.engine.preflight.behaviour import VERIFICATION_REPEAT_COUNT, Behaviour
from fissure.engine.preflight.calibration import CorrectMask, InputVariant, PredictionCache, list_presets
from fissure.engine.preflight.label_mapping import LabelMapping
from fissure.engine.preflight.tie_breaking import MIN_LOSS_IMAGE_COUNT
from fissure.engine.victim.model import Model
from fissure.engine.victim.output_decoder import OutputDecoder

RANDOMISED_NOTE = (
    f"The model is randomised. Each success is verified with {VERIFICATION_REPEAT_COUNT} more queries, "
    "which are counted."
)


@dataclass
class PreflightReport:
    facts: dict[str, str] = field(default_factory=dict)
    ranking: list[dict[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    """Any entry makes the run inconclusive."""
    weakness: str | None = None
    """A limitation of the scores that makes `held` results inconclusive without a label-only search."""
    refusal: str | None = None
    """The error message that prevents the attack from starting."""

    def describe_model(
        self, model: Model, decoder: OutputDecoder, behaviour: Behaviour, resize_config: ResizeConfig
    ) -> None:
        output_text = f"{model.properties['output']}: {decoder.kind}" + (
            f" of {decoder.classes} classes" if decoder.classes else ""
        )
        if not model.setup.is_classifier:
            output_text = f"{model.properties['output']}: {decoder.classes} values"
        output_text += ", as a top-k list" * decoder.is_list
        if behaviour.victim.reads_logits and model.final_activation != "LogSoftmax":
            output_text += " (the search reads the pre-activation logits, which do not saturate)"
        self.facts |= {
            "output": output_text,
            "preprocessing": f"{model.preprocessing.flags} (from {model.preprocessing_source})"
            if model.preprocessing
            else "not configured",
            "resizing": _describe_resizing(model, resize_config),
            "batches": behaviour.batching,
            "device": behaviour.victim.device.describe(),
        }
        if model.is_size_inferred:
            self.notes.append(
                "The model's input size is dynamic, so the images' size is used. --size overrides it."
            )
        if decoder.classes == 1001 and model.setup.is_classifier:
            self.notes.append(
                "One of the 1,001 classes is a background class. Predicting it is a misclassification."
            )
        if behaviour.randomised:
            self.notes.append(RANDOMISED_NOTE)

    def describe_scores(self, score_limitation: str | None, is_flat: bool) -> None:
        if score_limitation:
            self.weakness = (
                f"The model {score_limitation}, which gives a score-based search too little signal."
            )
        elif is_flat:
            self.weakness = "A perturbation of 8/255 changes the scores no more than a repeated query does."

    def describe_labels(
        self,
        labels: Labels,
        label_mapping: LabelMapping,
        cache: PredictionCache,
        preprocessing: Preprocessing,
    ) -> None:
        _, first_rows = np.unique(label_mapping.labels[:1000], return_index=True)
        example_rows = first_rows[np.linspace(0, len(first_rows) - 1, min(len(first_rows), 3)).astype(int)]
        mapping_text = ", ".join(
            f"'{labels.texts[row]}' is class {label_mapping.labels[row]}" for row in example_rows
        )
        self.facts["labels"] = f"{labels.source}, {label_mapping.flags} ({mapping_text})"
        self.facts["sample accuracy"] = _format_accuracy(
            cache.get_correct_mask(InputVariant(preprocessing), label_mapping)
        )
        self.ranking = [
            {"flags": candidate.flags, "correct": correct_count, "images": sample_size}
            for candidate, correct_count, sample_size in cache.rank_presets(preprocessing)
        ]


def describe_missing_preprocessing(model: Model) -> str:
    preset_names = ", ".join(preprocessing.name for preprocessing in list_presets(model))
    return (
        "The model's preprocessing is not configured, and cannot be inferred without labels. "
        f"Pass --labels, or --mean and --std, or --preprocess with one of: {preset_names}."
    )


def describe_missing_task_preprocessing(model: Model) -> str:
    preset_names = ", ".join(preprocessing.name for preprocessing in list_presets(model))
    return (
        f"The model's preprocessing is not configured, and --task {model.setup.task} does not infer it. "
        f"Pass --mean and --std, or --preprocess with one of: {preset_names}."
    )


def describe_ambiguous_preprocessing(cache: PredictionCache, tied_presets: list[Preprocessing]) -> str:
    if cache.has_diverse_labels:
        table_text = "".join(
            f"\n  {_format_accuracy(cache.get_correct_mask(InputVariant(preset))):>18}  {preset.flags}"
            for preset in sorted(tied_presets, key=lambda preset: preset.name)
        )
        cause = f"These tie on your images, and are listed by name:{table_text}\n"
    else:
        cause = "The labels have too few classes, or too many images of one, to compare presets. "
    return (
        f"The model's preprocessing is not configured, and no preset is significantly best. {cause}"
        "Pass the --preprocess that the model was trained with, or --mean and --std."
    )


def format_unconfirmed_preprocessing(
    preprocessing: Preprocessing, alternatives: list[Preprocessing], were_losses_compared: bool,
    is_classifier: bool,
) -> str:  # fmt: skip
    if not is_classifier:
        cause = "only a classifier's is tested by accuracy"
    elif were_losses_compared:
        cause = f"these images do not rule out {', '.join(sorted(preset.name for preset in alternatives))}"
    else:
        cause = f"that needs {MIN_LOSS_IMAGE_COUNT} or more labelled images of several classes"
    return (
        f"The preprocessing ({preprocessing.flags}) could not be confirmed: {cause}. "
        "The result depends on it, so check it against the training code."
    )


def format_better_preprocessing(
    preprocessing: Preprocessing, better_preset: Preprocessing, reason: str
) -> str:
    return (
        f"The set-up looks wrong. Compared with {preprocessing.flags}, "
        f"{_format_replacement_flags(preprocessing, better_preset)} gives the model {reason}. Pass the "
        "preprocessing that it was trained with, or --trust-setup if this is how it is deployed."
    )


def format_no_response(predictions: Integers, problem: str) -> str:
    """`predictions` are for the sample, and `problem` is a predicate that follows "The model"."""
    if len(predictions) > 1 and len(set(predictions)) == 1:
        problem = f"predicts class {predictions[0]} for all {len(predictions)} sampled images, and {problem}"
    return (
        f"The model {problem}, so a failed attack is inconclusive. Check the preprocessing (a model for "
        "0..255 needs --preprocess byte) and the images' range, or pass --trust-setup if both are correct."
    )


def format_unknown_size(model: Model) -> str:
    _, height, width = model.shape
    return (
        "The model takes images of any size, and the result depends on it. Pass the size that you deploy "
        f"as --size H,W. To use the size of your images, pass --size {height},{width}."
    )


def _format_replacement_flags(preprocessing: Preprocessing, better_preprocessing: Preprocessing) -> str:
    """Return the flags for `better_preprocessing`, with --channels if it must override a BGR order."""
    overrides_bgr = (
        preprocessing.bgr and not better_preprocessing.bgr and "--channels" not in better_preprocessing.flags
    )
    return better_preprocessing.flags + " --channels rgb" * overrides_bgr


def describe_ambiguous_label_mapping(
    cache: PredictionCache,
    preprocessing: Preprocessing,
    default_mapping: LabelMapping,
    runner_up: LabelMapping,
) -> str:
    default_accuracy, runner_up_accuracy = (
        _format_accuracy(cache.get_correct_mask(InputVariant(preprocessing), candidate))
        for candidate in (default_mapping, runner_up)
    )
    return (
        f"The accuracy is {default_accuracy} with {default_mapping.flags}, and {runner_up_accuracy} with "
        f"{runner_up.flags}. "
        "The difference is not significant: pass the correct --label-reading and --label-offset."
    )


def describe_wrong_setup(
    cache: PredictionCache, preprocessing: Preprocessing, better_variant: InputVariant
) -> str:
    current_accuracy, better_accuracy = (
        _format_accuracy(cache.get_correct_mask(variant))
        for variant in (InputVariant(preprocessing), better_variant)
    )
    if better_variant.distortion:
        hint = f"when the pixels are {better_variant.distortion}. Pass images in the model's training format"
    else:
        hint = f"with {_format_replacement_flags(preprocessing, better_variant.preprocessing)}. Use that"
    return (
        f"The set-up looks wrong. With {preprocessing.flags} the accuracy is {current_accuracy}, but "
        f"{better_accuracy} {hint}, or pass --trust-setup if this is how the model is deployed."
    )


def _describe_resizing(model: Model, resize_config: ResizeConfig) -> str:
    method = "stretched" if resize_config.resize == "stretch" else "scaled and centre-cropped"
    text = f"other sizes are {method} to {model.shape[1]}x{model.shape[2]}, {resize_config.interpolation}"
    side_text = "each side" if resize_config.resize == "stretch" else "the shorter side"
    if resize_config.crop_fraction < 1:
        return f"{text}, keeping {resize_config.crop_fraction:.1%} of {side_text}"
    if resize_config.crop_fraction > 1:
        return f"{text}, padded with black to {resize_config.crop_fraction:.1%} of {side_text}"
    return text if model.setup.resize or model.setup.crop_fraction else f"{text}, by default"


def _format_accuracy(correct_mask: CorrectMask) -> str:
    return _format_fraction(int(correct_mask.sum()), len(correct_mask))


def _format_fraction(correct_count: int, total_count: int) -> str:
    return f"{correct_count / total_count:.0%} ({correct_count} of {total_count})"
