"""Writing a draft's files straight from memory. A draft is discarded unless it is finished, so it needs no journal."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any

from rlrecord.common import threads
from rlrecord.format.batch import Batch, Description
from rlrecord.format.encode import EncodedPart
from rlrecord.format.footer import PartEntry
from rlrecord.storage.file_plan import MAX_FILE_BYTES, PlannedPart, PreviousColumns, in_slices, plan_files
from rlrecord.storage.files import store
from rlrecord.storage.files.location import Location, policy_folder, segment_name
from rlrecord.storage.intake import Intake
from rlrecord.storage.parquet.limits import MAX_PARTS
from rlrecord.storage.parquet.writing import encode_file

#: The memory of the objects around one leaf's values, which is most of a part with few rows.
_LEAF_BYTES = 400
#: A segment smaller than this is not ended early by `expect_end`.
_LEAST_EARLY_BYTES = 4 * 2**20


class BulkWriter(AbstractContextManager["BulkWriter"]):
    """Writes batches as Parquet files. It is a context manager, for use by one thread.

    It holds two segments at most: one is filled while the other is written. Batches are not copied, so the caller
    must not change their arrays afterwards. A batch's `description` adds to what `describe` was told, for that
    batch alone.

    Attributes:
        steps: How many rows all its batches have had so far.
    """

    def __init__(self, root: Location) -> None:
        self._root = root
        self._intake = Intake()
        self._pool = ThreadPoolExecutor(1, "rlrecord-bulk")
        #: Waits for the segment that is being written, and raises its error.
        self._wait: Callable[[], None] = lambda: None
        self._previous_columns: PreviousColumns = {}
        self._held: list[PlannedPart] = []
        self.steps = self._bytes = self._batches = self._segments = 0
        self._ends_segment = False
        #: What the batches that are held say of themselves.
        self._label = Description({}, {})

    def describe(
        self, *, run: Mapping[str, Any] | None = None, policies: Mapping[Any, Mapping[str, Any]] | None = None
    ) -> None:
        self._intake.describe(run, policies)

    def expect_end(self) -> None:
        """Say that few batches are left, so that what is held is written while they are made, unless it is little."""
        self._ends_segment = self._bytes >= _LEAST_EARLY_BYTES

    def write_batch(self, batch: Batch) -> None:
        parts = in_slices(self._intake.encode(batch))
        sizes = [part.size + _LEAF_BYTES * len(part.buffers) for part in parts]
        new, old = batch.description or Description({}, {}), self._label
        differs = new.run != old.run or any(
            old.policies.get(key, facts) != facts for key, facts in new.policies.items()
        )
        if differs or self._ends_segment or self._bytes + sum(sizes) > MAX_FILE_BYTES or len(self._held) >= MAX_PARTS:
            self._hand_over()
        self._label = Description(new.run, {**self._label.policies, **new.policies})
        context = (batch.kind, batch.env_steps, batch.phase, batch.iteration, self._intake.tick())
        for position, (part, size) in enumerate(zip(parts, sizes, strict=True)):
            extras = None if part.rows else part.extras
            entry = PartEntry(
                self._batches, position, len(parts), 0, part.rows, *context, part.agents, extras, part.sliced
            )
            self._held.append(PlannedPart(entry, part.layout, size, part))
            self.steps += part.rows
        self._bytes += sum(sizes)
        self._batches += 1

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        # Also after an error the thread is awaited, or it would put a file into a draft that has been discarded.
        with self._pool:
            if error is None:
                self._hand_over()
                self._wait()

    def _hand_over(self) -> None:
        """Give the segment that is held to the writing thread, once that has finished the one before."""
        if self._held:
            self._wait()
            name = segment_name(self._held[0].entry.written_at, self._intake.writer_id, self._segments)
            told = self._intake.description
            facts = {key: {**told[key], **getattr(self._label, key)} for key in ("run", "policies")}
            self._wait = threads.begin(self._pool, self._write_segment, name, told | facts, self._held)
            self._held, self._bytes, self._ends_segment, self._label = [], 0, False, Description({}, {})
            self._segments += 1

    def _write_segment(self, name: str, description: Mapping[str, Any], parts: list[PlannedPart]) -> None:
        for file in plan_files(name, description, parts, _encoded, self._previous_columns):
            buffers = encode_file(file)
            with store.writing(self._root):
                store.put(self._root / file.target, buffers)
            self._previous_columns[policy_folder(file.footer.policy_id)] = file.footer.columns


def _encoded(parts: list[PlannedPart]) -> list[EncodedPart]:
    return [part.stored_in for part in parts]
