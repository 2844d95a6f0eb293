"""`order="episode"`, on a vector env whose steps tell their env, episode and `t` in `number`."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from gymnasium.spaces import Box

import rlrecord

LENGTHS = np.array([3, 4, 7])
STEPS = 11


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """The first env's episodes terminate, the others' are truncated, and each one's last is unfinished."""
    path = tmp_path_factory.mktemp("vector")
    space = Box(0, 10**4, (1,))
    with pytest.MonkeyPatch.context() as patch, rlrecord.Writer(path, action_space=space) as writer:
        patch.setattr("rlrecord.storage.file_plan.ROW_GROUP_BYTES", 600)
        for step in range(STEPS):
            eps_id, t = 10 * np.arange(3) + step // LENGTHS, step % LENGTHS
            number = np.float32(100 * eps_id + t)
            columns = {
                "eps_id": eps_id,
                "t": t,
                "number": number,
                "obs": {"x": number},
                "new_obs": {"x": number + 1},
                "actions": number[:, None],
                "action_dist_inputs": np.stack([number, 0 * number], axis=1),
                "rewards": np.ones(3),
                "terminateds": (t == LENGTHS - 1) & (LENGTHS == 3),
                "truncateds": (t == LENGTHS - 1) & (LENGTHS > 3),
                "new_infos": [{"number": int(each)} for each in number],
            }
            writer.write(columns, iteration=step // 4)
    return rlrecord.open(path)


@pytest.mark.parametrize("conditions", [{}, {"iteration": [0, 2]}, {"complete": True}, {"eps_id": 99}])
def test_everything_with_a_value_for_each_row_lines_up(data, conditions, monkeypatch):
    monkeypatch.setattr("rlrecord.dataset.trajectories.episode_order._BLOCK_BYTES", 1000)
    data = data.filter(**conditions)
    written = data.to_numpy("number")["number"].tolist()
    ids = data.summary()["eps_id"]
    expected = [number for eps_id in ids for number in sorted(written) if number // 100 == eps_id]
    assert sorted(expected) == sorted(written) and (expected != written or not written)
    frame = data.to_pandas(["number", "new_infos.number"], order="episode")
    assert frame.index.equals(pd.RangeIndex(len(data)))
    found = [
        data.to_numpy("obs", order="episode")["obs"]["x"],
        data.to_arrow(order="episode")["number"].to_numpy(),
        data.to_polars(order="episode").collect()["number"],
        frame["number"],
        frame["new_infos.number"],
        data.env_actions(order="episode")[:, 0],
        data.env_observations(order="episode")["x"],
        data.env_observations(new=True, order="episode")["x"] - 1,
        data.action_probs(order="episode").mean[:, 0],
    ]
    assert [list(values) for values in found] == [expected] * len(found)
    present = set(written)
    steps_left = [next(count for count in range(9) if number + count not in present) for number in expected]
    assert data.discounted_returns(1, order="episode").tolist() == steps_left


def test_a_lazy_query_sees_the_rows_in_episode_order(data):
    frame, expected = data.to_polars(order="episode"), data.to_pandas(order="episode")
    assert frame.head(4).select("number").collect()["number"].to_list() == [0, 1, 2, 1000]
    late = frame.filter(pl.col("t") > 1).collect()["number"].to_list()
    assert late == expected.loc[expected["t"] > 1, "number"].tolist()


def test_an_unknown_order_is_refused(data):
    for read in (data.to_numpy, data.to_arrow, data.to_pandas, data.to_polars, data.env_actions):
        with pytest.raises(rlrecord.QueryError, match="order is 'episodes'; expected 'written' or 'episode'"):
            read(order="episodes")


FOR_D3RLPY = ["obs", "actions", "rewards", "terminateds", "truncateds"]


@pytest.mark.parametrize("columns", [None, FOR_D3RLPY])
def test_complete_episodes_can_be_cut_at_their_end_flags(data, columns):
    arrays = data.filter(complete=True).to_numpy(columns, order="episode")
    ends = np.flatnonzero(arrays["terminateds"] | arrays["truncateds"])
    assert sorted(np.diff(ends, prepend=-1)) == [3, 3, 3, 4, 4, 7]


@pytest.mark.parametrize(
    ("conditions", "columns", "order", "remedy"),
    [
        ({"complete": True}, FOR_D3RLPY, "written", r"d3rlpy, pass order='episode'\."),
        ({}, FOR_D3RLPY, "written", r"pass order='episode' and keep whole episodes"),
        ({}, None, "episode", r"after 2 of the rows .* d3rlpy, keep whole episodes with filter\(complete=True\)"),
        ({"complete": True}, ["obs", "terminateds"], "episode", r"d3rlpy, read 'truncateds' too\."),
    ],
)
def test_end_flags_that_mislead_are_warned_of(data, conditions, columns, order, remedy):
    with pytest.warns(rlrecord.RLRecordWarning, match=remedy) as caught:
        data.filter(**conditions).to_numpy(columns, order=order)
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("conditions", "columns", "order"),
    [
        ({}, None, "written"),
        ({}, [*FOR_D3RLPY, "new_obs"], "written"),
        ({}, ["rewards", "terminateds"], "written"),
        ({}, [*FOR_D3RLPY, "eps_id"], "written"),
        ({}, [*FOR_D3RLPY, "eps_id"], "episode"),
        ({"eps_id": range(10)}, FOR_D3RLPY, "written"),  # One env, whose unfinished episode comes last.
        ({"eps_id": range(10)}, None, "episode"),
    ],
)
def test_no_warning_where_flags_are_not_needed_or_are_enough(data, conditions, columns, order, recwarn):
    data.filter(**conditions).to_numpy(columns, order=order)
    assert not recwarn
