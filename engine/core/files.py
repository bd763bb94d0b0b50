"""Atomic, durable file writes: after a crash or power loss, a file has its old or its new content."""

import ctypes
import glob
import os
import sys
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

SYNC_INTERVAL_SECONDS = 1.0
MAX_FSYNC_COUNT = 64
"""Above this file count, one syncfs call replaces fsync. It is faster, but flushes other processes' data."""


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path in the same directory, and rename it to `path` unless the block raises."""
    temporary_path = path.with_name(f".{os.getpid()}.draft.{path.name}")
    try:
        yield temporary_path
        sync_file(temporary_path)
        temporary_path.replace(path)
        sync_directory(path.parent)
        for stale_path in path.parent.glob(f".[0-9]*.draft.{glob.escape(path.name)}"):
            stale_path.unlink(missing_ok=True)
    finally:
        temporary_path.unlink(missing_ok=True)


def sync_file(path: Path) -> None:
    with _open_descriptor(path, os.O_RDWR) as descriptor:  # Windows syncs only a writable descriptor
        os.fsync(descriptor)


def sync_directory(path: Path) -> None:
    """Make new directory entries durable. Windows and some network file systems do not support this."""
    with suppress(OSError), _open_descriptor(path, os.O_RDONLY) as descriptor:
        os.fsync(descriptor)


def sync_file_system(path: Path) -> None:
    """Call Linux's syncfs(2), which `os` does not wrap."""
    with _open_descriptor(path, os.O_RDONLY) as descriptor:
        if ctypes.CDLL(None, use_errno=True).syncfs(descriptor):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


@contextmanager
def _open_descriptor(path: Path, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


class GroupCommitter:
    """Syncs files in groups on a background thread, so that writers do not block on disk I/O."""

    def __init__(self, journal_path: Path, directories: Sequence[Path]) -> None:
        """`journal_path` and `directories` are synced once per group."""
        self._journal, self._directories = journal_path, directories
        self._pending: deque[Path] = deque()
        self._is_dirty = False
        self._error: OSError | None = None
        self._commit_lock, self._closed = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._commit_periodically, daemon=True)
        self._thread.start()

    def schedule_sync(self, path: Path | None = None) -> None:
        """Add the journal, and `path` if given, to the next group. Raises the error of an earlier group."""
        if path:
            self._pending.append(path)
        self._is_dirty = True
        if self._error:
            raise self._error

    def flush(self) -> None:
        """Block until all scheduled files are synced."""
        self._commit_group()
        if self._error:
            raise self._error

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _commit_periodically(self) -> None:
        try:
            while not self._closed.wait(SYNC_INTERVAL_SECONDS):
                if self._is_dirty:
                    self._commit_group()
        except OSError as error:
            self._error = error

    def _commit_group(self) -> None:
        with self._commit_lock:
            self._is_dirty = False
            paths = [self._pending.popleft() for _ in range(len(self._pending))]
            if len(paths) > MAX_FSYNC_COUNT and sys.platform == "linux":
                sync_file_system(self._journal.parent)
                return
            for path in (*paths, self._journal):
                with suppress(FileNotFoundError):
                    sync_file(path)
            for directory in self._directories:
                sync_directory(directory)
