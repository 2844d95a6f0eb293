"""Deciding which rows go in which of `compact`'s files, and in what order.

A piece is a range of a source's rows that moves as one: the steps of one trajectory in one part. A part
that cannot be cut is a single piece, and is called rigid. Pieces are sorted by episode, and neighbours
that agree on their layout and context become one part, which is also a batch.
"""

import itertools
import os
import time
from collections.abc import Iterator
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
from rlrecord.jobs.compaction.file_kinds import FileKind, file_kinds_of
from rlrecord.storage.file_plan import ROW_GROUP_BYTES
from rlrecord.storage.files.location import policy_folder, segment_name
from rlrecord.storage.parquet.limits import MAX_PARTS

#: One piece. `chunk`, `entry` (a part of that chunk), `actor` and `file_kind` are indices, `start` is a row of the
#: chunk, and `position` counts the trajectory's steps before it. Pieces with the same `context` can share a part.
PIECE = np.dtype(
    [(name, np.int32) for name in ("chunk", "entry", "start", "rows", "context", "actor", "file_kind")]
    + [(name, np.int64) for name in ("episode", "trajectory", "position")]
    + [("is_rigid", bool)]
)
# About what a row's context columns take in memory.
_CONTEXT_BYTES = 64


@dataclass(frozen=True)
class FilePlan:
    """All that is needed to write one file, in any process.

    Attributes:
        target: The file's path in the dataset.
        pieces: An array of `PIECE`, in the order of the file's rows.
        chunks: The chunks that the pieces come from, by their index.
        info_fields: Typed columns for the infos' keys.
        absent_fields: The columns of other files, which are all null in this one.
    """

    target: str
    footer: Footer
    pieces: Array
    chunks: dict[int, Chunk]
    info_fields: list[pa.Field] = field(default_factory=list)
    absent_fields: list[pa.Field] = field(default_factory=list)


def plan_compaction(index: Trajectories, file_bytes: int) -> list[FilePlan]:
    """A plan for each new file, which holds about `file_bytes` before compression."""
    # The files are named, and their batches numbered, as one writer would do it.
    writer_id, clock, batch_ids = os.urandom(6).hex(), time.time_ns() // 1000, itertools.count()
    plans: list[FilePlan] = []
    for kind, pieces, begins_group, begins_part in _divide(index, file_bytes):
        layouts: dict[Layout, int] = {}
        groups: list[list[PartEntry]] = []
        for start, stop in _spans(begins_part):
            if begins_group[start]:
                groups.append([])
            groups[-1].append(_entry(index, pieces[start:stop], next(batch_ids), layouts))
        segment = segment_name(clock, writer_id, len(plans))
        run = kind.run | {"compacted": True}
        footer = Footer(writer_id, segment, kind.policy_id, run, kind.policy, kind.columns, list(layouts), groups)
        chunks = {number: index.chunks[number] for number in np.unique(pieces["chunk"]).tolist()}
        plans.append(FilePlan(f"{policy_folder(kind.policy_id)}/{segment}.parquet", footer, pieces, chunks))
    return plans


def _divide(index: Trajectories, file_bytes: int) -> Iterator[tuple[FileKind, Array, Array, Array]]:
    """For each new file: its kind, its pieces, and masks of those that begin a row group and that begin a part."""
    file_kinds, kind_of_chunk = file_kinds_of(index.chunks)
    contexts: dict[Any, int] = {}
    pieces = np.concatenate([_pieces_of(index, number, contexts) for number in range(len(index.chunks))])
    pieces["file_kind"] = kind_of_chunk[pieces["chunk"]]
    pieces["episode"] = _episode_numbers(index)[pieces["trajectory"]]
    pieces = pieces[np.lexsort([pieces[key] for key in ("position", "trajectory", "episode", "file_kind")])]

    # Agents are stored as text, so a part cannot tell 1 from "1".
    is_numbered = np.array([type(actor.agent_id) is int for actor in index.actors])[pieces["actor"]]
    rigid_number = np.where(pieces["is_rigid"], np.arange(len(pieces)), -1)
    begins_part = changes(pieces["context"], is_numbered, rigid_number)
    sizes = np.array(list(map(_row_bytes, index.chunks)))[pieces["chunk"]] * pieces["rows"]
    for start, stop in _spans(changes(pieces["file_kind"])):
        file_kind, of_kind = file_kinds[pieces["file_kind"][start]], slice(start, stop)
        begins_episode = changes(pieces["episode"][of_kind])
        begins_file = _breaks(sizes[of_kind], begins_episode, file_bytes)
        begins_file |= _breaks(begins_part[of_kind], begins_episode, MAX_PARTS // 2)
        for first, last in _spans(begins_file):
            file = slice(start + first, start + last)
            begins_group = _breaks(sizes[file], changes(pieces["episode"][file]), ROW_GROUP_BYTES)
            yield file_kind, pieces[file], begins_group, begins_part[file] | begins_group


def _entry(index: Trajectories, pieces: Array, batch_id: int, layouts: dict[Layout, int]) -> PartEntry:
    """The footer's entry for the part that these pieces become. Its layout is added to the file's `layouts`."""
    first = pieces[0]
    chunk = index.chunks[first["chunk"]]
    original: PartEntry = chunk.footer.row_groups[chunk.group][first["entry"]]
    actors = (index.actors[actor] for actor in dict.fromkeys(pieces["actor"].tolist()))
    return original._replace(
        batch_id=batch_id,
        position=0,
        parts=1,
        layout=layouts.setdefault(chunk.footer.layouts[original.layout], len(layouts)),
        rows=int(pieces["rows"].sum()),
        env_steps=original.env_steps if first["is_rigid"] and original.parts == 1 else None,
        agents=original.agents if first["is_rigid"] else list(dict.fromkeys(actor.agent_id for actor in actors)),
    )


def _pieces_of(index: Trajectories, number: int, contexts: dict[Any, int]) -> Array:
    """Cut a chunk into pieces. `contexts` numbers each layout and context that a chunk has had so far."""
    chunk = index.chunks[number]
    footer, entries = chunk.footer, chunk.footer.row_groups[chunk.group]
    ends = np.cumsum([entry.rows for entry in entries])
    part_starts = np.append(0, ends[:-1])
    fragments = index.in_chunk(number)
    fragment_starts = index.fragments.start[fragments]
    starts = np.union1d(fragment_starts, part_starts[part_starts < ends])
    part = np.searchsorted(ends, starts, "right")

    # Padded parts, a learner's draws and episode objects keep something beside their rows that describes the whole.
    is_whole = [any(leaf.form.padded or leaf.form.per == "part" for leaf in layout.leaves) for layout in footer.layouts]
    are_draws = footer.origin.batches_are_draws
    is_rigid = np.array([are_draws or is_whole[entry.layout] or entry.kind.endswith("Episode") for entry in entries])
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


def _episode_numbers(index: Trajectories) -> Array:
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
    """About what one of the chunk's rows takes before compression."""
    fixed = sum(column.row_bytes for column in chunk.footer.columns.values() if column.per == "step")
    return _CONTEXT_BYTES + max(fixed, chunk.source.group_bytes(chunk.group) // chunk.rows)


def _breaks(sizes: Array, begins_episode: Array, limit: int) -> Array:
    """Which pieces begin a new file or row group of about `limit`. Only a larger episode is divided."""
    before = np.cumsum(sizes, dtype=np.int64) - sizes
    episode = np.cumsum(begins_episode) - 1
    episode_starts = before[begins_episode]
    is_large = np.diff(episode_starts, append=before[-1] + sizes[-1]) > limit
    return changes(np.where(is_large[episode], before, episode_starts[episode]) // limit)


def _spans(begins: Array) -> list[tuple[int, int]]:
    """The start and stop of each run of elements that a true one begins."""
    return list(itertools.pairwise([*np.flatnonzero(begins).tolist(), len(begins)]))
