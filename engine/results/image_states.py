"""Per-image storage of checkpoints and named attachments."""

import zlib
from collections.abc import Callable, Collection
from typing import NamedTuple

from fissure.engine.results.database import RunDatabase

SEARCH_STATE_PREFIX = "search:"


class Attachment(NamedTuple):
    """Data of one image besides its result, such as the final state of a failed search."""

    name: str
    content: bytes


class ImageStates:
    """Thread-safe. The caller of a `write_` or `remove_` method holds the lock of `database`."""

    def __init__(self, database: RunDatabase, schedule_sync: Callable[[], None]) -> None:
        self._database, self._connection, self._schedule_sync = database, database.connection, schedule_sync
        # These sets avoid an SQL query for images without a checkpoint or an attachment.
        with database.lock():
            self._checkpoint_indices, self._attachment_indices = (
                {row[0] for row in self._connection.execute(f"SELECT position FROM {table}")}
                for table in ("paused", "attachments")
            )

    def __contains__(self, image_index: int) -> bool:
        return image_index in self._checkpoint_indices or image_index in self._attachment_indices

    @property
    def has_checkpoints(self) -> bool:
        return bool(self._checkpoint_indices)

    def save_checkpoint(self, image_index: int, state: bytes) -> None:
        with self._database.lock():
            self._connection.execute("REPLACE INTO paused VALUES (?, ?)", [image_index, state])
            self._checkpoint_indices.add(image_index)
            self._schedule_sync()

    def load_checkpoint(self, image_index: int) -> bytes | None:
        """Return the state of the interrupted search at `image_index`, or None."""
        if image_index not in self._checkpoint_indices:
            return None
        query = "SELECT state FROM paused WHERE position = ?"
        with self._database.lock():
            row = self._connection.execute(query, [image_index]).fetchone()
        return row[0] if row and isinstance(row[0], bytes) else None

    def remove_checkpoints(self, indices: Collection[int]) -> None:
        if stored_indices := self._checkpoint_indices.intersection(indices):
            self._connection.executemany("DELETE FROM paused WHERE position = ?", zip(stored_indices))
            self._checkpoint_indices -= stored_indices

    def save_attachment(self, image_index: int, attachment: Attachment) -> None:
        with self._database.lock():
            self.write_attachment(image_index, attachment)
            self._schedule_sync()

    def write_attachment(self, image_index: int, attachment: Attachment) -> None:
        values = [image_index, attachment.name, zlib.crc32(attachment.content), attachment.content]
        self._connection.execute("REPLACE INTO attachments VALUES (?, ?, ?, ?)", values)
        self._attachment_indices.add(image_index)

    def load_attachment(self, image_index: int, name: str) -> bytes | None:
        """Return None if the attachment is missing or corrupt."""
        if image_index not in self._attachment_indices:
            return None
        query = "SELECT checksum, content FROM attachments WHERE position = ? AND name = ?"
        with self._database.lock():
            row = self._connection.execute(query, [image_index, name]).fetchone()
        return row[1] if row and isinstance(row[1], bytes) and row[0] == zlib.crc32(row[1]) else None

    def delete_attachments(self, name: str) -> None:
        with self._database.lock():
            self._connection.execute("DELETE FROM attachments WHERE name = ?", [name])

    def remove_attachments(self, image_index: int, name_prefix: str = "") -> None:
        if image_index in self._attachment_indices:
            query = "DELETE FROM attachments WHERE position = ? AND name GLOB ?"
            self._connection.execute(query, [image_index, f"{name_prefix}*"])
