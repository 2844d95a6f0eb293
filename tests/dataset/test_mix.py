"""A mix draws by weight, and only from datasets that mean the same."""

import collections
import inspect
import itertools
import pickle
import pickletools
import tracemalloc

import numpy as np
import pytest
from gymnasium import spaces

import rlrecord
from rlrecord.dataset.sampling.shares import Shares
from rlrecord.spaces.documents import space_to_json
from tests.dataset.test_sampler import obs_of, prefetch_threads
from tests.dataset.test_transitions import write_groups
from tests.dataset.test_unit_view import BOX, gaussian_steps, log_density, write

APART = 100_000


def numbered(path, source, rows, length, width=4):
    """A step's id tells its dataset."""
    groups = np.array_split(np.arange(rows), -(-rows // 100))
    ids = ((source * APART + i, i // length, i % length) for i in groups)
    return write_groups(path, ({"id": i, "eps_id": eps_id, "t": t, "obs": obs_of(i, width)} for i, eps_id, t in ids))


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    sizes = [(900, 30), (95, 5), (5, 5)]
    return [numbered(tmp_path_factory.mktemp("mix"), source, *size) for source, size in enumerate(sizes)]


def ids_of(batches):
    return np.concatenate([batch["id"] for batch in batches])


@pytest.mark.parametrize("seed", range(5))
def test_shares_stay_exact_whatever_the_sizes_of_batches(seed):
    rng = np.random.default_rng(seed)
    weights = rng.random(5) ** 4 * (np.arange(5) != seed)
    weights /= weights.sum()
    shares, given = Shares(weights.tolist()), np.zeros(5, int)
    for size in rng.integers(1, 8, 400).tolist():
        counts = shares.split(size)
        assert counts == Shares(weights.tolist(), int(given.sum())).split(size)
        given += counts
        assert min(counts) >= 0 and sum(counts) == size and not given[seed]
        assert np.abs(given - weights * given.sum()).max() <= 1.5


@pytest.mark.parametrize("way", [{}, {"memory_budget": 20_000}, {"memory_budget": 20_000, "shuffle": "stream"}])
def test_every_batch_has_the_shares_and_no_step_repeats_before_its_turn(three, way):
    sampler = rlrecord.mix(three, [2, 7, 1]).sampler(50, **way)
    batches = list(sampler)
    assert len(batches) == len(sampler) == 20 and sampler.in_memory == (not way)
    for batch in batches:
        assert np.bincount(batch["id"] // APART).tolist() == [10, 35, 5]
        assert np.array_equal(batch["obs"], obs_of(batch["id"]))
    times = collections.Counter(ids_of(batches).tolist())
    assert [{n for i, n in times.items() if i // APART == source} for source in range(3)] == [{1}, {7, 8}, {20}]
    # Each place in a batch has all the datasets in turn.
    assert all(len(set(place)) > 1 for place in np.array([batch["id"] // APART for batch in batches]).T[::10])


def test_a_weight_too_small_for_an_epoch_is_still_drawn(three):
    sampler = rlrecord.mix([three[2], three[1].filter(eps_id=0)], [0.99, 0.01]).sampler(1)
    assert np.count_nonzero(np.concatenate([ids_of(sampler) for _ in range(30)]) // APART == 1) == 3


def test_the_seed_and_the_epoch_decide_the_order(three):
    mixed = rlrecord.mix(three)
    sampler = mixed.sampler(64, seed=1)
    first, second = ids_of(sampler), ids_of(sampler)
    assert ids_of(mixed.sampler(64, seed=1, epochs=2)).tolist() == [*first, *second] != [*second, *first]
    resumed = pickle.loads(pickle.dumps(sampler))
    resumed.set_epoch(1)
    assert ids_of(resumed).tolist() == second.tolist() != ids_of(mixed.sampler(64, seed=2)).tolist()


@pytest.mark.parametrize("drop_last", [False, True])
def test_shards_are_disjoint_and_alike_and_share_only_a_dataset_that_is_too_small(three, drop_last):
    shards = [rlrecord.mix(three).sampler(12, rank=rank, world_size=7, drop_last=drop_last) for rank in range(7)]
    batches = list(map(list, shards))
    assert {*map(len, shards), *map(len, batches)} == {11 if drop_last else 12}
    ids = list(map(ids_of, batches))
    assert all(np.ptp(np.bincount(of_rank // APART, minlength=3)) <= 1 for of_rank in ids)
    assert not any(set(a[a < 2 * APART]) & set(b) for a, b in itertools.combinations(ids, 2))


def test_a_weight_is_a_share_of_the_windows(three):
    batches = list(rlrecord.mix(three[:2], [1, 3]).sampler(8, window=8, drop_last=True))
    assert len(batches) == (30 * 4 + 19) // 8
    for batch in batches:
        is_second = batch["id"][:, 0] >= APART
        assert is_second.sum() == 6 and (batch["mask"][is_second].sum(axis=1) == 5).all()
        assert (np.diff(batch["id"])[batch["mask"][:, 1:]] == 1).all()


def test_a_weight_is_a_share_of_the_steps_of_trajectories_however_long(three):
    batches = list(rlrecord.mix(three[:2], [0.7, 0.3]).sampler(100, unit="trajectory", epochs=4))
    assert np.mean(ids_of(batches) < APART) == pytest.approx(0.7, abs=0.01)
    assert len(ids_of(batches)) == pytest.approx(4 * 995, rel=0.02)
    assert sum(len(batch["id"]) < 100 for batch in batches) <= 4
    for batch in batches:
        assert batch["t"].tolist() == [t for length in batch["lengths"] for t in range(length)]


def test_the_datasets_share_one_budget(tmp_path):
    datasets = [numbered(tmp_path / str(source), source, 2000, 100, width=256) for source in range(3)]
    mixed, budget = rlrecord.mix(datasets), 4 * 2**20
    assert datasets[0].sampler(32, memory_budget=budget).in_memory
    sampler = mixed.sampler(32, memory_budget=budget)
    tracemalloc.start()
    try:
        assert all(np.array_equal(batch["obs"], obs_of(batch["id"], 256)) for batch in sampler)
        assert tracemalloc.get_traced_memory()[1] < budget and not sampler.in_memory
    finally:
        tracemalloc.stop()
    batches = iter(sampler)
    next(batches)
    batches.close()
    assert not prefetch_threads()


def test_workers_of_a_data_loader_keep_the_shares(three):
    from torch.utils.data import DataLoader

    dataset = rlrecord.mix(three[:2], [1, 4]).sampler(10, drop_last=True).to_torch()
    batches = list(DataLoader(dataset, batch_size=None, num_workers=2))
    assert len(batches) == 98 and all(int((batch["id"] < APART).sum()) == 2 for batch in batches)


def test_a_mix_opens_paths_shows_itself_and_pickles_as_plain_data(three, tmp_path):
    numbered(tmp_path, 3, 4, 2)
    mixed = rlrecord.mix(iter([tmp_path, three[1].filter(eps_id=0), three[0].filter(eps_id=-1)]), np.array([3, 1, 0]))
    assert mixed.weights == (0.75, 0.25, 0) and f"75% '{tmp_path}' (4 steps), 25% " in repr(mixed)
    names = {text for _, text, _ in pickletools.genops(pickle.dumps(mixed)) if str(text).startswith("rlrecord.")}
    assert names == {"rlrecord.dataset.sampling.mix"}
    assert ids_of(pickle.loads(pickle.dumps(mixed)).sampler(3)).tolist() == ids_of(mixed.sampler(3)).tolist()
    assert "9 steps an epoch" in repr(mixed.sampler(3))


def test_its_sampler_has_the_arguments_of_a_datasets():
    of_mix, of_dataset = (
        inspect.signature(cls.sampler).parameters.values() for cls in (rlrecord.Mix, rlrecord.Dataset)
    )
    assert [(p.name, p.kind, p.default) for p in of_mix] == [(p.name, p.kind, p.default) for p in of_dataset]


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1], "1 weights for 2 datasets"),
        ([1, -1], "Weight 1 is -1"),
        ([float("nan"), 1], "Weight 0 is nan"),
        ([1, float("inf")], "Weight 1 is inf"),
        (["1", 1], "Weight 0 is '1'"),
        ([0, 0], "Every weight is 0"),
        (0.7, "weights is a float"),
        ({0: 1, 1: 2}, "weights is a dict"),
    ],
)
def test_bad_weights_are_refused(three, weights, message):
    with pytest.raises(rlrecord.ConfigError, match=message):
        rlrecord.mix(three[:2], weights)


def test_what_cannot_give_its_share_is_refused(three):
    for datasets, message in ([], "empty"), ("path", "is a str"), ([three[0].filter(eps_id=-1)], "has no steps"):
        with pytest.raises(rlrecord.ConfigError, match=message):
            rlrecord.mix(datasets)
    assert list(rlrecord.mix(three).sampler(5000, drop_last=True)) == []
    with pytest.raises(rlrecord.ConfigError, match="too small for a batch of 5000"):
        next(iter(rlrecord.mix(three).sampler(5000, drop_last=True, epochs=None)))


both_ways = pytest.mark.parametrize("joined", [rlrecord.mix, rlrecord.open], ids=["mix", "open"])


@both_ways
def test_actions_in_both_units_come_in_the_envs_with_their_densities(tmp_path, joined):
    data = joined([write(tmp_path / str(units), gaussian_steps(units), units) for units in (True, False)])
    (batch,) = pickle.loads(pickle.dumps(data.sampler(40)))
    for name, expected in gaussian_steps(False).items():
        np.testing.assert_allclose(batch[name], expected[batch["t"]], rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(batch["action_logp"], log_density(batch["actions"], batch["action_dist_inputs"]), 1e-4)


@both_ways
def test_a_clipped_action_is_what_the_env_got_and_its_density_is_not_passed_off(tmp_path, joined):
    steps = {"actions": np.float32([[3, -5]]), "action_logp": np.float32([-9])}
    paths = [write(tmp_path / "a", steps, True), write(tmp_path / "b", steps, False, clipped_actions=True)]
    (batch,) = joined(paths).sampler(2, columns="actions")
    assert (
        sorted(batch["actions"].tolist()) == sorted(rlrecord.open(paths).env_actions().tolist()) == [[3, -4], [10, -4]]
    )
    with pytest.warns(rlrecord.RLRecordWarning, match="density of the action that was drawn beyond"):
        list(joined(paths).sampler(2))


def test_inputs_of_an_unknown_distribution_are_not_passed_off(tmp_path):
    paths = [write(tmp_path / str(units), gaussian_steps(units), units, distribution="Beta") for units in (True, False)]
    assert "action_dist_inputs" not in next(iter(rlrecord.mix(paths).sampler(2)))
    with pytest.raises(rlrecord.QueryError, match="those of a Beta"):
        rlrecord.mix(paths).sampler(2, columns="action_dist_inputs")
    with pytest.warns(rlrecord.RLRecordWarning, match="those of a Beta"):
        rlrecord.open(paths).sampler(2)


def described(path, policy_id="default_policy", transforms=None, **changes):
    stated = {"action_space": BOX, "observation_space": spaces.Box(0, 1, (3,))}
    policy = {key: space_to_json(space) for key in stated if (space := changes.pop(key, stated[key])) is not None}
    steps = {"t": [0], "obs": np.zeros((1, 3), np.float32), "actions": np.zeros((1, 2), np.float32), "rewards": [1.0]}
    if "action_space" in policy:
        policy["transforms"] = {"normalized_actions": True, **(transforms or {})}
    with rlrecord.Writer(path) as writer:
        writer.describe(policies={policy_id: policy})
        writer.write(steps | changes, policy_id=policy_id)
    return rlrecord.open(path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"action_space": None}, r"in unstated units \(dataset 1\).*Writer\(path, action_space"),
        ({"action_space": spaces.Box(-2, 2, (2,))}, "action spaces: .* from -2 to 2"),
        ({"observation_space": spaces.MultiDiscrete([2, 2, 2])}, "observation spaces"),
        ({"observation_space": None, "obs": np.zeros((1, 4))}, r"'obs' has different forms.*\[3\].*\[4\]"),
        ({"observation_space": None, "obs": np.zeros((1, 3), np.uint8)}, "floats .* whole numbers"),
        ({"observation_space": None, "obs": {"x": np.zeros((1, 3))}}, "floats .*; nested"),
        ({"transforms": {"observation_filter": "MeanStdFilter"}}, "through MeanStdFilter"),
        ({"transforms": {"clipped_rewards": True}}, "as their sign"),
        ({"transforms": {"n_step": 3}}, "n_step=3"),
        ({"transforms": {"actions_for_env": True}}, "a module or a connector"),
    ],
)
def test_what_cannot_be_reconciled_is_refused_unless_it_is_left_out(tmp_path, changes, message):
    mixed = rlrecord.mix([described(tmp_path / "a"), described(tmp_path / "b", "another_policy", **changes)])
    with pytest.raises(rlrecord.QueryError, match=message):
        mixed.sampler(2)
    assert len(list(mixed.sampler(2, columns="t"))) == 1


def test_a_column_that_only_some_have_is_no_default_and_is_refused_by_name(tmp_path):
    first = described(tmp_path / "a", vf_preds=[0.5], eps_id=[7])
    second = described(tmp_path / "b", obs=np.ones((1, 3)), eps_id=["x"], observation_space=spaces.Box(-9, 9, (3,)))
    (batch,) = rlrecord.mix([first, second]).sampler(2)
    assert list(batch) == ["t", "obs", "actions", "rewards", "eps_id"]
    assert batch["obs"].dtype == np.float64 and sorted(batch["eps_id"]) == ["7", "x"]
    with pytest.raises(rlrecord.QueryError, match=r"'vf_preds' of the mix is missing in 1 of the 1 steps of dataset 1"):
        rlrecord.mix([first, second]).sampler(2, columns=["obs", "vf_preds"])
    (batch,) = rlrecord.mix([first, second]).sampler(2, columns=["iteration", "policy_id"])
    assert batch["iteration"].mask.all() and set(batch["policy_id"]) == {"default_policy"}
