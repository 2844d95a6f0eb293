"""What a new dataset's destination may hold: drafts, and the files that one of them had begun to move in."""

import contextlib
import hashlib
import os
import re
from collections.abc import Collection, Iterator

import orjson

from rlrecord.errors import ConfigError
from rlrecord.storage.files import disk, store
from rlrecord.storage.files.location import JOURNAL_FOLDER, POLICY_PREFIX, Location, Suffix

#: How a draft's name ends. One that is inside its destination has no more to its name.
DRAFT_NAME = r"\.([0-9a-f]{12})\.draft"
#: The path of a finished Parquet file in a dataset.
DATASET_FILE = re.compile(rf"{POLICY_PREFIX}[^/]*/[^/.][^/]*\.parquet")
#: This file of a draft is gone if another program cleared the draft, even when a writer has made the folder again.
OWNER = ".owner"
#: This file makes a draft a finished one. It gives the size of each file that is to be published, by its path.
MANIFEST = ".manifest"


def prefix_beside(destination: Location) -> str:
    """The start of a draft's name, which tells the drafts of neighbouring destinations apart and is always short."""
    return f".{destination.name[:40]}-{hashlib.sha256(os.fsencode(destination.name)).hexdigest()[:8]}"


def drafts_of(destination: Location) -> list[Location]:
    drafts = [destination / name for name in store.names_in(destination) if re.fullmatch(DRAFT_NAME, name)]
    if destination.is_local:
        parent, beside = destination.parent, re.escape(prefix_beside(destination)) + DRAFT_NAME
        drafts += [parent / name for name in store.names_in(parent) if re.fullmatch(beside, name)]
    return drafts


def is_free(destination: Location) -> bool:
    """Whether a destination holds nothing but leftovers. Empty folders are some: hierarchical buckets keep them."""
    names = [name for name in store.names_in(destination) if not re.fullmatch(DRAFT_NAME, name)]
    if any(name != JOURNAL_FOLDER and not name.startswith(POLICY_PREFIX) for name in names):
        return False
    files = {f"{name}/{path}" for name in names for path in store.find(destination / name)}
    return files <= set(_half_published(destination)) and not store.is_file(destination)


def clear_half_published(destination: Location, keep: Collection[str]) -> None:
    """Remove markers and the files that they list, but for those at the paths in `keep`."""
    for path in _half_published(destination):
        if path not in keep:
            store.remove(destination / path)


def _half_published(destination: Location) -> Iterator[str]:
    """The paths that each marker lists and then its own, so that it hides them until the last one is removed."""
    for name in store.names_in(destination / JOURNAL_FOLDER):
        if name.endswith(Suffix.UNFINISHED):
            yield from filter(DATASET_FILE.fullmatch, orjson.loads(store.get(destination / JOURNAL_FOLDER / name)))
        if name.removesuffix(".tmp").endswith(Suffix.UNFINISHED):
            yield f"{JOURNAL_FOLDER}/{name}"


@contextlib.contextmanager
def locked(draft: Location, destination: Location) -> Iterator[None]:
    """Hold a draft's lock, or raise if a live program has it.

    Where there are no locks, as on object stores, the later of two programs wins and the earlier one fails.
    """
    with contextlib.ExitStack() as stack:
        if draft.is_local:
            fd = os.open(draft.path, os.O_RDONLY)
            stack.callback(os.close, fd)
            try:
                disk.lock(fd)
            except BlockingIOError:
                message = f"Another program is writing {destination}. Wait for it, or choose another."
                raise ConfigError(message) from None
        yield


def discard(draft: Location) -> None:
    # What cannot be removed is hidden, and the next draft for this destination tries again.
    with contextlib.suppress(Exception):
        for name in (OWNER, MANIFEST):  # These go first, so that a part of a draft never passes for all of it.
            store.remove(draft / name, and_empty_folder=False)
        store.remove_tree(draft)
