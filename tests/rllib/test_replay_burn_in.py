"""With burn-in, every step gets a gradient once in an epoch. The gradients of RLlib's own loss are the judge."""

from collections import Counter

import numpy as np
import pytest
from gymnasium import spaces
from ray.rllib.algorithms.marwil import MARWILConfig

import rlrecord
from tests.support.algorithms import built
from tests.support.students import small

pytestmark = [
    pytest.mark.usefixtures("ray_cluster"),
    pytest.mark.skipif(not hasattr(MARWILConfig(), "burnin_len"), reason="This Ray has no burn-in."),
]
LENGTHS = [12, 1, 2, 3, 4, 5, 7]


def student(folder, burn_in, **training):
    with rlrecord.Writer(folder) as writer:
        for eps_id, length in enumerate(LENGTHS):
            t = np.arange(length)
            obs = np.stack([np.full(length, eps_id), t], axis=1).astype(np.float32)
            steps = {"obs": obs, "actions": t % 2, "rewards": np.ones(length), "terminateds": t == length - 1}
            writer.write(steps | {"eps_id": np.full(length, eps_id), "t": t})
    config = MARWILConfig().environment(observation_space=spaces.Box(0, 12, (2,)), action_space=spaces.Discrete(2))
    config = small(config, batch=sum(LENGTHS), use_lstm=True, lstm_cell_size=4, max_seq_len=4)
    return rlrecord.replay(config.update_from_dict({"burnin_len": burn_in, **training}), folder)


# With lambda_ below 1 the steps go through RLlib's learner connectors, and otherwise straight into windows.
@pytest.mark.parametrize(
    ("burn_in", "training"), [(2, {"beta": 0.0}), (1, {}), (3, {}), (2, {"lambda_": 0.9}), (3, {"lambda_": 0.9})]
)
def test_each_step_gets_one_gradient_after_its_burn_in(tmp_path, burn_in, training):
    seen = []
    with built(student(tmp_path, burn_in, **training)) as algorithm:
        learner = algorithm.learner_group._learner
        compute_loss = learner.compute_loss_for_module

        def spy(*, batch, fwd_out, **kwargs):
            obs = batch["obs"].numpy().astype(int)
            fwd_out["action_dist_inputs"].register_hook(lambda grad: seen.append((obs, grad.abs().sum(-1).numpy() > 0)))
            return compute_loss(batch=batch, fwd_out=fwd_out, **kwargs)

        learner.compute_loss_for_module = spy
        algorithm.train()
        assert algorithm.config.burnin_len == burn_in
    ((obs, has_gradient),) = seen
    every_step = [(eps_id, t) for eps_id, length in enumerate(LENGTHS) for t in range(length)]
    assert Counter(map(tuple, obs[has_gradient].tolist())) == Counter(every_step)
    for window, trained in zip(obs, has_gradient, strict=True):
        for place in np.flatnonzero(trained):
            eps_id, t = window[place]
            assert window[: place + 1].tolist() == [[eps_id, earlier] for earlier in range(t - place, t + 1)]
            assert place >= min(t, burn_in)


def test_a_burn_in_that_fills_the_window_is_refused(tmp_path):
    with built(student(tmp_path, 4)) as algorithm, pytest.raises(rlrecord.ConfigError, match=r"which is 4, found 4"):
        algorithm.train()
