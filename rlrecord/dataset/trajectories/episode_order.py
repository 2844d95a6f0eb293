"""A scan's rows in episode order: the trajectories of `summary` one after another, each from its first step on."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from rlrecord.common.arrays import Array
from rlrecord.common.trees import map_tree
from rlrecord.dataset.scan import Scan
from rlrecord.dataset.tables import tables
from rlrecord.dataset.trajectories.fragments import run_bounds
from rlrecord.dataset.trajectories.index import Trajectories, index_trajectories
from rlrecord.errors import QueryError, RLRecordWarning
from rlrecord.format.leaves import END_FLAGS

Order = Literal["written", "episode"]

#: Arrow joins a table's chunks to take rows from it, which fails past 2 GiB of text. So it gets this much at a time.
_BLOCK_BYTES = 64 * 2**20


def rows_in(order: Order, scan: Scan) -> Array | None:
    """The scan's number of each row in a user's `order`, or None if that is the scan's own."""
    return _episode_rows(index_trajectories(scan)) if _is_by_episode(order) else None


def _is_by_episode(order: Order) -> bool:
    if not isinstance(order, str) or order not in ("written", "episode"):
        raise QueryError(f"order is {order!r}; expected 'written' or 'episode'.")
    return order == "episode"


def _episode_rows(index: Trajectories) -> Array:
    starts = (np.cumsum(index.length) - index.length)[index.trajectory] + index.position
    rows = np.empty(index.chunk_starts[-1], np.int64)
    for number, chunk in enumerate(index.chunks):
        if chunk.rows:
            rows[index.spans(number).counting_from(starts)] = np.arange(*index.chunk_starts[number : number + 2])
    return rows


def take_nested(rows: Array | None, values: Any) -> Any:
    """Nested arrays with these rows, from `rows_in`."""
    return values if rows is None else map_tree(lambda array: array[rows], values)


def take_table(rows: Array | None, table: pa.Table) -> pa.Table:
    """A table with these rows, from `rows_in`."""
    if rows is None or not len(rows) or not table.num_columns:
        return table
    batches = table.to_batches()
    starts = np.cumsum([0, *map(len, batches)])
    blocks = []
    for block in np.array_split(rows, min(len(rows), table.nbytes // _BLOCK_BYTES + 1)):
        rising = np.sort(block)
        batch = np.searchsorted(starts, rising, "right") - 1
        bounds = run_bounds(batch)
        pieces = zip(batch[bounds[:-1]].tolist(), np.split(rising - starts[batch], bounds[1:-1]), strict=True)
        gathered = pa.Table.from_batches([batches[number].take(within) for number, within in pieces])
        blocks.append(gathered.take(np.searchsorted(rising, block)))
    return pa.concat_tables(blocks)


def read_arrays(scan: Scan, names: Sequence[str], order: Order, *, are_named: bool) -> dict[str, Array]:
    """`tables.to_arrays` in a user's `order`. It warns if they are going to be cut at end flags, and that goes wrong.

    Args:
        are_named: Whether the user chose the columns. Whoever asks for `eps_id` or `t` has a better way to cut them.
    """
    keys = {name.partition(".")[0] for name in names}
    relies_on_flags = not keys.isdisjoint(END_FLAGS) and (not are_named or keys.isdisjoint(("eps_id", "t")))
    by_episode = _is_by_episode(order)
    if not by_episode:
        # Rows that have their `new_obs` are transitions, which may come in any order.
        relies_on_flags &= are_named and "obs" in keys and "new_obs" not in keys
    arrays = tables.to_arrays(scan, names)
    if not (by_episode or relies_on_flags):
        return arrays
    index = index_trajectories(scan)
    rows = _episode_rows(index)
    if relies_on_flags and len(rows):
        _warn_if_flags_mislead(index, rows, arrays, by_episode)
    return {name: arrays.pop(name)[rows] for name in names} if by_episode else arrays


def _warn_if_flags_mislead(index: Trajectories, rows: Array, arrays: Mapping[str, Array], by_episode: bool) -> None:
    """`arrays` are in the scan's order, and `rows` is that of the episodes."""
    flags = {name: arrays[name] for name in END_FLAGS if name in arrays}
    is_flagged = np.any([np.ma.filled(flag, 0).reshape(len(rows), -1).any(axis=1) for flag in flags.values()], axis=0)
    # In episode order: whether the row that comes after each in the user's order is not its trajectory's next step.
    is_break = np.zeros(len(rows), bool) if by_episode else np.diff(rows, append=0) != 1
    is_interleaved = bool(np.delete(is_break, stretch_ends := np.cumsum(index.stretches.rows) - 1).any())
    is_break[stretch_ends] = True
    is_break[-1 if by_episode else np.argmax(rows)] = False
    if not (unmarked := np.count_nonzero(is_break & ~is_flagged[rows])):
        return
    lacks_flag = "truncateds" not in flags and bool((index.truncated & ~index.terminated).any())
    remedies = [
        *(["pass order='episode'"] if is_interleaved else []),
        *(["read 'truncateds' too"] if lacks_flag else []),
        *(["keep whole episodes with filter(complete=True)"] if not index.complete.all() else []),
    ]
    remedy = f"For a library that does so, such as d3rlpy, {' and '.join(remedies)}. " if remedies else ""
    warnings.warn(
        f"Cutting these arrays at {' or '.join(flags)} does not give their episodes: after {unmarked:,} of the rows "
        f"that no flag marks, the next row is not the next step. {remedy}To cut them by their ids instead, name "
        "'eps_id' among the columns.",
        RLRecordWarning,
        stacklevel=4,
    )
