"""Resolution of `--target` to class indices."""

from fissure.engine.core.arrays import Integers
from fissure.engine.core.errors import InputError
from fissure.engine.data.class_resolver import ClassResolver
from fissure.engine.data.images import ImageDataset
from fissure.engine.preflight.label_mapping import require_in_range
from fissure.engine.preflight.result import PreflightResult


def resolve_targets(
    target: int | str | None, preflight: PreflightResult, images: ImageDataset
) -> Integers | int | None:
    """Return per-image class indices, one class index, or None if `target` is None or "random"."""
    if preflight.criterion:  # the criterion already includes the target
        return None
    class_count, label_mapping = preflight.decoder.classes, preflight.label_mapping
    if target == "random" and class_count is None:
        raise InputError("--target random needs the number of classes. Give their names with --classes.")
    if target is None or target == "random":
        return None
    if target == "labels":
        if label_mapping is None or label_mapping.targets is None:
            raise InputError(
                "--target labels needs a labels file with a known class for each image in a target column."
            )
        require_in_range(label_mapping.targets, class_count, images.names, "targets")
        return label_mapping.targets

    target_text, resolver = (
        str(target),
        ClassResolver(preflight.model.setup.class_names, class_count, preflight.model.open_set),
    )
    interpretations = resolver.list_interpretations([target_text])
    if not interpretations:
        raise InputError(f"--target: {resolver.create_mismatch_error([target_text])}.")
    interpretation = next(iter(interpretations))
    # Class names and synsets exclude the background class.
    listed_count = {"name": len(resolver.names), "synset": 1000}.get(interpretation, class_count)
    index = interpretations[interpretation][target_text] + (
        class_count - listed_count if class_count and listed_count else 0
    )
    if not 0 <= index < (class_count or 2**24):
        raise InputError(
            f"--target is {index}, but the model's classes are 0 to {(class_count or 2**24) - 1}."
        )
    return index
