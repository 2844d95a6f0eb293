"""Remote learners, which read their own shards, or which Ray Data feeds."""

import numpy as np
import pytest
import torch
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.algorithms.cql import CQLConfig
from ray.rllib.algorithms.marwil import MARWILConfig
from ray.rllib.algorithms.marwil.torch.marwil_torch_learner import MARWILTorchLearner

import rlrecord
from rlrecord.dataset.scan import Scan
from rlrecord.rllib.replaying.new_stack.stream import shard_of
from tests.support.algorithms import built
from tests.support.students import agreement, recurrent_bc, small, steering_error, trained_module
from tests.support.teacher import Lesson, MemoryLesson, SteeringLesson, WideLesson, play, teach, write

pytestmark = pytest.mark.usefixtures("ray_cluster")


def keeping_learner():
    class KeepingLearner(MARWILTorchLearner):
        """Keeps what it trains on, and what its critic then makes of each `new_obs`."""

        def compute_losses(self, *, fwd_out, batch):
            for module_id, columns in batch.items():
                with torch.no_grad():
                    after = self.module[module_id].unwrapped().compute_values({"obs": columns["new_obs"]})
                kept = {key: value.numpy() for key, value in columns.items()} | {"after": after.numpy()}
                vars(self).setdefault("kept", {}).setdefault(module_id, []).append(kept)
            return super().compute_losses(fwd_out=fwd_out, batch=batch)

    return KeepingLearner


@pytest.mark.slow
@pytest.mark.parametrize("shuffle", ["exact", "stream"])
def test_two_learners_share_out_each_policys_steps_and_learn(tmp_path, shuffle):
    """`large` has more steps than the updates use, in four files, and more than the budget. `small` is repeated."""
    large = play(Lesson, 1200)
    large["truncateds"], large["terminateds"] = large["terminateds"], np.zeros(12_000, bool)
    for rows in np.array_split(np.arange(12_000), 4):
        write(tmp_path, {key: value[rows] for key, value in large.items()}, Lesson, policy_id="large")
    teach(tmp_path, WideLesson, 25, policy_id="small")
    config = small(MARWILConfig(), iterations=30, batch=64).learners(num_learners=2)
    config.training(gamma=0.5, learner_class=keeping_learner())
    with built(rlrecord.replay(config, tmp_path, memory_budget=2**20, shuffle=shuffle)) as algorithm:
        for _ in range(3):
            algorithm.train()
        kept = [result.get() for result in algorithm.learner_group.foreach_learner(lambda learner: learner.kept)]
        assert agreement(trained_module(algorithm, "large"), Lesson) > 0.9
        assert agreement(trained_module(algorithm, "small"), WideLesson) > 0.85

    assert [[len(batch["obs"]) for batch in by_module[key]] for by_module in kept for key in by_module] == [
        [64] * 90
    ] * 4
    row_of = {obs.tobytes(): row for row, obs in enumerate(large["obs"])}
    batches = [batch for by_module in kept for batch in by_module["large"]]
    rows = [np.array([row_of[obs.tobytes()] for obs in batch["obs"]]) for batch in batches]
    assert len(np.unique(rows)) == 2 * 90 * 64
    assert len(set(rows[0] // 3000)) > 1, "A batch mixes row groups."
    is_last = np.concatenate(rows) % 10 == 9
    targets, after = (np.concatenate([batch[key] for batch in batches])[is_last] for key in ("value_targets", "after"))
    assert after.max() > 1
    np.testing.assert_allclose(targets, 1 + 0.5 * after, rtol=1e-4)


@pytest.mark.parametrize("learners", [1, 2, 3, 7])
def test_shards_are_disjoint_equal_and_whole(tmp_path, learners):
    for episodes in (1, 30, 9):
        teach(tmp_path, episodes=episodes)
    chunks = Scan.open(tmp_path).chunks
    shards = [shard_of(chunks, rank, learners, seed=1) for rank in range(learners)]
    assert {sum(map(len, shard.values())) for shard in shards} <= {400 // learners, 400 // learners + 1}
    for chunk in chunks:
        assert sorted(row for shard in shards for row in shard.get(chunk.key, ())) == list(range(chunk.rows))


@pytest.mark.slow
def test_a_remote_recurrent_learner_goes_on_for_many_passes(tmp_path):
    config = recurrent_bc(iterations=40).learners(num_learners=1)
    with built(
        rlrecord.replay(config, teach(tmp_path, MemoryLesson, 20, fragment=3), memory_budget=500_000, shuffle="stream")
    ) as algorithm:
        for _ in range(2):
            algorithm.train()
        assert agreement(trained_module(algorithm), MemoryLesson) == 1


@pytest.mark.slow
def test_two_learners_need_no_other_setting(tmp_path):
    config = small(BCConfig()).learners(num_learners=2)
    with built(rlrecord.replay(config, teach(tmp_path))) as algorithm:
        for _ in range(30):
            algorithm.train()
        assert agreement(trained_module(algorithm), Lesson) > 0.9


@pytest.mark.slow
def test_two_learners_with_connectors_read_their_own_trajectories(tmp_path):
    config = small(MARWILConfig(), iterations=40).learners(num_learners=2)
    config.lambda_ = 0.5
    with built(rlrecord.replay(config, teach(tmp_path))) as algorithm:
        algorithm.train()
        assert agreement(trained_module(algorithm), Lesson) > 0.9


@pytest.mark.slow
def test_cql_on_a_remote_learner(tmp_path):
    config = small(CQLConfig(), iterations=120, batch=64).training(num_actions=2).learners(num_learners=1)
    with built(rlrecord.replay(config, teach(tmp_path, SteeringLesson))) as algorithm:
        algorithm.train()
        assert steering_error(trained_module(algorithm)) < 0.5
