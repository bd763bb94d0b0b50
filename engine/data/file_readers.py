"""Access to image files by relative path, in a directory or in an archive. Nothing is extracted to disk."""

import tarfile
import threading
import weakref
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Protocol

from fissure.engine.core.errors import InputError, UnreadableImageError
from fissure.engine.data.dataset import MAX_IMAGES
from fissure.engine.data.scan import IMAGE_EXTENSION, IMAGE_SIGNATURE, RUN_MARKER, is_hidden
from fissure.engine.data.text import ARCHIVE_ERRORS

MAX_FILE_BYTES = 2**30
MAX_DECOMPRESSED_TAR_BYTES = 2**31
"""A compressed tar file has no random access, so its images are held in memory."""
_SIGNATURE_BYTES = 16
_TAR_PADDING_BYTES = 2**20
_MAX_ZIP_END_RECORD_BYTES = 22 + 0xFFFF


class FileReader(Protocol):
    def read_file(self, path: str) -> bytes:
        """Thread-safe. Raises OSError or UnreadableImageError."""


def _require_valid_size(size: int) -> None:
    if not 0 < size <= MAX_FILE_BYTES:
        raise UnreadableImageError("it exceeds the limit of 1 GiB" if size else "it is empty")


class DirectoryReader:
    def __init__(self, root: Path) -> None:
        self._root = root.absolute()

    def read_file(self, path: str) -> bytes:
        _require_valid_size((self._root / path).stat().st_size)
        return (self._root / path).read_bytes()


@contextmanager
def _wrap_archive_errors(error_type: type[InputError]) -> Iterator[None]:
    try:
        yield
    except ARCHIVE_ERRORS as error:
        raise error_type(f"the archive is corrupt or truncated ({error})") from error
    except RuntimeError as error:  # zipfile's error for encryption and unknown compression methods
        raise error_type(f"the archive needs another tool to extract it ({error})") from error


class ArchiveReader:
    """Base class for archives. `images`, `directories` and `skipped` are paths, as in `DirectoryScan`."""

    def __init__(self) -> None:
        self.images: list[str] = []
        self.directories: set[str] = set()
        self.skipped: list[str] = []
        self._entry_count = 0

    def _register_entry(self, name: str, is_directory: bool) -> str | None:
        """Return the normalised path of a file that may be an image."""
        self._entry_count += 1
        if self._entry_count > MAX_IMAGES:
            raise InputError(f"it exceeds the limit of {MAX_IMAGES:,} files")
        parts = PurePosixPath(name.replace("\\", "/").lstrip("/")).parts
        if RUN_MARKER in parts:
            raise InputError(f"it contains a fissure run directory ({name}). Archive only the images")
        if any(map(is_hidden, parts)):
            self.skipped += [] if is_directory else [name]
            return None
        self.directories.update("/".join(parts[:end]) for end in range(1, len(parts) + is_directory))
        return None if is_directory else "/".join(parts)


def _has_image_extension(path: str) -> bool:
    return bool(IMAGE_EXTENSION.fullmatch(PurePosixPath(path).suffix))


def _require_entry_count(path: Path, entry_count: int) -> None:
    """zipfile silently drops the entries after a corrupt length field, so compare with the end record."""
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _MAX_ZIP_END_RECORD_BYTES, 0))
        end_record = file.read().rpartition(b"PK\x05\x06")[2]
    declared_count = int.from_bytes(end_record[6:8], "little")
    if declared_count not in (entry_count & 0xFFFF, 0xFFFF):  # ZIP64 stores 0xFFFF
        raise zipfile.BadZipFile(f"it declares {declared_count:,} entries and lists {entry_count:,}")


class ZipReader(ArchiveReader):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self._lock = threading.Lock()
        self._entries: dict[str, zipfile.ZipInfo] = {}
        with _wrap_archive_errors(InputError):
            self._archive = zipfile.ZipFile(path)
            weakref.finalize(self, self._archive.close)
            _require_entry_count(path, len(self._archive.infolist()))
            for entry in self._archive.infolist():
                if not (name := self._register_entry(entry.filename, entry.is_dir())):
                    continue
                if entry.flag_bits & 1:
                    raise InputError("it is encrypted. Extract it with its password, and give the directory")
                if _has_image_extension(name) or IMAGE_SIGNATURE.match(self._read(entry, _SIGNATURE_BYTES)):
                    self._entries[name] = entry
                else:
                    self.skipped.append(name)
        self.images = list(self._entries)

    def read_file(self, path: str) -> bytes:
        entry = self._entries[path]
        _require_valid_size(entry.file_size)
        with _wrap_archive_errors(UnreadableImageError):
            return self._read(entry, entry.file_size)

    def _read(self, entry: zipfile.ZipInfo, size: int) -> bytes:
        with self._lock, self._archive.open(entry) as file:
            return file.read(size)


class TarReader(ArchiveReader):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self._lock = threading.Lock()
        self._entries: dict[str, tarfile.TarInfo] = {}
        self._contents: dict[tarfile.TarInfo, bytes] = {}
        with _wrap_archive_errors(InputError):
            self._archive = tarfile.open(path)  # noqa: SIM115
            weakref.finalize(self, self._archive.close)
            with path.open("rb") as file:
                is_compressed = file.read(262)[257:] != b"ustar"
            for entry in self._archive:
                if is_compressed and entry.offset_data + entry.size > MAX_DECOMPRESSED_TAR_BYTES:
                    raise InputError(
                        f"a compressed tar file is read into memory, and this one exceeds the limit of "
                        f"{MAX_DECOMPRESSED_TAR_BYTES >> 30} GiB. Decompress it to a .tar file, or extract it"
                    )
                if name := self._register_entry(entry.name, entry.isdir()):
                    self._add_file(name, entry, is_compressed)
            # tarfile treats a missing or corrupt header as the end of the archive.
            self._archive.fileobj.seek(self._archive.offset)
            if self._archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("it has no end-of-archive block")
            if is_compressed:
                self._archive.fileobj.read(
                    _TAR_PADDING_BYTES
                )  # the checksum is verified at the end of the stream
        self.images = list(self._entries)

    def _add_file(self, name: str, entry: tarfile.TarInfo, is_compressed: bool) -> None:
        if entry.islnk() and (link_target := self._entries.get(PurePosixPath(entry.linkname).as_posix())):
            self._entries[name] = link_target
        elif entry.isfile() and not entry.issparse():
            is_image = _has_image_extension(name)
            size = min(entry.size, MAX_FILE_BYTES) if is_compressed else 0 if is_image else _SIGNATURE_BYTES
            content = self._read(entry, size)
            if is_image or IMAGE_SIGNATURE.match(content):
                self._entries[name] = entry
                self._contents |= {entry: content} if is_compressed else {}
            else:
                self.skipped.append(name)
        else:
            self.skipped.append(name)

    def read_file(self, path: str) -> bytes:
        entry = self._entries[path]
        _require_valid_size(entry.size)
        with _wrap_archive_errors(UnreadableImageError):
            return self._contents.get(entry) or self._read(entry, entry.size)

    def _read(self, entry: tarfile.TarInfo, size: int) -> bytes:
        with self._lock:
            file = self._archive.extractfile(entry)
            assert file
            return file.read(size)
