"""The thread that seals a writer's journals, and the bounded queue in front of it."""

import atexit
import concurrent.futures.thread  # noqa: F401 - Its exit hook must be registered first, to run after ours.
import contextlib
import itertools
import math
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, MutableSet
from typing import Any, NoReturn, TypeVar

from rlrecord.common.forks import after_fork
from rlrecord.errors import WriteError
from rlrecord.format.columns import arrow_schema
from rlrecord.storage.file_plan import PlannedFile, PreviousColumns
from rlrecord.storage.files.location import Location, policy_folder
from rlrecord.storage.journal.appending import Journal
from rlrecord.storage.journal.encoder import Encoder, default_threads
from rlrecord.storage.journal.seal import publish_segment

_T = TypeVar("_T")

#: For how long after a `write` has had to wait files are encoded in a hurry. One that cannot keep up soon waits again.
_HURRY_S = 2.0

# A sealer with journals is kept alive by its thread, even after its writer was dropped.
_sealers: "weakref.WeakSet[Sealer]" = weakref.WeakSet()


class Sealer:
    """Holds the journal that is being written, and seals full or old ones in order.

    Callers hold `lock` for every method and attribute. A journal whose seal fails stays first in the
    queue, and is tried again once the failure has been raised to the caller.

    Attributes:
        current: The journal that takes the next batch, if one is open.
        notices: Warnings for the caller's thread to give.
    """

    def __init__(self, root: Location, max_age_s: float, thread_count: int | None) -> None:
        self.lock = threading.RLock()
        self.current: Journal | None = None
        self.notices: list[str] = []
        self._root = root
        self._max_age_s = max_age_s
        self._thread_count = thread_count or default_threads()
        self._hurry_until = -math.inf
        #: What the files that are written already take off the first journal's `value_bytes`.
        self._bytes_done = 0
        self._changed = threading.Condition(self.lock)
        self._queue: deque[Journal] = deque()
        self._failure: BaseException | None = None
        #: The journal whose failed seal has been raised to the caller.
        self._reported: Journal | None = None
        #: Set when the caller asks for a new try, so that a failure of the one under way does not count.
        self._is_try_stale = False
        #: Whether the latest seal failed, so that the next one may find some of its files in place.
        self._has_failed = False
        self._thread: threading.Thread | None = None
        self._previous_columns: PreviousColumns = {}
        self._warned_folders: set[str] = set()
        _sealers.add(self)

    @property
    def journals(self) -> list[Journal]:
        return [*self._queue, *filter(None, [self.current])]

    def begin(self, journal: Journal) -> None:
        """Make a new journal the current one. The thread runs from here on, to seal it when it is old."""
        self.current = journal
        self._start_thread()
        self._changed.notify_all()

    def rotate(self) -> None:
        """Queue the current journal to be sealed."""
        if self.current is not None:
            if self.current not in self._queue:
                self._queue.append(self.current)
            self.current = None
            self._changed.notify_all()

    def wait(self, max_bytes: int) -> None:
        """Block while more than `max_bytes` are queued. Raises a failed seal."""
        while self._failure is None and self._queue and self._queued_bytes() > max_bytes:
            self._hurry_until = math.inf
            try:
                self._wait()
            finally:
                self._hurry_until = time.monotonic() + _HURRY_S
        if self._failure is not None:
            self._raise(self._failure)

    def flush(self) -> None:
        """Block until what is queued now is sealed, however much other threads add. Raises a failed seal."""
        if not self._queue:
            return
        if self._queue[0] is self._reported:  # The caller may have removed the cause since the last try.
            self._is_try_stale = True
            self._retry()
        last = self._queue[-1]
        while self._failure is None and last in self._queue:
            self._wait()
        if self._failure is not None:
            self._raise(self._failure)

    def drain(self) -> None:
        """Seal everything. After a failure the journals are left, unlocked, for recovery."""
        self.rotate()
        unreported = self._failure if self._queue and self._queue[0] is not self._reported else None
        self._is_try_stale = self._has_failed
        self._retry()  # A seal that failed before gets one more try, which loses nothing if it works.
        while self._failure is None and self._queue:
            self._wait()
        if self._failure is not None:
            for journal in self.journals:
                with contextlib.suppress(OSError):  # The seal's failure is raised.
                    journal.sync()
                journal.close()
            self._queue.clear()
            self.current = None
            self._raise(self._failure)
        if unreported is not None:
            cause = self._root.explain(unreported)
            self.notices.append(f"Sealing in {self._root} failed ({cause}), then worked. Nothing is lost.")

    def _queued_bytes(self) -> int:
        return sum(journal.value_bytes for journal in self._queue) - self._bytes_done

    def _is_hurried(self) -> bool:
        # An upload takes longer than encoding, so there larger files would only make the caller wait longer.
        return self._root.is_local and time.monotonic() < self._hurry_until

    def _wait(self) -> None:
        self._start_thread()
        self._changed.wait()

    def _start_thread(self) -> None:
        # Ctrl-C can come between making a thread and starting it.
        if self._thread is None or not self._thread.is_alive():
            self._thread = threading.Thread(target=self._run, name="rlrecord-sealer", daemon=True)
            self._thread.start()

    def _retry(self) -> None:
        self._failure = None
        self._changed.notify_all()

    def _raise(self, failure: BaseException) -> NoReturn:
        """Report a failed seal to the caller, which lets the thread try it again."""
        self._reported = self._queue[0] if self._queue else None
        self._retry()
        raise WriteError(
            f"Cannot seal a file in {self._root}: {self._root.explain(failure)}. Earlier batches are safe in the "
            f"journal. Remove the cause, then call flush(), or after closing run: rlrecord recover {self._root}"
        ) from (failure if self._root.is_local else None)  # A driver's traceback may show credentials.

    def _run(self) -> None:
        while True:
            try:
                # What was encoded ahead goes with a failure, so that the next try starts from the journals.
                with Encoder(self._thread_count, self._previous_columns, self._is_hurried) as encoder:
                    while (journal := self._next()) is not None:
                        self._seal(journal, encoder)
                return
            except BaseException as error:
                with self.lock:
                    self._failure, self._has_failed = None if self._is_try_stale else error, True
                    self._bytes_done = 0
                    self._changed.notify_all()

    def _seal(self, journal: Journal, encoder: Encoder) -> None:
        files = encoder.plan(journal)
        bytes_before = itertools.accumulate((file.value_bytes for file in files), initial=0)

        def encode(file: PlannedFile) -> list[Any]:
            # A journal may be larger than the queue, and the next batch need not wait for all of its files.
            self._bytes_done = next(bytes_before)
            if self._bytes_done and self.lock.acquire(blocking=False):  # Whoever has the lock is not waiting.
                self._changed.notify_all()
                self.lock.release()
            return encoder.encode(file, list(self._queue))

        publish_segment(self._root, files, self._has_failed, encode)
        journal.remove()
        self._note_columns(files)
        encoder.forget(journal)
        files.clear()  # They hold the journal open.
        with self.lock:
            self._has_failed, self._bytes_done = False, 0
            self._queue.popleft()
            self._changed.notify_all()

    def _next(self) -> Journal | None:
        """The next journal to seal, or None when the writer is idle and the thread should end."""
        with self.lock:
            if self._thread is not threading.current_thread():
                return None
            while self._queue or self.current is not None:
                due_in = None if self.current is None else self.current.started + self._max_age_s - time.monotonic()
                if due_in is not None and due_in <= 0:
                    self.rotate()
                elif self._queue and self._failure is None:
                    self._is_try_stale = False
                    return self._queue[0]
                else:
                    self._changed.wait(due_in and min(due_in, threading.TIMEOUT_MAX))
            self._thread = None
            return None

    def _note_columns(self, files: list[PlannedFile]) -> None:
        """Keep each policy's columns for its next files, and warn once for a policy whose columns change."""
        for file in files:
            folder = policy_folder(file.footer.policy_id)
            earlier_columns = self._previous_columns.get(folder, file.footer.columns)
            self._previous_columns[folder] = file.footer.columns
            changed = set(arrow_schema(earlier_columns.values())) ^ set(file.footer.schema)
            if changed and folder not in self._warned_folders:
                self._warned_folders.add(folder)
                names = sorted({field.name for field in changed if not field.name.startswith("_")})
                self.notices.append(
                    f"The columns {names} of policy {file.footer.policy_id!r} differ from those of its earlier files. "
                    "Nothing is lost, but pandas and polars expect one schema in a folder: read it with "
                    "rlrecord.open, or merge it with `rlrecord compact`."
                )


def finish_at_exit(unfinished: MutableSet[_T], finish: Callable[[_T], None]) -> None:
    """At exit, call `finish` for each item then in the set, and raise their `WriteError`s as one.

    Hooks run in the reverse order of these calls. A forked child empties the set, which is its parent's work.
    """

    @atexit.register
    def finish_writers() -> None:
        failures = []
        for item in list(unfinished):
            try:
                finish(item)
            except WriteError as error:
                failures.append(str(error))
        if failures:
            raise WriteError("\n".join(failures))

    after_fork(unfinished.clear)


def _seal_at_exit(sealer: Sealer) -> None:
    with sealer.lock:
        sealer.drain()


def _seal_before_threads_end() -> None:
    """Remote drivers need thread pools, which refuse work by the time that `atexit` runs."""
    for sealer in list(_sealers):
        with contextlib.suppress(WriteError), sealer.lock:  # `_seal_at_exit` tries again, and reports it.
            sealer.rotate()
            sealer.flush()


finish_at_exit(_sealers, _seal_at_exit)
with contextlib.suppress(AttributeError, RuntimeError):
    threading._register_atexit(_seal_before_threads_end)  # type: ignore[attr-defined]
