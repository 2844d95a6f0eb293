import numpy as np
import pytest
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.policy.sample_batch import MultiAgentBatch

import rlrecord
from rlrecord.dataset.scan import Scan
from rlrecord.interchange.rllib_files import export
from rlrecord.interchange.rllib_files.export import export_rllib_json
from rlrecord.rllib.batches import from_rllib
from tests.support import old_stack
from tests.support.algorithms import built
from tests.support.cli import run_cli
from tests.support.rllib_json import converted, read_with_rllib, sample_batch
from tests.support.same import assert_same


def exported(tmp_path, *batches):
    with rlrecord.Writer(tmp_path / "run") as writer:
        for batch in batches:
            writer.write_batch(from_rllib(batch))
    export_rllib_json(Scan.open(tmp_path / "run"), tmp_path / "json")
    return read_with_rllib(tmp_path / "json")


def test_json_reader_gets_each_batch_and_converting_back_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "_FILE_BYTES", 1)
    others = {
        "obs": {"image": np.ones((3, 40, 40), np.uint8), "pair": (np.arange(3), np.ones((3, 2), np.float32))},
        "actions": (np.arange(3), np.arange(3)),
        "value": np.array([np.nan, np.inf, 0.1]),
        "infos": np.array([{"a": 1}, {}, {"b": [1.5]}]),
        "new_infos": np.array([{}, {"b": [1.5]}, {"won": True}]),
    }
    batches = [sample_batch(2**62 + n, **others) for n in (1, 2)]
    found = exported(tmp_path, *batches)
    assert len(found) == len(list((tmp_path / "json").iterdir())) == 2
    back = converted(tmp_path / "json").to_numpy()
    for name, expected in batches[1].items():
        np.testing.assert_equal(found[1][name], expected, name)
    assert_same(found[1]["obs"], others["obs"])
    assert back["new_infos"].tolist() == others["new_infos"].tolist() * 2
    assert_same(back["actions"], (np.tile(np.arange(3), 2),) * 2)


def test_policies_and_sequences(tmp_path):
    sequences = {"seq_lens": np.array([2, 1]), "state_in_0": np.ones((2, 4), np.float32)}
    padded = sample_batch(1, **sequences).right_zero_pad(4)
    (found,) = exported(tmp_path, MultiAgentBatch({"a": padded, "b": sample_batch(1, 0, 2)}, 5))
    assert (found.env_steps(), found["a"].count, found["b"].count) == (5, 3, 2)
    assert (found["a"]["t"].tolist(), found["a"]["state_in_0"].shape) == ([0, 1, 2], (2, 4))


def test_agents_of_one_policy_survive_the_round_trip(tmp_path):
    with rlrecord.Writer(tmp_path / "run") as writer:
        writer.write(dict(sample_batch(1, t=np.array([0, 0, 1]))), agent_id=["x", "y", "x"])
    export_rllib_json(Scan.open(tmp_path / "run"), tmp_path / "a.json")
    assert converted(tmp_path / "a.json").to_numpy()["agent_id"].tolist() == ["x", "y", "x"]


def test_columns_that_only_some_batches_have_are_left_out_with_a_warning(tmp_path):
    with pytest.warns(rlrecord.RLRecordWarning, match="Left out extra"):
        first, second = exported(tmp_path, sample_batch(1, extra=np.ones(3)), sample_batch(2))
    assert first.keys() == second.keys()


def test_nothing_is_overwritten_or_left_half_written(tmp_path):
    exported(tmp_path, sample_batch())
    scan = Scan.open(tmp_path / "run")
    with pytest.raises(rlrecord.ConfigError, match="not an empty folder"):
        export_rllib_json(scan, tmp_path / "json")

    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        export_rllib_json(scan, tmp_path / "a.json", advance=interrupt)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["json", "run"]


def test_stock_bc_learns_from_the_commands_export(tmp_path, ray_cluster):
    infos = {name: np.array([None, {"a": 1}] * 500) for name in ("infos", "new_infos")}
    with rlrecord.Writer(tmp_path / "run") as writer:
        for seed, agent in enumerate("xy"):
            writer.write(old_stack.scripted([20] * 50, seed=seed, **infos), agent_id=agent)
    assert run_cli("export", tmp_path / "run", "-o", tmp_path / "json", "--format", "rllib-json").exit_code == 0
    config = old_stack.old_stack(BCConfig, lr=0.02).offline_data(input_=str(tmp_path / "json"))
    config.environment(observation_space=old_stack.OBSERVATIONS, action_space=old_stack.CHOICES)
    with built(config) as algorithm:
        for _ in range(30):
            algorithm.train()
        obs = old_stack.scripted([200], seed=9)["obs"]
        assert (old_stack.greedy(algorithm, obs) == old_stack.teacher(obs)).mean() > 0.9
