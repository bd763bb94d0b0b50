"""The `Run` type, and its serialisation to summary.json and results.csv."""

import csv
import io
import json
import re
import typing
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from fissure.engine.core.arrays import Floats
from fissure.engine.core.errors import InputError, UnreadableImageError, get_first_line
from fissure.engine.core.files import atomic_write
from fissure.engine.core.tasks import DECISION_NAMES, EMBEDDING, MATCH, MULTILABEL, parse_label_set
from fissure.engine.data import image_codec
from fissure.engine.data.text import read_text
from fissure.engine.results import run_display
from fissure.engine.results.adversarial_dataset import AdversarialDataset, write_label_file
from fissure.engine.results.migrations import get_stored_fields, migrate_result
from fissure.engine.results.result import FOOLED, STATUSES, TASK_FIELDS, Result
from fissure.engine.results.summary import Metrics, Summary
from fissure.engine.results.task_text import format_label_names

FORMAT = 2
SUMMARY_FILE, RESULTS_FILE, CLASSES_FILE, REPORT_FILE = (
    "summary.json",
    "results.csv",
    "classes.json",
    "report.html",
)
MARKDOWN_FILE, ADVERSARIAL_LABELS_FILE = "summary.md", "adversarial-labels.csv"
PUBLISHED_FILES = (SUMMARY_FILE, RESULTS_FILE, REPORT_FILE, MARKDOWN_FILE, ADVERSARIAL_LABELS_FILE)
"""The files that are derived from the store."""
ADVERSARIAL, GALLERY = "adversarial", "gallery"
IMAGE_FINGERPRINT_FILE, CANDIDATE_FINGERPRINT_FILE = "fingerprint-images.npz", "fingerprint-candidates.npz"

# Spreadsheets treat matching cells as formulas. Leading quotes match too, so escaping is reversible.
_FORMULA_PATTERN = re.compile(r"'*[=+\-@\t\r]")
_SYNSET_PATTERN = re.compile(r"^n\d{8} ([^,]+).*")  # an ImageNet name: synset id, name, synonyms
_FIELD_TYPES = {
    name: (typing.get_args(value_type) or [value_type])[0]
    for name, value_type in Result.__annotations__.items()
}
_REQUIRED_KEYS = (
    *sorted(Metrics.__required_keys__),
    "settings",
    "sources",
    "labelled",
    "randomised",
    "gate",
    "model",
    "images_sha256",
    "open_classes",
)


@dataclass(frozen=True)
class Run:
    summary: Summary
    """The content of summary.json."""
    results: list[Result]
    """The rows of results.csv."""
    directory: Path | None
    class_names: tuple[str, ...] = field(default=(), repr=False)
    parts: tuple[Run, ...] = field(default=(), repr=False)
    """For an eps series, one run per eps in ascending order. The other fields describe the largest eps."""
    encoded_images: Mapping[str, bytes] = field(default_factory=dict, compare=False)
    """The adversarial images by `Result.image`, if there is no directory."""

    def __repr__(self) -> str:
        return run_display.format_repr(self.summary)

    def _repr_html_(self) -> str:
        examples = []
        for result in [result for result in self.results if result.status == FOOLED][
            : run_display.MAX_EXAMPLE_COUNT
        ]:
            with suppress(UnreadableImageError):  # `verify` reports unreadable files
                caption = (
                    f"{self.describe_prediction(result.label, result.clean_prediction_set)} → "
                    f"{self.describe_prediction(result.prediction, result.prediction_set)}"
                )
                examples.append((self._load_image(result), caption))
        return run_display.render_html(self.summary, examples)

    def load_adversarial_images(self) -> dict[str, Floats]:
        """Each success by `Result.image`, as float32 CHW in [0, 1]. The run needs no directory."""
        return {result.image: self._load_image(result) for result in self.results if result.status == FOOLED}

    def get_adversarial_dataset(self) -> AdversarialDataset:
        """The successes as (image, label) pairs, read on demand. torch's `DataLoader` accepts it."""
        if self.summary.get("task") == EMBEDDING:
            raise InputError("The images of --task embedding have no labels. Use load_adversarial_images.")
        successes = [result for result in self.results if result.status == FOOLED]
        return AdversarialDataset(successes, self._load_image, _count_labels(self.summary))

    def read_adversarial_file(self, result: Result) -> bytes:
        """Return the content of the file of the success `result`."""
        if not self.directory:
            return self.encoded_images[result.image]
        path = (self.directory / (result.file or "")).resolve()
        if not (path.is_relative_to(self.directory.resolve()) and path.is_file()):  # the run is untrusted
            raise InputError(f"{self.directory} has no file {result.file}. Rerun its command to restore it.")
        return path.read_bytes()

    def _load_image(self, result: Result) -> Floats:
        if self.directory:
            return image_codec.read_image(self.directory, result.file, None)
        content = self.encoded_images[result.image]
        if self.summary["settings"]["pixels"] == "uint8":
            return image_codec.decode_image(content, None)
        return np.asarray(np.load(io.BytesIO(content)))

    def get_class_name(self, index: int | None) -> str:
        return self._find_class_name(index) or f"class {index}"

    def get_label_name(self, index: int) -> str:
        """The name of one output of a multi-label model."""
        has_name = 0 <= index < len(self.class_names)
        return _SYNSET_PATTERN.sub(r"\1", self.class_names[index]) if has_name else f"label {index}"

    def describe_prediction(self, index: int | None, label_set: str | None) -> str:
        """The names in `label_set` for a multi-label model, and otherwise the name of class `index`."""
        return format_label_names(label_set, self.get_label_name) or self.get_class_name(index)

    def _find_class_name(self, index: int | None, label_set: str | None = None) -> str | None:
        if criterion := self.summary["settings"].get("criterion"):
            decision = None if index is None else DECISION_NAMES[criterion["task"]][index == MATCH]
            return format_label_names(label_set, self.get_label_name) or decision
        names, class_count = self.class_names, self.summary["settings"]["output"]["classes"]
        if names and class_count == len(names) + 1:
            names = ("background", *names)
        if index is None or not 0 <= index < len(names):
            key = str(index)
            return self.summary["open_classes"].get(key) or self.summary.get("label_names", {}).get(key)
        return _SYNSET_PATTERN.sub(r"\1", names[index])

    def write_files(self) -> None:
        assert self.directory
        if not self.parts:
            with (
                atomic_write(self.directory / RESULTS_FILE) as temporary_path,
                temporary_path.open("w", encoding="utf-8", newline="") as file,
            ):
                writer = csv.writer(file)
                has_min_eps = "eps_curve" in self.summary
                fields = _get_csv_fields(self.summary, FORMAT)
                writer.writerow([*fields, "row", "label_name", "prediction_name", *["min_eps"] * has_min_eps])
                for row_number, result in enumerate(self.results, 1):
                    values = [getattr(result, name) for name in fields]
                    names = (
                        self._find_class_name(result.label, result.label_set),
                        self._find_class_name(result.prediction, result.prediction_set),
                    )
                    writer.writerow(
                        map(_escape_cell, (*values, row_number, *names, *[result.linf] * has_min_eps))
                    )
            if self.summary.get("task") != EMBEDDING:
                label_count = _count_labels(self.summary)
                write_label_file(self.directory / ADVERSARIAL_LABELS_FILE, self.results, label_count)
            if self.class_names:
                _write_json(self.directory / CLASSES_FILE, self.class_names)
        _write_json(self.directory / SUMMARY_FILE, self.summary)


def delete_published_files(directory: Path) -> None:
    for name in PUBLISHED_FILES:
        (directory / name).unlink(missing_ok=True)


def _count_labels(summary: Summary) -> int:
    """Return 0 unless the model is multi-label."""
    return (summary["settings"]["output"]["classes"] or 0) if summary.get("task") == MULTILABEL else 0


def _get_csv_fields(summary: Summary, version: int) -> list[str]:
    has_criterion = summary["settings"].get("criterion")
    return [name for name in get_stored_fields(version) if has_criterion or name not in TASK_FIELDS]


def _write_json(path: Path, content: object) -> None:
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def _escape_cell(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and _FORMULA_PATTERN.match(value) else value


def _parse_cell(value_type: type, cell: str) -> Any:
    if value_type is str and cell.startswith("'") and _FORMULA_PATTERN.match(cell):
        return cell[1:]
    if value_type is float:  # float values are below 1,000, so a comma is a decimal separator
        cell = cell.replace(",", ".")
    return value_type(cell) if cell else None


def create_series_run(summary: Summary, eps_runs: list[Run], directory: Path | None) -> Run:
    largest_eps_run = eps_runs[-1]
    results = [
        result._replace(file=f"{largest_eps_run.directory.name}/{result.file}")
        if result.file and largest_eps_run.directory
        else result
        for result in largest_eps_run.results
    ]
    return Run(
        summary,
        results,
        directory,
        largest_eps_run.class_names,
        tuple(eps_runs),
        largest_eps_run.encoded_images,
    )


class _UnsupportedFormatError(InputError):
    pass


def load_run(source: Run | str | Path) -> Run:
    """Load the `Run` that `evaluate` wrote to the directory `source`."""
    if isinstance(source, Run):
        return source
    directory = Path(source)
    if not (directory / SUMMARY_FILE).is_file():
        hint = (
            "If the run was killed, rerun its command to resume it."
            if directory.is_dir()
            else "Pass a run directory."
        )
        raise InputError(f"{directory} contains no {SUMMARY_FILE}. {hint}")
    try:
        return _load_directory(directory)
    except _UnsupportedFormatError:
        raise
    except (OSError, ValueError, TypeError, LookupError, RecursionError, csv.Error) as error:
        raise InputError(
            f"The run in {directory} is corrupt: {get_first_line(error)}. "
            "Rerun its command to rewrite the files."
        ) from error


def _load_directory(directory: Path) -> Run:
    summary: Summary = json.loads(read_text(directory / SUMMARY_FILE))
    if summary["format"] > FORMAT:
        raise _UnsupportedFormatError(
            f"The run in {directory} has format {summary['format']}. Open it with a newer fissure."
        )
    if missing_keys := [key for key in _REQUIRED_KEYS if key not in summary]:
        raise ValueError(f"{SUMMARY_FILE} has no key {missing_keys[0]}")
    if "by_eps" in summary:
        names = [row["folder"] for row in summary["by_eps"]]
        if not all(re.fullmatch(r"eps-[\w.-]+", name) for name in names):
            raise ValueError(f"{SUMMARY_FILE} refers to a path outside the run directory")
        eps_runs, budget = [_load_directory(directory / name) for name in names], summary["total_budget"]
        for name, eps_run in zip(names, eps_runs, strict=True):
            if (eps_budget := eps_run.summary["total_budget"]) != budget:
                raise ValueError(f"{name} has a budget of {eps_budget}, and the series has {budget}")
        return create_series_run(summary, eps_runs, directory)
    try:
        results = _read_results(directory / RESULTS_FILE, summary)
    except ValueError as error:
        raise ValueError(f"in {RESULTS_FILE}, {error}") from error
    names = json.loads(read_text(directory / CLASSES_FILE)) if (directory / CLASSES_FILE).exists() else []
    return Run(summary, results, directory, tuple(map(str, names)))


def _read_results(path: Path, summary: Summary) -> list[Result]:
    """Parse results.csv. A spreadsheet may have sorted it, added columns or changed its separator."""
    row_count, version = summary["images"], summary["format"]
    label_count = _count_labels(summary)
    if path.stat().st_size > 2**20 + (8192 + 256 * label_count) * row_count:
        raise ValueError(f"the file size exceeds the limit for {row_count} rows")
    with path.open(encoding="utf-8-sig", newline="") as file:
        header_line = next((line for line in file if "clean_prediction" in line.lower()), "")
        separator = max(",;\t|", key=header_line.count)
        has_spaces = f"{separator} " in header_line
        header = [name.strip('" \r\n').lower() for name in header_line.split(separator)]
        lines = [
            line
            for line in csv.reader(file, delimiter=separator, skipinitialspace=has_spaces)
            if "".join(line).strip()
        ]
    fields = _get_csv_fields(summary, version)
    columns = (*fields, "row")
    if missing_names := [name for name in columns if name not in header]:
        raise ValueError(f"the header has no column {missing_names[0]}")
    column_indices = [header.index(name) for name in columns]
    if any(len(line) != len(header) for line in lines):
        raise ValueError(f"a row does not have the {len(header)} cells of the header")
    rows = sorted(([line[index] for index in column_indices] for line in lines), key=lambda row: int(row[-1]))
    if [int(row[-1]) for row in rows] != list(range(1, row_count + 1)):
        raise ValueError(f"the {len(rows)} row numbers are not 1 to {row_count}")
    results = [
        migrate_result(
            {name: _parse_cell(_FIELD_TYPES[name], row[i]) for i, name in enumerate(fields)}, version
        )
        for row in rows
    ]
    if unknown_statuses := {result.status for result in results} - set(STATUSES):
        raise ValueError(f"the status {unknown_statuses.pop()!r} is unknown")
    label_sets = {text for r in results for text in (r.label_set, r.clean_prediction_set, r.prediction_set)}
    for label_set in filter(None, label_sets):
        if not all(0 <= index < label_count for index in parse_label_set(label_set)):
            raise ValueError(f"the label set {label_set!r} is out of range")
    return results
