"""Keeping the rows of trajectories that end in a later chunk, within a budget.

Those of the trajectories that end next stay as they are. Where more are under way at once, as in a vector env, the rest
go on a shelf, in bundles of trajectories that end one after the other.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rlrecord.common.arrays import Array
from rlrecord.dataset.described import Meaning
from rlrecord.dataset.tables import tables
from rlrecord.dataset.trajectories.fragments import run_bounds
from rlrecord.dataset.trajectories.index import Trajectories
from rlrecord.dataset.trajectories.shelf import Shelf

#: How much of the trajectories that end next stays off the shelf, and how much is taken from it at once.
_NEAR_BYTES = 64 * 2**20
_BUNDLE_BYTES = 32 * 2**20
#: Each row may come from a chunk of its own, and then takes about this much besides its values.
_ROW_OVERHEAD = 1024

#: For each file that a trajectory was read from, what it says and the positions of its steps.
Files = Sequence[tuple[Meaning, slice | Array]]


class _Shelved(NamedTuple):
    """Rows of one chunk: for each its trajectory, the chunk's number, and its position; and their columns."""

    keys: Array
    steps: dict[str, Array]


class Unfinished:
    """The rows so far of an index's trajectories, which must be finished in the order of their numbers.

    Args:
        files: What the file of each chunk says.
        row_bytes: By policy as text, about what a row's arrays take.
    """

    def __init__(self, index: Trajectories, files: Sequence[Meaning], row_bytes: Mapping[str, int]) -> None:
        self._index, self._files = index, files
        of_actor = np.array([row_bytes.get(str(actor.policy_id), 0) for actor in index.actors], np.int64)
        self._bytes_before = np.append(0, np.cumsum(index.length * (of_actor[index.actor] + _ROW_OVERHEAD)))
        self._bundle = self._bytes_before[1:] // _BUNDLE_BYTES
        self._last_chunk = np.zeros(len(index), np.int32)
        np.maximum.at(self._last_chunk, index.trajectory, index.fragments.chunk)
        self._near: dict[int, list[tuple[Array, dict[str, Array], Files]]] = {}
        self._shelf = Shelf[_Shelved]()

    def first_far(self, chunk: int) -> int:
        """The first trajectory whose rows in a chunk go to `shelve`. Those before it go to `add`."""
        going_on = int(np.searchsorted(self._last_chunk, np.int32(chunk), "right"))
        fitting = int(np.searchsorted(self._bytes_before, self._bytes_before[going_on] + _NEAR_BYTES, "right")) - 1
        return max(going_on + 1, fitting)

    def add(
        self, trajectory: int, chunk: int, positions: Array, steps: dict[str, Array]
    ) -> tuple[dict[str, Array], Files] | None:
        """Add a trajectory's rows in a chunk. If those are its last, give all its arrays in the order of its steps."""
        positions = positions.copy()
        self._near.setdefault(trajectory, []).append((positions, steps, [(self._files[chunk], positions)]))
        if self._last_chunk[trajectory] > chunk:
            return None
        self._take_bundle(int(self._bundle[trajectory]))
        all_positions, all_steps, files = zip(*self._near.pop(trajectory), strict=True)
        return _joined(all_steps, np.argsort(np.concatenate(all_positions))), list(itertools.chain(*files))

    def shelve(self, chunk: int, arrays: dict[str, Array], rows: Array, trajectory: Array, positions: Array) -> None:
        """Put these rows of a chunk's arrays aside. They come in the order of their trajectories."""
        bundle, keys = self._bundle[trajectory], np.column_stack([trajectory, np.full_like(rows, chunk), positions])
        for start, stop in itertools.pairwise(run_bounds(bundle).tolist()):
            steps = {name: array.take(rows[start:stop], 0) for name, array in arrays.items()}
            self._shelf.put(int(bundle[start]), _Shelved(keys[start:stop], steps))

    def close(self) -> None:
        self._shelf.close()

    def _take_bundle(self, bundle: int) -> None:
        by_policy: dict[str, list[_Shelved]] = {}
        for shelved in self._shelf.take(bundle):
            by_policy.setdefault(str(self._files[shelved.keys[0, 1]].policy_id), []).append(shelved)
        while by_policy:
            all_keys, all_steps = zip(*by_policy.popitem()[1], strict=True)
            keys = np.concatenate(all_keys)
            order = np.argsort(keys[:, 0], kind="stable")
            steps = _joined(all_steps, order)
            trajectory, chunk, positions = keys[order].T
            chunks, in_chunks = np.unique(chunk, return_inverse=True)
            file = np.array([id(self._files[number]) for number in chunks.tolist()])[in_chunks]
            files: dict[int, list[tuple[Meaning, slice | Array]]] = {}
            for start, stop in itertools.pairwise(run_bounds(trajectory, file).tolist()):
                of_file = self._files[chunk[start]], positions[start:stop].copy()
                files.setdefault(int(trajectory[start]), []).append(of_file)
            for start, stop in itertools.pairwise(run_bounds(trajectory).tolist()):
                number, rows = int(trajectory[start]), {name: array[start:stop] for name, array in steps.items()}
                self._near.setdefault(number, []).insert(0, (positions[start:stop], rows, files[number]))


def _joined(parts: Sequence[dict[str, Array]], order: Array) -> dict[str, Array]:
    """The rows of several sets of arrays in this order. The sets are emptied, so that few rows are held twice."""
    joined = {name: tables.concatenate([arrays.pop(name) for arrays in parts]) for name in list(parts[0])}
    return joined if (np.diff(order) == 1).all() else {name: joined.pop(name)[order] for name in list(joined)}
