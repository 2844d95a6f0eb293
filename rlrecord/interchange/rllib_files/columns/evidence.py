"""What a policy's leaves show about which steps follow each other.

A source may lack any column, or hold anything under its name, so each answer here allows for that.
"""

import numpy as np

from rlrecord.common.arrays import Array
from rlrecord.interchange.rllib_files.records import SourceLeaves

_SAMPLED_VALUES = 32


def scalar_column(leaves: SourceLeaves, name: str) -> Array | None:
    """The column, if it has one number or id in each row."""
    array: Array | None = leaves.get((name,))
    if array is None or array.size != len(array):
        return None
    if array.dtype == object and not set(map(type, array)) <= {str, int, type(None)}:
        return None
    return array.reshape(-1)


def source_t_column(leaves: SourceLeaves) -> Array | None:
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


def sample_observations(leaves: SourceLeaves) -> tuple[Array, Array] | tuple[None, None]:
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


def are_close(a: Array, b: Array) -> Array:
    """Which rows of two samples agree.

    pandas rounds to ten decimals what it writes as JSON, but leaves a packed column exact.
    """
    same: Array = (a == b).all(axis=-1)
    if not same.all():
        same[~same] = np.isclose(a[~same], b[~same], rtol=1e-6, atol=1e-9, equal_nan=True).all(axis=-1)
    return same


def may_be_same(a: bytes | None, b: bytes | None) -> bool:
    """`are_close` for the bytes of one row of each sample. A row that is unknown contradicts nothing."""
    if a is None or b is None or a == b:
        return True
    return len(a) == len(b) and bool(are_close(np.frombuffer(a)[None], np.frombuffer(b)[None])[0])


def began_before(leaves: SourceLeaves, starts: Array) -> Array:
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
    t = source_t_column(leaves)
    eps_id, agent, unroll_id = (scalar_column(leaves, name) for name in ("eps_id", "agent_index", "unroll_id"))
    if t is None or eps_id is None or agent is None:
        return False
    jumps = np.flatnonzero((t[1:] > t[:-1] + 1) & (eps_id[1:] == eps_id[:-1]) & (agent[1:] == agent[:-1]))
    if unroll_id is not None:
        jumps = jumps[unroll_id[jumps] == unroll_id[jumps + 1]]
    if not len(jumps):
        return False
    obs, new_obs = sample_observations(leaves)
    if obs is None or new_obs is None:
        return unroll_id is not None
    return bool(are_close(new_obs[jumps], obs[jumps + 1]).all())
