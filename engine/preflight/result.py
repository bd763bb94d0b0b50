"""The inputs and the immutable result of the preflight."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from numpy.typing import ArrayLike

from fissure.engine.core.arrays import Floats, Integers
from fissure.engine.core.preprocessing import Preprocessing
from fissure.engine.data.resize_config import ResizeConfig
from fissure.engine.device.cpu import Device
from fissure.engine.preflight.behaviour import VERIFICATION_REPEAT_COUNT, Behaviour
from fissure.engine.preflight.label_mapping import LabelMapping
from fissure.engine.preflight.reporting import RANDOMISED_NOTE, PreflightReport
from fissure.engine.results.task_text import format_criterion
from fissure.engine.threat.criteria import Criterion
from fissure.engine.victim.model import Model
from fissure.engine.victim.output_decoder import OutputDecoder
from fissure.engine.victim.victim import QueryCounter, Victim

type LabelSource = str | Path | ArrayLike | None


@dataclass(frozen=True)
class LabelOptions:
    source: LabelSource = None
    reading: str | None = None
    offset: int | None = None
    column: str | None = None


@dataclass(frozen=True)
class PreflightResult:
    model: Model
    preprocessing: Preprocessing
    resize_config: ResizeConfig
    behaviour: Behaviour
    decoder: OutputDecoder
    """Decodes the model's raw output."""
    search_decoder: OutputDecoder
    """Decodes the scores that the search minimises."""
    has_scores: bool
    label_mapping: LabelMapping | None
    report: PreflightReport
    decoded_images: Mapping[int, Floats]
    """The sample by image index, so that a small run does not decode its images twice."""
    criterion: Criterion | None = None
    """None for a classifier. With a criterion, `labels` are MATCH or MISMATCH."""
    label_sets: Sequence[str] | None = None
    """Each image's true labels, for a multi-label model."""

    @property
    def victim(self) -> Victim:
        return self.behaviour.victim

    @property
    def device(self) -> Device:
        return self.victim.device

    @property
    def query_counter(self) -> QueryCounter:
        return self.victim.query_counter

    @property
    def labels(self) -> Integers | None:
        return self.label_mapping.labels if self.label_mapping else None

    @property
    def repeat_count(self) -> int:
        return VERIFICATION_REPEAT_COUNT if self.behaviour.randomised else 0

    def describe_criterion(self) -> Self:
        """Return a copy whose `report.facts` describe `criterion`."""
        assert self.criterion
        names = self.model.setup.class_names
        text = format_criterion(
            self.criterion.get_settings(), lambda index: names[index] if names else f"label {index}"
        )
        facts = self.report.facts | {"task": f"{self.criterion.task}: {text}"}
        return replace(self, report=replace(self.report, facts=facts))

    def add_note(self, note: str) -> Self:
        """Return a copy with `note` appended to `report.notes`."""
        return replace(self, report=replace(self.report, notes=[*self.report.notes, note]))

    def mark_randomised(self) -> Self:
        """Return a copy with `behaviour.randomised` set, for noise that an earlier preflight detected."""
        if self.behaviour.randomised:
            return self
        return replace(self.add_note(RANDOMISED_NOTE), behaviour=replace(self.behaviour, randomised=True))
