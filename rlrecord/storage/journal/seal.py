"""Turning a journal into Parquet files.

Readers ignore a segment's files for as long as its journal exists, so removing the journal is the
one step that moves all of its batches, of all policies, from one to the other. A seal that stops at
any point before that can be started again.
"""

import os
from collections.abc import Callable, Sequence
from typing import Any

import orjson

from rlrecord.errors import OnDamage
from rlrecord.storage.file_plan import PlannedFile
from rlrecord.storage.files import store
from rlrecord.storage.files.location import JOURNAL_FOLDER, Location, Suffix
from rlrecord.storage.journal.appending import Journal
from rlrecord.storage.journal.content import JournalContent
from rlrecord.storage.journal.segment import Segment
from rlrecord.storage.parquet.writing import encode_file


def read_back(journal: Journal, on_damage: OnDamage | None = None) -> Segment:
    """A journal's batches, even if its folder has been deleted."""
    try:
        fd = os.open(journal.path, os.O_RDONLY)  # A duplicate would share the lock, and could outlive the journal.
    except (FileNotFoundError, NotADirectoryError):
        fd = os.dup(journal.fd)
    return Segment(Location.parse(journal.path), JournalContent(fd, os.fstat(fd).st_size), on_damage)


def marker_of(root: Location, segment: str) -> Location:
    """The place of a segment's upload marker, which lists the files to come.

    It stands in for a spooled journal, which readers on other machines cannot see.
    """
    return root / JOURNAL_FOLDER / f"{segment}{Suffix.UPLOAD}"


def publish_segment(
    root: Location,
    files: Sequence[PlannedFile],
    is_retry: bool,
    encode: Callable[[PlannedFile], Sequence[Any]] = encode_file,
) -> None:
    """Write a segment's files, in order. The caller removes the journal afterwards."""
    marker = marker_of(root, files[0].footer.segment) if len(files) > 1 and not root.is_local else None
    # If only the last reply was lost, a new marker would hide rows that readers have seen.
    if marker and is_retry and not store.exists(marker) and all(store.exists(root / file.target) for file in files):
        return
    if marker:
        store.put(marker, [orjson.dumps([file.target for file in files])])
    for file in files:
        store.put(root / file.target, encode(file))
    if marker:
        store.remove(marker)
