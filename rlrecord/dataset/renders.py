"""Finding and reading rendered frames, which no other reader loads.

Rows name their frames by id, and one row of one agent holds each. So a frame is looked for in all of a scan's row
groups, whatever its selection.
"""

import itertools
import weakref
from collections.abc import Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rlrecord.common.arrays import Array
from rlrecord.common.text import count
from rlrecord.dataset.chunk import Chunk
from rlrecord.dataset.memo import remembered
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
#: What `held_frames` gave for the row groups that were read last.
_read_last = BoundedCache[tuple[Array, pa.Array]](_KEPT_BYTES)


class Frames(Sequence[Array]):
    """Rendered frames as `uint8` arrays, each read when it is asked for. Threads may share it.

    Attributes:
        ids: Each frame's id, or `NO_FRAME` for a step that has none.
    """

    def __init__(self, scan: Scan, ids: Array) -> None:
        self._scan, self.ids = scan, ids

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: Any) -> Any:
        return Frames(self._scan, self.ids[index]) if isinstance(index, slice) else pixels_of(self.png(index))

    def __repr__(self) -> str:
        return f"<{count(len(self), 'rendered frame')}>"

    def repeated(self, counts: Array) -> "Frames":
        """These frames, with each of the first ones as many times as its count says."""
        times = np.ones(len(self), np.int64)
        times[: len(counts)] = counts[: len(self)]
        return Frames(self._scan, np.repeat(self.ids, times))

    def png(self, index: int) -> bytes:
        """One frame as a PNG file."""
        if self.ids[index] == NO_FRAME:
            raise QueryError(f"There is no frame {index}: render() failed before then, which ended the frames.")
        if (stored := stored_frame(self._scan, self.ids[index])) is None:
            raise QueryError(
                f"Frame {index} of this episode is not in {self._scan.name}. The agents of an episode share their "
                "frames, so open all of the dataset's files, and choose a policy with filter(policy_id=...)."
            )
        return png_of(stored)


def has_renders(scan: Scan) -> bool:
    """Whether any of the selected files is of a recording that renders. Only footers are read."""
    return any(source.footer.render_names for source in scan.unlike_sources)


def are_rendered(index: "Trajectories") -> Array:
    """For each trajectory, whether it has frames. This reads one column of ids, and no frame."""
    is_rendered = np.zeros(len(index), bool)
    for number, chunk in enumerate(index.chunks):
        if (bits := remembered(chunk, RENDER_ID, partial(_rendered_rows, chunk))).any():
            has_frame = np.unpackbits(bits, count=chunk.rows).view(bool)
            is_rendered[index.for_rows(number, index.trajectory)[has_frame]] = True
    return is_rendered


def _rendered_rows(chunk: Chunk) -> Array:
    """A bit for each selected row, which is set if it has a frame."""
    return np.packbits(frame_ids(chunk, RENDER_ID) != NO_FRAME)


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
    by_step, last = ids[RENDER_ID], ids[LAST_RENDER_ID].max(initial=NO_FRAME)
    if len(numbers) > 1 or not by_step.any():
        by_step = np.setdiff1d(by_step, NO_FRAME)
    return Frames(scan, np.append(by_step, last) if last > by_step.max(initial=NO_FRAME) else by_step)


def frame_ids(chunk: Chunk, name: str) -> Array:
    """One of the two columns of ids for a chunk's selected rows, with `NO_FRAME` where it has none."""
    if name not in chunk.footer.render_names:
        return np.full(chunk.rows, NO_FRAME)
    return np.asarray(chunk.arrow([name])[name].fill_null(NO_FRAME).to_numpy())


def held_frames(chunk: Chunk, name: str) -> tuple[Array, pa.Array]:
    """Those of a column's ids whose frames the chunk's selected rows hold, and those frames."""
    if not _may_hold(chunk, column := FRAMES_BY_IDS[name]):
        return np.empty(0, np.int64), pa.array([], pa.string())
    frames = chunk.arrow([column])[column]
    return frame_ids(chunk, name)[valid_rows(frames)], frames.drop_null()


def frame_bytes(chunk: Chunk) -> Array:
    """How much each selected row holds of frames. This reads them."""
    sizes = np.zeros(chunk.rows, np.int64)
    for frames in chunk.arrow(name for name in FRAMES_BY_IDS.values() if _may_hold(chunk, name)).values():
        sizes += pc.binary_length(frames).fill_null(0).to_numpy()
    return sizes


def stored_frame(scan: Scan, frame_id: int) -> str | None:
    """The frame with an id as its column has it, or None if no row of the scan's row groups does."""
    for chunk, name in _directory_of(scan).holders_of(frame_id):
        key = chunk.source.location, chunk.key, chunk.rows, name  # A journal's last row group grows.
        if (held := _read_last.get(key)) is None:
            held = held_frames(chunk, name)
            _read_last.put(key, held, min(held[1].nbytes + _ENTRY_BYTES, _KEPT_BYTES))
        if len(rows := np.flatnonzero(held[0] == frame_id)):
            return str(held[1][rows[0]].as_py())
    return None


def scan_of_holders(scan: Scan, ids: Array) -> Scan:
    """A scan of only those row groups in which `stored_frame` would look for these frames."""
    holders = dict.fromkeys(chunk for each in ids.tolist() for chunk, _ in _directory_of(scan).holders_of(each))
    return Scan([(chunk.source, chunk.group) for chunk in holders], name=scan.name)


class _Directory:
    """Which row groups of a scan may hold which frames. Building it reads their ids, and no frame."""

    def __init__(self, scan: Scan) -> None:
        #: For each episode in each row group, the whole chunk and the name of its column of ids.
        self._holders: list[tuple[Chunk, str]] = []
        bounds = []
        for chunk, name in itertools.product(itertools.starmap(Chunk, scan.groups), FRAMES_BY_IDS):
            if _may_hold(chunk, FRAMES_BY_IDS[name]):
                ids = np.setdiff1d(frame_ids(chunk, name), NO_FRAME)
                for of_episode in filter(len, np.split(ids, 1 + np.flatnonzero(np.diff(ids) > _EPISODES_APART))):
                    self._holders.append((chunk, name))
                    bounds.append(of_episode[[0, -1]])
        self._least, self._greatest = np.array(bounds, np.int64).reshape(-1, 2).T

    def holders_of(self, frame_id: int) -> list[tuple[Chunk, str]]:
        return [self._holders[n] for n in np.flatnonzero((self._least <= frame_id) & (frame_id <= self._greatest))]


_directories: weakref.WeakKeyDictionary[Scan, _Directory] = weakref.WeakKeyDictionary()


def _directory_of(scan: Scan) -> _Directory:
    if scan not in _directories:
        _directories[scan] = _Directory(scan)
    return _directories[scan]


def _may_hold(chunk: Chunk, column: str) -> bool:
    """Whether a selected part was written with a column of frames, by the footer."""
    footer = chunk.footer
    return column in footer.render_names and any(column in footer.layouts[part.layout].index for part in chunk.entries)
