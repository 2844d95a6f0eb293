"""Fixed-length windows over trajectories."""

from typing import Any, NamedTuple

import numpy as np

from rlrecord.dataset.fragments import ranges
from rlrecord.dataset.trajectories import Trajectories
from rlrecord.errors import QueryError
from rlrecord.format.dtypes import Array


class Windows(NamedTuple):
    """For each window: its trajectory, its first step's position in that, and its steps, padding aside."""

    trajectory: Array
    position: Array
    rows: Array


def cut_windows(index: Trajectories, length: int, stride: int | None = None) -> Windows:
    """Windows that start every `stride` steps of each stretch, until one reaches its end. None crosses a gap."""
    length = _checked_steps("length", length)
    stride = length if stride is None else _checked_steps("stride", stride)
    stretches = index.stretches
    to_reach_end = 1 + -(-np.maximum(stretches.rows - length, 0) // stride)
    counts = np.minimum(to_reach_end, -(-stretches.rows // stride))
    stretch = np.repeat(np.arange(len(counts)), counts)
    skipped = stride * ranges(np.zeros_like(counts), counts)
    rows = np.minimum(stretches.rows[stretch] - skipped, length)
    return Windows(stretches.trajectory[stretch], stretches.position[stretch] + skipped, rows)


def _checked_steps(name: str, steps: Any) -> int:
    if not isinstance(steps, int | np.integer) or isinstance(steps, bool) or steps < 1:
        raise QueryError(f"The window's {name} is {steps!r}; expected a whole number of steps from 1 up.")
    return int(steps)
