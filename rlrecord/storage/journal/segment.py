"""A journal read back, and laid out as the files that sealing makes of it.

Sealing writes these files out. Until then a scan reads the same tables straight from the journal.
"""

import copy
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa
from zlib_ng.zlib_ng import crc32

from rlrecord.errors import DamageError, OnDamage, ReadError, damaged
from rlrecord.format.assemble import assemble
from rlrecord.format.batch import Id
from rlrecord.format.encode import EncodedPart
from rlrecord.format.footer import PartEntry, check_version
from rlrecord.storage.cache import BoundedCache
from rlrecord.storage.file_plan import PlannedFile, PlannedPart, PreviousColumns, plan_files
from rlrecord.storage.files.location import Location, segment_of
from rlrecord.storage.journal.content import JournalContent, unless_gone
from rlrecord.storage.journal.records import (
    Checked,
    JournalRecord,
    ReadBytes,
    pack_description,
    read_records,
    repack_batch,
    unpack_part,
)
from rlrecord.storage.journal.sealed_parts import SealedParts, without_values

#: How many of the newest iterations get their own row group in a scan, so that reading one of them skips the rest.
_NEWEST_ITERATIONS = 3
#: By path, the status and records of journals that were opened before, so that following a run reads only what it
#: has added. The limit counts records, which take about 2 KiB each when parsed.
_opened_journals = BoundedCache[tuple[os.stat_result, list[JournalRecord]]](20_000)


class Segment:
    """The whole batches that a journal held when it was opened.

    Args:
        on_damage: Told of each damaged record, which is then left out. Without it, damage is raised.
        earlier: The journal's first records, from an earlier reading.
        root: The dataset, whose files stand in for the journal once that is sealed, if the journal is not inside it.

    Attributes:
        description: The writer, its host, and what it knew of the run and the policies.
        left_out: The `key` of each part that is read from a sealed file instead.
    """

    def __init__(
        self,
        location: Location,
        content: JournalContent,
        on_damage: OnDamage | None = None,
        earlier: Sequence[JournalRecord] = (),
        root: Location | None = None,
    ) -> None:
        self.location, self.name, self.size = location, segment_of(location.name), content.size
        self.left_out: frozenset[tuple[int, int]] = frozenset()
        self._content = content
        self._sealed = SealedParts(root or location.parent.parent, self.name)
        start = earlier[-1].end if earlier else 0
        records, damage = content.read_with(lambda read: self._read_records(read, start, on_damage is not None))
        for error in damage:
            if on_damage is None:
                raise error
            on_damage(error)
        self._records = [*earlier, *records]
        self.description = next((record.head for record in reversed(self._records) if "batch" not in record.head), {})

    @classmethod
    def open(cls, root: Location, location: Location, on_damage: OnDamage | None = None) -> "Segment":
        """Open a journal for a scan. Raises `FileNotFoundError` if it is gone."""
        if not location.is_local:
            content = location.fs.cat_file(location.path)
            return cls(location, JournalContent(content, len(content)), on_damage)
        stat = unless_gone(lambda: _status_now(location.path))
        earlier = () if on_damage else _cached_records(location.path, stat)
        segment = cls(location, JournalContent(location.path, stat.st_size), on_damage, earlier, root)
        if on_damage is None:
            _opened_journals.put(location.path, (stat, segment._records), len(segment._records))
        return segment

    def to_plain(self, is_wanted: Callable[[PlannedPart], bool]) -> tuple[bytes, list[int]]:
        """The journal's bytes, and where the body of each record that was not left out as damaged begins.

        Args:
            is_wanted: Once the journal is sealed, the files of a policy without such a part may have been deleted.
        """
        try:
            return self._content.whole(), [record.body_offset for record in self._records]
        except FileNotFoundError:
            return self._rebuilt(is_wanted).to_plain(is_wanted)

    @classmethod
    def from_plain(cls, location: Location, content: bytes, offsets: Collection[int]) -> "Segment":
        """The segment that `to_plain` was called on, as `open` gave it, whatever has become of the journal since."""
        offsets = set(offsets)
        in_journal = read_records(lambda offset, size: content[offset : offset + size], len(content), str(location))
        kept = [record for record in in_journal if isinstance(record, JournalRecord) and record.body_offset in offsets]
        content = content[: kept[-1].end]
        return cls(location, JournalContent(content, len(content)), earlier=kept)

    def without(self, keys: Collection[tuple[int, int]]) -> "Segment":
        """The rest of the segment, beside files that have the parts with these keys."""
        rest = copy.copy(self)
        rest.left_out = frozenset(keys)
        return rest

    @property
    def entries(self) -> list[PartEntry]:
        return [part.entry for part in self.parts()]

    def parts(self) -> list[PlannedPart]:
        parts = self._all_parts()
        return [part for part in parts if part.entry.key not in self.left_out] if self.left_out else parts

    def plan(self, previous: PreviousColumns, newest_apart: int = 0, taken: Collection[str] = ()) -> list[PlannedFile]:
        """The files that these batches become. The arguments are as for `plan_files`."""
        return plan_files(self.name, self.description, self.parts(), self.load, previous, newest_apart, taken)

    def files(self, taken: Collection[str] = ()) -> list["SegmentFile"]:
        """Those files as a scan reads them. The newest iterations, which are asked for most, get small row groups."""
        return [SegmentFile(**vars(file), segment=self) for file in self.plan({}, _NEWEST_ITERATIONS, taken)]

    def load(self, parts: list[PlannedPart], names: Collection[str] | None = None) -> Iterator[EncodedPart]:
        """Each part's values, for these columns at least. Bytes that parts share are read and checked once."""
        places = [part.stored_in.around(part.entry.position) for part in parts]
        with self.location.driver_errors(ReadError, "read"):
            try:
                data = self._content.read_with(lambda read: self._read_checked(places, read))
            except FileNotFoundError:
                return self._sealed.load(parts, names)
        return (
            unpack_part(part.stored_in, part.entry.position, data[at]) for part, at in zip(parts, places, strict=True)
        )

    def _all_parts(self) -> list[PlannedPart]:
        return [PlannedPart(*described, record) for record in self._records for described in record.entries]

    def _rebuilt(self, is_wanted: Callable[[PlannedPart], bool]) -> "Segment":
        """The same batches in a journal that is made anew, in memory, from the sealed files."""
        by_policy: dict[Id, list[PlannedPart]] = {}
        for part in self._all_parts():
            by_policy.setdefault(part.layout.policy_id, []).append(part)
        loaded: dict[tuple[int, int], EncodedPart] = {}
        for parts in by_policy.values():
            try:
                values = list(self.load(parts))
            except ReadError:
                if any(map(is_wanted, parts)):
                    raise
                values = list(map(without_values, parts))
            loaded.update(zip((part.entry.key for part in parts), values, strict=True))
        buffers = pack_description(self.description)
        for record in self._records:
            if record.entries:
                buffers += repack_batch(record, [loaded[entry.key] for entry, *_ in record.entries])
        content = b"".join(buffers)
        return Segment(self.location, JournalContent(content, len(content)))

    def _read_records(
        self, read: ReadBytes, start: int, checks_bodies: bool
    ) -> tuple[list[JournalRecord], list[DamageError]]:
        records, damage = [], []
        for record in read_records(read, self.size, str(self.location), start):
            try:
                if isinstance(record, DamageError):
                    raise record
                if "batch" not in record.head:
                    check_version(record.head, str(self.location))
                elif checks_bodies:
                    for place in set(map(record.around, range(len(record.layouts)))):
                        self._checked(place, read)
                records.append(record)
            except DamageError as error:
                damage.append(error)
        return records, damage

    def _read_checked(self, places: list[Checked], read: ReadBytes) -> dict[Checked, memoryview]:
        """The bytes of each place. If little else lies between them, one call reads them all."""
        distinct = sorted(set(places))
        start, end = (distinct[0].offset, distinct[-1].offset + distinct[-1].size) if distinct else (0, 0)
        if len(distinct) > 1 and 2 * sum(place.size for place in distinct) > end - start:
            whole = memoryview(read(start, end - start))
            return {place: self._checked(place, lambda at, size: whole[at - start :][:size]) for place in distinct}
        return {place: self._checked(place, read) for place in distinct}

    def _checked(self, place: Checked, read: ReadBytes) -> memoryview:
        data = read(place.offset, place.size)
        if crc32(data) != place.crc:
            raise damaged(str(self.location), f"the batch at byte {place.offset} fails its checksum")
        return memoryview(data)


def _status_now(path: str) -> os.stat_result:
    """NFS may answer `stat` from its cache, but asks the server when a file is opened."""
    with open(path, "rb", buffering=0) as file:
        return os.fstat(file.fileno())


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
        parts = list(self.segment.load(self.groups[group], names))
        for name, array in assemble(self.footer, group, parts, names).items():
            whole = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
            columns[name] = whole.cast(self.footer.schema.field(name).type)
        return columns

    def check(self, group: int) -> None:
        for _ in self.load(self.groups[group]):
            pass
