"""The CUDA path on a real GPU. These need no Ray."""

import numpy as np
import pytest
import torch

import rlrecord
from rlrecord.storage.devices.transfer import Cuda
from tests.support.same import assert_same
from tests.support.tensors import DTYPES, awkward_columns, random_bits, stored

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def keep_busy():
    """Queues about a second of work on the current stream, and returns an event that follows it."""
    torch.cuda._sleep(2 * 10**9)
    return torch.cuda.current_stream().record_event()


def distinct(path):
    return [np.unique(columns["x"]).tolist() for columns in stored(path)]


def test_every_kind_of_tensor_keeps_its_bits(tmp_path):
    tensors, arrays = awkward_columns(torch.Tensor.cuda)
    for dtype in DTYPES:
        tensor, arrays[dtype] = random_bits(dtype, (4, 3))
        tensors[dtype] = tensor.cuda()
    tensors["infos"] = [{"loss": torch.tensor(1.0, device="cuda")}] * 4
    arrays["infos"] = [{"loss": np.array(1, np.float32)}] * 4
    tensors["sparse"], arrays["sparse"] = torch.eye(4, device="cuda").to_sparse(), np.eye(4, dtype=np.float32)
    with rlrecord.Writer(tmp_path) as writer:
        writer.write(tensors)
        with torch.inference_mode():
            writer.write(tensors)
    assert_same(stored(tmp_path), [arrays] * 2)


@pytest.mark.parametrize("own_stream", [False, True])
def test_write_does_not_wait_and_the_tensor_may_be_overwritten(tmp_path, own_stream):
    with rlrecord.Writer(tmp_path) as writer, torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        tensor = torch.zeros(4096, 64, device="cuda")
        # The first use of a kernel, and new pinned memory, may wait for the device.
        writer.write({"x": tensor.fill_(0), "y": tensor[:, 0]})
        writer.flush()
        busy = keep_busy()
        writer.write({"x": tensor.fill_(1), "y": tensor[:, 0]})
        tensor.fill_(2)
        assert not busy.query()
    assert distinct(tmp_path) == [[0], [1]]


def test_freed_tensors_and_host_batches_stay_whole_and_in_order(tmp_path, monkeypatch):
    buffers, allocate = [], Cuda.allocate

    def counted(*arguments):
        buffers.append(allocate(*arguments))
        return buffers[-1]

    monkeypatch.setattr(Cuda, "allocate", counted)
    with rlrecord.Writer(tmp_path, max_pending_bytes=2**24) as writer:
        for number in range(60):
            writer.write({"x": torch.full((1024, 1024), float(number), device="cuda" if number % 9 else "cpu")})
            torch.full((1024, 1024), -1.0, device="cuda")
    assert distinct(tmp_path) == [[number] for number in range(60)]
    assert 1 <= len(buffers) <= 4
    assert all(buffer.is_pinned() for buffer in buffers)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_a_batch_may_lie_on_several_gpus(tmp_path):
    with rlrecord.Writer(tmp_path) as writer:
        writer.write({"a": torch.arange(5, device="cuda:1"), "b": torch.arange(5, 10, device="cuda:0")})
    assert torch.cuda.current_device() == 0
    assert_same(stored(tmp_path), [{"a": np.arange(5), "b": np.arange(5, 10)}])


def test_a_write_inside_a_graph_capture_is_refused(tmp_path):
    tensor = torch.zeros(4, device="cuda")
    with rlrecord.Writer(tmp_path) as writer, torch.cuda.graph(torch.cuda.CUDAGraph()):
        tensor += 1
        with pytest.raises(rlrecord.BatchError, match="CUDA graph"):
            writer.write({"x": tensor})
