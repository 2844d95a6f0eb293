"""What a process remembers of footers and of episode ids saves reads, and never costs a row."""

import shutil
from unittest import mock

import numpy as np
import pytest

import rlrecord
from rlrecord.dataset import episode_ids
from rlrecord.dataset.chunk import Chunk
from rlrecord.storage import footers
from rlrecord.storage.parquet.reading import ParquetFile


def record(path, ids_by_file):
    with rlrecord.Writer(path, max_file_bytes=1) as writer:
        for file, ids in enumerate(ids_by_file):
            writer.write({"eps_id": ids, "rewards": 100.0 * file + np.arange(len(ids))}, iteration=file)


def counting(name):
    original = getattr(ParquetFile, name)
    return mock.patch.object(ParquetFile, name, autospec=name == "read" or None, side_effect=original)


def footers_read(path):
    with counting("open") as opened:
        rlrecord.open(path)
    return opened.call_count


def groups_read(data, eps_id):
    with counting("read") as read:
        data.filter(eps_id=eps_id).to_numpy()
    return len({(call.args[0].location, call.args[1]) for call in read.call_args_list})


def test_opening_again_reads_only_new_footers(tmp_path):
    record(tmp_path, [[number] for number in range(6)])
    assert [footers_read(tmp_path), footers_read(tmp_path)] == [6, 0]
    record(tmp_path, [[6], [7]])
    assert footers_read(tmp_path) == 2


def test_a_dataset_that_outgrows_the_cache_still_finds_what_it_holds(tmp_path, monkeypatch):
    record(tmp_path, [[number] for number in range(10)])
    monkeypatch.setattr(footers, "_memory_of", lambda file: footers.cache._max_size // 7)
    assert [footers_read(tmp_path) for _ in range(4)] == [10, 3, 3, 3]
    assert rlrecord.open(tmp_path).to_numpy()["eps_id"].tolist() == list(range(10))
    footers.cache.clear()


def test_reading_rows_does_not_swell_the_cached_footers(tmp_path):
    record(tmp_path, [[0]])
    rlrecord.open(tmp_path).to_numpy()
    assert "metadata" not in vars(rlrecord.open(tmp_path)._scan.sources[0])


IDS = {
    "counted": [[0, 0, 1], [1, 2, 2], [3, 5, 5], [0, 0, 0]],
    "negative": [np.array([-3, -2, -2], np.int8), np.array([-1, 0, 1]), np.array([-(2**63), 7, 2**63 - 1])],
    "unsigned": [np.array([2**64 - 1, 2**64 - 2], np.uint64), np.array([2**63 - 1, 2**63], np.uint64)],
    "unsigned of 32 bits": [np.array([2**31 - 1, 2**31], np.uint32), np.array([2**32 - 1], np.uint32)],
    "text": [["b", "é", "b"], ["a", None, "é"], ["", "07"]],
    "ints and text": [[7, 8], ["7", "x"], [9, "x", 7]],
    "floats": [[0.5, 1.0], [2.0, 0.5]],
    "in a vector": [np.array([[1], [2]]), np.array([[2], [3]])],
}


@pytest.mark.filterwarnings("ignore:The columns .* differ from those of its earlier files")
@pytest.mark.parametrize("kind", IDS)
def test_no_look_up_misses_a_row(tmp_path, kind):
    record(tmp_path, IDS[kind])
    expected = {"44": []}
    for file, ids in enumerate(IDS[kind]):
        for row, eps_id in enumerate(ids.ravel().tolist() if isinstance(ids, np.ndarray) else ids):
            expected.setdefault(str(eps_id).removesuffix(".0"), []).append(100 * file + row)
    expected.pop("None", None)
    for _ in range(2):
        for eps_id, rewards in expected.items():
            assert rlrecord.open(tmp_path).filter(eps_id=eps_id).to_numpy("rewards")["rewards"].tolist() == rewards
    assert len(rlrecord.open(tmp_path).filter(eps_id=list(expected))) == sum(map(len, expected.values()))


def test_a_look_up_among_some_rows_hides_no_others_from_the_next(tmp_path):
    record(tmp_path, [["a", "b", "a"]])
    data = rlrecord.open(tmp_path)
    assert len(data.filter(where={"rewards": 0}).filter(eps_id="a")) == 1
    assert [len(data.filter(eps_id=eps_id)) for eps_id in "ba"] == [1, 2]


def test_a_look_up_sees_a_journal_grow_and_a_file_replaced(tmp_path):
    with rlrecord.Writer(tmp_path / "run") as writer:
        for rows, eps_id in enumerate("abb"):
            writer.write({"eps_id": [eps_id]})
            assert len(rlrecord.open(tmp_path / "run").filter(eps_id="b")) == rows
    assert not len(rlrecord.open(tmp_path / "run").filter(eps_id="c"))
    record(tmp_path / "other", [["c"]])
    shutil.move(next((tmp_path / "other").rglob("*.parquet")), next((tmp_path / "run").rglob("*.parquet")))
    assert len(rlrecord.open(tmp_path / "run").filter(eps_id="c")) == 1


@pytest.mark.parametrize(("id_of", "at_first"), [(int, 1), (lambda n: n * 7919 % 16 * 10**15, 8), ("e{}".format, 8)])
def test_later_look_ups_read_only_the_row_groups_with_the_id(tmp_path, id_of, at_first):
    record(tmp_path, [[id_of(2 * file), id_of(2 * file + 1)] for file in range(8)])
    data = rlrecord.open(tmp_path)
    assert [groups_read(data, id_of(number)) for number in (3, 12, 0)] == [at_first, 1, 1]
    assert groups_read(rlrecord.open(tmp_path), [id_of(5), id_of(9)]) == 2


def test_ids_that_outgrow_their_cache_are_read_only_in_part(tmp_path, monkeypatch):
    record(tmp_path, [[f"e{file}"] for file in range(10)])
    monkeypatch.setattr(episode_ids, "_ENTRY_BYTES", episode_ids._known._max_size // 7 - 8)
    data = rlrecord.open(tmp_path)
    with counting("read") as read:
        counts = [(len(data.filter(eps_id="absent")), read.call_count)[1] for _ in range(3)]
    assert counts == [10, 13, 16]
    episode_ids._known.clear()


def test_a_later_look_up_makes_no_chunk_for_each_file(tmp_path):
    with rlrecord.Writer(tmp_path, max_file_bytes=1) as writer:
        for file in range(40):
            writer.write({"eps_id": [f"e{file}"], "t": [0], "rewards": [file]}, iteration=file)
    data = rlrecord.open(tmp_path)
    data.filter(eps_id="e0")
    with mock.patch.object(Chunk, "__init__", autospec=True, side_effect=Chunk.__init__) as made:
        one = data.filter(eps_id="e7")
        assert [each["rewards"].tolist() for each in one.episodes()] == [[7]]
    assert made.call_count < 20
    assert (len(one), one.iterations) == (1, data.iterations)
