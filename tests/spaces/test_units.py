"""Action units are judged against RLlib's own functions, in `rlrecord.spaces` and in both of its users."""

import numpy as np
import pytest
import tree
from gymnasium import spaces
from ray.rllib.utils.spaces import space_utils
from ray.rllib.utils.spaces.space_utils import clip_action, normalize_action, unsquash_action

import rlrecord
from rlrecord.spaces import units
from rlrecord.spaces.documents import space_to_json
from rlrecord.spaces.flattening import OLD_STACK_ACTIONS, flatten
from rlrecord.spaces.forms import Converter, ValueForm
from rlrecord.spaces.structure import is_continuous, leaves, map_leaves, value_at
from tests.spaces.random_spaces import ROWS, SEEDS, as_columns, assert_same, policy_actions, random_space, sample


def by_rllib(function, columns, space):
    """RLlib's function of each row."""
    struct = space_utils.get_base_struct_from_space(space)
    count = len(tree.flatten(columns)[0])
    return as_columns([function(tree.map_structure(lambda rows, i=i: rows[i], columns), struct) for i in range(count)])


def space_and_actions(seed):
    space, rng = random_space(seed), np.random.default_rng(seed)
    return space, as_columns([policy_actions(space, rng) for _ in range(ROWS)])


def env_actions(path, actions, space, api_stack="new", **transforms):
    with rlrecord.Writer(path) as writer:
        policy = {"action_space": space_to_json(space), "transforms": transforms}
        writer.describe(run={"api_stack": api_stack}, policies={"p": policy})
        writer.write({"actions": actions}, policy_id="p")
    return rlrecord.open(path).env_actions()


def replayed_in_env_units(actions, space, flattening=None):
    return Converter(ValueForm(None, space, None, flattening, True), ValueForm(None, space)).actions(actions)


@pytest.mark.parametrize("seed", SEEDS)
def test_queries_and_replay_give_what_rllib_gave_the_env(tmp_path, seed):
    space, actions = space_and_actions(seed)
    if np.__version__ < "2" and any(is_continuous(leaf) and not leaf.shape for _, leaf in leaves(space)):
        pytest.skip("NumPy 1 makes a float64 of a lone float32, so RLlib rounds a Box without dimensions differently.")
    expected, flat = by_rllib(unsquash_action, actions, space), flatten(actions, space, OLD_STACK_ACTIONS)
    assert_same(map_leaves(units.to_env_units, actions, space), expected)
    assert_same(replayed_in_env_units(actions, space), expected)
    assert_same(replayed_in_env_units(flat, space, OLD_STACK_ACTIONS), expected)
    assert_same(env_actions(tmp_path / "nested", actions, space, normalized_actions=True), expected)
    assert_same(env_actions(tmp_path / "flat", flat, space, normalized_actions=True), expected)


@pytest.mark.parametrize("seed", SEEDS)
def test_normalising_is_undone_by_rllib_and_is_rllibs_wherever_that_is_finite(seed):
    space = random_space(seed)
    actions = as_columns([sample(space) for _ in range(ROWS)])
    ours = map_leaves(units.to_normalized, actions, space)
    with np.errstate(all="ignore"):
        theirs, undone = by_rllib(normalize_action, actions, space), by_rllib(unsquash_action, ours, space)
    for path, leaf in leaves(space):
        np.testing.assert_allclose(value_at(undone, path), value_at(actions, path), atol=1e-4)
        if units.is_scaled(leaf) and is_continuous(leaf):
            is_finite = np.isfinite(value_at(theirs, path))
            np.testing.assert_allclose(value_at(ours, path)[is_finite], value_at(theirs, path)[is_finite], atol=1e-5)


@pytest.mark.parametrize("seed", SEEDS)
def test_clipping(seed):
    space, actions = space_and_actions(seed)
    assert_same(map_leaves(units.clip_to_bounds, actions, space), by_rllib(clip_action, actions, space))
    unsquashed = by_rllib(unsquash_action, actions, space)
    for clip, expected in [
        (units.clip_as_unsquashed, unsquashed),
        (units.clip_normalized_to_bounds, by_rllib(clip_action, unsquashed, space)),
    ]:
        clipped = map_leaves(clip, actions, space)
        for path, leaf in leaves(space):
            rows = value_at(clipped, path)
            np.testing.assert_allclose(units.to_env_units(rows, leaf), value_at(expected, path), atol=1e-4)
            assert not (units.is_scaled(leaf) and is_continuous(leaf)) or np.abs(rows).max() <= 1


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_box_as_wide_as_float32_overflows_as_it_did_for_the_env(tmp_path):
    """RLlib computes `high - low` in float32, where it is infinite. So the env gets `high` for the action 0, not 0.

    The rewards and observations that were recorded followed from that action, so it is the one to give.
    """
    most = np.finfo(np.float32).max
    space, actions = spaces.Box(-most, most, (1,)), np.float32([[-2], [-1], [-0.5], [0], [1]])
    expected = np.float32([[-most], [np.nan], [most], [most], [most]])
    assert_same(by_rllib(unsquash_action, actions, space), expected)
    assert_same(env_actions(tmp_path, actions, space, normalized_actions=True), expected)
    assert_same(replayed_in_env_units(actions, space), expected)
    # The other way, RLlib's `normalize_action` gives NaN, which no learner could use.
    assert units.to_normalized(np.float32([[0]]), space).tolist() == [[0]]


@pytest.mark.parametrize(("api_stack", "expected"), [("old", [[0, 3]]), ("new", [[-2, 3]])])
def test_only_the_old_stack_clips_as_well_as_normalises(tmp_path, api_stack, expected):
    """It has a connector for each. That shows in a half-bounded Box, which normalising leaves alone."""
    space, both = spaces.Box(0, np.inf, (2,)), {"normalized_actions": True, "clipped_actions": True}
    assert env_actions(tmp_path, np.float32([[-2, 3]]), space, api_stack, **both).tolist() == expected


def test_masked_rows_stay_masked_and_no_others_become_so():
    rows = np.ma.masked_array(np.float32([[0], [0], [np.inf]]), [[False], [True], [False]])
    assert units.to_env_units(rows, spaces.Box(0, 10, (1,))).tolist() == [[5], [None], [10]]


def test_a_leaf_that_cannot_be_rebuilt_passes_through_beside_the_others(tmp_path):
    space = spaces.Dict(say=spaces.Text(5), steer=spaces.Box(0, 10, (1,)))
    actions = env_actions(tmp_path, {"say": ["hi"], "steer": np.float32([[0]])}, space, normalized_actions=True)
    assert {key: rows.tolist() for key, rows in actions.items()} == {"say": ["hi"], "steer": [[5]]}


@pytest.mark.xfail(strict=True, reason="RLlib scales only float32 and float64, and rlrecord any float.")
def test_a_box_of_float16():
    space, actions = spaces.Box(0, 10, (1,), np.float16), np.float16([[0.5]])
    assert_same(units.to_env_units(actions, space), by_rllib(unsquash_action, actions, space))
