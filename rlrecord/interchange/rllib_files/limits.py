"""How large and how deep one record of a source may be."""

import math
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from rlrecord.errors import ConversionError
from rlrecord.interchange import memory

MAX_LINE_BYTES = 2**30
#: How many times the longest allowed line a record may unpack to.
UNPACKED_PER_LINE = 2
MAX_NESTING = 50
MAX_ENV_STEPS = 2**40
#: How many Python objects one packed value may hold. The numbers in an array do not count.
MAX_PACKED_OBJECTS = 2**22
TOO_DEEP = f"it is nested more than {MAX_NESTING} levels deep"
TOO_MANY_OBJECTS = f"a packed value holds more than the limit of {MAX_PACKED_OBJECTS:,} Python objects"

#: So many bytes are taken without asking how many are free, so that ordinary records never wait for the answer.
UNCHECKED_BYTES = 2**25

_CONTAINERS = (dict, list, tuple, set, frozenset, np.ndarray)


class BadRecord(Exception):
    """A record cannot be converted. The message is a clause that says why; its catcher adds where."""


class WouldNotFit(MemoryError):
    """The next step of converting a record needs more memory than is free. The message is a clause with both sizes."""


class OutOfMemory(ConversionError):
    """What a user gets for any `MemoryError`. `skip_bad` does not apply, or a dataset would depend on the machine."""

    @classmethod
    def at(cls, where: str, error: MemoryError) -> "OutOfMemory":
        is_estimate = isinstance(error, WouldNotFit)
        return cls(
            f"Cannot convert {where}: {error if is_estimate else 'memory ran out'}. Nothing was written. Convert it "
            "where more memory is free, or leave it out with --skip-bad and a lower --max-line-bytes."
            + (" To try anyway, add --no-check-memory (check_memory=False)." if is_estimate else "")
        )


class Budget:
    """The bytes that one record may still unpack to, and the memory that it may take."""

    def __init__(self, max_line_bytes: int, check_memory: bool = True) -> None:
        self.max_line_bytes = max_line_bytes
        self.limit = UNPACKED_PER_LINE * max_line_bytes
        self.spent = 0
        #: What may be taken before the free memory is looked up again.
        self._unchecked = UNCHECKED_BYTES if check_memory else math.inf

    @property
    def left(self) -> int:
        return self.limit - self.spent

    def check(self, size: int) -> None:
        if size > self.left:
            raise BadRecord(f"it unpacks to more than the limit of {self.limit:,} bytes, which --max-line-bytes raises")

    def spend(self, size: int) -> None:
        self.check(size)
        self.spent += size

    def has_room(self, size: int) -> bool:
        return size <= self._unchecked or size <= memory.free_memory()

    def reserve(self, size: int) -> None:
        """Raise `WouldNotFit` unless so many more bytes are free. It is called before each step that may take many.

        What the earlier steps took is not added up, because it is missing from the free memory by then.
        """
        if size <= self._unchecked:
            self._unchecked -= size
            return
        if not self.has_room(size):
            pa.default_memory_pool().release_unused()
            if size > (free := memory.free_memory()):
                raise WouldNotFit(f"it needs at least {size >> 20:,} MiB more memory, but {free >> 20:,} MiB are free")
        self._unchecked = UNCHECKED_BYTES


def check_nesting(value: Any) -> None:
    """Refuse a value that is nested too deep. No container in it may be referred to twice, as in parsed JSON."""
    level = [value]
    for _ in range(MAX_NESTING + 1):
        types = set(map(type, level))
        if types == {dict}:
            level = list(chain.from_iterable(map(dict.values, level)))
        elif any(issubclass(kind, _CONTAINERS) for kind in types):
            level = list(chain.from_iterable(_items(item) for item in level if isinstance(item, _CONTAINERS)))
        else:
            return
    raise BadRecord(TOO_DEEP)


def check_infos(rows: list[Any]) -> None:
    """`check_nesting` for a column of infos, most of which are empty."""
    filled = list(filter(None, rows)) if set(map(type, rows)) == {dict} else rows
    if filled:
        check_nesting(filled)


def check_expansion(value: Any, budget: Budget) -> None:
    """Refuse an unpickled value that is too large or deep. A shared object counts each time it is referred to."""
    level, objects, size = [value], 0, 0
    for _ in range(MAX_NESTING + 1):
        size += sum(item.nbytes for item in level if isinstance(item, np.ndarray))
        size += sum(len(item) for item in level if isinstance(item, str | bytes | bytearray))
        budget.check(size)
        level = [item for item in level if isinstance(item, _CONTAINERS)]
        if not level:
            return
        objects += sum(len(_items(item)) for item in level)
        if objects > MAX_PACKED_OBJECTS:
            raise BadRecord(TOO_MANY_OBJECTS)
        keys = (key for item in level if isinstance(item, dict) for key in item)
        level = [*keys, *chain.from_iterable(map(_items, level))]
    raise BadRecord(TOO_DEEP)


def _items(container: Any) -> Any:
    if isinstance(container, np.ndarray):
        return container.reshape(-1) if container.dtype == object else ()
    return container.values() if isinstance(container, dict) else container
