"""The table of `Dataset.summary`: a row for each trajectory."""

import warnings
from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow as pa

from rlrecord.common.arrays import Array
from rlrecord.dataset.progress import each_chunk
from rlrecord.dataset.scan import Scan
from rlrecord.dataset.tables import infos
from rlrecord.dataset.tables.frames import data_frame, frame_column, id_type
from rlrecord.dataset.trajectories.index import Trajectories, index_trajectories
from rlrecord.dataset.trajectories.returns import checked_gamma, trajectory_returns, warn_of_n_step
from rlrecord.errors import RLRecordWarning

FINAL_INFO = "final_info"
#: The info that came with the last observation that was acted on, for data without `new_infos`.
LAST_INFO = "last_info"


def summarize(scan: Scan, gamma: float | None = None) -> Any:
    if gamma is not None:
        checked_gamma(gamma)
    warn_of_n_step(scan)
    index = index_trajectories(scan)
    columns = {
        "eps_id": index.eps_id,
        **_actor_columns(index, "agent_id", "agent_index", "policy_id"),
        "length": index.length,
        "return": trajectory_returns(index),
        **({} if gamma is None else {"discounted_return": trajectory_returns(index, gamma)}),
        "complete": index.complete,
        "terminated": index.terminated,
        "truncated": index.truncated,
        **_actor_columns(index, "phase"),
        "iteration": pa.array(index.iteration, mask=index.iteration < 0),
        "first_t": pa.array(index.first_t, mask=index.fragments.began_earlier[index.first]),
        "writer_id": _id_column(index.writers, index.fragments.writer[index.last]),
        "run": _id_column([chunk.footer.run_id for chunk in index.chunks], index.fragments.chunk[index.last]),
    }
    root = final_info_column(scan)
    columns |= final_infos(index, root, FINAL_INFO if root == "new_infos" else LAST_INFO)
    return data_frame(columns, len(index))


def final_info_column(scan: Scan) -> str:
    """The info that tells how a trajectory ended: `new_infos`, or `infos` in data without it."""
    return "new_infos" if any(infos.is_under(name, "new_infos") for name in scan.names) else "infos"


def final_infos(index: Trajectories, root: str, name: str, keys: Collection[str] | None = None) -> dict[str, Any]:
    """The keys of the info `root` in each trajectory's last row, under `name`. Null where it has not ended.

    Too many rare keys are left out with a warning. A refusal would have no remedy, as a summary takes no `columns`.
    """
    prefixes = [root] if keys is None else [f"{root}.{key}" for key in keys]
    is_end = np.zeros(len(index.fragments), bool)
    is_end[index.last] = index.ended
    by_chunk, limit = [], infos.KeyLimit(None)
    for number, chunk in each_chunk(index.chunks, "Reading final infos"):
        in_chunk = index.in_chunk(number)
        rows = index.fragments.last_row(in_chunk)[is_end[in_chunk]]
        if len(rows):
            by_chunk.append((len(rows), infos.expand(chunk, prefixes, rows, limit)))
    types = infos.key_types(expanded for _, expanded in by_chunk)
    if rare := limit.excess(infos.MOST_RARE_KEYS_HELD):
        message = (
            f"{limit.describe(rare, infos.MOST_RARE_KEYS_HELD)} These keys of the final infos are left out. Name those "
            f"that you need, as in to_pandas(['eps_id', {rare[0]!r}]), or filter to fewer episodes."
        )
        warnings.warn(message, RLRecordWarning, stacklevel=4)
        for key in rare:
            del types[key]
    places = np.where(is_end[index.last], (np.cumsum(is_end) - 1)[index.last], -1)
    return {
        name + key.removeprefix(root): _take(frame_column(by_chunk, key, kind), places) for key, kind in types.items()
    }


def _take(column: Any, places: Array) -> Any:
    """These rows of a result of `frame_column`, and a null for each -1."""
    if isinstance(column, pa.ChunkedArray):
        return column.take(pa.array(places, mask=places < 0))
    if isinstance(column, np.ndarray):
        return np.append(column, np.full(1, None))[places]
    return column.take(places, allow_fill=True)


def _actor_columns(index: Trajectories, *names: str) -> dict[str, pa.Array]:
    """These fields of each trajectory's `Actor`. `agent_index` is left out if no actor has one."""
    values = {name: [getattr(actor, name) for actor in index.actors] for name in names}
    if all(value is None for value in values.get("agent_index", ())):
        values.pop("agent_index", None)
    return {name: _id_column(ids, index.actor) for name, ids in values.items()}


def _id_column(ids: list[Any], codes: Array) -> pa.Array:
    """`ids[code]` for each code, as ints if all the ids are, and otherwise as text."""
    texts = pa.array([None if value is None else str(value) for value in ids], pa.string())
    return texts.cast(id_type([value for value in ids if value is not None])).take(codes)
