import base64
import collections
import os
import pickle

import lz4.frame
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlrecord
from rlrecord.interchange.rllib_files.limits import BadRecord, Budget
from rlrecord.interchange.rllib_files.parsing.packed import unpack
from rlrecord.interchange.rllib_files.parsing.pickles import unpickle
from tests.support.rllib_json import convert_lines, steps
from tests.support.same import assert_same

VALUES = [
    np.arange(24, dtype=np.float32).reshape(2, 3, 4),
    np.asfortranarray(np.arange(6).reshape(2, 3)),
    np.arange(24, dtype=np.uint8).reshape(2, 3, 4).transpose(1, 0, 2),
    np.arange(10.0)[::2],
    np.zeros((0, 3), np.float16),
    np.array(["a", "bcd"]),
    np.array([{"a": np.float32(1.5), 2: (None, b"x")}, {}], object),
    {"a": (np.ones(2, bool), [np.int8(3), 2**80, -1.5, "é"]), "b": collections.OrderedDict(z=np.ones(1))},
    [{1, 2}, frozenset({"a"}), 1 + 2j, bytearray(b"ab"), b"", True],
]


def load(data, max_line_bytes=2**20):
    return unpickle(data, Budget(max_line_bytes))


def packed(data):
    return base64.b64encode(lz4.frame.compress(data)).decode()


class Calls:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


@pytest.mark.parametrize("protocol", range(2, 6))
def test_arrays_and_plain_containers_come_back_exactly(protocol):
    for value in VALUES * 2:  # The second time, plain arrays are known by their first pickle.
        assert_same(load(pickle.dumps(value, protocol)), value)


@pytest.mark.parametrize("protocol", range(2, 6))
def test_large_values_come_back_exactly(protocol):
    frames = np.random.default_rng(0).integers(0, 255, (5, 90, 200), np.uint8)
    for value in (frames, frames.T, frames[:4], {"a": frames}, [frames, frames], frames.tobytes(), bytearray(frames)):
        assert_same(unpack(packed(pickle.dumps(value, protocol)), Budget(2**20)), value)


@pytest.mark.parametrize("protocol", range(3, 6))
def test_a_large_array_is_not_copied(protocol):
    data = pickle.dumps(np.zeros(2**17), protocol)
    assert np.shares_memory(load(memoryview(data)), np.frombuffer(data, np.uint8))


def test_code_after_a_large_array_is_refused(tmp_path):
    with pytest.raises(BadRecord, match=r"posix\.mkdir"):
        load(pickle.dumps([np.zeros(2**14), Calls(os.mkdir, (str(tmp_path / "marker"),))], 5))
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize("damage", [lambda frame: frame[:-9], lambda frame: frame[:40] + b"\xff" * 9 + frame[49:]])
def test_a_large_damaged_frame_is_refused(damage):
    frame = lz4.frame.compress(pickle.dumps(np.zeros(2**17), 5))
    with pytest.raises(BadRecord, match="packed value"):
        unpack(base64.b64encode(damage(frame)).decode(), Budget(2**20))


def test_pickles_of_one_length_are_not_taken_for_each_other():
    for value in (np.ones((2, 3), "f4"), np.zeros((2, 3), "f4"), np.ones((3, 2), "f4"), np.ones((3, 2), "i4")):
        assert_same(load(pickle.dumps(value, 5)), value)


@pytest.mark.parametrize("module", ["numpy.core.numeric", "numpy._core.numeric"])
def test_both_numpy_generations_and_byte_orders_are_read(module):
    data = pickle.dumps(np.array([1, 2], ">i4"), 3).replace(b"numpy._core", b"numpy.core")
    assert load(data.replace(b"numpy.core", module.removesuffix(".numeric").encode())).tolist() == [1, 2]


@pytest.mark.parametrize("wrap", [lambda value: value, lambda value: np.array([{"deep": value}] * 3)])
@pytest.mark.parametrize("per_row", [False, True])
def test_a_pickle_that_would_run_code_is_refused_by_name(tmp_path, wrap, per_row):
    marker = tmp_path / "marker"
    data = pickle.dumps(wrap(Calls(os.mkdir, (str(marker),))))
    with pytest.raises(rlrecord.ConversionError, match=r"line 2: .*posix\.mkdir.*not run"):
        convert_lines(tmp_path, steps(), steps(obs=[packed(data)] * 3 if per_row else packed(data)))
    assert not marker.exists()
    pickle.loads(data)
    assert marker.exists()


@pytest.mark.parametrize(
    "reduced",
    [
        (np.ndarray, ((1,), np.dtype(object), b"\1" * 8)),
        (np.load, ("file",)),
        (bytearray, (2**40,)),
        (np.dtype, ("V8",)),
        (np.ones(1).__reduce__()[0], (np.ndarray, (0,), b"b"), (1, (1,), np.dtype(object), False, b"\1" * 8)),
        (np.ones(1).__reduce__()[0], (np.ndarray, (0,), b"b"), (1, (10**9,), np.dtype(object), False, [1])),
    ],
)
def test_allowed_names_cannot_be_turned_to_other_uses(reduced):
    with pytest.raises(BadRecord):
        load(pickle.dumps(Calls(*reduced)))


def test_shared_parts_count_each_time():
    cycle = []
    cycle.append(cycle)
    for value, cause in [([np.zeros(2**16)] * 100, "unpacks to"), (cycle, "nested")]:
        with pytest.raises(BadRecord, match=cause):
            load(pickle.dumps(value))
    with pytest.raises(BadRecord, match="Python objects"):
        load(pickle.dumps([[0] * 20_000] * 300))


@given(st.sampled_from(VALUES), st.integers(0, 10**4), st.binary(min_size=1, max_size=3))
def test_a_damaged_pickle_is_read_or_refused_but_never_crashes(value, position, noise):
    data = pickle.dumps(value, 5)
    position %= len(data)
    try:
        load(data[:position] + noise + data[position + len(noise) :])
    except BadRecord as error:
        assert "packed value" in str(error) or "dtype" in str(error) or "nested" in str(error)
