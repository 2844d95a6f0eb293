"""Fixed-length windows over trajectories."""

from typing import Any, NamedTuple

import numpy as np

from rlrecord.common.arguments import ColumnNames, whole_number
from rlrecord.common.arrays import Array, ranges
from rlrecord.dataset.scan import Scan
from rlrecord.dataset.tables import tables
from rlrecord.dataset.trajectories.index import Trajectories, index_trajectories
from rlrecord.errors import QueryError
from rlrecord.format.decode import nest

MASK = "mask"


class Windows(NamedTuple):
    """For each window: its trajectory, its first step's position in that, and its steps, padding aside."""

    trajectory: Array
    position: Array
    rows: Array


def cut_windows(index: Trajectories, length: int, stride: int | None = None) -> Windows:
    """Windows that start every `stride` steps of each stretch, until one reaches its end. None crosses a gap."""
    length = whole_number("The window's length", length, 1, QueryError)
    stride = length if stride is None else whole_number("The window's stride", stride, 1, QueryError)
    stretches = index.stretches
    to_reach_end = 1 + -(-np.maximum(stretches.rows - length, 0) // stride)
    counts = np.minimum(to_reach_end, -(-stretches.rows // stride))
    stretch = np.repeat(np.arange(len(counts)), counts)
    skipped = stride * ranges(np.zeros_like(counts), counts)
    rows = np.minimum(stretches.rows[stretch] - skipped, length)
    return Windows(stretches.trajectory[stretch], stretches.position[stretch] + skipped, rows)


def read_windows(scan: Scan, length: int, stride: int | None, columns: ColumnNames) -> dict[str, Any]:
    """Nested arrays of `[windows, length, ...]`, padded at the end with zeros or None, and their `mask`."""
    names = scan.step_names if columns is None else scan.resolve(columns)
    if MASK in names:
        raise QueryError(f"The windows' {MASK!r} would hide the column of that name. Choose columns without it.")
    index = index_trajectories(scan)
    windows = cut_windows(index, length, stride)
    rows = index.scan_rows(*windows)
    mask = np.arange(length) < windows.rows[:, None]
    padded = {name: spread(tables.to_arrays(scan, [name])[name][rows], mask, mask.shape) for name in names}
    return nest(padded, tables.common_columns(scan, names)) | {MASK: mask}


def spread(rows: Array, places: Any, shape: tuple[int, ...]) -> Array:
    """An array of `[*shape, ...]` with the rows at `places`, and zeros or None elsewhere."""
    shape = (*shape, *rows.shape[1:])
    padded = np.full(shape, None) if rows.dtype == object else np.zeros(shape, rows.dtype)
    if np.ma.is_masked(rows):
        padded = np.ma.MaskedArray(padded)
    padded[places] = rows
    return padded
