"""Tables that did not come from a dataset, and how a table's columns meet the arguments of `write`."""

import errno

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from gymnasium import spaces

import rlrecord
from rlrecord.errors import BatchError, RLRecordWarning, WriteError
from rlrecord.storage.journal.appending import Journal
from tests.storage.tables.ways import episode, written
from tests.support.same import assert_same

IMAGES = np.arange(24, dtype=np.uint8).reshape(3, 2, 4)


def test_a_pandas_frame(tmp_path):
    frame = pd.DataFrame(
        {
            "obs": [{"image": image, "pair": {"x": 0.5}} for image in IMAGES],
            "actions.0": [[1.0, 2.0]] * 3,
            "actions.1": pd.Categorical([4, 5, 4]),
            "big": pd.array([2**60 + 1, None, 3], "Int64"),
            "flag": pd.array([True, False, True], "boolean"),
            "color": pd.Categorical(["red", None, "blue"]),
            "word": pd.array(["a", "b", None], "string"),
            "value": np.float32([1, np.nan, 3]),
            "when": pd.to_datetime(["2020-01-01T01:00+01:00"] * 3).as_unit("s"),
            "ragged": [np.arange(size) for size in (1, 2, 0)],
            "batch_id": [9, 9, 8],
            "writer_id": ["ann", "bob", "ann"],
            "png": [b"x" * 2000] * 3,
            "infos": [{"a": {"b": 1}}, None, {}],
            "infos.a.c": [2.0, np.nan, 4.0],
        },
        pd.Index([7, 8, 9], name="t"),
    )
    found = written(tmp_path, frame).to_numpy()
    assert found.pop("big").tolist() == [2**60 + 1, None, 3]
    expected = {
        "t": np.array([7, 8, 9]),
        "obs": {"image": IMAGES, "pair": {"x": np.full(3, 0.5)}},
        "actions": (np.array([[1.0, 2.0]] * 3), np.array([4, 5, 4])),
        "flag": np.array([True, False, True]),
        "color": np.array(["red", None, "blue"], object),
        "word": np.array(["a", "b", None], object),
        "value": np.float32([1, np.nan, 3]),
        "when": np.array(["2020-01-01"] * 3, "datetime64[s]"),
        "ragged": frame["ragged"].to_numpy(),
        "user.batch_id": np.array([9, 9, 8]),
        "user.writer_id": np.array(["ann", "bob", "ann"], object),
        "png": frame["png"].to_numpy(),
        "infos": np.array([{"a": {"b": 1, "c": 2.0}}, {}, {"a": {"c": 4.0}}], object),
    }
    assert_same({name: found[name] for name in expected}, expected)
    assert frame["infos"].iloc[0] == {"a": {"b": 1}}


def test_a_polars_frame_and_an_arrow_table(tmp_path):
    frame = pl.DataFrame(
        {
            "obs": pl.DataFrame({"image": pl.Series(IMAGES), "speed": [1.0, 2.0, 3.0]}).to_struct(),
            "actions": [[1, 2], [3, 4], [5, 6]],
            "ragged": [[1], [], [2, 3]],
            "color": pl.Series(["red", "red", None], dtype=pl.Categorical),
            "infos": [{"score": float("nan")}, None, {"score": 2.0}],
            "sets": pl.Series([{1}, None, {2}], dtype=pl.Object),
        }
    )
    expected = {
        "obs": {"image": IMAGES, "speed": np.array([1.0, 2.0, 3.0])},
        "actions": np.array([[1, 2], [3, 4], [5, 6]]),
        "ragged": np.array([np.array(row, np.int64) for row in ([1], [], [2, 3])], object),
        "color": np.array(["red", "red", None], object),
        "infos": np.array([{"score": float("nan")}, {}, {"score": 2.0}], object),
    }
    found = written(tmp_path / "polars", frame).to_numpy()
    assert_same({name: found[name] for name in expected}, expected)
    assert found["sets"].tolist() == [{1}, None, {2}]
    table = frame.drop("sets").to_arrow().append_column("tensor", pa.FixedShapeTensorArray.from_numpy_ndarray(IMAGES))
    found = written(tmp_path / "arrow", pa.concat_tables([table[:1], table[1:]])).to_numpy([*expected, "tensor"])
    assert_same(found, expected | {"tensor": IMAGES})


def test_a_dict_of_a_frames_columns_is_still_a_mapping_but_has_whole_vectors(tmp_path):
    frame = pd.DataFrame({"obs": list(IMAGES), "a.b": [1, 2, 3], "phase": ["x", "y", "z"]})
    found = written(tmp_path, dict(frame) | {"objects": frame["obs"].to_numpy()}).to_numpy()
    assert_same(found["obs"], IMAGES)
    assert found["objects"].dtype == object and found["a.b"].tolist() == [1, 2, 3]
    assert found["user.phase"].tolist() == ["x", "y", "z"]


def test_context_columns_stand_for_arguments_that_are_not_given(tmp_path):
    context = {"policy_id": ["a", "a", "b"], "agent_id": [0, None, 1], "phase": "eval", "iteration": [1, 2, None]}
    frame, names = pd.DataFrame({"rewards": [1.0, 2.0, 3.0], "run": [4, 4, 5], **context}), ["run", *context]

    def rows(data):
        return data.to_pandas(names).astype(object).fillna("-").values.tolist()

    assert rows(written(tmp_path / "1", frame)) == [
        ["4", "a", 0, "eval", 1],
        ["4", "a", "-", "eval", 2],
        ["5", "b", 1, "eval", "-"],
    ]
    data = written(
        tmp_path / "2", frame[:2], policy_id="default_policy", agent_id=["x", "y"], phase="train", iteration=0
    )
    assert rows(data) == [["4", "default_policy", agent, "train", 0] for agent in "xy"]
    for argument in ({"policy_id": "c"}, {"agent_id": "c"}):
        with pytest.raises(BatchError, match=r"would replace the table's column .* Leave the argument out"):
            written(tmp_path / "3", frame, **argument)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (pd.DataFrame({"t": [0, 1], "phase": ["train", "warmup"]}), "rename it to 'user.phase'"),
        (pd.DataFrame({"t": [0, 1], "iteration": [0, -1]}), "iteration is -1"),
        (pd.DataFrame({"t": [0, 1], "iteration": [0, 0.5]}), "iteration is 0"),
        (pd.DataFrame({"actions": [0, 5], "iteration": [0, 1]}), "Expected actions to be in Discrete"),
        (pd.DataFrame({"t": [0, 1], "policy_id": [[1], [2]]}), "policy_id must hold a string or an int"),
        (pd.DataFrame({"infos": ["{}", "{oops"]}), "Expected JSON text in infos"),
        (pd.DataFrame({"eps_id": [2**60, 2**60 + 1, None]}), "eps_id has floats beyond"),
        (pd.DataFrame([[1, 2]]), "0 cannot be a column name"),
        (pd.DataFrame([[1, 2]], columns=["t", "t"]), "2 columns named 't'"),
        (pd.DataFrame({"policy_id": ["a"]}), "no column with a value"),
        (pd.Series([1.0]), "Expected a mapping"),
        (pl.Series([1.0]), "Expected a mapping"),
    ],
)
def test_a_table_that_is_refused_stores_nothing(tmp_path, table, message):
    with rlrecord.Writer(tmp_path, action_space=spaces.Discrete(2)) as writer:
        with pytest.raises(BatchError, match=message):
            writer.write(table)
        writer.write({"rewards": [1.0]})
    assert len(rlrecord.open(tmp_path)) == 1


def test_a_full_disk_says_how_much_of_a_table_is_stored(tmp_path, monkeypatch):
    append = Journal.append

    def append_to_small_disk(journal, record):
        if journal.parts == 2:
            raise OSError(errno.ENOSPC, "No space left on device")
        append(journal, record)

    monkeypatch.setattr(Journal, "append", append_to_small_disk)
    with pytest.raises(WriteError, match="The first 2 of the table's 3 batches are stored, with 3 rows"):
        written(tmp_path, pd.DataFrame({"t": [0, 1, 2, 3], "iteration": [1, 1, 2, 3]}))
    assert rlrecord.open(tmp_path).to_numpy("t")["t"].tolist() == [0, 1, 2]


def test_an_empty_table(tmp_path):
    frame = pd.DataFrame(episode(0, 2))
    assert len(written(tmp_path / "none", frame[:0])) == 0
    assert len(written(tmp_path / "some", frame[:0], frame, pl.from_pandas(frame)[:0])) == 2


def test_shuffled_rows_with_ids_make_few_batches_and_those_without_keep_their_order(tmp_path):
    step = np.random.default_rng(0).permutation(600)
    frame = pd.DataFrame({"eps_id": step // 50, "t": step % 50, "rewards": step, "iteration": step // 200})
    data = written(tmp_path / "ids", frame)
    assert data.to_pandas()["batch_id"].nunique() == 3
    assert data.to_numpy("rewards", order="episode")["rewards"].reshape(12, 50).tolist() == [
        list(range(50 * eps_id, 50 * eps_id + 50)) for eps_id in data.summary()["eps_id"]
    ]
    for name, unkeyed in {"no t": frame.drop(columns="t"), "one id": frame.assign(eps_id=0)}.items():
        assert written(tmp_path / name, unkeyed).to_numpy()["rewards"].tolist() == step.tolist()


@pytest.mark.parametrize("kind", [dict, pd.DataFrame])
def test_d4rls_flags_get_a_warning_unless_something_else_ends_episodes(tmp_path, kind):
    steps = {"rewards": [1.0, 1.0], "terminals": [True, False], "timeouts": [False, True]}
    with pytest.warns(
        RLRecordWarning, match="Rename 'terminals' to 'terminateds' and 'timeouts' to 'truncateds'"
    ) as all_:
        written(tmp_path, kind(steps), kind(steps))
    assert [warning.filename for warning in all_] == [written.__code__.co_filename]
    with pytest.warns(RLRecordWarning, match="Rename 'timeouts' to 'truncateds', or"):
        written(tmp_path, kind(steps | {"terminateds": [True, False]}))
    written(tmp_path, kind(steps | {"eps_id": [0, 1]}), kind(steps | {"dones": [True, True]}))
