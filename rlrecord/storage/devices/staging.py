"""Holds batches while their device tensors come to the host, and then stores them in order."""

import re
import threading
import warnings
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from rlrecord.common.callers import level_of_caller
from rlrecord.errors import RLRecordWarning, WriteError
from rlrecord.format.arrays import CONVERSION_ERRORS
from rlrecord.format.batch import Batch
from rlrecord.storage.devices.owned import PinnedBuffer
from rlrecord.storage.devices.transfer import Cuda, Wait
from rlrecord.storage.journal.sealer import finish_at_exit

_MAX_BATCHES = 64
_SMALLEST_BUFFER = 2**16
#: The writer reports a failed seal by refusing the next batch, so a batch may need more than one try.
_TRIES = 3

#: The stagings with batches to store or failures to raise, which the exit hook sees to.
_unsettled: "set[Staging]" = set()


class _StagedBatch(NamedTuple):
    batch: Batch
    buffer: PinnedBuffer
    waits: list[Wait]
    #: The bytes of the buffer and of the host's copies.
    size: int


class Staging:
    """One writer's queue of batches with device tensors, and the thread that stores each when it has arrived.

    A batch that the file system refuses stays first in the queue, and is tried again after the failure
    was raised. A batch that can never be stored is dropped, and reported.

    Args:
        store: Stores a batch, on whichever thread. It keeps no reference to the batch's arrays.
        max_bytes: The limit for the staged batches and the idle buffers together. A larger batch is staged alone.
    """

    def __init__(self, store: Callable[[Batch], None], max_bytes: int, devices: Cuda) -> None:
        self._store = store
        self._max_bytes = max_bytes
        self._devices = devices
        self._changed = threading.Condition()
        self._queue: deque[_StagedBatch] = deque()
        self._idle_buffers: list[PinnedBuffer] = []
        self._thread: threading.Thread | None = None
        #: How many batches have left the queue. Waits count on it, since other threads may go on adding.
        self._settled = 0
        #: These are yet to be raised: why the first batch could not be stored, and why others were dropped.
        self._refusal: BaseException | None = None
        self._losses: list[BaseException] = []
        self._warned: set[str] = set()

    @property
    def pending(self) -> int:
        """How many batches are staged and not stored yet."""
        return len(self._queue)

    @property
    def staged(self) -> int:
        """How many batches were ever staged, by which tests and benchmarks know that no plain copy was made instead."""
        with self._changed:
            return self._settled + len(self._queue)

    def stage(self, batch: Batch) -> bool:
        """Start a batch's copy to the host, and queue it. If that fails, store it by a plain copy, and then warn.

        Returns False, having done nothing, for a batch of which the caller is meant to make a plain copy.
        """
        # Once the interpreter is ending, nothing would wait for a new thread.
        if not threading.main_thread().is_alive():
            return False
        cause = self._enqueue(batch)
        if cause is None:
            return True
        if not cause:
            return False
        # The warning comes last: a bad batch gets only its error, and a warning that is raised loses nothing.
        self.wait_for_earlier()
        self._store(batch)
        self._warn(cause)
        return True

    def wait_for_earlier(self) -> None:
        """Wait until every staged batch is stored, so that the caller can store one behind them. Raises failures."""
        if self._queue or self._losses:
            with self._changed:
                earlier = self._settled + len(self._queue)
                self._wait_until(lambda: self._settled >= earlier)

    def drain(self) -> None:
        """Wait until every staged batch is stored, trying refused ones again. Raises what still fails."""
        with self._changed:
            earlier, tries = self._settled + len(self._queue), 0
            while self._settled < earlier and tries < _TRIES:
                self._refusal, settled_before = None, self._settled
                self._start_thread()
                self._changed.wait_for(lambda: self._thread is None or self._settled >= earlier)
                tries = tries + 1 if self._settled == settled_before else 1
            self._raise_failure()

    def close(self) -> None:
        """Drain, and let go of the buffers."""
        try:
            self.drain()
        finally:
            with self._changed:
                self._idle_buffers.clear()

    def _enqueue(self, batch: Batch) -> str | None:
        """None if the batch was staged, or else why not, which is empty if that is by design.

        The cause is text, because an exception's frames would keep the device memory that a plain copy may need.
        """
        from rlrecord.storage.devices.snapshot import NotStageableError, Snapshot  # Host data never needs it.

        try:
            snapshot = Snapshot(batch, self._devices)
        except NotStageableError as error:
            return str(error)
        # Torch rounds pinned memory up to a power of two anyway, and few sizes make reuse likely.
        capacity = max(_SMALLEST_BUFFER, 1 << (snapshot.device_bytes - 1).bit_length())
        size = capacity + snapshot.host_bytes
        with self._changed:
            self._wait_until(lambda: not self._queue or (self._free_bytes >= size and len(self._queue) < _MAX_BATCHES))
            try:
                buffer = self._reuse_buffer(capacity, size) or self._devices.allocate(capacity, snapshot.device)
                waits = snapshot.send(buffer)
            except CONVERSION_ERRORS as error:  # A plain copy needs no memory to spare, or else says what is wrong.
                return f"{type(error).__name__}: {error}"
            _unsettled.add(self)
            self._queue.append(_StagedBatch(snapshot.batch, buffer, waits, size))
            try:
                self._start_thread()
            except RuntimeError as error:
                self._queue.pop()
                return f"no thread could be started: {error}"
        return None

    def _warn(self, cause: str) -> None:
        # Only the opening words tell causes apart. Sizes and addresses follow, which differ each time.
        kind = re.split(r"[.\d\n]", cause, maxsplit=1)[0]
        with self._changed:
            if kind in self._warned:
                return
            self._warned.add(kind)
        warnings.warn(
            "A batch was stored whole, but write() had to wait for the GPU, since its tensors could not be copied in "
            f"the background ({cause.strip().rstrip('.')}). Later batches try again. To wait without this warning, "
            "write tensors that are on the CPU.",
            RLRecordWarning,
            stacklevel=level_of_caller(),
        )

    @property
    def _free_bytes(self) -> int:
        return self._max_bytes - sum(staged.size for staged in self._queue)

    def _reuse_buffer(self, capacity: int, size: int) -> PinnedBuffer | None:
        """An idle buffer of this capacity, if any. Others are freed until a batch of this size fits."""
        index = next((index for index, buffer in enumerate(self._idle_buffers) if len(buffer) == capacity), None)
        buffer = None if index is None else self._idle_buffers.pop(index)
        while self._idle_buffers and sum(map(len, self._idle_buffers)) + size > self._free_bytes:
            del self._idle_buffers[0]
        return buffer

    def _wait_until(self, is_ready: Callable[[], bool]) -> None:
        self._raise_failure()
        if self._queue and self._thread is None:
            # The first batch was refused before. While it still is, no further batch is taken on trust.
            settled_before = self._settled
            self._start_thread()
            self._changed.wait_for(lambda: self._thread is None or self._settled > settled_before)
            self._raise_failure()
        while not is_ready():
            self._start_thread()
            self._changed.wait()
            self._raise_failure()

    def _raise_failure(self) -> None:
        losses, refusal = self._losses, self._refusal
        if not self._queue:
            _unsettled.discard(self)
        if losses:
            self._losses = []
            count = "An earlier batch" if len(losses) == 1 else f"{len(losses)} earlier batches"
            raise WriteError(
                f"{count} with device tensors could not be stored, and all the others are kept. "
                f"{type(losses[0]).__name__}: {losses[0]}"
            ) from losses[0]
        if refusal is not None:
            self._refusal = None
            if not isinstance(refusal, WriteError):
                raise refusal
            raise WriteError(
                f"{refusal} Batches with device tensors are waiting in memory ({len(self._queue)}); "
                "the next write(), flush() or close() tries them again."
            ) from refusal

    def _start_thread(self) -> None:
        if self._thread is None and self._queue:
            # Not a daemon: the interpreter waits for it before it runs exit hooks and shuts CUDA down.
            thread = threading.Thread(target=self._run, name="rlrecord-staging", daemon=False)
            thread.start()
            self._thread = thread

    def _run(self) -> None:
        with self._changed:
            # If Ctrl-C came while this thread was being started, it never became `_thread`, and must store nothing.
            staged = self._next() if self._thread is threading.current_thread() else None
        while staged is not None:
            has_arrived, error = False, None
            try:
                for wait in staged.waits:
                    wait()
                has_arrived = True
                self._store(staged.batch)
            except BaseException as caught:
                error = caught
            with self._changed:
                self._settle(staged, has_arrived, error)
                staged = self._next()

    def _next(self) -> _StagedBatch | None:
        """The batch for the thread to store next, or None when the thread should end."""
        self._changed.notify_all()
        if self._queue and self._refusal is None:
            return self._queue[0]
        self._thread = None
        if not self._queue and not self._losses:
            _unsettled.discard(self)
        return None

    def _settle(self, staged: _StagedBatch, has_arrived: bool, error: BaseException | None) -> None:
        """Take a batch off the queue as stored or lost, unless it was refused and can be tried again."""
        # A warning arrives here if the caller's filters turn it into an error.
        if has_arrived and isinstance(error, WriteError | Warning):
            self._refusal = error
            return
        self._queue.popleft()
        self._settled += 1
        if error is not None:
            self._losses.append(error)
        # A copy that failed may still be writing to its buffer.
        if has_arrived and len(staged.buffer) <= self._max_bytes:
            self._idle_buffers.append(staged.buffer)


# The sealer's hook was registered as its module was imported above, so it runs after this one and seals these batches.
finish_at_exit(_unsettled, Staging.drain)
