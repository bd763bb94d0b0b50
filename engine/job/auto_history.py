"""Attack exclusions that make `auto` select the same search as a stored run or a baseline."""

from collections.abc import Mapping, Sequence
from typing import Any


def list_excluded_attacks(
    requested_names: Sequence[str], earlier_settings: Mapping[str, Any]
) -> frozenset[str]:
    """Return the attacks that `auto` must exclude to match `earlier_settings`, which come from the stored run
    or the baseline.
    """
    earlier_stages = earlier_settings.get("parameters", {})
    began_with_mosaic = "mosaic" in earlier_stages and "thompson" not in earlier_stages
    return frozenset([*requested_names, *["thompson"] * began_with_mosaic])
