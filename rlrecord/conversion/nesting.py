"""Nested values as leaves under their paths, and back."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

#: The keys that lead to a leaf. An index into a tuple is a tuple of that one int.
Path = tuple[Any, ...]


class _Tuple(dict[Any, Any]):
    pass


def show(path: Path) -> str:
    return ".".join(str(key[0] if type(key) is tuple else key) for key in path)


def find_clash(paths: Iterable[Path]) -> Path | None:
    """A value that these paths take for more than one of a leaf, a dict and a tuple."""
    kinds: dict[Path, str] = {}
    for path in paths:
        for length in range(1, len(path) + 1):
            kind = "leaf" if length == len(path) else "tuple" if type(path[length]) is tuple else "dict"
            if kinds.setdefault(path[:length], kind) != kind:
                return path[:length]
    return None


def nest(leaves: Mapping[Path, Any]) -> dict[str, Any]:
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
