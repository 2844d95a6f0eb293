"""Copying tensors from a device to the host without waiting. Torch is used only if the caller has imported it."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rlrecord.errors import BatchError
from rlrecord.format.batch import Batch
from rlrecord.format.objects.values import MAX_DEPTH

#: A batch that nests deeper is not staged. This is a little under the encoder's limit, so it never passes that.
MAX_STAGED_DEPTH = MAX_DEPTH - 4
#: Blocks until a copy has arrived, and raises if it failed. Any thread may call it.
Wait = Callable[[], None]


class Cuda:
    """All that staging needs of CUDA, so that tests can put a slow device in its place.

    Buffers are pinned, one-dimensional `uint8` tensors. Each GPU has a side stream, so that copies overlap the
    caller's kernels.
    """

    def __init__(self) -> None:
        self._streams: dict[Any, Any] = {}

    def in_use(self) -> bool:
        """Whether this process can have any tensor on a GPU. It is asked for every batch."""
        # Another thread may be in the middle of importing torch.
        is_initialized = getattr(sys.modules.get("torch.cuda"), "is_initialized", None)
        return is_initialized is not None and bool(is_initialized())

    def holds(self, value: Any) -> bool:
        """Whether this is a dense tensor on a GPU."""
        torch = sys.modules["torch"]
        # A subclass, such as a distributed tensor, may not keep its values in its own storage.
        if type(value) not in (torch.Tensor, torch.nn.Parameter) or not value.is_cuda:
            return False
        if torch.cuda.is_current_stream_capturing():
            raise BatchError("A CUDA graph is being captured, so tensors have no values yet. Write after its replay.")
        return value.layout is torch.strided and not value.is_quantized and not value.is_nested

    def allocate(self, size: int, device: Any) -> Any:
        """A host buffer that copies can fill while the caller goes on."""
        torch = sys.modules["torch"]
        # Pinning needs a context, which it would otherwise create on GPU 0.
        with torch.cuda.device(device):
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def send(self, source: Any, target: Any) -> Wait:
        """Start a copy that follows the work that the caller has queued so far."""
        cuda, device = sys.modules["torch"].cuda, source.device
        with cuda.device(device):
            if device not in self._streams:
                self._streams[device] = cuda.Stream(device)
            side_stream = self._streams[device]
            side_stream.wait_stream(cuda.current_stream(device))
            # The source is freed once this returns. Its memory must not be handed out before it is read.
            source.record_stream(side_stream)
            with cuda.stream(side_stream):
                target.copy_(source, non_blocking=True)
            arrived = cuda.Event(blocking=True)  # Waiting for it sleeps rather than spins.
            arrived.record(side_stream)

        def wait() -> None:
            with cuda.device(device):
                arrived.synchronize()

        return wait


def has_device_columns(batch: Batch, devices: Cuda) -> bool:
    """Whether any column is a device tensor, or a list that begins with one. The insides of infos are not searched."""
    return devices.in_use() and any(_has_device_leaf(part.columns, devices) for part in batch.parts)


def _has_device_leaf(node: Any, devices: Cuda, depth: int = 0) -> bool:
    if isinstance(node, Mapping | tuple):
        children = node if isinstance(node, tuple) else node.values()
        return depth < MAX_STAGED_DEPTH and any(
            _has_device_leaf(child, devices, depth + 1) for child in children if type(child) is not np.ndarray
        )
    return devices.holds(node[0] if type(node) is list and node else node)


def send_packed(devices: Cuda, tensors: Sequence[Any], offsets: Sequence[int], target: Any) -> Wait:
    """Start one copy of a device's tensors to these byte offsets of `target`.

    They are first gathered on the device, on the caller's own stream. Whatever the caller does to them
    next is queued behind that, so it cannot change what is sent, and it never waits for the slow copy.
    """
    torch = sys.modules["torch"]
    # This keeps autograd out, and works on buffers that were made inside or outside inference mode.
    with torch.inference_mode():
        packed = torch.empty(len(target), dtype=torch.uint8, device=tensors[0].device)
        for tensor, offset in zip(tensors, offsets, strict=True):
            if size := tensor.numel() * tensor.element_size():
                packed[offset : offset + size].view(tensor.dtype).view(tensor.shape).copy_(tensor)
        return devices.send(packed, target)
