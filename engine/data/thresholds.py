"""`--threshold FILE`: one decision threshold per label."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fissure.engine.core.errors import InputError
from fissure.engine.data.class_resolver import ClassResolver
from fissure.engine.data.tables import normalise_heading, parse_table
from fissure.engine.data.text import format_first_items, parse_json, read_text, wrap_read_errors

_THRESHOLD_HEADINGS = ("threshold", "thresholds", "thresh", "thr", "cutoff", "bestthreshold")
_USAGE_HINT = "Give the columns label and threshold, or one number per line"


def read_thresholds(path: Path, class_names: Sequence[str], class_count: int) -> tuple[float, ...]:
    """Read a table or a JSON object by label, or a list of numbers in the model's order."""
    with wrap_read_errors(f"the thresholds in {path}"):
        if not (text := read_text(path).strip()):
            raise InputError("it is empty")
        columns = _convert_json(parse_json(text)) if text.startswith(("[", "{")) else _split_text(text)
        labels, cells = _select_columns(columns)
        values = [_parse_value(cell) for cell in cells]
        if invalid_cells := [
            cell for cell, value in zip(cells, values, strict=True) if not math.isfinite(value)
        ]:
            raise InputError(f"{format_first_items(invalid_cells)} is not a number")
        if labels is None:
            if len(values) != class_count:
                raise InputError(f"it has {len(values)} thresholds, and the model {class_count} labels")
            return tuple(values)
        return _order_by_label(labels, values, ClassResolver(class_names, class_count), class_count)


def _parse_value(cell: str) -> float:
    """Return NaN unless `cell` is a number. No threshold reaches 1,000, so a comma is a decimal separator."""
    try:
        return float(cell.replace(",", ".").replace("−", "-").removesuffix("%")) / (
            100 if cell.endswith("%") else 1
        )
    except ValueError:
        return math.nan


def _is_number(cell: str) -> bool:
    return not math.isnan(_parse_value(cell))


def _convert_json(value: Any) -> list[list[str]]:
    """Return columns whose first cell may be a heading."""
    if isinstance(value, dict):
        nested_values = [item for key, item in value.items() if normalise_heading(key) in _THRESHOLD_HEADINGS]
        if len(value) > 1 and all(isinstance(item, list) for item in value.values()):
            return [[key, *map(str, items)] for key, items in value.items()]
        if nested_values and isinstance(nested_values[0], list | dict):
            return _convert_json(nested_values[0])
        return [["label", *value], ["threshold", *map(str, value.values())]]
    if value and all(isinstance(item, dict) for item in value):
        return [[key, *(str(item.get(key)) for item in value)] for key in value[0]]
    return [["threshold", *map(str, value)]]


def _split_text(text: str) -> list[list[str]]:
    lines = [line.strip().strip('"') for line in text.split("\n") if line.strip()]
    # "0,35" is one number, but "0,0.35" is an index and a number.
    if len(lines) > 1 and all(map(_is_number, lines[1:])) and not lines[0].count(",") > _is_number(lines[0]):
        return [lines]
    table = parse_table(text, "threshold")
    if len(lines) == 1 and all(_is_number(cells[0]) for cells in table.columns):
        return [[cells[0] for cells in table.columns]]
    if not table.raw_headings:
        return table.columns
    return [[heading, *cells] for heading, cells in zip(table.raw_headings, table.columns, strict=True)]


def _select_columns(columns: list[list[str]]) -> tuple[list[str] | None, list[str]]:
    """Return the labels, if there are any, and the thresholds."""
    columns = [cells for cells in columns if any(cells)]
    if not columns or len(set(map(len, columns))) > 1:
        raise InputError(f"it is not a table. {_USAGE_HINT}")
    threshold_columns = [cells for cells in columns if normalise_heading(cells[0]) in _THRESHOLD_HEADINGS]
    if (
        not threshold_columns
        and len(columns) > 1
        and all(len(cells) == 2 and _is_number(cells[1]) for cells in columns)
    ):
        return [cells[0] for cells in columns], [cells[1] for cells in columns]  # a column per label
    if not threshold_columns and len(columns) > 2:
        raise InputError(f"no column has the heading threshold. {_USAGE_HINT}")
    thresholds = threshold_columns[0] if threshold_columns else columns[-1]
    first_row_index = int(not _is_number(thresholds[0]) and (bool(threshold_columns) or len(columns) > 1))
    other_columns = [cells[first_row_index:] for cells in columns if cells is not thresholds]
    # Prefer names to numbers, which may be another statistic.
    labels = min(other_columns, key=lambda cells: all(map(_is_number, cells)), default=None)
    return labels, thresholds[first_row_index:]


def _order_by_label(
    labels: list[str], values: list[float], resolver: ClassResolver, class_count: int
) -> tuple[float, ...]:
    if not (mappings := resolver.list_interpretations(dict.fromkeys(labels))):
        raise InputError(str(resolver.create_mismatch_error(labels)).removesuffix(", or --labels none"))
    indices, thresholds = next(iter(mappings.values())), dict[int, float]()
    for label, value in zip(labels, values, strict=True):
        if not 0 <= indices[label] < class_count:
            raise InputError(f"the model's labels are 0 to {class_count - 1}, but it has {label!r}")
        if thresholds.setdefault(indices[label], value) != value:
            raise InputError(f"{label!r} has two thresholds: {thresholds[indices[label]]} and {value}")
    names = resolver.names or list(map(str, range(class_count)))
    if missing_names := [name for index, name in enumerate(names) if index not in thresholds]:
        raise InputError(f"it has no threshold for {format_first_items(missing_names)}")
    return tuple(thresholds[index] for index in range(class_count))
