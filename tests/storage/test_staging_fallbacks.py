"""When a batch with device tensors gets a plain copy: by design and in silence, or else with one warning."""

import threading
import warnings
from collections import deque

import numpy as np
import pandas as pd
import pytest
import torch

import rlrecord
from rlrecord.dataset.scan import Scan
from rlrecord.format.batch import Batch, Padding, Part
from tests.support.late_device import LateDevice, OnDevice, on_device
from tests.support.same import assert_same
from tests.support.tensors import fast_path, stored


@pytest.fixture
def device():
    OnDevice.plain_copies = 0
    return LateDevice()


@pytest.fixture
def writer(tmp_path, device):
    with device.attach(rlrecord.Writer(tmp_path / "device")) as writer:
        yield writer


def numbers(writer):
    return [int(columns["x"][0]) for columns in stored(str(writer.location))]


def break_with(monkeypatch, target, error):
    """Makes a step of the fast path raise, with other numbers in the message each time."""
    calls, start = [], threading.Thread.start

    def fail(*arguments, **options):
        if target.endswith("Thread.start") and arguments[0].name != "rlrecord-staging":
            return start(*arguments)
        calls.append(target)
        raise error(f"no luck with {len(calls)} MiB")

    monkeypatch.setattr(target, fail)


FAULTS = [
    ("tests.support.late_device.LateDevice._pin", RuntimeError),
    ("tests.support.late_device.OnDevice.new_empty", torch.cuda.OutOfMemoryError),
    ("tests.support.late_device.OnDevice.record_stream", NotImplementedError),
    ("tests.support.late_device.Event.record", TypeError),
    ("threading.Thread.start", RuntimeError),
]


@pytest.mark.parametrize(("target", "error"), FAULTS)
def test_a_fault_warns_once_from_the_callers_line_and_the_next_batch_tries_again(writer, monkeypatch, target, error):
    with fast_path(writer, 1), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with monkeypatch.context() as patch:
            break_with(patch, target, error)
            for number in range(3):
                writer.write({"x": on_device([number])})
        writer.write({"x": on_device([3])})
    [warning] = caught
    assert (warning.category, warning.filename) == (rlrecord.RLRecordWarning, __file__)
    assert "no luck with 1 MiB" in str(warning.message)
    assert (numbers(writer), OnDevice.plain_copies) == ([0, 1, 2, 3], 3)


def test_each_cause_has_its_warning_and_one_that_is_raised_loses_no_batch(writer, device, monkeypatch):
    device.is_held = True
    writer.write({"x": on_device([0])})
    threading.Timer(0.05, device.let_through).start()
    for number, (target, error) in enumerate(FAULTS[:2], 1):
        with monkeypatch.context() as patch, warnings.catch_warnings():
            warnings.simplefilter("error")
            break_with(patch, target, error)
            with pytest.raises(rlrecord.RLRecordWarning, match=f"stored whole.*{error.__name__}: no luck"):
                writer.write({"x": on_device([number] * 2**14)})
        assert numbers(writer) == list(range(number + 1))


def assert_as_on_the_host(tmp_path, make):
    with rlrecord.Writer(tmp_path / "host") as plain:
        plain.write_batch(Batch([make(torch.tensor)]))
    [[found], [expected]] = ([b.parts[0] for b in Scan.open(tmp_path / name).batches()] for name in ("device", "host"))
    assert_same(vars(found), vars(expected))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda move: Part({"x": move([1])}, "p" * 200), "more than 128 characters"),
        (lambda move: Part({"x": move([1, 2]), "seq_lens": list(move([2]))}), "needs the values"),
        (lambda move: Part({"x": move([1, 2]), "y": pd.Series([2**60 + 1, None], dtype="Int64")}), "missing values"),
        (lambda move: Part({"x": [move([1, 2])], "seq_lens": [2]}, padding=Padding(2, stacked=True)), "seemed wrong"),
    ],
)
def test_a_good_batch_that_cannot_be_checked_early_warns(tmp_path, writer, make, cause):
    with fast_path(writer, 0), pytest.warns(rlrecord.RLRecordWarning, match=cause):
        writer.write_batch(Batch([make(on_device)]))
    assert_as_on_the_host(tmp_path, make)


@pytest.mark.parametrize(
    "make",
    [
        lambda move: Part({"x": [1], "infos": [{"loss": move(1.0)}]}),
        lambda move: Part({"x": move([[]])}),
        lambda move: Part({"x": move([1, 2])}, agent_id=move([4, 5])),
    ],
)
def test_a_plain_copy_by_design_is_silent(tmp_path, writer, make):
    with fast_path(writer, 0), warnings.catch_warnings():
        warnings.simplefilter("error")
        writer.write_batch(Batch([make(on_device)]))
    assert_as_on_the_host(tmp_path, make)


@pytest.mark.parametrize(
    "make",
    [
        lambda move: Part({"x": deque(move([1, 2]))}),
        lambda move: Part({"x": move([1, 2]), "y": {"t": range(2), "pair": (deque([1, 2]),)}}, agent_id=range(2)),
        lambda move: Part({"x": move([1]), "infos": [{"at": np.datetime64("2020-01-01"), "raw": bytearray(b"a")}]}),
        lambda move: Part({"x": move([1]), "y": np.ma.array([1])}),
        lambda move: Part({"x": move([1])}, extras={"max_seq_len": move(4)}),
        lambda move: Part(
            {"x": move([[1, 2], [3, 0]]), "infos": [{}, {}, {}], "seq_lens": move([2, 1])},
            padding=Padding(2, stacked=True),
        ),
    ],
)
def test_whatever_else_can_be_stored_takes_the_fast_path(tmp_path, writer, make):
    with fast_path(writer, 1):
        writer.write_batch(Batch([make(on_device)]))
    assert OnDevice.plain_copies == 0
    assert_as_on_the_host(tmp_path, make)
