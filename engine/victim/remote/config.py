"""The kinds of model source, and the rate limit, query limit, timeout and retry settings."""

import math
import re
from dataclasses import dataclass, fields
from pathlib import Path

from fissure.engine.core.errors import InputError
from fissure.engine.core.validation import format_flag, require_in_range

PYTHON_SOURCE = re.compile(r"(.+\.py)(?::([\w.]*))?", re.DOTALL)

TOKEN_VARIABLE = "FISSURE_TOKEN"


def is_url(source: object) -> bool:
    return isinstance(source, str) and bool(re.match(r"[a-z][a-z0-9+]+://", source, re.IGNORECASE))


def is_python_source(source: object) -> bool:
    """True for `file.py:function`, and for `file.py`, which lacks the function's name."""
    return (
        isinstance(source, str | Path) and not is_url(source) and bool(PYTHON_SOURCE.fullmatch(str(source)))
    )


def is_callable_source(source: object) -> bool:
    return callable(source) or is_python_source(source)


@dataclass(frozen=True)
class ClientConfig:
    max_rate: float = math.inf
    """The maximum number of queries per second."""
    max_queries: float = 1_000_000
    """Limit on the images sent per invocation, including preflight checks and retries."""
    timeout: float = 60
    retries: int = 6
    workers: int = 16
    """The maximum number of concurrent requests."""

    def __post_init__(self) -> None:
        require_in_range("max_rate", self.max_rate, 0.001)
        require_in_range("max_queries", self.max_queries, 1)
        require_in_range("timeout", self.timeout, 0.001, 86_400)
        require_in_range("retries", self.retries, 0, 1000)

    @classmethod
    def from_flags(cls, model: object, **flags: float | None) -> ClientConfig:
        configured_fields = {
            field.name: flags[field.name] for field in fields(cls) if flags.get(field.name) is not None
        }
        if is_callable_source(model):
            if "timeout" in configured_fields:
                raise InputError("--timeout cannot interrupt a callable. Set a timeout in its own client.")
            configured_fields.setdefault("max_queries", math.inf)
        elif not is_url(model) and (unused_flags := configured_fields.keys() - {"workers"}):
            raise InputError(f"{format_flag(min(unused_flags))} applies only to a model URL or a callable.")
        return cls(**configured_fields)  # type: ignore[arg-type]
