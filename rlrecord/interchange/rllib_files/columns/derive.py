"""What a recording implies but does not hold: each step's `t`, and the info at its other end.

`fragments` cuts a batch's rows where a trajectory breaks off, `Deriver` finds each fragment's place in its
trajectory, and `infos` fills in the infos from that.
"""

from collections import OrderedDict
from typing import Any

import numpy as np

from rlrecord.common.arrays import Array
from rlrecord.format.batch import Id
from rlrecord.interchange.files import FileSeries
from rlrecord.interchange.rllib_files.columns.column_types import TypePlan
from rlrecord.interchange.rllib_files.columns.evidence import end_flags, may_be_same, scalar_column, skips_turns
from rlrecord.interchange.rllib_files.columns.fragments import SourceFragment, SourceTrajectory, cut_fragments
from rlrecord.interchange.rllib_files.columns.infos import NewInfoFiller, shift_infos
from rlrecord.interchange.rllib_files.parsing.records import PolicyRows, SourceLeaves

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
        self._infos_with, self._infos = infos_with, NewInfoFiller()
        self._series: FileSeries = ()
        self._skipped = 0
        #: By policy, what `_skipped` was when one of its trajectories last ended.
        self._skipped_at_end: dict[Id, int] = {}
        #: The latest fragment under each key, oldest first.
        self._latest: OrderedDict[tuple[Any, ...], SourceFragment] = OrderedDict()

    def complete(self, policies: dict[Id, PolicyRows], series: FileSeries, skipped: int) -> set[Id]:
        """Add to the leaves. Returns the policies whose `t` is derived, and so may be `UNKNOWN_T`.

        Args:
            series: The series of files that the batch is from.
            skipped: A count of what was left out before this batch, which may have held steps of any trajectory.
        """
        self._series, self._skipped = series, skipped
        self._infos.begin_batch()
        return {policy_id for policy_id, steps in policies.items() if self._complete(policy_id, steps)}

    def _complete(self, policy_id: Id, steps: PolicyRows) -> bool:
        leaves = steps.leaves
        # Up to Ray 2.2, whose batches had `dones`, a row's info was the one that its step returned.
        is_early = ("dones",) in leaves and ("terminateds",) not in leaves
        infos_with = self._infos_with or ("new_obs" if is_early else "obs")
        _rename_dones(leaves)
        fragments = cut_fragments(policy_id, steps)
        if self._skipped_at_end.get(policy_id, 0) != self._skipped:
            self._doubt_starts_after_skipping(policy_id, steps, fragments)
        self._follow(fragments)
        if ("infos",) in leaves and ("new_infos",) not in leaves:
            (self._infos.add_new_infos if infos_with == "obs" else shift_infos)(leaves, fragments)
        has_episodes = leaves.keys() & {("eps_id",), ("terminateds",), ("truncateds",)}
        if ("t",) in leaves or not has_episodes or _may_be_shuffled(steps, fragments):
            return False
        leaves["t",] = _count_t(steps.rows, fragments)
        return True

    def _doubt_starts_after_skipping(self, policy_id: Id, steps: PolicyRows, fragments: list[SourceFragment]) -> None:
        """The episodes up to the policy's next end may have begun in a line that was skipped."""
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
        next_t = UNKNOWN_T if previous.t == UNKNOWN_T else previous.t + previous.last - previous.start + 1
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
        if t == 0:
            # The new API stack, whose episodes have names and no `agent_index`, writes earlier steps again with each
            # sample unless `output_max_rows_per_file` is set.
            _, eps_id, agent_index, _ = fragment.key
            self.repeats += type(eps_id) is str and agent_index is None
            trajectory = SourceTrajectory(fragment.first_obs)
        fragment.t, fragment.trajectory = t, trajectory


def set_env_t_aside(policies: dict[Id, PolicyRows], plan: TypePlan) -> None:
    """The old API stack's `t` is the env's step that brought `new_obs`, so it skips where agents take turns.

    In a dataset that would mean missing steps. It is kept as `source_t`, and each agent's steps are counted.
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
    starts = np.array([fragment.start for fragment in fragments])
    lengths = np.diff(starts, append=rows)
    first_t = np.repeat([fragment.t for fragment in fragments], lengths)
    counted = first_t + np.arange(rows) - np.repeat(starts, lengths)
    return np.where(first_t == UNKNOWN_T, UNKNOWN_T, counted)


def _rename_dones(leaves: SourceLeaves) -> None:
    """`dones` becomes `terminateds`, as in `JsonReader`. Beside those it is kept only if it says more than they do."""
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
    if not np.array_equal(dones, end_flags(leaves, len(dones))):
        leaves["source_dones",] = dones
