"""Telling steps that were stored twice from other episodes under the same id."""

import itertools
from typing import NamedTuple

import numpy as np

from rlrecord.common.arrays import Array, ranges
from rlrecord.dataset.chunk import Chunk
from rlrecord.dataset.trajectories.fragments import run_bounds
from rlrecord.dataset.trajectories.index import Trajectories
from rlrecord.dataset.trajectories.stitching import episode_codes
from rlrecord.format.leaves import INFO_COLUMNS

#: What a copy of a step has in common with it. Its infos and advantages may have been made anew.
_COMPARED = ("obs", "new_obs", "actions", "action_logp", "rewards", "terminateds", "dones")
#: A trajectory is compared with the latest few that share a step with it, since a small env has many of those.
_MOST_CANDIDATES = 16


class _Steps(NamedTuple):
    """A trajectory's steps: the `t` of each, a hash of its values, and a hash of its observation alone."""

    t: Array
    values: Array
    observations: Array


def find_copies(index: Trajectories) -> Array:
    """For each trajectory, whether it is an earlier one of its actor and id again, in every step that both have.

    An env with few states plays some episodes twice. So where an actor uses ids again for other steps, and its
    episodes also meet in the same observations, an equal episode is no proof of a copy.
    """
    is_copy = np.zeros(len(index), bool)
    if not index.repeats.any():
        return is_copy
    fragments, first = index.fragments, index.first
    writer = fragments.writer[first]
    keys = [np.where(fragments.stays_with_writer[first], writer, -1), episode_codes(fragments)[first], index.actor]
    order = np.lexsort((index.first_row, fragments.written_at[first], *keys))
    bounds = itertools.pairwise(run_bounds(*(key[order] for key in keys)).tolist())
    uses = [order[start:stop] for start, stop in bounds if stop - start > 1 and index.repeats[order[start:stop]].any()]
    steps = _read_steps(index, np.concatenate([np.empty(0, int), *uses]))
    original = {copy: earlier for of_id in uses for copy, earlier in _originals(of_id.tolist(), steps).items()}
    is_copy[list(original)] = True
    is_copy &= index.repeats
    for actor in np.intersect1d(index.actor[is_copy], index.actor[index.repeats & ~is_copy]).tolist():
        of_actor = [number for number in steps if index.actor[number] == actor]
        seen = np.concatenate([np.unique(steps[number].observations) for number in of_actor if not is_copy[number]])
        if len(np.unique(seen)) < len(seen):
            # A writer that goes back to the middle of an episode has still written its steps twice.
            for number in filter(is_copy.__getitem__, of_actor):
                is_copy[number] = index.first_t[number] > 0 and writer[number] == writer[original[number]]
    return is_copy


def _originals(numbers: list[int], steps: dict[int, _Steps]) -> dict[int, int]:
    """Of one id's trajectories, in written order: for each that equals an earlier one, that one."""
    # Of two trajectories that overlap, one has the other's first step.
    starts = np.unique([steps[number].t[0] for number in numbers])
    with_step: dict[tuple[int, int], list[int]] = {}
    originals = {}
    for number in numbers:
        t, values, _ = steps[number]
        at_start = np.isin(t, starts)
        for step in zip(t[at_start].tolist(), values[at_start].tolist(), strict=True):
            candidates = with_step.setdefault(step, [])
            for earlier in candidates[: -_MOST_CANDIDATES - 1 : -1]:
                if number not in originals and _agree(steps[earlier], steps[number]):
                    originals[number] = earlier
            candidates.append(number)
    return originals


def _agree(one: _Steps, other: _Steps) -> bool:
    _, here, there = np.intersect1d(one.t, other.t, assume_unique=True, return_indices=True)
    return bool(np.array_equal(one.values[here], other.values[there]))


def _read_steps(index: Trajectories, numbers: Array) -> dict[int, _Steps]:
    """The steps of these trajectories, for which each chunk is read once."""
    lengths = index.length[numbers]
    chunks, rows = index.locate(np.repeat(numbers, lengths), ranges(np.zeros_like(lengths), lengths))
    columns = np.empty((len(_Steps._fields), len(rows)), np.int64)
    by_chunk = np.argsort(chunks, kind="stable")
    for start, stop in itertools.pairwise(run_bounds(chunks[by_chunk]).tolist()):
        places = by_chunk[start:stop]
        number = int(chunks[places[0]])
        t = index.spans(number).counting_from(index.fragments.t)
        columns[:, places] = t[rows[places]], *_hashes(index.chunks[number], rows[places])
    ends = np.cumsum(lengths)
    spans = zip(numbers.tolist(), (ends - lengths).tolist(), ends.tolist(), strict=True)
    return {number: _Steps(*columns[:, start:stop]) for number, start, stop in spans}


def _hashes(chunk: Chunk, rows: Array) -> tuple[Array, Array]:
    """For these rows, a hash of their values and one of their observations."""
    columns = sorted(chunk.footer.visible_columns.items())
    roots = {name: column.path[0] for name, column in columns if column.per == "step"}
    # Without `obs` the columns have the user's own names, and any of them may be the observation.
    has_obs = "obs" in roots.values()
    names = [name for name, root in roots.items() if (root in _COMPARED if has_obs else root not in INFO_COLUMNS)]
    values, observations = np.zeros((2, len(rows)), np.int64)
    for name, array in chunk.numpy(name for name in names if name != "eps_id").items():
        hashes = _row_hashes(array[rows])
        values = values * 1_000_003 + hashes
        if roots[name] == "obs":
            observations = observations * 1_000_003 + hashes
    return values, observations if has_obs else values


def _row_hashes(array: Array) -> Array:
    if array.dtype == object:
        cells = [cell.tobytes() if isinstance(cell, np.ndarray) else repr(cell) for cell in array]
    else:
        # RLlib's dtypes drift from batch to batch, so numbers are compared at one width.
        wide = np.float64 if array.ndim == 1 and array.dtype.kind in "biuf" else None
        cells = [row.tobytes() for row in np.asarray(np.ma.filled(array, 0), wide).reshape(len(array), -1)]
    return np.fromiter(map(hash, cells), np.int64, len(array))
