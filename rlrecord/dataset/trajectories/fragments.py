"""Cutting chunks into fragments: adjacent rows that are consecutive steps of one trajectory."""

import contextlib
import threading
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rlrecord.common.arrays import Array, changes
from rlrecord.dataset.chunk import Chunk
from rlrecord.dataset.dataset_ids import dataset_id
from rlrecord.format.batch import Id
from rlrecord.format.leaves import END_FLAGS

#: The `t` of rows that have none.
NO_T = np.iinfo(np.int64).min

_KEY_COLUMNS = ("eps_id", "t", "terminateds", "dones", "truncateds")
_termination_counts: weakref.WeakKeyDictionary[Chunk, int] = weakref.WeakKeyDictionary()


class Actor(NamedTuple):
    """Whose steps these are. `agent_index` stands in only where there is no `agent_id`.

    Each run of each dataset has actors of its own, so no trajectory has steps of two. See `dataset_ids.py`.
    """

    policy_id: Id
    phase: str
    agent_id: Id | None
    agent_index: int | None
    run_id: str
    dataset_id: str


@dataclass(frozen=True)
class Fragments:
    """An array for each field, with an element for each fragment.

    As they are cut, each one's rows are adjacent. `interleaving` may join them into longer ones, whose rows are not.

    Attributes:
        chunk: The chunk with its last row, as an index into the scan's chunks.
        stop: The row after that one, among the chunk's selected rows.
        rows: How many rows it has.
        t: The `t` of its first row, or `NO_T`.
        actor: An index into the cutter's actors.
        writer: An index into the cutter's writers, among which each batch of a learner counts as one.
        written_at: When its first row was written, in microseconds.
        stays_with_writer: Whether no other writer can have continued its episode.
        began_earlier: Whether conversion left its `t` null, because the recording lacks its episode's start.
        iteration: The iteration of its last row, or -1 for none.
        terminated, truncated: The flags of its last row.
        eps_id: Its episode's id. This field is an Arrow array, which is null where the data has no id.
    """

    chunk: Array
    stop: Array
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
        return np.asarray(self.terminated | self.truncated)

    @property
    def is_keyed(self) -> Array:
        """Which have both an `eps_id` and a `t`. The others can be joined only by the order of writing."""
        return np.asarray((self.t != NO_T) & self.eps_id.is_valid().to_numpy(zero_copy_only=False))

    def last_row(self, which: Array | slice) -> Array:
        """For each of these fragments, its last row among its chunk's selected rows."""
        return np.asarray(self.stop[which] - 1)

    def take(self, indices: Array) -> "Fragments":
        return Fragments(*(getattr(self, field.name).take(indices) for field in fields(self)))

    @classmethod
    def join(cls, cuts: Sequence["Fragments"]) -> "Fragments":
        """The fragments of several chunks, end to end. Ids of different types become text."""
        kinds = (np.int32, np.int32, np.int32, np.int64, np.int32, np.int32, np.int64, bool, bool, np.int64, bool, bool)
        arrays = {
            field.name: np.concatenate([np.empty(0, kind), *(getattr(cut, field.name) for cut in cuts)])
            for field, kind in zip(fields(cls), kinds, strict=False)
        }
        types = {cut.eps_id.type for cut in cuts if len(cut)} - {pa.null()} or {pa.null()}
        common = types.pop() if len(types) == 1 else pa.string()
        ids = [pa.array([], common), *(cut.eps_id.cast(common) for cut in cuts if len(cut))]
        return cls(**arrays, eps_id=pa.concat_arrays(ids))


class Cutter:
    """Cuts chunks by their key columns alone, and numbers the actors and writers that it meets, on any thread."""

    def __init__(self) -> None:
        self._actors: dict[Actor, int] = {}
        self._writers: dict[tuple[str, int | None], int] = {}
        self._lock = threading.Lock()

    @property
    def actors(self) -> list[Actor]:
        return list(self._actors)

    @property
    def writers(self) -> list[str]:
        return [writer_id for writer_id, _ in self._writers]

    def cut(self, chunk: Chunk, number: int) -> Fragments:
        """The fragments of a chunk that has selected rows. `number` is its index among the scan's chunks."""
        part = chunk.part_of_rows()
        arrays = chunk.arrow(_KEY_COLUMNS)
        t = _numbers(arrays.get("t"), len(part), NO_T)
        terminated = _terminations(arrays, len(part))
        _termination_counts[chunk] = int(np.count_nonzero(terminated))
        truncated = _flags(arrays.get("truncateds"), len(part))
        eps_id = _scalars(arrays.get("eps_id"))
        eps_id = pa.nulls(len(part)) if eps_id is None else eps_id
        has_id = eps_id.is_valid().to_numpy(zero_copy_only=False)
        actor = self._actors_of(chunk, part)
        writer, written_at = self._writers_of(chunk, part)

        goes_on = (actor[1:] == actor[:-1]) & (writer[1:] == writer[:-1]) & (has_id[1:] == has_id[:-1])
        goes_on &= t[1:] == np.where(t[:-1] == NO_T, NO_T, t[:-1] + 1)
        if (mask := chunk.mask) is not None:
            # The rows that a filter leaves out still part their neighbours, as they do in the whole dataset.
            goes_on &= np.diff(np.flatnonzero(mask)) == 1
        if has_id.any():
            goes_on &= pc.equal(eps_id[1:], eps_id[:-1]).fill_null(True).to_numpy(zero_copy_only=False)
        # N-step learning flags the last n steps, so `eps_id` and `t` together overrule a flag.
        goes_on &= (~(terminated | truncated) | (has_id & (t != NO_T)))[:-1]
        start = np.flatnonzero(np.append(True, ~goes_on))
        last = np.append(start[1:], len(part)) - 1
        origin = chunk.footer.origin
        return Fragments(
            np.full(len(start), number, np.int32),
            (last + 1).astype(np.int32),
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

    def _number(self, numbers: dict[Any, int], key: Any) -> int:
        with self._lock:
            return numbers.setdefault(key, len(numbers))

    def _writers_of(self, chunk: Chunk, part: Array) -> tuple[Array, Array]:
        """Each row's index into `writers`, and when it was written."""
        footer, entries = chunk.footer, chunk.all_entries
        batches_are_draws = footer.origin.batches_are_draws
        if footer.run.get("compacted"):
            # The file has a writer of its own, but its rows remember theirs.
            stored = chunk.arrow(["writer_id", "batch_id", "written_at"])
            names, batch_ids = stored["writer_id"].dictionary_encode(), stored["batch_id"].to_numpy()
            written_at = stored["written_at"].to_numpy()
            is_first = changes(names.indices.to_numpy(), batch_ids)
            part = np.cumsum(is_first) - 1
            first = np.flatnonzero(is_first)
            batches = list(zip(stored["writer_id"].take(first).to_pylist(), batch_ids[first].tolist(), strict=True))
        else:
            written_at = np.array([entry.written_at for entry in entries], np.int64)[part]
            if not batches_are_draws:
                writer = self._number(self._writers, (footer.writer_id, None))
                return np.full(len(part), writer, np.int32), written_at
            batches = [(footer.writer_id, entry.batch_id) for entry in entries]
        keys = ((writer_id, batch_id if batches_are_draws else None) for writer_id, batch_id in batches)
        return np.array([self._number(self._writers, key) for key in keys], np.int32)[part], written_at

    def _actors_of(self, chunk: Chunk, part: Array) -> Array:
        """Each row's index into `actors`."""
        entries, policy_id, owner = chunk.all_entries, chunk.policy_id, (chunk.footer.run_id, dataset_id(chunk.footer))
        # Files store ids as text, and only the footer has them in their real types.
        by_text = {None if agent is None else str(agent): agent for entry in entries for agent in entry.agents}
        agents = list(by_text.values())
        if len(agents) == 1 and None not in by_text and len({entry.phase for entry in entries}) == 1:
            only = Actor(policy_id, entries[0].phase, agents[0], None, *owner)
            return np.full(len(part), self._number(self._actors, only), np.int32)
        code_of = {text: code for code, text in enumerate(by_text)}
        if any(len(entry.agents) > 1 for entry in entries):
            agent = pc.index_in(chunk.arrow(["agent_id"])["agent_id"], pa.array(list(by_text), pa.string())).to_numpy()
        else:
            firsts = [entry.agents[0] if entry.agents else None for entry in entries]
            agent = np.array([code_of.get(None if first is None else str(first), 0) for first in firsts])[part]
        agent_index = np.full(len(part), NO_T)
        if None in by_text and "agent_index" in chunk.footer.columns:
            stored = _numbers(chunk.arrow(["agent_index"])["agent_index"], len(part), NO_T)
            agent_index = np.where(agent == code_of[None], stored, NO_T)
        is_eval = np.array([entry.phase == "eval" for entry in entries])[part]
        # Python looks up each distinct actor once, however often its rows alternate with those of others.
        bounds = run_bounds(agent, agent_index, is_eval)
        keys = np.column_stack([of_row[bounds[:-1]] for of_row in (agent, agent_index, is_eval)])
        order = np.lexsort(keys.T)
        is_new = changes(*keys[order].T)
        distinct = [
            Actor(policy_id, "eval" if in_eval else "train", agents[code], None if index == NO_T else index, *owner)
            for code, index, in_eval in keys[order[is_new]].tolist()
        ]
        numbers = np.array([self._number(self._actors, actor) for actor in distinct], np.int32)
        of_run = np.empty(len(keys), np.int32)
        of_run[order] = numbers[np.cumsum(is_new) - 1]
        return np.repeat(of_run, np.diff(bounds))


def run_bounds(*labels: Array) -> Array:
    """Where each run of equal labels starts, and last where they end."""
    return np.append(np.flatnonzero(changes(*labels)), len(labels[0]))


def iterations_of_parts(chunk: Chunk) -> Array:
    """For each of a chunk's `all_entries`, its iteration, or -1 for none."""
    return np.array([-1 if entry.iteration is None else entry.iteration for entry in chunk.all_entries], np.int64)


def count_terminations(chunk: Chunk) -> int:
    """How many of a chunk's selected rows are flagged as terminated. One that has been cut is not read again."""
    if chunk in _termination_counts:
        return _termination_counts[chunk]
    return int(np.count_nonzero(_terminations(chunk.arrow(END_FLAGS), chunk.rows)))


def _terminations(arrays: Mapping[str, pa.Array], rows: int) -> Array:
    """Which rows are flagged as terminated. Old data has `dones` instead, which a timeout sets too."""
    if "terminateds" in arrays:
        return _flags(arrays["terminateds"], rows)
    return np.asarray(_flags(arrays.get("dones"), rows) & ~_flags(arrays.get("truncateds"), rows))


def _scalars(array: pa.Array | None) -> pa.Array | None:
    """A column with one value in each row, also if it was written as `[rows, 1]`."""
    if array is None or not pa.types.is_nested(array.type):
        return array
    return pc.list_element(array, 0) if pc.all(pc.equal(pc.list_value_length(array), 1)).as_py() else None


def _flags(stored: pa.Array | None, rows: int) -> Array:
    """A column as bools, which are false where it is missing."""
    if stored is not None and stored.type == pa.bool_() and not stored.null_count:
        return np.asarray(stored.to_numpy(zero_copy_only=False))
    return np.asarray(_numbers(stored, rows, 0) != 0)


def _numbers(stored: pa.Array | None, rows: int, missing: int) -> Array:
    """A column as whole numbers. One of anything else, such as a `t` in seconds, counts as missing."""
    array = _scalars(stored)
    if array is not None and pa.types.is_primitive(array.type):
        with contextlib.suppress(pa.ArrowInvalid):
            return np.asarray(array.cast(pa.int64()).fill_null(missing).to_numpy())
    return np.full(rows, missing, np.int64)
