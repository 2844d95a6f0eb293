"""A dataset's trajectories and episodes at one moment."""

import contextlib
import hashlib
import threading
import warnings
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from rlrecord.common.arrays import Array
from rlrecord.dataset.memo import identity_of
from rlrecord.dataset.scan import Scan
from rlrecord.dataset.tables.frames import data_frame
from rlrecord.dataset.trajectories.index import index_trajectories
from rlrecord.dataset.trajectories.joint import agent_of, agent_order
from rlrecord.dataset.trajectories.returns import warn_of_n_step
from rlrecord.dataset.trajectories.summary import columns_before_infos, final_info_columns
from rlrecord.errors import RLRecordWarning
from rlrecord.viewer.episode_keys import episode_keys
from rlrecord.viewer.values import natural_order

#: Each has its place among the trajectories, once those are sorted by rising return. The page's shortcuts agree.
RANKS = {"best": 1.0, "median": 0.5, "worst": 0.0}
#: Python's filters of warnings belong to the process, so threads have to take turns.
_catching = threading.RLock()


class Catalogue:
    """The summary of a scan, with each row's episode.

    Attributes:
        columns: Those of `summary`, before they become pandas'.
        summary: The frame of `Dataset.summary`.
        keys: For each of its rows, the key of its episode.
        lane: For each of its rows, its place among the lanes of its episode.
        is_reused: As in `EpisodeKeys`.
        notes: What opening the dataset and summing it up warned of.
    """

    def __init__(self, scan: Scan, version: str, notes: list[str]) -> None:
        self.scan, self.version, self.notes = scan, version, list(notes)
        with noting(self.notes):
            warn_of_n_step(scan)
            self.index = index = index_trajectories(scan)
            self.columns = columns_before_infos(scan, index) | final_info_columns(scan, index, None)
        self.summary = data_frame(self.columns, len(index))
        self._keys, self.is_reused = episode_keys(index)
        self.lane = self._lanes()

    @cached_property
    def keys(self) -> list[str]:
        digits = self._keys.astype(">u8").tobytes().hex()
        return [digits[start : start + 16] for start in range(0, len(digits), 16)]

    def rows_of(self, key: str) -> Array:
        """The trajectories of an episode, in the order of its lanes. There is none for an unknown key."""
        rows = np.flatnonzero(self._keys == np.uint64(int(key, 16)))
        return rows[np.argsort(self.lane[rows])]

    def rows_ranked(self, rank: str, among: Array | bool = True) -> Array:
        """The rows that have the return of one of `RANKS`. There is none if no row has a return.

        An episode that was cut off has too small or too large a return, so it counts only if none is complete.
        """
        returns = self.columns["return"]
        is_scored = among & ~np.isnan(returns)
        is_complete = is_scored & self.index.complete
        if not len(rows := np.flatnonzero(is_complete if is_complete.any() else is_scored)):
            return rows
        return np.asarray(rows[returns[rows] == np.sort(returns[rows])[int(RANKS[rank] * (len(rows) - 1))]])

    def _lanes(self) -> Array:
        """Lanes are numbered by agent and then by time, so that the table can name them without reading a step."""
        index, agents = self.index, list(map(agent_of, self.index.actors))
        in_order = sorted(set(agents), key=lambda agent: tuple(map(natural_order, agent_order(agent))))
        places = {agent: place for place, agent in enumerate(in_order)}
        agent = np.array([places[agent] for agent in agents], np.int64)[index.actor]
        order = np.lexsort((index.first_t, agent, self._keys))
        lanes = np.empty(len(index), np.int64)
        lanes[order] = np.arange(len(index)) - np.searchsorted(self._keys[order], self._keys[order])
        return lanes


def version_of(scan: Scan) -> str:
    """Changes whenever the selected rows do."""
    return hashlib.blake2b(repr(list(map(identity_of, scan.chunks))).encode(), digest_size=8).hexdigest()


@contextlib.contextmanager
def noting(notes: list[str]) -> Iterator[None]:
    """Add rlrecord's warnings within this block to `notes`, each once."""
    with _catching, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RLRecordWarning)
        yield
    messages = (str(warning.message) for warning in caught if issubclass(warning.category, RLRecordWarning))
    notes[:] = dict.fromkeys([*notes, *messages])
