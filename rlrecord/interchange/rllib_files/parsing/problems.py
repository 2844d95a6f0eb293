"""What is done about the records that are bad, or are nested unlike the others."""

from dataclasses import dataclass, field
from typing import Any

from rlrecord.errors import ConversionError
from rlrecord.format.batch import Id
from rlrecord.format.leaves import is_text
from rlrecord.interchange.rllib_files.columns.tuples import Tuples
from rlrecord.interchange.rllib_files.limits import BadRecord
from rlrecord.interchange.rllib_files.records import PolicyRows, SourcePath, SourceRecord, show_path

_EXAMPLES = 3


class _OtherNesting(BadRecord):
    """A record nests a value unlike an earlier record does."""


class _Nestings:
    """How the first record that had each value nested it. Later ones must agree, or they could not share columns."""

    def __init__(self) -> None:
        #: For each value of each policy, its kind in words and where that was first seen.
        self._first: dict[tuple[Id, SourcePath], tuple[str, str]] = {}
        #: Each policy followed by all of its paths, for the records that need no second look.
        self._accepted: set[tuple[Any, ...]] = set()

    def check(self, policies: dict[Id, PolicyRows], where: str) -> None:
        """Raise `BadRecord` if one record's policies do not agree, and else remember how they nest."""
        unseen = {
            policy_id: steps.leaves
            for policy_id, steps in policies.items()
            if steps.rows and (policy_id, *steps.leaves) not in self._accepted
        }
        new = {}
        for policy_id, leaves in unseen.items():
            # A column of nulls says nothing.
            paths = [path for path, rows in leaves.items() if any(row is not None for row in rows)]
            for path, kind in _kinds(paths).items():
                first, origin = new[policy_id, path] = self._first.get((policy_id, path), (kind, where))
                if kind != first:
                    hint = ", or one of the two has the wrong number of rows" if "tuple" in kind + first else ""
                    raise _OtherNesting(f"{show_path(path)} is {kind} here but {first} in {origin}{hint}")
        self._first |= new
        self._accepted.update((policy_id, *leaves) for policy_id, leaves in unseen.items())


def _kinds(paths: list[SourcePath]) -> dict[SourcePath, str]:
    """What each leaf, and each dict or tuple on the way to it, is in a message's words."""
    kinds = {}
    for path in paths:
        for key in path:
            if type(key) is str and not is_text([key]):
                raise BadRecord(f"the name {key!a:.60} is not valid Unicode")
        # A tuple's paths come in order, so the last gives its length.
        for length, key in enumerate(path[1:], 1):
            kinds[path[:length]] = f"a tuple of {key[0] + 1}" if type(key) is tuple else "a dict"
        kinds[path] = "one value for each step"
    return kinds


@dataclass
class Problems:
    """Raises the first problem in a source or, with `skip_bad`, counts them all.

    Attributes:
        lines, files: How many bad lines or rows were skipped, and how many files were skipped whole or in part.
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
    _nestings: _Nestings = field(default_factory=_Nestings)

    def accepts(self, record: SourceRecord, where: str, tuples: Tuples, *, quietly: bool = False) -> bool:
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
                if isinstance(error, _OtherNesting):
                    self.unlike_steps += sum(steps.rows for steps in record.policies.values())
                    self.first_unlike = self.first_unlike or f"{where}: {error}"
            return False
        return True

    def report(self, where: str, cause: object, *, ends_file: bool = False) -> None:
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
