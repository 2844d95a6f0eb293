"""What the encoder remembers of earlier batches and infos never stands in for a look at the next ones."""

import tracemalloc
from collections import OrderedDict

import numpy as np
import pytest
from ray.rllib.policy.sample_batch import SampleBatch

import rlrecord
from rlrecord.format import leaves
from rlrecord.format.batch import Part
from rlrecord.format.objects.object_column import encode_objects
from rlrecord.rllib.batches import sample_batch_of
from tests.format.test_round_trip import assert_round_trip
from tests.support.same import assert_same


def batch_of(infos):
    return SampleBatch({"t": np.arange(len(infos)), "infos": infos})


def test_dicts_of_dicts_that_look_alike_keep_their_types():
    keys = [0, "0", 1, True, 1.0, np.int64(0), np.int32(0), np.int64(0).tobytes(), None, (0,), "é", "\ud800", 2**70]
    insides = [{}, OrderedDict(), [], (), None, np.zeros(0), b"", np.float64(0), np.int64(0), {"a": {}}]
    infos = [{0: {key: {}}} for key in keys] + [{0: {"agent0": inside}} for inside in insides]
    first = {0: {"agent0": {}}}
    assert_round_trip([batch_of(rows) for info in infos for rows in ([info, {}], [first, {}, info])] * 2)


def test_a_dict_of_dicts_that_is_changed_in_place(tmp_path):
    info = {0: {"agent0": {}}}
    with rlrecord.Writer(tmp_path) as writer:
        writer.write({"infos": [info]})
        info[0]["agent0"]["x"] = {}
        writer.write({"infos": [info]})
    assert rlrecord.open(tmp_path).to_numpy()["infos"].tolist() == [{0: {"agent0": {}}}, {0: {"agent0": {"x": {}}}}]


def test_a_dict_of_dicts_that_holds_itself_twice_is_refused(tmp_path):
    info = {}
    info["a"] = info["b"] = info
    with rlrecord.Writer(tmp_path, strict=True) as writer, pytest.raises(rlrecord.BatchError, match=r"infos\.a"):
        writer.write({"infos": [info]})


def test_infos_whose_notes_change_over_a_long_batch():
    kinds = [lambda t: {"t": t}, lambda t: {"t": np.int16(t)}, lambda t: {t % 3: {}}, lambda t: {"t": (t,)}]
    assert_round_trip([batch_of([{} if t % 7 == 3 else kinds[t // 300 % 4](t) for t in range(1500)])])


@pytest.mark.parametrize("info", [lambda t: {"t": t}, lambda t: {"a": {"t": t}}, lambda t: {"t": b"%d" % t}])
def test_encoding_infos_takes_memory_for_their_text_alone(info):
    rows = list(map(info, range(20_000)))
    tracemalloc.start()
    try:
        encode_objects(rows, "infos", None)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1000 * len(rows)


def test_batches_of_any_length_share_one_outline():
    def columns(rows):
        return {"obs": np.zeros((rows, 3)), "t": np.arange(rows), "infos": [{}] * rows}

    leaves.take_apart(Part(columns(1)))
    misses = leaves._flat_outline.cache_info().misses
    assert [leaves.take_apart(Part(columns(rows))).rows for rows in range(5)] == list(range(5))
    assert leaves._flat_outline.cache_info().misses == misses


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"t": np.zeros(3)}, "obs has 2 rows but t has 3"),
        ({"infos": [{}]}, "obs has 2 rows but infos has 1"),
        ({"t": np.zeros(())}, "t is a single ndarray"),
        ({"t": np.ma.masked_equal([0.0, 1.0], 0)}, "t is a masked array"),
    ],
)
def test_a_known_outline_does_not_excuse_a_batch(tmp_path, changed, message):
    columns = {"obs": np.zeros((2, 3)), "t": np.zeros(2), "infos": [{}, {}]}
    with rlrecord.Writer(tmp_path) as writer:
        writer.write(columns)
        with pytest.raises(rlrecord.BatchError, match=message):
            writer.write(columns | changed)


def test_a_sample_batch_is_as_its_constructor_makes_it_and_shares_nothing():
    columns = {"obs": np.zeros((2, 3)), "t": np.arange(2)}
    used = sample_batch_of(Part(columns))
    used.set_get_interceptor(lambda value: value + 1)
    used["rewards"] = used[1:].copy()["t"], used["t"]
    del used["obs"]
    fresh, constructed = sample_batch_of(Part(columns)), SampleBatch(columns)
    assert_same(fresh, constructed)
    assert vars(sample_batch_of(Part(columns))) == vars(SampleBatch(columns))
