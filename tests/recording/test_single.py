"""`record_env` on one Gymnasium env."""

import copy
import json
import pickle
import random

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium.utils.env_checker import check_env

import rlrecord
from rlrecord import BatchError, ConfigError, RLRecordWarning, record_env
from rlrecord.recording.envs import recorder
from tests.recording.envs import Logged, Thrifty, assert_recorded, play
from tests.support.footers import validate_footers

ENVS = {
    "cartpole": lambda: gym.make("CartPole-v1", max_episode_steps=20),
    "thrifty": Thrifty,
    "blackjack": lambda: gym.make("Blackjack-v1"),
    "minigrid": lambda: gym.make("minigrid:MiniGrid-GoToDoor-5x5-v0"),
}


@pytest.mark.parametrize("name", ENVS)
def test_rows_are_what_the_env_logged_and_it_plays_as_it_would_alone(name, tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "MAX_STEPS", 7)
    states = random.getstate(), np.random.get_state()[1].tolist()
    play(record_env(Logged(ENVS[name]()), tmp_path), 60, seed=2**63 + 5).close()
    assert states == (random.getstate(), np.random.get_state()[1].tolist())
    assert_recorded(tmp_path, play(Logged(ENVS[name]()), 60, seed=2**63 + 5).log)
    assert len(pd.read_parquet(tmp_path)) == 60 and not rlrecord.verify(tmp_path).problems
    validate_footers(tmp_path)


def test_footers_state_the_env_its_spec_and_its_own_units(tmp_path):
    env = record_env(Logged(gym.make("Pendulum-v1", g=3.0)), tmp_path, policy_id="expert", phase="eval", run="mine")
    play(env, 5).close()
    data = rlrecord.open(tmp_path)
    assert data.runs[["run", "env"]].values.tolist() == [["mine", "Pendulum-v1"]]
    assert json.loads(data.metadata["env_spec"])["kwargs"] == {"g": 3.0}
    assert data.summary()[["policy_id", "phase", "agent_id"]].values.tolist() == [["expert", "eval", "default_agent"]]
    assert data.env_actions().tolist() == [step["actions"].tolist() for step in env.env.log[0]["steps"]]
    assert data.env_observations().dtype == np.float32


@pytest.mark.parametrize("kwargs", [{"api_token": "hunter2"}, {"server": "https://me:hunter2@sim"}, {"on_end": print}])
def test_a_spec_with_a_credential_or_code_is_left_out(kwargs, tmp_path):
    env = Thrifty()
    env.spec = gym.envs.registration.EnvSpec("Thrifty-v0", "somewhere:Thrifty", kwargs=kwargs)
    play(record_env(env, tmp_path), 1).close()
    metadata = rlrecord.open(tmp_path).metadata
    assert metadata["env"] == "Thrifty-v0" and "env_spec" not in metadata


@pytest.mark.filterwarnings("ignore:.*WARN")
def test_gymnasiums_checker_accepts_it(tmp_path):
    with record_env(gym.make("CartPole-v1"), tmp_path) as env:
        check_env(env, skip_render_check=True)


def test_actions_get_their_spaces_form_however_they_are_spelled(tmp_path):
    with record_env(Thrifty(), tmp_path) as env:
        for actions in ([(1, 0), [0, 1]], [np.array([1, 1])]):
            for action in actions:
                env.reset()
                env.step(action)
            env.flush()
    actions = rlrecord.open(tmp_path).to_numpy()["actions"]
    assert actions.tolist() == [[1, 0], [0, 1], [1, 1]] and actions.dtype == np.float32


def test_arrays_of_another_dtype_than_their_spaces_are_not_rounded(tmp_path):
    actions = [np.float32([0.25]), np.float64([0.1]), np.float32([[0.5]])]
    with play(record_env(gym.wrappers.TransformAction(gym.make("Pendulum-v1"), np.ravel, None), tmp_path), 0) as env:
        for action in actions:
            env.step(action)
    assert rlrecord.open(tmp_path).to_numpy()["actions"].tolist() == [[0.25], [0.1], [0.5]]


def test_a_reset_or_close_midway_leaves_an_episode_unfinished(tmp_path):
    env = record_env(gym.make("CartPole-v1"), tmp_path)
    for steps in (2, 3):
        play(env, steps)
    env.close()
    play(env, 4).close()  # Gymnasium's envs work after `close`.
    summary = rlrecord.open(tmp_path).summary().sort_values("eps_id")
    assert summary.length.tolist() == [2, 3, 4] and not summary[["complete", "terminated", "truncated"]].any(axis=None)


def test_steps_past_the_end_are_left_out_with_a_warning(tmp_path):
    with record_env(gym.make("CartPole-v1", max_episode_steps=2), tmp_path) as env:
        env.reset()
        env.step(0), env.step(0)
        with pytest.warns(RLRecordWarning, match="outside of an episode"):
            assert env.step(0)[1] == 1.0
    assert len(rlrecord.open(tmp_path)) == 2


def test_the_autoreset_wrappers_reset_is_no_step(tmp_path):
    logged = Logged(Thrifty())
    with record_env(gym.wrappers.Autoreset(logged), tmp_path) as env:
        env.reset(seed=1)
        for _ in range(20):
            env.step(env.action_space.sample())
    assert len(assert_recorded(tmp_path, logged.log)) > 2


def test_a_step_that_raises_ends_the_episode(tmp_path):
    with play(record_env(gym.make("CartPole-v1"), tmp_path), 2) as env:
        with pytest.raises(AssertionError, match="invalid"):
            env.step(7)
        with pytest.warns(RLRecordWarning, match="a step that raised"):
            env.step(0)
        play(env, 3)
    assert sorted(rlrecord.open(tmp_path).summary().length) == [2, 3]


def test_attached_values_are_copied_and_null_where_they_are_missing(tmp_path):
    with play(record_env(gym.make("CartPole-v1"), tmp_path), 0) as env:
        plan = np.zeros(2)
        for t in range(6):
            plan[:] = t
            if t % 3:
                env.attach(action_logp=-float(t))
                env.attach(plan=plan)
            env.step(t % 2)
        env.attach(action_logp=9.0)
        play(env, 1)  # The value was meant for the episode before.
        for name in ("rewards", "iteration", "reset_seed"):
            with pytest.raises(BatchError, match=name):
                env.attach(**{name: 1})
    data = rlrecord.open(tmp_path)
    steps = data.to_pandas()
    assert steps.action_logp.fillna(1).tolist() == [1, -1, -2, 1, -4, -5, 1]
    assert [list(plan) for plan in steps.plan.dropna()] == [[t, t] for t in (1, 2, 4, 5)]
    assert sorted(data.summary().length) == [1, 6]


def test_evaluate_takes_the_attached_probabilities(tmp_path):
    with record_env(gym.make("CartPole-v1", max_episode_steps=3), tmp_path) as env:
        for _ in range(30):
            env.reset()
            for _ in range(3):
                env.attach(action_logp=np.log(0.5))
                env.step(env.action_space.sample())
    report = rlrecord.evaluate(lambda obs, actions: np.full(len(obs), np.log(0.5)), rlrecord.open(tmp_path))
    assert report.estimates["wis"].value == pytest.approx(3)


def test_iterations_label_exactly_their_steps(tmp_path):
    with play(record_env(gym.make("CartPole-v1"), tmp_path), 1) as env:
        for iteration in (1, 1, 2):
            env.set_iteration(iteration)
            env.step(0)
        with pytest.raises(ConfigError, match="iteration is -1"):
            env.set_iteration(-1)
    assert rlrecord.open(tmp_path).to_pandas().iteration.fillna(0).tolist() == [0, 1, 1, 2]


def test_one_in_counts_episodes_that_have_steps_and_columns_chooses_leaves(tmp_path):
    logged = Logged(Thrifty())
    with record_env(record_env(logged, tmp_path / "all", one_in=2), tmp_path / "some", columns=["obs.place"]) as env:
        for seed in range(5):
            env.reset()
            play(env, 1, seed)
    assert_recorded(tmp_path / "all", [episode for episode in logged.log if episode["steps"]][::2])
    steps = rlrecord.open(tmp_path / "some").to_numpy()
    assert list(steps["obs"]) == ["place"] and "actions" not in steps and steps["reset_seed"].tolist() == [*range(5)]


def test_frames_are_those_of_render(tmp_path):
    logged = Logged(Thrifty("rgb_array"))
    with record_env(logged, tmp_path, one_in=2, render_one_in=2, columns=["rewards"]) as env:
        for seed in range(5):
            env.reset(seed=seed)
            while not any(env.step(env.action_space.sample())[2:4]):
                pass
    data = rlrecord.open(tmp_path)
    assert data.summary().rendered.tolist() == [True, False, True]
    for position, number in ((0, 0), (2, 4)):
        np.testing.assert_array_equal(data.episode(position).rendered_frames(), logged.log[number]["frames"])


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_a_copy_records_from_its_own_first_reset(clone, tmp_path):
    with play(record_env(gym.make("CartPole-v1"), tmp_path), 2) as env, clone(env) as other:
        with pytest.warns(RLRecordWarning, match="a copy"):
            other.step(0)  # As a planner looks ahead.
        env.step(0)
        play(other, 5)
    summary = rlrecord.open(tmp_path).summary()
    assert sorted(summary.length) == [3, 5] and summary.eps_id.is_unique and summary.run.nunique() == 1


@pytest.mark.parametrize(
    ("env", "arguments", "message"),
    [
        ("CartPole-v1", {}, "env is a str"),
        (type("Dummy", (type("VecEnv", (), {}),), {})(), {}, "make_vec_env"),
        (Thrifty(), {"render_one_in": 1}, "render_mode"),
        (Thrifty(), {"phase": "test"}, "phase is 'test'"),
        (Thrifty(), {"policy_id": {"a": "b"}}, "expected a string or an int"),
        (Thrifty(), {"max_age": 1}, "no option 'max_age'"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(env, arguments, message, tmp_path):
    with pytest.raises(ConfigError, match=message):
        record_env(env, tmp_path / "new", **arguments)
    assert not (tmp_path / "new").exists()


def test_a_folder_in_which_only_some_envs_render_gets_a_warning(tmp_path):
    train = rlrecord.record_env(gym.make("CartPole-v1"), tmp_path)
    with pytest.warns(rlrecord.RLRecordWarning, match="Only some of the envs .* have render_one_in"):
        watched = rlrecord.record_env(gym.make("CartPole-v1", render_mode="rgb_array"), tmp_path, render_one_in=1)
    for env in (train, watched):
        env.reset(), env.step(0), env.close()
    assert "'_render'" in rlrecord.verify(tmp_path).problems[0].message


def test_a_space_is_not_taken_as_an_option(tmp_path):
    with pytest.raises(rlrecord.ConfigError, match="takes no action_space"):
        rlrecord.record_env(gym.make("CartPole-v1"), tmp_path, action_space=gym.spaces.Discrete(3))
