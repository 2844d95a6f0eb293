"""Time-major data gives the same answers whether or not its fragments are joined and its rows shelved."""

import contextlib
import itertools
import pickle
import random
import re
import tempfile
import warnings
from collections import Counter

import numpy as np
import pyarrow.parquet as pq
import pytest

import rlrecord
from rlrecord.dataset.trajectories import interleaving, shelf, unfinished
from rlrecord.dataset.trajectories.index import index_trajectories
from rlrecord.jobs.compaction import plan
from rlrecord.storage.parquet.reading import ParquetFile
from tests.dataset.test_filters_join_nothing import KEYS, check_every_reader, generate, narrowings


def shrink(monkeypatch, rng):
    """Make a few rows take the paths that millions do."""
    monkeypatch.setattr(interleaving, "_LEAST_FRAGMENTS", rng.choice([1, 10]))
    monkeypatch.setattr(interleaving, "_SHORT_ROWS", rng.choice([3, 1000]))
    monkeypatch.setattr(interleaving, "_BLOCK_ROWS", rng.choice([1, 40, 10**6]))
    monkeypatch.setattr(unfinished, "_NEAR_BYTES", rng.choice([1, 20_000]))
    monkeypatch.setattr(unfinished, "_BUNDLE_BYTES", rng.choice([1, 30_000, 10**9]))
    monkeypatch.setattr(shelf, "_MEMORY_BYTES", rng.choice([0, 2000]))
    monkeypatch.setattr(shelf, "_FILE_BYTES", 3000)
    monkeypatch.setattr(shelf, "_LARGE_BYTES", rng.choice([8, 2**16]))
    monkeypatch.setattr(plan, "_MERGED_AT_ONCE", rng.choice([30, 10**6]))


def write_unruly(path, rng):
    """Vector envs whose agents come and go, with ids of any kind, and steps that are lost, doubled or handed over."""
    ids, has_t = rng.choice(["unique", "unique", "text", "slot", "slot", "resets", None]), rng.random() < 0.8
    envs, agents, absent = rng.randint(1, 5), rng.randint(1, 3), rng.choice([0, 0, 0.3])
    lost, doubled, handed_over = (rng.choice([0, 0, 0, 0.08]) for _ in range(3))
    n_step, policies, counter = rng.choice([1, 1, 2]), rng.choice(["ppp", "pqp"]), itertools.count()
    episodes, resets = {}, Counter()
    with contextlib.ExitStack() as stack:
        writers = [stack.enter_context(rlrecord.Writer(path)) for _ in range(rng.randint(1, 2))]
        for iteration, side in itertools.product(range(6), range(len(writers))):
            rows = []
            for _, env in itertools.product(range(rng.choice([1, 3, 6])), range(envs)):
                seat = side, env
                if seat not in episodes:
                    episodes[seat] = next(counter), rng.choice([1, 4, 9, 25]), [0] * agents, itertools.count()
                    resets[seat] += 1
                episode, length, steps, clock = episodes[seat]
                eps_id = {"unique": episode, "text": f"e{episode}", "slot": env, "resets": resets[seat]}.get(ids)
                env_t = next(clock)
                for agent, t in enumerate(steps):
                    if t < length and rng.random() >= absent:
                        steps[agent] += 1
                        obs = 1000 * episode + 100 * agent + t
                        row = {"obs": obs, "new_obs": obs + 1, "rewards": rng.random(), "env_t": env_t}
                        row |= {"terminateds": t >= length - n_step, "new_infos": {"at": obs}}
                        row |= ({"eps_id": eps_id} if ids else {}) | ({"t": t} if has_t else {})
                        rows += [(agent, row)] * ((rng.random() >= lost) + (rng.random() < doubled))
                if min(steps) == length:
                    del episodes[seat]
            writer = writers[-1 - side if rng.random() < 3 * handed_over else side]
            for policy in "pq":
                if chosen := [(agent, row) for agent, row in rows if policies[agent] == policy]:
                    columns = {name: [row[name] for _, row in chosen] for name in chosen[0][1]}
                    columns |= {"sometimes": columns["obs"]} if iteration % 3 else {}
                    agent_ids = [agent for agent, _ in chosen]
                    writer.write(columns, policy_id=policy, agent_id=agent_ids, iteration=iteration // 2)
            if rng.random() < 0.6:
                writer.flush()


def plain(arrays):
    return {name: (type(array).__name__, str(array.dtype), array.tolist()) for name, array in arrays.items()}


def answers(path, compacted):
    """What every reader says of a dataset, in a form that `==` compares."""
    whole, found = rlrecord.open(path), {}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for name, data in {
            "whole": whole,
            "iteration": whole.filter(iteration=1),
            "agent": whole.filter(agent_id=0),
            "rows": whole.filter(where={"rewards": lambda rewards: rewards > 0.15}),
            "complete": whole.filter(complete=True),
        }.items():
            summary = data.summary(gamma=0.9)
            found[name, "summary"] = summary.round(9).to_csv(), list(map(str, summary.dtypes))
            found[name, "episodes"] = [(repr(each), each.iteration, plain(each)) for each in data.episodes()]
            if len(data):
                found[name, "windows"] = plain(data.windows(3, stride=2, columns="obs"))
                found[name, "returns"] = data.discounted_returns(0.9).round(9).tolist()
        for eps_id in whole.summary()["eps_id"].dropna().unique()[:3].tolist():
            try:
                episode = whole.joint(eps_id, "obs")
                found[eps_id, "joint"] = episode.agents, episode.steps.tolist(), episode.mask.tolist(), plain(episode)
            except rlrecord.QueryError as error:
                found[eps_id, "joint"] = str(error)
        found["verify"] = repr(rlrecord.verify(path))
        rlrecord.compact(path, compacted, file_bytes=30_000, typed_infos=True)
        found["compact"] = [
            (re.sub(r"/.*", "", str(file.relative_to(compacted))), table["obs"].to_pylist(), table["new_infos.at"])
            for file in sorted(compacted.rglob("*.parquet"))
            for table in [pq.read_table(file)]
        ]
        found["compacted"] = rlrecord.open(compacted).to_pandas().drop(columns=["writer_id", "written_at"]).to_csv()
    return found | {"warnings": [str(warning.message) for warning in caught]}


def seeds(quick, slow):
    return [*range(quick), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, slow))]


@pytest.mark.filterwarnings("ignore:The columns .* differ from those of its earlier files")
@pytest.mark.parametrize("seed", seeds(4, 30))
def test_joining_and_shelving_change_no_answer(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    write_unruly(tmp_path / "run", rng)
    expected = answers(tmp_path / "run", tmp_path / "plainly")
    shrink(monkeypatch, rng)
    for name, found in answers(tmp_path / "run", tmp_path / "joined").items():
        assert found == expected[name], name


@pytest.mark.parametrize("seed", seeds(1, 4))
@pytest.mark.parametrize("keys", KEYS, ids=str)
def test_every_reader_gives_the_steps_that_were_generated(tmp_path, monkeypatch, keys, seed):
    rng = random.Random(f"joined{keys}{seed}")
    shrink(monkeypatch, rng)
    truth = generate(tmp_path, rng, *keys)
    assert rlrecord.verify(tmp_path).problems == []
    for _, data in itertools.islice(narrowings(rlrecord.open(tmp_path), rng, has_ids=keys[0] is not None), 3):
        check_every_reader(data, truth)


def write_vector_env(path, envs, steps, steps_in_file, absent=0.0, width=0):
    """One episode for each env. A step's reward is `1000 * env + t`, and so is each number of a wide `obs`."""
    rng, t = np.random.default_rng(0), np.zeros(envs, int)
    with rlrecord.Writer(path) as writer:
        for step in range(steps):
            env = np.flatnonzero(rng.random(envs) >= absent)
            batch = {"eps_id": env, "t": t[env], "rewards": 1000.0 * env + t[env]}
            if width:
                obs = np.repeat(batch["rewards"][:, None], width, 1)
                batch |= {"obs": obs, "new_obs": obs + 1}
            writer.write(batch)
            t[env] += 1
            if step % steps_in_file == steps_in_file - 1:
                writer.flush()
    return t


@pytest.mark.parametrize(("absent", "most_bytes_a_row"), [(0, 2), (0.1, 6)])
def test_the_index_has_a_fragment_for_each_episode(tmp_path, absent, most_bytes_a_row):
    lengths = write_vector_env(tmp_path, 1000, 400, 50, absent)
    data = rlrecord.open(tmp_path)
    index = index_trajectories(data._scan)
    assert len(index.fragments) == 1000
    assert len(pickle.dumps(index)) < most_bytes_a_row * len(data)
    rows = pickle.loads(pickle.dumps(index)).scan_rows(np.arange(1000), np.zeros(1000, int), index.length)
    expected = [1000 * env + np.arange(lengths[env]) for env in index.eps_id.to_pylist()]
    assert np.array_equal(data.to_numpy("rewards")["rewards"][rows], np.concatenate(expected))


def test_an_episode_whose_flagged_steps_lie_in_two_files_is_one(tmp_path):
    with rlrecord.Writer(tmp_path) as writer:
        for t in (np.arange(3), np.arange(3, 4)):
            writer.write({"eps_id": 0 * t, "t": t, "terminateds": t >= 2})
            writer.flush()
    assert [episode["t"].tolist() for episode in rlrecord.open(tmp_path).episodes()] == [[0, 1, 2, 3]]


@pytest.fixture
def frames(tmp_path, monkeypatch):
    """Eight interleaved episodes in six files, with room in memory for none of them."""
    write_vector_env(tmp_path / "run", 8, 12, 2, width=256)
    for module, name in ((unfinished, "_NEAR_BYTES"), (unfinished, "_BUNDLE_BYTES"), (shelf, "_MEMORY_BYTES")):
        monkeypatch.setattr(module, name, 1)
    return tmp_path / "run"


def check_frames(episodes):
    for env, episode in zip(range(8), episodes, strict=True):
        assert (episode["obs"] == 1000 * env + np.arange(12)[:, None]).all()
        assert np.array_equal(episode["new_obs"], episode["obs"] + 1)
        assert np.array_equal(episode.env_observations(), episode["obs"])
        assert episode["obs"].flags.writeable


def test_each_row_group_is_decoded_once(frames, monkeypatch):
    reads, read = Counter(), ParquetFile.read

    def counting_read(file, group, names):
        reads.update([(file.location, group)] * ("obs" in names))
        return read(file, group, names)

    monkeypatch.setattr(ParquetFile, "read", counting_read)
    check_frames(rlrecord.open(frames).episodes())
    assert list(reads.values()) == [1] * 6
    assert rlrecord.compact(frames, frames.with_name("compacted"), file_bytes=100_000).files > 3
    assert list(reads.values()) == [2] * 6
    check_frames(rlrecord.open(frames.with_name("compacted")).episodes())


def test_scratch_files_are_closed_when_reading_stops(frames, monkeypatch):
    files, make = [], tempfile.TemporaryFile
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **options: files.append(make(**options)) or files[-1])
    episodes = rlrecord.open(frames).episodes()
    next(episodes)
    assert [file.closed for file in files] == [False]
    del episodes
    assert files[0].closed


def test_without_room_for_scratch_files_the_steps_stay_in_memory(frames, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(frames / "absent"))
    with pytest.warns(rlrecord.RLRecordWarning, match="Set TMPDIR") as caught:
        check_frames(rlrecord.open(frames).episodes())
    assert len(caught) == 1
