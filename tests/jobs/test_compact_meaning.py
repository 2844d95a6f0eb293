"""`compact` gives a folder one schema for other programs, and changes no row's values, run or meaning."""

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow.parquet as pq
import pytest

import rlrecord
from rlrecord.dataset.scan import Scan
from rlrecord.spaces.documents import space_to_json
from tests.storage.test_meaning import TORQUE, footers
from tests.support.footers import validate_footers
from tests.support.same import assert_same

LOGITS = np.float32([[0.5, -0.5], [1, 2]])
HEURISTIC = {"obs": np.ones((2, 3), np.uint8), "actions": [0, 1], "score": [1, 2], "infos": [{"hp": 1}, {"hp": 2}]}
MAIN = {
    "obs": np.full((2, 4), 0.5, np.float32),
    "actions": [1, 1],
    "score": [0.5, 1.5],
    "action_dist_inputs": LOGITS,
    "camera": np.full((2, 40, 40), 7, np.uint8),
    "infos": [{"hp": 0.5, "won": True}, {"hp": 1.5, "won": False}],
    "new_infos": [{}, {}],
}


def write(path, **policies):
    with rlrecord.Writer(path) as writer:
        for policy_id, columns in policies.items():
            writer.write(columns, policy_id=policy_id)


def parts(path):
    return {part.policy_id: part.columns for batch in Scan.open(path).batches() for part in batch.parts}


@pytest.mark.parametrize(
    "read",
    [
        pd.read_parquet,
        lambda folder: pl.read_parquet(folder).to_pandas(),
        lambda folder: duckdb.sql(f"from '{folder}/*/*.parquet'").df(),
    ],
    ids=["pandas", "polars", "duckdb"],
)
@pytest.mark.parametrize("other", ["heuristic", "scripted"])
def test_other_programs_read_every_policys_columns(tmp_path, read, other):
    write(tmp_path / "old", main=MAIN, **{other: HEURISTIC})
    rlrecord.compact(tmp_path / "old", tmp_path / "new", typed_infos=True)
    frame = read(tmp_path / "new")
    main, rest = frame[frame.policy_id == "main"], frame[frame.policy_id == other]
    assert np.stack(main.action_dist_inputs).tolist() == LOGITS.tolist()
    assert rest.action_dist_inputs.isna().all() and rest["infos.won"].isna().all()
    assert (main["infos.won"].tolist(), bytes(main.camera.iloc[0])) == ([True, False], b"\x07" * 1600)
    assert (np.stack(main.obs).tolist(), np.stack(rest.obs).tolist()) == ([[0.5] * 4] * 2, [[1] * 3] * 2)
    for name in ("score", "infos.hp"):
        assert (main[name].tolist(), rest[name].tolist()) == ([0.5, 1.5], [1, 2])


def test_each_policy_reads_back_as_it_was_also_when_compacted_twice(tmp_path):
    write(tmp_path / "0", heuristic=HEURISTIC, main=MAIN)
    for old, new in ((tmp_path / "0", tmp_path / "1"), (tmp_path / "1", tmp_path / "2")):
        rlrecord.compact(old, new)
        assert_same(parts(new), parts(old))
        for policy_id in ("heuristic", "main"):
            before, after = (rlrecord.open(path).filter(policy_id=policy_id) for path in (old, new))
            assert_same(after.to_numpy(), before.to_numpy())
        assert len({frozenset(pq.read_schema(file)) for file in new.rglob("*.parquet")}) == 1
        assert rlrecord.verify(new).ok and not rlrecord.verify(new).notes
        validate_footers(new)


def test_columns_that_cannot_agree_are_named_and_the_others_still_do(tmp_path):
    odd = {"actions": np.float32([[0.5], [1]]), "score": [2**60, 1], "infos": [{"hp": "low"}, {}]}
    write(tmp_path / "old", heuristic=HEURISTIC | odd, main=MAIN)
    with pytest.warns(rlrecord.RLRecordWarning, match="'actions' is .* 'score' is int64 for 'heuristic' .* 'infos.hp'"):
        rlrecord.compact(tmp_path / "old", tmp_path / "new", typed_infos=True)
    assert_same(parts(tmp_path / "new"), parts(tmp_path / "old"))
    first, second = (set(pq.read_schema(file)) for file in (tmp_path / "new").rglob("*.parquet"))
    assert {field.name for field in first ^ second} == {"actions", "score", "infos.hp"}


def test_runs_keep_their_rows_their_order_and_their_meaning(tmp_path):
    steps = {"obs": [0.0, 1.0], "actions": np.float32([[0.5], [0.5]]), "rewards": [1.0, 1.0], "eps_id": [0, 0]}
    of_env = {"env_obs": [5.0, 6.0], "new_env_obs": [6.0, 7.0], "actions_for_env": np.float32([[-1], [-2]])}
    normalized = {"action_space": space_to_json(TORQUE), "transforms": {"normalized_actions": True}}
    with rlrecord.Writer(tmp_path / "old") as writer:
        writer.write(steps | {"t": [0, 1]})
        writer.describe(run={"id": "a", "seed": 1, "config": {"lr": 0.1}}, policies={"default_policy": normalized})
        writer.write(steps | {"t": [2, 3]})
        with rlrecord.Writer(tmp_path / "old", run="b", action_space=TORQUE) as other:
            other.write(steps | of_env | {"t": [4, 5]})
        writer.write(steps | {"t": [4, 5]})
    for old, new in ((tmp_path / "old", tmp_path / "new"), (tmp_path / "new", tmp_path / "again")):
        rlrecord.compact(old, new)
        data = rlrecord.open(new)
        pd.testing.assert_frame_equal(data.runs, rlrecord.open(old).runs)
        assert data.runs.run.tolist() == ["unnamed", "b", "a"]
        assert {f.run_id: f.policy for f in footers(new)} == {f.run_id: f.policy for f in footers(old)}
        expected = {"unnamed": ([0.5] * 2, [0, 1]), "a": ([1] * 4, [0, 1] * 2), "b": ([-1, -2], [5, 6])}
        for run, (actions, obs) in expected.items():
            of_run = data.filter(run=run)
            assert (of_run.env_actions().ravel().tolist(), of_run.env_observations().tolist()) == (actions, obs)
        assert sorted(data.summary()["length"]) == [2, 2, 4]
        assert "schema" not in {problem.kind for problem in rlrecord.verify(new).problems}
        assert pd.read_parquet(new).new_env_obs.dropna().tolist() == [6, 7]


def test_the_writers_of_one_named_run_share_a_file(tmp_path):
    for t in range(2):
        with rlrecord.Writer(tmp_path / "old", run="a") as writer:
            writer.write({"eps_id": [0], "t": [t]})
    assert rlrecord.compact(tmp_path / "old", tmp_path / "new").files == 1
    assert footers(tmp_path / "new")[0].run["started"] == footers(tmp_path / "old")[0].run["started"]


def test_a_job_that_fails_leaves_no_parent_folders(tmp_path):
    with pytest.raises(rlrecord.DatasetNotFoundError):
        rlrecord.compact(tmp_path / "absent", tmp_path / "a" / "b" / "new")
    assert list(tmp_path.iterdir()) == []
