"""A batch as flat buffers: the cheap first half of writing, done while the caller waits.

Each leaf's codec turns it into a few buffers, which go to the journal. `assemble` is the second half.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlrecord.common.arguments import whole_number
from rlrecord.errors import BatchError
from rlrecord.format.arrays import is_foreign_array, to_numpy
from rlrecord.format.batch import PHASES, Batch, Id, Part
from rlrecord.format.codecs import codec_for
from rlrecord.format.codecs.base import Buffer, Codec
from rlrecord.format.dtypes import raw_bytes
from rlrecord.format.layout import NOTHING, Layout, Leaf, layout_of
from rlrecord.format.leaves import Leaves, is_text, outline, take_apart
from rlrecord.format.objects import values


@dataclass
class EncodedPart:
    """One part as the journal holds it."""

    layout: Layout
    rows: int
    #: The distinct agents.
    agents: list[Id | None]
    #: The buffers of each leaf. A last item has each row's index into `agents`, and is empty for a single agent.
    #: They may be views of the caller's arrays.
    buffers: list[Sequence[Buffer]]
    extras: str | None
    #: As in `PartEntry`.
    sliced: Sequence[int] | None = None

    @property
    def size(self) -> int:
        """The part's size in bytes. The buffers must be flat, as `as_bytes` makes them."""
        return sum(len(buffer) for leaf in self.buffers for buffer in leaf) + len(self.extras or "")

    def as_bytes(self) -> "EncodedPart":
        """The same part with flat views in place of arrays, as `assemble` takes it."""
        flat = [[raw_bytes(data) if type(data) is np.ndarray else data for data in leaf] for leaf in self.buffers]
        return EncodedPart(self.layout, self.rows, self.agents, list(flat), self.extras, self.sliced)


def encode_batch(batch: Batch, report: values.OnUnstorable) -> list[EncodedPart]:
    """Checks a batch and encodes its parts. `report` is told of each value that cannot be stored exactly."""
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
    buffers = encode_leaves(layout, leaves.values, report)
    agents, agent_buffers = _encode_agents(part, leaves)
    buffers.append(agent_buffers)
    extras = _extras(part, batch_extras, layout, leaves)
    text = values.to_text(values.split(extras, "extras", report)).decode() if extras else None
    return EncodedPart(layout, leaves.rows, agents, buffers, text)


def encode_leaves(layout: Layout, leaves: Sequence[Any], report: values.OnUnstorable) -> list[Sequence[Buffer]]:
    """The journal buffers for the rows of each of a layout's leaves. A leaf that is None gets none."""
    contiguous, encoded = np.ascontiguousarray, _encoded_leaves(layout)
    plain = list(leaves)
    for index, _, _ in encoded:
        plain[index] = None
    buffers: list[Sequence[Buffer]] = [() if rows is None else (contiguous(rows),) for rows in plain]
    for index, leaf, codec in encoded:
        if (rows := leaves[index]) is not None and leaf.form.per != "part" and len(rows):
            followed = leaves[layout.index[leaf.follows]] if leaf.follows else None
            buffers[index] = codec.encode(leaf, rows, followed, report)
    return buffers


@functools.lru_cache(maxsize=1024)
def _encoded_leaves(layout: Layout) -> list[tuple[int, Leaf, Codec]]:
    """The leaves that need their codec, with their indices. The others, which are most, are journalled as they are."""
    encoded = []
    for index, leaf in enumerate(layout.leaves):
        codec = codec_for(leaf.form)
        if not (leaf.form.is_array and leaf.form.per != "part" and not leaf.follows and codec.journals_raw):
            encoded.append((index, leaf, codec))
    return encoded


def _encode_agents(part: Part, leaves: Leaves) -> tuple[list[Id | None], Sequence[Buffer]]:
    """The distinct agents and, if there are several, a buffer with each row's index into them."""
    ids = part.agent_id
    if ids is None and "agent_id" not in part.columns:
        return [None], ()
    if type(ids) is range or (ids is not None and is_foreign_array(ids)):
        ids = np.array(ids) if type(ids) is range else to_numpy(ids)
    if isinstance(ids, np.ndarray) and not ids.ndim:
        ids = ids.item()
    if ids is None and "agent_id" in part.columns:
        node = dict(leaves.tree[1])["agent_id"]
        form = leaves.forms[node] if type(node) is int else None
        if form and not form.shape and ("int" in form.dtype or codec_for(form).is_text):
            ids = leaves.values[node]
    if not isinstance(ids, list | np.ndarray):
        return [_agent(ids)], ()
    if len(ids) != leaves.rows:
        raise BatchError(
            f"The batch has {leaves.rows} rows but agent_id has {len(ids)}. Give one id for all, or one for each."
        )
    try:
        if isinstance(ids, np.ndarray) and ids.dtype != object and ids.ndim == 1:
            unique, codes = np.unique(ids, return_inverse=True)
            distinct = unique.tolist()
        else:
            code_of = {agent: code for code, agent in enumerate(dict.fromkeys(ids))}
            distinct, codes = list(code_of), np.fromiter(map(code_of.__getitem__, ids), np.int32, len(ids))
    except TypeError as error:
        raise BatchError(f"agent_id must hold a string or an int for each row ({error}).") from error
    agents = list(map(_agent, distinct))
    if len({str(agent) for agent in agents}) != len(agents):
        raise BatchError(f"Two of the agents {agents} have the same name as text. Rename one.")
    return agents, ((codes.astype(np.int32),) if len(agents) > 1 else ())


def _agent(agent: Any) -> Id | None:
    """An agent's id as it is stored. Any id but a string or an int becomes its `str`."""
    if agent is None:
        return None
    return _checked_id(agent if isinstance(agent, str | int | np.integer) else str(agent), "agent_id")


def _checked_id(value: Any, name: str) -> Id:
    if isinstance(value, str) and (value.isascii() or is_text([value])):
        return str.__str__(value)
    if isinstance(value, int | np.integer) and abs(int(value)) < 2**63:
        return int(value)
    raise BatchError(f"{name} is {value!r}; expected a string or a 64-bit int.")


def _extras(part: Part, batch_extras: dict[str, Any], layout: Layout, leaves: Leaves) -> dict[str, Any]:
    """What the part needs besides its rows to come back exactly, which is often nothing."""
    extras: dict[str, Any] = {}
    if batch_extras:
        extras["batch"] = batch_extras
    if part.extras:
        extras["part"] = part.extras
    if part.padding:
        extras["padding"] = [int(part.padding.length), bool(part.padding.stacked)]
    if leaves.padding_values:
        extras["padding_values"] = {str(index): value for index, value in leaves.padding_values.items()}
    if layout.per_part:
        extras["leaves"] = {str(index): leaves.values[index] for index in layout.per_part}
    return extras
