"""Trains an algorithm for each way of using rlrecord, and saves it: `python make_checkpoints.py FOLDER`.

`test_checkpoints.py` runs this with a released rlrecord on the path, so it uses public names only.
"""

import functools
import shutil
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.env.multi_agent_env import MultiAgentEnv

import rlrecord
from rlrecord import ParquetReader

STEPS = 40
#: The episodes of 10 steps that `selected` keeps. Both observations of a step are its episode's number.
SELECTED = {3, 4, 5, 9, 10}
OBSERVATIONS = gym.spaces.Box(-99, 99, (2,))
ACTIONS = gym.spaces.Discrete(2)


def tiny(config, stack):
    is_new = stack == "new"
    config.api_stack(enable_rl_module_and_learner=is_new, enable_env_runner_and_connector_v2=is_new)
    config.env_runners(num_env_runners=0).training(train_batch_size=STEPS).reporting(min_time_s_per_iteration=0)
    if is_new:
        return config.training(train_batch_size_per_learner=STEPS).rl_module(model_config={"fcnet_hiddens": [4]})
    return config.training(model={"fcnet_hiddens": [4]})


def ppo(stack):
    return tiny(PPOConfig(), stack).environment("CartPole-v1").training(minibatch_size=STEPS, num_epochs=1)


def bc(stack, observations=OBSERVATIONS):
    return tiny(BCConfig(), stack).environment(observation_space=observations, action_space=ACTIONS)


def episode(number):
    obs = np.full((10, 2), number, np.float32)
    t = np.arange(10)
    columns = {"obs": obs, "new_obs": obs, "actions": t % 2, "rewards": np.full(10, number / 10)}
    return columns | {"terminateds": t == 9, "truncateds": t < 0, "eps_id": np.full(10, number), "t": t}


def selected(folder):
    """A dataset with filters of every kind, over a sealed file and a journal that has been sealed since."""
    with rlrecord.Writer(folder) as writer:
        for number in range(12):
            writer.write(episode(number), agent_id="a", iteration=number)
            writer.write(episode(50), agent_id="b", iteration=number)
            writer.write(episode(60), agent_id="a", iteration=number, phase="eval")
            writer.write(episode(70), agent_id="a", iteration=number, policy_id="other")
            if number == 6:
                writer.flush()
        data = rlrecord.open(folder)
        writer.write(episode(80), agent_id="a", iteration=9)
    data = data.filter(policy_id="default_policy", agent_id="a", phase="train", iteration=range(11))
    data = data.filter(min_return=2.5).filter(where={"eps_id": lambda ids: ~ids.isin([6, 7, 8])})
    shutil.rmtree(folder / "policy=other")  # Files without a wanted row are not needed.
    return data


def written(folder, policies=("default_policy",), nest=lambda obs: obs):
    with rlrecord.Writer(folder) as writer:
        for number in SELECTED:
            for policy_id in policies:
                columns = episode(number)
                columns |= {name: nest(columns[name]) for name in ("obs", "new_obs")}
                writer.write(columns, policy_id=policy_id, agent_id=policy_id)
    return str(folder)


def in_an_env(folder):
    """Evaluation needs the connector that flattens observations, and the mapping of agents to recorded policies."""
    observations = gym.spaces.Dict({"place": OBSERVATIONS})

    class Pair(MultiAgentEnv):
        def __init__(self, config=None):
            super().__init__()
            self.agents = self.possible_agents = ["left", "right"]
            self.observation_spaces = dict.fromkeys(self.agents, observations)
            self.action_spaces = dict.fromkeys(self.agents, ACTIONS)

        def reset(self, **options):
            return {agent: observations.sample() for agent in self.agents}, {}

        def step(self, actions):
            return self.reset()[0], dict.fromkeys(self.agents, 1.0), {"__all__": True}, {"__all__": False}, {}

    config = tiny(BCConfig(), "new").environment(Pair).evaluation(evaluation_interval=1, evaluation_duration=2)
    return rlrecord.replay(config, written(folder, ("left", "right"), lambda obs: {"place": obs}))


def own_reader(folder):
    data = selected(folder)
    return bc("old").offline_data(input_=lambda ioctx: ParquetReader(data, ioctx))


def filtered(folder, stack):
    """Raw and filtered steps, and a filter that only evaluation applied: a config that today is refused."""
    with rlrecord.Writer(written(folder)) as writer:
        writer.describe(policies={"default_policy": {"transforms": {"observation_filter": "MeanStdFilter"}}})
        writer.write(episode(min(SELECTED)))

    class Still(gym.Env):
        observation_space, action_space = OBSERVATIONS, ACTIONS

        def __init__(self, config=None):
            pass

        def reset(self, **options):
            return OBSERVATIONS.sample(), {}

        def step(self, action):
            return OBSERVATIONS.sample(), 1.0, True, False, {}

    config = tiny(BCConfig(), stack).environment(Still).evaluation(evaluation_interval=1, evaluation_duration=2)
    if stack == "new":
        return rlrecord.replay(config.env_runners(env_to_module_connector=lambda *_: MeanStdFilter()), folder)
    return rlrecord.replay(config.env_runners(observation_filter="MeanStdFilter"), folder)


#: Each makes a config from the folder that it records to.
RECORDING = {
    "record-new": lambda folder: rlrecord.record(ppo("new"), folder, columns=["obs"], metadata={"by": "me"}),
    "record-old": lambda folder: rlrecord.record(ppo("old"), folder, columns=["obs"], metadata={"by": "me"}),
    "record-learner": lambda folder: rlrecord.record(
        ppo("new"), folder, source="learner", columns=["obs"], metadata={"by": "me"}
    ),
    "output_to": lambda folder: ppo("old").offline_data(
        output=rlrecord.output_to(folder, columns=["obs"], metadata={"by": "me"}), output_write_episodes=False
    ),
}
#: Each fills a folder, and makes a config that trains on the episodes `SELECTED` in it.
REPLAYING = {
    "input_from": lambda folder: bc("old").offline_data(input_=rlrecord.input_from(written(folder), unit="step")),
    "replay-path-new": lambda folder: rlrecord.replay(bc("new"), written(folder), seed=1),
    "replay-path-old": lambda folder: rlrecord.replay(bc("old"), written(folder), seed=1),
    "replay-filtered-new": lambda folder: rlrecord.replay(bc("new"), selected(folder)),
    "replay-filtered-old": lambda folder: rlrecord.replay(bc("old"), selected(folder)),
    "replay-agents-new": in_an_env,
    "replay-agents-old": lambda folder: rlrecord.replay(
        bc("old").multi_agent(policies={"left", "right"}, policy_mapping_fn=lambda agent, *_, **__: agent),
        written(folder, ("left", "right")),
    ),
    "own-reader": own_reader,
}
#: As `REPLAYING`, but only the first release builds them.
OUTDATED = {f"filtered-{stack}": functools.partial(filtered, stack=stack) for stack in ("new", "old")}

if __name__ == "__main__":
    print(rlrecord.__file__)
    for name, make_config in (RECORDING | REPLAYING | OUTDATED).items():
        folder = Path(sys.argv[1], name)
        algorithm = make_config(folder / "data").build_algo()
        algorithm.train()
        algorithm.save(str(folder / "checkpoint"))
        algorithm.stop()
