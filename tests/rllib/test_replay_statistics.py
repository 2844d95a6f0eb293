"""A filter's statistics are the dataset's, and the same in every runner, learner and checkpoint. Masks are obeyed."""

import os
import tempfile
from pathlib import Path

import numpy as np
import pytest
import ray
import torch
from gymnasium import spaces
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.connectors.env_to_module import FlattenObservations, MeanStdFilter
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.examples.envs.classes.action_mask_env import ActionMaskEnv
from ray.rllib.examples.rl_modules.classes.action_masking_rlm import ActionMaskingTorchRLModule

import rlrecord
from tests.release.test_checkpoints import CHECKPOINTED, names_in
from tests.support.algorithms import built
from tests.support.scripted import (
    STEPS,
    Duet,
    Script,
    evaluation_inputs,
    quick_connectors,  # noqa: F401
    record_script,
    scripted,
    spy_on,
    trained_rows,
)
from tests.support.students import agreement, next_batch, small
from tests.support.teacher import Lesson, teach

pytestmark = pytest.mark.usefixtures("ray_cluster")

#: What the env gives at each of the script's steps.
RAW = np.array([[100 + 3 * t, 7 * episode + 1, t**2 + 2] for episode, t in STEPS], float)


def normalised(observations, seen=RAW):
    return (observations - seen.mean(axis=0)) / seen.std(axis=0, ddof=1)


def filtered(env=Script, **evaluation):
    config = scripted(BCConfig(), env, lambda: MeanStdFilter(multi_agent=env is Duet))
    config.training(train_batch_size_per_learner=len(STEPS)).reporting(min_time_s_per_iteration=0)
    return config.evaluation(evaluation_interval=1, evaluation_duration=2, **evaluation)


@pytest.fixture(scope="module")
def path(tmp_path_factory, ray_cluster):
    return record_script(tmp_path_factory.mktemp("run"))


def in_order(by_step):
    return np.array([by_step[step]["obs"] for step in STEPS])


def evaluated(runner, module_id="default_policy"):
    return in_order(evaluation_inputs(runner)[module_id])


def assert_both_see(algorithm, expected):
    spy_on(learner := algorithm.learner_group._learner)
    algorithm.train()
    trained = dict(trained_rows(learner.trained["default_policy"]))
    np.testing.assert_allclose(
        np.array([row["obs"] for row in trained.values()]), [expected[STEPS.index(s)] for s in trained], atol=1e-4
    )
    np.testing.assert_allclose(evaluated(algorithm.eval_env_runner), expected, atol=1e-4)


def test_the_statistics_are_the_datasets_and_do_not_drift(path):
    with built(rlrecord.replay(filtered(), path)) as algorithm:
        for _ in range(2):
            assert_both_see(algorithm, normalised(RAW))


class FarLesson(Lesson):
    """Unfiltered, its observations saturate a small network."""

    observation_space = spaces.Box(0, 2000, (2,), np.float32)

    def draw(self):
        return self.np_random.uniform(990, 1010, 2).astype(np.float32)


def test_a_filter_helps_the_clone_in_evaluation(tmp_path):
    config = small(BCConfig(), iterations=60).environment(FarLesson)
    config.env_runners(env_to_module_connector=lambda *_: MeanStdFilter())
    config.evaluation(evaluation_interval=1, evaluation_duration=5, evaluation_config={"explore": False})
    config.offline_data(input_=rlrecord.input_from(teach(tmp_path, FarLesson, 30)))
    with built(config) as algorithm:
        assert algorithm.train()["evaluation"]["env_runners"]["episode_return_mean"] > 9


def test_a_checkpoint_keeps_its_statistics_though_the_dataset_grows(tmp_path):
    path, checkpoint = record_script(tmp_path / "run"), tmp_path / "checkpoint"
    with built(rlrecord.replay(filtered(), path)) as algorithm:
        algorithm.train()
        algorithm.save_to_path(checkpoint)
    assert {module for module, _ in names_in(checkpoint)} == {CHECKPOINTED}
    record_script(path)
    restored = Algorithm.from_checkpoint(str(checkpoint))
    try:
        assert_both_see(restored, normalised(RAW))
    finally:
        restored.stop()
    with built(rlrecord.replay(restored.config.copy(copy_frozen=False), path)) as algorithm:
        assert_both_see(algorithm, normalised(RAW, np.tile(RAW, (2, 1))))
        algorithm.restore_from_path(str(checkpoint))
        assert_both_see(algorithm, normalised(RAW))


def test_a_module_trained_without_an_env_is_evaluated_later_by_the_algorithms_config(path):
    config = small(BCConfig(), batch=len(STEPS)).env_runners(env_to_module_connector=lambda *_: MeanStdFilter())
    with built(rlrecord.replay(config, path)) as algorithm:
        batch = next_batch(algorithm)
        np.testing.assert_allclose(batch["obs"], normalised(RAW)[batch["actions"]], atol=1e-4)
        later = algorithm.config.copy(copy_frozen=False).environment(Script).env_runners(num_env_runners=0)
    np.testing.assert_allclose(evaluated(SingleAgentEnvRunner(config=later)), normalised(RAW), atol=1e-4)


@pytest.mark.slow
def test_an_agent_that_was_not_recorded_gets_its_modules_statistics(tmp_path):
    data = rlrecord.open(record_script(tmp_path, Duet)).filter(policy_id="ann")
    config = filtered(Duet).multi_agent(policies={"ann"}, policy_mapping_fn=lambda *_, **__: "ann")
    with built(rlrecord.replay(config, data)) as algorithm:
        (frozen, *_) = algorithm.eval_env_runner._env_to_module.connectors
        assert frozen.state["bob"]["running_stats"] == frozen.state["ann"]["running_stats"]
    config = rlrecord.replay(filtered(Duet).multi_agent(policies_to_train=["ann"]), data)
    with pytest.warns(rlrecord.RLRecordWarning, match="no steps of the policy 'bob'"), built(config):
        pass


def scratch_folders():
    return set(Path(tempfile.gettempdir()).glob("rlrecord-replay-*"))


def test_the_scratch_copy_is_written_once_and_removed(path, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with built(rlrecord.replay(filtered(), path)) as algorithm:
        for _ in range(3):
            algorithm.train()
        (folder,) = scratch_folders()
        assert len(rlrecord.open(folder)) == len(STEPS)
    assert not scratch_folders()
    flattening = filtered().env_runners(env_to_module_connector=lambda *_: FlattenObservations())
    with built(rlrecord.replay(flattening, path)) as algorithm:
        algorithm.train()
        assert not scratch_folders()


@pytest.mark.slow
def test_remote_and_restarted_runners_and_remote_learners_have_the_same_statistics(tmp_path):
    path, before = record_script(tmp_path, rounds=16), scratch_folders()
    expected = normalised(RAW, np.tile(RAW, (16, 1)))
    config = (
        filtered(evaluation_num_env_runners=1).learners(num_learners=2).offline_data(dataset_num_iters_per_learner=8)
    )
    with built(rlrecord.replay(config, path)) as algorithm:
        learners, (runner,) = (
            algorithm.learner_group._workers,
            algorithm.eval_env_runner_group._worker_manager.actors().values(),
        )
        ray.get([learner.apply.remote(spy_on) for learner in learners])
        algorithm.train()
        batches = ray.get([learner.apply.remote(lambda own: own.trained["default_policy"]) for learner in learners])
        rows = list(trained_rows([*batches[0], *batches[1]]))
        # An epoch, but that the shards are of whole trajectories and so differ by a few steps.
        assert all(14 <= sum(step == other for other, _ in rows) <= 18 for step in STEPS)
        for step, row in rows:
            np.testing.assert_allclose(row["obs"], expected[STEPS.index(step)], atol=1e-4)
        first = ray.get(runner.apply.remote(lambda _: os.getpid()))
        np.testing.assert_allclose(ray.get(runner.apply.remote(evaluated)), expected, atol=1e-4)
        ray.kill(runner, no_restart=False)
        while True:
            try:
                if ray.get(runner.apply.remote(lambda _: os.getpid())) != first:
                    break
            except ray.exceptions.RayActorError:
                continue
        np.testing.assert_allclose(ray.get(runner.apply.remote(evaluated)), expected, atol=1e-4)
        weights = algorithm.learner_group.get_weights()["default_policy"]
        for name, value in algorithm.get_module().get_state().items():
            np.testing.assert_array_equal(value, weights[name])
    assert scratch_folders() <= before


def test_get_module_gives_the_trained_module(tmp_path):
    with built(rlrecord.replay(small(BCConfig(), iterations=30), teach(tmp_path))) as algorithm:
        algorithm.train()
        assert agreement(algorithm.get_module(), Lesson) > 0.9
        assert algorithm.get_module("nobody") is None


class Jitter(ConnectorV2):
    def __call__(self, *, batch, episodes, **kwargs):
        for episode in episodes:
            obs = episode.get_observations()[:-1] + np.float32(np.random.rand())
            self.add_n_batch_items(batch, "obs", obs, len(episode), episode)
        return batch


def test_augmentation_by_a_learner_connector_is_allowed_with_a_warning(path):
    config = scripted(BCConfig()).training(learner_connector=lambda *_: Jitter(), train_batch_size_per_learner=12)
    with pytest.warns(rlrecord.RLRecordWarning, match="at random"), built(rlrecord.replay(config, path)) as algorithm:
        batch = next_batch(algorithm)
    assert (batch["obs"] > RAW[batch["actions"]]).all()


@pytest.mark.parametrize(
    "inbound", [None, lambda *_: [FlattenObservations(), MeanStdFilter()]], ids=["plain", "filter"]
)
def test_default_bc_obeys_the_masks_of_rllibs_example(tmp_path, inbound):
    """The env raises at an action that its mask forbids, which is about half of them."""
    env_config = {"action_space": spaces.Discrete(24), "observation_space": spaces.Box(-1.0, 1.0, (3,))}
    teacher = PPOConfig().environment(ActionMaskEnv, env_config=env_config).env_runners(num_env_runners=0)
    teacher.rl_module(rl_module_spec=RLModuleSpec(ActionMaskingTorchRLModule, model_config={"fcnet_hiddens": [4]}))
    with built(rlrecord.record(teacher, tmp_path / "teacher")) as algorithm:
        algorithm.env_runner.sample(num_timesteps=40)
    for explore in (False, True):
        config = small(BCConfig(), batch=8).environment(ActionMaskEnv, env_config=env_config)
        config.evaluation(evaluation_interval=1, evaluation_duration=60, evaluation_duration_unit="timesteps")
        config.evaluation(evaluation_config={"explore": explore}).env_runners(env_to_module_connector=inbound)
        folder = tmp_path / f"explore={explore}"
        with built(rlrecord.record(rlrecord.replay(config, tmp_path / "teacher"), folder)) as algorithm:
            algorithm.train()
        played = rlrecord.open(folder)
        masks, steps = played.env_observations()["action_mask"], played.to_numpy()
        assert len(played) >= 60
        assert masks[np.arange(len(played)), steps["actions"]].all()
        if explore:
            logp = torch.log_softmax(torch.tensor(steps["action_dist_inputs"]), 1).numpy()
            np.testing.assert_allclose(steps["action_logp"], logp[np.arange(len(played)), steps["actions"]], atol=1e-5)
            assert (np.exp(logp)[masks == 0] == 0).all()
