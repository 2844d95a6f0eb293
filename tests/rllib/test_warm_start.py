"""`warm_start`, judged by the action distributions on every learner and runner."""

import numpy as np
import pytest
import torch
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.algorithms.marwil import MARWILConfig
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.connectors.env_to_module import MeanStdFilter

import rlrecord
from tests.support.algorithms import built
from tests.support.logging_envs import Turns, Walk
from tests.support.recordings import tiny

pytestmark = pytest.mark.usefixtures("ray_cluster")
OBSERVATIONS = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)


@pytest.fixture(scope="module")
def data(ray_cluster, tmp_path_factory):
    path = tmp_path_factory.mktemp("walks")
    with built(rlrecord.record(tiny("new", Walk, continuous=True), path)) as algorithm:
        algorithm.train()
    return rlrecord.open(path)


def ppo(**options):
    return tiny("new", Walk, continuous=True, **options)


def offline(data, config=None, **model):
    config = (config or BCConfig()).training(train_batch_size_per_learner=8)
    return rlrecord.replay(config.rl_module(model_config={"fcnet_hiddens": [4], **model}), data)


def outputs(module):
    return module.forward_inference({"obs": torch.from_numpy(OBSERVATIONS)})["action_dist_inputs"].detach().numpy()


def learners_module(algorithm, module_id="default_policy"):
    return algorithm.learner_group._learner.module[module_id]


@pytest.mark.parametrize("shares_layers", [False, True])
def test_a_clone_reaches_the_learner_and_the_runners_even_after_training(data, shares_layers):
    config = ppo(model={"vf_share_layers": shares_layers}).evaluation(evaluation_interval=9, evaluation_duration=1)
    with built(offline(data)) as bc, built(config) as algorithm:
        bc.train()
        algorithm.train()
        expected = outputs(bc.get_module())
        modules = [learners_module(algorithm), algorithm.env_runner.module, algorithm.eval_env_runner.module]
        # RLlib's own way raises nothing, and moves nothing.
        algorithm.learner_group.set_weights(bc.learner_group.get_weights())
        assert not np.allclose(outputs(modules[0]), expected)
        rlrecord.warm_start(algorithm, bc)
        for module in modules:
            np.testing.assert_array_equal(outputs(module), expected)


@pytest.mark.slow
def test_marwil_also_gives_its_value_function_and_its_filter(data):
    def filtering(config):
        return config.env_runners(env_to_module_connector=lambda *_: MeanStdFilter())

    with built(offline(data, filtering(MARWILConfig()))) as marwil, built(filtering(ppo())) as algorithm:
        marwil.train()
        rlrecord.warm_start(algorithm, marwil)
        batch = {"obs": torch.from_numpy(OBSERVATIONS)}
        assert torch.equal(learners_module(algorithm).compute_values(batch), marwil.get_module().compute_values(batch))
        statistics = algorithm.env_runner._env_to_module.connectors[0]._filters[None].running_stats
        assert statistics.n > len(data)  # It has also seen each last observation.
        np.testing.assert_allclose(statistics.mean, data.stats("obs")["obs"].mean, atol=0.05)
        with built(ppo()) as unfiltered, pytest.raises(rlrecord.ConfigError, match=r"\['MeanStdFilter'\], found \[\]"):
            rlrecord.warm_start(unfiltered, marwil)


@pytest.mark.slow
def test_a_recurrent_module(data):
    model = {"use_lstm": True, "lstm_cell_size": 4, "max_seq_len": 4, "vf_share_layers": False}
    with built(offline(data, MARWILConfig(), **model)) as source, built(ppo(model=model)) as algorithm:
        rlrecord.warm_start(algorithm, source)
        np.testing.assert_equal(algorithm.get_weights(), source.get_weights())


@pytest.mark.slow
def test_appos_target_network_follows(data):
    with built(offline(data)) as bc, built(ppo(config=APPOConfig().learners(num_learners=0))) as algorithm:
        rlrecord.warm_start(algorithm, bc)
        target = learners_module(algorithm).forward_target({"obs": torch.from_numpy(OBSERVATIONS)})
        np.testing.assert_array_equal(next(iter(target.values())).detach(), outputs(bc.get_module()))


@pytest.mark.slow
def test_one_policy_of_several(tmp_path):
    config = tiny("new", Turns).multi_agent(policies={"x", "y", "z"}, policy_mapping_fn=lambda agent, *_, **__: agent)
    with built(rlrecord.record(config, tmp_path)) as algorithm:
        algorithm.train()
        with built(offline(rlrecord.open(tmp_path).filter(policy_id="x"))) as bc:
            with pytest.raises(rlrecord.ConfigError, match="Name those to start"):
                rlrecord.warm_start(algorithm, bc)
            rlrecord.warm_start(algorithm, bc, policies={"y": "default_policy"})
            is_clone = [np.array_equal(outputs(algorithm.get_module(id_)), outputs(bc.get_module())) for id_ in "xyz"]
    assert is_clone == [False, True, False]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (lambda: ppo(model={"fcnet_hiddens": [5]}), r"is \[5, 3\], and there \[4, 3\]"),
        (lambda: ppo(model={"fcnet_hiddens": [4, 4]}), "other action distributions"),
        (lambda: ppo(model={"fcnet_activation": "relu"}), "other action distributions"),
        (lambda: ppo().environment(normalize_actions=False), "normalize_actions=True; found False"),
    ],
)
@pytest.mark.slow
def test_a_policy_that_would_act_differently_is_refused(data, config, message):
    with built(offline(data)) as bc, built(config()) as algorithm:
        before = outputs(learners_module(algorithm))
        with pytest.raises(rlrecord.ConfigError, match=message):
            rlrecord.warm_start(algorithm, bc)
        for module in (learners_module(algorithm), algorithm.get_module()):
            np.testing.assert_array_equal(outputs(module), before)


class Shift(ConnectorV2):
    def __init__(self, *spaces, mean, **kwargs):
        super().__init__(*spaces, **kwargs)
        self.mean = np.float32([mean] * 3)

    def __call__(self, *, batch, episodes, **kwargs):
        for episode in self.single_agent_episode_iterator(episodes):
            episode.set_observations(at_indices=-1, new_data=episode.get_observations(-1) - self.mean)
        return batch


@pytest.mark.slow
def test_connectors_of_one_class_need_the_same_numbers(data):
    def shifted(config, mean):
        return config.env_runners(env_to_module_connector=lambda *_: Shift(mean=mean))

    with built(offline(data, shifted(BCConfig(), 1))) as bc:
        with built(shifted(ppo(), 1)) as alike:
            rlrecord.warm_start(alike, bc)
        with built(shifted(ppo(), 2)) as other, pytest.raises(rlrecord.ConfigError, match="Shift differs in 'mean'"):
            rlrecord.warm_start(other, bc)


def test_wrong_arguments(data):
    with built(offline(data)) as bc, built(ppo()) as algorithm:
        with pytest.raises(rlrecord.ConfigError, match=r"warm_start\(ppo, bc\)"):
            rlrecord.warm_start(bc, algorithm)
        with pytest.raises(rlrecord.ConfigError, match="from_checkpoint"):
            rlrecord.warm_start(algorithm, "checkpoint")


@pytest.mark.slow
def test_the_old_stack_is_told_what_works_there(data):
    config = rlrecord.replay(tiny("old", Walk, config=BCConfig(), continuous=True), data)
    with built(config) as bc, built(tiny("old", Walk, continuous=True)) as algorithm:
        with pytest.raises(rlrecord.ConfigError, match=r"ppo.set_weights\(bc.get_weights\(\)\)"):
            rlrecord.warm_start(algorithm, bc)
        algorithm.set_weights(bc.get_weights())
        algorithm.env_runner_group.sync_weights()
        mine, theirs = (one.get_policy().compute_actions(OBSERVATIONS, explore=False)[0] for one in (algorithm, bc))
    np.testing.assert_array_equal(mine, theirs)
