"""Exports of what RLlib recorded, against the env's own log."""

import h5py
import numpy as np
import pytest
from ray.rllib.connectors.env_to_module import FlattenObservations, MeanStdFilter

import rlrecord
from tests.interchange.exporting.played import export
from tests.support.algorithms import built
from tests.support.logging_envs import Walk, key_of, read_log
from tests.support.recordings import tiny


@pytest.mark.slow
@pytest.mark.parametrize("stack", ["old", "new"])
@pytest.mark.parametrize("is_filtered", [False, True])
def test_dict_observations_and_normalised_actions_are_as_the_env_had_them(tmp_path, ray_cluster, stack, is_filtered):
    config = tiny(stack, Walk, tmp_path / "log", steps=44, envs=2, continuous=True, nested="dict")
    if stack == "new":
        connectors = [FlattenObservations, MeanStdFilter] if is_filtered else [FlattenObservations]
        config.env_runners(env_to_module_connector=lambda *_, **__: [connector() for connector in connectors])
    elif is_filtered:
        config.env_runners(observation_filter="MeanStdFilter")
    with built(rlrecord.record(config, tmp_path / "run")) as algorithm:
        algorithm.train()
    data, log = rlrecord.open(tmp_path / "run"), read_log(tmp_path / "log")

    def assert_logged(observations, following, actions, rewards):
        steps = [log[key_of(observation)] for observation in observations]
        np.testing.assert_array_equal(following, np.float32([step["new_obs"] for step in steps]))
        np.testing.assert_allclose(actions, [step["actions"] for step in steps], atol=1e-5)
        assert rewards.ravel().tolist() == [step["rewards"] for step in steps]
        return steps

    said = export(tmp_path / "run", "minari", tmp_path / "walk-v0")
    assert "only fits" not in said and "as it was stored" not in said
    with h5py.File(tmp_path / "walk-v0/data/main_data.hdf5") as file:
        assert sum(len(episode["rewards"]) for episode in file.values()) == len(data)
        for episode in file.values():
            seen = episode["observations/a"][()]
            steps = assert_logged(seen[:-1], seen[1:], episode["actions"][()], episode["rewards"][()])
            assert episode["observations/b"][()].tolist() == [t % 2 for t in range(len(seen))]
            assert episode["truncations"][()].tolist() == [step["truncateds"] for step in steps]
            assert episode["infos/mixed"][1:].tolist() == [step["new_infos"]["mixed"] for step in steps]

    export(tmp_path / "run", "d3rlpy", tmp_path / "walk.h5", "--complete")
    with h5py.File(tmp_path / "walk.h5") as file:
        seen = file["observations_0_0"][()]
        assert_logged(seen[:-1], seen[1:], file["actions_0"][:-1], file["rewards_0"][:-1])

    with pytest.warns(rlrecord.RLRecordWarning):
        steps = data.to_tensordict().select("a", "action", "action_log_prob", "action_dist_inputs", "next")
    assert_logged(*(steps[key].numpy() for key in ("a", ("next", "a"), "action", ("next", "reward"))))
    # Where it was not clipped, an action has the density of the exported Gaussian.
    actions, (mean, log_std) = steps["action"].numpy(), np.split(steps["action_dist_inputs"].numpy(), 2, axis=1)
    densities = (-(((actions - mean) / np.exp(log_std)) ** 2) / 2 - log_std - np.log(2 * np.pi) / 2).sum(axis=1)
    is_inside = ((actions > 0) & (actions < 10)).all(axis=1)
    assert is_inside.any()
    np.testing.assert_allclose(steps["action_log_prob"].numpy()[is_inside], densities[is_inside], atol=1e-3)
