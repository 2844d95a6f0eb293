"""Runs a generator ahead of its consumer, on a thread that ends with the consumer's iterator."""

import atexit
import contextlib
import os
import queue
import threading
from collections.abc import Generator
from typing import Any, TypeVar

from rlrecord.common.forks import after_fork
from rlrecord.errors import ReadError

T = TypeVar("T")

_END = object()
_running: "set[_Worker]" = set()


def ahead(items: Generator[T | None, None, None], depth: int) -> Generator[T, None, None]:
    """`items` in order, with up to `depth` made before they are asked for. Its error is raised in its place.

    A None is left out: it only offers a moment to stop during long work. With `depth` 0 there is no thread.
    """
    if not depth:
        with contextlib.closing(items):
            for item in items:
                if item is not None:
                    yield item
                    del item  # It may be a whole row group, which should be gone before the next is made.
        return
    worker = _Worker(items, depth)
    try:
        worker.start()
        while (result := worker.take()) is not _END:
            yield result
            del result
    finally:
        worker.stop()


class _Worker(threading.Thread):
    """Needs a permit for each item that it makes. It starts with `depth`, and gets one for each item that is taken."""

    def __init__(self, items: Generator[Any, None, None], depth: int) -> None:
        super().__init__(name="rlrecord-prefetch", daemon=True)
        self._items = items
        self._pid = os.getpid()
        self._is_wanted = True
        # Unlike a lock, a SimpleQueue is safe to use from a finalizer that interrupts its own thread.
        self._results: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._permits: queue.SimpleQueue[None] = queue.SimpleQueue()
        for _ in range(depth):
            self._permits.put(None)
        _running.add(self)

    def run(self) -> None:
        try:
            self._permits.get()
            for item in self._items:
                if item is not None:
                    self._results.put(item)
                    del item
                    self._permits.get()
                if not self._is_wanted:
                    break
            self._items.close()
        except BaseException as error:
            self._results.put(error)
        finally:
            self._results.put(_END)
            _running.discard(self)

    def take(self) -> Any:
        if self._pid != os.getpid():
            raise ReadError("This iterator was begun before the process forked. Iterate over the sampler anew here.")
        result = self._results.get()
        if isinstance(result, BaseException):
            raise result
        self._permits.put(None)
        return result

    def stop(self) -> None:
        self._is_wanted = False
        self._permits.put(None)
        # The garbage collector may call this on any thread, also on one that this one is waiting for.
        if self in _running and self.is_alive() and not isinstance(threading.current_thread(), _Worker):
            self.join()


@atexit.register
def _stop_at_exit() -> None:
    # A thread that is inside Arrow when the interpreter ends can abort the process.
    for worker in list(_running):
        worker.stop()


after_fork(_running.clear)
