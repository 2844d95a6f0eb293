"""Joining the records of a source into batches that are worth writing, with an array for each leaf."""

import itertools
import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rlrecord.common.arrays import Array, object_array
from rlrecord.format.batch import Id
from rlrecord.format.dtypes import MAX_EXACT_INT
from rlrecord.format.leaves import END_FLAGS, INFO_COLUMNS
from rlrecord.interchange.files import SourceFile
from rlrecord.interchange.rllib_files.columns.arrays import chained, narrowed, to_array
from rlrecord.interchange.rllib_files.columns.column_types import concatenate_typed
from rlrecord.interchange.rllib_files.records import PolicyRows, SourcePath, SourceRecord

#: How many bytes of records make a batch, counted as read and as unpacked.
GATHER_BYTES = 2**21
#: pandas turns ints into floats. An action that is one whole number is a discrete one.
_WHOLE = {(name,) for name in ("t", "eps_id", "agent_index", "unroll_id", "actions", "prev_actions")}
#: `JsonWriter` names its files after their worker, and the new API stack's recorder its folders.
_WRITER = re.compile(r"(?P<folder>.*)/(?:output-[^/]*_worker-(?P<old>\d+)_\d+\.[^/]*|run-(?P<new>[^/-]+)-\d+/[^/]*)")

#: What `series_of` gives.
FileSeries = tuple[str | None, ...]


def series_of(file: SourceFile) -> FileSeries:
    """A key that files share if they may continue each other: those of one worker, or else those of one folder."""
    match = _WRITER.fullmatch(str(file.location))
    return match.groups() if match else (str(file.location.parent),)


@dataclass
class Gathered:
    """Consecutive records of one series of files, in which each policy has the same leaves.

    Attributes:
        origin: Where the first record is, for messages.
        env_steps: The sum of the records' env steps, or None unless they are of a `MultiAgentBatch`.
        skipped: How many bad lines and damaged files were skipped before the first record.
        trial: The name of the Tune trial that wrote the files, if that is known.
        spaces: The spaces that every record states, as a footer holds them.
        policies: Each policy's steps, with an array for each leaf, once `joined` has been called.
    """

    origin: str
    series: FileSeries
    env_steps: int | None
    skipped: int
    trial: str | None = None
    spaces: dict[str, Any] | None = None
    size: int = 0
    policies: dict[Id, PolicyRows] = field(default_factory=dict)
    _steps: dict[Id, list[PolicyRows]] = field(default_factory=dict)

    @property
    def has_d4rl_names(self) -> bool:
        return any(steps.has_d4rl_names for steps in self.policies.values())

    def accepts(self, record: SourceRecord, size: int) -> bool:
        """Whether the record fits, and is of the same kind. Only a `MultiAgentBatch` holds several policies."""
        if self.size + size > GATHER_BYTES or (record.env_steps is None) != (self.env_steps is None):
            return False
        if record.spaces != self.spaces:
            return False
        for policy_id, steps in record.policies.items():
            if policy_id in self._steps:
                first = self._steps[policy_id][0]
                if list(steps.leaves) != list(first.leaves) or steps.per_sequence != first.per_sequence:
                    return False
                if steps.has_d4rl_names != first.has_d4rl_names:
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

    def joined(self) -> "Gathered":
        """Replace the records that were added by `policies`."""
        self.policies = {policy_id: _joined(records) for policy_id, records in self._steps.items()}
        self._steps.clear()
        return self


def _joined(records: list[PolicyRows]) -> PolicyRows:
    first = records[0]
    columns = zip(*(steps.leaves.values() for steps in records), strict=True)
    leaves = {path: _joined_leaf(path, values) for path, values in zip(first.leaves, columns, strict=True)}
    for path, array in list(leaves.items()):
        is_null = path[0] not in INFO_COLUMNS and array.dtype == object and all(row is None for row in array)
        if is_null and len(leaves) > 1:
            del leaves[path]  # As null as a column that is absent, and no evidence of a type.
        else:
            leaves[path] = _with_usual_dtype(path, array)
    return PolicyRows(sum(steps.rows for steps in records), leaves, first.per_sequence, first.has_d4rl_names)


def _joined_leaf(path: SourcePath, values: tuple[Any, ...]) -> Array:
    """One array from a leaf's value in each record, which is an array or a list of rows."""
    if path[0] in INFO_COLUMNS:
        return object_array(chained([rows if type(rows) is list else rows.tolist() for rows in values]))
    arrays: list[Array] = []
    for kind, group in itertools.groupby(values, type):
        run = list(group)
        arrays += [to_array(chained(run))] if kind is list else run
    return concatenate_typed(arrays, path)


def _with_usual_dtype(path: SourcePath, array: Array) -> Array:
    """RLlib's columns as a live recording has them, whatever JSON made of them, unless that changes a value."""
    if path[0] in END_FLAGS:
        if array.dtype.kind in "iuf" and ((array == 0) | (array == 1)).all():
            return array.astype(bool)
    elif path[0] in ("rewards", "prev_rewards") and array.dtype.kind in "biu":
        if int(array.min(initial=0)) >= -MAX_EXACT_INT and int(array.max(initial=0)) <= MAX_EXACT_INT:
            return narrowed(array.astype(np.float64))
    elif path in _WHOLE and array.dtype.kind == "f" and array.ndim == 1:
        if ((np.abs(array) <= MAX_EXACT_INT) & (array == np.rint(array))).all():
            return array.astype(np.int64)
    elif path == ("eps_id",) and array.dtype == object:
        return object_array([None if row is None else str(row) for row in array])
    return array
