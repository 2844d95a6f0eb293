"""An env whose episodes are all alike, and a spy on what a model of the old API stack is given."""

from collections import OrderedDict

import gymnasium
import numpy as np
import torch
import tree
from gymnasium import spaces

from rlrecord.common.hooks import around
from tests.support.old_stack import CHOICES, store

STEPS = 12
REWARDS = np.linspace(-3, 6, STEPS, dtype=np.float32)
PAIR = spaces.Box(-99, 99, (2,))


def pair(t):
    return np.array([20 + 3 * t, np.cos(t)], np.float32)


#: For each kind, its space and its observation at a time.
KINDS = {
    "box": (PAIR, pair),
    "discrete": (spaces.Discrete(STEPS + 2), lambda t: t),
    "dict": (spaces.Dict({"at": PAIR, "door": spaces.Discrete(3)}), lambda t: {"at": pair(t), "door": t % 3}),
    "unsorted": (spaces.Dict([("z", PAIR), ("a", PAIR)]), lambda t: {"z": pair(t), "a": -pair(t)}),
    "ordered": (spaces.Dict([("z", PAIR), ("a", PAIR)]), lambda t: OrderedDict(z=pair(t), a=-pair(t))),
    "ram": (spaces.Box(0, 255, (128,), np.uint8), lambda t: np.arange(t, t + 128, dtype=np.uint8)),
}


class Tour(gymnasium.Env):
    """Takes `STEPS` steps, whatever the actions."""

    action_space = CHOICES

    def __init__(self, config):
        self.observation_space, self._observe = KINDS[config.get("kind", "box")]

    def reset(self, *, seed=None, options=None):
        self._t = 0
        return self._observe(0), {}

    def step(self, action):
        self._t += 1
        return self._observe(self._t), float(REWARDS[self._t - 1]), self._t == STEPS, False, {}


def store_tour(path, kind="box", *, transforms=None, **others):
    """One episode in which the action is always 1."""
    space, observe = KINDS[kind]
    observations = tree.map_structure(lambda *rows: np.stack(rows), *map(observe, range(STEPS + 1)))
    columns = {
        "obs": tree.map_structure(lambda rows: rows[:-1], observations),
        "new_obs": tree.map_structure(lambda rows: rows[1:], observations),
        "actions": np.ones(STEPS, np.int64),
        "rewards": REWARDS,
        "terminateds": np.arange(STEPS) == STEPS - 1,
        "eps_id": np.zeros(STEPS, np.int64),
        "t": np.arange(STEPS),
    }
    return store(path, columns | others, spaces=(space, CHOICES), transforms=transforms, fragment=3)


def spy_on(worker, *, training):
    """Makes the worker's model choose the action 1, and lists each step's inputs and value as one row of numbers."""
    model, rows = worker.get_policy().model, []

    def forward(original, inputs, state, seq_lens):
        views = [key for key in model.view_requirements if key != "obs" and not key.startswith("state")]
        given = tree.flatten([inputs["obs"], *(inputs[key] for key in views)])
        logits, state = original(inputs, state, seq_lens)
        if torch.is_grad_enabled() == training:
            table = torch.cat([leaf.reshape(len(logits), -1).float() for leaf in [*given, model.value_function()]], 1)
            if state:
                is_step = torch.arange(len(logits) // len(seq_lens)) < torch.as_tensor(seq_lens)[:, None]
                table = table[is_step.reshape(-1)]
            rows.extend(table.detach().tolist())
        return logits + torch.tensor([0, 1e3]), state

    around(model, "forward", forward)
    return rows
