"""A dataset that does not fit is reported when the algorithm is built, with what was expected and found."""

import numpy as np
import pytest
from gymnasium import spaces
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.algorithms.cql import CQLConfig
from ray.rllib.algorithms.marwil import MARWILConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

import rlrecord
from tests.support.algorithms import built
from tests.support.students import next_batch, small
from tests.support.teacher import DictLesson, Lesson, SteeringLesson, WideLesson, play, teach, write

pytestmark = pytest.mark.usefixtures("ray_cluster")


def refusal(config, path):
    rlrecord.replay(small(config), path)
    with pytest.raises(rlrecord.ConfigError) as caught:
        config.build_algo()
    return str(caught.value)


def without(columns, key):
    return {name: value for name, value in columns.items() if name != key}


@pytest.mark.parametrize(
    ("lesson", "environment", "expected", "found"),
    [
        (Lesson, {"env": WideLesson}, "observation space Box(-1.0, 1.0, (3,)", "Box(-1.0, 1.0, (2,)"),
        (Lesson, {"env": "CartPole-v1"}, "(4,)", "Box(-1.0, 1.0, (2,)"),
        (Lesson, {"action_space": spaces.Discrete(5)}, "action space Discrete(5)", "Discrete(2)"),
        (SteeringLesson, {"action_space": spaces.Box(-1, 1, (1,))}, "Box(-1.0, 1.0, (1,)", "Box(10.0, 20.0"),
        (DictLesson, {"env": Lesson}, "Box(-1.0, 1.0, (2,)", "'which': Discrete(2)"),
    ],
)
def test_spaces_that_differ(tmp_path, lesson, environment, expected, found):
    before, _, after = refusal(BCConfig().environment(**environment), teach(tmp_path, lesson, 2)).partition(", but ")
    assert expected in before
    assert found in after


def test_one_file_of_another_env_is_enough(tmp_path):
    teach(teach(tmp_path, Lesson, 2), WideLesson, 2)
    assert "(3,)" in refusal(BCConfig(), tmp_path)


def test_a_module_with_a_space_of_its_own(tmp_path):
    config = BCConfig().environment(Lesson).rl_module(rl_module_spec=RLModuleSpec(action_space=spaces.Discrete(7)))
    assert "Discrete(7), but" in refusal(config, teach(tmp_path, Lesson, 2))


def test_steps_without_spaces_are_judged_by_their_shapes_and_actions(tmp_path):
    write(tmp_path, play(WideLesson, 5))
    assert "obs as float32[3]" in refusal(BCConfig().environment(Lesson), tmp_path)
    config = BCConfig().environment(observation_space=WideLesson.observation_space, action_space=spaces.Discrete(2))
    assert "has the action 2" in refusal(config, tmp_path)
    with pytest.raises(rlrecord.ConfigError, match=r"does not state its spaces.*config\.environment"):
        rlrecord.replay(BCConfig(), tmp_path)


def test_a_policy_that_the_dataset_lacks(tmp_path):
    for policy_id in ("red", "blue"):
        teach(tmp_path, Lesson, 2, policy_id=policy_id)
    config = BCConfig().multi_agent(policies={"red", "green"}, policy_mapping_fn=lambda agent, *_, **__: agent)
    assert f"policy 'green', but {tmp_path} has only 'blue', 'red'" in refusal(config, tmp_path)
    assert "filter(policy_id=...)" in refusal(BCConfig().environment(Lesson), tmp_path)


@pytest.mark.parametrize(
    ("make", "key"),
    [(BCConfig, "actions"), (MARWILConfig, "rewards"), (MARWILConfig, "terminateds"), (CQLConfig, "new_obs")],
)
def test_a_column_that_the_algorithm_needs(tmp_path, make, key):
    message = refusal(make(), write(tmp_path, without(play(SteeringLesson, 2), key), SteeringLesson))
    assert f"column {key!r}, which {make.__name__.removesuffix('Config')} needs" in message
    assert "'obs'" in message.partition("has only")[2]


def test_a_column_that_only_some_steps_have(tmp_path):
    with rlrecord.Writer(tmp_path) as writer:
        writer.write(play(Lesson, 3), iteration=1)
        writer.write(without(play(Lesson, 1, seed=1), "rewards"), iteration=2)
    assert "lacks it in 10 of 40 steps" in refusal(MARWILConfig().environment(Lesson), tmp_path)
    config = small(MARWILConfig(), batch=30).environment(Lesson)
    with built(rlrecord.replay(config, rlrecord.open(tmp_path).filter(iteration=1))) as algorithm:
        assert next_batch(algorithm)["value_targets"].min() == 1


def test_n_step_data_is_only_for_bc(tmp_path):
    teach(tmp_path, SteeringLesson, 2, transforms={"n_step": 3})
    for config in (CQLConfig().training(n_step=3), MARWILConfig()):
        message = refusal(config, tmp_path)
        assert message.startswith("Expected one-step transitions")
        assert "recorded with n_step=3" in message
    with built(rlrecord.replay(small(BCConfig()), tmp_path)) as algorithm:
        assert np.isfinite(algorithm.train()["learners"]["default_policy"]["total_loss"])


def test_what_cql_cannot_learn(tmp_path):
    steering = teach(tmp_path / "steering", SteeringLesson, 2)
    assert "by one step, found n_step=3" in refusal(CQLConfig().training(n_step=3), steering)
    assert "which CQL needs, found Discrete(2)" in refusal(CQLConfig(), teach(tmp_path / "discrete", Lesson, 2))


def test_files_of_which_only_some_state_their_units(tmp_path):
    teach(tmp_path, SteeringLesson, 2)
    teach(tmp_path, SteeringLesson, 2, transforms={"normalized_actions": None})
    message = refusal(BCConfig(), tmp_path)
    assert "actions in the env's units and unflattened observations with actions in unstated units" in message


def test_filtered_observations_get_a_warning(tmp_path):
    config = rlrecord.replay(BCConfig(), teach(tmp_path, Lesson, 2, transforms={"observation_filter": "MeanStdFilter"}))
    with pytest.warns(rlrecord.RLRecordWarning, match="went through 'MeanStdFilter'"), built(config):
        pass


def test_a_filter_that_leaves_nothing(tmp_path):
    data = rlrecord.open(teach(tmp_path, Lesson, 2)).filter(phase="eval")
    assert "found none" in refusal(BCConfig().environment(Lesson), data)


def test_an_input_that_was_changed_after_replay(tmp_path):
    config = rlrecord.replay(BCConfig(), teach(tmp_path, Lesson, 2)).offline_data(input_="elsewhere")
    with pytest.raises(rlrecord.ConfigError, match="found input_='elsewhere'"):
        config.build_algo()
