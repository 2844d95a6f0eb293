"""Which steps connectors see while their statistics are taken: the same ones each time, and a mix's by weight."""

import heapq
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rlrecord.common.arrays import Array
from rlrecord.format.batch import Id
from rlrecord.replaying.scenes import NO_SCENE, Scene, Scenes

#: Statistics are taken from about this many steps, drawn from all over the data, and shared out among the agents.
FITTING_STEPS = 100_000
_LEAST_FITTING_STEPS = 5_000


class _Quota(NamedTuple):
    """How many `steps` one dataset gives for one agent, from the stretches with these `scenes` and `rows`.

    Attributes:
        borrower: The agent, if it was not recorded and so is shown the other steps of its module.
    """

    scenes: Array
    rows: Array
    steps: int
    borrower: Id | None


def fitting_scenes(datasets: Sequence[Scenes], weights: Sequence[float], are_apart: bool) -> Iterator[Scene]:
    """Scenes of each agent, in which each dataset has its weight's share of the steps. A small one is repeated.

    The datasets take turns, for the sake of connectors that forget what they saw first.
    """
    read = _lone_scenes if are_apart else _joint_scenes
    by_dataset = zip(datasets, _quotas(datasets, weights, are_apart), weights, strict=True)
    paced = [_paced(read(scenes, quotas), weight) for scenes, quotas, weight in by_dataset]
    return (scene for _, scene in heapq.merge(*paced, key=operator.itemgetter(0)))


def _quotas(datasets: Sequence[Scenes], weights: Sequence[float], may_borrow: bool) -> list[list[_Quota]]:
    """For each dataset, a quota for each agent that it has."""
    agents = {module_id: reader.agents for scenes in datasets for module_id, reader in scenes.readers.items()}
    most = max(FITTING_STEPS // sum(map(len, agents.values())), _LEAST_FITTING_STEPS)
    quotas: list[list[_Quota]] = [[] for _ in datasets]
    seats = [(module_id, place) for module_id in agents for place in range(len(agents[module_id]))]
    for module_id, place in seats:
        found = _stretches_of(datasets, module_id, place)
        borrower = agents[module_id][place] if may_borrow and not found else None
        found = found if borrower is None else _stretches_of(datasets, module_id, None)
        # Just enough for each dataset to be seen whole, where that is affordable.
        enough = max((rows.sum() / weights[number] for number, (_, rows) in found.items()), default=0)
        for number, (scenes, rows) in found.items():
            steps = weights[number] * min(enough, most / sum(weights[other] for other in found))
            quotas[number].append(_Quota(scenes, rows, max(1, round(steps)), borrower))
    return quotas


def _stretches_of(datasets: Sequence[Scenes], module_id: Id, place: int | None) -> dict[int, tuple[Array, Array]]:
    """By dataset, the scenes and the rows of the stretches of a module's agent number `place`, or of all its agents."""
    found = {}
    for number, scenes in enumerate(datasets):
        if (reader := scenes.readers.get(module_id)) is not None:
            is_its = (scenes.scene[module_id] != NO_SCENE) & (place is None or reader.agent == place)
            if is_its.any():
                found[number] = scenes.scene[module_id][is_its], reader.rows[is_its]
    return found


def _filled(quota: _Quota, scenes: Scenes) -> tuple[int, Array, Array]:
    """How often all of a quota's scenes are seen, and then some random ones with how many steps are wanted of each."""
    passes, rest = divmod(quota.steps, int(quota.rows.sum()))
    # All agents rank the scenes alike, so that those who share scenes choose the same ones.
    order = np.argsort(np.random.default_rng(0).random(len(scenes))[quota.scenes])
    rows = quota.rows[order]
    wanted = np.minimum(rest - (np.cumsum(rows) - rows), rows)
    return passes, quota.scenes[order][wanted > 0], wanted[wanted > 0]


def _lone_scenes(scenes: Scenes, quotas: Sequence[_Quota]) -> Iterator[Scene]:
    """Scenes of one stretch, of which an agent's last is cut to its quota."""
    for quota in quotas:
        passes, some, wanted = _filled(quota, scenes)
        readings = [scenes.read(quota.scenes) for _ in range(passes)]
        readings += [scenes.read(some[:-1]), scenes.read(some[-1:], int(wanted[-1]))] if len(some) else []
        for (stretch,) in (scene for reading in readings for scene in reading):
            yield [stretch if quota.borrower is None else stretch._replace(agent=quota.borrower)]


def _joint_scenes(scenes: Scenes, quotas: Sequence[_Quota]) -> Iterator[Scene]:
    """Whole episodes, each as often as the one of its agents needs it that needs it most."""
    times = np.zeros(len(scenes), np.int64)
    for quota in quotas:
        passes, some, _ = _filled(quota, scenes)
        np.maximum.at(times, quota.scenes, passes + np.isin(quota.scenes, some))
    for done in range(times.max(initial=0)):
        yield from scenes.read(np.flatnonzero(times > done))


def _paced(scenes: Iterator[Scene], weight: float) -> Iterator[tuple[float, Scene]]:
    """Each scene with when it is due, counted in steps of the whole mix."""
    steps = 0
    for scene in scenes:
        yield steps / weight, scene
        steps += sum(stretch.rows for stretch in scene)
