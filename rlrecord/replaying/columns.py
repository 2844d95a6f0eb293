"""Counting, cutting and regrouping a sampler's batches, which are nested arrays with a row for each unit."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import tree

from rlrecord.common.arrays import Array

BatchColumns = dict[str, Any]


def row_count(value: Any) -> int:
    return len(tree.flatten(value)[0])


def take_rows(value: Any, rows: int | slice | Array) -> Any:
    """`value[rows]`, also for a nested value."""
    return value[rows] if isinstance(value, np.ndarray) else tree.map_structure(lambda leaf: leaf[rows], value)


def stretch_lengths(lengths: Array, t: Array | None) -> Array:
    """The lengths of trajectories that lie end to end, after cutting them at each gap in `t`.

    Where a filter left steps out, neither a return nor a model's memory may reach across.
    """
    if t is None:
        return lengths
    return np.diff(np.union1d(np.cumsum(lengths), np.flatnonzero(np.diff(t) != 1) + 1), prepend=0)


def row_bounds(lengths: Array) -> Iterator[tuple[int, int]]:
    """The start and stop of each of the stretches that lie end to end."""
    return itertools.pairwise([0, *np.cumsum(lengths).tolist()])


def full_batches(batches: Iterable[BatchColumns], size: int) -> Iterator[BatchColumns]:
    """Fills an epoch's short last batch from the next epoch, so that no update rests on a few steps."""
    held: list[BatchColumns] = []
    count = 0
    for batch in batches:
        held.append(batch)
        count += row_count(batch)
        if count >= size:
            leaves = [np.concatenate(x) if len(x) > 1 else x[0] for x in zip(*map(tree.flatten, held), strict=True)]
            for start in range(0, count - size + 1, size):
                yield tree.unflatten_as(batch, [rows[start : start + size] for rows in leaves])
            count %= size
            held = [tree.unflatten_as(batch, [rows[-count:] for rows in leaves])] if count else []
