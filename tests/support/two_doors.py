"""A small MDP whose values are worked out by hand.

    The hall (0):    action 0 pays 1 and ends the episode; action 1 pays 0 and leads to the vault.
    The vault (1):   action 0 pays 0, and action 1 pays 4 or 0 with equal chances. Both lead to the exit.
    The exit (2):    action 0 pays 1 and action 1 pays -1. Both end the episode.

`JUDGED` is worth 0.8 - 0.2 = 0.6 at the exit. With gamma 0.9 it is worth 0.75 * 2 + 0.9 * 0.6 = 2.04 in the vault, and
0.3 * 1 + 0.7 * 0.9 * 2.04 = 1.5852 in the hall. `LOGGING` is worth 0, 0.4 * 2 = 0.8, and 0.5 + 0.5 * 0.9 * 0.8 = 0.86.
"""

import numpy as np

import rlrecord

#: The probability of each action in each state.
LOGGING = np.array([[0.5, 0.5], [0.6, 0.4], [0.5, 0.5]])
JUDGED = np.array([[0.3, 0.7], [0.25, 0.75], [0.8, 0.2]])
GAMMA, JUDGED_VALUE, LOGGING_VALUE = 0.9, 1.5852, 0.86
#: An episode has 2 steps on average: one in the hall, and half a step in each of the others.
LOG_LIKELIHOOD = (LOGGING * np.log(JUDGED)).sum(axis=1) @ [1, 0.5, 0.5] / 2


def judged(obs, actions):
    return np.log(JUDGED[obs, actions])


def play(episodes, seed=0, first_id=0):
    """The columns of so many episodes of `LOGGING`, one after the other."""
    rng = np.random.default_rng(seed)
    state = np.tile(np.arange(3), (episodes, 1))
    actions = (rng.random(state.shape) < LOGGING[state, 1]).astype(np.int64)
    rewards = np.stack([1 - actions[:, 0], actions[:, 1] * rng.choice([0, 4], episodes), 1 - 2 * actions[:, 2]], axis=1)
    is_played = (state == 0) | (actions[:, :1] == 1)
    columns = {
        "eps_id": first_id + np.repeat(np.arange(episodes)[:, None], 3, axis=1),
        "t": state,
        "obs": state,
        "actions": actions,
        "action_logp": np.log(LOGGING[state, actions]),
        "rewards": rewards.astype(np.float32),
        "terminateds": (state == 2) | ((state == 0) & (actions == 0)),
    }
    return {key: rows[is_played] for key, rows in columns.items()}


def written(path, *batches, describe=None, **options):
    """A dataset of these batches. Each is its columns, or those with the arguments of `write`."""
    with rlrecord.Writer(path, **options) as writer:
        writer.describe(**describe or {})
        for batch in batches:
            columns, context = batch if isinstance(batch, tuple) else (batch, {})
            writer.write(columns, **context)
    return rlrecord.open(path)
