"""Identification of a table's label column where no standard heading marks it."""

import re
from collections.abc import Callable, Sequence

from fissure.engine.core.errors import InputError
from fissure.engine.data.class_resolver import parse_integer
from fissure.engine.data.split_names import get_split_kind
from fissure.engine.data.tables import LABEL_HEADINGS, Table, normalise_heading
from fissure.engine.data.text import format_first_items

_BOOLEANS = {"": 0, "false": 0, "true": 1}


def find_requested_column(table: Table, name: str) -> int:
    """Resolve `--label-column`: a heading, or else a column number from 1."""
    matches = [index for index, heading in enumerate(table.raw_headings) if heading == name]
    matches = matches or table.find_columns((normalise_heading(name),))
    if len(matches) > 1:
        raise InputError(f"two columns have the heading {name!r}. Give --label-column a column number")
    if matches:
        return matches[0]
    if name.isdecimal() and 1 <= int(name) <= len(table.columns):
        return int(name) - 1
    raise InputError(f"--label-column is {name!r}, but {_describe_columns(table)}")


def _describe_columns(table: Table) -> str:
    if table.headings:
        return f"the columns are {format_first_items(table.raw_headings, 20)}"
    return f"the columns have no header, and are numbered from 1 to {len(table.columns)}"


def _parse_bits(column: list[str]) -> list[int] | None:
    bits = {cell: _BOOLEANS.get(cell.lower(), parse_integer(cell)) for cell in set(column)}
    return [bits[cell] or 0 for cell in column] if set(bits.values()) <= {0, 1} else None


def decode_one_hot(
    table: Table, candidates: Sequence[int], has_label_heading: bool
) -> tuple[list[str], list[str]] | None:
    """Return each row's class index and the class names, or None if `candidates` are not one-hot."""
    columns = {
        index: bits
        for index in (candidates if table.headings else ())
        if table.raw_headings[index] and (bits := _parse_bits(table.columns[index]))
    }
    rows = list(zip(*columns.values(), strict=True))
    # A class may be named "y" or "target". In that case, require at least three one-hot columns.
    if len(columns) < 2 + has_label_heading or any(sum(row) > 1 for row in rows):
        return None
    if len(columns) < len(candidates) and len(set(rows)) == 1:  # constant flags
        return None
    if sum(map(any, rows)) <= len(rows) // 2 or (has_label_heading and not all(map(any, rows))):
        return None
    names = [table.raw_headings[index] for index in columns]
    # pandas.get_dummies writes label_cat and label_dog.
    prefix = re.match(r"[^_]*_?", names[0])[0]  # type: ignore[index]
    if normalise_heading(prefix) in LABEL_HEADINGS and all(name.startswith(prefix) for name in names):
        names = [name.removeprefix(prefix) for name in names]
    return [str(row.index(1)) if 1 in row else "" for row in rows], names


def is_class_column(cells: Sequence[str], may_be_classes: Callable[[set[str]], bool]) -> bool:
    values = set(cells) - {""}
    return not all(map(get_split_kind, values)) and may_be_classes(values)


def list_class_columns(
    table: Table, candidates: Sequence[int], may_be_classes: Callable[[set[str]], bool]
) -> list[int]:
    """Return the columns whose values could be classes. Columns of 0 and 1 are treated as flags."""
    return [
        index
        for index in candidates
        if is_class_column(table.columns[index], may_be_classes) and not _parse_bits(table.columns[index])
    ]


def infer_label_column(
    table: Table, candidates: list[int], image_column: int | None,
    may_be_classes: Callable[[set[str]], bool], notes: list[str],
) -> int:  # fmt: skip
    if table.headings:
        candidates = [index for index in candidates if table.headings[index]] or candidates
    if len(candidates) == 1:
        return candidates[0]
    if not table.headings and candidates and image_column is not None and image_column < candidates[0]:
        notes.append(
            f"The label file has no header: column {candidates[0] + 1} is the label, and later ones are not "
            "read. Choose another with --label-column."
        )
        return candidates[0]
    plausible_columns = list_class_columns(table, candidates, may_be_classes)
    # Small integers may be fold or annotator IDs, so only a column of class names is selected.
    if (
        table.headings
        and len(plausible_columns) == 1
        and not any(map(parse_integer, table.columns[plausible_columns[0]]))
    ):
        notes.append(
            f"The labels are in the column {table.raw_headings[plausible_columns[0]]!r}, the only one that "
            "matches the model's classes. Choose another with --label-column."
        )
        return plausible_columns[0]
    is_multi_label = len(candidates) > 1 and all(_parse_bits(table.columns[index]) for index in candidates)
    raise InputError(
        f"cannot infer which column contains the labels: {_describe_columns(table)}. "
        + "They are not one-hot, because rows have several 1s or none, as for --task multilabel. "
        * is_multi_label
        + "Choose one with --label-column"
    )
