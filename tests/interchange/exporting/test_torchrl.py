"""`to_tensordict` against what TorchRL itself makes of the same env, and in its samplers and losses."""

import copy
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import rlrecord
from rlrecord.recording.rows import rows_of
from tests.interchange.exporting.played import IMAGE, VECTOR, Noise, columns_of, recorded


class Logged(gym.Wrapper):
    """Keeps one episode as `play` does, whoever acts."""

    def reset(self, **options):
        observation, info = self.env.reset(seed=0)
        self.log = {name: [] for name in ("actions", "rewards", "terminations", "truncations")}
        self.log |= {"observations": [observation], "infos": [info]}
        return copy.deepcopy(observation), info  # TorchRL changes a Dict in place.

    def step(self, action):
        result = self.env.step(action)
        names = ("actions", "observations", "rewards", "terminations", "truncations", "infos")
        for name, value in zip(names, (action, *result), strict=True):
            self.log[name].append(copy.deepcopy(value))
        return result


@pytest.mark.parametrize("one_hot", [True, False])
@pytest.mark.parametrize(
    "make_env",
    [
        lambda: gym.make("CartPole-v1"),
        lambda: gym.make("Pendulum-v1", max_episode_steps=5),
        lambda: Noise(IMAGE, spaces.MultiDiscrete([2, 3])),
        lambda: Noise(spaces.Discrete(4), spaces.MultiBinary(2)),
        lambda: Noise(spaces.Tuple((VECTOR, VECTOR)), spaces.Dict(push=VECTOR, pull=VECTOR)),
        lambda: Noise(spaces.Dict(state=VECTOR, more=spaces.Dict(eye=IMAGE), say=spaces.Text(4))),
    ],
)
def test_it_equals_a_rollout_of_torchrls_own_wrapper(tmp_path, make_env, one_hot):
    envs = pytest.importorskip("torchrl.envs")
    torch.manual_seed(0)
    env = Logged(make_env())
    rollout = envs.GymWrapper(env, categorical_action_encoding=not one_hot).rollout(500)
    with rlrecord.Writer(tmp_path, observation_space=env.observation_space, action_space=env.action_space) as writer:
        writer.write(columns_of(env.log, 0))
    steps = rlrecord.open(tmp_path).to_tensordict(one_hot=one_hot).exclude("collector")
    assert steps.batch_size == rollout.batch_size and set(steps.keys(True)) == set(rollout.keys(True))
    for key in rollout.keys(True, True):
        torch.testing.assert_close(steps[key], rollout[key], rtol=0, atol=0)
    if "say" in rollout:
        assert (steps["say"], steps["next", "say"]) == (rollout["say"], rollout["next", "say"])


@pytest.mark.parametrize("keys", [{}, {"end_key": ("next", "done")}])
def test_slices_never_cross_an_episode_and_a_loss_takes_them(tmp_path, keys):
    pytest.importorskip("torchrl")
    from torchrl import data, modules, objectives

    def edit(columns):
        """Every other episode is unfinished, and each step says where it is from."""
        marked = columns | {"place": np.column_stack([columns["eps_id"], columns["t"]])}
        return rows_of(marked, slice(None, -2 if columns["eps_id"][0] % 2 else None))

    recorded(tmp_path, gym.make("CartPole-v1"), 6, edit=edit)
    with pytest.warns(rlrecord.RLRecordWarning, match="Marked 3 episodes that had not ended as truncated"):
        steps = rlrecord.open(tmp_path).to_tensordict()
    torch.manual_seed(0)
    sampler = data.SliceSampler(slice_len=5, **keys)
    buffer = data.TensorDictReplayBuffer(storage=data.LazyTensorStorage(len(steps)), sampler=sampler, batch_size=2000)
    buffer.extend(steps.exclude("collector") if keys else steps)
    batch = buffer.sample()
    places = batch["place"].reshape(-1, 5, 2)
    assert (places.diff(dim=1) == torch.tensor([0, 1])).all() and len(places[..., 0].unique()) == 6
    actor = modules.QValueActor(torch.nn.Linear(4, 2), in_keys=["observation"], spec=data.OneHot(2))
    loss = objectives.DQNLoss(actor, delay_value=False)
    loss.make_value_estimator(gamma=0.9)
    values = actor.module[0].module
    targets = (
        batch["next", "reward"][:, 0]
        + 0.9 * values(batch["next", "observation"]).amax(1) * ~batch["next", "terminated"][:, 0]
    )
    by_hand = ((values(batch["observation"]) * batch["action"]).sum(1) - targets).square().mean()
    torch.testing.assert_close(loss(batch)["loss"], by_hand)


def test_infos_columns_seeds_and_agents_are_kept(tmp_path):
    def info(t):
        return {"room": f"r{t}", "at": {"x": np.uint16(t)}} | ({"score": 0.5} if t == 3 else {})

    def edit(columns):
        t = columns["t"]
        return columns | {"done": t, "reset_seed": np.full(len(t), 9, np.uint64), "has_reset_seed": t >= 0}

    recorded(tmp_path, Noise(info=info), 1, edit=edit, agent_id="a", policy_id="p")
    recorded(tmp_path, Noise(), 1, agent_id="b", policy_id="q")
    with pytest.warns(rlrecord.RLRecordWarning) as caught:
        steps = rlrecord.open(tmp_path).to_tensordict()
    assert "'done to done_'" in str(caught[0].message) and caught[0].filename == __file__
    assert steps["agent_id"] == ["a"] * 3 + ["b"] * 3 and steps["info", "room"][:3] == ["r0", "r1", "r2"]
    assert steps["next", "info", "at", "x"].tolist() == [1, 2, 3, 0, 0, 0]
    assert steps["next", "present", "info", "score"].tolist() == [False, False, True, False, False, False]
    assert (steps["done_"].tolist(), steps["reset_seed"].tolist()) == ([0, 1, 2, 0, 0, 0], [9, 9, 9, 0, 0, 0])
    assert steps["present", "done_"].tolist() == [True] * 3 + [False] * 3 and not steps["done"].any()
    assert steps[[4, 1]]["agent_id"] == ["b", "a"]


def test_an_observation_keeps_a_key_that_the_infos_would_take(tmp_path):
    log = recorded(tmp_path, Noise(spaces.Dict(info=VECTOR), info=lambda t: {"t": t}), 1)
    with pytest.warns(rlrecord.RLRecordWarning, match="info to info_"):
        steps = rlrecord.open(tmp_path).to_tensordict()
    np.testing.assert_array_equal(steps["info"][0], log[0]["observations"][0]["info"])
    assert steps["info_", "t"].tolist() == [0, 1, 2]


def test_actions_without_a_space_cannot_be_one_hot(tmp_path):
    log = recorded(tmp_path, Noise(action_space=spaces.Discrete(5)), 1, stated=False)
    with pytest.warns(rlrecord.RLRecordWarning, match="not one-hot"):
        assert rlrecord.open(tmp_path).to_tensordict()["action"].tolist() == log[0]["actions"]


def test_a_missing_tensordict_is_named(tmp_path, monkeypatch):
    recorded(tmp_path)
    monkeypatch.setitem(sys.modules, "tensordict", None)
    with pytest.raises(rlrecord.ConfigError, match=r"rlrecord\[tensordict\]"):
        rlrecord.open(tmp_path).to_tensordict()
