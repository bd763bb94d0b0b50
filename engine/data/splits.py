"""Selection of the held-out split of a dataset with several splits, such as train/ and test/."""

import os
from collections import defaultdict
from collections.abc import Iterable

from fissure.engine.core.errors import InputError
from fissure.engine.data.image_files import ImageFiles
from fissure.engine.data.images import ImageDataset, ImageSource, open_images
from fissure.engine.data.split_names import SPLIT_WORD, SplitRequest
from fissure.engine.data.text import wrap_read_errors

ALL_SPLITS = "all"
"""The value of `--split` that pools the directories of all splits."""


def open_evaluation_images(source: ImageSource, split: str | None = None) -> ImageDataset:
    """Like `open_images`, but select `split`, or by default the held-out split."""
    request = SplitRequest(split, held_out=True)
    images = open_images(source, request)
    if isinstance(images, ImageFiles) and isinstance(source, str | os.PathLike) and images.directories:
        with wrap_read_errors(f"the images in {source}"):
            return _select_directory(images, request)
    if split is not None and images.split is None:
        raise InputError(f"--split is {split!r}, but the data has no splits.")
    return images


def reopen_evaluation_images(source: ImageSource, split: str | None) -> ImageDataset:
    """Open the images of a finished run. Files keep their names in any split, so all directories are read."""
    return open_images(source, SplitRequest(split, held_out=True))


def _select_directory(images: ImageFiles, request: SplitRequest) -> ImageFiles:
    if request.name == ALL_SPLITS:
        return images
    paths = [tuple(name.split("/")[:-1]) for name in images.names]
    depth, directories = _find_split_directories(set(paths))
    if request.name is None and "train" not in directories:
        if directories:
            names = " and ".join(sorted(directories.values()))
            images.notes.append(f"The splits {names} are pooled. Choose one with --split.")
        return images
    if not directories:
        depth = min((path.index(request.name) for path in set(paths) if request.name in path), default=0)
    indices_by_name = defaultdict(list)
    for index, path in enumerate(paths):
        if len(path) > depth and (request.name is not None or path[depth] in directories.values()):
            indices_by_name[path[depth]].append(index)
    # A competition's test split has no class directories, and so no labels.
    selected_split = request.choose_split(
        indices_by_name, lambda name: len(paths[indices_by_name[name][0]]) > depth + 1
    )
    indices = indices_by_name[selected_split]
    subset = images.select_subset(indices)
    subset.split = selected_split
    if request.name is None:
        subset.notes.append(
            f"The data has splits, so only the {len(indices):,} of {len(images):,} images under "
            f"{selected_split}/ are used. Choose another, such as {directories['train']}, with --split."
        )
    return subset


def _find_split_directories(paths: Iterable[tuple[str, ...]]) -> tuple[int, dict[str, str]]:
    """Return the minimum depth with several splits, and each split's directory name.

    The names must differ only in the split keyword: "bullet train" and "test tube" are classes.
    """
    groups: dict[tuple[int, str], dict[str, str]] = defaultdict(dict)
    for depth, name in sorted({entry for path in paths for entry in enumerate(path)}):
        if (match := SPLIT_WORD.search(name)) and match.lastgroup:
            groups[depth, SPLIT_WORD.sub("/", name).lower()][match.lastgroup] = name
    return next(((depth, names) for (depth, _), names in groups.items() if len(names) > 1), (0, {}))
