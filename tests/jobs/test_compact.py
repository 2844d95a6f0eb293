import json
import os
import tempfile
import warnings
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow.parquet as pq
import pytest
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st
from ray.rllib.env.single_agent_episode import SingleAgentEpisode

import rlrecord
from rlrecord import compact, verify
from rlrecord.dataset.scan import Scan
from rlrecord.format.batch import Batch, Padding, Part
from rlrecord.format.parts import take_rows
from rlrecord.jobs.compaction import plan
from rlrecord.rllib.batches import from_rllib
from tests.format import strategies
from tests.jobs.recordings import record, steps
from tests.storage.steps import contents
from tests.support.cli import run_cli
from tests.support.footers import footer_of, validate_footers
from tests.support.numbered import dead_journal, leftovers
from tests.support.same import assert_same
from tests.support.slices import small_row_groups

ROW = ("policy_id", "writer_id", "batch_id", "agent_id", "eps_id", "t")


def table(path):
    return rlrecord.open(path).to_arrow().sort_by([(name, "ascending") for name in ROW])


def parts(path):
    return [part for batch in Scan.open(path).batches() for part in batch.parts]


def files(folder):
    return sorted(folder.rglob("*.parquet"))


def write(folder, *batches, **options):
    with rlrecord.Writer(folder, **options) as writer:
        for batch in batches:
            writer.write_batch(batch if isinstance(batch, Batch) else Batch([Part(batch)]))
    return folder


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return [record(tmp_path_factory.mktemp("run"), episodes) for episodes in (range(3), range(3, 6))]


def test_it_keeps_every_value_and_all_context(tmp_path, sources):
    before = list(map(contents, sources))
    result = run_cli("compact", *sources, tmp_path / "all", "--json")
    done = json.loads(result.stdout)
    assert (result.exit_code, done["rows"], done["files_before"], done["files"]) == (0, 6 * 8 * 4, 16, 2)
    assert table(tmp_path / "all") == table(sources)
    assert (list(map(contents, sources)), leftovers(tmp_path / "all")) == (before, [])
    for part in parts(tmp_path / "all"):
        assert_same(part.columns, steps(part.columns["eps_id"], part.columns["t"], 8))
    for where in ({"iteration": 2}, {"phase": "eval"}, {"agent_id": "b1"}):
        assert len(rlrecord.open(tmp_path / "all").filter(**where)) == len(rlrecord.open(sources).filter(**where))
    validate_footers(tmp_path / "all")
    assert verify(tmp_path / "all").problems == []
    compact(tmp_path / "all", tmp_path / "again")
    assert table(tmp_path / "again") == table(sources)


@pytest.mark.parametrize(("file_bytes", "group_bytes"), [(2**30, 2**30), (2**30, 8000), (8000, 2**30)])
def test_episodes_are_whole_in_files_and_row_groups(tmp_path, sources, monkeypatch, file_bytes, group_bytes):
    monkeypatch.setattr(plan, "ROW_GROUP_BYTES", group_bytes)
    compact(sources, tmp_path, file_bytes=file_bytes)
    opened = [pq.ParquetFile(file) for file in files(tmp_path / "policy=a")]
    groups = [file.read_row_group(group) for file in opened for group in range(file.num_row_groups)]
    assert (len(opened) > 1, len(groups) > len(opened)) == (file_bytes < 2**30, group_bytes < 2**30)
    for group in groups:
        assert group["t"].to_pylist() == list(range(8)) * (len(group) // 8)
        assert (group["eps_id"].to_numpy().reshape(-1, 16) == group["eps_id"].to_numpy()[::16, None]).all()
    assert table(tmp_path) == table(sources)


def test_an_episode_larger_than_a_file_goes_on_in_the_next(tmp_path):
    source = record(tmp_path / "run", [0], length=12, policies=["a"])
    assert compact(source, tmp_path / "all", file_bytes=1000).files > 2
    assert pd.read_parquet(tmp_path / "all")["t"].tolist() == list(range(12)) * 2


def test_drifting_schemas_become_one(tmp_path):
    batches = [
        {"x": np.array([1, 2], np.int32), "v": np.ones((2, 2), np.float32), "infos": [{"a": 1}, {}]},
        {
            "x": np.array([0.5]),
            "v": np.ones((1, 3), np.int8),
            "late": np.ones((1, 2)),
            "image": np.ones((1, 2000), np.uint8),
        },
        {"x": np.array([True]), "name": ["c"]},
    ]
    for batch in batches:
        write(tmp_path / "run", batch)
    assert [problem.kind for problem in verify(tmp_path / "run").problems] == ["schema"]
    assert compact(tmp_path / "run", tmp_path / "all", file_bytes=1).files == 3
    assert_same([part.columns for part in parts(tmp_path / "all")], batches)
    assert pl.read_parquet(tmp_path / "all")["x"].to_list() == [1, 2, 0.5, 1]
    assert pd.read_parquet(tmp_path / "all")["name"].notna().tolist() == [False, False, False, True]
    assert verify(tmp_path / "all").problems == []


@pytest.mark.parametrize("other", [["text"], np.array([2**53 + 1])], ids=["text", "a large int"])
def test_columns_that_fit_no_one_schema_stay_apart(tmp_path, other):
    batches = [{"x": np.array([0.5])}, {"x": other}]
    for batch in batches:
        write(tmp_path / "run", batch)
    with pytest.warns(rlrecord.RLRecordWarning, match=r"\['x'\].*fit no one schema"):
        compact(tmp_path / "run", tmp_path / "all")
    assert_same([part.columns for part in parts(tmp_path / "all")], batches)


def test_runs_that_describe_themselves_differently_keep_their_descriptions(tmp_path):
    for seed in (1, 2, 1):
        write(tmp_path / "run", {"seed": [seed]}, metadata={"seed": seed})
    compact(tmp_path / "run", tmp_path / "all")
    found = [
        (footer_of(file)["run"]["user"], pq.read_table(file)["seed"].to_pylist()) for file in files(tmp_path / "all")
    ]
    assert found == [({"seed": 1}, [1, 1]), ({"seed": 2}, [2])]


def test_frames_are_still_stored_once(tmp_path):
    frames = np.random.default_rng(0).integers(256, size=(2, 11, 40, 40), dtype=np.uint8)
    eps_id, t = np.tile([0, 1], 10), np.repeat(range(10), 2)
    write(tmp_path / "run", {"obs": frames[eps_id, t], "new_obs": frames[eps_id, t + 1], "eps_id": eps_id, "t": t})
    compact(tmp_path / "run", tmp_path / "all")
    assert pd.read_parquet(tmp_path / "all")["new_obs"].notna().tolist() == ([False] * 9 + [True]) * 2
    assert (rlrecord.open(tmp_path / "all").to_numpy()["new_obs"] == frames[:, 1:].reshape(20, 40, 40)).all()


def test_sequences_move_with_their_state(tmp_path):
    def batch(t, states):
        return {"eps_id": [0, 0, 1, 1], "t": [t, t + 1] * 2, "seq_lens": [2, 2], "state_in_0": np.array(states)}

    write(tmp_path / "run", batch(0, [[1.0], [2.0]]), batch(2, [[3.0], [4.0]]))
    compact(tmp_path / "run", tmp_path / "all")
    (part,) = parts(tmp_path / "all")
    assert part.columns["eps_id"].tolist() == [0] * 4 + [1] * 4
    assert (part.columns["seq_lens"].tolist(), part.columns["state_in_0"].tolist()) == ([2] * 4, [[1], [3], [2], [4]])


@pytest.mark.parametrize(
    "part",
    [
        Part({"eps_id": np.array([0, 9, 1, 1]), "seq_lens": np.array([1, 2])}, padding=Padding(2)),
        Part({"eps_id": np.array([0, 1, 0]), "seq_lens": np.array([3])}),
        Part({"eps_id": np.array([0, 1, 0]), "seq_lens": np.array([1, 0, 1, 1])}),
    ],
    ids=["padded", "a sequence over episodes", "an empty sequence"],
)
def test_parts_that_cannot_be_cut_come_back_as_written(tmp_path, part):
    compact(write(tmp_path / "run", Batch([part]), Batch([part])), tmp_path / "all")
    assert_same([(back.columns, back.padding) for back in parts(tmp_path / "all")], [(part.columns, part.padding)] * 2)


@pytest.mark.parametrize("keys", [("eps_id", "t"), ("eps_id",), ("t",), ()])
def test_the_trajectories_of_different_writers_stay_apart(tmp_path, keys):
    for start in (0, 0, 9):
        columns = {"eps_id": [0, 0, 0], "t": np.arange(3) + start}
        write(tmp_path / "run", {"rewards": np.ones(3) + start} | {key: columns[key] for key in keys})
    assert compact(tmp_path / "run", tmp_path / "all").files == 1
    before, after = (rlrecord.open(tmp_path / name).summary()[["length", "return"]] for name in ("run", "all"))
    assert sorted(after.values.tolist()) == sorted(before.values.tolist())


def test_journalled_rows_are_included(tmp_path):
    journal = dead_journal(tmp_path / "run", range(2))
    assert compact(tmp_path / "run", tmp_path / "all").rows == 10
    assert journal.exists()


def test_typed_infos_for_sql(tmp_path, sources):
    write(tmp_path / "late", Batch([Part(steps(9, [0], 1) | {"new_infos": [{"code": 0.5, "tags": ["x"]}]}, "a")]))
    paths = [*sources, tmp_path / "late"]
    assert run_cli("compact", *paths, tmp_path / "all", "--typed-infos").exit_code == 0
    query = f"""SELECT eps_id, "new_infos.code", "new_infos.5" FROM '{tmp_path}/all/policy=a/*.parquet'
        WHERE "new_infos.end.won" AND agent_id = 'a0' ORDER BY 1"""
    assert duckdb.sql(query).fetchall() == [(number, number * 1000 + 7.0, [1, 2]) for number in range(6)]
    late = pl.read_parquet(tmp_path / "all" / "policy=a").filter(eps_id=9)
    assert late.select("new_infos.code", "new_infos.tags").rows() == [(0.5, ["x"])]
    assert table(tmp_path / "all") == table(paths)
    assert set(rlrecord.open(tmp_path / "all").to_pandas()) == set(rlrecord.open(paths).to_pandas())
    assert verify(tmp_path / "all").problems == []


def test_typed_infos_have_checksums_too(tmp_path, sources):
    compact(sources, tmp_path, typed_infos=True)
    file = files(tmp_path)[0]
    metadata = pq.read_metadata(file)
    data = bytearray(file.read_bytes())
    data[metadata.row_group(0).column(metadata.num_columns - 1).data_page_offset + 3] ^= 1
    file.write_bytes(data)
    assert "'new_infos.end.won' of row group 0 fails its checksum" in verify(tmp_path).problems[0].message


def test_an_interrupted_run_leaves_nothing_and_a_second_doubles_nothing(tmp_path, sources):
    def interrupt(done, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        compact(sources, tmp_path / "all", progress=interrupt)
    assert os.listdir(tmp_path) == []
    first, second = (run_cli("compact", *sources, tmp_path / "all") for _ in range(2))
    assert (first.exit_code, second.exit_code) == (0, 1)
    assert "2, from 16" in first.stdout
    assert "already exists" in second.stderr
    assert table(tmp_path / "all") == table(sources)


def test_a_destination_inside_a_source_is_refused(sources):
    result = run_cli("compact", sources[0], sources[0] / "all")
    assert (result.exit_code, leftovers(sources[0])) == (1, [])
    assert "every step twice" in result.stderr


def test_damage_stops_it_unless_it_is_to_be_skipped(tmp_path):
    file = files(record(tmp_path / "run"))[0]
    file.write_bytes(file.read_bytes()[:-1])
    stopped = run_cli("compact", tmp_path / "run", tmp_path / "all")
    assert (stopped.exit_code, os.listdir(tmp_path)) == (1, ["run"])
    skipped = run_cli("compact", tmp_path / "run", tmp_path / "all", "--skip-damaged")
    assert file.name in stopped.stderr
    assert file.name in skipped.stderr
    assert len(rlrecord.open(tmp_path / "all")) == 96 - 12


def test_on_ray(tmp_path, ray_cluster):
    sources = [record(tmp_path / "run", length=4, policies=["a"])]
    result = run_cli("compact", *sources, tmp_path / "ray", "--ray", "--typed-infos")
    assert result.exit_code == 0, result.stderr
    compact(sources, tmp_path / "here", typed_infos=True)
    for on_ray, here in zip(files(tmp_path / "ray"), files(tmp_path / "here"), strict=True):
        assert pq.read_table(on_ray) == pq.read_table(here)


def test_damage_on_ray_is_told_as_it_is_here(tmp_path, ray_cluster):
    file = files(record(tmp_path / "run"))[0]
    data = bytearray(file.read_bytes())
    data[30] ^= 1
    file.write_bytes(data)
    result = run_cli("compact", tmp_path / "run", tmp_path / "all", "--ray")
    assert (result.exit_code, (tmp_path / "all").exists()) == (1, False)
    assert f"error: {file} is damaged: column 'obs'" in result.stderr


def rows_by_batch(path):
    """Each step's values in their own types, under its policy and the batch that it was first written in."""
    found = {}
    for chunk in Scan.open(path).chunks:
        batch_ids = iter(chunk.numpy(["batch_id"])["batch_id"].tolist())
        for decoded in chunk.parts():
            for kept in np.eye(decoded.rows, dtype=bool):
                step = take_rows(decoded, kept).part
                found.setdefault((str(step.policy_id), next(batch_ids)), []).append(step.columns)
    return dict(sorted(found.items()))


@pytest.mark.filterwarnings("ignore:Steps that do not follow each other")  # Random observations never do.
@pytest.mark.filterwarnings("ignore:The policies could not be given one schema")
@given(
    st.lists(strategies.batches(), min_size=1, max_size=4),
    st.sampled_from([1, 2**26]),
    st.booleans(),
    st.sampled_from([1, 2**23]),
)
@settings(max_examples=settings().max_examples // 3, phases=[Phase.generate])
def test_any_batches_keep_their_bits(batches, file_bytes, typed_infos, row_group_bytes):
    assume(any(batch.agent_steps() for batch in batches))
    with tempfile.TemporaryDirectory() as name, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The columns", rlrecord.RLRecordWarning)
        with small_row_groups(row_group_bytes):
            source = write(Path(name, "run"), *map(from_rllib, batches), max_file_bytes=1)
        compact(source, Path(name, "all"), file_bytes=file_bytes, typed_infos=typed_infos)
        assert_same(rows_by_batch(Path(name, "all")), rows_by_batch(source))
        validate_footers(Path(name, "all"))
        before, after = ({problem.kind for problem in verify(path).problems} for path in (source, Path(name, "all")))
        assert after <= before | {"schema"}


def test_a_written_episode_comes_back(tmp_path):
    episode = SingleAgentEpisode(observations=[0, 1, 2, 3], actions=[0, 1, 0], rewards=[1.0] * 3, len_lookback_buffer=1)
    with rlrecord.ParquetWriter(tmp_path / "run") as writer:
        writer.write(episode)
    compact(tmp_path / "run", tmp_path / "all")
    (found,) = rlrecord.open(tmp_path / "all").batches()
    assert (found.id_, found.observations.data, found.observations.lookback) == (episode.id_, [0, 1, 2, 3], 1)


@pytest.mark.slow
@pytest.mark.parametrize("is_new_stack", [False, True])
def test_a_real_multi_agent_run(tmp_path, ray_cluster, is_new_stack):
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.rllib.examples.envs.classes.multi_agent import MultiAgentCartPole

    config = (
        PPOConfig()
        .api_stack(enable_rl_module_and_learner=is_new_stack, enable_env_runner_and_connector_v2=is_new_stack)
        .environment(MultiAgentCartPole, env_config={"num_agents": 3})
        .multi_agent(policies={"p0", "p1"}, policy_mapping_fn=lambda agent, *_, **__: f"p{agent % 2}")
        .env_runners(num_env_runners=0, num_envs_per_env_runner=2, rollout_fragment_length=16)
        .training(train_batch_size=64, minibatch_size=32, num_epochs=1)
    )
    if not is_new_stack:
        config.training(model={"use_lstm": True, "lstm_cell_size": 4, "max_seq_len": 5, "fcnet_hiddens": [4]})
    algorithm = rlrecord.record(config, tmp_path / "run").build_algo()
    for _ in range(3):
        algorithm.train()
    algorithm.stop()
    compact(tmp_path / "run", tmp_path / "all")
    assert verify(tmp_path / "run").problems == verify(tmp_path / "all").problems == []
    assert table(tmp_path / "all") == table(tmp_path / "run")
    rows = pd.read_parquet(tmp_path / "all" / "policy=p0")
    assert (rows["eps_id"] != rows["eps_id"].shift()).sum() == rows["eps_id"].nunique() > 2


@pytest.mark.parametrize("source", ["ru*", "run/policy=default_policy", "run/*/*.parquet"])
def test_the_destination_is_not_inside_a_dataset_that_the_source_reaches_into(tmp_path, source):
    write(tmp_path / "run", {"rewards": [1.0]})
    with pytest.raises(rlrecord.ConfigError, match="every step twice"):
        compact(tmp_path / source, tmp_path / "run" / "merged")
    assert os.listdir(tmp_path / "run") == ["policy=default_policy"]


def test_a_journal_counts_with_its_size_on_disk_once(tmp_path):
    with rlrecord.Writer(tmp_path / "run") as writer:
        writer.write({"rewards": [1.0]}, policy_id="a")
        writer.write({"rewards": [1.0, 2.0]}, policy_id="b")
        (journal,) = tmp_path.rglob("*.journal")
        done = rlrecord.compact(tmp_path / "run", tmp_path / "merged", file_bytes=10**30)
        assert (done.files_before, done.bytes_before) == (1, journal.stat().st_size)
