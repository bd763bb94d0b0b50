"""Range checks for the values of flags."""

import math
import numbers

from fissure.engine.core.errors import InputError


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def require_in_range(
    name: str, value: object, minimum: float, maximum: float = math.inf, integer: bool = False
) -> None:
    """Raise InputError unless `value`, given for the keyword `name`, is a number within the bounds."""
    is_number = isinstance(value, numbers.Real) and (isinstance(value, numbers.Integral) or not integer)
    if not (is_number and minimum <= value <= maximum):  # type: ignore[operator]
        bounds_text = f"of at least {minimum}" if maximum >= 2**63 else f"from {minimum} to {maximum:,}"
        type_name = "whole number" if integer else "number"
        raise InputError(f"{format_flag(name)} is {value!r}. Give a {type_name} {bounds_text}.")
