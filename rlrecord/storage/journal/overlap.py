"""Which of a segment's files count while its journal is there too.

Beside a running writer the journal has all that its files have. But a mirror that copies without deleting keeps the
journal as it last saw it, and a power cut can shorten one. The files then have batches that the journal lacks.
"""

import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from rlrecord.format.footer import Footer, PartEntry
from rlrecord.storage.files.location import Location
from rlrecord.storage.parquet.reading import ParquetFile


class Overlap(NamedTuple):
    #: The files to read. They and the rest of the journal have only whole batches, and no part twice.
    files: list[ParquetFile]
    #: Whether the files show that the segment has batches beyond those.
    lacks_batches: bool

    @property
    def targets(self) -> list[str]:
        """The files' paths inside their dataset."""
        return [f"{file.location.parent.name}/{file.location.name}" for file in self.files]

    @property
    def parts(self) -> frozenset[tuple[int, int]]:
        """The `key` of each part in the files."""
        return frozenset(entry.key for file in self.files for entry in file.footer.entries)


def find_overlap(journalled: Sequence[PartEntry], files: Sequence[ParquetFile]) -> Overlap:
    """What these files add to the parts of their segment's journal. If that is nothing, none of them is read."""
    if not goes_beyond(files, journalled):
        return Overlap([], False)
    usable = list(_without_repeats(files))
    while True:
        entries = {entry.key: entry for file in usable for entry in file.footer.entries}
        entries |= {entry.key: entry for entry in journalled}
        _, torn = doubled_and_torn(entries.values())
        if not torn:
            break
        # A file is read whole or not at all. Leaving one out may tear the batches of another.
        usable = [file for file in usable if torn.isdisjoint(entry.batch_id for entry in file.footer.entries)]
    present = {batch for batch, _ in entries}
    seen = present | {entry.batch_id for file in files for entry in file.footer.entries}
    return Overlap(usable, len(present) <= max(seen) - min(seen))


def goes_beyond(files: Collection[ParquetFile], journalled: Sequence[PartEntry]) -> bool:
    """Whether any of the files has a batch that the journal lacks."""
    batches = {entry.batch_id for entry in journalled}
    return any(entry.batch_id not in batches for file in files for entry in file.footer.entries)


def are_whole(footers: Sequence[Footer]) -> bool:
    """Whether some files of one segment have every part of each of their batches, once."""
    if len(footers) == 1 and not footers[0].has_shared_batches:
        return True
    return not any(doubled_and_torn([entry for footer in footers for entry in footer.entries]))


def doubled_and_torn(entries: Collection[PartEntry]) -> tuple[set[int], set[int]]:
    """Among these parts of one writer, the ids of the batches that have a part twice, and of those that lack one."""
    copies = Counter(entry.key for entry in entries)
    present = Counter(batch for batch, _ in copies)
    doubled = {batch for (batch, _), count in copies.items() if count > 1}
    return doubled, {entry.batch_id for entry in entries if present[entry.batch_id] < entry.parts}


def torn_segments(files: Mapping[Location, ParquetFile]) -> Iterator[str]:
    """A warning for each dataset in which these files have batches without all their parts, or with some twice."""
    by_segment: dict[tuple[str, str], list[ParquetFile]] = {}
    for place, file in files.items():
        by_segment.setdefault((place.path.rsplit("/", 2)[0], file.footer.segment), []).append(file)
    torn = {root: of[0] for (root, _), of in by_segment.items() if not are_whole([file.footer for file in of])}
    for file in torn.values():
        root = file.location.parent.parent
        yield (
            f"{root} has batches that lack some of their policies or rows, or are there twice, such as in segment "
            f"{file.footer.segment}. If it is a copy, copy it again. If policies were removed on purpose, open the "
            f"folders of the others. For the batches, run: rlrecord verify {root}"
        )


def stale_journals(journalled: Mapping[Location, Footer], sealed: Mapping[Location, ParquetFile]) -> Iterator[str]:
    """A warning for each journal that ends before its writer's next segment begins. Files are given by their places."""
    writers = {footer.writer_id for footer in journalled.values()}
    footers = {**{at: file.footer for at, file in sealed.items() if file.footer.writer_id in writers}, **journalled}
    batches: dict[tuple[str, str, str], list[int]] = {}
    for place, footer in footers.items():
        ends = footer.row_groups[0][0].batch_id, footer.row_groups[-1][-1].batch_id
        batches.setdefault((place.path.rsplit("/", 2)[0], footer.writer_id, footer.segment), []).extend(ends)
    root_of = {footer.segment: place.parent.parent for place, footer in journalled.items()}
    for this, following in itertools.pairwise(sorted(batches)):
        if this[2] in root_of and this[:2] == following[:2] and min(batches[following]) > max(batches[this]) + 1:
            yield (
                f"{root_of[this[2]]} lacks batches: the journal of segment {this[2]} ends before its writer's next "
                "segment begins. If this is a copy, copy it again."
            )


def _without_repeats(files: Sequence[ParquetFile]) -> Iterator[ParquetFile]:
    """Two seals of one journal may lay it out in different files, and a mirror may have kept both."""
    seen: set[tuple[int, int]] = set()
    for file in files:
        keys = [entry.key for entry in file.footer.entries]
        if seen.isdisjoint(keys):
            seen.update(keys)
            yield file
