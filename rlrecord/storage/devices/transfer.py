"""Copying tensors from a device to the host without waiting. Torch is used only if the caller has imported it."""

import ctypes
import functools
import sys
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rlrecord.errors import BatchError
from rlrecord.format.batch import Batch
from rlrecord.format.objects.values import MAX_DEPTH
from rlrecord.storage.devices.owned import Owned, PinnedBuffer

#: A batch that nests deeper is not staged. This is a little under the encoder's limit, so it never passes that.
MAX_STAGED_DEPTH = MAX_DEPTH - 4
#: Blocks until a copy has arrived, and raises if it failed. It is for the staging thread.
Wait = Callable[[], None]
#: `CU_STREAM_CAPTURE_MODE_RELAXED` in `cuda.h`.
_RELAXED_CAPTURE = 2


class Cuda:
    """All that staging needs of CUDA. Each GPU has a side stream, so that copies overlap the caller's kernels.

    The test device replaces `in_use` and the private methods, and runs the rest as a GPU would.
    """

    def __init__(self) -> None:
        self._streams: dict[Any, Owned] = {}

    def in_use(self) -> bool:
        """Whether this process can have any tensor on a GPU. It is asked for every batch."""
        # Another thread may be in the middle of importing torch.
        is_initialized = getattr(sys.modules.get("torch.cuda"), "is_initialized", None)
        return is_initialized is not None and bool(is_initialized())

    def holds(self, value: Any) -> bool:
        """Whether this is a dense tensor on a GPU. Raises `BatchError` if that GPU is capturing a graph."""
        if not self._is_gpu_tensor(value):
            return False
        cuda = self._api()
        with cuda.device(value.device):  # Each device has a current stream of its own.
            if cuda.is_current_stream_capturing():
                raise BatchError(
                    "A CUDA graph is being captured, so tensors have no values yet. Write after its replay."
                )
        return value.layout is sys.modules["torch"].strided and not value.is_quantized and not value.is_nested

    def allocate(self, size: int, device: Any) -> PinnedBuffer:
        """A host buffer that copies can fill while the caller goes on."""
        # Pinning needs a context, which it would otherwise create on GPU 0.
        with self._api().device(device):
            return PinnedBuffer(self._pin(size))

    def send(self, tensors: Sequence[Any], offsets: Sequence[int], target: Any) -> Wait:
        """Start one copy of a device's tensors to these byte offsets of `target`, a slice of a pinned tensor.

        They are first gathered on the device, on the caller's own stream. Whatever the caller does to them
        next is queued behind that, so it cannot change what is sent, and it never waits for the slow copy.
        """
        cuda, device, allow_waiting = self._api(), tensors[0].device, self._capture_exemption()
        # Inference mode keeps autograd out, and works on buffers that were made inside or outside of it.
        with cuda.device(device), sys.modules["torch"].inference_mode():
            if device not in self._streams:
                self._streams[device] = Owned(cuda.Stream(device))
            own_stream, side_stream = cuda.current_stream(device), self._streams[device].value
            packed = _gather(tensors, offsets, len(target), own_stream)
            side_stream.wait_stream(own_stream)
            # The block is freed once this returns. Its memory must not be handed out before it is read.
            packed.record_stream(side_stream)
            with cuda.stream(side_stream):
                target.copy_(packed, non_blocking=True)
            arrived = Owned(cuda.Event(blocking=True))  # Waiting for it sleeps rather than spins.
            arrived.value.record(side_stream)

        def wait() -> None:
            allow_waiting()
            with cuda.device(device):
                arrived.value.synchronize()

        return wait

    def _api(self) -> Any:
        return sys.modules["torch"].cuda

    def _is_gpu_tensor(self, value: Any) -> bool:
        torch = sys.modules["torch"]
        # A subclass, such as a distributed tensor, may not keep its values in its own storage.
        return type(value) in (torch.Tensor, torch.nn.Parameter) and value.is_cuda

    def _pin(self, size: int) -> Any:
        torch = sys.modules["torch"]
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def _capture_exemption(self) -> Callable[[], object]:
        """A function after which its thread may wait for an event while another thread captures a graph.

        By default CUDA fails such a wait, and the capture with it. Torch has no Python name for the remedy.
        """
        if sys.modules["torch"].version.cuda is None:  # ROCm has another driver.
            return lambda: None
        exchange_mode = _driver().cuThreadExchangeStreamCaptureMode
        return lambda: exchange_mode(ctypes.byref(ctypes.c_int(_RELAXED_CAPTURE)))


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")  # Torch has loaded it under this name.


def _gather(tensors: Sequence[Any], offsets: Sequence[int], size: int, stream: Any) -> Any:
    """A block of device memory that `stream`, the current one, will fill with the tensors' values in C order."""
    packed = tensors[0].new_empty(size, dtype=sys.modules["torch"].uint8)
    for tensor, offset in zip(tensors, offsets, strict=True):
        if length := tensor.numel() * tensor.element_size():
            # A tensor that another stream made, as a loader's does, would be that stream's to reuse once it is freed.
            _without_lazy_sign(tensor).record_stream(stream)
            packed[offset : offset + length].view(tensor.dtype).view(tensor.shape).copy_(tensor)
    return packed


def _without_lazy_sign(tensor: Any) -> Any:
    """A tensor on the same memory that is no conjugate or negative view, for which `record_stream` is unsafe.

    Torch would apply it to a copy of such a view, and then write back a result that it does not have.
    """
    if tensor.is_conj() or tensor.is_neg():
        return tensor.new_empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())
    return tensor


def has_device_columns(batch: Batch, devices: Cuda) -> bool:
    """Whether any column is a device tensor, or a list that begins with one. The insides of infos are not searched."""
    return devices.in_use() and any(_has_device_leaf(part.columns, devices) for part in batch.parts)


def _has_device_leaf(node: Any, devices: Cuda, depth: int = 0) -> bool:
    if isinstance(node, Mapping | tuple):
        children = node if isinstance(node, tuple) else node.values()
        return depth < MAX_STAGED_DEPTH and any(
            _has_device_leaf(child, devices, depth + 1) for child in children if type(child) is not np.ndarray
        )
    return devices.holds(node[0] if isinstance(node, list | deque) and node else node)
