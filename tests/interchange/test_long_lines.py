"""Long lines take a shorter way into arrays, which must give the steps that the usual way does."""

import json

import numpy as np
import pytest

import rlrecord
from rlrecord.interchange.rllib_files.limits import Budget
from rlrecord.interchange.rllib_files.parsing import long_lines, packed, reading
from rlrecord.interchange.rllib_files.parsing.packed import pack
from tests.support.rllib_json import convert_lines, steps
from tests.support.same import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:The steps of policy .* differ in the shape or type")

ROWS = 40
#: As text, these are a few blocks long.
FRAMES = np.random.default_rng(0).integers(0, 256, (ROWS, 32, 32, 3), np.uint8)
FLOATS = (FRAMES[:, :10] / 256).astype(np.float32)


def line(**columns):
    columns = {name: rows.tolist() if isinstance(rows, np.ndarray) else rows for name, rows in columns.items()}
    return steps(1, 0, ROWS, without=["new_obs"], **columns)


def with_last(array, value):
    rows = array.tolist()
    rows[-1][-1][-1][-1] = value
    return rows


IN_BLOCKS = {
    "frames": line(obs=FRAMES),
    "floats": line(obs=FLOATS),
    "an int beyond a byte": line(obs=with_last(FRAMES, -300)),
    "a float beyond float32": line(obs=with_last(FLOATS, 0.1)),
    "a dict": line(obs={"camera": FRAMES.tolist(), "speed": [0.5] * ROWS}, depth=FLOATS),
    "policies": {"type": "MultiAgentBatch", "count": ROWS, "policy_batches": {"a": line(obs=FRAMES, type=None)}},
    "padding": line(obs=np.concatenate([FRAMES, FRAMES[:20]]), seq_lens=[30, 10]),
}
WHOLE = {
    "a float among ints": line(obs=with_last(FRAMES, 0.5)),
    "NaN": line(obs=with_last(FLOATS, float("nan"))),
    "a huge int": line(obs=with_last(FRAMES, 2**70)),
    "a shorter row": line(obs=[*FRAMES[:-1].tolist(), FRAMES[0, :5].tolist()]),
    "a tuple": line(obs=[FRAMES.tolist(), FRAMES[::-1].tolist()]),
    "an info": line(infos=[{"frames": FRAMES.tolist()}] + [{}] * (ROWS - 1)),
    "text": line(note=[f"frames: {FRAMES.tolist()}"] * 2 + [""] * (ROWS - 2)),
    "a step": {"obs": FRAMES.tolist(), "rewards": 1.0, "t": 0},
}


def values(folder, record):
    columns = convert_lines(folder, record)
    return {name: rows for name, rows in columns.items() if name not in ("writer_id", "written_at", "batch_id")}


@pytest.mark.parametrize("name", [*IN_BLOCKS, *WHOLE])
def test_a_long_line_gives_the_steps_that_it_would_if_parsed_whole(tmp_path, monkeypatch, name):
    record = (IN_BLOCKS | WHOLE)[name]
    assert (long_lines.parse_long_line(json.dumps(record).encode(), Budget(2**30)) is None) == (name in WHOLE)
    expected = values(tmp_path / "whole", record)
    monkeypatch.setattr(reading, "LONG_LINE_BYTES", 0)
    assert_same(values(tmp_path / "long", record), expected)


@pytest.mark.parametrize("damage", [("]]], [[[", "]]] [[["), (']]]], "', ']]],], "'), (']]]], "', ']]], "')])
def test_a_long_line_that_is_broken_is_refused(tmp_path, monkeypatch, damage):
    monkeypatch.setattr(reading, "LONG_LINE_BYTES", 0)
    with pytest.raises(rlrecord.ConversionError, match="line 1: it is not valid JSON"):
        convert_lines(tmp_path, json.dumps(line(obs=FRAMES)).replace(*damage, 1))


@pytest.mark.parametrize("last", [FRAMES[0], FRAMES[0, :5], FRAMES[0].astype(np.float32) / 2])
def test_rows_that_are_unpacked_into_one_array_keep_their_values(tmp_path, monkeypatch, last):
    monkeypatch.setattr(packed, "UNCHECKED_BYTES", 0)
    rows = [*FRAMES[1:], last]
    found = convert_lines(tmp_path, line(obs=list(map(pack, rows))))["obs"]
    assert [row.tolist() for row in found] == [row.tolist() for row in rows]


def test_a_line_of_very_many_steps_is_written_in_several_batches(tmp_path, monkeypatch):
    monkeypatch.setattr("rlrecord.interchange.rllib_files.task._MAX_BATCH_ROWS", 16)
    columns = convert_lines(tmp_path, line())
    assert (columns["t"].tolist(), np.bincount(columns["batch_id"]).tolist()) == (list(range(ROWS)), [16, 16, 8])
