"""Conversion of stored results from earlier run formats to the current one."""

from collections.abc import Mapping
from typing import Any

from fissure.engine.results.result import NO_BOUNDARY, Result

FORMAT_1_FIELDS = (
    "image", "label", "status", "queries", "prediction", "linf", "file", "target", "clean_prediction",
    "clean_score", "score", "attack", "attack_queries", "moves", "inherited_from", "detail",
)  # fmt: skip
# Format 1 had no `reason` column, and used this exact `detail` text as the code.
_FORMAT_1_REASONS = {"The label-only search never got the answer that it wanted.": NO_BOUNDARY}


def get_stored_fields(version: int) -> tuple[str, ...]:
    """Return the `Result` fields that run format `version` stores, in column order."""
    return FORMAT_1_FIELDS if version == 1 else Result._fields


def migrate_settings(
    stored_settings: Mapping[str, Any], current_settings: Mapping[str, Any]
) -> dict[str, Any]:
    """Adapt `stored_settings` to the stages that `auto` now selects. Common stages must still match."""
    if "auto" not in stored_settings.get("attack", "").split(" + "):
        return dict(stored_settings)
    parameters = {
        name: stored_settings["parameters"].get(name, current_values)
        for name, current_values in current_settings["parameters"].items()
    }
    return {**stored_settings, "parameters": parameters}


def migrate_result(values: Mapping[str, Any], version: int) -> Result:
    """Build a `Result` from a row of run format `version`."""
    result = Result(**values)
    if version == 1:
        return result._replace(reason=_FORMAT_1_REASONS.get(result.detail or ""), distance=result.linf)
    return result
