"""Parsing of CSV, text and JSON label files into columns, with format detection."""

import csv
import io
import re
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from fissure.engine.core.errors import InputError, require_extra
from fissure.engine.data.class_resolver import NUMBER
from fissure.engine.data.dataset import MAX_IMAGES
from fissure.engine.data.scan import IMAGE_EXTENSION
from fissure.engine.data.text import MAX_TEXT_BYTES, parse_json, read_text

# In order of preference, in the form returned by `normalise_heading`.
IMAGE_HEADINGS = (
    *(
        "path",
        "filepath",
        "imagepath",
        "imgpath",
        "filename",
        "file",
        "image",
        "img",
        "imagename",
        "imagefile",
    ),
    *("imageid", "id", "name", "index", "idx", "row"),
)
LABEL_HEADINGS = (
    *("truelabel", "trueclass", "groundtruth", "label", "labelid", "labelindex", "classid", "classindex"),
    *("classidx", "class", "categoryid", "category", "y", "synset", "wnid", "classname", "labelname"),
)
TARGET_HEADINGS = ("targetclass", "targetlabel", "target")
_HEADINGS = {*IMAGE_HEADINGS, *LABEL_HEADINGS, *TARGET_HEADINGS}
_SAMPLE_ROW_COUNT = 50
_JSON_START = re.compile(r'\s*(\[\s*)?[{\[]\s*"')
_JSON_LINES = re.compile(r'\s*(\{\s*".*\}|\[\s*".*\])[ \t]*\n\s*[{\[]')
_FILE_THEN_LABEL = re.compile(rf"(.*{IMAGE_EXTENSION.pattern})\s+(?P<rest>.+)", re.IGNORECASE)


@dataclass(frozen=True)
class Table:
    headings: list[str]
    """Empty if the file has no header."""
    columns: list[list[str]]
    raw_headings: list[str]
    """`headings` before normalisation."""

    def find_columns(self, headings: tuple[str, ...]) -> list[int]:
        """Return the indices of the columns that match `headings`, in the order of `headings`."""
        return [
            index
            for expected_heading in headings
            for index, heading in enumerate(self.headings)
            if heading == expected_heading
        ]


def read_table(path: Path, label_heading: str | None = None, keeps_lists: bool = False) -> Table:
    """`label_heading` is `--label-column`, which also identifies the header row.

    With `keeps_lists`, a JSON list becomes a Python literal, even if it has one item or is one-hot.
    """
    if path.suffix.lower() == ".parquet":
        return _convert_json_table(_read_parquet_records(path), keeps_lists)
    text = read_text(path)
    if _JSON_LINES.match(text):
        return _convert_json_table(_parse_json_lines(text), keeps_lists)
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson") or _JSON_START.match(text):
        return _convert_json_table(parse_json(text), keeps_lists)
    return parse_table(text, label_heading)


def parse_table(text: str, label_heading: str | None = None) -> Table:
    """Parse delimited text."""
    try:
        rows = [row for row in _split_rows(text) if "".join(row).strip()]
    except csv.Error as error:
        raise InputError(f"it is not a valid table ({error})") from error
    return _detect_header(rows, label_heading)


def _read_parquet_records(path: Path) -> Any:
    with require_extra("data"):
        from pyarrow import parquet
    with parquet.ParquetFile(path) as file:
        byte_count = sum(
            file.metadata.row_group(index).total_byte_size for index in range(file.num_row_groups)
        )
        if byte_count > MAX_TEXT_BYTES or file.metadata.num_rows > MAX_IMAGES:
            raise InputError(
                f"it has {file.metadata.num_rows:,} rows and {byte_count >> 20} MiB, and the limits are "
                f"{MAX_IMAGES:,} rows and {MAX_TEXT_BYTES >> 20} MiB"
            )
        return file.read().to_pylist()


def _parse_json_lines(text: str) -> list[Any]:
    records = []
    for line_number, line in enumerate(text.split("\n"), 1):
        try:
            records += [parse_json(line)] if line.strip() else []
        except InputError as error:
            raise InputError(f"in line {line_number}, {error}") from error
    return records


def normalise_heading(cell: str) -> str:
    heading = re.sub(r"[\W_]+", "", cell.casefold())
    return heading[:-1] if heading.endswith("s") and heading[:-1] in _HEADINGS else heading


def _build_table(header: list[str], rows: list[list[str]]) -> Table:
    if not rows:
        raise InputError("it contains no labels")
    width = len(header) or max(map(len, rows[:_SAMPLE_ROW_COUNT]))
    for row in rows:
        if len(row) != width:
            if "".join(row[width:]).strip():
                raise InputError(
                    f"the row {row} has more than {width} cells. Quote a cell that contains a separator"
                )
            row.extend([""] * (width - len(row)))
    return Table(
        [normalise_heading(cell) for cell in header],
        [[row[index].strip() for row in rows] for index in range(width)],
        [cell.strip() for cell in header],
    )


def _count_nonempty_cells(row: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _split_rows(text: str) -> list[list[str]]:
    lines = (line.strip("\n") for line in io.StringIO(text) if line.strip())
    sample_lines = list(islice(lines, _SAMPLE_ROW_COUNT))

    def count_split_rows(separator: str) -> int:
        return sum(
            len(row) > 1 for row in csv.reader(sample_lines, delimiter=separator, skipinitialspace=True)
        )

    # The comma has the lowest priority in a tie, because class names also contain commas.
    separator = max("\t;|,", key=count_split_rows)
    space_split_rows = [_split_at_spaces(line) for line in sample_lines]
    if (
        2 * count_split_rows(separator)
        < len(sample_lines)
        <= 2 * sum(map(_is_spaced_record, space_split_rows))
    ):
        return [*space_split_rows, *map(_split_at_spaces, lines)]
    if 2 * count_split_rows(separator) < len(sample_lines):
        separator = "\t"
    return list(csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True))


def _split_at_spaces(line: str) -> list[str]:
    """Split `line` at whitespace, except inside a file name or a class name."""
    match = _FILE_THEN_LABEL.fullmatch(line.strip())
    if not match:
        return line.split()
    remaining_fields = match["rest"].split()
    return [match[1], *(remaining_fields if NUMBER.fullmatch(remaining_fields[0]) else [match["rest"]])]


def _is_spaced_record(row: list[str]) -> bool:
    return len(row) > 1 and bool(IMAGE_EXTENSION.search(row[0]) or NUMBER.fullmatch(row[-1]))


def _may_be_header(row: list[str]) -> bool:
    numbers = [cell.strip() for cell in row if NUMBER.fullmatch(cell.strip())]
    # The headings of one-hot columns may be numbers.
    is_one_hot = len(set(numbers)) == len(numbers) > 1 and normalise_heading(row[0]) in IMAGE_HEADINGS
    return (is_one_hot or not numbers) and not _has_file_name(row)


def _has_file_name(row: list[str]) -> bool:
    return any(map(IMAGE_EXTENSION.search, row))


def _detect_header(rows: list[list[str]], label_heading: str | None = None) -> Table:
    """Build a table, detecting an optional header row and dropping title rows above it."""
    sample_rows = rows[:_SAMPLE_ROW_COUNT]
    if any(_count_nonempty_cells(row) > 1 for row in sample_rows):
        # pandas leaves the heading of its index empty.
        first_index = next(
            index
            for index, row in enumerate(sample_rows)
            if _count_nonempty_cells(row) > 1 or _count_nonempty_cells(row[1:])
        )
        rows, sample_rows = rows[first_index:], sample_rows[first_index:]
    headings = _HEADINGS | {normalise_heading(label_heading or "label")}
    header_scores = [
        (sum(normalise_heading(cell) in headings for cell in row), index)
        for index, row in enumerate(sample_rows)
        if _may_be_header(row)
    ]
    heading_count, index = max(header_scores, default=(0, 0))
    if heading_count:
        header = rows[index]
        # Paginated exports and concatenated files repeat the header row.
        return _build_table(header, [row for row in rows[index + 1 :] if row != header])
    if header_scores and header_scores[0][1] == 0 and rows[1:] and not _may_be_header(rows[1]):
        return _build_table(rows[0], rows[1:])
    return _build_table([], rows)


def _convert_json_table(value: Any, keeps_lists: bool) -> Table:
    def format_cell(cell: Any) -> str:
        return str(cell) if keeps_lists and isinstance(cell, list) else _format_cell(cell)

    if isinstance(value, dict):
        value = _convert_to_records(value)
    if not isinstance(value, list):
        raise InputError(
            "it must contain a mapping from image to label, a list of records or a list of labels"
        )
    if all(isinstance(item, dict) for item in value):
        keys = list(dict.fromkeys(key for item in value for key in item))
        return _build_table(keys, [[format_cell(item.get(key)) for key in keys] for item in value])
    if all(isinstance(item, list) for item in value):
        rows = [list(map(format_cell, item)) for item in value]
        has_nested_lists = any(isinstance(cell, list) for item in value for cell in item)
        if not keeps_lists or has_nested_lists or any(map(_has_file_name, rows)):
            return _detect_header(rows)
    return _build_table(["label"], [[format_cell(item)] for item in value])


def _convert_to_records(mapping: dict[str, Any]) -> Any:
    """Convert a mapping of columns, a single-key wrapper or an image-to-label mapping to rows."""
    columns = [list(column.values()) if isinstance(column, dict) else column for column in mapping.values()]
    is_aligned = all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns)
    if is_aligned and len(mapping) > 1 and any(normalise_heading(key) in LABEL_HEADINGS for key in mapping):
        return [dict(zip(mapping, row, strict=True)) for row in zip(*columns, strict=True)]
    if len(mapping) == 1:
        [(key, inner_value)] = mapping.items()
        if isinstance(inner_value, list | dict) and normalise_heading(key) in (
            "label",
            "image",
            "annotations",
            "data",
        ):
            return _convert_to_records(inner_value) if isinstance(inner_value, dict) else inner_value
    return [
        {**item, "path": key} if isinstance(item, dict) else {"path": key, "label": item}
        for key, item in mapping.items()
    ]


def _format_cell(value: Any) -> str:
    if isinstance(value, list) and len(value) == 1:  # annotation tools store a choice as a list
        value = value[0]
    elif isinstance(value, list) and value.count(1) == 1 and value.count(0) == len(value) - 1:
        value = value.index(1)
    return "" if value is None else str(value)
