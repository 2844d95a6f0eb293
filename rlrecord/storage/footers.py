"""Opening many files' footers: at once on a remote store, and once only for a run that is reopened."""

import os
import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from rlrecord.errors import DamageError
from rlrecord.storage.listing import Listed, OnDamage, map_at_once
from rlrecord.storage.parquet.reading import ParquetFile

#: Counted as the footers are on disk; parsed, they take a few times as much.
_CACHE_BYTES = 32 * 2**20


class _FooterCache:
    """The most recently opened footers. Files never change, so one that looks the same is the same."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._files: OrderedDict[Any, ParquetFile] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def open(self, listed: Listed) -> ParquetFile:
        with self._lock:
            if listed in self._files:
                self._files.move_to_end(listed)
                return self._files[listed]
        file = ParquetFile.open(listed.location, listed.size)
        with self._lock:
            if self._files.setdefault(listed, file) is file:
                self._bytes += file.metadata.serialized_size
            while self._bytes > _CACHE_BYTES:
                self._bytes -= self._files.popitem(last=False)[1].metadata.serialized_size
        return file


cache = _FooterCache()
os.register_at_fork(after_in_child=cache.clear)


def open_files(files: Sequence[Listed], on_damage: OnDamage | None) -> list[ParquetFile]:
    """With `on_damage`, files with a damaged footer are told to it and left out."""

    def open_one(listed: Listed) -> ParquetFile | DamageError:
        try:
            return ParquetFile.open(listed.location, listed.size) if on_damage else cache.open(listed)
        except DamageError as error:
            if on_damage is None:
                raise
            return error

    opened = map_at_once(open_one, files, [listed.location for listed in files])
    for error in opened:
        if on_damage and isinstance(error, DamageError):
            on_damage(error)
    return [file for file in opened if isinstance(file, ParquetFile)]
