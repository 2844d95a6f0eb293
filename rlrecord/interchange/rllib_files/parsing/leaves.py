"""One record, from whichever of RLlib's writers, as each policy's unpacked and checked leaves.

| Record | Written by |
|---|---|
| A `SampleBatch`: a list, or one packed value, for each column | `JsonWriter`, `DatasetWriter` |
| A `MultiAgentBatch`: such a batch for each policy | The same two |
| An episode in msgpack | The new API stack's recorder |
| One step: a value for each column | That recorder without `output_write_episodes`, and users' scripts |

A batch or a step may have D4RL's names for its columns, which get RLlib's here.
"""

import math
from typing import Any

import numpy as np

from rlrecord.common.arrays import Array, object_array
from rlrecord.format.batch import DEFAULT_POLICY, Id
from rlrecord.format.leaves import INFO_COLUMNS
from rlrecord.interchange.d4rl.names import renames
from rlrecord.interchange.rllib_files.columns.arrays import NUMBER_KINDS, stacking_size, to_array, whole_numbers
from rlrecord.interchange.rllib_files.columns.tuples import SPACES, Tuples, has_unlike_items
from rlrecord.interchange.rllib_files.limits import MAX_ENV_STEPS, MAX_NESTING, TOO_DEEP, BadRecord, Budget, check_infos
from rlrecord.interchange.rllib_files.parsing.episode_states import read_episode
from rlrecord.interchange.rllib_files.parsing.json_lines import parse_json
from rlrecord.interchange.rllib_files.parsing.packed import is_packed, unpack, unpack_rows
from rlrecord.interchange.rllib_files.records import (
    PolicyRows,
    SourceLeaves,
    SourcePath,
    SourceRecord,
    leaf_bytes,
    show_path,
)

#: The columns with one plain value for each step, by which a record's steps are counted.
COUNTED_COLUMNS = ("terminateds", "terminals", "dones", "eps_id", "t", "rewards")
#: The columns that must hold a number or a bool for each step.
NUMERIC = frozenset({"rewards", "terminateds", "truncateds", "dones", "t"})
#: An object with none of these is not a recording.
MAIN_COLUMNS = ("obs", "actions", "rewards")

_PLAIN = frozenset({bool, int, float})
#: Fewer rows than this stay in a list, until those of many records become an array together.
_FEW_ROWS = 8
#: From so many rows on, a list of ints or bools becomes an array at once.
_MANY_ROWS = 64
#: Rows that unpacked to no more than this take little memory, however they are joined.
_FEW_BYTES = 2**20


class LeafReader:
    """Reads the policies of one record, one after the other, within one budget for unpacking."""

    def __init__(self, tuples: Tuples, budget: Budget) -> None:
        self._tuples, self.budget = tuples, budget

    def read(self, columns: dict[str, Any], policy_id: Id, *, may_have_tuples: bool) -> PolicyRows:
        """The checked leaves of one policy.

        Args:
            may_have_tuples: Whether a list may be a tuple of columns, as RLlib writes a Tuple space in a batch.
        """
        if ours := renames(columns):
            columns = {ours.get(name, name): value for name, value in columns.items() if value is not None}
        if first_present(columns, MAIN_COLUMNS) is None:
            names = ", ".join(map(str, columns))[:200] or "none"
            raise BadRecord(f"it has none of the columns obs, actions and rewards (its keys are: {names})")
        leaves: SourceLeaves = {}
        self._policy_id, self._leaves = policy_id, leaves
        steps = None
        if may_have_tuples and (counted := first_present(columns, COUNTED_COLUMNS)) is not None:
            columns[counted] = value = self._unpacked(columns[counted])
            steps = len(value) if isinstance(value, list | np.ndarray) else None
        for name, value in columns.items():
            if type(value) is not list:
                # In a table, a column that a batch lacks is null.
                if value is not None:
                    self._add((name,), self._unpacked(value), steps)
            elif len(value) >= _MANY_ROWS and (whole := whole_numbers(value)) is not None:
                leaves[name,] = whole
            # Other plain numbers stay in their list too, since NumPy's cost for each call outweighs that for each row.
            elif value and type(value[0]) in _PLAIN and (len(value) == 1 or _are_numbers(value)):
                leaves[name,] = value
            elif name in INFO_COLUMNS:
                self._add_rows((name,), value)
            else:
                self._add((name,), value, steps)
        self._tuples.note_order(policy_id, columns)
        if ("seq_lens",) in leaves:  # Taking out the padding copies the rest.
            self.budget.reserve(leaf_bytes(leaves))
        policy_rows = _count_rows(leaves)
        policy_rows.has_d4rl_names = bool(ours)
        return policy_rows

    def _unpacked(self, value: Any) -> Any:
        """A column, unpacked if need be: `JsonWriter` packs each of its `compress_columns` as one value."""
        if type(value) is list:
            return value
        if is_packed(value):
            value = unpack(value, self.budget)
        return value[()] if isinstance(value, np.ndarray) and not value.ndim else value

    def _add(self, path: SourcePath, value: Any, steps: int | None) -> None:
        """Add a column, or a dict or tuple of columns, which is how a batch holds a Dict or Tuple space.

        Args:
            steps: The number of steps, given where a list may be a tuple of columns.
        """
        if len(path) > MAX_NESTING:
            raise BadRecord(TOO_DEEP)
        if isinstance(value, np.ndarray) and value.ndim:
            if value.dtype.kind in NUMBER_KINDS:
                self._leaves[path] = value
                return
            value, steps = value.tolist(), None
        if isinstance(value, dict) and path[0] not in INFO_COLUMNS:
            for key, inner in value.items():
                if not isinstance(key, str | int | np.integer):
                    raise BadRecord(f"{show_path(path)} has the key {key!r:.60}, but keys must be strings or ints")
                self._add((*path, key), inner, steps)
        elif isinstance(value, tuple) or self._tuples.is_tuple(self._policy_id, path, value, steps):
            for index, inner in enumerate(value):
                self._add((*path, (index,)), inner, steps)
        elif type(value) is list:
            self._add_rows(path, value)
        else:
            raise BadRecord(f"{show_path(path)} is {value!r:.60}, but a batch has a list or a packed value there")

    def _add_rows(self, path: SourcePath, rows: list[Any]) -> None:
        """Add a list with an item for each row.

        `SampleBatch.compress` and the new API stack pack each row by itself. A step or an episode holds a Dict or
        Tuple space, and a model's state, as a dict or tuple in each row.
        """
        if rows and is_packed(rows[0]):
            unpacked = unpack_rows(rows, self.budget)
            if isinstance(unpacked, np.ndarray) and path[0] not in INFO_COLUMNS:
                self._leaves[path] = unpacked
                return
            rows = list(unpacked)
        if self.budget.spent > _FEW_BYTES and rows and isinstance(rows[0], np.ndarray):
            self.budget.reserve(stacking_size(rows))
        if path[0] in INFO_COLUMNS:
            check_infos(rows)
            self._leaves[path] = rows
        elif rows and (path[0] in SPACES or path[0].startswith("state_")) and (columns := _as_columns(rows)):
            self._add(path, columns, None)
        elif len(rows) < _FEW_ROWS and rows and path[0] not in NUMERIC and _are_flat(rows):
            self._leaves[path] = rows
        else:
            self._leaves[path] = array = to_array(rows)
            if len(path) == 1 and path[0] in NUMERIC and array.dtype == object:
                self._leaves[path] = _only_numbers(path[0], rows)


def read_record(record: Any, reader: LeafReader) -> SourceRecord:
    """The steps in one parsed line or one row of a table. Raises `BadRecord`, and may change `record`."""
    # Ray Data wraps an item that is not a dict, and once wrapped all.
    if type(record) is dict and len(record) == 1 and record.keys() <= {"value", "item"}:
        (record,) = record.values()
        record = parse_json(record, reader.budget) if type(record) is str else record
    if type(record) is bytes:
        columns, spaces = read_episode(record, reader.budget)
        return read_steps(columns, reader)._replace(spaces=spaces)
    if type(record) is not dict:
        what = "list" if isinstance(record, list) else "single value"
        raise BadRecord(f"it is a {what}, but each line must be one object: a batch or a step")
    kind = record.pop("type") if record.get("type") in ("SampleBatch", "MultiAgentBatch") else None
    if kind == "MultiAgentBatch" or "policy_batches" in record:
        return _read_multi_agent(record, reader)
    # A batch may lack its `type` and a step may have one, so a column that is a scalar in a step decides.
    counted = record.get(first_present(record, COUNTED_COLUMNS))
    is_batch = kind is not None if counted is None else isinstance(counted, list | np.ndarray) or is_packed(counted)
    if is_batch and not _is_step_with_wrapped_flags(record, counted):
        return SourceRecord({DEFAULT_POLICY: reader.read(record, DEFAULT_POLICY, may_have_tuples=True)})
    if "rewards" in record and record["rewards"] is None:  # pandas writes NaN as null.
        record["rewards"] = math.nan
    return read_steps({name: None if value is None else [value] for name, value in record.items()}, reader)


def _is_step_with_wrapped_flags(record: dict[str, Any], counted: Any) -> bool:
    """D4RL's rewards and flags may have the shape `(N, 1)`, so that a step has a list of one for each."""
    if type(counted) is not list or len(counted) != 1 or not renames(record):
        return False
    values = (record[name] for name in ("observations", "actions") if name in record)
    return any(not isinstance(value, list | dict) or (type(value) is list and len(value) != 1) for value in values)


def read_steps(columns: dict[str, Any], reader: LeafReader) -> SourceRecord:
    """Steps of one policy, with a list or an array of rows under each name. `module_id` names the policy."""
    # The new API stack writes these as null for a single agent.
    for name in ("agent_id", "module_id"):
        if type(columns.get(name)) is list and all(row is None for row in columns[name]):
            del columns[name]
    if isinstance(columns.get("type"), list) and columns["type"][0] == "SampleBatch":
        del columns["type"]
    policy_id = DEFAULT_POLICY if (modules := columns.pop("module_id", None)) is None else modules[0]
    if not isinstance(policy_id, str | int | np.integer):
        raise BadRecord(f"module_id is {policy_id!r:.60}, but must be a string or an int")
    policy_id = policy_id if isinstance(policy_id, str) else int(policy_id)
    return SourceRecord({policy_id: reader.read(columns, policy_id, may_have_tuples=False)})


def _read_multi_agent(record: dict[str, Any], reader: LeafReader) -> SourceRecord:
    batches, count = record.get("policy_batches"), record.get("count")
    if type(batches) is not dict or not all(isinstance(batch, dict | None) for batch in batches.values()):
        raise BadRecord("it is a MultiAgentBatch, but has no policy_batches with an object for each policy")
    # In a table, a policy that a batch lacks is null.
    policies = {name: reader.read(batch, name, may_have_tuples=True) for name, batch in batches.items() if batch}
    if count is None:
        count = max((steps.rows for steps in policies.values()), default=0)
    if type(count) not in (int, float) or not 0 <= count < MAX_ENV_STEPS:
        raise BadRecord(f"count is {count!r:.60}, but must be a number of steps")
    return SourceRecord(policies, int(count))


def first_present(columns: dict[str, Any], names: tuple[str, ...]) -> str | None:
    """The first of the names whose column is there and is not null."""
    for name in names:
        if columns.get(name) is not None:
            return name
    return None


def _are_numbers(rows: list[Any]) -> bool:
    try:
        return type(sum(rows)) in _PLAIN
    except (TypeError, OverflowError):
        return False


def _are_flat(rows: list[Any]) -> bool:
    """Whether each row is text, an array, or a flat list of numbers, and so cannot be nested too deep."""
    return all(
        isinstance(row, str | np.ndarray) or (type(row) is list and _PLAIN.issuperset(map(type, row))) for row in rows
    )


def _as_columns(rows: list[Any]) -> Any:
    """Rows that are all alike dicts or tuples, as a dict or a tuple of columns; other rows as None.

    JSON writes a tuple as a list, so a short list counts as one if its items could not form an array.
    """
    first = rows[0]
    if isinstance(first, dict):
        are_alike = all(isinstance(row, dict) and row.keys() == first.keys() for row in rows)
        return {key: [row[key] for row in rows] for key in first} if are_alike else None
    is_tuple = isinstance(first, tuple) or (type(first) is list and len(first) <= 64 and has_unlike_items(first))
    if is_tuple and all(isinstance(row, tuple | list) and len(row) == len(first) for row in rows):
        return tuple(map(list, zip(*rows, strict=True)))
    return None


def _only_numbers(name: str, rows: list[Any]) -> Any:
    """A `NUMERIC` column that did not become numbers is bad, unless it is rewards with NaN written as null."""
    filled = [math.nan if row is None or (isinstance(row, str) and row == "null") else row for row in rows]
    is_filled = name == "rewards" and all(isinstance(row, int | float) for row in filled)
    if is_filled and (array := to_array(filled)).dtype != object:
        return array
    odd = next((row for row in rows if not isinstance(row, int | float | np.generic)), rows[0])
    raise BadRecord(f"{name} holds {odd!r:.60}, but must hold a number or a bool for each step")


def _count_rows(leaves: SourceLeaves) -> PolicyRows:
    """The leaves with their number of rows. Raises `BadRecord` if they do not agree on it."""
    if (seq_lens := leaves.get(("seq_lens",))) is not None:
        if len(seq_lens):
            return _count_sequence_rows(leaves, to_array(seq_lens) if type(seq_lens) is list else seq_lens)
        del leaves["seq_lens",]
    if not leaves:
        raise BadRecord("its columns hold no values")
    lengths = set(map(len, leaves.values()))
    if len(lengths) > 1:
        first = ("rewards",) if ("rewards",) in leaves else next(iter(leaves))
        rows = len(leaves[first])
        other = next(path for path, leaf in leaves.items() if len(leaf) != rows)
        raise BadRecord(f"{show_path(first)} has {rows} rows but {show_path(other)} has {len(leaves[other])}")
    return PolicyRows(lengths.pop(), leaves)


def _count_sequence_rows(leaves: SourceLeaves, seq_lens: Array) -> PolicyRows:
    """`_count_rows` for a recurrent policy's batch, whose padding it also takes out.

    `seq_lens` and `state_in_*` have a row for each sequence. The other leaves have a row for each step, and may be
    zero-padded to one length for all sequences.
    """
    if seq_lens.ndim != 1 or seq_lens.dtype.kind not in "iuf" or not ((seq_lens > 0) & (seq_lens < 2**31)).all():
        raise BadRecord("seq_lens must hold a number of steps above 0 for each sequence")
    seq_lens = leaves["seq_lens",] = seq_lens.astype(np.int32)
    rows, sequences = int(seq_lens.sum()), len(seq_lens)
    per_sequence = set()
    for path, leaf in leaves.items():
        if path == ("seq_lens",) or (path[0].startswith("state_in") and len(leaf) == sequences):
            per_sequence.add(path)
        elif len(leaf) != rows:
            padded_length, rest = divmod(len(leaf), sequences)
            if rest or padded_length < seq_lens.max():
                raise BadRecord(f"seq_lens adds up to {rows} rows but {show_path(path)} has {len(leaf)}")
            # JSON forgot that the batch was zero-padded. Padding is not steps.
            is_step = (np.arange(padded_length) < seq_lens[:, None]).reshape(-1)
            leaves[path] = object_array(leaf)[is_step].tolist() if type(leaf) is list else leaf[is_step]
    return PolicyRows(rows, leaves, frozenset(per_sequence))
