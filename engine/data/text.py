"""Reading of size-limited text and JSON files, and formatting of their values for messages."""

import io
import json
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from fissure.engine.core.errors import InputError

MAX_TEXT_BYTES = 256 * 2**20
ARCHIVE_ERRORS = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError)


@contextmanager
def wrap_read_errors(description: object) -> Iterator[None]:
    """Convert OSError and ValueError to an InputError that starts with "Cannot read {description}"."""
    try:
        yield
    except (OSError, ValueError) as error:
        cause = str(getattr(error, "strerror", None) or error).rstrip(".")
        raise InputError(f"Cannot read {description}: {cause}.") from error


def _require_size_limit(size: int) -> None:
    if size > MAX_TEXT_BYTES:
        raise InputError(f"it exceeds the limit of {MAX_TEXT_BYTES >> 20} MiB")


def _read_bytes(path: Path) -> bytes:
    """`path` may lead into an archive, as in data.zip/test/labels.csv."""
    archive_path = next((parent for parent in path.parents if parent.is_file()), None)
    if archive_path is None:
        _require_size_limit(path.stat().st_size)
        return path.read_bytes()
    name = path.relative_to(archive_path).as_posix()
    try:
        if zipfile.is_zipfile(archive_path):
            with zipfile.ZipFile(archive_path) as zip_archive, zip_archive.open(name) as member:
                _require_size_limit(size := zip_archive.getinfo(name).file_size)
                return member.read(size)
        with tarfile.open(archive_path) as archive:
            entry = next(
                entry for entry in archive if entry.isfile() and entry.name.removeprefix("./") == name
            )
            _require_size_limit(entry.size)
            return (archive.extractfile(entry) or io.BytesIO()).read()
    except (KeyError, StopIteration) as error:
        raise InputError(f"{archive_path.name} contains no file {name!r}") from error
    except (*ARCHIVE_ERRORS, RuntimeError) as error:
        raise InputError(f"{archive_path.name} is not a readable zip or tar file") from error


def read_text(path: Path) -> str:
    encoding_error = InputError('it is not UTF-8 text. Save it as UTF-8 (in a spreadsheet, as "CSV UTF-8")')
    try:
        text = io.TextIOWrapper(io.BytesIO(_read_bytes(path)), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise encoding_error from error
    if "\0" in text:
        raise encoding_error
    return text


def parse_json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_reject_conflicting_keys)
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"it is not valid JSON ({error})") from error


def _reject_conflicting_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        for key, value in pairs:
            if mapping[key] != value:
                raise InputError(f"{key!r} is given twice, as {value!r} and as {mapping[key]!r}")
    return mapping


def format_first_items(items: Collection[str], max_count: int = 5) -> str:
    formatted_items = ", ".join(repr(item[:100]) for item in islice(items, max_count))
    return (
        formatted_items
        if len(items) <= max_count
        else f"{formatted_items} and {len(items) - max_count:,} more"
    )
