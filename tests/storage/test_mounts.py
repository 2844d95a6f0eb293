"""A mount that cannot rename or append, as mountpoint-s3's, is refused before any work is done."""

import errno
import os

import pytest

import rlrecord
from tests.support.cli import run_cli
from tests.support.numbered import write_numbered
from tests.support.rllib_json import steps, write_lines

REMEDY = "give the bucket's s3:// URL"


def refuse(monkeypatch, name, code, when=lambda *_: True):
    real = getattr(os, name)

    def call(*arguments, **options):
        if when(*arguments):
            raise OSError(code, os.strerror(code))
        return real(*arguments, **options)

    monkeypatch.setattr(os, name, call)


def refuse_appending(monkeypatch, code):
    refuse(monkeypatch, "open", code, lambda path, flags, *_: flags & os.O_APPEND)


@pytest.fixture
def mount(tmp_path):
    """An empty folder, with the sources `run` and `a.json` beside it."""
    with rlrecord.Writer(tmp_path / "run") as writer:
        write_numbered(writer, [0])
    write_lines(tmp_path / "a.json", steps())
    (tmp_path / "mount").mkdir()
    return tmp_path / "mount"


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.EPERM])
def test_without_renames(tmp_path, mount, monkeypatch, code):
    for name in ("rename", "replace"):
        refuse(monkeypatch, name, code)
    progress = []
    for job, source in [(rlrecord.convert, "a.json"), (rlrecord.compact, "run")]:
        with pytest.raises(rlrecord.WriteError, match=REMEDY):
            job(tmp_path / source, mount / "new", progress=lambda *done: progress.append(done))
    for file_format in ("csv", "rllib-json"):
        assert REMEDY in run_cli("export", tmp_path / "run", "-f", file_format, "-o", mount / "out.json").stderr
    with pytest.raises(rlrecord.WriteError, match=REMEDY):
        rlrecord.Writer(mount)
    assert (progress, os.listdir(mount)) == ([], [])


@pytest.mark.parametrize("code", [errno.EINVAL, errno.EPERM])
def test_without_appends_only_a_writer_is_refused(tmp_path, mount, monkeypatch, code):
    refuse_appending(monkeypatch, code)
    with pytest.raises(rlrecord.WriteError, match=REMEDY):
        rlrecord.Writer(mount)
    assert rlrecord.convert(tmp_path / "a.json", mount).steps == 3


def test_a_full_disk_is_not_blamed_on_a_mount(mount, monkeypatch):
    refuse_appending(monkeypatch, errno.ENOSPC)
    with pytest.raises(rlrecord.WriteError, match=r"No space left on device\. Choose a folder"):
        rlrecord.Writer(mount)
