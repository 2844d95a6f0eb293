"""A run of short lines as one record.

RLlib writes as little as a step a line. Checking each such line by itself costs more than parsing it, so
alike lines are checked a column at a time. Only the plainest are: any doubt leaves the run to `read_record`,
a line at a time, which alone decides what is an error. Either way gives the same steps.
"""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import orjson

from rlrecord.common.arrays import Array
from rlrecord.format.batch import DEFAULT_POLICY, Id
from rlrecord.format.leaves import INFO_COLUMNS
from rlrecord.interchange.d4rl.names import renames
from rlrecord.interchange.rllib_files.columns.arrays import NUMBER_KINDS, chained, to_array
from rlrecord.interchange.rllib_files.columns.tuples import Tuples
from rlrecord.interchange.rllib_files.limits import MAX_ENV_STEPS, MAX_NESTING, BadRecord, Budget, check_infos
from rlrecord.interchange.rllib_files.parsing.json_lines import has_long_ints
from rlrecord.interchange.rllib_files.parsing.leaves import COUNTED_COLUMNS, MAIN_COLUMNS, NUMERIC, first_present
from rlrecord.interchange.rllib_files.parsing.packed import is_packed, unpack
from rlrecord.interchange.rllib_files.records import PolicyRows, SourcePath, SourceRecord

_MULTI_AGENT = operator.itemgetter("type", "count", "policy_batches")
_DTYPE_AND_SHAPE = operator.attrgetter("dtype", "shape")


class _NotPlain(Exception):
    """The lines have to be read one by one."""


def read_together(lines: list[bytes], tuples: Tuples, budget: Budget) -> SourceRecord | None:
    """The steps of all the lines, or None if they have to be read one by one."""
    try:
        _require(not has_long_ints(b"".join(lines)))
        records = list(map(orjson.loads, lines))
        _require(_types(records) == {dict})
        if records[0].get("type") == "MultiAgentBatch":
            by_policy, env_steps = _by_policy(records)
        else:
            _require(all(line.pop("type", None) == "SampleBatch" and "policy_batches" not in line for line in records))
            by_policy, env_steps = {DEFAULT_POLICY: records}, None
        policies = {name: _Joiner(name, tuples, budget).join(batches) for name, batches in by_policy.items()}
        return SourceRecord(policies, env_steps)
    except (_NotPlain, BadRecord, orjson.JSONDecodeError, KeyError):  # A `MultiAgentBatch` may lack a key.
        return None


def _by_policy(records: list[dict[str, Any]]) -> tuple[dict[Id, list[Any]], int]:
    """The batches of each policy in `MultiAgentBatch` lines, and the sum of the lines' env steps."""
    kinds, counts, policies = zip(*map(_MULTI_AGENT, records), strict=True)
    _require(kinds.count(kinds[0]) == len(kinds) and _types(policies) == {dict})
    _require(_types(counts) == {int} and min(counts) >= 0 and max(counts) < MAX_ENV_STEPS)
    batches: dict[Id, list[Any]] = {}
    for policy_batches in policies:
        for policy_id, batch in policy_batches.items():
            batches.setdefault(policy_id, []).append(batch)
    return batches, sum(counts)


class _Joiner:
    """Joins the batches of one policy into the leaves that `LeafReader` would make of them."""

    def __init__(self, policy_id: Id, tuples: Tuples, budget: Budget) -> None:
        self._policy_id, self._tuples, self._budget = policy_id, tuples, budget
        self._leaves: dict[SourcePath, Any] = {}
        #: The number of steps in each batch.
        self._lengths: list[int] = []

    def join(self, batches: list[Any]) -> PolicyRows:
        columns = _by_key(batches)
        counted = first_present(columns, COUNTED_COLUMNS)
        if counted is None or "seq_lens" in columns or renames(columns) or first_present(columns, MAIN_COLUMNS) is None:
            raise _NotPlain
        _require(_types(columns[counted]) == {list})
        self._lengths = list(map(len, columns[counted]))
        _require(0 not in self._lengths)
        for name, values in columns.items():
            self._add((name,), values)
        self._tuples.note_order(self._policy_id, batches[0])
        return PolicyRows(sum(self._lengths), self._leaves)

    def _add(self, path: SourcePath, values: Sequence[Any]) -> None:
        """Add a column, or a dict of columns. `values` holds it as each of the batches does."""
        kinds = _types(values)
        if kinds == {list}:
            _require(list(map(len, values)) == self._lengths)
            self._leaves[path] = self._of_lists(path, values)
        elif kinds == {str} and path[0] not in INFO_COLUMNS:
            arrays = self._unpacked(values)
            _require(list(map(len, arrays)) == self._lengths)
            self._leaves[path] = np.concatenate(arrays)
        else:
            _require(path[0] not in INFO_COLUMNS and len(path) < MAX_NESTING)
            for key, inner in _by_key(values).items():
                self._add((*path, key), inner)

    def _of_lists(self, path: SourcePath, values: Sequence[Any]) -> Any:
        """The leaf for a column that is a list in each batch."""
        rows = chained(values)
        if path[0] in INFO_COLUMNS:
            _require(_types(rows) == {dict})
            check_infos(rows)
            return rows
        if is_packed(rows[0]):
            arrays = self._unpacked(rows)
            _require(len(set(map(len, arrays))) == 1)
            return np.array(arrays)
        if type(rows[0]) is str:
            _require(path[0] not in NUMERIC and _types(rows) == {str} and not any(map(is_packed, rows)))
            return rows
        array = to_array(rows)
        _require(array.dtype != object and array.size > 0)
        # NaN was null, which means something else in a line with no number beside it.
        _require(array.dtype.kind != "f" or not np.isnan(array).any())
        if array.ndim > 1:
            # The rows are all alike, so batches of one length are too.
            for count, value in dict(zip(self._lengths, values, strict=True)).items():
                _require(not self._tuples.is_tuple(self._policy_id, path, value, count))
        return array

    def _unpacked(self, texts: Sequence[Any]) -> list[Array]:
        """Arrays of numbers, which differ at most in their length."""
        _require(all(map(is_packed, texts)))
        arrays = [unpack(text, self._budget) for text in texts]
        _require(_types(arrays) == {np.ndarray})
        forms = set(map(_DTYPE_AND_SHAPE, arrays))
        _require(all(shape and dtype.kind in NUMBER_KINDS for dtype, shape in forms))
        _require(len({(dtype, shape[1:]) for dtype, shape in forms}) == 1)
        return arrays


def _by_key(objects: Sequence[Any]) -> dict[str, tuple[Any, ...]]:
    """The values under each key, of objects that have the same keys in the same order."""
    _require(_types(objects) == {dict} and len(set(map(tuple, objects))) == 1)
    return dict(zip(objects[0], zip(*map(dict.values, objects), strict=True), strict=True))


def _types(values: Sequence[Any]) -> set[type]:
    return set(map(type, values))


def _require(condition: Any) -> None:
    if not condition:
        raise _NotPlain
