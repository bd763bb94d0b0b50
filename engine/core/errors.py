"""Exceptions that the CLI prints as a message, without a traceback."""

import re
from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """An argument or input file is invalid. The message names the cause and the fix."""


class UnreadableImageError(InputError):
    """One image cannot be decoded. It is recorded with status `error` and the run continues."""


class DeviceError(InputError):
    """The requested device is unavailable."""


class ModelError(InputError):
    """The model failed to load, or inference failed."""


class StorageError(OSError):
    """Writing results failed. Stored results are intact, and the run can be resumed."""


class ServerError(RuntimeError):
    """The server or the Ray cluster failed, or `max_queries` was reached. The run can be resumed."""


def get_first_line(error: BaseException) -> str:
    """Return the first line of `error`, without onnxruntime's C++ source location and signature."""
    line = re.sub(r"/\S+\.(?:cc|h):\d+ [^(]*\([^)]*\)(?: const)? ", "", str(error).strip().partition("\n")[0])
    return line or type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    """Match on the message: onnxruntime, CUDA and cuDNN have no exception type for allocation failures."""
    phrases = (
        "out of memory",
        "out_of_memory",
        "failed to allocate",
        "alloc_failed",
        "bad_alloc",
        "bad allocation",
    )
    return isinstance(error, MemoryError) or any(phrase in str(error).lower() for phrase in phrases)


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Convert ModuleNotFoundError to an InputError with the pip command that installs `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(
            f"This needs {error.name}, which is not installed. "
            f'In your fissure checkout, run: pip install ".[{extra}]"'
        ) from error
