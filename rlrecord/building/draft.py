"""The draft of a new dataset, which makes the dataset appear all at once.

It is written in a hidden folder. If the destination is local and does not exist, that folder is
renamed. Otherwise its files are moved in, behind a marker that makes readers refuse the destination.
"""

import contextlib
import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

import orjson

from rlrecord.errors import ConfigError, WriteError
from rlrecord.storage.files import disk, store
from rlrecord.storage.files.location import JOURNAL_FOLDER, POLICY_PREFIX, Location, Suffix
from rlrecord.storage.journal.appending import remove_if_empty

#: Files that are left under this folder of a draft do not become part of the dataset.
ATTEMPTS_FOLDER = ".parts"
# This file is gone if another program cleared the draft, even when a writer has made the folder again.
_OWNER = ".owner"
_DRAFT = r"\.[0-9a-f]{12}\.draft"
_FILE = re.compile(rf"{POLICY_PREFIX}[^/]*/[^/.][^/]*\.parquet")


@contextlib.contextmanager
def new_draft(destination: Location) -> Iterator[Location]:
    """A folder to put files under, inside the block. They become `destination` if the block succeeds."""
    name = f".{os.urandom(6).hex()}.draft"
    is_beside = destination.is_local and not os.path.lexists(destination.path)
    draft = destination.parent / f"{_prefix(destination)}{name}" if is_beside else destination / name
    with contextlib.ExitStack() as stack:
        with store.writing(destination):
            _clear_earlier_drafts(destination)
            _check_empty(destination)
            if is_beside:
                stack.callback(_remove_empty, [folder for folder in Path(draft.path).parents if not folder.exists()])
            stack.callback(_discard, draft)
            if destination.is_local:
                disk.make_folder(Path(draft.path))
                stack.enter_context(_locked(draft))
            store.probe(draft)
            store.put(draft / _OWNER, [b""])
        yield draft
        with store.writing(destination):
            if not store.exists(draft / _OWNER):
                raise WriteError(
                    f"The unfinished files of {destination} were removed by another program. Run it again."
                )
            store.remove_tree(draft / ATTEMPTS_FOLDER)
            _check_empty(destination)
            store.remove(draft / _OWNER, and_empty_folder=False)
            if is_beside:
                store.move(draft, destination)
            else:
                _move_in(draft, destination)


def files_in(folder: Location) -> list[str]:
    """The paths of a dataset's finished Parquet files, from its folder."""
    return [path for path in store.find(folder) if _FILE.fullmatch(path)]


def _prefix(destination: Location) -> str:
    """The start of a draft's name, which tells the drafts of neighbouring destinations apart and is always short."""
    return f".{destination.name[:40]}-{hashlib.sha256(os.fsencode(destination.name)).hexdigest()[:8]}"


def _check_empty(destination: Location) -> None:
    others = [name for name in store.names_in(destination) if not re.fullmatch(_DRAFT, name)]
    if others or destination.fs.isfile(destination.path):
        raise ConfigError(
            f"{destination} already exists and is not an empty folder. Choose a new one, or delete it first."
        )


def _move_in(draft: Location, destination: Location) -> None:
    names = files_in(draft)
    marker = destination / JOURNAL_FOLDER / f"{draft.name.split('.')[1]}{Suffix.UNFINISHED}"
    store.put(marker, [orjson.dumps(names)])
    for name in names:
        store.move(draft / name, destination / name)
    store.remove(marker)


def _clear_earlier_drafts(destination: Location) -> None:
    """Remove the drafts that dead programs left, and the files that they had begun to move in."""
    drafts = [destination / name for name in store.names_in(destination) if re.fullmatch(_DRAFT, name)]
    if destination.is_local:
        parent, beside = destination.parent, re.escape(_prefix(destination)) + _DRAFT
        drafts += [parent / name for name in store.names_in(parent) if re.fullmatch(beside, name)]
    for draft in drafts:
        try:
            with _locked(draft) if draft.is_local else contextlib.nullcontext():
                _discard(draft)
        except BlockingIOError:
            raise ConfigError(f"Another program is writing {destination}. Wait for it, or choose another.") from None
    for name in store.names_in(destination / JOURNAL_FOLDER):
        marker = destination / JOURNAL_FOLDER / name
        if name.endswith(Suffix.UNFINISHED):
            for moved in filter(_FILE.fullmatch, orjson.loads(store.get(marker))):
                store.remove(destination / moved)
        if name.removesuffix(".tmp").endswith(Suffix.UNFINISHED):
            store.remove(marker)
    if destination.is_local:
        remove_if_empty(destination.journal_folder())


@contextlib.contextmanager
def _locked(folder: Location) -> Iterator[None]:
    """Hold a local draft's lock, or raise `BlockingIOError` if a live program has it."""
    fd = os.open(folder.path, os.O_RDONLY)
    try:
        disk.lock(fd)  # Without locks, the later of two programs wins and the earlier one fails.
        yield
    finally:
        os.close(fd)


def _remove_empty(folders: list[Path]) -> None:
    """Remove the folders that were made for a draft, innermost first, unless they hold the dataset or anything else."""
    with contextlib.suppress(OSError):
        for folder in folders:
            folder.rmdir()


def _discard(draft: Location) -> None:
    # What cannot be removed is hidden, and the next draft for this destination tries again.
    with contextlib.suppress(Exception):
        store.remove_tree(draft)
