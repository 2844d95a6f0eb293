"""Sealing a dead writer's journal, some or all of whose files may be there already."""

import contextlib
from functools import cached_property

from rlrecord.errors import FormatError
from rlrecord.storage.file_plan import PreviousColumns
from rlrecord.storage.files import store
from rlrecord.storage.files.location import JOURNAL_FOLDER, POLICY_PREFIX, Location, Suffix, segment_of, writer_of
from rlrecord.storage.journal.overlap import Overlap, are_whole, find_overlap, goes_beyond
from rlrecord.storage.journal.seal import marker_of, publish_segment
from rlrecord.storage.journal.sealed_parts import open_sealed
from rlrecord.storage.journal.segment import Segment
from rlrecord.storage.parquet.reading import ParquetFile


class EarlierSeal:
    """What a dataset has of one segment besides its journal.

    Attributes:
        files: The segment's Parquet files, of which there are often none.
    """

    def __init__(self, root: Location, segment: str) -> None:
        self._root = root
        self._segment = segment
        self._all_files = policy_files(root)
        self.files = [file for file in self._all_files if segment_of(file.name) == segment]

    def supersedes(self, segment: Segment) -> bool:
        """Whether the files have the journal's batches and more. Its writer is then done with it, dead or alive."""
        return goes_beyond(self._intact, segment.entries) and self._is_complete(segment)

    def has_more_to_lose(self, segment: Segment) -> bool:
        """Whether `finish` would have to set aside a file for which the journal cannot stand in."""
        kept = {file.location for file in self._overlap(segment).files}
        return any(file not in kept and not self._is_replaceable(file, segment) for file in self.files)

    def finish(self, segment: Segment, *, keep_old: bool) -> tuple[int, int]:
        """Publish what the files lack. Returns the segment's rows, and how many files with more were set aside.

        Args:
            keep_old: Also set aside the files that are replaced, which are otherwise removed.
        """
        root, overlap, set_aside = self._root, self._overlap(segment), 0
        # An earlier seal may have laid the batches out in other files than this one will.
        for file in set(self.files).difference(file.location for file in overlap.files):
            is_replaceable = self._is_replaceable(file, segment)
            set_aside += not is_replaceable
            if not is_replaceable or (keep_old and not store.exists(set_aside_path(root, file))):
                store.move(file, set_aside_path(root, file))
            else:
                store.remove(file, and_empty_folder=False)
        rest, columns = segment.without(overlap.parts), self._previous_columns()
        published = rest.plan(columns, taken=overlap.targets)
        publish_segment(root, published, is_retry=False)
        for file in self._all_files:
            if segment_of_temporary(file) == self._segment:
                store.remove(file, and_empty_folder=False)
        if not root.is_local:
            store.remove(marker_of(root, self._segment))
        footers = [*(file.footer for file in overlap.files), *(file.footer for file in published)]
        return sum(sum(footer.group_rows) for footer in footers), set_aside

    @cached_property
    def _opened(self) -> dict[Location, ParquetFile]:
        """The files whose footers can be read."""
        opened = {}
        for file in self.files:
            with contextlib.suppress(FormatError):
                opened[file] = open_sealed(file)
        return opened

    @cached_property
    def _intact(self) -> list[ParquetFile]:
        intact = []
        for file in self._opened.values():
            with contextlib.suppress(FormatError):
                for group in range(len(file.footer.row_groups)):
                    file.check(group)
                intact.append(file)
        return intact

    def _overlap(self, segment: Segment) -> Overlap:
        """The files that stay. Those of a seal that was done but for removing the journal do: readers may have them."""
        if self._is_complete(segment):
            return Overlap(self._intact, False)
        return find_overlap(segment.entries, self._intact)

    def _is_complete(self, segment: Segment) -> bool:
        files = Overlap(self._intact, False)
        has_all = files.parts.issuperset(entry.key for entry in segment.entries)
        return has_all and len(files.files) == len(self.files) and are_whole([file.footer for file in files.files])

    def _is_replaceable(self, file: Location, segment: Segment) -> bool:
        return file in self._opened and not goes_beyond([self._opened[file]], segment.entries)

    def _previous_columns(self) -> PreviousColumns:
        """The columns of the writer's latest files, which it would have kept to."""
        files = (file for file in self._all_files if file.name.endswith(".parquet"))
        of_writer = (file for file in files if writer_of(file.name) == writer_of(self._segment))
        earlier = (file for file in of_writer if segment_of(file.name) < self._segment)
        columns: PreviousColumns = {}
        for folder, file in {file.parent.name: file for file in earlier}.items():
            try:
                columns[folder] = open_sealed(file).footer.columns
            except FormatError:
                continue
            except OSError:
                if store.exists(file):  # If not, another recovery is sealing that segment again.
                    raise
        return columns


def policy_files(root: Location) -> list[Location]:
    folders = [root / name for name in store.names_in(root) if name.startswith(POLICY_PREFIX)]
    return [folder / name for folder in folders for name in store.names_in(folder)]


def set_aside_path(root: Location, file: Location) -> Location:
    return root / JOURNAL_FOLDER / file.parent.name / f"{file.name}{Suffix.DAMAGED}"


def segment_of_temporary(file: Location) -> str | None:
    is_temporary = file.name.startswith(".") and file.name.endswith(".parquet.tmp")
    return segment_of(file.name[1:].removesuffix(".tmp")) if is_temporary else None
