"""What parsing hands on: a record of the source, as each policy's leaves under the paths that nest them."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rlrecord.format.batch import Id

#: The keys that lead to a leaf. An index into a tuple is a tuple of that one int.
SourcePath = tuple[Any, ...]
SourceLeaves = dict[SourcePath, Any]


@dataclass
class PolicyRows:
    """The rows of one policy, in one record or in several that were joined.

    Attributes:
        leaves: An array, or a list of rows, under each path.
        per_sequence: The paths that have a value for each sequence and not for each step.
        has_derived_t: Whether `Deriver` counted their `t`, which may then be `UNKNOWN_T` in some rows.
        has_d4rl_names: Whether the source had D4RL's names for the leaves.
    """

    rows: int
    leaves: SourceLeaves
    per_sequence: frozenset[SourcePath] = frozenset()
    has_d4rl_names: bool = False
    has_derived_t: bool = field(default=False, init=False)


class SourceRecord(NamedTuple):
    """The steps in a line of JSON or a row of a table, or in several that are alike.

    Attributes:
        env_steps: The `count` of a `MultiAgentBatch`. No other record has it.
        spaces: The spaces of its one policy, as a footer holds them. Only an episode in msgpack has them.
    """

    policies: dict[Id, PolicyRows]
    env_steps: int | None = None
    spaces: dict[str, Any] | None = None


def leaf_bytes(leaves: SourceLeaves) -> int:
    """The size of the leaves' numbers, as far as they are in arrays."""
    size = 0
    for leaf in leaves.values():
        arrays = leaf if type(leaf) is list or leaf.dtype == object else [leaf]
        size += sum(getattr(array, "nbytes", 0) for array in arrays)
    return size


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


def nest_paths(leaves: SourceLeaves) -> dict[str, Any]:
    """The leaves in the dicts and tuples that their paths describe. The paths must not clash."""
    root: dict[Any, Any] = {}
    for path, value in leaves.items():
        node = root
        for key in path[:-1]:
            node = node.setdefault(key, {})
        node[path[-1]] = value
    return {key: _with_tuples(node) for key, node in root.items()}


def _with_tuples(node: Any) -> Any:
    if type(node) is not dict:
        return node
    items = {key: _with_tuples(inner) for key, inner in node.items()}
    return tuple(items.values()) if type(next(iter(items))) is tuple else items
