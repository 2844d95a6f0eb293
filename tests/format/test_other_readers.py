"""pandas, polars and DuckDB read a finished folder by themselves, and lose nothing."""

import json

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow.parquet as pq
import pytest

import rlrecord
from rlrecord.format.batch import Batch, Part

BIG_ID = 2**62 + 1


def with_pandas(folder):
    frame = pd.read_parquet(folder)
    return {
        name: [None if value is None or value is pd.NA or np.all(value != value) else value for value in frame[name]]
        for name in frame
    }


def with_polars(folder):
    return pl.read_parquet(folder).to_dict(as_series=False)


def with_duckdb(folder):
    result = duckdb.sql(f"select * from read_parquet('{folder}/*/*.parquet')")
    return dict(zip(result.columns, map(list, zip(*result.fetchall(), strict=True)), strict=True))


readers = pytest.mark.parametrize("read", [with_pandas, with_polars, with_duckdb])


@readers
def test_drifting_dtypes_and_late_info_keys(tmp_path, read):
    infos = [[{}, {}], [{"a": 1}, {"a": "one"}], [{"late": {"score": 2.5}}, {7: np.float32(0.5)}]]
    with rlrecord.Writer(tmp_path, max_file_bytes=1) as writer:
        for batch, (ints, rewards) in enumerate([("int32", "int64"), ("int64", "float32"), ("int8", "float64")]):
            columns = {
                "obs": {"position": np.full((2, 2), batch, np.float32), "id": np.array([1, 2], ints)},
                "actions": np.full((2, 2), batch, ints),
                "rewards": np.array([batch, batch * 1.5], rewards),
                "eps_id": np.array([BIG_ID, BIG_ID + 2]),
                "infos": infos[batch],
            }
            writer.write(columns, agent_id=["scout", "miner"], iteration=batch or None)
    files = list(tmp_path.rglob("*.parquet"))
    assert len(files) == 3
    assert len({pq.read_schema(file).remove_metadata() for file in files}) == 1
    table = read(tmp_path)
    assert [list(row) for row in table["obs.position"]] == [[0, 0]] * 2 + [[1, 1]] * 2 + [[2, 2]] * 2
    assert [list(row) for row in table["actions"]] == [[0, 0]] * 2 + [[1, 1]] * 2 + [[2, 2]] * 2
    assert table["obs.id"] == [1, 2] * 3
    assert table["rewards"] == [0, 0, 1, 1.5, 2, 3]
    assert table["eps_id"] == [BIG_ID, BIG_ID + 2] * 3
    assert table["agent_id"] == ["scout", "miner"] * 3
    assert table["iteration"] == [None, None, 1, 1, 2, 2]
    assert list(map(json.loads, table["infos"])) == [
        {},
        {},
        {"a": 1},
        {"a": "one"},
        {"late": {"score": 2.5}},
        {"7": 0.5},
    ]


@readers
def test_frames_sequences_and_columns_that_come_and_go(tmp_path, read):
    frames = np.arange(4, dtype=np.uint8)[:, None, None] * np.ones((32, 32), np.uint8)
    always = {"obs": frames[:-1], "new_obs": frames[1:], "seq_lens": np.array([2, 1]), "state_in_0": np.eye(2)}
    with rlrecord.Writer(tmp_path) as writer:
        writer.write(always)
        writer.write(always | {"goal": np.ones((3, 2), np.float32), "hits": [np.arange(n) for n in range(1, 4)]})
        writer.flush()
        writer.write(always)
    table = read(tmp_path)
    assert table["obs"] == [frame.tobytes() for frame in frames[:-1]] * 3
    assert table["new_obs"] == [None, None, frames[-1].tobytes()] * 3
    assert table["seq_lens"] == [2, None, 1] * 3
    as_lists = {
        name: [row if row is None else list(row) for row in table[name]] for name in ("state_in_0", "goal", "hits")
    }
    assert as_lists["state_in_0"] == [[1, 0], None, [0, 1]] * 3
    assert as_lists["goal"] == [None] * 3 + [[1, 1]] * 3 + [None] * 3
    assert as_lists["hits"] == [None] * 3 + [[0], [0, 1], [0, 1, 2]] + [None] * 3


@readers
def test_a_users_column_with_a_context_name_survives(tmp_path, read):
    with rlrecord.Writer(tmp_path) as writer:
        writer.write(
            {"phase": [0.25], "Iteration": [7], "policy": ["greedy"]}, phase="eval", iteration=2, policy_id="p"
        )
    table = read(tmp_path)
    assert (table["user.phase"], table["user.Iteration"], table["user.policy"]) == ([0.25], [7], ["greedy"])
    assert (table["phase"], table["iteration"], table["policy_id"]) == (["eval"], [2], ["p"])


def test_infos_can_be_queried_as_json(tmp_path):
    with rlrecord.Writer(tmp_path) as writer:
        writer.write({"infos": [{}, {"outcome": {"score": np.float32(0.1), "lost": float("nan")}}]})
    sql = f"select (infos->>'$.outcome.score')::double from '{tmp_path}/*/*.parquet'"
    assert duckdb.sql(sql).fetchall() == [(None,), (0.1,)]
    assert pl.read_parquet(tmp_path)["infos"].str.json_path_match("$.outcome.score").to_list() == [None, "0.1"]


def test_a_column_that_first_appears_in_a_later_file_is_announced(tmp_path):
    writer = rlrecord.Writer(tmp_path)
    writer.write({"t": [0]})
    writer.flush()
    writer.write({"t": [1], "late": [2.5]})
    with pytest.warns(rlrecord.RLRecordWarning, match=r"\['late'\].*rlrecord compact"):
        writer.close()
    assert rlrecord.open(tmp_path).to_arrow(["late"])["late"].to_pylist() == [None, 2.5]


@readers
def test_reserved_columns_give_separate_writers_one_schema(tmp_path, read):
    reserved = {"state": {"h": np.zeros((0, 2), np.float32)}, "logp": np.zeros(0, np.float32)}
    for columns in (
        {"t": [0]},
        {"logp": np.array([-0.5], np.float32), "t": [1], "state": {"h": np.ones((1, 2), np.float32)}},
    ):
        with rlrecord.Writer(tmp_path) as writer:
            writer.write_batch(Batch([Part(columns, reserved=reserved)]))
    table = read(tmp_path)
    assert table["logp"] == [None, -0.5]
    assert [row if row is None else list(row) for row in table["state.h"]] == [None, [1, 1]]
    assert [list(batch) for batch in rlrecord.open(tmp_path).batches()] == [["t"], ["logp", "t", "state"]]


@pytest.mark.parametrize("agents", [[0, 1], range(2), np.arange(2), pd.Series([0, 1])], ids=type)
def test_an_agent_for_each_row(tmp_path, agents):
    with rlrecord.Writer(tmp_path) as writer:
        writer.write({"t": [0, 0]}, agent_id=agents)
    assert with_polars(tmp_path)["agent_id"] == ["0", "1"]
