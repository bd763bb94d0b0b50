"""The prior file format: an .npz archive of numeric arrays, with a JSON header that specifies `kind`."""

import json
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from importlib.resources import files
from importlib.resources.abc import Traversable
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.lib.npyio import NpzFile
from numpy.typing import NDArray

from fissure.engine.core.errors import InputError
from fissure.engine.core.files import atomic_write

FORMAT = 1
_MAX_PRIOR_BYTES = 2**30  # uncompressed, for any kind
CORRUPT_ARCHIVE_ERRORS = (
    OSError,
    EOFError,
    ValueError,
    TypeError,
    MemoryError,
    RuntimeError,
    zipfile.BadZipFile,
    zlib.error,
    TokenError,
    SyntaxError,
)


def get_shipped_prior_path(name: str) -> Traversable:
    return files("fissure.models.artefacts") / f"{name}.npz"


def write_prior(path: Path, header: dict[str, Any], **arrays: NDArray[Any]) -> None:
    with atomic_write(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, allow_pickle=False, header=json.dumps({"format": FORMAT, **header}), **arrays)


@contextmanager
def open_prior(
    path: Traversable, kinds: Collection[str] | None, max_bytes: int, error_prefix: str, hint: str
) -> Iterator[tuple[dict[str, Any], Mapping[str, NDArray[Any]]]]:
    """Yield the header and the arrays. A ValueError raised in the block is reported as a corrupt file."""
    try:
        with path.open("rb") as file, zipfile.ZipFile(file) as zip_file, NpzFile(file) as archive:
            if "header" not in archive.files:
                raise ValueError("it is not a prior")
            if sum(entry.file_size for entry in zip_file.infolist()) > max_bytes:
                raise ValueError(f"it unpacks to more than {max_bytes // 2**20} MiB")
            header = json.loads(archive["header"].item())
            if kinds and header["kind"] not in kinds:
                raise ValueError(f"it is a prior of kind {header['kind']!r}")
            if header["format"] != FORMAT:
                raise ValueError(f"its format is {header['format']}, and this fissure reads format {FORMAT}")
            yield header, archive
    except KeyError as error:
        raise InputError(f"{error_prefix}: a key is missing ({error.args[0]}). {hint}") from error
    except CORRUPT_ARCHIVE_ERRORS as error:
        raise InputError(f"{error_prefix}: {error}. {hint}") from error


def read_prior_kind(path: Traversable) -> str:
    error_prefix, hint = f"Cannot read the prior {path}", "Give a file from `fissure prepare`."
    with open_prior(path, None, _MAX_PRIOR_BYTES, error_prefix, hint) as (header, _):
        return str(header["kind"])
