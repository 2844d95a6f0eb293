"""A journal read back, and laid out as the files that sealing makes of it.

Sealing writes these files out. Until then a scan reads the same tables straight from the journal.
"""

import os
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from rlrecord.errors import DamageError, ReadError
from rlrecord.format.assemble import assemble
from rlrecord.format.encode import EncodedPart
from rlrecord.format.footer import Footer, check_version
from rlrecord.storage.file_plan import KnownColumns, Slot, plan_files
from rlrecord.storage.files import disk
from rlrecord.storage.files.location import Location, segment_of
from rlrecord.storage.journal import record_cache
from rlrecord.storage.journal.records import JournalRecord, read_body, read_records, unpack_part

_NEWEST_ITERATIONS = 3


class _JournalBytes:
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
        return _JournalBytes, (bytes(self.read(0, self.size)),)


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
        earlier: Sequence[JournalRecord] = (),
    ) -> None:
        self.location = location
        self.name = segment_of(location.name)
        self._newest_apart = 0
        self._content = _JournalBytes(content)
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
            segment = cls(location, fd, on_damage, () if on_damage else record_cache.cache.recall(location.path, stat))
            if on_damage is None:
                record_cache.cache.keep(location.path, stat, segment._records)
        segment._newest_apart = _NEWEST_ITERATIONS
        return segment

    def to_plain(self) -> tuple[bytes, list[int]]:
        """The journal's bytes, and where the body of each record that was not left out begins."""
        return bytes(self._content.read(0, self._content.size)), [record.body_offset for record in self._records]

    @classmethod
    def from_plain(cls, location: Location, content: bytes, offsets: Collection[int]) -> "Segment":
        """As `open` gave it, whatever has become of the journal since."""
        found, offsets = read_records(_JournalBytes(content).read, len(content), str(location)), set(offsets)
        records = [record for record in found if isinstance(record, JournalRecord) and record.body_offset in offsets]
        segment = cls(location, content[: records[-1].end], earlier=records)
        segment._newest_apart = _NEWEST_ITERATIONS
        return segment

    def files(self, known: KnownColumns | None = None) -> list["SegmentFile"]:
        slots = [Slot(*described, record) for record in self._records for described in record.entries]
        planned = plan_files(self.name, self.description, slots, self.load, known or {}, self._newest_apart)
        return [SegmentFile(self, *file) for file in planned]

    def load(self, slots: list[Slot]) -> Iterator[EncodedPart]:
        record, body = None, memoryview(b"")
        for slot in slots:
            if slot.holder is not record:
                record, body = slot.holder, self._body(slot.holder)
            yield unpack_part(slot.holder, slot.entry.position, body)

    def _body(self, record: JournalRecord) -> memoryview:
        try:
            return read_body(self._content.read, record, str(self.location))
        except OSError as error:
            raise ReadError(f"Cannot read {self.location}: {self.location.explain(error)}.") from error


@dataclass
class SegmentFile:
    """A `Source` for one of the files that a journal is going to become."""

    segment: Segment
    #: The path of that file inside the dataset.
    target: str
    footer: Footer
    groups: list[list[Slot]]
    is_journal = True

    @property
    def location(self) -> Location:
        return self.segment.location

    @property
    def size(self) -> int:
        return sum(slot.holder.body_size // slot.entry.parts for group in self.groups for slot in group)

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
