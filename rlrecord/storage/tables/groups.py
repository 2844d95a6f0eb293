"""A table's rows in groups of one policy and one meaning, with their leaves."""

from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rlrecord.common.arrays import Array, object_array
from rlrecord.errors import BatchError
from rlrecord.format.batch import DEFAULT_POLICY, Id
from rlrecord.format.columns import Column
from rlrecord.format.footer import run_id_of
from rlrecord.format.layout import WIDE_BYTES
from rlrecord.storage.handouts import Provenance
from rlrecord.storage.stated_spaces import StatedSpaces
from rlrecord.storage.tables import provenance
from rlrecord.storage.tables.context import TableContext, check_arguments, distinct, ids_in, rows_by_code, take_context
from rlrecord.storage.tables.given import GivenTable, TableColumn
from rlrecord.storage.tables.handouts import TableHandout, remembered
from rlrecord.storage.tables.values import SPACE_KEYS, ColumnHints, nesting_of, to_leaves

_Handouts = tuple[TableHandout, ...]


@dataclass(frozen=True)
class TableGroup:
    """Rows of one policy, of which the same is known.

    Attributes:
        nesting: The paths of the leaves, for `decode.nest`.
    """

    policy_id: Id
    rows: int
    leaves: dict[str, TableColumn]
    nesting: dict[str, Column]
    context: TableContext
    provenance: Provenance

    def take(self, rows: Array | slice) -> "TableGroup":
        count = len(range(self.rows)[rows]) if isinstance(rows, slice) else len(rows)
        leaves = {name: leaf.take(rows) for name, leaf in self.leaves.items()}
        return replace(self, rows=count, leaves=leaves, context=self.context.take(rows))

    def key(self, name: str) -> Array | None:
        return key_column(self.leaves, name)


def key_column(columns: Mapping[str, TableColumn], name: str) -> Array | None:
    """`eps_id` or `t` as readers take it: one value for each row, or None if there is no such column."""
    column = columns.get(name)
    if column is not None and column.values.shape[1:] == (1,):
        column = column._replace(values=column.values[:, 0])
    try:
        return None if column is None else ids_in(name, column)
    except BatchError:
        return None


def groups_of(
    table: GivenTable, arguments: dict[str, Any], spaces: StatedSpaces, warn: Callable[[str], None]
) -> Iterator[TableGroup]:
    """The groups of a table that has rows, in the order in which they first appear.

    Args:
        arguments: Those of `write` that were given. An `agent_id` for each row is taken out.
    """
    known = remembered()
    context = take_context(table, has_own_run=_has_own_run(table, known))
    codes, keys = distinct(table.rows, context.policy_id, context.run, context.writer_id, context.batch_id)
    found = _handouts_of(keys, known, table)
    context = check_arguments(context, arguments, table.rows)
    code_of: dict[tuple[Any, ...], int] = {}
    labels = [
        (policy, run, writer is not None, of_key) for (policy, run, writer, _), of_key in zip(keys, found, strict=True)
    ]
    codes = np.array([code_of.setdefault(label, len(code_of)) for label in labels], np.int32)[codes]
    for (policy_id, run_id, has_writer, handouts), rows in zip(code_of, rows_by_code(codes), strict=True):
        columns, of_rows = {name: column.take(rows) for name, column in table.columns.items()}, context.take(rows)
        is_recorded = has_writer or table.is_bare or bool(table.tokens or handouts)
        hints = ColumnHints({}, (), is_recorded, is_recorded and len(code_of) > 1, table.is_pandas)
        sources = provenance.likeliest(handouts, columns, hints)
        # A table may have an id as text that was written as an int.
        as_written = {str(source.policy_id): source.policy_id for source in sources}.get(str(policy_id), policy_id)
        new_id = arguments.get("policy_id", DEFAULT_POLICY if as_written is None else as_written)
        if sources:
            _check_told_apart(sources, columns, of_rows, warn)
            hints = hints._replace(columns=provenance.agreed_columns(sources), as_stored=_as_stored(table, sources))
            of_rows = _with_agents_as_written(of_rows, sources)
        elif is_recorded:
            stored = table.stored.get(str(policy_id)) or spaces.columns(new_id)
            hints = hints._replace(columns=stored, as_stored=stored)
        if is_recorded and not table.tokens:  # What rlrecord hands out has been filled in.
            columns |= _refilled(columns, of_rows, hints.columns if sources else columns)
        leaves = to_leaves(columns, hints)
        if not leaves:
            raise BatchError(f"The table has no column with a value for the policy {new_id!r}, besides its context.")
        source = provenance.provenance_of(sources, leaves, hints)
        if run_id is not None and str(run_id) != run_id_of(source.run):
            source = source._replace(run={**source.run, "id": str(run_id)})
        yield TableGroup(new_id, len(codes[rows]), leaves, nesting_of(leaves, hints.columns), of_rows, source)


def _as_stored(table: GivenTable, sources: Sequence[TableHandout]) -> Collection[str]:
    """The columns that a table may have as files do. A flat vector in any other was flattened by the user."""
    if table.is_bare:
        return table.columns.keys()
    return () if table.is_pandas and table.tokens else {name for source in sources for name in source.as_stored}


def _has_own_run(table: GivenTable, known: Sequence[TableHandout]) -> bool:
    """Whether a table's `run` is a column that was written to its dataset. A file stores no other of that name."""
    if "run" not in table.columns or table.is_bare:
        return True
    writers = table.columns.get("writer_id")
    first_writer = str(writers.values[0]) if writers else None
    return any("run" in h.columns and (h.token in table.tokens or first_writer in h.batches) for h in known)


def _handouts_of(keys: Sequence[tuple[Any, ...]], known: Sequence[TableHandout], table: GivenTable) -> list[_Handouts]:
    """For each policy, run, writer and batch that some rows have, the handouts that they may be from."""
    named = [handout for handout in known if handout.token in table.tokens]
    if any(writer is None for _, _, writer, _ in keys):
        named += provenance.with_these_values([handout for handout in known if handout not in named], table.columns)
    batches_of: dict[tuple[Any, ...], list[Any]] = {}
    for *whose, batch in keys:
        batches_of.setdefault(tuple(whose), []).append(batch)
    found: dict[tuple[Any, ...], _Handouts] = {}
    for (policy_id, run_id, writer), batches in batches_of.items():
        handouts = named if writer is None else [handout for handout in known if writer in handout.batches]
        # The user may have renamed a policy or a run, so these narrow the choice only if they leave one.
        handouts = [h for h in handouts if str(h.policy_id) == str(policy_id)] or handouts
        handouts = [h for h in handouts if run_id_of(h.run) == str(run_id)] or handouts
        if writer is not None:
            handouts = [h for h in handouts if all(h.has_batch(writer, batch) for batch in batches)] or handouts
        for batch in batches:
            having = [h for h in handouts if writer is None or h.has_batch(writer, batch)]
            found[policy_id, run_id, writer, batch] = tuple([h for h in having if writer and h in named] or having)
    return [found[key] for key in keys]


def _check_told_apart(
    sources: Sequence[TableHandout],
    columns: Mapping[str, TableColumn],
    context: TableContext,
    warn: Callable[[str], None],
) -> None:
    """Refuse or warn if rows are of several policies, runs or datasets, and the table does not say which are whose."""
    shapes = {
        frozenset((c.name, c.shape) for c in s.columns.values() if c.path[0] in SPACE_KEYS and c.name in columns)
        for s in sources
    }
    if len(shapes) > 1 and len({str(source.policy_id) for source in sources}) > 1:
        raise BatchError(
            f"The table has rows of the policies {sorted({str(source.policy_id) for source in sources})}, whose shapes "
            "differ, and does not say which are whose. Keep its columns policy_id and writer_id, or write one policy "
            "at a time."
        )
    has_runs = context.run is None and len({run_id_of(source.run) for source in sources}) > 1
    if has_runs or (len({source.run.get("dataset") for source in sources}) > 1 and _repeats_steps(columns, context)):
        warn(
            "The table seems to have rows of several runs or datasets, and does not say which are whose, so episodes "
            "with equal ids may be joined. Keep its columns writer_id and batch_id, or write one of them at a time."
        )


def _repeats_steps(columns: Mapping[str, TableColumn], context: TableContext) -> bool:
    rows = len(next(iter(columns.values())).values) if columns else 0
    keys = context.phase, context.agent_id, key_column(columns, "eps_id"), key_column(columns, "t")
    return keys[-1] is not None and len(distinct(rows, *keys)[1]) < rows


def _with_agents_as_written(context: TableContext, sources: Sequence[TableHandout]) -> TableContext:
    """The context with ints for the agents that were written as such, and that the table has as text."""
    agents = {text: agent for source in sources for text, agent in source.agents.items() if text != agent}
    if not agents or context.agent_id is None or context.agent_id.dtype != object:
        return context
    codes, ids = distinct(len(context.agent_id), context.agent_id)
    return context._replace(agent_id=object_array([agents.get(agent, agent) for (agent,) in ids])[codes])


def _refilled(
    columns: Mapping[str, TableColumn], context: TableContext, stored: Container[str]
) -> dict[str, TableColumn]:
    """The large leaves of `new_obs`, which a file leaves null where the next row's `obs` is the same.

    The table's next row need not be the file's, so a row takes the `obs` of the next step of its trajectory.
    """
    refilled = {}
    for name, (values, present) in columns.items():
        if present is None or name not in stored or name.partition(".")[0] not in ("new_obs", "new_env_obs"):
            continue
        followed = columns.get(name.removeprefix("new_"))
        examples = [*values[present][:1], *(followed.filled[:1] if followed else ())]
        if all((len(row) if isinstance(row, bytes) else getattr(row, "nbytes", 0)) < WIDE_BYTES for row in examples):
            continue
        following = _next_steps(columns, context, len(values))[~present]
        if followed is None or (following < 0).any():
            raise BatchError(
                f"{name} is null where a file has it as the next row's {name.removeprefix('new_')}, but the table "
                "lacks some of those rows, or the t that shows which they are. Read it with "
                f"rlrecord.open(path).to_pandas() or to_polars(), which fill it in, or drop {name}."
            )
        cells = object_array(list(values))
        cells[~present] = object_array(list(followed.values[following]))
        refilled[name] = TableColumn(cells)
    return refilled


def _next_steps(columns: Mapping[str, TableColumn], context: TableContext, rows: int) -> Array:
    """For each row, that of the next step of its trajectory in its batch, or -1."""
    following, t = np.full(rows, -1), key_column(columns, "t")
    if t is None or t.dtype.kind not in "iu":
        return following
    whose, _ = distinct(rows, context.writer_id, context.batch_id, context.agent_id, key_column(columns, "eps_id"))
    order = np.lexsort((t, whose))
    if ((np.diff(whose[order]) == 0) & (np.diff(t[order]) == 0)).any():  # An id is used again, so only the order tells.
        order = np.argsort(whose, kind="stable")
    goes_on = (np.diff(whose[order]) == 0) & (np.diff(t[order]) == 1)
    following[order[:-1][goes_on]] = order[1:][goes_on]
    return following
