"""Finds out by experiment what a config's env-to-module connectors depend on, and fits their statistics.

A connector may be any code of the user's, so each question is answered by changing one thing and comparing outputs.
"""

import copy
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tree

from rlrecord.common.arrays import Array
from rlrecord.errors import ConfigError
from rlrecord.replaying.fitting import fitting_scenes
from rlrecord.replaying.scenes import Scene, Scenes, Stretch
from rlrecord.replaying.steps import rows_at
from rlrecord.rllib.replaying.new_stack.rerun import Rerun, stacked

#: The steps of an experiment. Connectors that look back over more than half as many are taken to forget nothing.
TRIAL_STEPS = 96
#: The steps of the past that an experiment invents.
_PAST_STEPS = 3


def stateful_places(rerun: Rerun) -> list[int]:
    """Which of the connectors have statistics, or any other state that RLlib would share between runners."""
    return [place for place, connector in enumerate(rerun.connectors) if connector.get_state()]


def with_states(rerun: Rerun, states: Mapping[int, Any]) -> Rerun:
    return replace(rerun, fitted=replace(rerun.fitted, states={**rerun.fitted.states, **states}))


def fitted(rerun: Rerun, datasets: Sequence[Scenes], weights: Sequence[float], are_apart: bool) -> Rerun:
    """The same connectors, frozen after they saw the datasets. Each sees them after those before it were frozen."""
    for place in stateful_places(rerun):
        learning = replace(rerun)
        for scene in fitting_scenes(datasets, weights, are_apart):
            learning(scene)
        rerun = with_states(rerun, {place: copy.deepcopy(learning.connectors[place].get_state())})
    return rerun


def looks_at_others(rerun: Rerun, stretches: Iterable[Stretch]) -> bool:
    """Whether an agent's input depends on the other agents."""
    if rerun.is_plain or not rerun.fitted.is_multi_agent:
        return False
    for stretch in stretches:
        others = [agent for agent in rerun.env_spaces.observation_space.spaces if agent != stretch.agent]
        crowd = [stretch, *(_invented(rerun, stretch._replace(agent=agent), stretch.rows) for agent in others)]
        try:
            # Connectors that are not frozen yet have the same statistics for both only if each starts anew.
            if not are_equal(replace(rerun)([stretch])[0].inputs, replace(rerun)(crowd)[0].inputs):
                return True
        except ConfigError:
            return True
    return False


def check_repeatable(rerun: Rerun, scene: Scene) -> None:
    """Raise if the same steps do not give the same inputs twice, and so not the same ones as in evaluation."""
    first = _inputs(rerun, scene)
    _inputs(rerun, [_with_rewards_changed(_cycled(stretch, TRIAL_STEPS)) for stretch in scene])
    if not are_equal(first, _inputs(rerun, scene)):
        raise ConfigError(
            f"Expected {rerun.subject} to give the same for the same steps, found that they do not, so training cannot "
            "see what evaluation will. A connector that keeps statistics must give them in get_state and take them "
            "in set_state. Add random noise in a wrapper of the env instead."
        )


def check_weights_unused(rerun: Rerun, scene: Scene) -> None:
    """Raise if repeatable connectors give other inputs beside a module with other weights."""
    if rerun.untrained is None:
        return
    shaken = replace(rerun, untrained=replace(rerun.untrained, is_shaken=True))
    if not are_equal(_inputs(rerun, scene), _inputs(shaken, scene)):
        raise ConfigError(
            f"Expected {rerun.subject} to give the same whatever the module's weights, found that they do not. They "
            "run once, before training changes those. Do what needs the weights in the module itself."
        )


def reads_rewards(rerun: Rerun, scene: Scene) -> bool:
    scene = [_cycled(stretch, TRIAL_STEPS // 2) for stretch in scene]
    return not are_equal(_inputs(rerun, scene), _inputs(rerun, list(map(_with_rewards_changed, scene))))


def memory_of(rerun: Rerun, scene: Scene) -> float:
    """For how many steps the inputs still show what came before the first. It is infinite if they never forget."""
    later = [_cycled(stretch, TRIAL_STEPS)._replace(t=_PAST_STEPS) for stretch in scene]
    cold, memory = _inputs(rerun, later), 0
    # A recorded past may happen to be all zeros, and an invented one may be nothing that the env could give.
    recorded = [_with_rewards_changed(_cycled(stretch, _PAST_STEPS)) for stretch in scene]
    for past in (recorded, [_invented(rerun, stretch, _PAST_STEPS) for stretch in scene]):
        try:
            warm = rows_at(_inputs(rerun, list(map(_joined, past, later))), slice(_PAST_STEPS, None))
        except ConfigError:
            if past is recorded:
                raise
            continue
        differing = (row for row in range(TRIAL_STEPS) if not are_equal(rows_at(cold, row), rows_at(warm, row)))
        memory = max(memory, 1 + max(differing, default=-1))
    return math.inf if memory > TRIAL_STEPS // 2 else memory


def are_equal(a: Any, b: Any, tolerance: float = 0.0) -> bool:
    """Whether two nested values have the same leaves, in whichever dtypes."""

    def same_leaf(x: Array, y: Array) -> bool:
        if x.shape != y.shape or not {x.dtype.kind, y.dtype.kind} <= set("biuf"):
            return np.array_equal(x, y)
        return np.allclose(x, y, tolerance, tolerance, equal_nan=True)

    of_a, of_b = ({path: np.asarray(leaf) for path, leaf in tree.flatten_with_path(value)} for value in (a, b))
    return of_a.keys() == of_b.keys() and all(same_leaf(of_a[path], of_b[path]) for path in of_a)


def _inputs(rerun: Rerun, scene: Scene) -> list[Any]:
    return [seen.inputs for seen in rerun(scene)]


def _cycled(stretch: Stretch, rows: int) -> Stretch:
    """An episode without an end that goes round and round a stretch's steps."""
    kept = {key: stretch.columns[key] for key in ("obs", "actions", "infos", "rewards") if key in stretch.columns}
    columns = rows_at({"rewards": np.zeros(stretch.rows)} | kept, np.arange(rows) % stretch.rows)
    return stretch._replace(columns=columns, t=0, offset=0)


def _with_rewards_changed(stretch: Stretch) -> Stretch:
    # Most of them change their sign too, which is all that some connectors keep.
    rewards = np.where(stretch.columns["rewards"] > 0, -0.7, 1.3) - stretch.columns["rewards"]
    return stretch._replace(columns=stretch.columns | {"rewards": rewards})


def _invented(rerun: Rerun, like: Stretch, rows: int) -> Stretch:
    """Random observations and actions of the same agent."""
    columns = _with_rewards_changed(_cycled(like, rows)).columns
    for key, space in zip(("obs", "actions"), copy.deepcopy(rerun.spaces_of(like.agent)), strict=True):
        space.seed(0)
        columns[key] = stacked([space.sample() for _ in range(rows)])
    return like._replace(columns=columns, t=0, offset=0)


def _joined(first: Stretch, second: Stretch) -> Stretch:
    return first._replace(columns=tree.map_structure(lambda *rows: np.concatenate(rows), first.columns, second.columns))
