"""Infos with a new key at each step are refused where they would become columns, and every remedy works."""

import numpy as np
import pytest

import rlrecord
from rlrecord import QueryError, RLRecordWarning
from rlrecord.dataset.tables import infos
from rlrecord.dataset.tables.blocks import step_blocks
from rlrecord.report.schema import schema_of

ROWS = 10_000


def record(path, rows, files=1):
    """Each row is an episode."""
    with rlrecord.Writer(path, max_file_bytes=1) as writer:
        for ids in np.array_split(np.arange(len(rows)), files):
            columns = {"eps_id": ids, "t": 0 * ids, "rewards": ids / 2, "terminateds": ids >= 0}
            writer.write(columns | {"new_infos": [rows[number] for number in ids]})
    return rlrecord.open(path)


def new_keys(rows):
    return [{"lives": number % 3, "seen": {f"k{number}": number}} for number in range(rows)]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return record(tmp_path_factory.mktemp("keys"), new_keys(ROWS), files=4)


@pytest.mark.parametrize("columns", [None, "new_infos", ["t", "new_infos.seen"]])
def test_tables_refuse_and_name_the_remedy(data, columns):
    for read in (data.to_pandas, data.to_polars, lambda columns: step_blocks(data._scan, columns)):
        with pytest.raises(QueryError, match=r"7,500 keys .* is 6,666.*to_pandas\(\['rewards', 'new_infos.seen.k0'"):
            read(columns)


def test_the_remedies_work(data):
    names = ["rewards", "new_infos.lives", "new_infos.seen.k7777"]
    frame = data.to_pandas(names)
    assert frame.dropna().to_numpy().tolist() == [[7777 / 2, 7777 % 3, 7777]]
    assert data.to_polars(names).drop_nulls().collect().rows() == [(7777 / 2, 7777 % 3, 7777)]
    assert step_blocks(data._scan, names)[0] == names
    assert data.to_numpy()["new_infos"].tolist() == new_keys(ROWS)
    assert len(data.to_arrow()) == ROWS
    assert len(schema_of(data, with_infos=True)[0]["info_keys"]) == ROWS + 1
    assert len(data.filter(final_info={"seen.k5": 5})) == len(data.filter(where={"new_infos.seen.k9": 9})) == 1


def test_a_summary_leaves_the_rare_keys_out_and_says_so(data, monkeypatch):
    monkeypatch.setattr(infos, "MOST_RARE_SUMMARY_CELLS", ROWS * 5000)
    with pytest.warns(RLRecordWarning, match=r"10,000 keys .* left out.*info_keys=\['seen.k0'\]") as caught:
        summary = data.summary()
    assert caught[0].filename == __file__
    assert [name for name in summary if name.startswith("final_info")] == ["final_info.lives"]
    assert summary["final_info.lives"].tolist() == [number % 3 for number in range(ROWS)]
    assert data.filter(eps_id=[8, 9]).summary()["final_info.seen.k9"][1] == 9


def test_a_summary_has_the_keys_that_are_named(data):
    summary = data.summary(info_keys=["seen.k7777", "lives"])
    assert {name for name in summary if name.startswith("final_info")} == {"final_info.seen.k7777", "final_info.lives"}
    assert summary["final_info.seen.k7777"].dropna().to_dict() == {7777: 7777}
    assert data.filter(eps_id=3).summary(info_keys="seen.k4")["final_info.seen.k4"].isna().all()
    assert list(data.summary(info_keys=[]))[-1] == "run"
    with pytest.raises(QueryError, match=r"no key 'new_infos\.life'"):
        data.summary(info_keys="life")


def test_a_summary_keeps_more_rare_keys_than_other_tables(tmp_path, monkeypatch):
    monkeypatch.setattr(infos, "MOST_RARE_KEYS_HELD", 10)
    monkeypatch.setattr(infos, "MOST_RARE_CELLS", 100)
    assert record(tmp_path, new_keys(200)).summary()["final_info.seen.k199"][199] == 199


def test_compact_refuses_only_typed_infos(tmp_path):
    record(tmp_path / "run", new_keys(ROWS), files=4)
    with pytest.raises(QueryError, match="compact without --typed-infos"):
        rlrecord.compact(tmp_path / "run", tmp_path / "merged", typed_infos=True)
    assert rlrecord.compact(tmp_path / "run", tmp_path / "merged").rows == ROWS


def test_named_keys_common_keys_and_small_tables_are_never_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(infos, "MOST_RARE_KEYS_HELD", 10)
    rare = record(tmp_path / "rare", new_keys(200))
    names = [f"new_infos.seen.k{number}" for number in range(200)]
    assert np.array_equal(rare.to_pandas()[names].fillna(0).to_numpy(int), np.diag(np.arange(200)))
    monkeypatch.setattr(infos, "MOST_RARE_CELLS", 100)
    with pytest.raises(QueryError):
        rare.to_pandas()
    assert list(rare.to_pandas(names)) == names
    common = record(tmp_path / "common", [{f"k{number % 100}": 1} for number in range(200)])
    assert common.to_pandas("new_infos").shape == (200, 100)


def test_rare_keys_that_share_a_name_keep_their_rows(tmp_path):
    rows = [{}] * 40 + [{1: "int"}, {"1": "text"}, {2: 1, "2": 2}, {"a": {"b": 3}}, {"a.b": 4}, {"a": 5}, {"c": None}]
    frame = record(tmp_path, rows).to_pandas("new_infos")
    assert {name.removeprefix("new_infos."): frame[name].dropna().to_dict() for name in frame} == {
        "1": {40: "int", 41: "text"},
        "2": {42: 1},
        "2~": {42: 2},
        "a": {45: 5},
        "a.b": {43: 3, 44: 4},
        "c": {},
    }
