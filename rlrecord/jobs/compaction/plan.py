"""Deciding which rows go in which of `compact`'s files, and in what order.

A piece is a range of a source's rows that moves as one: the steps of one trajectory in one part. A part
that cannot be cut is a single piece, and is called rigid. Pieces are sorted by episode, and neighbours
that agree on their layout and context become one part, which is also a batch. Interleaved data would
have a piece for each row, so there a trajectory's pieces are merged, and the index tells where their rows are.
"""

import itertools
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from rlrecord.common.arrays import Array, changes, ranges
from rlrecord.dataset.chunk import Chunk
from rlrecord.dataset.renders import frame_bytes
from rlrecord.dataset.trajectories.fragments import run_bounds
from rlrecord.dataset.trajectories.index import Trajectories
from rlrecord.dataset.trajectories.stitching import episode_codes
from rlrecord.format.footer import DERIVED_FROM, Footer, PartEntry
from rlrecord.format.layout import Layout
from rlrecord.jobs.compaction.file_kinds import FileKind, file_kinds_of
from rlrecord.storage.file_plan import ROW_GROUP_BYTES
from rlrecord.storage.files.location import policy_folder, segment_name
from rlrecord.storage.parquet.limits import MAX_PARTS

#: One piece. `chunk`, `entry` (a part of that chunk), `actor` and `file_kind` are indices, `start` is a row of the
#: chunk, and `position` counts the trajectory's steps before it. Pieces with the same `context` can share a part.
#: In a merged piece, those fields describe the first row. `bytes` is about what all its rows take before compression.
#: A part that moves whole may be in `slices` pieces. Each is sorted with the first, and `follows` that many of them.
PIECE = np.dtype(
    [
        (name, np.int32)
        for name in ("chunk", "entry", "start", "rows", "context", "actor", "file_kind", "slices", "follows")
    ]
    + [(name, np.int64) for name in ("episode", "trajectory", "position", "bytes")]
    + [("is_rigid", bool), ("is_merged", bool)]
)
#: Pieces as an array for each field that is known so far. While there is one for each row, that is much faster.
_Fields = dict[str, Array]
#: Adjacent rows of a chunk that go to a new file, where they begin at the row `place`.
MOVE = np.dtype([("start", np.int32), ("rows", np.int32), ("place", np.uint32), ("is_rigid", bool)])
#: How many pieces are merged at once.
_MERGED_AT_ONCE = 2**18
# About what a row's context columns take in memory.
_CONTEXT_BYTES = 64


@dataclass(frozen=True)
class FilePlan:
    """All that is needed to write one file, in any process.

    Attributes:
        target: The file's path in the dataset.
        chunks: The chunks that its rows come from, by their index.
        moves: For each of those, an array of `MOVE`, in the order of the file's rows.
        info_fields: Typed columns for the infos' keys.
        absent_fields: The columns of other files, which are all null in this one.
    """

    target: str
    footer: Footer
    chunks: dict[int, Chunk]
    moves: dict[int, Array]
    info_fields: list[pa.Field] = field(default_factory=list)
    absent_fields: list[pa.Field] = field(default_factory=list)


def plan_compaction(index: Trajectories, file_bytes: int) -> list[FilePlan]:
    """A plan for each new file, which holds about `file_bytes` before compression."""
    # The files are named, and their batches numbered, as one writer would do it.
    writer_ids, clock = [os.urandom(6).hex() for _ in range(2)], time.time_ns() // 1000
    batch_ids = dict.fromkeys(writer_ids, -1)
    plans: list[FilePlan] = []
    for kind, pieces, begins_group, begins_part in _divide(index, file_bytes):
        # Readers give an undescribed file the description in its writer's others, which here may be of other rows.
        writer_id = writer_ids[DERIVED_FROM in kind.run and not kind.policy]
        layouts: dict[Layout, int] = {}
        groups: list[list[PartEntry]] = []
        for start, stop in _spans(begins_part):
            if begins_group[start]:
                groups.append([])
            batch_ids[writer_id] += not pieces["follows"][start]
            groups[-1].append(_entry(index, pieces[start:stop], batch_ids[writer_id], layouts))
        segment = segment_name(clock + len(plans), writer_id, len(plans))
        run = kind.run | {"compacted": True}
        footer = Footer(writer_id, segment, kind.policy_id, run, kind.policy, kind.columns, list(layouts), groups)
        moves = _moves(index, pieces)
        chunks = {number: index.chunks[number] for number in moves}
        plans.append(FilePlan(f"{policy_folder(kind.policy_id)}/{segment}.parquet", footer, chunks, moves))
    return plans


def _divide(index: Trajectories, file_bytes: int) -> Iterator[tuple[FileKind, Array, Array, Array]]:
    """For each new file: its kind, its pieces, and masks of those that begin a row group and that begin a part."""
    file_kinds, kind_of_chunk = file_kinds_of(index.chunks)
    pieces = np.concatenate(list(_all_pieces(index, kind_of_chunk, min(file_bytes, ROW_GROUP_BYTES) // 8 + 1)))
    _keep_slices_together(index, pieces)
    pieces["episode"] = _episode_numbers(index)[pieces["trajectory"]]
    pieces = pieces[np.lexsort([pieces[key] for key in ("follows", "position", "trajectory", "episode", "file_kind")])]

    # Agents are stored as text, so a part cannot tell 1 from "1".
    is_numbered = np.array([type(actor.agent_id) is int for actor in index.actors])[pieces["actor"]]
    rigid_number = np.where(pieces["is_rigid"], np.arange(len(pieces)), -1)
    begins_part = changes(pieces["context"], is_numbered, rigid_number)
    sizes = pieces["bytes"]
    for start, stop in _spans(changes(pieces["file_kind"])):
        file_kind, of_kind = file_kinds[pieces["file_kind"][start]], slice(start, stop)
        begins_episode = changes(pieces["episode"][of_kind])
        begins_file = _breaks(sizes[of_kind], begins_episode, file_bytes)
        begins_file |= _breaks(begins_part[of_kind], begins_episode, MAX_PARTS // 2)
        # No batch spans two files, so a file that would begin among a part's slices begins before them.
        begun_at = np.flatnonzero(begins_file)
        begins_file[begun_at] = False
        begins_file[begun_at - pieces["follows"][of_kind][begun_at]] = True
        for first, last in _spans(begins_file):
            file = slice(start + first, start + last)
            begins_group = _breaks(sizes[file], changes(pieces["episode"][file]), ROW_GROUP_BYTES)
            yield file_kind, pieces[file], begins_group, begins_part[file] | begins_group


def _keep_slices_together(index: Trajectories, pieces: Array) -> None:
    """Give each slice of a part that moves whole the place of its first."""
    by_part: dict[tuple[str, int, int], dict[int, int]] = {}
    for number in np.flatnonzero(pieces["is_rigid"]).tolist():
        chunk = index.chunks[pieces["chunk"][number]]
        entry = chunk.all_entries[pieces["entry"][number]]
        if entry.sliced and _moves_whole(chunk.footer, entry):
            by_part.setdefault((chunk.footer.segment, entry.batch_id, entry.position - entry.sliced[0]), {})[
                entry.position
            ] = number
    for by_position in by_part.values():
        numbers = [by_position[position] for position in sorted(by_position)]
        for name in ("trajectory", "position"):
            pieces[name][numbers] = pieces[name][numbers[0]]
        pieces["slices"][numbers], pieces["follows"][numbers] = len(numbers), range(len(numbers))


def _moves_whole(footer: Footer, entry: PartEntry) -> bool:
    """Padded parts, a learner's draws and episode objects keep something beside their rows that describes the whole."""
    layout = footer.layouts[entry.layout]
    return (
        footer.origin.batches_are_draws or entry.kind.endswith("Episode") or layout.is_padded or bool(layout.per_part)
    )


def _entry(index: Trajectories, pieces: Array, batch_id: int, layouts: dict[Layout, int]) -> PartEntry:
    """The footer's entry for the part that these pieces become. Its layout is added to the file's `layouts`."""
    first = pieces[0]
    chunk = index.chunks[first["chunk"]]
    original: PartEntry = chunk.all_entries[first["entry"]]
    actors = (index.actors[actor] for actor in dict.fromkeys(pieces["actor"].tolist()))
    sliced = original.sliced if first["slices"] else None
    return original._replace(
        batch_id=batch_id,
        position=sliced[0] if sliced else 0,
        parts=int(first["slices"]) or 1,
        sliced=sliced,
        layout=layouts.setdefault(chunk.footer.layouts[original.layout], len(layouts)),
        rows=int(pieces["rows"].sum()),
        env_steps=original.env_steps if first["is_rigid"] and original.parts == (sliced[1] if sliced else 1) else None,
        agents=original.agents if first["is_rigid"] else list(dict.fromkeys(actor.agent_id for actor in actors)),
    )


def _moves(index: Trajectories, pieces: Array) -> dict[int, Array]:
    """Where the rows of a file's pieces are, by chunk."""
    counts = np.where(pieces["is_merged"], pieces["rows"], 1)
    chunk, moves = np.repeat(pieces["chunk"], counts), np.empty(counts.sum(), MOVE)
    for name in ("start", "rows", "is_rigid"):
        moves[name] = np.repeat(pieces[name], counts)
    merged, is_merged = pieces[pieces["is_merged"]], np.repeat(pieces["is_merged"], counts)
    steps = np.repeat(merged["trajectory"], merged["rows"]), ranges(merged["position"], merged["rows"])
    chunk[is_merged], moves["start"][is_merged] = index.locate(*steps)
    moves["rows"][is_merged] = 1
    moves["place"] = np.cumsum(moves["rows"]) - moves["rows"]
    # NumPy sorts numbers of up to 16 bits several times as fast.
    order = np.argsort(chunk.astype(np.min_scalar_type(len(index.chunks))), kind="stable")
    return {int(chunk[order[start]]): moves.take(order[start:stop]) for start, stop in _spans(changes(chunk[order]))}


def _all_pieces(index: Trajectories, kind_of_chunk: Array, merged_bytes: int) -> Iterator[Array]:
    """The pieces of a few chunks at a time. Merged ones stay near `merged_bytes`, so large episodes can be divided."""
    contexts: dict[Any, int] = {}
    waiting, count = [], 0
    for number in range(len(index.chunks)):
        waiting.append(_pieces_of(index, number, contexts))
        count += len(waiting[-1]["rows"])
        if count >= _MERGED_AT_ONCE or number == len(index.chunks) - 1:
            fields = {name: np.concatenate([each.pop(name) for each in waiting]) for name in list(waiting[0])}
            fields["file_kind"] = kind_of_chunk[fields["chunk"]]
            fields = fields if index.interleaving is None else _merged(fields, merged_bytes)
            pieces, waiting, count = np.zeros(len(fields["rows"]), PIECE), [], 0
            pieces["actor"] = index.fragments.actor[fields.pop("fragment")]
            for name, values in fields.items():
                pieces[name] = values
            yield pieces


def _merged(pieces: _Fields, merged_bytes: int) -> _Fields:
    """The same steps, with neighbours in a trajectory as one piece wherever they can share a part."""
    order = np.argsort(pieces["trajectory"], kind="stable")
    position, rows, sizes = (pieces[name][order] for name in ("position", "rows", "bytes"))
    rigid_number = np.where(pieces["is_rigid"][order], order, -1)
    alike = (pieces[name][order] for name in ("trajectory", "context", "file_kind"))
    bounds = run_bounds(*alike, rigid_number, position - (np.cumsum(rows) - rows), np.cumsum(sizes) // merged_bytes)
    first = order[bounds[:-1]]
    sums = {"rows": np.add.reduceat(rows, bounds[:-1]), "bytes": np.add.reduceat(sizes, bounds[:-1])}
    return {name: values[first] for name, values in pieces.items()} | sums | {"is_merged": np.diff(bounds) > 1}


def _pieces_of(index: Trajectories, number: int, contexts: dict[Any, int]) -> _Fields:
    """Cut a chunk into pieces. `contexts` numbers each layout and context that a chunk has had so far."""
    chunk = index.chunks[number]
    footer, entries = chunk.footer, chunk.all_entries
    ends = np.cumsum([entry.rows for entry in entries])
    part_starts = np.append(0, ends[:-1])
    spans = index.spans(number)
    begins = np.zeros(ends[-1], bool)
    begins[spans.start] = begins[part_starts[part_starts < ends]] = True
    starts = np.flatnonzero(begins)
    part = np.searchsorted(ends, starts, "right")

    is_rigid = np.array([_moves_whole(footer, entry) for entry in entries])
    if "seq_lens" in footer.columns:  # A sequence that runs over the end of a trajectory cannot be cut there.
        begins_sequence = chunk.arrow(["seq_lens"])["seq_lens"].is_valid().to_numpy(zero_copy_only=False)
        is_rigid[part[begins_sequence[part_starts[part]] & ~begins_sequence[starts]]] = True
    kept = ~is_rigid[part] | changes(part)
    starts, part = starts[kept], part[kept]

    span = np.repeat(np.arange(len(spans.rows)), spans.rows)[starts]
    fragment, rows = spans.fragment[span], np.diff(starts, append=ends[-1])
    keys = [(footer.layouts[entry.layout].text, entry.kind, entry.phase, entry.iteration) for entry in entries]
    return {
        "chunk": np.full(len(starts), number, np.int32),
        "entry": part,
        "start": starts,
        "rows": rows,
        "bytes": _piece_bytes(chunk, starts, rows),
        "context": np.array([contexts.setdefault(key, len(contexts)) for key in keys], np.int32)[part],
        "fragment": fragment,
        "trajectory": index.trajectory[fragment],
        "position": index.position[fragment] + spans.skipped[span] + starts - spans.start[span],
        "is_rigid": is_rigid[part],
    }


def _episode_numbers(index: Trajectories) -> Array:
    """For each trajectory, a number that those of its episode share, and that grows with their place in the scan."""
    episode = episode_codes(index.fragments)[index.first].astype(np.int64)
    episode = np.where(episode < 0, -1 - np.arange(len(index)), episode)
    writer = index.fragments.writer[index.first]
    # An id may be used again, so each agent's nth trajectory under it belongs to the nth episode.
    order = np.lexsort((index.first_row, index.actor, writer, episode))
    place = np.arange(len(index))
    nth = np.empty(len(index), np.int64)
    nth[order] = place - np.maximum.accumulate(place * changes(episode[order], writer[order], index.actor[order]))
    order = np.lexsort((index.first_row, nth, writer, episode))
    begins = changes(episode[order], writer[order], nth[order])
    numbers = np.empty(len(index), np.int64)
    numbers[order] = index.first_row[order][begins][np.cumsum(begins) - 1]
    return numbers


def _piece_bytes(chunk: Chunk, starts: Array, rows: Array) -> Array:
    """About what each of a chunk's pieces takes before compression. Rendered frames are in few, and are measured."""
    frames = np.add.reduceat(frame_bytes(chunk), starts) if chunk.footer.render_names else 0
    fixed = sum(column.row_bytes for column in chunk.footer.columns.values() if column.per == "step")
    shared = (chunk.source.group_bytes(chunk.group) - int(np.sum(frames))) // chunk.rows
    return rows.astype(np.int64) * (_CONTEXT_BYTES + max(fixed, shared)) + frames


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
