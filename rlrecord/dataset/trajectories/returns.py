"""Sums of rewards: for each trajectory, and discounted for each row."""

import numbers
import warnings
from typing import NamedTuple

import numpy as np

from rlrecord.common.arrays import Array, ranges
from rlrecord.dataset.chunk import Chunk
from rlrecord.dataset.progress import each_chunk
from rlrecord.dataset.scan import Scan
from rlrecord.dataset.trajectories.index import Trajectories, index_trajectories
from rlrecord.errors import QueryError, RLRecordWarning
from rlrecord.format.dtypes import is_number, parse_dtype


class RowReturns(NamedTuple):
    """What each selected row of a chunk needs for its value target, `returns + bootstrap * V(last new_obs)`.

    Attributes:
        returns: The discounted rewards from this step to the last of its stretch, so never across a gap.
        bootstrap: Gamma to the power of the number of those steps, or 0 if the last one terminated the episode.
            A step that was truncated, or is merely the last so far, does not count as terminating.
        last_chunk, last_row: Where that last step is.
    """

    returns: Array
    bootstrap: Array
    last_chunk: Array
    last_row: Array


class Returns:
    """Discounted returns, a chunk at a time and in any order. Building it reads `rewards` once."""

    def __init__(self, index: Trajectories, gamma: float) -> None:
        self._index, self._gamma = index, checked_gamma(gamma)
        order, stretch = index.order, index.stretch[index.order]
        later = np.searchsorted(stretch, stretch, "right") - np.arange(len(order)) - 1  # Fragments left in the stretch.
        discounts = self._gamma ** index.fragments.rows[order]
        from_start = _sum_backwards(_fragment_sums(index, self._gamma)[order], discounts, later)
        #: For each fragment, the return of the step after it.
        self._after = np.zeros(len(order))
        self._after[order[later > 0]] = from_start[np.flatnonzero(later > 0) + 1]

    def of_chunk(self, chunk: int) -> RowReturns:
        """The returns of the selected rows of the chunk with this index."""
        index, gamma = self._index, self._gamma
        fragments, stretches, in_chunk = index.fragments, index.stretches, index.in_chunk(chunk)
        counts, last_rows = fragments.rows[in_chunk], fragments.last_row(in_chunk)
        rewards = rewards_of(index.chunks[chunk]).copy()
        rewards[last_rows] += gamma * self._after[in_chunk]
        later = np.repeat(last_rows, counts) - np.arange(len(rewards))
        returns = _sum_backwards(rewards, np.full(len(rewards), gamma), later)
        stretch = index.for_rows(chunk, index.stretch)
        last = stretches.last[stretch]
        steps_left = stretches.position[stretch] + stretches.rows[stretch] - ranges(index.position[in_chunk], counts)
        bootstrap = np.where(fragments.terminated[last], 0.0, gamma**steps_left)
        return RowReturns(returns, bootstrap, fragments.chunk[last], fragments.last_row(last))


def row_returns(scan: Scan, gamma: float) -> Array:
    """The discounted return of each of a scan's rows."""
    gamma = checked_gamma(gamma)
    require_rewards(scan)
    warn_of_n_step(scan)
    returns = Returns(index_trajectories(scan), gamma)
    by_chunk = (returns.of_chunk(number).returns for number, _ in each_chunk(scan.chunks, "Discounting"))
    return np.concatenate([np.empty(0), *by_chunk])


def trajectory_returns(index: Trajectories, gamma: float = 1.0) -> Array:
    """The rewards that each trajectory has, discounted to its first row. Missing steps count as 0."""
    since_first = index.fragments.t - index.first_t[index.trajectory]
    sums = _fragment_sums(index, checked_gamma(gamma)) * float(gamma) ** since_first
    return np.bincount(index.trajectory, sums, len(index)).astype(np.float64)


def _fragment_sums(index: Trajectories, gamma: float) -> Array:
    """Each fragment's rewards, discounted to its first row."""
    sums = np.zeros(len(index.fragments))
    for number, chunk in each_chunk(index.chunks, "Adding rewards"):
        in_chunk = index.in_chunk(number)
        rewards, counts = rewards_of(chunk), index.fragments.rows[in_chunk]
        if gamma != 1:
            rewards = rewards * (gamma ** np.arange(counts.max()))[ranges(np.zeros_like(counts), counts)]
        sums[in_chunk] = np.add.reduceat(rewards, index.fragments.start[in_chunk])
    return sums


def _has_rewards(chunk: Chunk) -> bool:
    """Whether a chunk has one number for each step under `rewards`."""
    column = chunk.footer.columns.get("rewards")
    return column is not None and not column.holds_objects and set(column.shape) <= {1}


def rewards_of(chunk: Chunk) -> Array:
    """The rewards of a chunk's selected rows as doubles, and NaN where a row has none. They may be read-only."""
    if not _has_rewards(chunk):
        return np.full(chunk.rows, np.nan)
    column = chunk.footer.columns["rewards"]
    if not column.shape and is_number(parse_dtype(column.dtype)):
        doubles = chunk.arrow(["rewards"])["rewards"].cast("float64", safe=False)
        return np.asarray(doubles.to_numpy(zero_copy_only=False))
    rewards: Array = np.ma.filled(chunk.numpy(["rewards"])["rewards"].astype(np.float64), np.nan)
    return rewards.reshape(-1)


def require_rewards(scan: Scan) -> None:
    if scan.chunks and not any(map(_has_rewards, scan.chunks)):
        raise QueryError(
            f"Returns need a column 'rewards' with one number for each step. The columns are: {', '.join(scan.names)}."
        )


def warn_of_n_step(scan: Scan) -> None:
    if (n_step := max((source.footer.transforms.get("n_step") or 1 for source in scan.sources), default=1)) > 1:
        warnings.warn(
            f"The rewards were recorded with n_step={n_step}, so each is a sum over several steps and returns "
            "come out too large. Record with n_step=1 for true returns.",
            RLRecordWarning,
            stacklevel=4,
        )


def checked_gamma(gamma: float) -> float:
    if not isinstance(gamma, numbers.Real) or not 0 <= float(gamma) <= 1:
        raise QueryError(f"gamma is {gamma!r}; expected a number from 0 to 1.")
    return float(gamma)


def _sum_backwards(values: Array, discounts: Array, later: Array) -> Array:
    """`sums[i] = values[i] + discounts[i] * sums[i + 1]`, over the `later[i]` elements after each.

    Each round doubles the reach. Unlike a cumulative sum divided by powers, that cannot overflow.
    """
    sums, discounts = values.astype(np.float64), discounts.astype(np.float64)
    reach, longest = 1, later.max(initial=0)
    with np.errstate(invalid="ignore"):
        while reach <= longest:
            sums[:-reach] += np.where(later[:-reach] >= reach, discounts[:-reach] * sums[reach:], 0.0)
            discounts[:-reach] = discounts[:-reach] * discounts[reach:]
            reach *= 2
    return sums
