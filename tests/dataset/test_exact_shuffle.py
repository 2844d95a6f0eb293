"""Shards beyond the budget: compressed in memory, or in the buckets of a scratch file."""

import collections
import errno
import io
import itertools
import multiprocessing
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import tracemalloc
import types

import ml_dtypes
import numpy as np
import pytest

import rlrecord
from rlrecord.dataset import scratch
from rlrecord.dataset.chunk import Chunk
from rlrecord.dataset.sampling import buffer, preparing
from rlrecord.dataset.sampling.sampler import Sampler
from rlrecord.dataset.scan import Scan
from tests.dataset.test_sampler import ids_of, obs_of, write_numbered
from tests.support.same import assert_same

ENVS, STEPS, EPISODE_STEPS = 40, 400, 10
ROWS = ENVS * STEPS
#: A step of `time_major` has 40 bytes, so that is ten times this.
BUDGET = ROWS * 4
UNITS = {"steps": (64, {}), "windows": (16, {"window": 4}), "trajectories": (64, {"unit": "trajectory"})}
each_unit = pytest.mark.parametrize(("size", "options"), UNITS.values(), ids=UNITS)
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="It looks into /proc.")


def write_groups(path, batches):
    with rlrecord.Writer(path) as writer, pytest.MonkeyPatch.context() as patch:
        patch.setattr("rlrecord.storage.file_plan.ROW_GROUP_BYTES", 1)
        for batch in batches:
            writer.write(batch)
        writer.flush()
    return Scan.open(path)


def keys_of(ids, envs=ENVS):
    episode, t = np.divmod(ids // envs, EPISODE_STEPS)
    return {"id": ids, "eps_id": episode * envs + ids % envs, "t": t}


def frames_of(ids):
    frames = np.zeros((*ids.shape, 64, 64), np.uint8)
    frames[..., 0, :8] = ids[..., None].astype(np.int64).view(np.uint8)
    return frames


@pytest.fixture(scope="module")
def time_major(tmp_path_factory):
    batches = (keys_of(ids) | {"obs": obs_of(ids)} for ids in np.split(np.arange(ROWS), 50))
    return write_groups(tmp_path_factory.mktemp("time_major"), batches)


@pytest.fixture(scope="module", params=[1, 5], ids=["by_episode", "time_major"])
def frames(request, tmp_path_factory):
    """1,000 steps of 8 KiB, and the number of envs."""
    envs = request.param
    batches = (
        keys_of(ids, envs) | {"obs": frames_of(ids), "new_obs": frames_of(ids + envs)}
        for ids in np.split(np.arange(1000), 100)
    )
    return write_groups(tmp_path_factory.mktemp("frames"), batches), envs


@pytest.fixture
def decoded(monkeypatch):
    """How often each chunk's `obs` is decoded."""
    counts, numpy = collections.Counter(), Chunk.numpy

    def counting(chunk, names):
        counts.update([chunk.key] if "obs" in names else [])
        return numpy(chunk, names)

    monkeypatch.setattr(Chunk, "numpy", counting)
    return counts


def open_files(folder, pid="self"):
    links = (f"/proc/{pid}/fd/{name}" for name in os.listdir(f"/proc/{pid}/fd"))
    return [link for link in links if os.path.realpath(link).startswith(f"{folder}/")]


def units_in(batch):
    if "mask" in batch:
        return [ids[real] for ids, real in zip(batch["id"], batch["mask"], strict=True)]
    return np.split(batch["id"], np.cumsum(batch["lengths"])[:-1]) if "lengths" in batch else batch["id"][:, None]


def worth(batches):
    """How many independent steps have a mean age that varies as much as a batch's."""
    return np.var(ids_of(batches)) / np.var([np.mean(ids_of([batch])) for batch in batches if len(batch["id"]) > 15])


@each_unit
def test_a_batch_is_worth_as_much_as_one_of_a_perfect_shuffle(time_major, size, options):
    def sampled(**more):
        return list(Sampler(time_major, size, epochs=3, **options, **more))

    exact, perfect = sampled(memory_budget=BUDGET), sampled()
    assert worth(exact) > 0.8 * worth(perfect)
    assert len(exact) == len(perfect)
    found, expected = ([unit.tolist() for batch in some for unit in units_in(batch)] for some in (exact, perfect))
    assert sorted(found) == sorted(expected)
    for batch in exact:
        real = batch.get("mask", ...)
        assert_same(batch["obs"][real], obs_of(batch["id"][real]))


def test_a_stream_is_worth_far_less_and_needs_no_scratch_file(time_major, tmp_path):
    sampler = Sampler(time_major, 64, memory_budget=BUDGET, shuffle="stream", scratch_dir=tmp_path / "unused")
    assert worth(list(sampler)) < 16
    assert not (tmp_path / "unused").exists()


def test_steps_that_share_a_batch_seldom_share_one_in_the_next_epoch(time_major):
    sampler = Sampler(time_major, 64, memory_budget=BUDGET)
    batch_of = np.argsort(ids_of(sampler)) // 64
    assert np.mean([len(set(batch_of[batch["id"]])) for batch in sampler]) > 20


@each_unit
@pytest.mark.parametrize("budget", [BUDGET, 2**30])
def test_each_row_group_is_decoded_once_for_all_epochs(time_major, decoded, size, options, budget):
    expected = ids_of(Sampler(time_major, size, epochs=2, memory_budget=budget, prefetch=0, **options))
    decoded.clear()
    sampler = Sampler(time_major, size, memory_budget=budget, **options)
    assert ids_of(sampler) + ids_of(sampler) == expected
    assert list(decoded.values()) == [1] * 50


@pytest.mark.parametrize("world_size", [1, 3])
def test_overlapping_windows_of_episodes_that_were_written_backwards(tmp_path, world_size):
    scan = write_groups(tmp_path, (keys_of(ids) for ids in np.split(np.arange(ENVS * 20), 10)[::-1]))
    options = {"window": 4, "stride": 2, "world_size": world_size, "memory_budget": 8000}
    batches = itertools.chain(*(Sampler(scan, 5, rank=rank, **options) for rank in range(world_size)))
    firsts = [(start + t) * ENVS + env for start in (0, 10) for t in (0, 2, 4, 6) for env in range(ENVS)]
    expected = [list(range(first, first + 4 * ENVS, ENVS)) for first in firsts]
    assert sorted(unit.tolist() for batch in batches for unit in units_in(batch)) == expected


@each_unit
@pytest.mark.parametrize(("budget", "in_memory"), [(2**22, True), (150_000, False)])
def test_frames_are_held_compressed(frames, tmp_path, size, options, budget, in_memory):
    scan, envs = frames
    sampler = Sampler(scan, size // 4, memory_budget=budget, scratch_dir=tmp_path / "scratch", **options)
    assert sampler.in_memory == in_memory
    assert not (tmp_path / "scratch").exists()
    batches = list(sampler)
    assert (tmp_path / "scratch").exists() != in_memory
    assert sorted(ids_of(batches)) == list(range(1000))
    for batch in batches:
        assert_same(batch["obs"], frames_of(batch["id"]))
        assert_same(batch["new_obs"], frames_of((batch["id"] + envs) * batch.get("mask", True)))
        assert batch["obs"].flags.writeable
    assert not Sampler(scan, size // 4, memory_budget=budget, shuffle="stream", **options).in_memory


def test_a_new_obs_that_is_also_an_obs_is_held_once(frames):
    scan, envs = frames
    sampler = Sampler(scan, 8, memory_budget=2**22)
    assert sampler.in_memory
    held = sampler._batcher._compressed_shard.buffer.take(np.arange(1, 1001))
    assert len({id(row) for name in ("obs", "new_obs") for row in held[name]}) == 1000 + envs


@pytest.mark.parametrize("budget", [2**19, 2**20])
def test_frames_that_turn_into_noise_stay_within_the_budget(tmp_path, monkeypatch, budget):
    monkeypatch.setattr(buffer.pa, "allocate_buffer", bytearray)
    obs = frames_of(np.arange(2000))
    obs[1200:] = np.random.default_rng(0).integers(0, 256, obs[1200:].shape)
    scan = write_groups(tmp_path, ({"id": ids, "obs": obs[ids]} for ids in np.split(np.arange(2000), 100)))
    sampler, seen = Sampler(scan, 8, memory_budget=budget), np.zeros(2000, int)
    list(Sampler(scan, 500, memory_budget=budget))  # Footers and imports are no part of the budget.
    tracemalloc.start()
    try:
        for batch in sampler:
            assert np.array_equal(batch["obs"], obs[batch["id"]])
            seen[batch["id"]] += 1
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (seen == 1).all()
    assert not sampler.in_memory
    assert peak < 1.1 * budget


def test_the_padding_of_windows_counts_towards_the_budget(time_major):
    sampler = Sampler(time_major, 1, window=1000, memory_budget=2**20)
    next(iter(sampler))
    tracemalloc.start()
    try:
        assert sum(batch["mask"].sum() for batch in sampler) == ROWS
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("options", [{}, {"window": 4}], ids=str)
@pytest.mark.parametrize("budget", [20_000, 1_500_000])
def test_every_kind_of_column_comes_as_from_memory(tmp_path, options, budget):
    def columns(ids):
        sometimes = {"late": obs_of(ids), "camera": frames_of(ids)} if ids[0] % 20 else {}
        return keys_of(ids, 1) | {
            "depth": frames_of(ids).astype(ml_dtypes.bfloat16)[:, :, :63],
            "odd": frames_of(ids)[:, :63, :63],
            "noise": np.random.default_rng(ids[0]).random((10, 256)),
            "when": ids.astype("datetime64[s]"),
            "nothing": np.zeros((10, 0), np.float32),
            "text": [f"step {i}" for i in ids],
            "ragged": [np.arange(i % 10) for i in ids],
            "infos": [{"list": [int(i), 1]} for i in ids],
            **sometimes,
        }

    scan = write_groups(tmp_path, map(columns, np.split(np.arange(200), 20)))
    options = options | {"columns": scan.written_names}
    (whole,) = Sampler(scan, 200, **options)
    number = {unit[0]: number for number, unit in enumerate(units_in(whole))}
    sampler = Sampler(scan, 3, memory_budget=budget, **options)
    assert sampler.in_memory == (budget > 20_000)
    for batch in sampler:
        assert list(batch) == list(whole)
        rows = [number.pop(unit[0]) for unit in units_in(batch)]
        for name, found in batch.items():
            assert_same(np.ma.getmaskarray(found), np.ma.getmaskarray(whole[name][rows]), name)
            assert_same(np.asarray(found), np.asarray(whole[name][rows]), name)
            assert np.ma.isMaskedArray(found) == np.ma.is_masked(found)
    assert not number


class TestScratchFile:
    @pytest.fixture
    def sampler(self, time_major, tmp_path):
        return Sampler(time_major, 64, memory_budget=BUDGET, scratch_dir=tmp_path)

    def assert_streams(self, sampler, time_major, match):
        with pytest.warns(rlrecord.RLRecordWarning, match=match + ".*streamed instead.*scratch_dir") as caught:
            ids = ids_of(sampler) + ids_of(sampler)
        assert len(caught) == 1
        assert ids == ids_of(Sampler(time_major, 64, epochs=2, memory_budget=BUDGET, shuffle="stream"))
        assert sorted(ids[:ROWS]) == list(range(ROWS))

    @on_linux
    def test_it_has_no_name_and_goes_with_the_sampler(self, time_major, tmp_path):
        sampler = Sampler(time_major, 64, memory_budget=BUDGET, scratch_dir=tmp_path)
        list(sampler)
        assert (len(open_files(tmp_path)), os.listdir(tmp_path)) == (1, [])
        del sampler
        assert not open_files(tmp_path)

    @on_linux
    def test_a_killed_process_leaves_nothing(self, time_major, tmp_path):
        code = f"""if True:
            import rlrecord
            sampler = rlrecord.open({time_major.name!r}).sampler(64, memory_budget=1e5, scratch_dir={str(tmp_path)!r})
            next(iter(sampler))
            input("ready\\n")
        """
        with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
            child.stdout.readline()
            held = open_files(tmp_path, child.pid)
            child.send_signal(signal.SIGKILL)
        assert (len(held), os.listdir(tmp_path)) == (1, [])

    def test_too_little_room_is_seen_before_the_disk_is_filled(self, sampler, time_major, monkeypatch):
        monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=scratch._SPARE_BYTES + 1000))
        monkeypatch.delattr(scratch.ScratchFile, "append")
        self.assert_streams(sampler, time_major, "needs about 1 MiB in .* which has 0 to spare")

    @pytest.mark.parametrize("room", [0, 300_000])
    def test_a_disk_that_fills_midway(self, sampler, time_major, monkeypatch, room):
        class Filling(io.BytesIO):
            def write(self, data):
                if self.tell() >= room:
                    raise OSError(errno.ENOSPC, "No space left on device")
                return super().write(data[:100])

        file = Filling()
        monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: file)
        self.assert_streams(sampler, time_major, "No space left")
        assert file.closed

    def test_a_folder_that_cannot_be_made(self, time_major, tmp_path):
        (tmp_path / "file").touch()
        sampler = Sampler(time_major, 64, memory_budget=BUDGET, scratch_dir=tmp_path / "file" / "scratch")
        self.assert_streams(sampler, time_major, "cannot be written in .*scratch")

    @on_linux
    def test_a_temporary_folder_in_memory_is_passed_over(self, time_major, tmp_path, monkeypatch):
        if not os.path.ismount("/dev/shm") or scratch._is_memory(str(tmp_path)):
            pytest.skip("It needs one folder in memory and one on a disk.")
        monkeypatch.setattr(tempfile, "tempdir", "/dev/shm")
        monkeypatch.setattr(scratch, "_ON_DISK", str(tmp_path))
        next(iter(sampler := Sampler(time_major, 64, memory_budget=BUDGET)))
        assert len(open_files(tmp_path)) == 1
        monkeypatch.setattr(scratch, "_ON_DISK", "/dev/shm")
        sampler.set_epoch(0)
        self.assert_streams(pickle.loads(pickle.dumps(sampler)), time_major, "are memory")

    @on_linux
    def test_ctrl_c_frees_it_and_the_next_iteration_begins_anew(self, sampler, time_major, tmp_path, monkeypatch):
        append, calls = scratch.ScratchFile.append, itertools.count()

        def interrupted(file, data):
            if next(calls) == 200:
                raise KeyboardInterrupt
            return append(file, data)

        monkeypatch.setattr(scratch.ScratchFile, "append", interrupted)
        with pytest.raises(KeyboardInterrupt) as kept:
            list(sampler)
        assert kept.tb is not None
        assert not open_files(tmp_path)
        sampler.set_epoch(0)
        assert ids_of(sampler) == ids_of(Sampler(time_major, 64, memory_budget=BUDGET))

    def test_two_iterators_and_a_forked_process_read_it_at_once(self, sampler, decoded):
        expected = ids_of(sampler)

        def read_twice():
            sampler.set_epoch(0)
            first = iter(sampler)
            sampler.set_epoch(0)
            assert [ids_of(batches) for batches in zip(*zip(first, sampler, strict=True), strict=True)] == [
                expected
            ] * 2
            assert set(decoded.values()) == {1}

        child = multiprocessing.get_context("fork").Process(target=read_twice, daemon=True)
        child.start()
        read_twice()
        child.join(60)
        assert child.exitcode == 0

    def test_a_copy_prepares_its_own_and_needs_no_pread(self, sampler, monkeypatch):
        list(sampler)
        clone, expected = pickle.loads(pickle.dumps(sampler)), ids_of(sampler)
        monkeypatch.setattr(scratch, "os", types.SimpleNamespace(makedirs=os.makedirs, getpid=os.getpid))
        assert ids_of(clone) == expected


@pytest.mark.parametrize("options", [{}, {"window": 2}], ids=["steps", "windows"])
def test_a_workers_batches_come_from_every_row_group_of_its_rank(time_major, options):
    def groups_of(sampler):
        return {step // (ROWS // 50) for step in ids_of(sampler)}

    assert groups_of(Sampler(time_major, 64, **options)._for_worker(1, 2)) == set(range(50))
    rank = Sampler(time_major, 64, rank=1, world_size=2, **options)
    workers = [ids_of(rank._for_worker(worker, 2)) for worker in range(2)]
    assert sorted(workers[0] + workers[1]) == sorted(ids_of(rank))


def test_a_large_info_in_few_rows_counts_towards_the_budget(tmp_path):
    infos = [{"frame": np.full(50_000, step % 251, np.uint8)} if step % 200 == 150 else {} for step in range(20_000)]
    with rlrecord.Writer(tmp_path) as writer:
        writer.write({"new_infos": infos})
    held = rlrecord.open(tmp_path).sampler(64, columns="new_infos")._batcher.batch_bytes / 64
    assert held > 50_000 / 200


@pytest.mark.slow
def test_each_worker_of_a_data_loader_prepares_its_share(time_major):
    from torch.utils.data import DataLoader

    dataset = Sampler(time_major, 64, memory_budget=BUDGET).to_torch()
    loader = DataLoader(dataset, batch_size=None, num_workers=2, persistent_workers=True)
    first, second = ids_of(loader), ids_of(loader)
    assert sorted(first) == sorted(second) == list(range(ROWS))
    assert first != second


@pytest.mark.parametrize("is_terminal", [False, True])
def test_preparing_shows_progress_once_it_takes_long(tmp_path, monkeypatch, capsys, is_terminal):
    scan = write_numbered(tmp_path, 400, 100)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    clock = itertools.count(step=0.1)
    monkeypatch.setattr(preparing, "time", types.SimpleNamespace(monotonic=lambda: next(clock)))
    list(Sampler(scan, 8, memory_budget=2000))
    assert capsys.readouterr().err == ""
    clock = itertools.count(step=30)
    list(Sampler(scan, 8, memory_budget=2000))
    lines = capsys.readouterr().err.split("\r" if is_terminal else "\n")
    assert lines[0] == "Preparing to shuffle: 25%, 90 s left"
    assert lines[-2].strip() == ("" if is_terminal else "Preparing to shuffle: 100%, 0 s left")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shuffle": True}, "shuffle is True; expected 'exact' or 'stream'"),
        ({"scratch_dir": 3}, "scratch_dir is 3"),
        ({"scratch_dir": "memory://scratch"}, "local folder"),
    ],
)
def test_bad_arguments_are_named(time_major, options, message):
    with pytest.raises(rlrecord.ConfigError, match=message):
        Sampler(time_major, 4, **options)
