"""What the sources share that store an array for each column, as Minari's and D4RL's do."""

import contextlib
import math
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, Protocol
from zipfile import BadZipFile

import numpy as np
from pyarrow import ArrowException

from rlrecord.common.arrays import Array
from rlrecord.errors import BatchError, ConversionError, ReadError, RLRecordError
from rlrecord.interchange.rllib_files.limits import BadRecord

#: What a footer's `policy` says of steps that were stored as the env gave and took them.
AS_IN_THE_ENV = {"transforms": {"normalized_actions": False, "observation_filter": None, "n_step": 1}}

_BLOCK_BYTES = 2**22
#: Each row's info becomes a dict, which takes far more memory than its numbers.
_MAX_BLOCK_ROWS = 2**13
#: What the libraries raise for a file that is damaged, or is not what it claims to be.
_DAMAGE = (OSError, EOFError, ValueError, TypeError, KeyError, RuntimeError, ArrowException, BadZipFile, zlib.error)


class StoredArray(Protocol):
    """An array in a file, of which only the rows that are asked for are read."""

    shape: tuple[int, ...]
    dtype: Any

    def __getitem__(self, rows: Any) -> Any: ...


@contextlib.contextmanager
def converting(where: object) -> Iterator[None]:
    """Raise what goes wrong with a source as a `ConversionError` that says where. `BadRecord` gives its own cause."""
    try:
        yield
    except (BadRecord, *_DAMAGE) as error:
        if isinstance(error, RLRecordError) and not isinstance(error, BatchError):
            raise
        cause = str(error).rstrip(".")
        if isinstance(error, OSError) and error.errno:  # The system's own, such as a permission or a lock.
            raise ReadError(f"Cannot read {where}: {cause}.") from error
        if not isinstance(error, BadRecord | BatchError):
            cause = f"it is damaged, cut short or of another format ({cause[:200]}). Copy or download it again"
        raise ConversionError(f"Cannot convert {where}: {cause}. Nothing was written.") from None


def block_rows(arrays: Iterable[StoredArray], more_bytes: int = 0) -> int:
    """How many rows to read at once, if each takes `more_bytes` besides its values in these arrays."""
    row_bytes = more_bytes + sum(array.dtype.itemsize * math.prod(array.shape[1:]) for array in arrays)
    return max(1, min(_MAX_BLOCK_ROWS, _BLOCK_BYTES // max(1, row_bytes)))


def one_per_step(name: str, rows: Array) -> Array:
    """A column of single numbers, which may have come with the shape `(N, 1)`."""
    if rows.dtype.kind not in "biuf" or rows.size != len(rows):
        raise BadRecord(f"{name} has rows of {rows.dtype}{list(rows.shape[1:])}, but must have a number for each step")
    return rows.reshape(-1)


def as_flags(name: str, rows: Array) -> Array:
    """A column of end flags as bools."""
    rows = one_per_step(name, rows)
    if len(odd := rows[(rows != 0) & (rows != 1)]):
        raise BadRecord(f"{name} holds {odd[0]}, but an end flag must be 0 or 1")
    return rows.astype(bool)


def info_rows(infos: Any, rows: int) -> list[Any]:
    """A value for each row, from columns in dicts and tuples. Numbers keep their dtype."""
    if isinstance(infos, dict | tuple):
        columns = [info_rows(inner, rows) for inner in (infos.values() if isinstance(infos, dict) else infos)]
        items = zip(*columns, strict=True) if columns else [()] * rows
        return [dict(zip(infos, item, strict=True)) for item in items] if isinstance(infos, dict) else list(items)
    # Python's own numbers are these three, and are quicker to store.
    is_plain = isinstance(infos, np.ndarray) and infos.ndim == 1 and infos.dtype in (bool, np.int64, np.float64)
    return list(infos.tolist() if is_plain else infos)
