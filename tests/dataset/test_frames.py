import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rlrecord
from rlrecord.storage.parquet.reading import ParquetFile
from tests.support.hunt import IDS, write_hunt, written


@pytest.fixture(scope="module")
def hunt(tmp_path_factory):
    path = tmp_path_factory.mktemp("hunt")
    with write_hunt(path):
        yield rlrecord.open(path)


def test_infos_become_typed_columns_over_all_files(hunt):
    frame = hunt.to_pandas()
    assert [name for name in frame if "infos" in name] == [
        "new_infos.speed",
        "new_infos.outcome.score",
        "new_infos.outcome.result",
        "new_infos.late",
    ]
    assert frame["new_infos.speed"].tolist() == [0, 0.5, 1, 1.5, 2, 0, 0.5, 1, 0, 0.5, 0, 0.5]
    assert frame["new_infos.outcome.score"].dropna().to_dict() == {4: 2**60 + 1, 11: -1}
    assert (frame["new_infos.outcome.score"].dtype, frame["new_infos.late"].dtype) == ("Int64", "boolean")
    assert frame["eps_id"].unique().tolist() == IDS
    assert frame["agent_id"].tolist() == [0] * 10 + [1] * 2
    assert [cell.tolist() for cell in frame["obs.position"][[1, 11]]] == [[1, 1], [1, 1, 1]]
    assert (pd.Timestamp.now("UTC") - frame["written_at"]).between(pd.Timedelta(0), pd.Timedelta(days=1)).all()
    frame.loc[0, "rewards"] = frame["obs.position"][0][0] = 9


def test_polars_has_the_same_columns_and_values(hunt):
    lazy = hunt.to_polars()
    assert isinstance(lazy, pl.LazyFrame)
    frame, expected = lazy.collect(), hunt.to_pandas()
    assert frame.columns == list(expected)
    for name in frame.columns:
        cells = [None if np.ndim(cell) == 0 and pd.isna(cell) else cell for cell in expected[name]]
        assert frame[name].to_list() == [cell.tolist() if np.ndim(cell) else cell for cell in cells], name


@pytest.mark.parametrize(
    "query",
    [
        lambda frame: frame.select(pl.len()),
        lambda frame: frame.head(4).select("t"),
        lambda frame: frame.filter(pl.col("t") > 1).head(2).select("rewards"),
        lambda frame: frame.head(4).filter(pl.col("t") > 1),
        lambda frame: frame.filter(pl.col("t") > 99),
        lambda frame: frame.filter(pl.col("new_infos.outcome.result") == "won").select("eps_id", "new_infos.speed"),
        lambda frame: frame.filter(pl.col("rewards") > pl.col("rewards").mean()).select("t"),
        lambda frame: frame.filter(pl.col("new_infos.outcome.result").str.contains("w.n")).select("eps_id"),
        lambda frame: frame.filter(pl.col("t").map_elements(lambda t: t in range(2), pl.Boolean)).select("t"),
        lambda frame: frame.group_by("policy_id").agg(pl.col("rewards").sum()).sort("policy_id"),
    ],
)
def test_a_lazy_query_equals_an_eager_one(hunt, query):
    assert query(hunt.to_polars()).collect().equals(query(hunt.to_polars().collect()))


def test_a_polars_that_drops_filters_is_refused(hunt, monkeypatch):
    monkeypatch.setattr(pl, "__version__", "1.21.0")
    with pytest.raises(rlrecord.QueryError, match=r"1\.22 or later, but found 1\.21\.0"):
        hunt.to_polars()


def test_filters_and_columns_reach_the_files(tmp_path, monkeypatch):
    write_hunt(tmp_path).close()
    data = rlrecord.open(tmp_path)
    lazy, reads, read = data.to_polars(), [], ParquetFile.read

    def spy(file, group, names):
        reads.extend((file.footer.policy_id, name) for name in names)
        return read(file, group, names)

    monkeypatch.setattr(ParquetFile, "read", spy)
    assert lazy.filter(pl.col("t") == 4).select("rewards").collect()["rewards"].to_list() == [5]
    assert sorted(reads) == [("hunter", "rewards"), ("hunter", "t"), ("hunter", "t"), ("prey", "t")]
    reads.clear()
    assert data.filter(agent_id=1).to_pandas("rewards")["rewards"].tolist() == [1, 2]
    assert reads == [("prey", "rewards")]
    reads.clear()
    assert len(next(data.filter(iteration=-1).episodes("rewards"))) == 2
    assert sorted(name for _, name in reads) == ["eps_id", "rewards", "t", "terminateds", "truncateds"]


def test_keys_can_be_chosen(hunt):
    names = ["new_infos.outcome.score", "new_infos.outcome.result", "t"]
    assert list(hunt.to_pandas(["new_infos.outcome", "t"])) == names
    assert hunt.to_polars(["new_infos.outcome", "t"]).collect().columns == names
    assert hunt.filter(iteration=3).to_pandas("new_infos.late")["new_infos.late"].isna().tolist() == [True, True]
    with pytest.raises(rlrecord.QueryError, match=r"no key 'new_infos.outcom'.*new_infos.outcome.score"):
        hunt.to_pandas("new_infos.outcom")
    with pytest.raises(rlrecord.QueryError, match=r"no column 'reward'.*rewards"):
        hunt.to_polars("reward")


def test_no_rows_make_empty_frames(hunt):
    for empty in (hunt.filter(iteration=9), hunt.filter(min_return=99)):
        assert (
            empty.to_pandas(["rewards", "obs"]).shape == empty.to_polars(["rewards", "obs"]).collect().shape == (0, 3)
        )


@pytest.mark.parametrize(
    ("first", "second", "dtype", "expected"),
    [
        (1, 2.5, pl.Float64, [1, 2.5]),
        (True, 3, pl.Int64, [1, 3]),
        (np.float32(0.1), np.float32(2), pl.Float32, [float(np.float32(0.1)), 2]),
        (float("inf"), np.int8(1), pl.Float64, [float("inf"), 1]),
        (1, 2**64 - 1, pl.UInt64, [1, 2**64 - 1]),
        (-1, 2**64 - 1, pl.String, ["-1", str(2**64 - 1)]),
        (2**60 + 1, 0.5, pl.String, [str(2**60 + 1), "0.5"]),
        (10**30, None, pl.String, [str(10**30), None]),
        (1, "two", pl.String, ["1", "two"]),
        ("2020-01-01", "007", pl.String, ["2020-01-01", "007"]),
        ([1, 2], 3, pl.String, ["[1,2]", "3"]),
        ([], (1, 2.5), pl.List(pl.Float64), [[], [1, 2.5]]),
        (np.eye(2, dtype=int), None, pl.List(pl.List(pl.Int64)), [[[1, 0], [0, 1]], None]),
        (np.zeros(300, np.float32), np.ones(1, np.float32), pl.List(pl.Float32), [[0] * 300, [1]]),
        ([{"a": 1}], None, pl.List(pl.String), [['{"a":1}'], None]),
        (np.array(4), 5, pl.Int64, [4, 5]),
        (b"\xff", b"", pl.Binary, [b"\xff", b""]),
        ("\ud800", "é", pl.String, ["\\ud800", "é"]),
    ],
)
def test_a_key_gets_one_type_in_one_file_or_in_two(tmp_path, first, second, dtype, expected):
    rows = [{"key": first}, {"key": second}]
    together = written(tmp_path / "a", {"infos": rows})
    apart = written(tmp_path / "b", *({"infos": [row]} for row in rows))
    for data in (together, apart):
        column = data.to_polars().collect()["infos.key"]
        assert (column.dtype, column.to_list()) == (dtype, expected)
        assert np.array(data.to_pandas()["infos.key"][0]).tolist() == expected[0]


def test_odd_infos_lose_nothing(tmp_path):
    rows = [{1: "int", "1": "text", "a": {"b": 1}, "^x.*$": 0}, {"a.b": 2, "a": 3, "nan": float("nan")}, "no dict"]
    for batch in ({"infos": rows}, {"infos": {"a": np.array([4])}}, {"t": [0]}):
        data = written(tmp_path, batch)
    frame = data.to_polars("infos").collect()
    assert np.isnan(frame["infos.nan"][1])
    assert {name: frame[name].to_list() for name in frame.columns if name != "infos.nan"} == {
        "infos": [None, None, "no dict", None, None],
        "infos.1": ["int", None, None, None, None],
        "infos.1~": ["text", None, None, None, None],
        "infos.a": [None, 3, None, 4, None],
        "infos.a.b": [1, 2, None, None, None],
        "infos.^x.*$": [0, None, None, None, None],
    }
    assert data.to_pandas("infos.1~")["infos.1~"][0] == "text"


_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=2) | st.binary(max_size=2),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["a", "b", 1]), inner, max_size=2),
    max_leaves=4,
)


@settings(max_examples=40)
@given(st.lists(st.lists(_values, min_size=1, max_size=3), min_size=1, max_size=3))
def test_any_infos_expand(tmp_path_factory, batches):
    data = written(tmp_path_factory.mktemp("run"), *({"infos": [{"k": v} for v in batch]} for batch in batches))
    frame, values = data.to_polars().collect(), [value for batch in batches for value in batch]
    assert frame.columns == list(data.to_pandas())
    has_own_cell = [value is not None and not isinstance(value, dict) for value in values]
    assert (frame["infos.k"].is_not_null().to_list() if "infos.k" in frame else [False] * len(values)) == has_own_cell


def test_tensors_keep_their_shapes(tmp_path):
    images = np.arange(3 * 20 * 20 * 3).reshape(3, 20, 20, 3).astype(np.uint8)
    grids = np.arange(18, dtype=np.float32).reshape(3, 2, 3)
    data = written(tmp_path, {"obs": images[:2], "new_obs": images[1:], "grid": grids[:2]}, {"grid": grids[2:]})
    frame, polars = data.to_pandas(), data.to_polars().collect()
    np.testing.assert_array_equal(np.stack(frame["new_obs"][:2]), images[1:])
    assert frame["obs"][2] is None
    assert frame["obs"][0].dtype == np.uint8
    assert polars["new_obs"].dtype == pl.Array(pl.UInt8, (20, 20, 3))
    assert polars["new_obs"].to_list() == [*images[1:].tolist(), None]
    np.testing.assert_array_equal(polars["grid"].to_numpy(), grids)


def test_ids_stay_exact_beside_rows_without_any(tmp_path):
    written(tmp_path, {"eps_id": [2**62 + 1]}, agent_id=3)
    data = written(tmp_path, {"t": [0]})
    frame = data.to_pandas()
    assert (frame["eps_id"].tolist(), frame["agent_id"].tolist()) == ([2**62 + 1, pd.NA], [3, pd.NA])
    assert data.summary()["eps_id"].tolist() == [2**62 + 1, pd.NA]
    assert written(tmp_path, {"t": [0]}, agent_id="x").to_pandas()["agent_id"].dropna().tolist() == ["3", "x"]


def test_policies_that_fit_no_typed_column(tmp_path):
    written(tmp_path, {"actions": [1]}, policy_id="discrete")
    data = written(tmp_path, {"actions": [[0.5, 1.5]]}, policy_id="smooth")
    assert [np.array(cell).tolist() for cell in data.to_pandas()["actions"]] == [1, [0.5, 1.5]]
    with pytest.raises(rlrecord.QueryError, match=r"Choose one with filter\(policy_id"):
        data.to_polars()
