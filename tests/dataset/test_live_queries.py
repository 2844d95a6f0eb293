"""Queries of real recordings, judged by RLlib's own distributions and by the envs' logs."""

import gymnasium as gym
import numpy as np
import pytest
import torch
import tree
from gymnasium import spaces
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch

import rlrecord
from tests.support.algorithms import built
from tests.support.logging_envs import ComeAndGo, key_of, read_log
from tests.support.recordings import tiny

pytestmark = pytest.mark.usefixtures("ray_cluster")

BOX = spaces.Box(np.float32([0, -1]), np.float32([10, 3]))


class Echo(gym.Env):
    """Tells in its info which action it got."""

    observation_space = spaces.Box(-1, 1, (2,))

    def __init__(self, config):
        self.action_space = config["actions"]

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        got = np.concatenate([np.ravel(leaf) for leaf in tree.flatten(action)]).tolist()
        return self.observation_space.sample(), 1.0, False, False, {"got": got}


def rllibs_distribution(algorithm, stack, inputs):
    if stack == "new":
        return algorithm.get_module().get_exploration_action_dist_cls().from_logits(torch.tensor(inputs))
    policy = algorithm.get_policy()
    return policy.dist_class(torch.tensor(inputs), policy.model)


def log_probability(probs, action, space):
    if isinstance(space, spaces.Dict):
        return sum(log_probability(probs[key], action[key], inner) for key, inner in space.items())
    if isinstance(space, spaces.Box):
        return torch.distributions.Normal(*map(torch.tensor, probs)).log_prob(torch.tensor(action)).sum(1).numpy()
    sizes = np.ravel(getattr(space, "nvec", None) if space.shape else space.n)
    return np.log(np.take_along_axis(probs, action.reshape(len(probs), -1) + np.cumsum(sizes) - sizes, 1)).sum(1)


@pytest.mark.parametrize("stack", ["old", "new"])
@pytest.mark.parametrize(
    "space",
    [spaces.Discrete(3), BOX, spaces.Dict({"z": spaces.MultiDiscrete([2, 3]), "a": BOX})],
    ids=["discrete", "box", "dict"],
)
def test_probabilities_and_units_agree_with_rllib(tmp_path, stack, space):
    with built(rlrecord.record(tiny(stack, Echo, actions=space), tmp_path)) as algorithm:
        algorithm.train()
        data = rlrecord.open(tmp_path)
        theirs = rllibs_distribution(algorithm, stack, data.to_numpy()["action_dist_inputs"])
    for _ in range(5):
        action = theirs.sample()
        ours = log_probability(data.action_probs(), tree.map_structure(np.asarray, action), space)
        np.testing.assert_allclose(ours, theirs.logp(action), rtol=1e-4)
    given = np.column_stack(tree.flatten(data.env_actions()))
    np.testing.assert_allclose(given, np.stack(data.to_pandas()["new_infos.got"]), atol=1e-5)


def test_a_squashed_gaussian_agrees_with_sac(tmp_path):
    sac = SACConfig().training(num_steps_sampled_before_learning_starts=1000)
    with built(rlrecord.record(tiny("new", Echo, config=sac, steps=5, actions=BOX), tmp_path)) as algorithm:
        algorithm.train()
        data = rlrecord.open(tmp_path)
        theirs = rllibs_distribution(algorithm, "new", data.to_numpy()["action_dist_inputs"])
    torch.manual_seed(0)
    samples = BOX.low + (theirs.sample(sample_shape=(50_000,)).numpy() + 1) * (BOX.high - BOX.low) / 2
    np.testing.assert_allclose(data.action_probs(env_units=True), [samples.mean(0), samples.std(0)], atol=0.08)
    np.testing.assert_allclose(data.env_actions(), np.stack(data.to_pandas()["new_infos.got"]), atol=1e-5)


@pytest.mark.parametrize("stack", ["old", "new"])
def test_a_running_game_answers_as_its_log_does(tmp_path, stack):
    config = tiny(stack, ComeAndGo, tmp_path / "log", agents=[5, 6, 7])
    config.multi_agent(policies={"shared"}, policy_mapping_fn=lambda *_, **__: "shared")
    with built(rlrecord.record(config, tmp_path / "run")) as algorithm:
        algorithm.train(), algorithm.train()
        data = rlrecord.open(tmp_path / "run")
        log, summary = read_log(tmp_path / "log"), data.summary()
        for episode, total in zip(data.episodes(), summary["return"], strict=True):
            logged = [log[key_of(obs)] for obs in episode["obs"]]
            assert [(step["agent_id"], step["t"]) for step in logged] == [
                (episode.agent_id, t) for t in range(len(episode))
            ]
            assert total == sum(step["rewards"] for step in logged)
        complete = summary[summary["complete"]]
        assert set(zip(complete["agent_id"], complete["length"], strict=True)) == {(5, 9), (6, 2), (7, 6)}
        assert complete["final_info.won"].all()
        joint = data.joint(complete[complete["agent_id"] == 5]["eps_id"].iloc[2])
    assert joint.agents == [5, 6, 7]
    assert joint.mask.tolist() == [[first <= step < last for first, last in ComeAndGo.SPANS] for step in range(9)]

    if stack == "old":
        assert {type(batch) for batch in data.batches()} == {MultiAgentBatch}
    plain = list(data.batches(["rewards"], plain=True))
    assert {type(batch) for batch in plain} == {SampleBatch}
    assert np.concatenate([batch["rewards"] for batch in plain]).tolist() == data.to_pandas()["rewards"].tolist()


def test_plain_batches_are_of_one_policy(tmp_path):
    with rlrecord.ParquetWriter(tmp_path) as writer:
        writer.write(MultiAgentBatch({"a": SampleBatch(rewards=[1.0]), "b": SampleBatch(rewards=[2.0])}, 1))
    data = rlrecord.open(tmp_path)
    with pytest.raises(rlrecord.QueryError, match=r"has 'a', 'b'. Choose one"):
        data.batches(plain=True)
    assert [batch["rewards"].tolist() for batch in data.filter(policy_id="b").batches(plain=True)] == [[2]]
