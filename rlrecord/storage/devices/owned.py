"""Holders for what CUDA gave to one process, which a child that is forked from it must never free."""

import ctypes
import os
from collections.abc import Callable
from typing import Any

#: All that is held, where the collector never takes it for garbage. Only the process that adds an item removes it.
_held: dict[object, Any] = {}
# With a reference that nobody gives up, the dict also outlives the freeing of modules at exit.
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_held))


class Owned:
    """Holds a stream, an event or a buffer. A forked child that drops the holder leaks what it holds.

    Freeing those calls CUDA, which a forked child cannot use, and torch may answer by aborting the process.
    A fork hook would come too late, since the collector may run in the child before it.
    """

    def __init__(self, value: Any) -> None:
        self._pid, self._key, self.value = os.getpid(), object(), value
        _held[self._key] = value

    # The defaults bind the module's names, which may be gone at exit.
    def __del__(self, getpid: Callable[[], int] = os.getpid, held: dict[object, Any] = _held) -> None:
        if self._pid == getpid():
            held.pop(self._key, None)


class PinnedBuffer(Owned):
    """Holds a one-dimensional `uint8` tensor. Arrays over it keep this holder alive, wherever they end up."""

    def __len__(self) -> int:
        return len(self.value)

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return {"version": 3, "shape": (len(self),), "typestr": "|u1", "data": (self.value.data_ptr(), False)}
