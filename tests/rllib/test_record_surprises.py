"""`record` where an env ends its agents in unusual ways, or the user's code rearranges what was sampled."""

import numpy as np
import pytest
from gymnasium import spaces
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.env.multi_agent_env import MultiAgentEnv

import rlrecord
from tests.support.algorithms import built
from tests.support.logging_envs import ComeAndGo, Walk
from tests.support.recordings import assert_true_to_log, steps_of, tiny

pytestmark = pytest.mark.usefixtures("ray_cluster")

BOTH = ("ab", "", "")


class Script(MultiAgentEnv):
    """At each step, who observes, who is terminated and who is truncated; `*` is `__all__`."""

    def __init__(self, config):
        super().__init__()
        self.script = config["script"]
        self.agents = self.possible_agents = ["a", "b"]
        self.observation_spaces = dict.fromkeys("ab", spaces.Box(0, 99, (3,), np.float32))
        self.action_spaces = dict.fromkeys("ab", spaces.Discrete(2))
        self.observation_space = spaces.Dict(self.observation_spaces)
        self.action_space = spaces.Dict(self.action_spaces)

    def reset(self, *, seed=None, options=None):
        self.t = -1
        obs, *_, infos = self.step({})
        return obs, infos

    def step(self, actions):
        self.t += 1
        observers, *ended = self.script[self.t]
        flags = [{"__all__": "*" in own, **dict.fromkeys(own.strip("*"), True)} for own in ended]
        obs = {agent: np.full(3, self.t, np.float32) for agent in observers}
        return obs, dict.fromkeys(observers, 1.0), *flags, {"__common__": {"at": self.t}}


def sample(config, path, times=1):
    with built(rlrecord.record(config, path)) as algorithm:
        for _ in range(times):
            algorithm.env_runner.sample()
    return rlrecord.open(path)


@pytest.mark.parametrize(
    ("rest", "terminated", "new_obs", "at"),
    [
        ([("a", "", "b"), ("a", "", ""), ("a", "a*", "")], False, 1, 2),
        ([("a", "b", ""), ("a", "", ""), ("a", "", "a*")], True, 1, 2),
        ([("a", "b", ""), ("ab", "", ""), ("a", "", "a*")], True, 3, 3),
    ],
    ids=["truncated", "terminated", "observes later"],
)
@pytest.mark.parametrize("fragment", [1, 4])
def test_an_agent_that_leaves_the_old_stack_unobserved_keeps_its_own_ending(
    tmp_path, fragment, rest, terminated, new_obs, at
):
    data = sample(tiny("old", Script, steps=fragment, script=[BOTH, BOTH, *rest]), tmp_path, 4 // fragment)
    _, last = steps_of(data.filter(agent_id="b"))
    assert (last["terminateds"], last["truncateds"]) == (terminated, not terminated)
    assert (last["new_obs"][0], last["new_infos"]) == (new_obs, {"__common__": {"at": at}})


def test_an_episode_that_the_new_stack_ends_before_the_env_does(tmp_path):
    script = [("a", "", ""), ("a", "", ""), ("ab", "a", ""), ("b", "", ""), ("b", "", ""), ("b", "b*", "")]
    config = tiny("new", Script, steps=8, script=script)
    config.multi_agent(policies={"shared"}, policy_mapping_fn=lambda *_, **__: "shared")
    with pytest.warns(rlrecord.RLRecordWarning, match="had not said '__all__'"):
        steps = steps_of(sample(config, tmp_path))
    found = [(step["agent_id"], step["env_t"], step["obs"][0]) for step in steps]
    assert found == [("a", 0, 0), ("a", 1, 1), ("b", 3, 3), ("b", 4, 4)] * 2


@pytest.mark.parametrize("env", [Walk, ComeAndGo])
def test_a_shuffled_sample_is_stored_in_order_with_its_new_columns(tmp_path, env):
    class Shuffling(RLlibCallback):
        def on_sample_end(self, *, samples, **_):
            samples["default_policy"].shuffle()
            samples["default_policy"]["more"] = samples["default_policy"]["rewards"] + 1

    data = sample(tiny("old", env, tmp_path / "log", steps=7).callbacks(Shuffling), tmp_path / "run", 4)
    assert all(step["more"] == step["rewards"] + 1 for step in assert_true_to_log(data, tmp_path / "log", missing=3))


def test_renamed_episodes_keep_their_new_names(tmp_path):
    class Renaming(RLlibCallback):
        def on_sample_end(self, *, samples, **_):
            samples["default_policy"]["eps_id"][:] = 7

    assert set(sample(tiny("old", Walk).callbacks(Renaming), tmp_path).to_numpy()["eps_id"]) == {7}


@pytest.mark.parametrize("steps", [4, 20])
def test_a_sample_that_lost_rows_is_stored_as_it_was(tmp_path, steps):
    class Dropping(RLlibCallback):
        def on_sample_end(self, *, samples, **_):
            samples["default_policy"]["rewards"] *= 10
            samples.policy_batches["default_policy"] = samples["default_policy"][:3]

    with pytest.warns(rlrecord.RLRecordWarning, match="without any of the callback's changes"):
        data = sample(tiny("old", Walk, tmp_path / "log", steps=steps).callbacks(Dropping), tmp_path / "run")
    assert len(assert_true_to_log(data, tmp_path / "log", missing=1)) == steps


@pytest.mark.parametrize("rows", [[3, 2, 1, 0], [0, 1, 2], [0, 1, 2, 3, 3]], ids=["reordered", "dropped", "added"])
def test_postprocessing_that_rearranges_rows_is_refused(tmp_path, rows):
    class Rearranging(RLlibCallback):
        def on_postprocess_trajectory(self, *, postprocessed_batch, **_):
            postprocessed_batch.update({name: value[rows] for name, value in postprocessed_batch.items()})
            postprocessed_batch.count = len(rows)

    with pytest.raises(rlrecord.BatchError, match=r"postprocessing of 'default_policy'.*source='learner'"):
        sample(tiny("old", Walk, steps=4).callbacks(Rearranging), tmp_path)
