"""An id names one episode of one run, and one of the wrong kind is never just absent."""

import json

import numpy as np
import pytest

import rlrecord
from tests.support.cli import run_cli


def write(path, eps_id, t, *, ends=False, run=None, **context):
    with rlrecord.Writer(path) as writer:
        writer.describe(run=run)
        flags = [False] * (len(t) - 1) + [ends]
        writer.write({"eps_id": [eps_id] * len(t), "t": t, "terminateds": flags, "rewards": np.ones(len(t))}, **context)
    return rlrecord.open(path)


def test_one_run_does_not_continue_another(tmp_path):
    write(tmp_path, 0, [0, 1], run={"id": "a"})
    data = write(tmp_path, 0, [2, 3, 4], ends=True, run={"id": "b"})
    assert data.summary()[["length", "complete"]].to_numpy().tolist() == [[2, False], [3, False]]
    assert [len(episode) for episode in data.episodes()] == [2, 3]
    assert data.discounted_returns(1).tolist() == [2, 1, 3, 2, 1]
    assert sorted(map(len, data.split(0.5))) == [2, 3]
    with pytest.raises(rlrecord.QueryError, match=r"in the runs 'a', 'b'.*filter\(run="):
        data.joint(0)


def test_runs_do_not_change_the_split_of_ids_that_they_do_not_share(tmp_path):
    for eps_id in range(8):
        named = write(tmp_path / "named", eps_id, [0], run={"id": f"run{eps_id % 2}"})
        unnamed = write(tmp_path / "unnamed", eps_id, [0])
    assert sorted(named.split(0.5)[1].summary()["eps_id"]) == sorted(unnamed.split(0.5)[1].summary()["eps_id"])


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({"agent_id": "a"}, {"agent_id": "b", "phase": "eval"}, "in the phases 'train', 'eval'"),
        (*({"agent_id": agent, "run": {"source": "env_runner"}} for agent in "ab"), "in the env runners"),
        ({"agent_id": "a"}, {"agent_id": "a", "policy_id": "other"}, "Filter to one first"),
        ({}, {}, "Filter to one first"),
    ],
)
def test_joint_refuses_episodes_whose_steps_do_not_collide(tmp_path, first, second, message):
    write(tmp_path, 0, [0, 1], ends=True, **first)
    with pytest.raises(rlrecord.QueryError, match=f"Several episodes have the id 0.*{message}"):
        write(tmp_path, 0, [5, 6], ends=True, **second).joint(0)


def test_joint_follows_an_agent_that_changes_its_policy(tmp_path):
    write(tmp_path, 0, [0, 1], agent_id="a", iteration=1)
    write(tmp_path, 0, [0, 1, 2], agent_id="b", iteration=1, ends=True)
    data = write(tmp_path, 0, [2], agent_id="a", policy_id="other", iteration=1, ends=True)
    assert data.filter(iteration=1).joint(0).mask.tolist() == [[True, True]] * 3


def test_joint_does_not_seat_the_winners_of_two_games_together(tmp_path):
    with rlrecord.Writer(tmp_path) as writer:
        for game, winner in enumerate("ab"):
            for agent in "ab":
                columns = {"eps_id": [0, 0], "t": [0, 1], "terminateds": [False, True], "rewards": [0, agent == winner]}
                writer.write(columns, agent_id=agent, iteration=game)
    data = rlrecord.open(tmp_path)
    assert data.filter(iteration=1).joint(0)["rewards"].tolist() == [[0, 0], [0, 1]]
    with pytest.raises(rlrecord.QueryError, match="Several episodes"):
        data.filter(min_return=1).joint(0)


@pytest.mark.parametrize(
    ("stored", "wanted", "kind"),
    [("f3a9", 3, "text, such as 'f3a9'"), ("f3a9", np.int64(3), "text"), (3, "f3a9", "whole"), (3, 2.5, "whole")],
)
def test_an_id_of_another_kind_is_a_mistake(tmp_path, stored, wanted, kind):
    data = write(tmp_path, stored, [0])
    queries = (
        lambda: data.filter(eps_id=wanted),
        lambda: data.filter(eps_id=[stored, wanted]),
        lambda: data.filter(where={"eps_id": wanted}),
        lambda: data.joint(wanted),
    )
    for query in queries:
        with pytest.raises(rlrecord.QueryError, match=f"the dataset's ids are {kind}"):
            query()


@pytest.mark.parametrize("stored", [3, "3", 3.0])
def test_ids_are_compared_as_text(tmp_path, stored):
    data = write(tmp_path, stored, [0, 1], agent_id=7 if stored == 3 else "7")
    for wanted, agent in ((3, 7), ("3", "7"), (3.0, 7.0)):
        assert len(data.filter(eps_id=wanted)) == len(data.joint(wanted)) == 2
        assert len(data.filter(where={"eps_id": wanted, "agent_id": agent})) == 2
    assert len(data.filter(eps_id=4)) == len(data.filter(where={"eps_id": "4"})) == 0
    assert len(json.loads(run_cli("head", tmp_path, "--agent", "7", "--json").stdout)) == 2


def test_ids_of_both_kinds_can_be_found(tmp_path):
    write(tmp_path / "files", "x", [0], iteration=1)
    data = write(tmp_path / "files", 3, [0, 1], iteration=2)
    assert [len(data.filter(iteration=n, eps_id=[3, b"x"])) for n in (1, 2)] == [1, 2]
    with rlrecord.Writer(tmp_path / "list") as writer:
        writer.write({"eps_id": [3, "x", "x"]})
    assert [len(rlrecord.open(tmp_path / "list").filter(eps_id=wanted)) for wanted in (3, "x")] == [1, 2]


def test_conditions_of_another_kind_match_or_warn(tmp_path):
    with rlrecord.Writer(tmp_path) as writer:
        info = {"score": 4, "level": "hard", "code": "7", "won": True}
        writer.write({"terminateds": [True], "map": ["cave"], "new_infos": [info]})
    data = rlrecord.open(tmp_path)
    assert len(data.filter(final_info={"score": "4", "code": 7, "won": "true"})) == 1
    assert len(data.filter(final_info={"score": "5"})) == len(data.filter(final_info={"code": 8})) == 0
    for conditions in ({"final_info": {"level": 3}}, {"final_info": {"won": "yes"}}, {"where": {"map": 1}}):
        with pytest.warns(rlrecord.RLRecordWarning, match="matches none of them") as caught:
            assert len(data.filter(**conditions)) == 0
        assert [warning.filename for warning in caught] == [__file__]
