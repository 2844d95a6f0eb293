"""Action masks in a module of the user's and on the old API stack, and connectors that ask the module."""

import numpy as np
import pytest
from gymnasium import spaces
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.algorithms.marwil import MARWILConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.examples.envs.classes.action_mask_env import ActionMaskEnv
from ray.rllib.examples.rl_modules.classes.action_masking_rlm import ActionMaskingTorchRLModule

import rlrecord
from tests.rllib.test_replay_inputs import assert_same_inputs, student
from tests.support.algorithms import built
from tests.support.scripted import Duet, Script, evaluation_inputs, quick_connectors, record_script, spy_on  # noqa: F401
from tests.support.students import next_batch, small

pytestmark = pytest.mark.usefixtures("ray_cluster")

#: The env raises at an action that its mask forbids, which is about half of them.
ENV_CONFIG = {"action_space": spaces.Discrete(24), "observation_space": spaces.Box(-1.0, 1.0, (3,))}
EVALUATED_STEPS = 40


def masked(config):
    return config.environment(ActionMaskEnv, env_config=ENV_CONFIG).env_runners(num_env_runners=0)


def with_masking_module(config):
    spec = RLModuleSpec(ActionMaskingTorchRLModule, model_config={"fcnet_hiddens": [4]})
    return config.rl_module(rl_module_spec=spec)


def evaluating(config, **options):
    config.evaluation(evaluation_interval=1, evaluation_duration=EVALUATED_STEPS, evaluation_duration_unit="timesteps")
    return masked(config).evaluation(**options).reporting(min_time_s_per_iteration=0)


def old_stack(config, **model):
    config.api_stack(enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False)
    return config.training(train_batch_size=8, model={"fcnet_hiddens": [4], **model})


@pytest.fixture(scope="module")
def path(tmp_path_factory, ray_cluster):
    folder = tmp_path_factory.mktemp("teacher")
    with built(rlrecord.record(with_masking_module(masked(PPOConfig())), folder)) as algorithm:
        algorithm.env_runner.sample(num_timesteps=40)
    return folder


@pytest.mark.parametrize("make", [BCConfig, MARWILConfig, lambda: MARWILConfig().training(beta=0.0)])
def test_rllibs_masking_module_trains_and_evaluates(path, make):
    config = evaluating(with_masking_module(small(make(), batch=40)))
    with built(rlrecord.replay(config, path)) as algorithm:
        for _ in range(2):
            result = algorithm.train()
        batch = next_batch(algorithm)
    assert result["evaluation"]["env_runners"]["num_env_steps_sampled"] >= EVALUATED_STEPS
    assert np.isfinite(result["learners"]["default_policy"]["policy_loss"])
    assert np.asarray(batch["action_mask"])[np.arange(40), batch["actions"]].all()


def assert_env_takes_every_action(algorithm):
    assert algorithm.train()["evaluation"]["num_env_steps_sampled_this_iter"] >= EVALUATED_STEPS


@pytest.mark.parametrize(
    ("make", "model", "options"),
    [
        (BCConfig, {}, {"evaluation_config": {"explore": False}}),
        (MARWILConfig, {"use_lstm": True, "lstm_cell_size": 4}, {"evaluation_config": {"explore": True}}),
        pytest.param(BCConfig, {}, {"evaluation_num_env_runners": 1}, marks=pytest.mark.slow),
    ],
)
def test_the_old_stack_obeys_masks_also_when_restored(path, tmp_path, make, model, options):
    with built(rlrecord.replay(evaluating(old_stack(make(), **model), **options), path)) as algorithm:
        assert_env_takes_every_action(algorithm)
        algorithm.save(str(tmp_path))
    restored = Algorithm.from_checkpoint(str(tmp_path))
    try:
        assert_env_takes_every_action(restored)
    finally:
        restored.stop()


def test_the_old_stack_warns_where_it_cannot_obey_masks(path):
    config = evaluating(old_stack(BCConfig())).env_runners(observation_filter="MeanStdFilter")
    with pytest.warns(rlrecord.RLRecordWarning, match="forbidden action. Use a custom_model"):
        rlrecord.replay(config, path).build_algo().stop()


class AddFacts(ConnectorV2):
    def __call__(self, *, batch, episodes, rl_module, **kwargs):
        for episode in self.single_agent_episode_iterator(episodes):
            module = rl_module if episode.module_id is None else rl_module[episode.module_id]
            facts = [module.is_stateful(), *module.observation_space.shape, *module.model_config["fcnet_hiddens"]]
            self.add_batch_item(batch, "hint", np.float32(facts), episode)
        return batch


@pytest.mark.parametrize("env", [Script, Duet])
def test_connectors_may_ask_the_module_what_its_weights_do_not_decide(tmp_path, env):
    config = rlrecord.replay(student(inbound=AddFacts, env=env), record_script(tmp_path, env))
    with built(config) as algorithm:
        learner = algorithm.offline_data.learner_handles[0]
        spy_on(learner)
        algorithm.train()
        assert_same_inputs(learner.trained, evaluation_inputs(algorithm.eval_env_runner))


class Typo(ConnectorV2):
    def __call__(self, *, batch, **kwargs):
        return len(batch, 1)


class ReadOutputs(ConnectorV2):
    def __call__(self, *, batch, episodes, **kwargs):
        episodes[0].get_extra_model_outputs("action_logp", -1)
        return batch


@pytest.mark.parametrize(
    ("inbound", "message"),
    [(Typo, r"raised TypeError.* in \S*test_replay_masks.py, line \d+\.$"), (ReadOutputs, "in the module itself")],
)
def test_a_connectors_error_gets_advice_only_where_it_applies(tmp_path, inbound, message):
    with pytest.raises(rlrecord.ConfigError, match=message):
        rlrecord.replay(student(inbound=inbound), record_script(tmp_path)).build_algo()
