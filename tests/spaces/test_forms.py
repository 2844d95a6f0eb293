"""Conversions are judged against RLlib's own, which work on one value at a time."""

from collections import OrderedDict

import numpy as np
import pytest
import tree
from gymnasium import spaces
from ray.rllib.models.preprocessors import get_preprocessor
from ray.rllib.utils.numpy import flatten_inputs_to_1d_tensor
from ray.rllib.utils.spaces import space_utils

from rlrecord.spaces.flattening import (
    NEW_STACK_OBSERVATIONS,
    OLD_STACK_ACTIONS,
    OLD_STACK_OBSERVATIONS,
    flatten,
    unflatten,
)
from rlrecord.spaces.forms import Converter, ValueForm
from rlrecord.spaces.structure import leaves, map_leaves

BOX = spaces.Box(np.array([0, -4], np.float32), np.array([10, 4], np.float32))
UNSORTED = spaces.Dict(OrderedDict(z=spaces.Discrete(3), a=BOX))
SPACES = [
    spaces.Discrete(4),
    spaces.MultiDiscrete([2, 3]),
    spaces.Tuple([BOX, spaces.Discrete(2), spaces.Box(0, 255, (2, 2), np.uint8)]),
    spaces.Dict(b=spaces.Tuple([spaces.MultiDiscrete([3, 2]), BOX]), c=spaces.MultiBinary(3)),
    UNSORTED,
]


def samples(space):
    space.seed(0)
    rows = [space.sample() for _ in range(20)]
    if space is UNSORTED:
        rows = [OrderedDict((key, row[key]) for key in space.spaces) for row in rows]
    return rows, tree.map_structure(lambda *values: np.array(values), *rows)


def by_rllib(how, row, space):
    if how is OLD_STACK_OBSERVATIONS:
        return get_preprocessor(space)(space).transform(row)
    if how is OLD_STACK_ACTIONS:
        return np.reshape(space_utils.flatten_to_single_ndarray(row), -1)
    row = tree.map_structure(np.asarray, row)
    return flatten_inputs_to_1d_tensor(row, space_utils.get_base_struct_from_space(space), batch_axis=False)


@pytest.mark.parametrize("how", [OLD_STACK_OBSERVATIONS, NEW_STACK_OBSERVATIONS, OLD_STACK_ACTIONS])
@pytest.mark.parametrize("space", SPACES, ids=str)
def test_flattening_is_rllibs_and_can_be_undone(space, how):
    rows, columns = samples(space)
    flat = np.array([by_rllib(how, row, space) for row in rows], np.float32)
    np.testing.assert_array_equal(flatten(columns, space, how), flat)
    converted = unflatten(flat, space, how)
    for (_, leaf), a, b in zip(leaves(space, True), tree.flatten(converted), tree.flatten(columns), strict=True):
        assert a.dtype == leaf.dtype
        np.testing.assert_array_equal(a, b)


def test_one_stacks_flattening_becomes_the_others():
    rows, _ = samples(UNSORTED)
    old, new = (ValueForm(UNSORTED, BOX, how) for how in (OLD_STACK_OBSERVATIONS, NEW_STACK_OBSERVATIONS))
    stored = np.array([by_rllib(OLD_STACK_OBSERVATIONS, row, UNSORTED) for row in rows])
    expected = [by_rllib(NEW_STACK_OBSERVATIONS, row, UNSORTED) for row in rows]
    np.testing.assert_array_equal(Converter(old, new)({"new_obs": stored})["new_obs"], expected)


IN_ENV_UNITS, NORMALIZED = [[2.5, 4.0], [10.0, -2.0]], [[-0.5, 1.0], [1.0, -0.5]]


@pytest.mark.parametrize("wanted", [True, False])
@pytest.mark.parametrize(("stated", "assumed"), [(True, False), (False, True), (None, True), (None, False)])
def test_actions_are_normalized_once_and_the_dataset_overrules_the_config(stated, assumed, wanted):
    converter = Converter(ValueForm(BOX, BOX, None, None, stated), ValueForm(BOX, BOX, None, None, wanted), assumed)
    stored = np.array(NORMALIZED if (assumed if stated is None else stated) else IN_ENV_UNITS)
    actions = converter({"actions": stored})["actions"]
    assert actions.dtype == np.float32
    assert actions.tolist() == (NORMALIZED if wanted else IN_ENV_UNITS)


def test_flat_nested_actions_come_out_as_the_env_got_them():
    space = spaces.Dict(free=spaces.Box(-np.inf, np.inf, (1,)), gear=spaces.Discrete(3), steer=BOX)
    row = {"free": np.array([7.0], np.float32), "gear": 2, "steer": np.array([0.5, -3], np.float32)}
    converter = Converter(
        ValueForm(BOX, space, None, OLD_STACK_ACTIONS, True), ValueForm(BOX, space, None, None, False)
    )
    converted = converter.actions(space_utils.flatten_to_single_ndarray(row)[None])
    expected = space_utils.unsquash_action(row, space_utils.get_base_struct_from_space(space))
    np.testing.assert_equal(map_leaves(lambda rows, _: rows[0], converted, space), expected)


def test_a_density_follows_its_actions_units():
    """Uniform on BOX is 1/80 in the env's units, and 1/4 on [-1, 1] x [-1, 1]."""
    converter = Converter(ValueForm(BOX, BOX, None, None, False), ValueForm(BOX, BOX, None, None, True))
    converted = converter({"action_prob": np.array([1 / 80]), "action_logp": np.log([1 / 80])})
    np.testing.assert_allclose([converted["action_prob"], np.exp(converted["action_logp"])], 0.25, rtol=1e-6)
