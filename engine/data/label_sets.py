"""The labels of a multi-label dataset: multi-hot rows, or a list of labels per image."""

import ast
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fissure.engine.core.errors import InputError
from fissure.engine.core.tasks import format_label_set
from fissure.engine.data.array_files import StoredArray
from fissure.engine.data.class_names import normalise_name
from fissure.engine.data.class_resolver import ClassResolver, parse_integer
from fissure.engine.data.dataset import ImageDataset
from fissure.engine.data.label_columns import find_requested_column
from fissure.engine.data.labels import is_table_path, select_stored_labels
from fissure.engine.data.matching import find_image_column, match_by_order, require_unambiguous
from fissure.engine.data.python_datasets import convert_to_array
from fissure.engine.data.tables import (
    IMAGE_HEADINGS,
    LABEL_HEADINGS,
    TARGET_HEADINGS,
    Table,
    read_table,
)
from fissure.engine.data.text import format_first_items, wrap_read_errors

_LIST_HEADINGS = (*LABEL_HEADINGS, "tags", "tag", "classes", "categories", "findinglabels", *TARGET_HEADINGS)
_EMPTY_SET_NAMES = ("none", "no finding")
_BIT_BY_TEXT = {"true": 1, "false": 0, "yes": 1, "no": 0}
_MAX_LITERAL_LENGTH = 2**16

type TokenRows = list[list[str]]


@dataclass
class LabelSets:
    texts: list[str]
    """Each image's label indices, in the form of `format_label_set`."""
    source: str
    class_names: tuple[str, ...] = ()
    """The dataset's class names in model output order. Set only if the model has no class names."""
    notes: list[str] = field(default_factory=list)


def read_label_sets(
    images: ImageDataset, source: Any, class_names: Sequence[str], class_count: int,
    column: str | None = None, offset: int = 0,
) -> LabelSets | None:  # fmt: skip
    """Read `source`, or else the labels stored with `images`. `offset` is added to indices in a list."""
    is_file = isinstance(source, str | os.PathLike)
    stored_labels = select_stored_labels(images, source, column)
    if not stored_labels and (source is None or (is_file and str(source) == "none")):
        return None
    name = stored_labels.source if stored_labels else Path(source).name if is_file else "the labels argument"
    reader = _LabelSetReader(images, class_names, class_count, offset, LabelSets([], name))
    with wrap_read_errors(f"the labels in {source if is_file else name}"):
        if is_table_path(source):
            reader.read_table(read_table(Path(source), column, keeps_lists=True), column)
        elif stored_labels:
            reader.read_values(stored_labels.labels, stored_labels.class_names)
        else:
            reader.read_values(StoredArray(Path(source)).read_all() if is_file else source)
    return reader.label_sets


class _LabelSetReader:
    def __init__(
        self, images: ImageDataset, class_names: Sequence[str], class_count: int, offset: int,
        label_sets: LabelSets,
    ) -> None:  # fmt: skip
        self.label_sets = label_sets
        self._images, self._class_count, self._offset = images, class_count, offset
        self._resolver = ClassResolver(class_names, class_count)

    def read_values(self, values: Any, data_names: Sequence[str] = ()) -> None:
        """`data_names` are the data's own class names, to which its indices and multi-hot rows refer."""
        items = values if isinstance(values, list | tuple) else convert_to_array(values).tolist()
        if isinstance(values, Mapping) or not isinstance(items, list | tuple):
            raise InputError(
                f"its type is {type(values).__name__}. Give a list or an array, with a row per image"
            )
        cells = [str(_convert_to_list(item)) if not isinstance(item, str) else item for item in items]
        rows = self._parse_cells(cells)
        if data_names:
            indices = self._resolve_names(data_names)
            rows = [[indices[index] for index in row] for row in rows]
        self._assign_rows(rows, None)

    def read_table(self, table: Table, requested_column: str | None) -> None:
        image_column, image_indices = self._find_image_column(table)
        columns = [
            index
            for index, cells in enumerate(table.columns)
            if index != image_column and (table.headings[index] if table.headings else any(cells))
        ]
        if not any(any(cells) for index, cells in enumerate(table.columns) if index != image_column):
            raise InputError("it lists no label. For an image without labels, write none")
        if requested_column is not None:
            rows = self._parse_cells(table.columns[find_requested_column(table, requested_column)])
        elif (multi_hot_rows := self._read_multi_hot_columns(table, columns)) is not None:
            rows = multi_hot_rows
        else:
            list_columns = self._find_list_columns(table, columns)
            _reject_row_flags(table, [i for i in columns if i not in list_columns], image_indices)
            parsed_columns = [self._parse_cells(table.columns[index]) for index in list_columns]
            rows = [[index for cell in row for index in cell] for row in zip(*parsed_columns, strict=True)]
        if image_column is not None:
            require_unambiguous(table.columns[image_column], image_indices, self.label_sets.notes)
        self._assign_rows(rows, None if image_column is None else image_indices)

    def _find_image_column(self, table: Table) -> tuple[int | None, list[int]]:
        images, all_columns = self._images, list(range(len(table.columns)))
        class_columns = [i for i, name in enumerate(table.raw_headings) if self._is_class_name(name)]
        candidates = [index for index in table.find_columns(IMAGE_HEADINGS) if index not in class_columns]
        if not candidates and len(all_columns) > 1:
            # Labels resemble row indices, so for arrays only a first column of distinct values qualifies.
            is_index = len(set(table.columns[0])) == len(table.columns[0]) > 2 and 0 not in class_columns
            candidates = all_columns if images.has_file_names else [0] * is_index
        image_column, image_indices = find_image_column(table, candidates, images.names)
        expects_image_column = table.find_columns(IMAGE_HEADINGS) or (
            images.has_file_names and len(all_columns) not in (1, self._class_count)
        )
        if image_column is None and expects_image_column and candidates:
            raise InputError(
                f"no column names the images. The first row is {[cells[0] for cells in table.columns][:9]}; "
                f"the images are {format_first_items(images.names)}"
            )
        return image_column, image_indices

    def _is_class_name(self, name: str) -> bool:
        return "name" in self._resolver.list_interpretations([name])

    def _read_multi_hot_columns(self, table: Table, columns: list[int]) -> list[list[int]] | None:
        """Return None unless `table` has a column per class."""
        prefix = re.compile(r"^(label|class|tag)s?_", re.IGNORECASE)  # as pandas.get_dummies writes
        names = {i: table.raw_headings[i] for i in columns} if table.headings else {}
        names = {i: n if self._is_class_name(n) else prefix.sub("", n) for i, n in names.items()}
        selected_columns = [index for index, name in names.items() if self._is_class_name(name)]
        if len(selected_columns) < min(2, self._class_count):
            selected_columns = [index for index in columns if _parse_bits([table.columns[index]]) is not None]
            has_list_heading = bool(set(table.find_columns(_LIST_HEADINGS)) & set(columns))
            if len(selected_columns) < min(2, self._class_count) or (
                len(selected_columns) != self._class_count and (has_list_heading or not table.headings)
            ):
                return None
        indices = self._resolve_names(
            [names.get(index, str(order)) for order, index in enumerate(selected_columns)]
        )
        bit_columns = _parse_bits([table.columns[index] for index in selected_columns])
        if bit_columns is None:
            values = sorted({cell for index in selected_columns for cell in table.columns[index]})
            raise InputError(f"the label columns must contain 0 and 1, not {format_first_items(values, 9)}")
        return [
            [index for index, bit in zip(indices, bits, strict=True) if bit]
            for bits in zip(*bit_columns, strict=True)
        ]

    def _resolve_names(self, names: Sequence[str]) -> list[int]:
        """Map `names`, which must cover all classes, to indices. Unnamed model classes match by order."""
        resolver, expected_indices = self._resolver, list(range(self._class_count))
        for mapping in resolver.list_interpretations(names).values():
            indices = [mapping[name] for name in names]
            for start in (0, 1):
                if sorted(indices) == [index + start for index in expected_indices]:
                    return [index - start for index in indices]
        if resolver.names:
            if unknown_names := [name for name in names if not self._is_class_name(name)]:
                raise resolver.create_mismatch_error(unknown_names)
            matched_indices = resolver.list_interpretations(names)["name"].values()
            if missing_names := [
                name for index, name in enumerate(resolver.names) if index not in matched_indices
            ]:
                raise InputError(f"it has no column for {format_first_items(missing_names)}")
        if len(names) != self._class_count:
            raise InputError(
                f"it has {len(names)} labels ({format_first_items(names)}), and the model {self._class_count}"
            )
        self.label_sets.class_names = tuple(names)
        self.label_sets.notes.append(
            f"The model does not name its labels, so they are taken in the order {format_first_items(names)}."
        )
        return expected_indices

    def _find_list_columns(self, table: Table, columns: list[int]) -> list[int]:
        """Return the columns that list labels: one, or several such as label1 and label2."""
        if columns and (len(columns) == 1 or not table.headings):
            return columns
        if named_columns := [index for index in table.find_columns(_LIST_HEADINGS) if index in columns]:
            return named_columns[:1]
        if numbered_columns := [
            i for i in columns if table.headings[i].rstrip("0123456789") in _LIST_HEADINGS
        ]:
            return numbered_columns
        raise InputError(
            f"cannot infer which of the columns {format_first_items(table.raw_headings, 20)} lists the "
            "labels. Choose one with --label-column"
        )

    def _parse_cells(self, cells: list[str]) -> list[list[int]]:
        """Convert each cell, a list of labels or a multi-hot vector, to class indices."""
        distinct_cells, errors = list(dict.fromkeys(cells)), []
        for token_rows in _iter_tokenisations(distinct_cells):
            try:
                rows = self._read_vectors(token_rows) or self._resolve_tokens(token_rows)
            except InputError as error:
                errors.append((self._count_unknown_tokens(token_rows), error))
            else:
                return list(map(dict(zip(distinct_cells, rows, strict=True)).__getitem__, cells))
        raise min(errors, key=lambda entry: entry[0])[1]

    def _count_unknown_tokens(self, token_rows: TokenRows) -> int:
        tokens = {token for row in token_rows for token in row}
        return sum(not self._resolver.list_interpretations([token]) for token in tokens)

    def _read_vectors(self, token_rows: TokenRows) -> list[list[int]] | None:
        bit_rows = _parse_bits(token_rows)
        lengths = {len(row) for row in token_rows}
        if bit_rows is None or (lengths != {self._class_count} and max(lengths) <= 2):
            return None
        if lengths != {self._class_count}:
            raise InputError(f"its multi-hot rows do not all have the model's {self._class_count} labels")
        if bit_rows == [[0, 1]]:
            raise InputError("'0 1' may be a multi-hot row or two indices. Use names, or a column per label")
        return [[index for index, bit in enumerate(bits) if bit] for bits in bit_rows]

    def _resolve_tokens(self, token_rows: TokenRows) -> list[list[int]]:
        resolver = self._resolver
        tokens = dict.fromkeys(
            token
            for row in token_rows
            for token in row
            if normalise_name(token) not in _EMPTY_SET_NAMES or self._is_class_name(token)
        )
        if not (mappings := resolver.list_interpretations(tokens)):
            raise resolver.create_mismatch_error(tokens)
        kind, mapping = next(iter(mappings.items()))
        mapping = {token: index + self._offset * (kind == "index") for token, index in mapping.items()}
        if invalid_tokens := [
            token for token, index in mapping.items() if not 0 <= index < self._class_count
        ]:
            raise InputError(
                f"the model's labels are 0 to {self._class_count - 1}, but it has "
                f"{format_first_items(invalid_tokens)}. Correct them, or shift all with --label-offset"
            )
        return [[mapping[token] for token in row if token in mapping] for row in token_rows]

    def _assign_rows(self, rows: list[list[int]], image_indices: list[int] | None) -> None:
        """Several rows for one image are merged if each has one label, as in a long-format table."""
        names = self._images.names
        if image_indices is None:
            self.label_sets.notes += match_by_order(len(rows), names, not self._images.has_file_names)
            image_indices = list(range(len(rows)))
        is_long_format = all(len(row) <= 1 for row in rows)
        labels_by_image: dict[int, set[int]] = {}
        for index, row in zip(image_indices, rows, strict=True):
            if index >= 0 and labels_by_image.setdefault(index, set(row)) != set(row):
                if not is_long_format:
                    raise InputError(f"{names[index]} is listed twice, with different labels")
                labels_by_image[index].update(row)
        if missing_names := [name for index, name in enumerate(names) if index not in labels_by_image]:
            raise InputError(
                f"these images have no row: {format_first_items(missing_names)}. "
                "An image without labels needs a row with an empty cell"
            )
        self.label_sets.texts = [format_label_set(labels_by_image[index]) for index in range(len(names))]


def _reject_row_flags(table: Table, columns: list[int], image_indices: list[int]) -> None:
    """Raise InputError if a 0/1 column varies within an image: its rows may also list absent labels."""
    for column in columns:
        cells = table.columns[column]
        flags = {(index, cell) for index, cell in zip(image_indices, cells, strict=False) if index >= 0}
        if len(flags) > len(dict(flags)) and _parse_bits([cells]):
            raise InputError(
                f"the column {table.raw_headings[column]!r} may mark some of an image's labels as absent. "
                "Remove those rows, or pass --label-column to read every row as a present label"
            )


def _convert_to_list(item: Any) -> list[Any]:
    if item is None or isinstance(item, list | tuple | set):
        return [element.item() if hasattr(element, "item") else element for element in item or ()]
    return list(convert_to_array(item).reshape(-1).tolist())


def _parse_bits(rows: Sequence[Sequence[str]]) -> list[list[int]] | None:
    """Parse 1 as present, and either 0 or -1/empty as absent. Mixed with 0, -1/empty means unknown."""
    values = {
        cell: _BIT_BY_TEXT.get(cell.lower(), parse_integer(cell or "-1")) for row in rows for cell in set(row)
    }
    if not (set(values.values()) <= {0, 1} or set(values.values()) <= {-1, 1}):
        return None
    return [[int(values[cell] == 1) for cell in row] for row in rows]


def _iter_tokenisations(cells: list[str]) -> Iterator[TokenRows]:
    """Split all `cells` at one separator. Names may contain spaces, so whitespace is tried last."""
    separators = [separator for separator in "|;," if any(separator in cell for cell in cells)]
    literals = list(map(_parse_list_literal, cells))
    for separator in (*separators, "\0", None):  # NUL never splits a cell; None splits at whitespace
        token_rows = (
            cell.strip("[]").split(separator) if literal is None else literal
            for cell, literal in zip(cells, literals, strict=True)
        )
        yield [[text for token in row if (text := token.strip())] for row in token_rows]


def _parse_list_literal(cell: str) -> list[str] | None:
    """Parse what Python or numpy prints for a list, a tuple or a set."""
    if not (cell.startswith(("[", "(", "{")) and len(cell) < _MAX_LITERAL_LENGTH):
        return None
    try:
        value = ast.literal_eval(re.sub(r"""(['"])\s+(['"])""", r"\1,\2", cell))
    except SyntaxError, ValueError, TypeError, MemoryError, RecursionError:
        return None
    return list(map(str, value)) if isinstance(value, list | tuple | set) else None
