"""The records of journals that were opened before, so that following a run reads only what it has added."""

import os
import threading
from collections import OrderedDict
from typing import NamedTuple

from rlrecord.storage.journal.records import JournalRecord

#: A parsed record takes about 2 KiB.
_MAX_RECORDS = 20_000


class _Seen(NamedTuple):
    stat: os.stat_result
    records: list[JournalRecord]


class _RecordCache:
    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._journals: OrderedDict[str, _Seen] = OrderedDict()
        self._lock = threading.Lock()

    def recall(self, path: str, stat: os.stat_result) -> list[JournalRecord]:
        """The journal's first records, if it has only grown since they were read."""
        seen = self._journals.get(path)
        if seen is None or seen.stat.st_ino != stat.st_ino:
            return []
        is_same = (seen.stat.st_size, seen.stat.st_ctime_ns) == (stat.st_size, stat.st_ctime_ns)
        return seen.records if is_same or seen.stat.st_size < stat.st_size else []

    def keep(self, path: str, stat: os.stat_result, records: list[JournalRecord]) -> None:
        with self._lock:
            self._journals[path] = _Seen(stat, records)
            self._journals.move_to_end(path)
            while sum(len(seen.records) for seen in self._journals.values()) > _MAX_RECORDS:
                self._journals.popitem(last=False)


cache = _RecordCache()
os.register_at_fork(after_in_child=cache.clear)
