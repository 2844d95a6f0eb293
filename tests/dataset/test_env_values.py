"""`env_observations` and `env_actions` go by what each file says, and refuse where it cannot tell."""

import pickle

import numpy as np
import pytest
from gymnasium import spaces

import rlrecord
from rlrecord.format.batch import Batch, Part
from rlrecord.spaces.documents import space_to_json

OBS = np.float32([[1], [2]])
FILTERED = {"transforms": {"observation_filter": "MeanStdFilter"}}
NORMALIZED = {"action_space": space_to_json(spaces.Box(0, 10, (1,))), "transforms": {"normalized_actions": True}}


def write(path, policy=None, run=None, **columns):
    with rlrecord.Writer(path) as writer:
        writer.describe(run=run, policies={"default_policy": policy or {}})
        writer.write(columns)
    return rlrecord.open(path)


def flattened(space):
    return {"observation_space": space_to_json(space), "transforms": {"flattened_observations": True}}


def test_raw_and_filtered_files_in_one_dataset(tmp_path):
    write(tmp_path, obs=OBS)
    data = write(tmp_path, FILTERED, obs=OBS * 0, env_obs=OBS + 2)
    assert data.env_observations().ravel().tolist() == [1, 2, 3, 4]
    with pytest.warns(rlrecord.RLRecordWarning, match="mixes observations"):  # Their `obs` does.
        trajectories = list(data.episodes())
    assert [trajectory.env_observations().ravel().tolist() for trajectory in trajectories] == [[1, 2], [3, 4]]


def test_a_column_that_is_only_reserved_is_not_the_envs(tmp_path):
    with rlrecord.Writer(tmp_path) as writer:
        reserved = {"env_obs": OBS[:0], "actions_for_env": OBS[:0]}
        writer.write_batch(Batch([Part({"obs": OBS, "actions": OBS}, reserved=reserved)]))
    data = rlrecord.open(tmp_path)
    assert data.env_observations().tolist() == data.env_actions().tolist() == OBS.tolist()


@pytest.mark.parametrize(
    ("policy", "run", "cause"),
    [
        (FILTERED, {}, "rewritten by MeanStdFilter"),
        ({}, {"source": "learner"}, "a learner's batches"),
        ({}, {"source": "converted"}, "converted from files that do not say"),
        (flattened(spaces.Tuple([spaces.Box(0, 9, (1,), np.float64)])), {"api_stack": "new"}, "flattened to float32"),
        ({"observation_space": space_to_json(spaces.Box(0, 9, (1,), np.float64))}, {"api_stack": "old"}, "rounded"),
        (flattened(spaces.Discrete(5)), {"api_stack": "old"}, "cannot be undone"),
    ],
)
def test_what_may_not_be_the_envs_is_refused(tmp_path, policy, run, cause):
    data = write(tmp_path, policy, run, obs=OBS)
    for rows in (data, next(data.episodes())):
        with pytest.raises(rlrecord.QueryError, match=cause):
            rows.env_observations()


def test_a_trajectory_needs_the_columns_and_survives_pickling(tmp_path):
    data = write(tmp_path, FILTERED | {"action_space": NORMALIZED["action_space"]}, obs=OBS * 0, env_obs=OBS)
    with pytest.raises(rlrecord.QueryError, match="column 'env_obs', but this trajectory has only obs"):
        next(data.episodes("obs")).env_observations()
    assert pickle.loads(pickle.dumps(next(data.episodes("env_obs")))).env_observations().tolist() == OBS.tolist()


def test_actions_for_env_that_were_left_out_are_not_guessed(tmp_path):
    with pytest.raises(rlrecord.QueryError, match="chose the env's actions"):
        write(tmp_path, {"transforms": {"actions_for_env": True}}, actions=OBS).env_actions()


def test_units_are_not_borrowed_from_another_writer(tmp_path):
    write(tmp_path, NORMALIZED, actions=np.float32([[0]]))
    assert write(tmp_path, actions=np.float32([[0.5]])).env_actions().ravel().tolist() == [5, 0.5]


def test_a_writers_later_description_holds_for_its_earlier_files(tmp_path):
    with rlrecord.Writer(tmp_path) as writer:
        writer.write({"actions": np.float32([[0]])})
        writer.flush()
        writer.describe(policies={"default_policy": NORMALIZED})
        writer.write({"actions": np.float32([[1]])})
    assert rlrecord.open(tmp_path).env_actions().ravel().tolist() == [5, 10]
