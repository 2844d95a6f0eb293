"""Deciding which fragments make one trajectory.

With `eps_id` and `t`, an actor's fragments of one id are one trajectory, ordered by `t`, whoever wrote
them. Only env runners are kept apart: their seeded ids recur, and they never share an episode. If some
steps coincide, the id was used again or steps were stored twice, and each fragment goes to the trajectory
that it continues.

Without `eps_id` or `t` nothing shows that one writer continued another's work, so each writer's fragments
are taken in written order and split where a trajectory ends or `t` goes back.
"""

from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from rlrecord.common.arrays import Array, changes
from rlrecord.dataset.trajectories.fragments import NO_T, Fragments


class Stitched(NamedTuple):
    """What `stitch` decides, with an element for each fragment in each array.

    Attributes:
        trajectory: Its trajectory. Those are numbered from 0, in the order in which their last fragments were given.
        t: The `t` of its first row, which is counted from the trajectory's start where the data has none.
        repeats: Whether an earlier trajectory of its actor and `eps_id` has some of its steps.
        is_contested: Whether steps coincide under one id, and a fragment sets in where another's trajectory may wait
            for it. What it continues then depends on how far each had got when it was written.
    """

    trajectory: Array
    t: Array
    repeats: Array
    is_contested: bool


def stitch(fragments: Fragments) -> Stitched:
    """Sort the fragments so that each trajectory's are adjacent, then find where each trajectory begins."""
    count = len(fragments)
    episode = episode_codes(fragments)
    has_t = fragments.t != NO_T
    is_keyed = has_t & (episode >= 0)
    writer = np.where(is_keyed & ~fragments.stays_with_writer, -1, fragments.writer)
    order = np.lexsort((np.where(is_keyed, fragments.t, fragments.written_at), has_t, writer, fragments.actor, episode))

    has_t, is_keyed = has_t[order], is_keyed[order]
    t, rows, ended = fragments.t[order], fragments.rows[order], fragments.ended[order]
    new_key = changes(episode[order], fragments.actor[order], writer[order], has_t)
    goes_back, follows, after_end = (np.zeros(count, bool) for _ in range(3))
    goes_back[1:] = has_t[1:] & (t[1:] < t[:-1] + rows[:-1])
    follows[1:] = is_keyed[1:] & (t[1:] == t[:-1] + rows[:-1])
    after_end[1:] = ended[:-1]
    begins = new_key | goes_back | (after_end & ~follows)

    label, filled_t, repeats = np.empty(count, np.int64), np.empty(count, np.int64), np.zeros(count, bool)
    label[order] = np.cumsum(begins) - 1
    before = np.cumsum(rows, dtype=np.int64) - rows
    filled_t[order] = np.where(has_t, t, before - before[begins][label[order]])

    key = np.cumsum(new_key) - 1
    tangled = np.isin(key, key[goes_back & is_keyed & ~new_key])
    is_contested = False
    if tangled.any():
        indices, key = order[tangled], key[tangled]
        shared = key[changes(fragments.writer[indices]) & ~changes(key)]
        is_contested = bool(np.isin(key[t[tangled] != 0], shared).any())
        by_time = np.lexsort((indices, fragments.written_at[indices], key))
        indices = indices[by_time]
        untangled, repeats[indices], had_choice = _untangle(fragments.take(indices), key[by_time])
        is_contested |= had_choice
        label[indices] = count + untangled
    return Stitched(_numbered_by_last(label), filled_t, repeats, is_contested)


def episode_codes(fragments: Fragments) -> Array:
    """The same number for the same `eps_id`, and -1 for none."""
    if fragments.eps_id.null_count == len(fragments):
        return np.full(len(fragments), -1, np.int32)
    return np.asarray(pc.dictionary_encode(fragments.eps_id).indices.fill_null(-1).to_numpy())


def _untangle(fragments: Fragments, keys: Array) -> tuple[Array, Array, bool]:
    """For fragments whose steps coincide: a label for each one's trajectory, and whether it repeats steps.

    The fragments come sorted by `keys`, which stand for an actor's episode, and then in written order.
    Last comes whether any was awaited by a trajectory other than the latest of its writer.
    """
    labels, repeats = [], []
    #: For each trajectory, the `t` that would continue it, and whether its last step has a flag that ends it.
    next_t: list[int] = []
    has_ended: list[bool] = []
    #: Trajectories by the `t` that they wait for, with their writers; and the one that each writer last added to.
    waiting: dict[int, dict[int, int]] = {}
    latest: dict[int, int] = {}
    reached, had_choice = NO_T, False
    columns = (changes(keys), fragments.writer, fragments.t, fragments.rows, fragments.ended)
    for is_new_key, writer, t, rows, ended in zip(*(column.tolist() for column in columns), strict=True):
        if is_new_key:
            waiting, latest, reached = {}, {}, NO_T
        candidates = waiting.get(t, {})
        label, previous = candidates.get(writer), latest.get(writer)
        # N-step learning flags the last n steps, so the very next `t` overrules a flag. A gap does not.
        if previous is not None and next_t[previous] == t:
            label = previous
        elif candidates:
            had_choice = True
        if label is None and previous is not None and not has_ended[previous] and next_t[previous] < t:
            label = previous
        if label is None and candidates:
            label = max(candidates.values())
        repeats.append(label is None and t < reached)
        if label is None:
            label = len(next_t)
            next_t.append(t)
            has_ended.append(False)
        elif not has_ended[label]:
            waiting[next_t[label]] = {by: waiter for by, waiter in waiting[next_t[label]].items() if waiter != label}
        next_t[label], has_ended[label] = t + rows, ended
        if not ended:
            waiting.setdefault(t + rows, {})[writer] = label
        latest[writer], reached = label, max(reached, t + rows)
        labels.append(label)
    return np.array(labels, np.int64), np.array(repeats, bool), had_choice


def _numbered_by_last(label: Array) -> Array:
    """The labels renumbered from 0, in the order in which each occurs for the last time."""
    last = np.full(label.max(initial=-1) + 1, -1)
    np.maximum.at(last, label, np.arange(len(label)))
    is_last = last[label] == np.arange(len(label))
    return np.asarray((np.cumsum(is_last) - 1)[last[label]])
