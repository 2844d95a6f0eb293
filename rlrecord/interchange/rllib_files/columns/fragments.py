"""Cutting a policy's rows into fragments. RLlib puts those of many episodes and agents end to end in one batch."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any

import numpy as np

from rlrecord.common.arrays import Array
from rlrecord.format.batch import Id
from rlrecord.interchange.rllib_files.columns import evidence
from rlrecord.interchange.rllib_files.columns.gather import FileSeries
from rlrecord.interchange.rllib_files.records import PolicyRows

_ID_COLUMNS = ("eps_id", "agent_index", "agent_id")


@dataclass(slots=True)
class SourceTrajectory:
    """What the fragments of one trajectory have in common.

    Attributes:
        first_obs: The sample of the first `obs` that was seen of it.
        series, skipped: What `Deriver.complete` was told of the batch with its latest fragment.
        last_new_info: The info that its latest step returned, where the source's infos are of that kind.
    """

    first_obs: bytes | None
    series: FileSeries = ()
    skipped: int = 0
    last_new_info: Any = None


@dataclass(slots=True)
class SourceFragment:
    """Adjacent rows that are consecutive steps of one trajectory.

    Attributes:
        key: The policy, `eps_id`, `agent_index` and `agent_id`, with None for each that the source lacks.
        start, last: Its first and its last row in the batch.
        is_midway: Whether there is a sign that its episode began before it.
        source_t: The source's `t` in its first row.
        first_obs, last_new_obs: Samples of the observations at its ends. Only a source without `t` needs them.
        last_step: The `unroll_id`, `t` and `new_obs` of its last row, by which a copy of that row is known.
        t, continues, trajectory: Left for `Deriver` to set: the `t` of its first row, whether that row is the step
            after the last one that was seen, and its trajectory.
    """

    key: tuple[Any, ...]
    start: int
    last: int
    has_ended: bool
    is_midway: bool
    source_t: int | None
    first_obs: bytes | None
    last_new_obs: bytes | None
    last_step: tuple[Any, ...] | None
    t: int = field(init=False)
    continues: bool = False
    trajectory: SourceTrajectory = field(init=False)


def cut_fragments(policy_id: Id, steps: PolicyRows) -> list[SourceFragment]:
    """A fragment ends where a flag, an id, `t` or, without `t`, the observations say so."""
    leaves = steps.leaves
    ended, t = evidence.end_flags(leaves, steps.rows), evidence.source_t_column(leaves)
    ids = eps_id, agent_index, _ = [evidence.scalar_column(leaves, name) for name in _ID_COLUMNS]
    obs, new_obs = evidence.sample_observations(leaves) if t is None else (None, None)

    # N-step learning flags the last n steps, so `eps_id` and `t` together overrule a flag.
    follows = ~ended[:-1] if t is None or eps_id is None else np.ones(steps.rows - 1, bool)
    for column in ids:
        if column is not None:
            follows &= column[1:] == column[:-1]
    if t is not None:
        follows &= t[1:] == t[:-1] + 1
    if obs is not None and new_obs is not None:
        follows[follows] = evidence.are_close(new_obs[:-1][follows], obs[1:][follows])
    starts = np.flatnonzero(np.append(True, ~follows))
    lasts = np.append(starts[1:], steps.rows) - 1

    keys = zip(repeat(policy_id), *(_values_at(column, starts) for column in ids))
    first_obs, last_new_obs = _samples_at(obs, starts), _samples_at(new_obs, lasts)
    last_steps: Iterable[Any] = repeat(None)
    # Only the old API stack writes an agent's last steps again, and its batches have all three columns.
    unroll_id = None if eps_id is None or agent_index is None else evidence.scalar_column(leaves, "unroll_id")
    if unroll_id is not None:
        last_steps = zip(_values_at(unroll_id, lasts), _values_at(t, lasts), last_new_obs, strict=True)
    ends = starts.tolist(), lasts.tolist(), ended[lasts].tolist(), evidence.began_before(leaves, starts).tolist()
    return list(map(SourceFragment, keys, *ends, _values_at(t, starts), first_obs, last_new_obs, last_steps))


def _values_at(column: Array | None, rows: Array) -> list[Any]:
    return [None] * len(rows) if column is None else column[rows].tolist()


def _samples_at(samples: Array | None, rows: Array) -> list[Any]:
    return [None] * len(rows) if samples is None else [sample.tobytes() for sample in samples[rows]]
