"""What goes through scratch files comes back whole: a sampler's buckets, and the values on a shelf."""

import multiprocessing
import os
import shutil
import tempfile
import types

import numpy as np
import pytest

import rlrecord
from rlrecord.dataset import scratch
from rlrecord.dataset.sampling import buckets
from rlrecord.dataset.sampling.sampler import Sampler
from rlrecord.dataset.sampling.units import SequenceUnits
from rlrecord.dataset.trajectories import interleaving, shelf
from rlrecord.dataset.trajectories.index import index_trajectories
from tests.dataset.test_exact_shuffle import decoded, each_unit, frames_of, keys_of, write_groups  # noqa: F401


@pytest.fixture
def files(monkeypatch):
    """Every scratch file that is made."""
    made, make = [], tempfile.TemporaryFile
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **options: made.append(make(**options)) or made[-1])
    return made


@pytest.mark.parametrize("envs", [1, 7])
@pytest.mark.parametrize("is_joined", [False, True])
def test_a_shard_read_by_chunk_has_the_rows_of_its_units(tmp_path, monkeypatch, envs, is_joined):
    if is_joined:
        for name, value in {"_LEAST_FRAGMENTS": 1, "_SHORT_ROWS": 1000, "_BLOCK_ROWS": 100}.items():
            monkeypatch.setattr(interleaving, name, value)
    ids = np.flatnonzero(np.random.default_rng(0).random(700) > 0.1)
    scan = write_groups(tmp_path, (keys_of(some, envs) for some in np.array_split(ids, 17)))
    for window, stride in [(None, None), (1, None), (4, None), (4, 1), (5, 3), (2, 5), (50, None)]:
        whole = SequenceUnits.of(index_trajectories(scan), window, stride, max(chunk.rows for chunk in scan.chunks))
        for units in (whole, whole.shard(0, 3), whole.shard(30, 31)):
            rows, places = map(np.concatenate, zip(*units.by_chunk(), strict=True))
            expected = np.concatenate([units.group(number).rows for number in range(len(units.group_rows))])
            assert sorted(places) == list(range(len(expected)))
            assert np.array_equal(rows, expected[places])


@each_unit
@pytest.mark.parametrize("extent_bytes", [1, 3000, 2**20])
def test_extents_that_shrink_and_others_that_do_not(tmp_path, monkeypatch, files, size, options, extent_bytes):
    monkeypatch.setattr(buckets, "_EXTENT_BYTES", extent_bytes)
    obs = np.random.default_rng(0).integers(0, 256, (1000, 1000), np.uint8)
    obs[:400] = obs[:400, :1]
    batches = (keys_of(i, 1) | {"obs": obs[i], "text": list(map(str, i))} for i in np.split(np.arange(1000), 20))
    scan, seen = write_groups(tmp_path, batches), []
    sampler = Sampler(scan, size, memory_budget=300_000, **options)
    for batch in sampler:
        real = batch.get("mask", ...)
        seen += batch["id"][real].tolist()
        assert np.array_equal(batch["obs"][real], obs[batch["id"][real]])
        assert batch["text"][real].tolist() == list(map(str, batch["id"][real]))
    assert sorted(seen) == list(range(1000))
    assert os.fstat(files[-1].fileno()).st_size < 0.85 * obs.nbytes


def test_trying_whether_frames_shrink_decodes_nothing_twice(tmp_path, decoded):  # noqa: F811
    scan = write_groups(tmp_path, ({"id": ids, "obs": frames_of(ids)} for ids in np.split(np.arange(500), 50)))
    assert sum(len(batch["id"]) for batch in Sampler(scan, 8, memory_budget=2**20)) == 500
    assert list(decoded.values()) == [1] * 50


class TestShelf:
    @pytest.fixture
    def values(self, monkeypatch):
        monkeypatch.setattr(shelf, "_MEMORY_BYTES", 0)
        return [np.random.default_rng(number).bytes(1000) for number in range(6)]

    def test_a_file_is_closed_once_its_values_are_taken(self, values, files, monkeypatch):
        monkeypatch.setattr(shelf, "_FILE_BYTES", 1500)
        kept = shelf.Shelf()
        for number, value in enumerate(values):
            kept.put(number, value)
        assert [*kept.take(1), *kept.take(0), *kept.take(2)] == [values[1], values[0], values[2]]
        assert [file.closed for file in files] == [True, False, False]
        kept.close()
        assert all(file.closed for file in files)

    def test_it_leaves_room_on_the_disk_and_loses_nothing(self, values, monkeypatch):
        free = iter([scratch._SPARE_BYTES + 2000] * 3 + [scratch._SPARE_BYTES])
        monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=next(free)))
        kept = shelf.Shelf()
        with pytest.warns(rlrecord.RLRecordWarning, match="kept in memory.*0 to spare.*TMPDIR") as caught:
            [kept.put(0, value) for value in values]
        assert len(caught) == 1
        assert list(kept.take(0)) == values

    @pytest.mark.skipif(not hasattr(os, "fork"), reason="It forks.")
    def test_a_forked_process_does_not_write_over_its_parent(self, values):
        kept, context = shelf.Shelf(), multiprocessing.get_context("fork")
        kept.put(0, values[0])
        has_written = context.Event()

        def go_on():
            has_written.wait(30)
            kept.put(0, values[2])
            assert list(kept.take(0)) == [values[0], values[2]]

        child = context.Process(target=go_on, daemon=True)
        child.start()
        kept.put(0, values[1])
        has_written.set()
        child.join(60)
        assert child.exitcode == 0
        assert list(kept.take(0)) == values[:2]
