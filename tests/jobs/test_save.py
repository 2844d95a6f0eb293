"""`Dataset.save` without a transform, and `compact` with filters: a copy means what its selection did."""

import json
import os

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ray.rllib.env.single_agent_episode import SingleAgentEpisode

import rlrecord
from rlrecord.dataset.dataset import scan_of
from rlrecord.format.batch import Batch, Padding, Part
from tests.jobs.recordings import record, steps
from tests.support.cli import run_cli
from tests.support.footers import validate_footers
from tests.support.same import assert_same
from tests.support.slices import small_row_groups


def trajectories(data):
    """Everything about each trajectory, with its context columns, in an order that no file's layout decides."""
    found = [
        ((one.run, str(one.policy_id), str(one.agent_id), str(one.eps_id), int(one["written_at"][0])), one)
        for one in data.episodes(data.columns)
    ]
    return [(key, one.complete, one.iteration, one.columns) for key, one in sorted(found, key=lambda item: item[0])]


def write(path, *batches, **options):
    with rlrecord.Writer(path, **options) as writer:
        for batch in batches:
            writer.write_batch(batch) if isinstance(batch, Batch) else writer.write(batch)
    return rlrecord.open(path)


def parts(data):
    return [part for batch in scan_of(data).batches() for part in batch.parts]


@pytest.fixture(scope="module")
def two_runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source") / "runs"
    record(folder, run="first", metadata={"note": "one"})
    return rlrecord.open(record(folder, episodes=range(2, 6), length=4, policies=("a",), run="second"))


SELECTIONS = {
    "all": lambda data: data,
    "run": lambda data: data.filter(run="first"),
    "policy": lambda data: data.filter(policy_id="b"),
    "agent and phase": lambda data: data.filter(agent_id="a1", phase="eval"),
    "iterations": lambda data: data.filter(iteration=[0, 2, 3]),
    "returns": lambda data: data.filter(min_return=1200),
    "steps": lambda data: data.filter(where={"actions": [0, 2]}),
    "split": lambda data: data.split(0.4)[1],
    "union": lambda data: rlrecord.open([data.filter(iteration=0), data.filter(agent_id="b0")]),
}


@pytest.mark.parametrize("name", SELECTIONS)
def test_a_copy_means_what_its_selection_did(two_runs, tmp_path, name):
    selected = SELECTIONS[name](two_runs)
    saved = selected.save(tmp_path / "copy")
    assert_same(trajectories(saved), trajectories(selected))
    assert saved.runs[["run", "steps"]].equals(selected.runs[["run", "steps"]])
    assert len(saved) == len(selected) == sum(batch.agent_steps() for batch in saved.batches())
    assert len(pd.read_parquet(tmp_path / "copy")) == len(selected)
    report = rlrecord.verify(tmp_path / "copy")
    assert report.problems == []
    assert ("selection" in [note.kind for note in report.notes]) == (name in ("iterations", "steps"))
    validate_footers(tmp_path / "copy")


def test_a_gap_in_the_source_is_still_a_problem(tmp_path):
    write(tmp_path / "run", {"eps_id": [0, 0], "t": [0, 2]}).save(tmp_path / "copy")
    assert [problem.kind for problem in rlrecord.verify(tmp_path / "copy").problems] == ["gap"]


def test_time_major_slices_from_a_live_journal(tmp_path):
    eps_id, t = (grid.ravel() for grid in np.meshgrid(range(40), range(30)))
    with small_row_groups(20_000), rlrecord.Writer(tmp_path / "run") as writer:
        writer.write(steps(eps_id, t, 30))
        data = rlrecord.open(tmp_path / "run").filter(where={"t": lambda t: t != 7}, eps_id=range(5, 35))
        assert len(scan_of(data).chunks) > 2
        assert_same(trajectories(data.save(tmp_path / "copy")), trajectories(data))
        doubled = data.save(tmp_path / "doubled", lambda one: {"rewards": 2 * one["rewards"]}).to_numpy()
    assert np.array_equal(doubled["rewards"], 2 * ((doubled["eps_id"] * 1000 + doubled["t"]) / 7))


def test_wide_observations_keep_their_successors(tmp_path):
    frames = np.arange(7, dtype=np.uint8).repeat(1024).reshape(7, 32, 32)
    data = write(tmp_path / "run", {"eps_id": [0] * 6, "t": range(6), "obs": frames[:-1], "new_obs": frames[1:]})
    saved = data.filter(where={"t": [0, 1, 3, 4]}).save(tmp_path / "copy").to_numpy()
    assert np.array_equal(saved["obs"], frames[[0, 1, 3, 4]]) and np.array_equal(saved["new_obs"], frames[[1, 2, 4, 5]])


@pytest.mark.filterwarnings("ignore:.*could not be told apart")
@settings(max_examples=25)
@given(
    lengths=st.lists(st.integers(1, 4), min_size=1, max_size=5),
    ids=st.sampled_from([None, "unique", "reused", "text"]),
    has_t=st.booleans(),
    batch_rows=st.integers(1, 9),
    kept=st.lists(st.booleans(), min_size=20, max_size=20),
)
def test_trajectories_stay_apart_whatever_their_keys(tmp_path_factory, lengths, ids, has_t, batch_rows, kept):
    folder = tmp_path_factory.mktemp("keys")
    episode, t = np.repeat(range(len(lengths)), lengths), np.concatenate([np.arange(n) for n in lengths])
    columns = {"row": np.arange(len(t)), "terminateds": t == np.repeat(lengths, lengths) - 1, "rewards": t * 0.0 + 1}
    columns |= {"t": t} if has_t else {}
    columns |= {"eps_id": {"unique": episode, "reused": 0 * t, "text": np.full(len(t), "a")}[ids]} if ids else {}
    cut = [{name: rows[at : at + batch_rows] for name, rows in columns.items()} for at in range(0, len(t), batch_rows)]
    rows = [0, *(row for row in range(1, len(t)) if kept[row])][kept[0] and any(kept[1 : len(t)]) :]
    selected = write(folder / "run", *cut).filter(where={"row": rows})
    saved = selected.save(folder / "copy")
    expected = [([row for row in rows if episode[row] == number], n) for number, n in enumerate(lengths)]
    assert [(one["row"].tolist(), one.complete) for one in saved.episodes()] == [
        (own, len(own) == length) for own, length in expected if own
    ]
    assert saved.discounted_returns(1.0).tolist() == selected.discounted_returns(1.0).tolist()


def test_new_keys_are_told_of(tmp_path):
    data = write(tmp_path / "run", {"eps_id": [7] * 4, "x": range(4), "terminateds": [False, True] * 2})
    with pytest.warns(rlrecord.RLRecordWarning, match="has the column 't' and an eps_id of its own"):
        saved = data.filter(where={"x": [0, 3]}).save(tmp_path / "copy")
    assert saved.to_arrow(["eps_id", "t"]).to_pydict() == {"eps_id": [7, 0], "t": [0, 1]}


@pytest.mark.parametrize("source", ["learner", "converted"])
def test_rows_without_a_t_do_not_close_up_over_a_gap(tmp_path, source):
    """A learner's rows have no `t`, and a conversion leaves it null in an episode whose start it lacks."""
    columns = {"eps_id": [3] * 4, "rewards": [1.0, 2, 4, 8], "terminateds": [False] * 3 + [True]}
    with rlrecord.Writer(tmp_path / "run") as writer:
        writer.describe(run={"source": source})
        writer.write_batch(Batch([Part(columns, reserved={"t": np.zeros(0, int)} if source == "converted" else {})]))
    with pytest.warns(rlrecord.RLRecordWarning, match="could not be told apart"):
        saved = rlrecord.open(tmp_path / "run").filter(where={"rewards": [1, 4, 8]}).save(tmp_path / "copy")
    assert saved.discounted_returns(1).tolist() == [1, 12, 8] and not saved.summary()["complete"].any()


def test_whole_sequences_keep_their_states_and_lose_their_padding(tmp_path):
    columns = {"eps_id": [0, 0, 9, 1, 1, 1], "t": [0, 1, 9, 0, 1, 2], "seq_lens": [2, 3], "state_in_0": [0.5, 1.5]}
    data = write(tmp_path / "run", Batch([Part(columns, padding=Padding(3))]))
    assert parts(data.save(tmp_path / "all"))[0].columns["eps_id"].tolist() == columns["eps_id"]
    (part,) = parts(data.filter(eps_id=1).save(tmp_path / "one"))
    assert {name: rows.tolist() for name, rows in part.columns.items()} == {
        "eps_id": [1, 1, 1],
        "t": [0, 1, 2],
        "seq_lens": [3],
        "state_in_0": [1.5],
    }
    with pytest.warns(rlrecord.RLRecordWarning, match="cuts through sequences"):
        saved = data.filter(where={"t": [1, 2]}).save(tmp_path / "cut")
    assert [list(part.columns) for part in parts(saved)] == [["eps_id", "t"]]
    assert saved.to_numpy("state_in_0")["state_in_0"].mask.all()


def test_an_episode_object_comes_back_unless_it_is_cut_or_changed(tmp_path):
    episode = SingleAgentEpisode(observations=[0, 1, 2, 3], actions=[0, 1, 0], rewards=[1.0] * 3, len_lookback_buffer=1)
    with rlrecord.ParquetWriter(tmp_path / "run") as writer:
        writer.write(episode)
    data = rlrecord.open(tmp_path / "run")
    (whole,) = data.save(tmp_path / "whole", lambda one: {}).batches()
    assert (whole.id_, whole.observations.data) == (episode.id_, [0, 1, 2, 3])
    (cut,) = data.filter(where={"obs": 2}).save(tmp_path / "cut").batches()
    (changed,) = data.save(tmp_path / "changed", lambda one: {"rewards": -one["rewards"]}).batches()
    assert (cut["obs"].tolist(), changed["rewards"].tolist()) == ([2], [-1, -1])


def test_a_file_without_a_description_does_not_gain_anothers(tmp_path):
    write(tmp_path / "run", {"eps_id": [0], "actions": [[1.0]]})
    with rlrecord.Writer(tmp_path / "run") as writer:
        space = {"type": "Box", "dtype": "float32", "shape": [1], "low": -2, "high": 2}
        writer.describe(
            policies={"default_policy": {"action_space": space, "transforms": {"normalized_actions": True}}}
        )
        writer.write({"eps_id": [1], "actions": [[1.0]]})
    saved = rlrecord.open(tmp_path / "run").save(tmp_path / "copy")
    assert saved.env_actions().tolist() == [[1], [2]] and rlrecord.verify(tmp_path / "copy").ok


def test_copies_are_not_stitched_with_their_source_or_each_other(tmp_path):
    data = write(tmp_path / "all" / "run", steps(0, np.arange(4), 4))
    data.filter(where={"t": [0, 1]}).save(tmp_path / "all" / "start")
    data.filter(where={"t": [2, 3]}).save(tmp_path / "all" / "end")
    together = rlrecord.open(tmp_path / "all")
    for opened in (together, together.save(tmp_path / "again")):
        assert sorted(one["t"].tolist() for one in opened.episodes()) == [[0, 1], [0, 1, 2, 3], [2, 3]]
    assert rlrecord.verify(tmp_path / "again").problems == []


def test_footers_tell_each_save(two_runs, tmp_path):
    def with_bonus(one):
        return None if one.eps_id == 0 else {"bonus": np.ones(len(one)), "rewards": -one["rewards"], "obs": None}

    first = two_runs.filter(run="first", policy_id="a", iteration=[0, 1, 3]).save(tmp_path / "first")
    second = first.filter(where={"t": 0}).save(tmp_path / "second", with_bonus)
    earlier, later = second.metadata["derived_from"]
    assert first.metadata["derived_from"] == [earlier] and second.metadata["user"] == {"note": "one"}
    assert (earlier["sources"], earlier["source_steps"]) == ([scan_of(two_runs).name], len(two_runs))
    assert earlier["selection"] == {"runs": ["first"], "policies": ["a"], "iterations": [[0, 1], [3, 3]]}
    assert later.pop("saved_at") > earlier["saved_at"]
    assert later == {
        "sources": [str(tmp_path / "first")],
        "source_steps": 36,
        "selection": {"by_values": True},
        "selected_steps": 6,
        "left_gaps": False,
        "transform": "with_bonus",
        "dropped": 2,
        "added": ["bonus"],
        "replaced": ["rewards"],
        "removed": ["obs"],
    }
    validate_footers(tmp_path / "second")
    shown = " ".join(run_cli("info", tmp_path / "second").stdout.split())
    assert f"saved from sources {tmp_path / 'first'} selected 6 of 36 steps filters by values" in shown
    assert "transform with_bonus" in shown and "iterations 0..1, 3" in shown


def test_urls_are_read_and_written_and_no_credential_is_stored(tmp_path):
    root = f"memory://{tmp_path.name}"
    options = {"storage_options": {"secret": "hunter2-secret"}}
    first = write(tmp_path / "run", steps(0, np.arange(4), 4)).save(f"{root}/a", **options)
    second = first.save(f"{root}/b", lambda one: {"bonus": one["t"] * 2}, **options)
    assert second.to_numpy()["bonus"].tolist() == [0, 2, 4, 6]
    assert second.metadata["derived_from"][-1]["sources"] == [f"{root}/a"]
    assert "hunter2" not in json.dumps(second.metadata)


@pytest.mark.parametrize(
    ("path", "arguments", "message"),
    [
        ("taken", {}, "already exists"),
        ("runs/one/copy", {}, "every step twice"),
        ("runs/copy", {}, "every step twice"),
        ("copy", {"transform": {"rewards": 1}}, "transform is a dict"),
        ("copy", {"ray": "no"}, "ray is 'no'"),
        ("copy", {"progress": True}, "progress is True"),
    ],
)
def test_bad_arguments_leave_nothing(tmp_path, path, arguments, message):
    write(tmp_path / "runs" / "one", {"rewards": [1.0]})
    write(tmp_path / "taken", {"rewards": [2.0]})
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(rlrecord.ConfigError, match=message):
        rlrecord.open(tmp_path / "runs").save(tmp_path / path, **arguments)
    assert sorted(tmp_path.rglob("*")) == before


def test_an_empty_selection_is_refused(two_runs, tmp_path):
    with pytest.raises(rlrecord.ConfigError, match="nothing to save"):
        two_runs.filter(iteration=99).save(tmp_path / "copy")
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("transform", [None, lambda one: {} if one.eps_id else None])
def test_progress_rises_to_a_total_that_stays(two_runs, tmp_path, transform):
    calls = []
    two_runs.save(tmp_path / "copy", transform, progress=lambda *call: calls.append(call))
    done, totals = zip(*calls, strict=True)
    assert len(done) > 2 and list(done) == sorted(set(done)) and set(totals) == {done[-1]}


def test_compact_takes_filters(two_runs, tmp_path):
    selected = two_runs.filter(run=-1, agent_id="a0", iteration=1)
    assert rlrecord.compact(selected, tmp_path / "python", typed_infos=True).rows == len(selected) == 8
    options = ["--run", "-1", "--agent", "a0", "--iteration", "1"]
    assert run_cli("compact", scan_of(two_runs).name, tmp_path / "command", *options).exit_code == 0
    for name in ("python", "command"):
        assert_same(trajectories(rlrecord.open(tmp_path / name)), trajectories(selected))
    frame = pd.read_parquet(tmp_path / "python")
    assert frame["new_infos.code"].tolist() == (frame.eps_id * 1000 + frame.t).tolist()
    assert rlrecord.open(tmp_path / "command").metadata["derived_from"][0]["selection"]["agents"] == ["a0"]
    rlrecord.compact(two_runs, tmp_path / "whole")
    assert "derived_from" not in rlrecord.open(tmp_path / "whole").filter(run=-1).metadata
