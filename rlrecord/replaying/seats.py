"""Which policy each agent had in a recording. In self-play that changes from episode to episode."""

import bisect
import itertools
import zlib
from collections import Counter
from collections.abc import Sequence

from rlrecord.dataset.scan import Scan
from rlrecord.dataset.trajectories.index import index_trajectories
from rlrecord.format.batch import Id
from rlrecord.replaying.portions import Portion

#: Each way that episodes gave policies to agents, with how many episodes did. The commonest is first. Checkpoints
#: keep it, so it stays plain data.
Seatings = list[tuple[dict[Id, Id], int]]
#: The seatings of a mix are counted as if it had so many episodes.
_MIXED_EPISODES = 10_000


def recorded_seatings(scan: Scan) -> Seatings:
    """How a scan's episodes were seated. Rows are read only if some agent had more than one policy."""
    seats = [(agent, policy) for policy in scan.policies for agent in scan.narrow(policies=[policy]).agents]
    if len(dict(seats)) == len(seats):
        return [(dict(seats), 1)]
    index = index_trajectories(scan)
    episodes: dict[tuple[object, ...], dict[Id, Id]] = {}
    uses_of_id: Counter[tuple[object, ...]] = Counter()
    in_order = index.fragments.written_at[index.first].argsort(kind="stable").tolist()
    names = index.episode_keys()
    for trajectory in in_order:
        actor = index.actors[index.actor[trajectory]]
        if actor.agent_id is not None:
            # An agent is in an episode once, so where it meets an id again, a new episode has that id.
            name = names[trajectory]
            uses_of_id[name, actor.agent_id] += 1
            episodes.setdefault((name, uses_of_id[name, actor.agent_id]), {})[actor.agent_id] = actor.policy_id
    counts = Counter(tuple(sorted(seating.items(), key=repr)) for seating in episodes.values())
    # An episode that a filter or the recording's end cut short lacks agents, and says less than a whole one.
    whole = [seating for seating in counts if not any(set(seating) < set(other) for other in counts)]
    return [(dict(seating), counts[seating]) for seating in sorted(whole, key=lambda seating: -counts[seating])]


def mixed_seatings(portions: Sequence[Portion]) -> Seatings:
    """The seatings of all the portions, by weight, with the config's names in place of those that are pooled."""
    seatings = []
    for portion in portions:
        # A recorded policy that trains several is seated as the first of them.
        renamed = {str(name): policy for policy, names in reversed(list(portion.pools.items())) for name in names}
        recorded = recorded_seatings(portion.scan.narrow(policies=renamed) if renamed else portion.scan)
        episodes = sum(count for _, count in recorded)
        for seating, count in recorded:
            share = count if len(portions) == 1 else max(1, round(_MIXED_EPISODES * portion.weight * count / episodes))
            seatings.append(({agent: renamed.get(str(policy), policy) for agent, policy in seating.items()}, share))
    return sorted(seatings, key=lambda seating: -seating[1]) or [({}, 1)]


def seated_policy(seatings: Seatings, agent: Id, episode_id: object) -> Id | None:
    """An agent's policy in a new episode, or None if the recording never had that agent.

    The episode's id draws one seating, as often as it was recorded, so that all its agents get the same one.
    """
    ends = list(itertools.accumulate(count for _, count in seatings))
    drawn = seatings[bisect.bisect(ends, zlib.crc32(str(episode_id).encode()) % ends[-1])]
    return next((seating[agent] for seating, _ in (drawn, *seatings) if agent in seating), None)
