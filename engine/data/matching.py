"""Matching the rows of a label table to the images."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple
from unicodedata import normalize

from fissure.engine.core.errors import InputError
from fissure.engine.data.class_resolver import parse_integer
from fissure.engine.data.label_columns import (
    decode_one_hot,
    find_requested_column,
    infer_label_column,
    is_class_column,
    list_class_columns,
)
from fissure.engine.data.scan import IMAGE_EXTENSION
from fissure.engine.data.tables import IMAGE_HEADINGS, LABEL_HEADINGS, TARGET_HEADINGS, Table
from fissure.engine.data.text import format_first_items

_NO_MATCH, _AMBIGUOUS = -1, -2


class RawLabels(NamedTuple):
    """The unparsed label and target of each image. An empty string is a missing value."""

    labels: list[str]
    targets: list[str] | None
    notes: list[str]
    class_names: Sequence[str] = ()
    """If `class_names` is not empty, `labels` are indices into `class_names`."""


def _normalise_path(path: str) -> str:
    return normalize("NFKC", path).casefold().replace("\\", "/").removeprefix("./")


class ImageFinder:
    def __init__(self, names: Sequence[str]) -> None:
        self._index_by_name = {name: index for index, name in enumerate(names)}

    def find_indices(self, cells: list[str]) -> list[int]:
        index_by_name = self._index_by_name
        indices = [
            index_by_name[cell] if cell in index_by_name else self._find_normalised(cell) for cell in cells
        ]
        # The images may have been converted to another format. A row with the right extension has priority.
        matched_indices = set(indices)
        for row_index, cell in enumerate(cells):
            stem, dot, extension = cell.rpartition(".")
            if indices[row_index] == _NO_MATCH and IMAGE_EXTENSION.fullmatch(dot + extension):
                index = self._find_normalised(stem)
                indices[row_index] = _NO_MATCH if index >= 0 and index in matched_indices else index
        return indices

    def _find_normalised(self, cell: str) -> int:
        full_paths, suffixes = self._path_variants
        path = _normalise_path(cell)
        if path not in full_paths and path in suffixes:
            return suffixes[path]
        while path and path not in full_paths:
            path = path.partition("/")[2]
        return full_paths.get(path, _NO_MATCH)

    @cached_property
    def _path_variants(self) -> tuple[dict[str, int], dict[str, int]]:
        """Index the paths, with and without extension: in full, and without leading directories."""
        full_paths: dict[str, int] = {}
        suffixes: dict[str, int] = {}
        for name, index in self._index_by_name.items():
            path = _normalise_path(name)
            stem, _, extension = path.rpartition(".")
            for variant in (path, stem) if stem and "/" not in extension else (path,):
                full_paths[variant] = _AMBIGUOUS if variant in full_paths else index
                while variant := variant.partition("/")[2]:
                    suffixes[variant] = _AMBIGUOUS if variant in suffixes else index
        return full_paths, suffixes


def match_rows(
    table: Table, names: Sequence[str], is_array_source: bool, label_column: str | None,
    may_be_classes: Callable[[set[str]], bool],
) -> RawLabels:  # fmt: skip
    nonempty_columns = [column_index for column_index, column in enumerate(table.columns) if any(column)]
    label_columns, target_columns = table.find_columns(LABEL_HEADINGS), table.find_columns(TARGET_HEADINGS)
    if label_column is not None:
        label_columns = [find_requested_column(table, label_column)]
        target_columns = [
            column_index for column_index in target_columns if column_index not in label_columns
        ]
    if label_columns and not any(table.columns[label_columns[0]]) and len(nonempty_columns) < 2:
        raise InputError("the label column is empty")
    other_columns = [
        column_index
        for column_index in nonempty_columns
        if column_index not in label_columns + target_columns
    ]
    candidates = [
        column_index for column_index in table.find_columns(IMAGE_HEADINGS) if column_index in other_columns
    ]
    if not candidates:
        # Any small integers resemble row indices, so for arrays only a column without a heading qualifies.
        candidates = [
            column_index
            for column_index in other_columns
            if not (is_array_source and table.headings and table.headings[column_index])
        ]
    image_column, image_indices = find_image_column(
        table, candidates if len(nonempty_columns) > 1 else [], names
    )
    # Many datasets name their only label column "target".
    named_columns = label_columns[:1] + target_columns[:1]
    remaining_columns = [column_index for column_index in other_columns if column_index != image_column]
    one_hot = None
    if label_column is None and not (named_columns and len(set(table.columns[named_columns[0]]) - {""}) > 2):
        value_columns = [index for index in range(len(table.columns)) if index != image_column]
        one_hot = decode_one_hot(table, value_columns, bool(named_columns))
    if one_hot and any(table.raw_headings[index] not in one_hot[1] for index in label_columns):
        one_hot = None
    # Flags such as is_train and is_test are complementary too, so a column of class names has priority.
    if (
        one_hot
        and not is_class_column(one_hot[1], may_be_classes)
        and list_class_columns(table, remaining_columns, may_be_classes)
    ):
        one_hot = None
    # For image files, a table with a potential name column must not fall back to row order.
    can_match_by_position = (named_columns or one_hot) and (
        is_array_source
        or (one_hot and len(one_hot[1]) == len(table.columns))
        or not (other_columns or table.find_columns(IMAGE_HEADINGS))
    )
    if (
        image_column is None
        and (len(nonempty_columns) > 1 or len(table.headings) > 1)
        and not can_match_by_position
    ):
        first_row = [column[0] for column in table.columns]
        raise InputError(
            f"no column names the images. The first row is {first_row}; "
            f"the images are {format_first_items(names)}"
        )

    notes: list[str] = []
    if one_hot:
        columns = [one_hot[0]]
    else:
        if label_column is None and any(table.headings.count(table.headings[i]) > 1 for i in named_columns):
            raise InputError("two columns have the same heading. Give --label-column a column number")
        selected_columns = named_columns or [
            infer_label_column(table, remaining_columns, image_column, may_be_classes, notes)
        ]
        columns = [table.columns[column_index] for column_index in selected_columns]
    if image_column is None:
        notes += match_by_order(len(columns[0]), names, is_array_source)
    else:
        require_unambiguous(table.columns[image_column], image_indices, notes)
        columns = [_reorder_by_image(column, image_indices, names) for column in columns]
    return RawLabels(columns[0], columns[1] if columns[1:] else None, notes, one_hot[1] if one_hot else ())


def require_unambiguous(cells: list[str], image_indices: list[int], notes: list[str]) -> None:
    """Raise InputError if a cell matches several images. Cells that match none are added to `notes`."""
    if _AMBIGUOUS in image_indices:
        raise InputError(
            f"{cells[image_indices.index(_AMBIGUOUS)]!r} matches several images. "
            "Give its directory and extension"
        )
    if unmatched_cells := [
        cell for cell, index in zip(cells, image_indices, strict=True) if index == _NO_MATCH
    ]:
        notes.append(f"Labels without an image: {format_first_items(unmatched_cells)}.")


def match_by_order(label_count: int, names: Sequence[str], is_array_source: bool) -> list[str]:
    """Validate `label_count` for labels without image names, and return a note on the pairing order."""
    if label_count != len(names):
        raise InputError(f"there are {label_count:,} labels for {len(names):,} images")
    return (
        []
        if is_array_source
        else [f"The labels are assigned to the images in this order: {format_first_items(names)}."]
    )


def find_image_column(
    table: Table, candidates: list[int], names: Sequence[str]
) -> tuple[int | None, list[int]]:
    """Return the column that matches the most images, and the image index of each row."""
    best_match: tuple[int | None, list[int]] = None, []
    max_match_count = 0
    finder = ImageFinder(names)
    for column_index in candidates:
        image_indices = finder.find_indices(table.columns[column_index])
        match_count = len(set(image_indices) - {_NO_MATCH})
        if match_count > max_match_count:
            best_match, max_match_count = (column_index, image_indices), match_count
        if max_match_count == len(names):
            break
    return best_match


def _reorder_by_image(column: list[str], image_indices: list[int], names: Sequence[str]) -> list[str]:
    texts = [""] * len(names)
    for index, text in zip(image_indices, column, strict=True):
        if index >= 0 and text:
            previous_text = texts[index]
            if (
                previous_text
                and previous_text != text
                and (parse_integer(text) is None or parse_integer(text) != parse_integer(previous_text))
            ):
                raise InputError(f"{names[index]} is listed twice, as {previous_text!r} and as {text!r}")
            texts[index] = text
    return texts
