"""Narrowing a scan by what its rows hold. The rows are chosen once, and remembered as one bit each."""

import hashlib
import itertools
import numbers
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from rlrecord.common.arguments import whole_number
from rlrecord.common.arrays import Array
from rlrecord.dataset.chunk import Chunk, KeptRows
from rlrecord.dataset.episode_ids import NUMBER, WHOLE_NUMBER, rows_with_ids, wanted_ids
from rlrecord.dataset.filters import as_ids, as_list, by_context
from rlrecord.dataset.progress import each_chunk
from rlrecord.dataset.scan import Scan
from rlrecord.dataset.tables import infos
from rlrecord.dataset.tables.frames import data_frame, to_pandas
from rlrecord.dataset.tables.typed import as_text
from rlrecord.dataset.trajectories.index import Trajectories, index_trajectories
from rlrecord.dataset.trajectories.returns import require_rewards, trajectory_returns, warn_of_n_step
from rlrecord.dataset.trajectories.summary import FINAL_INFO, final_info_column, final_infos
from rlrecord.errors import QueryError, RLRecordWarning
from rlrecord.format.batch import Id
from rlrecord.storage.footers import Source

#: The columns whose values are compared as text, as the arguments of `Dataset.filter` with these names are.
_ID_COLUMNS = ("eps_id", "agent_id", "policy_id")


class _KeptScan(Scan):
    """A scan that is narrowed by `KeptRows`, and leaves to the wider one all that footers answer.

    Working that out again for each of many row groups would take far longer than reading the few that are kept.

    Args:
        kept: For each of the wider scan's chunks that keeps any row, its packed bits.
    """

    def __init__(self, wider: Scan, kept: dict[Chunk, Array]) -> None:
        row_filter = KeptRows({chunk.key: bits for chunk, bits in kept.items()})
        super().__init__(wider.groups, wider.narrow(row_filter=row_filter).selection, wider.name)
        self._wider: Scan = wider._wider if isinstance(wider, _KeptScan) else wider
        self.sources, self.written_names = wider.sources, wider.written_names
        self.filled_chunks = [Chunk(chunk.source, chunk.group, self.selection) for chunk in kept]

    @cached_property
    def chunks(self) -> list[Chunk]:
        filled = {(id(chunk.source), chunk.group): chunk for chunk in self.filled_chunks}
        chunks = []
        for wide in self._wider.chunks:
            if (chunk := filled.get((id(wide.source), wide.group))) is None:
                chunk = Chunk(wide.source, wide.group, self.selection)
                vars(chunk).update(entries=wide.entries, rows=0)
            chunks.append(chunk)
        return chunks

    @cached_property
    def unlike_sources(self) -> list[Source]:
        return self._wider.unlike_sources

    @cached_property
    def policies(self) -> list[Id]:
        return self._wider.policies


def keep_rows(scan: Scan, keep: Callable[[int, Chunk], Array | None]) -> Scan:
    """Narrow a scan by `keep`, which says, given a chunk's index and the chunk, which of its selected rows stay.

    It may say None if no row does.
    """
    bits: dict[Chunk, Array] = {}
    for number, chunk in each_chunk(scan.chunks, "Filtering"):
        if (kept := keep(number, chunk)) is not None and kept.any():
            bits[chunk] = _packed(chunk, kept)
    return _KeptScan(scan, bits)


def _packed(chunk: Chunk, kept: Array) -> Array:
    """A bit for each row of a row group, given a bool for each of its selected rows."""
    if (mask := chunk.mask) is not None:
        mask[mask.copy()] = kept
    return np.packbits(kept if mask is None else mask)


def first_rows(scan: Scan, count: int) -> Scan:
    """Keep the first rows. No later chunk is read, not even to count its rows."""
    bits: dict[Chunk, Array] = {}
    for chunk in scan.chunks:
        if count > 0 and chunk.rows:
            bits[chunk] = _packed(chunk, np.arange(chunk.rows) < count)
            count -= chunk.rows
    return _KeptScan(scan, bits)


def by_summary_rows(scan: Scan, rows: Any) -> Scan:
    """Keep the trajectories that these rows of a summary describe."""
    from rlrecord.dataset.trajectories.summary_rows import described_trajectories  # It imports pandas.

    index = index_trajectories(scan)
    return _keep_trajectories(scan, index, described_trajectories(scan, index, rows))


def by_eps_id(scan: Scan, wanted: Any) -> Scan:
    """Keep these episodes. Ids are compared as text, so those beyond the precision of a float stay apart."""
    scan.resolve("eps_id")  # Raises if the dataset has no such column.
    has_id = rows_with_ids(scan, wanted_ids(scan, wanted))
    return keep_rows(scan, lambda _, chunk: has_id(chunk))


def by_steps(scan: Scan, conditions: Mapping[str, Any]) -> Scan:
    """Keep the steps that meet `Dataset.filter`'s `where`."""
    frame = to_pandas(scan, _names("where", conditions))
    # Only for its checks, so that a mistyped policy, agent or phase gets the list of those that exist here too.
    policies, agents, phases = (_named_values(conditions.get(name)) for name in ("policy_id", "agent_id", "phase"))
    by_context(scan, policies, agents, phases, None)
    if "eps_id" in conditions:
        wanted_ids(scan, _named_values(conditions["eps_id"]))
    return _keep_where(scan, _meets_all(frame, conditions))


def _keep_where(scan: Scan, kept: Array) -> Scan:
    """Narrow a scan by `kept`, which has a bool for each of its rows."""
    starts = [0, *itertools.accumulate(chunk.rows for chunk in scan.chunks)]
    return keep_rows(scan, lambda number, _: kept[starts[number] : starts[number + 1]])


def by_trajectories(
    scan: Scan,
    complete: bool | None,
    min_return: float | None,
    max_return: float | None,
    final_info: Mapping[str, Any] | None,
) -> Scan:
    """Keep whole trajectories, by the arguments of `Dataset.filter` that have these names."""
    if complete not in (None, True, False):
        raise QueryError(f"complete is {complete!r}; expected True or False.")
    index = index_trajectories(scan)
    kept = np.ones(len(index), bool) if complete is None else index.complete == bool(complete)
    if min_return is not None or max_return is not None:
        low, high = _bound("min_return", min_return, -np.inf), _bound("max_return", max_return, np.inf)
        require_rewards(scan)
        warn_of_n_step(scan)
        returns = trajectory_returns(index)
        kept &= (low <= returns) & (returns <= high)
    if final_info is not None:
        columns, root = final_infos(scan, index, _names(FINAL_INFO, final_info)), final_info_column(scan)
        conditions = {f"{root}.{key}": condition for key, condition in final_info.items()}
        kept &= _meets_all(data_frame(columns, len(index)), conditions) & index.ended
    return _keep_trajectories(scan, index, kept)


def split_episodes(scan: Scan, fraction: float, seed: int) -> tuple[Scan, Scan]:
    """The episodes to train on, and the `fraction` that is held out.

    Episodes are ranked by a hash of the seed and their id, so the layout of the files plays no part. Those of one run
    that share an id stay on one side, since they may be one episode's agents, or its steps stored twice.
    """
    if not isinstance(fraction, numbers.Real) or not 0 < float(fraction) < 1:
        raise QueryError(f"validation is {fraction!r}; expected a share of the episodes between 0 and 1, such as 0.1.")
    if not isinstance(seed, bool):  # A seed is only hashed, and programs may rely on True being one.
        whole_number("seed", seed, error=QueryError)
    index = index_trajectories(scan)
    names = _episode_names(index)
    hashes = b"".join(hashlib.blake2b(f"{seed}{name}".encode(), digest_size=8).digest() for name in names)
    distinct, rank = np.unique(np.frombuffer(hashes, "<u8"), return_inverse=True)
    if len(distinct) < 2:
        shared = " Trajectories with the same eps_id count as one." if len(index) > 1 else ""
        raise QueryError(f"A split needs at least 2 episodes, but the dataset has {len(distinct)}.{shared}")
    is_held_out = rank < min(max(round(fraction * len(distinct)), 1), len(distinct) - 1)
    return _keep_trajectories(scan, index, ~is_held_out), _keep_trajectories(scan, index, is_held_out)


def _episode_names(index: Trajectories) -> list[str]:
    """For each trajectory, a name that those of its episode share.

    It has the run's id only if several runs use the `eps_id`, so that a seed chooses the same episodes with or
    without runs in the footers.
    """
    run_ids = [index.actors[actor].run_id for actor in index.actor.tolist()]
    episodes = list(zip(index.eps_id.to_pylist(), run_ids, strict=True))
    runs_with = Counter(eps_id for eps_id, _ in set(episodes))
    return [
        f"#{number}" if eps_id is None else f"={eps_id}" if runs_with[eps_id] == 1 else f"@{run_id!r}={eps_id}"
        for number, (eps_id, run_id) in enumerate(episodes)
    ]


def _keep_trajectories(scan: Scan, index: Trajectories, kept: Array) -> Scan:
    kept_fragments = kept[index.trajectory]
    return keep_rows(scan, lambda number, _: index.for_rows(number, kept_fragments))


def _names(argument: str, conditions: Any) -> list[str]:
    if not isinstance(conditions, Mapping):
        raise QueryError(f"{argument} is {conditions!r}; expected a dict such as {{'name': value}}.")
    return list(map(str, conditions))


def _named_values(condition: Any) -> list[Any] | None:
    return None if callable(condition) else [value for value in as_list(condition) or () if value is not None]


def _bound(name: str, value: float | None, default: float) -> float:
    if value is not None and not isinstance(value, numbers.Real):
        raise QueryError(f"{name} is {value!r}; expected a number.")
    return default if value is None else value


def _meets_all(frame: Any, conditions: Mapping[str, Any]) -> Array:
    kept = np.ones(len(frame), bool)
    for name, condition in conditions.items():
        if name not in frame:
            inner = ", ".join(column for column in frame if infos.is_under(column, name)) or "nothing"
            raise QueryError(f"A condition needs one column, but {name!r} holds {inner}. Name one of them.")
        kept &= _meets(frame[name], name, condition)
    return kept


def _meets(series: Any, name: str, condition: Any) -> Array:
    """Which elements meet a condition. One that no value of the column's kind could meet is a mistake, and raises."""
    import pandas as pd

    if callable(condition):
        answer = condition(series)
        if np.shape(answer) != (len(series),) or pd.api.types.infer_dtype(answer) not in ("boolean", "empty"):
            raise QueryError(
                f"The function for {name!r} must take a Series and give a bool for each element, "
                "as `lambda values: values > 0` does."
            )
        return np.asarray(pd.array(answer, "boolean").to_numpy(bool, na_value=False))
    wanted = [None] if condition is None else as_list(condition) or []
    values = [value for value in wanted if value is not None]
    kind = pd.api.types.infer_dtype(series)
    if isinstance(condition, Mapping):
        raise _unmeetable(name, condition, kind)
    if name in _ID_COLUMNS:
        values = as_ids(name, values) or []
    if kind in ("integer", "floating", "boolean"):
        # Ids and infos may hold text in steps that are not selected. All their values would then be text.
        may_be_text = name in _ID_COLUMNS or infos.is_info(name)
        comparable: tuple[type, ...] = (numbers.Number, np.bool_, type(pd.NA), *([str] if may_be_text else []))
        if incomparable := [value for value in values if not isinstance(value, comparable)]:
            raise _unmeetable(name, incomparable[0], kind)
        values = [_parsed(value) if isinstance(value, str) else value for value in values]
        if texts := [value for value in values if isinstance(value, str)]:
            _warn_of_kind(series, name, texts[0], f"{kind} values")
        values = [value for value in values if not isinstance(value, str)]
    if kind == "string":
        numeric = [value for value in values if isinstance(value, numbers.Number | np.bool_) and value == value]
        if numeric and all(isinstance(_parsed(text), str) for text in series.dropna().unique()):
            _warn_of_kind(series, name, numeric[0], "text")
        values = list(map(as_text, values))
    elif kind == "floating":
        # Most floats were written with 32 bits, in which 0.1 is another number.
        with np.errstate(over="ignore"):
            values += [float(np.float32(value)) for value in values if isinstance(value, float)]
    elif kind == "mixed" and any(isinstance(cell, np.ndarray | list | dict) for cell in series):
        raise QueryError(f"{name!r} holds arrays or objects, which equal no single value. Give a function instead.")
    met: Array = series.isin(values).to_numpy(bool, copy=True)
    if any(value is None for value in wanted):
        met |= series.isna().to_numpy()
    return met


def _parsed(text: str) -> Any:
    """The number or bool that `as_text` gives this text for, or else the text."""
    if NUMBER.fullmatch(text):
        return int(text) if WHOLE_NUMBER.fullmatch(text) else float(text)
    return {"true": True, "false": False}.get(text, text)


def _warn_of_kind(series: Any, name: str, value: Any, kind: str) -> None:
    """Tell of a condition that no selected step can meet. It is no error, as other steps may hold another kind."""
    if name not in _ID_COLUMNS and len(present := series.dropna()):  # Ids are checked against the whole dataset.
        warnings.warn(
            f"The condition for {name!r} is {value!r:.60}, but the selected steps hold only {kind} there, such as "
            f"{present.iloc[:1].tolist()[0]!r:.60}, so it matches none of them. Give a value of that kind.",
            RLRecordWarning,
            stacklevel=6,
        )


def _unmeetable(name: str, value: Any, kind: str) -> QueryError:
    return QueryError(
        f"The condition for {name!r} is {value!r:.60}, which no {kind} value equals. Give a value, a list of "
        "values, or a function such as `lambda values: values > 3`."
    )
