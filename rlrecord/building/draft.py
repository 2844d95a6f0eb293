"""A new dataset that appears all at once, for `convert` and `compact`.

It is written in a hidden folder. If the destination is local and does not exist, that folder is
renamed. Otherwise its files are moved in, behind a marker that makes readers refuse the destination.
"""

import contextlib
import fcntl
import hashlib
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import orjson

from rlrecord.errors import ConfigError, WriteError
from rlrecord.storage.files import disk, store
from rlrecord.storage.files.location import JOURNAL_FOLDER, POLICY_PREFIX, UNFINISHED_SUFFIX, Location, PathLike
from rlrecord.storage.journal.appending import remove_if_empty

_PARTS = ".parts"
# Gone if the draft was cleared, even when a writer has made the folder again.
_OWNER = ".owner"
_DRAFT = r"\.[0-9a-f]{12}\.draft"
_FILE = re.compile(rf"{POLICY_PREFIX}[^/]*/[^/.][^/]*\.parquet")


@contextlib.contextmanager
def new_dataset(dest: PathLike, storage_options: Mapping[str, Any] | None = None) -> Iterator[str]:
    """A path to put files under, inside the block. They become `dest` if the block succeeds."""
    target = Location.parse(dest, storage_options)
    name = f".{os.urandom(6).hex()}.draft"
    is_beside = target.is_local and not os.path.lexists(target.path)
    draft = target.parent / f"{_prefix(target)}{name}" if is_beside else target / name
    with contextlib.ExitStack() as stack:
        with store.writing(target):
            _clear_earlier_attempts(target)
            _check_empty(target)
            stack.callback(_discard, draft)
            if target.is_local:
                disk.make_folder(Path(draft.path))
                stack.enter_context(_locked(draft))
            store.probe(draft)
            store.put(draft / _OWNER, [b""])
        yield draft.path if target.is_local else f"{os.fspath(dest).rstrip('/')}/{name}"
        with store.writing(target):
            if not store.exists(draft / _OWNER):
                raise WriteError(f"The unfinished files of {target} were removed by another program. Run it again.")
            store.remove_tree(draft / _PARTS)
            _check_empty(target)
            store.remove(draft / _OWNER, and_empty_folder=False)
            if is_beside:
                store.move(draft, target)
            else:
                _move_in(draft, target)


def new_part(draft: str) -> str:
    """A path for one attempt of a task that may be run again. It is dropped unless given to `keep_part`."""
    return f"{draft}/{_PARTS}/{os.urandom(6).hex()}"


def keep_part(draft: str, part: str, storage_options: Mapping[str, Any] | None = None) -> None:
    source, target = Location.parse(part, storage_options), Location.parse(draft, storage_options)
    with store.writing(target):
        if not source.is_local or store.exists(source):
            for name in _files_in(source):
                store.move(source / name, target / name)
            return
    raise WriteError(
        f"{source} was written on another machine and cannot be seen from this one. "
        "Choose a destination that all nodes share, such as an s3:// URL."
    )


def _prefix(target: Location) -> str:
    """Tells the drafts of neighbouring destinations apart, and is short whatever their names."""
    return f".{target.name[:40]}-{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:8]}"


def _files_in(folder: Location) -> list[str]:
    return [name for name in store.find(folder) if _FILE.fullmatch(name)]


def _check_empty(target: Location) -> None:
    found = [name for name in store.names_in(target) if not re.fullmatch(_DRAFT, name)]
    if found or target.fs.isfile(target.path):
        raise ConfigError(f"{target} already exists and is not an empty folder. Choose a new one, or delete it first.")


def _move_in(draft: Location, target: Location) -> None:
    names = _files_in(draft)
    marker = target / JOURNAL_FOLDER / f"{draft.name.split('.')[1]}{UNFINISHED_SUFFIX}"
    store.put(marker, [orjson.dumps(names)])
    for name in names:
        store.move(draft / name, target / name)
    store.remove(marker)


def _clear_earlier_attempts(target: Location) -> None:
    drafts = [target / name for name in store.names_in(target) if re.fullmatch(_DRAFT, name)]
    if target.is_local:
        beside = re.escape(_prefix(target)) + _DRAFT
        drafts += [target.parent / name for name in store.names_in(target.parent) if re.fullmatch(beside, name)]
    for draft in drafts:
        try:
            with _locked(draft) if draft.is_local else contextlib.nullcontext():
                _discard(draft)
        except BlockingIOError:
            raise ConfigError(f"Another program is writing {target}. Wait for it, or choose another.") from None
    for name in store.names_in(target / JOURNAL_FOLDER):
        marker = target / JOURNAL_FOLDER / name
        if name.endswith(UNFINISHED_SUFFIX):
            for moved in filter(_FILE.fullmatch, orjson.loads(store.get(marker))):
                store.remove(target / moved)
        if name.removesuffix(".tmp").endswith(UNFINISHED_SUFFIX):
            store.remove(marker)
    if target.is_local:
        remove_if_empty(target.journal_folder())


@contextlib.contextmanager
def _locked(folder: Location) -> Iterator[None]:
    fd = os.open(folder.path, os.O_RDONLY)
    try:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise
        except OSError:  # Without locks, the later of two attempts wins and the earlier one fails.
            pass
        yield
    finally:
        os.close(fd)


def _discard(draft: Location) -> None:
    # What cannot be removed is hidden, and the next attempt tries again.
    with contextlib.suppress(Exception):
        store.remove_tree(draft)
