import itertools
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rlrecord
from rlrecord.dataset.dataset import scan_of
from rlrecord.dataset.trajectories.index import index_trajectories
from rlrecord.dataset.trajectories.returns import Returns, trajectory_returns
from rlrecord.dataset.trajectories.windows import cut_windows


def steps(eps_id, first, stop, end=None, *, tag=0, without=()):
    """Each step's reward tells which it is."""
    t = np.arange(first, stop)
    columns = {
        "eps_id": np.full(len(t), eps_id),
        "t": t,
        "rewards": (100.0 * tag + t),
        "terminateds": (t == stop - 1) & (end == "terminated"),
        "truncateds": (t == stop - 1) & (end == "truncated"),
    }
    return {name: column for name, column in columns.items() if name not in without}


def write(path, *batches, **context):
    with rlrecord.Writer(path) as writer:
        for batch in batches:
            writer.write(batch, **context)


def stitched(data):
    """The index, and each trajectory's rewards."""
    index = index_trajectories(scan_of(data))
    rewards = data.to_numpy("rewards")["rewards"]
    rows = index.scan_rows(np.arange(len(index)), np.zeros(len(index), int), index.length)
    assert sorted(rows) == list(range(len(data)))
    return index, [piece.tolist() for piece in np.split(rewards[rows], np.cumsum(index.length))[:-1]]


@pytest.mark.parametrize("ids", [(2**62 + 1, 2**62 + 2), ("a", "b"), (2**64 - 1, 2**64 - 2)])
def test_fragments_join_across_files_writers_and_the_journal(tmp_path, ids):
    a, b = ids
    write(tmp_path, steps(a, 2, 4), steps(b, 0, 2, tag=1))
    with rlrecord.Writer(tmp_path) as writer:
        writer.write(steps(a, 0, 2))
        writer.flush()
        writer.write(steps(a, 4, 5, "truncated"))
        index, rewards = stitched(rlrecord.open(tmp_path))
    assert rewards == [[100, 101], [0, 1, 2, 3, 4]]
    assert index.eps_id.to_pylist() == [b, a]
    assert index.complete.tolist() == index.truncated.tolist() == [False, True]
    assert not index.terminated.any()
    assert pickle.loads(pickle.dumps(index)).length.tolist() == [2, 5]


def test_the_index_follows_fragments_and_not_rows(tmp_path):
    write(tmp_path, *(steps(7, first, first + 1000) for first in range(0, 5000, 1000)))
    index = index_trajectories(scan_of(tmp_path))
    assert (len(index.fragments), index.length.tolist()) == (1, [5000])


@pytest.mark.parametrize("key", ["agent_id", "agent_index"])
def test_agents_of_one_episode_stay_apart(tmp_path, key):
    rows = {"eps_id": [5] * 5, "t": [0, 0, 1, 1, 2], "rewards": [0, 10, 1, 11, 2], key: [0, 1, 0, 1, 0]}
    write(tmp_path, rows)
    index, rewards = stitched(rlrecord.open(tmp_path))
    assert rewards == [[10, 11], [0, 1, 2]]
    assert [getattr(index.actors[actor], key) for actor in index.actor] == [1, 0]


def test_an_id_used_again_starts_a_new_trajectory(tmp_path):
    with rlrecord.Writer(tmp_path) as one, rlrecord.Writer(tmp_path) as two:
        one.write(steps(0, 0, 2))
        two.write(steps(0, 0, 2, tag=1))
        one.write(steps(0, 2, 3, "terminated"))
        two.write(steps(0, 2, 4, "terminated", tag=1))
        one.write(steps(0, 0, 2, tag=2))
        one.write(steps(0, 0, 2, tag=3))
        one.write(steps(0, 2, 3, "terminated", tag=3))
    index, rewards = stitched(rlrecord.open(tmp_path))
    assert rewards == [[0, 1, 2], [200, 201], [300, 301, 302], [100, 101, 102, 103]]
    assert index.complete.tolist() == [True, False, True, True]


def test_gaps_and_repeats_are_told(tmp_path):
    gap = [steps(1, 0, 2), steps(1, 5, 6, "terminated")]
    repeat = [steps(2, 0, 2, tag=1), *[steps(2, 2, 4, tag=1)] * 2, steps(2, 4, 5, "terminated", tag=1)]
    write(tmp_path, *gap, *repeat)
    index, rewards = stitched(rlrecord.open(tmp_path))
    assert rewards == [[0, 1, 5], [100, 101, 102, 103], [102, 103, 104]]
    assert index.missing.tolist() == [3, 0, 0]
    assert index.repeats.tolist() == [False, False, True]
    assert not index.complete.any()


@pytest.mark.parametrize("without", [("t",), ("eps_id",), ("t", "eps_id")])
def test_written_order_stands_in_for_missing_keys(tmp_path, without):
    with rlrecord.Writer(tmp_path) as writer:
        writer.write(steps(1, 0, 2, without=without), iteration=1)
        writer.flush()
        writer.write(steps(1, 2, 3, "terminated", without=without), iteration=2)
        writer.write(steps(1, 0, 2, "truncated", tag=1, without=without), iteration=2)
        writer.write(steps(2, 0, 1, tag=2, without=without), iteration=3)
    write(tmp_path, steps(2, 0, 2, "terminated", tag=3, without=without))
    data = rlrecord.open(tmp_path)
    index, rewards = stitched(data)
    assert rewards == [[0, 1, 2], [100, 101], [200], [300, 301]]
    assert index.complete.tolist() == [True, True, False, True]
    index, rewards = stitched(data.filter(iteration=2))
    assert rewards == [[2], [100, 101]]
    assert (index.first_t.tolist(), index.complete.tolist()) == ([2, 0], [False, True])
    assert stitched(data.filter(iteration=[1, 3]))[1] == [[0, 1], [200]]


def test_no_rows_make_no_trajectories(tmp_path):
    write(tmp_path, steps(1, 0, 2))
    index, rewards = stitched(rlrecord.open(tmp_path).filter(iteration=9))
    assert (len(index), rewards, len(cut_windows(index, 3).rows), len(trajectory_returns(index))) == (0, [], 0, 0)
    Returns(index, 0.5)


def test_returns_stop_at_gaps_and_say_where_to_bootstrap(tmp_path):
    write(tmp_path, steps(1, 0, 2, tag=1), steps(2, 0, 2, "truncated", tag=2), steps(1, 4, 6, "terminated", tag=1))
    index = index_trajectories(scan_of(tmp_path))
    found = Returns(index, 0.5).of_chunk(0)
    assert found.returns.tolist() == [150.5, 101, 300.5, 201, 156.5, 105]
    assert found.bootstrap.tolist() == [0.25, 0.5, 0.25, 0.5, 0, 0]
    assert found.last_row.tolist() == [1, 1, 3, 3, 5, 5]
    assert trajectory_returns(index, 0.5).tolist() == [300.5, 150.5 + 156.5 / 16]


def test_a_nan_reward_stays_in_its_own_trajectory(tmp_path):
    write(tmp_path, steps(1, 0, 3, "terminated"), steps(2, 0, 2) | {"rewards": np.array([np.nan, 1])})
    returns = Returns(index_trajectories(scan_of(tmp_path)), 1).of_chunk(0).returns
    np.testing.assert_array_equal(returns, [3, 3, 2, np.nan, 1])


@settings(max_examples=25)
@given(st.lists(st.integers(1, 12), min_size=1, max_size=5), st.sampled_from([0, 0.5, 0.99, 1]), st.randoms())
def test_any_order_of_fragments_gives_the_same_returns(tmp_path_factory, lengths, gamma, random):
    path, pieces = tmp_path_factory.mktemp("run"), []
    for tag, length in enumerate(lengths):
        cuts = sorted({0, length, *(random.randrange(length) for _ in range(3))})
        for first, stop in itertools.pairwise(cuts):
            pieces.append(steps(tag, first, stop, "terminated" if stop == length else None, tag=tag))
    random.shuffle(pieces)
    for start in range(0, len(pieces), 6):
        write(path, *pieces[start : start + 6])
    data = rlrecord.open(path)
    index, rewards = stitched(data)
    assert sorted(rewards) == [[100 * tag + t for t in range(length)] for tag, length in enumerate(lengths)]
    returns, rows = Returns(index, gamma), data.to_numpy()
    expected = [
        sum(gamma ** (later - t) * (100 * tag + later) for later in range(t, lengths[tag]))
        for tag, t in zip(rows["eps_id"], rows["t"].tolist(), strict=True)
    ]
    found = np.concatenate([returns.of_chunk(chunk).returns for chunk in range(len(index.chunks))])
    np.testing.assert_allclose(found, expected)


@pytest.mark.parametrize(
    ("length", "stride", "expected"),
    [
        (3, None, [(0, 3), (3, 2), (5, 2)]),
        (3, 1, [(0, 3), (1, 3), (2, 3), (5, 2)]),
        (1, 3, [(0, 1), (3, 1), (5, 1)]),
        (9, 2, [(0, 5), (5, 2)]),
    ],
)
def test_windows_cover_each_stretch(tmp_path, length, stride, expected):
    write(tmp_path, steps(1, 0, 5), steps(1, 7, 9))
    windows = cut_windows(index_trajectories(scan_of(tmp_path)), length, stride)
    assert list(zip(windows.position.tolist(), windows.rows.tolist(), strict=True)) == expected


@pytest.mark.parametrize("shape", [(3,), (3, 1)])
@pytest.mark.parametrize("dtype", ["f2", "f4", "i1", ">f4", "g"])
def test_rewards_of_any_dtype_add_up(tmp_path, dtype, shape):
    write(tmp_path, steps(1, 0, 3) | {"rewards": np.array([1, 2, 4], dtype).reshape(shape)})
    assert trajectory_returns(index_trajectories(scan_of(tmp_path))).tolist() == [7]
