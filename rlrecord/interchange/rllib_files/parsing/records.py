"""One record of any of RLlib's layouts, checked and taken apart into the leaves of each policy."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from rlrecord.common.arrays import object_array
from rlrecord.format.batch import DEFAULT_POLICY, Id
from rlrecord.format.leaves import INFO_COLUMNS
from rlrecord.interchange.rllib_files.columns.arrays import to_array, whole_numbers
from rlrecord.interchange.rllib_files.columns.column_types import TypePlan
from rlrecord.interchange.rllib_files.columns.nesting import SourcePath, show_path
from rlrecord.interchange.rllib_files.columns.tuples import SPACES, has_unlike_items
from rlrecord.interchange.rllib_files.parsing import limits
from rlrecord.interchange.rllib_files.parsing.episode_states import read_episode
from rlrecord.interchange.rllib_files.parsing.json_lines import parse_json
from rlrecord.interchange.rllib_files.parsing.limits import BadRecord, Budget
from rlrecord.interchange.rllib_files.parsing.packed import is_packed, unpack

#: The columns with one plain value for each step, by which a record's steps are counted.
_SCALARS = ("terminateds", "dones", "eps_id", "t", "rewards")
NUMERIC = frozenset({"rewards", "terminateds", "truncateds", "dones", "t"})
_PLAIN = frozenset({bool, int, float})
#: Fewer rows than this stay in a list, until those of many records become an array together.
_FEW_ROWS = 8
_MANY_ROWS = 64


@dataclass
class PolicyRows:
    """Rows of one policy.

    Attributes:
        leaves: An array, or a list of rows, under each path.
        per_sequence: The paths that have a value for each sequence and not for each step.
    """

    rows: int
    leaves: dict[SourcePath, Any]
    per_sequence: frozenset[SourcePath] = frozenset()


class SourceRecord(NamedTuple):
    policies: dict[Id, PolicyRows]
    #: Only a `MultiAgentBatch` has this.
    env_steps: int | None = None
    #: Of its one policy, as a footer holds them.
    spaces: dict[str, Any] | None = None


@dataclass
class RecordReader:
    """Reads one record."""

    plan: TypePlan
    budget: Budget
    _policy_id: Id = DEFAULT_POLICY
    _leaves: dict[SourcePath, Any] = field(default_factory=dict)

    def read(self, record: Any) -> SourceRecord:
        # Ray Data wraps an item that is not a dict, and once wrapped all.
        if type(record) is dict and len(record) == 1 and record.keys() <= {"value", "item"}:
            (record,) = record.values()
            record = parse_json(record) if type(record) is str else record
        if type(record) is bytes:
            episode = read_episode(record, self.budget)
            return self.read_rows(episode.columns)._replace(spaces=episode.spaces)
        if type(record) is not dict:
            found = "list" if isinstance(record, list) else "single value"
            raise BadRecord(f"it is a {found}, but each line must be one object: a batch or a step")
        kind = record.pop("type") if record.get("type") in ("SampleBatch", "MultiAgentBatch") else None
        if kind == "MultiAgentBatch" or "policy_batches" in record:
            return self._multi_agent(record)
        probe = record.get(first_scalar(record))
        is_batch = kind is not None if probe is None else isinstance(probe, list | np.ndarray) or is_packed(probe)
        if is_batch:
            return SourceRecord({DEFAULT_POLICY: self._steps(record, DEFAULT_POLICY, may_have_tuples=True)})
        if "rewards" in record and record["rewards"] is None:
            record["rewards"] = math.nan
        return self.read_rows({name: None if value is None else [value] for name, value in record.items()})

    def read_rows(self, columns: dict[str, Any]) -> SourceRecord:
        """Steps of one policy, with a list or an array of rows under each name."""
        for name in ("agent_id", "module_id"):
            if type(columns.get(name)) is list and all(row is None for row in columns[name]):
                del columns[name]
        if isinstance(columns.get("type"), list) and columns["type"][0] == "SampleBatch":
            del columns["type"]
        policy_id = DEFAULT_POLICY if (modules := columns.pop("module_id", None)) is None else modules[0]
        if not isinstance(policy_id, str | int | np.integer):
            raise BadRecord(f"module_id is {policy_id!r:.60}, but must be a string or an int")
        policy_id = policy_id if isinstance(policy_id, str) else int(policy_id)
        return SourceRecord({policy_id: self._steps(columns, policy_id, may_have_tuples=False)})

    def _multi_agent(self, record: dict[str, Any]) -> SourceRecord:
        batches, count = record.get("policy_batches"), record.get("count")
        if type(batches) is not dict or not all(isinstance(own, dict | None) for own in batches.values()):
            raise BadRecord("it is a MultiAgentBatch, but has no policy_batches with an object for each policy")
        # In a table, a policy that a batch lacks is null.
        policies = {name: self._steps(own, name, may_have_tuples=True) for name, own in batches.items() if own}
        if count is None:
            count = max((steps.rows for steps in policies.values()), default=0)
        if type(count) not in (int, float) or not 0 <= count < limits.MAX_ENV_STEPS:
            raise BadRecord(f"count is {count!r:.60}, but must be a number of steps")
        return SourceRecord(policies, int(count))

    def _steps(self, given: dict[str, Any], policy_id: Id, *, may_have_tuples: bool) -> PolicyRows:
        self._policy_id = policy_id
        leaves = self._leaves = {}
        if given.get("obs") is None and given.get("actions") is None and given.get("rewards") is None:
            names = ", ".join(map(str, given))[:200] or "none"
            raise BadRecord(f"it has none of the columns obs, actions and rewards (its keys are: {names})")
        rows = None
        if may_have_tuples and (counted := first_scalar(given)) is not None:
            given[counted] = value = self._unpacked(given[counted])
            rows = len(value) if isinstance(value, list | np.ndarray) else None
        for name, value in given.items():
            if type(value) is not list:
                # In a table, a column that a batch lacks is null.
                if value is not None:
                    self._add((name,), self._unpacked(value), rows)
            elif len(value) >= _MANY_ROWS and (whole := whole_numbers(value)) is not None:
                leaves[name,] = whole
            # Other plain numbers stay in their list too, since NumPy's cost for each call outweighs that for each row.
            elif value and type(value[0]) in _PLAIN and (len(value) == 1 or _are_numbers(value)):
                leaves[name,] = value
            elif name in INFO_COLUMNS:
                self._add_rows((name,), value)
            else:
                self._add((name,), value, rows)
        self.plan.tuples.note_order(policy_id, given)
        return _checked(self._leaves)

    def _unpacked(self, value: Any) -> Any:
        if type(value) is list:
            return value
        if is_packed(value):
            value = unpack(value, self.budget)
        return value[()] if isinstance(value, np.ndarray) and not value.ndim else value

    def _add(self, path: SourcePath, value: Any, rows: int | None) -> None:
        """`rows` is the number of steps, given where a list may be a tuple of columns."""
        if len(path) > limits.MAX_NESTING:
            raise limits.too_deep()
        if isinstance(value, np.ndarray) and value.ndim:
            if value.dtype.kind in "biufc":
                self._leaves[path] = value
                return
            value, rows = value.tolist(), None
        if isinstance(value, dict) and path[0] not in INFO_COLUMNS:
            for key, inner in value.items():
                if not isinstance(key, str | int | np.integer):
                    raise BadRecord(f"{show_path(path)} has the key {key!r:.60}, but keys must be strings or ints")
                self._add((*path, key), inner, rows)
        elif isinstance(value, tuple) or self.plan.tuples.is_one(self._policy_id, path, value, rows):
            for index, inner in enumerate(value):
                self._add((*path, (index,)), inner, rows)
        elif type(value) is list:
            self._add_rows(path, value)
        else:
            raise BadRecord(f"{show_path(path)} is {value!r:.60}, but a batch has a list or a packed value there")

    def _add_rows(self, path: SourcePath, rows: list[Any]) -> None:
        if rows and is_packed(rows[0]):
            rows = [unpack(row, self.budget) if is_packed(row) else row for row in rows]
        if path[0] in INFO_COLUMNS:
            limits.check_infos(rows)
            self._leaves[path] = rows
        elif rows and (path[0] in SPACES or path[0].startswith("state_")) and (inner := _transposed(rows)):
            self._add(path, inner, None)
        elif len(rows) < _FEW_ROWS and rows and path[0] not in NUMERIC and _is_simple(rows):
            self._leaves[path] = rows
        else:
            self._leaves[path] = array = to_array(rows)
            if len(path) == 1 and path[0] in NUMERIC and array.dtype == object:
                self._leaves[path] = _only_numbers(path[0], rows)


def first_scalar(columns: dict[str, Any]) -> str | None:
    for name in _SCALARS:
        if columns.get(name) is not None:
            return name
    return None


def _are_numbers(rows: list[Any]) -> bool:
    try:
        return type(sum(rows)) in _PLAIN
    except (TypeError, OverflowError):
        return False


def _is_simple(rows: list[Any]) -> bool:
    """Whether each row is text, an array, or a flat list of numbers."""
    return all(
        isinstance(row, str | np.ndarray) or (type(row) is list and _PLAIN.issuperset(map(type, row))) for row in rows
    )


def _transposed(rows: list[Any]) -> Any:
    """Rows that are all alike dicts or tuples, as a dict or a tuple of columns; other rows as None."""
    first = rows[0]
    if isinstance(first, dict):
        if all(isinstance(row, dict) and row.keys() == first.keys() for row in rows):
            return {key: [row[key] for row in rows] for key in first}
        return None
    is_tuple = isinstance(first, tuple) or (type(first) is list and len(first) <= 64 and has_unlike_items(first))
    if is_tuple and all(isinstance(row, tuple | list) and len(row) == len(first) for row in rows):
        return tuple(map(list, zip(*rows, strict=True)))
    return None


def _only_numbers(name: str, rows: list[Any]) -> Any:
    if name == "rewards" and all(row is None or isinstance(row, int | float) or _is_null(row) for row in rows):
        array = to_array([math.nan if row is None or _is_null(row) else row for row in rows])
        if array.dtype != object:
            return array
    odd = next((row for row in rows if not isinstance(row, int | float | np.generic)), rows[0])
    raise BadRecord(f"{name} holds {odd!r:.60}, but must hold a number or a bool for each step")


def _is_null(row: Any) -> bool:
    return isinstance(row, str) and row == "null"


def _checked(leaves: dict[SourcePath, Any]) -> PolicyRows:
    seq_lens = leaves.get(("seq_lens",))
    if seq_lens is not None and len(seq_lens):
        return _checked_sequences(leaves, to_array(seq_lens) if type(seq_lens) is list else seq_lens)
    if seq_lens is not None:
        del leaves["seq_lens",]
    if not leaves:
        raise BadRecord("its columns hold no values")
    lengths = set(map(len, leaves.values()))
    if len(lengths) > 1:
        first = ("rewards",) if ("rewards",) in leaves else next(iter(leaves))
        other = next(path for path, value in leaves.items() if len(value) != len(leaves[first]))
        raise BadRecord(
            f"{show_path(first)} has {len(leaves[first])} rows but {show_path(other)} has {len(leaves[other])}"
        )
    return PolicyRows(lengths.pop(), leaves)


def _checked_sequences(leaves: dict[SourcePath, Any], seq_lens: Any) -> PolicyRows:
    if seq_lens.ndim != 1 or seq_lens.dtype.kind not in "iuf" or not ((seq_lens > 0) & (seq_lens < 2**31)).all():
        raise BadRecord("seq_lens must hold a number of steps above 0 for each sequence")
    seq_lens = leaves["seq_lens",] = seq_lens.astype(np.int32)
    rows, sequences = int(seq_lens.sum()), len(seq_lens)
    per_sequence = frozenset(
        path
        for path, value in leaves.items()
        if path == ("seq_lens",) or (path[0].startswith("state_in") and len(value) == sequences)
    )
    for path, value in leaves.items():
        if path in per_sequence or len(value) == rows:
            continue
        length, rest = divmod(len(value), sequences)
        if rest or length < seq_lens.max():
            raise BadRecord(f"seq_lens adds up to {rows} rows but {show_path(path)} has {len(value)}")
        # JSON forgot that the batch was zero-padded. Padding is not steps.
        is_real = (np.arange(length) < seq_lens[:, None]).reshape(-1)
        leaves[path] = object_array(value)[is_real].tolist() if type(value) is list else value[is_real]
    return PolicyRows(rows, leaves, per_sequence)
