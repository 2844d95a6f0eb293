"""The writer under every live source of batches."""

import contextlib
import os
import threading
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import numpy as np

from rlrecord.errors import ConfigError, RLRecordWarning, WriteError
from rlrecord.format.batch import DEFAULT_POLICY, Batch, Id, Part
from rlrecord.storage.devices.staging import Staging
from rlrecord.storage.file_plan import MAX_FILE_BYTES
from rlrecord.storage.files import disk, store
from rlrecord.storage.files.location import JOURNAL_SUFFIX, Location, PathLike, segment_name
from rlrecord.storage.intake import Intake
from rlrecord.storage.journal import records
from rlrecord.storage.journal.appending import Journal
from rlrecord.storage.journal.recovery import recover_in_background, this_machine
from rlrecord.storage.journal.sealer import Sealer
from rlrecord.storage.parquet.limits import MAX_PARTS


class Writer:
    """Appends batches to a dataset. Any number of writers may share one.

    Once `write` of host data returns, the batch survives the death of the process; once `flush` returns,
    that of the machine. A batch with CUDA tensors is journalled shortly after `write`, and by `flush`
    at the latest. If `write` raises an rlrecord error, nothing of that batch was stored.

    Args:
        path: A folder or an fsspec URL. It is created if need be.
        storage_options: For the URL's file system.
        metadata: To keep in every file, as JSON. Arrays become lists; paths, bytes, NaN and infinity become text.
        strict: Refuse a batch with an object that cannot be stored, rather than store its `repr`.
        max_file_bytes: Seal before the journal's batches exceed this, counted before compression.
        max_age_s: Seal when the journal's first batch is this many seconds old.
        max_pending_bytes: `write` waits while more than this is queued to be sealed.
    """

    def __init__(
        self,
        path: PathLike,
        *,
        storage_options: Mapping[str, Any] | None = None,
        metadata: Mapping[str, Any] | None = None,
        strict: bool = False,
        max_file_bytes: int = MAX_FILE_BYTES,
        max_age_s: float = 300.0,
        max_pending_bytes: int = 256 * 2**20,
    ) -> None:
        limits = {"max_file_bytes": max_file_bytes, "max_age_s": max_age_s, "max_pending_bytes": max_pending_bytes}
        for name, limit in limits.items():
            if not isinstance(limit, int | float | np.number) or not limit > 0:
                raise ConfigError(f"{name} is {limit!r}; expected a number above 0.")
        self.location = Location.parse(path, storage_options)
        self._intake = Intake(metadata, strict=strict)
        self._intake.description |= {**this_machine(), "dataset": str(self.location)}
        self.writer_id = self._intake.writer_id
        self._max_file_bytes = max_file_bytes
        self._max_pending_bytes = max_pending_bytes
        self._journal_folder = self.location.journal_folder()
        self._sealer = Sealer(self.location, max_age_s)
        self._staging = Staging(self._store, max_pending_bytes)
        self._pid = os.getpid()
        self._closed = self._is_closing = False
        #: Held by the thread `_appender` while a batch goes into the journal.
        self._appending = threading.Lock()
        self._appender = 0
        #: What signal handlers asked for meanwhile, which has to wait for the end of that batch.
        self._deferred: list[Callable[[], None]] = []
        self._batches = self._segments = 0
        self._is_described = False
        self._check_writable()
        self._folder = self._watch_folder()
        self._recovery = recover_in_background(self.location)

    @property
    def closed(self) -> bool:
        return self._closed

    def write(
        self,
        columns: Mapping[str, Any],
        *,
        policy_id: Id = DEFAULT_POLICY,
        agent_id: Any = None,
        phase: str = "train",
        iteration: int | None = None,
    ) -> None:
        """Store a batch of one policy. The caller may change its arrays as soon as this returns.

        Args:
            columns: A value for each row under each name: an array, a tensor or a list, or dicts and
                tuples of those.
            agent_id: A string or an int for all rows, or a list or array with one for each.
            phase: `"train"` or `"eval"`.
        """
        self.write_batch(Batch([Part(columns, policy_id, agent_id)], phase=phase, iteration=iteration))

    def write_batch(self, batch: Batch) -> None:
        """Store a batch of any number of policies, as the adapters build it."""
        self._check_usable()
        if self._is_interrupted:
            raise WriteError("A signal handler cannot write to a writer whose write() it interrupted. Use another.")
        try:
            self._staging.submit(batch)
        finally:
            if self._deferred and threading.current_thread() is threading.main_thread():
                self._run_deferred()

    def describe(
        self, *, run: Mapping[str, Any] | None = None, policies: Mapping[Any, Mapping[str, Any]] | None = None
    ) -> None:
        """Add to what the footers of the current and later files say of the run and of each policy."""
        self._check_process()
        with self._sealer.lock:
            self._intake.describe(run, policies)
            self._is_described = False

    def flush(self, *, seal: bool = True) -> None:
        """Make every batch so far survive the machine.

        Args:
            seal: Also turn the journal into Parquet files, which other programs can read. Without it
                the journal is only synced, so frequent flushes make no small files. A URL is always sealed.
        """
        if self._closed:
            return
        self._check_usable()
        if self._is_interrupted:
            self._defer(lambda: self.flush(seal=seal))
            return
        self._staging.drain()
        with self._sealer.lock:
            if seal or not self.location.is_local:
                self._sealer.rotate()
            try:
                if self._sealer.current is not None:
                    self._sync(self._sealer.current)
            except OSError as error:
                raise self._refused(error) from error
            self._sealer.flush()
            self._check_folder()
        self._give_notices()

    def close(self) -> None:
        """Seal what is left. Calling it again does nothing."""
        if self._closed or self._pid != os.getpid():
            return
        if self._is_interrupted:
            self._defer(self.close)
            return
        try:
            self._staging.close()
        finally:
            with self._sealer.lock:
                # Batches that could not be brought from their device yet are stored by a second close.
                self._is_closing = not self._staging.pending
                try:
                    self._sealer.drain()
                    self._check_folder()
                finally:
                    # After Ctrl-C the seal goes on, and a second close waits for it.
                    self._closed = self._is_closing and not self._sealer.journals
                    if self._closed and self._folder:
                        self._folder.close()
                        self._folder = None
        if self._recovery is not None:
            self._recovery.join()
        self._give_notices()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()

    def __repr__(self) -> str:
        return (
            f"<rlrecord.Writer {str(self.location)!r}: {self._batches} batches, {'closed' if self._closed else 'open'}>"
        )

    def __reduce__(self) -> Any:
        raise TypeError("A Writer cannot be copied or pickled. Open one in each process; they may share the path.")

    def _store(self, batch: Batch) -> None:
        parts = self._intake.encode(batch)
        self._give_notices()
        with self._sealer.lock:
            self._sealer.wait(self._max_pending_bytes)
            self._appender = threading.get_ident()
            try:
                with self._appending:
                    self._check_usable()
                    record, value_bytes = records.pack_batch(batch, self._batches, self._intake.tick(), parts)
                    self._append(record, value_bytes, len(parts))
            except WriteError:
                raise
            except OSError as error:
                raise self._refused(error) from error

    @property
    def _is_interrupted(self) -> bool:
        """Whether the caller is a signal handler that came while its thread was appending a batch."""
        return self._appending.locked() and self._appender == threading.get_ident()

    def _defer(self, call: Callable[[], None]) -> None:
        """A journal cannot be sealed under an append. It is synced now, as the handler may end the process."""
        self._deferred.append(call)
        try:
            for journal in self._sealer.journals:
                with contextlib.suppress(FileNotFoundError):  # It has just been sealed.
                    disk.sync_file(journal.path)
        except OSError as error:
            raise self._refused(error) from error

    def _run_deferred(self) -> None:
        while self._deferred:
            try:
                self._deferred.pop(0)()
            except WriteError as error:  # Raised from `write`, it would say that the batch was not stored.
                warnings.warn(f"A signal handler's flush or close failed. {error}", RLRecordWarning, stacklevel=4)

    def _append(self, record: list[Any], value_bytes: int, parts: int) -> None:
        sealer = self._sealer
        if sealer.current and (
            sealer.current.is_torn or sealer.current.value_bytes + value_bytes > self._max_file_bytes
        ):
            sealer.rotate()
        journal = sealer.current or self._begin_journal()
        batch_id, size = self._batches, journal.size
        try:
            if not self._is_described:
                journal.append(records.pack_description(self._intake.description))
                self._is_described, size = True, journal.size
            # Counted first, so that an interrupt can never make a number be used twice.
            self._batches += 1
            journal.append(record)
        except BaseException as error:
            if journal.size == size and not journal.is_torn:
                self._batches = batch_id
            if isinstance(error, FileNotFoundError):
                sealer.rotate()  # Its batches can still be read through the open file.
                self._check_folder()
            raise
        journal.value_bytes += value_bytes
        journal.parts += parts
        if journal.value_bytes >= self._max_file_bytes or journal.parts >= MAX_PARTS:
            sealer.rotate()

    def _sync(self, journal: Journal) -> None:
        if journal.path.exists():
            journal.sync()
        else:  # Only sealing gives the batches of a deleted journal a name again.
            self._sealer.rotate()

    def _begin_journal(self) -> Journal:
        if not self._batches and self._folder:  # Nothing was lost if the folder went before the first batch.
            self._folder = self._watch_folder()
        self._check_folder()
        name = segment_name(self._intake.clock, self.writer_id, self._segments)
        path = self._journal_folder / (name + JOURNAL_SUFFIX)
        self._segments += 1
        journal = Journal.create(path, records.pack_description(self._intake.description))
        self._sealer.begin(journal)
        self._is_described = True
        return journal

    def _check_writable(self) -> None:
        with store.writing(self.location):
            store.probe(self.location)
        if not self.location.is_local:
            try:
                disk.probe_folder(self._journal_folder.parent)
            except OSError as error:
                raise WriteError(
                    f"Cannot spool the journal in {self._journal_folder.parent}: {self.location.explain(error)}. "
                    "Set RLRECORD_SPOOL to a local folder that can be written to."
                ) from error

    def _watch_folder(self) -> disk.WatchedFolder | None:
        if not self.location.is_local:
            return None
        with store.writing(self.location):
            disk.make_folder(Path(self.location.path))
            return disk.WatchedFolder(Path(self.location.path))

    def _check_folder(self) -> None:
        """Tell the caller, once, that the files sealed so far are not where they were put."""
        if self._folder is None or not self._batches or not self._folder.has_vanished():
            return
        vanished, self._folder = self._folder, self._watch_folder()
        vanished.close()
        raise WriteError(
            f"{self.location} was deleted or moved while it was being written, with the files sealed until then. "
            "Batches that were still in the journal go to a new folder at the same path, as do later ones."
        )

    def _check_process(self) -> None:
        if self._pid != os.getpid():
            raise WriteError(
                f"This writer of {self.location} belongs to the process that this one was forked from. "
                "Open a new Writer here; it may use the same path."
            )

    def _check_usable(self) -> None:
        self._check_process()
        if self._is_closing:
            raise WriteError(f"The writer of {self.location} is closed. Open a new Writer to add to the dataset.")

    def _refused(self, error: OSError) -> WriteError:
        return WriteError(
            f"Cannot write to {self._journal_folder}: {self.location.explain(error)}. Earlier batches are whole, "
            "and the writer can be used again once the cause is removed."
        )

    def _give_notices(self) -> None:
        while self._sealer.notices:
            with contextlib.suppress(IndexError):  # Another thread was first.
                warnings.warn(self._sealer.notices.pop(0), RLRecordWarning, stacklevel=3)
