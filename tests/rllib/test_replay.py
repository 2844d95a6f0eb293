"""What `replay` accepts, and recordings that cross from one API stack to the other."""

import pickle

import numpy as np
import pytest
import torch
from ray import tune
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.algorithms.marwil import MARWILConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.connectors.env_to_module import FlattenObservations

import rlrecord
from rlrecord.replaying.source import ReplaySource
from tests.support.algorithms import built
from tests.support.logging_envs import ComeAndGo, key_of, read_log
from tests.support.recordings import tiny
from tests.support.s3 import SECRET, s3, s3_server  # noqa: F401
from tests.support.students import agreement, module_of, next_batch, small
from tests.support.teacher import DictLesson, Lesson, SteeringLesson, play, teach, write
from tools.local_ray import REPOSITORY

pytestmark = pytest.mark.usefixtures("ray_cluster")

JSON = REPOSITORY.parent / "shared" / "rllib-json"


def assert_learns(config):
    with built(config) as algorithm:
        algorithm.train()
        assert agreement(module_of(algorithm), Lesson) > 0.9


def bc():
    return small(BCConfig(), iterations=30)


@pytest.mark.parametrize(
    "given", [str, lambda path: [str(path)], rlrecord.input_from], ids=["text", "list", "function"]
)
def test_without_a_path_it_takes_over_the_configs_input(tmp_path, given):
    assert_learns(rlrecord.replay(bc().offline_data(input_=given(teach(tmp_path)))))


def test_a_second_call_keeps_the_dataset_and_its_filter(tmp_path):
    teach(tmp_path, phase="eval")
    teach(tmp_path, episodes=1)
    config = rlrecord.replay(small(BCConfig()), rlrecord.open(tmp_path).filter(phase="train"))
    with built(rlrecord.replay(config, seed=3)) as algorithm:
        assert len(np.unique(next_batch(algorithm)["obs"], axis=0)) == 10


def test_a_single_agent_config_takes_the_only_policy_by_any_name(tmp_path):
    assert_learns(rlrecord.replay(bc(), teach(tmp_path, policy_id="shared")))


def test_bare_observations_and_actions_are_enough_for_bc(tmp_path):
    steps = play(Lesson, 100)
    write(tmp_path, {"obs": steps["obs"].astype(np.float64), "actions": steps["actions"].astype(np.float32)[:, None]})
    assert_learns(rlrecord.replay(bc().environment(Lesson), tmp_path))


def test_steps_that_are_still_in_a_journal(tmp_path):
    with rlrecord.Writer(tmp_path) as writer:
        writer.write(play(Lesson, 100))
        assert_learns(rlrecord.replay(bc().environment(Lesson), tmp_path))


def test_a_url_with_credentials_that_nothing_shows(s3):  # noqa: F811
    url = teach(f"{s3.url}/run", storage_options=s3.storage_options)
    config = rlrecord.replay(bc(), url, storage_options=s3.storage_options)
    assert url in repr(config.to_dict())
    assert SECRET not in repr(config.to_dict())
    assert_learns(config)


@pytest.mark.slow
def test_a_url_on_a_remote_learner(s3):  # noqa: F811
    url = teach(f"{s3.url}/run", storage_options=s3.storage_options)
    config = bc().learners(num_learners=1)
    with built(rlrecord.replay(config, url, storage_options=s3.storage_options)) as algorithm:
        assert algorithm.train()["learners"]["default_policy"]["policy_loss"] < 0.3


@pytest.mark.parametrize("is_evaluated", [False, True])
def test_a_relative_path_survives_a_checkpoint_and_another_working_folder(tmp_path, monkeypatch, is_evaluated):
    monkeypatch.chdir(tmp_path)
    config = small(BCConfig(), iterations=120).environment(DictLesson)
    if is_evaluated:
        config.evaluation(evaluation_interval=5, evaluation_duration=5, evaluation_config={"explore": False})
    with built(rlrecord.replay(config, teach("run", DictLesson))) as algorithm:
        algorithm.train()
        weights = algorithm.learner_group.get_weights()
        algorithm.save_to_path(tmp_path / "checkpoint")
    monkeypatch.chdir(tmp_path / "checkpoint")
    restored = Algorithm.from_checkpoint(str(tmp_path / "checkpoint"))
    try:
        np.testing.assert_equal(restored.learner_group.get_weights(), weights)
        if is_evaluated:
            assert restored.evaluate()["env_runners"]["episode_return_mean"] > 8
        result = restored.train()
        assert result["training_iteration"] == 2
        assert result["learners"]["default_policy"]["policy_loss"] < 0.3
    finally:
        restored.stop()


@pytest.mark.slow
def test_under_tune(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = rlrecord.replay(bc().environment(DictLesson), rlrecord.open(teach("run", DictLesson)))
    run = tune.RunConfig(stop={"training_iteration": 4}, storage_path=str(tmp_path / "results"), verbose=0)
    (result,) = tune.Tuner("BC", param_space=config, run_config=run).fit()
    assert result.metrics["learners"]["default_policy"]["policy_loss"] < 0.4


def test_a_source_can_be_pickled(tmp_path):
    data = rlrecord.open(teach(teach(tmp_path, episodes=1), episodes=2, phase="eval")).filter(phase="eval")
    assert pickle.loads(pickle.dumps(ReplaySource.of(data))).portions()[0].scan.rows == 20


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (({"env": "CartPole-v1"}, "."), {}, "Expected an AlgorithmConfig.*found dict"),
        ((BCConfig(),), {}, "found input_='sampler'"),
        ((BCConfig(), 7), {}, "Expected a path.*found 7"),
        ((BCConfig(), []), {}, "list of paths is empty"),
        ((BCConfig(), "."), {"seed": -1}, "seed is -1"),
        ((BCConfig(), "."), {"memory_budget": "1GB"}, "memory_budget is '1GB'"),
        ((PPOConfig(), "."), {}, "Expected an offline algorithm.*found PPOConfig"),
    ],
)
def test_bad_arguments(arguments, options, message):
    with pytest.raises(rlrecord.ConfigError, match=message):
        rlrecord.replay(*arguments, **options)


def test_a_missing_dataset(tmp_path):
    with pytest.raises(rlrecord.DatasetNotFoundError, match="does not exist"):
        rlrecord.replay(BCConfig(), tmp_path / "nothing")


class DictSteering(SteeringLesson):
    """Keeps the actions that it is given."""

    observation_space = DictLesson.observation_space
    draw = DictLesson.draw
    given = {}  # noqa: RUF012

    def pay(self, action):
        self.given[self.obs["numbers"].tobytes()] = (int(self.obs["which"]), float(action[0]))
        return 1.0


def record_ppo(stack, env, path, steps, iterations=1):
    config = tiny(stack, env, steps=steps).debugging(seed=0)
    if stack == "new" and env is DictSteering:
        config.env_runners(env_to_module_connector=lambda *_: FlattenObservations())
    with built(rlrecord.record(config, path)) as algorithm:
        for _ in range(iterations):
            algorithm.train()
    return path


@pytest.mark.parametrize("stack", ["old", "new"])
@pytest.mark.parametrize("normalize", [True, False])
def test_a_learner_gets_what_the_env_saw_whichever_stack_recorded_it(tmp_path, stack, normalize):
    record_ppo(stack, DictSteering, tmp_path, steps=15, iterations=2)
    config = small(MARWILConfig(), batch=30).training(gamma=1.0).environment(normalize_actions=normalize)
    with built(rlrecord.replay(config, tmp_path)) as algorithm:
        batch = next_batch(algorithm)
    which, actions = np.array([DictSteering.given[obs[:2].tobytes()] for obs in batch["obs"]]).T
    np.testing.assert_array_equal(batch["obs"][:, 2:], np.eye(2)[which.astype(int)])
    found = 15 + 5 * batch["actions"].clip(-1, 1) if normalize else batch["actions"]
    np.testing.assert_allclose(found[:, 0], actions, rtol=1e-5)
    assert sorted(batch["value_targets"]) == sorted([*range(1, 11)] * 3)


@pytest.mark.parametrize("stack", ["old", "new"])
def test_a_live_multi_agent_recording_gives_each_agent_its_own_returns(tmp_path, stack):
    config = tiny(stack, ComeAndGo, tmp_path / "log", steps=20)
    config.multi_agent(policies={"shared"}, policy_mapping_fn=lambda *_, **__: "shared")
    with built(rlrecord.record(config, tmp_path / "run")) as algorithm:
        for _ in range(3):
            algorithm.train()
    data = rlrecord.open(tmp_path / "run")
    config = small(MARWILConfig(), batch=len(data)).training(gamma=1.0)
    with built(rlrecord.replay(config, data)) as algorithm:
        batch = next_batch(algorithm)
    logged = read_log(tmp_path / "log")
    ended = {key[::2] for key, step in logged.items() if step["terminateds"]} & {
        key_of(obs)[::2] for obs in data.to_numpy()["obs"][data.to_numpy()["terminateds"]]
    }
    targets = {key_of(obs): target for obs, target in zip(batch["obs"], batch["value_targets"], strict=True)}
    assert ended
    for key in (key for key in logged if key[::2] in ended):
        later = [step["rewards"] for other, step in logged.items() if other[::2] == key[::2] and other[1] >= key[1]]
        assert targets[key] == pytest.approx(sum(later))


def test_a_replaying_algorithms_evaluation_can_be_recorded(tmp_path):
    config = bc().environment(Lesson).evaluation(evaluation_interval=1, evaluation_duration=3)
    with built(rlrecord.record(rlrecord.replay(config, teach(tmp_path / "in")), tmp_path / "out")) as algorithm:
        algorithm.train()
    assert len(rlrecord.open(tmp_path / "out").filter(phase="eval", iteration=1)) == 30


@pytest.mark.skipif(not JSON.is_dir(), reason="The sample of RLlib's JSON is not here.")
@pytest.mark.parametrize(
    ("name", "make", "env"),
    [("cartpole_small.json", MARWILConfig, "CartPole-v1"), ("pendulum_one_step_lines.json", BCConfig, "Pendulum-v1")],
)
def test_converted_json_trains(tmp_path, name, make, env):
    rlrecord.convert(JSON / name, tmp_path / "run")
    config = small(make(), iterations=10).environment(env).offline_data(input_config={"normalized_actions": False})
    with built(rlrecord.replay(config, tmp_path / "run")) as algorithm:
        losses = [algorithm.train()["learners"]["default_policy"]["total_loss"] for _ in range(5)]
    assert losses[-1] < losses[0]


def test_marwil_improves_on_recordings_of_both_stacks_together(tmp_path):
    paths = [record_ppo(stack, Lesson, tmp_path / stack, steps=500) for stack in ("old", "new")]
    config = small(MARWILConfig(), iterations=100, batch=256).training(gamma=0.1, moving_average_sqd_adv_norm_start=1.0)
    with built(rlrecord.replay(config, paths)) as algorithm:
        algorithm.train()
        assert agreement(module_of(algorithm), Lesson) > 0.8


def test_the_old_stack_learns_from_a_recording_of_the_new(tmp_path):
    config = tiny("old", None, config=MARWILConfig(), steps=0, model={"fcnet_hiddens": [32]}).debugging(seed=0)
    config.training(gamma=0.1, lr=0.01, train_batch_size=256, moving_average_sqd_adv_norm_start=1.0)
    with built(rlrecord.replay(config, record_ppo("new", Lesson, tmp_path, steps=1000))) as algorithm:
        for _ in range(60):
            algorithm.train()
        steps = play(Lesson, 40, seed=99)
        actions = algorithm.get_policy().compute_actions(steps["obs"], explore=False)[0]
    assert np.mean(actions == steps["taught"]) > 0.8


@pytest.mark.parametrize("stack", ["new", "old"])
@pytest.mark.slow
def test_rllibs_own_input_trains_bc_on_a_recording(tmp_path, stack):
    """The recorded policy is made a teacher: each action's logit is its observation, a hundred times over."""
    config = tiny(stack, Lesson, steps=600, model={"fcnet_hiddens": [2], "fcnet_activation": "linear"})
    with built(rlrecord.record(config, tmp_path)) as algorithm:
        actor = algorithm.get_module() if stack == "new" else algorithm.get_policy().model
        for weights in actor.parameters():
            weights.data = 10 * torch.eye(2) if weights.shape == (2, 2) else torch.zeros_like(weights)
        algorithm.train()
    config = small(BCConfig(), iterations=1).offline_data(
        input_=str(tmp_path), map_batches_kwargs={"concurrency": 1}, input_read_method_kwargs={"override_num_blocks": 1}
    )
    config.environment(observation_space=Lesson.observation_space, action_space=Lesson.action_space)
    with built(config) as algorithm:
        for _ in range(20):
            algorithm.train()
        assert agreement(module_of(algorithm), Lesson) > 0.9
