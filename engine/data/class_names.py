"""Parsing of class names from JSON values, and lookup of a label among the class names."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any
from unicodedata import normalize

from fissure.engine.core.errors import InputError
from fissure.engine.data.text import format_first_items

SYNSET = re.compile(r"n\d{8}(?!\d)")
_MAX_NESTING_DEPTH = 5
# In order of preference, in the form returned by `normalise_name`.
_CONTAINER_KEYS = (
    *("id2label", "idx to class", "class names", "label names", "names", "classes", "labels", "categories"),
    *("label2id", "class to idx", "class indices", "label", "features"),
)
NAME_KEYS = ("name", "label", "class name", "label name", "class", "display name", "category")
INDEX_KEYS = ("index", "id", "class id", "class index", "label id", "idx")
_SEPARATORS = re.compile(r"[\s_-]+")


def _unwrap_names(value: Any) -> Any:
    """Descend into a config file, such as {"id2label": ...} or {"features": {"label": {"names": ...}}}."""
    for _ in range(_MAX_NESTING_DEPTH):
        if not isinstance(value, dict):
            break
        containers = {
            normalise_name(str(key)): item
            for key, item in value.items()
            if isinstance(item, list | dict) and not str(key).isdecimal()
        }
        key = next((key for key in _CONTAINER_KEYS if key in containers), None)
        if key is None and len(containers) != 1:
            break
        value = containers[key] if key else next(iter(containers.values()))
    return value


def _convert_records(records: list[Any]) -> Any:
    """Convert [{"id": 0, "name": "cat"}] or [[0, "cat"]] to a mapping or a list."""
    if all(isinstance(record, dict) for record in records):
        records = [{normalise_name(str(key)): item for key, item in record.items()} for record in records]
        name_key, index_key = (
            next((key for key in keys if all(key in record for record in records)), None)
            for keys in (NAME_KEYS, INDEX_KEYS)
        )
        if name_key is None:
            raise InputError(f"its records have none of the keys {format_first_items(NAME_KEYS)}")
        if index_key is None or not all(str(record[index_key]).isdecimal() for record in records):
            return [record[name_key] for record in records]
        pairs = [(record[index_key], record[name_key]) for record in records]
    elif all(
        isinstance(pair, list | tuple) and len(pair) == 2 and int in map(type, pair) for pair in records
    ):
        pairs = [pair if type(pair[0]) is int else pair[::-1] for pair in records]
    else:
        return records
    if len(mapping := {str(index): name for index, name in pairs}) < len(pairs):
        raise InputError("two classes have the same index")
    return mapping


def parse_json_class_names(value: Any, allow_one_based: bool = False) -> tuple[str, ...]:
    value = _unwrap_names(value)
    if isinstance(value, list) and value:
        value = _convert_records(value)
    if isinstance(value, dict):
        value = _sort_by_index({str(key): item for key, item in value.items()}, allow_one_based)
    if not isinstance(value, list) or not value:
        raise InputError("it contains no list of names, and no mapping from index to name")
    # Keras stores each ImageNet class as [synset, name].
    names = [", ".join(map(str, name)) if isinstance(name, list) else name for name in value]
    for index, name in enumerate(names):
        if type(name) not in (str, int):
            raise InputError(f"the name of class {index} is {name!r}, which is not a string")
    return tuple(" ".join(str(name).split()) for name in names)


def _sort_by_index(mapping: dict[str, Any], allow_one_based: bool) -> list[Any]:
    """`mapping` is from index to name or from name to index."""
    for start in range(1 + allow_one_based):
        indices = [str(index) for index in range(start, start + len(mapping))]
        names_by_index = {str(index): name for name, index in mapping.items()}
        # If both keys and values are indices, integer values are the indices: JSON keys are always strings.
        has_integer_values = all(type(index) is int for index in mapping.values())
        for candidate in (names_by_index, mapping) if has_integer_values else (mapping, names_by_index):
            if candidate.keys() == set(indices):
                return [candidate[index] for index in indices]
    if not any(text.isdecimal() for text in (*mapping, *names_by_index)):
        raise InputError(f"none of its keys {format_first_items(mapping)} contains a list of names")
    present_indices = mapping if any(map(str.isdecimal, mapping)) else names_by_index
    missing_indices = [str(index) for index in range(len(mapping)) if str(index) not in present_indices]
    raise InputError(
        f"the class indices must start at 0 without gaps, and {format_first_items(missing_indices)} are "
        "missing"
    )


def normalise_name(name: str) -> str:
    """Normalise the Unicode form, case, apostrophes and word separators of `name`."""
    return _SEPARATORS.sub(" ", normalize("NFKC", name).casefold().replace("’", "'")).strip()


class ClassFinder:
    def __init__(self, class_names: Sequence[str]) -> None:
        # An exact match has priority: ImageNet has both the classes "Cardigan" and "cardigan".
        self._by_full_name: dict[str, set[int]] = defaultdict(set)
        self._by_synonym: dict[str, set[int]] = defaultdict(set)
        self._by_normalised_name: dict[str, set[int]] = defaultdict(set)
        for index, name in enumerate(class_names):
            self._by_full_name[name].add(index)
            for synonym in filter(None, map(str.strip, (name, *SYNSET.sub(r"\g<0>,", name).split(",")))):
                self._by_synonym[synonym].add(index)
                self._by_normalised_name[normalise_name(synonym)].add(index)

    def find_indices(self, label: str) -> list[int]:
        """Return the indices of all classes that match `label`."""
        return sorted(
            self._by_full_name.get(label)
            or self._by_synonym.get(label)
            or self._by_normalised_name.get(normalise_name(label))
            or ()
        )
