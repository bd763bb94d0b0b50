"""Error handling for third-party code: user models, and framework loaders and converters."""

import io
import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout

from fissure.engine.core.errors import InputError

_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*m")
_MAX_MESSAGE_LENGTH = 400


def describe_error(error: BaseException) -> str:
    """Format the root cause on one line. Converters wrap it in exceptions with very long messages."""
    while error.__cause__ is not None:
        error = error.__cause__
    message = " ".join(_COLOUR_CODE.sub("", str(error)).split())
    if len(message) > _MAX_MESSAGE_LENGTH:
        message = message[:_MAX_MESSAGE_LENGTH] + "…"
    return f"{type(error).__name__}: {message}".rstrip(". :")


@contextmanager
def wrap_errors(message_prefix: str, hint: str = "") -> Iterator[None]:
    """Re-raise any exception as an InputError with `message_prefix`, the cause and `hint`."""
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"{message_prefix} ({describe_error(error)}). {hint}".rstrip()) from error


@contextmanager
def suppress_output() -> Iterator[None]:
    """Suppress warnings, logs and prints. They are redundant, because the result is checked numerically."""
    sink, previous_level = io.StringIO(), logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(sink), redirect_stderr(sink):
            yield
    finally:
        logging.disable(previous_level)
