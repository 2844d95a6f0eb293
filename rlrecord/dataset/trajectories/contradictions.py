"""Checking guessed trajectories against their observations: a step's `new_obs` must be the next step's `obs`."""

import itertools
import warnings
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from rlrecord.common.arrays import Array, ranges
from rlrecord.common.callers import level_of_caller
from rlrecord.dataset.chunk import Chunk
from rlrecord.dataset.scan import Scan
from rlrecord.errors import RLRecordWarning
from rlrecord.format.footer import Footer

if TYPE_CHECKING:
    from rlrecord.dataset.trajectories.index import Trajectories

#: A reader checks row groups until it has decoded this much. Each counts as at least `_LEAST_BYTES`, for its request.
_MOST_BYTES = 16 * 2**20
_LEAST_BYTES = 2**21
#: How much is compared at once, which bounds the copies.
_BLOCK_BYTES = 2**22


class Contradictions(NamedTuple):
    """How many guessed pairs of consecutive steps were compared, how many do not fit, and a chunk with one."""

    compared: int
    found: int
    chunk: Chunk

    def __str__(self) -> str:
        return (
            "Steps that do not follow each other are joined into trajectories: new_obs is not the next step's obs in "
            f"{self.found:,} of the {self.compared:,} pairs that were compared, as in {self.chunk.source.location}. "
            "Lengths, returns and windows are then wrong. The data does not say which steps belong together, as when "
            "several envs take turns without ids of their own. "
            "Write each step with its t, and an eps_id that no other episode has."
        )


def warn_of_contradictions(index: "Trajectories", scan: Scan) -> None:
    """Check a sample of the row groups that the scan selects from, however large the dataset is."""
    if not index.is_guessed.any():
        return
    selected = {(id(chunk.source), chunk.group) for chunk in scan.filled_chunks}
    chunks = {number: index.chunks[number] for number in chunks_with_guesses(index)}
    chunks = {number: chunk for number, chunk in chunks.items() if (id(chunk.source), chunk.group) in selected}
    # Each writer's first row group comes before any writer's second, since one writer alone may be at fault.
    turn, taken = {}, Counter[object]()
    for number, chunk in chunks.items():
        writer = chunk.policy_id, chunk.footer.writer_id
        turn[number], taken[writer] = taken[writer], taken[writer] + 1
    numbers = sorted(chunks, key=turn.__getitem__)
    before = itertools.accumulate((_bytes_to_check(chunks[number]) for number in numbers), initial=0)
    sample = [number for number, spent in zip(numbers, before, strict=False) if spent < _MOST_BYTES]
    if contradictions := find_contradictions(index, sorted(sample)):
        warnings.warn(str(contradictions), RLRecordWarning, stacklevel=level_of_caller())


def chunks_with_guesses(index: "Trajectories") -> list[int]:
    """The chunks that have a step on either side of a guessed join, and observations to check it by."""
    guessed = np.flatnonzero(index.is_guessed)
    later = index.order[guessed]
    earlier = index.order[guessed[index.position[later] > 0] - 1]
    numbers = np.union1d(index.fragments.chunk[earlier], index.locate_in_fragments(later, np.zeros_like(later))[0])
    if index.interleaving is not None and not index.is_told_apart.all():
        inside = [n for n in range(len(index.chunks)) if not index.is_told_apart[index.spans(n).fragment].all()]
        numbers = np.union1d(numbers, inside)
    return [number for number in numbers.tolist() if _leaves(index.chunks[number].footer)]


def find_contradictions(index: "Trajectories", numbers: Iterable[int]) -> Contradictions | None:
    """Compare the guessed pairs of steps that lie in the chunks with these numbers, which rise. None if all fit."""
    joins_next, joins_previous = _joins_to_check(index)
    # With all trajectories laid end to end, where each fragment begins. A join is known by the step after it.
    places = (np.cumsum(index.length) - index.length)[index.trajectory] + index.position
    #: For a join between two chunks, the observation from the one that was read first.
    waiting: dict[int, dict[str, Array]] = {}
    compared, found = 0, Counter[int]()
    for number in numbers:
        chunk, (start, rows, fragment, skipped) = index.chunks[number], index.spans(number)
        leaves = _leaves(chunk.footer)
        arrays = chunk.numpy([*leaves, *leaves.values()])
        sides = [{name: arrays[new_name] for name, new_name in leaves.items()}, {name: arrays[name] for name in leaves}]
        is_unkeyed, place = ~index.is_told_apart[fragment], places[fragment] + skipped
        is_before = np.where(skipped + rows < index.fragments.rows[fragment], is_unkeyed, joins_next[fragment])
        is_after = np.where(skipped > 0, is_unkeyed, joins_previous[fragment])
        # The joins that have the step before them here and those that have the step after them, with those rows.
        joins = (place + rows)[is_before], place[is_after]
        join_rows = (start + rows - 1)[is_before], start[is_after]
        _, *both_here = np.intersect1d(*joins, assume_unique=True, return_indices=True)
        inner = ranges(start[is_unkeyed], rows[is_unkeyed] - 1)
        pairs = np.hstack([np.stack([inner, inner + 1]), np.stack(list(map(np.take, join_rows, both_here)))])
        block = max(1, _BLOCK_BYTES * chunk.rows // _bytes_to_check(chunk))
        for first in range(0, pairs.shape[1], block):
            found[number] += _count_unlike(*map(_take, sides, pairs[:, first : first + block]))
        compared += pairs.shape[1]
        for side, side_joins, side_rows, done in zip(sides, joins, join_rows, both_here, strict=True):
            for join, row in zip(np.delete(side_joins, done).tolist(), np.delete(side_rows, done), strict=True):
                observation = _take(side, row[None])
                if join in waiting:
                    found[number] += _count_unlike(observation, waiting.pop(join))
                    compared += 1
                else:
                    waiting[join] = observation
    return Contradictions(compared, found.total(), index.chunks[min(+found)]) if found.total() else None


def _joins_to_check(index: "Trajectories") -> Array:
    """For each fragment, whether to check its join to the next of its trajectory, and that to the one before."""
    fragments, earlier, later = index.fragments, index.order[:-1], index.order[1:]
    is_join = index.is_guessed[1:] & (index.stretch[earlier] == index.stretch[later]) & ~fragments.ended[earlier]
    # Keyed rows may be shuffled over all the files, and comparing them all would hold most observations at once.
    later_chunk, _ = index.locate_in_fragments(later, np.zeros_like(later))
    is_join &= ~index.is_told_apart[later] | (abs(fragments.chunk[earlier] - later_chunk) <= 1)
    joins = np.zeros((2, len(fragments)), bool)
    joins[0, earlier[is_join]] = joins[1, later[is_join]] = True
    return joins


def _leaves(footer: Footer) -> dict[str, str]:
    """The name of each leaf of `obs` that can be checked, with that of the same leaf of `new_obs`."""
    # An n-step row's `new_obs` is that of a later step, and a learner's rows need not follow each other.
    if footer.origin.batches_are_draws or (footer.transforms.get("n_step") or 1) > 1:
        return {}
    new = {column.path[1:]: column for column in footer.columns.values() if column.path[0] == "new_obs"}
    return {
        name: new[column.path[1:]].name
        for name, column in footer.columns.items()
        if column.path[0] == "obs" and column.path[1:] in new
    }


def _bytes_to_check(chunk: Chunk) -> int:
    footer = chunk.footer
    row_bytes = sum(2 * footer.columns[name].row_bytes for name in _leaves(footer))
    return max(_LEAST_BYTES, row_bytes * footer.group_rows[chunk.group])


def _take(leaves: dict[str, Array], rows: Array) -> dict[str, Array]:
    return {name: array[rows] for name, array in leaves.items()}


def _count_unlike(one: dict[str, Array], other: dict[str, Array]) -> int:
    """In how many rows two observations differ in some leaf."""
    unlike = [_differ(one[name], other[name]) for name in one.keys() & other.keys()]
    return int(np.count_nonzero(np.any(unlike, axis=0)))


def _differ(one: Array, other: Array) -> Array:
    """Which rows surely differ. A missing value, a NaN and the rounding to a narrower float prove nothing."""
    count = len(one)
    if one.dtype == object and other.dtype == object:
        return np.fromiter(map(_objects_differ, one.flat, other.flat), bool, count)
    if one.size != other.size or not {one.dtype.kind, other.dtype.kind} <= set("biuf"):
        return np.zeros(count, bool)
    one, other = one.reshape(count, -1), other.reshape(count, -1)
    differs = one != other
    if not np.ma.filled(differs, False).any():
        return np.zeros(count, bool)
    if floats := [np.finfo(array.dtype) for array in (one, other) if array.dtype.kind == "f"]:
        # A column of doubles may hold values that went through 32 bits.
        coarsest = max([*floats, np.finfo(np.float32)], key=lambda info: float(info.eps))
        with np.errstate(invalid="ignore", over="ignore"):
            differs &= abs(one - other) > coarsest.eps * abs(other * 1.0) + coarsest.tiny
    return np.asarray(np.ma.filled(differs, False).any(axis=1))


def _objects_differ(one: object, other: object) -> bool:
    """Whether two texts, or two arrays of varying length, differ. Other objects are not judged."""
    if isinstance(one, np.ndarray) and isinstance(other, np.ndarray) and object not in (one.dtype, other.dtype):
        return one.size != other.size or bool(one.size and _differ(one[None], other[None])[0])
    return isinstance(one, str) and isinstance(other, str) and one != other
