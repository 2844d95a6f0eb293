"""What a recording implies but does not hold: each step's `t`, and the info at its other end."""

from collections import OrderedDict
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rlrecord.common.arrays import Array
from rlrecord.format.batch import Id
from rlrecord.interchange.files import FileSeries
from rlrecord.interchange.rllib_files.columns.column_types import TypePlan
from rlrecord.interchange.rllib_files.columns.nesting import SourcePath
from rlrecord.interchange.rllib_files.parsing.records import PolicyRows

#: A derived `t` where the data does not tell.
UNKNOWN_T = -1

_REMEMBERED = 20_000
_SAMPLED_VALUES = 32


@dataclass(slots=True)
class _TrajectoryProgress:
    """How far one has come."""

    first_obs: bytes | None
    series: FileSeries = ()
    next_t: int = UNKNOWN_T
    has_ended: bool = False
    last_new_obs: bytes | None = None
    last_new_info: Any = None
    #: Of its last step: the `unroll_id`, the source's `t` and `new_obs`.
    last_step: tuple[Any, ...] = ()
    #: As for `Deriver.complete`, at its last step.
    skipped: int = 0


class _SourceFragment(NamedTuple):
    """Adjacent rows that are consecutive steps of one trajectory."""

    key: tuple[Any, ...]
    start: int
    last: int
    t: int
    #: Whether its first row is the step after the last one that was seen.
    continues: bool
    has_ended: bool
    trajectory: _TrajectoryProgress


class Deriver:
    """Follows trajectories through batches that it is given in the order in which they were written.

    A batch's `new_infos` may be completed by the next batch, so it is final only after that one.

    Attributes:
        repeats: How many episodes of the new API stack began a second time.
        echoes: How many rows are the last steps of an agent that had finished, written again.
    """

    def __init__(self, infos_with: str | None) -> None:
        self.repeats = self.echoes = 0
        self._infos_with = infos_with
        self._series: FileSeries = ()
        self._skipped = 0
        #: By policy, what `_skipped` was when one of its trajectories last ended.
        self._skipped_at_end: dict[Id, int] = {}
        self._trajectories: OrderedDict[tuple[Any, ...], _TrajectoryProgress] = OrderedDict()
        #: For the batch before and this one: where each trajectory's last step lacks its new info.
        self._waited: dict[tuple[Any, ...], tuple[Array, int]] = {}
        self._waiting: dict[tuple[Any, ...], tuple[Array, int]] = {}

    def complete(self, policies: dict[Id, PolicyRows], series: FileSeries, skipped: int) -> set[Id]:
        """Add to the leaves. Returns the policies whose `t` is derived, and so may be `UNKNOWN_T`.

        Args:
            skipped: A count of what was left out before this batch, which may have held steps of any trajectory.
        """
        self._series, self._skipped = series, skipped
        self._waited, self._waiting = self._waiting, {}
        return {policy_id for policy_id, steps in policies.items() if self._complete(policy_id, steps)}

    def _complete(self, policy_id: Id, steps: PolicyRows) -> bool:
        leaves = steps.leaves
        # Up to Ray 2.2, whose batches had `dones`, a row's info was the one that its step returned.
        is_early = ("dones",) in leaves and ("terminateds",) not in leaves
        infos_with = self._infos_with or ("new_obs" if is_early else "obs")
        _rename_dones(leaves)
        fragments = self._follow(policy_id, steps)
        if ("infos",) in leaves and ("new_infos",) not in leaves:
            (self._add_new_infos if infos_with == "obs" else _add_infos)(leaves, fragments)
        # In shuffled rows, the first that is met of an episode is not its first step.
        loose = sum(not own.continues and not (own.has_ended and own.start == own.last) for own in fragments)
        has_episodes = leaves.keys() & {("eps_id",), ("terminateds",), ("truncateds",)}
        may_be_shuffled = 2 * loose > steps.rows > 1 and ("source_t",) not in leaves
        if ("t",) in leaves or not has_episodes or may_be_shuffled:
            return False
        starts = np.array([fragment.start for fragment in fragments])
        lengths = np.diff(starts, append=steps.rows)
        first_t = np.repeat([fragment.t for fragment in fragments], lengths)
        counted = first_t + np.arange(steps.rows) - np.repeat(starts, lengths)
        leaves["t",] = np.where(first_t == UNKNOWN_T, UNKNOWN_T, counted)
        return True

    def _follow(self, policy_id: Id, steps: PolicyRows) -> list[_SourceFragment]:
        """Cut the rows into fragments, and find where in its trajectory each one belongs."""
        leaves, rows = steps.leaves, steps.rows
        ended = _flags(leaves, "terminateds", rows) | _flags(leaves, "truncateds", rows)
        ids = [_scalars(leaves, name) for name in ("eps_id", "agent_index", "agent_id")]
        given_t = _scalars(leaves, "t")
        if given_t is not None and given_t.dtype.kind not in "iu":
            given_t = None
        obs, new_obs = (None, None) if given_t is not None else _sample_both(leaves)

        # N-step learning flags the last n steps, so `eps_id` and `t` together overrule a flag.
        follows = ~ended[:-1] if given_t is None or ids[0] is None else np.ones(rows - 1, bool)
        for column in ids:
            if column is not None:
                follows &= column[1:] == column[:-1]
        if given_t is not None:
            follows &= given_t[1:] == given_t[:-1] + 1
        if obs is not None and new_obs is not None:
            follows[follows] = _are_close(new_obs[:-1][follows], obs[1:][follows])
        starts = np.flatnonzero(np.append(True, ~follows))
        lasts = np.append(starts[1:], rows) - 1

        nothing = [None] * len(starts)
        unroll_id = None if ids[0] is None or ids[1] is None else _scalars(leaves, "unroll_id")
        each = zip(
            starts.tolist(),
            lasts.tolist(),
            ended[lasts].tolist(),
            (_began_before(leaves, starts) | self._may_follow_gap(policy_id, ended, ids[0])[starts]).tolist(),
            nothing if given_t is None else given_t[starts].tolist(),
            zip(*(nothing if column is None else column[starts].tolist() for column in ids), strict=True),
            strict=True,
        )
        fragments = []
        for start, last, has_ended, is_midway, t, own_ids in each:
            key = (policy_id, *own_ids)
            first_obs = None if obs is None else obs[start].tobytes()
            known = self._trajectories.pop(key, None)
            if known is not None and known.series != self._series and t is None and type(own_ids[0]) is not str:
                # Another worker or run may number its episodes alike, so only the observations can link the two.
                is_linked = None not in (known.last_new_obs, first_obs) and _is_same(known.last_new_obs, first_obs)
                known = known if is_linked else None
            is_open = known is not None and not known.has_ended
            last_new_obs = None if new_obs is None else new_obs[last].tobytes()
            last_t = None if t is None else t + last - start
            last_step = () if unroll_id is None else (unroll_id[last], last_t, last_new_obs)
            if known is not None and not is_open and last_step and last_step == known.last_step:
                self.echoes += last - start + 1
                continues = False
                t = t if t is not None else max(known.next_t - (last - start + 1), UNKNOWN_T)
            elif known is not None and is_open and t is None and known.skipped != self._skipped and first_obs is None:
                continues, t = False, UNKNOWN_T
            elif known is not None and is_open and t is None:
                continues = _is_same(known.last_new_obs, first_obs)
                t = known.next_t if continues else 0 if known.first_obs == first_obs else UNKNOWN_T
            else:
                continues = known is not None and is_open and known.next_t == t
                t = t if t is not None else UNKNOWN_T if is_midway else 0
            self.repeats += known is not None and t == 0 and type(own_ids[0]) is str and own_ids[1] is None
            trajectory = known if known is not None and t != 0 else _TrajectoryProgress(first_obs)
            trajectory.next_t = UNKNOWN_T if t == UNKNOWN_T else t + last - start + 1
            trajectory.has_ended, trajectory.series, trajectory.skipped = has_ended, self._series, self._skipped
            trajectory.last_new_obs, trajectory.last_step = last_new_obs, last_step
            self._trajectories[key] = trajectory
            fragments.append(_SourceFragment(key, start, last, t, continues, has_ended, trajectory))
        while len(self._trajectories) > _REMEMBERED:
            self._trajectories.popitem(last=False)
        return fragments

    def _may_follow_gap(self, policy_id: Id, ended: Array, eps_id: Array | None) -> Array:
        """The rows whose episode may have begun in a skipped line: those of the episodes up to the next end."""
        may_follow = np.zeros(len(ended), bool)
        if self._skipped_at_end.get(policy_id, 0) == self._skipped:
            return may_follow
        if ended.any():
            self._skipped_at_end[policy_id] = self._skipped
        may_follow[: ended.argmax() + 1 if ended.any() else None] = True
        if eps_id is None:
            return may_follow
        episodes = set(eps_id[may_follow].tolist())
        return np.array([own in episodes for own in eps_id.tolist()])

    def _add_new_infos(self, leaves: dict[SourcePath, Any], fragments: list[_SourceFragment]) -> None:
        infos = leaves["infos",]
        new_infos = leaves["new_infos",] = np.roll(infos, -1)
        for key, start, last, t, continues, has_ended, _ in fragments:
            if t == 0:
                infos[start] = _unwrapped(infos[start])
            waiting = self._waiting.pop(key, None) or self._waited.pop(key, None)
            if continues and waiting:
                waiting[0][waiting[1]] = infos[start]
            new_infos[last] = None
            if not has_ended:
                self._waiting[key] = (new_infos, last)


def set_env_t_aside(policies: dict[Id, PolicyRows], plan: TypePlan) -> None:
    """The old API stack's `t` is the env's step that brought `new_obs`, so it skips where agents take turns.

    In a dataset that would mean missing steps. It is kept as `source_t`, and each agent's steps are counted.
    """
    with_t = [steps.leaves for steps in policies.values() if ("t",) in steps.leaves]
    if not plan.takes_turns:
        agents = (_scalars(leaves, "agent_index") for leaves in with_t)
        has_several = any(own is not None and own.any() for own in agents)
        plan.takes_turns = has_several and any(map(_skips_turns, with_t))
    if not plan.takes_turns:
        plan.kept_t |= bool(with_t)
        return
    for leaves in with_t:
        leaves.setdefault(("source_t",), leaves.pop(("t",)))


def _skips_turns(leaves: dict[SourcePath, Any]) -> bool:
    """Whether `t` jumps between rows of one agent, and the rest of them shows that no step is missing."""
    t, eps_id, agent, unroll_id = (_scalars(leaves, name) for name in ("t", "eps_id", "agent_index", "unroll_id"))
    if t is None or t.dtype.kind not in "iu" or eps_id is None or agent is None:
        return False
    jumps = np.flatnonzero((t[1:] > t[:-1] + 1) & (eps_id[1:] == eps_id[:-1]) & (agent[1:] == agent[:-1]))
    if unroll_id is not None:
        jumps = jumps[unroll_id[jumps] == unroll_id[jumps + 1]]
    if not len(jumps):
        return False
    obs, new_obs = _sample_both(leaves)
    if obs is None or new_obs is None:
        return unroll_id is not None
    return bool(_are_close(new_obs[jumps], obs[jumps + 1]).all())


def _add_infos(leaves: dict[SourcePath, Any], fragments: list[_SourceFragment]) -> None:
    """For a source whose `infos` are really the new infos."""
    new_infos = leaves["new_infos",] = leaves["infos",]
    infos = leaves["infos",] = np.roll(new_infos, 1)
    for _, start, last, _, continues, has_ended, trajectory in fragments:
        infos[start] = trajectory.last_new_info if continues else None
        trajectory.last_new_info = None if has_ended else new_infos[last]


def _rename_dones(leaves: dict[SourcePath, Any]) -> None:
    dones = leaves.get(("dones",))
    if dones is None:
        return
    if ("terminateds",) not in leaves:
        renamed = {("terminateds",) if path == ("dones",) else path: value for path, value in leaves.items()}
        leaves.clear()
        leaves.update(renamed)
        return
    # A `SampleBatch` computes `dones` from the other two, and refuses a column of that name.
    del leaves["dones",]
    if not np.array_equal(dones, _flags(leaves, "terminateds", len(dones)) | _flags(leaves, "truncateds", len(dones))):
        leaves["source_dones",] = dones


def _scalars(leaves: dict[SourcePath, Any], name: str) -> Array | None:
    array: Array | None = leaves.get((name,))
    if array is None or array.size != len(array):
        return None
    if array.dtype == object and not set(map(type, array)) <= {str, int, type(None)}:
        return None
    return array.reshape(-1)


def _flags(leaves: dict[SourcePath, Any], name: str, rows: int) -> Array:
    array = _scalars(leaves, name)
    return np.zeros(rows, bool) if array is None else array.astype(bool)


def _sample_both(leaves: dict[SourcePath, Any]) -> tuple[Array | None, Array | None]:
    obs, new_obs = _sample(leaves, "obs"), _sample(leaves, "new_obs")
    return (obs, new_obs) if obs is not None and new_obs is not None and obs.shape == new_obs.shape else (None, None)


def _sample(leaves: dict[SourcePath, Any], name: str) -> Array | None:
    """A few numbers of each row, enough to tell that two observations differ."""
    samples = []
    for path, array in leaves.items():
        if path[0] == name and array.dtype.kind in "biuf" and array.size:
            flat = array.reshape(len(array), -1)
            samples.append(flat[:, :: -(-flat.shape[1] // _SAMPLED_VALUES)].astype(np.float64))
    return np.hstack(samples)[:, :_SAMPLED_VALUES] if samples else None


def _are_close(a: Array, b: Array) -> Array:
    """pandas rounds to ten decimals what it writes as JSON, but leaves a packed column exact."""
    same: Array = (a == b).all(axis=-1)
    if not same.all():
        same[~same] = np.isclose(a[~same], b[~same], rtol=1e-6, atol=1e-9, equal_nan=True).all(axis=-1)
    return same


def _is_same(a: bytes | None, b: bytes | None) -> bool:
    if a is None or b is None or a == b:
        return True
    return len(a) == len(b) and bool(_are_close(np.frombuffer(a)[None], np.frombuffer(b)[None])[0])


def _began_before(leaves: dict[SourcePath, Any], starts: Array) -> Array:
    """Whether these rows show that a step came before them.

    At an episode's start, the previous reward and action are zero, or in some versions the step's own.
    """
    shown = np.zeros(len(starts), bool)
    for name in ("rewards", "actions"):
        own, previous = leaves.get((name,)), leaves.get((f"prev_{name}",))
        if (
            own is not None
            and previous is not None
            and own.shape == previous.shape
            and own.dtype != object != previous.dtype
        ):
            own, previous = (array[starts].reshape(len(starts), -1) for array in (own, previous))
            shown |= (previous != 0).any(axis=1) & (previous != own).any(axis=1)
    return shown


def _unwrapped(info: Any) -> Any:
    """From an env's second episode on, RLlib holds a single agent's reset info as `{env_id: {"agent0": info}}`."""
    if type(info) is dict and len(info) == 1:
        ((env_id, agents),) = info.items()
        if str(env_id).isdigit() and type(agents) is dict and list(agents) == ["agent0"]:
            return agents["agent0"]
    return info
