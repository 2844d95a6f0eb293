"""What a process keeps of the files and journals that it has opened."""

import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterable
from typing import Generic, TypeVar

from rlrecord.common.forks import after_fork

_T = TypeVar("_T")


class BoundedCache(Generic[_T]):
    """Keeps the most recently used values whose sizes add up to `max_size` at most. Threads may share it.

    Make one only at a module's top level, since it registers a fork hook, which is never removed.
    """

    def __init__(self, max_size: int) -> None:
        self._max_size = max_size
        self.clear()
        after_fork(self.clear)  # Another thread may have held the lock at the fork.

    def clear(self) -> None:
        self._entries: OrderedDict[Hashable, tuple[_T, int]] = OrderedDict()
        self._size = 0
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> _T | None:
        return self.get_all([key])[0]

    def get_all(self, keys: Iterable[Hashable]) -> list[_T | None]:
        """Look up all that a job needs before it adds any.

        If the job outgrows the cache, each value that it adds would otherwise push out one that it is about to ask
        for, and it would never find any.
        """
        values: list[_T | None] = []
        with self._lock:
            for key in keys:
                if entry := self._entries.get(key):
                    self._entries.move_to_end(key)
                values.append(entry[0] if entry else None)
        return values

    def values(self) -> list[_T]:
        with self._lock:
            return [value for value, _ in self._entries.values()]

    def put(self, key: Hashable, value: _T, size: int) -> None:
        with self._lock:
            _, replaced_size = self._entries.pop(key, (None, 0))
            self._entries[key] = value, size
            self._size += size - replaced_size
            while self._entries and self._size > self._max_size:
                _, (_, evicted_size) = self._entries.popitem(last=False)
                self._size -= evicted_size
