"""A journal read back, and laid out as the files that sealing makes of it.

Sealing writes these files out. Until then a scan reads the same tables straight from the journal.
"""

import os
import weakref
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from rlrecord.errors import DamageError, OnDamage, ReadError
from rlrecord.format.assemble import assemble
from rlrecord.format.encode import EncodedPart
from rlrecord.format.footer import Footer, check_version
from rlrecord.storage.cache import BoundedCache
from rlrecord.storage.file_plan import KnownColumns, Slot, plan_files
from rlrecord.storage.files import disk
from rlrecord.storage.files.location import Location, segment_of
from rlrecord.storage.journal.records import JournalRecord, read_body, read_records, unpack_part

#: How many of the newest iterations get their own row group in a scan, so that reading one of them skips the rest.
_NEWEST_ITERATIONS = 3
#: By path, the status and records of journals that were opened before, so that following a run reads only what it
#: has added. The limit counts records, which take about 2 KiB each when parsed.
_opened_journals = BoundedCache[tuple[os.stat_result, list[JournalRecord]]](20_000)


class _JournalBytes:
    """A journal's bytes. An open file stays readable after its writer seals and removes it."""

    def __init__(self, content: int | bytes) -> None:
        self._content = content
        if isinstance(content, int):
            weakref.finalize(self, os.close, content)
        self.size = os.fstat(content).st_size if isinstance(content, int) else len(content)

    def read(self, offset: int, size: int) -> Any:
        """A buffer of `size` bytes, or a shorter one if the journal ends before that."""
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
        newest_apart: How many of the newest iterations get their own row group.
    """

    def __init__(
        self,
        location: Location,
        content: int | bytes,
        on_damage: OnDamage | None = None,
        earlier: Sequence[JournalRecord] = (),
        newest_apart: int = 0,
    ) -> None:
        self.location = location
        self.name = segment_of(location.name)
        self._newest_apart = newest_apart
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
    def open(cls, location: Location, on_damage: OnDamage | None = None) -> "Segment":
        """Open a journal for a scan. The newest iterations, which are asked for most, get small row groups."""
        if not location.is_local:
            return cls(location, location.fs.cat_file(location.path), on_damage, (), _NEWEST_ITERATIONS)
        fd = os.open(location.path, os.O_RDONLY)
        stat = os.fstat(fd)
        earlier = () if on_damage else _cached_records(location.path, stat)
        segment = cls(location, fd, on_damage, earlier, _NEWEST_ITERATIONS)
        if on_damage is None:
            _opened_journals.put(location.path, (stat, segment._records), len(segment._records))
        return segment

    def to_plain(self) -> tuple[bytes, list[int]]:
        """The journal's bytes, and where the body of each record that was not left out begins."""
        return bytes(self._content.read(0, self._content.size)), [record.body_offset for record in self._records]

    @classmethod
    def from_plain(cls, location: Location, content: bytes, offsets: Collection[int]) -> "Segment":
        """The segment that `to_plain` was called on, as `open` gave it, whatever has become of the journal since."""
        offsets = set(offsets)
        records = [
            record
            for record in read_records(_JournalBytes(content).read, len(content), str(location))
            if isinstance(record, JournalRecord) and record.body_offset in offsets
        ]
        return cls(location, content[: records[-1].end], earlier=records, newest_apart=_NEWEST_ITERATIONS)

    def files(self, known_columns: KnownColumns | None = None) -> list["SegmentFile"]:
        """The files that these batches become. They keep to `known_columns` where their values allow it."""
        parts = [Slot(*described, record) for record in self._records for described in record.entries]
        planned = plan_files(self.name, self.description, parts, self.load, known_columns or {}, self._newest_apart)
        return [SegmentFile(self, *file) for file in planned]

    def load(self, parts: list[Slot]) -> Iterator[EncodedPart]:
        """Each part's values. A record is read and checked once for all of its parts that follow each other."""
        record, body = None, memoryview(b"")
        for part in parts:
            if part.holder is not record:
                record, body = part.holder, self._body(part.holder)
            yield unpack_part(part.holder, part.entry.position, body)

    def _body(self, record: JournalRecord) -> memoryview:
        try:
            return read_body(self._content.read, record, str(self.location))
        except OSError as error:
            raise ReadError(f"Cannot read {self.location}: {self.location.explain(error)}.") from error


def _cached_records(path: str, stat: os.stat_result) -> list[JournalRecord]:
    """A journal's first records, if it has only grown since they were read."""
    if (cached := _opened_journals.get(path)) is None:
        return []
    old_stat, records = cached
    is_unchanged = (old_stat.st_size, old_stat.st_ctime_ns) == (stat.st_size, stat.st_ctime_ns)
    return records if old_stat.st_ino == stat.st_ino and (is_unchanged or old_stat.st_size < stat.st_size) else []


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
        return sum(part.holder.body_size // part.entry.parts for group in self.groups for part in group)

    def group_bytes(self, group: int) -> int:
        return sum(part.size for part in self.groups[group])

    def assemble(self, group: int, names: Collection[str]) -> dict[str, pa.Array]:
        return assemble(self.footer, group, list(self.segment.load(self.groups[group])), names)

    def read(self, group: int, names: Collection[str]) -> dict[str, pa.Array]:
        columns = {}
        for name, array in self.assemble(group, names).items():
            whole = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
            columns[name] = whole.cast(self.footer.schema.field(name).type)
        return columns

    def check(self, group: int) -> None:
        for _ in self.segment.load(self.groups[group]):
            pass
