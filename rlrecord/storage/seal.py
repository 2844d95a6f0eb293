"""Turning a journal into Parquet files.

Readers ignore a segment's files for as long as its journal exists, so removing the journal is the
one step that moves all of its batches, of all policies, from one to the other. A seal that stops at
any point before that can be started again.
"""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

from rlrecord.errors import DamageError
from rlrecord.storage import disk
from rlrecord.storage.journal import Journal
from rlrecord.storage.location import JOURNAL_FOLDER, UPLOAD_SUFFIX, Location
from rlrecord.storage.parquet_out import encode_file
from rlrecord.storage.segment import KnownColumns, Segment, SegmentFile


def read_back(journal: Journal, on_damage: Callable[[DamageError], None] | None = None) -> Segment:
    """A journal's batches, even if its folder has been deleted."""
    return Segment(Location.parse(journal.path), os.dup(journal.fd), on_damage)


def publish_segment(root: Location, segment: Segment, known: KnownColumns | None = None) -> list[SegmentFile]:
    """Write a segment's files. The caller removes the journal afterwards."""
    files = segment.files(known)
    if root.is_local:
        for file in files:
            disk.publish(Path(root.path, file.target), encode_file(file))
        return files
    # Readers on other machines cannot see the spooled journal, so a marker stands in for it.
    marker = root / JOURNAL_FOLDER / f"{segment.name}{UPLOAD_SUFFIX}" if len(files) > 1 else None
    if marker:
        _upload(marker, b"")
    for file in files:
        _upload(root / file.target, b"".join(encode_file(file)))
    if marker:
        root.fs.rm_file(marker.path)
        if not _is_object_store(root):
            with contextlib.suppress(OSError):
                root.fs.rmdir(marker.parent.path)
    return files


def _is_object_store(location: Location) -> bool:
    """Whether a file appears whole by being put, and folders are only prefixes."""
    protocols = location.fs.protocol
    return bool(
        {"s3", "gs", "gcs", "abfs", "az", "memory"} & ({protocols} if isinstance(protocols, str) else set(protocols))
    )


def _upload(target: Location, data: bytes) -> None:
    if _is_object_store(target):
        target.fs.pipe_file(target.path, data)
        return
    temporary = target.parent / disk.temporary_name(Path(target.name)).name
    target.fs.makedirs(target.parent.path, exist_ok=True)
    target.fs.pipe_file(temporary.path, data)
    target.fs.mv(temporary.path, target.path)
