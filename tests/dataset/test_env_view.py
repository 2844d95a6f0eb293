import pickle

import numpy as np
import pytest
from gymnasium import spaces

import rlrecord
from rlrecord.dataset.dataset import Dataset, scan_of
from rlrecord.dataset.env_view import with_env_observations
from rlrecord.spaces.documents import space_to_json


def frames(first, count):
    return {"camera": np.arange(first, first + count, dtype=np.uint8).repeat(2048).reshape(count, 2048)}


@pytest.mark.parametrize("is_sealed", [True, False])
def test_filtered_and_raw_files_both_give_the_envs_observations(tmp_path, is_sealed):
    env_space = space_to_json(spaces.Dict({"camera": spaces.Box(0, 255, (2048,), np.uint8)}))
    with rlrecord.Writer(tmp_path) as raw:
        raw.write({"obs": frames(0, 2), "new_obs": frames(1, 2), "actions": [0, 1]})
    with rlrecord.Writer(tmp_path) as writer:
        described = {"env_observation_space": env_space, "transforms": {"observation_filter": "Mine", "n_step": 1}}
        writer.describe(policies={"default_policy": described})
        filtered = {"obs": np.zeros((3, 5)), "new_obs": np.ones((3, 5)), "actions": [2, 3, 4]}
        writer.write(filtered | {"env_obs": frames(2, 3), "new_env_obs": frames(3, 3)})
        if is_sealed:
            writer.flush()
        scan = with_env_observations(scan_of(rlrecord.open(tmp_path).filter(where={"actions": [1, 2, 4]})))
        view = Dataset(pickle.loads(pickle.dumps(scan)))
        steps = view.to_numpy(["obs", "new_obs", "actions"])
        last = list(view._scan.batches())[-1].parts[0].columns
    assert steps["obs"]["camera"][:, 0].tolist() == steps["actions"].tolist() == [1, 2, 4]
    assert steps["new_obs"]["camera"][:, -1].tolist() == [2, 3, 5]
    assert list(last) == ["actions", "obs", "new_obs"]
    assert last["new_obs"]["camera"][:, 0].tolist() == [3, 5]
    assert scan.sources[-1].footer.policy == {
        "observation_space": env_space,
        "transforms": {"observation_filter": None, "n_step": 1, "flattened_observations": False},
    }


def test_a_file_that_only_inherited_the_column_keeps_its_obs(tmp_path):
    with rlrecord.Writer(tmp_path) as writer:
        writer.write({"obs": [0.0], "env_obs": [7.0]})
        writer.flush()
        writer.write({"obs": [8.0]})
    assert Dataset(with_env_observations(scan_of(tmp_path))).to_numpy("obs")["obs"].tolist() == [7.0, 8.0]


def test_a_filtered_new_obs_is_not_paired_with_the_envs_obs(tmp_path):
    with rlrecord.Writer(tmp_path) as writer:
        writer.write({"obs": [0.0], "new_obs": [0.1], "env_obs": [7.0]})
    assert with_env_observations(scan_of(tmp_path)).written_names == ["obs"]
