"""Large arrays and bytes in infos come back with the values and types that small ones do."""

import io
import json
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow.parquet as pq
import pytest

import rlrecord
from rlrecord.dataset.tables import frames
from rlrecord.dataset.tables.blocks import step_blocks
from rlrecord.dataset.tables.lazy_lists import LazyLists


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


@pytest.fixture
def lazily(monkeypatch):
    monkeypatch.setattr(frames, "_MOST_NUMBERS_IN_LISTS", 0)


def cells(series):
    """As text, which tells 1 from 1.0 and from True."""
    return repr([None if isinstance(cell, float) else cell for cell in series])


@pytest.mark.parametrize("max_file_bytes", [1, 2**26])
@pytest.mark.parametrize("case", CASES)
def test_every_table_has_the_values_in_their_common_type(tmp_path, monkeypatch, case, max_file_bytes):
    written, expected = CASES[case]
    data = record(tmp_path / "run", written, max_file_bytes=max_file_bytes)
    by_step = repr([cell for value in [*expected, None] for cell in (None, value)])
    for most in (frames._MOST_NUMBERS_IN_LISTS, 0):
        monkeypatch.setattr(frames, "_MOST_NUMBERS_IN_LISTS", most)
        assert cells(data.summary()["final_info.x"]) == repr([*expected, None])
        assert cells(data.to_pandas()["new_infos.x"]) == by_step
    assert repr(data.to_polars().select(pl.col("new_infos.x")).collect().to_series().to_list()) == by_step
    assert repr([cell for block in step_blocks(data._scan, None)[1] for cell in block["new_infos.x"]]) == by_step
    rlrecord.compact(tmp_path / "run", tmp_path / "typed", typed_infos=True)
    assert repr(pq.read_table(tmp_path / "typed")["new_infos.x"].to_pylist()) == by_step


def test_vectors_of_floats_stay_arrays(tmp_path, lazily):
    cell = record(tmp_path, [image(0, "float32", (300,))]).summary()["final_info.x"][0]
    assert cell.dtype == np.float32
    assert np.array_equal(cell, image(0, shape=(300,)))


def test_few_images_are_an_ordinary_column_and_many_take_their_own_size(tmp_path):
    data = record(tmp_path, [image(number, shape=(84, 84, 4)) for number in range(100)])
    assert data.filter(eps_id=3).summary()["final_info.x"].dtype == object
    tracemalloc.start()
    summary = data.summary()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 8 * 100 * 84 * 84 * 4
    assert summary["final_info.x"][99] == image(99, shape=(84, 84, 4)).tolist()


def assigned(frame):
    frame.loc[frame["eps_id"] == 0, "x"] = None
    return frame["x"]


@pytest.mark.parametrize(
    "operation",
    [
        lambda frame: frame.sort_values("eps_id", ascending=False)["x"],
        lambda frame: frame.dropna(subset="x")["x"].map(lambda cell: cell[0][0][1] + 255),
        lambda frame: frame["x"].explode(),
        lambda frame: frame["x"].reindex([2, 9], fill_value=0),
        lambda frame: frame.groupby("final_info.won")["x"].last(),
        lambda frame: pd.concat([frame, frame.iloc[::2]])["x"],
        lambda frame: [frame.iloc[0]["x"], frame.to_csv(), frame.to_json(), repr(frame), *frame["x"].astype(str)],
        lambda frame: [repr(pd.read_parquet(io.BytesIO(frame.to_parquet()))["x"][0])],
        assigned,
    ],
)
def test_pandas_treats_lazy_lists_as_it_does_lists(tmp_path, lazily, operation):
    lazy = record(tmp_path, [image(0), None, image(2)]).summary().rename(columns={"final_info.x": "x"})
    assert isinstance(lazy["x"].array, LazyLists)
    plain = lazy.assign(x=pd.Series([image(0).tolist(), None, image(2).tolist(), None]))
    assert list(operation(lazy)) == list(operation(plain))


def test_filters_take_a_function_of_the_images(tmp_path, lazily):
    data = record(tmp_path, [image(number) for number in range(4)])
    is_late = lambda images: images.map(lambda cell: cell is not None and cell[0][0][0] >= 2)  # noqa: E731
    assert data.filter(final_info={"x": is_late}).summary()["eps_id"].tolist() == [2, 3]
    assert len(data.filter(where={"new_infos.x": is_late})) == 2
    with pytest.raises(rlrecord.QueryError, match="Give a function instead"):
        data.filter(final_info={"x": 3})
