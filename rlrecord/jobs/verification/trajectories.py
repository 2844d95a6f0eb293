"""Finding gaps and repeats in one dataset's trajectories."""

from collections.abc import Iterator

import numpy as np

from rlrecord.common.arrays import Array, changes
from rlrecord.dataset.scan import Scan
from rlrecord.dataset.trajectories.index import Trajectories, index_trajectories
from rlrecord.dataset.trajectories.stitching import episode_codes
from rlrecord.jobs.verification.checks import Finding

#: How many trajectories with gaps, and how many with repeats, get a finding each. The rest are counted.
_MOST_NAMED = 20
#: The columns that tell a copy of a step from another step.
_COMPARED = ("obs", "actions", "rewards")


def index_env_steps(scan: Scan) -> Trajectories:
    """The trajectories that should be whole. A learner draws the same steps again and again, and leaves others out."""
    groups = [(source, group) for source, group in scan.groups if not source.footer.origin.batches_are_draws]
    return index_trajectories(Scan(groups))


def check_trajectories(index: Trajectories) -> Iterator[Finding]:
    if not len(index):
        return
    is_copy = index.repeats & (index.first_t > 0)
    is_copy[_copies(index, index.repeats & ~is_copy)] = True
    missing, first_t = index.missing, index.first_t
    for number in np.flatnonzero(missing)[:_MOST_NAMED]:
        fragments = index.fragments.take(index.fragments_of(number))
        ends = (fragments.t + fragments.rows)[:-1]
        first_gap = ends[ends != fragments.t[1:]][0]
        yield Finding("gap", f"{_name(index, number)} lacks steps: {missing[number]}, the first at t={first_gap}.")
    for number in np.flatnonzero(is_copy)[:_MOST_NAMED]:
        yield Finding("repeat", f"{_name(index, number)} has steps twice, from t={first_t[number]}.")
    if (more := np.count_nonzero(missing) - _MOST_NAMED) > 0:
        yield Finding("gap", f"{more} more trajectories lack steps.")
    if (more := np.count_nonzero(is_copy) - _MOST_NAMED) > 0:
        yield Finding("repeat", f"{more} more trajectories have steps twice.")
    if count := np.count_nonzero(index.repeats & ~is_copy):
        yield Finding("id", f"Trajectories with the eps_id of an earlier one, but other steps: {count}.")
    if count := np.count_nonzero((first_t > 0) & ~is_copy):
        yield Finding("start", f"Trajectories that start after t=0: {count}.")


def _name(index: Trajectories, number: int) -> str:
    first = index.first[number]
    actor, eps_id = index.actors[index.fragments.actor[first]], index.fragments.eps_id[first].as_py()
    agent = "" if actor.agent_id is None else f", agent {actor.agent_id!r}"
    episode = "An episode" if eps_id is None else f"Episode {eps_id!r}"
    file = index.chunks[index.fragments.chunk[first]].source.location
    return f"{episode} (policy {actor.policy_id!r}{agent}) in {file}"


def _copies(index: Trajectories, restarts: Array) -> Array:
    """Of the trajectories that start an id anew, those that equal the one before it in the last step that both have."""
    episode = episode_codes(index.fragments)[index.first]
    order = np.lexsort((index.first, index.fragments.written_at[index.first], index.actor, episode))
    later = np.flatnonzero(restarts[order] & ~changes(episode[order], index.actor[order]))
    new, old = order[later], order[later - 1]
    position = np.minimum(index.length[new], index.length[old]) - 1
    hashes = dict(_fingerprints(index, np.append(new, old), np.tile(position, 2)))
    copies: Array = new[[hashes[pair] == hashes[len(new) + pair] for pair in range(len(new))]]
    return copies


def _fingerprints(index: Trajectories, trajectory: Array, position: Array) -> Iterator[tuple[int, int]]:
    """For each step that a trajectory and a position name, its index among them and a hash of its values."""
    chunks, rows = index.locate(trajectory, position)
    for number in np.unique(chunks):
        chunk, in_chunk = index.chunks[number], np.flatnonzero(chunks == number)
        names = sorted(name for name, column in chunk.footer.columns.items() if column.path[0] in _COMPARED)
        columns = [array.take(rows[in_chunk]).to_pylist() for array in chunk.arrow(names).values()]
        for step, *values in zip(in_chunk.tolist(), *columns, strict=True):
            yield step, hash(repr(values))
