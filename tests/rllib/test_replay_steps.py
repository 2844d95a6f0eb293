"""What goes into a learner's batches: value targets computed by hand, epochs, seeds and columns."""

import itertools

import numpy as np
import pytest
import torch
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.algorithms.cql import CQLConfig
from ray.rllib.algorithms.marwil import MARWILConfig
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.utils.postprocessing.value_predictions import compute_value_targets

import rlrecord
from rlrecord.replaying.steps import full_batches, stretch_lengths
from rlrecord.storage.parquet.reading import ParquetFile
from tests.support.algorithms import built
from tests.support.students import module_of, next_batch, small
from tests.support.teacher import Lesson, MemoryLesson, SteeringLesson, play, teach, write

pytestmark = pytest.mark.usefixtures("ray_cluster")

#: Episode 1 terminates, episode 2 is truncated, and the recording stops within episode 3.
STEPS = {
    "eps_id": np.array([1, 1, 1, 2, 2, 2, 3, 3]),
    "t": np.array([0, 1, 2, 0, 1, 2, 0, 1]),
    "rewards": np.array([1, 2, 4, 8, 16, 32, 64, 128], np.float32),
    "terminateds": np.arange(8) == 2,
    "truncateds": np.arange(8) == 5,
    "obs": np.array([[row / 8, 0] for row in range(8)], np.float32),
    "new_obs": np.array(
        [[0.125, 0], [0.25, 0], [1, 1], [0.5, 0], [0.625, 0], [-1, 1], [0.875, 0], [1, -1]], np.float32
    ),
    "actions": np.arange(8) % 2,
}


def by_hand(after_2, after_3):
    """With gamma 0.5, given the values of what followed episodes 2 and 3."""
    return [3, 4, 4, 24 + after_2 / 8, 32 + after_2 / 4, 32 + after_2 / 2, 128 + after_3 / 4, 128 + after_3 / 2]


def write_fragments(path, *, without=()):
    """Two files in which the episodes are interleaved, and each is cut."""
    for rows in ([0, 3, 4, 6], [7, 1, 2, 5]):
        write(path, {key: value[rows] for key, value in STEPS.items() if key not in without}, Lesson, fragment=2)
    return path


def marwil(**options):
    return small(MARWILConfig(), batch=8, **options).training(gamma=0.5)


def value_of(module, obs):
    with torch.no_grad():
        return module.compute_values({"obs": torch.tensor([obs], dtype=torch.float32)}).item()


def raise_values(module):
    with torch.no_grad():
        list(module.vf.parameters())[-1].add_(100)


def targets(batch):
    """In the order of `STEPS`."""
    real = batch.get("loss_mask", np.ones(batch["value_targets"].shape, bool))
    return batch["value_targets"][real][np.argsort(batch["obs"][real][:, 0])]


def test_returns_span_fragments_and_only_termination_ends_them(tmp_path):
    with built(rlrecord.replay(marwil(), write_fragments(tmp_path))) as algorithm:
        module = module_of(algorithm)
        for _ in range(2):
            expected = by_hand(value_of(module, [-1, 1]), value_of(module, [1, -1]))
            np.testing.assert_allclose(targets(next_batch(algorithm)), expected, rtol=1e-5)
            raise_values(module)  # The next batch must come from the new weights.


def test_returns_without_episode_ids_or_step_numbers(tmp_path):
    write(tmp_path, {key: value for key, value in STEPS.items() if key not in ("eps_id", "t")}, fragment=2)
    with built(rlrecord.replay(marwil().environment(Lesson), tmp_path)) as algorithm:
        raise_values(module := module_of(algorithm))
        expected = by_hand(value_of(module, [-1, 1]), value_of(module, [1, -1]))
        np.testing.assert_allclose(targets(next_batch(algorithm)), expected, rtol=1e-5)


def test_without_new_obs_the_last_observation_is_valued_instead(tmp_path):
    with built(rlrecord.replay(marwil(), write_fragments(tmp_path, without=["new_obs"]))) as algorithm:
        raise_values(module := module_of(algorithm))
        last_2, last_3 = value_of(module, [0.625, 0]), value_of(module, [0.875, 0])
        expected = [3, 4, 4, 16 + last_2 / 4, 16 + last_2 / 2, last_2, 64 + last_3 / 2, last_3]
        np.testing.assert_allclose(targets(next_batch(algorithm)), expected, rtol=1e-5)


def test_recurrent_marwil_gets_returns_for_its_windows(tmp_path):
    config = marwil(use_lstm=True, lstm_cell_size=8, max_seq_len=2)
    with built(rlrecord.replay(config, write_fragments(tmp_path))) as algorithm:
        weights, bias = list(module_of(algorithm).vf.parameters())
        with torch.no_grad():
            weights.zero_(), bias.fill_(40)
        np.testing.assert_allclose(targets(next_batch(algorithm)), by_hand(40, 40), rtol=1e-5)
        assert np.isfinite(algorithm.train()["learners"]["default_policy"]["vf_loss"])


def rllib_bootstraps():
    """Whether a last reward of 1, followed by a value of 1, gets a target of 2."""
    return compute_value_targets(np.ones(2), np.array([1, 0]), np.array([0, 1]), np.array([0, 1]), 1, 1)[0] == 2


@pytest.mark.parametrize("policy_id", ["default_policy", "named"])
def test_td_lambda_goes_through_rllibs_connectors_with_whole_trajectories(tmp_path, policy_id):
    write(tmp_path, STEPS, Lesson, fragment=2, policy_id=policy_id)
    config = marwil()
    config.lambda_ = 0.5
    if policy_id == "named":
        config.multi_agent(policies={policy_id}, policy_mapping_fn=lambda *_, **__: policy_id)
    with built(rlrecord.replay(config, tmp_path)) as algorithm:
        raise_values(module := module_of(algorithm, policy_id))
        expected = np.zeros(8)
        for row in reversed(range(8)):
            after = 0 if row == 2 else value_of(module, STEPS["new_obs"][row].tolist())
            later = after if row in (2, 5, 7) else (after + expected[row + 1]) / 2
            expected[row] = STEPS["rewards"][row] + later / 2
        found = targets(next_batch(algorithm, policy_id))
        assert np.isfinite(algorithm.train()["learners"][policy_id]["vf_loss"])
    if not rllib_bootstraps():
        pytest.skip("This version of Ray computes TD(lambda) without the value of a trajectory's last observation.")
    np.testing.assert_allclose(found, expected, rtol=1e-4)


class FirstObservation(ConnectorV2):
    def __call__(self, *, batch, episodes, **kwargs):
        for episode in episodes:
            first = np.tile(episode.get_observations(0), (len(episode), 1))
            self.add_n_batch_items(batch, "obs", first, len(episode), episode)
        return batch


def test_a_learner_connector_of_the_users_sees_stitched_trajectories(tmp_path):
    config = small(BCConfig(), batch=20).training(learner_connector=lambda *_: FirstObservation())
    rlrecord.replay(config, teach(tmp_path, MemoryLesson, 20, fragment=3))
    with pytest.warns(rlrecord.RLRecordWarning, match="change the observations"), built(config) as algorithm:
        batch = next_batch(algorithm)
        assert len(batch["obs"]) == 20
        np.testing.assert_array_equal(batch["obs"], np.eye(2)[batch["actions"]])
        assert np.isfinite(algorithm.train()["learners"]["default_policy"]["total_loss"])


def numbered(path, count):
    obs = np.stack([np.arange(count), np.zeros(count)], axis=1).astype(np.float32)
    return write(path, {"obs": obs, "actions": np.zeros(count, int)}, Lesson)


def order_of(config, path, batches, **options):
    with built(rlrecord.replay(config, path, **options)) as algorithm:
        return np.concatenate([next_batch(algorithm)["obs"][:, 0] for _ in range(batches)]).astype(int).tolist()


@pytest.mark.parametrize("memory_budget", [None, 2000])
def test_batches_are_full_and_each_step_comes_once_in_an_epoch(tmp_path, memory_budget):
    order = order_of(small(BCConfig(), batch=100), numbered(tmp_path, 250), 5, memory_budget=memory_budget)
    assert sorted(order[:250]) == sorted(order[250:]) == list(range(250))
    assert order[:250] not in (order[250:], list(range(250)))


def test_the_seed_decides_the_order_and_is_by_default_the_configs(tmp_path):
    path = numbered(tmp_path, 250)
    first = order_of(small(BCConfig()).debugging(seed=5), path, 1)
    assert order_of(small(BCConfig()), path, 1, seed=5) == first
    assert order_of(small(BCConfig()).debugging(seed=5), path, 1, seed=6) != first


@pytest.mark.parametrize(
    ("make", "expected"),
    [(BCConfig, {"obs", "actions"}), (CQLConfig, {"obs", "actions", "rewards", "terminateds", "new_obs"})],
)
def test_only_the_needed_columns_are_decoded(tmp_path, monkeypatch, make, expected):
    steps = play(SteeringLesson, 20)
    write(tmp_path, steps | {"infos": np.full(200, {"a": 1}), "vf_preds": steps["rewards"]}, SteeringLesson)
    names, read = set(), ParquetFile.read
    monkeypatch.setattr(
        ParquetFile, "read", lambda file, group, wanted: names.update(wanted) or read(file, group, wanted)
    )
    with built(rlrecord.replay(small(make()), tmp_path)) as algorithm:
        algorithm.train()
    assert names == expected


def test_a_critic_gets_the_actions_that_the_env_got_and_truncation_is_not_termination(tmp_path):
    actions = np.array([-3, -1, -0.5, 0, 0.25, 0.5, 1, 2], np.float32)[:, None]
    write(tmp_path, STEPS | {"actions": actions}, SteeringLesson, transforms={"normalized_actions": True})
    with built(rlrecord.replay(small(CQLConfig(), batch=8), tmp_path)) as algorithm:
        batch = next_batch(algorithm)
    order = np.argsort(batch["obs"][:, 0])
    assert batch["actions"][order, 0].tolist() == [-1, -1, -0.5, 0, 0.25, 0.5, 1, 1]
    for key in ("rewards", "terminateds", "new_obs"):
        np.testing.assert_array_equal(batch[key][order], STEPS[key])


def test_a_filtered_dataset_gives_only_its_steps(tmp_path):
    teach(tmp_path, phase="train")
    write(tmp_path, STEPS, Lesson, phase="eval")
    with built(rlrecord.replay(small(BCConfig(), batch=16), rlrecord.open(tmp_path).filter(phase="eval"))) as algorithm:
        assert sorted(next_batch(algorithm)["obs"][:, 0]) == sorted([*STEPS["obs"][:, 0]] * 2)


def test_rows_that_a_learner_masked_are_left_out(tmp_path):
    write(tmp_path, STEPS | {"loss_mask": np.arange(8) < 4}, Lesson)
    with built(rlrecord.replay(small(BCConfig(), batch=8), tmp_path)) as algorithm:
        assert set(next_batch(algorithm)["obs"][:, 0]) == set(STEPS["obs"][:4, 0])


@pytest.mark.parametrize("sizes", [[4, 4, 1], [1], [3, 9, 2]])
def test_full_batches_keep_every_row_in_order(sizes):
    bounds = itertools.pairwise(itertools.accumulate(itertools.cycle(sizes), initial=0))
    batches = ({"obs": {"a": np.arange(start, stop)}, "b": -np.arange(start, stop)} for start, stop in bounds)
    for number, batch in enumerate(itertools.islice(full_batches(batches, 4), 10)):
        assert batch["obs"]["a"].tolist() == (-batch["b"]).tolist() == list(range(4 * number, 4 * number + 4))


def test_trajectories_are_cut_at_gaps_and_stay_apart_where_t_runs_on():
    lengths, t = np.array([4, 2]), np.array([0, 1, 5, 6, 7, 8])
    assert stretch_lengths(lengths, t).tolist() == [2, 2, 2]
    assert stretch_lengths(lengths, None).tolist() == [4, 2]
