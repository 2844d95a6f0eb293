"""A recording worker's samples are those that RLlib's own collectors build for any other output."""

import gc
import weakref

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.evaluation.collectors.agent_collector import AgentCollector
from ray.rllib.examples.envs.classes.multi_agent import MultiAgentCartPole
from ray.rllib.offline import NoopOutput
from ray.rllib.policy.view_requirement import ViewRequirement

import rlrecord
from tests.support.algorithms import built
from tests.support.recordings import tiny
from tests.support.same import assert_same

pytestmark = pytest.mark.usefixtures("ray_cluster")

BOX = spaces.Box(-1, 1, (2,), np.float32)
NESTED = spaces.Dict({"move": BOX, "tool": spaces.Tuple((spaces.Discrete(3), spaces.Discrete(2)))})


class Counting(gym.Env):
    """Episodes of 1 to 7 steps, whose rewards are ints, floats or NumPy's by turns."""

    def __init__(self, config):
        self.observation_space, self.action_space = BOX, config.get("actions", spaces.Discrete(3))
        self.episodes = 0

    def reset(self, *, seed=None, options=None):
        self.episodes, self.t = self.episodes + 1, 0
        return np.zeros(2, np.float32), {}

    def step(self, action):
        self.t += 1
        reward = (int, float, np.float32)[self.episodes % 3](self.t)
        return np.full(2, self.t / 8, np.float32), reward, self.t > self.episodes % 7, False, {}


class DoublesRewards(RLlibCallback):
    def on_postprocess_trajectory(self, *, postprocessed_batch, **_):
        postprocessed_batch["rewards"] *= 2


class LooksFurtherBack(RLlibCallback):
    def on_create_policy(self, *, policy, **_):
        views = policy.view_requirements
        views["prev_rewards"] = ViewRequirement("rewards", shift="-3:-1", used_for_compute_actions=False)


CASES = {
    "discrete": lambda: tiny("old", Counting, envs=2),
    "box": lambda: tiny("old", Counting, actions=BOX),
    "flattened": lambda: tiny("old", Counting, actions=NESTED),
    "nested": lambda: tiny("old", Counting, actions=NESTED).experimental(_disable_action_flattening=True),
    "recurrent": lambda: tiny(
        "old", Counting, model={"use_lstm": True, "lstm_cell_size": 2, "max_seq_len": 3, "lstm_use_prev_reward": True}
    ),
    "changed in place": lambda: tiny("old", Counting).callbacks(DoublesRewards),
    "several steps": lambda: tiny("old", Counting).callbacks(LooksFurtherBack),
    "agents": lambda: tiny("old", MultiAgentCartPole, num_agents=2).multi_agent(
        policies={"p0", "p1"}, policy_mapping_fn=lambda agent, *_, **__: f"p{agent}"
    ),
}


def samples(config):
    """Each sample's columns in their order, by policy."""
    found = []
    with built(config.debugging(seed=0)) as algorithm:
        for number in range(4):
            torch.manual_seed(number)
            batches = algorithm.env_runner.sample().as_multi_agent().policy_batches
            found.append({key: (rows.count, list(dict.items(rows))) for key, rows in batches.items()})
    return found


@pytest.mark.parametrize("case", CASES)
def test_samples_are_rllibs_own(tmp_path, monkeypatch, case):
    monkeypatch.setattr(AgentCollector, "_next_unroll_id", 0)
    expected = samples(CASES[case]().offline_data(output=lambda _: NoopOutput(), output_write_episodes=False))
    monkeypatch.setattr(AgentCollector, "_next_unroll_id", 0)
    assert_same(samples(rlrecord.record(CASES[case](), tmp_path)), expected)
    assert {"prev_actions", "prev_rewards", "action_prob"} <= rlrecord.open(tmp_path).to_numpy().keys()


def test_rllib_is_spared_the_columns_of_an_output_and_collectors_are_freed_at_once(tmp_path, monkeypatch):
    asked, collectors, build = set(), [], AgentCollector.build_for_training

    def spy(self, views):
        asked.update(views)
        collectors.append(weakref.ref(self))
        return build(self, views)

    monkeypatch.setattr(AgentCollector, "build_for_training", spy)
    with built(rlrecord.record(tiny("old", Counting, steps=100), tmp_path)) as algo:
        gc.disable()
        try:
            algo.env_runner.sample()
            assert len(collectors) > 10
            assert sum(collector() is not None for collector in collectors) <= 2
        finally:
            gc.enable()
    assert "obs" in asked
    assert not asked & {"prev_actions", "prev_rewards", "action_prob"}
