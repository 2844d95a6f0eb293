"""`evaluate` with RLlib's algorithms and modules. The policy that logged a recording must give it weights of 1."""

import copy
import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.connectors.env_to_module import FlattenObservations, MeanStdFilter, PrevActionsPrevRewards
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.env.multi_agent_env import MultiAgentEnv
from ray.rllib.examples.rl_modules.classes.action_masking_rlm import ActionMaskingTorchRLModule
from ray.rllib.examples.rl_modules.classes.lstm_containing_rlm import LSTMContainingRLModule

import rlrecord
from rlrecord import ConfigError, RLRecordWarning, ray_compat
from rlrecord.rllib.evaluating import distributions
from tests.support.algorithms import built
from tests.support.scripted import quick_connectors  # noqa: F401

pytestmark = pytest.mark.usefixtures("ray_cluster")
slow = pytest.mark.slow

EPISODES, LENGTH = 12, 5
VECTOR = spaces.Box(-99, 99, (3,), np.float32)
MASKED = spaces.Dict(action_mask=spaces.Box(0, 1, (3,), np.float32), observations=VECTOR)
BOX = spaces.Box(np.float32([10, -3]), np.float32([20, -2]))
NESTED = spaces.Dict({"gear": spaces.Discrete(2), "steer": BOX})


class Wander(gym.Env):
    """Random observations of the config's space `obs`, and random rewards, whatever is done in its space `actions`."""

    def __init__(self, config=None):
        config = config or {}
        self.observation_space = copy.deepcopy(config.get("obs", VECTOR))
        self.action_space = config.get("actions", spaces.Discrete(3))
        self.observation_space.seed(0)
        self.rng = np.random.default_rng(0)

    def observe(self):
        obs = self.observation_space.sample()
        if self.observation_space == MASKED:
            obs["action_mask"] = np.float32(np.arange(3) != self.rng.integers(3))
        return obs

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        return self.observe(), self.rng.normal(), self.t == LENGTH, False, {}


class Pair(MultiAgentEnv):
    """Two `Wander`s side by side, one with discrete actions and one with continuous ones."""

    def __init__(self, config=None):
        super().__init__()
        self.envs_by_agent = {"ann": Wander(), "bob": Wander({"actions": BOX, "obs": spaces.Box(3, 9, (3,))})}
        self.agents = self.possible_agents = list(self.envs_by_agent)
        self.observation_spaces = {agent: env.observation_space for agent, env in self.envs_by_agent.items()}
        self.action_spaces = {agent: env.action_space for agent, env in self.envs_by_agent.items()}

    def reset(self, *, seed=None, options=None):
        return {agent: env.reset()[0] for agent, env in self.envs_by_agent.items()}, {}

    def step(self, actions):
        steps = {agent: self.envs_by_agent[agent].step(action) for agent, action in actions.items()}
        obs, rewards, ends = ({agent: step[place] for agent, step in steps.items()} for place in range(3))
        return obs, rewards, ends | {"__all__": all(ends.values())}, {"__all__": False}, {}


def new(config=None, inbound=None, env=Wander, model=None, **env_config):
    config = (config or PPOConfig()).environment(env, env_config=env_config).debugging(seed=0)
    config.env_runners(num_env_runners=0, batch_mode="complete_episodes")
    if inbound is not None:
        config.env_runners(env_to_module_connector=lambda *_: inbound())
    if env is Pair:
        config.multi_agent(policies={"a", "b"}, policy_mapping_fn=lambda agent, *_, **__: agent[0])
    return config.rl_module(model_config={"fcnet_hiddens": [8], **(model or {})})


def old(config=None, model=None, env=Wander, **env_config):
    config = (config or PPOConfig()).environment(env, env_config=env_config).debugging(seed=0)
    config.api_stack(enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False)
    config.env_runners(num_env_runners=0, batch_mode="complete_episodes", rollout_fragment_length=EPISODES * LENGTH)
    if env is Pair:
        config.multi_agent(policies={"a", "b"}, policy_mapping_fn=lambda agent, *_, **__: agent[0])
    return config.training(train_batch_size=240, model={"fcnet_hiddens": [8], **(model or {})})


def networks(algorithm):
    runner = algorithm.env_runner
    if not algorithm.config.enable_rl_module_and_learner:
        return [policy.model for policy in runner.policy_map.values()]
    return list(runner.module.values()) if algorithm.config.is_multi_agent else [runner.module]


def sample(algorithm, **options):
    if algorithm.config.enable_rl_module_and_learner:
        return algorithm.env_runner.sample(num_episodes=EPISODES, **options)
    return algorithm.env_runner.sample()


def played(algorithm, path, **options):
    """A recording of a few episodes. The weights are shaken first, since a new policy hardly heeds its input."""
    with torch.no_grad():
        for weights in (weights for network in networks(algorithm) for weights in network.parameters()):
            weights += 0.2 * torch.randn_like(weights)
    sample(algorithm, **options)
    return rlrecord.open(path)


def assert_logged_by(policy, data, **options):
    report = rlrecord.evaluate(policy, data, 0.9, **options)
    assert (report.episodes, report.left_out) == (EPISODES, 0)
    assert (report.mean_weight.low, report.mean_weight.high) == pytest.approx((1, 1), abs=1e-3)
    assert report.effective_episodes == pytest.approx(EPISODES, abs=1e-4)
    mean_return = data.summary(gamma=0.9)["discounted_return"].sum() / EPISODES
    assert report.estimates == pytest.approx(dict.fromkeys(("is", "wis", "pdis"), mean_return), abs=2e-3)
    return report


def with_earlier_steps():
    return [PrevActionsPrevRewards(n_prev_actions=2, n_prev_rewards=1), FlattenObservations()]


def with_module(config, module_class, **model):
    return config.rl_module(rl_module_spec=RLModuleSpec(module_class, model_config=model))


LSTM = {"use_lstm": True, "lstm_cell_size": 4, "max_seq_len": 2}
PREVIOUS = {"lstm_use_prev_action": True, "lstm_use_prev_reward": True}
ATTENTION = {"use_attention": True, "attention_memory_inference": 2, "attention_memory_training": 2, "max_seq_len": 3}
MIXED = spaces.Dict({"a": spaces.Discrete(3), "b": VECTOR})
CONFIGS = {
    "discrete": new,
    "bounds": lambda: new(actions=BOX),
    "recurrent": lambda: new(model=LSTM),
    "old, bounds": lambda: old(actions=BOX),
    "old, recurrent": lambda: old(model=LSTM | PREVIOUS, actions=BOX),
}
MORE_CONFIGS = {
    "env units": lambda: new(actions=BOX).environment(normalize_actions=False, clip_actions=True),
    "nested": lambda: new(inbound=FlattenObservations, obs=MIXED, actions=NESTED),
    "several choices": lambda: new(actions=spaces.MultiDiscrete([2, 3])),
    "earlier steps": lambda: new(inbound=with_earlier_steps),
    "own recurrent module": lambda: with_module(new(), LSTMContainingRLModule, lstm_cell_size=4, max_seq_len=2),
    "masks": lambda: with_module(new(obs=MASKED), ActionMaskingTorchRLModule, fcnet_hiddens=[8]),
    "SAC": lambda: new(SACConfig(), actions=BOX, obs=spaces.Box(-1, 1, (3,))),
    "agents": lambda: new(env=Pair),
    "old, discrete": old,
    "old, nested": lambda: old(obs=MIXED, actions=NESTED),
    "old, attention": lambda: old(model=ATTENTION, obs=spaces.Box(-1, 1, (3,))),
    "old, soft": lambda: old().env_runners(exploration_config={"type": "SoftQ", "temperature": 3.0}),
    "old, agents": lambda: old(env=Pair),
}


@pytest.mark.parametrize("name", [*CONFIGS, *(pytest.param(name, marks=slow) for name in MORE_CONFIGS)])
def test_the_policy_that_logged_gives_weights_of_one(name, tmp_path, monkeypatch):
    monkeypatch.setattr(distributions, "BLOCK_STEPS", 3)  # So that a state is carried from one block to the next.
    with built(rlrecord.record((CONFIGS | MORE_CONFIGS)[name](), tmp_path)) as algorithm:
        data = played(algorithm, tmp_path)
        assert_logged_by(algorithm, data)
        if name in ("discrete", "bounds", "recurrent", "nested", "masks"):
            assert_logged_by(algorithm.get_module(), data, policy_units="normalized")
        if name == "bounds":
            with pytest.warns(RLRecordWarning, match="taken to act in normalised units"):
                assert_logged_by(algorithm.get_module(), data)
        if name == "env units":
            with pytest.raises(ConfigError, match="policy_units='normalized'"):
                rlrecord.evaluate(algorithm.get_module(), data)
            assert_logged_by(algorithm.get_module(), data, policy_units="env")


def state_of(algorithm):
    runner = algorithm.env_runner
    modes = [layer.training for network in networks(algorithm) for layer in network.modules()]
    if algorithm.config.enable_rl_module_and_learner:
        state = ray_compat.env_to_module_pipeline(runner).get_state()
    else:
        state = runner.filters["default_policy"].running_stats.to_state(), algorithm.get_policy().global_timestep
    return pickle.dumps((state, modes, torch.get_rng_state().numpy(), np.random.get_state()))


@pytest.mark.parametrize("stack", ["new", "old", pytest.param("agents", marks=slow)])
def test_a_filter_is_applied_as_it_stands_and_left_so(stack, tmp_path):
    config = {
        "new": lambda: new(inbound=MeanStdFilter),
        "old": lambda: old().env_runners(observation_filter="MeanStdFilter"),
        "agents": lambda: new(env=Pair, inbound=lambda: MeanStdFilter(multi_agent=True)),
    }[stack]()
    with built(rlrecord.record(config, tmp_path)) as algorithm:
        played(algorithm, tmp_path)
        if stack == "old":
            algorithm.get_policy().agent_connectors.in_eval()
        else:
            ray_compat.stop_updating(ray_compat.env_to_module_connectors(algorithm.env_runner)[0])
        sample(algorithm)  # The old API stack had begun an episode before the statistics were frozen.
        drifting = rlrecord.open(tmp_path).summary()["eps_id"].tolist()
        sample(algorithm)
        data = rlrecord.open(tmp_path).filter(where={"eps_id": lambda ids: ~ids.isin(drifting)})
        if stack == "old":
            algorithm.get_policy().agent_connectors.in_training()
        else:
            ray_compat.env_to_module_connectors(algorithm.env_runner)[0]._update_stats = True
        before = state_of(algorithm)
        report = assert_logged_by(algorithm, data)
        assert state_of(algorithm) == before
        if stack == "new":
            with pytest.warns(RLRecordWarning, match="had the connectors 'MeanStdFilter', but a bare module"):
                assert (
                    rlrecord.evaluate(algorithm.get_module(), data, estimators=()).log_likelihood
                    != report.log_likelihood
                )
        if stack == "agents":
            assert report.agents == ["ann", "bob"]
            assert assert_logged_by(algorithm, data.filter(agent_id="bob"), policy_id="b").agents == []
            with pytest.raises(ConfigError, match=r"named 'c' .* found only"):
                rlrecord.evaluate(algorithm, data, policy_id="c")


def test_a_function_and_the_algorithm_agree_in_the_envs_units(tmp_path):
    with built(rlrecord.record(new(actions=BOX), tmp_path)) as algorithm:
        data, module = played(algorithm, tmp_path), algorithm.get_module()

        def logp(obs, actions):
            mean, log_std = module.forward_inference({"obs": torch.tensor(obs)})["action_dist_inputs"].chunk(2, dim=1)
            centre, half = torch.tensor([15, -2.5]), torch.tensor([5, 0.5])
            in_env = torch.distributions.Normal(centre + half * mean, half * log_std.exp())
            return in_env.log_prob(torch.tensor(actions)).sum(dim=1).detach().numpy()

        expected = data.to_numpy("action_logp")["action_logp"].mean() - np.log(5 * 0.5)
        assert assert_logged_by(logp, data).log_likelihood == pytest.approx(expected, abs=1e-4)
        assert rlrecord.evaluate(algorithm, data).log_likelihood == pytest.approx(expected, abs=1e-4)
        for bad, message in (({"greedy": True}, "discrete actions for a greedy"), ({"policy_units": "env"}, "Leave")):
            with pytest.raises(ConfigError, match=message):
                rlrecord.evaluate(algorithm, data, **bad)
        with pytest.raises(ConfigError, match="policy is a PPOConfig"):
            rlrecord.evaluate(algorithm.config, data)


@slow
@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        (lambda: new().env_runners(explore=False), {}, "without exploration.*explore=False"),
        (new, {"explore": False}, "without exploration.*is 0 in 5 of the 5 steps"),
        (lambda: new(actions=BOX), {"explore": False}, "without exploration"),
        (lambda: new(DQNConfig()), {}, "Expected the column 'action_logp'"),
        (lambda: old().env_runners(exploration_config={"type": "EpsilonGreedy"}), {}, "epsilon-greedy"),
        (lambda: old().env_runners(exploration_config={"random_timesteps": 3}), {}, "is 0 in . of the 5 steps"),
    ],
)
def test_recordings_without_true_probabilities_are_refused(config, options, message, tmp_path):
    with built(rlrecord.record(config(), tmp_path)) as algorithm:
        data = played(algorithm, tmp_path, **options)
        with pytest.raises(ConfigError, match=message):
            rlrecord.evaluate(algorithm, data)
        assert rlrecord.evaluate(algorithm, data, estimators=()).episodes == EPISODES


@slow
@pytest.mark.parametrize("config", [new, old, lambda: new(DQNConfig())])
def test_a_greedy_policy_takes_the_actions_that_it_takes_without_exploration(config, tmp_path):
    with built(rlrecord.record(config().env_runners(explore=False), tmp_path / "a")) as algorithm:
        steps = played(algorithm, tmp_path / "a").to_numpy(["eps_id", "t", "obs", "actions"])
        steps["actions"][:7] = (steps["actions"][:7] + 1) % 3
        with rlrecord.Writer(tmp_path / "b") as writer:
            writer.write(steps)
        greedy = not isinstance(algorithm.config, DQNConfig)  # DQN needs no telling.
        assert rlrecord.evaluate(algorithm, tmp_path / "b", estimators=(), greedy=greedy).impossible_steps == 7


@slow
def test_a_clone_in_the_envs_units_has_the_likelihood_of_its_validation_loss(tmp_path):
    with built(rlrecord.record(new(actions=BOX), tmp_path)) as teacher:
        train, held_out = played(teacher, tmp_path).split(0.5)
    config = BCConfig().environment(normalize_actions=False).training(train_batch_size_per_learner=8)
    with built(rlrecord.replay(config, train, validation=held_out)) as clone:
        loss = clone.train()["validation"]["loss"]
        assert rlrecord.evaluate(clone, held_out, estimators=()).log_likelihood == pytest.approx(-loss, rel=1e-4)


@slow
def test_squashed_and_clipped_gaussians_differ_beyond_the_bounds(tmp_path):
    calm = {"actions": BOX, "obs": spaces.Box(-1, 1, (3,))}
    configs = [
        rlrecord.record(new(config, **calm), tmp_path / name) for name, config in (("ppo", None), ("sac", SACConfig()))
    ]
    with built(configs[0]) as ppo, built(configs[1]) as sac:
        clipped, squashed = played(ppo, tmp_path / "ppo"), played(sac, tmp_path / "sac")
        beyond = (np.abs(clipped.to_numpy("actions")["actions"]) > 1).any(axis=1).sum()
        assert np.isfinite(rlrecord.evaluate(sac, clipped, estimators=()).log_likelihood)
        with pytest.warns(RLRecordWarning) as caught:
            assert rlrecord.evaluate(sac, clipped).impossible_steps == beyond > 0
        assert any("never takes some actions" in str(warning.message) for warning in caught)
        with pytest.warns(RLRecordWarning) as caught:
            rlrecord.evaluate(ppo, squashed)
        assert any("squashed its actions" in str(warning.message) for warning in caught)


@slow
def test_evaluation_without_exploration_is_refused_by_its_footer(tmp_path):
    config = new().evaluation(evaluation_interval=1, evaluation_duration=1, evaluation_config={"explore": False})
    with built(rlrecord.record(config, tmp_path)) as algorithm:
        algorithm.evaluate()
        data = played(algorithm, tmp_path)
        with pytest.raises(ConfigError, match=r"the phase 'eval' .* explore=False"):
            rlrecord.evaluate(algorithm, data)
        assert_logged_by(algorithm, data.filter(phase="train"))


class AlwaysZero(ConnectorV2):
    def __call__(self, *, batch, **kwargs):
        self.foreach_batch_item_change_in_place(batch, "actions", lambda action, *_: 0 * action)
        return batch


@slow
def test_a_connector_that_replaces_actions_is_noticed_on_both_sides(tmp_path):
    config = new().env_runners(module_to_env_connector=lambda *_: AlwaysZero())
    with built(rlrecord.record(config, tmp_path)) as algorithm, pytest.warns(RLRecordWarning) as caught:
        rlrecord.evaluate(algorithm, played(algorithm, tmp_path))
    messages = "\n".join(str(warning.message) for warning in caught)
    assert "module-to-env connectors are not run" in messages and "is not what 'action_dist_inputs' gives" in messages


@slow
@pytest.mark.parametrize("stack", ["new", "old"])
def test_a_student_is_judged_as_its_evaluation_plays_with_its_filter_or_masks(stack, tmp_path):
    teacher = with_module(new(obs=MASKED), ActionMaskingTorchRLModule, fcnet_hiddens=[8])
    with built(rlrecord.record(teacher, tmp_path / "teacher")) as algorithm:
        played(algorithm, tmp_path / "teacher")
    if stack == "new":
        student = new(BCConfig(), lambda: [FlattenObservations(), MeanStdFilter()], obs=MASKED)
        student.training(train_batch_size_per_learner=32, lr=0.05)
    else:
        student = old(BCConfig(), obs=MASKED).training(lr=0.05)
    student.evaluation(evaluation_interval=1, evaluation_duration=EPISODES, evaluation_config={"explore": True})
    student = rlrecord.replay(student.reporting(min_time_s_per_iteration=0), tmp_path / "teacher")
    with built(rlrecord.record(student, tmp_path / "student")) as algorithm:
        algorithm.train()
        assert_logged_by(algorithm, rlrecord.open(tmp_path / "student"))


@slow
def test_an_algorithm_with_only_remote_runners_and_learners_is_judged_by_its_newest_weights(tmp_path):
    config = new(inbound=with_earlier_steps).env_runners(num_env_runners=1)
    config.training(train_batch_size_per_learner=20, minibatch_size=20, num_epochs=1, lr=0.05).learners(num_learners=1)
    config.evaluation(evaluation_interval=1, evaluation_duration=EPISODES)
    with built(rlrecord.record(config, tmp_path)) as algorithm:
        algorithm.train()
        assert_logged_by(algorithm, rlrecord.open(tmp_path).filter(phase="eval"))
