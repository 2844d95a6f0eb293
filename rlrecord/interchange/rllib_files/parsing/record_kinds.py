"""Telling which of RLlib's writers a record comes from, and finding each policy's columns in it.

| Record | Written by |
|---|---|
| A `SampleBatch`: a list, or one packed value, for each column | `JsonWriter`, `DatasetWriter` |
| A `MultiAgentBatch`: such a batch for each policy | The same two |
| An episode in msgpack | The new API stack's recorder |
| One step: a value for each column | That recorder without `output_write_episodes`, and users' scripts |
"""

import math
from typing import Any

import numpy as np

from rlrecord.format.batch import DEFAULT_POLICY
from rlrecord.interchange.rllib_files.parsing.episode_states import read_episode
from rlrecord.interchange.rllib_files.parsing.json_lines import parse_json
from rlrecord.interchange.rllib_files.parsing.leaves import COUNTED_COLUMNS, LeafReader, first_present
from rlrecord.interchange.rllib_files.parsing.limits import MAX_ENV_STEPS, BadRecord
from rlrecord.interchange.rllib_files.parsing.packed import is_packed
from rlrecord.interchange.rllib_files.parsing.records import SourceRecord


def read_record(record: Any, reader: LeafReader) -> SourceRecord:
    """The steps in one parsed line or one row of a table. Raises `BadRecord`, and may change `record`."""
    # Ray Data wraps an item that is not a dict, and once wrapped all.
    if type(record) is dict and len(record) == 1 and record.keys() <= {"value", "item"}:
        (record,) = record.values()
        record = parse_json(record) if type(record) is str else record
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
    if is_batch:
        return SourceRecord({DEFAULT_POLICY: reader.read(record, DEFAULT_POLICY, may_have_tuples=True)})
    if "rewards" in record and record["rewards"] is None:  # pandas writes NaN as null.
        record["rewards"] = math.nan
    return read_steps({name: None if value is None else [value] for name, value in record.items()}, reader)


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
