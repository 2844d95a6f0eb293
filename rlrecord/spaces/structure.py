"""The nesting of Dict and Tuple spaces, the leaves inside them, and whether two spaces are alike."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from rlrecord.common.arrays import Array

#: The keys and indices that lead from a space to one of its leaves.
LeafPath = tuple[Any, ...]


def is_nested(space: Any) -> bool:
    return isinstance(space, spaces.Dict | spaces.Tuple)


def is_continuous(leaf: Any) -> bool:
    return isinstance(leaf, spaces.Box) and leaf.dtype.kind == "f"


def leaves(space: Any, sorted_keys: bool = False) -> Iterator[tuple[LeafPath, Any]]:
    """Each space that is neither Dict nor Tuple, with the keys that lead to it."""
    if not is_nested(space):
        yield (), space
        return
    children = space.spaces if isinstance(space, spaces.Dict) else dict(enumerate(space.spaces))
    for key in sorted(children) if sorted_keys else children:
        for path, leaf in leaves(children[key], sorted_keys):
            yield (key, *path), leaf


def value_at(value: Any, path: LeafPath) -> Any:
    for key in path:
        value = value[key]
    return value


def nest_as(space: Any, by_path: Mapping[LeafPath, Any], path: LeafPath = ()) -> Any:
    """A value for each leaf, in dicts and tuples that are nested and ordered as the space is."""
    if isinstance(space, spaces.Dict):
        return {key: nest_as(inner, by_path, (*path, key)) for key, inner in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(nest_as(inner, by_path, (*path, index)) for index, inner in enumerate(space.spaces))
    return by_path[path]


def map_leaves(convert: Callable[[Any, Any], Any], value: Any, space: Any) -> Any:
    """`convert(leaf of value, leaf of space)` for each leaf, nested as the space is."""
    return nest_as(space, {path: convert(value_at(value, path), leaf) for path, leaf in leaves(space)})


def cast_to_space(value: Any, space: Any) -> Any:
    """The value in the space's nesting, shapes and dtypes.

    Floats in a Box of integers stay floats, because an observation filter made them.
    """

    def convert(rows: Array, leaf: Any) -> Array:
        if leaf.shape is None or leaf.dtype is None:
            return rows
        keeps_floats = isinstance(leaf, spaces.Box) and leaf.dtype.kind != "f" and rows.dtype.kind == "f"
        return rows.astype(np.float32 if keeps_floats else leaf.dtype, copy=False).reshape(len(rows), *leaf.shape)

    return map_leaves(convert, value, space)


def as_floats(space: Any) -> Any:
    """A Box of integers as one of float32. Any other space is returned as it is."""
    if isinstance(space, spaces.Box) and not is_continuous(space):
        return spaces.Box(space.low.astype(np.float32), space.high.astype(np.float32), dtype=np.float32)
    return space


def same_space(a: Any, b: Any, *, bounds: bool) -> bool:
    """Whether two spaces are alike, whatever the order of a Dict's keys and the width of a Box's dtype.

    A Box's bounds are compared only with `bounds`.
    """

    def same_leaf(x: Any, y: Any) -> bool:
        if isinstance(x, spaces.Box) and isinstance(y, spaces.Box):
            if x.shape != y.shape or is_continuous(x) != is_continuous(y):
                return False
            return not bounds or bool(np.allclose(x.low, y.low) and np.allclose(x.high, y.high))
        if isinstance(x, spaces.Discrete) and isinstance(y, spaces.Discrete):
            return bool(x.n == y.n and x.start == y.start)
        return bool(x == y)

    of_a, of_b = dict(leaves(a)), dict(leaves(b))
    return of_a.keys() == of_b.keys() and all(same_leaf(of_a[path], of_b[path]) for path in of_a)
