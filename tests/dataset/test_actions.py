import numpy as np
import pytest

import rlrecord

BOX = {"type": "Box", "dtype": "float32", "shape": [2], "low": [0.0, -1.0], "high": [10.0, 3.0]}
DISCRETE = {"type": "Discrete", "n": 2, "start": 0}
NESTED = {"type": "Dict", "spaces": [["z", DISCRETE], ["a", BOX]]}


def dataset(path, columns, run=None, policy_id="p", **policy):
    with rlrecord.Writer(path) as writer:
        writer.describe(run=run, policies={policy_id: policy})
        writer.write(columns, policy_id=policy_id)
    return rlrecord.open(path)


def test_discrete_probabilities_need_no_stated_space(tmp_path):
    logits = np.array([np.log([1, 3]) + 1000, [0, -np.inf]])
    data = dataset(tmp_path, {"actions": [1, 0], "action_dist_inputs": logits})
    np.testing.assert_allclose(data.action_probs(), [[0.25, 0.75], [1, 0]])
    np.testing.assert_allclose(data.filter(where={"actions": 0}).action_probs(), [[1, 0]])
    assert data.filter(iteration=5).action_probs().shape == (0, 2)


def test_each_component_of_a_multi_discrete_action_adds_up_to_one(tmp_path):
    space = {"type": "MultiDiscrete", "dtype": "int64", "nvec": [2, 3], "start": [0, 0]}
    data = dataset(tmp_path, {"action_dist_inputs": np.log([[1, 3, 1, 2, 5]])}, action_space=space)
    np.testing.assert_allclose(data.action_probs(), [[1 / 4, 3 / 4, 1 / 8, 2 / 8, 5 / 8]])


def test_a_gaussian_in_a_dict_and_in_the_envs_units(tmp_path):
    columns = {"actions": [[0.5, -3, 1]], "action_dist_inputs": [[0.5, 0, *np.log([1, 2, 1, 3])]]}
    data = dataset(tmp_path, columns, action_space=NESTED, transforms={"normalized_actions": True})
    np.testing.assert_allclose(data.action_probs()["z"], [[0.25, 0.75]])
    np.testing.assert_allclose(data.action_probs()["a"], [[[0.5, 0]], [[1, 2]]])
    scaled = data.action_probs(env_units=True)["a"]
    np.testing.assert_allclose([scaled.mean, scaled.std], [[[7.5, 1]], [[5, 4]]])
    assert {key: value.tolist() for key, value in data.env_actions().items()} == {"z": [1], "a": [[7.5, -1]]}


@pytest.mark.parametrize(("transforms", "expected"), [({"clipped_actions": True}, [10, -1]), ({}, [11, -2])])
def test_actions_that_were_not_normalised(tmp_path, transforms, expected):
    data = dataset(tmp_path, {"actions": [[11.0, -2]]}, action_space=BOX, transforms=transforms)
    assert data.env_actions().tolist() == [expected]


def test_a_squashed_gaussian_has_the_moments_of_its_samples(tmp_path):
    data = dataset(
        tmp_path,
        {"action_dist_inputs": [[0.3, -1, -1, 9]]},
        action_space=BOX,
        action_distribution="TorchSquashedGaussian",
        transforms={"normalized_actions": True},
    )
    np.testing.assert_allclose(data.action_probs().std, np.exp([[-1, 2]]))
    samples = np.tanh(np.random.default_rng(0).normal([0.3, -1], np.exp([-1, 2]), (400_000, 2))) * [5, 2] + [5, 1]
    np.testing.assert_allclose(data.action_probs(env_units=True), [[samples.mean(0)], [samples.std(0)]], atol=0.01)


@pytest.mark.parametrize(
    ("columns", "policy", "message"),
    [
        ({"actions": [1]}, {}, "which this dataset lacks"),
        ({"action_dist_inputs": [[0.0] * 4]}, {"action_space": BOX, "action_distribution": "TorchBeta"}, "TorchBeta"),
        ({"action_dist_inputs": [[0.0] * 3]}, {"action_space": DISCRETE}, "needs 2 values .* there are 3"),
        ({"action_dist_inputs": [[0.0] * 4], "actions": [[0, 1]]}, {}, "state no action space"),
    ],
)
def test_what_cannot_be_read_is_not_guessed(tmp_path, columns, policy, message):
    with pytest.raises(rlrecord.QueryError, match=message):
        dataset(tmp_path, columns, **policy).action_probs()


def test_converted_actions_have_no_known_units(tmp_path):
    with pytest.raises(rlrecord.QueryError, match="do not say how its actions map"):
        dataset(tmp_path, {"actions": [[0.5]]}, {"source": "converted"}).env_actions()


def test_policies_with_other_actions_must_be_chosen(tmp_path):
    dataset(tmp_path, {"actions": [0], "action_dist_inputs": [[0.0, 0]]})
    data = dataset(tmp_path, {"actions": [0], "action_dist_inputs": [[0.0] * 4]}, policy_id="q")
    with pytest.raises(rlrecord.QueryError, match=r"\[2\] for policy 'p'; \[4\] for policy 'q'. Choose one"):
        data.action_probs()
    assert data.filter(policy_id="q").action_probs().tolist() == [[0.25] * 4]
