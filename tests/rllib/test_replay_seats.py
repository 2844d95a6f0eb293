"""A config that takes its policies from a self-play recording seats them as the recording did."""

from collections import Counter

import numpy as np
import pytest
from gymnasium import spaces
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.env.multi_agent_env import MultiAgentEnv

import rlrecord
from rlrecord.dataset.dataset import scan_of
from rlrecord.replaying.seats import recorded_seatings, seated_policy
from tests.support.algorithms import built
from tests.support.students import small

MAIN_FIRST, MAIN_SECOND = {"x": "main", "o": "rival"}, {"x": "rival", "o": "main"}


class Duel(MultiAgentEnv):
    def __init__(self, config=None):
        super().__init__()
        self.agents = self.possible_agents = ["x", "o"]
        self.observation_spaces = dict.fromkeys(self.agents, spaces.Box(0, 1, (1,)))
        self.action_spaces = dict.fromkeys(self.agents, spaces.Discrete(2))

    def reset(self, *, seed=None, options=None):
        return dict.fromkeys(self.agents, np.zeros(1, np.float32)), {}

    def step(self, actions):
        return self.reset()[0], dict.fromkeys(self.agents, 1.0), {"__all__": True}, {"__all__": False}, {}


def write_games(folder, seatings, eps_id=None):
    with rlrecord.Writer(folder, observation_space=spaces.Box(0, 1, (1,)), action_space=spaces.Discrete(2)) as writer:
        for number, seating in enumerate(seatings):
            for agent, policy in seating.items():
                step = {"obs": np.zeros((1, 1), np.float32), "actions": [0], "terminateds": [True], "t": [0]}
                writer.write(step | {"eps_id": [eps_id or number]}, policy_id=policy, agent_id=agent)


@pytest.mark.parametrize("eps_id", [None, 7], ids=["own ids", "one id"])
def test_seatings_are_drawn_whole_and_as_often_as_they_were_recorded(tmp_path, eps_id):
    write_games(tmp_path, [MAIN_FIRST, MAIN_SECOND, MAIN_FIRST, MAIN_FIRST, {"x": "rival"}], eps_id)
    seatings = recorded_seatings(scan_of(tmp_path))
    assert seatings == [(MAIN_FIRST, 3), (MAIN_SECOND, 1)]
    drawn = Counter(tuple(seated_policy(seatings, agent, f"game {n}") for agent in "xo") for n in range(1000))
    assert drawn.keys() == {("main", "rival"), ("rival", "main")}
    assert 700 < drawn["main", "rival"] < 800
    assert seated_policy(seatings, "referee", "game 1") is None


@pytest.mark.usefixtures("ray_cluster")
def test_both_policies_play_both_seats_in_evaluation(tmp_path):
    write_games(tmp_path, [MAIN_FIRST, MAIN_SECOND] * 2)
    config = small(BCConfig().environment(Duel), batch=4).evaluation(evaluation_interval=1)
    with built(rlrecord.replay(config, tmp_path)) as algorithm:
        games = algorithm.eval_env_runner.sample(num_episodes=40)
    seated = {tuple(game.agent_episodes[agent].module_id for agent in "xo") for game in games}
    assert seated == {("main", "rival"), ("rival", "main")}


@pytest.mark.usefixtures("ray_cluster")
@pytest.mark.parametrize("env", [Duel, None])
def test_the_old_stack_takes_the_policies_too(tmp_path, env):
    write_games(tmp_path, [MAIN_FIRST, MAIN_SECOND] * 2)
    config = BCConfig().api_stack(enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False)
    config.training(train_batch_size=4, model={"fcnet_hiddens": [4]}).reporting(min_time_s_per_iteration=0)
    if env:
        config.environment(env).evaluation(evaluation_interval=9)
    with built(config.offline_data(input_=rlrecord.input_from(tmp_path))) as algorithm:
        assert algorithm.train()["info"]["learner"].keys() == {"main", "rival"}
        games = [algorithm.eval_env_runner.sample() for _ in range(40 if env else 0)]
    seats = {(policy, rows["agent_index"][0]) for game in games for policy, rows in game.policy_batches.items()}
    assert len(seats) == (4 if env else 0)
