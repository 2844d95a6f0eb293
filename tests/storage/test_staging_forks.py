"""A forked child frees nothing that CUDA gave to its parent."""

from tests.support.numbered import run_python
from tests.support.tensors import stored

PROGRAM = """
    import gc, warnings, weakref
    from tests.support.late_device import LateDevice, on_device

    warnings.simplefilter("ignore", DeprecationWarning)  # Python warns of a fork beside threads.

    class Tripwire:
        # It goes when its resource does. Unlike a weak reference's callback, that holds to the very end of the exit.
        def __init__(self, kind):
            self.kind = kind
        def __del__(self, pid=os.getpid(), getpid=os.getpid, write=os.write):
            if getpid() != pid:
                write(1, b"freed " + self.kind.encode() + b"\\n")

    def arm(device):
        for kind, reference in device.resources:
            if (resource := reference()) is not None:
                resource.tripwire = Tripwire(kind)
                kinds.add(kind)

    def writer_with(name, device):
        writer = device.attach(rlrecord.Writer(f"{path}/{name}"))
        writer.write({"x": on_device([0])})
        return writer

    gc.disable()
    kinds, devices = set(), [LateDevice(), LateDevice(), LateDevice(held=True), LateDevice(), LateDevice()]
    devices[3].failing = {0}
    names = ["garbage", "dropped", "in flight", "failed", "kept"]
    garbage, dropped, in_flight, failed, kept = map(writer_with, names, devices)
    in_flight.write({"x": on_device([1])})
    for writer in (garbage, dropped, kept):
        writer.flush()
    try:
        failed.close()
    except rlrecord.WriteError as error:
        failure = error  # Its frames are all that holds the event and the buffer.
    list(map(arm, devices))
    assert kinds == {"buffer", "event", "stream", "block"}
    slow, references = devices[2], [reference for device in devices for _, reference in device.resources]
    del garbage, writer, devices, failed

    if not (child := os.fork()):
        gc.collect()
        in_flight.close()
        del dropped, in_flight, slow, failure
        gc.collect()
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0

    slow.let_through()
    for writer in (dropped, in_flight, kept):
        writer.close()
    del writer, dropped, in_flight, kept, slow, failure
    gc.collect()
    print("The parent kept", sum(reference() is not None for reference in references))
"""


def test_neither_the_collector_nor_dropping_the_writer_nor_the_exit_frees_anything(tmp_path):
    assert run_python(PROGRAM, tmp_path) == "The parent kept 0\n"
    assert [columns["x"].tolist() for columns in stored(tmp_path / "in flight")] == [[0], [1]]


def test_nothing_is_freed_even_by_an_exit_that_frees_every_module(tmp_path):
    # With torch loaded, or threads in the parent, an exit happens to leave many modules alive.
    code = """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        from rlrecord.storage.devices.owned import Owned
        scope = {"write": os.write, "getpid": os.getpid, "parent": os.getpid()}
        exec("def freed(self): write(1, b'parent ' if getpid() == parent else b'child ')", scope)
        owned = Owned(type("Resource", (), {"__del__": scope["freed"]})())
        if not (child := os.fork()):
            sys.exit()
        os.waitpid(child, 0)
        del owned
    """
    assert run_python(code, tmp_path) == "parent "
