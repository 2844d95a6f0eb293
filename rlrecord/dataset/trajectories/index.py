"""The index of a scan's trajectories, built from key columns alone.

A trajectory is one agent's steps in one episode. A fragment is rows that are consecutive steps of one trajectory, in
the scan's order. They are adjacent rows of a chunk, unless the data interleaves many trajectories. A stretch is as many
of a trajectory's fragments as follow each other without a gap in `t`.
"""

import weakref
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rlrecord.common.arrays import Array, changes, ranges
from rlrecord.dataset.chunk import Chunk
from rlrecord.dataset.memo import are_few, map_chunks, remembered, shared_cutter
from rlrecord.dataset.progress import each_chunk
from rlrecord.dataset.scan import Scan
from rlrecord.dataset.trajectories import unfiltered
from rlrecord.dataset.trajectories.contradictions import warn_of_contradictions
from rlrecord.dataset.trajectories.fragments import Actor, Cutter, Fragments, iterations_of_parts, run_bounds
from rlrecord.dataset.trajectories.interleaving import Interleaving, join_cuts
from rlrecord.dataset.trajectories.stitching import episode_codes, stitch


class Stretches(NamedTuple):
    """For each stretch: its trajectory, its first row's position in that, its rows, and its last fragment."""

    trajectory: Array
    position: Array
    rows: Array
    last: Array


class Spans(NamedTuple):
    """A chunk's selected rows, divided into spans: adjacent rows of one fragment.

    Attributes:
        start, rows: Each span's range among those rows.
        fragment, skipped: Its fragment, and how many of that one's rows precede it.
    """

    start: Array
    rows: Array
    fragment: Array
    skipped: Array

    def counting_from(self, firsts: Array) -> Array:
        """Given a number for each fragment's first row, such as its `t`, the number of each of the chunk's rows."""
        return ranges(firsts[self.fragment] + self.skipped, self.rows)


class Trajectories:
    """The index: which fragments make each trajectory. Build it with `index_trajectories`. It can be pickled.

    Trajectories are numbered in the order in which a pass over the chunks finishes them.

    Args:
        cutter: What numbered the fragments' actors and writers, or an index that has its numbers.
        labels: For each fragment, what to stitch it by in place of its `eps_id`.
        interleaving: Where the fragments' rows are, unless each one's are adjacent.

    Attributes:
        chunks: The scan's chunks.
        actors, writers: What the fragments' `actor` and `writer` are indices into.
        fragments: All fragments, in the order of their last rows. Each row is in exactly one. Every `t` is filled in.
        is_keyed: For each fragment, whether it came with both an `eps_id` and a `t`, before any was filled in.
        is_contested: As in `Stitched`.
        trajectory, position: For each fragment, its trajectory and how many of that one's rows precede it.
        order, offsets: Trajectory `i` is the fragments `order[offsets[i] : offsets[i + 1]]`, in that order.
        first, last: Each trajectory's first and last fragment. The attributes below are also by trajectory.
        length: The number of its rows.
        actor: An index into `actors`, which have the run, the policy, the phase and the agent.
        first_t: The `t` of its first step.
        iteration, terminated, truncated, ended: The iteration (-1 for none) and the flags of its last step.
        missing: How many steps between its first and its last it lacks.
        complete: Whether it has every step from the first to one that ends it.
        repeats: Whether it starts at a `t` that an earlier trajectory of its actor and `eps_id` had passed. From `t` 0
            that may be a new episode under an old id. From a later `t`, steps were stored twice.
    """

    def __init__(
        self,
        chunks: list[Chunk],
        cutter: "Cutter | Trajectories",
        fragments: Fragments,
        interleaving: Interleaving | None = None,
        labels: Array | None = None,
    ) -> None:
        if fragments.eps_id.type == pa.null():
            fragments = replace(fragments, eps_id=fragments.eps_id.cast(pa.int64()))
        stitched = stitch(fragments if labels is None else replace(fragments, eps_id=pa.array(labels)))
        self.chunks, self.interleaving, self.labels = chunks, interleaving, labels
        self.is_contested = stitched.is_contested
        self.actors: list[Actor] = cutter.actors
        self.writers: list[str] = cutter.writers
        self.is_keyed = fragments.is_keyed
        self.fragments = replace(fragments, t=stitched.t)
        self.trajectory = stitched.trajectory
        self.order = np.lexsort((stitched.t, stitched.trajectory))
        self.offsets = run_bounds(self.trajectory[self.order])
        self.first: Array = self.order[self.offsets[:-1]]
        self.last: Array = self.order[self.offsets[1:] - 1]
        before = np.append(0, np.cumsum(fragments.rows[self.order], dtype=np.int64))
        self.length = np.diff(before[self.offsets])
        self.position = np.empty(len(fragments), np.int64)
        self.position[self.order] = before[:-1] - np.repeat(before[self.offsets[:-1]], np.diff(self.offsets))
        first, last = self.first, self.last
        self.actor, self.first_t, self.repeats = fragments.actor[first], stitched.t[first], stitched.repeats[first]
        self.iteration = fragments.iteration[last]
        self.terminated, self.truncated = fragments.terminated[last], fragments.truncated[last]
        self.ended: Array = self.terminated | self.truncated
        self.missing: Array = stitched.t[last] + fragments.rows[last] - self.first_t - self.length
        self.complete: Array = (self.first_t == 0) & ~fragments.began_earlier[first] & (self.missing == 0) & self.ended

    def __len__(self) -> int:
        return len(self.length)

    @property
    def eps_id(self) -> pa.Array:
        """Each trajectory's episode id. It is null where the data has none, and text if files disagree on its type."""
        return self.fragments.eps_id.take(self.first)

    def episode_keys(self) -> list[tuple[Any, ...]]:
        """For each trajectory, what those of its episode have in common. Episodes that share an id share that too."""
        of_actor = [(actor.dataset_id, actor.run_id, actor.phase) for actor in self.actors]
        pairs = zip(self.actor.tolist(), self.eps_id.to_pylist(), strict=True)
        return [(*of_actor[actor], str(eps_id)) for actor, eps_id in pairs]

    @cached_property
    def first_row(self) -> Array:
        """The scan's number of each trajectory's first step."""
        chunk, row = self.locate_in_fragments(self.first, np.zeros_like(self.first))
        return np.asarray(self.chunk_starts[chunk] + row)

    @cached_property
    def is_told_apart(self) -> Array:
        """For each fragment, whether its keys tell its episode.

        They do not where one writer's episodes take turns under one id, as a vector env's do if that id counts resets.
        """
        if not self.repeats.any():
            return self.is_keyed
        fragments, episode = self.fragments, episode_codes(self.fragments)
        order = np.lexsort((fragments.written_at, fragments.writer, fragments.actor, episode))
        key = np.cumsum(changes(episode[order], fragments.actor[order], fragments.writer[order]))
        turns = np.flatnonzero(changes(key, self.trajectory[order]))
        pairs, counts = np.unique(np.stack([key[turns], self.trajectory[order[turns]]]), axis=1, return_counts=True)
        is_told_apart: Array = self.is_keyed.copy()
        is_told_apart[order[np.isin(key, pairs[0, counts > 1])]] = False
        return is_told_apart

    @cached_property
    def is_guessed(self) -> Array:
        """For each fragment in `order`, whether it may not belong after the one before.

        That is so without keys that tell. With those it is so if another writer wrote it, or its own writer did so
        earlier: the two may then be of different episodes under one id.
        """
        order = self.order
        waited = np.diff(self.fragments.written_at[order])
        is_odd = (waited < 0) | ((waited == 0) & (np.diff(order) < 0)) | (np.diff(self.fragments.writer[order]) != 0)
        is_guessed: Array = ~self.is_told_apart[order]
        is_guessed[1:] |= is_odd & (np.diff(self.trajectory[order]) == 0)
        return is_guessed

    @cached_property
    def stretches(self) -> Stretches:
        """All the stretches, in the order of trajectories and then of `t`."""
        bounds = self._stretch_bounds()
        first, last = self.order[bounds[:-1]], self.order[bounds[1:] - 1]
        rows = self.position[last] + self.fragments.rows[last] - self.position[first]
        return Stretches(self.trajectory[first], self.position[first], rows, last)

    @cached_property
    def stretch(self) -> Array:
        """For each fragment, an index into `stretches`."""
        stretch = np.empty(len(self.order), np.int64)
        counts = np.diff(self._stretch_bounds())
        stretch[self.order] = np.repeat(np.arange(len(counts)), counts)
        return stretch

    def fragments_of(self, trajectory: int) -> Array:
        return self.order[self.offsets[trajectory] : self.offsets[trajectory + 1]]

    def in_chunk(self, chunk: int) -> slice:
        """Which fragments end in a chunk."""
        return slice(*np.searchsorted(self.fragments.chunk, np.array([chunk, chunk + 1], np.int32)).tolist())

    def spans(self, chunk: int) -> Spans:
        if self.interleaving is None or not self.chunks[chunk].rows:
            here = self.in_chunk(chunk)
            rows = self.fragments.rows[here]
            return Spans(self.fragments.stop[here] - rows, rows, np.arange(here.start, here.stop), np.zeros_like(rows))
        fragment, skipped = self.interleaving.fragments_at(*self.chunk_starts[chunk : chunk + 2].tolist())
        bounds = run_bounds(fragment)
        return Spans(bounds[:-1], np.diff(bounds), fragment[bounds[:-1]], skipped[bounds[:-1]])

    def for_rows(self, chunk: int, values: Array) -> Array:
        """Given a value for each fragment, the value for each selected row of a chunk."""
        spans = self.spans(chunk)
        return np.repeat(values[spans.fragment], spans.rows)

    def locate(self, trajectory: Array, position: Array) -> tuple[Array, Array]:
        """The chunk, and the row among its selected ones, of each of these steps."""
        trajectory_starts, fragment_starts = self._stitched_starts
        fragment = self.order[np.searchsorted(fragment_starts, trajectory_starts[trajectory] + position, "right") - 1]
        return self.locate_in_fragments(fragment, position - self.position[fragment])

    def locate_in_fragments(self, fragment: Array, skipped: Array) -> tuple[Array, Array]:
        """The same for the row that follows `skipped` others in each of these fragments."""
        fragments = self.fragments
        if self.interleaving is None:
            return fragments.chunk[fragment], fragments.stop[fragment] - fragments.rows[fragment] + skipped
        rows = self.interleaving.scan_rows(fragment, skipped)
        chunk = np.searchsorted(self.chunk_starts, rows, "right") - 1
        return chunk.astype(np.int32), rows - self.chunk_starts[chunk]

    def scan_rows(self, trajectory: Array, position: Array, rows: Array) -> Array:
        """The scan's row numbers of ranges of steps, end to end: `rows` steps from each `position` on."""
        chunk, row = self.locate(np.repeat(trajectory, rows), ranges(position, rows))
        return np.asarray(self.chunk_starts[chunk] + row)

    @cached_property
    def chunk_starts(self) -> Array:
        """The scan's number of each chunk's first row, and last the number of rows."""
        return np.cumsum([0, *(chunk.rows for chunk in self.chunks)])

    def _stretch_bounds(self) -> Array:
        """Stretch `i` is the fragments `order[bounds[i] : bounds[i + 1]]`. A gap shifts `t` against `position`."""
        return run_bounds(self.trajectory[self.order], (self.fragments.t - self.position)[self.order])

    @cached_property
    def _stitched_starts(self) -> tuple[Array, Array]:
        """With all trajectories laid end to end, the first row of each, and that of each fragment in `order`."""
        starts = np.cumsum(self.length) - self.length
        return starts, (starts[self.trajectory] + self.position)[self.order]


def index_trajectories(scan: Scan) -> Trajectories:
    """Index a scan. This reads `eps_id`, `t`, the agent and the flags that end an episode, one chunk at a time.

    A filter only takes steps out of the whole dataset's trajectories: it never joins others. Where a join had to be
    guessed and the observations contradict it, this warns.
    """
    if not unfiltered.may_cut(scan) or unfiltered.ids_are_unique(scan):
        whole = stitch_scan(scan)
    else:
        whole = _stitch_around(scan)
    warn_of_contradictions(whole, scan)
    return whole if whole.chunks is scan.chunks else narrow_index(whole, scan)


_kept_indexes: weakref.WeakKeyDictionary[Scan, Trajectories] = weakref.WeakKeyDictionary()


def kept_index(scan: Scan) -> Trajectories:
    """`index_trajectories`, kept for as long as the scan is, so that a loop over trajectories reads the keys once."""
    if scan not in _kept_indexes:
        _kept_indexes[scan] = index_trajectories(scan)
    return _kept_indexes[scan]


def needs_unselected_rows(scan: Scan) -> bool:
    """Whether only `index_trajectories` can tell the trajectories, since a chunk's selected rows may mislead."""
    return unfiltered.lacks_keys(scan) or (unfiltered.may_cut(scan) and not unfiltered.ids_are_unique(scan))


def stitch_scan(scan: Scan) -> Trajectories:
    """Index the selected rows as if there were no others, and check nothing."""
    cutter = shared_cutter()

    def cut(number: int, chunk: Chunk) -> Fragments:
        work = partial(cutter.cut, chunk, number)
        fragments = remembered(chunk, "fragments", work, lambda cut: are_few(len(cut), chunk))
        return replace(fragments, chunk=np.full(len(fragments), number, np.int32))

    def cuts() -> Iterator[Fragments]:
        return map_chunks(cut, scan.chunks, "Stitching")

    index = Trajectories(scan.chunks, cutter, *join_cuts(cuts()))
    if index.interleaving is not None and index.is_contested:
        # A joined fragment does not tell when each of its rows was written.
        return Trajectories(scan.chunks, cutter, Fragments.join(list(cuts())))
    return index


def _stitch_around(scan: Scan) -> Trajectories:
    """An index of the selected rows, and of as many others as it takes to join them as the whole dataset does."""
    everything = unfiltered.everything(scan)
    if not unfiltered.lacks_keys(scan):
        # If nothing that their writers wrote meanwhile hints at an id that is used again, no other rows matter.
        nearby = stitch_scan(unfiltered.meanwhile(scan))
        is_plain = not (nearby.is_guessed.any() or nearby.repeats.any() or nearby.missing.any())
        if is_plain or len(nearby.chunks) == len(everything.chunks):
            return nearby
    return stitch_scan(everything)


def narrow_index(whole: Trajectories, scan: Scan) -> Trajectories:
    """The index of a scan's selected rows, taken from an index that has more. Its `labels` are `whole`'s numbers."""
    fragments, interleaving = join_cuts(_selected_cuts(whole, scan))
    labels = fragments.eps_id.cast(pa.int64()).to_numpy()
    if len(fragments):
        fragments = replace(fragments, eps_id=whole.eps_id.take(labels))
    return Trajectories(scan.chunks, whole, fragments, interleaving, labels)


def _selected_cuts(whole: Trajectories, scan: Scan) -> Iterator[Fragments]:
    """The fragments of each of a scan's chunks, with their trajectory's number in `whole` as their `eps_id`."""
    numbers = {(id(chunk.source), chunk.group): number for number, chunk in enumerate(whole.chunks)}
    for number, chunk in each_chunk(scan.chunks, "Stitching"):
        in_whole = numbers[id(chunk.source), chunk.group]
        spans, mask, outer_mask = whole.spans(in_whole), chunk.mask, whole.chunks[in_whole].mask
        span = np.repeat(np.arange(len(spans.rows)), spans.rows)
        if mask is not None and outer_mask is not None:
            mask = mask[outer_mask]
        selected = np.arange(len(span)) if mask is None else np.flatnonzero(mask)
        # A new fragment starts where a span of the whole does, and after each row that is left out.
        bounds = run_bounds(span[selected], selected - np.arange(len(selected)))
        first, stop, rows = selected[bounds[:-1]], bounds[1:], np.diff(bounds)
        span = span[first]
        uncut = whole.fragments.take(spans.fragment[span])
        skipped = spans.skipped[span] + first - spans.start[span]
        has_end = skipped + rows == uncut.rows
        yield replace(
            uncut,
            chunk=np.full(len(uncut), number, np.int32),
            stop=stop.astype(np.int32),
            rows=rows.astype(np.int32),
            t=uncut.t + skipped,
            iteration=iterations_of_parts(chunk)[chunk.part_of_rows()[stop - 1]],
            terminated=uncut.terminated & has_end,
            truncated=uncut.truncated & has_end,
            eps_id=pa.array(whole.trajectory[spans.fragment[span]]),
        )
