"""Holds batches while their device tensors come to the host, and then stores them in order."""

import atexit
import os
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from rlrecord.errors import WriteError
from rlrecord.format.batch import Batch
from rlrecord.storage.devices.snapshot import DoubtError, Snapshot, has_device_tensors
from rlrecord.storage.devices.transfer import Cuda, Devices, Wait
from rlrecord.storage.journal import sealer  # noqa: F401  Its exit hook is registered first, so that it runs last.

_MAX_BATCHES = 64
_SMALLEST_BUFFER = 2**16
#: A seal that failed refuses one store to report itself, so a batch may need more than one try.
_TRIES = 3

#: Those with batches to store or failures to raise, which the exit hook sees to.
_unsettled: "set[Staging]" = set()


class _Staged(NamedTuple):
    batch: Batch
    buffer: Any
    waits: list[Wait]
    #: The bytes of the buffer and of the host's copies.
    size: int


class Staging:
    """A batch without device tensors is stored before `submit` returns, after all earlier ones.

    The others are stored by a thread. One that the file system refuses stays first in the queue, and
    is tried again after the failure was raised. One that can never be stored is dropped, and reported.

    Args:
        store: Called for one staged batch at a time. It keeps no reference to the batch's arrays.
        max_bytes: For the staged batches and the idle buffers together. A larger batch is staged alone.
    """

    def __init__(self, store: Callable[[Batch], None], max_bytes: int, devices: Devices | None = None) -> None:
        self._store = store
        self._max_bytes = max_bytes
        self._devices = devices or Cuda()
        self._changed = threading.Condition()
        self._queue: deque[_Staged] = deque()
        self._idle: list[Any] = []
        self._thread: threading.Thread | None = None
        #: How many batches have left the queue. Waits count on it, since other threads may go on adding.
        self._settled = 0
        #: Not yet raised: why the first batch could not be stored, and why others were dropped.
        self._refusal: BaseException | None = None
        self._losses: list[BaseException] = []

    @property
    def pending(self) -> int:
        """The batches that were submitted and are not stored yet."""
        return len(self._queue)

    def submit(self, batch: Batch) -> None:
        """If this raises, the batch was neither stored nor staged."""
        devices = self._devices
        is_staged = devices.in_use() and any(has_device_tensors(part.columns, devices) for part in batch.parts)
        if is_staged and self._stage(batch):
            return
        if self._queue or self._losses:
            with self._changed:
                earlier = self._settled + len(self._queue)
                self._wait_until(lambda: self._settled >= earlier)
        self._store(batch)

    def drain(self) -> None:
        """Wait until every submitted batch is stored."""
        with self._changed:
            earlier, tries = self._settled + len(self._queue), 0
            while self._settled < earlier and tries < _TRIES:
                self._refusal, before = None, self._settled
                self._start()
                self._changed.wait_for(lambda: self._thread is None or self._settled >= earlier)
                tries = tries + 1 if self._settled == before else 1
            self._raise_failure()

    def close(self) -> None:
        """Drain, and let go of the buffers."""
        try:
            self.drain()
        finally:
            with self._changed:
                self._idle.clear()

    def _stage(self, batch: Batch) -> bool:
        # Once the interpreter is ending, nothing would wait for a new thread.
        if not threading.main_thread().is_alive():
            return False
        try:
            snapshot = Snapshot(batch, self._devices)
        except DoubtError:
            return False
        if not snapshot.device_bytes:
            return False
        # Torch rounds pinned memory up to a power of two anyway, and few sizes make reuse likely.
        capacity = max(_SMALLEST_BUFFER, 1 << (snapshot.device_bytes - 1).bit_length())
        size = capacity + snapshot.host_bytes
        with self._changed:
            self._wait_until(lambda: not self._queue or (self._room >= size and len(self._queue) < _MAX_BATCHES))
            buffer = self._reuse(capacity, size)
            try:
                buffer = self._devices.allocate(capacity, snapshot.device) if buffer is None else buffer
                waits = snapshot.send(buffer)
            except RuntimeError:  # Such as no memory to spare. A plain copy needs none, or else says what is wrong.
                return False
            _unsettled.add(self)
            self._queue.append(_Staged(snapshot.batch, buffer, waits, size))
            try:
                self._start()
            except RuntimeError:  # No thread can be started.
                self._queue.pop()
                return False
        return True

    @property
    def _room(self) -> int:
        return self._max_bytes - sum(staged.size for staged in self._queue)

    def _reuse(self, capacity: int, size: int) -> Any:
        """An idle buffer of this capacity, if any. Others are freed until a batch of this size fits."""
        index = next((index for index, buffer in enumerate(self._idle) if len(buffer) == capacity), None)
        buffer = None if index is None else self._idle.pop(index)
        while self._idle and sum(map(len, self._idle)) + size > self._room:
            del self._idle[0]
        return buffer

    def _wait_until(self, is_ready: Callable[[], bool]) -> None:
        self._raise_failure()
        if self._queue and self._thread is None:
            # It was refused before. While it still is, no further batch is taken on trust.
            before = self._settled
            self._start()
            self._changed.wait_for(lambda: self._thread is None or self._settled > before)
            self._raise_failure()
        while not is_ready():
            self._start()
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

    def _start(self) -> None:
        if self._thread is None and self._queue:
            # Not a daemon: the interpreter waits for it before it runs exit hooks and shuts CUDA down.
            thread = threading.Thread(target=self._run, name="rlrecord-staging", daemon=False)
            thread.start()
            self._thread = thread

    def _run(self) -> None:
        with self._changed:
            # If Ctrl-C came while this thread was being started, it is not the one.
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

    def _next(self) -> _Staged | None:
        self._changed.notify_all()
        if self._queue and self._refusal is None:
            return self._queue[0]
        self._thread = None
        if not self._queue and not self._losses:
            _unsettled.discard(self)
        return None

    def _settle(self, staged: _Staged, has_arrived: bool, error: BaseException | None) -> None:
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
            self._idle.append(staged.buffer)


@atexit.register
def _store_at_exit() -> None:
    failures = []
    for staging in list(_unsettled):
        try:
            staging.drain()
        except WriteError as error:
            failures.append(str(error))
    if failures:
        raise WriteError("\n".join(failures))


os.register_at_fork(after_in_child=_unsettled.clear)
