"""Recording waits for no runner or learner longer than RLlib would, and one that is late loses nothing."""

import threading
import time
import warnings

import pytest
from ray.rllib.algorithms.appo import APPOConfig

import rlrecord
from tests.support.algorithms import built
from tests.support.logging_envs import Walk
from tests.support.recordings import assert_true_to_log, tiny
from tests.support.s3 import s3, s3_server  # noqa: F401

pytestmark = [pytest.mark.usefixtures("ray_cluster"), pytest.mark.slow, pytest.mark.timeout(240)]
LATE = "did not answer within sample_timeout_s"


def hold(ray_actor, gate):
    """Keep a Ray actor busy for as long as a file exists."""

    def wait(_):
        while gate.exists():
            time.sleep(0.05)

    gate.touch()
    ray_actor.apply.remote(wait)


def impatient(config):
    config.env_runners(sample_timeout_s=3).reporting(metrics_episode_collection_timeout_s=1)
    config.sync_filters_on_rollout_workers_timeout_s = 1
    return config.evaluation(evaluation_sample_timeout_s=3)


@pytest.mark.parametrize("kind", ["old", "new", "appo"])
def test_train_on_a_url_goes_on_without_a_stuck_runner(kind, s3, tmp_path):  # noqa: F811
    appo = APPOConfig().training(train_batch_size_per_learner=20).env_runners(rollout_fragment_length=10)
    config = tiny("old" if kind == "old" else "new", Walk, tmp_path / "log", runners=2, config=kind == "appo" and appo)
    url, options, gate = f"{s3.url}/run", {"storage_options": s3.storage_options}, tmp_path / "gate"
    with built(rlrecord.record(impatient(config), url, **options)) as algorithm:
        hold(algorithm.env_runner_group._worker_manager.actors()[2], gate)
        try:
            with pytest.warns(rlrecord.RLRecordWarning, match=LATE) as caught:
                algorithm.train()
                algorithm.train()
            assert sum(LATE in str(warning.message) for warning in caught) == 1
            assert len(set(rlrecord.open(url, **options).to_numpy("writer_id")["writer_id"])) == 1
        finally:
            gate.unlink()
    assert all(file.endswith(".parquet") for file in s3.files())
    steps = assert_true_to_log(rlrecord.open(url, **options), tmp_path / "log", missing=2 if kind == "old" else 0)
    assert len({step["writer_id"] for step in steps}) == 2


@pytest.mark.parametrize("runners", [0, 1])
def test_training_goes_on_while_the_store_does_not_answer(runners, s3, tmp_path, monkeypatch):  # noqa: F811
    url, options, gate = f"{s3.url}/run", {"storage_options": s3.storage_options}, threading.Event()
    answer = type(s3.server).__call__

    def hold_uploads(server, environ, start_response):
        if ".parquet" in environ["PATH_INFO"]:
            gate.wait(200)
        return answer(server, environ, start_response)

    monkeypatch.setattr(type(s3.server), "__call__", hold_uploads)
    config = tiny("new", Walk, tmp_path / "log", runners=runners).env_runners(sample_timeout_s=5)
    with built(rlrecord.record(config, url, **options)) as algorithm:
        try:
            with pytest.warns(rlrecord.RLRecordWarning, match=LATE) as caught:
                steps = [algorithm.train()["num_env_steps_sampled_lifetime"] for _ in range(3)]
            assert (steps, s3.files()) == ([20, 40, 60], [])
            assert sum(LATE in str(warning.message) for warning in caught) == 1
        finally:
            gate.set()
    assert len(assert_true_to_log(rlrecord.open(url, **options), tmp_path / "log")) == 60


def test_a_runner_connects_to_the_store_before_its_first_sample(s3, tmp_path):  # noqa: F811
    def note_connection(*, env_runner, **_):
        (tmp_path / str(env_runner._rlrecord_recorder._writer is not None)).touch()

    config = tiny("new", Walk, runners=1).callbacks(on_episode_step=note_connection)
    with built(rlrecord.record(config, f"{s3.url}/run", storage_options=s3.storage_options)) as algorithm:
        algorithm.train()
    assert [file.name for file in tmp_path.iterdir()] == ["True"]


def test_a_runner_that_is_still_behind_is_not_waited_for_again(tmp_path, monkeypatch):
    from rlrecord.rllib.recording import driver

    config = impatient(tiny("new", Walk, runners=1)).evaluation(evaluation_interval=9, evaluation_duration=1)
    waited_for, unanswered = [], driver._unanswered
    monkeypatch.setattr(driver, "_unanswered", lambda *args: waited_for.extend(args[1].values()) or unanswered(*args))
    with built(rlrecord.record(config, tmp_path / "run")) as algorithm:
        hold(algorithm.env_runner_group._worker_manager.actors()[1], tmp_path / "gate")
        try:
            with pytest.warns(rlrecord.RLRecordWarning, match=LATE):
                algorithm.evaluate()
                algorithm.evaluate()
            assert waited_for == [3]
        finally:
            (tmp_path / "gate").unlink()


def test_stop_ends_a_stuck_learner_and_its_batches_stay(tmp_path):
    config = tiny("new", Walk).learners(num_learners=1)
    algorithm = rlrecord.record(config, tmp_path / "run", source="learner").build_algo()
    algorithm.train()
    algorithm.train()
    hold(algorithm.learner_group._workers[0], tmp_path / "gate")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        algorithm.stop()
    assert any("A learner ended without closing" in str(warning.message) for warning in caught)
    assert len(list(rlrecord.open(tmp_path / "run").batches())) == 2
