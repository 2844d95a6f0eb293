"""RLlib pickles a config into each checkpoint. Those of a release restore in every later one, and go on working."""

import io
import os
import subprocess
import sys
import tarfile

import numpy as np
import pytest
from ray.rllib.algorithms.algorithm import Algorithm

import rlrecord
from tests.release import make_checkpoints
from tests.release.make_checkpoints import RECORDING, REPLAYING, SELECTED, STEPS
from tests.support.students import next_batch
from tools.local_ray import REPOSITORY

#: The commit of each release.
RELEASES = ["9411051"]


@pytest.fixture(scope="module", params=RELEASES)
def release(request, tmp_path_factory):
    """A folder that holds the release's own package. Checkpoints only fit the Ray and Python that made them."""
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.run(["git", "archive", request.param, "rlrecord"], cwd=REPOSITORY, capture_output=True)
    if archive.returncode:
        pytest.skip(f"This copy lacks the git history that holds the release {request.param}.")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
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


@pytest.mark.parametrize("name", RECORDING)
def test_a_restored_algorithm_goes_on_recording(saved, name):
    for algorithm in restored_twice(saved / name):
        algorithm.train()
    data = rlrecord.open(saved / name / "data")
    steps = data.to_pandas()
    if name == "record-learner":
        steps = steps[steps.loss_mask]
    assert steps.groupby("writer_id").size().tolist() == [STEPS] * 3
    assert data.iterations == ([] if name == "output_to" else [1, 2, 3])
    assert "obs" in data.columns and "rewards" not in data.columns
    assert data.metadata["user"] == {"by": "me"}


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
