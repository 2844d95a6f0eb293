"""Exact comparison: the same types, keys, order, dtypes, shapes and bits."""

import struct

import numpy as np

SAMPLE_BATCH_ATTRIBUTES = ("count", "max_seq_len", "zero_padded", "time_major", "num_grad_updates", "is_training")


def assert_same(found, expected, where="value"):
    assert type(found) is type(expected), f"{where}: {type(found)} is not {type(expected)}"
    if hasattr(expected, "policy_batches"):
        assert found.env_steps() == expected.env_steps(), where
        assert_same(found.policy_batches, expected.policy_batches, where)
    elif isinstance(expected, dict):
        assert_same(list(found), list(expected), f"keys of {where}")
        for (key, item), own in zip(dict.items(expected), dict.values(found), strict=True):
            assert_same(own, item, f"{where}[{key!r}]")
        for name in SAMPLE_BATCH_ATTRIBUTES if hasattr(expected, "zero_padded") else ():
            assert_same(getattr(found, name), getattr(expected, name), f"{where}.{name}")
    elif isinstance(expected, list | tuple):
        assert len(found) == len(expected), where
        for index, (own, item) in enumerate(zip(found, expected, strict=True)):
            assert_same(own, item, f"{where}[{index}]")
    elif isinstance(expected, np.ndarray | np.generic):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape), f"{where}: {found!r} is not {expected!r}"
        if expected.dtype == object:
            assert_same(list(found.flat), list(expected.flat), where)
        else:
            assert found.tobytes() == expected.tobytes(), f"{where}: {found!r} is not {expected!r}"
    elif isinstance(expected, float | complex):
        bits = [struct.pack("dd", number.real, number.imag) for number in (found, expected)]
        assert bits[0] == bits[1], f"{where}: {found!r} is not {expected!r}"
    else:
        assert found == expected, f"{where}: {found!r} is not {expected!r}"
