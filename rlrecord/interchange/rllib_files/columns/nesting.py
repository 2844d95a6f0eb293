"""Nested values as leaves under their paths, and back."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from rlrecord.format.batch import Id
from rlrecord.format.leaves import is_text
from rlrecord.interchange.rllib_files.parsing.limits import BadRecord
from rlrecord.interchange.rllib_files.parsing.records import PolicyRows, SourcePath


class _Tuple(dict[Any, Any]):
    """A tuple while its items are being collected."""


class OtherNesting(BadRecord):
    """A record nests a value unlike an earlier record does."""


class Nestings:
    """How the first record that had each value nested it. Later ones must agree, or they could not share columns."""

    def __init__(self) -> None:
        #: For each value of each policy, its kind in words and where that was first seen.
        self._first: dict[tuple[Id, SourcePath], tuple[str, object]] = {}
        #: Each policy followed by all of its paths, for the records that need no second look.
        self._accepted: set[tuple[Any, ...]] = set()

    def check(self, policies: Mapping[Id, PolicyRows], where: object) -> None:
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
                    raise OtherNesting(f"{show_path(path)} is {kind} here but {first} in {origin}{hint}")
        self._first |= new
        self._accepted.update((policy_id, *leaves) for policy_id, leaves in unseen.items())


def _kinds(paths: Iterable[SourcePath]) -> dict[SourcePath, str]:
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


def show_path(path: SourcePath) -> str:
    """The path as users write it, such as `obs.pair.0`."""
    return ".".join(str(key[0] if type(key) is tuple else key) for key in path)


def find_clash(paths: Iterable[SourcePath]) -> SourcePath | None:
    """A value that these paths take for more than one of a leaf, a dict and a tuple."""
    kinds: dict[SourcePath, str] = {}
    for path in paths:
        for length in range(1, len(path) + 1):
            kind = "leaf" if length == len(path) else "tuple" if type(path[length]) is tuple else "dict"
            if kinds.setdefault(path[:length], kind) != kind:
                return path[:length]
    return None


def nest_paths(leaves: Mapping[SourcePath, Any]) -> dict[str, Any]:
    """The leaves in the dicts and tuples that their paths describe."""
    root: dict[Any, Any] = {}
    for path, value in leaves.items():
        node = root
        for key, inner in itertools.pairwise(path):
            node = node.setdefault(key, _Tuple() if type(inner) is tuple else {})
        node[path[-1]] = value
    return {key: _with_tuples(node) for key, node in root.items()}


def _with_tuples(node: Any) -> Any:
    if type(node) is _Tuple:
        return tuple(map(_with_tuples, node.values()))
    return {key: _with_tuples(inner) for key, inner in node.items()} if type(node) is dict else node
