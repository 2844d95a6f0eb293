"""A row for each trajectory."""

from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow as pa

from rlrecord.common.arrays import Array
from rlrecord.dataset.progress import each_chunk
from rlrecord.dataset.scan import Scan
from rlrecord.dataset.tables import infos
from rlrecord.dataset.tables.frames import data_frame, id_type, join_keys
from rlrecord.dataset.trajectories.index import Trajectories, index_trajectories
from rlrecord.dataset.trajectories.returns import checked_gamma, trajectory_returns, warn_of_n_step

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
        "writer_id": _taken(index.writers, index.fragments.writer[index.last]),
        **final_infos(index, "new_infos", FINAL_INFO),
    }
    if not any(infos.is_under(name, "new_infos") for name in scan.names):
        columns |= final_infos(index, "infos", LAST_INFO)
    return data_frame(columns, len(index))


def final_infos(index: Trajectories, root: str, name: str, keys: Collection[str] | None = None) -> dict[str, pa.Array]:
    """The keys of the info `root` in each trajectory's last row, under `name`. Null where it has not ended."""
    prefixes = [root] if keys is None else [f"{root}.{key}" for key in keys]
    fragments = index.fragments
    is_end = np.zeros(len(fragments), bool)
    is_end[index.last] = index.terminated | index.truncated
    pieces = []
    for number, chunk in each_chunk(index.chunks, "Reading final infos"):
        own = index.in_chunk(number)
        rows = (fragments.start[own] + fragments.rows[own] - 1)[is_end[own]]
        if len(rows):
            pieces.append((len(rows), infos.expand(chunk, prefixes, rows)))
    joined = join_keys(pieces, infos.key_types(piece for _, piece in pieces))
    places = pa.array((np.cumsum(is_end) - 1)[index.last], mask=~is_end[index.last])
    return {name + key.removeprefix(root): values.take(places) for key, values in joined.items()}


def _actor_columns(index: Trajectories, *names: str) -> dict[str, pa.Array]:
    values = {name: [getattr(actor, name) for actor in index.actors] for name in names}
    if all(value is None for value in values.get("agent_index", ())):
        values.pop("agent_index", None)
    return {name: _taken(own, index.actor) for name, own in values.items()}


def _taken(ids: list[Any], codes: Array) -> pa.Array:
    texts = pa.array([None if one is None else str(one) for one in ids], pa.string())
    return texts.cast(id_type([one for one in ids if one is not None])).take(codes)
