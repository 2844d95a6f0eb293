"""What is done about the records that are bad."""

from dataclasses import dataclass, field
from typing import NamedTuple

from rlrecord.errors import ConversionError
from rlrecord.interchange.rllib_files.columns.nesting import Nestings, OtherNesting
from rlrecord.interchange.rllib_files.columns.tuples import Tuples
from rlrecord.interchange.rllib_files.parsing.limits import BadRecord
from rlrecord.interchange.rllib_files.parsing.records import SourceRecord

_EXAMPLES = 3


class Where(NamedTuple):
    """A file, or a line or row of it, for messages."""

    name: str
    unit: str = ""
    number: int = 0

    def __str__(self) -> str:
        return f"{self.name}, {self.unit} {self.number}" if self.unit else self.name


@dataclass
class Problems:
    """Raises the first problem in a source or, with `skip_bad`, counts them all.

    Attributes:
        lines, files: How many bad lines or rows were skipped, and how many files were from some point on.
        examples: The first few of those.
        cut_short: The last lines that a writer did not finish.
        unlike_steps, first_unlike: How many steps were skipped for being nested unlike earlier ones, and where first.
    """

    skip_bad: bool
    lines: int = 0
    files: int = 0
    examples: list[str] = field(default_factory=list)
    cut_short: list[str] = field(default_factory=list)
    unlike_steps: int = 0
    first_unlike: str = ""
    _nestings: Nestings = field(default_factory=Nestings)

    def accepts(self, record: SourceRecord, where: Where, tuples: Tuples, *, quietly: bool = False) -> bool:
        """Whether the record is nested as the earlier ones are. If not, that is reported.

        Args:
            quietly: Report nothing, because the record is of several lines or rows that will be read one by one.
        """
        try:
            # After a wrong guess the files are read again, and it is that guess which would not agree.
            if not tuples.guessed_wrong:
                self._nestings.check(record.policies, where)
        except BadRecord as error:
            if not quietly:
                self.report(where, error)
                if isinstance(error, OtherNesting):
                    self.unlike_steps += sum(steps.rows for steps in record.policies.values())
                    self.first_unlike = self.first_unlike or f"{where}: {error}"
            return False
        return True

    def report(self, where: Where, cause: object, *, ends_file: bool = False) -> None:
        """Raise `ConversionError`, or count a skipped line or, with `ends_file`, the skipped rest of a file."""
        problem = f"{where}: {cause}"
        if not self.skip_bad:
            raise ConversionError(
                f"Cannot convert {problem}. Nothing was written. Mend it, or leave it out "
                "with --skip-bad (skip_bad=True)."
            ) from None
        self.files += ends_file
        self.lines += not ends_file
        if len(self.examples) < _EXAMPLES:
            self.examples.append(problem)

    def add(self, other: "Problems") -> None:
        """Take in the problems of a task that read later files."""
        self.lines += other.lines
        self.files += other.files
        self.examples = (self.examples + other.examples)[:_EXAMPLES]
        self.cut_short += other.cut_short
        self.unlike_steps += other.unlike_steps
        self.first_unlike = self.first_unlike or other.first_unlike
