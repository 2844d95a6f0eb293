"""`record(columns=...)` with leaves, against the envs' own log."""

import numpy as np
import pytest
from gymnasium import spaces
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.connectors.env_to_module import FlattenObservations, MeanStdFilter
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule
from torch import nn

import rlrecord
from rlrecord.format.batch import Part
from rlrecord.recording.choosing import ColumnChoice
from rlrecord.spaces.documents import space_from_json, space_to_json
from tests.support.algorithms import built
from tests.support.footers import validate_footers
from tests.support.logging_envs import OBSERVATION_SPACE, Walk, key_of, read_log
from tests.support.recordings import tiny

pytestmark = pytest.mark.usefixtures("ray_cluster")


class TakesDicts(TorchRLModule, ValueFunctionAPI):
    def setup(self):
        self.layer = nn.Linear(3, 4)

    def _forward(self, batch, **kwargs):
        return {"action_dist_inputs": self.layer(batch["obs"]["a"])[:, :3]}

    def compute_values(self, batch, embeddings=None):
        return self.layer(batch["obs"]["a"])[:, 3]


def walk(kind, log=None, nested="dict"):
    """PPO on nested observations, which reach the policy in the form that `kind` names."""
    stack, _, form = kind.partition(" ")
    config = tiny(stack, Walk, log, nested=nested)
    if stack == "old":
        config.experimental(_disable_preprocessor_api=form == "nested")
        return config.env_runners(observation_filter="MeanStdFilter" if form == "filtered" else "NoFilter")
    if form == "nested":
        return config.rl_module(rl_module_spec=RLModuleSpec(TakesDicts))
    filters = [MeanStdFilter] if form == "filtered" else []
    return config.env_runners(env_to_module_connector=lambda *_: [kind() for kind in (FlattenObservations, *filters)])


def recorded(config, path, columns, **options):
    with built(rlrecord.record(config, path, columns=columns, **options)) as algorithm:
        algorithm.train()
    return rlrecord.open(path)


def stated(data, name="observation_space"):
    return space_from_json(data.metadata["policies"]["default_policy"][name])


@pytest.mark.parametrize("form", ["flat", pytest.param("nested", marks=pytest.mark.slow), "filtered"])
@pytest.mark.parametrize("stack", ["old", "new"])
def test_a_leaf_is_the_envs_own_whatever_the_policy_got(stack, form, tmp_path):
    data = recorded(walk(f"{stack} {form}", tmp_path / "log"), tmp_path / "run", ["obs.a", "new_obs", "actions"])
    assert [name for name in data.columns if "obs" in name] == ["obs.a", "new_obs.a"]
    logged = read_log(tmp_path / "log")
    steps = [logged[key_of(obs)] for obs in data.env_observations()["a"]]
    assert len(steps) == 20
    assert data.env_observations(new=True)["a"].tolist() == [step["new_obs"] for step in steps]
    assert stated(data) == spaces.Dict({"a": OBSERVATION_SPACE})
    validate_footers(tmp_path / "run")


@pytest.mark.slow
def test_replay_trains_on_the_leaves_and_refuses_the_whole_env(tmp_path):
    data = recorded(walk("old flat", nested="tuple"), tmp_path, ["obs.1", "actions"])
    assert [name for name in data.columns if "obs" in name] == ["obs.1"]
    steps = data.to_numpy(["obs", "t"])
    assert steps["obs"][1].tolist() == (steps["t"] % 2).tolist()
    with built(rlrecord.replay(BCConfig().training(train_batch_size_per_learner=8), data)) as algorithm:
        algorithm.train()
        assert algorithm.get_module().observation_space.shape == (2,)
    with pytest.raises(rlrecord.ConfigError, match=r"recorded with Dict\(1: Discrete\(2\)\)"):
        rlrecord.replay(BCConfig().environment(Walk, env_config={"nested": "tuple"}), data).build_algo()


def test_a_learners_batches(tmp_path):
    data = recorded(walk("new nested"), tmp_path / "run", ["obs.b", "advantages"], source="learner")
    (batch,) = data.batches()
    assert list(batch["default_policy"]["obs"]) == ["b"]
    assert stated(data) == spaces.Dict({"b": spaces.Discrete(2)})
    with pytest.raises(rlrecord.ConfigError, match=r"one array, .* name plain 'obs'"):
        recorded(walk("new flat"), tmp_path / "flat", ["obs.b"], source="learner")


@pytest.mark.parametrize(
    ("kind", "name", "message"),
    [
        ("old flat", "obs.c", r"leaf 'obs.c', .* Its obs has obs.a, obs.b"),
        ("new filtered", "obs.c", r"leaf 'obs.c', .* Its obs has obs.a, obs.b"),
        ("new nested", "ob.a", "It has the columns"),
    ],
)
def test_a_leaf_that_does_not_exist(kind, name, message, tmp_path):
    with pytest.raises(rlrecord.ConfigError, match=message):
        recorded(walk(kind), tmp_path, ["obs.a", name])
    assert not list(tmp_path.rglob("*.*"))


@pytest.mark.parametrize("stack", ["old", "new"])
@pytest.mark.slow
def test_keys_of_infos(stack, tmp_path):
    with pytest.warns(rlrecord.RLRecordWarning, match="names new_infos.typo, which no info"):
        data = recorded(tiny(stack, Walk), tmp_path, ["new_infos.outcome.score", "new_infos.typo"])
    steps = data.to_numpy()
    ends = zip(steps["t"], steps["terminateds"] | steps["truncateds"], strict=True)
    assert list(steps["new_infos"]) == [{"outcome": {"score": t + 1}} if is_end else {} for t, is_end in ends]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (["obs", "new_obs.a"], "one space describes both"),
        (["obs.b", "new_obs.a"], "one space describes both"),
        (["env_obs.a"], "Name obs.a"),
        (["actions.a", "action_logp"], "describes whole actions"),
    ],
)
def test_names_that_contradict_each_other_are_refused_at_once(columns, message, tmp_path):
    with pytest.raises(rlrecord.ConfigError, match=message):
        rlrecord.output_to(tmp_path, columns=columns)


def test_the_envs_copies_and_spaces_follow():
    box = spaces.Box(0, 9, (1,))
    pair = space_to_json(spaces.Dict({"a": box, "b": box}))
    own = {"a": np.ones((2, 1)), "b": np.ones((2, 1))}
    columns = {"obs": own | {"made": np.zeros(2)}, "env_obs": own, "actions": np.float32([[1, 2], [3, 4]])}
    part = Part(columns | {"actions_for_env": own})
    described = dict.fromkeys(("observation_space", "env_observation_space", "action_space"), pair)
    described["transforms"] = {"observation_filter": "Mine", "flattened_actions": True}

    choice = ColumnChoice(["obs.a", "actions.b"], part, described, "old")
    chosen = choice(part).columns
    assert {key: list(value) for key, value in chosen.items()} == {
        **{"obs": ["a"], "env_obs": ["a"], "actions": ["b"], "actions_for_env": ["b"]}
    }
    assert chosen["actions"]["b"].tolist() == [[2], [4]]
    assert [list(space_from_json(choice.described[name])) for name in list(described)[:3]] == [["a"], ["a"], ["b"]]
    assert choice.described["transforms"] == {"observation_filter": "Mine", "flattened_actions": False}

    choice = ColumnChoice(["obs.made"], part, described, "old")
    assert list(choice(part).columns["env_obs"]) == ["a", "b"]
    assert choice.described["env_observation_space"] == pair
