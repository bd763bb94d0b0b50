"""A run's results and adversarial files. Each is stored when its image finishes, so a run can resume."""

import hashlib
import json
import re
import tempfile
from collections.abc import Callable, Collection, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from fissure.engine.core.errors import InputError, UnreadableImageError
from fissure.engine.core.files import GroupCommitter, sync_directory
from fissure.engine.results.database import DATABASE, RunDatabase, compute_checksum, wrap_write_errors
from fissure.engine.results.image_spool import ImageSpool
from fissure.engine.results.image_states import SEARCH_STATE_PREFIX, Attachment, ImageStates
from fissure.engine.results.result import ERROR, FOOLED, HELD, Result
from fissure.engine.results.run import ADVERSARIAL

_MAX_FAILED_CANDIDATES = 4
_UNSAFE_CHARACTERS = re.compile(r"[^A-Za-z0-9_-]+")


class RunStore:
    """Thread-safe result storage. If `directory` is None, results stay in memory and images in a spool."""

    def __init__(
        self, directory: Path | None, settings: dict[str, Any],
        get_expected_settings: Callable[[dict[str, Any]], dict[str, Any]] | None = None,
    ) -> None:  # fmt: skip
        """The stored settings must equal `settings`, or the result of `get_expected_settings` if given."""
        self.directory = directory
        self.requested_settings: dict[str, Any] = json.loads(json.dumps(settings))
        self.image_spool = ImageSpool()
        self.failed_candidates: dict[int, bytes] = {}
        """The last candidate, as a PNG, of up to `_MAX_FAILED_CANDIDATES` failed searches, by image index."""
        self._committer: GroupCommitter | None = None
        self._database = database = RunDatabase(directory)
        self._connection = database.connection
        try:
            with database.lock():
                stored_settings = database.initialise(
                    self.requested_settings, get_expected_settings or (lambda _: settings)
                )
                if directory:
                    (directory / ADVERSARIAL).mkdir(exist_ok=True)
                    sync_directory(directory.parent)
                    # Sync the journal: closing a second descriptor of the database would release its lock.
                    journal_path = directory / f"{DATABASE}-wal"
                    self._committer = GroupCommitter(journal_path, [directory / ADVERSARIAL, directory])
            self.states = ImageStates(database, self._schedule_sync)
        except BaseException:
            self.close()
            raise
        self.has_other_settings = stored_settings != self.requested_settings
        """True until `apply_requested_settings`, if the stored settings are not the requested ones."""

    @property
    def keeps_checkpoints(self) -> bool:
        return self.directory is not None

    def flush(self) -> None:
        """Block until every stored result and its file are on disk."""
        if self._committer:
            with wrap_write_errors(self.directory):
                self._committer.flush()

    def _schedule_sync(self, path: Path | None = None) -> None:
        if self._committer:
            self._committer.schedule_sync(path)

    def close(self) -> None:
        if self._committer:
            self._committer.close()
        self._connection.close()

    def get_metadata(self, name: str, default: Any = None) -> Any:
        with self._database.lock():
            return self._database.read_metadata(name, default)

    def set_metadata(self, name: str, value: Any) -> None:
        with self._database.lock():
            self._database.write_metadata(name, value)

    def load_valid_results(self, get_digest: Callable[[int], bytes]) -> dict[int, Result]:
        """Return the valid results by image index. Omit errors and corrupt rows or files, to retry them.

        A success of format 1 has no file hash. It is included, and `find_unhashed_files` lists it.
        """
        valid_results = {}
        with self._database.lock():
            for image_index, checksum, *row in self._connection.execute("SELECT * FROM results").fetchall():
                if checksum != compute_checksum([image_index, *row]):
                    self.states.remove_attachments(image_index, SEARCH_STATE_PREFIX)
                    self._connection.execute("DELETE FROM results WHERE position = ?", [image_index])
                    continue
                digest, file_size, file_sha256, *values = row
                result = Result(*values)
                if result.status != ERROR and digest != _try_get_digest(get_digest, image_index):
                    raise InputError(
                        f"Cannot resume {self.directory}: {result.image} has changed. Use a new --out."
                    )
                if result.status != ERROR and self._is_file_intact(result.file, file_size, file_sha256):
                    valid_results[image_index] = result
        return valid_results

    def get_digests(self) -> dict[int, bytes]:
        with self._database.lock():
            return dict(self._connection.execute("SELECT position, digest FROM results"))

    def _is_file_intact(self, file: str | None, expected_size: int | None, sha256: bytes | None) -> bool:
        if not (self.directory and file):
            return True
        path = self.directory / file
        return path.is_file() and path.stat().st_size == expected_size and sha256 in (None, _hash_file(path))

    def find_unhashed_files(self) -> list[int]:
        """Return the image indices of the successes whose file has no stored hash."""
        query = "SELECT position FROM results WHERE file IS NOT NULL AND file_sha256 IS NULL"
        with self._database.lock():
            return [row[0] for row in self._connection.execute(query)]

    def set_file_verified(self, index: int, result: Result, is_verified: bool) -> None:
        """Store the hash of `result.file` if `is_verified`. Otherwise clear the hash, to force
        reverification.
        """
        assert self.directory and result.file
        query = "SELECT digest, file_size FROM results WHERE position = ?"
        with self._database.lock():
            sha256 = _hash_file(self.directory / result.file) if is_verified else None
            self._database.write_result_row(
                index, [*self._connection.execute(query, [index]).fetchone(), sha256, *result]
            )

    def discard_results(self, indices: Collection[int]) -> None:
        """Delete everything stored at `indices`, so that those images are evaluated again."""
        with self._database.open_transaction():
            self._remove_results(indices)
            for index in indices:
                self.states.remove_attachments(index)

    def _remove_results(self, indices: Collection[int]) -> None:
        self._connection.executemany("DELETE FROM results WHERE position = ?", zip(indices))
        self.states.remove_checkpoints(indices)

    def apply_requested_settings(
        self, reopened_indices: Collection[int], state_names: Mapping[int, str], metadata: Mapping[str, Any]
    ) -> None:
        """In one transaction, also delete the results at `reopened_indices`, and store `metadata`.

        Their checkpoints become attachments under `state_names`, since an earlier stage now runs first.
        """
        checkpoints = {index: self.states.load_checkpoint(index) for index in reopened_indices}
        with self._database.open_transaction():
            for index, state in checkpoints.items():
                if state and index in state_names:
                    self.states.write_attachment(index, Attachment(state_names[index], state))
            self._remove_results(reopened_indices)
            for name, value in {**metadata, "settings": self.requested_settings}.items():
                self._database.write_metadata(name, value)
        self.has_other_settings = False

    def add_result(
        self, image_index: int, digest: bytes, result: Result, encoded_image: bytes | None, suffix: str,
        final_state: Attachment | None = None,
    ) -> Result:  # fmt: skip
        """Store `result`. `encoded_image` is the adversarial image, or the last candidate of a failed search.

        The row and the file are synced by the next group commit. If only the row survives a power loss,
        the hash check rejects the file.
        """
        file_size = file_sha256 = None
        if encoded_image is not None and result.status == FOOLED:
            result = self.save_image(image_index, result, encoded_image, suffix)
            if self.directory:
                file_size, file_sha256 = len(encoded_image), hashlib.sha256(encoded_image).digest()
        # A single statement is atomic without a transaction.
        has_states = final_state or image_index in self.states
        with self._database.open_transaction() if has_states else self._database.lock():
            if result.status != HELD:
                self.states.remove_attachments(image_index, SEARCH_STATE_PREFIX)
            elif final_state:
                self.states.write_attachment(image_index, final_state)
            self.states.remove_checkpoints([image_index])
            if result.file and file_size is None:  # an update of a stored success keeps its file
                query = "SELECT file_size, file_sha256 FROM results WHERE position = ?"
                file_size, file_sha256 = self._connection.execute(query, [image_index]).fetchone()
            self._database.write_result_row(image_index, [digest, file_size, file_sha256, *result])
            if encoded_image or result.status != HELD:
                self.failed_candidates.pop(image_index, None)
            if (
                encoded_image
                and result.status == HELD
                and len(self.failed_candidates) < _MAX_FAILED_CANDIDATES
            ):
                self.failed_candidates[image_index] = encoded_image
        with wrap_write_errors(self.directory):
            self._schedule_sync()
        return result

    def save_image(self, image_index: int, result: Result, content: bytes, suffix: str) -> Result:
        """Store the file of a success, for the next group commit. Return `result` with its `file`."""
        if not self.directory:
            with wrap_write_errors(Path(tempfile.gettempdir())):
                self.image_spool.add_image(result.image, content)
            return result
        file = get_adversarial_path(image_index, result.image, suffix)
        path = self.directory / file
        with wrap_write_errors(self.directory):
            path.write_bytes(content)
            self._schedule_sync(path)
        return result._replace(file=file)


def get_adversarial_path(image_index: int, image_name: str, suffix: str) -> str:
    """Return the path of an image's success, relative to the run directory."""
    name = f"{image_index:06d}"
    if image_name != str(image_index):
        stem = _UNSAFE_CHARACTERS.sub("_", PurePosixPath(image_name).stem)[:80]
        name += f"-{stem}" * (stem != str(image_index))
    return f"{ADVERSARIAL}/{name}{suffix}"


def _hash_file(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _try_get_digest(get_digest: Callable[[int], bytes], image_index: int) -> bytes | None:
    try:
        return get_digest(image_index)
    except UnreadableImageError:
        return None
