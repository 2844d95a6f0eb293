"""A journal read back, and laid out as the files that sealing makes of it.

Sealing writes these files out. Until then a scan reads the same tables straight from the journal.
"""

import functools
import os
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rlrecord.errors import DamageError, ReadError
from rlrecord.format.assemble import assemble
from rlrecord.format.columns import Column, columns_of, merge_columns
from rlrecord.format.encode import EncodedPart
from rlrecord.format.footer import Footer, PartEntry, check_version
from rlrecord.format.layout import Layout
from rlrecord.storage import disk, heads
from rlrecord.storage.location import Location, policy_folder, segment_of
from rlrecord.storage.records import Record, read_body, read_records, unpack_part

ROW_GROUP_BYTES = 8 * 2**20
# Images fill a row group in so few rows that its fixed costs would outweigh them.
_IMAGE_FACTOR = 3
_NEWEST_ITERATIONS = 3
# An env's rewards may be ints in one batch and floats in the next.
_ALWAYS_FLOAT = ("rewards", "prev_rewards")

#: For each policy's folder, the columns of its latest file.
KnownColumns = Mapping[str, Mapping[str, Column]]


class _Slot(NamedTuple):
    entry: PartEntry
    layout: Layout
    size: int
    record: Record


class _Content:
    """A journal's bytes. An open file stays readable after its writer seals and removes it."""

    def __init__(self, content: int | bytes) -> None:
        self._content = content
        if isinstance(content, int):
            weakref.finalize(self, os.close, content)
        self.size = os.fstat(content).st_size if isinstance(content, int) else len(content)

    def read(self, offset: int, size: int) -> Any:
        if isinstance(self._content, bytes):
            return memoryview(self._content)[offset : offset + size]
        if size < 2**20:
            return os.pread(self._content, size, offset)
        target = memoryview(pa.allocate_buffer(size)).cast("B")
        try:
            disk.read_into(self._content, target, offset)
        except EOFError:
            return b""
        return target

    def __reduce__(self) -> tuple[Any, ...]:
        return _Content, (bytes(self.read(0, self.size)),)


class Segment:
    """The whole batches that a journal held when it was opened.

    Args:
        content: A file descriptor, which the segment then owns, or the journal's bytes.
        on_damage: Told of each damaged record, which is then left out. Without it, damage is raised.
        earlier: The journal's first records, from an earlier reading.
    """

    def __init__(
        self,
        location: Location,
        content: int | bytes,
        on_damage: Callable[[DamageError], None] | None = None,
        earlier: Sequence[Record] = (),
    ) -> None:
        self.location = location
        self.name = segment_of(location.name)
        self._newest_apart = 0
        self._content = _Content(content)
        self._records = list(earlier)
        start = earlier[-1].end if earlier else 0
        for record in read_records(self._content.read, self._content.size, str(location), start):
            try:
                if isinstance(record, DamageError):
                    raise record
                if "batch" not in record.head:
                    check_version(record.head, str(location))
                elif on_damage is not None:
                    self._body(record)
                self._records.append(record)
            except DamageError as error:
                if on_damage is None:
                    raise
                on_damage(error)
        #: The writer, its host, and what it knew of the run and the policies.
        self.description = next((record.head for record in reversed(self._records) if "batch" not in record.head), {})

    @classmethod
    def open(cls, location: Location, on_damage: Callable[[DamageError], None] | None = None) -> "Segment":
        """For a scan. Its files have small row groups for the newest iterations, which are asked for most."""
        if not location.is_local:
            segment = cls(location, location.fs.cat_file(location.path), on_damage)
        else:
            fd = os.open(location.path, os.O_RDONLY)
            stat = os.fstat(fd)
            segment = cls(location, fd, on_damage, () if on_damage else heads.cache.recall(location.path, stat))
            if on_damage is None:
                heads.cache.keep(location.path, stat, segment._records)
        segment._newest_apart = _NEWEST_ITERATIONS
        return segment

    def files(self, known: KnownColumns | None = None) -> list["SegmentFile"]:
        """One file for each policy, and one more wherever a column changes to a type that cannot be shared."""
        known = known or {}
        slots = [_Slot(*described, record) for record in self._records for described in record.entries]
        by_policy: dict[Any, list[_Slot]] = {}
        for slot in slots:
            if slot.entry.rows:
                by_policy.setdefault(slot.layout.policy_id, []).append(slot)
        plans = [
            (policy_id, *plan)
            for policy_id, own in by_policy.items()
            for plan in self._plan(own, known.get(policy_folder(policy_id)))
        ]
        # Parts without rows need no column, so the first file lists them all, whatever their policy.
        empty = [slot for slot in slots if not slot.entry.rows]
        if empty and not plans:
            layout = empty[0].layout
            plans = [(layout.policy_id, dict(known.get(policy_folder(layout.policy_id)) or columns_of(layout)), [])]
        files: list[SegmentFile] = []
        counts: dict[str, int] = {}
        for policy_id, columns, own in plans:
            folder = policy_folder(policy_id)
            # Some file systems take two folders that differ in case for one.
            count = counts[folder.lower()] = counts.get(folder.lower(), -1) + 1
            name = f"{self.name}_{count:04}.parquet" if count else f"{self.name}.parquet"
            groups = _row_groups(own, [] if files else empty, self._newest_apart)
            files.append(SegmentFile(self, f"{folder}/{name}", self._footer(policy_id, columns, groups), groups))
        return files

    def load(self, slots: list[_Slot]) -> Iterator[EncodedPart]:
        record, body = None, memoryview(b"")
        for slot in slots:
            if slot.record is not record:
                record, body = slot.record, self._body(slot.record)
            yield unpack_part(slot.record, slot.entry.position, body)

    def _body(self, record: Record) -> memoryview:
        try:
            return read_body(self._content.read, record, str(self.location))
        except OSError as error:
            raise ReadError(f"Cannot read {self.location}: {self.location.explain(error)}.") from error

    def _plan(
        self, slots: list[_Slot], known: Mapping[str, Column] | None
    ) -> list[tuple[dict[str, Column], list[_Slot]]]:
        fits_float = functools.cache(functools.partial(self._fits_float, slots))
        plans: list[tuple[dict[str, Column], list[_Slot]]] = []
        seen: set[Layout] = set()
        for slot in slots:
            if slot.layout not in seen:
                own = columns_of(slot.layout)
                for name in _ALWAYS_FLOAT:
                    if (
                        name in own
                        and (own[name].encoding, own[name].stored) == ("scalar", "int64")
                        and fits_float(name)
                    ):
                        own[name] = replace(own[name], stored="float64")
                if plans and (merged := merge_columns(plans[-1][0], own, fits_float)) is not None:
                    plans[-1] = (merged, plans[-1][1])
                else:
                    inherited = merge_columns(known, own, fits_float) if known and not plans else None
                    plans.append((inherited or own, []))
                    seen.clear()
                seen.add(slot.layout)
            plans[-1][1].append(slot)
        return plans

    def _fits_float(self, slots: list[_Slot], name: str) -> bool:
        def is_wide_int(slot: _Slot) -> bool:
            index = slot.layout.index.get(name)
            return index is not None and slot.layout.leaves[index].form.dtype in ("int64", "uint64")

        for part in self.load(list(filter(is_wide_int, slots))):
            index = part.layout.index[name]
            for buffer in part.buffers[index][-1:]:
                ints = np.frombuffer(buffer, part.layout.leaves[index].form.dtype)
                if len(ints) and not -(2**53) <= int(ints.min()) <= int(ints.max()) <= 2**53:
                    return False
        return True

    def _footer(self, policy_id: Any, columns: dict[str, Column], groups: list[list[_Slot]]) -> Footer:
        layouts: dict[Layout, int] = {}

        def entry_of(slot: _Slot) -> PartEntry:
            index = layouts.setdefault(slot.layout, len(layouts))
            return slot.entry._replace(layout=index) if index else slot.entry

        entries = [list(map(entry_of, group)) for group in groups]
        writer_id = self.description.get("writer_id") or self.name.partition("-")[2].partition("-")[0]
        policy = self.description.get("policies", {}).get(str(policy_id), {})
        return Footer(
            writer_id, self.name, policy_id, self.description.get("run", {}), policy, columns, list(layouts), entries
        )


@dataclass
class SegmentFile:
    """A `Source` for one of the files that a journal is going to become."""

    segment: Segment
    #: The path of that file inside the dataset.
    target: str
    footer: Footer
    groups: list[list[_Slot]]
    is_journal = True

    @property
    def location(self) -> Location:
        return self.segment.location

    @property
    def size(self) -> int:
        return sum(slot.record.body_size // slot.entry.parts for group in self.groups for slot in group)

    def group_bytes(self, group: int) -> int:
        return sum(slot.size for slot in self.groups[group])

    def assemble(self, group: int, names: Collection[str]) -> dict[str, pa.Array]:
        return assemble(self.footer, group, list(self.segment.load(self.groups[group])), names)

    def read(self, group: int, names: Collection[str]) -> dict[str, pa.Array]:
        arrays = self.assemble(group, names)
        whole = {
            name: own.combine_chunks() if isinstance(own, pa.ChunkedArray) else own for name, own in arrays.items()
        }
        return {name: array.cast(self.footer.schema.field(name).type) for name, array in whole.items()}

    def check(self, group: int) -> None:
        for _ in self.segment.load(self.groups[group]):
            pass


def _row_groups(slots: list[_Slot], empty: list[_Slot], newest_apart: int) -> list[list[_Slot]]:
    changes = [
        index for index in range(1, len(slots)) if slots[index].entry.iteration != slots[index - 1].entry.iteration
    ]
    apart = {id(slots[index]) for index in changes[len(changes) - min(newest_apart, len(changes)) :]}
    groups: list[list[_Slot]] = [[]]
    size = 0
    for slot in sorted([*slots, *empty], key=lambda slot: slot.entry[:2]) if empty else slots:
        if slot.entry.rows:
            limit = ROW_GROUP_BYTES * (_IMAGE_FACTOR if slot.layout.images else 1)
            if size and (size + slot.size > limit or id(slot) in apart):
                groups.append([])
                size = 0
            size += max(slot.size, 1)
        groups[-1].append(slot)
    return groups
