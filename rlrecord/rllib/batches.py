"""`SampleBatch` and `MultiAgentBatch` to and from the batches that the core stores."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch

from rlrecord import ray_compat
from rlrecord.common.trees import tree_leaves
from rlrecord.errors import BatchError, QueryError
from rlrecord.format.batch import DEFAULT_POLICY, Batch, Id, Padding, Part
from rlrecord.format.leaves import is_sequence_state
from rlrecord.recording.rows import join_rows
from rlrecord.storage import handouts

#: What the constructor gives an empty `SampleBatch`, and the names of those that each batch needs its own copy of.
_NEW_ATTRIBUTES = vars(SampleBatch())
_CONTAINER_ATTRIBUTES = [name for name, value in _NEW_ATTRIBUTES.items() if isinstance(value, set | dict | list)]


def from_rllib(batch: Any, *, phase: str = "train", iteration: int | None = None) -> Batch:
    """A view of a `SampleBatch`, a `MultiAgentBatch` or a plain mapping. Nothing is copied."""
    if isinstance(batch, MultiAgentBatch):
        parts = [part_of(rows, policy_id) for policy_id, rows in batch.policy_batches.items()]
        extras = {} if parts else {"no_policies": True}
        return Batch(parts or [Part({})], "MultiAgentBatch", int(batch.env_steps()), phase, iteration, extras)
    if isinstance(batch, SampleBatch):
        return Batch([part_of(batch, DEFAULT_POLICY)], "SampleBatch", None, phase, iteration)
    if isinstance(batch, Mapping):
        return Batch([Part(batch)], phase=phase, iteration=iteration)
    raise BatchError(f"Expected a SampleBatch, a MultiAgentBatch or an episode, found {type(batch).__name__}.")


def to_rllib(batch: Batch) -> Any:
    """The object that was written. A plain mapping comes back as a `SampleBatch`, or, if it has another
    policy than the default, as a `MultiAgentBatch`."""
    if batch.kind.endswith("Episode"):
        from rlrecord.rllib.episodes import to_episodes

        return to_episodes(batch)
    parts = [] if batch.extras.get("no_policies") else _with_a_part_for_each_policy(batch).parts
    if batch.kind != "MultiAgentBatch" and len(parts) == 1 and parts[0].policy_id == DEFAULT_POLICY:
        return sample_batch_of(parts[0])
    policy_batches = {part.policy_id: sample_batch_of(part) for part in parts}
    if (env_steps := batch.env_steps) is None:
        env_steps = max((rows.count for rows in policy_batches.values()), default=0)
    return MultiAgentBatch(policy_batches, env_steps)


def hand_out(batch: Batch) -> Any:
    """`to_rllib` for a user, who may give the result to a writer. That then knows the batch's description."""
    batch = _with_a_part_for_each_policy(batch)
    result = to_rllib(batch)
    if not batch.kind.endswith("Episode"):
        handouts.remember(batch)
    elif agents := [result] if batch.kind == "SingleAgentEpisode" else list(result.agent_episodes.values()):
        handouts.remember(batch, agents[0].actions)  # An episode itself takes no weak reference.
    return result


def hand_out_plain(batches: Iterable[Batch]) -> Iterator[SampleBatch]:
    """The same, as a `SampleBatch` for each part with steps, whatever was written."""
    for batch in batches:
        handouts.remember(batch)
        yield from (rows for rows in map(sample_batch_of, batch.parts) if rows.count)


def part_of(batch: SampleBatch, policy_id: Id) -> Part:
    """A view of one policy's `SampleBatch`, with its padding, and its attributes as extras."""
    # Through `dict`, because a SampleBatch notes each key that is read, and may convert its value.
    columns = dict(dict.items(batch))
    extras = {
        name: value
        for name, new in ray_compat.SAMPLE_BATCH_ATTRIBUTES.items()
        if (value := getattr(batch, name, new)) is not new
    }
    return Part(columns, policy_id, None, _padding_of(batch, columns) if batch.zero_padded else None, extras)


def sample_batch_of(part: Part) -> SampleBatch:
    """The reverse of `part_of`."""
    columns = part.columns
    first = next(iter(columns.values()), None)
    # The constructor is slow, turns lists into arrays and takes some keys for arguments, so it is
    # only asked to count the steps, and only where that is not plain.
    if type(first) is np.ndarray and "seq_lens" not in columns:
        batch = _empty_sample_batch()
        batch.count = len(first)
    else:
        batch = SampleBatch(columns)
        dict.clear(batch)
    dict.update(batch, columns)
    for name, value in part.extras.items():
        if name in ray_compat.SAMPLE_BATCH_ATTRIBUTES:
            setattr(batch, name, value)
    return batch


def _with_a_part_for_each_policy(batch: Batch) -> Batch:
    """RLlib's batches hold each policy once, so the parts that share one are joined."""
    by_policy: dict[Id, list[Part]] = {}
    for part in batch.parts:
        by_policy.setdefault(part.policy_id, []).append(part)
    if len(by_policy) == len(batch.parts) or batch.kind.endswith("Episode"):
        return batch
    return replace(batch, parts=[parts[0] if len(parts) == 1 else _joined(parts) for parts in by_policy.values()])


def _joined(parts: list[Part]) -> Part:
    first = parts[0]
    forms = {
        frozenset((path, getattr(rows, "dtype", None), getattr(rows, "shape", ())[1:]) for path, rows in leaves)
        for leaves in (tree_leaves(part.columns) for part in parts)
    }
    if len(forms) > 1 or any(part.padding != first.padding for part in parts):
        raise QueryError(
            f"A batch has parts of the policy {first.policy_id!r} that differ in their columns, dtypes or shapes, and "
            "so cannot be one SampleBatch. Read each part by itself, with batches(plain=True)."
        )
    columns = {name: join_rows([part.columns[name] for part in parts]) for name in first.columns}
    return replace(first, columns=columns, agent_id=None)


def _empty_sample_batch() -> SampleBatch:
    """The same as `SampleBatch()`, in a fraction of its time."""
    batch = dict.__new__(SampleBatch)
    batch.__dict__ = attributes = _NEW_ATTRIBUTES.copy()
    for name in _CONTAINER_ATTRIBUTES:
        attributes[name] = attributes[name].copy()
    return batch


def _padding_of(batch: SampleBatch, columns: dict[str, Any]) -> Padding | None:
    seq_lens = columns.get(SampleBatch.SEQ_LENS)
    if seq_lens is None or not len(seq_lens):
        return None
    sequences = len(seq_lens)
    by_step = {key: value for key, value in columns.items() if not is_sequence_state(key)}
    # The new API stack pads to [sequences, length, ...], and leaves max_seq_len at the longest sequence.
    leading = {tuple(np.shape(rows)[:2]) for _, rows in tree_leaves(by_step) if not isinstance(rows, list)}
    if len(leading) == 1 and len(first := leading.pop()) == 2 and first[0] == sequences:
        return Padding(first[1], stacked=True)
    return Padding(int(batch.max_seq_len))
