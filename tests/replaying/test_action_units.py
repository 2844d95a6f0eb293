"""Actions whose units nothing states, and those that a module turned into others for the env."""

import numpy as np
import pytest
from gymnasium import spaces

import rlrecord
from rlrecord.dataset.scan import Scan
from rlrecord.replaying.checks import stored_form
from rlrecord.spaces.forms import Converter

TORQUES = spaces.Box(-2, 2, (1,))
OBSERVATIONS = spaces.Box(-1, 1, (1,))


def learned(path, values, space=TORQUES, *, says=False, input_config=None, transforms=None, **columns):
    """The normalised actions that a learner is given for stored values."""
    actions = np.array(values, space.dtype)[:, None]
    with rlrecord.Writer(path) as writer:
        writer.describe(policies={"default_policy": {"transforms": transforms or {}}})
        writer.write({"obs": np.zeros((len(values), 1), np.float32), "actions": actions, **columns})
    config = {"normalize_actions": True, "actions_in_input_normalized": says, "input_config": input_config or {}}
    converter = Converter.for_config(config, stored_form(Scan.open(path), OBSERVATIONS, space), None)
    return converter.actions(actions)[:, 0].tolist()


@pytest.mark.parametrize(
    ("values", "doubt"),
    [([0.5, -1.5], "If they are normalised, the policy learns wrong"), ([0.5, -2.5], "the action -2.5 is outside Box")],
)
def test_a_guess_is_announced_once(tmp_path, values, doubt):
    with pytest.warns(rlrecord.RLRecordWarning, match=f"in the env's units.*{doubt}.*'normalized_actions'") as caught:
        assert learned(tmp_path, values) == [value / 2 for value in values]
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        ({"says": True}, 0.5),
        ({"input_config": {"normalized_actions": True}}, 0.5),
        ({"input_config": {"normalized_actions": False}}, 0.25),
        ({"transforms": {"normalized_actions": False}}, 0.25),
        ({"transforms": {"normalized_actions": True}, "input_config": {"normalized_actions": False}}, 0.5),
    ],
)
def test_stated_units_are_followed_in_silence(tmp_path, stated, expected):
    assert learned(tmp_path, [0.5], **stated) == [expected]


@pytest.mark.parametrize(
    ("space", "values", "expected"),
    [
        (spaces.Box(-1, 1, (1,)), [0.5], [0.5]),
        (spaces.Box(0, np.inf, (1,)), [0.5], [0.5]),
        (spaces.Box(0, 5, (1,), np.int64), [3], [3]),
        (spaces.Box(0, 100, (1,)), [0, 75], [-1, 0.5]),
        (spaces.Box(-2, 2, (1,), np.int64), [-1, 2], [1, 4]),
    ],
    ids=["unit box", "unbounded", "counts from 0", "far beyond 1", "below 0"],
)
def test_nothing_is_said_where_there_is_one_reading(tmp_path, space, values, expected):
    assert learned(tmp_path, values, space) == expected


@pytest.mark.parametrize(("value", "message"), [("env", "expected True or False"), (False, "Expected one answer")])
def test_a_bad_statement(tmp_path, value, message):
    with pytest.raises(rlrecord.ConfigError, match=message):
        learned(tmp_path, [0.5], says=True, input_config={"normalized_actions": value})


def test_a_learner_that_is_not_given_what_the_env_got_is_told(tmp_path):
    with pytest.warns(rlrecord.RLRecordWarning, match="gave the env 'actions_for_env'"):
        assert learned(tmp_path, [0.5], says=True, actions_for_env=np.ones((1, 1))) == [0.5]
