"""Recording with remote runners, under Tune and on object stores, and what survives when processes die."""

import os
import shutil
import subprocess
import sys
import time

import pandas as pd
import pytest
import ray
from ray import tune
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.impala import IMPALAConfig

import rlrecord
from tests.support.algorithms import built
from tests.support.footers import footer_of
from tests.support.logging_envs import Walk
from tests.support.recordings import assert_true_to_log, sampled, tiny
from tests.support.s3 import KEY, SECRET, s3, s3_server  # noqa: F401

pytestmark = pytest.mark.usefixtures("ray_cluster")


def stacks(quick):
    """Each remote runner takes seconds to start, so `make test` tries one stack."""
    return pytest.mark.parametrize(
        "stack", [pytest.param(stack, marks=() if stack == quick else pytest.mark.slow) for stack in ("old", "new")]
    )


def suffixes(run):
    return {path.suffix for path in run.rglob("*") if path.is_file()}


def only_actor(algorithm):
    (actor,) = algorithm.env_runner_group._worker_manager.actors().values()
    return actor


def restart(actor):
    """Kill a runner, and wait for its successor without RLlib's noticing."""
    pid = ray.get(actor.apply.remote(lambda _: os.getpid()))
    ray.kill(actor, no_restart=False)
    for _ in range(600):
        try:
            if ray.get(actor.apply.remote(lambda _: os.getpid())) != pid:
                return
        except ray.exceptions.RayActorError:
            pass
        time.sleep(0.2)
    pytest.fail("The runner did not restart.")


@stacks(quick="old")
def test_remote_runners_for_training_and_evaluation_with_a_relative_path(stack, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = tiny(stack, Walk, tmp_path / "log", runners=1, envs=2)
    config.evaluation(
        evaluation_interval=1,
        evaluation_num_env_runners=1,
        evaluation_duration=1,
        evaluation_parallel_to_training=True,
        evaluation_config={"num_envs_per_env_runner": 1},
    )
    with built(rlrecord.record(config, "run")) as algorithm:
        for number in (1, 2):
            algorithm.train()
            fresh = rlrecord.open("run").filter(iteration=number)
            assert len(fresh.filter(phase="train")) == 20
            assert len(fresh.filter(phase="eval")) >= 5
    steps = assert_true_to_log("run", tmp_path / "log", missing=3 if stack == "old" else 0)
    assert suffixes(tmp_path / "run") == {".parquet"}
    assert len(pd.read_parquet("run")) == len(steps)


@pytest.mark.parametrize("make", [APPOConfig, IMPALAConfig])
@pytest.mark.slow
def test_asynchronous_algorithms(make, tmp_path):
    config = make().training(train_batch_size_per_learner=20).env_runners(rollout_fragment_length=10)
    with built(rlrecord.record(tiny("new", Walk, tmp_path / "log", config=config, runners=1), tmp_path / "run")) as a:
        for _ in range(3):
            result = a.train()
            assert len(rlrecord.open(tmp_path / "run")) >= sampled(result) > 0
    steps = assert_true_to_log(tmp_path / "run", tmp_path / "log")
    assert {1} < {step["iteration"] for step in steps} <= {1, 2, 3}
    assert suffixes(tmp_path / "run") == {".parquet"}


@stacks(quick="new")
@pytest.mark.slow
def test_a_killed_runner_loses_nothing_and_its_successor_knows_the_iteration(stack, tmp_path):
    run, log = tmp_path / "run", tmp_path / "log"
    with built(rlrecord.record(tiny(stack, Walk, log, runners=1).debugging(seed=1), run)) as algorithm:
        algorithm.train()
        restart(only_actor(algorithm))
        assert len(rlrecord.open(run)) == 20
        algorithm.env_runner_group.foreach_env_runner(lambda runner: runner.sample() and None, local_env_runner=False)
        algorithm.train()
    steps = assert_true_to_log(run, log, missing=2 if stack == "old" else 0)
    assert [len(rlrecord.open(run).filter(iteration=number)) for number in (1, 2)] == [20, 20]
    assert (len(steps), len(rlrecord.open(run).runs)) == (60, 1)
    assert len({step["writer_id"] for step in steps}) == 2


@pytest.mark.slow
@pytest.mark.parametrize("stack", ["old", "new"])
def test_a_runner_killed_just_before_an_iteration(stack, tmp_path):
    run, log = tmp_path / "run", tmp_path / "log"
    with built(rlrecord.record(tiny(stack, Walk, log, runners=2), run)) as algorithm:
        algorithm.train()
        ray.kill(algorithm.env_runner_group._worker_manager.actors()[1], no_restart=True)
        result = algorithm.train()
    steps = assert_true_to_log(run, log, missing=2 if stack == "old" else 0)
    assert sum(step["iteration"] == 1 for step in steps) == 20
    assert sum(step["iteration"] == 2 for step in steps) == sampled(result) - 20


@stacks(quick="new")
def test_a_remote_runners_write_error_is_raised_by_train(stack, tmp_path):
    run = tmp_path / "run"
    with built(rlrecord.record(tiny(stack, Walk, runners=1), run)) as algorithm:
        shutil.rmtree(run)
        run.touch()
        with pytest.raises(rlrecord.WriteError, match="Cannot write to"):
            algorithm.train()
        run.unlink()
        run.mkdir()
        result = algorithm.train()
    assert rlrecord.open(run).to_numpy()["iteration"].tolist() == [result["training_iteration"]] * 20


@pytest.mark.slow
@stacks(quick="old")
def test_under_tune(stack, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = rlrecord.record(tiny(stack, Walk, tmp_path / "log"), "run")
    run_config = tune.RunConfig(stop={"training_iteration": 2}, storage_path=str(tmp_path / "tune"), verbose=0)
    (result,) = tune.Tuner("PPO", param_space=config, run_config=run_config).fit()
    assert result.error is None
    steps = assert_true_to_log("run", tmp_path / "log", missing=1 if stack == "old" else 0)
    assert [step["iteration"] for step in steps] == [1] * 20 + [2] * 20
    assert suffixes(tmp_path / "run") == {".parquet"}
    described = footer_of(next((tmp_path / "run").rglob("*.parquet")))["run"]
    assert (described["trial"], described["algorithm"]) == (os.path.basename(result.path), "PPO")


DRIVER = """
import sys
from tools.local_ray import keep_ray_local, local_ray
keep_ray_local()
import rlrecord
from tests.support.logging_envs import Walk
from tests.support.recordings import tiny

with local_ray():
    for stack in ("old", "new"):
        config = tiny(stack, Walk, f"{sys.argv[2]}/{stack}-log", runners=int(sys.argv[1]))
        globals()[stack] = algorithm = rlrecord.record(config, stack).build_algo()
        algorithm.train()
        algorithm.train()
"""


@pytest.mark.parametrize("runners", [0, 1])
@pytest.mark.slow
def test_a_driver_that_exits_without_stopping(runners, tmp_path):
    subprocess.run([sys.executable, "-c", DRIVER, str(runners), tmp_path], cwd=tmp_path, check=True, timeout=400)
    for stack in ("old", "new"):
        assert len(assert_true_to_log(tmp_path / stack, tmp_path / f"{stack}-log", missing=1)) == 40
        subprocess.run([sys.executable, "-m", "rlrecord", "recover", tmp_path / stack], check=True, timeout=100)
        assert len(pd.read_parquet(tmp_path / stack)) == 40


@pytest.mark.parametrize(("stack", "runners"), [("old", 0), ("new", 0), pytest.param("new", 1, marks=pytest.mark.slow)])
def test_a_url_is_readable_after_each_iteration_and_shows_no_credentials(stack, runners, s3, tmp_path, capfd):  # noqa: F811
    url, options = f"{s3.url}/run", {"storage_options": s3.storage_options}
    config = rlrecord.record(tiny(stack, Walk, tmp_path / "log", runners=runners), url, **options)
    shown = []
    with built(config) as algorithm:
        for number in (1, 2):
            shown.append(repr(algorithm.train()))
            assert len([key for key in s3.keys() if key.endswith(".parquet")]) == number  # noqa: SIM118
        assert len(assert_true_to_log(rlrecord.open(url, **options), tmp_path / "log", missing=1)) == 40
        s3.fail("PUT", denied=True, message=f"{KEY} with {SECRET} may not write")
        with pytest.raises(rlrecord.WriteError) as refused:
            algorithm.train()
        s3.heal()
        shown += [str(refused.value), repr(config.to_dict()), repr(config.serialize())]
    assert len(rlrecord.open(url, **options)) == 60
    assert all(key.endswith(".parquet") for key in s3.keys())  # noqa: SIM118
    shown += [*capfd.readouterr(), *(s3.fs.cat(f"{s3.name}/{key}").decode("latin1") for key in s3.keys())]  # noqa: SIM118
    assert not any(secret in text for secret in (KEY, SECRET) for text in shown)


@pytest.mark.parametrize("stack", ["old", "new"])
def test_a_local_path_on_several_nodes_gets_a_warning(stack, tmp_path, monkeypatch):
    monkeypatch.setattr("rlrecord.rllib.recording.placement.count_nodes", lambda: 3)
    config = rlrecord.record(tiny(stack, Walk), tmp_path)
    with built(config):
        pass  # With no remote runner, there is nothing to warn of.
    # The config asks for a remote runner, but starting it would only take time.
    monkeypatch.setattr(config.algo_class, "_should_create_evaluation_env_runners", lambda *_: False, raising=False)
    monkeypatch.setattr(config.algo_class, "_should_create_evaluation_rollout_workers", lambda *_: False, raising=False)
    with pytest.warns(rlrecord.RLRecordWarning, match="local path, but this Ray cluster has 3 nodes"):
        config.evaluation(evaluation_num_env_runners=1).build_algo().stop()
