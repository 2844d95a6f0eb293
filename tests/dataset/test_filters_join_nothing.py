"""No filter joins steps that the whole dataset keeps apart, judged by what the generator knows of each step."""

import contextlib
import itertools
import random
from typing import NamedTuple

import numpy as np
import pytest

import rlrecord
from rlrecord.storage.parquet.reading import ParquetFile

#: Each way of writing that tells the episodes apart: the kind of `eps_id`, and whether it has `t` and end flags.
KEYS = [
    ("slot", True, True),
    ("slot", True, False),
    ("slot", False, True),
    ("unique", True, True),
    ("unique", False, False),
    (None, True, False),
    (None, False, True),
]


class Step(NamedTuple):
    trajectory: int
    t: int
    ends: bool


def generate(path, rng, ids, has_t, has_flags):
    """Write vector envs whose steps have their numbers as rewards. Returns the truth for each number."""
    truth, counter = {}, itertools.count(1)
    envs, agents = rng.randint(1, 3) if ids else 1, rng.randint(1, 2)
    is_time_major, policies = rng.random() < 0.5, rng.choice([["p", "p"], ["p", "q"]])
    run = rng.choice([{}, {"source": "env_runner", "api_stack": "old"}])
    states = {}

    def step(writer, phase, env, agent):
        key = writer, phase, env, agent
        trajectory, t, length = states.get(key) or (next(counter), 0, rng.choice([1, 3, 5, 6, 6, 6]))
        states[key] = (trajectory, t + 1, length) if t + 1 < length else None
        number = len(truth) + 1
        truth[number] = Step(trajectory, t, has_flags and t + 1 == length)
        row = {"rewards": float(number), "obs": 10 * trajectory + t, "new_obs": 10 * trajectory + t + 1}
        row |= {"eps_id": env if ids == "slot" else trajectory} if ids else {}
        return row | ({"t": t} if has_t else {}) | ({"terminateds": t + 1 == length} if has_flags else {})

    with contextlib.ExitStack() as stack:
        writers = [stack.enter_context(rlrecord.Writer(path)) for _ in range(rng.randint(1, 2))]
        for writer in writers:
            writer.describe(run=run | {"id": rng.choice("ab")})
        for iteration, writer, phase in itertools.product(range(4), writers, ["train", "eval"]):
            if phase == "eval" and rng.random() < 0.5:
                continue
            for policy in dict.fromkeys(policies[:agents]):
                seats = [(env, agent) for env in range(envs) for agent in range(agents) if policies[agent] == policy]
                steps = rng.choice([2, 4, 6])
                order = seats * steps if is_time_major else [seat for seat in seats for _ in range(steps)]
                rows = [step(writer, phase, *seat) for seat in order]
                columns = {name: [row[name] for row in rows] for name in rows[0]}
                agent_ids = [agent for _, agent in order]
                writer.write(columns, policy_id=policy, agent_id=agent_ids, phase=phase, iteration=iteration)
            if rng.random() < 0.4:
                writer.flush()
    return truth


def narrowings(data, rng, has_ids):
    kept = [number for number in range(len(data) + 1) if rng.random() < 0.5]
    by_name = {
        "iteration": lambda data: data.filter(iteration=rng.choice([1, 2, -1])),
        "iterations": lambda data: data.filter(iteration=rng.sample(range(4), 2)),
        "phase": lambda data: data.filter(phase="train"),
        "agent": lambda data: data.filter(agent_id=0),
        "policy": lambda data: data.filter(policy_id="p"),
        "where": lambda data: data.filter(where={"rewards": kept}),
        "complete": lambda data: data.filter(complete=False),
        "return": lambda data: data.filter(min_return=len(kept) * 3),
        "split": lambda data: data.split(0.5)[0] if data.summary()["eps_id"].nunique(dropna=False) > 1 else data,
        "run": lambda data: data.filter(run=-1) if len(data) else data,
    }
    if has_ids:
        by_name["eps_id"] = lambda data: data.filter(eps_id=[0, 2, 3, 5])
    yield "nothing", data
    for name in ("iteration", "where"):
        yield name, by_name[name](data)
    for _ in range(2):
        first, second = rng.sample(list(by_name), 2)
        yield f"{first}, {second}", by_name[second](by_name[first](data))


def check_every_reader(data, truth):
    numbers = data.to_numpy("rewards")["rewards"].astype(int).tolist() if len(data) else []
    by_trajectory = {}
    for number in sorted(numbers):
        by_trajectory.setdefault(truth[number].trajectory, []).append(number)
    trajectories = sorted(by_trajectory.values())
    stretches = [
        [number for _, number in stretch]
        for steps in trajectories
        for _, stretch in itertools.groupby(enumerate(steps), lambda pair: truth[pair[1]].t - pair[0])
    ]
    windows = sorted(stretch[start : start + 3] for stretch in stretches for start in range(0, len(stretch), 3))

    summary = data.summary()
    assert sorted(summary[["return", "length", "first_t", "complete"]].itertuples(index=False, name=None)) == sorted(
        (sum(steps), len(steps), truth[steps[0]].t, truth[steps[-1]].ends and truth[steps[-1]].t + 1 == len(steps))
        for steps in trajectories
    )
    episodes = [episode["rewards"].tolist() for episode in data.episodes("rewards")]
    assert sorted(episodes) == trajectories
    assert list(map(sum, episodes)) == summary["return"].tolist()
    if not numbers:
        return

    def unpadded(batches):
        return sorted(row[mask].tolist() for b in batches for row, mask in zip(b["rewards"], b["mask"], strict=True))

    assert unpadded([data.windows(3, columns="rewards")]) == windows
    assert unpadded(data.sampler(64, window=3, columns="rewards", prefetch=0)) == windows
    batches = data.sampler(64, unit="trajectory", columns="rewards", prefetch=0)
    sampled = [steps.tolist() for b in batches for steps in np.split(b["rewards"], np.cumsum(b["lengths"])[:-1])]
    assert sorted(sampled) == trajectories
    to_go = {number: sum(stretch[place:]) for stretch in stretches for place, number in enumerate(stretch)}
    assert data.discounted_returns(1).tolist() == [to_go[number] for number in numbers]


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 12))])
@pytest.mark.parametrize("keys", KEYS, ids=str)
def test_no_filter_joins_what_the_whole_keeps_apart(tmp_path, keys, seed):
    rng, path = random.Random(f"{keys}{seed}"), tmp_path / "run"
    truth = generate(path, rng, *keys)
    assert rlrecord.verify(path).problems == []
    if seed % 3 == 1:
        rlrecord.compact(path, path := tmp_path / "compacted")
    for name, data in narrowings(rlrecord.open(path), rng, has_ids=keys[0] is not None):
        print("filtered by", name)
        check_every_reader(data, truth)


def write_slot(path, cuts, length=30, flags=1, **run):
    """One env's episodes under the id 0, cut into an iteration and a file at each of these steps."""
    with rlrecord.Writer(path) as writer:
        writer.describe(run=run)
        for iteration, (start, stop) in enumerate(itertools.pairwise(cuts)):
            step = np.arange(start, stop)
            t = step % length
            writer.write({"eps_id": 0 * t, "t": t, "terminateds": t >= length - flags}, iteration=iteration)
            writer.flush()
    return rlrecord.open(path)


@pytest.mark.parametrize("run", [{}, {"source": "env_runner", "api_stack": "old"}])
def test_the_end_of_one_episode_and_the_start_of_the_next_stay_apart(tmp_path, run):
    summary = write_slot(tmp_path, [0, 20, 50, 60], **run).filter(iteration=1).summary()
    assert summary[["first_t", "length", "complete"]].to_numpy().tolist() == [[20, 10, False], [0, 20, False]]


def test_n_step_flags_do_not_end_an_episode_whose_id_is_used_again(tmp_path):
    with pytest.warns(rlrecord.RLRecordWarning, match="true in 4 steps whose trajectory goes on"):
        assert write_slot(tmp_path, [0, 28, 59, 60], flags=3).summary()["length"].tolist() == [30, 30]


@pytest.mark.parametrize("stack", [None, "old", "new"])
def test_the_newest_iteration_is_read_without_the_others(tmp_path, monkeypatch, stack):
    with rlrecord.Writer(tmp_path) as writer:
        writer.describe(run=stack and {"source": "env_runner", "api_stack": stack})
        for iteration in range(4):
            for start in (0, 4):
                step = 8 * iteration + start + np.arange(4)
                writer.write({"eps_id": step // 5, "t": step % 5, "terminateds": step % 5 == 4}, iteration=iteration)
                writer.flush()
    read, iterations = ParquetFile.read, set()

    def spy(file, group, names):
        iterations.update(file.footer.group_iterations[group])
        return read(file, group, names)

    monkeypatch.setattr(ParquetFile, "read", spy)
    newest = rlrecord.open(tmp_path).filter(iteration=-1)
    assert newest.summary()["length"].tolist() == [len(episode) for episode in newest.episodes()] == [1, 5, 2]
    assert newest.filter(complete=True).summary()["length"].tolist() == [5]
    assert iterations == {3}
