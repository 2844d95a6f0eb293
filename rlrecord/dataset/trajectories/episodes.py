"""Stitched trajectories as arrays, one at a time.

A first pass over the key columns indexes only the trajectories that no single chunk holds whole. The
second pass reads each chunk once, and keeps no rows but those of such trajectories until they are done.
"""

import itertools
from collections.abc import ItemsView, Iterator, KeysView, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rlrecord.common.arguments import ColumnNames
from rlrecord.common.arrays import Array, changes, ranges
from rlrecord.dataset.chunk import Chunk
from rlrecord.dataset.scan import Scan
from rlrecord.dataset.tables import tables
from rlrecord.dataset.trajectories.fragments import NO_T, Cutter, Fragments
from rlrecord.dataset.trajectories.index import Trajectories, index_trajectories, needs_unselected_rows
from rlrecord.dataset.trajectories.stitching import stitch
from rlrecord.errors import QueryError
from rlrecord.format.batch import Id
from rlrecord.format.columns import Column
from rlrecord.format.decode import nest
from rlrecord.format.layout import CONTEXT_COLUMNS


class _NoSuchColumn(QueryError, KeyError):
    __str__ = QueryError.__str__


@dataclass(frozen=True, eq=False, repr=False)
class NamedArrays:
    """Gives its `columns` as a dict does."""

    columns: dict[str, Any]

    def __getitem__(self, name: str) -> Any:
        if name not in self.columns:
            raise _NoSuchColumn(f"There is no column {name!r}. The columns are: {', '.join(self.columns)}.")
        return self.columns[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.columns)

    def keys(self) -> KeysView[str]:
        return self.columns.keys()

    def items(self) -> ItemsView[str, Any]:
        return self.columns.items()


@dataclass(frozen=True, eq=False, repr=False)
class Trajectory(NamedArrays):
    """One agent's steps in one episode. `trajectory["obs"]` is a column, and `len` counts steps.

    Attributes:
        iteration: That of its last step.
        complete: Whether it has every step from the first to one that ends the episode.
    """

    eps_id: Id | None
    agent_id: Id | None
    policy_id: Id
    phase: str
    iteration: int | None
    length: int
    terminated: bool
    truncated: bool
    complete: bool

    def __len__(self) -> int:
        return self.length

    def __repr__(self) -> str:
        agent = "" if self.agent_id is None else f" of agent {self.agent_id!r}"
        end = "terminated" if self.terminated else "truncated" if self.truncated else "not ended"
        state = end if self.complete else f"{end}, incomplete"
        return f"<Trajectory {self.eps_id!r}{agent}: {self.length} steps, {state}; {', '.join(self.columns)}>"


class _TrajectoryRows(NamedTuple):
    """The rows of one trajectory in one chunk."""

    #: Where the last of them is, which orders the trajectories that a chunk finishes.
    last_start: int
    rows: slice | Array
    positions: Array
    #: Which of the two indexes it is in, and its number there.
    key: tuple[bool, int]
    facts: tuple[Any, ...]


def written_names(scan: Scan) -> list[str]:
    return [name for name in scan.names if name not in CONTEXT_COLUMNS]


def episodes(scan: Scan, columns: ColumnNames) -> Iterator[Trajectory]:
    """Each policy's trajectories have its own columns, in its own shapes. Mistakes raise now, not at the first."""
    names = written_names(scan) if columns is None else scan.resolve(columns)
    layouts = {}
    for policy_id in scan.policies:
        own = scan.narrow(policies=[policy_id])
        own_names = [name for name in names if name in own.names]
        layouts[str(policy_id)] = own_names, tables.common_columns(own, own_names)
    return _episodes(scan, layouts)


def _episodes(scan: Scan, layouts: Mapping[str, tuple[list[str], dict[str, Column]]]) -> Iterator[Trajectory]:
    id_columns = [source.footer.columns["eps_id"] for source in scan.sources if "eps_id" in source.footer.columns]
    ids_are_text = len({column.stored for column in id_columns}) > 1
    pending: dict[tuple[bool, int], list[tuple[Array, dict[str, Array]]]] = {}
    missing: dict[tuple[bool, int], int] = {}
    for chunk, pieces in _pieces_by_chunk(scan):
        names, columns = layouts[str(chunk.policy_id)]
        arrays = tables.chunk_arrays(chunk, columns, names)
        is_nested = any(column.nesting for column in columns.values())
        masked = [name for name, array in arrays.items() if np.ma.isMaskedArray(array)]
        for piece in pieces:
            # Copies, so that a trajectory that is kept does not keep its whole chunk.
            rows = piece.rows
            if isinstance(rows, slice):
                own = {name: array[rows].copy() for name, array in arrays.items()}
            else:
                own = {name: array.take(rows, 0) for name, array in arrays.items()}
            eps_id, agent_id, policy_id, phase, iteration, length, *flags = piece.facts
            if len(piece.positions) < length:
                pending.setdefault(piece.key, []).append((piece.positions.copy(), own))
                missing[piece.key] = missing.get(piece.key, length) - len(piece.positions)
                if missing[piece.key]:
                    continue
                del missing[piece.key]
                own = _joined(pending.pop(piece.key))
            elif masked:
                own |= {name: tables.concatenate([own[name]]) for name in masked}
            yield Trajectory(
                nest(own, columns) if is_nested else own,
                str(eps_id) if ids_are_text and eps_id is not None else eps_id,
                agent_id,
                policy_id,
                phase,
                None if iteration < 0 else iteration,
                length,
                *flags,
            )
        del arrays


def _joined(pieces: Sequence[tuple[Array, dict[str, Array]]]) -> dict[str, Array]:
    order = np.argsort(np.concatenate([positions for positions, _ in pieces]))
    is_in_order = bool((np.diff(order) == 1).all())
    joined = {name: tables.concatenate([arrays[name] for _, arrays in pieces]) for name in pieces[0][1]}
    return joined if is_in_order else {name: array[order] for name, array in joined.items()}


def _pieces_by_chunk(scan: Scan) -> Iterator[tuple[Chunk, list[_TrajectoryRows]]]:
    numbered = [(number, chunk) for number, chunk in enumerate(scan.chunks) if chunk.rows]
    if len(numbered) < 2 or needs_unselected_rows(scan):
        index = index_trajectories(scan)
        for number, chunk in numbered:
            yield chunk, sorted(_pieces(index, number, is_local=False), key=lambda piece: piece.last_start)
        return
    cutter = Cutter()

    def index_of(fragments: Fragments) -> Trajectories:
        return Trajectories(scan.chunks, cutter, fragments, stitch(fragments))

    def cut(number: int, chunk: Chunk, *, whole: bool) -> Fragments:
        fragments = cutter.cut(chunk, number)
        local = index_of(fragments)
        is_whole = local.complete[local.trajectory] & (fragments.t != NO_T)
        return fragments.take(np.flatnonzero(is_whole == whole))

    spanning = index_of(Fragments.join([cut(number, chunk, whole=False) for number, chunk in numbered]))
    for number, chunk in numbered:
        local = index_of(cut(number, chunk, whole=True))
        pieces = [*_pieces(local, number, is_local=True), *_pieces(spanning, number, is_local=False)]
        yield chunk, sorted(pieces, key=lambda piece: piece.last_start)


def _pieces(index: Trajectories, chunk: int, *, is_local: bool) -> Iterator[_TrajectoryRows]:
    own = index.in_chunk(chunk)
    if own.start == own.stop:
        return
    order = own.start + np.lexsort((index.position[own], index.trajectory[own]))
    starts, counts, positions = index.fragments.start[order], index.fragments.rows[order], index.position[order]
    firsts = np.flatnonzero(changes(index.trajectory[order]))
    numbers = index.trajectory[order[firsts]]
    rows, places = ranges(starts, counts), ranges(positions, counts)
    bounds = itertools.pairwise([*(np.cumsum(counts) - counts)[firsts].tolist(), len(rows)])
    last_starts = np.maximum.reduceat(starts, firsts).tolist()
    is_single = (np.diff(firsts, append=len(order)) == 1).tolist()
    found = zip(bounds, last_starts, is_single, numbers.tolist(), _facts(index, numbers), strict=True)
    for (first, stop), last_start, is_one_range, number, facts in found:
        own_rows = slice(last_start, last_start + stop - first) if is_one_range else rows[first:stop]
        yield _TrajectoryRows(last_start, own_rows, places[first:stop], (is_local, number), facts)


def _facts(index: Trajectories, numbers: Array) -> Iterator[tuple[Any, ...]]:
    """The attributes of each `Trajectory`."""
    actors = [index.actors[code] for code in index.actor[numbers].tolist()]
    arrays = (index.iteration, index.length, index.terminated, index.truncated, index.complete)
    return zip(
        index.eps_id.take(numbers).to_pylist(),
        (actor.agent_id for actor in actors),
        (actor.policy_id for actor in actors),
        (actor.phase for actor in actors),
        *(array[numbers].tolist() for array in arrays),
        strict=True,
    )
