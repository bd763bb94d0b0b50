"""A run's adversarial images with their correct labels, for retraining."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

import numpy as np

from fissure.engine.core.arrays import Floats
from fissure.engine.core.files import atomic_write
from fissure.engine.core.tasks import parse_label_set
from fissure.engine.results.result import Result


@dataclass(frozen=True)
class AdversarialDataset:
    """Each item is a float32 CHW image in [0, 1], and its label as an index in the model's output.

    For a multi-label model, the label is a multi-hot float32 vector of `label_count` values.
    """

    results: Sequence[Result] = field(repr=False)
    load_image: Callable[[Result], Floats] = field(repr=False)
    label_count: int = 0

    def __len__(self) -> int:
        return len(self.results)

    def __getitem__(self, index: int) -> tuple[Floats, Floats | int | None]:
        result = self.results[index]
        label = _encode_multi_hot(result, self.label_count) if self.label_count else result.label
        return np.ascontiguousarray(self.load_image(result)), label


def _encode_multi_hot(result: Result, label_count: int) -> Floats:
    return np.isin(np.arange(label_count), parse_label_set(result.label_set or "")).astype(np.float32)


def write_label_file(path: Path, results: Sequence[Result], label_count: int) -> None:
    """Write the labels of `adversarial/`. Its file names are sanitised, so no cell needs quoting."""
    rows: list[Sequence[object]] = [["image", *(range(label_count) or ["label"])]]
    for result in results:
        if result.file:
            labels = _encode_multi_hot(result, label_count).astype(int) if label_count else [result.label]
            rows.append([PurePosixPath(result.file).name, *labels])
    with atomic_write(path) as temporary_path:
        temporary_path.write_text("".join(",".join(map(str, row)) + "\n" for row in rows), encoding="utf-8")
