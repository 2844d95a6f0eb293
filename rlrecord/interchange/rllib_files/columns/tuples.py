"""Telling a tuple of columns from a list of rows, which JSON writes alike."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

from rlrecord.format.batch import Id
from rlrecord.interchange.rllib_files import limits
from rlrecord.interchange.rllib_files.records import SourcePath, show_path

#: The columns whose rows are samples of a space, and so may nest. Each maps to the one that names that space.
SPACES = {"obs": "obs", "new_obs": "obs", "actions": "actions", "prev_actions": "actions"}


class Tuples:
    """Which lists the lines so far have shown to be tuples.

    A list of n lists of n, in a line of n steps, shows nothing.

    Args:
        named: The values that the user says are tuples, as `name_of` gives them.
    """

    def __init__(self, named: Iterable[str] = ()) -> None:
        self._named = frozenset(named)
        #: With their lengths, the lists that were tuples, and those that could be either and were read as rows.
        self._proven: set[tuple[Id, SourcePath, int]] = set()
        self._guessed: set[tuple[Id, SourcePath, int]] = set()
        #: The lists that could only be rows.
        self._rows: set[tuple[Id, SourcePath]] = set()

    def is_tuple(self, policy_id: Id, path: SourcePath, value: Any, rows: int | None) -> bool:
        """Whether a value is a tuple of columns. What it shows is remembered, and so is a guess.

        Args:
            rows: The number of the line's steps, given where a list may be a tuple.
        """
        if type(value) is not list or not rows or not value or path[0] not in SPACES:
            return False
        if not all(_has_rows(item, rows) for item in value):
            self._rows.add((policy_id, path))
            return False
        if has_unlike_items(value) or (self._named and name_of(path) in self._named):
            return True
        key = (policy_id, path, len(value))
        if len(value) != rows:
            self._proven.add(key)
        elif key not in self._proven:
            self._guessed.add(key)
        return key in self._proven

    def note_order(self, policy_id: Id, batch: Mapping[str, Any]) -> None:
        """Remember that a policy's observations are rows, and no tuple, if the second is the `new_obs` of the first."""
        obs, new_obs = batch.get("obs"), batch.get("new_obs")
        if self._guessed and type(obs) is type(new_obs) is list and len(obs) == len(new_obs) > 1:
            # Rows that were unpacked from a table may be arrays, which do not compare as one value.
            with contextlib.suppress(ValueError):
                if obs[0] != obs[1] == new_obs[0]:
                    self._rows |= {(policy_id, ("obs",)), (policy_id, ("new_obs",))}

    @property
    def guessed_wrong(self) -> bool:
        """Whether a list that was read as rows turned out to be a tuple, so that the files must be read again."""
        return not self._guessed.isdisjoint(self._proven)

    def in_doubt(self) -> list[str]:
        """The values that no line decided, and whose steps would get other numbers as tuples."""
        undecided = {(policy_id, path) for policy_id, path, length in self._guessed if length > 1} - self._rows
        return sorted({name_of(path) for _, path in undecided})

    def merge(self, other: "Tuples") -> None:
        self._named |= other._named
        self._proven |= other._proven
        self._guessed |= other._guessed
        self._rows |= other._rows

    def without_guesses(self) -> "Tuples":
        """What a second reading of the files starts from."""
        certain = Tuples(self._named)
        certain._proven = set(self._proven)
        return certain


def name_of(path: SourcePath) -> str:
    """The name by which a user calls this value a tuple: `obs.pair` for `new_obs.pair` too."""
    return show_path((SPACES[path[0]], *path[1:]))


def has_unlike_items(items: list[Any]) -> bool:
    """Whether the items differ in shape or kind, as those of a tuple may and the rows of an array cannot."""
    return len(set(map(_outline, items))) > 1


def _has_rows(value: Any, rows: int, depth: int = 0) -> bool:
    """Whether this can be a column of so many rows, or a dict or tuple of such."""
    if depth > limits.MAX_NESTING or not isinstance(value, dict | list) or not value:
        return False
    if isinstance(value, list) and len(value) == rows:
        return True
    return all(_has_rows(inner, rows, depth + 1) for inner in (value.values() if isinstance(value, dict) else value))


def _outline(value: Any) -> tuple[Any, ...]:
    """The shape of nested lists, judged by their first items, and what they end in."""
    lengths = []
    while isinstance(value, list) and value:
        lengths.append(len(value))
        value = value[0]
    return (*lengths, "number" if isinstance(value, int | float | None) else type(value))
