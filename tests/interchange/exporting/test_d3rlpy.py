"""The file for d3rlpy. d3rlpy itself needs another Gymnasium, so it runs in the environment of `make test-all`."""

import json
import subprocess

import gymnasium as gym
import h5py
import numpy as np
import pytest
from gymnasium import spaces

from tests.interchange.exporting.played import IMAGE, VECTOR, Noise, assert_same, export, recorded, without
from tools.local_ray import REPOSITORY

PYTHON = REPOSITORY / ".venv-d3rlpy/bin/python"
TRAINING = """
import json
import d3rlpy
from d3rlpy import algos, preprocessing

d3rlpy.seed(0)
configs = {
    "discrete": algos.DiscreteCQLConfig(batch_size=16),
    "continuous": algos.BCConfig(batch_size=64, learning_rate=3e-3, action_scaler=preprocessing.MinMaxActionScaler()),
    "pixels": algos.DiscreteBCConfig(batch_size=4, observation_scaler=preprocessing.PixelObservationScaler()),
}
results = {}
for name, config in configs.items():
    with open(name + ".h5", "rb") as file:
        buffer = d3rlpy.dataset.ReplayBuffer.load(file, d3rlpy.dataset.InfiniteBuffer())
    algorithm, steps = config.create(), 150 if name == "continuous" else 5
    quiet = {"logger_adapter": d3rlpy.logging.NoopAdapterFactory(), "show_progress": False}
    [(_, metrics)] = algorithm.fit(buffer, n_steps=steps, n_steps_per_epoch=steps, **quiet)
    last = [buffer.transition_picker(episode, episode.transition_count - 1) for episode in buffer.episodes]
    results[name] = {
        "transitions": buffer.transition_count,
        "actions": [buffer.dataset_info.action_space.name, int(buffer.dataset_info.action_size)],
        "loss": float(metrics["loss"]),
        "last": [[step.terminal, step.next_observation.ravel()[:3].tolist()] for step in last],
        "predicted": algorithm.predict(buffer.episodes[0].observations).tolist(),
    }
json.dump(results, open("results.json", "w"))
"""


def exported(tmp_path):
    said = export(tmp_path / "run", "d3rlpy", tmp_path / "out.h5")
    with h5py.File(tmp_path / "out.h5") as file:
        return said, {name: rows[()] for name, rows in file.items()}


@pytest.mark.slow
@pytest.mark.skipif(not PYTHON.exists(), reason="d3rlpy's environment is missing; `make test-all` makes it")
def test_d3rlpy_trains_from_it(tmp_path):
    def imitable(columns):
        return columns | {"actions": 2 * columns["obs"][:, :1]}

    logs = {
        "discrete": recorded(tmp_path / "discrete", gym.make("CartPole-v1", max_episode_steps=18), 8),
        "continuous": recorded(tmp_path / "continuous", gym.make("Pendulum-v1"), 3, edit=imitable),
        "pixels": recorded(tmp_path / "pixels", Noise(IMAGE, spaces.Discrete(2)), 4),
    }
    for name in logs:
        export(tmp_path / name, "d3rlpy", tmp_path / f"{name}.h5")
    result = subprocess.run([PYTHON, "-c", TRAINING], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    results = json.loads((tmp_path / "results.json").read_text())
    assert [results[name]["transitions"] for name in ("continuous", "pixels")] == [3 * 200, 3 + 4 + 3 + 4]
    assert results["discrete"]["transitions"] == sum(len(episode["actions"]) for episode in logs["discrete"])
    assert [results[name]["actions"] for name in logs] == [["DISCRETE", 2], ["CONTINUOUS", 1], ["DISCRETE", 2]]
    assert all(np.isfinite(each["loss"]) for each in results.values())
    ends = [(episode["terminations"][-1], episode["observations"][-1][:3].tolist()) for episode in logs["discrete"]]
    assert results["discrete"]["last"] == [[1, [0, 0, 0]] if terminated else [0, obs] for terminated, obs in ends]
    assert {terminated for terminated, _ in ends} == {True, False}
    wanted = 2 * np.array(logs["continuous"][0]["observations"])[:, :1]
    assert np.abs(results["continuous"]["predicted"] - wanted).mean() < 0.15


def test_a_truncated_episode_gets_a_row_for_its_last_observation(tmp_path):
    env = Noise(action_space=spaces.Discrete(50, start=10), info=lambda t: {"t": t})
    log = recorded(tmp_path / "run", env, edit=lambda columns: columns | {"vf_preds": columns["rewards"]})
    said, file = exported(tmp_path)
    assert (file["num_episodes"], file["terminated_0"], file["terminated_1"]) == (2, True, False)
    assert_same(file["observations_0"], np.array(log[0]["observations"][:-1]))
    assert_same(file["observations_1"], np.array(log[1]["observations"]))
    assert_same(file["actions_1"], np.array(log[1]["actions"])[[0, 1, 2, 3, 3], None] - 10)
    assert_same(file["rewards_1"], np.float32([[1.1], [2.1], [3.1], [4.1], [0]]))
    for notice in ("row was added to 1 episode", "infos of 2 episodes", "'vf_preds'", "add 10 to", "action_size=50"):
        assert notice in said


def test_no_last_observation_is_made_up(tmp_path):
    log = recorded(tmp_path / "run", edit=without("new_obs", "truncateds"))
    said, file = exported(tmp_path)
    assert "no transition of that action" in said and "cannot tell 1 episode that had not ended" in said
    assert_same(file["observations_1"], np.array(log[1]["observations"][:-1]))


@pytest.mark.parametrize(
    ("shape", "change", "notice"),
    [
        ((9, 7, 3), lambda x: x.transpose(2, 0, 1), "last axis moved"),
        ((8, 8, 20), lambda x: x.transpose(2, 0, 1), "last axis moved"),
        ((3, 3, 2), lambda x: x.transpose(2, 0, 1), "last axis moved"),
        ((4, 9, 7), lambda x: x, None),
        ((20, 8, 8), lambda x: x, None),
        ((3, 3, 3), lambda x: x, "does not show which axis"),
        ((6, 7, 9), lambda x: x, "does not show which axis"),
        ((9, 7), lambda x: x[None], "one channel"),
        ((2, 9, 7, 3), lambda x: np.concatenate([frame.transpose(2, 0, 1) for frame in x]), "each stacked frame"),
    ],
)
def test_channels_come_first_where_the_shape_tells(tmp_path, shape, change, notice):
    log = recorded(tmp_path / "run", Noise(spaces.Box(0, 255, shape, np.uint8)), 1)
    said, file = exported(tmp_path)
    assert notice in said if notice else said == ""
    assert_same(file["observations_0"], np.array(list(map(change, log[0]["observations"][:-1]))))


def test_a_dict_becomes_a_list_without_its_text(tmp_path):
    log = recorded(tmp_path / "run", Noise(spaces.Dict(a=VECTOR, b=spaces.Discrete(3), c=spaces.Text(3))), 1)
    said, file = exported(tmp_path)
    assert "a list of obs.a, obs.b, in that order" in said and "Left out 'obs.c'" in said
    assert_same(file["observations_0_1"], np.array([[each["b"]] for each in log[0]["observations"][:-1]]))


def test_actions_that_d3rlpy_would_misjudge_are_reported_or_refused(tmp_path):
    env = Noise(action_space=spaces.Box(-2, 2, (2,)))
    recorded(tmp_path / "run", env, edit=lambda columns: columns | {"actions": columns["actions"].round()})
    said, _ = exported(tmp_path)
    assert "ActionSpace.CONTINUOUS" in said and "MinMaxActionScaler" in said
    recorded(tmp_path / "other", Noise(action_space=spaces.MultiDiscrete([2, 2])))
    assert "MultiDiscrete" in export(tmp_path / "other", "d3rlpy", tmp_path / "other.h5", fails=True)
