"""Full-precision predictions on the host, for the clean pass and for verification."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fissure.engine.core.arrays import Floats, Integers
from fissure.engine.data.dataset import EncodedImage
from fissure.engine.threat.criteria import Criterion, Prediction, Reference
from fissure.engine.threat.pipeline import InputPipeline
from fissure.engine.victim.model_outputs import ModelOutputs
from fissure.engine.victim.output_decoder import NO_PREDICTION, OutputDecoder
from fissure.engine.victim.victim import Victim

_INVALID = Prediction(NO_PREDICTION, None)


class CleanInput(NamedTuple):
    pixels: Floats
    """The model's input for the clean image."""
    reference_pixels: Floats | None = None
    """The model's input for the other image of a pair. None if the image is its own reference."""
    label_set: str | None = None


@dataclass(frozen=True)
class Predictor:
    victim: Victim
    decoder: OutputDecoder
    criterion: Criterion | None
    """None for a classifier."""
    repeat_count: int = 0
    """If above 0, the predicted class is the majority vote over this many model calls."""

    def predict(
        self, images: Floats, references: Sequence[Reference | None], purpose: str, unbatched: bool = False
    ) -> list[Prediction]:
        """`references` are from `predict_clean`, one per image."""
        outputs = [
            self.victim.predict(images, purpose, unbatched=unbatched) for _ in range(self.repeat_count or 1)
        ]
        if self.criterion:
            return list(map(self._apply_criterion, outputs[0].raw, references, strict=True))
        votes = [self.decoder.predict(output) for output in outputs]
        classes = votes[0]
        if self.repeat_count:
            classes = np.array(
                [
                    NO_PREDICTION if NO_PREDICTION in row else max(row, key=row.count)
                    for row in np.transpose(votes).tolist()
                ]
            )
        return self.describe_classes(outputs[0], classes)

    def describe_classes(self, outputs: ModelOutputs, classes: Integers) -> list[Prediction]:
        confidences = self.decoder.get_confidence(outputs, classes)
        return list(map(Prediction, classes.tolist(), confidences, strict=True))

    def predict_clean(
        self, inputs: Sequence[CleanInput], purpose: str, unbatched: bool = False
    ) -> tuple[list[Prediction], Sequence[Reference | None]]:
        """Return the predictions and the references. A classifier or an invalid output has no reference."""
        images, criterion = np.stack([clean.pixels for clean in inputs]), self.criterion
        if criterion is None:
            return self.predict(images, [None] * len(images), purpose, unbatched), [None] * len(images)
        # An unbatched reference is the same in every stage and in `verify`.
        outputs = self.victim.predict(images, purpose, unbatched=unbatched or criterion.uses_reference_output)
        references = []
        for output, (_, reference_pixels, label_set) in zip(outputs.raw, inputs, strict=True):
            if reference_pixels is not None:
                (output,) = self.victim.predict(reference_pixels[None], purpose, unbatched=True).raw
            is_valid = criterion.is_valid_output(output)
            references.append(criterion.create_reference(output, label_set) if is_valid else None)
        return list(map(self._apply_criterion, outputs.raw, references, strict=True)), references

    def _apply_criterion(self, output: Floats, reference: Reference | None) -> Prediction:
        assert self.criterion
        is_valid = self.criterion.is_valid_output(output)
        return self.criterion.predict(output, reference) if reference and is_valid else _INVALID


def load_reference_pixels(pipeline: InputPipeline, image: EncodedImage) -> Floats | None:
    """Return the model's input for the image that `--pairs` compares `image` with, or None."""
    if image.reference is None:
        return None
    reference = pipeline.load_image(image.reference[1])
    return reference.compute_model_input(reference.pixels)
