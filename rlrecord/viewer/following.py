"""Keeping up with a run that is still going."""

import threading
import time
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import pyarrow as pa

from rlrecord.dataset.dataset import Dataset, scan_of
from rlrecord.dataset.memo import Memo
from rlrecord.errors import RLRecordError, RLRecordWarning
from rlrecord.storage.listing import Paths, list_dataset
from rlrecord.viewer.catalogue import Catalogue, noting, version_of

#: After a look at the dataset, the next waits so many times as long as it took. The run needs the machine too.
_REST = 4


class Follower:
    """Has the newest catalogue of a dataset. It reads only the row groups that are new. Threads may share it.

    Attributes:
        error: Why the last look at the dataset failed, or None.
    """

    def __init__(self, open_data: Callable[[], Dataset]) -> None:
        self._open_data, self._memo, self._lock = open_data, Memo(), threading.Lock()
        self._newest: Catalogue | None = None
        self._next_look = 0.0
        self.error: str | None = None

    def newest(self) -> Catalogue:
        """The catalogue of the last look that succeeded. If none has, this looks."""
        if self._newest is None:
            with self._lock:
                self._newest = self._newest or self._look()
        return self._newest

    def look_again(self) -> None:
        """Catch up, unless it is too soon or another thread is at it."""
        if self._newest is None or time.monotonic() < self._next_look or not self._lock.acquire(blocking=False):
            return
        started = time.monotonic()
        try:
            self._newest, self.error = self._look(), None
        except RLRecordError as error:
            self.error = str(error)
        finally:
            self._next_look = time.monotonic() + _REST * (time.monotonic() - started)
            self._lock.release()

    def _look(self) -> Catalogue:
        notes: list[str] = []
        with noting(notes):
            scan = scan_of(self._open_data())
        version = version_of(scan)
        if self._newest is not None and self._newest.version == version:
            return self._newest
        # The last catalogue's temporary arrays may have been another thread's, which this one could not reuse.
        pa.system_memory_pool().release_unused()
        with self._memo.in_use():
            return Catalogue(scan, version, notes)


class Reopener:
    """Opens a dataset again only once its files have changed. With `skip_damaged`, opening reads all of them."""

    def __init__(self, open_data: Callable[[], Dataset], paths: Paths, options: Mapping[str, Any] | None) -> None:
        self._open_data, self._paths, self._options = open_data, paths, options
        self._opened: tuple[Any, Dataset, list[str]] | None = None

    def __call__(self) -> Dataset:
        """The dataset, with the warnings that opening it gave."""
        listing = list_dataset(self._paths, self._options, on_damage=lambda _: None)
        files = set(listing.files.values()), {(place, journal.size) for place, journal in listing.journalled.items()}
        if self._opened is None or self._opened[0] != files:
            notes: list[str] = []
            with noting(notes):
                self._opened = files, self._open_data(), notes
        _, data, notes = self._opened
        for note in notes:
            warnings.warn(note, RLRecordWarning, stacklevel=2)
        return data
