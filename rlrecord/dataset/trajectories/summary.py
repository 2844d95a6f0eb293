"""The table of `Dataset.summary`: a row for each trajectory."""

import warnings
from collections.abc import Collection
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from rlrecord.common.arguments import ColumnNames
from rlrecord.common.arrays import Array
from rlrecord.dataset.chunk import Chunk
from rlrecord.dataset.dataset_ids import dataset_name, has_several_datasets
from rlrecord.dataset.memo import map_chunks, remembered
from rlrecord.dataset.renders import are_rendered, has_renders
from rlrecord.dataset.scan import Scan
from rlrecord.dataset.tables import infos
from rlrecord.dataset.tables.frames import data_frame, frame_column, id_type
from rlrecord.dataset.trajectories.index import Trajectories, index_trajectories
from rlrecord.dataset.trajectories.returns import checked_gamma, trajectory_returns, warn_of_n_step
from rlrecord.errors import RLRecordWarning

FINAL_INFO = "final_info"
#: The info that came with the last observation that was acted on, for data without `new_infos`.
LAST_INFO = "last_info"


def summarize(scan: Scan, gamma: float | None = None, info_keys: ColumnNames = None) -> Any:
    if gamma is not None:
        checked_gamma(gamma)
    warn_of_n_step(scan)
    index = index_trajectories(scan)
    keys = None if info_keys is None else [info_keys] if isinstance(info_keys, str) else list(info_keys)
    return data_frame(columns_before_infos(scan, index, gamma) | final_info_columns(scan, index, keys), len(index))


def columns_before_infos(scan: Scan, index: Trajectories, gamma: float | None = None) -> dict[str, Any]:
    columns = own_columns(index, gamma, with_dataset=has_several_datasets(scan))
    return columns | ({"rendered": are_rendered(index)} if has_renders(scan) else {})


def own_columns(index: Trajectories, gamma: float | None = None, *, with_dataset: bool) -> dict[str, Any]:
    """The columns of a summary that need only the index and the rewards."""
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
    if with_dataset:
        names = [dataset_name(chunk.source) for chunk in index.chunks]
        columns["dataset"] = _id_column(names, index.fragments.chunk[index.last])
    return columns


def final_info_columns(scan: Scan, index: Trajectories, keys: Collection[str] | None) -> dict[str, Any]:
    """`final_infos`, under the names that a summary has for them."""
    root = final_info_column(scan)
    name = FINAL_INFO if root == "new_infos" else LAST_INFO
    return {name + key.removeprefix(root): column for key, column in final_infos(scan, index, keys).items()}


def final_info_column(scan: Scan) -> str:
    """The info that tells how a trajectory ended: `new_infos`, or `infos` in data without it."""
    return "new_infos" if any(infos.is_under(name, "new_infos") for name in scan.names) else "infos"


def final_infos(scan: Scan, index: Trajectories, keys: Collection[str] | None) -> dict[str, Any]:
    """The keys of `final_info_column` in each trajectory's last row, or those at or under `keys`. Null if it goes on.

    Too many rare keys are left out with a warning and not refused, since most summaries have no need of them.
    """
    root = final_info_column(scan)
    prefixes = [root] if keys is None else [f"{root}.{key}" for key in keys]
    is_end = np.zeros(len(index.fragments), bool)
    is_end[index.last] = index.ended

    def expand_ends(number: int, chunk: Chunk) -> tuple[int, infos.Expanded, dict[str, int]]:
        in_chunk = index.in_chunk(number)
        rows = index.fragments.last_row(in_chunk)[is_end[in_chunk]]
        question = FINAL_INFO, tuple(prefixes), rows.tobytes()
        return remembered(chunk, question, partial(_expanded, chunk, prefixes, rows)) if len(rows) else (0, {}, {})

    by_chunk, limit = [], infos.KeyLimit(None)
    for count, expanded, rows_with in map_chunks(expand_ends, index.chunks, "Reading final infos"):
        if count:
            by_chunk.append((count, expanded))
            limit.add(count, rows_with)
    types = infos.key_types(expanded for _, expanded in by_chunk)
    most = infos.MOST_RARE_KEYS_HELD, infos.MOST_RARE_SUMMARY_CELLS
    if rare := limit.excess(*most):
        message = (
            f"{limit.describe(rare, *most)} These keys of the final infos are left out. Name those that you need, as "
            f"in summary(info_keys=[{rare[0].partition('.')[2]!r}]), or filter to fewer episodes."
        )
        warnings.warn(message, RLRecordWarning, stacklevel=5)
    places = np.where(is_end[index.last], (np.cumsum(is_end) - 1)[index.last], -1)
    left_out = set(rare)
    return {
        key: _take(frame_column(by_chunk, key, kind), places) if key in types else pa.nulls(len(index), kind)
        for key, kind in infos.with_absent_keys(scan, prefixes, types).items()
        if key not in left_out
    }


def _expanded(chunk: Chunk, prefixes: list[str], rows: Array) -> tuple[int, infos.Expanded, dict[str, int]]:
    """How many these rows are, their infos, and how many have each key that counts towards a `KeyLimit`."""
    counter = infos.KeyLimit(None)
    return len(rows), infos.expand(chunk, prefixes, rows, counter), counter.rows_with


def _take(column: Any, places: Array) -> Any:
    """These rows of a result of `frame_column`, and a null for each -1."""
    if isinstance(column, pa.ChunkedArray):
        return column.take(pa.array(places, mask=places < 0))
    return np.append(column, np.full(1, None))[places]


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
