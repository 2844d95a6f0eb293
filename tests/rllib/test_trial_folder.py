"""The path "logdir" under Tune, and the warnings about paths that may not last."""

import os
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import fsspec
import pandas as pd
import pytest
import ray
from pyarrow import fs as arrow_fs
from ray import tune
from ray.rllib.algorithms.ppo import PPO
from ray.rllib.offline import IOContext

import rlrecord
from rlrecord import ray_compat
from rlrecord.recording.options import RecordOptions
from rlrecord.rllib.recording.trial_folder import folder_of_trial
from tests.support.algorithms import built
from tests.support.logging_envs import Walk
from tests.support.recordings import assert_true_to_log, tiny
from tests.support.s3 import KEY, SECRET, s3, s3_server  # noqa: F401

pytestmark = pytest.mark.usefixtures("ray_cluster")
LOGDIR = RecordOptions("logdir")


def recording(how, stack, log=None, runners=0):
    config = tiny(stack, Walk, log, runners=runners)
    if how == "class":
        output = lambda ioctx: rlrecord.ParquetWriter("logdir", ioctx)  # noqa: E731
        return config.offline_data(output=output, output_write_episodes=False)
    if how == "output_to":
        return config.offline_data(output=rlrecord.output_to("logdir"))
    if how == "learner":
        return rlrecord.record(
            config.learners(num_learners=runners).env_runners(num_env_runners=0), "logdir", source=how
        )
    return rlrecord.record(config, "logdir")


def fit(trainable, space, storage_path, tune_config=None, **run_options):
    run_options = {"stop": {"training_iteration": 2}, "name": "exp", "verbose": 0} | run_options
    run_config = tune.RunConfig(storage_path=str(storage_path), **run_options)
    results = tune.Tuner(trainable, param_space=space, run_config=run_config, tune_config=tune_config).fit()
    assert not results.errors
    return results


def arrow_s3(bucket, **options):
    options = {"access_key": KEY, "secret_key": SECRET} | options
    return arrow_fs.S3FileSystem(region="us-east-1", endpoint_override=bucket.server.endpoint, **options)


def storage_on(fs, path):
    """Stands for Tune's storage of the trial `exp/trial`."""
    fs.create_dir(f"{path}/exp")
    fs.open_output_stream(f"{path}/exp/{ray_compat.EXPERIMENT_MARKER}").close()
    return SimpleNamespace(storage_filesystem=fs, trial_fs_path=f"{path}/exp/trial", trial_dir_name="trial")


def wrapped(fs):
    return arrow_fs.PyFileSystem(arrow_fs.FSSpecHandler(fs))


FILE_SYSTEMS = {
    "local": lambda folder, bucket: (arrow_fs.LocalFileSystem(), folder),
    "local subtree": lambda folder, bucket: (arrow_fs.SubTreeFileSystem(folder, arrow_fs.LocalFileSystem()), "in"),
    "fsspec local": lambda folder, bucket: (wrapped(fsspec.filesystem("file", auto_mkdir=True)), folder),
    "s3": lambda folder, bucket: (arrow_s3(bucket), bucket.name),
    "s3 subtree": lambda folder, bucket: (arrow_fs.SubTreeFileSystem(bucket.name, arrow_s3(bucket)), "in"),
    "fsspec s3": lambda folder, bucket: (wrapped(bucket.fs), bucket.name),
}


@pytest.mark.parametrize("kind", FILE_SYSTEMS)
def test_a_writer_arrives_where_tunes_file_system_looks(kind, s3, tmp_path):  # noqa: F811
    fs, path = FILE_SYSTEMS[kind](str(tmp_path), s3)
    folder = folder_of_trial(storage_on(fs, path), LOGDIR)
    with LOGDIR.open_writer(folder) as writer:
        writer.write({"rewards": [1.0]})
    s3.fs.invalidate_cache()
    (found,) = fs.get_file_info(arrow_fs.FileSelector(f"{path}/exp/trial/policy=default_policy"))
    assert found.extension == "parquet"
    assert SECRET not in repr(folder)


def test_what_cannot_be_translated_is_refused_by_name(s3):  # noqa: F811
    gcs = arrow_fs.GcsFileSystem(anonymous=True, endpoint_override="127.0.0.1:9", default_metadata={"a": "b"})
    for fs, reason in [
        (arrow_fs._MockFileSystem(), "pyarrow's 'mock'"),
        (arrow_fs.LocalFileSystem(), "absolute storage_path"),
        (wrapped(fsspec.filesystem("memory")), "MemoryFileSystem lasts no longer"),
        (arrow_s3(s3, default_metadata={"ACL": "private"}), "S3FileSystem has default_metadata,"),
        (arrow_s3(s3, proxy_options=s3.server.endpoint), "S3FileSystem has proxy_options,"),
        (gcs, "GcsFileSystem has default_metadata,"),
        (arrow_s3(s3), "fsspec reaches another place"),
    ]:
        storage = SimpleNamespace(storage_filesystem=fs, trial_fs_path=f"{s3.name}/exp/trial")
        with pytest.raises(rlrecord.ConfigError, match=reason) as refused:
            folder_of_trial(storage, LOGDIR)
        assert SECRET not in str(refused.value)


@pytest.mark.slow
@pytest.mark.parametrize("runners", [0, 1])
@pytest.mark.parametrize(
    ("how", "stack"), [("record", "new"), ("output_to", "old"), ("class", "old"), ("learner", "new")]
)
def test_a_trials_folder_gets_the_recording_and_keeps_it_among_tunes_files(how, stack, runners, tmp_path):
    checkpoints = tune.CheckpointConfig(checkpoint_frequency=1, num_to_keep=1)
    config, syncing = recording(how, stack, tmp_path / "log", runners), tune.SyncConfig(sync_artifacts=True)
    (result,) = fit("PPO", config, tmp_path / "tune", checkpoint_config=checkpoints, sync_config=syncing)
    assert {"result.json", "checkpoint_000001", "policy=default_policy"} <= set(os.listdir(result.path))
    assert not list(Path(result.path).rglob("*.journal"))
    for folder in (result.path, tmp_path / "tune" / "exp"):
        if how == "learner":
            assert [batch["default_policy"]["loss_mask"].sum() for batch in rlrecord.open(folder).batches()] == [20, 20]
        else:
            assert len(assert_true_to_log(folder, tmp_path / "log", missing=1)) == 40


@pytest.mark.slow
@pytest.mark.parametrize(("how", "stack", "is_fsspec"), [("record", "new", False), ("class", "old", True)])
def test_a_trial_on_s3_leaves_its_credentials_nowhere(how, stack, is_fsspec, s3, tmp_path, capfd):  # noqa: F811
    url = f"s3://{KEY}:{SECRET}@{s3.name}/tune?endpoint_override={s3.server.endpoint}&region=us-east-1"
    path, fs = (f"{s3.name}/tune", wrapped(s3.fs)) if is_fsspec else (url, None)
    config, checkpoints = recording(how, stack, tmp_path / "log", 1), tune.CheckpointConfig(checkpoint_at_end=True)
    (result,) = fit("PPO", config, path, storage_filesystem=fs, checkpoint_config=checkpoints)
    for folder in (result.path, f"{s3.name}/tune/exp"):
        data = rlrecord.open(f"s3://{folder}", storage_options=s3.storage_options)
        assert len(assert_true_to_log(data, tmp_path / "log", missing=1)) == 40
    files = [file for file in s3.files() if re.search(r"/checkpoint_.*\.\w+$|\.parquet$", file)]
    assert any(file.endswith(".pkl") for file in files)
    assert not any(SECRET.encode() in s3.fs.cat(f"{s3.name}/{file}") for file in files)
    assert not any(SECRET in line and "rlrecord" in line for text in capfd.readouterr() for line in text.splitlines())


@pytest.mark.slow
def test_a_moved_experiment_goes_on_in_its_new_place(tmp_path):
    def fail_until_moved(*, result, **_):
        if result["training_iteration"] == 2 and not (tmp_path / "moved").exists():
            raise RuntimeError("The trial fails, and is restored.")

    config = rlrecord.record(tiny("new", Walk).callbacks(on_train_result=fail_until_moved), "logdir")
    options = {"checkpoint_config": tune.CheckpointConfig(checkpoint_frequency=1), "stop": {"training_iteration": 3}}
    run_config = tune.RunConfig(storage_path=str(tmp_path / "first"), name="exp", verbose=0, **options)
    assert tune.Tuner("PPO", param_space=config, run_config=run_config).fit().errors
    shutil.move(tmp_path / "first" / "exp", tmp_path / "moved")
    (result,) = tune.Tuner.restore(str(tmp_path / "moved"), "PPO", resume_errored=True, param_space=config).fit()
    data = rlrecord.open(result.path)
    assert Path(result.path).parent == tmp_path / "moved" and len(data.runs) == 1
    assert [len(data.filter(iteration=number)) for number in (1, 2, 3)] == [20, 40, 20]
    assert not list((tmp_path / "first").rglob("*.parquet"))


def reusable(rebuilds):
    class Reusable(PPO):
        def reset_config(self, new_config):
            self.config = self.get_default_config().update_from_dict(new_config)
            self.config.validate()
            if rebuilds:
                self.cleanup()
                self.setup(self.config)
            return True

    return Reusable


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "stack", "runners", "rebuilds"),
    [("record", "new", 1, False), ("record", "old", 0, True), ("class", "old", 1, False), ("learner", "new", 0, False)],
)
def test_a_reused_actor_records_each_trial_to_its_own_folder(how, stack, runners, rebuilds, tmp_path):
    config = recording(how, stack, runners=runners).training(lr=tune.grid_search([0.5, 0.25]))
    results = fit(reusable(rebuilds), config, tmp_path, tune.TuneConfig(reuse_actors=True, max_concurrent_trials=1))
    assert len({result.metrics["pid"] for result in results}) == 1
    for result in results:
        data = rlrecord.open(result.path)
        assert sum(batch.env_steps() >= 20 for batch in data.batches()) == 2
        if how != "class":
            (run,) = data.runs.to_dict("records")
            assert data.metadata["config"]["lr"] == result.config["lr"]
            assert run["trial"] == os.path.basename(result.path)
    assert not list(tmp_path.rglob("*.journal"))


@pytest.mark.slow
def test_under_pbt_each_trial_has_its_own_iterations_and_an_exploit_begins_a_run(tmp_path):
    pbt = tune.schedulers.PopulationBasedTraining(
        "training_iteration", "score", "max", 2, hyperparam_mutations={"lr": [0.5, 0.25]}, synch=True
    )
    config = tiny("new", Walk).training(lr=tune.grid_search([0.5, 0.25]))
    config.callbacks(on_train_result=lambda *, algorithm, result, **_: result.update(score=algorithm.config.lr))
    tune_config = tune.TuneConfig(scheduler=pbt, reuse_actors=True)
    results = fit(
        reusable(False), rlrecord.record(config, "logdir"), tmp_path, tune_config, stop={"training_iteration": 3}
    )
    datasets = [rlrecord.open(result.path) for result in results]
    assert [data.to_numpy()["iteration"].tolist() for data in datasets] == [[1] * 20 + [2] * 20 + [3] * 20] * 2
    assert sorted(len(data.runs) for data in datasets) == [1, 2]


@pytest.mark.slow
def test_an_algorithm_that_a_trials_function_builds(tmp_path):
    def train(_):
        with built(recording("record", "new")) as algorithm:
            algorithm.train()

    (result,) = fit(train, {}, tmp_path)
    assert len(rlrecord.open(result.path)) == 20


@pytest.mark.slow
def test_a_function_that_tune_stops_leaves_only_parquet(tmp_path):
    def train(_):
        algorithm = recording("record", "new").build_algo()
        while True:
            tune.report({"steps": algorithm.train()["num_env_steps_sampled_lifetime"]})

    space, reusing = {"x": tune.grid_search([0, 1])}, tune.TuneConfig(reuse_actors=True, max_concurrent_trials=1)
    for result in fit(train, space, tmp_path, reusing, stop={"training_iteration": 3}):
        assert len(pd.read_parquet(f"{result.path}/policy=default_policy")) == 60
    assert not list(tmp_path.rglob("*.journal"))


def test_a_trial_that_goes_on_from_the_first_release_is_told_where_its_steps_are(tmp_path, monkeypatch):
    storage = storage_on(arrow_fs.LocalFileSystem(), str(tmp_path))
    storage.current_checkpoint_index = 0
    monkeypatch.setattr(ray_compat, "trial_storage", lambda *_: storage)
    with built(recording("record", "new")) as algorithm:
        state = algorithm.get_state()
        algorithm.set_state(state)
    del state["rlrecord_run"]
    with built(recording("record", "new")) as algorithm, pytest.warns(rlrecord.RLRecordWarning, match="dirs/trial"):
        algorithm.set_state(state)


@pytest.mark.parametrize("stack", ["old", "new"])
@pytest.mark.slow
def test_a_trial_on_one_of_several_nodes_is_warned_of_that_nodes_disk(stack, tmp_path, monkeypatch):
    storage = storage_on(arrow_fs.LocalFileSystem(), str(tmp_path))
    monkeypatch.setattr(ray_compat, "trial_storage", lambda *_: storage)
    elsewhere = rlrecord.record(tiny(stack, Walk), tmp_path / "run")
    elsewhere.build_algo().stop()
    monkeypatch.setattr("rlrecord.rllib.recording.placement.count_nodes", lambda: 3)
    with pytest.warns(rlrecord.RLRecordWarning, match="run is a local path, but this Ray cluster has 3 nodes"):
        elsewhere.build_algo().stop()
    recording("record", stack).build_algo().stop()  # This node sees Tune's own files, so the folder is the real one.
    (tmp_path / "exp" / ray_compat.EXPERIMENT_MARKER).unlink()
    with pytest.warns(rlrecord.RLRecordWarning, match="exp/trial is a local path"):
        recording("record", stack).build_algo().stop()


def test_a_path_in_rays_session_folder_gets_a_warning(monkeypatch):
    monkeypatch.chdir(ray._private.worker.global_worker.node.get_runtime_env_dir_path())
    with pytest.warns(rlrecord.RLRecordWarning, match="temporary session folder") as caught:
        rlrecord.record(tiny("new", Walk), "run")
        rlrecord.record(tiny("new", Walk).offline_data(output=rlrecord.output_to("other")))
        rlrecord.Writer("plain").close()
        with rlrecord.ParquetWriter("logdir", IOContext(os.getcwd())) as writer:
            writer.write({"rewards": [1.0]})
            writer.write({"rewards": [1.0]})
    assert [found.filename for found in caught if found.category is rlrecord.RLRecordWarning] == [__file__] * 4
    rlrecord.output_to("logdir")
