"""A journal read back, and laid out as the files that sealing makes of it.

Sealing writes these files out. Until then a scan reads the same tables straight from the journal.
"""

import os
import weakref
import zlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from rlrecord.errors import DamageError, OnDamage, ReadError, damaged
from rlrecord.format.encode import EncodedPart
from rlrecord.format.footer import check_version
from rlrecord.storage.cache import BoundedCache
from rlrecord.storage.file_plan import PlannedFile, PlannedPart, PreviousColumns, plan_files
from rlrecord.storage.files import disk
from rlrecord.storage.files.location import Location, segment_of
from rlrecord.storage.journal.records import JournalRecord, read_records, unpack_part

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
    """

    def __init__(
        self, location: Location, content: int | bytes, on_damage: OnDamage | None, earlier: Sequence[JournalRecord]
    ) -> None:
        self.location = location
        self.name = segment_of(location.name)
        self._content = _JournalBytes(content)
        self._records, self.size = list(earlier), self._content.size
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
        """Open a journal for a scan."""
        if not location.is_local:
            return cls(location, location.fs.cat_file(location.path), on_damage, earlier=())
        fd = os.open(location.path, os.O_RDONLY)
        stat = os.fstat(fd)
        segment = cls(location, fd, on_damage, earlier=() if on_damage else _cached_records(location.path, stat))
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
        in_journal = read_records(_JournalBytes(content).read, len(content), str(location))
        kept = [record for record in in_journal if isinstance(record, JournalRecord) and record.body_offset in offsets]
        return cls(location, content[: kept[-1].end], None, earlier=kept)

    def parts(self) -> list[PlannedPart]:
        return [PlannedPart(*described, record) for record in self._records for described in record.entries]

    def plan(self, previous_columns: PreviousColumns, newest_apart: int = 0) -> list[PlannedFile]:
        """The files that these batches become. The arguments are as for `plan_files`."""
        return plan_files(self.name, self.description, self.parts(), self._load, previous_columns, newest_apart)

    def files(self) -> list["SegmentFile"]:
        """Those files as a scan reads them. The newest iterations, which are asked for most, get small row groups."""
        return [SegmentFile(**vars(file), segment=self) for file in self.plan({}, _NEWEST_ITERATIONS)]

    def _load(self, parts: list[PlannedPart]) -> Iterator[EncodedPart]:
        """Each part's values. A record is read and checked once for all of its parts that follow each other."""
        record, body = None, memoryview(b"")
        for part in parts:
            if part.stored_in is not record:
                record, body = part.stored_in, self._body(part.stored_in)
            yield unpack_part(part.stored_in, part.entry.position, body)

    def _body(self, record: JournalRecord) -> memoryview:
        """A record's body, after checking its checksum."""
        with self.location.driver_errors(ReadError, "read"):
            body = self._content.read(record.body_offset, record.body_size)
        if zlib.crc32(body) != record.body_crc:
            raise damaged(str(self.location), f"the batch at byte {record.body_offset} fails its checksum")
        return memoryview(body)


def _cached_records(path: str, stat: os.stat_result) -> list[JournalRecord]:
    """A journal's first records, if it has only grown since they were read."""
    if (cached := _opened_journals.get(path)) is None:
        return []
    old_stat, records = cached
    is_unchanged = (old_stat.st_size, old_stat.st_ctime_ns) == (stat.st_size, stat.st_ctime_ns)
    return records if old_stat.st_ino == stat.st_ino and (is_unchanged or old_stat.st_size < stat.st_size) else []


@dataclass
class SegmentFile(PlannedFile):
    """A `Source` for one of the files that a journal is going to become."""

    segment: Segment
    is_journal = True

    @property
    def location(self) -> Location:
        return self.segment.location

    @property
    def size(self) -> int:
        """The bytes of the whole journal, which it shares with the other files that the journal will become."""
        return self.segment.size

    def group_bytes(self, group: int) -> int:
        return sum(part.size for part in self.groups[group])

    def read(self, group: int, names: Collection[str]) -> dict[str, pa.Array]:
        columns = {}
        for name, array in self.assemble(group, names).items():
            whole = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
            columns[name] = whole.cast(self.footer.schema.field(name).type)
        return columns

    def check(self, group: int) -> None:
        for _ in self.load(self.groups[group]):
            pass
