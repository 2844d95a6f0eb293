"""How large and how deep one record of a source may be."""

from itertools import chain
from typing import Any

import numpy as np

MAX_LINE_BYTES = 2**30
#: How many times the longest allowed line a record may unpack to.
UNPACKED_PER_LINE = 2
MAX_NESTING = 50
MAX_ENV_STEPS = 2**40
#: How many Python objects one packed value may hold. The numbers in an array do not count.
MAX_PACKED_OBJECTS = 2**22
TOO_DEEP = f"it is nested more than {MAX_NESTING} levels deep"
TOO_MANY_OBJECTS = f"a packed value holds more than the limit of {MAX_PACKED_OBJECTS:,} Python objects"

_CONTAINERS = (dict, list, tuple, set, frozenset, np.ndarray)


class BadRecord(Exception):
    """A record cannot be converted. The message is a clause that says why; its catcher adds where."""


class Budget:
    """The bytes that one record may still unpack to."""

    def __init__(self, max_line_bytes: int) -> None:
        self.limit = UNPACKED_PER_LINE * max_line_bytes
        self.spent = 0

    @property
    def left(self) -> int:
        return self.limit - self.spent

    def check(self, size: int) -> None:
        if size > self.left:
            raise BadRecord(f"it unpacks to more than the limit of {self.limit:,} bytes, which --max-line-bytes raises")

    def spend(self, size: int) -> None:
        self.check(size)
        self.spent += size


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
