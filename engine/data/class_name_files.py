"""Reading of `--classes` files."""

import ast
import csv
import json
import re
from pathlib import Path
from typing import Any

from fissure.engine.core.errors import InputError, get_first_line, require_extra
from fissure.engine.data.class_names import INDEX_KEYS, NAME_KEYS, parse_json_class_names
from fissure.engine.data.class_resolver import parse_integer
from fissure.engine.data.tables import normalise_heading, parse_table
from fissure.engine.data.text import parse_json, read_text, wrap_read_errors

_NUMBERED_LINE = re.compile(r"(\d{1,9})(?:\s*[:,;]\s*|\.?\s+)(\S.*)")
_MAX_LITERAL_LENGTH = 2**22
_NAME_HEADINGS, _INDEX_HEADINGS = (tuple(map(normalise_heading, keys)) for keys in (NAME_KEYS, INDEX_KEYS))


def read_class_names(path: Path | str) -> tuple[str, ...]:
    """Read names from lines, one line, a table, or from JSON, YAML or a Python literal."""
    path = Path(path)
    with wrap_read_errors(f"the class names in {path}"):
        text = read_text(path).strip()
        if path.suffix.lower() in (".yaml", ".yml"):
            return parse_json_class_names(_parse_yaml(text), allow_one_based=True)
        if path.suffix.lower() == ".json" or text.startswith(("[", "{")):
            return parse_json_class_names(_parse_literal(text), allow_one_based=True)
        lines = [line for line in map(str.strip, text.split("\n")) if line]
        if (records := _parse_records(text, path.suffix.lower() in (".csv", ".tsv"))) is not None:
            return parse_json_class_names(records, allow_one_based=True)
        if len(lines) == 1:
            return parse_json_class_names(_split_line(lines[0]))
        return parse_json_class_names(_remove_numbering(lines))


def _parse_records(text: str, is_table_file: bool) -> list[Any] | None:
    """Return the classes of a table, or None if `text` is a list of names, which may contain commas."""
    try:
        table = parse_table(text)
    except InputError:
        return None
    integer_columns = {
        column_index: values
        for column_index, column in enumerate(table.columns)
        if None not in (values := list(map(parse_integer, column)))
    }
    index_column = next(
        (index for index in table.find_columns(_INDEX_HEADINGS) if index in integer_columns), None
    )
    name_columns = sorted(table.find_columns(_NAME_HEADINGS), key=integer_columns.__contains__)
    if (
        not table.headings
        and len(table.columns) == 2
        and list(integer_columns) == [1]
        and _is_permutation(integer_columns[1])
    ):
        name_columns, index_column = [0], 1
    elif index_column is None and is_table_file:
        index_column = next(
            (index for index, values in integer_columns.items() if _is_permutation(values)), None
        )
    if not name_columns or (index_column is None and not is_table_file):
        return None
    names = table.columns[name_columns[0]]
    if len(table.columns) == 1 and normalise_heading(text.partition("\n")[0]) not in _NAME_HEADINGS:
        return None  # a later line such as "label" is a class
    if "" in names:
        raise InputError(f"row {names.index('') + 1} of the table has no class name")
    if index_column in (None, name_columns[0]):
        return names
    return [[index, name] for index, name in zip(integer_columns[index_column or 0], names, strict=True)]


def _is_permutation(values: list[int | None]) -> bool:
    return set(values) == set(range(len(values)))


def _remove_numbering(lines: list[str]) -> list[str]:
    names_by_index = {int(match[1]): match[2] for match in map(_NUMBERED_LINE.fullmatch, lines) if match}
    body_lines = lines[1:] if names_by_index and not _NUMBERED_LINE.fullmatch(lines[0]) else lines
    if names_by_index.keys() == set(range(len(body_lines))):
        return [names_by_index[index].strip('"') for index in range(len(names_by_index))]
    return lines


def _split_line(line: str) -> list[str]:
    separator = next((separator for separator in "\t;|," if separator in line), " ")
    try:
        [cells] = csv.reader([line], delimiter=separator, skipinitialspace=True)
    except csv.Error as error:
        raise InputError(f"it is not a valid list of names ({error})") from error
    return [name for cell in cells if (name := cell.strip().strip("'"))]


def _parse_literal(text: str) -> Any:
    """Parse JSON, or what Python prints for a list or a dict."""
    try:
        return parse_json(text)
    except InputError as json_error:
        if not isinstance(json_error.__cause__, json.JSONDecodeError) or len(text) > _MAX_LITERAL_LENGTH:
            raise
        try:
            return ast.literal_eval(text)
        except SyntaxError, ValueError, TypeError, MemoryError, RecursionError:
            raise json_error from None


def _parse_yaml(text: str) -> Any:
    with require_extra("data"):
        import yaml
    try:
        return yaml.load(text, yaml.BaseLoader)  # all scalars stay strings, so the class "no" is not False
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"it is not valid YAML ({get_first_line(error)})") from error
