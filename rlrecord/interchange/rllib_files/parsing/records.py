"""What parsing hands on: a record of the source, as the leaves of each policy."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from rlrecord.format.batch import Id

#: The keys that lead to a leaf. An index into a tuple is a tuple of that one int.
SourcePath = tuple[Any, ...]
SourceLeaves = dict[SourcePath, Any]

#: The columns that must hold a number or a bool for each step.
NUMERIC = frozenset({"rewards", "terminateds", "truncateds", "dones", "t"})


@dataclass
class PolicyRows:
    """The rows of one policy, in one record or in several that were joined.

    Attributes:
        leaves: An array, or a list of rows, under each path.
        per_sequence: The paths that have a value for each sequence and not for each step.
    """

    rows: int
    leaves: SourceLeaves
    per_sequence: frozenset[SourcePath] = frozenset()


class SourceRecord(NamedTuple):
    """The steps in a line of JSON or a row of a table, or in several that are alike.

    Attributes:
        env_steps: The `count` of a `MultiAgentBatch`. No other record has it.
        spaces: The spaces of its one policy, as a footer holds them. Only an episode in msgpack has them.
    """

    policies: dict[Id, PolicyRows]
    env_steps: int | None = None
    spaces: dict[str, Any] | None = None
