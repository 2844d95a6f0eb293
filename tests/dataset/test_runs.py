"""Runs that share a folder stay apart in every query."""

import pickle

import pandas as pd
import polars as pl
import pytest

import rlrecord
from rlrecord.dataset.dataset import scan_of
from rlrecord.dataset.plain_scan import scan_from_plain, scan_to_plain
from rlrecord.storage.parquet.reading import ParquetFile
from tests.support.runs import episode, rewards, write_run

OLD = {
    "id": "old",
    "started": 10**15,
    "seed": 7,
    "env": "A",
    "algorithm": "PPO",
    "config": {"lr": 0.1, "net": {"n": 2}},
}
NEW = {"id": "new", "started": 2 * 10**15, "env": "B", "trial": "t1", "config": {"lr": 0.2}}
TWO, THREE = ({"action_space": {"type": "Discrete", "n": n}} for n in (2, 3))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("runs")
    write_run(path, OLD, [1, 2, 3], 10, policy=TWO)
    write_run(path, OLD, [2], 30, policy=THREE, policy_id="judge", phase="eval")
    write_run(path, NEW, [1], 20)
    return path


@pytest.fixture
def data(folder):
    return rlrecord.open(folder)


def test_runs_has_what_the_footers_say(data):
    runs = data.runs
    assert runs.astype(object).where(runs.notna(), None).to_dict("list") == {
        "run": ["old", "new"],
        "trial": [None, "t1"],
        "started": [pd.Timestamp(seconds, unit="s", tz="UTC") for seconds in (10**9, 2 * 10**9)],
        "steps": [8, 2],
        "env": ["A", "B"],
        "algorithm": ["PPO", None],
        "seed": [7, None],
        "config.lr": [0.1, 0.2],
        "config.net.n": [2, None],
    }
    assert list(runs)[:7] == ["run", "trial", "started", "steps", "env", "algorithm", "seed"]


@pytest.mark.parametrize(
    ("filters", "steps"),
    [
        ({"iteration": 1}, {"old": 2, "new": 2}),
        ({"phase": "eval"}, {"old": 2}),
        ({"where": {"rewards": 21.0, "t": 0}}, {"new": 1}),
        ({"iteration": 9}, {}),
    ],
)
def test_runs_follows_the_filters(data, filters, steps):
    assert data.filter(**filters).runs[["run", "steps"]].values.tolist() == [list(item) for item in steps.items()]


def test_files_without_a_run_are_grouped_by_trial(tmp_path):
    write_run(tmp_path, {"env": "A", "started": "yesterday", "config": "mine"}, [1])
    write_run(tmp_path, {"env": "B"}, [2])
    for trial in "aba":
        write_run(tmp_path, {"trial": trial}, [1])
    data = rlrecord.open(tmp_path)
    assert data.runs[["run", "steps"]].values.tolist() == [["unnamed", 4], ["b", 2], ["a", 4]]
    assert (data.runs["env"][0], data.runs["started"][0]) == ("A, B", data.to_pandas()["written_at"].min())


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ({"run": "old"}, [11, 12, 13, 32]),
        ({"run": -1}, [21]),
        ({"run": [-2, "new"], "iteration": 1}, [11, 21]),
        ({"run": []}, []),
        ({"iteration": -1}, [21]),
        ({"iteration": -2}, []),
        ({"iteration": [1, 3, -1]}, [21]),
        ({"iteration": range(1, 3)}, [11, 12, 21, 32]),
        ({"run": "old", "iteration": [1, -1]}, [11, 13]),
        ({"run": -2, "iteration": -2}, [12, 32]),
        ({"run": ["new", "old"], "iteration": -1}, [21]),
        ({"phase": "eval", "iteration": -1}, []),
        ({"run": "old", "phase": "eval", "iteration": -1}, [32]),
    ],
    ids=str,
)
def test_a_filter_keeps_these_steps_also_after_pickling(data, filters, expected):
    chosen = data.filter(**filters)
    for each in (chosen, pickle.loads(pickle.dumps(chosen))):
        assert (rewards(each), len(each)) == (expected, 2 * len(expected))
        assert sorted(each.summary()["return"] / 2) == expected
        assert sorted(part.columns["rewards"][0] for b in scan_of(each).batches() for part in b.parts) == expected


def test_a_later_filter_counts_among_the_runs_that_are_left(data):
    assert rewards(data.filter(run="old").filter(iteration=-1)) == [13]
    assert rewards(data.filter(phase="eval").filter(iteration=-1)) == [32]
    assert rewards(data.filter(phase="eval").filter(run=-1)) == [32]
    assert len(data.filter(run="old").filter(run="new")) == len(data.filter(iteration=9).filter(run=-1)) == 0


def test_a_pickle_without_the_key_has_every_run(data):
    plain = scan_to_plain(scan_of(data))
    del plain["runs"]
    assert scan_from_plain(plain).rows == 10


def test_a_run_in_a_journal_is_pickled_and_outlives_it(tmp_path):
    write_run(tmp_path, "old", [1, 2], 10)
    with rlrecord.Writer(tmp_path) as writer:
        writer.describe(run={"id": "live"})
        writer.write(episode(21), iteration=1)
        pickled = pickle.dumps(rlrecord.open(tmp_path).filter(iteration=-1))
    assert pickle.loads(pickled).to_pandas(["run", "rewards"]).values.tolist() == [["live", 21]] * 2


@pytest.mark.parametrize("run", ["odl", 0, True, -3, ["old", "odl"]], ids=str)
def test_an_unknown_run_is_refused_with_those_that_exist(data, run):
    with pytest.raises(rlrecord.QueryError, match="oldest first: 'old', 'new'"):
        data.filter(run=run)
    with pytest.raises(rlrecord.QueryError, match="oldest first: 'old', 'new'"):
        data.filter(where={"run": run})


def test_the_run_that_wrote_last_is_the_newest_also_after_compacting(tmp_path):
    # Compacting joins the first run's two batches into one part, which states the time of the earlier.
    write_run(tmp_path / "runs", OLD, [1], 10)
    write_run(tmp_path / "runs", NEW, [1, 2], 20)
    write_run(tmp_path / "runs", OLD, [1], 30)
    rlrecord.compact(tmp_path / "runs", tmp_path / "compact")
    for data in (rlrecord.open(tmp_path / "runs"), rlrecord.open(tmp_path / "compact")):
        assert data.runs["run"].tolist() == ["new", "old"]
        assert rewards(data.filter(iteration=-1)) == rewards(data.filter(run=-1)) == [11, 31]
        with pytest.warns(rlrecord.RLRecordWarning, match="only the newest, 'old'"):
            assert data.metadata["env"] == "A"


def test_a_writer_that_went_back_is_warned_of_but_not_one_that_lags(tmp_path, recwarn):
    write_run(tmp_path / "back", "a", [1, 2, 3, 2])
    with pytest.warns(rlrecord.RLRecordWarning, match="went back"):
        rlrecord.open(tmp_path / "back").filter(iteration=-1)
    with rlrecord.Writer(tmp_path / "lag", run="a") as slow:
        slow.write(episode(1), iteration=1)
        write_run(tmp_path / "lag", "a", [1, 2])
        slow.write(episode(1), iteration=1)
    assert rewards(rlrecord.open(tmp_path / "lag").filter(iteration=-1)) == [2]
    assert not recwarn.list


def test_where_is_not_taken_for_run_or_iteration(tmp_path):
    write_run(tmp_path, "a", [1, 2])
    write_run(tmp_path, "b", [1])
    data = rlrecord.open(tmp_path)
    assert [trajectory.run for trajectory in data.episodes()] == ["a", "a", "b"]
    with pytest.raises(rlrecord.QueryError, match="Give the run as run="):
        data.filter(where={"run": "a"}, iteration=-1)
    with pytest.raises(rlrecord.QueryError, match="Give iteration=-1"):
        data.filter(where={"iteration": -1})


def test_a_run_that_went_back_is_warned_of(tmp_path):
    write_run(tmp_path, "a", [1, 2, 3])
    write_run(tmp_path, "a", [2], 10)
    with pytest.warns(rlrecord.RLRecordWarning, match="'a' went back to a lower iteration after 3") as caught:
        assert rewards(rlrecord.open(tmp_path).filter(iteration=-1)) == [3]
    assert caught[0].filename == __file__
    write_run(tmp_path, "a", [3, 4], 10)
    assert rewards(rlrecord.open(tmp_path).filter(iteration=-1)) == [14]


def test_footers_alone_answer(data, monkeypatch):
    monkeypatch.setattr(ParquetFile, "read", pytest.fail)
    assert (len(data.filter(iteration=-1)), len(data.filter(run=-2)), len(data.runs)) == (2, 8, 2)


def test_tables_have_the_run_on_request(data):
    expected = {(run, reward) for run, all_of in (("old", [11, 12, 13, 32]), ("new", [21])) for reward in all_of}
    names = ["run", "rewards"]
    tables = [data.to_pandas(names), data.to_numpy(names), data.to_arrow(names).to_pydict()]
    for table in (*tables, data.to_polars(names).collect()):
        assert set(zip(table["run"], table["rewards"], strict=True)) == expected
    assert set(zip(data.summary()["run"], data.summary()["return"] / 2, strict=True)) == expected
    assert data.to_polars(names).filter(pl.col("run") == "new").collect()["rewards"].to_list() == [21, 21]
    assert rewards(data.filter(where={"run": "new"})) == [21]
    nothing = data.filter(iteration=9)
    assert len(nothing.to_numpy("run")["run"]) == len(nothing.to_pandas("run")) == len(nothing.to_arrow("run")) == 0
    assert "run" not in {*data.columns, *data.to_pandas(), *data.to_numpy(), *data.to_arrow().column_names}


def test_ray_data_has_the_run_on_request(data, ray_cluster):
    assert data.filter(run=-1).to_ray(["run", "rewards"]).take_all() == [{"run": "new", "rewards": 21}] * 2


def test_a_column_of_the_users_keeps_the_name_run(tmp_path):
    write_run(tmp_path, "a", [1], columns={"run": ["x", "y"]})
    write_run(tmp_path, "b", [2])
    data = rlrecord.open(tmp_path)
    assert data.to_arrow("run")["run"].to_pylist() == data.to_numpy("run")["run"].tolist() == ["x", "y", None, None]
    assert data.to_pandas()["run"].dropna().tolist() == ["x", "y"]
    assert data.summary()["run"].tolist() == ["a", "b"]
    assert len(data.filter(where={"run": "x"})) == 1
    with pytest.raises(rlrecord.QueryError, match="no column 'run'"):
        data.filter(run="b").to_pandas("run")


def test_metadata_describes_one_run_and_says_so(data):
    with pytest.warns(rlrecord.RLRecordWarning, match=r"2 runs.*only the newest, 'new'.*`runs`"):
        assert (data.metadata["env"], data.metadata["policies"]) == ("B", {"default_policy": {}})
    with pytest.warns(rlrecord.RLRecordWarning, match="only the newest, 'new'"):
        assert data.filter(iteration=9).metadata["env"] == "B"
    assert data.filter(run="old").metadata["policies"] == {"default_policy": TWO, "judge": THREE}
    assert data.filter(run="old", iteration=9).metadata["env"] == "A"


def test_a_policy_is_described_within_a_run(data):
    described = [scan_of(data.filter(run=run)).describe_policy("default_policy") for run in ("old", "new")]
    assert described == [TWO, {}]


def test_iterations_of_different_runs_are_not_joined_in_silence(data):
    with pytest.warns(rlrecord.RLRecordWarning, match="runs have different iterations"):
        assert data.iterations == [1, 2, 3]
    assert data.filter(iteration=1).iterations == data.filter(run=-1).iterations == [1]
    assert repr(data).endswith(", 2 runs>")
    assert repr(data.filter(run="old")).endswith(", iterations 1 to 3>")
