"""Real envs' own logs, and those as Minari and D4RL store them."""

import os
import warnings
from typing import Any, NamedTuple
from unittest import mock

import h5py
import numpy as np
import pytest

import rlrecord


class Logged(NamedTuple):
    """One episode, with a list of what the env gave or got under each of Minari's names."""

    seed: Any
    observations: list
    actions: list
    rewards: list
    terminations: list
    truncations: list
    infos: list


def play(env, episodes, policy=None):
    logs = []
    env.action_space.seed(0)
    for seed in range(episodes):
        obs, info = env.reset(seed=seed)
        log = Logged(seed, [obs], [], [], [], [], [info])
        while not any(log.terminations[-1:] + log.truncations[-1:]):
            action = policy(log.observations[-1]) if policy else env.action_space.sample()
            obs, *others = env.step(action)
            for column, value in zip(log[1:], (obs, action, *others), strict=True):
                column.append(value)
        logs.append(log)
    return logs


def as_columns(rows):
    """Rows of a Dict or Tuple space as a dict or tuple of lists."""
    if isinstance(rows[0], dict):
        return {key: as_columns([row[key] for row in rows]) for key in rows[0]}
    return tuple(as_columns(list(items)) for items in zip(*rows, strict=True)) if isinstance(rows[0], tuple) else rows


def write_minari(root, logs, storage="hdf5", name="played-v0", replace=lambda log: {}, **options):
    """The folder of a dataset that Minari made. `replace(log)` gives fields of the episode's buffer."""
    minari = pytest.importorskip("minari")
    buffers = []
    for log in logs:
        fields = log._asdict() | {key: as_columns(getattr(log, key)) for key in ("observations", "actions", "infos")}
        buffers.append(minari.data_collector.EpisodeBuffer(**fields | replace(log)))
    with mock.patch.dict(os.environ, MINARI_DATASETS_PATH=str(root)), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It asks for an author, a link and so on.
        minari.create_dataset_from_buffers(name, buffers, data_format=storage, **options)
    return root / name


def d4rl_arrays(logs, without=()):
    arrays = {
        "observations": [obs for log in logs for obs in log.observations[:-1]],
        "next_observations": [obs for log in logs for obs in log.observations[1:]],
        "actions": [action for log in logs for action in log.actions],
        "rewards": [reward for log in logs for reward in log.rewards],
        "terminals": [flag for log in logs for flag in log.terminations],
        "timeouts": [flag for log in logs for flag in log.truncations],
    }
    return {name: np.array(rows) for name, rows in arrays.items() if name not in without}


def write_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)
    return path


def convert_noting(source, destination, **options):
    """The converted dataset, and the text of each warning."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", rlrecord.RLRecordWarning)
        rlrecord.convert(source, destination, **options)
    return rlrecord.open(destination), [str(w.message) for w in caught if w.category is rlrecord.RLRecordWarning]


def assert_refused(source, match, **options):
    """The conversion fails, and leaves nothing beside its source."""
    before = sorted(source.parent.iterdir())
    with pytest.raises(rlrecord.ConversionError, match=match):
        rlrecord.convert(source, source.parent / "refused", **options)
    assert sorted(source.parent.iterdir()) == before
