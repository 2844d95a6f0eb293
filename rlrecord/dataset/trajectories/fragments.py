"""Cutting chunks into fragments: adjacent rows that are consecutive steps of one trajectory."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rlrecord.common.arrays import Array, changes
from rlrecord.dataset.chunk import Chunk
from rlrecord.format.batch import Id

#: The `t` of rows that have none.
NO_T = np.iinfo(np.int64).min

_NUMBERS = ("t", "terminateds", "dones", "truncateds")


class Actor(NamedTuple):
    """Whose steps these are. `agent_index` stands in only where there is no `agent_id`."""

    policy_id: Id
    phase: str
    agent_id: Id | None
    agent_index: int | None


@dataclass(frozen=True)
class Fragments:
    """An array for each field, with an element for each fragment.

    Attributes:
        chunk: An index into the scan's chunks.
        start, rows: Its range among that chunk's selected rows.
        t: Of its first row.
        actor: An index into the cutter's actors.
        writer: An index into the cutter's writers, among which each batch of a learner counts as one.
        written_at: Of its first row, in microseconds.
        stays_with_writer: Whether no other writer can have continued its episode.
        began_earlier: Whether conversion left its `t` null, because the recording lacks its episode's start.
        iteration: Of its last row, or -1 for none.
        terminated, truncated: Of its last row.
        eps_id: An Arrow array, null where there is none.
    """

    chunk: Array
    start: Array
    rows: Array
    t: Array
    actor: Array
    writer: Array
    written_at: Array
    stays_with_writer: Array
    began_earlier: Array
    iteration: Array
    terminated: Array
    truncated: Array
    eps_id: Any

    def __len__(self) -> int:
        return len(self.chunk)

    @property
    def ended(self) -> Array:
        ended: Array = self.terminated | self.truncated
        return ended

    def take(self, indices: Array) -> "Fragments":
        return Fragments(*(getattr(self, field.name).take(indices) for field in fields(self)))

    @classmethod
    def join(cls, pieces: Sequence["Fragments"]) -> "Fragments":
        kinds = (np.int32, np.int32, np.int32, np.int64, np.int32, np.int32, np.int64, bool, bool, np.int64, bool, bool)
        arrays = {
            field.name: np.concatenate([np.empty(0, kind), *(getattr(piece, field.name) for piece in pieces)])
            for field, kind in zip(fields(cls), kinds, strict=False)
        }
        types = {piece.eps_id.type for piece in pieces if len(piece)} - {pa.null()} or {pa.int64()}
        common = types.pop() if len(types) == 1 else pa.string()
        ids = [pa.array([], common), *(piece.eps_id.cast(common) for piece in pieces)]
        return cls(**arrays, eps_id=pa.concat_arrays(ids))


class Cutter:
    """Cuts chunks by their key columns alone, and numbers the actors and writers that it meets."""

    def __init__(self) -> None:
        self._actors: dict[Actor, int] = {}
        self._writers: dict[tuple[str, int | None], int] = {}

    @property
    def actors(self) -> list[Actor]:
        return list(self._actors)

    @property
    def writers(self) -> list[str]:
        return [writer_id for writer_id, _ in self._writers]

    def cut(self, chunk: Chunk, number: int) -> Fragments:
        if not chunk.rows:
            return Fragments.join([])
        part = part_of_rows(chunk)
        arrays = chunk.arrow(["eps_id", *_NUMBERS])
        t = _numbers(arrays.get("t"), len(part), NO_T)
        terminated = _flags(arrays.get("terminateds", arrays.get("dones")), len(part))
        truncated = _flags(arrays.get("truncateds"), len(part))
        eps_id = _scalars(arrays.get("eps_id"))
        eps_id = pa.nulls(len(part)) if eps_id is None else eps_id
        has_id = eps_id.is_valid().to_numpy(zero_copy_only=False)
        actor = self._actors_of(chunk, part)
        writer, written_at = self._writers_of(chunk, part)

        goes_on = (actor[1:] == actor[:-1]) & (writer[1:] == writer[:-1]) & (has_id[1:] == has_id[:-1])
        goes_on &= t[1:] == np.where(t[:-1] == NO_T, NO_T, t[:-1] + 1)
        if has_id.any():
            goes_on &= pc.equal(eps_id[1:], eps_id[:-1]).fill_null(True).to_numpy(zero_copy_only=False)
        # N-step learning flags the last n steps, so `eps_id` and `t` together overrule a flag.
        goes_on &= (~(terminated | truncated) | (has_id & (t != NO_T)))[:-1]
        start = np.flatnonzero(np.append(True, ~goes_on))
        last = np.append(start[1:], len(part)) - 1
        origin = chunk.footer.origin
        return Fragments(
            np.full(len(start), number, np.int32),
            start.astype(np.int32),
            (last - start + 1).astype(np.int32),
            t[start],
            actor[start],
            writer[start],
            written_at[start],
            np.full(len(start), origin.episodes_stay_with_writer),
            (t[start] == NO_T) & (origin.null_t_began_earlier and "t" in arrays),
            iterations_of_parts(chunk)[part[last]],
            terminated[last],
            truncated[last],
            eps_id.take(start),
        )

    def _writers_of(self, chunk: Chunk, part: Array) -> tuple[Array, Array]:
        """Each row's writer, and when it was written."""
        footer = chunk.footer
        batches_are_draws = footer.origin.batches_are_draws
        if footer.run.get("compacted"):
            # The file has a writer of its own, but its rows remember theirs.
            stored = chunk.arrow(["writer_id", "batch_id", "written_at"])
            names, batch_ids = stored["writer_id"].dictionary_encode(), stored["batch_id"].to_numpy()
            written_at = stored["written_at"].to_numpy()
            is_first = changes(names.indices.to_numpy(), batch_ids)
            part = np.cumsum(is_first) - 1
            first = np.flatnonzero(is_first)
            origins = list(zip(stored["writer_id"].take(first).to_pylist(), batch_ids[first].tolist(), strict=True))
        else:
            entries = footer.row_groups[chunk.group]
            written_at = np.array([entry.written_at for entry in entries], np.int64)[part]
            if not batches_are_draws:
                writer = self._writers.setdefault((footer.writer_id, None), len(self._writers))
                return np.full(len(part), writer, np.int32), written_at
            origins = [(footer.writer_id, entry.batch_id) for entry in entries]
        keys = ((writer_id, batch_id if batches_are_draws else None) for writer_id, batch_id in origins)
        return np.array([self._writers.setdefault(key, len(self._writers)) for key in keys], np.int32)[part], written_at

    def _actors_of(self, chunk: Chunk, part: Array) -> Array:
        entries = chunk.footer.row_groups[chunk.group]
        real = {None if agent is None else str(agent): agent for entry in entries for agent in entry.agents}
        if len(real) == 1 and None not in real and len({entry.phase for entry in entries}) == 1:
            only = Actor(chunk.policy_id, entries[0].phase, next(iter(real.values())), None)
            return np.full(len(part), self._actors.setdefault(only, len(self._actors)), np.int32)
        code_of = {agent: code for code, agent in enumerate(real)}
        if any(len(entry.agents) > 1 for entry in entries):
            names = pa.array(list(real), pa.string())
            agent = pc.index_in(chunk.arrow(["agent_id"])["agent_id"], names).to_numpy()
        else:
            firsts = [entry.agents[0] if entry.agents else None for entry in entries]
            agent = np.array([code_of.get(None if first is None else str(first), 0) for first in firsts])[part]
        index = np.full(len(part), NO_T)
        if None in real and "agent_index" in chunk.footer.columns:
            stored = _numbers(chunk.arrow(["agent_index"])["agent_index"], len(part), NO_T)
            index = np.where(agent == code_of[None], stored, NO_T)
        is_eval = np.array([entry.phase == "eval" for entry in entries])[part]
        first = np.flatnonzero(changes(agent, index, is_eval))
        keys = np.column_stack([agent[first], index[first], is_eval[first]])
        order = np.lexsort(keys.T)
        is_new = changes(*keys[order].T)
        agents = list(real.values())
        found = [
            Actor(chunk.policy_id, "eval" if in_eval else "train", agents[code], None if own == NO_T else own)
            for code, own, in_eval in keys[order[is_new]].tolist()
        ]
        numbers = np.array([self._actors.setdefault(actor, len(self._actors)) for actor in found], np.int32)
        of_run = np.empty(len(first), np.int32)
        of_run[order] = numbers[np.cumsum(is_new) - 1]
        return np.repeat(of_run, np.diff(first, append=len(part)))


def part_of_rows(chunk: Chunk) -> Array:
    """For each selected row, the index of its part among all those of the row group."""
    entries = chunk.footer.row_groups[chunk.group]
    part = np.repeat(np.arange(len(entries)), [entry.rows for entry in entries])
    mask = chunk.mask
    return part if mask is None else part[mask]


def iterations_of_parts(chunk: Chunk) -> Array:
    entries = chunk.footer.row_groups[chunk.group]
    return np.array([-1 if entry.iteration is None else entry.iteration for entry in entries], np.int64)


def _scalars(array: pa.Array | None) -> pa.Array | None:
    """A column with one value in each row, also if it was written as `[rows, 1]`."""
    if array is None or not pa.types.is_nested(array.type):
        return array
    return pc.list_element(array, 0) if pc.all(pc.equal(pc.list_value_length(array), 1)).as_py() else None


def _flags(stored: pa.Array | None, rows: int) -> Array:
    if stored is not None and stored.type == pa.bool_() and not stored.null_count:
        return np.asarray(stored.to_numpy(zero_copy_only=False))
    flags: Array = _numbers(stored, rows, 0) != 0
    return flags


def _numbers(stored: pa.Array | None, rows: int, missing: int) -> Array:
    """As whole numbers. A column of anything else, such as a `t` in seconds, counts as missing."""
    array = _scalars(stored)
    if array is not None and pa.types.is_primitive(array.type):
        try:
            numbers: Array = array.cast(pa.int64()).fill_null(missing).to_numpy()
            return numbers
        except pa.ArrowInvalid:
            pass
    return np.full(rows, missing, np.int64)
