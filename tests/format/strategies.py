"""Hypothesis strategies for infos and batches of any shape."""

import math
from collections import OrderedDict

import ml_dtypes
import numpy as np
from hypothesis import strategies as st

from rlrecord.common.arrays import object_array

NUMBERS = ["bool", "int8", "uint8", "int16", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64"]
ODD_DTYPES = ["complex64", "datetime64[ms]", "S3", ">f4", ml_dtypes.bfloat16, ml_dtypes.float8_e5m2]
SHAPES = [(), (), (), (1,), (4,), (2, 3), (0,), (2, 0), (20, 20, 3)]

dtypes = st.sampled_from(NUMBERS * 3 + ODD_DTYPES).map(np.dtype)
seeds = st.integers(0, 2**32)
any_text = st.text(st.characters(), max_size=6) | st.sampled_from(["null", "\ud800x", "a,b\n", "\0"])


def random_bits(dtype, shape, seed):
    """Every bit pattern is as likely as any other, so NaNs with payloads and huge ints are common."""
    rng = np.random.default_rng(seed)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    data = np.frombuffer(rng.bytes(math.prod(shape) * dtype.itemsize), np.uint8)
    # A third of the bytes are 0xff, which makes exponents of all ones likely.
    return np.where(rng.random(len(data)) < 0.33, np.uint8(255), data).view(dtype).reshape(shape)


arrays = st.builds(random_bits, dtypes, st.sampled_from(SHAPES), seeds)
numpy_scalars = st.builds(random_bits, dtypes, st.just((1,)), seeds).map(lambda array: array[0])
keys = (
    st.sampled_from(["a", "b", "score", "1", "é"])
    | any_text
    | st.integers(0, 2)
    | st.tuples(st.integers(0, 1))
    | st.none()
)
scalars = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | any_text
    | numpy_scalars
    | st.binary(max_size=4)
    | st.complex_numbers()
    | any_text.filter(lambda text: "\0" not in text).map(np.str_)
)
objects = st.recursive(
    scalars | arrays | st.frozensets(st.integers(), max_size=2) | st.sets(st.text(max_size=1), max_size=2),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.lists(inner, max_size=2).map(object_array)
        | st.dictionaries(keys, inner, max_size=3)
        | st.dictionaries(keys, inner, max_size=2).map(OrderedDict)
    ),
    max_leaves=6,
)
infos = (
    st.just({})
    | st.dictionaries(st.sampled_from("abc"), scalars)
    | st.dictionaries(keys, objects, max_size=3)
    | objects
)


@st.composite
def leaves(draw, rows):
    def each(strategy):
        return draw(st.lists(strategy, min_size=rows, max_size=rows))

    kind = draw(st.sampled_from(["array"] * 6 + ["small", "strided", "unicode", "text", "ragged", "objects"]))
    if kind == "array":
        return random_bits(draw(dtypes), (rows, *draw(st.sampled_from(SHAPES))), draw(seeds))
    if kind == "small":
        return np.arange(rows).astype(draw(st.sampled_from(NUMBERS)))
    if kind == "strided":
        return random_bits(draw(dtypes), (3, rows), draw(seeds)).T
    if kind == "unicode":
        return np.array(each(any_text), dtype=str)
    if kind == "ragged":
        dtype, inner = draw(dtypes), draw(st.sampled_from([(), (2,)]))
        return object_array([random_bits(dtype, (length, *inner), length) for length in each(st.integers(0, 3))])
    return object_array(each(st.none() | any_text if kind == "text" else objects))


def nested(rows):
    return st.recursive(
        leaves(rows),
        lambda inner: (
            st.lists(inner, max_size=2).map(tuple)
            | st.dictionaries(st.sampled_from(["a", "b", "a.b", "0"]), inner, max_size=2)
            | st.dictionaries(st.integers(0, 2), inner, max_size=2)
            | st.dictionaries(st.sampled_from("ab"), inner, max_size=2).map(OrderedDict)
        ),
        max_leaves=3,
    )


@st.composite
def columns(draw, rows):
    names = st.sampled_from(
        ["obs", "new_obs", "actions", "rewards", "x", "obs.a", "phase", "Policy", "_extras", "_types.x", "é"]
    )
    by_name = {"t": np.arange(rows), **draw(st.dictionaries(names, nested(rows), max_size=3))}
    if draw(st.integers(0, 3)) == 0:
        frames = random_bits(np.dtype(draw(st.sampled_from(["uint8", "float32"]))), (rows + 1, 33, 33), draw(seeds))
        by_name["obs"], by_name["new_obs"] = frames[:-1], frames[1:].copy()
        by_name["new_obs"][draw(st.integers(0, 3)) :: 3] = 7
    if draw(st.booleans()):
        by_name["infos"] = draw(st.sampled_from([list, object_array]))(
            draw(st.lists(infos, min_size=rows, max_size=rows))
        )
    return by_name


@st.composite
def sample_batches(draw):
    from ray.rllib.policy.sample_batch import SampleBatch

    kind = draw(st.sampled_from(["plain", "plain", "sequences", "padded"]))
    if kind == "plain":
        return SampleBatch(
            draw(st.integers(0, 5).flatmap(columns)), _num_grad_updates=draw(st.sampled_from([None, 2.5]))
        )
    seq_lens = np.array(draw(st.lists(st.sampled_from([0, 1, 1, 2, 2, 3, 3]), min_size=1, max_size=3)), np.int32)
    sequences = len(seq_lens)
    by_name = draw(columns(int(seq_lens.sum()) if kind == "sequences" else sequences * 3))
    by_name |= {"seq_lens": seq_lens, "state_in_0": draw(leaves(sequences))}
    by_name["state_in_1"] = random_bits(
        np.dtype("float32"), (sequences, draw(st.sampled_from([2, 100])), 4), draw(seeds)
    )
    return SampleBatch(by_name, _max_seq_len=3, _zero_padded=kind == "padded")


@st.composite
def batches(draw):
    from ray.rllib.policy.sample_batch import MultiAgentBatch

    if draw(st.booleans()):
        return draw(sample_batches())
    policies = st.sampled_from(["default_policy", "a", "A", "red/blue %", 3])
    return MultiAgentBatch(draw(st.dictionaries(policies, sample_batches(), max_size=3)), draw(st.integers(0, 9)))
