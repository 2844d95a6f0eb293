"""What RLlib writes through Ray Data: `DatasetWriter`, and the new API stack's recorder."""

import os
import pickle
import zipfile

import msgpack
import msgpack_numpy
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from gymnasium import spaces
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.env.utils import infinite_lookback_buffer
from ray.rllib.offline import DatasetWriter, IOContext
from ray.rllib.offline.offline_env_runner import OfflineSingleAgentEnvRunner
from ray.rllib.policy.sample_batch import MultiAgentBatch

import rlrecord
from rlrecord.dataset.scan import Scan
from rlrecord.interchange.rllib_files.parsing.packed import pack
from rlrecord.spaces.documents import space_from_json
from tests.support.rllib_json import converted, one_by_one, sample_batch, steps
from tests.support.same import assert_same


@pytest.mark.parametrize("format", ["json", "parquet"])
def test_dataset_writer(tmp_path, ray_cluster, format):
    config = {"format": format, "path": str(tmp_path / "in"), "max_num_samples_per_file": 2}
    writer = DatasetWriter(IOContext(config={"output_config": config}), compress_columns=["obs"])
    writer.write(MultiAgentBatch({"a": sample_batch(2**60 + 1), "b": sample_batch(5)}, 3))
    writer.write(MultiAgentBatch({"a": sample_batch(2, 0, 4)}, 4))
    data = converted(tmp_path / "in")
    assert sorted(data.summary()[["policy_id", "eps_id", "length", "return"]].itertuples(index=False, name=None)) == [
        ("a", 2, 4, 8.0),
        ("a", 2**60 + 1, 3, 4.5),
        ("b", 5, 3, 4.5),
    ]
    assert_same(data.filter(policy_id="b").to_numpy()["obs"], sample_batch(5)["obs"])


@pytest.mark.parametrize(
    "options",
    [
        {"output_write_episodes": True},
        {"output_write_episodes": False},
        {"output_write_episodes": False, "output_compress_columns": []},
        pytest.param({"output_write_episodes": False, "output_write_method": "write_json"}, marks=pytest.mark.slow),
    ],
    ids=["episodes", "packed columns", "plain columns", "json"],
)
def test_the_new_stacks_recorder(tmp_path, ray_cluster, options):
    config = PPOConfig().environment("CartPole-v1").env_runners(num_env_runners=0, batch_mode="complete_episodes")
    config.debugging(seed=0).offline_data(output=str(tmp_path / "in"), **options)
    runner = OfflineSingleAgentEnvRunner(config=config)
    episodes = runner.sample(num_episodes=2)
    runner.stop()
    columns = converted(tmp_path / "in").to_numpy()
    assert len(columns["t"]) == sum(map(len, episodes))
    for episode in episodes:
        stored = {name: rows[columns["eps_id"] == episode.id_] for name, rows in columns.items()}
        assert_same(stored["obs"], np.array(episode.get_observations()[:-1]))
        assert_same(stored["new_obs"], np.array(episode.get_observations()[1:]))
        assert stored["actions"].tolist() == list(episode.get_actions())
        assert stored["t"].tolist() == list(range(len(episode)))
        assert stored["terminateds"].nonzero()[0].tolist() == [len(episode) - 1]
        np.testing.assert_allclose(stored["action_logp"], episode.get_extra_model_outputs("action_logp"), atol=1e-7)


def write_table(path, table):
    pq.write_table(table, path)
    return path


def episode_table(*states):
    return pa.table({"item": [msgpack.packb(state, default=msgpack_numpy.encode) for state in states]})


@pytest.mark.skipif(
    hasattr(infinite_lookback_buffer, "to_jsonable_if_needed"),
    reason="in this Ray, get_state() fails on an episode with a Dict space",
)
def test_an_episodes_chunks_keep_their_nesting_infos_and_spaces(tmp_path):
    space = spaces.Dict(a=spaces.Tuple((spaces.Discrete(9), spaces.Discrete(9))), b=spaces.Box(-1, np.inf, (2,)))
    episode = SingleAgentEpisode(observation_space=space, action_space=spaces.MultiDiscrete([2, 3]))
    observations = [{"a": (t, t + 1), "b": np.full(2, t, np.float32)} for t in range(5)]
    episode.add_env_reset(observations[0], {"at": 0})
    states = []
    for t in range(1, 5):
        episode.add_env_step(observations[t], np.array([1, 2]), 1.5, {"at": t}, truncated=t == 4)
        if t % 2 == 0:
            states.append(episode.get_state())
            episode = episode.cut(len_lookback_buffer=1) if t == 2 else None
    data = converted(write_table(tmp_path / "a.parquet", episode_table(*states)))
    columns = data.to_numpy()
    assert_same(columns["obs"]["a"], (np.arange(4), np.arange(1, 5)))
    assert columns["new_obs"]["b"][:, 0].tolist() == [1, 2, 3, 4]
    assert [info["at"] for info in (*columns["infos"], *columns["new_infos"])] == [0, 1, 2, 3, 1, 2, 3, 4]
    assert (columns["t"].tolist(), columns["truncateds"].tolist()) == ([0, 1, 2, 3], [False, False, False, True])
    described = Scan.open(tmp_path / "a.parquet.out").describe_policy("default_policy")
    assert space_from_json(described["observation_space"]) == space
    assert space_from_json(described["action_space"]) == spaces.MultiDiscrete([2, 3])


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def with_extension(table, name, rows, extension, metadata=b""):
    array = pa.array(rows)
    field = pa.field(
        name, array.type, metadata={"ARROW:extension:name": extension, "ARROW:extension:metadata": metadata}
    )
    return table.append_column(field, array)


@pytest.mark.parametrize("place", ["episode", "object column", "shape of a tensor"])
def test_no_pickle_in_a_table_is_run_even_with_rays_types_loaded(tmp_path, place):
    import ray.data  # noqa: F401

    harmless, table = MakesFolder(tmp_path / "marker"), pa.Table.from_pylist(one_by_one(steps()))
    table = {
        "episode": episode_table({"infos": np.array([harmless])}),
        "object column": with_extension(table, "x", [pickle.dumps(harmless)] * 3, "ray.data.arrow_pickled_object"),
        "shape of a tensor": with_extension(table, "x", [[1]] * 3, "ray.data.arrow_tensor", pickle.dumps(harmless)),
    }[place]
    with pytest.raises(rlrecord.ConversionError, match=r"row 1: .*posix\.mkdir"):
        converted(write_table(tmp_path / "a.parquet", table))
    assert not (tmp_path / "marker").exists()


def test_rays_own_column_types_are_read_also_from_an_archive(tmp_path):
    table = pa.Table.from_pylist(one_by_one(steps()))
    table = with_extension(table, "grid", [[1, 2, 3, 4]] * 3, "ray.data.arrow_tensor", pickle.dumps((2, 2)))
    table = with_extension(table, "infos", [pickle.dumps({1: (2,)})] * 3, "ray.data.arrow_pickled_object")
    ragged = [{"data": [1.5] * n, "shape": [n]} for n in (1, 2, 3)]
    table = with_extension(table, "ragged", ragged, "ray.data.arrow_variable_shaped_tensor", b"1")
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.write(write_table(tmp_path / "a.parquet", table), "a.parquet")
    columns = converted(tmp_path / "a.zip").to_numpy()
    assert (columns["grid"][2].tolist(), columns["infos"][0]) == ([[1, 2], [3, 4]], {1: (2,)})
    assert [row.tolist() for row in columns["ragged"]] == [row["data"] for row in ragged]


def test_one_bad_row_does_not_take_its_table_with_it(tmp_path):
    file = write_table(tmp_path / "a.parquet", pa.table({"item": [b"junk"]}))
    with pytest.raises(rlrecord.ConversionError, match="row 1: it is not an episode in msgpack"):
        converted(file)
    rows = one_by_one(steps(obs=[pack(np.ones(2, "f4")), pack(np.ones(2))[:40], pack(np.ones(2, "f4"))]))
    with pytest.warns(rlrecord.RLRecordWarning, match="1 bad line.*row 2"):
        assert converted(write_table(file, pa.Table.from_pylist(rows)), skip_bad=True).to_numpy()["t"].tolist() == [
            0,
            2,
        ]


@pytest.mark.parametrize("module_id", [["a"], {"a": 1}, b"\xff"], ids=["list", "struct", "bytes"])
def test_a_module_id_that_is_no_name_makes_a_bad_row(tmp_path, module_id):
    table = pa.Table.from_pylist(one_by_one(steps(module_id=[None, module_id, None])))
    file = write_table(tmp_path / "a.parquet", table)
    with pytest.raises(rlrecord.ConversionError, match=r"row 2: module_id is .*, but must be a string or an int"):
        converted(file)
    with pytest.warns(rlrecord.RLRecordWarning, match="1 bad line.*row 2"):
        assert converted(file, skip_bad=True).to_numpy()["t"].tolist() == [0, 2]
