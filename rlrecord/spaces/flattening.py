"""Joining the leaves of a value into one vector of float32, in each of RLlib's ways, and splitting it again."""

import math
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from rlrecord.common.arrays import Array
from rlrecord.spaces.structure import leaves, nest_as, value_at


class Flattening(NamedTuple):
    """One of the ways in which RLlib joins the leaves of a value into a vector.

    Attributes:
        one_hot: Whether each Discrete or MultiDiscrete component becomes a one-hot block.
        sorted_keys: Whether a Dict's keys come sorted, or in the space's own order.
    """

    one_hot: bool
    sorted_keys: bool


OLD_STACK_OBSERVATIONS = Flattening(one_hot=True, sorted_keys=False)  # RLlib's preprocessors.
NEW_STACK_OBSERVATIONS = Flattening(one_hot=True, sorted_keys=True)  # Its `FlattenObservations`.
OLD_STACK_ACTIONS = Flattening(one_hot=False, sorted_keys=True)  # Its `flatten_to_single_ndarray`.


def flat_size(space: Any, how: Flattening) -> int:
    return sum(_width(leaf, how) for _, leaf in leaves(space))


def is_flattened(flat: Any, space: Any) -> bool:
    """Whether `flat` is the space of the vector that RLlib makes of observations of `space`."""
    return isinstance(flat, spaces.Box) and flat.shape == (flat_size(space, NEW_STACK_OBSERVATIONS),)


def flatten(value: Any, space: Any, how: Flattening) -> Array:
    """Nested columns as one array of `[rows, flat_size]`."""
    blocks = []
    for path, leaf in leaves(space, how.sorted_keys):
        rows = value_at(value, path)
        rows = rows.reshape(len(rows), math.prod(rows.shape[1:]))
        if how.one_hot and (choices := discrete_choices(leaf)):
            blocks += [rows[:, i, None] == np.arange(start, start + n) for i, (start, n) in enumerate(choices)]
        else:
            blocks.append(rows)
    return np.concatenate(blocks, axis=1, dtype=np.float32, casting="unsafe")


def unflatten(rows: Array, space: Any, how: Flattening) -> Any:
    """The reverse of `flatten`, with each leaf in its space's dtype and shape."""
    by_path, offset = {}, 0
    for path, leaf in leaves(space, how.sorted_keys):
        block = rows[:, offset : offset + _width(leaf, how)]
        offset += block.shape[1]
        if how.one_hot and (choices := discrete_choices(leaf)):
            starts, sizes = zip(*choices, strict=True)
            one_hots = np.split(block, np.cumsum(sizes)[:-1], axis=1)
            block = np.stack([one_hot.argmax(axis=1) for one_hot in one_hots], axis=1) + starts
        by_path[path] = block.astype(leaf.dtype).reshape(len(rows), *leaf.shape)
    return nest_as(space, by_path)


def discrete_choices(leaf: Any) -> list[tuple[int, int]]:
    """The first value and the number of values of each component of a Discrete or MultiDiscrete. Others have none."""
    if isinstance(leaf, spaces.Discrete):
        return [(int(leaf.start), int(leaf.n))]
    if isinstance(leaf, spaces.MultiDiscrete):
        return list(zip(leaf.start.reshape(-1).tolist(), leaf.nvec.reshape(-1).tolist(), strict=True))
    return []


def _width(leaf: Any, how: Flattening) -> int:
    choices = discrete_choices(leaf) if how.one_hot else []
    return sum(n for _, n in choices) if choices else math.prod(leaf.shape or ())
