"""The queue of images that no worker has started."""

import threading
from collections import deque
from collections.abc import Iterable, Sequence


class PendingQueue:
    """Thread-safe. An attack that has a group size dequeues one whole group at a time."""

    def __init__(self, groups: Iterable[Sequence[int]]) -> None:
        self._groups, self._offset = deque(groups), 0
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return sum(map(len, self._groups)) - self._offset

    def take(self, max_count: int) -> list[int]:
        """Dequeue up to `max_count` image indices, all from one group."""
        with self._lock:
            if not self._groups:
                return []
            indices = list(self._groups[0][self._offset : self._offset + max_count])
            self._offset += max_count
            if self._offset >= len(self._groups[0]):
                self._groups.popleft()
                self._offset = 0
            return indices

    def requeue(self, group: Sequence[int]) -> None:
        with self._lock:
            self._groups.append(group)
