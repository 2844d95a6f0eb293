"""Choosing by rows of the summary and by position: `filter(trajectories=...)`, `episode` and `head`."""

import io

import ml_dtypes
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import rlrecord
from rlrecord.dataset.chunk import Chunk
from tests.support.same import assert_same

IDS = {
    "counted": list(range(6)),
    "huge": [2**62 + number for number in range(6)],
    "text": ["007", "1e5", "12", "ab", "7x", "-3"],
    "digits": ["007", "008", "0012", "13", "14", "15"],
    "reused": [0, 1] * 3,
    "none": [None] * 6,
}


def record(path, ids, reward=0.1):
    """Six episodes of two agents, each in two batches. A step's `number` is its episode, agent and `t` as digits."""
    with pytest.MonkeyPatch.context() as patch, rlrecord.Writer(path) as writer:
        patch.setattr("rlrecord.storage.file_plan.ROW_GROUP_BYTES", 1)
        for episode, eps_id in enumerate(ids):
            for half, t in enumerate(np.split(np.arange(3 + episode), [2])):
                for agent in (0, 1):
                    columns = {
                        **({} if eps_id is None else {"eps_id": np.array([eps_id] * len(t))}),
                        "t": t,
                        "number": 100 * episode + 10 * agent + t,
                        "obs": {"speed": np.float32(t / 3), "camera": np.ones((len(t), 2, 2), np.uint8)},
                        "rewards": np.full(len(t), reward / (3 + agent)),
                        "terminateds": t == 2 + episode,
                        "new_infos": [{"episode": episode}] * len(t),
                    }
                    writer.write(columns, agent_id=agent, iteration=episode + half)
    return rlrecord.open(path)


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    return {name: record(tmp_path_factory.mktemp(name), ids) for name, ids in IDS.items()}


@pytest.fixture
def data(recordings):
    return recordings["counted"]


def numbers(data):
    return sorted(data.to_numpy("number")["number"].tolist())


def numbers_of(rows):
    episodes = zip(rows["final_info.episode"], rows["agent_id"], strict=True)
    return sorted({100 * episode + 10 * agent + t for episode, agent in episodes for t in range(3 + episode)})


FORMS = {
    "as they are": lambda rows: rows,
    "reset": lambda rows: rows.sort_values("return").reset_index(drop=True),
    "twice": lambda rows: pd.concat([rows, rows]),
    "indexed": lambda rows: rows.set_index(["eps_id", "agent_id"]),
    "csv": lambda rows: pd.read_csv(io.StringIO(rows.to_csv())),
    "parquet": lambda rows: pd.read_parquet(io.BytesIO(rows.to_parquet())),
    "polars": pl.from_pandas,
    "lazy": lambda rows: pl.from_pandas(rows).lazy(),
    "polars csv": lambda rows: pl.read_csv(io.StringIO(pl.from_pandas(rows).write_csv())),
    "arrow": pa.Table.from_pandas,
    "records": lambda rows: rows.to_dict("records"),
    "series": lambda rows: [row for _, row in rows.iterrows()],
}


@pytest.mark.parametrize("ids", IDS)
def test_rows_choose_their_trajectories(recordings, ids):
    data = recordings[ids]
    summary = data.summary()
    rows = summary.sample(5, random_state=1)
    for name in FORMS if ids in ("huge", "none") else ("reset", "csv", "polars csv"):
        assert numbers(data.filter(trajectories=FORMS[name](rows))) == numbers_of(rows), name
    for position in (0, 3):
        row = summary.iloc[[position]]
        for given in (summary.iloc[position], summary.iloc[position].to_dict(), FORMS["csv"](row)):
            assert numbers(data.filter(trajectories=given)) == numbers_of(row)
    assert len(data.filter(trajectories=summary[summary["return"] > 9])) == len(data.filter(trajectories=[])) == 0


def test_other_conditions_narrow_the_chosen_trajectories(data):
    summary = data.summary()
    assert numbers(data.filter(trajectories=summary.head(4), agent_id=1, iteration=1)) == [12, 110, 111]


def test_rows_of_a_summary_with_other_filters_name_whole_trajectories(data):
    rows = data.filter(iteration=5, agent_id=0).summary()
    assert rows["length"].tolist() == [5, 2]
    assert numbers(data.filter(trajectories=rows)) == [*range(400, 407), *range(500, 508)]
    assert numbers(data.filter(iteration=0).filter(trajectories=data.summary().head(1))) == [0, 1]
    assert len(data.filter(trajectories=data.summary().assign(**{"return": 0.0}))) == len(data)


def test_a_row_never_chooses_another_episode_with_its_id(recordings):
    data = recordings["reused"]
    with pytest.raises(rlrecord.QueryError, match=r"Row 0 .*\(eps_id 0, agent_id 0.* its length is 3, but .* has 2"):
        data.filter(iteration=4).filter(trajectories=data.summary().head(1))


def test_rows_of_another_dataset_are_refused(data, recordings):
    with pytest.raises(rlrecord.QueryError, match="its writer_id is"):
        data.filter(trajectories=recordings["reused"].summary().head(1))
    with pytest.raises(rlrecord.QueryError, match=r"eps_id '007'.* is no trajectory of this dataset"):
        data.filter(trajectories=recordings["text"].summary())


def test_a_union_tells_equal_ids_apart(data, tmp_path):
    other = record(tmp_path, IDS["counted"], reward=1.0)
    union = rlrecord.open([data, other])
    best = union.summary().nlargest(2, "return")
    for chosen in (union.filter(trajectories=best), other.filter(trajectories=best)):
        assert chosen.summary()["return"].tolist() == pytest.approx([7 / 3, 8 / 3])
    assert union.filter(trajectories=data.summary()).summary()["return"].equals(data.summary()["return"])
    with pytest.raises(rlrecord.QueryError, match=r"matches 2 trajectories\. They differ in return, .*dataset"):
        union.filter(trajectories=best[["eps_id", "agent_id"]])
    with pytest.raises(rlrecord.QueryError, match="is no trajectory of this dataset"):
        data.filter(trajectories=best)


def test_trajectories_that_look_the_same_are_chosen_all_together_or_by_their_final_infos(tmp_path):
    with rlrecord.Writer(tmp_path) as writer:
        infos = [{"won": won} for won in (False, True, False)]
        writer.write({"number": [0, 1, 2], "rewards": [1.0] * 3, "terminateds": [True] * 3, "new_infos": infos})
    data = rlrecord.open(tmp_path)
    summary = data.summary()
    assert numbers(data.filter(trajectories=summary)) == [0, 1, 2]
    assert numbers(data.filter(trajectories=FORMS["csv"](summary.iloc[[1]]))) == [1]
    assert numbers(data.filter(trajectories=summary.iloc[[0, 2]])) == [0, 2]
    for positions in ([0], [0, 1], [2, 2], [0, 0, 1]):
        with pytest.raises(rlrecord.QueryError, match=r"matches 2 trajectories\. Nothing in summary"):
            data.filter(trajectories=summary.iloc[positions])


def test_what_is_no_row_of_a_summary_is_refused(data, recordings):
    summary = data.summary()
    for given in (3, [0, 1], "0", summary["eps_id"], summary["return"] > 0, summary[["length"]], np.arange(2)):
        with pytest.raises(rlrecord.QueryError, match=r"expected rows of summary\(\)"):
            data.filter(trajectories=given)
    with pytest.raises(rlrecord.QueryError, match=r"matches 2 trajectories\. They differ in agent_id"):
        data.filter(trajectories=summary[["eps_id"]].head(1))
    with pytest.raises(rlrecord.QueryError, match="has lost digits"):
        recordings["huge"].filter(trajectories=recordings["huge"].summary()[["eps_id", "return"]].iloc[1])


@pytest.mark.parametrize("ids", ["counted", "reused", "none"])
@pytest.mark.parametrize("conditions", [{}, {"iteration": [2, 3]}, {"where": {"t": [0, 3, 4]}}])
def test_an_episode_is_what_episodes_gives_at_its_position(recordings, ids, conditions):
    data = recordings[ids].filter(**conditions)
    every = list(data.episodes())
    for position in (*range(len(every)), -1, -len(every)):
        found, expected = data.episode(position), every[position]
        assert (repr(found), found.iteration, found.run) == (repr(expected), expected.iteration, expected.run)
        assert_same(found.columns, expected.columns)
        assert_same(found.env_observations(), expected["obs"])


def test_a_position_that_is_not_there_is_refused(data):
    for position in (12, -13):
        with pytest.raises(IndexError, match=r"summary\(\) has 12 rows") as raised:
            data.episode(position)
        assert isinstance(raised.value, rlrecord.QueryError)
    with pytest.raises(rlrecord.QueryError, match="has 0 rows"):
        data.filter(iteration=99).episode(0)
    for position in ("ab", 1.0, True, slice(2)):
        with pytest.raises(rlrecord.QueryError, match=r"expected a whole number.*filter\(eps_id="):
            data.episode(position)


@pytest.fixture
def reads(monkeypatch):
    """The names that each reading of a row group asks for."""
    asked, read = [], Chunk._read

    def noting(chunk, names):
        asked.append(names := list(names))
        return read(chunk, names)

    monkeypatch.setattr(Chunk, "_read", noting)
    return asked


def test_an_episode_reads_only_its_own_row_groups_once_the_first_was_found(data, reads):
    data = data.filter()
    data.episode(5)
    assert sum("obs.camera" in names for names in reads) == 2
    reads.clear()
    data.episode(7)
    assert len(reads) == 2


def test_head_reads_only_the_first_row_groups(data, reads):
    assert data.head(3, "number")["number"].tolist() == [0, 1, 10]
    assert sum("number" in names for names in reads) == 2
    for selected in (data, data.filter(agent_id=1, where={"t": [1, 2]})):
        pd.testing.assert_frame_equal(selected.head(), selected.to_pandas().head())
    assert (len(data.head(0)), len(data.head(10**6)), len(data.filter(iteration=99).head())) == (0, len(data), 0)
    with pytest.raises(rlrecord.QueryError, match="n is -1"):
        data.head(-1)


def test_a_trajectory_has_the_frame_of_its_dataset(tmp_path):
    t = np.arange(3)
    columns = {
        "eps_id": np.full(3, 2**62),
        "t": t.astype(np.int8),
        "obs": (t.astype(np.float16), {"a.b": t.astype(ml_dtypes.bfloat16), "a": {"b": np.ones((3, 2))}}),
        "word": ["a", "b", "c"],
        "ragged": [np.ones(size) for size in t],
        "phase": t > 0,
        "infos": {"lives": t, "position": np.ones((3, 2), np.float32)},
        "new_infos": [{}, {"score": 2**60, "deep": {"list": [1, 2]}}, {"won": True, "mixed": "x"}],
    }
    with rlrecord.Writer(tmp_path) as writer:
        writer.write(columns, policy_id=3, agent_id=1)
        writer.write({"eps_id": [2**62], "t": [3], "late": [1]}, policy_id=3, agent_id=1, iteration=2)
    data = rlrecord.open(tmp_path)
    for trajectory in (data.episode(0, data.columns), next(data.episodes(data.columns))):
        pd.testing.assert_frame_equal(trajectory.to_pandas(), data.to_pandas())


def test_a_trajectory_that_a_user_made_has_a_frame():
    columns = {"obs": {"x": np.ones((2, 3))}, "rewards": np.ones(2), "infos": np.array([{"a": 1}, {}])}
    frame = rlrecord.Trajectory(columns, 0, None, "p", "train", None, 2, False, False, False).to_pandas()
    assert frame.dtypes.astype(str).to_dict() == {"obs.x": "object", "rewards": "float64", "infos.a": "Int64"}
