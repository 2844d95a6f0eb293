"""Sums of rewards: for each trajectory, and discounted for each row."""

import numbers
import warnings
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from rlrecord.common.arrays import Array, ranges
from rlrecord.dataset.chunk import Chunk
from rlrecord.dataset.memo import are_few, map_chunks, remembered
from rlrecord.dataset.progress import each_chunk
from rlrecord.dataset.scan import Scan
from rlrecord.dataset.trajectories.early_ends import warn_of_early_ends
from rlrecord.dataset.trajectories.fragments import run_bounds
from rlrecord.dataset.trajectories.index import Spans, Trajectories, index_trajectories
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
    """Discounted returns, a chunk at a time and in any order. Building it reads `rewards` once or twice."""

    def __init__(self, index: Trajectories, gamma: float) -> None:
        warn_of_early_ends(index)
        self._index, self._gamma = index, checked_gamma(gamma)
        order, stretch = index.order, index.stretch[index.order]
        later = np.searchsorted(stretch, stretch, "right") - np.arange(len(order)) - 1  # Fragments left in the stretch.
        discounts = self._gamma ** index.fragments.rows[order]
        sums = np.zeros(len(order))
        for spans, span_sums in _span_sums(index, self._gamma):
            np.add.at(sums, spans.fragment, span_sums * self._gamma**spans.skipped)
        from_start = _sum_backwards(sums[order], discounts, later)
        after = np.zeros(len(order))
        after[order[later > 0]] = from_start[np.flatnonzero(later > 0) + 1]
        #: For each chunk and each fragment with rows in it, the return of the step after those rows.
        self._after: dict[int, Array] = {}
        if index.interleaving is None:
            self._after = {
                number: after[index.in_chunk(number)] for number in np.unique(index.fragments.chunk).tolist()
            }
            return
        # Interleaved fragments reach over many chunks, so each chunk hands its first returns to those before it.
        for from_end, _ in each_chunk(index.chunks[::-1], "Discounting"):
            number = len(index.chunks) - 1 - from_end
            spans = index.spans(number)
            fragments, first = np.unique(spans.fragment, return_index=True)
            self._after[number] = after[fragments]
            after[fragments] = self._discounted(number, spans)[spans.start[first]]

    def of_chunk(self, chunk: int) -> RowReturns:
        """The returns of the selected rows of the chunk with this index."""
        index, gamma = self._index, self._gamma
        fragments, stretches, spans = index.fragments, index.stretches, index.spans(chunk)
        returns = self._discounted(chunk, spans)
        stretch = np.repeat(index.stretch[spans.fragment], spans.rows)
        last = stretches.last[stretch]
        steps_left = stretches.position[stretch] + stretches.rows[stretch] - spans.counting_from(index.position)
        bootstrap = np.where(fragments.terminated[last], 0.0, gamma**steps_left)
        return RowReturns(returns, bootstrap, fragments.chunk[last], fragments.last_row(last))

    def _discounted(self, chunk: int, spans: Spans) -> Array:
        if not len(spans.rows):
            return np.empty(0)
        order = np.argsort(spans.fragment, kind="stable")
        rows = slice(None) if self._index.interleaving is None else ranges(spans.start[order], spans.rows[order])
        stops = np.cumsum(spans.rows[order])[run_bounds(spans.fragment[order])[1:] - 1]
        rewards = rewards_of(self._index.chunks[chunk])[rows].copy()
        rewards[stops - 1] += self._gamma * self._after[chunk]
        later = np.repeat(stops - 1, np.diff(stops, prepend=0)) - np.arange(len(rewards))
        returns = np.empty(len(rewards))
        returns[rows] = _sum_backwards(rewards, np.full(len(rewards), self._gamma), later)
        return returns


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
    gamma, returns = checked_gamma(gamma), np.zeros(len(index))
    warn_of_early_ends(index)
    for spans, sums in _span_sums(index, gamma):
        trajectory = index.trajectory[spans.fragment]
        if gamma != 1:
            sums = sums * gamma ** (index.fragments.t[spans.fragment] + spans.skipped - index.first_t[trajectory])
        with np.errstate(invalid="ignore", over="ignore"):
            np.add.at(returns, trajectory, sums)
    return returns


def _span_sums(index: Trajectories, gamma: float) -> Iterator[tuple[Spans, Array]]:
    """The spans of each chunk, and each one's rewards, discounted to its first row."""

    def with_sums(number: int, chunk: Chunk) -> tuple[Spans, Array]:
        spans = index.spans(number)
        work = partial(_sums_of, chunk, spans, gamma)
        is_remembered = are_few(len(spans.start), chunk)
        return spans, remembered(chunk, ("sums", gamma, spans.start.tobytes()), work) if is_remembered else work()

    return map_chunks(with_sums, index.chunks, "Adding rewards")


def _sums_of(chunk: Chunk, spans: Spans, gamma: float) -> Array:
    rewards = rewards_of(chunk)
    if gamma != 1:
        rewards = rewards * (gamma ** np.arange(spans.rows.max()))[ranges(np.zeros_like(spans.rows), spans.rows)]
    return np.asarray(np.add.reduceat(rewards, spans.start))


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
