"""Holds each row of a wide column, such as frames, compressed by itself, so that any rows can be drawn together."""

import math
import sys
from collections.abc import Callable, Mapping

import numpy as np
import pyarrow as pa

from rlrecord.common.arrays import Array, object_array
from rlrecord.dataset.sampling.buffer import masked_rows, with_masked_rows
from rlrecord.dataset.sampling.loader import ChunkLoader, row_bytes
from rlrecord.format.dtypes import raw_bytes

#: For narrower rows, a call and an object for each cost more than they save.
_WIDE_BYTES = 2048
#: A column is compressed if so many of its rows shrink by this factor. Rows that shrink less are slow to restore.
_TRIED_ROWS, _LEAST_FACTOR = 16, 4
#: What the C library adds to each object, on average.
_ALLOCATION_BYTES = 16
#: One call restores any rows that lie end to end, without holding the GIL. LZ4 leaves Pong's frames 70% larger, and
#: takes nine times as long to restore a plain area that follows a noisy one.
_ZSTD = pa.Codec("zstd", 1)


class Compressor:
    """Turns the wide columns that shrink well into columns of `bytes`, and back. It may find none.

    Args:
        tried: Gives a chunk's rows to judge by. It is only called if there are wide columns.

    Attributes:
        examples: For each column as it is held, an array without rows.
        fixed_bytes: The bytes of a held row, besides its `bytes`.
    """

    def __init__(self, loader: ChunkLoader, tried: Callable[[], Mapping[str, Array]]) -> None:
        examples = loader.probe.examples
        wide = [n for n, rows in examples.items() if not rows.dtype.hasobject and row_bytes(rows) >= _WIDE_BYTES]
        rows = tried() if wide else {}
        #: The compressed columns, as they are decoded.
        self._decoded = {name: examples[name] for name in wide if _shrinks(rows[name])}
        self._follows, self._lead = loader.follows, loader.lead
        self._zeros = {name: _compressed(bytes(row_bytes(rows))) for name, rows in self._decoded.items()}
        self.examples = examples | dict.fromkeys(self._decoded, np.empty(0, object))
        self.fixed_bytes = loader.probe.row_bytes - sum(row_bytes(rows) - 8 for rows in self._decoded.values())
        self._recent: dict[bytes, bytes] = {}

    def __bool__(self) -> bool:
        return bool(self._decoded)

    def compress(self, arrays: Mapping[str, Array]) -> tuple[dict[str, Array], int]:
        """A chunk's columns as they are held, and the memory of the `bytes` that this made.

        Equal rows of this chunk and the one before are one object, so a `new_obs` that is also an `obs` costs nothing.
        """
        held, size, earlier, lead = dict(arrays), 0, self._recent, self._lead
        self._recent = {}
        rows = {name: _byte_rows(np.asarray(arrays[name], example.dtype)) for name, example in self._decoded.items()}
        columns: dict[str, list[bytes]] = {}
        for name in sorted(rows, key=self._follows.__contains__):
            # Comparing a `new_obs` with the `obs` that it leads to is far quicker than compressing it.
            followed = self._follows.get(name, "")
            is_next = np.zeros(len(rows[name]), bool)
            if followed in columns and rows[followed].shape == rows[name].shape:
                word = f"u{math.gcd(rows[name].shape[1], 8)}"
                is_next[:-lead] = (rows[name][:-lead].view(word) == rows[followed][lead:].view(word)).all(axis=1)
            column = []
            for number, row in enumerate(rows[name]):
                made = columns[followed][number + lead] if is_next[number] else _compressed(row)
                if (shared := self._recent.get(made) or earlier.get(made)) is None:
                    size += sys.getsizeof(shared := made) + _ALLOCATION_BYTES
                column.append(self._recent.setdefault(shared, shared))
            columns[name] = column
            held[name] = with_masked_rows(object_array(column), masked_rows(arrays[name]))
        return held, size

    def forget(self) -> None:
        """Let go of the last chunk's rows, after a pass."""
        self._recent = {}

    def decompress(self, batch: dict[str, Array]) -> dict[str, Array]:
        """Restore the columns of a batch in place. The None that pads a window becomes zeros."""
        for name, example in self._decoded.items():
            held, zeros = batch[name], self._zeros[name]
            joined = b"".join([row or zeros for row in np.asarray(held).flat])
            rows = np.frombuffer(_ZSTD.decompress(joined, held.size * row_bytes(example)), example.dtype)
            missing = np.ma.getmaskarray(held) if np.ma.is_masked(held) else None
            batch[name] = with_masked_rows(rows.reshape(held.shape + example.shape[1:]), missing)
        return batch


def _shrinks(column: Array) -> bool:
    rows = _byte_rows(np.asarray(column)[:: -(-len(column) // _TRIED_ROWS)])
    return _LEAST_FACTOR * sum(len(_compressed(row)) for row in rows) < rows.nbytes


def _byte_rows(column: Array) -> Array:
    return raw_bytes(column).reshape(len(column), -1)


def _compressed(row: Array | bytes) -> bytes:
    compressed: bytes = _ZSTD.compress(row, asbytes=True)
    return compressed
