"""On the new API stack, what a module learns to do is what the recorded env was given."""

import numpy as np
import pytest
from ray.rllib.algorithms.bc import BCConfig

import rlrecord
from tests.support.algorithms import built
from tests.support.students import next_batch, small

pytestmark = pytest.mark.usefixtures("ray_cluster")


def stored(folder):
    with rlrecord.Writer(folder) as writer:
        writer.describe(policies={"default_policy": {"transforms": {"normalized_actions": True}}})
        torques = np.full((4, 1), 1.5, np.float32)
        writer.write({"obs": np.zeros((4, 3), np.float32), "actions": -torques, "actions_for_env": torques})
    return folder


def test_a_default_module_learns_the_envs_actions_and_one_with_a_connector_the_policys(tmp_path):
    config = small(BCConfig().environment("Pendulum-v1"), batch=4).offline_data(
        input_=rlrecord.input_from(stored(tmp_path))
    )
    with built(config) as algorithm:
        assert next_batch(algorithm)["actions"].ravel().tolist() == [0.75] * 4
    config.env_runners(module_to_env_connector=lambda *_: [])
    with pytest.warns(rlrecord.RLRecordWarning, match="does not follow from 'actions'"), built(config) as algorithm:
        assert next_batch(algorithm)["actions"].ravel().tolist() == [-1.5] * 4


def test_evaluation_in_other_units_is_refused(tmp_path):
    config = BCConfig().environment("Pendulum-v1").evaluation(evaluation_config={"normalize_actions": False})
    with pytest.raises(rlrecord.ConfigError, match="normalize_actions=True; found False"):
        rlrecord.replay(config, stored(tmp_path)).build_algo()
