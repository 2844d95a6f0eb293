"""Writing a draft's files straight from memory. A draft is discarded unless it is finished, so it needs no journal."""

from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from types import TracebackType
from typing import Any, NamedTuple, Self

import pyarrow as pa

from rlrecord.common import threads
from rlrecord.format.assemble import assemble
from rlrecord.format.batch import Batch
from rlrecord.format.columns import Column
from rlrecord.format.encode import EncodedPart
from rlrecord.format.footer import Footer, PartEntry
from rlrecord.storage.file_plan import MAX_FILE_BYTES, Slot, plan_files
from rlrecord.storage.files import store
from rlrecord.storage.files.location import Location, segment_name
from rlrecord.storage.intake import Intake
from rlrecord.storage.parquet.limits import MAX_PARTS
from rlrecord.storage.parquet.writing import encode_file

#: What the objects around one leaf's values take, which is most of a part with few rows.
_LEAF_BYTES = 400
_LEAST_EARLY_BYTES = 4 * 2**20


class BulkWriter:
    """A context manager for one thread. It holds two segments at most: one is filled while the other is written.

    Batches are not copied, so the caller must not change their arrays afterwards.
    """

    def __init__(self, root: Location) -> None:
        self._root = root
        self._intake = Intake()
        self._pool = ThreadPoolExecutor(1, "rlrecord-bulk")
        self._wait: Callable[[], None] = lambda: None
        self._known: dict[str, Mapping[str, Column]] = {}
        self._slots: list[Slot] = []
        self._bytes = self._batches = self._segments = 0
        self._ends_segment = False

    def describe(
        self, *, run: Mapping[str, Any] | None = None, policies: Mapping[Any, Mapping[str, Any]] | None = None
    ) -> None:
        self._intake.describe(run, policies)

    def expect_end(self) -> None:
        """Few batches are left. What is held is written while they are made, unless it would be a small file."""
        self._ends_segment = self._bytes >= _LEAST_EARLY_BYTES

    def write_batch(self, batch: Batch) -> None:
        parts = [part.as_bytes() for part in self._intake.encode(batch)]
        sizes = [part.size + _LEAF_BYTES * len(part.buffers) for part in parts]
        if self._ends_segment or self._bytes + sum(sizes) > MAX_FILE_BYTES or len(self._slots) >= MAX_PARTS:
            self._hand_over()
        context = (batch.kind, batch.env_steps, batch.phase, batch.iteration, self._intake.tick())
        for position, (part, size) in enumerate(zip(parts, sizes, strict=True)):
            extras = None if part.rows else part.extras
            entry = PartEntry(self._batches, position, len(parts), 0, part.rows, *context, part.agents, extras)
            self._slots.append(Slot(entry, part.layout, size, part))
        self._bytes += sum(sizes)
        self._batches += 1

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        # Also after an error the thread is awaited, or it would put a file into a draft that has been discarded.
        with self._pool:
            if error is None:
                self._hand_over()
                self._wait()

    def _hand_over(self) -> None:
        if self._slots:
            self._wait()
            name = segment_name(self._slots[0].entry.written_at, self._intake.writer_id, self._segments)
            self._wait = threads.begin(self._pool, self._write_segment, name, self._intake.description, self._slots)
            self._slots, self._bytes, self._ends_segment = [], 0, False
            self._segments += 1

    def _write_segment(self, name: str, description: Mapping[str, Any], slots: list[Slot]) -> None:
        for target, footer, groups in plan_files(name, description, slots, _parts_in, self._known):
            buffers = encode_file(_BulkFile(footer, groups))
            with store.writing(self._root):
                store.put(self._root / target, buffers)
            self._known[target.partition("/")[0]] = footer.columns


class _BulkFile(NamedTuple):
    footer: Footer
    groups: list[list[Slot]]

    def assemble(self, group: int, names: Collection[str]) -> dict[str, pa.Array]:
        return assemble(self.footer, group, _parts_in(self.groups[group]), names)


def _parts_in(slots: list[Slot]) -> list[EncodedPart]:
    return [slot.holder for slot in slots]
