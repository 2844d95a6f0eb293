"""Short lines are read many at a time. That must change nothing but the speed."""

import json
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ray.rllib.policy.sample_batch import MultiAgentBatch

import rlrecord
from rlrecord.interchange.rllib_files.parsing import reading
from rlrecord.interchange.rllib_files.parsing.packed import pack
from tests.support.rllib_json import convert_lines, converted, sample_batch, steps, write_lines, write_with_rllib
from tests.support.same import assert_same

#: Each makes a column of so many rows.
COLUMNS = [
    lambda n: [1] * n,
    lambda n: [0.1] * n,
    lambda n: [True] * n,
    lambda n: [2**63] * n,
    lambda n: [2**70 + 1] * n,
    lambda n: [None] * n,
    lambda n: ["null"] * n,
    lambda n: ["text"] * n,
    lambda n: [float("nan")] * n,
    lambda n: [[0.5]] * n,
    lambda n: [[0.5, 2]] * n,
    lambda n: [[None, None]] * n,
    lambda n: [[]] * n,
    lambda n: [[1.0] * n, [2.0] * n],
    lambda n: [{"a": 1}] * n,
    lambda n: [{"a": 2**70 + 1}] * n,
    lambda n: {"a": [1] * n, "b": {"c": [[0.5]] * n}},
    lambda n: {},
    lambda n: None,
    lambda n: "text",
    lambda n: [1] * (n + 1),
    lambda n: pack(np.ones((n, 2), np.float32)),
    lambda n: pack(np.ones((n, 3), np.int16)),
    lambda n: pack(np.array(["a"] * n)),
    lambda n: pack(np.array(1.0)),
    lambda n: [pack(np.ones(2, np.float32))] * n,
    lambda n: [pack(np.float32(1))] * n,
]


@st.composite
def lines(draw):
    """Lines that are alike, but for one column in a few of them."""
    name = draw(st.sampled_from(["obs", "actions", "rewards", "terminateds", "eps_id", "infos", "other"]))
    usual, odd = draw(st.sampled_from(COLUMNS)), draw(st.sampled_from(COLUMNS))
    is_multi_agent = draw(st.booleans())
    records, start = [], 0
    for rows, is_odd in draw(st.lists(st.tuples(st.integers(1, 3), st.integers(0, 4)), min_size=2, max_size=5)):
        line = steps(1, start, start := start + rows, ends=False) | {name: (odd if is_odd == 4 else usual)(rows)}
        if is_multi_agent:
            batches = {draw(st.sampled_from("ab")): {key: column for key, column in line.items() if key != "type"}}
            line = {"type": "MultiAgentBatch", "count": rows, "policy_batches": batches}
        records.append(line)
    return records


def outcome(file, destination):
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            rlrecord.convert(file, destination)
    except rlrecord.ConversionError as error:
        return str(error)
    data = rlrecord.open(destination)
    policies = [data.filter(policy_id=policy).to_numpy() for policy in data.policies]
    varying = {"writer_id", "written_at", "batch_id"}
    return [{key: columns[key] for key in sorted(columns.keys() - varying)} for columns in policies]


@given(lines())
def test_together_or_one_by_one_gives_the_same_steps_or_the_same_error(records):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        file = write_lines(Path(folder, "a.json"), *records)
        together = outcome(file, Path(folder, "together"))
        patch.setattr(reading, "RUN_BYTES", 1)
        assert_same(together, outcome(file, Path(folder, "apart")))


@pytest.mark.parametrize("compress", [(), ("obs", "new_obs")])
def test_what_rllib_writes_a_step_at_a_time_is_read_together(tmp_path, monkeypatch, compress):
    monkeypatch.delattr(reading, "read_record")
    batches = [
        MultiAgentBatch({policy: sample_batch(7, t, t + 1, infos=np.array([{"t": t}])) for policy in "ab"[t % 2 :]}, 1)
        for t in range(50)
    ]
    data = converted(write_with_rllib(tmp_path / "json", batches, compress))
    assert data.filter(policy_id="a").to_numpy()["obs"].tolist() == [[7, t] for t in range(0, 50, 2)]
    assert list(data.filter(policy_id="b").to_numpy()["infos"]) == [{"t": t} for t in range(50)]
    assert sum(batch.env_steps() for batch in data.batches()) == 50


def test_lines_are_counted_across_runs(tmp_path, monkeypatch):
    good = [steps(1, t, t + 1, ends=False) for t in range(30)]
    monkeypatch.setattr(reading, "RUN_BYTES", 4 * len(json.dumps(good[0])))
    long = steps(2, 0, 1000)
    with pytest.raises(rlrecord.ConversionError, match="line 23: rewards has 1 rows but actions has 2"):
        convert_lines(tmp_path, *good[:10], long, "", *good[10:20], steps(1, 20, 21, actions=[0, 0]), *good[20:])
