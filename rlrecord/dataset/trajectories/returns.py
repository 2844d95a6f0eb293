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
    """For each selected row of a chunk. The value target is `returns + bootstrap * V(new_obs of the last step)`.

    Attributes:
        returns: The discounted rewards from this step to the last of its stretch, so never across a gap.
        bootstrap: Gamma to the power of those steps, or 0 if the last one terminated the episode. One that
            was truncated, or is merely the last so far, did not.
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
        later = np.searchsorted(stretch, stretch, "right") - np.arange(len(order)) - 1
        discounts = self._gamma ** index.fragments.rows[order]
        from_start = _sum_backwards(fragment_sums(index, self._gamma)[order], discounts, later)
        #: For each fragment, the return of the step after it.
        self._after = np.zeros(len(order))
        self._after[order[later > 0]] = from_start[np.flatnonzero(later > 0) + 1]

    def of_chunk(self, chunk: int) -> RowReturns:
        index, gamma = self._index, self._gamma
        fragments, stretches, own = index.fragments, index.stretches, index.in_chunk(chunk)
        fragment, _, position = index.rows_of(chunk)
        stops = fragments.start[own] + fragments.rows[own]
        rewards = rewards_of(index.chunks[chunk]).copy()
        rewards[stops - 1] += gamma * self._after[own]
        later = np.repeat(stops, fragments.rows[own]) - np.arange(len(rewards)) - 1
        stretch = index.stretch[fragment]
        last = stretches.last[stretch]
        steps = stretches.position[stretch] + stretches.rows[stretch] - position
        return RowReturns(
            _sum_backwards(rewards, np.full(len(rewards), gamma), later),
            np.where(fragments.terminated[last], 0.0, gamma**steps),
            fragments.chunk[last],
            fragments.start[last] + fragments.rows[last] - 1,
        )


def row_returns(scan: Scan, gamma: float) -> Array:
    gamma = checked_gamma(gamma)
    require_rewards(scan)
    warn_of_n_step(scan)
    returns = Returns(index_trajectories(scan), gamma)
    pieces = (returns.of_chunk(number).returns for number, _ in each_chunk(scan.chunks, "Discounting"))
    return np.concatenate([np.empty(0), *pieces])


def trajectory_returns(index: Trajectories, gamma: float = 1.0) -> Array:
    """The rewards that each trajectory has, discounted to its first row. Missing steps count as 0."""
    since_first = index.fragments.t - index.first_t[index.trajectory]
    sums = fragment_sums(index, checked_gamma(gamma)) * float(gamma) ** since_first
    return np.bincount(index.trajectory, sums, len(index)).astype(np.float64)


def fragment_sums(index: Trajectories, gamma: float) -> Array:
    sums = np.zeros(len(index.fragments))
    for number, chunk in each_chunk(index.chunks, "Adding rewards"):
        own = index.in_chunk(number)
        rewards, counts = rewards_of(chunk), index.fragments.rows[own]
        if gamma != 1:
            rewards = rewards * (gamma ** np.arange(counts.max()))[ranges(np.zeros_like(counts), counts)]
        sums[own] = np.add.reduceat(rewards, index.fragments.start[own])
    return sums


def has_rewards(chunk: Chunk) -> bool:
    """Whether it has one number for each step under `rewards`."""
    column = chunk.footer.columns.get("rewards")
    return column is not None and column.dtype != "object" and set(column.shape) <= {1}


def rewards_of(chunk: Chunk) -> Array:
    """As doubles, and NaN where a row has none. It may be read-only."""
    if not has_rewards(chunk):
        return np.full(chunk.rows, np.nan)
    column = chunk.footer.columns["rewards"]
    if not column.shape and is_number(parse_dtype(column.dtype)):
        stored: Array = chunk.arrow(["rewards"])["rewards"].cast("float64", safe=False).to_numpy(zero_copy_only=False)
        return stored
    rewards: Array = np.ma.filled(chunk.numpy(["rewards"])["rewards"].astype(np.float64), np.nan)
    return rewards.reshape(-1)


def require_rewards(scan: Scan) -> None:
    if scan.chunks and not any(map(has_rewards, scan.chunks)):
        raise QueryError(
            f"Returns need a column 'rewards' with one number for each step. The columns are: {', '.join(scan.names)}."
        )


def warn_of_n_step(scan: Scan) -> None:
    transforms = (source.footer.policy.get("transforms") or {} for source in scan.sources)
    if (n_step := max((own.get("n_step") or 1 for own in transforms), default=1)) > 1:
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
