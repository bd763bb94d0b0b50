"""`--pairs`: images that must, or must not, match a reference image."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fissure.engine.core.arrays import Shape
from fissure.engine.core.errors import InputError
from fissure.engine.data.class_names import normalise_name
from fissure.engine.data.class_resolver import parse_integer
from fissure.engine.data.dataset import EncodedImage, ImageDataset
from fissure.engine.data.matching import ImageFinder, require_unambiguous
from fissure.engine.data.scan import IMAGE_EXTENSION
from fissure.engine.data.tables import Table, normalise_heading, read_table
from fissure.engine.data.text import format_first_items, wrap_read_errors

type PairSource = str | Path | Iterable[Sequence[Any]]

_MATCH_HEADINGS = (
    *("match", "matches", "ismatch", "mustmatch", "same", "issame", "duplicate", "isduplicate", "genuine"),
    *("label", "target", "y"),
)
_REFERENCE_HEADINGS = ("reference", "referenceimage", "ref", "gallery", "template")
_MATCH_VALUES = {
    **dict.fromkeys(("1", "true", "yes", "match", "same"), True),
    **dict.fromkeys(("0", "-1", "false", "no", "no match", "mismatch", "different"), False),
}
_TWO_FILE_NAMES = re.compile(rf"(?P<a>.*?{IMAGE_EXTENSION.pattern})\s+(?P<b>.+)", re.IGNORECASE)
_USAGE_HINT = "Give the columns image, reference and match (1 or 0)"


class Pair(NamedTuple):
    image_index: int
    reference_index: int
    must_match: bool


class PairedImages(ImageDataset):
    """A dataset with one item per pair: the first image, with the second as its `reference`."""

    def __init__(
        self, images: ImageDataset, pairs: Sequence[Pair], source: str, names: Sequence[str] = ()
    ) -> None:
        self._images, self.pairs, self.source = images, pairs, source
        self.notes, self.split, self.has_file_names = images.notes, images.split, images.has_file_names
        self.names = names or list(_generate_pair_names(images, pairs))

    def fetch(self, index: int) -> EncodedImage:
        image_index, reference_index, _ = self.pairs[index]
        reference = self._images.get_name(reference_index), self._images.fetch(reference_index)
        return self._images.fetch(image_index)._replace(reference=reference)

    def get_native_shape(self, start: int = 0) -> Shape:
        return self._images.get_native_shape(self.pairs[start].image_index)


def _generate_pair_names(images: ImageDataset, pairs: Iterable[Pair]) -> Iterator[str]:
    """Yield each pair's image name, with the suffix #2, #3 and so on for a repeated image."""
    occurrences = Counter[int]()
    for index, _, _ in pairs:
        occurrences[index] += 1
        yield images.names[index] + f"#{occurrences[index]}" * (occurrences[index] > 1)


def restore_pairs(images: ImageDataset, rows: Iterable[tuple[str, str]]) -> PairedImages:
    """Rebuild the pairs of a run from its `image` and `reference` columns."""
    indices, pairs, names = {name: index for index, name in enumerate(images.names)}, [], []
    for name, reference in rows:
        image = name if name in indices else name.rpartition("#")[0] or name
        if missing_names := [member for member in (image, reference) if member not in indices]:
            raise InputError(
                f"The data has no image {missing_names[0]}. Give the run's own images with --data."
            )
        pairs.append(Pair(indices[image], indices[reference], True))
        names.append(name)
    return PairedImages(images, pairs, "the run", names)


def open_pairs(images: ImageDataset, source: PairSource) -> PairedImages:
    """`source` is a table, or rows of (image, reference, match). Images are given by name or row index."""
    if isinstance(source, str | os.PathLike):
        with wrap_read_errors(f"the pairs in {source}"):
            columns = _select_columns(read_table(Path(source), "match"), images)
            return PairedImages(images, _parse_pairs(images, *columns), Path(source).name)
    with wrap_read_errors("the pairs"):
        rows = [list(map(str, _list_items(row))) for row in _list_items(source)]
        if {len(row) for row in rows} != {3}:
            raise InputError("each must be a tuple (image, reference, match)")
        return PairedImages(images, _parse_pairs(images, *map(list, zip(*rows, strict=True))), "pairs")


def _list_items(value: object) -> list[object]:
    """Return no items for a scalar, a string or a mapping, whose keys would be read as values."""
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | Mapping) else []


def _parse_match(cell: str) -> bool | None:
    number = parse_integer(cell)
    return _MATCH_VALUES.get(normalise_name(cell) if number is None else str(number))


def _select_columns(table: Table, images: ImageDataset) -> list[list[str]]:
    """Return the cells of the image, reference and match columns."""
    finder, columns, headings = ImageFinder(images.names), table.columns, table.raw_headings
    if not headings and len(columns) == 2:  # `read_table` parses "a.png b.png 1" as two cells
        matches = list(map(_TWO_FILE_NAMES.fullmatch, columns[0]))
        if all(matches):
            columns = [*([match[group] for match in matches if match] for group in ("a", "b")), columns[1]]
    if not headings and len(columns[0]) > 1 and max(finder.find_indices([c[0] for c in columns])) < 0:
        headings, columns = [cells[0] for cells in columns], [cells[1:] for cells in columns]
    keys = list(map(normalise_heading, headings))
    indices = [index for index, cells in enumerate(columns) if (keys[index] if keys else any(cells))]
    if keys:
        match_column = next((keys.index(key) for key in _MATCH_HEADINGS if key in keys), None)
    else:
        flag_columns = [index for index in indices if None not in map(_parse_match, set(columns[index]))]
        match_column = flag_columns[-1] if flag_columns and len(indices) > 2 else None
    if match_column is None:
        raise InputError(f"no column says whether a pair must match. {_USAGE_HINT}")
    indices.remove(match_column)
    if len(indices) > 2:
        indices = [index for index in indices if max(finder.find_indices(columns[index])) >= 0]
    if len(indices) != 2:
        raise InputError(f"{len(indices)} column(s) name images, and a pair needs 2. {_USAGE_HINT}")
    if keys and keys[indices[0]] in _REFERENCE_HEADINGS:
        indices.reverse()
    return [columns[index] for index in (*indices, match_column)]


def _parse_pairs(
    images: ImageDataset, names: list[str], references: list[str], matches: list[str]
) -> list[Pair]:
    if invalid_cells := [cell for cell in dict.fromkeys(matches) if _parse_match(cell) is None]:
        raise InputError(f"the match column contains {format_first_items(invalid_cells)}. Use 1 and 0")
    if {0, -1} <= set(map(parse_integer, matches)):
        raise InputError("the match column contains both 0 and -1. Use 1 and 0")
    cells = [*names, *references]
    if not images.has_file_names:
        cells = [cell if (row := parse_integer(cell)) is None else str(row) for cell in cells]
    indices = ImageFinder(images.names).find_indices(cells)
    require_unambiguous(cells, indices, [])
    if unknown_cells := dict.fromkeys(cell for cell, index in zip(cells, indices, strict=True) if index < 0):
        raise InputError(
            f"the data has no image {format_first_items(unknown_cells)}. It has "
            f"{format_first_items(images.names)}"
        )
    must_match: dict[tuple[int, int], bool] = {}
    for image, reference, cell in zip(indices[: len(names)], indices[len(names) :], matches, strict=True):
        is_match = bool(_parse_match(cell))
        if must_match.setdefault((image, reference), is_match) != is_match:
            raise InputError(
                f"{images.names[image]} and {images.names[reference]} are listed as both 1 and 0"
            )
    if len(must_match) < len(names):
        images.add_note(f"{len(names) - len(must_match)} repeated pair(s) are attacked once.")
    return [Pair(*key, is_match) for key, is_match in must_match.items()]
