import random

import numpy as np
import pytest

import rlrecord
from rlrecord.interchange.rllib_files.columns import gather
from rlrecord.interchange.rllib_files.parsing import reading
from tests.support.cli import run_cli
from tests.support.rllib_json import convert_lines, converted, one_by_one, steps, write_lines

NO_T = {"without": ["t"]}


@pytest.fixture(autouse=True, params=[2**21, 600])
def any_batching(request, monkeypatch):
    monkeypatch.setattr(gather, "GATHER_BYTES", request.param)
    monkeypatch.setattr(reading, "RUN_BYTES", min(request.param // 2, reading.RUN_BYTES))


def infos(start, stop):
    return [{"at": t} for t in range(start, stop)]


def test_t_follows_interleaved_episodes_across_files(tmp_path):
    write_lines(tmp_path / "json/part-9.json", steps(1, 0, 3, ends=False, **NO_T), steps(2, 0, 2, ends=False, **NO_T))
    write_lines(tmp_path / "json/part-10.json", steps(1, 3, 5, **NO_T), steps(2, 2, 6, **NO_T), steps(1, 0, 2, **NO_T))
    data = converted(tmp_path / "json")
    columns = data.to_numpy()
    assert columns["t"].tolist() == columns["obs"][:, 1].tolist()
    assert sorted(zip(data.summary()["length"], data.summary()["return"], strict=True)) == [(2, 2), (5, 12.5), (6, 18)]


def test_agents_of_one_episode_are_counted_apart(tmp_path):
    lines = [steps(1, t, t + 2, ends=False, agent_index=[agent] * 2, **NO_T) for t in (0, 2) for agent in (0, 1)]
    assert convert_lines(tmp_path, *lines)["t"].tolist() == [0, 1, 0, 1, 2, 3, 2, 3]


@pytest.mark.parametrize("without", [["eps_id"], ["new_obs"], ["eps_id", "new_obs"]])
def test_t_needs_neither_ids_nor_new_obs_and_they_are_not_invented(tmp_path, without):
    rows = [row for n in (1, 2) for row in one_by_one(steps(n, without=["t", *without]))]
    columns = convert_lines(tmp_path, *rows)
    assert columns["t"].tolist() == [0, 1, 2, 0, 1, 2]
    assert not columns.keys() & set(without)


def test_t_is_not_counted_without_any_sign_of_episodes(tmp_path):
    with pytest.warns(rlrecord.RLRecordWarning, match="Nothing marks the episodes of 3 steps"):
        assert "t" not in convert_lines(tmp_path, steps(without=["t", "eps_id", "terminateds"]))


def test_t_is_unknown_after_a_gap(tmp_path):
    lines = [steps(1, 0, 3, ends=False, **NO_T), steps(1, 5, 8, **NO_T), steps(2, **NO_T)]
    assert convert_lines(tmp_path, *lines)["t"].tolist() == [0, 1, 2, None, None, None, 0, 1, 2]


@pytest.mark.parametrize(("first", "t"), [(0.0, [0, 1, 2]), (0.5, [0, 1, 2]), (9.0, [None] * 3)])
def test_a_previous_reward_shows_that_the_episode_began_earlier(tmp_path, first, t):
    assert convert_lines(tmp_path, steps(prev_rewards=[first, 0.5, 1.5], **NO_T))["t"].tolist() == t


def test_shuffled_rows_get_no_t(tmp_path):
    rows = [row for n in range(20) for row in one_by_one(steps(n, 0, 10, **NO_T))]
    random.Random(0).shuffle(rows)
    batch = {name: [row[name] for row in rows] for name in rows[0]}
    assert "t" not in convert_lines(tmp_path, batch)


def test_new_infos_are_the_next_infos_but_the_last_is_unknown(tmp_path):
    wrapped = [{"0": {"agent0": {"at": 0}}}, *infos(1, 2)]
    lines = [
        steps(1, 0, 2, ends=False, infos=infos(0, 2)),
        steps(2, 0, 2, infos=wrapped),
        steps(1, 2, 4, infos=infos(2, 4)),
    ]
    columns = convert_lines(tmp_path, *lines)
    assert columns["infos"].tolist() == [*infos(0, 2), *infos(0, 4)]
    assert columns["new_infos"].tolist() == [*infos(1, 3), {"at": 1}, None, {"at": 3}, None]


@pytest.mark.parametrize("is_early", [True, False])
def test_infos_that_came_with_new_obs_move_there(tmp_path, is_early):
    lines = [
        steps(1, 0, 2, ends=False, infos=infos(1, 3)),
        steps(2, 0, 1, infos=infos(1, 2)),
        steps(1, 2, 4, infos=infos(3, 5)),
    ]
    for line in lines * is_early:
        line["dones"] = line.pop("terminateds")
    columns = convert_lines(tmp_path, *lines, infos_with=None if is_early else "new_obs")
    assert columns["new_infos"].tolist() == [{"at": t} for t in columns["new_obs"][:, 1]]
    assert columns["infos"].tolist() == [{"at": t} if t else None for t in columns["obs"][:, 1]]


def test_steps_that_the_new_stack_wrote_twice_are_kept_and_pointed_out(tmp_path):
    rows = [{**row, "eps_id": "abc"} for row in one_by_one(steps(1, 0, 5, **NO_T))]
    with pytest.warns(rlrecord.RLRecordWarning, match="already holds 1 time"):
        columns = convert_lines(tmp_path, *rows[:3], *rows)
    np.testing.assert_array_equal(columns["t"], [0, 1, 2, 0, 1, 2, 3, 4])


@pytest.mark.parametrize("without", [[], ["eps_id"], ["new_obs"], ["eps_id", "new_obs"]])
def test_an_unfinished_episode_does_not_go_on_in_another_run(tmp_path, without):
    write_lines(tmp_path / "json/a/0.json", steps(1, 0, 3, ends=False, without=["t", *without]))
    write_lines(tmp_path / "json/b/0.json", steps(1, 0, 4, without=["t", *without]))
    summary = converted(tmp_path / "json").summary()
    assert summary[["length", "complete"]].values.tolist() == [[3, False], [4, True]]


def test_workers_files_are_followed_apart_although_their_names_interleave(tmp_path):
    bare = {"without": ["t", "eps_id", "new_obs"]}
    write_lines(tmp_path / "json/output-10_worker-1_0.json", steps(1, 0, 3, ends=False, **bare))
    write_lines(tmp_path / "json/output-11_worker-2_0.json", steps(2, 0, 2, ends=False, **bare))
    write_lines(tmp_path / "json/output-12_worker-1_1.json", steps(1, 3, 5, **bare))
    write_lines(tmp_path / "json/output-13_worker-2_1.json", steps(2, 2, 6, **bare))
    episodes = converted(tmp_path / "json").episodes()
    assert [(each["obs"][:, 1].tolist(), each.complete) for each in episodes] == [([*range(n)], True) for n in (5, 6)]


def test_observations_link_an_episode_across_folders(tmp_path):
    write_lines(tmp_path / "json/a/0.json", steps(1, 0, 3, ends=False, **NO_T))
    write_lines(tmp_path / "json/b/0.json", steps(1, 3, 5, **NO_T))
    assert converted(tmp_path / "json").to_numpy()["t"].tolist() == [0, 1, 2, 3, 4]


def turns(agent, start, t, *, ends=True, **others):
    """As RLlib writes an agent's steps from its `start`th on, where `t` is the env's step that brought `new_obs`."""
    rows = len(t)
    return steps(1, start, start + rows, ends=ends, t=t, agent_index=[agent] * rows, unroll_id=[start] * rows, **others)


#: Until the last of these, nothing shows that the agents take turns.
GAME = [turns(0, 0, [1], ends=False), turns(1, 0, [2], ends=False), turns(0, 1, [3, 4]), turns(1, 1, [4, 6, 7])]


@pytest.mark.parametrize("without", [[], ["new_obs"], ["unroll_id"]])
def test_agents_that_take_turns_have_whole_trajectories(tmp_path, without):
    lines = [{name: rows for name, rows in line.items() if name not in without} for line in GAME]
    data = converted(write_lines(tmp_path / "game.json", *lines))
    assert data.to_numpy()["t"].tolist() == [0, 0, 1, 2, 1, 2, 3]
    assert data.to_numpy()["source_t"].tolist() == [1, 2, 3, 4, 4, 6, 7]
    assert data.summary()["complete"].tolist() == [True, True]
    assert data.discounted_returns(1).tolist() == [4.5, 8, 4, 2.5, 7.5, 6, 3.5]
    assert data.joint(1).mask.T.tolist() == [[1, 0, 1, 1, 0, 0, 0], [0, 1, 0, 1, 0, 1, 1]]


@pytest.mark.slow
def test_a_ray_cluster_counts_turns_across_files(tmp_path, ray_cluster):
    for number, line in enumerate(GAME):
        write_lines(tmp_path / f"json/{number}.json", line)
    assert converted(tmp_path / "json", ray=True).to_numpy()["t"].tolist() == [0, 0, 1, 2, 1, 2, 3]


def test_steps_that_are_really_missing_keep_their_t(tmp_path):
    line = turns(1, 0, [0, 1, 3], obs=[[0.0], [1.0], [3.0]], new_obs=[[1.0], [2.0], [4.0]])
    columns = convert_lines(tmp_path, line)
    assert columns["t"].tolist() == [0, 1, 3] and "source_t" not in columns


@pytest.mark.parametrize("t", [[1, 2], [3, 5]], ids=["together", "in turns"])
def test_the_repeated_end_of_a_finished_agent_is_reported_and_is_no_whole_trajectory(tmp_path, t):
    with pytest.warns(rlrecord.RLRecordWarning, match="repeats 2 steps of agents that had finished"):
        columns = convert_lines(tmp_path, turns(1, 0, [0], ends=False), turns(1, 1, t), turns(1, 1, t))
    assert columns["t"].tolist() == [0, 1, 2, 1, 2]


@pytest.mark.filterwarnings("error::rlrecord.RLRecordWarning")
@pytest.mark.parametrize("infos_with", ["obs", "new_obs"])
@pytest.mark.parametrize("cut", [0, 1])
def test_a_source_may_count_t_from_minus_one(tmp_path, infos_with, cut):
    first, rest = steps(1, -1, cut, ends=False, infos=infos(-1, cut)), steps(1, cut, 3, infos=infos(cut, 3))
    other = steps(2, 0, 1, infos=infos(0, 1))  # Between the two, so that they are not one fragment.
    lines = [{**line, "eps_id": [f"episode {number}" for number in line["eps_id"]]} for line in (first, other, rest)]
    columns = convert_lines(tmp_path, *lines, infos_with=infos_with)
    is_first = columns["eps_id"] == "episode 1"
    assert columns["t"][is_first].tolist() == [-1, 0, 1, 2]
    new_infos = columns["new_infos"][is_first].tolist()
    assert None not in new_infos[:-1] and new_infos[:-1] == columns["infos"][is_first].tolist()[1:]


@pytest.mark.parametrize(("infos_with", "column"), [("obs", "infos"), ("new_obs", "new_infos")])
def test_the_command_takes_what_the_infos_came_with(tmp_path, infos_with, column):
    write_lines(tmp_path / "json/output.json", steps(1, 0, 3, infos=infos(0, 3)))
    assert run_cli("convert", tmp_path / "json", tmp_path / "new", "--infos-with", infos_with).exit_code == 0
    assert rlrecord.open(tmp_path / "new").to_numpy(column)[column].tolist() == infos(0, 3)
