"""Copies that could silently come to mean something else than their source."""

import numpy as np
import pytest

import rlrecord


def episodes_of(data):
    return sorted((steps["episode"].tolist(), steps["t"].tolist(), steps.complete) for steps in data.episodes())


@pytest.mark.parametrize("copy", [rlrecord.Dataset.save, rlrecord.compact])
def test_unfinished_episodes_of_one_slot_stay_apart(tmp_path, copy):
    """Episode 0 stops after `t` 0, and episode 2 lacks just that step. Another env's rows lie between."""
    with rlrecord.Writer(tmp_path / "run") as writer:
        for step, (episode, t, ends) in enumerate([(0, 0, 0), (1, 0, 0), (1, 1, 1), (2, 1, 0), (2, 2, 1)]):
            rows = {"eps_id": [0, 1], "t": [t, step], "episode": [episode, 9], "terminateds": [bool(ends), False]}
            writer.write(rows, iteration=step)
    data = rlrecord.open(tmp_path / "run")
    with pytest.warns(rlrecord.RLRecordWarning, match="With their steps in episode order.*an eps_id of its own"):
        copy(data, tmp_path / "copy")
    expected = [([0], [0], False), ([1, 1], [0, 1], True), ([2, 2], [1, 2], False), ([9] * 5, list(range(5)), False)]
    assert episodes_of(rlrecord.open(tmp_path / "copy")) == episodes_of(data) == expected


def recorded(folder, mean, *, normalized=False):
    """One episode in which the env always got the action 5."""
    t = np.arange(4)
    space = {"type": "Box", "shape": [1], "dtype": "float32", "low": 0.0, "high": 10.0}
    with rlrecord.Writer(folder, run=folder.name) as writer:
        policy = {"action_space": space, "transforms": {"normalized_actions": normalized}}
        writer.describe(policies={"default_policy": policy})
        actions = np.full((4, 1), 0 if normalized else 5, np.float32)
        writer.write({"eps_id": 0 * t, "t": t, "obs": mean + t, "actions": actions, "terminateds": t == 3})
    return rlrecord.open(folder)


def test_observations_mix_only_if_the_same_function_made_them(tmp_path):
    def centring(mean):
        return lambda steps: {"obs": steps["obs"] - mean}

    low, high = recorded(tmp_path / "low", 0.0), recorded(tmp_path / "high", 50.0)
    centred, alike = low.save(tmp_path / "a", centring(1.5)), high.save(tmp_path / "b", centring(1.5))
    assert next(iter(rlrecord.mix([centred, alike]).sampler(8)))["obs"].sum() == 200
    other = high.save(tmp_path / "c", centring(51.5))
    with pytest.raises(rlrecord.QueryError, match="different kinds of observations"):
        rlrecord.mix([centred, other]).sampler(8)
    with pytest.warns(rlrecord.RLRecordWarning, match="mixes observations"):
        rlrecord.open([centred, other]).to_numpy("obs")


def test_a_transform_is_warned_of_actions_in_two_units(tmp_path):
    both = rlrecord.open([recorded(tmp_path / "env", 0.0), recorded(tmp_path / "unit", 0.0, normalized=True)])
    with pytest.warns(rlrecord.RLRecordWarning, match="mixes .*actions"):
        both.save(tmp_path / "copy", lambda steps: {"rewards": -(steps["actions"][:, 0] ** 2)})


@pytest.mark.parametrize("weights", [[1, 1], [0, 1], [1, 0]])
def test_a_weight_of_zero_leaves_the_units_of_a_mix(tmp_path, weights):
    datasets = [recorded(tmp_path / "env", 0.0), recorded(tmp_path / "unit", 0.0, normalized=True)]
    assert (next(iter(rlrecord.mix(datasets, weights).sampler(4)))["actions"] == 5).all()


def test_a_trajectory_cannot_be_ended_before_its_last_step(tmp_path):
    data = recorded(tmp_path / "run", 0.0)
    with pytest.raises(rlrecord.ConfigError, match="sets 'terminateds' in step 1 of 4, though the trajectory goes on"):
        data.save(tmp_path / "early", lambda steps: {"terminateds": steps["t"] == 1})
    cut = data.filter(where={"t": [0, 1]}).save(tmp_path / "cut", lambda steps: {"terminateds": steps["t"] == 1})
    assert cut.summary()[["length", "complete"]].values.tolist() == [[2, True]]
