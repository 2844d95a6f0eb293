"""Cutting a policy's rows into fragments. RLlib puts those of many episodes and agents end to end in one batch.

A source may lack any column, or hold anything under its name, so each look at the leaves allows for that.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any

import numpy as np

from rlrecord.common.arrays import Array
from rlrecord.format.batch import Id
from rlrecord.interchange.rllib_files.columns.gather import FileSeries
from rlrecord.interchange.rllib_files.parsing.records import PolicyRows, SourceLeaves

_ID_COLUMNS = ("eps_id", "agent_index", "agent_id")
_SAMPLED_VALUES = 32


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
    ended, t = end_flags(leaves, steps.rows), _source_t_column(leaves)
    ids = eps_id, agent_index, _ = [scalar_column(leaves, name) for name in _ID_COLUMNS]
    obs, new_obs = _sample_observations(leaves) if t is None else (None, None)

    # N-step learning flags the last n steps, so `eps_id` and `t` together overrule a flag.
    follows = ~ended[:-1] if t is None or eps_id is None else np.ones(steps.rows - 1, bool)
    for column in ids:
        if column is not None:
            follows &= column[1:] == column[:-1]
    if t is not None:
        follows &= t[1:] == t[:-1] + 1
    if obs is not None and new_obs is not None:
        follows[follows] = _are_close(new_obs[:-1][follows], obs[1:][follows])
    starts = np.flatnonzero(np.append(True, ~follows))
    lasts = np.append(starts[1:], steps.rows) - 1

    keys = zip(repeat(policy_id), *(_values_at(column, starts) for column in ids))
    first_obs, last_new_obs = _samples_at(obs, starts), _samples_at(new_obs, lasts)
    last_steps: Iterable[Any] = repeat(None)
    # Only the old API stack writes an agent's last steps again, and its batches have all three columns.
    unroll_id = None if eps_id is None or agent_index is None else scalar_column(leaves, "unroll_id")
    if unroll_id is not None:
        last_steps = zip(_values_at(unroll_id, lasts), _values_at(t, lasts), last_new_obs, strict=True)
    ends = starts.tolist(), lasts.tolist(), ended[lasts].tolist(), _began_before(leaves, starts).tolist()
    return list(map(SourceFragment, keys, *ends, _values_at(t, starts), first_obs, last_new_obs, last_steps))


def _values_at(column: Array | None, rows: Array) -> list[Any]:
    return [None] * len(rows) if column is None else column[rows].tolist()


def _samples_at(samples: Array | None, rows: Array) -> list[Any]:
    return [None] * len(rows) if samples is None else [sample.tobytes() for sample in samples[rows]]


def scalar_column(leaves: SourceLeaves, name: str) -> Array | None:
    """The column, if it has one number or id in each row."""
    array: Array | None = leaves.get((name,))
    if array is None or array.size != len(array):
        return None
    if array.dtype == object and not set(map(type, array)) <= {str, int, type(None)}:
        return None
    return array.reshape(-1)


def _source_t_column(leaves: SourceLeaves) -> Array | None:
    """The source's `t`, if it holds ints."""
    t = scalar_column(leaves, "t")
    return t if t is not None and t.dtype.kind in "iu" else None


def end_flags(leaves: SourceLeaves, rows: int) -> Array:
    """Which rows are terminated or truncated."""
    ended = np.zeros(rows, bool)
    for name in ("terminateds", "truncateds"):
        if (flags := scalar_column(leaves, name)) is not None:
            ended = ended | flags.astype(bool)
    return ended


def _sample_observations(leaves: SourceLeaves) -> tuple[Array, Array] | tuple[None, None]:
    """A few numbers of each row's `obs` and `new_obs`, enough to tell that two observations differ."""
    obs, new_obs = _sample(leaves, "obs"), _sample(leaves, "new_obs")
    return (obs, new_obs) if obs is not None and new_obs is not None and obs.shape == new_obs.shape else (None, None)


def _sample(leaves: SourceLeaves, name: str) -> Array | None:
    samples = []
    for path, array in leaves.items():
        if path[0] == name and array.dtype.kind in "biuf" and array.size:
            flat = array.reshape(len(array), -1)
            stride = -(-flat.shape[1] // _SAMPLED_VALUES)
            samples.append(flat[:, ::stride].astype(np.float64))
    return np.hstack(samples)[:, :_SAMPLED_VALUES] if samples else None


def _are_close(a: Array, b: Array) -> Array:
    """Which rows of two samples agree.

    pandas rounds to ten decimals what it writes as JSON, but leaves a packed column exact.
    """
    same: Array = (a == b).all(axis=-1)
    if not same.all():
        same[~same] = np.isclose(a[~same], b[~same], rtol=1e-6, atol=1e-9, equal_nan=True).all(axis=-1)
    return same


def may_be_same(a: bytes | None, b: bytes | None) -> bool:
    """`_are_close` for the bytes of one row of each sample. A row that is unknown contradicts nothing."""
    if a is None or b is None or a == b:
        return True
    return len(a) == len(b) and bool(_are_close(np.frombuffer(a)[None], np.frombuffer(b)[None])[0])


def _began_before(leaves: SourceLeaves, starts: Array) -> Array:
    """Whether each of these rows shows that a step came before it.

    At an episode's start, RLlib's previous reward and action are zero, or in some versions the step's own.
    """
    shown = np.zeros(len(starts), bool)
    for name in ("rewards", "actions"):
        current, previous = leaves.get((name,)), leaves.get((f"prev_{name}",))
        if current is None or previous is None or current.shape != previous.shape:
            continue
        if current.dtype != object and previous.dtype != object:
            current, previous = (array[starts].reshape(len(starts), -1) for array in (current, previous))
            shown |= (previous != 0).any(axis=1) & (previous != current).any(axis=1)
    return shown


def skips_turns(leaves: SourceLeaves) -> bool:
    """Whether `t` jumps between rows of one agent, while the other columns show that no step is missing.

    The rows of one `unroll_id` were sampled in one go, so RLlib left out no step between them.
    """
    t = _source_t_column(leaves)
    eps_id, agent, unroll_id = (scalar_column(leaves, name) for name in ("eps_id", "agent_index", "unroll_id"))
    if t is None or eps_id is None or agent is None:
        return False
    jumps = np.flatnonzero((t[1:] > t[:-1] + 1) & (eps_id[1:] == eps_id[:-1]) & (agent[1:] == agent[:-1]))
    if unroll_id is not None:
        jumps = jumps[unroll_id[jumps] == unroll_id[jumps + 1]]
    if not len(jumps):
        return False
    obs, new_obs = _sample_observations(leaves)
    if obs is None or new_obs is None:
        return unroll_id is not None
    return bool(_are_close(new_obs[jumps], obs[jumps + 1]).all())
