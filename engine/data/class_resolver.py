"""Resolution of label strings to class indices."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence

from fissure.engine.core.errors import InputError
from fissure.engine.data.class_names import SYNSET, ClassFinder, normalise_name
from fissure.engine.data.synsets import SYNSET_INDEX
from fissure.engine.data.text import format_first_items

NUMBER = re.compile(r"[+-]?\d{1,15}(\.\d*|,\d\d?)?(e[+-]?\d\d?)?", re.IGNORECASE)
_PLACEHOLDERS = {"", "?", "na", "n/a", "#n/a", "nan", "null"}
_MISMATCH_HINT = "Give the model's class names with --classes FILE, or use class indices, or --labels none"


def parse_integer(text: str) -> int | None:
    """Parse "3", "03", "3.0", "3,0" or "3.0e+00" as 3. Return None if `text` is not an integer."""
    if not NUMBER.fullmatch(text):
        return None
    number = float(text.replace(",", "."))
    return int(number) if number.is_integer() and abs(number) < 2**53 else None


class ClassResolver:
    """Resolves labels using the model's class names and class count, where available."""

    def __init__(
        self, names: Sequence[str] | None, count: int | None, open_set: Callable[[str], int] | None = None
    ) -> None:
        """`open_set` maps any name to an index, for a model that outputs names and has no class list."""
        self._open_set, self.is_open = open_set, open_set is not None
        self.names = names or ()
        self._class_count = count or len(self.names)
        self._finder = ClassFinder(self.names)

    def list_interpretations(self, labels: Collection[str]) -> dict[str, dict[str, int]]:
        """Return the label-to-index mappings that resolve all `labels`, the most plausible first."""
        if self._open_set:
            return {} if "" in labels else {"name": {label: self._open_set(label) for label in labels}}
        interpretations = {}
        for kind, resolve_label in (
            ("name", self._resolve_name),
            ("index", parse_integer),
            ("synset", self._resolve_synset),
        ):
            indices = {label: index for label in labels if (index := resolve_label(label)) is not None}
            if len(indices) == len(labels):
                interpretations[kind] = indices
        if "index" in interpretations and interpretations.get("name") == interpretations["index"]:
            del interpretations["name"]
        return interpretations

    def covers_all_classes(self, label_count: int) -> bool:
        return self._class_count in (0, label_count) or (self._class_count, label_count) == (1001, 1000)

    def may_be_classes(self, labels: Collection[str]) -> bool:
        """Whether a column with the distinct values `labels` could be the label column."""
        mappings = self.list_interpretations(labels)
        if mappings.keys() == {"index"}:
            return len(labels) > 1 and max(mappings["index"].values()) <= (self._class_count or 2**24)
        is_text = not any(map(NUMBER.fullmatch, labels))
        return len(labels) > 1 and bool(mappings or (is_text and self.index_by_sort_order(labels)))

    def index_by_numeric_order(self, label_counts: Mapping[str, int]) -> dict[str, dict[str, int]]:
        """Interpret numbers that cannot be indices, such as 10, 20 and 50, as the names of all classes."""
        if (
            self._open_set
            or len(label_counts) != self._class_count
            or not all(map(NUMBER.fullmatch, label_counts))
        ):
            return {}
        value_by_label = {label: float(label.replace(",", ".")) for label in label_counts}
        sorted_values = sorted(value_by_label.values())
        is_shifted_range = any(
            sorted_values == list(range(start, start + self._class_count)) for start in (-1, 0, 1)
        )
        invalid_count = sum(
            count
            for label, count in label_counts.items()
            if not (value_by_label[label].is_integer() and 0 <= value_by_label[label] < self._class_count)
        )
        # A single invalid label is more likely a typing error.
        if is_shifted_range or invalid_count < 2 or len(set(sorted_values)) < len(sorted_values):
            return {}
        return {
            "number-order": {
                label: index
                for index, label in enumerate(sorted(value_by_label, key=value_by_label.__getitem__))
            },
            "name-order": {label: index for index, label in enumerate(sorted(value_by_label))},
        }

    def index_by_sort_order(self, labels: Collection[str]) -> dict[str, int] | None:
        """Index `labels` in lexicographic order, as training libraries do, if they cover all classes."""
        normalised_labels = set(map(normalise_name, labels))
        if (
            self._open_set
            or not self.covers_all_classes(len(labels))
            or len(labels) < 2
            or len(normalised_labels) < len(labels)
            or normalised_labels & _PLACEHOLDERS
        ):
            return None
        return {label: index for index, label in enumerate(sorted(labels))}

    def create_mismatch_error(self, labels: Collection[str]) -> InputError:
        """Create the error that explains why `labels` have no interpretation."""
        unknown_labels = [label for label in labels if not self.list_interpretations([label])]
        for label in unknown_labels:
            if len(indices := self._finder.find_indices(label)) > 1:
                return InputError(
                    f"{label!r} may be class {' or '.join(map(str, indices))}. {_MISMATCH_HINT}"
                )
        if not unknown_labels:
            non_numeric_labels = [label for label in labels if parse_integer(label) is None]
            return InputError(
                f"{format_first_items(non_numeric_labels)} are mixed with other label types. Use indices "
                "or names"
            )
        if self.names:
            detail = f"the model's classes are {format_first_items(self.names)}"
        else:
            detail = f"the model does not name its {self._class_count or 'own'} classes"
        return InputError(
            f"no class is known for {format_first_items(unknown_labels)}; {detail}. {_MISMATCH_HINT}"
        )

    def _resolve_name(self, label: str) -> int | None:
        number = parse_integer(label)
        indices = self._finder.find_indices(label) or (
            [] if number is None else self._finder.find_indices(str(number))
        )
        return indices[0] if len(indices) == 1 else None

    def _resolve_synset(self, label: str) -> int | None:
        synset = SYNSET.match(label.lower())
        return SYNSET_INDEX.get(synset[0]) if synset and self._class_count in (0, 1000, 1001) else None
