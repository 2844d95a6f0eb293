"""What a learner really gets of a `Mix`, on both API stacks."""

import numpy as np
import pytest
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.marwil import MARWILConfig
from ray.rllib.connectors.env_to_module import MeanStdFilter

import rlrecord
from rlrecord.dataset.sampling.sampler import Sampler
from tests.release.test_checkpoints import CHECKPOINTED, names_in
from tests.rllib.test_replay_validation import values_of
from tests.support.algorithms import built
from tests.support.scripted import quick_connectors  # noqa: F401
from tests.support.stacks import Roomy, both_stacks, offline, train_batch
from tests.support.students import recurrent_bc
from tests.support.teacher import Lesson, MemoryLesson, SteeringLesson, WideLesson, play, teach, write

pytestmark = pytest.mark.usefixtures("ray_cluster")

#: What a step's `obs[0]` says of its dataset.
SMALL, LARGE = 1, 2


def marked(mark, episodes, lesson=Lesson, **columns):
    """Episodes whose ids begin at 0 whatever the mark. `obs[1]` numbers the steps."""
    steps = play(lesson, episodes)
    rows = np.arange(len(steps["t"]))
    obs = np.stack([np.full(len(rows), mark), rows], axis=1).astype(np.float32)
    constants = {key: np.full(len(rows), value) for key, value in columns.items()}
    return steps | {"obs": obs, "new_obs": obs + np.float32([0, 1]), "rewards": obs[:, 0]} | constants


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """70% from 70 steps of terminated episodes, and 30% from 600 steps of truncated ones."""
    folder = tmp_path_factory.mktemp("mix")
    large = marked(LARGE, 60)
    large["terminateds"], large["truncateds"] = large["truncateds"], large["terminateds"]
    paths = write(folder / "small", marked(SMALL, 7), Roomy), write(folder / "large", large, Roomy)
    return rlrecord.mix([*paths, teach(folder / "unread", WideLesson, 1)], weights=[7, 3, 0])


@both_stacks
def test_each_batch_has_the_weights_and_each_dataset_its_own_epochs_also_after_a_restore(stack, mixed, tmp_path):
    with built(offline(stack).offline_data(input_=rlrecord.input_from(mixed))) as algorithm:
        algorithm.train()
        algorithm.save(str(tmp_path))
    assert {module for module, _ in names_in(tmp_path)} == {CHECKPOINTED}
    restored = Algorithm.from_checkpoint(str(tmp_path))
    obs = np.array([train_batch(restored)["obs"] for _ in range(50)])
    restored.stop()
    assert obs.shape == (50, 40, 2) and ((obs[..., 0] == SMALL).sum(axis=1) == 28).all()
    assert sorted(obs[obs[..., 0] == LARGE, 1]) == list(range(600))
    assert np.bincount(obs[obs[..., 0] == SMALL, 1].astype(int)).tolist() == [20] * 70
    if stack == "old":  # It takes minibatches in order.
        assert (obs[:, :20, 0] == SMALL).mean() == pytest.approx(0.7, abs=0.06)


@both_stacks
def test_a_weight_too_small_for_one_batch_is_carried_over(stack, mixed):
    with built(rlrecord.replay(offline(stack, batch=5), rlrecord.mix(mixed.datasets[:2], [2, 98]))) as algorithm:
        assert sum((train_batch(algorithm)["obs"][:, 0] == SMALL).sum() for _ in range(40)) == 4


@pytest.mark.parametrize("kind", ["new", "old", "episodes"])
def test_marwils_returns_stay_in_their_dataset_and_bootstrap_from_it(kind, mixed):
    config = offline("old" if kind == "old" else "new", MARWILConfig, gamma=0.5)
    if kind == "episodes":
        config.lambda_ = 1 - 1e-9
    with built(rlrecord.replay(config, mixed)) as algorithm:
        batches = [train_batch(algorithm) for _ in range(15)]
        obs, found, is_step = (
            np.concatenate([batch.get(key, np.ones(len(batch["obs"]), bool)) for batch in batches])
            for key in ("obs", "advantages" if kind == "old" else "value_targets", "loss_mask")
        )
        mark, left = obs[is_step, 0], 10 - obs[is_step, 1] % 10
        final = values_of(algorithm, np.stack([mark, obs[is_step, 1] + left], axis=1))
    expected = mark * (2 - 2 * 0.5**left) + (mark == LARGE) * 0.5**left * final
    checked = (mark == SMALL) | (kind != "episodes")  # RLlib's own bootstrap differs between its versions.
    np.testing.assert_allclose(found[is_step][checked], expected[checked], atol=1e-4)
    assert (mark == SMALL).mean() == pytest.approx(0.7, abs=0.02)


def test_windows_stay_in_their_episode_and_the_weights_are_shares_of_steps(mixed, tmp_path):
    short = write(tmp_path, marked(SMALL, 7, MemoryLesson), MemoryLesson)
    with built(rlrecord.replay(recurrent_bc(batch=50), rlrecord.mix([short, mixed.datasets[1]], [1, 4]))) as algorithm:
        batches = [train_batch(algorithm) for _ in range(24)]
    windows = [obs[mask] for batch in batches for obs, mask in zip(batch["obs"], batch["loss_mask"], strict=True)]
    assert {(window[0, 0], len(window)) for window in windows} == {(SMALL, 5), (LARGE, 8), (LARGE, 2)}
    assert all((np.diff(window, axis=0) == [0, 1]).all() for window in windows)
    assert (np.concatenate(windows)[:, 0] == SMALL).mean() == pytest.approx(0.2, abs=0.01)


@both_stacks
def test_fitted_statistics_are_those_of_the_weighted_steps(stack, mixed):
    config = offline(stack)
    if stack == "new":
        config.env_runners(env_to_module_connector=lambda *_: MeanStdFilter())
    else:
        config.env_runners(observation_filter="MeanStdFilter")
    with built(rlrecord.replay(config, mixed)) as algorithm:
        marks = np.sort(train_batch(algorithm)["obs"][:, 0])
    expected = (np.repeat([SMALL, LARGE], [28, 12]) - 1.3) / np.sqrt(0.7 * 0.3)
    np.testing.assert_allclose(marks, expected, atol=0.005)


@both_stacks
def test_the_datasets_share_the_memory_budget_by_size(stack, mixed, monkeypatch):
    budgets, init = [], Sampler.__init__

    def noting(sampler, scan, *args, **options):
        budgets.append((scan.rows, options["memory_budget"]))
        init(sampler, scan, *args, **options)

    monkeypatch.setattr(Sampler, "__init__", noting)
    with built(rlrecord.replay(offline(stack), mixed, memory_budget=670_000)) as algorithm:
        train_batch(algorithm)
    assert budgets == [(70, pytest.approx(70_000, abs=1)), (600, pytest.approx(600_000, abs=1))]


def steering(path, mark, normalized):
    """Every action is 17.5 in the env's units, which is 0.5 once it is normalised."""
    steps = marked(mark, 2, SteeringLesson) | {"actions": np.full((20, 1), 17.5 if normalized is False else 0.5, "f4")}
    return write(path, steps, SteeringLesson, transforms={"normalized_actions": normalized})


@both_stacks
@pytest.mark.parametrize("is_mix", [True, False], ids=["mix", "one dataset"])
@pytest.mark.parametrize("normalize", [True, False])
def test_actions_in_different_known_units_are_converted(stack, is_mix, normalize, tmp_path):
    paths = [steering(tmp_path / "a", SMALL, True), steering(tmp_path / "b", LARGE, False)]
    config = offline(stack).environment(normalize_actions=normalize)
    with built(rlrecord.replay(config, rlrecord.mix(paths) if is_mix else paths)) as algorithm:
        batch = train_batch(algorithm)
    assert set(batch["obs"][:, 0]) == {SMALL, LARGE}
    np.testing.assert_allclose(batch["actions"], np.full((40, 1), 0.5 if normalize else 17.5), rtol=1e-6)


@both_stacks
@pytest.mark.filterwarnings("ignore:Neither .* says whether the actions are normalised")
def test_unstated_units_are_refused_until_the_config_states_them(stack, tmp_path):
    data = rlrecord.mix([steering(tmp_path / "a", SMALL, None), steering(tmp_path / "b", LARGE, False)])
    with pytest.raises(rlrecord.ConfigError, match=r"known units.*/a does not say.*normalized_actions"):
        rlrecord.replay(offline(stack), data).build_algo()
    config = offline(stack).offline_data(input_config={"normalized_actions": True})
    with built(rlrecord.replay(config, data)) as algorithm:
        np.testing.assert_allclose(train_batch(algorithm)["actions"], np.full((40, 1), 0.5), rtol=1e-6)


@both_stacks
def test_what_cannot_be_reconciled_is_refused(stack, mixed, tmp_path):
    def refusal(other, config=None):
        with pytest.raises(rlrecord.ConfigError) as caught:
            rlrecord.replay(config or offline(stack), rlrecord.mix([mixed.datasets[0], other])).build_algo()
        return str(caught.value)

    assert "(3,)" in refusal(mixed.datasets[2])
    clipped = teach(tmp_path / "clipped", Lesson, 1, transforms={"clipped_rewards": True})
    assert "clipped has clip_rewards=True" in refusal(clipped, offline(stack, MARWILConfig))
    named = offline(stack).multi_agent(policies={"default_policy", "b"}, policy_mapping_fn=lambda *_, **__: "b")
    assert "Each dataset of a mix needs steps" in refusal(teach(tmp_path / "b", Lesson, 1, policy_id="b"), named)
    with pytest.warns(rlrecord.RLRecordWarning, match="went through 'Squash'"):
        squashed = teach(tmp_path / "squashed", Lesson, 1, transforms={"observation_filter": "Squash"})
        assert "observations of one kind" in refusal(squashed)


def test_the_old_stack_tells_apart_neighbours_from_two_datasets_with_one_id(mixed):
    twins = rlrecord.mix([dataset.filter(eps_id=0) for dataset in mixed.datasets[:2]])
    with built(offline("old").offline_data(input_=rlrecord.input_from(twins, unit="trajectory"))) as bc:
        assert list(map(len, bc.env_runner.input_reader.next().split_by_episode("eps_id"))) == [10] * 4


def test_a_reader_of_a_mix_needs_a_worker(mixed):
    with pytest.raises(rlrecord.ConfigError, match=r"mix's own sampler\(\)"):
        rlrecord.ParquetReader(mixed)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["exact", "stream", "old"])
def test_remote_readers_each_mix_their_own_shards(kind, mixed):
    def of_learner(learner):
        return [learner._rlrecord_feed.columns()["default_policy"]["obs"].numpy() for _ in range(25)]

    config = offline("old", batch=80).env_runners(num_env_runners=2) if kind == "old" else offline("new")
    config.learners(num_learners={"exact": 2, "stream": 1, "old": 0}[kind])
    with built(rlrecord.replay(config, mixed, shuffle="stream" if kind == "stream" else None)) as algorithm:
        if kind == "old":
            shards = algorithm.env_runner_group.foreach_env_runner(
                lambda worker: [worker.input_reader.next()["obs"] for _ in range(25)], local_env_runner=False
            )
        else:
            algorithm.offline_data.sample(40, return_iterator=True)
            shards = [result.get() for result in algorithm.learner_group.foreach_learner(of_learner)]
        algorithm.train()
    obs = np.array(shards)
    assert ((obs[..., 0] == SMALL).sum(axis=-1) == 28).all()
    assert kind == "stream" or sorted(obs[obs[..., 0] == LARGE, 1]) == list(range(600))
