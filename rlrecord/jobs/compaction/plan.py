"""Deciding which rows go in which of `compact`'s files, and in what order.

A piece is a range of a source's rows that moves as one: the steps of one trajectory in one part. A part
that cannot be cut is a single piece, and is called rigid. Pieces are sorted by episode, and neighbours
that agree on their layout and context become one part, which is also a batch.
"""

import itertools
import os
import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from rlrecord.common.arrays import Array, changes
from rlrecord.dataset.chunk import Chunk
from rlrecord.dataset.trajectories.index import Trajectories
from rlrecord.dataset.trajectories.stitching import episode_codes
from rlrecord.format.footer import Footer, PartEntry
from rlrecord.format.layout import Layout
from rlrecord.jobs.compaction.streams import FileKind, streams_of
from rlrecord.storage.file_plan import ROW_GROUP_BYTES
from rlrecord.storage.files.location import policy_folder, segment_name
from rlrecord.storage.parquet.limits import MAX_PARTS

#: `entry` is an index into the parts of the chunk's row group. Pieces with the same `context` can share a part.
PIECE = np.dtype(
    [(name, np.int32) for name in ("chunk", "entry", "start", "rows", "context", "actor", "stream")]
    + [(name, np.int64) for name in ("episode", "trajectory", "position")]
    + [("is_rigid", bool)]
)
# About what a row's context columns take in memory.
_CONTEXT_BYTES = 64


@dataclass(frozen=True)
class FilePlan:
    """All that is needed to write one file, in any process.

    Attributes:
        pieces: In the order of the file's rows.
        chunks: Those that the pieces name.
        info_fields: Typed columns for the infos' keys.
    """

    target: str
    footer: Footer
    pieces: Array
    chunks: dict[int, Chunk]
    info_fields: list[pa.Field] = field(default_factory=list)


def plan_compaction(index: Trajectories, file_bytes: int) -> list[FilePlan]:
    streams, stream_of_chunk = streams_of(index.chunks)
    contexts: dict[Any, int] = {}
    pieces = np.concatenate([_cut(index, number, contexts) for number in range(len(index.chunks))])
    pieces["stream"] = stream_of_chunk[pieces["chunk"]]
    pieces["episode"] = _episodes(index)[pieces["trajectory"]]
    pieces = pieces[np.lexsort([pieces[key] for key in ("position", "trajectory", "episode", "stream")])]

    # Agents are stored as text, so a part cannot tell 1 from "1".
    is_numbered = np.array([type(actor.agent_id) is int for actor in index.actors])[pieces["actor"]]
    rigid_number = np.where(pieces["is_rigid"], np.arange(len(pieces)), -1)
    begins_part = changes(pieces["context"], is_numbered, rigid_number)
    sizes = np.array(list(map(_row_bytes, index.chunks)))[pieces["chunk"]] * pieces["rows"]
    planner = _Planner(index)
    for start, stop in _spans(changes(pieces["stream"])):
        own = slice(start, stop)
        begins_episode = changes(pieces["episode"][own])
        begins_file = _breaks(sizes[own], begins_episode, file_bytes)
        begins_file |= _breaks(begins_part[own], begins_episode, MAX_PARTS // 2)
        for first, last in _spans(begins_file):
            file = slice(start + first, start + last)
            begins_group = _breaks(sizes[file], changes(pieces["episode"][file]), ROW_GROUP_BYTES)
            planner.add(streams[pieces["stream"][start]], pieces[file], begins_group, begins_part[file] | begins_group)
    return planner.plans


class _Planner:
    """Names the files and numbers their batches as one writer would."""

    def __init__(self, index: Trajectories) -> None:
        self.plans: list[FilePlan] = []
        self._index = index
        self._writer_id = os.urandom(6).hex()
        self._clock = time.time_ns() // 1000
        self._batch_ids = itertools.count()

    def add(self, stream: FileKind, pieces: Array, begins_group: Array, begins_part: Array) -> None:
        layouts: dict[Layout, int] = {}
        groups: list[list[PartEntry]] = []
        for start, stop in _spans(begins_part):
            if begins_group[start]:
                groups.append([])
            groups[-1].append(self._entry(pieces[start:stop], layouts))
        segment = segment_name(self._clock, self._writer_id, len(self.plans))
        run = stream.run | {"compacted": True}
        footer = Footer(
            self._writer_id, segment, stream.policy_id, run, stream.policy, stream.columns, list(layouts), groups
        )
        chunks = {number: self._index.chunks[number] for number in np.unique(pieces["chunk"]).tolist()}
        self.plans.append(FilePlan(f"{policy_folder(stream.policy_id)}/{segment}.parquet", footer, pieces, chunks))

    def _entry(self, pieces: Array, layouts: dict[Layout, int]) -> PartEntry:
        first = pieces[0]
        chunk = self._index.chunks[first["chunk"]]
        old: PartEntry = chunk.footer.row_groups[chunk.group][first["entry"]]
        actors = (self._index.actors[actor] for actor in dict.fromkeys(pieces["actor"].tolist()))
        return old._replace(
            batch_id=next(self._batch_ids),
            position=0,
            parts=1,
            layout=layouts.setdefault(chunk.footer.layouts[old.layout], len(layouts)),
            rows=int(pieces["rows"].sum()),
            env_steps=old.env_steps if first["is_rigid"] and old.parts == 1 else None,
            agents=old.agents if first["is_rigid"] else list(dict.fromkeys(actor.agent_id for actor in actors)),
        )


def _cut(index: Trajectories, number: int, contexts: dict[Any, int]) -> Array:
    chunk = index.chunks[number]
    footer, entries = chunk.footer, chunk.footer.row_groups[chunk.group]
    ends = np.cumsum([entry.rows for entry in entries])
    part_starts = np.append(0, ends[:-1])
    fragments = index.in_chunk(number)
    fragment_starts = index.fragments.start[fragments]
    starts = np.union1d(fragment_starts, part_starts[part_starts < ends])
    part = np.searchsorted(ends, starts, "right")

    # What these keep beside their rows describes the part as a whole.
    whole = [any(leaf.form.padded or leaf.form.per == "part" for leaf in layout.leaves) for layout in footer.layouts]
    are_draws = footer.origin.batches_are_draws
    is_rigid = np.array([are_draws or whole[entry.layout] or entry.kind.endswith("Episode") for entry in entries])
    if "seq_lens" in footer.columns:  # A sequence that runs over the end of a trajectory cannot be cut there.
        begins_sequence = chunk.arrow(["seq_lens"])["seq_lens"].is_valid().to_numpy(zero_copy_only=False)
        is_rigid[part[begins_sequence[part_starts[part]] & ~begins_sequence[starts]]] = True
    kept = ~is_rigid[part] | changes(part)
    starts, part = starts[kept], part[kept]

    fragment = fragments.start + np.searchsorted(fragment_starts, starts, "right") - 1
    keys = [(footer.layouts[entry.layout].text, entry.kind, entry.phase, entry.iteration) for entry in entries]
    pieces = np.zeros(len(starts), PIECE)
    pieces["chunk"], pieces["entry"], pieces["start"] = number, part, starts
    pieces["rows"] = np.diff(starts, append=ends[-1])
    pieces["context"] = np.array([contexts.setdefault(key, len(contexts)) for key in keys])[part]
    pieces["actor"] = index.fragments.actor[fragment]
    pieces["trajectory"] = index.trajectory[fragment]
    pieces["position"] = index.position[fragment] + starts - index.fragments.start[fragment]
    pieces["is_rigid"] = is_rigid[part]
    return pieces


def _episodes(index: Trajectories) -> Array:
    """For each trajectory, a number that those of its episode share, and that grows with their place in the scan."""
    episode = episode_codes(index.fragments)[index.first].astype(np.int64)
    episode = np.where(episode < 0, -1 - np.arange(len(index)), episode)
    writer = index.fragments.writer[index.first]
    # An id may be used again, so each agent's nth trajectory under it belongs to the nth episode.
    order = np.lexsort((index.first, index.actor, writer, episode))
    place = np.arange(len(index))
    nth = np.empty(len(index), np.int64)
    nth[order] = place - np.maximum.accumulate(place * changes(episode[order], writer[order], index.actor[order]))
    order = np.lexsort((index.first, nth, writer, episode))
    begins = changes(episode[order], writer[order], nth[order])
    numbers = np.empty(len(index), np.int64)
    numbers[order] = index.first[order][begins][np.cumsum(begins) - 1]
    return numbers


def _row_bytes(chunk: Chunk) -> int:
    fixed = sum(column.row_bytes for column in chunk.footer.columns.values() if column.per == "step")
    return _CONTEXT_BYTES + max(fixed, chunk.source.group_bytes(chunk.group) // chunk.rows)


def _breaks(sizes: Array, begins_episode: Array, limit: int) -> Array:
    """Which pieces begin a new share of about `limit`. Only an episode that is larger than that is divided."""
    before = np.cumsum(sizes, dtype=np.int64) - sizes
    episode = np.cumsum(begins_episode) - 1
    episode_starts = before[begins_episode]
    is_large = np.diff(episode_starts, append=before[-1] + sizes[-1]) > limit
    return changes(np.where(is_large[episode], before, episode_starts[episode]) // limit)


def _spans(begins: Array) -> list[tuple[int, int]]:
    return list(itertools.pairwise([*np.flatnonzero(begins).tolist(), len(begins)]))
