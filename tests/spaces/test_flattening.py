"""Flattening is judged against RLlib's own, on random spaces."""

import numpy as np
import pytest
from gymnasium import spaces
from ray.rllib.connectors.env_to_module import FlattenObservations
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.models.preprocessors import get_preprocessor
from ray.rllib.utils.numpy import flatten_inputs_to_1d_tensor
from ray.rllib.utils.spaces import space_utils

from rlrecord.spaces.flattening import (
    NEW_STACK_OBSERVATIONS,
    OLD_STACK_ACTIONS,
    OLD_STACK_OBSERVATIONS,
    flat_size,
    flatten,
    is_flattened,
    unflatten,
)
from rlrecord.spaces.structure import map_leaves
from tests.spaces.random_spaces import ROWS, SEEDS, as_columns, assert_same, random_space, sample


def assert_flattens_to(flat, rows, space, how):
    columns, flat = as_columns(rows), np.array(flat, np.float32)
    assert_same(flatten(columns, space, how), flat)
    assert flat_size(space, how) == flat.shape[1]
    rounded = map_leaves(lambda values, leaf: values.astype(np.float32).astype(leaf.dtype), columns, space)
    assert_same(unflatten(flat, space, how), rounded)


@pytest.mark.parametrize("seed", SEEDS)
def test_observations_of_the_old_stack(seed):
    space = random_space(seed)
    rows = [sample(space) for _ in range(ROWS)]
    preprocessor = get_preprocessor(space)(space)
    assert_flattens_to(list(map(preprocessor.transform, rows)), rows, space, OLD_STACK_OBSERVATIONS)


@pytest.mark.parametrize("seed", SEEDS)
def test_actions_of_the_old_stack(seed):
    space = random_space(seed)
    rows = [sample(space) for _ in range(ROWS)]
    assert_flattens_to(list(map(space_utils.flatten_to_single_ndarray, rows)), rows, space, OLD_STACK_ACTIONS)


@pytest.mark.parametrize("seed", SEEDS)
def test_observations_of_the_new_stack(seed):
    space = random_space(seed, with_starts=False)
    rows = [sample(space) for _ in range(ROWS)]
    struct = space_utils.get_base_struct_from_space(space)
    assert_flattens_to(flatten_inputs_to_1d_tensor(as_columns(rows), struct), rows, space, NEW_STACK_OBSERVATIONS)

    connector, episodes = FlattenObservations(space, space), [SingleAgentEpisode(observations=[row]) for row in rows]
    assert is_flattened(connector.observation_space, space)
    connector(rl_module=None, batch={}, episodes=episodes)
    assert_flattens_to([episode.get_observations(-1) for episode in episodes], rows, space, NEW_STACK_OBSERVATIONS)


@pytest.mark.xfail(strict=True, reason="RLlib ignores `start` here, so -1 wraps around to the last place.")
def test_the_new_stacks_one_hot_of_a_discrete_that_starts_below_zero():
    space, rows = spaces.Discrete(3, start=-1), np.array([-1, 0, 1])
    assert_same(flatten(rows, space, NEW_STACK_OBSERVATIONS), flatten_inputs_to_1d_tensor(rows, space))
