"""Recognition of split names such as train and test, and the choice among a dataset's splits."""

import re
from collections.abc import Callable, Collection
from typing import NamedTuple

from fissure.engine.core.errors import InputError
from fissure.engine.data.text import format_first_items

SPLIT_WORD = re.compile(
    r"(?<![a-z])(?:(?P<train>train(?:ing)?)|(?P<test>test(?:ing)?)|(?P<validation>val(?:id(?:ation)?)?|eval|dev))"
    r"(?=set|data|[^a-z]|$)",
    re.IGNORECASE,
)


def get_split_kind(name: str) -> str | None:
    """Return "train", "validation", "test" or None."""
    match = SPLIT_WORD.search(name)
    return match.lastgroup if match else None


class SplitRequest(NamedTuple):
    name: str | None = None
    """The value of `--split`."""
    held_out: bool = False
    """If True and `name` is None, prefer the test split to the training split."""

    def choose_split(self, names: Collection[str], has_labels: Callable[[str], bool]) -> str:
        """Return one of `names`. Among held-out splits, one with labels has priority."""
        if self.name is None and len(names) == 1:
            return next(iter(names))
        if self.name is not None:
            kind = get_split_kind(self.name) if SPLIT_WORD.fullmatch(self.name) else None
            matches = [name for name in names if name.casefold() == self.name.casefold()] or [
                name for name in names if kind and get_split_kind(name) == kind
            ]
            if len(matches) != 1:
                raise InputError(
                    f"--split is {self.name!r}, but the splits are {format_first_items(names, 20)}"
                )
            return matches[0]
        groups = [
            group
            for kind in (("test", "validation") if self.held_out else ("train",))
            if (group := [name for name in names if get_split_kind(name) == kind])
        ]
        group = next((group for group in groups if has_labels(group[0])), groups[0] if groups else [])
        if len(group) != 1:
            raise InputError(f"its splits are {format_first_items(names, 20)}. Choose one with --split")
        return group[0]

    def describe_choice(self, names: Collection[str], selected_split: str) -> list[str]:
        """Return a note, unless the user chose the split or there is only one."""
        if self.name is not None or len(names) == 1:
            return []
        return [
            f"The data has the splits {format_first_items(names)}, and only {selected_split!r} is used. "
            "Choose another with --split."
        ]
