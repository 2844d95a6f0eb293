"""Actions in different known units are converted, with the columns that depend on them."""

import numpy as np
import pytest
from gymnasium import spaces

import rlrecord
from rlrecord.dataset.dataset import Dataset, scan_of
from rlrecord.dataset.unit_view import in_same_units
from rlrecord.spaces.documents import space_to_json

BOX = spaces.Box(np.float32([0, -4]), np.float32([10, 4]))
CENTRE, SCALE = np.float32([5, 0]), np.float32([5, 4])


def log_density(actions, inputs):
    mean, log_std = np.split(inputs.astype(np.float64), 2, axis=1)
    return (-(((actions - mean) / np.exp(log_std)) ** 2) / 2 - log_std - np.log(2 * np.pi) / 2).sum(axis=1)


def write(path, columns, normalized, space=BOX, distribution="TorchDiagGaussian", **transforms):
    transforms["normalized_actions"] = normalized
    policy = {"action_space": space_to_json(space), "action_distribution": distribution, "transforms": transforms}
    with rlrecord.Writer(path, run=path.name) as writer:
        writer.describe(policies={"default_policy": policy})
        writer.write(columns)
    return path


def gaussian_steps(normalized, rows=20):
    """The same draws of the same policy, in either units."""
    rng = np.random.default_rng(0)
    actions, mean, log_std = rng.uniform(-1, 1, (3, rows, 2)).astype(np.float32)
    if not normalized:
        actions, mean, log_std = CENTRE + SCALE * actions, CENTRE + SCALE * mean, log_std + np.log(SCALE)
    inputs = np.hstack([mean, log_std])
    logp = log_density(actions, inputs).astype(np.float32)
    previous = np.vstack([np.zeros((1, 2), np.float32), actions[:-1]])
    steps = {"t": np.arange(rows), "actions": actions, "prev_actions": previous, "action_dist_inputs": inputs}
    return steps | {"action_logp": logp, "action_prob": np.exp(logp)}


@pytest.mark.parametrize("normalized", [False, True])
def test_every_column_in_units_is_converted_either_way(tmp_path, normalized):
    paths = [write(tmp_path / str(units), gaussian_steps(units), units) for units in (True, False)]
    for scan in in_same_units(map(scan_of, paths), normalized=normalized):
        found = Dataset(scan).to_numpy()
        for name, expected in gaussian_steps(normalized).items():
            assert found[name].dtype == expected.dtype
            np.testing.assert_allclose(found[name], expected, rtol=1e-4, atol=1e-5)


def test_scans_that_agree_are_left_alone(tmp_path):
    scans = [scan_of(write(tmp_path / name, gaussian_steps(True), True)) for name in "ab"]
    scans.append(scan_of(write(tmp_path / "other", {"actions": np.zeros((1, 1))}, False, spaces.Box(-3, 3, (1,)))))
    assert in_same_units(scans) == scans


@pytest.mark.parametrize("flat", [False, True])
def test_nested_and_flattened_actions_are_converted_leaf_by_leaf(tmp_path, flat):
    space = spaces.Dict(gear=spaces.Box(3, 6, (1,), np.int64), pick=spaces.Discrete(3), push=spaces.Box(0, 4, (1,)))
    stored = {"gear": np.array([[0], [2]]), "pick": np.array([2, 1]), "push": np.float32([[-0.5], [3]])}
    stored = np.column_stack(list(stored.values())).astype(np.float32) if flat else stored
    paths = [write(tmp_path / str(units), {"actions": stored}, units, space) for units in (True, False)]
    converted = Dataset(in_same_units(map(scan_of, paths))[0])
    found = converted.to_numpy("actions")["actions"]
    assert (found if flat else np.column_stack(list(found.values()))).tolist() == [[3, 2, 1], [5, 1, 4]]
    if not flat:
        assert converted.to_numpy("actions.push")["actions"]["push"].tolist() == [[1], [4]]


@pytest.mark.parametrize("width", [1, 300])
def test_steps_without_actions_stay_without(tmp_path, width):
    space = spaces.Box(0, 4, (width,))
    policy = {"action_space": space_to_json(space), "transforms": {"normalized_actions": True}}
    with rlrecord.Writer(tmp_path / "a") as writer:
        writer.describe(policies={"default_policy": policy})
        writer.write({"t": [0], "actions": np.zeros((1, width), np.float32)})
        writer.write({"t": [1]})
    other = write(tmp_path / "b", {"actions": np.zeros((1, width))}, False, space)
    found = Dataset(in_same_units(map(scan_of, [tmp_path / "a", other]))[0]).to_numpy("actions")["actions"]
    assert found[:, -1].tolist() == [2, None]
