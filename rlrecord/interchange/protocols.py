"""What a module in `formats.SOURCE_FORMATS` has to offer, and what it is given."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from rlrecord.building.builder import Attempt, DatasetBuilder
from rlrecord.building.bulk_writer import BulkWriter
from rlrecord.interchange.files import SourceFile
from rlrecord.storage.files.location import Location


class ConversionTask(NamedTuple):
    """Files to convert, with the options of `convert`: the whole source, or the files that one process reads."""

    files: list[SourceFile]
    #: What each footer says of the conversion.
    run: dict[str, Any]
    skip_bad: bool
    infos_with: str | None
    tuples: list[str]
    max_line_bytes: int
    check_memory: bool = True

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @contextlib.contextmanager
    def writer(self, folder: Location) -> Iterator[BulkWriter]:
        """A writer for this task's steps, whose footers let a later `convert` see that it has been done."""
        with BulkWriter(folder) as writer:
            writer.describe(run=self.run)
            yield writer
            # Only the last file has this, so it vouches for all of them.
            writer.describe(run={"converted_share": {"steps": writer.steps, "bytes": self.size}})


class Converted(NamedTuple):
    """What a source format made of its files. The counts are as in `Conversion`."""

    #: The attempts whose files make up the dataset.
    attempts: Sequence[Attempt[Any]]
    steps: int
    #: Each becomes a warning once the dataset has appeared.
    notices: Sequence[str] = ()
    #: The first input that was left out, and why. It explains a source without steps.
    first_problem: str = ""
    skipped_lines: int = 0
    skipped_files: int = 0
    cut_short: int = 0


class SourceFormat(Protocol):
    """A module that converts one kind of source. It is imported for any source, so it imports its libraries late."""

    def recognises(self, source: Location) -> bool:
        """Whether a path that the user gave, which may be a glob or not exist, is of this format."""

    def source_files(self, sources: list[Location], destination: Location) -> list[SourceFile]:
        """Every file that the dataset depends on, in a fixed order, as `finding.find_files` gives them."""

    def convert_files(self, whole: ConversionTask, builder: DatasetBuilder) -> Converted:
        """Write the steps by `builder.attempt`, in tasks that divide the files and each use their own `writer`."""
