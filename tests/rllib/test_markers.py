"""`output_to` and `input_from` on configs that have no other setting for them, and `without_recording`."""

import shutil

import numpy as np
import pytest
from ray import tune
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.callbacks.callbacks import RLlibCallback

import rlrecord
from rlrecord import input_from, output_to
from tests.support.algorithms import built
from tests.support.logging_envs import ComeAndGo, Walk
from tests.support.recordings import assert_true_to_log, tiny
from tests.support.students import next_batch
from tests.support.teacher import Lesson, WideLesson, teach

pytestmark = pytest.mark.usefixtures("ray_cluster")
both_stacks = pytest.mark.parametrize("stack", ["old", "new"])


def student(stack, env=None):
    config = BCConfig().training(train_batch_size=8, train_batch_size_per_learner=8)
    return tiny(stack, env, config=config).reporting(min_sample_timesteps_per_iteration=0)


def evaluating(config, **overrides):
    return config.evaluation(evaluation_interval=1, evaluation_duration=1, evaluation_config=overrides)


def labels(path):
    frame = rlrecord.open(path).to_pandas(["phase", "iteration"])
    return set(zip(frame["phase"], frame["iteration"], strict=True))


def assert_learns_from(algorithm, path, policy_id="default_policy"):
    if algorithm.config.enable_env_runner_and_connector_v2:
        batch = next_batch(algorithm, policy_id)
    else:
        batch = algorithm.env_runner.sample().as_multi_agent()[policy_id]
    stored = rlrecord.open(path).filter(policy_id=policy_id).to_numpy("obs")["obs"]
    assert len(batch["obs"]) and set(map(tuple, np.asarray(batch["obs"]))) <= set(map(tuple, stored))


@both_stacks
@pytest.mark.parametrize("env", [Walk, ComeAndGo])
def test_output_to_records_and_goes_on_after_a_restore(stack, env, tmp_path):
    config = tiny(stack, env, tmp_path / "log").offline_data(output=output_to(tmp_path / "run"))
    if env is ComeAndGo:
        config.multi_agent(policies={"shared"}, policy_mapping_fn=lambda *_, **__: "shared")
    with built(config.callbacks(on_sample_end=lambda **_: None) if stack == "new" else config) as algorithm:
        algorithm.train()
        algorithm.save(str(tmp_path / "checkpoint"))
    restored = Algorithm.from_checkpoint(str(tmp_path / "checkpoint"))
    restored.train()
    restored.stop()
    assert len(assert_true_to_log(tmp_path / "run", tmp_path / "log", missing=8)) >= 40
    assert labels(tmp_path / "run") == {("train", 1), ("train", 2)}


@both_stacks
def test_both_in_one_config_train_from_one_folder_and_record_the_evaluation(stack, tmp_path):
    taught = teach(tmp_path / "taught", episodes=3)
    config = evaluating(student(stack, Lesson)).offline_data(
        input_=input_from(taught), output=output_to(tmp_path / "run")
    )
    with built(config) as algorithm:
        algorithm.train()
        algorithm.save(str(tmp_path / "checkpoint"))
    restored = Algorithm.from_checkpoint(str(tmp_path / "checkpoint"))
    restored.train()
    assert_learns_from(restored, taught)
    restored.stop()
    assert labels(tmp_path / "run") == {("eval", 1), ("eval", 2)}


@both_stacks
@pytest.mark.parametrize("how", ["markers", "record first", "replay first"])
def test_several_policies_in_any_order(stack, how, tmp_path):
    taught = tmp_path / "taught"
    for seed, name in enumerate("ab"):
        teach(taught, episodes=2, seed=seed, policy_id=name, agent_id=name)
    config = student(stack).multi_agent(policies={"a", "b"}, policy_mapping_fn=lambda agent, *_, **__: agent)
    if how == "markers":
        config.offline_data(input_=input_from(taught), output=output_to(tmp_path / "run"))
    elif how == "record first":
        rlrecord.replay(rlrecord.record(config, tmp_path / "run"), taught)
    else:
        rlrecord.record(rlrecord.replay(config, taught), tmp_path / "run")
    with built(config) as algorithm:
        algorithm.train()
        for name in "ab":
            assert_learns_from(algorithm, taught, name)
    assert list((tmp_path / "run").iterdir()) == []


@both_stacks
@pytest.mark.parametrize(("training", "evaluation"), [("a", "b"), (None, "b"), ("a", None)])
@pytest.mark.slow
def test_evaluation_has_an_output_of_its_own(stack, training, evaluation, tmp_path):
    outputs = [name and output_to(tmp_path / name) for name in (training, evaluation)]
    with built(evaluating(tiny(stack, Walk), output=outputs[1]).offline_data(output=outputs[0])) as algorithm:
        algorithm.train()
    found = {folder.name: labels(folder) for folder in tmp_path.iterdir()}
    assert found == {name: {(phase, 1)} for name, phase in ((training, "train"), (evaluation, "eval")) if name}


def test_evaluation_is_recorded_though_it_overrides_a_callback(tmp_path):
    calls = tmp_path / "calls"
    config = evaluating(tiny("new", Walk), callbacks_on_sample_end=lambda **_: calls.touch())
    with built(config.offline_data(output=output_to(tmp_path / "run"))) as algorithm:
        algorithm.train()
    assert labels(tmp_path / "run") == {("train", 1), ("eval", 1)}
    assert calls.exists()


def test_the_old_stacks_policies_keep_the_users_callbacks(tmp_path):
    class Counting(RLlibCallback):
        def on_learn_on_batch(self, *, train_batch, result, **_):
            result["rows"] = train_batch.count

    config = tiny("old", Walk).callbacks(Counting).offline_data(output=output_to(tmp_path), output_write_episodes=False)
    with built(config) as algorithm:
        assert algorithm.train()["info"]["learner"]["default_policy"]["custom_metrics"] == {"rows": 20}
    assert labels(tmp_path) == {("train", 1)}


def test_swapped_markers_are_named(tmp_path):
    for swapped in ({"output": input_from(tmp_path)}, {"input_": output_to(tmp_path)}):
        with pytest.raises(rlrecord.ConfigError, match="swapped"):
            PPOConfig().offline_data(**swapped).validate()


def test_markers_that_rllib_would_pass_over_are_reported(tmp_path):
    taught = teach(tmp_path / "taught", episodes=1)
    with pytest.warns(rlrecord.RLRecordWarning, match="this config has none"):
        PPOConfig().evaluation(evaluation_config={"output": output_to(tmp_path / "run")}).validate()
    with pytest.warns(rlrecord.RLRecordWarning, match="evaluation_config is not read"):
        evaluating(PPOConfig(), input=input_from(taught)).validate()
    with pytest.warns(rlrecord.RLRecordWarning, match="unit and columns"):
        BCConfig().offline_data(input_=input_from(taught, unit="step")).validate()
    with pytest.raises(rlrecord.ConfigError, match="only RLlib's old API stack mixes"):
        BCConfig().offline_data(input_={input_from(taught): 1.0}).validate()
    config = rlrecord.record(PPOConfig(), tmp_path / "run", source="learner")
    with pytest.raises(rlrecord.ConfigError, match="give each its own folder"):
        config.offline_data(output=output_to(tmp_path / "run")).validate()


@both_stacks
def test_the_users_config_is_unchanged_and_can_be_built_for_another_env(stack, tmp_path):
    config = evaluating(student(stack), output=output_to(tmp_path / "run"))
    for lesson in (Lesson, WideLesson):
        taught = teach(tmp_path / lesson.__name__, lesson, episodes=2)
        config.environment(lesson).offline_data(input_=input_from(taught))
        before = repr(vars(config))
        algorithm = config.build_algo(use_copy=False)
        assert_learns_from(algorithm, taught)
        algorithm.stop()
        assert repr(vars(config)) == before


@both_stacks
def test_validating_again_changes_nothing(stack, tmp_path):
    config = evaluating(student(stack, Lesson), output=output_to(tmp_path / "evaluation"))
    config.offline_data(input_=input_from(teach(tmp_path / "taught", episodes=1)), output=output_to(tmp_path / "run"))
    config.validate()
    before = repr(vars(config))
    config.validate()
    assert repr(vars(config)) == before


@both_stacks
@pytest.mark.parametrize("output", [None, "some/folder", lambda ioctx: None], ids=["none", "path", "function"])
def test_a_config_without_markers_is_validated_as_by_rllib_alone(stack, output, tmp_path):
    output_to(tmp_path)
    config = evaluating(tiny(stack, Walk)).offline_data(output=output, output_write_episodes=False)
    AlgorithmConfig.validate.__wrapped__(config)
    before = dict(vars(config))
    AlgorithmConfig.validate(config)
    assert vars(config).keys() == before.keys()
    assert [name for name, value in vars(config).items() if value is not before[name]] == []
    assert not hasattr(AlgorithmConfig.validate.__wrapped__, "__wrapped__")


@both_stacks
@pytest.mark.parametrize("runners", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_restoring_without_recording_needs_no_folder(stack, runners, tmp_path):
    folders = tmp_path / "runs"
    config = evaluating(tiny(stack, Walk, runners=runners), output=output_to(folders / "evaluation"))
    if stack == "new":
        rlrecord.record(config, folders / "batches", source="learner")
    with built(config.offline_data(output=output_to(folders / "steps"))) as algorithm:
        algorithm.train()
        algorithm.save(str(tmp_path / "checkpoint"))
    shutil.rmtree(folders)
    folders.touch()  # Nothing can be written under a file.
    with rlrecord.without_recording():
        restored = Algorithm.from_checkpoint(str(tmp_path / "checkpoint"))
    assert restored.train()["training_iteration"] == 2
    restored.stop()
    folders.unlink()
    with built(config) as algorithm:
        algorithm.train()
    assert labels(folders / "steps") == {("train", 1)}


@pytest.mark.slow
@both_stacks
def test_under_tune(stack, tmp_path):
    taught = teach(tmp_path / "taught", episodes=3)
    config = evaluating(student(stack, Lesson)).offline_data(
        input_=input_from(taught), output=output_to(tmp_path / "run")
    )
    run_config = tune.RunConfig(stop={"training_iteration": 2}, storage_path=str(tmp_path / "tune"), verbose=0)
    (result,) = tune.Tuner("BC", param_space=config.to_dict(), run_config=run_config).fit()
    assert result.error is None
    assert labels(tmp_path / "run") == {("eval", 1), ("eval", 2)}
