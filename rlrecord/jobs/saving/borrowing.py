"""Giving a copy the rendered frames that its steps share with agents who are left out of it."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa

from rlrecord.common.arrays import Array
from rlrecord.dataset import renders
from rlrecord.dataset.chunk import Chunk
from rlrecord.dataset.scan import Scan
from rlrecord.format.renders import FRAMES_BY_IDS, NO_FRAME
from rlrecord.jobs.saving.views import NewColumn


def borrowed_frames(scan: Scan) -> Iterator[tuple[int, str, NewColumn]]:
    """Each column of frames that is to gain some, with its chunk's number. The first row to name a frame gets it."""
    if not renders.has_renders(scan) or scan.rows == Scan(scan.groups).rows:
        return
    columns = [(number, chunk, name) for number, chunk in enumerate(scan.chunks) for name in FRAMES_BY_IDS]
    held = {NO_FRAME}
    for _, chunk, name in columns:
        held.update(renders.held_frames(chunk, name)[0].tolist())
    for number, chunk, name in columns:
        ids, rows = np.unique(renders.frame_ids(chunk, name), return_index=True)
        is_lacking = np.array([each not in held for each in ids.tolist()], bool)
        if is_lacking.any():
            held.update(ids.tolist())
            frames, lenders = FRAMES_BY_IDS[name], renders.scan_of_holders(scan, ids[is_lacking])
            read = partial(_with_borrowed, frames, rows[is_lacking], ids[is_lacking], lenders)
            yield number, frames, NewColumn(chunk.footer.columns[frames], read)


def _with_borrowed(name: str, rows: Array, ids: Array, lenders: Scan, chunk: Chunk) -> list[pa.Array]:
    frames = chunk.arrow([name])[name].to_pylist()
    for row, frame_id in zip(rows.tolist(), ids.tolist(), strict=True):
        frames[row] = renders.stored_frame(lenders, frame_id)
    return [pa.array(frames, pa.string())]
