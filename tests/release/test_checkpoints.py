"""RLlib pickles a config into each checkpoint. Those of a release restore in every later one, and go on working."""

import importlib
import io
import os
import pickle
import subprocess
import sys
import tarfile

import numpy as np
import pytest
from ray.rllib.algorithms.algorithm import Algorithm

import rlrecord
from tests.release import make_checkpoints
from tests.release.frozen import SLICED_FOLDER
from tests.release.make_checkpoints import OUTDATED, RECORDING, REPLAYING, SELECTED, STEPS
from tests.support.algorithms import built
from tests.support.students import next_batch
from tools.local_ray import REPOSITORY

#: The commit of each release.
RELEASES = ["9411051"]
CHECKPOINTED = "rlrecord.rllib.checkpointed"
#: The first release imports two names that Python 3.10 lacks. Lent those, it can be tested with the oldest Ray too.
LENT_NAMES = "import datetime, typing; datetime.UTC = datetime.timezone.utc; typing.Self = typing.Any"


@pytest.fixture(scope="module", params=RELEASES)
def release(request, tmp_path_factory):
    """A folder that holds the release's own package. Checkpoints only fit the Ray and Python that made them."""
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.run(["git", "archive", request.param, "rlrecord"], cwd=REPOSITORY, capture_output=True)
    if archive.returncode:
        pytest.skip(f"This copy lacks the git history that holds the release {request.param}.")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    if sys.version_info < (3, 11):
        (folder / "sitecustomize.py").write_text(LENT_NAMES)
    return folder


def run_in(release, *arguments):
    environment = os.environ | {"PYTHONPATH": str(release)}
    result = subprocess.run([sys.executable, *arguments], cwd=release, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def saved(release, ray_cluster):
    assert f"{release}/rlrecord/__init__.py" in run_in(release, make_checkpoints.__file__, release / "saved")
    return release / "saved"


class _NameCollector(pickle.Unpickler):
    def find_class(self, module, name):
        if module.partition(".")[0] == "rlrecord":
            self.names.add((module, name))
        return super().find_class(module, name)


def names_in(checkpoint):
    """The module and name of each object of ours that a checkpoint's pickles refer to."""
    names = set()
    for file in checkpoint.rglob("*.pkl"):
        collector = _NameCollector(io.BytesIO(file.read_bytes()))
        collector.names = names
        collector.load()
    return names


def restored_twice(folder):
    """The release's checkpoint, and then one that this version saved of it."""
    for checkpoint in ("checkpoint", "again"):
        algorithm = Algorithm.from_checkpoint(str(folder / checkpoint))
        try:
            yield algorithm
            if checkpoint != "again":
                algorithm.save(str(folder / "again"))
        finally:
            algorithm.stop()
    # Or saving it again would tie more of today's names to their modules.
    for module, _ in names_in(folder / "again") - names_in(folder / "checkpoint"):
        assert module in (CHECKPOINTED, "rlrecord.old_names")


@pytest.mark.parametrize("name", RECORDING)
def test_a_restored_algorithm_goes_on_recording(saved, name):
    # The release's checkpoint names no run, so a new one begins, which the second restore continues.
    with pytest.warns(rlrecord.RLRecordWarning, match="holds a recording already") as caught:
        for algorithm in restored_twice(saved / name):
            algorithm.train()
    assert sum(warning.category is rlrecord.RLRecordWarning for warning in caught) == 1
    data = rlrecord.open(saved / name / "data")
    steps = data.to_pandas()
    if name == "record-learner":
        steps = steps[steps.loss_mask]
    assert steps.groupby("writer_id").size().tolist() == [STEPS] * 3
    assert data.filter(run="unnamed").iterations == ([] if name == "output_to" else [1])
    assert "obs" in data.columns and "rewards" not in data.columns
    assert len(data.runs) == 2 and data.filter(run=-1).iterations == [2, 3]
    assert data.filter(run=-1).metadata["user"] == {"by": "me"}


@pytest.mark.parametrize("name", REPLAYING)
def test_a_restored_algorithm_trains_on_the_same_steps(saved, name):
    policy_id = "left" if "agents" in name else "default_policy"
    for iteration, algorithm in enumerate(restored_twice(saved / name), 2):
        result = algorithm.train()
        assert result["training_iteration"] == iteration
        if name.endswith("new"):
            batches = [next_batch(algorithm, policy_id) for _ in range(5)]
        else:
            batches = [algorithm.env_runner.sample().as_multi_agent()[policy_id] for _ in range(5)]
        assert set(np.concatenate([batch["obs"] for batch in batches]).flat) == SELECTED
        if name == "replay-agents-new":
            assert result["evaluation"]["env_runners"]["module_episode_returns_mean"] == {"left": 1, "right": 1}


@pytest.mark.parametrize("name", OUTDATED)
def test_a_config_that_is_refused_today_restores_with_warnings(saved, name, tmp_path):
    with pytest.raises(rlrecord.ConfigError, match="observations of one kind"):
        OUTDATED[name](tmp_path).build_algo()
    with pytest.warns(rlrecord.RLRecordWarning) as caught:
        for algorithm in restored_twice(saved / name):
            assert algorithm.train()["evaluation"]["env_runners"]["episode_return_mean"] == 1
            batch = next_batch(algorithm) if name.endswith("new") else algorithm.env_runner.sample()
            assert set(batch["obs"].flat) <= SELECTED
    for words in ("observations of one kind", "first release"):
        assert sum(words in str(warning.message) for warning in caught) >= 2


@pytest.mark.parametrize("name", [name for name in RECORDING | REPLAYING if name != "own-reader"])
def test_a_new_checkpoint_names_one_module(name, tmp_path, ray_cluster):
    """A filtered dataset among them, which is therefore there as plain data."""
    with built((RECORDING | REPLAYING)[name](tmp_path / "data")) as algorithm:
        algorithm.train()
        algorithm.save(str(tmp_path / "checkpoint"))
    assert {module for module, _ in names_in(tmp_path / "checkpoint")} == {CHECKPOINTED}


@pytest.mark.parametrize("name", RECORDING)
def test_a_releases_checkpoint_restores_without_recording(saved, name):
    files = sorted((saved / name / "data").rglob("*"))
    with rlrecord.without_recording():
        algorithm = Algorithm.from_checkpoint(str(saved / name / "checkpoint"))
    assert algorithm.train()["training_iteration"] == 2
    algorithm.stop()
    assert sorted((saved / name / "data").rglob("*")) == files


def test_each_public_name_is_importable_from_where_the_release_had_it(release):
    """A user's own function in a config may refer to any of them."""
    script = "import rlrecord as r; [print(n, getattr(r, n).__module__) for n in r.__all__ if n[0] != '_']"
    places = dict(map(str.split, run_in(release, "-c", script).splitlines()))
    assert len(places) == 26
    for name, module in places.items():
        assert getattr(importlib.import_module(module), name) is getattr(rlrecord, name)


@pytest.mark.parametrize("name", ["record-new", "record-old", "record-learner"])
def test_recording_a_restored_config_elsewhere_replaces_the_releases_hooks(saved, name, tmp_path):
    restored = Algorithm.from_checkpoint(str(saved / name / "checkpoint"))
    restored.stop()
    before = len(rlrecord.open(saved / name / "data"))
    config = restored.config.copy(copy_frozen=False)
    with built(rlrecord.record(config, tmp_path, source="learner" if "learner" in name else "env_runner")) as algorithm:
        algorithm.train()
    assert len(rlrecord.open(tmp_path)) >= STEPS
    assert len(rlrecord.open(saved / name / "data")) == before


def test_the_first_release_refuses_slices_by_name(release):
    program = """
import sys, rlrecord
for path in sys.argv[1:]:
    try:
        rlrecord.open(path)
    except rlrecord.VersionError as error:
        print(error)
"""
    refusals = run_in(release, "-c", program, SLICED_FOLDER / "sealed", SLICED_FOLDER / "journalled")
    assert refusals.count("has format version 2") == 2
