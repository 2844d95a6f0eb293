"""Each algorithm learns a scripted teacher's policy through `replay`, with a local learner."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.algorithms.cql import CQLConfig
from ray.rllib.algorithms.marwil import MARWILConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.env.multi_agent_env import MultiAgentEnv

import rlrecord
from tests.support.algorithms import built
from tests.support.students import agreement, module_of, next_batch, outputs, recurrent_bc, small, steering_error
from tests.support.teacher import (
    DictLesson,
    ImageLesson,
    Lesson,
    MemoryLesson,
    SteeringLesson,
    WideLesson,
    play,
    teach,
    write,
)

pytestmark = pytest.mark.usefixtures("ray_cluster")


class Classroom(MultiAgentEnv):
    def __init__(self, config=None):
        super().__init__()
        self.lessons = {"ann": Lesson(), "bob": WideLesson(), "cy": DictLesson()}
        self.agents = self.possible_agents = list(self.lessons)
        self.observation_spaces = {agent: env.observation_space for agent, env in self.lessons.items()}
        self.action_spaces = {agent: env.action_space for agent, env in self.lessons.items()}

    def reset(self, *, seed=None, options=None):
        return {agent: env.reset(seed=seed)[0] for agent, env in self.lessons.items()}, {}

    def step(self, actions):
        steps = {agent: env.step(actions[agent]) for agent, env in self.lessons.items()}
        obs, rewards, ended = ({agent: step[i] for agent, step in steps.items()} for i in range(3))
        return obs, rewards, ended | {"__all__": all(ended.values())}, {"__all__": False}, {}


class NestedModule(TorchRLModule):
    def setup(self):
        self.heads = torch.nn.Linear(2, 4)

    def _forward(self, batch, **kwargs):
        logits = self.heads(batch["obs"]["numbers"]).reshape(-1, 2, 2)
        return {"action_dist_inputs": logits[torch.arange(len(logits)), batch["obs"]["which"].long()]}


def flat_dict(obs):
    return np.concatenate([obs["numbers"], np.eye(2)[obs["which"]]], axis=1)


def evaluated(config):
    return config.evaluation(evaluation_interval=1, evaluation_duration=5, evaluation_config={"explore": False})


def evaluation_return(result):
    return result["evaluation"]["env_runners"]["episode_return_mean"]


def classroom(path, mistakes=0.0):
    teach(path, Lesson, 200, policy_id="narrow", agent_id="ann", mistakes=mistakes)
    teach(path, WideLesson, 90, policy_id="wide", agent_id="bob", mistakes=mistakes)
    return teach(path, DictLesson, 120, policy_id="nested", agent_id="cy", mistakes=mistakes)


def test_bc_needs_nothing_but_a_path(tmp_path):
    config = small(BCConfig())
    assert rlrecord.replay(config, teach(tmp_path)) is config
    assert (config.observation_space, config.action_space) == (Lesson.observation_space, Lesson.action_space)
    with built(config) as algorithm:
        for _ in range(30):
            result = algorithm.train()
        assert result["learners"]["default_policy"]["num_module_steps_trained_lifetime"] == 30 * 128
        assert agreement(module_of(algorithm), Lesson) > 0.9


def test_marwil_learns_the_rewarded_actions_from_random_play(tmp_path):
    """BC could do no better than chance here."""
    config = small(MARWILConfig(), iterations=150, batch=256)
    config.training(gamma=0.5, moving_average_sqd_adv_norm_start=1.0)
    with built(rlrecord.replay(config, teach(tmp_path, episodes=300, mistakes=1.0))) as algorithm:
        algorithm.train()
        assert agreement(module_of(algorithm), Lesson) > 0.85


@pytest.mark.parametrize("iterations", [1, 120])
@pytest.mark.slow
def test_cql_learns_to_steer(tmp_path, iterations):
    config = small(CQLConfig(), iterations=iterations, batch=64).training(num_actions=2, gamma=0.5)
    with built(rlrecord.replay(config, teach(tmp_path, SteeringLesson))) as algorithm:
        for _ in range(120 // iterations):
            algorithm.train()
        assert steering_error(module_of(algorithm)) < 0.5


@pytest.mark.slow
def test_iql_learns_to_steer_from_random_play(tmp_path):
    iql = pytest.importorskip("ray.rllib.algorithms.iql", reason="This version of Ray has no IQL.")
    config = small(iql.IQLConfig(), iterations=10).training(gamma=0.5, value_lr=0.01, beta=1.0, tau=1.0)
    with built(rlrecord.replay(config, teach(tmp_path, SteeringLesson, 200, mistakes=1.0))) as algorithm:
        for _ in range(25):
            algorithm.train()
        assert steering_error(module_of(algorithm)) < 0.7


@pytest.mark.parametrize("stored", ["env units", "normalised", "unstated"])
def test_a_cloned_policy_acts_in_the_envs_units(tmp_path, stored):
    steps = play(SteeringLesson, 100)
    if stored == "normalised":
        steps["actions"] = (steps["actions"] - 15) / 5
    lesson = None if stored == "unstated" else SteeringLesson
    write(tmp_path, steps, lesson, transforms={"normalized_actions": stored == "normalised"})
    config = evaluated(small(BCConfig(), iterations=100).environment(SteeringLesson))
    with built(rlrecord.replay(config, tmp_path)) as algorithm:
        assert evaluation_return(algorithm.train()) > 3  # Always steering to the middle gets -5.


@pytest.mark.parametrize("iterations", [1, 50])
def test_recurrent_bc_remembers_a_cue_from_an_earlier_fragment(tmp_path, iterations):
    config = recurrent_bc(iterations=iterations)
    with built(rlrecord.replay(config, teach(tmp_path, MemoryLesson, fragment=3))) as algorithm:
        batch = next_batch(algorithm)
        assert batch["obs"].shape == (25, 8, 2)
        assert batch["seq_lens"].tolist() == batch["loss_mask"].sum(axis=1).tolist() == [5] * 25
        for _ in range(50 // iterations):
            algorithm.train()
        assert agreement(module_of(algorithm), MemoryLesson) == 1


@pytest.mark.parametrize("connector", [None, lambda *_: []], ids=["plain", "with a learner connector"])
def test_dict_observations_are_flattened_for_training_and_evaluation_alike(tmp_path, connector):
    config = evaluated(small(BCConfig(), iterations=150).environment(DictLesson)).training(learner_connector=connector)
    with built(rlrecord.replay(config, teach(tmp_path, DictLesson))) as algorithm:
        assert evaluation_return(algorithm.train()) > 8.5
        assert agreement(module_of(algorithm), DictLesson, flat_dict) > 0.9


def test_a_module_of_the_users_gets_flattened_observations_nested_again(tmp_path):
    steps = play(DictLesson, 100)
    write(tmp_path, {"obs": flat_dict(steps["obs"]).astype(np.float32), "actions": steps["actions"]}, DictLesson)
    config = small(BCConfig(), iterations=150).rl_module(rl_module_spec=RLModuleSpec(NestedModule))
    with built(rlrecord.replay(config, tmp_path)) as algorithm:
        algorithm.train()
        assert agreement(module_of(algorithm), DictLesson) > 0.9


def test_bc_learns_from_images(tmp_path):
    config = small(BCConfig(), iterations=30, batch=32, conv_filters=[[4, 5, 5]])
    evaluated(config.environment(ImageLesson))
    with built(rlrecord.replay(config, teach(tmp_path, ImageLesson, 30))) as algorithm:
        assert evaluation_return(algorithm.train()) > 9
        assert agreement(module_of(algorithm), ImageLesson) > 0.95


@pytest.mark.parametrize(("make", "mistakes", "least"), [(BCConfig, 0.0, 0.9), (MARWILConfig, 0.8, 0.75)])
def test_the_datasets_policies_are_adopted_whatever_their_shapes_and_sizes(tmp_path, make, mistakes, least):
    config = small(make(), iterations=150).training(gamma=0.5, moving_average_sqd_adv_norm_start=1.0)
    with built(rlrecord.replay(config, classroom(tmp_path, mistakes))) as algorithm:
        algorithm.train()
        assert agreement(module_of(algorithm, "narrow"), Lesson) > least
        assert agreement(module_of(algorithm, "wide"), WideLesson) > least
        assert agreement(module_of(algorithm, "nested"), DictLesson, flat_dict) > least


@pytest.mark.parametrize("is_named", [True, False])
def test_cloned_policies_play_in_a_multi_agent_env(tmp_path, is_named):
    config = evaluated(small(BCConfig(), iterations=150).environment(Classroom))
    if is_named:
        policy_of = {"ann": "narrow", "bob": "wide", "cy": "nested"}
        config.multi_agent(policies=set(policy_of.values()), policy_mapping_fn=lambda agent, *_, **__: policy_of[agent])
    with built(rlrecord.replay(config, classroom(tmp_path))) as algorithm:
        assert evaluation_return(algorithm.train()) > 26


def test_a_policy_that_is_not_trained_needs_no_steps(tmp_path):
    write(tmp_path, play(Lesson, 100), policy_id="student")
    config = small(BCConfig()).multi_agent(
        policies={"student", "idle"}, policies_to_train=["student"], policy_mapping_fn=lambda agent, *_, **__: agent
    )
    config.environment(
        observation_space=spaces.Dict(student=Lesson.observation_space, idle=WideLesson.observation_space),
        action_space=spaces.Dict(student=Lesson.action_space, idle=WideLesson.action_space),
    )
    with built(rlrecord.replay(config, tmp_path)) as algorithm:
        before = outputs(module_of(algorithm, "idle"), np.ones((1, 3)))
        for _ in range(30):
            algorithm.train()
        assert agreement(module_of(algorithm, "student"), Lesson) > 0.9
        assert (outputs(module_of(algorithm, "idle"), np.ones((1, 3))) == before).all()
