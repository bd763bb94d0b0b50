"""Parsers for the values of command-line options."""

import math
from collections.abc import Iterable
from fractions import Fraction

from fissure.engine.core.errors import InputError


def parse_number(text: str | float, flag: str) -> float:
    """Parse a decimal, or a fraction such as 8/255."""
    numerator, separator, denominator = str(text).partition("/")
    try:
        number = float(numerator) / float(denominator) if separator else float(numerator)
    except ValueError, ZeroDivisionError:
        number = math.nan
    if not math.isfinite(number):
        raise InputError(f"{flag} is {text!r}. Give a number such as 0.03, or a fraction such as 8/255.")
    return number


def parse_eps(text: str | float | Fraction) -> float:
    eps = parse_number(str(text), "--eps")
    if not 0 <= eps < 1:
        hint = f" For {eps:g} grey levels, write {eps:g}/255." if 1 <= eps < 255 else ""
        raise InputError(
            f"--eps is {text}, but it is a fraction of the pixel range, from 0 to below 1.{hint}"
        )
    return eps


def parse_fraction(text: str | float, flag: str) -> float:
    """Parse a fraction such as 0.4, or a percentage such as 40%."""
    is_percentage = str(text).strip().endswith("%")
    fraction = parse_number(str(text).strip().removesuffix("%"), flag) / (100 if is_percentage else 1)
    if not 0 <= fraction <= 1:
        raise InputError(f"{flag} is {text}. Give a fraction such as 0.4, or a percentage such as 40%.")
    return round(fraction, 12) if is_percentage else fraction  # so that 14.3% == 143 / 1000


def parse_numbers(text: str, flag: str) -> tuple[float, ...]:
    return tuple(
        parse_number(token, flag) for token in text.strip("()[] ").replace(",", " ").split() or [text]
    )


def parse_size(text: str) -> tuple[int, int]:
    """Parse `H,W`, `HxW`, or one integer for both, into (height, width)."""
    dimensions = text.lower().replace("x", " ").replace(",", " ").split()
    if len(dimensions) not in (1, 2) or not all(dimension.isdecimal() for dimension in dimensions):
        raise InputError(f"--size is {text!r}. Give the height and the width, such as 224,224.")
    return int(dimensions[0]), int(dimensions[-1])


def parse_assignments(texts: Iterable[str]) -> dict[str, str]:
    assignments: dict[str, str] = {}
    for text in texts:
        key, separator, value = (token.strip() for token in text.partition("="))
        if not (key and separator and value):
            raise InputError(f"--set is {text!r}. Write it as KEY=VALUE.")
        if assignments.setdefault(key.replace("-", "_"), value) != value:
            previous_value = assignments[key.replace("-", "_")]
            raise InputError(f"--set gives {key} two different values: {previous_value!r} and {value!r}.")
    return assignments
