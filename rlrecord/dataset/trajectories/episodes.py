"""Stitched trajectories as arrays, one at a time.

A first pass over the key columns indexes only the trajectories that no single chunk holds whole. The
second pass reads each chunk once, and keeps no rows but those of such trajectories, which wait in `Unfinished`.
"""

import contextlib
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from rlrecord.common.arguments import ColumnNames
from rlrecord.common.arrays import Array, ranges
from rlrecord.dataset.described import describe_sources
from rlrecord.dataset.scan import Scan
from rlrecord.dataset.tables import tables
from rlrecord.dataset.trajectories.fragments import NO_T, Cutter, Fragments, run_bounds
from rlrecord.dataset.trajectories.index import Trajectories, index_trajectories, needs_unselected_rows
from rlrecord.dataset.trajectories.interleaving import Tally
from rlrecord.dataset.trajectories.trajectory import ScanLink, Trajectory, make_trajectory
from rlrecord.dataset.trajectories.unfinished import Files, Unfinished
from rlrecord.format.columns import Column
from rlrecord.format.decode import nest

#: By policy as text, the names of the columns that are read, and how the written ones among them are stored.
_ColumnsByPolicy = Mapping[str, tuple[list[str], dict[str, Column]]]


class _TrajectoryRows(NamedTuple):
    """The rows of one trajectory in one chunk.

    Attributes:
        last_start: The row at which its last span here starts. It orders the trajectories that a chunk finishes.
        rows, positions: Its rows among the chunk's selected ones, and how many of its rows precede each.
        trajectory: Its number in its index.
        attributes: The fields of its `Trajectory` after `columns`.
    """

    last_start: int
    rows: slice | Array
    positions: Array
    trajectory: int
    attributes: tuple[Any, ...]


def episodes(scan: Scan, columns: ColumnNames) -> Iterator[Trajectory]:
    """Stream a scan's trajectories, each with the columns and shapes of its own policy.

    This is not a generator itself, so that a wrong column raises at the call and not at the first trajectory.
    """
    return _episodes(scan, columns_by_policy(scan, columns))


def has_text_ids(scan: Scan) -> bool:
    """Whether the files disagree on the type of `eps_id`, so that only text holds all."""
    id_columns = (source.footer.columns.get("eps_id") for source in scan.unlike_sources)
    return len({column.stored for column in id_columns if column}) > 1


def columns_by_policy(scan: Scan, columns: ColumnNames) -> _ColumnsByPolicy:
    names = scan.written_names if columns is None else scan.resolve(columns)
    by_policy = {}
    for policy_id in scan.policies:
        sources = [source for source in scan.unlike_sources if str(source.footer.policy_id) == str(policy_id)]
        of_policy = Scan([(source, group) for source in sources for group in range(len(source.footer.row_groups))])
        present = [name for name in names if name in of_policy.names]
        by_policy[str(policy_id)] = present, tables.common_columns(of_policy, present)
    return by_policy


def _episodes(scan: Scan, by_policy: _ColumnsByPolicy) -> Iterator[Trajectory]:
    links = map(partial(ScanLink, scan), itertools.count())
    scan = scan.without_empty_chunks()
    if not scan.chunks:
        return
    ids_are_text = has_text_ids(scan)
    descriptions = describe_sources(scan, scan.chunks)
    meanings = [descriptions[id(chunk.source)] for chunk in scan.chunks]
    index, index_whole = _indexes(scan)
    with contextlib.closing(Unfinished(index, meanings, _row_bytes(scan, by_policy))) as unfinished:
        for number, chunk in enumerate(scan.chunks):
            whole = [(meanings[number], slice(None))]
            names, columns = by_policy[str(chunk.policy_id)]
            arrays = tables.chunk_arrays(chunk, columns, names)
            is_nested = any(column.nesting for column in columns.values())
            masked = [name for name, array in arrays.items() if np.ma.isMaskedArray(array)]
            in_chunk, far = _trajectory_rows(index, number, unfinished.first_far(number))
            unfinished.shelve(number, arrays, *far)
            if index_whole is not None:
                local = index_whole(number)
                in_chunk += _trajectory_rows(local, number, len(local))[0]
            in_chunk.sort(key=operator.attrgetter("last_start"))
            for _, rows, positions, trajectory, attributes in in_chunk:
                *_, length, _terminated, _truncated, _complete = attributes
                # Copies, so that a trajectory that is kept does not keep its whole chunk.
                if isinstance(rows, slice):
                    steps = {name: array[rows].copy() for name, array in arrays.items()}
                else:
                    steps = {name: array.take(rows, 0) for name, array in arrays.items()}
                files: Files = whole
                if len(positions) < length:
                    if (finished := unfinished.add(trajectory, number, positions, steps)) is None:
                        continue
                    steps, files = finished
                elif masked:  # `concatenate` drops the mask of a column that none of these steps lacks.
                    steps |= {name: tables.concatenate([steps[name]]) for name in masked}
                steps = nest(steps, columns) if is_nested else steps
                yield make_trajectory(steps, attributes, files, columns, ids_are_text, next(links))
            del arrays


def _row_bytes(scan: Scan, by_policy: _ColumnsByPolicy) -> dict[str, int]:
    """By policy, about the most that a row of these columns takes."""
    sizes: dict[str, int] = {}
    for chunk in scan.chunks:
        policy = str(chunk.policy_id)
        columns = by_policy[policy][1].values()
        size = sum(column.row_bytes for column in columns)
        if any(column.holds_objects or column.is_ragged for column in columns):
            size += chunk.source.group_bytes(chunk.group) // chunk.footer.group_rows[chunk.group]
        sizes[policy] = max(sizes.get(policy, 0), size)
    return sizes


def _indexes(scan: Scan) -> tuple[Trajectories, Callable[[int], Trajectories] | None]:
    """An index with at least the trajectories that reach over several chunks. Every chunk must have rows.

    If it lacks the others, it comes with a function that indexes those in the chunk with a given number.
    """
    cutter, has_guesses = Cutter(), False

    def cut(number: int, *, whole: bool) -> Fragments:
        """A chunk's fragments of the trajectories that it holds whole, or else all its others."""
        nonlocal has_guesses
        fragments = cutter.cut(scan.chunks[number], number)
        local = Trajectories(scan.chunks, cutter, fragments)
        has_guesses = has_guesses or (not whole and bool(local.is_guessed.any()))
        is_whole = local.complete[local.trajectory] & (fragments.t != NO_T)
        # Steps that were written before the start of their trajectory may end an earlier episode with the same id.
        before_start = np.arange(len(fragments)) < local.first[local.trajectory]
        is_whole &= ~np.isin(local.trajectory, local.trajectory[before_start])
        return fragments.take(np.flatnonzero(is_whole == whole))

    if len(scan.chunks) > 1 and not needs_unselected_rows(scan):
        cuts, tally = [], Tally()
        for number in range(len(scan.chunks)):
            cuts.append(cut(number, whole=False))
            tally.add(cuts[-1])
            if tally.is_interleaved:  # Only the whole index joins fragments.
                break
        else:
            spanning = Trajectories(scan.chunks, cutter, Fragments.join(cuts))
            # Only the whole index checks guesses. And steps from a later `t` may continue a trajectory that looked
            # whole in its chunk, since n-step learning flags the last n steps.
            if not (has_guesses or spanning.is_guessed.any() or spanning.first_t.any()):
                return spanning, lambda number: Trajectories(scan.chunks, cutter, cut(number, whole=True))
    return index_trajectories(scan), None


def _trajectory_rows(index: Trajectories, chunk: int, first_far: int) -> tuple[list[_TrajectoryRows], list[Array]]:
    """Where each trajectory before `first_far` lies in a chunk; and the rows of the rest, as `shelve` takes them."""
    spans = index.spans(chunk)
    trajectory, position = index.trajectory[spans.fragment], index.position[spans.fragment] + spans.skipped
    order = np.lexsort((position, trajectory))
    starts, counts, trajectory = spans.start[order], spans.rows[order], trajectory[order]
    all_rows, positions = ranges(starts, counts), ranges(position[order], counts)
    near = int(np.searchsorted(trajectory, first_far))
    near_rows = int(counts[:near].sum())
    far = [all_rows[near_rows:], np.repeat(trajectory[near:], counts[near:]), positions[near_rows:]]
    span_bounds = run_bounds(trajectory[:near])
    numbers = trajectory[span_bounds[:-1]]
    bounds = itertools.pairwise(np.append(0, np.cumsum(counts))[span_bounds].tolist())
    last_starts = np.maximum.reduceat(starts[:near], span_bounds[:-1]).tolist()
    is_single = (np.diff(span_bounds) == 1).tolist()
    described = zip(bounds, last_starts, is_single, numbers.tolist(), attributes_of(index, numbers), strict=True)
    found = []
    for (first, stop), last_start, is_one_span, number, attributes in described:
        rows = slice(last_start, last_start + stop - first) if is_one_span else all_rows[first:stop]
        found.append(_TrajectoryRows(last_start, rows, positions[first:stop], number, attributes))
    return found, far


def attributes_of(index: Trajectories, numbers: Array) -> Iterator[tuple[Any, ...]]:
    """For each of these trajectories, the fields of its `Trajectory` after `columns`."""
    actors = [index.actors[code] for code in index.actor[numbers].tolist()]
    return zip(
        index.fragments.eps_id.take(index.first[numbers]).to_pylist(),
        (actor.agent_id for actor in actors),
        (actor.policy_id for actor in actors),
        (actor.phase for actor in actors),
        (None if iteration < 0 else iteration for iteration in index.iteration[numbers].tolist()),
        *(array[numbers].tolist() for array in (index.length, index.terminated, index.truncated, index.complete)),
        strict=True,
    )
