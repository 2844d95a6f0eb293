"""Guessed trajectories are checked against their observations."""

import numpy as np
import pytest

import rlrecord
from rlrecord.storage.parquet.reading import ParquetFile

READERS = {
    "summary": lambda data: data.summary(gamma=0.9),
    "episodes": lambda data: list(data.episodes()),
    "windows": lambda data: data.windows(2),
    "returns": lambda data: data.discounted_returns(0.9),
    "trajectory sampler": lambda data: list(data.sampler(4, unit="trajectory", epochs=2)),
    "window sampler": lambda data: list(data.sampler(4, window=2)),
    "filter": lambda data: data.filter(complete=True, min_return=0),
    "filtered summary": lambda data: data.filter(iteration=1).summary(),
    "split": lambda data: data.split(0.5),
}


def write_envs(path, envs=4, form=lambda state: state, keys=(), steps=6, **described):
    """Episodes of three steps, with a file for each step of all envs. A state is the env, the episode and `t`."""
    with rlrecord.Writer(path) as writer:
        writer.describe(**described)
        for step in range(steps):
            episode, t = divmod(step, 3)
            state = np.array([[env, episode, t] for env in range(envs)], float)
            columns = {"obs": form(state), "new_obs": form(state + np.array([0, 0, 1])), "rewards": np.ones(envs)}
            all_keys = {"eps_id": np.arange(envs), "t": np.full(envs, t)}
            columns |= {name: all_keys[name] for name in keys}
            writer.write(columns | {"terminateds": np.full(envs, t == 2)}, iteration=step)
            writer.flush()
    return rlrecord.open(path)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    return write_envs(tmp_path_factory.mktemp("mixed"))


@pytest.mark.parametrize("reader", READERS)
def test_each_reader_warns_once_of_invented_episodes(mixed, reader):
    with pytest.warns(rlrecord.RLRecordWarning, match="new_obs is not the next step's obs.*an eps_id") as caught:
        READERS[reader](mixed)
    assert [warning.filename for warning in caught] == [__file__]


def images(state):
    return np.repeat(state, 400, axis=1).astype(np.uint8)


FORMS = {
    "vectors": lambda state: state,
    "images": images,
    "nested": lambda state: {"same": np.zeros(len(state)), "state": (state,)},
    "text": lambda state: list(map(str, state)),
    "ragged": lambda state: [np.append(row, np.zeros(int(row[0]))) for row in state],
    "nan": lambda state: np.column_stack([state, np.full((len(state), 2), [np.nan, np.inf])]),
}


@pytest.mark.parametrize("form", FORMS)
def test_verify_counts_the_pairs_that_do_not_fit(tmp_path, form):
    write_envs(tmp_path / "four", form=FORMS[form], steps=3)
    (problem,) = rlrecord.verify(tmp_path / "four").problems
    # The eight steps before the ends each get a successor from another env.
    assert (problem.kind, "in 8 of the 8 pairs" in problem.message) == ("join", True)
    assert write_envs(tmp_path / "one", 1, FORMS[form]).summary()["length"].tolist() == [3, 3]


def test_t_alone_does_not_tell_envs_apart_but_ids_do(tmp_path):
    with pytest.warns(rlrecord.RLRecordWarning, match="in 4 of the 4 pairs"):
        write_envs(tmp_path / "t", keys=["t"]).summary()
    assert write_envs(tmp_path / "ids", keys=["eps_id"]).summary()["length"].tolist() == [3] * 8


@pytest.mark.parametrize(
    "described", [{"run": {"source": "learner"}}, {"policies": {"default_policy": {"transforms": {"n_step": 3}}}}]
)
def test_rows_that_do_not_follow_each_other_by_design_pass(tmp_path, described):
    assert write_envs(tmp_path, steps=3, **described).windows(2)["mask"].sum() == 12
    assert rlrecord.verify(tmp_path).ok


def test_rounding_and_missing_values_are_no_contradiction(tmp_path):
    states = np.random.default_rng(0).normal(size=(6, 3))
    with rlrecord.Writer(tmp_path) as writer:
        writer.write({"obs": states[:3].astype(np.float32), "new_obs": states[1:4]})
        writer.write({"obs": states[3:4]})
        writer.write({"obs": states[4:5], "new_obs": states[5:]})
    assert rlrecord.open(tmp_path).summary()["length"].tolist() == [5]


def test_halves_of_two_episodes_are_noticed_where_nothing_else_was_kept(tmp_path):
    step = np.arange(20, 50)
    with rlrecord.Writer(tmp_path) as writer:
        writer.write({"eps_id": 0 * step, "t": step % 30, "terminateds": step == 29, "obs": step, "new_obs": step + 1})
    with pytest.warns(rlrecord.RLRecordWarning, match="in 1 of the 1 pairs"):
        rlrecord.open(tmp_path).summary()


def test_a_reader_decodes_only_some_of_many_images(tmp_path, monkeypatch):
    data = write_envs(tmp_path, form=lambda state: np.repeat(state.astype(np.uint8), 2**18, axis=1), steps=8)
    read, files = ParquetFile.read, []

    def spy(file, group, names):
        files.extend(file.location for name in names if name == "obs")
        return read(file, group, names)

    monkeypatch.setattr(ParquetFile, "read", spy)
    with pytest.warns(rlrecord.RLRecordWarning, match="new_obs is not"):
        data.summary()
    assert len(files) == 3  # Of 6 MiB each.
