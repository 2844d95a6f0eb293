"""The draft of a new dataset: a hidden folder, which is published if its job succeeds and is otherwise removed.

It lies beside a local destination that does not exist, and inside any other. Once it is finished, no failure removes
it: it stays until it is published, or until a later draft for the same destination is finished.
"""

import contextlib
import logging
import os
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from rlrecord.building import leftovers
from rlrecord.building.leftovers import MANIFEST, OWNER
from rlrecord.building.publishing import MAIN_FOLDER, LostFilesError, publish, write_manifest
from rlrecord.errors import ConfigError, RLRecordError, WriteError
from rlrecord.storage.destination import check_renames, warn_if_temporary
from rlrecord.storage.files import disk, store
from rlrecord.storage.files.location import Location

_log = logging.getLogger("rlrecord")


class Draft(NamedTuple):
    folder: Location
    #: The names of the folders in it whose files make up the dataset. A job may add to them.
    kept: list[str]

    @property
    def files(self) -> Location:
        """The folder that is kept from the start."""
        return self.folder / MAIN_FOLDER


@contextlib.contextmanager
def new_draft(destination: Location) -> Iterator[Draft]:
    """A draft to put files in, inside the block. It becomes `destination` if the block succeeds."""
    name = f".{os.urandom(6).hex()}.draft"
    is_beside = destination.is_local and not os.path.lexists(destination.path)
    folder = destination.parent / f"{leftovers.prefix_beside(destination)}{name}" if is_beside else destination / name
    warn_if_temporary(str(destination))
    draft = Draft(folder, [MAIN_FOLDER])
    with contextlib.ExitStack() as always, contextlib.ExitStack() as unless_finished:
        with store.writing(destination):
            _make_way(destination)
            if is_beside:
                always.callback(_remove_empty, [parent for parent in Path(folder.path).parents if not parent.exists()])
            unless_finished.callback(leftovers.discard, folder)
            if destination.is_local:
                disk.make_folder(Path(folder.path))
            always.enter_context(leftovers.locked(folder, destination))
            check_renames(folder, destination)
            store.put(folder / OWNER, [b""])
        yield draft
        unless_finished.pop_all()
        _finish(draft, destination)
        leftovers.discard(folder)


def _make_way(destination: Location) -> None:
    """Raise unless the destination is free, and remove the unfinished drafts that dead programs left."""
    is_free = leftovers.is_free(destination)
    for earlier in leftovers.drafts_of(destination):
        with leftovers.locked(earlier, destination):
            if store.exists(earlier / MANIFEST):
                fate = " If this run finishes, its files replace them." if is_free else ""
                _log.warning("An earlier run was not published.%s %s", fate, _how_to_finish(earlier, destination))
            elif is_free:
                leftovers.discard(earlier)
    if not is_free:
        raise ConfigError(
            f"{destination} already exists and is not an empty folder. Choose a new one, or delete it first."
        )


def _finish(draft: Draft, destination: Location) -> None:
    """Publish a draft, or else tell the user where it is and how to do that."""
    # Until the manifest is written, only this process knows that the draft is finished, so the command has to say it.
    options = ["--finished", ",".join(draft.kept)]
    try:
        with destination.driver_errors(WriteError, "publish"):
            write_manifest(draft.folder, draft.kept)
            options = []
            publish(draft.folder, destination)
    except LostFilesError:
        if options:
            leftovers.discard(draft.folder)
        raise
    except RLRecordError as error:
        raise type(error)(f"{error} {_how_to_finish(draft.folder, destination, *options)}") from error.__cause__
    except BaseException:
        # Ctrl-C must stay what it is, which a warning that has been made an error would change.
        _log.warning("%s", _how_to_finish(draft.folder, destination, *options))
        raise


def _how_to_finish(draft: Location, destination: Location, *options: str) -> str:
    command = shlex.join(["rlrecord", "publish", str(draft), str(destination), *options])
    return f"The finished files are kept in {draft}. To move them into place, run: {command}"


def _remove_empty(folders: list[Path]) -> None:
    """Remove the folders that were made for a draft, innermost first, unless they hold the dataset or anything else."""
    with contextlib.suppress(OSError):
        for folder in folders:
            folder.rmdir()
