"""The path of CUDA tensors, on a device whose copies arrive late. test_devices.py has what a GPU can run too."""

import contextlib
import errno
import subprocess
import sys
import threading
import weakref
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import rlrecord
from rlrecord.dataset.scan import Scan
from rlrecord.format.batch import Batch, Padding, Part
from rlrecord.storage.devices.staging import Staging
from rlrecord.storage.journal.appending import Journal
from tests.support.late_device import LateDevice, OnDevice, on_device
from tests.support.numbered import run_python
from tests.support.same import assert_same
from tests.support.tensors import DTYPES, awkward_columns, random_bits, stored

BUFFER = 2**16


@pytest.fixture
def device():
    OnDevice.plain_copies = 0
    return LateDevice(held=True)


@pytest.fixture
def writer(tmp_path, device):
    with device.attach(rlrecord.Writer(tmp_path), max_bytes=3 * BUFFER + 5000) as writer:
        yield writer
        device.let_through()


def numbered(number, move=on_device):
    return {"x": move(np.full(3, number))}


def numbers(path):
    return [int(columns["x"][0]) for columns in stored(path)]


@contextlib.contextmanager
def blocked(call):
    """Checks that a call does not return until the body has run."""
    thread = threading.Thread(target=call)
    thread.start()
    thread.join(0.1)
    assert thread.is_alive()
    yield
    thread.join(60)
    assert not thread.is_alive()


def wait_for_thread():
    for thread in threading.enumerate():
        if thread.name == "rlrecord-staging":
            thread.join(60)


def test_write_waits_for_no_copy_and_starts_one_for_all_columns(tmp_path, writer, device):
    tensors, arrays = awkward_columns(on_device)
    for dtype in DTYPES:
        tensor, arrays[dtype] = random_bits(dtype, (4, 3))
        tensors[dtype] = on_device(tensor)
    writer.write(tensors)
    assert (device.sent, OnDevice.plain_copies, writer._staging.pending) == (1, 0, 1)
    with blocked(writer.flush):
        device.let_through()
    assert_same(stored(tmp_path), [arrays])


def test_host_batches_need_no_staging_even_while_a_device_is_in_use(tmp_path, writer, device):
    writer.write(numbered(0, np.asarray))
    writer.write(numbered(1, torch.tensor))
    writer.flush()
    assert writer._staging is None
    writer.write(numbered(2))
    assert (writer._staging.pending, numbers(tmp_path)) == (1, [0, 1])


def test_a_program_without_device_tensors_builds_no_staging_and_imports_no_snapshot(tmp_path):
    code = """
        from rlrecord.storage.devices.staging import Staging
        Staging.__init__ = None
        with rlrecord.Writer(path) as writer:
            writer.write({"x": [0]})
            writer.flush()
        print("rlrecord.storage.devices.snapshot" in sys.modules)
    """
    assert run_python(code, tmp_path).strip() == "False"
    assert numbers(tmp_path) == [0]


def test_threads_whose_first_device_batches_coincide_share_one_staging(tmp_path, writer, device, monkeypatch):
    both_are_building = threading.Barrier(2, timeout=60)

    def build(*arguments):
        both_are_building.wait()
        return Staging(*arguments)

    monkeypatch.setattr("rlrecord.storage.writer.Staging", build)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(writer.write, [numbered(0), numbered(1)]))
    assert writer._staging.pending == 2


def test_the_caller_may_overwrite_or_free_everything_at_once(tmp_path, writer, device):
    def columns(move):
        return {
            "obs": OrderedDict(camera=move(torch.ones(2, 3)), pair=(np.arange(2), torch.arange(2))),
            "rewards": [1.0, 2.0],
            "infos": [{"score": 1}, {"path": [np.ones(2)], 7: {"loss": move(torch.tensor(3.0))}, "tags": {"a"}}],
            "objects": np.array([{"a": 1}, None]),
        }

    given, agents, extras = columns(on_device), ["a", "b"], {"note": [1]}
    writer.write_batch(Batch([Part(given, "p", agents, extras=extras)], extras=extras))
    assert (device.sent, OnDevice.plain_copies) == (1, 0)
    camera, (array, tensor), (flat, deep) = given["obs"]["camera"], given["obs"]["pair"], given["infos"]
    for values in (camera, array, tensor, deep["path"][0], deep[7]["loss"]):
        values[...] = 9
    for container in (given["rewards"], flat, deep["tags"], given["objects"][0], agents, extras["note"], given["obs"]):
        container.clear()
    reference = weakref.ref(camera)
    del camera
    assert reference() is None
    device.let_through()
    writer.write_batch(Batch([Part(columns(lambda tensor: tensor), "p", ["a", "b"])]))
    staged, plain = Scan.open(tmp_path).batches()
    assert_same(staged.parts[0].columns, plain.parts[0].columns)
    assert list(staged.parts[0].agent_id) == ["a", "b"]
    assert staged.extras == staged.parts[0].extras == {"note": [1]}


def test_a_host_batch_waits_for_earlier_ones_and_is_journalled_when_write_returns(tmp_path, writer, device):
    writer.write(numbered(0, np.asarray))
    writer.write(numbered(1))
    writer.write(numbered(2))
    assert numbers(tmp_path) == [0]
    with blocked(lambda: writer.write(numbered(3, np.asarray))):
        device.let_through(2)
    assert numbers(tmp_path) == [0, 1, 2, 3]


def test_a_batch_is_journalled_when_it_arrives_without_another_call(tmp_path, writer, device):
    writer.write(numbered(1))
    device.let_through()
    wait_for_thread()
    assert numbers(tmp_path) == [1]


def test_a_full_queue_pushes_back_and_buffers_are_reused(tmp_path, writer, device):
    for number in range(3):
        writer.write(numbered(number))
    with blocked(lambda: writer.write(numbered(3))):
        assert device.sent == 3
        device.let_through(1)
    device.let_through()
    for number in range(4, 60):
        writer.write(numbered(number, on_device if number % 7 else np.asarray))
    writer.flush()
    assert numbers(tmp_path) == list(range(60))
    assert device.allocated == [BUFFER] * 3


def test_host_columns_count_towards_the_bound_and_a_larger_batch_goes_alone(tmp_path, writer, device):
    writer.write(numbered(0) | {"host": np.zeros((3, BUFFER), np.uint8)})
    with blocked(lambda: writer.write(numbered(1))):
        device.let_through()
    writer.write(numbered(2) | {"host": on_device(np.zeros((3, 2 * BUFFER), np.uint8))[:, :BUFFER]})
    writer.flush()
    assert numbers(tmp_path) == [0, 1, 2]
    assert device.allocated == [BUFFER, 4 * BUFFER]
    assert not writer._staging._idle_buffers


def test_several_threads_keep_their_own_order(tmp_path, writer, device):
    def write(first):
        for number in range(first, first + 30):
            writer.write(numbered(number, on_device if number % 5 else np.asarray))

    device.let_through()
    threads = [threading.Thread(target=write, args=(first,)) for first in (0, 100, 200)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    writer.flush()
    assert sorted(numbers(tmp_path), key=lambda n: n // 100) == [*range(30), *range(100, 130), *range(200, 230)]


@pytest.mark.parametrize("padding", [None, Padding(4), Padding(4, stacked=True)], ids=str)
def test_sequences_whose_lengths_are_on_the_device_need_no_wait(tmp_path, writer, device, padding):
    shape = (7, 2) if padding is None else (3, 4, 2) if padding.stacked else (12, 2)
    arrays = {
        "state_in_0": np.ones((3, 5), np.float32),
        "obs": np.random.default_rng(0).random(shape),
        "seq_lens": np.array([4, 1, 2], np.int32),
    }
    other = Part({"y": on_device([1])}, "other")
    writer.write_batch(Batch([Part({key: on_device(v) for key, v in arrays.items()}, padding=padding), other]))
    assert (device.sent, OnDevice.plain_copies) == (1, 0)
    device.let_through()
    writer.flush()
    assert_same(stored(tmp_path), [arrays])
    assert len(rlrecord.open(tmp_path)) == 8


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"y": on_device([1, 2])}, {}, "x has 3 rows but y has 2"),
        ({"y": on_device(1.0)}, {}, "y is a single"),
        ({"y": np.zeros(3, "i4,i4")}, {}, "y has the dtype"),
        ({"y": np.ma.masked_equal([0, 1, 2], 0)}, {}, "y is a masked array"),
        ({"seq_lens": [2, 2]}, {}, "seq_lens adds up to 4 rows but x has 3"),
        ({"seq_lens": on_device([1, 2]), "y": [1]}, {}, "seq_lens adds up to 3 rows but y has 1"),
        ({5: on_device([1, 2, 3])}, {}, "5 cannot be a column name"),
        ({}, {"agent_id": ["a"]}, "agent_id has 1"),
        ({}, {"phase": "test"}, "phase is 'test'"),
        ({}, {"policy_id": "p" * 300}, "too long"),
    ],
)
def test_write_itself_refuses_a_bad_batch(tmp_path, writer, device, columns, options, message):
    with pytest.raises(rlrecord.BatchError, match=message):
        writer.write(numbered(0) | columns, **options)
    assert device.sent == 0
    writer.write(numbered(1))
    device.let_through()
    writer.flush()
    assert numbers(tmp_path) == [1]


def test_write_itself_reports_an_object_that_cannot_be_stored(tmp_path, writer):
    cycle = {}
    cycle["self"] = cycle
    with pytest.warns(rlrecord.RLRecordWarning, match="infos.self"):
        writer.write(numbered(0) | {"infos": [cycle] * 3})
    with (
        LateDevice().attach(rlrecord.Writer(tmp_path, strict=True)) as strict,
        pytest.raises(rlrecord.BatchError, match=r"infos\.env"),
    ):
        strict.write(numbered(1) | {"infos": [{"env": object()}] * 3})
    assert numbers(tmp_path) == [0]


@pytest.mark.parametrize("move", [torch.tensor, on_device])
def test_agents_may_be_a_tensor(tmp_path, writer, device, move):
    device.let_through()
    writer.write(numbered(0), agent_id=move([4, 5, 4]))
    writer.flush()
    assert list(rlrecord.open(tmp_path).to_numpy()["agent_id"]) == ["4", "5", "4"]


@pytest.mark.parametrize("call", ["write", "write_host", "flush", "close"])
@pytest.mark.parametrize("cause", ["device-side assert", "seq_lens adds up to 5"])
def test_a_later_failure_is_raised_once_by_the_next_call(tmp_path, writer, device, call, cause):
    if cause.startswith("device"):
        device.failing = {1}
    writer.write(numbered(0))
    writer.write(numbered(1) | {"seq_lens": on_device([5])})
    writer.write(numbered(2))
    device.let_through()
    wait_for_thread()
    calls = {"write": lambda: writer.write(numbered(3)), "write_host": lambda: writer.write(numbered(3, np.asarray))}
    with pytest.raises(rlrecord.WriteError, match=f"An earlier batch.*{cause}"):
        (calls.get(call) or getattr(writer, call))()
    writer.close()
    assert numbers(tmp_path) == [0, 2]


@pytest.mark.parametrize("call", ["flush", "close"])
def test_batches_that_the_disk_refuses_are_kept_and_stored_later(tmp_path, writer, device, monkeypatch, call):
    def full(self, record):
        raise OSError(errno.ENOSPC, "No space left on device")

    writer.write(numbered(0, np.asarray))
    with monkeypatch.context() as patch:
        patch.setattr(Journal, "append", full)
        writer.write(numbered(1))
        writer.write(numbered(2))
        device.let_through()
        wait_for_thread()
        for refused in (lambda: writer.write(numbered(8)), lambda: writer.write(numbered(9)), getattr(writer, call)):
            with pytest.raises(rlrecord.WriteError, match=r"No space.*waiting in memory \(2\)"):
                refused()
    writer.close()
    assert numbers(tmp_path) == [0, 1, 2]


def test_nothing_is_lost_when_the_interpreter_exits(tmp_path):
    code = f"""if True:
        import atexit, threading, rlrecord
        from tests.support.late_device import LateDevice, on_device
        device = LateDevice(held=True)
        writer = device.attach(rlrecord.Writer({str(tmp_path)!r}))
        for number in range(3):
            writer.write({{"x": on_device([number])}})
        atexit.register(writer.write, {{"x": on_device([3])}})
        del writer
        def after_the_end():
            threading.main_thread().join()
            device.let_through()
        threading.Thread(target=after_the_end, daemon=True).start()
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    assert numbers(tmp_path) == [0, 1, 2, 3]
    assert {file.suffix for file in tmp_path.rglob("*") if file.is_file()} == {".parquet"}
