"""A batch from `batches()` keeps its run, spaces and units in whatever writer it is given to."""

import gc

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.policy.sample_batch import MultiAgentBatch, concat_samples

import rlrecord
from rlrecord.spaces.documents import space_to_json
from rlrecord.storage import handouts
from tests.storage.test_meaning import TORQUE, footers
from tests.support.algorithms import built
from tests.support.footers import validate_footers
from tests.support.students import next_batch, small

SEEN = spaces.Box(-1, 1, (3,))


def recording(path, run="a", normalized=True, policies=("default_policy",), **transforms):
    """Two batches of six steps for each policy. Returns the dataset, and the actions that the env was given."""
    actions = np.random.default_rng(ord(run)).uniform(-1, 1, (2, 6, 1)).astype(np.float32)
    facts = {"observation_space": space_to_json(SEEN), "action_space": space_to_json(TORQUE)}
    facts["transforms"] = {"normalized_actions": normalized, **transforms}
    with rlrecord.Writer(path, run=run, metadata={"note": run}) as writer:
        writer.describe(run={"seed": ord(run)}, policies=dict.fromkeys(policies, facts))
        for rows in actions:
            for policy_id in policies:
                writer.write({"obs": rows.repeat(3, 1), "actions": rows, "rewards": rows[:, 0]}, policy_id=policy_id)
    return rlrecord.open(path), actions.reshape(12, 1) * (2 if normalized else 1)


@pytest.mark.parametrize("writer_class", [rlrecord.Writer, rlrecord.ParquetWriter])
@pytest.mark.parametrize(
    "pieces",
    [lambda b: [b], lambda b: [{**b, "rewards": b["rewards"] * 10}], lambda b: [b[:2], b[2:]]],
    ids=["whole", "other rewards", "slices"],
)
def test_the_copy_loop_keeps_the_run_and_the_units(tmp_path, writer_class, pieces):
    data, given = recording(tmp_path / "old", observation_filter="MeanStdFilter", n_step=3)
    with writer_class(tmp_path / "new") as writer:
        for batch in data.batches(plain=writer_class is rlrecord.Writer):
            for piece in pieces(batch):
                writer.write(piece)
    np.testing.assert_allclose(rlrecord.open(tmp_path / "new").env_actions(), given, atol=1e-6)
    ((old,), (new,)) = footers(tmp_path / "old"), footers(tmp_path / "new")
    assert (new.run, new.policy) == (old.run, old.policy)
    validate_footers(tmp_path / "new")


def test_policies_that_take_turns_share_a_segment(tmp_path):
    data, given = recording(tmp_path / "old", policies=("p", "q"))
    with rlrecord.ParquetWriter(tmp_path / "new") as writer:
        for batch in data.batches():
            writer.write(batch)
    assert len(footers(tmp_path / "new")) == 2
    np.testing.assert_allclose(rlrecord.open(tmp_path / "new").env_actions(), [*given, *given], atol=1e-6)


def test_two_runs_and_rows_of_ones_own_stay_apart(tmp_path):
    (a, given_a), (b, given_b) = recording(tmp_path / "a"), recording(tmp_path / "b", "b", normalized=False)
    with rlrecord.Writer(tmp_path / "new") as writer:
        for batch in [*a.batches(), *b.batches()]:
            writer.write(batch)
        writer.write({key: np.zeros_like(rows) for key, rows in batch.items()})
    described = [(footer.run_id, footer.run.get("seed"), bool(footer.policy)) for footer in footers(tmp_path / "new")]
    assert described == [("a", ord("a"), True), ("b", ord("b"), True), ("unnamed", None, False)]
    copied = rlrecord.open(tmp_path / "new").filter(run=["a", "b"])
    np.testing.assert_allclose(copied.env_actions(), [*given_a, *given_b], atol=1e-6)


def test_a_batch_of_two_runs_names_neither(tmp_path):
    first = {run: next(recording(tmp_path / run, run)[0].batches()) for run in "ab"}
    with rlrecord.ParquetWriter(tmp_path / "new") as writer, pytest.warns(rlrecord.RLRecordWarning, match="their run"):
        writer.write(MultiAgentBatch(first, 6))
    assert [footer.run_id for footer in footers(tmp_path / "new")] == ["unnamed"] * 2


@pytest.mark.parametrize("in_place", [False, True])
def test_a_changed_column_loses_only_what_was_said_of_it(tmp_path, in_place):
    data, given = recording(tmp_path / "old", observation_filter="MeanStdFilter")
    with rlrecord.Writer(tmp_path / "new", run="mine", action_space=TORQUE) as writer:
        for batch in data.batches():
            batch["actions"] = np.multiply(batch["actions"], 2, out=batch["actions"] if in_place else None)
            writer.write(batch)
    (footer,) = footers(tmp_path / "new")
    assert footer.transforms == {"normalized_actions": False, "observation_filter": "MeanStdFilter"}
    assert footer.run_id == "mine"
    np.testing.assert_array_equal(rlrecord.open(tmp_path / "new").env_actions(), given)


@pytest.mark.parametrize("take", [next, lambda batches: next(batches).copy(), lambda b: concat_samples(list(b))])
def test_normalised_actions_are_not_taken_for_the_envs(tmp_path, take):
    data, _ = recording(tmp_path / "old")
    with rlrecord.Writer(tmp_path / "new", action_space=TORQUE) as writer:
        with pytest.raises(rlrecord.BatchError, match=r"normalised .* env_actions\(\)"):
            writer.write(take(data.batches()))
        writer.write({"actions": data.env_actions()})
    assert len(rlrecord.open(tmp_path / "new")) == 12


@pytest.mark.parametrize(
    "change",
    [
        lambda batch: {key: rows[[4, 2, 5]] for key, rows in batch.items()},
        lambda batch: {**batch, "actions": np.where(np.arange(6)[:, None] < 2, np.float32(1), batch["actions"])},
    ],
    ids=["some rows", "some clipped"],
)
def test_nor_are_some_of_them(tmp_path, change):
    data, given = recording(tmp_path / "old")
    batch = next(data.batches())
    with rlrecord.Writer(tmp_path / "new", action_space=TORQUE) as writer:
        with pytest.raises(rlrecord.BatchError, match="env_actions"):
            writer.write(change(batch))
        writer.write(change({**batch, "actions": given[:6]}))


@pytest.mark.parametrize(("column", "env_side"), [("obs", "env_obs"), ("actions", "actions_for_env")])
def test_a_changed_column_is_not_hidden_by_the_envs_old_one(tmp_path, column, env_side):
    with rlrecord.Writer(tmp_path / "old") as writer:
        transforms = {"observation_filter": "Mine", "actions_for_env": True, "normalized_actions": False}
        writer.describe(policies={"default_policy": {"transforms": transforms}})
        writer.write({name: np.zeros(2) for name in ("obs", "env_obs", "actions", "actions_for_env")})
    (batch,) = rlrecord.open(tmp_path / "old").batches()
    changed = {**batch, column: np.ones(2)}
    with rlrecord.Writer(tmp_path / "new") as writer:
        with pytest.raises(rlrecord.BatchError, match=f"still has the old '{env_side}'"):
            writer.write(changed)
        writer.write(changed | {env_side: np.full(2, 2.0)})
        writer.flush()
        writer.write({name: rows for name, rows in changed.items() if name != env_side})
    copy = rlrecord.open(tmp_path / "new")
    assert (copy.env_observations() if column == "obs" else copy.env_actions()).tolist() == [2, 2, 1, 1]


def test_filtered_observations_are_not_taken_for_the_envs(tmp_path):
    data, _ = recording(tmp_path / "old", observation_filter="MeanStdFilter")
    writer = rlrecord.Writer(tmp_path / "new", observation_space=SEEN)
    with writer, pytest.raises(rlrecord.BatchError, match=r"MeanStdFilter.* env_observations\(\)"):
        writer.write(next(data.batches()))


def test_joined_batches_say_that_they_lose_their_units(tmp_path):
    data, _ = recording(tmp_path / "old")
    with rlrecord.Writer(tmp_path / "new") as writer, pytest.warns(rlrecord.RLRecordWarning, match="their units"):
        writer.write(concat_samples(list(data.batches())))
    assert footers(tmp_path / "new")[0].policy == {}


def test_an_episode_keeps_its_run_and_units(tmp_path):
    steps = {"observations": [0, 1], "actions": [np.float32([1.5])], "rewards": [0.5], "len_lookback_buffer": 0}
    with rlrecord.ParquetWriter(tmp_path / "old", run="a", action_space=TORQUE) as writer:
        writer.write(SingleAgentEpisode(**steps))
    with rlrecord.ParquetWriter(tmp_path / "new") as writer:
        writer.write(next(rlrecord.open(tmp_path / "old").batches()))
    (footer,) = footers(tmp_path / "new")
    assert (footer.run_id, footer.transforms) == ("a", {"normalized_actions": False})


def test_nothing_keeps_a_batch_alive(tmp_path):
    data, _ = recording(tmp_path)
    gc.collect()
    before = len(handouts._handouts)
    batches = list(data.batches())
    assert len(handouts._handouts) == before + 4
    del batches
    assert len(handouts._handouts) == before


def test_bc_gets_a_stated_datasets_actions_right_without_an_env(tmp_path):
    with rlrecord.Writer(tmp_path, observation_space=SEEN, action_space=TORQUE) as writer:
        writer.write({"obs": np.zeros((8, 3), np.float32), "actions": np.full((8, 1), 1.5, np.float32)})
    with built(rlrecord.replay(small(BCConfig(), batch=8), tmp_path)) as algorithm:
        assert next_batch(algorithm)["actions"].tolist() == [[0.75]] * 8


class LoggedPendulum(gym.Wrapper):
    given = []  # noqa: RUF012

    def __init__(self, config=None):
        super().__init__(gym.make("Pendulum-v1"))

    def step(self, action):
        self.given.append(action.copy())
        return super().step(action)


@pytest.mark.slow
def test_a_live_recording_keeps_its_true_units_whatever_it_is_told_and_so_does_its_copy(tmp_path):
    config = PPOConfig().environment(LoggedPendulum, disable_env_checking=True).env_runners(num_env_runners=0)
    config = rlrecord.record(config, tmp_path / "old", run="mine", action_space=TORQUE)
    with pytest.warns(rlrecord.RLRecordWarning, match="are normalised"), built(config) as algorithm:
        LoggedPendulum.given.clear()
        algorithm.env_runner.sample(num_timesteps=10)
    with rlrecord.ParquetWriter(tmp_path / "new") as writer:
        for batch in rlrecord.open(tmp_path / "old").batches():
            writer.write(batch)
    for name in ("old", "new"):
        np.testing.assert_allclose(rlrecord.open(tmp_path / name).env_actions(), LoggedPendulum.given, atol=1e-6)
        assert [footer.run_id for footer in footers(tmp_path / name)] == ["mine"]
