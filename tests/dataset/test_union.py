"""`open` of several `Dataset`s. Each step has a `number` of its own, by which plain sets say what a union must hold."""

import itertools
import pickle
import shutil

import numpy as np
import pytest

import rlrecord
from rlrecord.dataset.dataset import scan_of

FILTERS = {
    "none": {},
    "nothing": {"iteration": 99},
    "policy": {"policy_id": 7},
    "agent": {"agent_id": "b"},
    "phase and agent": {"phase": "eval", "agent_id": "a"},
    "iteration": {"iteration": [0, 2], "policy_id": "main"},
    "eps_id": {"eps_id": [1, 4]},
    "where": {"where": {"t": [0, 2]}},
}


def write_episodes(writer, episodes, first_number=0):
    """Two agents take turns, and each episode is written in two batches."""
    for episode in episodes:
        t = np.arange(2 * (3 + episode % 3)) // 2
        columns = {
            "eps_id": np.full(len(t), episode),
            "t": t,
            "number": first_number + 100 * episode + np.arange(len(t)),
            "rewards": np.ones(len(t)),
            "terminateds": t == t[-1],
        }
        policy_id, phase = 7 if episode % 2 else "main", "eval" if episode % 5 == 4 else "train"
        for half, rows in enumerate((t < 2, t >= 2)):
            batch, agents = {name: column[rows] for name, column in columns.items()}, ["a", "b"] * (rows.sum() // 2)
            writer.write(batch, policy_id=policy_id, agent_id=agents, phase=phase, iteration=(episode + half) // 2)


def recorded(path, episodes=range(6), first_number=0):
    with rlrecord.Writer(path) as writer:
        write_episodes(writer, episodes, first_number)
    return rlrecord.open(path)


@pytest.fixture(scope="module")
def one(tmp_path_factory):
    return recorded(tmp_path_factory.mktemp("one"))


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """The same run and ids, with other steps."""
    return recorded(tmp_path_factory.mktemp("other"), first_number=10_000)


def numbers(data):
    return data.to_numpy("number")["number"].tolist() if len(data) else []


def trajectories(data):
    return sorted(trajectory["number"].tolist() for trajectory in data.episodes("number"))


def reloaded(data):
    return pickle.loads(pickle.dumps(data))


@pytest.mark.parametrize(("first", "second"), list(itertools.combinations_with_replacement(FILTERS, 2)))
def test_selections_of_the_same_files_unite(one, first, second):
    a, b = one.filter(**FILTERS[first]), one.filter(**FILTERS[second])
    wanted = {*numbers(a), *numbers(b)}
    expected = [[number for number in steps if number in wanted] for steps in trajectories(one)]
    union = rlrecord.open([a, b])
    frame = union.to_pandas(["policy_id", "agent_id", "iteration"])
    for data in (union, reloaded(union)):
        assert numbers(data) == [number for number in numbers(one) if number in wanted]
        assert len(data) == len(wanted)
        assert trajectories(data) == sorted(filter(None, expected))
        assert set(map(str, data.policies)) == set(map(str, frame["policy_id"]))
        assert set(data.agents) == set(frame["agent_id"])
        assert set(data.iterations) == set(frame["iteration"])
    assert "dataset" not in union.summary()


@pytest.mark.parametrize("name", FILTERS)
def test_different_datasets_share_no_trajectory(one, other, name):
    a, b = one.filter(where={"t": [0, 1]}), other.filter(**FILTERS[name]).filter(where={"t": lambda t: t > 1})
    union = rlrecord.open([a, b])
    for data in (union, reloaded(union), rlrecord.open([union, b, a])):
        assert trajectories(data) == sorted(trajectories(a) + trajectories(b))
    assert union.summary().groupby("dataset")["length"].sum().to_dict() == {
        scan_of(data).name: len(data) for data in (a, b) if len(data)
    }


def write_steps(path, t):
    with rlrecord.Writer(path) as writer:
        writer.write({"eps_id": 0 * t, "t": t, "terminateds": t == 5})
    return path


def test_an_episode_goes_on_in_another_folder_only_among_paths(tmp_path):
    start, end = write_steps(tmp_path / "start", np.arange(3)), write_steps(tmp_path / "end", np.arange(3, 6))
    both = rlrecord.open([start, end])
    assert both.summary()["length"].tolist() == [6]
    assert rlrecord.open([both.filter(where={"t": 0}), both]).summary()["length"].tolist() == [6]
    for inputs in ([rlrecord.open(start), rlrecord.open(end)], [start, rlrecord.open(end)]):
        assert rlrecord.open(inputs).summary()["length"].tolist() == [3, 3]
    with pytest.raises(rlrecord.QueryError, match=r"in the datasets .*start.*end.*filter\(trajectories="):
        rlrecord.open([start, rlrecord.open(end)]).joint(0)


def test_files_of_one_folder_are_one_dataset(tmp_path, other):
    write_steps(write_steps(tmp_path, np.arange(3)), np.arange(3, 6))
    start, end = map(rlrecord.open, sorted(tmp_path.rglob("*.parquet")))
    assert rlrecord.open([start, end]).summary()["length"].tolist() == [6]
    assert rlrecord.open([rlrecord.open([start, other]), end]).summary()["length"].max() == 6


@pytest.mark.parametrize("transform", [None, lambda steps: {"rewards": 2 * steps["rewards"]}])
def test_saved_copies_stay_apart_from_their_original_and_from_each_other(one, other, tmp_path, transform):
    start, end = one.filter(where={"t": [0, 1]}), other.filter(where={"t": lambda t: t > 1})
    saved = rlrecord.open([start, end]).save(tmp_path / "union", transform)
    assert trajectories(saved) == sorted(trajectories(start) + trajectories(end))
    expected = sorted(trajectories(saved) + trajectories(other))
    for inputs in ([saved, other], [tmp_path / "union", scan_of(other).name]):
        assert trajectories(rlrecord.open(inputs)) == expected
    copy = other.save(tmp_path / "copy", transform)
    rows = other.summary().query("eps_id == 3")
    assert trajectories(copy.filter(trajectories=rows)) == trajectories(other.filter(eps_id=3))


def test_a_union_is_filtered_and_sampled_as_any_dataset(one, other):
    a, b = one.filter(policy_id="main", iteration=[0, 1]), other.filter(agent_id="a", min_return=4)
    union = rlrecord.open([a, b])
    sampled = np.concatenate([batch["number"] for batch in union.sampler(4)])
    assert sorted(sampled) == sorted(numbers(a) + numbers(b))
    for conditions in [*FILTERS.values(), {"complete": True}]:
        expected = sorted(numbers(a.filter(**conditions)) + numbers(b.filter(**conditions)))
        assert sorted(numbers(union.filter(**conditions))) == expected
        assert sorted(numbers(reloaded(union.filter(**conditions)))) == expected
    in_batches = (part.columns["number"] for batch in scan_of(union).batches() for part in batch.parts)
    assert sorted(np.concatenate(list(in_batches))) == sorted(sampled)


def test_a_policy_that_no_input_selects_has_no_say_in_the_columns(tmp_path):
    for name, shapes in (("a", {"p": (2,), "q": (3, 3)}), ("b", {"p": (3, 3), "q": (2,)})):
        with rlrecord.Writer(tmp_path / name) as writer:
            for policy_id, shape in shapes.items():
                writer.write({"obs": np.ones((4, *shape))}, policy_id=policy_id)
    a, b = rlrecord.open(tmp_path / "a").filter(policy_id="p"), rlrecord.open(tmp_path / "b").filter(policy_id="q")
    assert reloaded(rlrecord.open([a, b])).to_numpy("obs")["obs"].shape == (8, 2)


@pytest.mark.parametrize("name", ["none", "agent", "where"])
def test_snapshots_of_a_running_recording_unite(tmp_path, name):
    with rlrecord.Writer(tmp_path) as writer:
        write_episodes(writer, range(3))
        early = rlrecord.open(tmp_path).filter(**FILTERS[name])
        write_episodes(writer, range(3, 8))
        later = rlrecord.open(tmp_path).filter(iteration=[1, 3])
        of_one_policy = rlrecord.open(tmp_path / "policy=7")
    sealed = rlrecord.open(tmp_path).filter(eps_id=[0, 7])
    for inputs in itertools.permutations([early, later, of_one_policy, sealed], 2):
        union = rlrecord.open(inputs)
        expected = sorted(set().union(*map(numbers, inputs)))
        assert sorted(numbers(union)) == sorted(numbers(reloaded(union))) == expected


def test_a_mirror_has_the_same_steps(one, tmp_path):
    shutil.copytree(scan_of(one).name, tmp_path / "mirror")
    assert numbers(rlrecord.open([one.filter(agent_id="a"), tmp_path / "mirror"])) == numbers(one)


def test_each_input_has_its_own_storage_options(tmp_path):

    for number, name in ((1, "first"), (2, "second")):
        recorded(tmp_path / name / "data", range(1), 1000 * number)
        shutil.make_archive(tmp_path / f"{number}", "zip", tmp_path / name)
    first, second = ({"fo": str(tmp_path / f"{number}.zip")} for number in (1, 2))
    union = rlrecord.open([rlrecord.open("zip://data", storage_options=first), "zip://data"], storage_options=second)
    assert [steps[0] for steps in trajectories(union)] == [1000, 1001, 2000, 2001]
    assert union.summary()["dataset"].unique().tolist() == ["zip://data", "zip://data (2)"]


def test_skip_damaged_checks_a_dataset_too(tmp_path, one):
    data = recorded(tmp_path, first_number=10_000)
    file = next(tmp_path.glob("policy=7/*.parquet"))
    content = bytearray(file.read_bytes())
    content[40] ^= 1
    file.write_bytes(content)
    with pytest.warns(rlrecord.RLRecordWarning, match="Skipped"):
        union = rlrecord.open([data, one], skip_damaged=True)
    assert sorted(numbers(union)) == sorted(numbers(one) + numbers(data.filter(policy_id="main")))


def test_other_inputs_are_refused(one):
    with pytest.raises(rlrecord.ConfigError, match="Expected a path or a URL, found 3"):
        rlrecord.open([one, 3])
