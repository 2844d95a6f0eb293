"""Whose rows a table has: its context columns, or the arguments of `write` in their place."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from rlrecord.common.arrays import Array, changes, object_array
from rlrecord.errors import BatchError
from rlrecord.format.arrays import is_foreign_array, to_numpy
from rlrecord.format.batch import PHASES
from rlrecord.format.layout import EXTRAS_COLUMN
from rlrecord.format.renders import RENDER_COLUMNS
from rlrecord.storage.tables.given import GivenTable, TableColumn

_WRITER_ID = re.compile("[0-9a-f]{12}")


class TableContext(NamedTuple):
    """For each context column an array with None where a row has no value, or None for a column that there is not."""

    policy_id: Array | None
    agent_id: Array | None
    phase: Array | None
    iteration: Array | None
    run: Array | None
    writer_id: Array | None
    batch_id: Array | None

    def take(self, rows: Array | slice) -> "TableContext":
        return TableContext(*(None if ids is None else ids[rows] for ids in self))


def take_context(table: GivenTable, *, has_own_run: bool) -> TableContext:
    """Remove from a table's columns those that are context, or that only a file needs.

    Args:
        has_own_run: Whether `run` is a column that the user wrote, and so names no run.
    """
    columns = table.columns
    has_writer_ids = _has_writer_id(table)
    names = ["policy_id", "agent_id", "phase", "iteration", *([] if has_own_run else ["run"])]
    # Without the ids of rlrecord's writers, a `batch_id` may be the user's own.
    if has_writer_ids or table.tokens or table.is_bare:
        names += ["batch_id", *(["writer_id"] if has_writer_ids else [])]
        # `policy` is from the name of a file's folder.
        for name in ["written_at", *([EXTRAS_COLUMN, "policy"] if table.is_bare else []), *RENDER_COLUMNS]:
            columns.pop(name, None)
    ids = {name: ids_in(name, columns.pop(name)) for name in names if name in columns}
    return TableContext(*map(ids.get, TableContext._fields))


def _has_writer_id(table: GivenTable) -> bool:
    """Whether a table has the column `writer_id` of a dataset."""
    column = table.columns.get("writer_id")
    return column is not None and any(_WRITER_ID.fullmatch(str(first)) for first in column.filled[:1])


def check_arguments(context: TableContext, arguments: dict[str, Any], rows: int) -> TableContext:
    """The context with `agent_id` if that is given for each row, and without the columns that an argument replaces."""
    agents: Any = arguments.get("agent_id")
    agents = to_numpy(agents) if is_foreign_array(agents) else agents
    if isinstance(agents, list | range) or (isinstance(agents, np.ndarray) and agents.ndim):
        if len(agents) != rows:
            raise BatchError(
                f"The table has {rows} rows but agent_id has {len(agents)}. Give one id for all, or one for each."
            )
        del arguments["agent_id"]
        context = context._replace(agent_id=agents if isinstance(agents, np.ndarray) else object_array(list(agents)))
    for name in arguments.keys() - {"iteration"}:
        # Their steps may have the same `eps_id` and `t`, and would then be taken for one trajectory's.
        if len(values := distinct(rows, getattr(context, name))[1]) > 1:
            raise BatchError(
                f"{name}={arguments[name]!r} would replace the table's column {name}, which tells {values[0][0]!r} "
                f"from {values[1][0]!r}. Leave the argument out, or drop the column if those are to be one."
            )
    context = context._replace(**dict.fromkeys(arguments))
    if others := [phase for (phase,) in distinct(rows, context.phase)[1] if phase not in (*PHASES, None)]:
        raise BatchError(
            f"The table's column phase has {others[0]!r}; expected 'train' or 'eval'. To keep it as a column of your "
            "own, rename it to 'user.phase'."
        )
    return context


def ids_in(name: str, column: TableColumn) -> Array | None:
    """A column's ids. Whole floats become ints, since pandas makes floats of ints that have gaps."""
    column = column.without_nans()
    if column.is_absent:
        return None
    ids = column.filled
    if ids.ndim > 1 or (ids.dtype == object and isinstance(ids[0], np.ndarray | list | dict)):
        raise BatchError(f"{name} must hold a string or an int for each row. Rename the column if it is no id.")
    if ids.dtype.kind == "f" and (np.abs(ids) < 2**63).all() and not (ids % 1).any():
        ids = ids.astype(np.int64)
    return ids if column.present is None else TableColumn.spread(ids.astype(object), column.present).values


def distinct(rows: int, *columns: Array | None) -> tuple[Array, list[tuple[Any, ...]]]:
    """Each row's index into the distinct values that it has in these columns, and those, in the order they appear."""
    starts = np.flatnonzero(changes(np.zeros(rows, bool), *(ids for ids in columns if ids is not None)))
    values: list[Iterable[Any]] = [[None] * len(starts) if ids is None else ids[starts].tolist() for ids in columns]
    code_of: dict[tuple[Any, ...], int] = {}
    codes = [code_of.setdefault(key, len(code_of)) for key in zip(*values, strict=True)]
    return np.repeat(np.array(codes, np.int32), np.diff(starts, append=rows)), list(code_of)


def rows_by_code(codes: Array) -> list[Array | slice]:
    """For each code from 0 up, its rows in their order. Adjacent ones are a slice, which copies nothing."""
    is_sorted = not (codes[1:] < codes[:-1]).any()
    ends = np.cumsum(np.bincount(codes)).tolist()
    if is_sorted:
        return list(map(slice, [0, *ends], ends))
    return list(np.split(np.argsort(codes, kind="stable"), ends[:-1]))
