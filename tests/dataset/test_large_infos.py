"""Large arrays and bytes in infos come back with the values and types that small ones do, but for pandas' largest."""

import json
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow.parquet as pq
import pytest

import rlrecord
from rlrecord.dataset.tables import frames
from rlrecord.dataset.tables.blocks import frame_block, step_blocks


def image(number, dtype="uint8", shape=(10, 9, 4)):
    return ((np.arange(np.prod(shape)) + number) % 251).astype(dtype).reshape(shape)


def record(path, values, **options):
    """An episode of two steps for each value, which its final info holds, and then one that has not ended."""
    with rlrecord.Writer(path, **options) as writer:
        for number, value in enumerate([*values, None]):
            infos = [{}, {"won": number % 2 == 0, "x": value}]
            ends = [False, number < len(values)]
            writer.write({"eps_id": [number] * 2, "t": [0, 1], "terminateds": ends, "new_infos": infos})
    return rlrecord.open(path)


def as_floats(array):
    return array.astype(float).tolist()


HUGE = np.full((20, 20), 2**64 - 1, np.uint64)
#: What is written, and what is read.
CASES = {
    "images": ([image(0), None, image(2)], [image(0).tolist(), None, image(2).tolist()]),
    "masks": ([image(0, bool)], [image(0, bool).tolist()]),
    "halves": ([image(0, "float16")], [as_floats(image(0))]),
    "ints and floats": ([image(0), image(1, "float32") / 2], [as_floats(image(0)), as_floats(image(1) / 2)]),
    "bools and ints": ([image(0, bool), image(1)], [image(0, bool).astype(int).tolist(), image(1).tolist()]),
    "sizes": (
        [image(0), image(1, shape=(1, 2, 3)), image(0, shape=(2, 0, 3)), [[[7, None]]]],
        [image(0).tolist(), [[[1, 2, 3], [4, 5, 6]]], [[], []], [[[7, None]]]],
    ),
    "frames": ([(image(0), image(1))], [[image(0).tolist(), image(1).tolist()]]),
    "unsigned": ([HUGE], [HUGE.tolist()]),
    "no common number": ([HUGE, -np.ones((1, 1), int)], [[[str(2**64 - 1)] * 20] * 20, [["-1"]]]),
    "beside text": ([image(0), "lost"], [json.dumps(image(0).tolist(), separators=(",", ":")), "lost"]),
    "bytes": ([bytes(300), None, bytearray(b"ab" * 300), b"c"], [bytes(300), None, b"ab" * 300, b"c"]),
    "lists of bytes": ([[bytes(300), b"a"]], [[bytes(300), b"a"]]),
}


def cells(series):
    """As text, which tells 1 from 1.0 and from True."""
    return repr([None if isinstance(cell, float) else cell for cell in series])


@pytest.mark.parametrize("max_file_bytes", [1, 2**26])
@pytest.mark.parametrize("case", CASES)
def test_every_table_has_the_values_in_their_common_type(tmp_path, case, max_file_bytes):
    written, expected = CASES[case]
    data = record(tmp_path / "run", written, max_file_bytes=max_file_bytes)
    by_step = repr([cell for value in [*expected, None] for cell in (None, value)])
    assert cells(data.summary()["final_info.x"]) == repr([*expected, None])
    assert cells(data.to_pandas()["new_infos.x"]) == by_step
    assert repr(data.to_polars().select(pl.col("new_infos.x")).collect().to_series().to_list()) == by_step
    assert repr([cell for block in step_blocks(data._scan, None)[1] for cell in block["new_infos.x"]]) == by_step
    rlrecord.compact(tmp_path / "run", tmp_path / "typed", typed_infos=True)
    assert repr(pq.read_table(tmp_path / "typed")["new_infos.x"].to_pylist()) == by_step


def test_vectors_of_floats_stay_arrays(tmp_path):
    cell = record(tmp_path, [image(0, "float32", (300,))]).summary()["final_info.x"][0]
    assert cell.dtype == np.float32
    assert np.array_equal(cell, image(0, shape=(300,)))


def frame(number, dtype="uint8"):
    return image(number, dtype, (84, 84, 4))


@pytest.fixture
def as_arrays(monkeypatch):
    """One frame then counts as many, and is warned of."""
    monkeypatch.setattr(frames, "_MOST_NUMBERS_IN_LISTS", 10_000)
    with pytest.warns(rlrecord.RLRecordWarning, match=r"The arrays in \w+\.x hold [\d,]+ numbers. Past 10,000"):
        yield


def test_a_few_images_are_lists(tmp_path):
    data = record(tmp_path, [frame(0), frame(1)])
    assert data.summary()["final_info.x"].tolist() == [frame(0).tolist(), frame(1).tolist(), None]


def test_many_images_take_their_own_size(tmp_path, as_arrays):
    data = record(tmp_path, [frame(number) for number in range(100)])
    tracemalloc.start()
    summary = data.summary()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 8 * 100 * 84 * 84 * 4
    assert np.array_equal(np.stack(summary["final_info.x"].dropna()), [frame(number) for number in range(100)])


def described(cell):
    if isinstance(cell, np.ndarray):
        return type(cell), cell.dtype, cell.flags.writeable, cell.tolist()
    return list(map(described, cell)) if isinstance(cell, list) else cell


@pytest.mark.parametrize("max_file_bytes", [1, 2**26])
def test_among_many_numbers_only_the_large_arrays_stay_arrays(tmp_path, max_file_bytes, as_arrays):
    tiny, most, more = (image(0, shape=(size, 1)) for size in (2, 256, 257))
    written = [[tiny, more], (most, more.astype("int16")), [tiny], frame(1), None]
    expected = [[tiny.tolist(), more], [most.tolist(), written[1][1]], [tiny.tolist()], frame(1), None, None]
    column = record(tmp_path, written, max_file_bytes=max_file_bytes).summary()["final_info.x"]
    assert column.dtype == object
    assert described(column.tolist()) == described(expected)


@pytest.mark.parametrize("with_others", [False, True])
def test_images_in_infos_that_are_a_dict_of_arrays_stay_arrays_too(tmp_path, with_others, as_arrays):
    with rlrecord.Writer(tmp_path) as writer:
        writer.write({"t": [0, 1], "new_infos": {"x": np.stack([frame(0), frame(1)])}})
        if with_others:
            writer.write({"t": [2], "new_infos": {"y": np.ones(1)}})
    column = rlrecord.open(tmp_path).to_pandas()["new_infos.x"]
    assert described(column.tolist()) == described([frame(0), frame(1)] + [None] * with_others)


def test_a_column_of_images_is_an_ordinary_one(tmp_path, as_arrays):
    data = record(tmp_path, [frame(0), frame(1)])
    column = data.summary()["final_info.x"]
    column[0][0][0][0] = 99
    assert column[0][0][0][0] == 99
    assert data.summary()["final_info.x"][0][0][0][0] == 0
    assert column.str.len().dropna().tolist() == [84, 84]
    assert column.map(np.ndarray.tolist, na_action="ignore")[1] == frame(1).tolist()
    assert pd.isna(column[2])


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_commands_get_the_images_of_a_summary_as_lists(tmp_path, dtype, as_arrays):
    block = frame_block(record(tmp_path, [frame(0, dtype)]).summary())
    assert block["final_info.x"] == [frame(0, dtype).tolist(), None]


def test_filters_take_a_function_of_the_images(tmp_path):
    data = record(tmp_path, [frame(number) for number in range(4)])
    is_late = lambda images: images.map(lambda cell: cell is not None and cell[0][0][0] >= 2)  # noqa: E731
    assert data.filter(final_info={"x": is_late}).summary()["eps_id"].tolist() == [2, 3]
    assert len(data.filter(where={"new_infos.x": is_late})) == 2
    with pytest.raises(rlrecord.QueryError, match="Give a function instead"):
        data.filter(final_info={"x": 3})
