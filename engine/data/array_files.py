"""Row-wise reading of .npy and .npz files, with memory use independent of the file size."""

import io
import math
import struct
import tempfile
import threading
import weakref
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from fissure.engine.core.errors import InputError, UnreadableImageError

MAX_ARRAY_BYTES = 2**40
MAX_IN_MEMORY_BYTES = 2**30
"""Size limit for arrays that are loaded entirely: labels, and arrays in Fortran order."""
_CHUNK_BYTES = 2**20


@contextmanager
def _wrap_corruption_errors() -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, TokenError, struct.error) as error:
        raise InputError(f"the file is corrupt ({error})") from error


def list_archive_keys(path: Path) -> list[str]:
    with _wrap_corruption_errors(), zipfile.ZipFile(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]


class StoredArray:
    """The array of an .npy file, or the one under `key` in an .npz file."""

    def __init__(self, path: Path, key: str | None = None) -> None:
        self._lock = threading.Lock()
        self._compressed_stream: IO[bytes] | None = None
        with _wrap_corruption_errors():
            size = self._open_stream(path, key)
            stream = self._compressed_stream or self._file
            header_offset = stream.tell()
            self.shape, self.fortran_order, self.dtype = _read_header(stream)
            header_bytes = stream.tell() - header_offset
        self._data_offset = self._file.tell()
        self._decompressed_bytes = 0
        self._row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        self.nbytes = math.prod(self.shape) * self.dtype.itemsize
        if self.dtype.hasobject:
            raise InputError("it contains Python objects, which are never unpickled. Save a numeric array")
        if self.nbytes > MAX_ARRAY_BYTES:
            raise InputError(f"it exceeds the limit of {MAX_ARRAY_BYTES >> 30} GiB ({self.nbytes:,} bytes)")
        if header_bytes + self.nbytes > size:
            raise InputError("the file is truncated")

    def _open_stream(self, path: Path, key: str | None) -> int:
        """Seek to the array's header, and return the size of header and data in bytes."""
        if key is None:
            self._file = self._register_finalizer(path.open("rb", buffering=0))
            return path.stat().st_size
        with zipfile.ZipFile(path) as archive:
            entry = archive.getinfo(f"{key}.npy")
            member_stream = self._register_finalizer(archive.open(entry))
        if entry.compress_type == zipfile.ZIP_STORED:
            while entry.file_size <= MAX_IN_MEMORY_BYTES and member_stream.read(_CHUNK_BYTES):
                pass  # zipfile checks the CRC at the end
            self._file = self._register_finalizer(path.open("rb", buffering=0))
            # The entry's 30-byte header ends with the lengths of two fields that precede the data.
            self._file.seek(entry.header_offset + 26)
            self._file.seek(sum(struct.unpack("<HH", self._file.read(4))), io.SEEK_CUR)
        else:
            # A compressed stream has no random access, so decompressed data is cached in a temporary file.
            self._compressed_stream, self._file = (
                member_stream,
                self._register_finalizer(tempfile.TemporaryFile()),  # noqa: SIM115
            )
        return entry.file_size

    def _register_finalizer(self, file: IO[bytes]) -> IO[bytes]:
        weakref.finalize(self, file.close)
        return file

    @property
    def random_access_row_count(self) -> int:
        """The number of leading rows that can be read without decompressing more than one chunk."""
        return (
            min(self.shape[0], 1 + _CHUNK_BYTES // self._row_bytes)
            if self._compressed_stream
            else self.shape[0]
        )

    def __getitem__(self, index: int) -> NDArray[Any]:
        data = self._read_bytes(int(index) * self._row_bytes, self._row_bytes)
        return np.ndarray(self.shape[1:], self.dtype, data)

    def read_all(self) -> NDArray[Any]:
        if self.nbytes > MAX_IN_MEMORY_BYTES:
            raise InputError(
                f"it must be loaded entirely, and exceeds the limit of {MAX_IN_MEMORY_BYTES >> 30} GiB"
            )
        data = self._read_bytes(0, self.nbytes)
        return np.ndarray(self.shape, self.dtype, data, order="F" if self.fortran_order else "C")

    def _read_bytes(self, offset: int, byte_count: int) -> bytes:
        with self._lock:
            if self._compressed_stream and self._decompressed_bytes < offset + byte_count:
                self._decompress_until(self._compressed_stream, offset + byte_count)
            self._file.seek(self._data_offset + offset)
            data = self._file.read(byte_count)
        if len(data) < byte_count:
            raise UnreadableImageError("the file is truncated")
        return data

    def _decompress_until(self, compressed_stream: IO[bytes], end_offset: int) -> None:
        try:
            self._file.seek(self._decompressed_bytes)
            with _wrap_corruption_errors():
                while self._decompressed_bytes < end_offset and (
                    chunk := compressed_stream.read(_CHUNK_BYTES)
                ):
                    self._decompressed_bytes += self._file.write(chunk)
                    self._file.flush()
        except OSError as error:
            compressed_stream.close()
            raise InputError(
                f"decompressing it into {tempfile.gettempdir()} failed ({error.strerror}). "
                "Set TMPDIR to a larger volume, or save it with numpy.savez"
            ) from error


def _read_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    if np.lib.format.read_magic(file) == (1, 0):
        return np.lib.format.read_array_header_1_0(file)
    return np.lib.format.read_array_header_2_0(file)
