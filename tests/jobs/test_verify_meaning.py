"""What `verify` calls a repeat, and what it says of policies whose columns differ."""

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pytest

import rlrecord
from tests.support.cli import run_cli


def walk(cells, eps_id=0, steps=slice(None)):
    """An episode of a gridworld that ends in cell 9."""
    cells = np.array(cells)
    columns = {"obs": cells, "actions": np.diff(cells, append=9), "t": np.arange(len(cells))}
    columns |= {"eps_id": np.full(len(cells), eps_id), "terminateds": columns["t"] == len(cells) - 1}
    return {name: column[steps] for name, column in columns.items()}


def kinds(path, *batches, **run):
    with rlrecord.Writer(path) as writer:
        writer.describe(run=run)
        for batch in batches:
            writer.write(batch)
    report = rlrecord.verify(path)
    return [finding.kind for finding in report.problems + report.notes]


LEFT, RIGHT, FAR = [0, 1, 4, 8], [0, 3, 4, 8], [20, 21, 22, 23]


@pytest.mark.parametrize(
    ("batches", "expected"),
    [
        ([walk(LEFT), walk(RIGHT)], ["id"]),
        ([walk(LEFT), walk(RIGHT), walk(RIGHT), walk(LEFT, steps=slice(1))], ["id"]),
        ([walk(LEFT), walk(FAR, steps=slice(2, None))], ["id", "start"]),
        ([walk(LEFT), walk(RIGHT, 1), walk(LEFT, 2)], []),
        ([walk(LEFT), walk(RIGHT, 1), walk(LEFT)], ["repeat"]),
        ([walk(LEFT), walk(FAR), walk(LEFT), walk(FAR)], ["repeat", "repeat", "id"]),
        ([walk(LEFT), walk(RIGHT), walk(RIGHT, steps=slice(1, None))], ["repeat", "id"]),
        ([walk(LEFT, steps=slice(2, None)), walk(LEFT)], ["repeat", "start"]),
    ],
    ids=[
        "the same last step",
        "a small env plays an episode twice",
        "the end of another episode",
        "equal episodes with their own ids",
        "an episode twice",
        "a batch of episodes twice",
        "the end of an episode twice",
        "the end, and then all of it",
    ],
)
def test_only_a_repeat_is_called_one(tmp_path, batches, expected):
    assert kinds(tmp_path, *batches) == expected


def test_observations_may_have_any_name(tmp_path):
    episodes = [{"state" if name == "obs" else name: rows for name, rows in walk(LEFT).items()} for _ in range(2)]
    assert kinds(tmp_path / "same", *episodes) == ["repeat"]
    assert kinds(tmp_path / "other", episodes[0], episodes[1] | {"state": np.array(FAR)}) == ["id"]


def test_runs_are_checked_apart(tmp_path):
    assert kinds(tmp_path, walk(LEFT), walk(FAR, 1, slice(1)), id="a") == []
    assert kinds(tmp_path, walk(LEFT), walk(FAR, 1, slice(3, None)), id="b") == ["start"]


def write_policies(path, **columns_by_policy):
    with rlrecord.Writer(path) as writer:
        for policy, columns in columns_by_policy.items():
            writer.write(walk(LEFT) | columns, policy_id=policy)
    result = run_cli("verify", path)
    assert result.exit_code == 0
    (note,) = rlrecord.verify(path).notes
    assert (note.kind, f"note: {note.message}" in result.stdout) == ("policies", True)
    return note.message


def test_a_column_that_one_policy_lacks_is_noted(tmp_path):
    message = write_policies(tmp_path, heuristic={}, main={"action_dist_inputs": np.ones((4, 2), np.float32)})
    assert "'action_dist_inputs' only in 'main', not in 'heuristic'" in message
    assert "run rlrecord compact" in message
    assert "action_dist_inputs" not in pd.read_parquet(tmp_path)
    assert "action_dist_inputs" not in duckdb.sql(f"FROM '{tmp_path}/*/*.parquet'").columns
    with pytest.raises(pl.exceptions.SchemaError, match="extra column"):
        pl.read_parquet(tmp_path)
    assert rlrecord.verify(tmp_path / "policy=main").notes == []


def test_compact_is_the_remedy_where_it_is_named(tmp_path):
    small, large = {"goal": np.ones((4, 2), np.int8)}, {"goal": np.ones((4, 3), np.float32), "logits": np.ones((4, 2))}
    assert "run rlrecord compact" in write_policies(tmp_path / "run", a=small, b=large | {"infos": [{}] * 4})
    rlrecord.compact(tmp_path / "run", merged := tmp_path / "merged")
    assert rlrecord.verify(merged).notes == []
    for frame in (pd.read_parquet(merged), pl.read_parquet(merged), duckdb.sql(f"FROM '{merged}/*/*.parquet'")):
        assert (len(frame), "logits" in frame.columns) == (8, True)


def test_types_that_compact_cannot_join_are_to_be_read_apart(tmp_path):
    message = write_policies(tmp_path / "run", a={"goal": ["door"] * 4}, b={"goal": np.ones((4, 2))})
    assert "'goal' of different types in 'a', 'b'" in message
    assert "read one policy's folder at a time, since no one type holds 'goal'" in message
    assert pd.read_parquet(tmp_path / "run/policy=a")["goal"].tolist() == ["door"] * 4
    with pytest.warns(rlrecord.RLRecordWarning, match="could not be given one schema"):
        rlrecord.compact(tmp_path / "run", tmp_path / "merged")
