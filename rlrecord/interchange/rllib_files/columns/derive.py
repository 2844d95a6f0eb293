"""What a recording implies but does not hold: each step's `t`, and the info at its other end.

`fragments` cuts a batch's rows where a trajectory breaks off, and `Deriver` finds each fragment's place in its
trajectory. RLlib's JSON holds one info for each step, so the other is taken from the neighbouring step.
"""

from collections import OrderedDict
from typing import Any

import numpy as np

from rlrecord.common.arrays import Array, ranges
from rlrecord.format.batch import Id
from rlrecord.interchange.rllib_files.columns.column_types import TypePlan
from rlrecord.interchange.rllib_files.columns.evidence import end_flags, may_be_same, scalar_column, skips_turns
from rlrecord.interchange.rllib_files.columns.fragments import SourceFragment, SourceTrajectory, cut_fragments
from rlrecord.interchange.rllib_files.columns.gather import FileSeries, Gathered
from rlrecord.interchange.rllib_files.records import PolicyRows, SourceLeaves

#: A derived `t` where the data does not tell.
UNKNOWN_T = -1

_REMEMBERED_TRAJECTORIES = 20_000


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
        #: The latest fragment under each key, oldest first.
        self._latest: OrderedDict[tuple[Any, ...], SourceFragment] = OrderedDict()
        #: For the batch before and this one: the column and row where a trajectory's last step lacks its new info.
        self._waited: dict[tuple[Any, ...], tuple[Array, int]] = {}
        self._waiting: dict[tuple[Any, ...], tuple[Array, int]] = {}

    def complete(self, gathered: Gathered) -> None:
        """Add `t` and the missing infos to a batch's leaves, where they can be derived.

        Input that was skipped before the batch may have held steps of any trajectory.
        """
        self._series, self._skipped = gathered.series, gathered.skipped
        self._waited, self._waiting = self._waiting, {}
        for policy_id, steps in gathered.policies.items():
            self._complete(policy_id, steps)

    def _complete(self, policy_id: Id, steps: PolicyRows) -> None:
        # Up to Ray 2.2, whose batches had `dones`, a row's info was the one that its step returned.
        is_early = ("dones",) in steps.leaves and ("terminateds",) not in steps.leaves
        infos_with = self._infos_with or ("new_obs" if is_early else "obs")
        leaves = steps.leaves = _without_dones(steps.leaves)
        fragments = cut_fragments(policy_id, steps)
        if self._skipped_at_end.get(policy_id, 0) != self._skipped:
            self._doubt_starts_after_skipping(policy_id, steps, fragments)
        self._follow(fragments)
        if ("infos",) in leaves and ("new_infos",) not in leaves:
            (self._add_new_infos if infos_with == "obs" else _shift_infos)(leaves, fragments)
        has_episodes = leaves.keys() & {("eps_id",), ("terminateds",), ("truncateds",)}
        if ("t",) not in leaves and has_episodes and not _may_be_shuffled(steps, fragments):
            leaves["t",], steps.has_derived_t = _count_t(steps.rows, fragments), True

    def _doubt_starts_after_skipping(self, policy_id: Id, steps: PolicyRows, fragments: list[SourceFragment]) -> None:
        """Mark the episodes up to the policy's next end as midway, since they may have begun in a skipped line."""
        ended, eps_id = end_flags(steps.leaves, steps.rows), scalar_column(steps.leaves, "eps_id")
        stop = steps.rows
        if ended.any():
            stop = int(ended.argmax()) + 1
            self._skipped_at_end[policy_id] = self._skipped
        episodes = set() if eps_id is None else set(eps_id[:stop].tolist())
        for fragment in fragments:
            fragment.is_midway |= fragment.start < stop if eps_id is None else eps_id.item(fragment.start) in episodes

    def _follow(self, fragments: list[SourceFragment]) -> None:
        """Set each fragment's `t`, `continues` and `trajectory`, from the one before it under the same key."""
        for fragment in fragments:
            previous = self._latest.pop(fragment.key, None)
            if previous and (previous.trajectory.series == self._series or _links_series(previous, fragment)):
                self._place_after(previous, fragment)
            else:
                fragment.t, fragment.trajectory = _first_t(fragment), SourceTrajectory(fragment.first_obs)
            fragment.trajectory.series, fragment.trajectory.skipped = self._series, self._skipped
            self._latest[fragment.key] = fragment
        while len(self._latest) > _REMEMBERED_TRAJECTORIES:
            self._latest.popitem(last=False)

    def _place_after(self, previous: SourceFragment, fragment: SourceFragment) -> None:
        """A fragment with the key of an earlier one continues it, repeats it, or begins anew."""
        trajectory, t = previous.trajectory, fragment.source_t
        is_unknown = previous.t == UNKNOWN_T and previous.source_t is None  # A source's own `t` may be -1.
        next_t = UNKNOWN_T if is_unknown else previous.t + previous.last - previous.start + 1
        if previous.has_ended and fragment.last_step and fragment.last_step == previous.last_step:
            # While an episode goes on, the old API stack writes a finished agent's last fragment again in each batch.
            rows = fragment.last - fragment.start + 1
            self.echoes += rows
            t = max(next_t - rows, UNKNOWN_T) if t is None else t
        elif previous.has_ended:
            t = _first_t(fragment)
        elif t is not None:
            fragment.continues = t == next_t
        elif trajectory.skipped != self._skipped and fragment.first_obs is None:
            t = UNKNOWN_T  # A skipped line may have held the steps between, and no observation can rule that out.
        elif may_be_same(previous.last_new_obs, fragment.first_obs):
            fragment.continues, t = True, next_t
        else:  # The episode is written again from its start, or else steps are missing.
            t = 0 if fragment.first_obs == trajectory.first_obs else UNKNOWN_T
        if t == 0 and not fragment.continues:
            # The new API stack, whose episodes have names and no `agent_index`, writes earlier steps again with each
            # sample unless `output_max_rows_per_file` is set.
            _, eps_id, agent_index, _ = fragment.key
            self.repeats += type(eps_id) is str and agent_index is None
            trajectory = SourceTrajectory(fragment.first_obs)
        fragment.t, fragment.trajectory = t, trajectory

    def _add_new_infos(self, leaves: SourceLeaves, fragments: list[SourceFragment]) -> None:
        """Add `new_infos` to a source whose `infos` came with `obs`, as RLlib's do from Ray 2.3 on.

        A step's new info is the next step's info. So a fragment's last step waits for the fragment that continues it,
        in this batch or the next. RLlib never wrote the info that ended an episode, which stays None.
        """
        infos = leaves["infos",]
        new_infos = leaves["new_infos",] = np.roll(infos, -1)
        for fragment in fragments:
            if fragment.t == 0:
                infos[fragment.start] = _unwrapped(infos[fragment.start])
            waiting = self._waiting.pop(fragment.key, None) or self._waited.pop(fragment.key, None)
            if fragment.continues and waiting:
                column, row = waiting
                column[row] = infos[fragment.start]
            new_infos[fragment.last] = None
            if not fragment.has_ended:
                self._waiting[fragment.key] = (new_infos, fragment.last)


def set_env_t_aside(policies: dict[Id, PolicyRows], plan: TypePlan) -> None:
    """Rename `t` to `source_t` where agents take turns, so that `Deriver` counts each agent's own steps.

    The old API stack's `t` is the env's step that brought `new_obs`, so it skips the turns of other agents. In a
    dataset that would mean missing steps.
    """
    with_t = [steps.leaves for steps in policies.values() if ("t",) in steps.leaves]
    if not plan.takes_turns:
        agent_indices = (scalar_column(leaves, "agent_index") for leaves in with_t)
        has_several_agents = any(indices is not None and indices.any() for indices in agent_indices)
        plan.takes_turns = has_several_agents and any(map(skips_turns, with_t))
    if not plan.takes_turns:
        plan.kept_t |= bool(with_t)
        return
    for leaves in with_t:
        leaves.setdefault(("source_t",), leaves.pop(("t",)))


def _first_t(fragment: SourceFragment) -> int:
    """The `t` of a fragment that follows none. A recording may begin in the middle of an episode."""
    if fragment.source_t is not None:
        return fragment.source_t
    return UNKNOWN_T if fragment.is_midway else 0


def _links_series(previous: SourceFragment, fragment: SourceFragment) -> bool:
    """Whether two fragments with one key, in different series of files, may be of one trajectory.

    Another worker or run may number its episodes alike. So without `t` or an episode's name, only the observations
    can link the two.
    """
    _, eps_id, _, _ = fragment.key
    if fragment.source_t is not None or type(eps_id) is str:
        return True
    observations = previous.last_new_obs, fragment.first_obs
    return None not in observations and may_be_same(*observations)


def _may_be_shuffled(steps: PolicyRows, fragments: list[SourceFragment]) -> bool:
    """Whether most rows seem to begin an episode. In shuffled rows, an episode's first is not its first step."""
    # An episode of one step is no sign of shuffling.
    loose = sum(not each.continues and not (each.has_ended and each.start == each.last) for each in fragments)
    return 2 * loose > steps.rows > 1 and ("source_t",) not in steps.leaves


def _count_t(rows: int, fragments: list[SourceFragment]) -> Array:
    first_t = np.array([fragment.t for fragment in fragments])
    lengths = np.diff([fragment.start for fragment in fragments], append=rows)
    return np.where(np.repeat(first_t == UNKNOWN_T, lengths), UNKNOWN_T, ranges(first_t, lengths))


def _without_dones(leaves: SourceLeaves) -> SourceLeaves:
    """`dones` becomes `terminateds`, as in `JsonReader`. Beside those it is kept only if it says more than they do."""
    if ("terminateds",) not in leaves:
        return {("terminateds",) if path == ("dones",) else path: value for path, value in leaves.items()}
    # A `SampleBatch` computes `dones` from the other two, and refuses a column of that name.
    dones = leaves.pop(("dones",), None)
    if dones is not None and not np.array_equal(dones, end_flags(leaves, len(dones))):
        leaves["source_dones",] = dones
    return leaves


def _shift_infos(leaves: SourceLeaves, fragments: list[SourceFragment]) -> None:
    """For a source whose `infos` are really the new infos: name them so, and give each step that of the one before."""
    new_infos = leaves["new_infos",] = leaves["infos",]
    infos = leaves["infos",] = np.roll(new_infos, 1)
    for fragment in fragments:
        infos[fragment.start] = fragment.trajectory.last_new_info if fragment.continues else None
        fragment.trajectory.last_new_info = None if fragment.has_ended else new_infos[fragment.last]


def _unwrapped(info: Any) -> Any:
    """A single agent's reset info, which from an env's second episode on RLlib wraps as `{env_id: {"agent0": ...}}`."""
    if type(info) is dict and len(info) == 1:
        ((env_id, agents),) = info.items()
        if str(env_id).isdigit() and type(agents) is dict and list(agents) == ["agent0"]:
            return agents["agent0"]
    return info
