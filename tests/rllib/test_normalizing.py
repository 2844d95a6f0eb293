"""The recipe of docs/observations.md scales observations alike in training and evaluation, also after a restore."""

import re

import numpy as np
import pytest
from ray.rllib.algorithms.algorithm import Algorithm

from tools.local_ray import REPOSITORY


@pytest.mark.slow
def test_training_and_evaluation_see_the_same_scale_after_a_restore(ray_cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for code in re.findall(r"```python\n(.*?)```", (REPOSITORY / "docs/observations.md").read_text(), re.DOTALL):
        exec(code, names)
    raw = names["data"].env_observations().astype(np.float64)
    checkpoint = names["checkpoint"]

    algorithm = Algorithm.from_checkpoint(checkpoint)
    try:
        learner, trained_on = algorithm.learner_group._learner, []
        losses = learner.compute_losses
        learner.compute_losses = lambda **given: trained_on.append(given["batch"]) or losses(**given)
        algorithm.train()
        (episode,) = algorithm.eval_env_runner.sample(num_episodes=1)
    finally:
        algorithm.stop()

    batch = trained_on[0]["default_policy"]["obs"].numpy()  # All 64 steps, shuffled.
    np.testing.assert_allclose(np.sort(batch, axis=0), np.sort((raw - raw.mean(0)) / raw.std(0), axis=0), atol=1e-5)
    cos, sin, _ = (np.array(episode.get_observations()) * raw.std(0) + raw.mean(0)).T
    np.testing.assert_allclose(cos**2 + sin**2, 1, atol=1e-5)
