"""Loading of labels from a file, an array or class directories."""

import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fissure.engine.core.arrays import Integers
from fissure.engine.core.errors import InputError
from fissure.engine.data.array_files import StoredArray
from fissure.engine.data.class_name_files import read_class_names
from fissure.engine.data.class_resolver import NUMBER, ClassResolver
from fissure.engine.data.dataset import ImageDataset, StoredLabels, stack_labels
from fissure.engine.data.matching import RawLabels, match_by_order, match_rows
from fissure.engine.data.tables import read_table
from fissure.engine.data.text import format_first_items, wrap_read_errors

__all__ = ["Labels", "read_class_names", "read_labels"]

_GROUPED_NUMBER = re.compile(r"[1-9]\d?[.,\s]\d{3}")
_LIST_SYNTAX = re.compile(r"""[][|;'"]|, |(?<=\d) (?=\d)""")
_SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "test", "testing"}


@dataclass(frozen=True)
class Labels:
    interpretations: dict[str, Integers]
    """The distinct plausible mappings of the labels to class indices, the most plausible first."""
    texts: Sequence[str]
    """The unparsed label of each image."""
    target_interpretations: dict[str, Integers]
    """The target column's class indices, keyed like `interpretations`."""
    source: str
    notes: list[str]
    class_names: dict[str, dict[int, str]]
    """For each key of `interpretations`, a mapping from class index to the dataset's class name."""

    @property
    def targets(self) -> Integers | None:
        """The most plausible interpretation of the target column, or None if there is none."""
        return next(iter(self.target_interpretations.values()), None)


def is_table_path(labels: object) -> bool:
    is_path = isinstance(labels, str | os.PathLike) and str(labels) != "none"
    return is_path and not str(labels).lower().endswith(".npy")


def select_stored_labels(images: ImageDataset, labels: object, column: str | None) -> StoredLabels | None:
    """Return the labels stored with `images` if `labels` is None. A `column` requires them or a table."""
    stored_labels = images.get_stored_labels(column) if labels is None else None
    if column is not None and not (is_table_path(labels) or stored_labels):
        raise InputError(
            f"--label-column is {column!r}, but there is no label table. Give one with --labels."
        )
    return stored_labels


def read_labels(
    images: ImageDataset,
    labels: Path | str | ArrayLike | None,
    class_names: Sequence[str] | None,
    class_count: int | None,
    open_set: Callable[[str], int] | None = None,
    column: str | None = None,
) -> Labels | None:
    """Read `labels`, falling back to stored labels, then class directories. "none" returns None."""
    resolver = ClassResolver(class_names, class_count, open_set)
    is_file = isinstance(labels, str | os.PathLike)
    stored_labels = select_stored_labels(images, labels, column)
    if is_file and str(labels) == "none":
        return None
    if isinstance(labels, str | os.PathLike):
        path = Path(labels)
        with wrap_read_errors(f"the labels in {path}"):
            if is_table_path(labels):
                raw_labels = match_rows(
                    read_table(path, column), images.names, not images.has_file_names, column,
                    resolver.may_be_classes,
                )  # fmt: skip
            else:
                raw_labels = _convert_arrays(images, StoredArray(path).read_all())
            return _interpret_labels(raw_labels, images, resolver, path.name)
    if labels is not None:
        with wrap_read_errors("the labels"):
            return _interpret_labels(_convert_arrays(images, labels), images, resolver, "the labels argument")
    if stored_labels:
        with wrap_read_errors(f"the labels {stored_labels.source}"):
            raw_labels = _convert_arrays(images, stored_labels.labels, stored_labels.targets)
            raw_labels = raw_labels._replace(class_names=stored_labels.class_names)
            return _interpret_labels(raw_labels, images, resolver, stored_labels.source)
    with wrap_read_errors("the directory names as labels"):
        return _infer_directory_labels(images, resolver)


def _convert_arrays(images: ImageDataset, labels: Any, targets: Any = None) -> RawLabels:
    texts = _convert_to_strings(labels, len(images))
    notes = match_by_order(len(texts), images.names, not images.has_file_names)
    return RawLabels(texts, None if targets is None else _convert_to_strings(targets, len(images)), notes)


def _convert_to_strings(values: Any, image_count: int) -> list[str]:
    array = stack_labels(values) if isinstance(values, list) else np.asarray(values)
    if array.size == image_count == max(array.shape, default=1):
        array = array.reshape(image_count)
    elif array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    elif array.ndim == 2 and ((array == 1).sum(axis=1) == 1).all() and np.count_nonzero(array) == len(array):
        array = array.argmax(axis=1)
    if array.ndim != 1 or (array.dtype.kind == "O" and any(map(np.ndim, array))):
        raise InputError(
            f"an array of shape {array.shape} is neither one label per image nor one-hot rows. "
            "For several labels per image, pass --task multilabel"
        )
    if array.dtype.kind in "bS":
        array = array.astype(np.int64) if array.dtype.kind == "b" else np.char.decode(array, "utf-8")
    return ["" if value is None else str(value).strip() for value in array.tolist()]


def _interpret_labels(
    raw_labels: RawLabels, images: ImageDataset, resolver: ClassResolver, source: str
) -> Labels:
    texts, targets, notes, class_names = raw_labels
    _require_all_labelled(texts, images, " ".join(["Label them, or move them out of the data.", *notes]))
    if class_names:
        return _interpret_named_indices(raw_labels, resolver, source)
    unique_labels = Counter(texts)
    if any(map(str.isdecimal, unique_labels)) and (
        grouped_numbers := list(filter(_GROUPED_NUMBER.fullmatch, unique_labels))
    ):
        raise InputError(
            f"{format_first_items(grouped_numbers)} may or may not be thousands. Write indices with digits "
            "alone"
        )
    mappings = resolver.list_interpretations(unique_labels)
    if "name" not in mappings and (ordered_mappings := resolver.index_by_numeric_order(unique_labels)):
        mappings |= ordered_mappings
        notes.append(f"The labels {format_first_items(unique_labels)} are read as class names, not indices.")
    is_non_numeric = not any(map(NUMBER.fullmatch, unique_labels))
    if (
        not mappings
        and is_non_numeric
        and not resolver.names
        and (index_by_label := resolver.index_by_sort_order(unique_labels))
    ):
        mappings = {"name-order": index_by_label}
    if not mappings:
        tokens = {token.strip() for label in unique_labels for token in _LIST_SYNTAX.split(label)} - {""}
        if tokens and resolver.list_interpretations(tokens):
            raise InputError("its cells list several classes. For such a model, pass --task multilabel")
        raise resolver.create_mismatch_error(unique_labels)
    target_mappings = {}
    if targets is not None:
        distinct_targets = set(targets)
        target_mappings = {
            key: mappings[key] for key in mappings if distinct_targets <= mappings[key].keys()
        } | resolver.list_interpretations(distinct_targets)
        if not target_mappings or len(targets) != len(texts):
            target_mappings = {}
            notes.append("The targets are not read, because not every image has a known class as its target.")
    target_interpretations = {
        key: _map_to_indices(targets or [], indices) for key, indices in target_mappings.items()
    }
    interpretations = _deduplicate_interpretations(texts, mappings)
    return Labels(interpretations, texts, target_interpretations, source, notes, _invert_mappings(mappings))


def _interpret_named_indices(raw_labels: RawLabels, resolver: ClassResolver, source: str) -> Labels:
    """Interpret indices into the data's own class list, whose order may differ from the model's."""
    texts, _, notes, class_names = raw_labels
    names = {str(index): name for index, name in enumerate(class_names)}
    if invalid_indices := sorted(set(texts) - names.keys()):
        raise InputError(
            f"{format_first_items(invalid_indices)} are not indices of its {len(names)} class names"
        )
    used_names = {text: names[text] for text in dict.fromkeys(texts)}
    mappings = {
        key: {text: indices[name] for text, name in used_names.items()}
        for key, indices in resolver.list_interpretations(dict.fromkeys(used_names.values())).items()
    }
    if resolver.covers_all_classes(len(names)) and not resolver.is_open:
        if resolver.names and not mappings:
            notes.append("The data's class names are not the model's, so they are matched by their order.")
        mappings["stored-order"] = {text: int(text) for text in names}
        if not resolver.names and (index_by_label := resolver.index_by_sort_order(class_names)):
            mappings["name-order"] = {text: index_by_label[name] for text, name in names.items()}
    if not mappings:
        raise resolver.create_mismatch_error(dict.fromkeys(used_names.values()))
    names_by_index = {
        key: {index: names[text] for index, text in inverse_mapping.items()}
        for key, inverse_mapping in _invert_mappings(mappings).items()
    }
    interpretations = _deduplicate_interpretations(texts, mappings)
    return Labels(interpretations, [names[text] for text in texts], {}, source, notes, names_by_index)


def _invert_mappings(mappings: dict[str, dict[str, int]]) -> dict[str, dict[int, str]]:
    """Invert each label-to-index mapping, except those that parse the labels as indices."""
    return {
        key: {index: label for label, index in mapping.items()}
        for key, mapping in mappings.items()
        if key not in ("index", "folder-number")
    }


def _infer_directory_labels(images: ImageDataset, resolver: ClassResolver) -> Labels | None:
    parents = [name.rpartition("/")[0] for name in images.names]
    parts_by_parent = {parent: parent.split("/") if parent else [] for parent in dict.fromkeys(parents)}

    def get_level_names(depth: int) -> set[str]:
        return {path[depth] if depth < len(path) else "" for path in parts_by_parent.values()}

    def is_wrapper_level(depth: int) -> bool:
        # In an open set any name is a valid class, so the deepest directories are the classes.
        is_class = (
            get_level_names(depth + 1) == {""}
            if resolver.is_open
            else bool(resolver.list_interpretations(get_level_names(depth)))
        )
        is_single_or_splits = (
            len(get_level_names(depth)) == 1 or set(map(str.lower, get_level_names(depth))) <= _SPLIT_NAMES
        )
        return get_level_names(depth) == {""} or (is_single_or_splits and not is_class)

    # Descend through wrapper directories such as images/, or train/ and test/.
    depth = 0
    while is_wrapper_level(depth):
        if get_level_names(depth) == {""}:
            return None
        depth += 1
    class_by_parent = {parent: "".join(path[depth : depth + 1]) for parent, path in parts_by_parent.items()}
    texts = [class_by_parent[parent] for parent in parents]
    _require_all_labelled(texts, images, "Move them into class directories, or give --labels FILE")

    class_directories = sorted(get_level_names(depth))
    mappings = {
        "folder-number" if key == "index" else key: indices
        for key, indices in resolver.list_interpretations(class_directories).items()
    }
    all_directories = {
        directory.rpartition("/")[2] for directory in images.directories if directory.count("/") == depth
    }
    notes = []
    if index_by_label := resolver.index_by_sort_order(class_directories) or resolver.index_by_sort_order(
        all_directories.union(class_directories)
    ):
        if resolver.names and not mappings:
            notes.append(
                "The directory names are not the model's class names, so they are indexed in sort order."
            )
        mappings["folder-order"] = index_by_label
    if "name" not in mappings:
        mappings |= resolver.index_by_numeric_order(Counter(texts))
    if not mappings:
        raise resolver.create_mismatch_error(class_directories)
    interpretations = _deduplicate_interpretations(texts, mappings)
    return Labels(interpretations, texts, {}, "class folders", notes, _invert_mappings(mappings))


def _require_all_labelled(texts: list[str], images: ImageDataset, hint: str) -> None:
    if "" in texts:
        unlabelled_names = [name for name, text in zip(images.names, texts, strict=True) if not text]
        raise InputError(f"these images have no label: {format_first_items(unlabelled_names)}. {hint}")


def _map_to_indices(texts: list[str], index_by_label: dict[str, int]) -> Integers:
    return np.fromiter(map(index_by_label.__getitem__, texts), np.int64, len(texts))


def _deduplicate_interpretations(
    texts: list[str], mappings: dict[str, dict[str, int]]
) -> dict[str, Integers]:
    interpretations: dict[str, Integers] = {}
    for key, index_by_label in mappings.items():
        indices = _map_to_indices(texts, index_by_label)
        if not any(np.array_equal(indices, existing) for existing in interpretations.values()):
            interpretations[key] = indices
    return interpretations
