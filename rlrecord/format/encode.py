"""A batch as flat buffers: the cheap first half of writing, done while the caller waits.

`assemble` is the second half. Each leaf becomes a list of buffers, by its kind:

    array    the values (a wide `new_obs`: which rows are kept, then those rows)
    ragged   the number of values in each row, then the values
    text     an Arrow string array's three buffers
    json     the four of `EncodedObjects`, or none if all rows are `{}`
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from rlrecord.common.arguments import whole_number
from rlrecord.common.arrays import Array
from rlrecord.errors import BatchError
from rlrecord.format.arrays import is_foreign_array, to_numpy
from rlrecord.format.batch import PHASES, Batch, Id, Part
from rlrecord.format.dtypes import raw_bytes
from rlrecord.format.layout import NOTHING, Layout, Leaf, layout_of
from rlrecord.format.leaves import Leaves, is_text, outline, take_apart
from rlrecord.format.objects import object_column, values

#: A contiguous array, or anything else with the buffer protocol.
Buffer = Any


@dataclass
class EncodedPart:
    layout: Layout
    rows: int
    #: The distinct agents.
    agents: list[Id | None]
    #: The buffers of each leaf, and last those of each row's index into `agents`, if it has several.
    #: They may be views of the caller's arrays.
    buffers: list[Sequence[Buffer]]
    extras: str | None

    @property
    def size(self) -> int:
        """Its bytes. The buffers must be flat, as `as_bytes` makes them."""
        return sum(len(buffer) for leaf in self.buffers for buffer in leaf) + len(self.extras or "")

    def as_bytes(self) -> "EncodedPart":
        """With flat views in place of arrays, as `assemble` takes it."""
        flat = [[raw_bytes(own) if type(own) is np.ndarray else own for own in leaf] for leaf in self.buffers]
        return EncodedPart(self.layout, self.rows, self.agents, list(flat), self.extras)


def encode_batch(batch: Batch, report: values.OnUnstorable) -> list[EncodedPart]:
    if batch.phase not in PHASES:
        raise BatchError(f"phase is {batch.phase!r}; expected 'train' or 'eval'.")
    for name, number in (("iteration", batch.iteration), ("env_steps", batch.env_steps)):
        if number is not None and whole_number(name, number, 0, BatchError, ", or None") >= 2**63:
            raise BatchError(f"{name} is {number}, which does not fit in 64 bits.")
    if not batch.parts:
        raise BatchError("The batch has no parts. Give it at least one, which may be empty.")
    return [_encode_part(part, {} if index else batch.extras, report) for index, part in enumerate(batch.parts)]


def _encode_part(part: Part, batch_extras: dict[str, Any], report: values.OnUnstorable) -> EncodedPart:
    leaves = take_apart(part)
    reserved = outline(part.reserved) if part.reserved else NOTHING
    layout = layout_of(_checked_id(part.policy_id, "policy_id"), leaves.tree, tuple(leaves.forms), reserved)
    buffers: list[Sequence[Buffer]] = [
        (np.ascontiguousarray(value),) if is_raw else _encode_leaf(leaf, value, layout, leaves, report)
        for leaf, is_raw, value in zip(layout.leaves, layout.is_raw, leaves.values, strict=True)
    ]
    agents, codes = _encode_agents(part, leaves)
    buffers.append(codes)
    return EncodedPart(layout, leaves.rows, agents, buffers, _encode_extras(part, batch_extras, layout, leaves, report))


def _encode_leaf(
    leaf: Leaf, value: Any, layout: Layout, leaves: Leaves, report: values.OnUnstorable
) -> Sequence[Buffer]:
    if leaf.form.per == "part" or not len(value):
        return ()
    if leaf.follows is not None:
        return _drop_repeated_rows(value, leaves.values[layout.index[leaf.follows]])
    if leaf.form.kind == "ragged":
        return np.array([row.size for row in value], np.int64), np.concatenate([row.reshape(-1) for row in value])
    rows = value if type(value) is list else value.tolist()
    if leaf.form.kind == "text":
        return _string_buffers(rows, leaf.name)
    return object_column.encode_objects(rows, leaf.name, report) or ()


def _string_buffers(rows: list[Any], name: str) -> list[Buffer]:
    strings = pa.array(rows, pa.binary())
    if isinstance(strings, pa.ChunkedArray):
        raise BatchError(f"{name} holds more than 2 GiB of text. Write it in smaller batches.")
    return [b"" if buffer is None else buffer for buffer in strings.buffers()]


def _drop_repeated_rows(new_obs: Array, obs: Array) -> Sequence[Buffer]:
    rows = len(new_obs)
    new_bytes, old_bytes = (raw_bytes(array).reshape(rows, -1) for array in (new_obs, obs))
    new, old, width = pa.py_buffer(new_bytes), pa.py_buffer(old_bytes), new_bytes.shape[1]
    kept = np.ones(rows, bool)
    # Nearly all rows repeat, and comparing a run of them as one buffer is fastest.
    step = max(16, 2**19 // width)
    for start in range(0, rows - 1, step):
        stop = min(start + step, rows - 1)
        if new[start * width : stop * width].equals(old[(start + 1) * width : (stop + 1) * width]):
            kept[start:stop] = False
        else:
            kept[start:stop] = (new_bytes[start:stop] != old_bytes[start + 1 : stop + 1]).any(axis=1)
    return kept, new_bytes[kept]


def _encode_agents(part: Part, leaves: Leaves) -> tuple[list[Id | None], Sequence[Buffer]]:
    given = part.agent_id
    if type(given) is range or (given is not None and is_foreign_array(given)):
        given = np.array(given) if type(given) is range else to_numpy(given)
    if isinstance(given, np.ndarray) and not given.ndim:
        given = given.item()
    if given is None and "agent_id" in part.columns:
        node = dict(leaves.tree[1])["agent_id"]
        form = leaves.forms[node] if type(node) is int else None
        if form and not form.shape and (form.kind == "text" or "int" in form.dtype):
            given = leaves.values[node]
    if not isinstance(given, list | np.ndarray):
        return [_agent(given)], ()
    if len(given) != leaves.rows:
        raise BatchError(
            f"The batch has {leaves.rows} rows but agent_id has {len(given)}. Give one id for all, or one for each."
        )
    try:
        if isinstance(given, np.ndarray) and given.dtype != object and given.ndim == 1:
            distinct, codes = np.unique(given, return_inverse=True)
            found = distinct.tolist()
        else:
            code_of = {agent: code for code, agent in enumerate(dict.fromkeys(given))}
            found, codes = list(code_of), np.fromiter(map(code_of.__getitem__, given), np.int32, len(given))
    except TypeError as error:
        raise BatchError(f"agent_id must hold a string or an int for each row ({error}).") from error
    agents = list(map(_agent, found))
    if len({str(agent) for agent in agents}) != len(agents):
        raise BatchError(f"Two of the agents {agents} have the same name as text. Rename one.")
    return agents, ((codes.astype(np.int32),) if len(agents) > 1 else ())


def _agent(agent: Any) -> Id | None:
    if agent is None:
        return None
    return _checked_id(agent if isinstance(agent, str | int | np.integer) else str(agent), "agent_id")


def _checked_id(value: Any, name: str) -> Id:
    if isinstance(value, str) and (value.isascii() or is_text([value])):
        return str.__str__(value)
    if isinstance(value, int | np.integer) and abs(int(value)) < 2**63:
        return int(value)
    raise BatchError(f"{name} is {value!r}; expected a string or a 64-bit int.")


def _encode_extras(
    part: Part, batch_extras: dict[str, Any], layout: Layout, leaves: Leaves, report: values.OnUnstorable
) -> str | None:
    extras = {
        "batch": batch_extras,
        "part": part.extras,
        "padding": part.padding and [int(part.padding.length), bool(part.padding.stacked)],
        "padding_values": {str(index): value for index, value in leaves.padding_values.items()},
        "leaves": {str(index): leaves.values[index] for index in layout.per_part},
    }
    extras = {key: value for key, value in extras.items() if value}
    return values.dumps(extras, "extras", report).decode() if extras else None
