"""Remembers what footers said of the rows that were handed out in tables, so that a writer of them can say it too.

A table cannot hold that truly: polars has no place for it, Arrow keeps the first table's when it joins several, and
pandas keeps it however the values are changed. So the process remembers it. A row finds its handout by its
`writer_id` and `batch_id`, or else by a token on the table, and a *mark*, a hash of some of its numbers, tells whether
its observation and its action are still among those that were read.
"""

import hashlib
import math
import threading
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import orjson

from rlrecord.common.arrays import Array
from rlrecord.format.batch import Id
from rlrecord.format.columns import Column
from rlrecord.format.dtypes import is_number
from rlrecord.format.footer import REFERENCE_SCORES
from rlrecord.storage.cache import BoundedCache
from rlrecord.storage.handouts import DESCRIBED_COLUMNS

#: A mark takes 4 bytes, so this is enough for the observations and actions of 16 million steps.
_MOST_BYTES = 128 * 2**20
_HANDOUT_BYTES, _BATCH_BYTES = 2**14, 100
#: A mark is made of up to this many of a row's numbers: all of a vector of features, and a sample of an image.
_MARKED_NUMBERS = 512
_WEIGHTS = np.frombuffer(hashlib.shake_128().digest(8 * _MARKED_NUMBERS), np.uint64) | np.uint64(1)


class _MarkSet:
    """A set of marks. Adding is cheap, as most tables are never written, and they are sorted when first looked for."""

    def __init__(self) -> None:
        self._unsorted: dict[int, Array] = {}
        #: Each is more than twice as long as the next, so there are few even if reading and writing take turns.
        self._sorted: list[Array] = []
        self._lock = threading.Lock()
        self.size = 0

    def add(self, marks: Array) -> None:
        with self._lock:
            if self._unsorted.setdefault(hash(marks.tobytes()), marks) is marks:
                self.size += marks.nbytes

    def lacking(self, marks: Array) -> Array:
        """Those of the marks that are not in the set. Sorted ones are found several times as fast."""
        with self._lock:
            if self._unsorted:
                merged = np.concatenate(list(self._unsorted.values()))
                while self._sorted and len(self._sorted[-1]) <= 2 * len(merged):
                    merged = np.append(self._sorted.pop(), merged)
                merged.sort()
                self._sorted.append(merged[np.append(True, merged[1:] != merged[:-1])])
                self._unsorted, self.size = {}, sum(block.nbytes for block in self._sorted)
            blocks = list(self._sorted)
        for block in blocks:
            marks = marks[block.take(block.searchsorted(marks), mode="clip") != marks]
        return marks


class TableHandout:
    """The rows that were handed out from files which say the same of their run, their policy and their columns.

    Attributes:
        token: A short digest of what they say of the run and the policy.
        batches: The ids of the batches that the rows came in, by their writer's.
        agents: The agents' ids as they were written, by their text.
        as_stored: The columns that were given as files store them: tensors flat or as bytes, and objects as JSON.
    """

    def __init__(
        self, run: Mapping[str, Any], policy_id: Id, policy: Mapping[str, Any], columns: Mapping[str, Column]
    ) -> None:
        self.run, self.policy_id, self.policy, self.columns = run, policy_id, policy, columns
        self.token = hashlib.blake2s(orjson.dumps([run, policy_id, policy]), digest_size=6).hexdigest()
        self.batches: dict[str, set[int]] = {}
        self.agents: dict[str, Id] = {}
        self.as_stored: set[str] = set()
        self._marks: dict[str, _MarkSet] = {}

    @classmethod
    def of(
        cls, run: Mapping[str, Any], policy_id: Id, policy: Mapping[str, Any], columns: Mapping[str, Column]
    ) -> "TableHandout":
        """The handout of such files, which `add` makes the process remember."""
        new = cls(run, policy_id, policy, columns)
        return _handouts.get(new._key) or new

    @property
    def marked_columns(self) -> list[Column]:
        """The leaves of numbers of one shape whose meaning the footers may give."""
        has_clipped_rewards = (self.policy.get("transforms") or {}).get("clipped_rewards")
        describes_rewards = has_clipped_rewards or not self.run.keys().isdisjoint(REFERENCE_SCORES)
        keys = {*DESCRIBED_COLUMNS, *(["rewards"] if describes_rewards else [])} if self.policy else ()
        return [c for c in self.columns.values() if c.path[0] in keys and not (c.holds_objects or c.is_ragged)]

    def add(self, leaves: Mapping[str, Array], batches: Iterable[tuple[str, int]]) -> None:
        """Note some rows of `marked_columns`, and the writer and the id of each of their batches."""
        for name, rows in leaves.items():
            if len(rows):
                self._marks.setdefault(name, _MarkSet()).add(marks_of(rows))
        for writer_id, batch_id in batches:
            self.batches.setdefault(writer_id, set()).add(batch_id)
        size = sum(marks.size for marks in list(self._marks.values())) + _HANDOUT_BYTES
        _handouts.put(self._key, self, size + _BATCH_BYTES * sum(map(len, list(self.batches.values()))))

    def has_batch(self, writer_id: str, batch_id: int | None) -> bool:
        """Whether rows of this batch were handed out, or with None any of this writer."""
        return writer_id in self.batches and (batch_id is None or batch_id in self.batches[writer_id])

    def lacking(self, name: str, marks: Array) -> Array:
        """Those of the marks of a leaf that no row had which was handed out."""
        return self._marks[name].lacking(marks) if name in self._marks else marks

    @property
    def _key(self) -> tuple[Any, ...]:
        return self.token, *self.columns.values()


_handouts: BoundedCache[TableHandout] = BoundedCache(_MOST_BYTES)


def remembered() -> list[TableHandout]:
    return _handouts.values()


def marks_of(rows: Array) -> Array:
    """A hash for each row. It does not depend on the dtype, as tables widen those, nor on how a row is shaped."""
    size = math.prod(rows.shape[1:])
    if not is_number(rows.dtype):
        return np.zeros(len(rows), np.uint32)
    step = math.ceil(size / _MARKED_NUMBERS) | 1  # An even one might see only one of an image's channels.
    numbers = rows.reshape(len(rows), size)[:, ::step]
    with np.errstate(all="ignore"):
        bits = np.ascontiguousarray(numbers, np.float32).view(np.uint32)
    hashes = np.einsum("ij,j->i", bits, _WEIGHTS[: bits.shape[1]], dtype=np.uint64)
    return np.asarray(hashes >> np.uint64(32)).astype(np.uint32)
