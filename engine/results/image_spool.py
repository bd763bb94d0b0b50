"""The adversarial images of a run without a directory."""

import io
import tempfile
import threading
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

MAX_IN_MEMORY_BYTES = 256 * 2**20


class ImageSpool(Mapping[str, bytes]):
    """Encoded images by name. Beyond `MAX_IN_MEMORY_BYTES` they move to a temporary file. Thread-safe."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(MAX_IN_MEMORY_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()
        self._extents: dict[str, tuple[int, int]] = {}

    def add_image(self, name: str, content: bytes) -> None:
        with self._lock:
            self._extents[name] = self._file.seek(0, io.SEEK_END), self._file.write(content)

    def __getitem__(self, name: str) -> bytes:
        with self._lock:
            offset, size = self._extents[name]
            self._file.seek(offset)
            return self._file.read(size)

    def __iter__(self) -> Iterator[str]:
        return iter(self._extents)

    def __len__(self) -> int:
        return len(self._extents)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as a dict, since a `Run` must be picklable and an open file is not."""
        return dict, (dict(self),)
