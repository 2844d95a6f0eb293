"""Each built algorithm is a run: its id, its settings, its labels outside of `train`, and its early seals."""

import json
import time

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pytest
from ray import tune
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig

import rlrecord
from rlrecord.rllib.recording.settings import plain_settings
from tests.support.algorithms import built
from tests.support.footers import footer_of, validate_footers
from tests.support.logging_envs import Walk
from tests.support.recordings import tiny
from tests.support.s3 import s3, s3_server  # noqa: F401

pytestmark = pytest.mark.usefixtures("ray_cluster")
both_stacks = pytest.mark.parametrize("stack", ["old", "new"])


def second_run():
    return pytest.warns(rlrecord.RLRecordWarning, match="holds a recording already")


def stated(folder):
    """What each file says of its run, in the order in which they were written."""
    return [footer_of(file)["run"] for file in sorted(folder.rglob("*.parquet"))]


def iterations_by_run(folder):
    data = rlrecord.open(folder)
    return [data.filter(run=run).iterations for run in data.runs["run"]]


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def sealed_steps(folder):
    return len(pd.read_parquet(folder)) if any(folder.rglob("*.parquet")) else 0


@both_stacks
def test_two_builds_are_two_runs_and_each_kind_of_restore_continues_one(stack, tmp_path):
    run, checkpoint = tmp_path / "run", str(tmp_path / "checkpoint")
    config = rlrecord.record(tiny(stack, Walk).debugging(seed=7).training(lr=0.125), run)
    before = time.time()
    with built(config) as algorithm:
        algorithm.train()
        algorithm.save(checkpoint)
    algorithm = Algorithm.from_checkpoint(checkpoint)
    algorithm.train()
    algorithm.save(checkpoint)
    algorithm.stop()
    with built(config) as algorithm:
        algorithm.restore(checkpoint)
        algorithm.train()
    (first,) = {(facts["id"], facts["started"], facts["seed"], facts["config"]["lr"]) for facts in stated(run)}
    assert first[0].startswith("ppo-") and before < first[1] / 1e6 < time.time() and first[2:] == (7, 0.125)

    with built(config) as algorithm:
        with second_run():
            algorithm.train()
        algorithm.train()
        algorithm.restore(checkpoint)  # The writer goes on, but for the first run.
        algorithm.train()
    assert iterations_by_run(run) == [[1, 2], [1, 2, 3]]
    assert rlrecord.open(run).runs["steps"].tolist() == [40, 80]
    validate_footers(run)


def test_restoring_only_weights_or_under_another_name_begins_a_run(tmp_path):
    run, checkpoint = tmp_path / "run", str(tmp_path / "checkpoint")
    with built(rlrecord.record(tiny("new", Walk), run, run="teacher")) as algorithm:
        algorithm.train()
        algorithm.save_to_path(checkpoint)
        weights = algorithm.get_state(components="learner_group")
    with built(rlrecord.record(tiny("new", Walk), run)) as algorithm, second_run():
        algorithm.restore_from_path(f"{checkpoint}/learner_group", component="learner_group")
        algorithm.set_state(weights)
        algorithm.train()
    with built(rlrecord.record(tiny("new", Walk), run, run="tuned")) as algorithm, second_run():
        algorithm.restore_from_path(checkpoint)
        algorithm.train()
    with built(rlrecord.record(tiny("new", Walk), run)) as algorithm:
        algorithm.restore_from_path(checkpoint)
        algorithm.train()
    unnamed, *named = rlrecord.open(run).runs["run"]
    assert unnamed.startswith("ppo-") and named == ["tuned", "teacher"]
    assert iterations_by_run(run) == [[2], [2], [1, 2]]


def test_runners_and_learners_share_the_run_and_its_name(tmp_path):
    config = rlrecord.record(tiny("new", Walk), tmp_path / "steps")
    with built(rlrecord.record(config, tmp_path / "batches", source="learner", run="both")) as algorithm:
        algorithm.env_runner.sample(num_timesteps=1)
        algorithm.train()
        assert sealed_steps(tmp_path / "batches") >= 20
    (steps,), (batches,) = stated(tmp_path / "steps"), stated(tmp_path / "batches")
    assert all(steps[key] == batches[key] for key in ("id", "started", "seed", "config"))
    assert steps["id"] == "both"
    with pytest.raises(rlrecord.ConfigError, match="is named 'both' and 'other'"):
        rlrecord.record(config, tmp_path / "steps", run="other").build_algo()


def test_a_second_run_is_noticed_though_both_were_built_first(tmp_path):
    config = rlrecord.record(tiny("new", Walk), tmp_path)
    with built(config) as first, built(config) as second:
        first.train()
        with second_run():
            second.train()
        first.train()
    assert iterations_by_run(tmp_path) == [[1], [1, 2]]


@pytest.mark.slow
def test_a_second_run_is_noticed_on_a_url(s3):  # noqa: F811
    config = rlrecord.record(tiny("new", Walk), f"{s3.url}/run", storage_options=s3.storage_options)
    with built(config) as algorithm:
        algorithm.train()
    with built(config) as algorithm, second_run():
        algorithm.train()


@both_stacks
def test_a_restore_into_other_settings_is_said_so(stack, tmp_path):
    config, checkpoint = rlrecord.record(tiny(stack, Walk), tmp_path / "run"), str(tmp_path / "checkpoint")
    with built(config.training(gamma=0.9)) as algorithm:
        algorithm.train()
        algorithm.save(checkpoint)
    with built(config.training(gamma=0.5)) as algorithm:
        with rlrecord.without_recording(), pytest.raises(rlrecord.ConfigError, match="built to record"):
            algorithm.restore(checkpoint)
        with pytest.warns(rlrecord.RLRecordWarning, match=r"other values of gamma\. To make it a run of its own"):
            algorithm.restore(checkpoint)
        algorithm.train()
    with pytest.warns(rlrecord.RLRecordWarning, match=r"other values of gamma\. Its row"):
        assert rlrecord.open(tmp_path / "run").runs["config.gamma"].tolist() == [0.5]


@both_stacks
def test_the_first_steps_are_sealed_in_whichever_iteration_they_come(stack, tmp_path):
    config = tiny(stack, Walk).evaluation(evaluation_interval=2, evaluation_duration=1)
    with built(rlrecord.record(config, tmp_path, phases="eval")) as algorithm:
        algorithm.train()
        algorithm.train()
        assert len(pd.read_parquet(tmp_path)) == len(rlrecord.open(tmp_path)) > 0


def test_counts_are_no_secrets():
    counts = {"num_keys": 2, "passengers": 3, "max_tokens": 4, "max-steps": 5}
    config = PPOConfig().environment(env_config=counts | {"passcode": 6, "max_token": "SECRET"})
    assert plain_settings(config)["env_config"] == counts


def trials(trainable, param_space, folder, **run_options):
    run_config = tune.RunConfig(storage_path=str(folder), verbose=0, **run_options)
    tune_config = tune.TuneConfig(max_concurrent_trials=1)
    results = tune.Tuner(trainable, param_space=param_space, run_config=run_config, tune_config=tune_config).fit()
    assert not results.errors


@pytest.mark.slow
def test_a_trial_is_a_run_which_tunes_restore_continues(tmp_path):
    failed = tmp_path / "failed"

    def fail_once(*, algorithm, **_):
        if algorithm.iteration == 2 and not failed.exists():
            failed.touch()
            raise RuntimeError("The trial fails, and is restored.")

    config = tiny("new", Walk).training(lr=tune.grid_search([0.5, 0.25])).callbacks(on_train_result=fail_once)
    config.offline_data(output=rlrecord.output_to(tmp_path / "run", run="sweep"))
    options = {"checkpoint_config": tune.CheckpointConfig(checkpoint_frequency=1), "stop": {"training_iteration": 3}}
    trials("PPO", config, tmp_path / "tune", failure_config=tune.FailureConfig(max_failures=1), **options)
    runs = rlrecord.open(tmp_path / "run").runs
    assert failed.exists() and iterations_by_run(tmp_path / "run") == [[1, 2, 3]] * 2
    assert sorted(runs["config.lr"]) == [0.25, 0.5] and runs["trial"].nunique() == 2
    assert runs["run"].str.startswith("sweep-").all()


@pytest.mark.slow
def test_trials_that_start_from_one_checkpoint_are_runs_of_their_own(tmp_path):
    config, checkpoint = rlrecord.record(tiny("new", Walk), tmp_path / "run"), str(tmp_path / "checkpoint")
    with built(config) as algorithm:
        algorithm.train()
        algorithm.save(checkpoint)

    def clone(_):
        import warnings

        warnings.simplefilter("error", rlrecord.RLRecordWarning)
        algorithm = Algorithm.from_checkpoint(checkpoint)
        algorithm.train()
        algorithm.stop()

    trials(clone, {"number": tune.grid_search([0, 1])}, tmp_path / "tune")
    assert iterations_by_run(tmp_path / "run") == [[1], [2], [2]]


@both_stacks
@pytest.mark.parametrize("runners", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_steps_sampled_by_hand_belong_to_no_iteration(stack, runners, tmp_path):
    def sample(group):
        group.foreach_env_runner(
            lambda runner: runner.sample() and None, local_env_runner=not group.num_remote_workers()
        )

    config = tiny(stack, Walk, runners=runners).evaluation(evaluation_interval=9, evaluation_duration=1)
    with built(rlrecord.record(config, tmp_path / "run")) as algorithm:
        algorithm.train()
        sample(algorithm.env_runner_group)
        algorithm.train()
        algorithm.save(str(tmp_path / "checkpoint"))
    algorithm = Algorithm.from_checkpoint(str(tmp_path / "checkpoint"))
    sample(algorithm.env_runner_group)
    sample(algorithm.eval_env_runner_group)
    algorithm.evaluate()
    algorithm.stop()
    data = rlrecord.open(tmp_path / "run")
    iterations = data.filter(phase="train").to_pandas()["iteration"]
    assert iterations.fillna(-1).value_counts().to_dict() == {-1: 40, 1: 20, 2: 20}
    assert set(data.filter(phase="eval").to_pandas()["iteration"]) == {2}
    assert len(data.runs) == 1


def test_no_planted_secret_reaches_a_file(tmp_path):
    url = "s3://SECRET:SECRET@bucket/SECRET?signature=SECRET#SECRET"
    planted = {
        "api_key": "SECRET",
        "harmless": "SECRET",
        "pin": 987654321,
        "inner": {"deeper": [{"url": url, "size": 3}], "password": 987654321, url: 1, "type": url},
        "arguments": ["--login", "SECRET"],
        "raw": b"SECRET",
        "array": np.array(["SECRET"]),
        "tokens": {"SECRET": True},
    }
    config = tiny("old", Walk, model={"custom_model_config": planted}, **planted, width=5)
    config.offline_data(output_config=planted, input_config=planted, input_filesystem_kwargs=planted)
    config.tracker, config.extra = "SECRET", planted
    with built(rlrecord.record(config, tmp_path)) as algorithm:
        algorithm.train()
    (facts,) = stated(tmp_path)
    assert facts["config"]["env_config"] == {"inner": {"deeper": [{"size": 3}]}, "width": 5}
    shown = [json.dumps(facts), *(file.read_bytes().decode("latin1") for file in tmp_path.rglob("*.parquet"))]
    for value in (url, [url], {url: 1.0}, "https://SECRET@host/data", "host/data?sig=SECRET"):
        shown.append(json.dumps(plain_settings(PPOConfig().offline_data(input_=value, output=value))))
    assert not any(secret in text for secret in ("SECRET", "987654321") for text in shown)


def test_settings_are_plain_and_small():
    config = PPOConfig().environment(
        env_config={"grid": np.zeros((50, 50)), "many": dict.fromkeys(map(str, range(999)))}
    )
    config.training(lr=[[0, 0.5], [10, np.float32(0.25)]], train_batch_size_per_learner=64, vf_clip_param=np.inf)
    settings = plain_settings(config.rl_module(model_config=DefaultModelConfig(fcnet_activation="relu")))
    expected = {"lr": [[0, 0.5], [10, 0.25]], "train_batch_size_per_learner": 64, "vf_clip_param": "inf", "gamma": 0.99}
    assert settings.items() >= (expected | {"batch_mode": "truncate_episodes"}).items()
    assert settings["model_config"]["fcnet_activation"] == "relu"
    assert "env_config" not in settings and len(json.dumps(settings)) < 7000


@both_stacks
@pytest.mark.parametrize("runners", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_other_programs_read_a_live_folder_after_the_first_iteration(stack, runners, tmp_path):
    with built(rlrecord.record(tiny(stack, Walk, runners=runners), tmp_path)) as algorithm:
        algorithm.train()
        assert len(pd.read_parquet(tmp_path)) == 20
        with rlrecord.Writer(tmp_path) as writer:  # Its journal stays for as long as it is open.
            writer.write({"rewards": [1.0]})
            assert len(pd.read_parquet(tmp_path)) == 20
            assert len(pl.read_parquet(f"{tmp_path}/*/*.parquet")) == 20
            assert duckdb.sql(f"select count(*) from '{tmp_path}/*/*.parquet'").fetchall() == [(20,)]


def test_later_seals_come_at_growing_intervals_and_then_stop(tmp_path, monkeypatch):
    monkeypatch.setattr("rlrecord.recording.recorder._FIRST_SEAL_AGE_S", 0.01)
    monkeypatch.setattr("rlrecord.recording.recorder._SEAL_AGE_GROWTH", 50)
    with built(rlrecord.record(tiny("new", Walk), tmp_path, max_age_s=24)) as algorithm:
        for number in (1, 2, 3):  # They are sealed at once, after 0.01 s and after 0.5 s. The next would be after 25 s.
            algorithm.train()
            wait_for(lambda: sealed_steps(tmp_path) == 20 * number)  # noqa: B023
        algorithm.train()
        algorithm.train()
    assert [len(pd.read_parquet(file)) for file in sorted(tmp_path.rglob("*.parquet"))] == [20, 20, 20, 40]


@pytest.mark.slow
def test_an_asynchronous_algorithm_seals_in_the_background(tmp_path):
    config = APPOConfig().training(train_batch_size_per_learner=20).env_runners(rollout_fragment_length=10)
    with built(rlrecord.record(tiny("new", Walk, config=config, runners=1), tmp_path)) as algorithm:
        algorithm.train()
        wait_for(lambda: sealed_steps(tmp_path) >= 20)
        algorithm.train()
    assert set(pd.read_parquet(tmp_path)["iteration"]) == {1, 2}
