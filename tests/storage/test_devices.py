"""The CUDA path, with the same assertions on a real GPU and on the test device. These need no Ray."""

import contextlib
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import rlrecord
from benchmarks import gpu as benchmark
from rlrecord.storage.devices.staging import Staging
from rlrecord.storage.devices.transfer import Cuda
from tests.support.late_device import LateDevice, on_device
from tests.support.same import assert_same
from tests.support.tensors import DTYPES, awkward_columns, fast_path, random_bits, stored


class RealGpu:
    cuda = torch.cuda

    def move(self, tensor, index=0):
        if index >= torch.cuda.device_count():
            pytest.skip("needs two CUDA devices")
        return tensor.cuda(index)

    @contextlib.contextmanager
    def busy(self):
        """Queues about a second of work on the current stream, and checks that the body does not wait for it."""
        torch.cuda._sleep(2 * 10**9)
        done = torch.cuda.current_stream().record_event()
        yield
        assert not done.query()

    def graph(self):
        return torch.cuda.graph(torch.cuda.CUDAGraph())


class LateGpu:
    def __init__(self, monkeypatch):
        self.cuda = LateDevice()
        self.move, self.graph = on_device, self.cuda.graph
        monkeypatch.setattr("rlrecord.storage.writer.Cuda", lambda: self.cuda)

    @contextlib.contextmanager
    def busy(self):
        self.cuda.is_held = True
        try:
            yield
        finally:
            self.cuda.let_through()


needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture(params=[pytest.param("cuda", marks=needs_cuda), "test device"])
def gpu(request, monkeypatch):
    return RealGpu() if request.param == "cuda" else LateGpu(monkeypatch)


def distinct(path):
    return [np.unique(columns["x"]).tolist() for columns in stored(path)]


def test_every_kind_of_tensor_keeps_its_bits(tmp_path, gpu):
    tensors, arrays = awkward_columns(gpu.move)
    for dtype in DTYPES:
        tensor, array = random_bits(dtype, (4, 6))
        tensors[dtype], arrays[dtype] = gpu.move(tensor), array
        tensors[f"strided_{dtype}"], arrays[f"strided_{dtype}"] = tensors[dtype][:, ::2], array[:, ::2]
    tensors["infos"] = [{"loss": gpu.move(torch.tensor(1.0))}] * 4
    arrays["infos"] = [{"loss": np.array(1, np.float32)}] * 4
    if isinstance(gpu, RealGpu):
        tensors["sparse"], arrays["sparse"] = gpu.move(torch.eye(4)).to_sparse(), np.eye(4, dtype=np.float32)
    with fast_path(rlrecord.Writer(tmp_path), 2) as writer:
        writer.write(tensors)
        writer.write(tensors)
    assert_same(stored(tmp_path), [arrays] * 2)


@pytest.mark.parametrize("modes", [(True, False), (False, True)], ids=["made inside", "made outside"])
def test_a_buffer_serves_inside_and_outside_inference_mode(tmp_path, gpu, modes):
    with fast_path(rlrecord.Writer(tmp_path), 2) as writer:
        for number, mode in enumerate(modes):
            with torch.inference_mode(mode):
                writer.write({"x": gpu.move(torch.tensor([number]))})
            writer.flush(seal=False)
    assert distinct(tmp_path) == [[0], [1]]


def test_a_tensor_that_backward_needs_may_be_written(tmp_path, gpu):
    weight = gpu.move(torch.tensor([3.0])).requires_grad_()
    loss = (weight * weight).sum()
    with fast_path(rlrecord.Writer(tmp_path), 1) as writer:
        writer.write({"x": weight})
    loss.backward()
    assert (weight.grad.tolist(), distinct(tmp_path)) == ([6], [[3]])


@pytest.mark.parametrize("own_stream", [False, True])
def test_write_does_not_wait_and_the_tensor_may_be_overwritten(tmp_path, gpu, own_stream):
    stream = gpu.cuda.stream(gpu.cuda.Stream()) if own_stream else contextlib.nullcontext()
    with fast_path(rlrecord.Writer(tmp_path), 2) as writer, stream:
        tensor = gpu.move(torch.zeros(4096, 64))
        # The first use of a kernel, and new pinned memory, may wait for the device.
        writer.write({"x": tensor.fill_(0), "y": tensor[:, 0]})
        writer.flush()
        with gpu.busy():
            writer.write({"x": tensor.fill_(1), "y": tensor[:, 0]})
            tensor.fill_(2)
    assert distinct(tmp_path) == [[0], [1]]


def test_a_tensor_that_another_stream_made_may_be_freed(tmp_path, gpu):
    loader = gpu.cuda.Stream()
    with fast_path(rlrecord.Writer(tmp_path), 2) as writer:
        with gpu.cuda.stream(loader):  # A copy from unpinned memory is complete when it returns.
            tensor = gpu.move(torch.ones(2**18))
        writer.write({"x": tensor})
        writer.flush()
        with gpu.busy():
            writer.write({"x": tensor})
        del tensor
        with gpu.cuda.stream(loader):
            gpu.move(torch.zeros(2**18))  # The allocator would give this the same memory.
    assert distinct(tmp_path) == [[1], [1]]


def test_freed_tensors_and_host_batches_stay_whole_and_in_order(tmp_path, gpu, monkeypatch):
    buffers, allocate = [], Cuda.allocate

    def counted(*arguments):
        buffers.append(allocate(*arguments))
        return buffers[-1]

    monkeypatch.setattr(Cuda, "allocate", counted)
    side = 1024 if isinstance(gpu, RealGpu) else 128
    with fast_path(rlrecord.Writer(tmp_path), 53) as writer:
        writer._max_pending_bytes = 16 * side**2
        for number in range(60):
            tensor = torch.full((side, side), float(number))
            writer.write({"x": gpu.move(tensor) if number % 9 else tensor})
            gpu.move(torch.full((side, side), -1.0))
    assert distinct(tmp_path) == [[number] for number in range(60)]
    assert 1 <= len(buffers) <= 4
    assert all(buffer.value.is_pinned() for buffer in buffers if isinstance(gpu, RealGpu))


@pytest.mark.parametrize("width", [0, 2])
def test_a_batch_may_lie_on_several_gpus(tmp_path, gpu, width):
    # The first GPU's values fill the buffer to its last byte, unless the second has some too.
    arrays = {"a": np.arange(2**13), "b": np.ones((2**13, width), bool)}
    with fast_path(rlrecord.Writer(tmp_path), 1) as writer:
        writer.write({"a": gpu.move(torch.tensor(arrays["a"]), 1), "b": gpu.move(torch.tensor(arrays["b"]), 0)})
    assert isinstance(gpu, LateGpu) or torch.cuda.current_device() == 0
    assert_same(stored(tmp_path), [arrays])


def test_a_graph_capture_refuses_a_write_and_spares_the_batches_in_flight(tmp_path, gpu, monkeypatch):
    tensor = gpu.move(torch.ones(4))
    with fast_path(rlrecord.Writer(tmp_path), 1) as writer:
        with monkeypatch.context() as patch:  # The thread is to wait for this batch's event during the capture.
            patch.setattr(Staging, "_start_thread", lambda self: None)
            writer.write({"x": tensor})
        with gpu.graph():
            tensor += 1
            with pytest.raises(rlrecord.BatchError, match="CUDA graph"):
                writer.write({"x": tensor})
            writer.flush()
    assert distinct(tmp_path) == [[1]]


def test_a_capture_is_looked_for_on_the_tensors_own_device(tmp_path):
    device, tensor = LateDevice(), on_device([1], 1)
    with (
        device.attach(rlrecord.Writer(tmp_path)) as writer,
        device.graph(tensor.device),
        pytest.raises(rlrecord.BatchError, match="CUDA graph"),
    ):
        writer.write({"x": tensor})
    assert device.sent == 0


@needs_cuda
def test_the_driver_takes_the_exemption_from_captures():
    torch.zeros(1, device="cuda")
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(Cuda()._capture_exemption()).result() == (0 if torch.version.cuda else None)


def run_benchmark(tmp_path, gpu):
    batch = {key: gpu.move(value) for key, value in benchmark.make_batch((8, 3), torch.float32, "cpu").items()}
    return [benchmark.train(batch, way, gpu.move(torch.eye(2))) for way in ("not recording", benchmark.STAGED)]


def test_the_benchmark_measures_the_fast_path(tmp_path, gpu):
    assert all(0 < blocked < in_all for blocked, in_all in run_benchmark(tmp_path, gpu))


@pytest.mark.parametrize("fault", ["an error", "no device is seen"])
@pytest.mark.parametrize("check", [test_every_kind_of_tensor_keeps_its_bits, run_benchmark])
def test_these_checks_fail_if_plain_copies_were_made(tmp_path, gpu, monkeypatch, check, fault):
    def send(*arguments):
        raise RuntimeError("CUDA error: invalid argument")

    if fault == "an error":
        monkeypatch.setattr(Cuda, "send", send)
    else:
        monkeypatch.setattr(Cuda, "holds", lambda self, value: False)
    with (
        warnings.catch_warnings(),
        pytest.raises((AssertionError, SystemExit), match=r"0 of \d+ batches took the fast"),
    ):
        warnings.simplefilter("ignore")
        check(tmp_path, gpu)
