"""N-step transitions and frame stacks, against what a loop over each env's own log gives."""

import itertools
import json
import pickle
import tracemalloc
import warnings

import gymnasium
import numpy as np
import pytest

import rlrecord
from rlrecord.dataset.chunk import Chunk
from rlrecord.dataset.sampling.frames import StackingBatcher

WAYS = {
    "in_memory": {},
    "buckets": {"memory_budget": 20_000},
    "stream": {"memory_budget": 20_000, "shuffle": "stream"},
}


def write_groups(path, batches, **options):
    """Each batch is a row group of its own, and there are several files."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rlrecord.storage.file_plan.ROW_GROUP_BYTES", 1)
        with rlrecord.Writer(path, **options) as writer:
            for number, batch in enumerate(batches):
                writer.write({k: v for k, v in batch.items() if k != "agent"}, agent_id=batch.get("agent"))
                if number % 3 == 2:
                    writer.flush()
    return rlrecord.open(path)


def observation(numbers):
    """`new_obs` is not the next `obs` here, so that a frame from the wrong column shows."""
    numbers = np.asarray(numbers)
    words = np.array([f"word {number}" for number in numbers.ravel()], object).reshape(numbers.shape)
    return {"position": (numbers[..., None] + np.arange(3)).astype(np.float32), "pair": (numbers, words)}


def played(rng, fragment):
    """The steps of two agents in three envs, which take turns of up to `fragment` steps."""
    steps, episodes = [], itertools.count()
    envs = [[next(episodes), 0, int(rng.integers(1, 25))] for _ in range(3)]
    while len(steps) < 240:
        for env in envs:
            eps_id, start, length = env
            stop, terminates = min(start + int(rng.integers(1, fragment + 1)), length), bool(rng.integers(2))
            for agent, t in itertools.product("ab", range(start, stop)):
                flags = {
                    "terminateds": t + 1 == length and terminates,
                    "truncateds": t + 1 == length and not terminates,
                }
                steps.append(
                    {"id": len(steps), "eps_id": eps_id, "agent": agent, "t": t, "rewards": rng.normal()} | flags
                )
            env[:] = [next(episodes), 0, int(rng.integers(1, 25))] if stop == length else [eps_id, stop, length]
    return steps


def write_played(path, steps, per_group):
    def batch(rows):
        columns = {name: np.array([step[name] for step in rows]) for name in rows[0]}
        return columns | {"obs": observation(columns["id"]), "new_obs": observation(-1 - columns["id"])}

    return write_groups(path, (batch(steps[start : start + per_group]) for start in range(0, len(steps), per_group)))


def brute_force(steps, n_step, gamma, frame_stack):
    """By each step's id, what its row of a batch should hold. Observations are given by their numbers."""
    by_key, rows = {(step["eps_id"], step["agent"], step["t"]): step for step in steps}, {}
    for (eps_id, agent, t), step in by_key.items():
        before, after = [], [step]
        while (eps_id, agent, t - len(before) - 1) in by_key:
            before.insert(0, by_key[eps_id, agent, t - len(before) - 1])
        while len(after) < (n_step or 1) and (eps_id, agent, t + len(after)) in by_key:
            after.append(by_key[eps_id, agent, t + len(after)])
        seen = [earlier["id"] for earlier in before + after]
        row = rows[step["id"]] = {name: after[-1][name] for name in ("terminateds", "truncateds")}
        row |= {"t": t, "obs": step["id"], "new_obs": -1 - seen[-1]}
        row["rewards"] = sum((gamma or 0) ** k * later["rewards"] for k, later in enumerate(after))
        if n_step:
            row["discount"] = 0 if row["terminateds"] else gamma ** len(after)
        if frame_stack:
            padding = [seen[0]] * frame_stack
            row["obs"] = (padding + seen[: len(before) + 1])[-frame_stack:]
            row["new_obs"] = [*padding, *seen, row["new_obs"]][-frame_stack:]
    return rows


def check(batches, expected):
    """Returns the ids of the steps."""
    ids = []
    for batch in batches:
        real = batch.get("mask", slice(None))
        rows = [expected[number] for number in batch["id"][real].tolist()]
        for name in rows[0]:
            values = np.array([row[name] for row in rows])
            if name.endswith("obs"):
                found, wanted = batch[name], observation(values)
                for leaf, wanted_leaf in zip(
                    [found["position"], *found["pair"]], [wanted["position"], *wanted["pair"]], strict=True
                ):
                    np.testing.assert_array_equal(leaf[real], wanted_leaf, strict=True)
                    assert leaf.flags.writeable and leaf.flags.c_contiguous
                assert "mask" not in batch or not found["position"][~real].any()
            else:
                np.testing.assert_allclose(batch[name][real], values, atol=1e-12)
        ids += batch["id"][real].tolist()
    return ids


@pytest.mark.filterwarnings("ignore:.*just after a gap")
@pytest.mark.parametrize("seed", [*range(1, 5), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(5, 30))])
def test_any_layout_filter_and_shard_gives_what_a_loop_over_the_log_does(tmp_path, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    fragment = [1, 4, 30][seed % 3]
    if fragment == 1 and seed % 2:  # As a large time-major recording is indexed.
        monkeypatch.setattr("rlrecord.dataset.trajectories.interleaving._LEAST_FRAGMENTS", 1)
        monkeypatch.setattr("rlrecord.dataset.trajectories.interleaving._BLOCK_ROWS", 50)
    steps = played(rng, fragment)
    data = write_played(tmp_path, steps, int(rng.integers(11, 70)))
    if rng.integers(2):
        steps = [step for step in steps if rng.random() < 0.85 and not 70 <= step["id"] < 140]
        data = data.filter(where={"id": [step["id"] for step in steps]})
    for way in WAYS.values():
        n_step, frame_stack = [(None, 4), (3, None), (2, 3), (50, 2), (1, 1), (None, 9)][rng.integers(6)]
        made = {"n_step": n_step, "gamma": n_step and 0.9, "frame_stack": frame_stack}
        unit = {} if n_step else [{}, {"window": 5}, {"unit": "trajectory"}][rng.integers(3)]
        ranks, expected = int(rng.integers(1, 3)), brute_force(steps, **made)
        shards = [
            data.sampler(24, seed, rank=r, world_size=ranks, epochs=2, **made, **unit, **way) for r in range(ranks)
        ]
        assert unit or [shard.in_memory for shard in shards] == [not way] * ranks
        assert sorted(check(itertools.chain(*shards), expected)) == sorted([*expected] * 2)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    steps = played(np.random.default_rng(0), 4)
    return write_played(tmp_path_factory.mktemp("whole"), steps, 40), steps


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_a_mix_and_a_pickled_sampler_make_them_too(whole, way):
    data, steps = whole
    made = {"n_step": 3, "gamma": 0.5, "frame_stack": 3}
    sampler = rlrecord.mix([data.filter(agent_id="a"), data.filter(agent_id="b")]).sampler(32, **made, **way)
    copy = pickle.loads(pickle.dumps(sampler))
    ids = check(sampler, brute_force(steps, **made))
    assert sorted(ids) == list(range(len(steps))) and check(copy, brute_force(steps, **made)) == ids


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("columns", [["new_obs.position"], ["obs.position"], ["obs.pair", "new_obs.position"]])
def test_columns_that_it_needs_are_read_but_not_given(whole, columns, way):
    data, steps = whole
    expected = brute_force(steps, 2, 0.5, 3)
    batch = next(iter(data.sampler(50, columns=["id", *columns], n_step=2, gamma=0.5, frame_stack=3, **way)))
    key = columns[-1].partition(".")[0]
    assert batch.keys() == {"id", "discount", *(name.partition(".")[0] for name in columns)}
    assert list(batch[key]) == ["position"]
    assert batch[key]["position"][..., 0].tolist() == [expected[i][key] for i in batch["id"]]
    assert batch["discount"].tolist() == [expected[i]["discount"] for i in batch["id"]]


def test_stacks_are_those_of_gymnasiums_wrapper(tmp_path):
    env = gymnasium.wrappers.FrameStackObservation(gymnasium.make("CartPole-v1", max_episode_steps=12), 4)
    log = []
    for eps_id in range(4):
        stack, _ = env.reset(seed=eps_id)
        for t in itertools.count():
            new_stack, _, terminated, truncated, _ = env.step(eps_id % 2 or t % 2)
            log.append((eps_id, t, stack, new_stack))
            stack = new_stack
            if terminated or truncated:
                break
    eps_id, t, stacks, new_stacks = map(np.array, zip(*log, strict=True))
    steps = {"id": np.arange(len(t)), "eps_id": eps_id, "t": t, "obs": stacks[:, -1], "new_obs": new_stacks[:, -1]}
    (batch,) = write_groups(tmp_path, [steps]).sampler(100, frame_stack=4)
    np.testing.assert_array_equal(batch["obs"], stacks[batch["id"]], strict=True)
    np.testing.assert_array_equal(batch["new_obs"], new_stacks[batch["id"]], strict=True)


def episode(rows=4, without=(), **columns):
    t = np.arange(rows)
    steps = {"eps_id": 0 * t, "t": t, "obs": t * 1.0, "new_obs": t + 1.0, "rewards": np.ones(rows, np.float32)}
    steps |= {"terminateds": t == rows - 1, "truncateds": t < 0} | columns
    return {name: column for name, column in steps.items() if name not in without}


def in_order(sampler):
    (batch,) = sampler
    return {name: column[np.argsort(batch["t"])].tolist() for name, column in batch.items()}


def test_a_time_limit_bootstraps_and_termination_does_not(tmp_path):
    ends = np.arange(4) == 3
    terminated = write_groups(tmp_path / "a", [episode(new_infos=[{"t": t} for t in range(4)])])
    truncated = write_groups(tmp_path / "b", [episode(terminateds=ends & False, truncateds=ends)])
    first, second = (in_order(data.sampler(4, n_step=3, gamma=0.5)) for data in (terminated, truncated))
    assert first["rewards"] == second["rewards"] == [1.75, 1.75, 1.5, 1] and first["new_obs"] == [3, 4, 4, 4]
    assert first["discount"] == [0.125, 0, 0, 0] and second["discount"] == [0.125, 0.125, 0.25, 0.5]
    assert first["terminateds"] == second["truncateds"] == [False, True, True, True]
    infos = in_order(terminated.sampler(4, columns=["t", "new_infos"], n_step=3, gamma=0.5))["new_infos"]
    assert [info["t"] for info in infos] == [2, 3, 3, 3]


def test_a_flag_within_an_episode_ends_a_transition_and_a_nan_stays_behind_it(tmp_path):
    data = write_groups(tmp_path, [episode(terminateds=np.arange(4) == 1, rewards=np.array([1, 1, np.nan, 1]))])
    found = in_order(data.sampler(4, n_step=10**30, gamma=0.5))
    np.testing.assert_array_equal(found["rewards"], [1.5, 1, np.nan, 1])
    assert found["discount"] == [0, 0, 0.25, 0.5]


def test_whole_rewards_are_summed_as_floats_and_a_column_of_flags_keeps_its_shape(tmp_path):
    steps = episode(rewards=np.ones((4, 1), np.int8), terminateds=np.arange(4)[:, None] == 3)
    found = in_order(write_groups(tmp_path, [steps]).sampler(4, n_step=2, gamma=0.5))
    assert found["rewards"] == [[1.5], [1.5], [1.5], [1]] and found["discount"] == [[0.25], [0.25], [0], [0]]


def test_a_stack_that_lacks_its_beginning_warns(tmp_path):
    data = write_groups(tmp_path, [episode(8)])
    with pytest.warns(rlrecord.RLRecordWarning, match="4 of the 6 steps .* just after a gap") as caught:
        sampler = data.filter(where={"t": [1, 2, 3, 5, 6, 7]}).sampler(8, frame_stack=3)
    assert caught[0].filename == __file__
    assert in_order(sampler)["obs"] == [[1, 1, 1], [1, 1, 2], [1, 2, 3], [5, 5, 5], [5, 5, 6], [5, 6, 7]]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        data.filter(where={"t": [0, 1, 2]}).sampler(8, frame_stack=3)
        assert list(data.filter(where={"t": 99}).sampler(8, frame_stack=3, n_step=2, gamma=1)) == []


N_STEP = {"n_step": 2, "gamma": 0.9}
CONVERTED, THREE_STEP = (
    {"run": {"source": "converted"}},
    {"policies": {"default_policy": {"transforms": {"n_step": 3}}}},
)


@pytest.mark.parametrize(
    ("steps", "described", "options", "message"),
    [
        (episode(), {}, {"n_step": 2}, "needs gamma"),
        (episode(), {}, {"gamma": 0.9}, "needs n_step"),
        (episode(), {}, {"n_step": 0, "gamma": 0.9}, "n_step is 0"),
        (episode(), {}, {"n_step": 2, "gamma": float("nan")}, "gamma is nan"),
        (episode(), {}, {"frame_stack": 1.5}, "frame_stack is 1.5"),
        (episode(), {}, N_STEP | {"window": 2}, "Leave out n_step, or window"),
        (episode(), {}, N_STEP | {"unit": "trajectory"}, "Leave out n_step, or unit"),
        (episode(), {}, {"frame_stack": 2, "columns": "rewards"}, "stacks 'obs' and 'new_obs'"),
        (episode(discount=np.ones(4)), {}, N_STEP, "their own 'discount'"),
        (episode(without=["new_obs"]), {}, N_STEP, "needs 'new_obs' in every step"),
        (episode(without=["obs"]), {}, {"frame_stack": 2}, "needs 'obs' in every step"),
        (episode(new_obs=np.ones((4, 2))), {}, {"frame_stack": 2}, "begins with frames of 'obs'"),
        (episode(rewards=list("abcd")), {}, N_STEP, "not numbers"),
        ({"obs": np.ones(4)}, {}, {"frame_stack": 2}, "must stop where an episode does"),
        (episode(without=["terminateds", "truncateds"], dones=np.ones(4, bool)), {}, N_STEP, "has only 'dones'"),
        (episode(without=["truncateds"]), CONVERTED, N_STEP, "may be their 'dones'"),
        (episode(), THREE_STEP, N_STEP, "span 3 steps already"),
        (episode(), THREE_STEP, {"frame_stack": 2}, "without 'new_obs'"),
        (episode(20, new_obs=np.minimum(np.arange(20) + 3.0, 20)), CONVERTED, N_STEP, "span 3 steps already"),
        (episode(), {"run": {"source": "learner"}}, {"frame_stack": 2}, "a learner's batches"),
    ],
)
def test_what_would_take_a_guess_is_refused(tmp_path, steps, described, options, message):
    with rlrecord.Writer(tmp_path) as writer:
        writer.describe(**described)
        writer.write(steps)
    with pytest.raises(rlrecord.RLRecordError, match=message):
        rlrecord.open(tmp_path).sampler(2, **options)


def test_converted_single_steps_are_taken(tmp_path):
    with rlrecord.Writer(tmp_path) as writer:
        writer.describe(**CONVERTED)
        writer.write(episode(20))
    assert in_order(rlrecord.open(tmp_path).sampler(20, **N_STEP))["new_obs"][:2] == [2, 3]


def test_converting_old_json_does_not_make_its_dones_terminations(tmp_path):
    steps = {
        "type": "SampleBatch",
        "eps_id": [1, 1],
        "obs": [[0.0], [1.0]],
        "new_obs": [[1.0], [2.0]],
        "actions": [0, 1],
    }
    (tmp_path / "output.json").write_text(json.dumps(steps | {"rewards": [1.0, 1.0], "dones": [False, True]}) + "\n")
    rlrecord.convert(tmp_path / "output.json", tmp_path / "data")
    with pytest.raises(rlrecord.QueryError, match="may be their 'dones'"):
        rlrecord.open(tmp_path / "data").sampler(2, **N_STEP)


def frames_of(numbers):
    frames = np.zeros((*np.shape(numbers), 2048), np.int16)
    frames[..., :8] = np.asarray(numbers)[..., None]
    return frames


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """16 MiB of steps in episodes of 130, whose frames compress well."""
    batches = (
        {"id": ids, "eps_id": ids // 130, "t": ids % 130, "obs": frames_of(ids), "new_obs": frames_of(ids + 1)}
        | {"rewards": ids * 1.0, "terminateds": ids % 130 == 129}
        for ids in np.arange(2000).reshape(-1, 50)
    )
    return write_groups(tmp_path_factory.mktemp("images"), batches)


@pytest.mark.parametrize(
    ("budget", "shuffle", "ranks", "holds_frames"),
    [(24, "exact", 1, True), (6, "exact", 1, True), (6, "exact", 2, True), (10, "stream", 1, False)],
)
def test_frames_are_held_once_within_the_budget(images, budget, shuffle, ranks, holds_frames):
    options = {"n_step": 3, "gamma": 0.9, "frame_stack": 4, "shuffle": shuffle, "world_size": ranks}
    sampler = images.sampler(8, memory_budget=budget * 2**20, **options)
    tracemalloc.start()
    try:
        for batch in sampler:
            first = batch["id"][:, None] // 130 * 130
            last = np.minimum(batch["id"][:, None] + 2, np.minimum(first + 129, 1999))
            assert np.array_equal(batch["obs"], frames_of(np.maximum(batch["id"][:, None] + np.arange(-3, 1), first)))
            assert np.array_equal(batch["new_obs"], frames_of(np.maximum(last + np.arange(-2, 2), first)))
        assert tracemalloc.get_traced_memory()[1] < budget * 2**20
    finally:
        tracemalloc.stop()
    assert sampler.in_memory == isinstance(sampler._batcher, StackingBatcher) == holds_frames


def test_a_pass_decodes_each_row_group_once(images, monkeypatch):
    sampler, decoded, numpy = images.sampler(64, n_step=5, gamma=0.9, memory_budget=6 * 2**20), [], Chunk.numpy
    monkeypatch.setattr(Chunk, "numpy", lambda chunk, names: decoded.append(chunk.key) or numpy(chunk, names))
    batch = next(iter(sampler))
    last = np.minimum(batch["id"] + 4, np.minimum(batch["id"] // 130 * 130 + 129, 1999))
    assert sampler.in_memory and np.array_equal(batch["new_obs"], frames_of(last + 1))
    assert len(set(decoded)) == 40 and len(decoded) <= 42  # The first is tried for compression, with its neighbour.
