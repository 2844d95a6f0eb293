import collections
import gc
import itertools
import multiprocessing
import pickle
import subprocess
import sys
import threading
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import rlrecord
from rlrecord.dataset.chunk import Chunk
from rlrecord.dataset.sampling import buffer
from rlrecord.dataset.sampling.sampler import Sampler
from rlrecord.dataset.scan import Scan
from tests.support.same import assert_same

#: Far less than the datasets here, and far more.
STREAMED, IN_MEMORY = 30_000, 2**30
both_ways = pytest.mark.parametrize("budget", [STREAMED, IN_MEMORY], ids=["streamed", "in_memory"])


def write_numbered(path, rows, per_group, width=4):
    """Each step's `id` is its number, from which its `obs` follows. Each batch is a row group of its own."""
    with rlrecord.Writer(path) as writer, pytest.MonkeyPatch.context() as patch:
        patch.setattr("rlrecord.storage.file_plan.ROW_GROUP_BYTES", 1)
        for start in range(0, rows, per_group):
            ids = np.arange(start, min(start + per_group, rows))
            writer.write({"id": ids, "obs": obs_of(ids, width)}, iteration=start // per_group)
        writer.flush()
    return Scan.open(path)


def obs_of(ids, width=4):
    return (ids[..., None] + np.arange(width)).astype(np.float32)


def ids_of(batches):
    return [int(i) for batch in batches for i in (batch["id"][batch["mask"]] if "mask" in batch else batch["id"])]


def prefetch_threads():
    return [thread for thread in threading.enumerate() if thread.name == "rlrecord-prefetch"]


@pytest.fixture(scope="module")
def numbered(tmp_path_factory):
    scan = write_numbered(tmp_path_factory.mktemp("numbered"), 4003, 50)
    assert len(scan.chunks) == 81
    return scan


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """16 KiB a step, so that a batch of 64 is gathered on a thread."""
    return write_numbered(tmp_path_factory.mktemp("wide"), 1600, 16, width=4096)


@pytest.fixture(scope="module")
def episodes(tmp_path_factory):
    """Two agents in three envs, with their steps interleaved over many files. Also each trajectory's ids."""
    path = tmp_path_factory.mktemp("episodes")
    rng = np.random.default_rng(0)
    log, steps, numbers = collections.defaultdict(list), [], itertools.count()
    envs = [[next(numbers), 0, 5] for _ in range(3)]
    for _ in range(300):
        for env in envs:
            eps_id, t, length = env
            for agent in ("a", "b"):
                log[eps_id, agent].append(len(steps) + 1)
                steps.append((len(steps) + 1, eps_id, t, t + 1 == length, agent))
            env[:] = [next(numbers), 0, int(rng.integers(1, 40))] if t + 1 == length else [eps_id, t + 1, length]
    with rlrecord.Writer(path, max_file_bytes=1) as writer:
        for start in range(0, len(steps), 45):
            ids, eps_id, t, done, agent = map(np.array, zip(*steps[start : start + 45], strict=True))
            obs = {"position": obs_of(ids), "pair": (ids % 3, ids.astype(np.float16))}
            columns = {"id": ids, "eps_id": eps_id, "t": t, "terminateds": done, "obs": obs}
            writer.write(columns | {"infos": [{"id": int(i)} for i in ids]}, agent_id=agent)
    return Scan.open(path), sorted(log.values())


@both_ways
def test_each_step_comes_once_in_each_epoch_with_its_own_values(numbered, budget):
    sampler = Sampler(numbered, 64, epochs=2, memory_budget=budget)
    batches = list(sampler)
    assert sampler.in_memory == (budget == IN_MEMORY)
    assert len(sampler) == len(batches)
    assert [len(batch["id"]) for batch in batches] == ([64] * 62 + [35]) * 2
    first, second = ids_of(batches[:63]), ids_of(batches[63:])
    assert sorted(first) == sorted(second) == list(range(4003))
    assert first != second
    for batch in batches:
        assert_same(batch, {"id": batch["id"], "obs": obs_of(batch["id"])})


@both_ways
def test_the_seed_and_the_epoch_decide_the_order(numbered, budget):
    def sampler(**options):
        return Sampler(numbered, 64, memory_budget=budget, **options)

    one = sampler(seed=1)
    first, second = ids_of(one), ids_of(one)
    assert first != second
    assert first != ids_of(sampler(seed=2))
    assert first + second == ids_of(sampler(seed=1, epochs=2, prefetch=0))
    assert first + second == ids_of(itertools.islice(sampler(seed=1, epochs=None), 126))
    one.set_epoch(1)
    assert ids_of(one) == second
    assert ids_of(sampler(seed=None)) != ids_of(sampler(seed=None))


def test_a_stream_mixes_row_groups(numbered):
    sampler = Sampler(numbered, 64, memory_budget=76_000)
    batches = list(sampler)
    assert not sampler.in_memory
    assert np.mean([len(set(batch["id"] // 50)) for batch in batches]) > 15
    ids = np.array(ids_of(batches))
    assert abs(np.corrcoef(ids, np.arange(len(ids)))[0, 1]) < 0.35
    assert np.mean(np.abs(np.diff(ids)) == 1) < 0.01


def test_a_stack_is_uniformly_shuffled_however_it_was_filled():
    rng, orders = np.random.default_rng(0), collections.Counter()
    for _ in range(2400):
        stack = buffer.ShuffledStack(rng)
        for units in ([0], [1, 2], [3]):
            stack.add(np.array(units))
        orders[tuple(stack.draw(4))] += 1
    assert len(orders) == 24
    # The 99.9th percentile of chi-squared with 23 degrees of freedom.
    assert sum((count - 100) ** 2 / 100 for count in orders.values()) < 49.7


@both_ways
@pytest.mark.parametrize("world_size", [2, 7])
def test_shards_are_disjoint_whatever_their_seeds_and_spread_over_the_run(numbered, budget, world_size):
    shards = [
        ids_of(Sampler(numbered, 64, seed=rank, rank=rank, world_size=world_size, memory_budget=budget))
        for rank in range(world_size)
    ]
    assert sorted(itertools.chain(*shards)) == list(range(4003))
    assert {len(shard) for shard in shards} == {4003 // world_size, 4003 // world_size + 1}
    assert all(abs(np.mean(shard) - 2001) < 150 for shard in shards)


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("rows", [23, 24, 25, 26, 35])
def test_ranks_of_one_row_group_take_equally_many_batches(tmp_path, rows, drop_last):
    scan = write_numbered(tmp_path, rows, rows)
    samplers = [Sampler(scan, 4, rank=rank, world_size=3, drop_last=drop_last) for rank in range(3)]
    shards = list(map(list, samplers))
    expected = rows // 12 if drop_last else -(-rows // 12)
    assert list(map(len, shards)) == list(map(len, samplers)) == [expected] * 3
    ids = ids_of(itertools.chain(*shards))
    assert len(ids) == len(set(ids)) == (expected * 12 if drop_last else rows)
    assert {len(batch["id"]) for batch in itertools.chain(*shards)} <= ({4} if drop_last else {1, 2, 3, 4})


@pytest.mark.parametrize("workers", [2, 3, 11])
def test_a_shard_splits_evenly_among_workers(numbered, workers):
    sampler = Sampler(numbered, 64, columns="id", rank=1, world_size=2)
    parts = [ids_of(sampler._for_worker(worker, workers)) for worker in range(workers)]
    assert sorted(itertools.chain(*parts)) == sorted(ids_of(sampler))
    assert max(map(len, parts)) - min(map(len, parts)) <= 1


def test_a_shard_of_a_long_run_decodes_only_its_own_row_groups(numbered, monkeypatch):
    read, numpy = [], Chunk.numpy
    monkeypatch.setattr(Chunk, "numpy", lambda chunk, names: read.append(tuple(names)) or numpy(chunk, names))
    list(Sampler(numbered, 64, columns="id", rank=1, world_size=4, epochs=3))
    assert set(read) == {("id",)}
    assert len(read) <= 81 // 4 + 2


@both_ways
def test_drop_last_leaves_only_full_batches(numbered, budget):
    batches = list(Sampler(numbered, 64, drop_last=True, memory_budget=budget))
    assert [len(batch["id"]) for batch in batches] == [64] * 62
    assert len(set(ids_of(batches))) == 64 * 62


@both_ways
@pytest.mark.parametrize("world_size", [1, 2, 5])
def test_windows_are_cut_from_one_trajectory_each_and_padded(episodes, budget, world_size):
    scan, trajectories = episodes
    options = {"window": 8, "columns": ["id", "obs", "infos"], "world_size": world_size, "memory_budget": budget}
    shards = [list(Sampler(scan, 6, rank=rank, **options)) for rank in range(world_size)]
    assert len(set(map(len, shards))) == 1
    found = []
    for batch in itertools.chain(*shards):
        ids, mask = batch["id"], batch["mask"]
        assert_same(mask, np.arange(8) < mask.sum(axis=1, keepdims=True))
        assert_same(batch["obs"], {"position": obs_of(ids) * mask[..., None], "pair": (ids % 3, ids.astype("f2"))})
        assert batch["infos"].tolist() == [[{"id": i} if i else None for i in row] for row in ids.tolist()]
        assert not ids[~mask].any()
        found += [row[real].tolist() for row, real in zip(ids, mask, strict=True)]
    expected = sorted(ids[start : start + 8] for ids in trajectories for start in range(0, len(ids), 8))
    assert sorted(found) == expected != found


@both_ways
@pytest.mark.parametrize("world_size", [1, 2, 5])
def test_trajectories_come_whole_and_in_order(episodes, budget, world_size):
    scan, trajectories = episodes
    found = []
    for rank in range(world_size):
        sampler = Sampler(scan, 50, unit="trajectory", rank=rank, world_size=world_size, memory_budget=budget)
        batches = list(sampler)
        assert all(len(batch["id"]) - batch["lengths"][-1] < 50 <= len(batch["id"]) for batch in batches[:-1])
        assert abs(len(ids_of(batches)) - 1800 / world_size) <= 40
        found += [ids.tolist() for batch in batches for ids in np.split(batch["id"], np.cumsum(batch["lengths"])[:-1])]
    assert sorted(found) == trajectories != found


def test_the_small_budget_streams_windows_and_trajectories(episodes):
    assert not Sampler(episodes[0], 6, window=8, memory_budget=STREAMED, world_size=2).in_memory
    assert not Sampler(episodes[0], 50, unit="trajectory", memory_budget=STREAMED, world_size=2).in_memory


def test_drop_last_drops_a_short_batch_of_trajectories(episodes):
    sizes = [len(batch["id"]) for batch in Sampler(episodes[0], 1000, unit="trajectory", drop_last=True)]
    assert len(sizes) == 1
    assert sizes[0] >= 1000


def test_one_long_trajectory_leaves_no_shard_empty(tmp_path):
    with rlrecord.Writer(tmp_path) as writer:
        writer.write({"id": np.arange(103), "eps_id": np.repeat(np.arange(4), [1, 100, 1, 1])})
    scan = Scan.open(tmp_path)
    shards = [ids_of(Sampler(scan, 5, unit="trajectory", rank=rank, world_size=3)) for rank in range(3)]
    assert all(shards)
    assert sorted(itertools.chain(*shards)) == list(range(103))


@both_ways
@pytest.mark.parametrize("options", [{}, {"window": 5}, {"unit": "trajectory"}], ids=str)
def test_filters_apply(episodes, budget, options):
    sampler = Sampler(episodes[0].narrow(agents=["b"]), 16, memory_budget=budget, **options)
    assert sorted(ids_of(sampler)) == list(range(2, 1801, 2))


@both_ways
@pytest.mark.parametrize("packed", [False, True])
def test_every_kind_of_column_comes_as_to_numpy_gives_it(tmp_path, monkeypatch, budget, packed):
    monkeypatch.setattr(buffer, "_CACHE_BYTES", 0 if packed else 2**30)
    rng = np.random.default_rng(0)
    with rlrecord.Writer(tmp_path) as writer:
        monkeypatch.setattr("rlrecord.storage.file_plan.ROW_GROUP_BYTES", 1)
        for number in range(12):
            frames = rng.integers(0, 255, (11, 32, 32), np.uint8)
            columns = {
                "id": np.arange(10) + 10 * number,
                "obs": frames[:-1],
                "new_obs": frames[1:],
                "odd": rng.integers(0, 9, (10, 3), np.uint8),
                "half": rng.random((10, 2)).astype(ml_dtypes.bfloat16),
                "complex": rng.random(10) + 1j,
                "nothing": np.zeros((10, 0), np.float32),
                "text": [f"step {i}" for i in range(10)],
                "ragged": [np.arange(i) for i in range(10)],
                "infos": [{"number": number}] * 10,
            }
            writer.write(columns | ({"late": rng.random((10, 2))} if number % 2 else {}), iteration=number or None)
    data = rlrecord.open(tmp_path)
    expected = data.to_numpy()
    sampler = Sampler(Scan.open(tmp_path), 7, columns=list(expected), memory_budget=budget)
    for batch in sampler:
        assert list(batch) == list(expected)
        for name, found in batch.items():
            wanted = expected[name][batch["id"]]
            assert_same(np.ma.getmaskarray(found), np.ma.getmaskarray(wanted), name)
            assert_same(np.asarray(found), np.asarray(wanted), name)
            assert found.flags.writeable
            assert found.flags.c_contiguous


def test_by_default_infos_context_and_values_per_sequence_are_left_out(tmp_path):
    with rlrecord.Writer(tmp_path) as writer:
        writer.write({"id": np.arange(4), "infos": [{}] * 4, "seq_lens": [3, 1], "state_in_0": np.ones((2, 5))})
    assert list(next(iter(Sampler(Scan.open(tmp_path), 4)))) == ["id"]


@both_ways
def test_changing_a_batch_changes_no_other(numbered, budget):
    for batch in Sampler(numbered, 5000 if budget == IN_MEMORY else 64, epochs=2, memory_budget=budget):
        assert_same(batch["obs"], obs_of(batch["id"]))
        batch["obs"][:] = -1


def doubled(chunk, arrays):
    return {"double": arrays["id"] * 2, "id": arrays["id"].astype(np.int32)}


@both_ways
def test_derive_adds_and_replaces_columns(numbered, budget):
    for batch in Sampler(numbered, 64, columns="id", derive=doubled, memory_budget=budget):
        assert_same(batch, {"id": batch["id"].astype(np.int32), "double": batch["id"].astype(np.int64) * 2})


@pytest.mark.parametrize("options", [{}, {"window": 5}, {"unit": "trajectory"}], ids=str)
def test_a_pickled_sampler_goes_on_alike_and_carries_no_rows(episodes, options):
    sampler = Sampler(episodes[0], 16, seed=None, derive=doubled, **options)
    list(sampler)
    clone = pickle.loads(pickle.dumps(sampler))
    assert b"ShuffleBuffer" not in pickle.dumps(sampler)
    assert ids_of(clone) == ids_of(sampler)


def test_a_running_recording_is_sampled_too(tmp_path):
    with rlrecord.Writer(tmp_path) as writer:
        writer.write({"id": np.arange(10)})
        sampler = rlrecord.open(tmp_path).sampler(4)
    assert sorted(ids_of(pickle.loads(pickle.dumps(sampler)))) == sorted(ids_of(sampler)) == list(range(10))


def test_a_stream_stays_within_its_budget(wide, monkeypatch):
    monkeypatch.setattr(buffer.pa, "allocate_buffer", bytearray)  # So that tracemalloc sees the batches.
    budget = 1600 * 16384 // 4
    sampler = Sampler(wide, 32, memory_budget=budget)
    tracemalloc.start()
    try:
        assert sum(len(batch["id"]) for batch in sampler) == 1600
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert budget / 3 < peak < budget


@pytest.mark.parametrize(("budget", "threads"), [(2**23, 2), (IN_MEMORY, 1)])
def test_threads_end_when_the_iterator_is_dropped(wide, budget, threads):
    gc.collect()
    batches = iter(Sampler(wide, 64, epochs=None, memory_budget=budget))
    first = next(batches)
    assert len(prefetch_threads()) == threads
    running = prefetch_threads()
    del batches
    for thread in running:
        thread.join(60)
    assert not prefetch_threads()
    assert_same(first["obs"], obs_of(first["id"], 4096))
    without = iter(Sampler(wide, 64, prefetch=0, memory_budget=budget))
    assert_same(next(without), first)
    assert not prefetch_threads()


def test_an_iterator_carried_over_a_fork_raises_rather_than_hangs(wide):
    batches = iter(Sampler(wide, 64, epochs=None))
    next(batches)

    def in_child():
        with pytest.raises(rlrecord.ReadError, match="forked"):
            next(batches)

    child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
    assert len(next(batches)["id"]) == 64
    batches.close()


def test_damage_found_on_a_thread_is_raised_to_the_caller(tmp_path):
    scan = write_numbered(tmp_path, 640, 16, width=4096)
    (file,) = tmp_path.rglob("*.parquet")
    data = bytearray(file.read_bytes())
    data[scan.sources[0].metadata.row_group(20).column(1).data_page_offset + 50] ^= 1
    file.write_bytes(data)
    with pytest.raises(rlrecord.DamageError, match="row group 20"):
        list(Sampler(scan, 64, memory_budget=2**21))


def test_a_process_exits_with_an_iterator_still_running(wide):
    code = f"""if True:
        import sys, rlrecord
        batches = iter(rlrecord.open({wide.name!r}).sampler(64, epochs=None, memory_budget=2**23))
        next(batches)
        print(sorted({{"ray", "torch"}} & set(sys.modules)))
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout, done.stderr) == (0, "[]\n", "")


@pytest.mark.parametrize("options", [{}, {"window": 5}, {"unit": "trajectory"}], ids=str)
def test_without_steps_there_are_no_batches_and_no_endless_loop(episodes, options):
    scan = episodes[0].narrow(phases=["eval"])
    assert list(Sampler(scan, 4, rank=1, world_size=2, **options)) == []
    with pytest.raises(rlrecord.ConfigError, match="no steps"):
        next(iter(Sampler(scan, 4, epochs=None, **options)))


def test_an_endless_sampler_that_fills_no_batch_says_why(numbered):
    with pytest.raises(rlrecord.ConfigError, match=r"4003 steps.*no batch of 5000.*drop_last=False"):
        next(iter(Sampler(numbered, 5000, epochs=None, drop_last=True)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size is 0"),
        ({"batch_size": 2.5}, "batch_size is 2.5"),
        ({"seed": -1}, "seed is -1"),
        ({"epochs": 0}, "epochs is 0"),
        ({"rank": 2, "world_size": 2}, "below world_size"),
        ({"window": True}, "window is True"),
        ({"window": 4, "unit": "trajectory"}, "one of the two"),
        ({"unit": "episode"}, "'step' or 'trajectory'"),
        ({"memory_budget": "1GB"}, "number of bytes"),
        ({"prefetch": -1}, "prefetch is -1"),
        ({"columns": []}, "columns is empty"),
        ({"columns": ["ob"]}, "no column 'ob'"),
    ],
)
def test_bad_arguments_are_named(numbered, options, message):
    with pytest.raises(rlrecord.RLRecordError, match=message):
        Sampler(numbered, **{"batch_size": 4} | options)


def test_a_column_named_mask_is_not_overwritten(tmp_path):
    with rlrecord.Writer(tmp_path) as writer:
        writer.write({"id": np.arange(4), "eps_id": np.zeros(4, int), "mask": np.ones(4)})
    with pytest.raises(rlrecord.ConfigError, match="column of that name"):
        Sampler(Scan.open(tmp_path), 2, window=2)
