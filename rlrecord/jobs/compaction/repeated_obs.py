"""Finding the frames that need not go on `compact`'s shelf, because the step before has them as its `new_obs`.

Time-major files store both, since the two rows are not adjacent there.
"""

import itertools
from collections import deque

import numpy as np
import pyarrow as pa

from rlrecord.common.arrays import Array
from rlrecord.dataset.trajectories.fragments import run_bounds

#: How much of the latest `new_obs` is kept to compare with: one step of a thousand Atari envs.
_RECENT_BYTES = 32 * 2**20


class RecentSteps:
    """The `new_obs` of the last few chunks."""

    def __init__(self) -> None:
        self._chunks: deque[tuple[Array, Array, Array]] = deque()

    def add(self, places: Array, rows: Array, obs: Array, new_obs: Array) -> Array:
        """Add a chunk, and say at which of its places `obs` is known to repeat the `new_obs` of the place before.

        Args:
            places, rows: Where the chunk's rows go, in rising order, and which row goes to each.
            obs, new_obs: The whole chunk's, as `[rows, width]` bytes.
        """
        while sum(kept.nbytes for *_, kept in self._chunks) > _RECENT_BYTES:
            self._chunks.popleft()
        self._chunks.append((places, rows, new_obs))
        repeats = np.zeros(len(obs), bool)
        for their_places, their_rows, their_new_obs in self._chunks:
            found = np.minimum(np.searchsorted(their_places, places - 1), len(their_places) - 1)
            follows = np.flatnonzero(their_places[found] == places - 1)
            follows = follows[np.argsort(rows[follows])]
            after, before = rows[follows], their_rows[found[follows]]
            # Envs keep their order from step to step, so many rows are compared at once, where they lie.
            for start, stop in itertools.pairwise(run_bounds(after - np.arange(len(after)), after - before).tolist()):
                ours, theirs = (slice(side[start], side[start] + stop - start) for side in (after, before))
                repeats[ours] = pa.py_buffer(obs[ours]).equals(pa.py_buffer(their_new_obs[theirs]))
        return np.asarray(repeats[rows])
