"""`ParquetWriter` by itself, and through `output_to` on the old API stack."""

import numpy as np
import pytest
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.offline import IOContext, JsonWriter, OutputWriter
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch

import rlrecord
from rlrecord.format.batch import Batch, Part
from tests.support.algorithms import built
from tests.support.logging_envs import Walk
from tests.support.recordings import assert_true_to_log, tiny
from tests.support.same import assert_same


def batch(rows=3):
    obs = np.arange(3 * rows, dtype=np.float32).reshape(rows, 3)
    return SampleBatch({"obs": obs, "actions": np.ones(rows, np.int32), "infos": np.array([{0: {"a": 1}}] * rows)})


def test_by_itself_it_stores_exactly_what_it_is_given(tmp_path):
    given = [batch(), MultiAgentBatch({"a": batch(2), "b": batch(5)}, 5)]
    with rlrecord.ParquetWriter(tmp_path) as writer:
        assert isinstance(writer, OutputWriter)
        for own in given:
            writer.write(own)
        assert len(rlrecord.open(tmp_path)) == 10
        writer.flush()
        assert len(list(tmp_path.rglob("*.parquet"))) == 3
    writer.close()
    assert writer.closed
    assert "ParquetWriter" in repr(writer)
    assert_same(list(rlrecord.open(tmp_path).batches()), given)
    with pytest.raises(rlrecord.WriteError, match="closed"):
        writer.write(batch())


def test_parts_that_share_a_policy_all_come_back(tmp_path):
    def part(policy_id, *obs):
        return Part({"obs": {"x": np.array(obs)}, "infos": [{"x": x} for x in obs]}, policy_id)

    with rlrecord.Writer(tmp_path) as writer:
        writer.write_batch(Batch([part("a", 1, 2), part("b", 3), part("a", 4)]))
        writer.write_batch(Batch([part("a", 5), part("a", 6.5)]))
    batches = rlrecord.open(tmp_path).batches()
    first = next(batches).policy_batches
    assert first["a"]["obs"]["x"].tolist() == [info["x"] for info in first["a"]["infos"]] == [1, 2, 4]
    assert (first["a"].count, first["b"].count) == (3, 1)
    with pytest.raises(rlrecord.QueryError, match=r"policy 'a' that differ .* batches\(plain=True\)"):
        next(batches)


def test_a_refused_batch_leaves_the_writer_usable(tmp_path):
    uneven = batch()
    uneven["rewards"] = np.zeros(2)
    with rlrecord.ParquetWriter(tmp_path) as writer:
        writer.write(batch())
        with pytest.raises(rlrecord.BatchError, match="obs has 3 rows but rewards has 2"):
            writer.write(uneven)
        with pytest.raises(rlrecord.BatchError, match="found list"):
            writer.write([1])
        writer.write(batch())
    assert_same(list(rlrecord.open(tmp_path).batches()), [batch(), batch()])


@pytest.mark.parametrize(("options", "files"), [({}, 2), ({"max_file_bytes": 2**20}, 1)])
def test_the_context_gives_the_logdir_the_phase_and_the_file_size(options, files, tmp_path):
    config = PPOConfig().offline_data(output_max_file_size=1)
    config.in_evaluation = True
    with rlrecord.ParquetWriter("logdir", IOContext(str(tmp_path), config), **options) as writer:
        writer.write(batch())
        writer.write(batch())
    assert len(list(tmp_path.rglob("*.parquet"))) == files
    assert len(rlrecord.open(tmp_path).filter(phase="eval")) == 6


def test_bad_paths_are_reported_at_once(tmp_path):
    (tmp_path / "file").touch()
    for make in (rlrecord.ParquetWriter, rlrecord.output_to):
        with pytest.raises(rlrecord.WriteError, match="Choose a folder"):
            make(tmp_path / "file")
    with pytest.raises(rlrecord.ConfigError, match="Give a real path"):
        rlrecord.ParquetWriter("logdir")


@pytest.mark.usefixtures("ray_cluster")
@pytest.mark.filterwarnings("ignore:The columns .* differ")  # The batch written by hand has columns of its own.
@pytest.mark.parametrize("how", ["output_to", "function"])
def test_on_a_live_worker_it_stores_what_the_env_reported(how, tmp_path):
    run = tmp_path / "run"
    output = rlrecord.output_to(run) if how == "output_to" else lambda ioctx: rlrecord.ParquetWriter(run, ioctx)
    config = tiny("old", Walk, tmp_path / "log", envs=2).offline_data(output=output, output_write_episodes=False)
    with built(config) as algorithm:
        algorithm.train()
        algorithm.train()
        assert len(assert_true_to_log(run, tmp_path / "log", missing=2)) == 40
        algorithm.env_runner.output_writer.write(batch())
    assert {path.suffix for path in run.rglob("*") if path.is_file()} == {".parquet"}
    assert_same(list(rlrecord.open(run).batches())[-1], batch())


@pytest.mark.usefixtures("ray_cluster")
def test_offline_input_passes_through_output_to_but_record_takes_env_steps_only(tmp_path):
    with built(tiny("old", Walk)) as algorithm:
        JsonWriter(str(tmp_path / "json")).write(algorithm.env_runner.sample()["default_policy"])

    def offline():
        config = tiny("old", Walk, config=BCConfig().training(train_batch_size=20))
        config.evaluation(evaluation_interval=1, evaluation_duration=1, evaluation_config={"input": "sampler"})
        return config.offline_data(input_=str(tmp_path / "json"), output_write_episodes=False)

    configs = {
        "passed": offline().offline_data(output=rlrecord.output_to(tmp_path / "passed")),
        "recorded": rlrecord.record(offline(), tmp_path / "recorded"),
    }
    for name, config in configs.items():
        with built(config) as algorithm:
            algorithm.env_runner.sample()
            algorithm.evaluate()
        phases = rlrecord.open(tmp_path / name).to_numpy("phase")["phase"].tolist()
        assert phases.count("train") == (20 if name == "passed" else 0)
        assert phases.count("eval") in (5, 6, 7)
