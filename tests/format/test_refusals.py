"""What cannot be stored is refused by name, or stored as its repr with a warning."""

import enum
from collections import deque

import numpy as np
import pandas as pd
import pytest

import rlrecord
from rlrecord.format.batch import Batch, Padding, Part


@pytest.mark.parametrize(
    ("columns", "options", "words"),
    [
        ({"obs": np.zeros((5, 2)), "actions": np.zeros(4)}, {}, "obs has 5 rows but actions has 4"),
        ({"obs": {"a": np.zeros(5), "b": (np.zeros(3),)}}, {}, r"obs.a has 5 rows but obs.b.0 has 3"),
        ({"t": [0, 1], "infos": [{}]}, {}, "t has 2 rows but infos has 1"),
        ({"t": [0, 1], "seq_lens": [3]}, {}, "seq_lens adds up to 3 rows but t has 2"),
        ({"t": [0, 1], "seq_lens": [3, -1]}, {}, "seq_lens must hold one whole number"),
        ({"t": [0, 1], "seq_lens": [2], "state_in_0": np.zeros(3)}, {}, "state_in_0 has 3"),
        ({"obs": np.zeros(4), "rewards": 1.0}, {}, "rewards is a single float"),
        ({"obs": None}, {}, "obs is a single NoneType"),
        ({0: [1]}, {}, "0 cannot be a column name"),
        ({"obs": {1.5: [1]}}, {}, "1.5 cannot be a key of obs"),
        ({"obs": np.zeros(2, [("x", "f4")])}, {}, "obs has the dtype.*dict of plain arrays"),
        ({"obs": np.ma.masked_equal([1, 2], 2)}, {}, "obs is a masked array"),
        ([1, 2], {}, "Expected a mapping.*found list"),
        ({"t": [0, 1]}, {"agent_id": ["a"]}, "2 rows but agent_id has 1"),
        ({"t": [0, 1]}, {"agent_id": [1, "1"]}, "same name as text"),
        ({"t": [0]}, {"phase": "test"}, "phase is 'test'; expected 'train' or 'eval'"),
        ({"t": [0]}, {"iteration": 1.5}, "iteration is 1.5"),
        ({"t": [0]}, {"policy_id": None}, "policy_id is None"),
    ],
)
def test_a_refused_batch_leaves_the_writer_usable(tmp_path, columns, options, words):
    with rlrecord.Writer(tmp_path) as writer:
        writer.write({"t": [1]})
        with pytest.raises(rlrecord.BatchError, match=words):
            writer.write(columns, **options)
        writer.write({"t": [2]})
    assert rlrecord.open(tmp_path).to_numpy()["t"].tolist() == [1, 2]


def test_one_bad_policy_refuses_the_whole_batch(tmp_path):
    bad = Part({"t": np.zeros(5), "seq_lens": [2, 1]}, "b", padding=Padding(3))
    with rlrecord.Writer(tmp_path) as writer:
        writer.write({"t": [1]})
        with pytest.raises(rlrecord.BatchError, match="2 sequences padded to 3 but t has 5"):
            writer.write_batch(Batch([Part({"t": [7]}, "a"), bad]))
    assert len(rlrecord.open(tmp_path)) == 1


class Sensor:
    def __repr__(self):
        return "<sensor>"


def test_an_object_becomes_its_repr_with_one_warning(tmp_path):
    with pytest.warns(rlrecord.RLRecordWarning) as caught, rlrecord.Writer(tmp_path) as writer:
        for _ in range(2):
            writer.write({"infos": [{"rig": {"eye": Sensor(), "n": 1}}] * 2})
    assert [str(warning.message).split(",")[0] for warning in caught] == ["infos.rig.eye holds a Sensor"]
    assert rlrecord.open(tmp_path).to_numpy()["infos"].tolist() == [{"rig": {"eye": "<sensor>", "n": 1}}] * 4


def test_strict_refuses_it(tmp_path):
    with (
        rlrecord.Writer(tmp_path, strict=True) as writer,
        pytest.raises(rlrecord.BatchError, match=r"infos\.eye holds a Sensor"),
    ):
        writer.write({"infos": [{"eye": Sensor()}]})


def test_an_info_that_holds_itself(tmp_path):
    info = {"n": 1}
    info["self"] = info
    with pytest.warns(rlrecord.RLRecordWarning, match=r"infos\.self"), rlrecord.Writer(tmp_path) as writer:
        writer.write({"infos": [info]})
    assert rlrecord.open(tmp_path).to_numpy()["infos"][0] == {"n": 1, "self": "{'n': 1, 'self': {...}}"}


def test_subclasses_and_mixed_lists_keep_their_values(tmp_path):
    result = enum.IntEnum("Result", "WON LOST")
    with rlrecord.Writer(tmp_path, strict=True) as writer:
        writer.write(
            {"infos": [{"result": result.LOST}, {np.str_("k"): 1}], "ids": [2**62 + 1, 0.5], "mixed": [1, "a"]}
        )
    arrays = rlrecord.open(tmp_path).to_numpy()
    assert arrays["infos"].tolist() == [{"result": 2}, {"k": 1}]
    assert arrays["ids"].tolist() == [2**62 + 1, 0.5]
    assert arrays["mixed"].tolist() == [1, "a"]


def test_deques_nullable_ints_and_strings_of_any_width(tmp_path):
    # NumPy 1 has no StringDType.
    words = np.array(["a", "bb"], getattr(np.dtypes, "StringDType", lambda: object)())
    columns = {"t": deque([0, 1]), "id": pd.Series([2**60 + 1, None], dtype="Int64"), "word": words}
    with rlrecord.Writer(tmp_path, strict=True) as writer:
        writer.write(columns | {"infos": [{"words": words}, {}]})
    arrays = rlrecord.open(tmp_path).to_numpy()
    assert [arrays[name].tolist() for name in columns] == [[0, 1], [2**60 + 1, None], ["a", "bb"]]
    assert arrays["infos"][0]["words"].tolist() == ["a", "bb"]
