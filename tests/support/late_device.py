"""A device for tests on the CPU, whose copies to the host arrive only when they are let through."""

import threading

import torch


class OnDevice(torch.Tensor):
    """Marks a CPU tensor as lying on the late device. Reading it directly counts as a plain copy."""

    plain_copies = 0

    def numpy(self, *, force=False):
        OnDevice.plain_copies += 1
        return self.as_subclass(torch.Tensor).numpy(force=force)


def on_device(values):
    return torch.as_tensor(values).clone().as_subclass(OnDevice)


class LateDevice:
    """Until a copy arrives its target holds rubbish, and its source is read only then."""

    def __init__(self, held=False):
        self.allocated = []
        self.sent = 0
        #: The numbers of the copies that are to fail.
        self.failing = set()
        self._held = held
        self._permits = threading.Semaphore(0)

    def attach(self, writer, max_bytes=2**28):
        writer._devices, writer._max_pending_bytes = self, max_bytes
        return writer

    def let_through(self, copies=1000):
        self._permits.release(copies)

    def in_use(self):
        return True

    def holds(self, value):
        return isinstance(value, OnDevice)

    def allocate(self, size, device):
        self.allocated.append(size)
        return torch.empty(size, dtype=torch.uint8)

    def send(self, source, target):
        number, self.sent = self.sent, self.sent + 1
        target.fill_(0xA5)

        def wait():
            nonlocal source
            if source is None:
                return
            if self._held and not self._permits.acquire(timeout=60):
                raise TimeoutError("The copy was never let through.")
            if number in self.failing:
                raise RuntimeError("device-side assert triggered")
            target.copy_(source)
            source = None

        return wait
