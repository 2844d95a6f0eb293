"""Envs that log their own steps, the truth that recordings are judged against.

Give an env `{"log": folder}`. Each episode has a random token, which is the first number of every
observation; the second is the env's step, and in multi-agent envs the third is the agent's index.
"""

import json
import os
from pathlib import Path
from typing import ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from ray.rllib.env.multi_agent_env import MultiAgentEnv

OBSERVATION_SPACE = spaces.Box(-np.inf, np.inf, (3,), np.float32)


def read_log(folder):
    """Every finished step, by (token, env step at which the agent observed, agent index)."""
    steps = [json.loads(line) for path in Path(folder).glob("*.jsonl") for line in path.read_text().splitlines()]
    return {key_of(step["obs"]): step for step in steps}


def key_of(obs):
    return tuple(round(float(number) * 2**bits) for number, bits in zip(obs, (24, 6, 6), strict=False))


class _Logging:
    def start(self, config):
        self.config = dict(config or {})
        self.random = np.random.default_rng()  # Not seeded, so that no two envs share tokens.
        self.name = os.urandom(6).hex()

    def begin_episode(self):
        self.token, self.env_t = int(self.random.integers(2**24)) / 2**24, 0

    def observe(self, index=0):
        return np.array([self.token, self.env_t / 64, index / 64], np.float32)

    def log(self, **step):
        if "log" in self.config:
            os.makedirs(self.config["log"], exist_ok=True)
            with open(Path(self.config["log"], f"{self.name}.jsonl"), "a") as file:
                file.write(json.dumps(step, default=lambda value: value.tolist()) + "\n")


class Walk(_Logging, gym.Env):
    """One agent. Episodes of 5, 6 and 7 steps take turns; those of 7 are truncated.

    It hands out one info dict, changed in place. Options: `continuous` actions in [0, 10]; `nested`
    observations, `"tuple"` or `"dict"`; `quiet` for an info on the last step only; `fail_at`, the step of
    its life on which it raises; `in_step`, so that all sub-envs begin with an episode of the same length.
    """

    def __init__(self, config=None):
        self.start(config)
        self.action_space = spaces.Box(0, 10, (2,), np.float32) if self.config.get("continuous") else spaces.Discrete(3)
        self.observation_space = {
            None: OBSERVATION_SPACE,
            "tuple": spaces.Tuple((OBSERVATION_SPACE, spaces.Discrete(2))),
            "dict": spaces.Dict({"a": OBSERVATION_SPACE, "b": spaces.Discrete(2)}),
        }[self.config.get("nested")]
        self.info, self.episodes, self.steps = {}, 0 if self.config.get("in_step") else int(self.random.integers(3)), 0

    def reset(self, *, seed=None, options=None):
        self.begin_episode()
        self.episodes += 1
        self.info.clear()
        if not self.config.get("quiet"):
            self.info.update(start=self.token, seen={"steps": []})
        return self._nested(), self.info

    def step(self, action):
        self.steps += 1
        if self.steps == self.config.get("fail_at"):
            raise RuntimeError("The env fails, as it was told to.")
        before = {"obs": self.observe(), "infos": json.loads(json.dumps(self.info)), "t": self.env_t}
        self.env_t += 1
        is_last = self.env_t == 5 + self.episodes % 3
        reward, truncated = self.env_t + 0.5, self.env_t == 7
        if not self.config.get("quiet"):
            # An int beside a float in another sub-env is what Gymnasium's vectoriser would cast.
            self.info.update(mixed=self.env_t if self.env_t % 2 else self.env_t + 0.75, _private=self.env_t)
            self.info["seen"]["steps"].append(self.env_t)
        if is_last:
            self.info["outcome"] = {"score": self.env_t}
        flags = {"terminateds": is_last and not truncated, "truncateds": truncated}
        after = {"new_obs": self.observe(), "new_infos": self.info, "rewards": reward, **flags}
        self.log(**before, **after, env_t=before["t"], actions=action)
        return self._nested(), reward, *flags.values(), self.info

    def _nested(self):
        obs, parity = self.observe(), self.env_t % 2
        return {None: obs, "tuple": (obs, parity), "dict": {"a": obs, "b": parity}}[self.config.get("nested")]


class _Game(_Logging, MultiAgentEnv):
    """An agent's step runs from its action to its next observation, and gathers the rewards in between."""

    def __init__(self, config, agents):
        MultiAgentEnv.__init__(self)
        self.start(config)
        self.possible_agents, self.agents = list(agents), list(agents)
        self.observation_spaces = dict.fromkeys(agents, OBSERVATION_SPACE)
        self.action_spaces = dict.fromkeys(agents, spaces.Discrete(3))
        self.observation_space, self.action_space = (
            spaces.Dict(self.observation_spaces),
            spaces.Dict(self.action_spaces),
        )
        self.infos = {agent: {} for agent in (*agents, "__common__")}  # Changed in place.

    def reset(self, *, seed=None, options=None):
        self.begin_episode()
        self.open_steps, self.counts = {}, dict.fromkeys(self.possible_agents, 0)
        observers = self.observers()
        return self._tell(observers, observers, set(), False)

    def step(self, actions):
        for agent, action in actions.items():
            self.open_steps[agent].update(actions=action, rewards=0.0)
        self.env_t += 1
        observers, (ended, is_over, truncated) = self.observers(), self.ending()
        if is_over:  # Nobody joins at the very end.
            observers = [agent for agent in observers if agent in ended]
        rewards = {agent: self.env_t + self._index(agent) / 4 for agent in self.open_steps}
        for agent, reward in rewards.items():
            self.open_steps[agent]["rewards"] += reward
        obs, infos = self._tell(observers, {*observers, *ended}, ended, truncated)
        flags = {**dict.fromkeys(ended, True), "__all__": is_over}
        others = {"__all__": False}
        return obs, rewards, others if truncated else flags, flags if truncated else others, infos

    def _tell(self, observers, hearers, ended, truncated):
        self.infos["__common__"]["clock"] = self.env_t
        obs = {agent: self.observe(self._index(agent)) for agent in observers}
        told = hearers if self.config.get("tell_all") else observers
        for agent in hearers:
            self.infos[agent].clear()
            if agent in told:
                self.infos[agent].update(me=str(agent), at=self.env_t, **({"won": True} if agent in ended else {}))
            info = {**self.infos[agent], "__common__": {"clock": self.env_t}}
            if step := self.open_steps.pop(agent, None):
                is_last = agent in ended
                flags = {"terminateds": is_last and not truncated, "truncateds": is_last and truncated}
                self.log(**step, **flags, new_obs=obs.get(agent, step["obs"]), new_infos=info, agent_id=agent)
                self.counts[agent] += 1
            if agent not in ended:
                self.open_steps[agent] = {
                    "obs": obs[agent],
                    "infos": info,
                    "t": self.counts[agent],
                    "env_t": self.env_t,
                }
        return obs, {agent: self.infos[agent] for agent in (*told, "__common__")}

    def _index(self, agent):
        return self.possible_agents.index(agent)


class ComeAndGo(_Game):
    """Three agents act at once for 9 steps: one throughout, one leaves at step 2, one joins at step 3.

    Options: `agents`, their three ids; `truncate`, to end the episode by truncation.
    """

    SPANS: ClassVar = [(0, 9), (0, 2), (3, 9)]

    def __init__(self, config=None):
        super().__init__(config, (config or {}).get("agents", ["stayer", "leaver", "joiner"]))

    def observers(self):
        spans = zip(self.possible_agents, self.SPANS, strict=True)
        present = [agent for agent, (first, last) in spans if first <= self.env_t <= last]
        return present[:: 1 if self.token < 0.5 else -1]  # So that RLlib's agent_index varies.

    def ending(self):
        ended = {agent for agent, (_, last) in zip(self.possible_agents, self.SPANS, strict=True) if last == self.env_t}
        return ended, self.env_t == 9, self.env_t == 9 and bool(self.config.get("truncate"))


class Turns(_Game):
    """Three agents take turns for 11 steps, and all are rewarded at each. Only one sees the end.

    Options: `agents`, their ids; `truncate`, to end the episode by truncation; `tell_all`, to give the others
    a last info too, which RLlib's old API stack forbids.
    """

    def __init__(self, config=None):
        super().__init__(config, (config or {}).get("agents", ["x", "y", "z"]))

    def observers(self):
        return [self.possible_agents[self.env_t % len(self.possible_agents)]]

    def ending(self):
        is_over = self.env_t == 11
        return set(self.possible_agents) if is_over else set(), is_over, is_over and bool(self.config.get("truncate"))


class Crowd(_Game):
    """Four agents, of which a random few observe at each of 12 steps. Any but the first may leave, seen or unseen.

    Options: `seed`, for the schedule; `tell_all`, as for `Turns`.
    """

    def __init__(self, config=None):
        super().__init__(config, ["a", "b", "c", "d"])
        self.schedule = np.random.default_rng(self.config.get("seed"))

    def observers(self):
        if not self.env_t:
            self.gone = set()
            return ["a", "b"]
        return [agent for agent in "abcd" if agent not in self.gone and self.schedule.random() < 0.4] or ["a"]

    def ending(self):
        is_over = self.env_t == 12
        ended = {agent for agent in self.open_steps if is_over or (agent != "a" and self.schedule.random() < 0.1)}
        self.gone |= ended
        return ended, is_over, False
