"""Whether a writer's folder can be written to, and is still where it was."""

from pathlib import Path

from rlrecord.errors import WriteError
from rlrecord.storage.files import disk, store
from rlrecord.storage.files.location import Location


def check_writable(location: Location, journal_folder: Path) -> None:
    """Raise `WriteError` unless files can be made in the dataset and, for a URL, in the spool."""
    with store.writing(location):
        store.probe(location)
    if not location.is_local:
        try:
            disk.probe_folder(journal_folder.parent)
        except OSError as error:
            raise WriteError(
                f"Cannot spool the journal in {journal_folder.parent}: {location.explain(error)}. "
                "Set RLRECORD_SPOOL to a local folder that can be written to."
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
