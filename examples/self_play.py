"""Record self-play in the game of Nim, find the win rate against each opponent, and clone only the winners.

    python -m tools.local_ray examples/self_play.py [FOLDER]

The recording is kept in FOLDER if one is given, which should be new.
"""

import os
import sys
import tempfile

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Despite its name, this keeps Ray on loopback on Linux too.
os.environ.setdefault("OMP_NUM_THREADS", "1")  # These networks are too small to gain from threads.

import logging
import zlib

import numpy as np
import ray
import torch
from gymnasium.spaces import Box, Discrete
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.env.multi_agent_env import MultiAgentEnv

import rlrecord

HEAPS = np.eye(12, dtype=np.float32)
LEAGUE = ["main", "main_v1", "main_v2"]
MODEL = {"fcnet_hiddens": [32]}


class Nim(MultiAgentEnv):
    """Two players take 1 to 3 stones in turn, and the last stone wins. The best move leaves a multiple of 4."""

    def __init__(self, config=None):
        super().__init__()
        self.agents = self.possible_agents = ["first", "second"]
        self.observation_spaces = dict.fromkeys(self.agents, Box(0, 1, (len(HEAPS),)))
        self.action_spaces = dict.fromkeys(self.agents, Discrete(3))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.stones = self.np_random.integers(5, len(HEAPS))
        return {"first": HEAPS[self.stones]}, {}

    def step(self, actions):
        ((mover, action),) = actions.items()
        other = "second" if mover == "first" else "first"
        self.stones = max(0, self.stones - 1 - action)
        if self.stones:
            return {other: HEAPS[self.stones]}, {}, {"__all__": False}, {}, {}
        obs, infos = dict.fromkeys(self.agents, HEAPS[0]), {mover: {"won": True}, other: {"won": False}}
        return obs, {mover: 1.0, other: -1.0}, {"__all__": True}, {}, infos


def seat(agent, episode, **_):
    """`main` takes either seat, against either of its earlier versions."""
    draw = zlib.crc32(episode.id_.encode())
    return "main" if (agent == "first") == draw % 2 else LEAGUE[1 + draw // 2 % 2]


def record(folder):
    """Train `main`. `main_v1` stays untrained, and `main_v2` becomes a copy of it halfway."""
    config = (
        PPOConfig()
        .environment(Nim)
        .env_runners(num_env_runners=0)
        .multi_agent(policies=set(LEAGUE), policy_mapping_fn=seat, policies_to_train=["main"])
        .rl_module(model_config=MODEL)
        .training(train_batch_size_per_learner=1000, minibatch_size=250, num_epochs=4, lr=0.01)
        .debugging(seed=0, log_level="ERROR")
    )
    ppo = rlrecord.record(config, folder).build_algo()
    for iteration in range(6):
        ppo.train()
        if iteration == 2:
            snapshot = {"main_v2": ppo.get_module("main").get_state()}
            ppo.learner_group.set_weights(snapshot)
            ppo.env_runner.module.set_state(snapshot)
    ppo.stop()
    return rlrecord.open(folder)


def win_rates(data):
    """A row for each iteration, and a column for each opponent."""
    games = data.filter(complete=True).summary()
    ours, theirs = games[games.policy_id == "main"], games[games.policy_id != "main"]
    games = ours.merge(theirs[["run", "eps_id", "policy_id"]].rename(columns={"policy_id": "opponent"}))
    return games.pivot_table("final_info.won", index="iteration", columns="opponent", observed=True)


def clone_winners(data):
    winners = data.filter(final_info={"won": True})
    config = BCConfig().rl_module(model_config=MODEL).training(train_batch_size_per_learner=500, lr=0.01)
    bc = rlrecord.replay(config.debugging(seed=0), winners, policies={"student": LEAGUE}).build_algo()
    for _ in range(100):
        bc.train()
    student = bc.get_module("student")
    bc.stop()
    return student


if __name__ == "__main__":
    logging.getLogger("ray.rllib").setLevel(logging.ERROR)  # RLlib gives notices before it applies `log_level`.
    ray.init(address="local", include_dashboard=False, _node_ip_address="127.0.0.1", logging_level=logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        data = record(sys.argv[1] if len(sys.argv) > 1 else scratch)
        print(f"How often main won:\n{win_rates(data).round(2)}")
        outputs = clone_winners(data).forward_inference({"obs": torch.from_numpy(HEAPS)})
    for stones, action in enumerate(outputs["action_dist_inputs"].argmax(1).tolist()):
        if stones % 4:  # From the other heaps, every move loses against the best play.
            print(f"Of {stones} stones the student takes {min(stones, 1 + action)}")
    ray.shutdown()
