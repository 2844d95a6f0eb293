"""Frames that go from the journal to the file in the pages that `write` compressed."""

import pickle
import shutil

import duckdb
import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest

import rlrecord
from rlrecord.storage.parquet import image_pages, raw_chunks
from tests.support.footers import footer_of
from tests.support.same import assert_same
from tests.support.slices import small_row_groups


@pytest.fixture
def paged_rows(monkeypatch):
    """Makes pages small, and lists the rows of each page that reaches a file."""
    rows, paged_chunk = [], raw_chunks.paged_chunk

    def counted(pages, row_bytes):
        rows.extend(page.rows for page in pages)
        return paged_chunk(pages, row_bytes)

    monkeypatch.setattr(image_pages, "PAGE_BYTES", 10 * 1024)
    monkeypatch.setattr(raw_chunks, "paged_chunk", counted)
    return rows


def game(rows, start=0):
    """A dot that moves over a black screen of 1 KiB."""
    t = np.arange(start, start + rows + 1)
    frames = np.zeros((rows + 1, 1024), np.uint8)
    frames[np.arange(rows + 1), t] = 1 + t % 255
    frames = frames.reshape(-1, 32, 32)
    return {"t": t[:-1], "obs": frames[:-1], "new_obs": frames[1:]}


def write(folder, batches):
    with rlrecord.Writer(folder) as writer:
        for batch in batches:
            writer.write(batch)


def assert_holds(data, batches):
    assert_same([dict(batch) for batch in data.batches()], batches)


def test_every_reader_finds_the_frames(tmp_path, paged_rows):
    batches = [game(35), game(12, 35)]
    write(tmp_path, batches)
    assert paged_rows == [12, 12, 11, 12]
    assert_holds(rlrecord.open(tmp_path), batches)
    assert rlrecord.verify(tmp_path).ok
    (file,) = tmp_path.rglob("*.parquet")
    assert footer_of(file)["version"] == 1
    frames = [frame.tobytes() for batch in batches for frame in batch["obs"]]
    assert pq.read_table(file, page_checksum_verification=True)["obs"].to_pylist() == frames
    assert pl.read_parquet(file)["obs"].to_list() == frames
    assert duckdb.execute("select obs from read_parquet(?) where t > 19", [str(file)]).fetchall() == list(
        zip(frames[20:])
    )


@pytest.mark.parametrize(
    "other",
    [
        game(3),
        {"t": np.arange(20)},
        {**game(20), "obs": np.random.default_rng(0).integers(0, 256, (20, 32, 32), np.uint8)},
    ],
    ids=["few frames", "no frames", "noise"],
)
def test_pages_are_restored_beside_a_batch_without_them(tmp_path, paged_rows, other):
    batches = [game(35), other, game(20, 100)]
    write(tmp_path, batches)
    assert paged_rows == []
    assert_holds(rlrecord.open(tmp_path), batches)


def test_each_slice_has_its_own_pages(tmp_path, paged_rows):
    with small_row_groups(10_000):
        write(tmp_path, [game(200)])
    assert sum(paged_rows) == 200
    assert pq.read_metadata(next(tmp_path.rglob("*.parquet"))).num_row_groups > 1
    assert_holds(rlrecord.open(tmp_path), [game(200)])


def test_a_journal_with_pages_is_read_pickled_and_recovered(tmp_path, paged_rows):
    with rlrecord.Writer(tmp_path / "live") as writer:
        writer.write(game(35))
        live = rlrecord.open(tmp_path / "live")
        assert_holds(live, [game(35)])
        shutil.copytree(tmp_path / "live", tmp_path / "left")
    assert_holds(pickle.loads(pickle.dumps(live)), [game(35)])
    (journal,) = (tmp_path / "left").rglob("*.journal")
    assert b'"version":2' in journal.read_bytes()
    rlrecord.recover(tmp_path / "left", force=True)
    assert sum(paged_rows) == 2 * 35
    assert_holds(rlrecord.open(tmp_path / "left"), [game(35)])
