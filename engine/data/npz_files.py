"""Image datasets in .npz files: the roles of the keys, and their splits."""

import re
from pathlib import Path

from fissure.engine.core.errors import InputError
from fissure.engine.data.array_files import StoredArray, list_archive_keys
from fissure.engine.data.dataset import StoredLabels
from fissure.engine.data.image_arrays import ImageArray
from fissure.engine.data.split_names import SplitRequest
from fissure.engine.data.text import format_first_items, wrap_read_errors

_SPLIT_NAMES = "train(?:ing)?|test(?:ing)?|val(?:id(?:ation)?)?|eval|dev"
_IMAGE_KEY = re.compile(r"x|images?|imgs?|data|inputs?|arr_0", re.IGNORECASE)
_LABEL_KEY = re.compile(r"y|y_true|labels?|arr_1", re.IGNORECASE)
_TARGET_KEY = re.compile(r"(y_)?targets?", re.IGNORECASE)


def _parse_key(key: str, requested_split: str | None) -> tuple[str, str]:
    """Split "x_test" or "test_x" into ("test", "x"). The split is "" if `key` has none."""
    names = _SPLIT_NAMES + (f"|{re.escape(requested_split)}" if requested_split else "")
    for pattern in (rf"(?P<split>{names})[_/-]?(?P<role>.+)", rf"(?P<role>.+?)[_/-]?(?P<split>{names})"):
        if match := re.fullmatch(pattern, key, re.IGNORECASE):
            return match["split"].lower(), match["role"]
    return "", key


class NpzImages(ImageArray):
    """An .npz file of images, optionally with labels and targets."""

    def __init__(self, path: Path, request: SplitRequest) -> None:
        self._path = path.absolute()
        parsed_keys = {key: _parse_key(key, request.name) for key in list_archive_keys(path)}

        def list_splits(pattern: re.Pattern[str]) -> list[str]:
            return sorted({split for split, role in parsed_keys.values() if pattern.fullmatch(role)})

        splits, notes = list_splits(_IMAGE_KEY), []
        self._roles = {key: role for key, (_, role) in parsed_keys.items()}
        if any(splits):
            self.split = request.choose_split(splits, list_splits(_LABEL_KEY).__contains__)
            notes = request.describe_choice(splits, self.split)
            # With several splits, a key without a split belongs to none of them.
            selected_splits = (self.split,) if splits[1:] else (self.split, "")
            self._roles = {
                key: role for key, (split, role) in parsed_keys.items() if split in selected_splits
            }
        key = next(iter(parsed_keys)) if len(parsed_keys) == 1 else self._find_key(_IMAGE_KEY, "images")
        key = key or self._find_key_by_rank()
        super().__init__(StoredArray(path, key))
        del self._roles[key]
        self.notes += notes

    def _find_key_by_rank(self) -> str:
        keys = [key for key in self._roles if len(StoredArray(self._path, key).shape) > 2]
        if len(keys) != 1:
            raise InputError(
                f"its keys are {format_first_items(self._roles) or 'none'}. "
                "Name the images x and the labels y"
            )
        return keys[0]

    def get_stored_labels(self, column: str | None = None) -> StoredLabels | None:
        with wrap_read_errors(f"the labels in {self._path}"):
            if column is None:
                label_key = self._find_key(_LABEL_KEY, "labels")
            elif not (label_key := next((k for k, role in self._roles.items() if column in (k, role)), None)):
                raise InputError(
                    f"--label-column is {column!r}, but the other keys are "
                    f"{format_first_items(self._roles, 20) or 'none'}"
                )
            keys = list(dict.fromkeys(filter(None, (label_key, self._find_key(_TARGET_KEY, "targets")))))
            arrays = [StoredArray(self._path, key).read_all() for key in keys]
        if unused_keys := [key for key in self._roles if key not in keys]:
            self.add_note(
                f"Not read from {self._path.name}: {format_first_items(unused_keys)}. "
                "--label-column selects the key of the labels."
            )
        if not keys:
            return None
        return StoredLabels(f"{keys[0]} in {self._path.name}", arrays[0], arrays[1] if keys[1:] else None)

    def _find_key(self, pattern: re.Pattern[str], description: str) -> str | None:
        keys = [key for key, role in self._roles.items() if pattern.fullmatch(role)]
        if len(keys) > 1:
            hint = "Choose one with --label-column" if pattern is _LABEL_KEY else "Keep one"
            raise InputError(f"any of {format_first_items(keys)} could be the {description}. {hint}")
        return keys[0] if keys else None
