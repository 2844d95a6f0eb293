"""`Writer`, through which every running program stores its batches."""

import contextlib
import math
import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from rlrecord.common.arguments import whole_number
from rlrecord.common.callers import level_of_caller
from rlrecord.errors import ConfigError, RLRecordWarning, WriteError
from rlrecord.format.batch import DEFAULT_POLICY, Batch, Description, Id, Part
from rlrecord.format.encode import EncodedPart
from rlrecord.format.footer import SLICED_VERSION
from rlrecord.storage.describer import Describer, SegmentLabel
from rlrecord.storage.destination import FolderWatch, check_writable, warn_if_temporary
from rlrecord.storage.devices.staging import Staging
from rlrecord.storage.devices.transfer import Cuda, has_device_columns
from rlrecord.storage.file_plan import MAX_FILE_BYTES
from rlrecord.storage.files import disk, store
from rlrecord.storage.files.location import Location, PathLike, Suffix, segment_name
from rlrecord.storage.intake import Intake
from rlrecord.storage.journal import records
from rlrecord.storage.journal.appending import Journal
from rlrecord.storage.journal.recovery import recover_in_background, this_machine
from rlrecord.storage.journal.sealer import Sealer
from rlrecord.storage.parquet.limits import MAX_PARTS
from rlrecord.storage.signals import SignalGuard
from rlrecord.storage.stated_spaces import StatedSpaces
from rlrecord.storage.tables.batches import TableSplitter
from rlrecord.storage.tables.given import is_table


class _DefaultText(str):
    """The default of an argument, which a table's column overrules. The same text from a caller overrules that."""


_DEFAULT_POLICY, _DEFAULT_PHASE = _DefaultText(DEFAULT_POLICY), _DefaultText("train")


class Writer(contextlib.AbstractContextManager["Writer"]):
    """Appends batches to a dataset. Any number of writers may share one.

    Once `write` of host data returns, the batch survives the death of the process; once `flush` returns,
    that of the machine. A batch with CUDA tensors is journalled shortly after `write`, and by `flush`
    at the latest. If `write` raises an rlrecord error, nothing of that batch was stored.

    Args:
        path: A folder or an fsspec URL. It is created if need be.
        run: The name of the run that the rows belong to. Writers that are given the same name make one run.
        observation_space, action_space: The env's Gymnasium space, or a dict with one for each policy id. The rows
            are then in the env's own units, and a batch of another nesting, shape or Discrete range is refused.
        storage_options: Options for the URL's file system.
        metadata: A dict that every file keeps, as JSON. Arrays become lists; paths, bytes, NaN and infinity
            become text.
        strict: Refuse a batch with an object that cannot be stored, rather than store its `repr`.
        max_file_bytes: Seal before the journal's batches exceed this, counted before compression.
        max_age_s: Seal when the journal's first batch is this many seconds old.
        max_pending_bytes: `write` waits while more than this is queued to be sealed.
        seal_threads: How many files may be encoded at once. By default one for each core, up to 8; in a Ray actor
            or task, one for each of its CPUs.

    Attributes:
        location: The dataset's folder or URL. Its `str` shows no credentials.
        writer_id: 12 hex digits that tell this writer's files and rows from those of other writers.

    Example:
        Leaving the `with` block closes the writer.

        >>> with rlrecord.Writer("runs/new", metadata={"seed": 7}) as writer:
        ...     writer.write({"obs": np.zeros((3, 4)), "rewards": [0.0, 0.5, 1.0]})
        >>> rlrecord.open("runs/new").to_numpy()["obs"].shape
        (3, 4)
    """

    def __init__(
        self,
        path: PathLike,
        *,
        run: str | None = None,
        observation_space: Any = None,
        action_space: Any = None,
        storage_options: Mapping[str, Any] | None = None,
        metadata: Mapping[str, Any] | None = None,
        strict: bool = False,
        max_file_bytes: int = MAX_FILE_BYTES,
        max_age_s: float = 300.0,
        max_pending_bytes: int = 256 * 2**20,
        seal_threads: int | None = None,
    ) -> None:
        limits = {"max_file_bytes": max_file_bytes, "max_age_s": max_age_s, "max_pending_bytes": max_pending_bytes}
        for name, limit in limits.items():
            if not isinstance(limit, int | float | np.number) or not limit > 0:
                raise ConfigError(f"{name} is {limit!r}; expected a number above 0.")
        if seal_threads is not None:
            seal_threads = whole_number("seal_threads", seal_threads, 1, ConfigError, ", or None")
        self.location = Location.parse(path, storage_options)
        self._intake = Intake(metadata, strict=strict)
        self._intake.description |= {**this_machine(), "dataset": str(self.location)}
        self._intake.description["max_file_bytes"] = math.ceil(min(max_file_bytes, 2**62))
        self._describer = Describer(self._intake, run, StatedSpaces(observation_space, action_space))
        self._tables = TableSplitter(self._describer)
        self.writer_id = self._intake.writer_id
        self._max_file_bytes = max_file_bytes
        self._max_pending_bytes = max_pending_bytes
        with store.writing(self.location):  # A spool is named after the server, which takes the driver's client.
            self._journal_folder = self.location.journal_folder()
        self._sealer = Sealer(self.location, max_age_s, seal_threads)
        self._devices = Cuda()
        #: Made for the first batch with device tensors, so most writers never have one.
        self._staging: Staging | None = None
        self._pid = os.getpid()
        self._closed = self._is_closing = False
        self._signals = SignalGuard()
        self._batches = self._segments = 0
        self._label = SegmentLabel()
        check_writable(self.location, self._journal_folder)
        if self.location.is_local and not os.path.isabs(path):  # A recording's runners are given a checked path.
            warn_if_temporary(self.location.path)
        self._folder = FolderWatch(self.location)
        self._recovery = recover_in_background(self.location)

    @property
    def closed(self) -> bool:
        """Whether `close` has done its work.

        Returns:
            A bool. It stays False after a `close` that was interrupted or left batches in memory.

        Example:
            >>> with rlrecord.Writer("runs/new") as writer:
            ...     writer.closed
            False
            >>> writer.closed
            True
        """
        return self._closed

    def write(
        self,
        columns: Mapping[str, Any] | Any,
        *,
        policy_id: Id = _DEFAULT_POLICY,
        agent_id: Any = None,
        phase: str = _DEFAULT_PHASE,
        iteration: int | None = None,
    ) -> None:
        """Store a batch of one policy, or a table. The caller may change its arrays as soon as this returns.

        Args:
            columns: A value for each row under each name: an array, a tensor or a list, or dicts and
                tuples of those. Or a frame of pandas or polars, or an Arrow table, such as an edited `to_pandas()`.
                A table's columns `policy_id`, `agent_id`, `phase` and `iteration` stand for the arguments that are
                not given, and it is stored as a batch for each run, policy, phase and iteration.
            policy_id: A string or an int. Each policy's files go to a folder of their own.
            agent_id: A string or an int for all rows, or a list or array with one for each.
            phase: `"train"` or `"eval"`.
            iteration: The training iteration, by which readers can filter.

        Raises:
            BatchError: The batch cannot be stored, such as for columns of different lengths. Nothing of it was.
            WriteError: The file system refused this batch or an earlier seal, or the writer is closed. If some of
                a table's batches had been stored by then, the message says so.

        Example:
            >>> with rlrecord.Writer("runs/new") as writer:
            ...     writer.write({"obs": {"speed": [0.5, 0.7]}, "actions": [1, 0]}, agent_id="car", iteration=3)
            >>> rlrecord.open("runs/new").to_pandas()[["agent_id", "iteration", "actions"]]
              agent_id  iteration  actions
            0      car          3        1
            1      car          3        0
        """
        if type(columns) is dict or isinstance(columns, Mapping):
            if "terminals" in columns or "timeouts" in columns:
                self._describer.warn_of_foreign_flags(columns)
            if "actions" in columns and hasattr(columns["actions"], "to_frame"):
                self._tables.warn_if_taken_apart(columns)
        elif is_table(columns):
            arguments = {"policy_id": policy_id, "agent_id": agent_id, "phase": phase, "iteration": iteration}
            given = {name: value for name, value in arguments.items() if not isinstance(value, _DefaultText | None)}
            self._write(self._store_table, columns, given)
            return
        batch = Batch([Part(columns, policy_id, agent_id)], phase=phase, iteration=iteration)
        self._write(self._store_or_stage, batch)

    def write_batch(self, batch: Batch) -> None:
        """Store a batch of any number of policies, so that readers see all of its parts or none.

        It promises and raises the same as `write`.

        Args:
            batch: A `Part` for each policy's rows, with the phase and the iteration.

        Example:
            >>> from rlrecord.format.batch import Batch, Part
            >>> with rlrecord.Writer("runs/new") as writer:
            ...     writer.write_batch(Batch([Part({"rewards": [1.0]}, "cat"), Part({"rewards": [-1.0]}, "mouse")]))
            >>> rlrecord.open("runs/new").filter(policy_id="mouse").to_numpy()["rewards"].tolist()
            [-1.0]
        """
        self._write(self._store_or_stage, batch)

    def describe(
        self, *, run: Mapping[str, Any] | None = None, policies: Mapping[Any, Mapping[str, Any]] | None = None
    ) -> None:
        """Add to what the footers of the current and later files say of the run and of each policy.

        Rows that are written already keep their meaning: another run, other transforms or another space
        begin a new file.

        Args:
            run: Values that JSON can hold, by name. Each replaces an earlier one of its name.
            policies: The same for each policy, by its id.

        Example:
            >>> with rlrecord.Writer("runs/new") as writer:
            ...     writer.describe(run={"env": "CartPole-v1"})
            ...     writer.write({"rewards": [1.0]})
            >>> rlrecord.open("runs/new").metadata["env"]
            'CartPole-v1'
        """
        self._check_process()
        self._describer.describe(run, policies)

    def flush(self, *, seal: bool = True) -> None:
        """Make every batch so far survive the machine.

        Args:
            seal: Also turn the journal into Parquet files, which other programs can read. Without it
                the journal is only synced, so frequent flushes make no small files. A URL is always sealed.

        Raises:
            WriteError: A sync or a seal failed. Earlier batches are kept, and `flush` can be called again.

        Example:
            >>> from pathlib import Path
            >>> with rlrecord.Writer("runs/new") as writer:
            ...     writer.write({"rewards": [1.0]})
            ...     writer.flush()
            ...     len(list(Path("runs/new").rglob("*.parquet")))
            1
        """
        if self._closed:
            return
        self._check_usable()
        if self._signals.is_interrupted:
            self._defer(lambda: self.flush(seal=seal))
            return
        if self._staging is not None:
            self._staging.drain()
        with self._sealer.lock:
            if seal or not self.location.is_local:
                self._sealer.rotate()
            try:
                if (journal := self._sealer.current) is not None and journal.path.exists():
                    journal.sync()
                else:  # Only sealing gives the batches of a deleted journal a name again.
                    self._sealer.rotate()
            except OSError as error:
                raise self._write_error(error) from error
            self._sealer.flush()
            self._check_folder()
        self._give_notices()

    def close(self) -> None:
        """Seal what is left. Calling it again does nothing.

        Raises:
            WriteError: A seal failed. Its batches stay in the journal, which `rlrecord recover` seals.

        Example:
            >>> writer = rlrecord.Writer("runs/new")
            >>> writer.write({"rewards": [1.0, 0.0]})
            >>> writer.close()
            >>> writer.closed, len(rlrecord.open("runs/new"))
            (True, 2)
        """
        if self._closed or self._pid != os.getpid():
            return
        if self._signals.is_interrupted:
            self._defer(self.close)
            return
        try:
            if self._staging is not None:
                self._staging.close()
        finally:
            with self._sealer.lock:
                # Batches that could not be brought from their device yet are stored by a second close.
                self._is_closing = self._staging is None or not self._staging.pending
                try:
                    self._sealer.drain()
                    self._check_folder()
                finally:
                    # After Ctrl-C the seal goes on, and a second close waits for it.
                    self._closed = self._is_closing and not self._sealer.journals
                    if self._closed:
                        self._folder.close()
        if self._recovery is not None:
            self._recovery.join()
        self._give_notices()

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = "closed" if self._closed else "open"
        return f"<rlrecord.Writer {str(self.location)!r}: {self._batches} batches, {state}>"

    def __reduce__(self) -> Any:
        raise TypeError("A Writer cannot be copied or pickled. Open one in each process; they may share the path.")

    def _write(self, store: Callable[..., None], *arguments: Any) -> None:
        """Call `store` if the writer can be used, and then do what signal handlers asked for meanwhile."""
        self._check_usable()
        if self._signals.is_interrupted:
            raise WriteError("A signal handler cannot write to a writer whose write() it interrupted. Use another.")
        try:
            if self._sealer.notices:
                self._give_notices()
            store(*arguments)
        finally:
            if self._signals.deferred:
                self._signals.run_deferred()

    def _store_or_stage(self, batch: Batch) -> None:
        description = self._describer.description_of(batch)
        may_stage = has_device_columns(batch, self._devices) and self._describer.has_checked_shapes(batch)
        if may_stage and self._stage(replace(batch, description=description)):
            return
        if self._staging is not None:
            self._staging.wait_for_earlier()
        self._store(batch, self._encode(batch, description), description)

    def _store_table(self, table: Any, arguments: dict[str, Any]) -> None:
        """Store a table's batches. All are encoded first, so that one which is refused leaves none behind."""
        encoded = [
            (batch, self._encode(batch, facts), facts) for batch, facts in self._tables.batches(table, arguments)
        ]
        if self._staging is not None:
            self._staging.wait_for_earlier()
        for stored, batch in enumerate(encoded):
            try:
                self._store(*batch)
            except WriteError as error:
                if not stored:
                    raise
                rows = sum(part.rows for _, parts, _ in encoded[:stored] for part in parts)
                raise WriteError(
                    f"{error} The first {stored} of the table's {len(encoded)} batches are stored, with {rows:,} rows, "
                    "so writing it again would repeat those."
                ) from error

    def _stage(self, batch: Batch) -> bool:
        """Hand a batch with device tensors to the staging thread. False if the caller has to store it after all."""
        if self._staging is None:
            staging = Staging(self._store_staged, self._max_pending_bytes, self._devices)
            with self._sealer.lock:  # Another thread, or a signal handler, may have made one meanwhile.
                self._staging = self._staging or staging
        return self._staging.stage(batch)

    def _store_staged(self, batch: Batch) -> None:
        assert batch.description is not None
        self._store(batch, self._encode(batch, batch.description), batch.description)

    def _encode(self, batch: Batch, description: Description) -> list[EncodedPart]:
        """Encode and check a batch whose values can be read on the host."""
        parts = self._intake.encode(batch)
        self._describer.check(batch, parts, description)
        return parts

    def _store(self, batch: Batch, parts: list[EncodedPart], description: Description) -> None:
        """Append an encoded batch to the journal."""
        with self._sealer.lock:
            self._sealer.wait(self._max_pending_bytes)
            try:
                with self._signals.appending():
                    self._check_usable()
                    packed = records.pack_batch(batch, self._batches, self._intake.tick(), parts)
                    self._append(packed, parts, description)
            except WriteError:
                raise
            except OSError as error:
                raise self._write_error(error) from error

    def _defer(self, call: Callable[[], None]) -> None:
        """Put off a signal handler's flush or close. The journals are synced at once, as it may end the process."""
        self._signals.deferred.append(call)
        try:
            for journal in self._sealer.journals:
                with contextlib.suppress(FileNotFoundError):  # It has just been sealed.
                    disk.sync(journal.path)
                    disk.sync(journal.path.parent)
        except OSError as error:
            raise self._write_error(error) from error

    def _append(self, packed: records.PackedBatch, parts: list[EncodedPart], description: Description) -> None:
        """Add a batch's record to the current journal or a new one, and queue that to be sealed if it is full."""
        sealer, current = self._sealer, self._sealer.current
        is_full = current and (current.is_torn or current.value_bytes + packed.value_bytes > self._max_file_bytes)
        if is_full or not self._label.admits(description):
            sealer.rotate()
        journal = sealer.current or self._begin_journal(description)
        batch_id, size_before = self._batches, journal.size
        try:
            if update := self._label.update_for(description):
                journal.append(self._pack_description(update))
                self._label.description, size_before = update, journal.size
            if packed.needs_version_2:  # An older release then refuses the journal by name, rather than misread it.
                journal.append(self._pack_description(self._label.description or description, version=SLICED_VERSION))
                size_before = journal.size
            self._label.add(parts)
            # The batch is counted first, so that an interrupt can never make its id be used twice.
            self._batches += 1
            journal.append(packed.record)
        except BaseException as error:
            if journal.size == size_before and not journal.is_torn:
                self._batches = batch_id
            if isinstance(error, FileNotFoundError):
                sealer.rotate()  # Its batches can still be read through the open file.
                self._check_folder()
            raise
        journal.value_bytes += packed.value_bytes
        journal.parts += packed.parts
        if journal.value_bytes >= self._max_file_bytes or journal.parts >= MAX_PARTS:
            sealer.rotate()

    def _pack_description(self, description: Description, **more: Any) -> list[Any]:
        facts = {"run": description.run, "policies": description.policies}
        return records.pack_description(self._intake.description | facts | more)

    def _begin_journal(self, description: Description) -> Journal:
        if not self._batches:  # Nothing was lost if the folder went before the first batch.
            self._folder.renew()
        self._check_folder()
        name = segment_name(self._intake.clock, self.writer_id, self._segments)
        path = self._journal_folder / (name + Suffix.JOURNAL)
        self._segments += 1
        journal = Journal.create(path, self._pack_description(description))
        self._label = SegmentLabel(description)
        self._sealer.begin(journal)
        return journal

    def _check_folder(self) -> None:
        if self._batches:
            self._folder.check()

    def _check_process(self) -> None:
        if self._pid != os.getpid():
            raise WriteError(
                f"This writer of {self.location} belongs to the process that this one was forked from. "
                "Open a new Writer here; it may use the same path."
            )

    def _check_usable(self) -> None:
        if self._is_closing or self._pid != os.getpid():
            self._check_process()
            raise WriteError(f"The writer of {self.location} is closed. Open a new Writer to add to the dataset.")

    def _write_error(self, error: OSError) -> WriteError:
        return WriteError(
            f"Cannot write to {self._journal_folder}: {self.location.explain(error)}. Earlier batches are whole, "
            "and the writer can be used again once the cause is removed."
        )

    def _give_notices(self) -> None:
        """Give the sealer's warnings, which its own thread leaves for the writer's caller."""
        while self._sealer.notices:
            with contextlib.suppress(IndexError):  # Another thread was first.
                warnings.warn(self._sealer.notices.pop(0), RLRecordWarning, stacklevel=level_of_caller())
