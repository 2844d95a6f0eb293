"""What every export refuses or reports. The files are read with h5py, so these run without Minari too."""

import json

import gymnasium as gym
import h5py
import numpy as np
import pytest
from gymnasium import spaces

import rlrecord
from rlrecord.recording.rows import rows_of
from tests.interchange.exporting.played import VECTOR, Noise, columns_of, export, play, recorded, without


def exported(tmp_path, *options):
    """What the command said, and the episodes' arrays and attributes."""
    said = export(tmp_path / "run", "minari", tmp_path / "out-v0", "--overwrite", *options)
    with h5py.File(tmp_path / "out-v0/data/main_data.hdf5") as file:
        groups = [file[f"episode_{number}"] for number in range(len(file))]
        arrays = [{key: item[()] for key, item in group.items() if isinstance(item, h5py.Dataset)} for group in groups]
        return said, [episode | dict(group.attrs) for episode, group in zip(arrays, groups, strict=True)]


def metadata(tmp_path):
    return json.loads((tmp_path / "out-v0/data/metadata.json").read_text())


def test_steps_of_envs_that_took_turns_come_as_whole_episodes(tmp_path):
    log = play(Noise(), 2)
    with rlrecord.Writer(tmp_path / "run", observation_space=VECTOR, action_space=VECTOR) as writer:
        for t in range(4):
            for number in (1, 0) if t < 3 else (1,):
                writer.write(rows_of(columns_of(log[number], number), slice(t, t + 1)))
    said, episodes = exported(tmp_path)
    assert said == "" and [episode["rlrecord/eps_id"] for episode in episodes] == [0, 1]
    for episode, logged in zip(episodes, log, strict=True):
        for name in ("observations", "actions", "rewards", "terminations", "truncations"):
            np.testing.assert_array_equal(episode[name], logged[name])


def test_incomplete_episodes_are_counted_cut_at_their_gaps_and_can_be_left_out(tmp_path):
    kept = {0: [0, 1], 1: [0, 2, 3], 2: [1, 2], 3: [0, 1, 2, 3]}

    def edit(columns):
        seeded = columns | {"reset_seed": np.full_like(columns["t"], 7, np.uint64), "has_reset_seed": columns["t"] >= 0}
        return rows_of(seeded, np.array(kept[columns["eps_id"][0]]))

    log = recorded(tmp_path / "run", episodes=4, edit=edit)
    said, episodes = exported(tmp_path)
    assert "first steps of 1 episode are missing" in said and "missing inside 1 episode" in said
    assert "last step of 2 episodes is neither terminated nor truncated" in said and "--complete" in said
    spans = [(0, 0, 2), (1, 0, 1), (1, 2, 4), (2, 1, 3), (3, 0, 4)]
    for episode, (number, start, stop) in zip(episodes, spans, strict=True):
        np.testing.assert_array_equal(episode["observations"], log[number]["observations"][start : stop + 1])
        np.testing.assert_array_equal(episode["truncations"], log[number]["truncations"][start:stop])
        assert (episode["rlrecord/first_t"], episode.get("seed")) == (start, None if start else 7)
    said, episodes = exported(tmp_path, "--complete")
    assert said == "" and [episode["rlrecord/eps_id"] for episode in episodes] == [3]


def test_a_filter_cuts_steps_that_have_no_ids_too(tmp_path):
    log = recorded(tmp_path / "run", edit=without("eps_id", "t"))
    data = rlrecord.open(tmp_path / "run").filter(where={"rewards": lambda rewards: rewards != 2.1})
    with pytest.warns(rlrecord.RLRecordWarning) as caught:
        steps = data.to_tensordict()
    assert "missing inside 2 episodes" in str(caught[0].message)
    assert steps["collector", "traj_ids"].tolist() == [0, 1, 2, 3, 3]
    np.testing.assert_array_equal(steps["next", "observation"][0], log[0]["observations"][1])


@pytest.mark.parametrize("how", ["no column", "null", "stand-in"])
def test_a_missing_last_observation_is_reported(tmp_path, how):
    log = play(Noise(), 2)
    with rlrecord.Writer(tmp_path / "run", observation_space=VECTOR, action_space=VECTOR) as writer:
        for number, episode in enumerate(log):
            columns = columns_of(episode, number)
            if how == "null":
                writer.write(rows_of(columns, slice(None, -1)))
                columns = rows_of(columns, slice(-1, None))
            is_last = columns["t"] == columns["t"][-1]
            writer.write(columns | {"has_new_obs": ~is_last} if how == "stand-in" else without("new_obs")(columns))
    said, (terminated, truncated) = exported(tmp_path)
    assert "1 episode that terminated. The one before it is repeated" in said
    assert "1 episode that did not terminate. The last action and reward of each are left out" in said
    np.testing.assert_array_equal(terminated["observations"], np.array(log[0]["observations"])[[0, 1, 2, 2]])
    np.testing.assert_array_equal(truncated["observations"], log[1]["observations"][:4])
    assert not terminated["rlrecord/has_new_obs"] and "rlrecord/has_new_obs" not in truncated
    assert truncated["truncations"].tolist() == [False, False, True] and metadata(tmp_path)["total_steps"] == 6


def test_several_agents_and_policies_are_reported_if_alike_and_refused_if_not(tmp_path):
    recorded(tmp_path / "run", agent_id="a", policy_id="left")
    recorded(tmp_path / "run", agent_id="b", policy_id="right")
    said, episodes = exported(tmp_path)
    assert "of 2 agents" in said and "4 in all" in said and "2 policies" in said
    assert [episode["rlrecord/agent_id"] for episode in episodes] == ["a", "a", "b", "b"]
    recorded(tmp_path / "run", Noise(action_space=spaces.Discrete(2)), agent_id="c", policy_id="third")
    said = export(tmp_path / "run", "minari", tmp_path / "other-v0", fails=True)
    assert "one action_space" in said and "Discrete(2) for policy 'third'" in said and "--policy" in said
    assert exported(tmp_path, "--agent", "c")[0] == ""


@pytest.mark.parametrize("file_format", ["minari", "d3rlpy"])
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"policy": {"transforms": {"n_step": 3}}}, "n_step=3"),
        ({"edit": lambda columns: columns | {"new_obs": columns["new_obs"][[-1] * len(columns["t"])]}}, "2 of 3 steps"),
        ({"run": {"source": "learner"}}, "a learner's batches"),
        ({"edit": without("rewards")}, "have no 'rewards'"),
        ({"edit": lambda columns: columns | {"rewards": columns["obs"]}}, "one number in 'rewards'"),
        ({"policy": {"transforms": {"observation_filter": "MeanStdFilter"}}, "stated": False}, "by MeanStdFilter"),
        ({"env": Noise(spaces.Sequence(VECTOR, stack=True))}, "neither text nor numbers of one shape"),
    ],
)
def test_what_is_no_episode_of_the_env_is_refused_and_leaves_nothing(tmp_path, file_format, options, cause):
    recorded(tmp_path / "run", **options)
    output = tmp_path / ("new/name-v0" if file_format == "minari" else "new.h5")
    assert cause in export(tmp_path / "run", file_format, output, fails=True)
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_an_empty_selection_is_refused(tmp_path):
    recorded(tmp_path / "run")
    assert "No step" in export(tmp_path / "run", "minari", tmp_path / "out-v0", "--phase", "eval", fails=True)


def test_unknown_units_and_spaces_are_said(tmp_path):
    run = {"source": "converted", "env_spec": gym.spec("Pendulum-v1").to_json()}
    log = recorded(tmp_path / "run", run=run, stated=False)
    said, episodes = exported(tmp_path)
    assert "'actions' is in units that its files do not state" in said and "whether a filter" in said
    assert "states Box(-inf, inf, (2,), float32), which only fits the values" in said
    assert "'env_spec'" in said and "env_spec" not in metadata(tmp_path)
    np.testing.assert_array_equal(episodes[0]["actions"], log[0]["actions"])
    recorded(tmp_path / "run")
    assert "cannot hold both" in export(tmp_path / "run", "d3rlpy", tmp_path / "out.h5", fails=True)


def test_what_a_save_changed_is_exported_without_the_facts_that_it_outdates(tmp_path):
    log = recorded(tmp_path / "first", run={"env_spec": "{}", "ref_min_score": 0.0, "ref_max_score": 9.0})
    doubled = ("obs", "new_obs", "rewards")
    rlrecord.open(tmp_path / "first").save(tmp_path / "run", lambda steps: {name: 2 * steps[name] for name in doubled})
    said, episodes = exported(tmp_path)
    assert "'obs' was rewritten by save(" in said and "'env_spec', 'ref_min_score', 'ref_max_score'" in said
    np.testing.assert_array_equal(episodes[0]["observations"], 2 * np.array(log[0]["observations"]))
    assert not metadata(tmp_path).keys() & {"env_spec", "ref_max_score"}


def test_what_has_no_place_is_named(tmp_path):
    def edit(columns):
        steps = len(columns["t"])
        stale = [{"k": -1}] * steps
        return columns | {"seq_lens": [steps], "state_in_0": np.zeros((1, 2)), "infos": stale}

    recorded(tmp_path / "run", Noise(info=lambda t: {"k": t}), edit=edit, policy={"transforms": {"clipped_rewards": 1}})
    said, _ = exported(tmp_path)
    assert "for each sequence and not for each step: 'seq_lens', 'state_in_0'" in said
    assert "The 'infos' of 5 steps differ" in said and "rewards were clipped" in said


def test_log_probabilities_follow_the_actions_into_the_envs_units(tmp_path):
    torque = {"type": "Box", "dtype": "float32", "shape": [2], "low": 0.0, "high": 10.0}
    policy = {"action_space": torque, "transforms": {"normalized_actions": True}}
    # Uniform in [-1, 1] twice over has the density 1 / 4, and in [0, 10] twice over 1 / 100.
    log = recorded(
        tmp_path / "run",
        policy=policy,
        stated=False,
        edit=lambda columns: columns | {"action_logp": np.full(len(columns["t"]), np.log(1 / 4))},
    )
    steps = rlrecord.open(tmp_path / "run").to_tensordict()
    np.testing.assert_allclose(steps["action"][:3], 5 + 5 * np.array(log[0]["actions"]), atol=1e-5)
    np.testing.assert_allclose(steps["action_log_prob"], np.log(1 / 100), rtol=1e-6)


def test_rendered_frames_are_reported(tmp_path, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    env = gym.make("CartPole-v1", render_mode="rgb_array", max_episode_steps=3)
    with rlrecord.record_env(env, tmp_path / "run", render_one_in=1, render_size=32) as env:
        log = play(env, 2)
    said, episodes = exported(tmp_path)
    assert said.splitlines() == [
        "warning: Left out the rendered frames, for which Minari has no place. They stay in the dataset."
    ]
    assert [episode["seed"] for episode in episodes] == [0, 1] and "CartPole-v1" in metadata(tmp_path)["env_spec"]
    np.testing.assert_array_equal(episodes[1]["observations"], log[1]["observations"])
