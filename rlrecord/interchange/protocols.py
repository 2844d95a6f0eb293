"""What a module in `formats.SOURCE_FORMATS` has to offer, and what it is given."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from rlrecord.building.builder import Attempt, DatasetBuilder
from rlrecord.building.bulk_writer import BulkWriter
from rlrecord.common.text import count
from rlrecord.errors import ConfigError
from rlrecord.format.leaves import END_FLAGS
from rlrecord.interchange.files import SourceFile
from rlrecord.storage.files.location import Location

#: Any of these columns tells episodes apart.
EPISODE_KEYS = ("eps_id", "t", *END_FLAGS)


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
    max_episode_steps: int | None = None
    terminals_reset: bool = True
    derive_new_obs: bool = False

    @property
    def d4rl_options(self) -> dict[str, Any]:
        """The options for steps under D4RL's names, as far as they are not at their defaults."""
        names = ("max_episode_steps", "terminals_reset", "derive_new_obs")
        return {name: value for name in names if (value := getattr(self, name)) != self._field_defaults[name]}

    def refuse_d4rl_options(self, source: str) -> None:
        """Raise if any was given. `source` says what is being converted instead."""
        if given := self.d4rl_options:
            raise ConfigError(
                f"{' and '.join(given)} can only be set for steps under D4RL's names (observations, terminals, "
                f"timeouts), and not for {source}. Nothing was written."
            )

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


def no_episodes_notices(steps: int) -> list[str]:
    """The warning, if any, for so many steps that have none of the `EPISODE_KEYS`."""
    notice = (
        f"Nothing marks the episodes of {count(steps, 'step')}, so lengths and returns may be those of several joined. "
        "Give the source end flags (terminateds and truncateds, or terminals and timeouts) or the column eps_id."
    )
    return [notice] if steps else []


class SourceFormat(Protocol):
    """A module that converts one kind of source. It is imported for any source, so it imports its libraries late."""

    def recognises(self, source: Location) -> bool:
        """Whether a path that the user gave, which may be a glob or not exist, is of this format."""

    def source_files(self, sources: list[Location], destination: Location) -> list[SourceFile]:
        """Every file that the dataset depends on, in a fixed order, as `finding.find_files` gives them."""

    def convert_files(self, whole: ConversionTask, builder: DatasetBuilder) -> Converted:
        """Write the steps by `builder.attempt`, in tasks that divide the files and each use their own `writer`."""
