"""A dataset's newest episodes, as many as a replay buffer has room for, whichever API stack it is of.

An episode is here a `Scene` in which each step's `new_obs` is the next one's `obs`, and each stretch has `env_t`.
A trajectory with a gap makes several, so that no transition and no sum of rewards reaches across that.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import tree

from rlrecord.common.arrays import Array
from rlrecord.format.batch import Id
from rlrecord.replaying.scenes import NO_SCENE, Scene, Scenes, Stretch, StretchReader
from rlrecord.replaying.steps import rows_at
from rlrecord.rllib.replaying.new_stack.connected import continuous_parts

#: The columns that go into a buffer, as far as every step has them.
BUFFERED_KEYS = ("obs", "new_obs", "actions", "rewards", "terminateds", "truncateds", "infos", "new_infos", "env_t")


class Newest(NamedTuple):
    """The episodes that fit, oldest first, and whether older steps had to be left out."""

    episodes: list[Scene]
    overflows: bool


def recorded_episodes(readers: Mapping[Id, StretchReader]) -> Scenes:
    """A scene for each recorded episode, with one stretch of each of its agents."""
    seats = []
    for reader in readers.values():
        index, trajectories = reader.index, reader.index.stretches.trajectory
        actors, eps_ids = [index.actors[actor] for actor in index.actor], index.eps_id.to_pylist()
        for trajectory, agent in zip(trajectories.tolist(), reader.agent.tolist(), strict=True):
            actor = actors[trajectory]
            seats.append(((actor.run_id, actor.phase, str(eps_ids[trajectory])), reader.agents[agent]))
    numbers = np.split(np.array(_numbered(seats)), np.cumsum([*map(len, readers.values())])[:-1])
    scene = dict(zip(readers, numbers, strict=True))
    return Scenes(readers, scene, {module_id: np.zeros_like(of_module) for module_id, of_module in scene.items()})


def _numbered(seats: Iterable[tuple[Hashable, Id | None]]) -> list[int]:
    """A scene's number for each pair of an episode and an agent. An agent that is met again begins another scene."""
    uses: Counter[Hashable] = Counter()
    numbers: dict[Hashable, int] = {}
    found = []
    for episode, agent in seats:
        uses[episode, agent] += 1
        found.append(numbers.setdefault((episode, uses[episode, agent]), len(numbers)))
    return found


def with_next_observations(stretch: Stretch) -> list[Stretch]:
    """A stretch's parts in which each step leads to the next. A step that leads to an unknown state is left out."""
    columns = {"env_t": stretch.t + np.arange(stretch.rows), "truncateds": np.zeros(stretch.rows, bool)}
    columns |= stretch.columns
    if "new_obs" in columns:
        return _cut_at_flags(continuous_parts(stretch._replace(columns=columns)))
    # Nothing is bootstrapped after termination, so there any observation may stand for the last.
    columns["new_obs"] = rows_at(columns["obs"], np.minimum(np.arange(stretch.rows) + 1, stretch.rows - 1))
    known = stretch.rows if columns["terminateds"][-1] else stretch.rows - 1
    return _cut_at_flags([stretch._replace(columns=columns).part(0, known)] if known else [])


def _cut_at_flags(stretches: list[Stretch]) -> list[Stretch]:
    """A buffer's episode can end only at its last step, but relabelled data may have steps after a terminal one."""
    parts: list[Stretch] = []
    for stretch in stretches:
        ends = np.flatnonzero(np.logical_or(stretch.columns["terminateds"], stretch.columns["truncateds"])[:-1]) + 1
        parts += itertools.starmap(stretch.part, itertools.pairwise([0, *ends.tolist(), stretch.rows]))
    return parts


def newest_episodes(
    scenes: Scenes, prepare: Callable[[Scene], list[Stretch]], capacity: int, *, is_per_policy: bool
) -> Newest:
    """Read from the newest scene back until a buffer would be full. The oldest episode may lose its first steps.

    Args:
        prepare: Makes a scene's stretches into what the buffer takes, such as their `with_next_observations`.
        is_per_policy: Whether each policy has room for `capacity` steps, or else all have for that many env steps.
    """
    room: dict[Id | None, int] = dict.fromkeys(scenes.readers if is_per_policy else [None], capacity)
    kept: list[Scene] = []
    overflows = False
    for episode in _newest_first(scenes, prepare):
        fitting: Scene = []
        for share, stretches in _shares(episode, is_per_policy):
            times = env_times(stretches)
            overflows = overflows or len(times) > room[share]
            if taken := min(len(times), room[share]):
                fitting += _from_time(stretches, times[-taken])
                room[share] -= taken
        if fitting:
            kept.append(fitting)
        if overflows and not any(room.values()):
            break
    return Newest(kept[::-1], overflows)


def env_times(episode: Scene) -> Array:
    """The steps of the env at which any of an episode's agents acted, in order."""
    return np.unique(np.concatenate([stretch.columns["env_t"] for stretch in episode]))


def infos_around(stretch: Stretch) -> list[Any]:
    """The info that came with each observation, the last one included. One that was not recorded is empty."""
    before, after = (stretch.columns.get(key) for key in ("infos", "new_infos"))
    infos = [None if before is None else rows_at(before, row) for row in range(stretch.rows)]
    if before is None and after is not None:
        infos[1:] = (rows_at(after, row) for row in range(stretch.rows - 1))
    return [info or {} for info in (*infos, None if after is None else rows_at(after, -1))]


def _newest_first(scenes: Scenes, prepare: Callable[[Scene], list[Stretch]]) -> Iterator[Scene]:
    written_at, first_row = np.zeros((2, len(scenes)), np.int64)
    for module_id, reader in scenes.readers.items():
        scene = scenes.scene[module_id]
        of_stretch = reader.index.fragments.written_at[reader.index.stretches.last], reader.start
        for latest, values in zip((written_at, first_row), of_stretch, strict=True):
            np.maximum.at(latest, scene[scene != NO_SCENE], values[scene != NO_SCENE])
    rank = np.append(np.argsort(np.lexsort((-first_row, -written_at))), NO_SCENE)
    ranked = Scenes(scenes.readers, {id_: rank[scene] for id_, scene in scenes.scene.items()}, scenes.offset)
    for stretches in map(prepare, ranked.read(np.arange(len(ranked)))):
        episodes: dict[int, Scene] = {}
        for number, stretch in zip(_numbered((None, one.agent) for one in stretches), stretches, strict=True):
            episodes.setdefault(number, []).append(stretch)
        yield from reversed(episodes.values())


def _shares(episode: Scene, is_per_policy: bool) -> list[tuple[Id | None, Scene]]:
    """An episode's stretches by the room that they take up."""
    return [(stretch.module_id, [stretch]) for stretch in episode] if is_per_policy else [(None, episode)]


def _from_time(stretches: Scene, env_t: int) -> Iterator[Stretch]:
    """Copies of the steps from a moment on. A view would keep all that was read with it in memory."""
    for stretch in stretches:
        if (start := int(np.searchsorted(stretch.columns["env_t"], env_t))) < stretch.rows:
            part = stretch.part(start, stretch.rows)
            yield part._replace(columns=tree.map_structure(np.array, part.columns))
