"""A dataset's table, written again, gives the arrays that the dataset was written from."""

import pickle

import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

import rlrecord
from rlrecord.common.trees import map_tree
from rlrecord.errors import BatchError, RLRecordWarning
from tests.storage.tables.ways import BARE, OURS, concat, episode, take, with_column, without, written
from tests.support.same import assert_same

ROWS = 12
DTYPES = ("bool", "uint8", "int16", "int64", "uint64", "float16", "float32", "float64")
SHAPES = ((), (), (1,), (3,), (2, 3), (20, 20, 3))


def random_value(rng, rows, depth=0):
    if depth < 2 and (kind := rng.random()) < 0.35:
        members = [random_value(rng, rows, depth + 1) for _ in range(rng.integers(1, 4))]
        return tuple(members) if kind < 0.15 else dict(zip(("camera", "a.b", "0"), members, strict=False))
    dtype, shape = np.dtype(rng.choice(DTYPES)), (rows, *SHAPES[rng.integers(len(SHAPES))])
    if dtype.kind in "iu":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)
    return rng.random(shape) < 0.5 if dtype.kind == "b" else rng.normal(size=shape).astype(dtype)


def random_steps(rng):
    observations, step = random_value(rng, ROWS + 1), np.arange(ROWS)
    return {
        "obs": map_tree(lambda rows: rows[:-1], observations),
        "new_obs": map_tree(lambda rows: rows[1:], observations),
        "actions": random_value(rng, ROWS),
        "rewards": rng.normal(size=ROWS).astype(np.float32),
        "eps_id": step // 4 + 2**60,
        "t": (step % 4).astype(np.int32),
        "name": np.array([None if i % 5 == 1 else f"é{i}" for i in step], object),
        "seen": np.array([rng.random((i % 3, 2), np.float32) for i in step], object),
        "things": np.array([{"n": int(i)} if i % 2 else {"m": ["x"]} for i in step], object),
        "infos": np.array([{"won": bool(i % 2), "at": {"x": i / 2}} if i % 3 else {} for i in range(ROWS)], object),
        "new_infos": np.array([{"id": 2**62 + i, "who": "me"} if i % 4 == 3 else {} for i in range(ROWS)], object),
    }


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("way", OURS)
def test_random_steps_come_back_after_random_edits(tmp_path, way, seed):
    rng = np.random.default_rng([seed, list(OURS).index(way)])
    steps, agents = random_steps(rng), np.arange(ROWS) // 6
    if way == "polars in pandas":  # polars gives pandas its ints with nulls as floats, which rounds the ids.
        del steps["new_infos"]
    with rlrecord.Writer(tmp_path / "a", run="first") as writer:
        for half in (slice(0, 5), slice(5, None)):
            columns = map_tree(lambda rows, half=half: rows[half], steps)
            writer.write(columns, policy_id=7, agent_id=agents[half], phase="eval", iteration=half.start)
    table, rows = OURS[way](tmp_path / "a"), np.append(rng.permutation(ROWS)[:8], [3, 4])
    table = concat([take(table, rows[:5]), take(table, rows[5:])])
    table = with_column(with_column(without(table, "rewards"), "rewards", rows / 10), "mine", rows * 2)

    copy = written(tmp_path / "b", table)

    expected = map_tree(lambda values: values[rows], {name: steps[name] for name in steps if name != "rewards"})
    found = copy.to_numpy()
    for name, values in (expected | {"rewards": rows / 10, "mine": rows * 2}).items():
        assert_same(found[name], values, name)
    assert set(copy.columns) == {*rlrecord.open(tmp_path / "a").columns, "mine"}
    assert (copy.policies, copy.runs["run"].tolist(), set(found["phase"])) == ([7], ["first"], {"eval"})
    assert copy.to_pandas()[["agent_id", "iteration"]].values.tolist() == [[r // 6, 5 * (r >= 5)] for r in rows]


@pytest.fixture
def game(tmp_path):
    """Images, whose `new_obs` files leave null, and infos that JSON alone cannot hold."""
    frames, step = np.random.default_rng(0).integers(0, 255, (9, 20, 20, 3), np.uint8), np.arange(6)
    now = step + step // 3
    steps = {"obs": (frames[now], np.float32(step[:, None, None] * np.ones((2, 2)))), "actions": step % 2}
    steps |= {"new_obs": (frames[now + 1], steps["obs"][1] + 1), "eps_id": step // 3, "t": step % 3}
    steps["infos"] = np.array([{3: (1, np.float32(i)), "gap": float("nan")} for i in range(6)], object)
    written(tmp_path / "game", steps)
    space = spaces.Tuple([spaces.Box(0, 255, (20, 20, 3), np.uint8), spaces.Box(0, 9, (2, 2))])
    return tmp_path / "game", steps, {"observation_space": space}


@pytest.mark.parametrize("way", BARE)
@pytest.mark.parametrize("shapes_from", ["spaces", "an earlier table"])
def test_a_bare_table_gets_its_shapes_its_new_obs_and_its_infos(tmp_path, game, way, shapes_from):
    path, steps, options = game
    if shapes_from != "spaces":
        options = None
        rlrecord.open(path).head()
    rows = np.array([5, 0, 2, 1, 4])
    copy = written(tmp_path / "copy", take(BARE[way](path), rows), options=options)
    assert_same(copy.to_numpy(list(steps)), map_tree(lambda values: values[rows], steps))
    assert copy.columns == rlrecord.open(path).columns


def test_a_bare_table_is_refused_where_it_lacks_what_it_takes(tmp_path, game):
    path, steps, options = game
    with pytest.raises(BatchError, match=r"obs\.0 holds arrays as their 1,200 bytes.*give the writer the env's spaces"):
        written(tmp_path / "copy", pd.read_parquet(path))
    for edit in (
        lambda frame: frame[frame["t"] != 1],
        lambda frame: frame[frame["t"] == 0],
        lambda f: f.drop(columns="t"),
    ):
        with pytest.raises(BatchError, match=r"new_obs\.0 is null where a file has it as the next row's obs\.0"):
            written(tmp_path / "copy", edit(pd.read_parquet(path)), options=options)
    with pytest.warns(RLRecordWarning, match="this process has not read"):
        copy = written(tmp_path / "copy", BARE["bare arrow"](path))  # Only pyarrow keeps the file's footer.
    assert_same(copy.to_numpy(list(steps)), steps)


def test_heads_trajectories_and_chosen_columns(tmp_path, game):
    path, steps, _ = game
    data, names = rlrecord.open(path), ["obs", "new_obs", "actions", "eps_id", "t"]
    steps = {name: steps[name] for name in names}
    tables = [
        data.head(6),
        pd.concat([trajectory.to_pandas() for trajectory in data.episodes()], ignore_index=True),
        pd.concat([trajectory.to_pandas() for trajectory in data.episodes(data.columns)]),
        data.to_pandas(order="episode").set_index(["eps_id", "t"]),
        pickle.loads(pickle.dumps(data.to_pandas(names))),
        data.to_arrow(names),
        data.to_arrow().to_reader(),
        data.to_polars(names),
    ]
    for number, table in enumerate(tables):
        assert_same(written(tmp_path / str(number), table).to_numpy(names), steps)


def test_a_frame_with_tokens_is_an_ordinary_frame(tmp_path):
    frame = written(tmp_path / "a", episode(0, 3)).to_pandas()
    assert len(str(frame.attrs)) < 50
    frame.to_parquet(tmp_path / "frame.parquet")
    again = pd.concat([pd.read_parquet(tmp_path / "frame.parquet"), pd.DataFrame(episode(1, 2))])
    assert written(tmp_path / "b", again).summary()["length"].tolist() == [3, 2]


@pytest.mark.parametrize("way", ["pandas", "polars", "arrow"])
def test_policies_of_unlike_shapes_and_columns(tmp_path, way):
    rng = np.random.default_rng(0)
    steps = {
        "cat": {"obs": rng.random((3, 2, 3), np.float32), "lives": np.int8([1, 2, 3]), "logp": rng.random(3)},
        "mouse": {"obs": rng.random((2, 5), np.float32), "infos": np.array([{"hid": True}, {}], object)},
    }
    if way == "pandas":  # No other table holds these in one column.
        steps["cat"]["actions"], steps["mouse"]["actions"] = np.int32([0, 1, 0]), rng.random((2, 2), np.float32)
    with rlrecord.Writer(tmp_path / "a") as writer:
        for policy_id, columns in steps.items():
            writer.write(columns, policy_id=policy_id)
    copy = written(tmp_path / "b", OURS[way](tmp_path / "a"))
    for policy_id, columns in steps.items():
        of_policy = copy.filter(policy_id=policy_id)
        assert_same(of_policy.to_numpy(list(columns)), columns)
        assert set(of_policy.columns[:-7]) == set(columns)
    with pytest.raises(BatchError, match=r"policies \['cat', 'mouse'\], whose shapes differ"):
        written(tmp_path / "c", rlrecord.open(tmp_path / "a").to_pandas(["obs"]))


@pytest.mark.parametrize("way", OURS)
def test_columns_that_some_rows_lack_and_infos_of_arrays(tmp_path, way):
    first = {"t": np.arange(2), "infos": {"grid": np.ones((2, 2, 2), np.uint8)}}
    second = {"t": np.arange(2, 4), "infos": {"grid": np.zeros((2, 2, 2), np.uint8)}, "flag": np.array([True, False])}
    second |= {"count": np.int16([1, 2]), "image": np.ones((2, 32, 32), np.uint8), "batch_id": np.array([5, 6])}
    second["phasor"] = np.complex64([1j, 2])
    data = written(tmp_path / "a", first, second)
    found, expected = written(tmp_path / "b", OURS[way](tmp_path / "a")).to_numpy(), data.to_numpy()
    for name in ("infos", "flag", "count", "image", "phasor", "user.batch_id"):
        assert_same(map_tree(np.ma.getmaskarray, found[name]), map_tree(np.ma.getmaskarray, expected[name]))
        assert_same(map_tree(np.ma.getdata, found[name]), map_tree(np.ma.getdata, expected[name]))


@pytest.mark.parametrize("way", ["pandas", "polars", "bare pandas"])
def test_states_stay_with_whole_sequences(tmp_path, way):
    steps = {"t": np.arange(5), "seq_lens": np.array([3, 2]), "state_in_0": np.float32([[1, 2], [3, 4]])}
    data = written(tmp_path / "a", steps)
    table = (OURS | BARE)[way](tmp_path / "a")
    pd.testing.assert_frame_equal(written(tmp_path / "b", table).to_pandas(list(steps)), data.to_pandas(list(steps)))
    with pytest.warns(RLRecordWarning, match="seq_lens, state_in_0 are left out"):
        assert written(tmp_path / "c", take(table, [0, 2, 3])).columns[:2] == ["t", "policy_id"]


@pytest.mark.parametrize("way", ["pandas", "polars", "arrow"])
def test_vectors_that_have_one_length_after_an_edit_are_one_array(tmp_path, way):
    obs = [np.ones((length, 2), np.float16) for length in (1, 3, 3)]
    written(tmp_path / "a", {"obs": obs, "grid": np.zeros((3, 2, 2))})
    table = take(OURS[way](tmp_path / "a"), [1, 2])
    found = written(tmp_path / "b", table).to_numpy()
    assert_same(found["obs"], np.stack(obs[1:]))
    if way != "arrow":  # There a tensor is flat already.
        flattened = written(tmp_path / "c", with_column(table, "grid", np.zeros((2, 4))))
        assert flattened.to_numpy()["grid"].shape == (2, 4)
