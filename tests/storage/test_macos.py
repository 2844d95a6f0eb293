"""What macOS documents of its syncs and of large calls, injected."""

import errno
import fcntl
import os
import stat

import pytest

import rlrecord
from rlrecord.storage.files import disk
from tests.support.numbered import BATCH_ROWS, numbers_in, write_numbered

F_FULLFSYNC = 51


class Drive:
    """Notes whether each sync was full, and of a folder. A full one fails with `error`, if that is set."""

    def __init__(self, monkeypatch):
        self.syncs, self.error = [], None
        monkeypatch.setattr(fcntl, "F_FULLFSYNC", F_FULLFSYNC, raising=False)
        monkeypatch.setattr(fcntl, "fcntl", self._full_sync)
        monkeypatch.setattr(os, "fsync", lambda fd: self._note("plain", fd))

    def _full_sync(self, fd, command):
        assert command == F_FULLFSYNC
        if self.error:
            raise OSError(self.error, os.strerror(self.error))
        self._note("full", fd)

    def _note(self, kind, fd):
        self.syncs.append((kind, "folder" if stat.S_ISDIR(os.fstat(fd).st_mode) else "file"))


@pytest.mark.parametrize(("error", "kind"), [(None, "full"), (errno.ENOTSUP, "plain"), (errno.ENOTTY, "plain")])
def test_every_sync_is_full_where_the_file_system_can(tmp_path, monkeypatch, error, kind):
    drive = Drive(monkeypatch)
    drive.error = error
    run = tmp_path / "run"
    with rlrecord.Writer(run) as writer:
        write_numbered(writer, [0])
        for step in (lambda: writer.flush(seal=False), writer.flush, lambda: rlrecord.compact(run, tmp_path / "new")):
            drive.syncs.clear()
            step()
            assert set(drive.syncs) == {(kind, "file"), (kind, "folder")}
    assert len(rlrecord.open(tmp_path / "new")) == BATCH_ROWS


@pytest.mark.parametrize("seal", [False, True])
@pytest.mark.parametrize("error", [errno.EIO, errno.ENOSPC])
def test_a_full_sync_that_fails_is_raised(tmp_path, monkeypatch, seal, error):
    drive = Drive(monkeypatch)
    with rlrecord.Writer(tmp_path) as writer:
        write_numbered(writer, [0])
        drive.error = error
        with pytest.raises(rlrecord.WriteError, match=os.strerror(error)):
            writer.flush(seal=seal)
        drive.error = None
    assert numbers_in(tmp_path) == [0]


def test_no_call_has_too_many_bytes(tmp_path, monkeypatch):
    def limited(real):
        def call(fd, buffers, *offset):
            if sum(map(len, buffers)) > 100:
                raise OSError(errno.EINVAL, "Invalid argument")
            return real(fd, buffers, *offset)

        return call

    assert disk._MAX_BYTES_PER_CALL < 2**31
    monkeypatch.setattr(disk, "_MAX_BYTES_PER_CALL", 100)
    for name in ("writev", "preadv"):
        monkeypatch.setattr(os, name, limited(getattr(os, name)))
    buffers = [os.urandom(size) for size in (60, 60, 0, 350, 1, 2)]
    disk.publish(tmp_path / "file", buffers)
    assert (tmp_path / "file").read_bytes() == b"".join(buffers)
    with open(tmp_path / "file", "rb", buffering=0) as file:
        disk.read_into(file.fileno(), target := memoryview(bytearray(470)), 3)
    assert target == b"".join(buffers)[3:]
