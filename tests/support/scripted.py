"""A deterministic env that is always played by one script, and spies on what a module is given there and in training.

Each step of the script has an action of its own, so a row of a train batch tells which step it is.
"""

import inspect
import sys
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import tree
from gymnasium import spaces
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.connectors import connector_v2
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.connectors.env_to_module import FlattenObservations
from ray.rllib.env.multi_agent_env import MultiAgentEnv

import rlrecord
from rlrecord.common.hooks import before
from rlrecord.rllib.checkpointed import EncodableBatch
from tests.support.algorithms import built

#: The env plays these episodes in turn. The first terminates and the second is truncated.
LENGTHS = (5, 7)
#: Each step as its episode and its `t`. Its place here is its action.
STEPS = [(episode, t) for episode, length in enumerate(LENGTHS) for t in range(length)]
OBSERVATIONS = {
    "vector": spaces.Box(-999, 999, (3,), np.float32),
    "dict": spaces.Dict(where=spaces.Box(-999, 999, (3,), np.float32), parity=spaces.Discrete(2)),
    "image": spaces.Box(-999, 999, (4, 4, 1), np.float32),
    "bytes": spaces.Box(0, 255, (4, 4, 1), np.uint8),
}


@pytest.fixture(scope="module", autouse=True)
def quick_connectors():
    """Each connector looks up the source of the whole stack to find its caller, which under pytest takes 0.1 s."""

    def stack():
        return [None, SimpleNamespace(frame=sys._getframe(2))]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(connector_v2, "inspect", SimpleNamespace(**vars(inspect) | {"stack": stack}))
        yield


class Script(gym.Env):
    """Its config has `obs`, a key of `OBSERVATIONS`; `steers`, for Box actions; and `shift`, added to observations."""

    def __init__(self, config=None):
        config = config or {}
        self.kind, self.shift, self.episode = config.get("obs", "vector"), config.get("shift", 0), -1
        self.observation_space = OBSERVATIONS[self.kind]
        self.action_space = spaces.Box(10, 20, (1,)) if config.get("steers") else spaces.Discrete(len(STEPS))

    def observe(self):
        where = np.array([100 + 3 * self.t, 7 * self.episode + 1, self.t**2 + 2], np.float32) + self.shift
        if self.kind in ("vector", "dict"):
            obs = where if self.kind == "vector" else {"where": where, "parity": self.t % 2}
        else:
            obs = np.resize(where, (4, 4, 1)).astype(self.observation_space.dtype)
        return obs, {"step": np.array([self.episode, self.t])}

    def reset(self, *, seed=None, options=None):
        self.episode, self.t = (self.episode + 1) % len(LENGTHS), 0
        return self.observe()

    def step(self, action):
        self.t += 1
        obs, info = self.observe()
        is_over = self.t == LENGTHS[self.episode]
        return obs, 2.5 * self.t - 4, is_over and self.episode == 0, is_over and self.episode == 1, info


class Duet(MultiAgentEnv):
    """Two scripts side by side, on different scales. With `turns` in its config, the agents act one after the other."""

    def __init__(self, config=None):
        super().__init__()
        config = config or {}
        self.scripts = {"ann": Script(config), "bob": Script({**config, "shift": 40})}
        self.agents = self.possible_agents = list(self.scripts)
        self.observation_spaces = {agent: env.observation_space for agent, env in self.scripts.items()}
        self.action_spaces = {agent: env.action_space for agent, env in self.scripts.items()}
        self.turns = config.get("turns", False)

    def reset(self, *, seed=None, options=None):
        self.latest = {agent: env.reset() for agent, env in self.scripts.items()}
        return self.shown(["ann"] if self.turns else self.scripts)

    def shown(self, agents):
        return tuple({agent: self.latest[agent][i] for agent in agents} for i in (0, -1))

    def step(self, actions):
        self.latest |= {agent: self.scripts[agent].step(action) for agent, action in actions.items()}
        rewards = {agent: self.latest[agent][1] for agent in actions}
        is_last = "bob" in actions and any(self.latest["bob"][2:4])
        obs, infos = self.shown(self.scripts.keys() - actions if self.turns and not is_last else self.scripts)
        flags = (dict.fromkeys([*obs, "__all__"], is_last and self.latest["bob"][i]) for i in (2, 3))
        return obs, rewards, *flags, infos


class PlayScript(ConnectorV2):
    """A module-to-env connector that puts the script's action in place of the module's, in the module's units."""

    def __call__(self, *, batch, episodes, **kwargs):
        for episode in self.single_agent_episode_iterator(episodes):
            ids = (episode.multi_agent_episode_id, episode.agent_id, episode.module_id)
            key = (episode.id_,) if episode.agent_id is None else ids
            if key in batch["actions"] and (step := tuple(episode.get_infos(-1)["step"])) in STEPS:
                number, is_box = STEPS.index(step), np.ndim(batch["actions"][key][0])
                batch["actions"][key] = [np.float32([number / 16]) if is_box else np.int32(number)]
        return batch


def scripted(config, env=Script, inbound=None, **env_config):
    """The config in a scripted env. `inbound` gives its env-to-module connectors, if it has any."""
    config.environment(env, env_config=env_config).debugging(seed=0)
    config.env_runners(num_env_runners=0, module_to_env_connector=lambda *_: PlayScript())
    if inbound is not None:
        config.env_runners(env_to_module_connector=lambda *_: inbound())
    if env is Duet:
        config.multi_agent(policies={"ann", "bob"}, policy_mapping_fn=lambda agent, *_, **__: agent)
    is_image = env_config.get("obs") in ("image", "bytes")
    return config.rl_module(model_config={"fcnet_hiddens": [4], **({"conv_filters": [[2, 2, 2]]} if is_image else {})})


def record_script(path, env=Script, inbound=None, *, rounds=1, **env_config):
    """Record a real runner as it plays the script `rounds` times, in fragments that cut its episodes."""
    if inbound is None and env_config.get("obs") == "dict":
        inbound = lambda: FlattenObservations(multi_agent=env is Duet)  # noqa: E731
    if env_config.get("obs") == "bytes":
        inbound = lambda: EncodableBatch(adapted=[OBSERVATIONS["bytes"]], multi_agent=False)  # noqa: E731
    config = scripted(PPOConfig(), env, inbound, **env_config).training(
        train_batch_size_per_learner=4, minibatch_size=4
    )
    with built(rlrecord.record(config, path)) as algorithm:
        for _ in range(rounds * len(STEPS) // 4 * (2 if env_config.get("turns") else 1)):
            algorithm.env_runner.sample(num_timesteps=4)
    return path


def as_numpy(batch):
    return tree.map_structure(lambda rows: rows.detach().numpy().copy(), {key: batch[key] for key in batch})


def evaluation_inputs(runner):
    """By module and step, the columns that a runner's modules are given. A lone agent's last observation is one too."""
    env, seen = runner.env.unwrapped.envs[0].unwrapped, {}
    modules = dict(runner.module.items()) if isinstance(env, Duet) else {"default_policy": runner.module}
    for module_id, module in modules.items():
        script = env.scripts[module_id] if isinstance(env, Duet) else env

        def note(batch, of_module=seen.setdefault(module_id, {}), script=script, module=module, **_):  # noqa: B008
            first = (0, 0) if module.is_stateful() else 0
            columns = {key: rows for key, rows in as_numpy(batch).items() if key != "state_in"}
            of_module[script.episode, script.t] = tree.map_structure(lambda rows: rows[first], columns)

        for method in ("_forward_inference", "_forward_exploration"):
            before(module, method, note)
    # In fragments, as in an evaluation that is measured in steps, so that episodes are cut.
    for number in range(8):
        runner.sample(num_timesteps=4, force_reset=number == 0)
    for module in modules.values():
        del module._forward_inference, module._forward_exploration
    return seen


def spy_on(learner):
    """From now on, keep what a learner's modules are given to train on, and to value."""
    learner.trained, learner.valued = {}, {}
    for module_id, wrapped in learner.module.items():
        trained, valued = learner.trained.setdefault(module_id, []), learner.valued.setdefault(module_id, [])
        module = wrapped.unwrapped()
        before(module, "_forward_train", lambda batch, kept=trained, **_: kept.append(as_numpy(batch)))
        if hasattr(module, "compute_values"):
            before(module, "compute_values", lambda batch, *_, kept=valued, **__: kept.append(as_numpy(batch)))


def trained_rows(batches):
    """Each row that is trained on, with the step that it is."""
    for batch in batches:
        columns = {key: rows for key, rows in batch.items() if key != "seq_lens" and "state" not in key}
        is_trained = batch.get("loss_mask", np.ones(len(batch["actions"]), bool))
        for place in zip(*np.nonzero(is_trained), strict=True):
            row = tree.map_structure(lambda rows, place=place: rows[place], columns)
            yield STEPS[round(float(row["actions"][0]) * 16) if np.ndim(row["actions"]) else row["actions"]], row
