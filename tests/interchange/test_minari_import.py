"""Datasets that the real Minari made of real envs' logs, judged against those logs."""

import json
import os
import shutil
import sys
import uuid

import fsspec
import gymnasium as gym
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from gymnasium import spaces

import rlrecord
from rlrecord.building.tasks import TaskRunner
from rlrecord.common.trees import tree_leaves
from rlrecord.interchange import arrays
from rlrecord.spaces.structure import value_at
from tests.support.cli import run_cli
from tests.support.footers import footer_of, validate_footers
from tests.support.foreign import Logged, as_columns, assert_refused, convert_noting, play, write_minari
from tests.support.rllib_json import converted
from tests.support.same import assert_same

STORAGES = ("hdf5", "arrow", "parquet")
each_storage = pytest.mark.parametrize("storage", STORAGES)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(arrays, "_MAX_BLOCK_ROWS", 5)


@pytest.fixture
def cartpole(tmp_path):
    def write(storage="hdf5", **options):
        env = gym.make("CartPole-v1", max_episode_steps=14)
        logs = play(env, 12)
        return write_minari(tmp_path, logs, storage, env=env, **options), logs

    return write


def sampled(observation_space, action_space, lengths=(7, 1, 5)):
    observation_space.seed(0), action_space.seed(1)
    logs = []
    for n in lengths:
        observations = [observation_space.sample() for _ in range(n + 1)]
        actions, ends = [action_space.sample() for _ in range(n)], [False] * (n - 1) + [True]
        logs.append(Logged(None, observations, actions, [0.5] * n, ends, [False] * n, [{}] * (n + 1)))
    return logs, {"observation_space": observation_space, "action_space": action_space}


def assert_holds(data, logs):
    expected = {
        "obs": as_columns([obs for log in logs for obs in log.observations[:-1]]),
        "new_obs": as_columns([obs for log in logs for obs in log.observations[1:]]),
        "actions": as_columns([action for log in logs for action in log.actions]),
        "rewards": [reward for log in logs for reward in log.rewards],
        "terminateds": [flag for log in logs for flag in log.terminations],
        "truncateds": [flag for log in logs for flag in log.truncations],
        "eps_id": [number for number, log in enumerate(logs) for _ in log.rewards],
        "t": [t for log in logs for t in range(len(log.rewards))],
    }
    found = data.to_numpy()
    order = np.lexsort((found["t"], found["eps_id"]))
    for path, rows in tree_leaves(expected):
        wanted = np.array(rows, object if isinstance(rows[0], str) else None)
        assert_same(value_at(found, path)[order], wanted, path)


def edit_metadata(folder, *dropped, **changed):
    path = folder / "data/metadata.json"
    metadata = {key: value for key, value in json.loads(path.read_text()).items() if key not in dropped}
    path.write_text(json.dumps(metadata | changed))


@each_storage
def test_steps_seeds_spaces_and_scores_are_kept(cartpole, storage, tmp_path):
    def of_reset(log):
        return {"seed": {0: None, 1: 2**64 - 1}.get(log.seed, log.seed), "options": {"goal": {"x": log.seed}}}

    folder, logs = cartpole(storage, replace=of_reset, ref_min_score=9.0, ref_max_score=14.0, author="Ada")
    data = converted(folder)
    assert_holds(data, logs)
    assert {*data.summary()["terminated"]} == {True, False} and data.summary()["complete"].all()
    env = gym.make("CartPole-v1")
    assert (data.observation_space, data.action_space) == (env.observation_space, env.action_space)
    first = data.filter(where={"t": 0}).to_numpy()
    assert first["reset_seed"].tolist() == [0, 2**64 - 1, *range(2, 12)]
    assert first["has_reset_seed"].tolist() == [False] + [True] * 11
    assert first["episode_metadata"].tolist() == [{"options": {"goal": {"x": seed}}} for seed in range(12)]
    assert "infos" not in first
    run = footer_of(next(tmp_path.glob("*.out/*/*.parquet")))["run"]
    assert (run["id"], run["env"], run["ref_min_score"], run["ref_max_score"]) == ("played-v0", "CartPole-v1", 9, 14)
    assert (json.loads(run["env_spec"])["max_episode_steps"], run["minari"]["author"]) == (14, ["Ada"])
    validate_footers(tmp_path / "played-v0.out")
    assert rlrecord.convert(folder / "data", tmp_path / "played-v0.out").already_done
    batch = next(iter(data.sampler(8, n_step=3, gamma=0.5)))
    assert batch["new_obs"].shape == (8, 4)


@each_storage
def test_every_space(tmp_path, storage):
    observation_space = spaces.Dict(
        {
            "box": spaces.Box(-np.inf, np.inf, (2, 3), np.float64),
            "scalar": spaces.Box(0, 1, ()),
            "frames": spaces.Box(0, 255, (32, 32, 4), np.uint8),
            "pair": spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Dict(bits=spaces.MultiBinary([2, 2]))]),
            "mission": spaces.Text(9, charset="ab ü"),
            "left/right": spaces.MultiDiscrete([2, 5], np.int32),
        }
    )
    action_space = spaces.Tuple([spaces.Box(0, 10, (1,)), *(spaces.Discrete(n) for n in range(2, 13))])
    logs, both = sampled(observation_space, action_space)
    data = converted(write_minari(tmp_path, logs, storage, jpeg_encoding=False, **both))
    assert_holds(data, logs)
    assert (data.observation_space, data.action_space) == (observation_space, action_space)
    assert_same(data.env_actions()[0], np.array([action[0] for log in logs for action in log.actions]))
    assert data.env_observations()["box"].shape == (13, 2, 3)


@each_storage
@pytest.mark.parametrize("shape", [(32, 40), (32, 32, 3)])
def test_jpeg_is_decoded_as_minari_does_and_said_to_be_lossy(tmp_path, storage, shape):
    logs, both = sampled(spaces.Dict(pixels=spaces.Box(0, 255, shape, np.uint8)), spaces.Discrete(2))
    logs[1].observations[1] = logs[1].observations[0]  # JPEGs of one length are stored in another way.
    folder = write_minari(tmp_path, logs, storage, **both)
    data, (warning,) = convert_noting(folder, tmp_path / "out")
    episodes = sys.modules["minari"].MinariDataset(folder / "data")
    assert_same(data.to_numpy()["new_obs"]["pixels"], np.concatenate([e.observations["pixels"][1:] for e in episodes]))
    assert "JPEG, which is lossy" in warning
    assert footer_of(next(tmp_path.glob("out/*/*.parquet")))["run"]["lossy_images"]


def test_images_are_exact_in_a_dataset_from_before_jpeg(tmp_path):
    logs, both = sampled(spaces.Box(0, 255, (32, 32), np.uint8), spaces.Discrete(2))
    folder = write_minari(tmp_path, logs, jpeg_encoding=False, **both)
    edit_metadata(folder, "jpeg_encoding", "data_format")
    assert_holds(converted(folder), logs)


@each_storage
def test_nested_infos_keep_their_types(tmp_path, storage):
    logs, both = sampled(spaces.Discrete(4), spaces.Discrete(2), [7])
    for n in range(8):
        state = {"grid": np.full((2, 2), n, np.int16), "speed": np.float32(n / 3)}
        logs[0].infos[n] = {"count": n, "name": f"é{n}", "state": state, "won": n == 7}
    found = converted(write_minari(tmp_path, logs, storage, **both)).to_numpy()
    assert_same([*found["infos"], found["new_infos"][-1]], logs[0].infos)
    assert_same(list(found["new_infos"]), logs[0].infos[1:])


@pytest.mark.parametrize("storage", STORAGES[1:])
def test_ragged_and_null_infos(tmp_path, storage):
    logs, both = sampled(spaces.Discrete(4), spaces.Discrete(2), [7])
    logs[0].infos[:] = [{"hits": list(range(n)), "score": 2**60 + 1 if n == 7 else None} for n in range(8)]
    found = converted(write_minari(tmp_path, logs, storage, **both)).to_numpy()
    assert_same(list(found["new_infos"]), logs[0].infos[1:])


@pytest.mark.parametrize("infos_with", [None, "obs"])
def test_infos_of_other_lengths(tmp_path, infos_with):
    logs, both = sampled(spaces.Discrete(4), spaces.Discrete(2), [7])
    infos = {"all": list(range(8)), "steps": list(range(7)), "some": [1, 2]}
    folder = write_minari(tmp_path, logs, replace=lambda log: {"infos": infos}, **both)
    data, warnings = convert_noting(folder, tmp_path / "out", infos_with=infos_with)
    found = data.to_numpy()
    if infos_with:
        expected = [*({"all": n, "steps": n} for n in range(7)), {"all": 7}]
    else:
        expected = [{"all": 0}, *({"all": n + 1, "steps": n} for n in range(7))]
    assert (list(found["infos"]), list(found["new_infos"])) == (expected[:-1], expected[1:])
    assert found["episode_metadata"][0]["infos"]["some"].tolist() == [1, 2]
    assert ["--infos-with obs" in text for text in warnings] == ([False] if infos_with else [True, False])


def test_what_an_export_put_among_the_infos_is_undone(tmp_path):
    logs, both = sampled(spaces.Discrete(4), spaces.Discrete(2), [7])
    numbers = np.arange(8)
    infos = {
        "outcome": {"score": numbers},
        "rlrecord_present": {"outcome": {"score": numbers == 7}},
        "rlrecord_columns": {"action_logp": -np.float32(numbers)},
    }
    found = converted(write_minari(tmp_path, logs, replace=lambda log: {"infos": infos}, **both)).to_numpy()
    assert list(found["new_infos"]) == [{}] * 6 + [{"outcome": {"score": 7}}]
    assert_same(found["action_logp"], -np.float32(numbers[1:]))


@each_storage
def test_an_episode_of_40000_steps_and_the_one_after_it(tmp_path, storage, monkeypatch):
    monkeypatch.setattr(arrays, "_MAX_BLOCK_ROWS", 2**13)
    logs = []
    for n in (40_000, 3):
        numbers, ends = np.arange(n + 1), np.arange(n) == n - 1
        logs.append(Logged(0, numbers, numbers[1:] % 2, numbers[1:] / 2, ends, ends & False, [{}]))
    both = {"observation_space": spaces.Discrete(40_001), "action_space": spaces.Discrete(2)}
    assert_holds(converted(write_minari(tmp_path, logs, storage, **both)), logs)


@each_storage
def test_the_env_is_never_built(cartpole, storage, tmp_path, monkeypatch):
    folder, logs = cartpole(storage)
    (tmp_path / "marking_env.py").write_text(f"open({str(tmp_path / 'mark')!r}, 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    spec = gym.envs.registration.EnvSpec("Marking-v0", "marking_env:Env").to_json()
    edit_metadata(folder, "observation_space", "action_space", env_spec=spec)
    data, (warning,) = convert_noting(folder, tmp_path / "out")
    assert_holds(data, logs)
    assert "does not state its spaces" in warning
    assert not (tmp_path / "mark").exists()


@each_storage
def test_urls_and_tasks(cartpole, storage, tmp_path, monkeypatch):
    monkeypatch.setattr(TaskRunner, "count_cpus", lambda self: 2)
    folder, logs = cartpole(storage)
    url, calls = f"memory://{uuid.uuid4().hex}", []
    fsspec.filesystem("memory").put(str(folder), url, recursive=True)
    rlrecord.convert(url, tmp_path / "out", progress=lambda *call: calls.append(call))
    assert_holds(rlrecord.open(tmp_path / "out"), logs)
    assert calls[-1][0] == calls[-1][1] == sum(file.stat().st_size for file in folder.rglob("*.*"))
    assert rlrecord.convert(url, tmp_path / "out").already_done


def test_each_dataset_is_a_run(cartpole, tmp_path):
    folders = [cartpole(storage, name=f"{storage}-v0")[0] for storage in sorted(STORAGES)]
    assert run_cli("convert", *folders, tmp_path / "out").exit_code == 0
    assert rlrecord.open(tmp_path / "out").summary()["run"].value_counts().to_dict() == {f.name: 12 for f in folders}
    assert rlrecord.convert(tmp_path / "*-v0", tmp_path / "out").already_done
    with pytest.raises(rlrecord.ConfigError, match="max_episode_steps can only be set for steps under D4RL's names"):
        rlrecord.convert(folders, tmp_path / "other", max_episode_steps=5)


@each_storage
def test_damage_is_named(cartpole, storage):
    folder, _ = cartpole(storage)
    edit_metadata(folder, total_steps=1000)
    assert_refused(folder, "but total_steps is 1,000")
    edit_metadata(folder, total_episodes=13)
    assert_refused(folder, "total_episodes is 13, but it holds 12: episode 12 is missing")
    edit_metadata(folder, total_episodes=11)
    assert_refused(folder, "its writer may not have finished")
    edit_metadata(folder, total_episodes=12, action_space='{"type": "Graph"}')
    assert_refused(folder, "its action_space cannot be read")
    edit_metadata(folder, action_space='{"type": "MultiBinary", "n": 3}')
    assert_refused(folder, "actions has rows of int64.., which do not fit its space")
    edit_metadata(folder, "action_space")
    file = folder / "data" / ("main_data.hdf5" if storage == "hdf5" else f"7/part-0.{storage}")
    for size in (file.stat().st_size // 2, 0):
        os.truncate(file, size)
        assert_refused(folder, f"{file.name}: it is (damaged, cut short|not a readable Parquet)")
    os.truncate(folder / "data/metadata.json", 90)
    assert_refused(folder, "metadata.json: it is damaged, cut short")


def test_an_episode_that_lost_rows_is_refused(cartpole):
    folder, _ = cartpole("parquet")
    file = folder / "data/3/part-0.parquet"
    table = pq.read_table(file)
    pq.write_table(table.slice(0, 5), file)
    assert_refused(folder, "its last row is not the padding")
    pq.write_table(table.slice(5), file)
    assert_refused(folder, "steps, but its metadata says")


def test_parquet_episodes_are_not_taken_for_tables(cartpole, tmp_path):
    folder, _ = cartpole("parquet", name="group/played-v0")
    (folder.parent / "namespace_metadata.json").unlink()
    assert_refused(folder.parent, "one episode of a Minari dataset. Name each dataset's own folder")
    (folder / "data/metadata.json").unlink()
    assert_refused(folder, "which must have its metadata.json")


def test_links_and_extension_types_are_refused(cartpole, tmp_path):
    folder, _ = cartpole()
    shutil.copy(folder / "data/main_data.hdf5", tmp_path / "other.hdf5")
    with h5py.File(folder / "data/main_data.hdf5", "a") as file:
        del file["episode_2"]
        file["episode_2"] = h5py.ExternalLink(str(tmp_path / "other.hdf5"), "episode_2")
    assert_refused(folder, "episode 2: /episode_2 is a link")
    assert_refused(tmp_path / "other.hdf5", "part of a Minari dataset")
    folder, _ = cartpole("arrow", name="arrow-v0")
    schema = pa.schema([pa.field("observations", pa.binary(), metadata={"ARROW:extension:name": "some.pickle"})])
    pa.ipc.new_file(str(folder / "data/0/part-0.arrow"), schema).close()
    assert_refused(folder, "an Arrow extension type")
