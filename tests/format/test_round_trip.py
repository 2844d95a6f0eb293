"""What is written comes back exactly, from the journal and from Parquet."""

import copy
import tempfile
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ray.rllib.policy.rnn_sequencing import pad_batch_to_sequences_of_same_size
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch

import rlrecord
from rlrecord.common.arrays import object_array
from rlrecord.format.batch import Batch, Padding, Part
from rlrecord.rllib.batches import from_rllib
from tests.format import strategies
from tests.support.footers import validate_footers
from tests.support.same import assert_same
from tests.support.slices import small_row_groups


def assert_round_trip(batches, **options):
    expected = copy.deepcopy(batches)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The columns .* differ", rlrecord.RLRecordWarning)
        with rlrecord.Writer(folder, strict=True, **options) as writer:
            for batch in batches:
                writer.write_batch(from_rllib(batch))
            early = rlrecord.open(folder)
            assert_same(list(early.batches()), batches, "journal")
        assert_same(list(early.batches()), batches, "opened before the seal")
        data = rlrecord.open(folder)
        assert_same(list(data.batches()), batches, "sealed")
        assert len(data) == sum(batch.agent_steps() for batch in expected)
        validate_footers(folder)


@given(st.lists(strategies.batches(), min_size=1, max_size=3), st.sampled_from([1, 2**26]))
@settings(max_examples=max(150, settings().max_examples))
def test_any_batches(batches, max_file_bytes):
    assert_round_trip(batches, max_file_bytes=max_file_bytes)


@given(
    st.lists(strategies.batches(), min_size=1, max_size=2), st.sampled_from([1, 40, 900]), st.sampled_from([1, 2**26])
)
@settings(max_examples=max(100, settings().max_examples))
def test_any_batches_in_slices(batches, row_group_bytes, max_file_bytes):
    with small_row_groups(row_group_bytes):
        assert_round_trip(batches, max_file_bytes=max_file_bytes)


@given(st.lists(st.lists(strategies.infos, min_size=1, max_size=5), min_size=1, max_size=2))
def test_any_infos(infos):
    assert_round_trip([SampleBatch({"t": np.arange(len(rows)), "infos": rows}) for rows in infos])


def lstm_batch():
    return SampleBatch(
        {
            "obs": {"position": np.arange(12, dtype=np.float32).reshape(6, 2) + 1, "id": np.arange(1, 7)},
            "rewards": np.ones(6, np.float32),
            "infos": object_array([{"step": step} for step in range(6)]),
            "eps_id": np.array([1, 1, 1, 1, 2, 2]),
            "state_in_0": np.arange(12, dtype=np.float32).reshape(3, 4),
            "state_out_0": np.ones((6, 4), np.float32),
            "seq_lens": np.array([3, 1, 2], np.int32),
        }
    )


def test_rllibs_own_padding():
    by_method, by_function = lstm_batch(), lstm_batch()
    by_method.right_zero_pad(4)
    pad_batch_to_sequences_of_same_size(by_function, 3, view_requirements={})
    assert len(by_method["rewards"]) == 12
    assert len(by_function["rewards"]) == 9
    assert_round_trip([by_method, lstm_batch(), by_function])


def test_padding_is_not_stored_as_rows(tmp_path):
    rewards = np.array([[1.0, 2.0, -9.0], [3.0, -8.0, -7.0]])
    columns = {"rewards": rewards, "state_in": {"h": np.ones((2, 3))}, "seq_lens": np.array([2, 1])}
    with rlrecord.Writer(tmp_path) as writer:
        writer.write_batch(Batch([Part(columns, padding=Padding(3, stacked=True))]))
    data = rlrecord.open(tmp_path)
    assert data.to_numpy()["rewards"].tolist() == [1, 2, 3]
    assert data.to_arrow()["seq_lens"].to_pylist() == [2, None, 1]
    assert_same(dict(next(data.batches())), columns)


def test_policies_of_different_shapes_that_come_and_go():
    def policy_batch(rows, width):
        return SampleBatch({"obs": np.full((rows, width), rows, np.float32)})

    assert_round_trip(
        [
            MultiAgentBatch({"b": policy_batch(2, 3), "a": policy_batch(1, 5)}, 2),
            MultiAgentBatch({"a": policy_batch(4, 5)}, 4),
            MultiAgentBatch({"c": policy_batch(0, 2), "b": policy_batch(3, 3)}, 7),
            MultiAgentBatch({}, 1),
        ]
    )


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_signalling_nans_survive_being_stored_wide(dtype):
    bits = {"float16": [0x7C01, 0xFE55], "float32": [0x7F800001, 0xFFC12345]}[dtype]
    nans = np.array(bits, f"u{np.dtype(dtype).itemsize}").view(dtype)
    assert_round_trip(
        [SampleBatch({"x": nans, "y": nans[:, None]}), SampleBatch({"x": np.ones(1), "y": np.ones((1, 1))})]
    )


def test_the_float32_that_text_rounds_twice():
    value = np.array([0x15AE43FD], np.uint32).view(np.float32)[0]
    assert np.float32(float(str(value))) != value
    assert_round_trip([SampleBatch({"t": np.arange(2), "infos": [{"x": value}, {"x": [-value]}]})])


def test_batches_across_many_row_groups_keep_their_order():
    rng = np.random.default_rng(0)
    frames = [rng.integers(0, 255, (41, 84, 84, 4), np.uint8) for _ in range(20)]
    assert_round_trip(
        [
            MultiAgentBatch(
                {"eyes": SampleBatch(obs=video[:-1], new_obs=video[1:]), "blind": SampleBatch(t=np.array([i]))}, 40
            )
            for i, video in enumerate(frames)
        ]
    )


def test_batches_are_the_readers_to_change(tmp_path):
    with rlrecord.Writer(tmp_path) as writer:
        for _ in range(2):
            writer.write({"obs": np.zeros((2, 3)), "frames": np.zeros((2, 2000), np.uint8), "infos": [{}, {}]})
    first, second = rlrecord.open(tmp_path).batches()
    first["obs"] += 1
    first["frames"] += 1
    first["infos"][0]["seen"] = True
    assert not second["obs"].any()
    assert not second["frames"].any()
    assert [*first["infos"], *second["infos"]] == [{"seen": True}, {}, {}, {}]
