"""Candidate mappings from the dataset's labels to the model's class indices."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from fissure.engine.core.arrays import Integers
from fissure.engine.core.errors import InputError
from fissure.engine.data.labels import Labels
from fissure.engine.data.text import format_first_items


@dataclass(frozen=True, eq=False)
class LabelMapping:
    interpretation: str
    offset: int
    labels: Integers
    """The model's class index for each image."""
    targets: Integers | None
    class_names: dict[str, str] = field(default_factory=dict)
    """The data's own name of each class, such as its directory. The keys are indices, as in JSON."""

    @property
    def flags(self) -> str:
        return f"--label-reading {self.interpretation} --label-offset {self.offset}"


def list_label_mappings(
    labels: Labels, class_count: int | None, name_count: int, interpretation: str | None, offset: int | None
) -> list[LabelMapping]:
    """List the mappings that `interpretation` and `offset` allow. The first is the default.

    `name_count` is the number of class names. Named labels get an offset only to skip a background class.
    """
    if interpretation is not None and interpretation not in labels.interpretations:
        raise InputError(
            f"--label-reading is {interpretation!r}. These labels allow: {', '.join(labels.interpretations)}."
        )
    mappings = []
    for name in [interpretation] if interpretation else labels.interpretations:
        targets = labels.target_interpretations.get(name, labels.targets)
        class_names = labels.class_names.get(name, {})
        # 1,001 classes are ImageNet's with a background class at index 0.
        default_offsets: tuple[int, ...] = (1, 0, -1) if class_count == 1001 else (0, 1, -1)
        if name == "name":
            default_offsets = (1, 0) if class_count == name_count + 1 else (0,)
        for candidate_offset in default_offsets if offset is None else [offset]:
            mapping = LabelMapping(
                name,
                candidate_offset,
                labels.interpretations[name] + candidate_offset,
                None if targets is None else targets + candidate_offset,
                {str(index + candidate_offset): text for index, text in sorted(class_names.items())},
            )
            # Offset 0 is always kept, so that one invalid label is reported and does not shift the rest.
            if candidate_offset in (0, offset) or not is_out_of_range(mapping.labels, class_count).any():
                mappings.append(mapping)
    return sorted(mappings, key=lambda mapping: bool(is_out_of_range(mapping.labels, class_count).any()))


def is_out_of_range(indices: Integers, class_count: int | None) -> np.ndarray:
    return (indices < 0) | (indices >= (class_count or 2**24))


def require_in_range(
    indices: Integers, class_count: int | None, image_names: Sequence[str], index_kind: str
) -> None:
    if len(invalid_rows := np.flatnonzero(is_out_of_range(indices, class_count))):
        examples = format_first_items([f"{image_names[row]} ({indices[row]})" for row in invalid_rows[:100]])
        valid_range = f"0 to {class_count - 1}" if class_count else "0 and up"
        raise InputError(
            f"The model's classes are {valid_range}, but {len(invalid_rows)} {index_kind} are out of range: "
            f"{examples}. Correct them, or shift them all with --label-offset."
        )
