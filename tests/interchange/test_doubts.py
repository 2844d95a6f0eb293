"""Where a line could be read in two ways, or is missing, nothing is guessed in silence."""

import json
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlrecord
from rlrecord.building import bulk_writer
from rlrecord.interchange.rllib_files.parsing import json_lines
from tests.support.cli import run_cli
from tests.support.rllib_json import convert_lines, converted, sample_batch, steps, write_lines, write_with_rllib
from tests.support.same import assert_same

pytestmark = pytest.mark.filterwarnings("error::rlrecord.RLRecordWarning")
HUGE = 2**100 + 1


def skipping(folder, *records):
    with pytest.warns(rlrecord.RLRecordWarning, match="Skipped 1 bad line"):
        return converted(write_lines(folder / "skipped.json", *records), skip_bad=True)


@pytest.mark.parametrize(
    ("odd", "cause"),
    [
        ({"obs": [[1.0, 2.0]]}, "obs is a tuple of 1 here .* wrong number of rows"),
        ({"obs": [[1.0, 2.0]] * 3}, "obs is a tuple of 3 here .* wrong number of rows"),
        ({"obs": [[1.0, 2.0], ["a", 2.0]]}, "obs is a tuple of 2 here"),
        ({"obs": {"a": [1, 2]}}, "obs is a dict here but one value for each step in .*line 1"),
        ({"\ud800": [1, 2]}, "the name .* is not valid Unicode"),
    ],
)
def test_one_odd_line_among_square_ones_is_named_and_changes_no_other(tmp_path, odd, cause):
    lines = [steps(1, 0, 2), steps(2, 0, 2), steps(3, 0, 2, **odd), steps(4, 0, 2), steps(5, 0, 3)]
    with pytest.raises(rlrecord.ConversionError, match=f"line 3: {cause}"):
        convert_lines(tmp_path, *lines)
    assert skipping(tmp_path, *lines).to_numpy()["obs"].tolist() == [
        row for line in (*lines[:2], *lines[3:]) for row in line["obs"]
    ]


def test_an_odd_first_line_does_not_get_all_the_others_skipped(tmp_path):
    with pytest.raises(rlrecord.ConversionError, match=r"Most steps .*line 2: .* a dict in .*line 1"):
        convert_lines(tmp_path, steps(1, obs={"a": [1, 2, 3]}), steps(2), steps(3), skip_bad=True)


def test_a_tuple_that_is_always_as_long_as_its_batch(tmp_path):
    actions = (np.array([0, 1]), np.array([10, 11]))
    batches = [sample_batch(n, 0, 2, actions=actions, prev_actions=actions) for n in (1, 2)]
    source = write_with_rllib(tmp_path / "json", batches)
    with pytest.warns(rlrecord.RLRecordWarning, match="Rows were assumed.* with --tuple actions "):
        assert converted(source).to_numpy()["actions"].tolist() == [[0, 1], [10, 11]] * 2
    assert run_cli("convert", source, tmp_path / "told", "--tuple", "actions").exit_code == 0
    for name in ("actions", "prev_actions"):
        assert_same(rlrecord.open(tmp_path / "told").to_numpy()[name], tuple(np.tile(part, 2) for part in actions))
    with pytest.raises(rlrecord.ConfigError, match="tuples is 'rewards'"):
        rlrecord.convert(source, tmp_path / "other", tuples="rewards")


@pytest.mark.parametrize("without", [["t"], ["t", "new_obs"], ["t", "new_obs", "eps_id"]])
@pytest.mark.parametrize(("lost", "t"), [(0, [None] * 3), (1, [0, None, None])])
def test_steps_are_not_counted_across_a_skipped_line(tmp_path, without, lost, t):
    lines = [steps(1, n, n + 1, ends=n == 3, without=without, infos=[{"n": n}]) for n in range(4)]
    lines[lost] = "broken"
    data = skipping(tmp_path, *lines, steps(2, without=without, infos=[{}] * 3))
    columns = data.to_numpy()
    assert columns["t"].tolist() == [*t, 0, 1, 2]
    assert columns["new_infos"][0] == (None if lost else {"n": 2})
    assert data.summary().query("complete")["return"].tolist() == [4.5]


@pytest.mark.parametrize("rows", [[[HUGE, HUGE + 1]] * 3, [5, HUGE, -HUGE], [0.5, -(2**63) - 1, 1], ["a", [2**64], 1]])
@pytest.mark.parametrize("lines", [1, 2])
def test_ints_beyond_64_bits_wherever_they_stand(tmp_path, rows, lines):
    assert convert_lines(tmp_path, *[steps(n, x=rows) for n in range(lines)])["x"].tolist() == rows * lines


@given(st.lists(st.one_of(st.integers(-(10**21), 10**21), st.floats(-1, 1)), max_size=5), st.integers(0, 40))
def test_long_ints_are_found_across_the_pieces_that_are_searched(numbers, before_cut):
    text = " " * (json_lines._SEARCHED_BYTES - before_cut) + json.dumps(numbers)
    assert json_lines.has_long_ints(text.encode()) == any(type(n) is int and len(str(n)) >= 20 for n in numbers)


def test_text_in_a_mixed_column_keeps_a_last_nul(tmp_path):
    columns = convert_lines(tmp_path, steps(1, x=["a", 1.5, 2]), steps(2, x=["a\0"] * 3, y=[1, 2, 3]))
    assert_same(columns["x"].tolist(), ["a", 1.5, 2, *["a\0"] * 3])


def test_rewards_of_uneven_shape_are_pointed_out(tmp_path):
    with pytest.warns(rlrecord.RLRecordWarning, match="differ in the shape or type of rewards"):
        convert_lines(tmp_path, steps(1), steps(2, rewards=[[1, 2]] * 3))


@pytest.mark.parametrize("lost", [0, 1, 2])
def test_a_conversion_that_has_lost_a_file_does_not_count_as_done(tmp_path, monkeypatch, lost):
    monkeypatch.setattr(bulk_writer, "MAX_PARTS", 1)
    source = [write_lines(tmp_path / name / "a.json", steps(n)) for n, name in enumerate("abc")]
    rlrecord.convert(source, tmp_path / "out")
    assert rlrecord.convert(source, tmp_path / "out").already_done
    sorted((tmp_path / "out").rglob("*.parquet"))[lost].unlink()
    with pytest.raises(rlrecord.ConfigError, match=f"{re.escape(str(tmp_path))}.*steps may be missing"):
        rlrecord.convert(source, tmp_path / "out")
