"""Episodes' keys, and keeping up with a run."""

import os
import warnings

import numpy as np
import pytest

import rlrecord
from rlrecord.dataset.chunk import Chunk
from rlrecord.format.batch import Batch, Part
from rlrecord.viewer.following import Reopener
from rlrecord.viewer.routes import Routes
from tests.support.viewing import Viewer, episode_steps, run_code, viewer_of


def returns_by_key(viewer):
    table, by_key = viewer.table, {}
    for key, value in zip(table["episode"], table["return"], strict=True):
        by_key.setdefault(key, []).append(value)
    return by_key


def joint_batch(eps_id, rewards):
    return Batch([Part(episode_steps(1, eps_id, rewards=[r]), "shared", agent) for agent, r in rewards.items()])


@pytest.mark.parametrize("ids", [[5, 4, 3], [0, 0, 0], [None] * 3], ids=["own", "reused", "none"])
def test_keys_stay_while_a_run_grows_and_is_sealed(tmp_path, ids):
    def steps(length, number, *arguments):
        columns = episode_steps(length, ids[number], *arguments, rewards=[10.0**number] * length)
        return {name: column for name, column in columns.items() if name != "eps_id" or ids[0] is not None}

    with rlrecord.Writer(tmp_path) as writer:
        writer.write(steps(2, 0))
        writer.write(steps(2, 1, None))
        viewer = Viewer(tmp_path)
        version, (first, second) = viewer.poll()["version"], viewer.table["episode"]
        assert viewer.poll()["version"] == version and viewer.table["end"] == ["terminated", "unfinished"]
        writer.write(steps(1, 1, "truncateds", 2))
        writer.write(steps(1, 2))
        assert viewer.poll()["version"] != version
        growing = returns_by_key(viewer)
        assert (growing[first], growing[second], len(growing)) == ([2], [30], 3)
        assert viewer.get(f"api/episode/{second}")["lanes"][0]["end"] == "truncated"
    viewer.poll()
    assert returns_by_key(viewer) == returns_by_key(Viewer(tmp_path)) == growing
    for row, value in enumerate(viewer.table["return"]):
        assert run_code(viewer.of_episode(row=row)["code"], "episode").summary()["return"].tolist() == [value]


def test_runs_datasets_and_writers_that_share_an_id_share_no_episode(tmp_path):
    places = [
        ("a", None, "x"),
        ("b", None, "y"),
        ("c", "one", "x"),
        ("c", "two", "y"),
        ("d", "both", "x"),
        ("d", "both", "x"),
    ]
    for reward, (folder, run, agent) in enumerate(places):
        with rlrecord.Writer(tmp_path / folder, run=run) as writer:
            writer.write_batch(joint_batch(0, {agent: reward, agent.upper(): reward}))
    viewer = Viewer([tmp_path / folder for folder in "abcd"])
    assert sorted(returns_by_key(viewer).values()) == [[reward] * 2 for reward in range(6)]


def test_an_agent_that_sat_out_a_use_of_an_id_is_not_put_into_it(tmp_path):
    with rlrecord.Writer(tmp_path) as writer:
        for rewards in ({"a": 1, "b": 1}, {"a": 2}, {"a": 3, "b": 3}):
            writer.write_batch(joint_batch(0, rewards))
    viewer = Viewer(tmp_path)
    assert all(len(set(returns)) == 1 for returns in returns_by_key(viewer).values())
    assert [1, 1] in returns_by_key(viewer).values() and "same eps_id" in " ".join(viewer.of_episode()["notes"])


def test_twins_in_one_batch_have_keys_of_their_own_and_no_code(tmp_path):
    viewer = viewer_of(tmp_path, {"obs": [1, 2], "eps_id": [0, 0], "t": [0, 0], "terminateds": [True, True]})
    assert [viewer.of_episode("/0/steps/0", row)["components"] for row in (0, 1)] == [[[1]], [[2]]]
    assert viewer.of_episode()["code"] is None


def test_an_open_episode_is_still_served_once_the_filter_has_moved_on(tmp_path):
    with rlrecord.Writer(tmp_path) as writer:
        writer.write(episode_steps(2, 0, obs=[3, 4]), iteration=0)
        viewer = Viewer(tmp_path, iteration=-1)
        url = f"api/episode/{viewer.of_episode()['key']}"
        for eps_id, iteration in ((1, 0), (2, 1), (3, 2)):
            writer.write(episode_steps(1, eps_id, obs=[0]), iteration=iteration)
            viewer.poll()
    viewer.poll()
    assert viewer.table["eps_id"] == ["3"] and viewer.get(f"{url}/0/steps/0")["components"] == [[3, 4]]
    assert "moved on" in viewer.get(url)["notes"][0]


def test_catching_up_reads_only_what_is_new(tmp_path, monkeypatch):
    def write(eps_id):
        viewer_of(tmp_path, episode_steps(3, eps_id, new_infos=[{"score": eps_id}] * 3))

    write(0), write(1)
    viewer, read, original = Viewer(tmp_path), set(), Chunk._read
    viewer.poll()
    monkeypatch.setattr(Chunk, "_read", lambda chunk, names: read.add(chunk.key) or original(chunk, names))
    viewer.poll()
    assert not read
    write(2)
    viewer.poll()
    assert len(read) == 1 and viewer.table["final_info.score"] == [0, 1, 2] and viewer.table["return"] == [3] * 3


def test_damage_that_comes_later_is_told_and_the_rest_still_shown(tmp_path):
    viewer = viewer_of(tmp_path, episode_steps(3, obs=np.arange(3)))
    table, (file,) = viewer.table, tmp_path.glob("*/*.parquet")
    intact = file.read_bytes()
    os.truncate(file, 100)
    assert "is damaged" in viewer.poll()["error"] and viewer.table == table
    assert "is damaged" in viewer.get(f"api/episode/{table['episode'][0]}", 500)["error"]
    file.write_bytes(intact)
    assert viewer.poll()["error"] is None and viewer.lane["length"] == 3


def test_skipping_damage_checks_the_files_again_only_once_they_change(tmp_path):
    viewer_of(tmp_path, episode_steps(1))
    os.truncate(next(tmp_path.glob("*/*.parquet")), 100)
    viewer_of(tmp_path, episode_steps(2, 1))
    opened = []
    reopen = Reopener(lambda: opened.append(1) or rlrecord.open(tmp_path, skip_damaged=True), tmp_path, None)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert reopen() is reopen() and b"Skipped: " in Routes(reopen).overview().body and len(opened) == 1
        viewer_of(tmp_path, episode_steps(3, 2))
        assert len(reopen()) == 5


def test_a_run_whose_envs_take_turns_row_by_row_is_followed(tmp_path):
    envs, length = 64, 1100
    eps_id, t = np.tile(np.arange(envs), length), np.arange(length).repeat(envs)
    with rlrecord.Writer(tmp_path) as writer:
        viewer = Viewer(tmp_path)
        for half in (0, 1):
            writer.write({"eps_id": eps_id, "t": t + half * length, "rewards": eps_id + t / 4096}, iteration=half)
            viewer.poll()
            assert viewer.routes.catalogue.summary.equals(rlrecord.open(tmp_path).summary())
        assert viewer.routes.catalogue.index.interleaving is not None
        assert viewer.of_episode(row=5)["lanes"][0]["rewards"] == [5 + step / 4096 for step in range(length)] * 2


def test_an_episode_at_a_url_is_one_across_its_files_and_its_spool(tmp_path):
    url = f"memory://{tmp_path.name}/run"
    with rlrecord.Writer(url) as writer:
        writer.write(episode_steps(2), agent_id="sealed")
        writer.flush()
        writer.write(episode_steps(2), agent_id="spooled")
        assert [lane["agent"] for lane in Viewer(url).of_episode()["lanes"]] == ["sealed", "spooled"]
        assert len(Viewer(url).get("api/overview")["series"]) == 1
