"""A batch as the writer takes it and a scan gives it back, free of RLlib's classes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

DEFAULT_POLICY = "default_policy"
PHASES = ("train", "eval")

Id = str | int


class Padding(NamedTuple):
    """How a part's sequences were padded to one length. `seq_lens` says which rows are real."""

    length: int
    #: True for columns of `[sequences, length, ...]`, False for `[sequences * length, ...]`.
    stacked: bool = False


class Description(NamedTuple):
    """What footers say of rows: their `run`, and the `policy` of each policy by its id as text. It is never changed."""

    run: Mapping[str, Any]
    policies: Mapping[str, Mapping[str, Any]]
    #: Whether a writer took it from rows that were read, and so was not told it.
    is_copied: bool = False


@dataclass
class Part:
    """Rows of one policy.

    Attributes:
        columns: A value per row under each name: an array, a tensor or a list, or dicts and tuples
            of those. With `seq_lens` present, it and `state_in*` may have a value per sequence.
        agent_id: The agent of every row, or a list or array with one for each row, padding aside.
        extras: Anything else needed to rebuild the caller's object. It comes back exactly.
        reserved: Columns that this part lacks but others of its policy have, each as an array of
            the right dtype and trailing shape. They are stored as nulls, so that files agree.
    """

    columns: Mapping[str, Any]
    policy_id: Id = DEFAULT_POLICY
    agent_id: Any = None
    padding: Padding | None = None
    extras: dict[str, Any] = field(default_factory=dict)
    reserved: Mapping[str, Any] = field(default_factory=dict)


@dataclass
class Batch:
    """What one `write()` stores: readers see all of it or none.

    Attributes:
        parts: At least one. Several may share a policy.
        kind: The class that was written, which an adapter rebuilds: `"columns"` for a plain mapping,
            `"SampleBatch"`, `"MultiAgentBatch"` and so on.
        env_steps: Steps of the env, where that differs from the rows.
        writer_id, batch_id, description: Set on batches that were read; ignored by `Writer`.
    """

    parts: list[Part]
    kind: str = "columns"
    env_steps: int | None = None
    phase: str = "train"
    iteration: int | None = None
    extras: dict[str, Any] = field(default_factory=dict)
    writer_id: str | None = None
    batch_id: int | None = None
    description: Description | None = field(default=None, compare=False, repr=False)
