"""Which trajectories make one episode, and a key for each episode that outlasts the growth of its run."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from rlrecord.common.arrays import Array, changes, object_array
from rlrecord.dataset.dataset_ids import folder_of
from rlrecord.dataset.trajectories.index import Trajectories
from rlrecord.dataset.trajectories.joint import agent_of
from rlrecord.dataset.trajectories.stitching import episode_codes


class EpisodeKeys(NamedTuple):
    """For each trajectory, its episode's key as a uint64, and whether one of the agents used its `eps_id` again."""

    key: Array
    is_reused: Array


def episode_keys(index: Trajectories) -> EpisodeKeys:
    """A key is a hash of the episode's dataset, run, phase and id, and of when its first row was written.

    None of those depends on other episodes, or on which file has the rows. Episodes that agree in all of them are
    counted in the scan's order.
    """
    if not len(index):
        return EpisodeKeys(np.empty(0, np.uint64), np.empty(0, bool))
    began = np.minimum.reduceat(index.fragments.written_at[index.order], index.offsets[:-1])
    places = [repr((actor.dataset_id, actor.run_id, actor.phase)) for actor in index.actors]
    place = pd.util.hash_array(object_array(places))[index.actor]
    episode, is_reused = _episodes(index, place, began)
    began = _least(episode, began)
    ids = index.eps_id.cast(pa.string()).fill_null("").to_numpy(zero_copy_only=False)
    likeness = _hashed(place, pd.util.hash_array(ids, categorize=False), began)
    first_row = _least(episode, index.first_row)
    order = np.lexsort((first_row, likeness))
    rank = np.empty(len(index), np.int64)
    rank[order] = _counted(changes(first_row[order]), changes(likeness[order]))
    return EpisodeKeys(_hashed(likeness, rank), is_reused)


def _episodes(index: Trajectories, place: Array, began: Array) -> tuple[Array, Array]:
    """A number for each trajectory's episode, and `EpisodeKeys.is_reused`."""
    fragments, alone = index.fragments, -1 - np.arange(len(index))
    writer, eps_id = fragments.writer[index.first], episode_codes(fragments)[index.first]
    runner = np.where(fragments.stays_with_writer[index.first], writer, -1)
    group = _numbered(place, _folders(index), runner, np.where(eps_id < 0, alone, eps_id))
    # An agent keeps its seat when it changes its policy.
    seats = [repr(actor.policy_id if agent_of(actor) is None else [agent_of(actor)]) for actor in index.actors]
    seat = pd.factorize(object_array(seats))[0][index.actor]
    is_reused = np.isin(group, group[_uses(index, group, seat, began) > 0])
    if not is_reused.any():
        return group, is_reused
    # Writers that each count their episodes from 0 share no episode.
    group = _numbered(group, np.where(is_reused, writer, -1))
    use = _uses(index, group, seat, began)
    episode = _numbered(group, use)
    # An agent's nth trajectory goes with the others' nth, unless the next episode had begun: it may have sat one out.
    starts = np.empty(episode.max() + 1, np.int64)
    starts[episode] = _least(episode, began)
    has_next = np.isin(episode + 1, episode[use > 0])
    next_start = starts[np.minimum(episode + 1, episode.max())]
    is_doubtful = has_next & (began >= next_start) & (began > starts[episode])
    return _numbered(episode, np.where(is_doubtful, alone, 0)), is_reused


def _uses(index: Trajectories, group: Array, seat: Array, began: Array) -> Array:
    """For each trajectory, how often its seat had been taken before under the same id."""
    order = np.lexsort((index.first_row, index.first_t, began, seat, group))
    earlier, later = order[:-1], order[1:]
    stop = index.first_t + index.length + index.missing
    goes_on = ~index.ended[earlier] & (index.first_t[later] >= stop[earlier])
    goes_on &= index.actor[later] != index.actor[earlier]
    uses = np.empty(len(index), np.int64)
    uses[order] = _counted(np.append(True, ~goes_on), changes(group[order], seat[order]))
    return uses


def _folders(index: Trajectories) -> Array:
    """A number for each trajectory's dataset, as far as only its folder tells."""
    sources = {id(chunk.source): chunk.source for chunk in index.chunks}
    folders = {key: folder_of(source).path for key, source in sources.items()}
    # The journals of one dataset at a URL are in another folder than its files.
    if not all(source.location.is_local for source in sources.values()):
        sealed = {folders[key] for key, source in sources.items() if not source.is_journal}
        folders = folders if len(sealed) > 1 else dict.fromkeys(folders, "")
    of_chunks = pd.factorize(object_array([folders[id(chunk.source)] for chunk in index.chunks]))[0]
    return np.asarray(of_chunks[index.fragments.chunk[index.first]])


def _counted(is_new: Array, restarts: Array) -> Array:
    """A count from 0 that goes up at each `is_new`, and starts again at each of `restarts`."""
    count = np.cumsum(is_new | restarts)
    return np.asarray(count - np.maximum.accumulate(np.where(restarts, count, 0)))


def _numbered(*labels: Array) -> Array:
    """The same number for elements with the same labels, rising as those do."""
    order = np.lexsort(labels[::-1])
    numbers = np.empty(len(order), np.int64)
    numbers[order] = np.cumsum(changes(*(label[order] for label in labels))) - 1
    return numbers


def _least(group: Array, values: Array) -> Array:
    """For each element, the least value in its group."""
    least = np.full(group.max() + 1, np.iinfo(np.int64).max)
    np.minimum.at(least, group, values)
    return np.asarray(least[group])


def _hashed(*columns: Any) -> Array:
    return np.asarray(pd.util.hash_pandas_object(pd.DataFrame(dict(enumerate(columns))), index=False))
