"""Whether a folder can be written to in the way that rlrecord writes, and is still where it was."""

import contextlib
import errno
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

from rlrecord.errors import RLRecordWarning, WriteError
from rlrecord.storage.files import disk, store
from rlrecord.storage.files.location import Location, Suffix
from rlrecord.storage.journal.appending import remove_if_empty

#: How a file system says that it never does a thing, whoever asks.
_UNSUPPORTED = {errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EPERM, errno.EINVAL, errno.EBADF}
#: Ray's session folder, wherever `temp_dir` puts it. It is known by its name, since a job may not have connected yet.
_RAY_SESSION_FOLDER = re.compile(r"/session_\d{4}-\d\d-\d\d_\d\d-\d\d-\d\d_\d+_\d+(/|$)")
_known_temporary: set[str] = set()


def check_writable(location: Location, journal_folder: Path) -> None:
    """Raise `WriteError` unless files can be made in the dataset and, for a URL, in the spool."""
    with store.writing(location), _explaining_mounts(location):
        store.probe(location)
        if location.is_local:
            # Another writer or a recovery may clear the journals' folder meanwhile, which shows that it works here.
            try:
                with contextlib.suppress(FileNotFoundError, FileExistsError):
                    _probe_rename(journal_folder, os.O_RDWR | os.O_APPEND)
            finally:
                remove_if_empty(journal_folder)
    if not location.is_local:
        try:
            disk.probe_folder(journal_folder.parent)
        except OSError as error:
            raise WriteError(
                f"Cannot spool the journal in {journal_folder.parent}: {location.explain(error)}. "
                "Set RLRECORD_SPOOL to a local folder that can be written to."
            ) from error


def warn_if_temporary(path: str, stacklevel: int = 3) -> None:
    """Warn once of a path in Ray's session folder, which holds the working folders of jobs and of trials."""
    if os.path.isabs(path) and path not in _known_temporary and _RAY_SESSION_FOLDER.search(os.path.realpath(path)):
        _known_temporary.add(path)
        warnings.warn(
            f"{path} is in Ray's temporary session folder, so the recording may be deleted with the job or the "
            "node. That is where a relative path leads inside a Tune trial, or with a working_dir as in "
            '`ray job submit`. Give an absolute path to a lasting folder, a URL, or under Tune "logdir".',
            RLRecordWarning,
            stacklevel=stacklevel,
        )


def check_renames(folder: Location, destination: Location) -> None:
    """Raise unless files can be made in a folder and renamed, as those that are meant for `destination` will be."""
    with _explaining_mounts(destination):
        store.probe(folder)
        if folder.is_local:
            _probe_rename(Path(folder.path), os.O_WRONLY)


def _probe_rename(folder: Path, flags: int) -> None:
    """Write a file and rename it. With `os.O_APPEND` it stays open and is then written to again, as a journal is."""
    # Recovery removes files with such names, should this process die here.
    first, second = (folder / f".{os.urandom(6).hex()}{Suffix.JOURNAL}.tmp" for _ in range(2))
    disk.make_folder(folder)
    try:
        with open(os.open(first, flags | os.O_CREAT | os.O_EXCL, 0o666), "wb", buffering=0) as file:
            file.write(b"0")
            if not flags & os.O_APPEND:
                file.close()
            os.rename(first, second)
            if not file.closed:
                file.write(b"1")
    finally:
        for path in (first, second):
            with contextlib.suppress(OSError):
                path.unlink()


@contextlib.contextmanager
def _explaining_mounts(destination: Location) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if not destination.is_local or error.errno not in _UNSUPPORTED:
            raise
        raise WriteError(
            f"Cannot write to {destination}: {destination.explain(error)}. rlrecord has to rename, append to and "
            "delete files, which mountpoint-s3 and some other mounts of buckets refuse. On such a mount, give the "
            "bucket's s3:// URL instead of the path. Otherwise choose a folder that can be written to."
        ) from error


class FolderWatch:
    """Creates a local dataset's folder and holds it open, to notice if it is deleted or moved."""

    def __init__(self, location: Location) -> None:
        self._location = location
        self._folder: disk.WatchedFolder | None = None
        self.renew()

    def renew(self) -> None:
        """Watch the folder that is at the path, or a new one."""
        if self._location.is_local:
            with store.writing(self._location):
                disk.make_folder(Path(self._location.path))
                self._folder = disk.WatchedFolder(Path(self._location.path))

    def check(self) -> None:
        """Tell the caller, once, that the files sealed so far are not where they were put."""
        if self._folder is not None and self._folder.has_vanished():
            self.renew()
            raise WriteError(
                f"{self._location} was deleted or moved while it was being written, with the files sealed until "
                "then. Batches that were still in the journal go to a new folder at the same path, as do later ones."
            )

    def close(self) -> None:
        self._folder = None
