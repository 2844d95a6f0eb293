"""Which handouts a table's rows came from, and how much of what those say is still true."""

import contextlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from rlrecord.errors import BatchError
from rlrecord.format.columns import Column
from rlrecord.format.footer import REFERENCE_SCORES
from rlrecord.storage.handouts import ABOUT_COLUMN, Provenance, facts_about
from rlrecord.storage.tables.given import TableColumn
from rlrecord.storage.tables.handouts import TableHandout, marks_of
from rlrecord.storage.tables.values import ColumnHints, to_leaf

#: Rows that nothing else ties to a handout are taken for its own if so many different ones of a sample are among them.
_SAMPLED_ROWS, _TELLING_ROWS = 64, 4


def with_these_values(handouts: Iterable[TableHandout], columns: Mapping[str, TableColumn]) -> list[TableHandout]:
    """Those of the handouts whose normalised actions or filtered observations are in these columns."""

    def has_some(handout: TableHandout, name: str) -> bool:
        if name not in columns or columns[name].is_absent:
            return False
        filled = columns[name].filled
        sample = TableColumn(filled[:: len(filled) // _SAMPLED_ROWS + 1])
        with contextlib.suppress(BatchError):
            marks = np.unique(
                marks_of(to_leaf(name, sample, ColumnHints(handout.columns, (), True, False, False)).values)
            )
            return len(marks) - len(handout.lacking(name, marks)) >= _TELLING_ROWS
        return False

    return [handout for handout in handouts if any(has_some(handout, name) for name in rewritten_leaves(handout))]


def rewritten_leaves(handout: TableHandout) -> list[str]:
    """The names of a handout's leaves of floats that are not what the env gave or got."""
    transforms = handout.policy.get("transforms") or {}
    is_filtered = transforms.get("observation_filter") not in (None, "", "NoFilter")
    is_rewritten = {"obs": is_filtered, "actions": transforms.get("normalized_actions")}
    return [c.name for c in handout.marked_columns if is_rewritten.get(str(c.path[0])) and "float" in c.dtype]


def likeliest(
    handouts: Sequence[TableHandout], columns: Mapping[str, TableColumn], hints: ColumnHints
) -> list[TableHandout]:
    """Of several handouts, such as a recording's and its saved copy's, those that had most of these columns' values."""

    def unchanged_count(handout: TableHandout) -> int:
        own_hints = hints._replace(columns=handout.columns, as_stored=handout.columns.keys())
        names = [c.name for c in handout.marked_columns if c.name in columns and not columns[c.name].is_absent]
        with contextlib.suppress(BatchError):
            return len(_unchanged([handout], {name: to_leaf(name, columns[name], own_hints) for name in names}))
        return 0

    counts = [unchanged_count(handout) for handout in handouts] if len(handouts) > 1 else [0] * len(handouts)
    return [handout for handout, count in zip(handouts, counts, strict=True) if count == max(counts)]


def agreed(mappings: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The items that all of these have."""
    first, *others = mappings or [{}]
    return {key: value for key, value in first.items() if all(other.get(key) == value for other in others)}


def agreed_columns(handouts: Sequence[TableHandout]) -> dict[str, Column]:
    """The columns of these handouts, but for those whose rows have different forms in them."""
    columns = {name: column for handout in handouts for name, column in handout.columns.items()}
    for handout in handouts:
        for name, column in handout.columns.items():
            if name in columns and (columns[name].shape, columns[name].dtype) != (column.shape, column.dtype):
                del columns[name]
    return columns


def provenance_of(
    handouts: Sequence[TableHandout], leaves: Mapping[str, TableColumn], hints: ColumnHints
) -> Provenance:
    """What is known of these leaves, if they come from the handouts. Without any, that is nothing."""
    policies = [handout.policy for handout in handouts]
    said = {key: [facts_about(policy, key) for policy in policies] for key in ABOUT_COLUMN}
    disputed = {key for key, facts in said.items() if any(other != facts[0] for other in facts)}
    unchanged = _unchanged(handouts, leaves) - disputed
    policy = agreed(policies)
    if any("transforms" in each for each in policies):
        policy["transforms"] = agreed([each.get("transforms") or {} for each in policies])
        if "rewards" not in unchanged and policy["transforms"].get("clipped_rewards"):
            del policy["transforms"]["clipped_rewards"]
    # Whole numbers are choices, which have no units to be unsure of.
    at_stake = {_key_of(n) for n, leaf in leaves.items() if _key_of(n) == "obs" or leaf.values.dtype.kind not in "biu"}
    was_described = {key for key, facts in said.items() if any(facts) or (hints.is_recorded and not handouts)}
    run = agreed([handout.run for handout in handouts])
    if "rewards" not in unchanged:
        run = {key: value for key, value in run.items() if key not in REFERENCE_SCORES}
    return Provenance(run, policy, frozenset(unchanged), frozenset(at_stake & was_described - unchanged))


def _unchanged(handouts: Sequence[TableHandout], leaves: Mapping[str, TableColumn]) -> set[str]:
    """The top-level columns that have all their leaves, with only rows that were handed out."""

    def is_unchanged(name: str, having: Collection[TableHandout]) -> bool:
        rows, columns = leaves[name].filled, [handout.columns[name] for handout in having]
        if all(column.holds_objects or column.is_ragged for column in columns):
            return bool(rows.dtype == object)
        if rows.dtype == object:
            return False
        marks = np.sort(marks_of(rows))
        for handout in having:
            marks = handout.lacking(name, marks) if handout.columns[name].shape == rows.shape[1:] else marks
        return not len(marks)

    described = [handout for handout in handouts if handout.policy]
    marked = {str(column.path[0]) for handout in described for column in handout.marked_columns}
    unchanged = set()
    for key in {*ABOUT_COLUMN, *marked}:
        names = {name for name in leaves if _key_of(name) == key}
        having = [h for h in described if names == {name for name, c in h.columns.items() if c.path[0] == key}]
        if names and having and all(is_unchanged(name, having) for name in names):
            unchanged.add(key)
    return unchanged


def _key_of(name: str) -> str:
    return name.partition(".")[0]
