"""`env_actions` where a module or a connector chooses what the env gets, judged by the envs' own logs."""

import numpy as np
import pytest
import torch
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule
from ray.rllib.connectors.connector import ActionConnector, ConnectorContext
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

import rlrecord
from tests.support.algorithms import built
from tests.support.logging_envs import Crowd, Turns, Walk, key_of, read_log
from tests.support.recordings import tiny
from tests.support.sampling import policies, recorded, shared

pytestmark = pytest.mark.usefixtures("ray_cluster")


class Choosing(DefaultPPOTorchRLModule):
    """Gives the env an action that follows from its step, when it explores."""

    def _forward_exploration(self, batch, **kwargs):
        step = (batch["obs"][:, 1] * 64).long()
        chosen = torch.stack([step, step + 1], 1).float() if self.action_space.shape else step % 3
        return super()._forward_exploration(batch, **kwargs) | {"actions_for_env": chosen}


def choosing(env, log, normalize=False, **options):
    config, spec = tiny("new", env, log, **options).environment(normalize_actions=normalize), RLModuleSpec(Choosing)
    if env is Walk:
        return config.rl_module(rl_module_spec=spec)
    return shared(config).rl_module(rl_module_spec=MultiRLModuleSpec(rl_module_specs={"shared": spec}))


def assert_given_actions(data, log):
    logged = read_log(log)
    for rows in (data, *data.episodes()):
        expected = [logged[key_of(obs)]["actions"] for obs in rows.env_observations()]
        np.testing.assert_allclose(rows.env_actions(), expected, atol=1e-5)
    assert len(data) > 20


@pytest.mark.parametrize("env", [Walk, Turns, Crowd])
def test_a_modules_actions_for_env(tmp_path, env):
    data = recorded(choosing(env, tmp_path / "log", envs=2, continuous=True), tmp_path / "run")
    assert_given_actions(data, tmp_path / "log")
    assert not np.array_equal(data.env_actions(), data.to_numpy("actions")["actions"])
    with pytest.raises(rlrecord.QueryError, match="given other actions"):
        data.action_probs(env_units=True)


def test_the_phase_that_returns_none_has_the_column_too(tmp_path):
    data = recorded(choosing(Walk, tmp_path / "log").env_runners(explore=False), tmp_path / "run")
    assert_given_actions(data, tmp_path / "log")
    assert np.array_equal(data.to_numpy("actions_for_env")["actions_for_env"], data.to_numpy("actions")["actions"])


def test_rllibs_normalising_overrules_the_module(tmp_path):
    data = recorded(choosing(Walk, tmp_path / "log", normalize=True, continuous=True), tmp_path / "run")
    assert_given_actions(data, tmp_path / "log")
    assert "actions_for_env" not in data.columns


class Shifting(ConnectorV2):
    def __init__(self, column):
        super().__init__()
        self.column = column

    def __call__(self, *, batch, **_):
        batch[self.column] = {key: [action + 1 for action in rows] for key, rows in batch["actions"].items()}
        return batch


@pytest.mark.parametrize("column", ["actions", "actions_for_env"])
def test_a_module_to_env_connector(tmp_path, column):
    config = tiny("new", Walk, tmp_path / "log", continuous=True).environment(normalize_actions=False)
    data = recorded(config.env_runners(module_to_env_connector=lambda *_: Shifting(column)), tmp_path / "run")
    assert_given_actions(data, tmp_path / "log")
    assert ("actions_for_env" in data.columns) == (column == "actions_for_env")


def test_random_actions_are_in_the_envs_units(tmp_path):
    def sample_in_turns(runner):
        for is_random in (False, True, False):
            runner.sample(num_timesteps=9, force_reset=True, random_actions=is_random)

    with pytest.warns(rlrecord.RLRecordWarning, match="'actions_for_env'.* differ from those of its earlier"):
        data = recorded(tiny("new", Walk, tmp_path / "log", continuous=True), tmp_path / "run", 0, sample_in_turns)
    assert_given_actions(data, tmp_path / "log")


class OldShifting(ActionConnector):
    def transform(self, ac_data):
        action, *others = ac_data.output
        ac_data.output = ((action + 1) % 3, *others)
        return ac_data


@pytest.mark.parametrize("env", [Walk, Turns])
def test_an_action_connector_of_the_old_stack(tmp_path, env):
    def add(worker):
        (policy,) = worker.policy_map.values()
        policy.action_connectors.prepend(OldShifting(ConnectorContext.from_policy(policy)))

    config = tiny("old", env, tmp_path / "log", envs=2)
    data = recorded(config if env is Walk else shared(config), tmp_path / "run", prepare=add)
    assert_given_actions(data, tmp_path / "log")
    assert np.array_equal(data.env_actions(), (data.to_numpy("actions")["actions"] + 1) % 3)
    assert policies(tmp_path / "run")[0]["transforms"]["actions_for_env"] is True


@pytest.mark.slow
def test_a_learner_cannot_tell_what_the_env_got(tmp_path):
    with built(rlrecord.record(choosing(Walk, None), tmp_path, source="learner")) as algorithm:
        algorithm.train()
    with pytest.raises(rlrecord.QueryError, match="chose the env's actions"):
        rlrecord.open(tmp_path).env_actions()
