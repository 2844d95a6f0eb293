"""Reading one trajectory by its position in the summary."""

import numpy as np

from rlrecord.common.arguments import ColumnNames, whole_number
from rlrecord.common.text import count
from rlrecord.dataset.described import describe_sources
from rlrecord.dataset.scan import Scan
from rlrecord.dataset.tables import tables
from rlrecord.dataset.trajectories import episodes
from rlrecord.dataset.trajectories.fragments import run_bounds
from rlrecord.dataset.trajectories.index import kept_index
from rlrecord.dataset.trajectories.trajectory import ScanLink, Trajectory, make_trajectory
from rlrecord.errors import QueryError
from rlrecord.format.decode import nest

_BY_ID = "For an id, use filter(eps_id=...)"


class _NoSuchTrajectory(QueryError, IndexError):
    """Also an `IndexError`, as a list would raise."""


def read_episode(scan: Scan, position: int, columns: ColumnNames) -> Trajectory:
    """What `episodes` gives at a position. The scan's index tells which row groups hold its steps."""
    position = whole_number("position", position, None, QueryError, f", a row of summary(). {_BY_ID}")
    index = kept_index(scan)
    if not -len(index) <= position < len(index):
        raise _NoSuchTrajectory(f"position is {position}, but summary() has {count(len(index), 'row')}. {_BY_ID}.")
    number = position % len(index)
    names, stored = episodes.columns_by_policy(scan, columns)[str(index.actors[index.actor[number]].policy_id)]
    steps = np.arange(index.length[number])
    chunk_of_step, row_of_step = index.locate(np.full_like(steps, number), steps)
    by_chunk = np.argsort(chunk_of_step, kind="stable")
    shares = np.split(by_chunk, run_bounds(chunk_of_step[by_chunk])[1:-1])
    steps_in = {index.chunks[chunk_of_step[share[0]]]: share for share in shares}
    pieces = [
        {name: array[row_of_step[share]] for name, array in tables.chunk_arrays(chunk, stored, names).items()}
        for chunk, share in steps_in.items()
    ]
    by_step = np.argsort(by_chunk)
    arrays = {name: tables.concatenate([piece.pop(name) for piece in pieces])[by_step] for name in names}
    meanings = describe_sources(scan, steps_in)
    files = [(meanings[id(chunk.source)], share) for chunk, share in steps_in.items()]
    (attributes,) = episodes.attributes_of(index, np.array([number]))
    steps_by_name, link = nest(arrays, stored), ScanLink(scan, number)
    return make_trajectory(steps_by_name, attributes, files, stored, episodes.has_text_ids(scan), link)
