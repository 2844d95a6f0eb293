import math

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rlrecord
from rlrecord.building import bulk_writer
from rlrecord.interchange.rllib_files.columns import gather
from rlrecord.interchange.rllib_files.parsing import reading
from tests.support.rllib_json import convert_lines, converted, steps, write_lines


@pytest.fixture(params=["gathered", "a batch and a file for each line"])
def any_batching(request, monkeypatch):
    if request.param != "gathered":
        monkeypatch.setattr(gather, "GATHER_BYTES", 1)
        monkeypatch.setattr(reading, "RUN_BYTES", 1)
        monkeypatch.setattr(bulk_writer, "MAX_FILE_BYTES", 1)


def assert_one_schema(folder, rows):
    schemas = [pq.read_schema(file) for file in folder.rglob("*.parquet")]
    assert all(schema.equals(schemas[0]) for schema in schemas)
    frames = (pd.read_parquet(folder), pl.read_parquet(folder), duckdb.sql(f"from '{folder}/*/*.parquet'").df())
    assert [len(frame) for frame in frames] == [rows] * 3


@pytest.mark.parametrize(
    ("early", "late", "dtype"),
    [
        (0.5, float(np.float32(0.1)), "float32"),
        (0.5, 0.1, "float64"),
        (0.5, 1e300, "float64"),
        (0.5, math.inf, "float32"),
        (1, 0.1, "float64"),
        (True, False, "bool"),
        (1, 2**62 + 1, "int64"),
        (1, 2**63 + 1, "uint64"),
        (-1, 2**63 + 1, "object"),
        (0.5, 2**62 + 1, "object"),
        (1, 2**100 + 1, "object"),
        (1, "one", "object"),
        ([0.5, 1.0], [0.1, 1.0], "float64"),
        ([[[1, 255]]], [[[0, 7]]], "uint8"),
        ([[[1, 255]]], [[[0, 256]]], "int64"),
        ([1.5], [2.5, 0.1], "object"),
        ([], [2, 3], "object"),
    ],
)
def test_a_late_value_widens_the_whole_dataset(tmp_path, any_batching, early, late, dtype):
    values = [early, early, early, late]
    source = write_lines(tmp_path / "a.json", *(steps(n, x=[value] * 3) for n, value in enumerate(values)))
    column = converted(source).to_numpy()["x"]
    assert column.dtype == dtype
    assert [row.tolist() if hasattr(row, "tolist") else row for row in column[::3]] == values
    assert_one_schema(tmp_path / "a.json.out", 12)


@pytest.mark.parametrize("present", [[0], [3], [1, 2]])
def test_columns_that_come_and_go_share_one_schema(tmp_path, any_batching, present):
    extra = {"vector": [[1.5, 2.5]] * 3, "name": ["a"] * 3, "count": [7] * 3, "nested": {"a": [[1, 2]] * 3}}
    source = write_lines(tmp_path / "a.json", *(steps(n, **(extra if n in present else {})) for n in range(4)))
    table = converted(source).to_arrow()
    for name, value in {"vector": [1.5, 2.5], "name": "a", "count": 7, "nested.a": [1, 2]}.items():
        assert table[name].to_pylist()[::3] == [value if n in present else None for n in range(4)]
    assert_one_schema(tmp_path / "a.json.out", 12)


def test_not_a_number_in_all_its_spellings(tmp_path):
    columns = convert_lines(tmp_path, steps(rewards=[math.nan, None, "null"], x=[-math.inf, None, 1.0]))
    assert np.isnan(columns["rewards"]).all()
    np.testing.assert_array_equal(columns["x"], np.array([-np.inf, np.nan, 1], np.float32), strict=True)


def test_rewards_are_floats_and_flags_are_bools(tmp_path):
    columns = convert_lines(tmp_path, steps(rewards=[1, 0, 2], terminateds=[0, 0, 1.0]))
    assert (columns["rewards"].dtype, columns["terminateds"].dtype) == (np.float32, bool)


def test_ints_that_became_floats_are_ints_again(tmp_path):
    columns = convert_lines(tmp_path, steps(1.0, actions=[0.0, 1.0, 0.0], t=[0.0, 1.0, 2.0], weights=[1.0] * 3))
    assert [columns[name].dtype.name for name in ("eps_id", "actions", "t", "weights")] == [*["int64"] * 3, "float32"]


def test_huge_ints_in_infos_stay_exact(tmp_path):
    infos = [{}, {"id": {"uuid": 2**127 + 1}}, {}]
    assert convert_lines(tmp_path, steps(infos=infos))["infos"].tolist() == infos


def test_numbered_and_named_episodes_share_a_column(tmp_path, any_batching):
    columns = convert_lines(tmp_path, steps(1), {**steps(2), "eps_id": ["ab"] * 3}, {**steps(3), "eps_id": [2**99] * 3})
    assert columns["eps_id"][::3].tolist() == ["1", "ab", str(2**99)]


def test_files_of_different_envs_are_pointed_out(tmp_path):
    with pytest.warns(rlrecord.RLRecordWarning, match="differ in the shape or type of obs"):
        columns = convert_lines(tmp_path / "a", steps(1), steps(2, obs=[[1.0, 2.0, 3.0]] * 3))
    assert list(map(len, columns["obs"])) == [2, 2, 2, 3, 3, 3]
    with pytest.raises(rlrecord.ConversionError, match=r"line 2: obs is a dict here but one value .*line 1"):
        convert_lines(tmp_path / "b", steps(1), steps(2, obs={"a": [1, 2, 3]}))


SCALARS = st.one_of(st.booleans(), st.integers(-(2**63), 2**64 - 1), st.floats(allow_nan=False), st.text("ab"))


@settings(max_examples=60)
@given(st.lists(st.lists(SCALARS | st.lists(SCALARS, max_size=2), min_size=1, max_size=9), min_size=1, max_size=3))
def test_no_value_changes(tmp_path_factory, lines):
    column = convert_lines(tmp_path_factory.mktemp("x"), *(steps(1, 0, len(x), x=x) for x in lines))["x"]
    assert [row.tolist() if hasattr(row, "tolist") else row for row in column] == [row for x in lines for row in x]
