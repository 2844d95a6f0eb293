"""A device for tests on the CPU, whose copies to the host arrive only when they are let through.

It stands in for `torch.cuda`, so the library's own calls to streams and events run, and it fails a test that
breaks one of CUDA's rules for them.
"""

import contextlib
import threading
import weakref

import torch

from rlrecord.storage.devices.transfer import Cuda

#: What makes the host wait for a tensor's values.
READS = {"item", "tolist", "cpu", "__int__", "__float__", "__bool__", "__index__"}


class Stream:
    def __init__(self, device):
        self.device = device
        self.is_capturing = False
        #: How many kernels it was given, and how many of each other stream's it has waited for.
        self.kernels, self.awaited = 0, {}
        #: The copies to the host since its last event.
        self.copies = []

    def wait_stream(self, other):
        self.awaited[other] = other.kernels


class Current(threading.local):
    """A thread's current device, and its current stream on each."""

    def __init__(self):
        self.device = OnDevice.device
        self.streams = {kind.device: Stream(kind.device) for kind in (OnDevice, OnSecondDevice)}
        self.is_exempt_from_captures = False


class OnDevice(torch.Tensor):
    """Marks a CPU tensor as lying on the late device. Reading it directly counts as a plain copy."""

    device = torch.device("cuda", 0)
    plain_copies = 0
    #: The stream that allocated it, if that is known, and those that the allocator was told of.
    made_on, used_on = None, ()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        OnDevice.plain_copies += 1
        return self.as_subclass(torch.Tensor).numpy(force=True)

    def __array__(self, dtype=None):
        return self.numpy()

    def record_stream(self, stream):
        assert not (self.is_conj() or self.is_neg()), "Torch would record a copy of it."
        self.used_on = (*self.used_on, stream)

    def new_empty(self, size, dtype):
        return on_device(torch.full((size,), 0x5A, dtype=dtype), self.device.index)

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        name = getattr(func, "__name__", "")
        OnDevice.plain_copies += name in READS
        if name == "copy_" and isinstance(args[1], OnDevice):
            target, source = args
            stream = current.streams[source.device]
            assert source.made_on in (None, stream) or stream in source.used_on, "Its memory may be reused too early."
            if not isinstance(target, OnDevice):
                assert kwargs == {"non_blocking": True}
                assert stream is not source.made_on, "The caller's kernels would wait for this copy."
                assert stream.awaited.get(source.made_on) == source.made_on.kernels, "It is read before it is written."
                stream.copies.append((target.fill_(0xA5), source))
                return target
            assert target.device == source.device
            stream.kernels += 1
        return super().__torch_function__(func, types, args, kwargs)


class OnSecondDevice(OnDevice):
    device = torch.device("cuda", 1)


current = Current()


def on_device(values, index=0):
    tensor = torch.as_tensor(values).clone().as_subclass((OnDevice, OnSecondDevice)[index])
    tensor.made_on = current.streams[tensor.device]
    return tensor


class Event:
    def __init__(self, late):
        self.late = late

    def record(self, stream):
        self.number, self.late.sent = self.late.sent, self.late.sent + 1
        self.copies, stream.copies = stream.copies, []
        for _, source in self.copies:
            self.late.resources.append(("block", weakref.ref(source)))

    def synchronize(self):
        late = self.late
        if self.copies is None:
            return
        if late.is_held and not late.permits.acquire(timeout=60):
            raise TimeoutError("The copy was never let through.")
        if late.is_capturing and not current.is_exempt_from_captures:
            raise RuntimeError("operation not permitted when stream is capturing")
        if self.number in late.failing:
            raise RuntimeError("device-side assert triggered")
        with torch.inference_mode():
            for target, source in self.copies:
                target.copy_(source.as_subclass(torch.Tensor))
        self.copies = None


class LateDevice(Cuda):
    """Until a copy arrives its target holds rubbish, and its source is read only then."""

    def __init__(self, held=False):
        super().__init__()
        self.allocated = []
        self.sent = 0
        #: The numbers of the copies that are to fail.
        self.failing = set()
        #: The kind of all that it has handed out, each with a weak reference.
        self.resources = []
        self.is_held, self.is_capturing = held, False
        self.permits = threading.Semaphore(0)

    def attach(self, writer, max_bytes=2**28):
        writer._devices, writer._max_pending_bytes = self, max_bytes
        return writer

    def let_through(self, copies=1000):
        self.permits.release(copies)

    def in_use(self):
        return True

    def _api(self):
        return self

    def _is_gpu_tensor(self, value):
        return isinstance(value, OnDevice)

    def _pin(self, size):
        self.allocated.append(size)
        return self._hand_out("buffer", torch.empty(size, dtype=torch.uint8))

    def _capture_exemption(self):
        return lambda: setattr(current, "is_exempt_from_captures", True)

    def _hand_out(self, kind, resource):
        self.resources.append((kind, weakref.ref(resource)))
        return resource

    # The rest is as in `torch.cuda`.

    def Stream(self, device=OnDevice.device):
        return self._hand_out("stream", Stream(device))

    def Event(self, blocking):
        return self._hand_out("event", Event(self))

    def current_stream(self, device):
        return current.streams[device]

    def is_current_stream_capturing(self):
        return current.streams[current.device].is_capturing

    @contextlib.contextmanager
    def device(self, device):
        before, current.device = current.device, device
        try:
            yield
        finally:
            current.device = before

    @contextlib.contextmanager
    def stream(self, stream):
        before, current.streams[stream.device] = current.streams[stream.device], stream
        try:
            yield
        finally:
            current.streams[stream.device] = before

    @contextlib.contextmanager
    def graph(self, device=OnDevice.device):
        stream = Stream(device)
        stream.is_capturing = self.is_capturing = True
        try:
            with self.stream(stream):
                yield
        finally:
            self.is_capturing = False
