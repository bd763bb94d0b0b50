"""The run directory's SQLite file: its schema, migration, metadata, locking and error messages."""

import errno
import json
import sqlite3
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from fissure.engine.core.errors import InputError, StorageError, get_first_line
from fissure.engine.results.migrations import get_stored_fields, migrate_result, migrate_settings
from fissure.engine.results.result import Result
from fissure.engine.results.run import ADVERSARIAL, CLASSES_FILE, FORMAT, GALLERY, PUBLISHED_FILES

DATABASE = "run.sqlite"
_OUTPUT_NAMES = (*PUBLISHED_FILES, ADVERSARIAL, CLASSES_FILE, GALLERY)
_PRAGMAS = ("locking_mode = EXCLUSIVE", "auto_vacuum = FULL", "journal_mode = WAL", "synchronous = NORMAL")
_CORRUPTION_CODES = ("CORRUPT", "NOTADB", "ERROR", "CONSTRAINT", "IOERR_SHORT_READ")
_CREATE_RESULTS = (
    "CREATE TABLE results (position INTEGER PRIMARY KEY, checksum, digest, file_size, file_sha256, "
    f"{', '.join(Result._fields)})"
)
_SCHEMA = (
    "CREATE TABLE facts (name TEXT PRIMARY KEY, checksum, json TEXT)",
    _CREATE_RESULTS,
    "CREATE TABLE paused (position INTEGER PRIMARY KEY, state BLOB)",
    f"PRAGMA user_version = {FORMAT}",
)
_CREATE_ATTACHMENTS = (
    "CREATE TABLE IF NOT EXISTS attachments "
    "(position INTEGER, name TEXT, checksum, content BLOB, PRIMARY KEY (position, name))"
)
_REPLACE_RESULT = f"REPLACE INTO results VALUES ({', '.join('?' * (5 + len(Result._fields)))})"
_encode_json = json.JSONEncoder(default=bytes.hex).encode


class RunDatabase:
    """Use the methods and `connection` only inside `lock` or `open_transaction`."""

    def __init__(self, directory: Path | None) -> None:
        """If `directory` is None, the database is in memory."""
        self._directory, self._lock = directory, threading.Lock()
        with self.lock():
            self.connection = _connect(directory)

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Exclude other threads, and translate errors. A ValueError means that a stored value is corrupt."""
        with self._lock:
            try:
                yield
            except InputError:
                raise
            except ValueError as error:
                raise _create_corruption_error(self._directory, error) from error
            except (sqlite3.Error, OSError) as error:
                raise _translate_error(error, self._directory) from error

    @contextmanager
    def open_transaction(self) -> Iterator[None]:
        with self.lock(), self.connection:  # the connection commits, or rolls back on an error
            self.connection.execute("BEGIN")
            yield

    def initialise(
        self, requested_settings: dict[str, Any],
        get_expected_settings: Callable[[dict[str, Any]], dict[str, Any]],
    ) -> dict[str, Any]:  # fmt: skip
        """Create or migrate the tables, and return the stored settings, which must be the expected ones."""
        # The exclusive lock persists until the store closes or the process exits.
        for pragma in _PRAGMAS:
            self.connection.execute(f"PRAGMA {pragma}")
        self.connection.execute("BEGIN EXCLUSIVE")
        (version,) = self.connection.execute("PRAGMA user_version").fetchone()
        if version > FORMAT:
            raise InputError(
                f"The run in {self._directory} has format {version}. Open it with a newer fissure."
            )
        if version == 0:
            _require_no_outputs(self._directory)
            for statement in _SCHEMA:
                self.connection.execute(statement)
            self.write_metadata("settings", requested_settings)
        self.connection.execute("COMMIT")
        (integrity,) = self.connection.execute("PRAGMA quick_check(1)").fetchone()
        if integrity != "ok":
            raise ValueError(f"PRAGMA quick_check failed: {integrity}")
        stored_settings = self.read_metadata("settings", {})
        settings: dict[str, Any] = json.loads(json.dumps(get_expected_settings(stored_settings)))
        if 0 < version < FORMAT:
            stored_settings = migrate_settings(stored_settings, settings)
        if changed_keys := [key for key in settings if settings[key] != stored_settings.get(key)]:
            differences = "; ".join(
                f"{key} was {stored_settings.get(key)} and is now {settings[key]}" for key in changed_keys
            )
            raise InputError(f"Cannot resume {self._directory}: {differences}. Use a new --out.")
        if 0 < version < FORMAT:
            self._migrate(version, settings)
        self.connection.execute(_CREATE_ATTACHMENTS)
        return settings

    def _migrate(self, version: int, settings: dict[str, Any]) -> None:
        """Rewrite the results table in one transaction, and store `version` as `migrated_from`."""
        self.connection.execute("BEGIN EXCLUSIVE")
        rows = self.connection.execute("SELECT * FROM results").fetchall()
        self.connection.execute("DROP TABLE results")
        self.connection.execute(_CREATE_RESULTS)
        for image_index, checksum, *row in rows:
            if checksum == compute_checksum([image_index, *row]):
                values = dict(zip(get_stored_fields(version), row[2:], strict=True))
                self.write_result_row(image_index, [*row[:2], None, *migrate_result(values, version)])
        self.write_metadata("migrated_from", version)
        self.write_metadata("settings", settings)
        self.connection.execute(f"PRAGMA user_version = {FORMAT}")
        self.connection.execute("COMMIT")

    def write_result_row(self, image_index: int, row: list[Any]) -> None:
        """`row` is the digest, the file's size and hash, and the fields of `Result`."""
        self.connection.execute(_REPLACE_RESULT, [image_index, compute_checksum([image_index, *row]), *row])

    def read_metadata(self, name: str, default: Any) -> Any:
        row = self.connection.execute("SELECT checksum, json FROM facts WHERE name = ?", [name]).fetchone()
        if row and row[0] != compute_checksum([row[1]]):
            raise ValueError(f"checksum mismatch in the metadata entry {name}")
        return default if row is None else json.loads(row[1])

    def write_metadata(self, name: str, value: Any) -> None:
        json_text = json.dumps(value)
        self.connection.execute(
            "REPLACE INTO facts VALUES (?, ?, ?)", [name, compute_checksum([json_text]), json_text]
        )


def read_stored_settings(directory: Path | None) -> dict[str, Any]:
    """Return the settings of the run in `directory`, or {} on a read error, which `RunStore` reports."""
    if directory and (directory / DATABASE).is_file():
        with suppress(sqlite3.Error, ValueError, TypeError), closing(_connect(directory)) as database:
            database.execute(f"PRAGMA {_PRAGMAS[0]}")  # exclusive locking needs no shared memory
            (json_text,) = database.execute("SELECT json FROM facts WHERE name = 'settings'").fetchone()
            return dict(json.loads(json_text))
    return {}


@contextmanager
def wrap_write_errors(directory: Path | None) -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, OSError) as error:
        raise _translate_error(error, directory) from error


def _require_no_outputs(directory: Path | None) -> None:
    if existing_names := [name for name in _OUTPUT_NAMES if directory and (directory / name).exists()]:
        raise InputError(
            f"{directory} is not a run directory, or its {DATABASE} is missing, "
            f"and its {existing_names[0]} would be overwritten. Use a new --out."
        )


def _connect(directory: Path | None) -> sqlite3.Connection:
    if directory is not None:
        if not (directory / DATABASE).exists():
            _require_no_outputs(directory)
        directory.mkdir(parents=True, exist_ok=True)
    database_path = ":memory:" if directory is None else directory / DATABASE
    return sqlite3.connect(database_path, timeout=1, isolation_level=None, check_same_thread=False)


def _translate_error(error: Exception, directory: Path | None) -> Exception:
    error_name, error_number = getattr(error, "sqlite_errorname", ""), getattr(error, "errno", None)
    if error_name.startswith("SQLITE_BUSY"):
        return InputError(
            f"{directory} is locked by another fissure process. Wait for it, or use a new --out."
        )
    is_undecodable = (
        isinstance(error, sqlite3.Error) and not error_name
    )  # the sqlite3 module's error for invalid UTF-8
    if is_undecodable or error_name.removeprefix("SQLITE_").startswith(_CORRUPTION_CODES):
        return _create_corruption_error(directory, error)
    if error_number == errno.EROFS or error_name.startswith("SQLITE_READONLY"):
        return InputError(
            f"Cannot store a run in {directory}: it is read-only. Make it writable, or use a new --out."
        )
    path_errors = (PermissionError, FileExistsError, NotADirectoryError)
    if isinstance(error, path_errors) or error_name.startswith("SQLITE_CANTOPEN"):
        return InputError(f"Cannot store a run in {directory}: {error}. Use a new --out.")
    is_full = error_name == "SQLITE_FULL" or error_number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    hint = "Free some space" if is_full else "Free some space if the volume is full, or else check the disk"
    return StorageError(f"Cannot write to {directory}: {error}. {hint}, then rerun the command to resume.")


def _create_corruption_error(directory: Path | None, cause: Exception) -> InputError:
    return InputError(
        f"{DATABASE} in {directory} is corrupt ({get_first_line(cause)}). No other file was modified. "
        "Use a new --out."
    )


def compute_checksum(values: list[Any]) -> int:
    """Return a CRC-32, since SQLite has no row checksums. JSON encoding is stable across Python versions."""
    return zlib.crc32(_encode_json(values).encode())
