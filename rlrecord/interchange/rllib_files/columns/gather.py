"""Joining the records of a source into batches that are worth writing, under today's column names."""

import itertools
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rlrecord.common.arrays import Array, object_array
from rlrecord.format.batch import Id
from rlrecord.format.leaves import INFO_COLUMNS
from rlrecord.interchange.files import FileSeries
from rlrecord.interchange.rllib_files.columns.arrays import MAX_EXACT_INT, joined, narrowed, to_array
from rlrecord.interchange.rllib_files.columns.column_types import concatenate_typed
from rlrecord.interchange.rllib_files.columns.nesting import SourcePath
from rlrecord.interchange.rllib_files.parsing.records import PolicyRows, SourceRecord

#: Counted as read and as unpacked.
GATHER_BYTES = 2**21
#: pandas turns ints into floats. An action that is one whole number is a discrete one.
_WHOLE = {(name,) for name in ("t", "eps_id", "agent_index", "unroll_id", "actions", "prev_actions")}


@dataclass
class Gathered:
    """Consecutive records of one series of files, in which each policy has the same leaves."""

    #: The first record, for messages.
    origin: str
    series: FileSeries
    env_steps: int | None
    #: How many bad lines and damaged files were skipped before it.
    skipped: int
    size: int = 0
    _steps: dict[Id, list[PolicyRows]] = field(default_factory=dict)

    def accepts(self, record: SourceRecord, size: int) -> bool:
        if self.size + size > GATHER_BYTES or (record.env_steps is None) != (self.env_steps is None):
            return False
        for policy_id, steps in record.policies.items():
            if policy_id in self._steps:
                first = self._steps[policy_id][0]
                if list(steps.leaves) != list(first.leaves) or steps.per_sequence != first.per_sequence:
                    return False
            elif self.env_steps is None and self._steps:
                return False
        return True

    def add(self, record: SourceRecord, size: int) -> None:
        self.size += size
        if self.env_steps is not None and record.env_steps is not None:
            self.env_steps += record.env_steps
        for policy_id, steps in record.policies.items():
            if steps.rows:
                self._steps.setdefault(policy_id, []).append(steps)

    def take(self) -> dict[Id, PolicyRows]:
        """The steps of each policy, with an array for each leaf."""
        steps, self._steps = self._steps, {}
        return {policy_id: _joined(pieces) for policy_id, pieces in steps.items()}


def _joined(pieces: list[PolicyRows]) -> PolicyRows:
    paths = list(pieces[0].leaves)
    columns = zip(*(piece.leaves.values() for piece in pieces), strict=True)
    leaves = {path: _joined_leaf(path, values) for path, values in zip(paths, columns, strict=True)}
    for path in paths:
        array = leaves[path]
        if (
            path[0] not in INFO_COLUMNS
            and array.dtype == object
            and len(leaves) > 1
            and all(row is None for row in array)
        ):
            del leaves[path]  # As null as a column that is absent, and no evidence of a type.
    for path, array in leaves.items():
        if path[0] in ("terminateds", "truncateds", "dones"):
            if array.dtype.kind in "iuf" and ((array == 0) | (array == 1)).all():
                leaves[path] = array != 0
        elif path[0] in ("rewards", "prev_rewards") and array.dtype.kind in "biu":
            if int(array.min(initial=0)) >= -MAX_EXACT_INT and int(array.max(initial=0)) <= MAX_EXACT_INT:
                leaves[path] = narrowed(array.astype(np.float64))
        elif path in _WHOLE and array.dtype.kind == "f" and array.ndim == 1:
            if ((np.abs(array) <= MAX_EXACT_INT) & (array == np.rint(array))).all():
                leaves[path] = array.astype(np.int64)
        elif path == ("eps_id",) and array.dtype == object:
            leaves[path] = object_array([None if row is None else str(row) for row in array])
    return PolicyRows(sum(piece.rows for piece in pieces), leaves, pieces[0].per_sequence)


def _joined_leaf(path: SourcePath, values: tuple[Any, ...]) -> Array:
    if path[0] in INFO_COLUMNS:
        return object_array(joined([own if type(own) is list else own.tolist() for own in values]))
    arrays: list[Array] = []
    for kind, run in itertools.groupby(values, type):
        own = list(run)
        arrays += [to_array(joined(own))] if kind is list else own
    return concatenate_typed(arrays, path)
