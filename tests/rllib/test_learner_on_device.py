"""The batches of real learners, moved onto the test device as they are handed to the recording."""

import copy

import pytest
import torch
import tree
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.sac import SACConfig

import rlrecord
from rlrecord.rllib.recording.learner import LearnerRecorder
from tests.rllib.test_learner import LSTM, WARM, ppo, run, small
from tests.support.late_device import LateDevice, OnDevice, on_device
from tests.support.same import assert_same

pytestmark = pytest.mark.usefixtures("ray_cluster")


def with_tensors(batch, convert):
    """A `MultiAgentBatch` with every tensor converted, those among its attributes too."""

    def converted(value):
        return tree.map_structure(lambda leaf: convert(leaf) if torch.is_tensor(leaf) else leaf, value)

    result = copy.copy(batch)
    result.policy_batches = {}
    for name, rows in batch.policy_batches.items():
        own = result.policy_batches[name] = type(rows)()
        dict.update(own, converted(dict(dict.items(rows))))
        vars(own).update(
            {key: convert(value) if torch.is_tensor(value) else value for key, value in vars(rows).items()}
        )
    return result


@pytest.mark.parametrize(
    "make",
    [
        ppo,
        lambda: ppo(model=LSTM),
        lambda: small(DQNConfig, n_step=2, **WARM),
        lambda: small(SACConfig, env_config={"continuous": True}, **WARM),
    ],
    ids=["ppo", "ppo-lstm", "dqn", "sac"],
)
def test_each_batch_takes_the_fast_path_and_reads_back_as_it_was_on_the_host(tmp_path, monkeypatch, make):
    device, on_host, expect = LateDevice(), [], LearnerRecorder.expect

    def expect_on_device(recorder, batch):
        on_host.append(with_tensors(batch, lambda tensor: tensor.numpy(force=True).copy()))
        expect(recorder, with_tensors(batch, on_device))

    monkeypatch.setattr(LearnerRecorder, "expect", expect_on_device)
    monkeypatch.setattr("rlrecord.storage.writer.Cuda", lambda: device)
    monkeypatch.setattr(OnDevice, "plain_copies", 0)
    run(make(), tmp_path)
    assert len(on_host) >= 2
    assert (device.sent, OnDevice.plain_copies) == (len(on_host), 0)
    assert_same(list(rlrecord.open(tmp_path).batches()), on_host)
