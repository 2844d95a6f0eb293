from collections import OrderedDict

import numpy as np
import torch

from rlrecord.recording.env_log import EnvLog, InfoLog, snapshot
from tests.support.same import assert_same


def info():
    return {"list": [[1]], "array": np.zeros(2), "ordered": OrderedDict(a=({"b": 1},)), "set": {1}, 3: np.float32(1)}


def test_a_snapshot_is_equal_and_shares_nothing():
    given = info()
    copied = snapshot(given)
    given["list"][0].append(2)
    given["array"] += 1
    given["ordered"]["a"][0]["b"] = 2
    given["set"].add(2)
    assert_same(copied, info())


def test_a_tensor_is_copied():
    given = {"tensor": torch.zeros(2)}
    copied = snapshot(given)
    given["tensor"] += 1
    assert copied["tensor"].tolist() == [0, 0]


def test_an_info_that_contains_itself_is_copied_one_level_deep():
    given = {"n": 1}
    given["left"] = given["right"] = given
    copied = snapshot(given)
    given["n"] = 2
    assert copied["n"] == 1


def test_steps_are_given_once_and_then_forgotten():
    log = EnvLog()
    for t in range(4):
        log.add_joint({"me": 0}, {"me": {"t": t}}, {}, {})
    assert log.take("me", 2).columns()["new_infos"] == [{"t": 1}, {"t": 2}]
    assert log.take("me", 2) is None
    last = log.take("me", 1).columns()
    assert (last["t"].tolist(), last["infos"], log.has_steps) == ([2], [{"t": 2}], False)


def test_a_single_agents_infos_overlap_by_one():
    log = InfoLog()
    log.infos += range(4)
    assert (log.take(2), log.take(2), log.has_steps) == ([0, 1, 2], None, True)
    assert (log.take(1), log.taken, log.has_steps) == ([2, 3], 3, False)
