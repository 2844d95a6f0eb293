"""Finding and reading rendered frames, which no other reader loads.

Rows name their frames by id, and one row of one agent holds each. So a frame is looked for in all of a scan's row
groups, whatever its selection.
"""

import itertools
import weakref
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from rlrecord.common.arrays import Array
from rlrecord.common.text import count
from rlrecord.dataset.chunk import Chunk
from rlrecord.dataset.scan import Scan
from rlrecord.errors import QueryError
from rlrecord.format.codecs.base import valid_rows
from rlrecord.format.renders import FRAMES_BY_IDS, LAST_RENDER_ID, NO_FRAME, RENDER_ID, pixels_of, png_of
from rlrecord.storage.cache import BoundedCache

if TYPE_CHECKING:
    from rlrecord.dataset.trajectories.index import Trajectories

#: Ids that differ by more than this are taken to be of different episodes. A mistake would only cost time.
_EPISODES_APART = 2**32
_KEPT_BYTES, _ENTRY_BYTES = 64 * 2**20, 2**10
#: The ids and the frames that the row groups which were read last hold.
_read_last = BoundedCache[tuple[Array, pa.Array]](_KEPT_BYTES)


class Frames(Sequence[Array]):
    """Rendered frames as `uint8` arrays, each read when it is asked for. Threads may share it.

    Attributes:
        ids: Each frame's id, or `NO_FRAME` for a step that has none.
    """

    def __init__(self, scan: Scan, ids: Array) -> None:
        self._scan, self.ids = scan, ids

    @classmethod
    def of_steps(cls, scan: Scan, ids: Array, last_ids: Array) -> "Frames":
        """The frames of steps with these two columns: one for each, then any that follows their end; or none."""
        last = last_ids.max(initial=NO_FRAME)
        return cls(scan, np.append(ids, last) if last > ids.max(initial=NO_FRAME) else ids if ids.any() else ids[:0])

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: Any) -> Any:
        return Frames(self._scan, self.ids[index]) if isinstance(index, slice) else pixels_of(self.png(index))

    def __repr__(self) -> str:
        return f"<{count(len(self), 'rendered frame')}>"

    def png(self, index: int) -> bytes:
        """One frame as a PNG file."""
        if (stored := stored_frame(self._scan, self.ids[index])) is None:
            raise QueryError(
                f"Frame {index} of this episode is not in {self._scan.name}. The agents of an episode share their "
                "frames, so open the whole dataset, and choose a policy with filter(policy_id=...). If you have, "
                "then rendering failed at that step, or a file is missing."
            )
        return png_of(stored)


class _Directory:
    """Which row groups of a scan may hold which frames. Building it reads their ids, and no frame."""

    def __init__(self, scan: Scan) -> None:
        #: For each episode in each row group: the whole chunk with its column of ids, and the least and greatest id.
        self._holders: list[tuple[Chunk, str]] = []
        spans = []
        for (source, group), (name, frames) in itertools.product(scan.groups, FRAMES_BY_IDS.items()):
            footer, chunk = source.footer, Chunk(source, group)
            if frames in footer.render_names and any(frames in footer.layouts[e.layout].index for e in chunk.entries):
                ids = np.setdiff1d(frame_ids(chunk, name), NO_FRAME)
                for of_episode in filter(len, np.split(ids, 1 + np.flatnonzero(np.diff(ids) > _EPISODES_APART))):
                    self._holders.append((chunk, name))
                    spans.append(of_episode[[0, -1]])
        self._least, self._greatest = np.array(spans, np.int64).reshape(-1, 2).T

    def holders_of(self, frame_id: int) -> list[tuple[Chunk, str]]:
        return [self._holders[n] for n in np.flatnonzero((self._least <= frame_id) & (frame_id <= self._greatest))]


_directories: "weakref.WeakKeyDictionary[Scan, _Directory]" = weakref.WeakKeyDictionary()


def stored_frame(scan: Scan, frame_id: int) -> str | None:
    """The frame with an id as its column has it, or None if no row of the scan's row groups does."""
    if scan not in _directories:
        _directories[scan] = _Directory(scan)
    for chunk, name in _directories[scan].holders_of(frame_id):
        key = chunk.source.location, chunk.key, chunk.rows, name  # A journal's last row group grows.
        if (held := _read_last.get(key)) is None:
            frames = chunk.arrow([FRAMES_BY_IDS[name]])[FRAMES_BY_IDS[name]]
            held = frame_ids(chunk, name)[valid_rows(frames)], frames.drop_null()
            _read_last.put(key, held, min(frames.nbytes + _ENTRY_BYTES, _KEPT_BYTES))
        if len(rows := np.flatnonzero(held[0] == frame_id)):
            return str(held[1][rows[0]].as_py())
    return None


def has_renders(scan: Scan) -> bool:
    """Whether any of the selected files is of a recording that renders. Only footers are read."""
    return any(source.footer.render_names for source in scan.sources)


def frame_ids(chunk: Chunk, name: str = RENDER_ID) -> Array:
    """One of the two columns of ids for a chunk's selected rows, with `NO_FRAME` where it has none."""
    if name not in chunk.footer.render_names:
        return np.full(chunk.rows, NO_FRAME)
    return np.asarray(chunk.arrow([name])[name].fill_null(NO_FRAME).to_numpy())


def are_rendered(index: "Trajectories") -> Array:
    """For each trajectory, whether it has frames. This reads one column of ids, and no frame."""
    is_rendered = np.zeros(len(index), bool)
    for number, chunk in enumerate(index.chunks):
        if chunk.footer.render_names and (has_frame := frame_ids(chunk) != NO_FRAME).any():
            is_rendered[index.for_rows(number, index.trajectory)[has_frame]] = True
    return is_rendered


def frames_of(scan: Scan, index: "Trajectories", trajectories: Iterable[int]) -> Frames:
    """The frames of one trajectory of a scan's index, or of several of one episode. No frame is read yet.

    There is one for each env step at which any of them acted, in order, and then one for their end if they have one.
    """
    numbers = np.fromiter(trajectories, np.int64)
    rows = index.scan_rows(numbers, np.zeros_like(numbers), index.length[numbers])
    chunk_of_row = np.searchsorted(index.chunk_starts, rows, "right") - 1
    ids = {name: np.empty(len(rows), np.int64) for name in FRAMES_BY_IDS}
    for number in np.unique(chunk_of_row).tolist():
        is_here = chunk_of_row == number
        for name, values in ids.items():
            values[is_here] = frame_ids(index.chunks[number], name)[rows[is_here] - index.chunk_starts[number]]
    by_step = ids[RENDER_ID] if len(numbers) == 1 else np.setdiff1d(ids[RENDER_ID], NO_FRAME)
    return Frames.of_steps(scan, by_step, ids[LAST_RENDER_ID])
