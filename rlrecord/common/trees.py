"""Nested values: dicts and tuples, to any depth. Anything else is a leaf, also a list, which holds rows."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any


def map_tree(function: Callable[..., Any], *trees: Any) -> Any:
    """`function` of the leaves that stand at the same place in each tree.

    The result is nested as the first tree is. Its mappings become plain dicts, and its named tuples keep their class.
    """
    first = trees[0]
    if isinstance(first, tuple):
        mapped = (map_tree(function, *items) for items in zip(*trees, strict=True))
        return getattr(first, "_make", tuple)(mapped)
    if isinstance(first, Mapping):
        return {key: map_tree(function, *(tree[key] for tree in trees)) for key in first}
    return function(*trees)


def tree_leaves(tree: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Each leaf as `(path, leaf)`, where the path is the keys that lead to it."""
    if isinstance(tree, Mapping | tuple):
        for key, inner in enumerate(tree) if isinstance(tree, tuple) else tree.items():
            yield from tree_leaves(inner, (*path, key))
    else:
        yield path, tree
