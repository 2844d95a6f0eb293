"""Sealing the journals of dead writers, and clearing away what else they left.

A journal hides its segment's files from readers, and is removed last. So recovery can stop at any
point and be run again.
"""

import contextlib
import logging
import os
import socket
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

import orjson

from rlrecord.errors import DamageError, FormatError, RLRecordError
from rlrecord.storage.file_plan import KnownColumns
from rlrecord.storage.files import disk, store
from rlrecord.storage.files.location import (
    DAMAGED_SUFFIX,
    JOURNAL_FOLDER,
    JOURNAL_SUFFIX,
    POLICY_PREFIX,
    UPLOAD_SUFFIX,
    Location,
    segment_of,
    writer_of,
)
from rlrecord.storage.journal.appending import Journal, remove_if_empty
from rlrecord.storage.journal.seal import marker_of, publish_segment, read_back
from rlrecord.storage.journal.segment import Segment
from rlrecord.storage.parquet.reading import ParquetFile

Status = Literal["sealed", "salvaged", "cleared", "live", "unsure", "failed"]

_log = logging.getLogger("rlrecord")
_NOT_SURE = "If you know that it is dead, run rlrecord recover with --force."


class Recovered(NamedTuple):
    """What was done about one journal or leftover file."""

    file: str
    status: Status
    rows: int = 0
    detail: str = ""


def this_machine() -> dict[str, Any]:
    """What a journal says of its writer's machine. Processes with the same `boot` see each other's locks."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        boot = None
    return {"host": socket.gethostname(), "boot": boot}


def recover_dataset(root: Location, *, force: bool = False) -> Iterator[Recovered]:
    """Recover one dataset, and save what can be saved of damaged journals.

    Args:
        force: Take for dead the writers that cannot be checked from here. A held lock is still respected.
    """
    for path in _journals(root):
        if outcome := _attempt(root, path, is_asked=True, force=force):
            yield outcome
    with store.writing(root):
        yield from _settle_markers(root, force)
        _remove_unnamed_journals(root)
        if root.is_local:
            yield from _remove_orphans(root)


def recover_in_background(root: Location) -> threading.Thread | None:
    """For a new writer: seal the undamaged journals whose writers are certainly dead. It never raises."""

    def run() -> None:
        for path in paths:
            if not threading.main_thread().is_alive():
                return
            outcome = _attempt(root, path, is_asked=False, force=False)
            if outcome and outcome.status == "failed":
                _log.warning("Left %s as it is: %s Run: rlrecord recover %s", outcome.file, outcome.detail, root)
        with contextlib.suppress(OSError):
            _remove_unnamed_journals(root)

    try:
        paths = _journals(root)
        if not paths and not root.journal_folder().exists():
            return None
        thread = threading.Thread(target=run, name="rlrecord-recovery", daemon=False)
        thread.start()
    except (OSError, RuntimeError):
        return None
    return thread


def _journals(root: Location) -> list[Path]:
    folder = root.journal_folder()
    names = store.names_in(Location.parse(folder))
    return [folder / name for name in names if name.endswith(JOURNAL_SUFFIX) and not name.startswith(".")]


def _attempt(root: Location, path: Path, *, is_asked: bool, force: bool) -> Recovered | None:
    try:
        journal = Journal.claim(path)
        if journal is None:
            return Recovered(str(path), "live", detail="Its writer is running.") if path.exists() else None
        with contextlib.closing(journal):
            return _recover(root, journal, is_asked=is_asked, force=force)
    except Exception as error:  # One journal's trouble must not keep the others from being sealed.
        problem = root.scrub(error.problem) if isinstance(error, RLRecordError) else root.explain(error)
        return Recovered(str(path), "failed", detail=f"{problem}.")


def _recover(root: Location, journal: Journal, *, is_asked: bool, force: bool) -> Recovered:
    file = str(journal.path)
    damage: list[DamageError] = []
    # Checking every batch is slow, so it waits until the writer is known to be dead.
    doubt = None if force else _doubt(journal, is_asked)
    if doubt:
        return Recovered(file, "unsure", detail=f"{doubt} {_NOT_SURE}")
    segment = read_back(journal, damage.append)
    if damage and not is_asked:
        raise damage[0]
    rows = _seal(root, segment, keep_old=bool(damage))
    if not damage:
        journal.remove()
        return Recovered(file, "sealed", rows)
    kept = Location.parse(file + DAMAGED_SUFFIX)
    store.move(Location.parse(file), kept)
    return Recovered(
        file, "salvaged", rows, f"Damaged records left out: {len(damage)}. The journal is kept as {kept.name}."
    )


def _doubt(journal: Journal, is_asked: bool) -> str | None:
    """Why getting its lock does not show that a journal's writer is dead."""
    if not journal.is_locked:
        return "This file system has no locks, so its writer cannot be checked."
    there, here = journal.first_record(), this_machine()
    if there is None:  # A writer's first record is whole before the journal gets its name.
        return None
    if here["boot"] and there.get("boot") == here["boot"]:
        return None
    # Under the same name but another boot, it is this machine restarted, or a namesake.
    if there.get("host") == here["host"] and (is_asked or not here["boot"]):
        return None
    return f"It was written on {there.get('host')!r}, whose locks may not be seen from here."


def _seal(root: Location, segment: Segment, *, keep_old: bool) -> int:
    files = _files(root)
    old = [file for file in files if segment_of(file.name) == segment.name]
    rows = _rows_if_complete(old, segment)
    if rows is None:
        # An earlier seal may have laid the batches out in other files than this one will.
        for file in old:
            if keep_old and not store.exists(_aside(root, file)):
                store.move(file, _aside(root, file))
            else:
                store.remove(file, and_empty_folder=False)
        published = publish_segment(root, segment, _known_columns(files, segment.name))
        rows = sum(sum(file.footer.group_rows) for file in published)
    for file in files:
        if _segment_of_temporary(file) == segment.name:
            store.remove(file, and_empty_folder=False)
    if not root.is_local:
        store.remove(marker_of(root, segment.name))
    return rows


def _files(root: Location) -> list[Location]:
    folders = [root / name for name in store.names_in(root) if name.startswith(POLICY_PREFIX)]
    return [folder / name for folder in folders for name in store.names_in(folder)]


def _open(file: Location) -> ParquetFile:
    return ParquetFile.open(file, file.fs.size(file.path))


def _rows_if_complete(old: list[Location], segment: Segment) -> int | None:
    """The rows of an earlier seal that was done but for removing the journal.

    Its files are kept. Readers may have them open, and after a power cut they can hold more than the journal.
    """
    try:
        files = list(map(_open, old))
        for file in files:
            for group in range(len(file.footer.row_groups)):
                file.check(group)
    except FormatError:
        return None
    entries = [entry for file in files for group in file.footer.row_groups for entry in group]
    expected = [*entries, *(e for file in segment.files() for group in file.footer.row_groups for e in group)]
    parts = {entry.batch_id: entry.parts for entry in expected}
    is_complete = len(entries) == len({entry[:2] for entry in entries}) == sum(parts.values())
    return sum(entry.rows for entry in entries) if is_complete else None


def _known_columns(files: list[Location], segment: str) -> KnownColumns:
    """The columns of the writer's latest files, which it would have kept to."""
    latest = {
        file.parent.name: file
        for file in files
        if file.name.endswith(".parquet")
        and writer_of(file.name) == writer_of(segment)
        and segment_of(file.name) < segment
    }
    known = {}
    for folder, file in latest.items():
        with contextlib.suppress(FormatError):
            known[folder] = _open(file).footer.columns
    return known


def _aside(root: Location, file: Location) -> Location:
    return root / JOURNAL_FOLDER / file.parent.name / f"{file.name}{DAMAGED_SUFFIX}"


def _segment_of_temporary(file: Location) -> str | None:
    is_temporary = file.name.startswith(".") and file.name.endswith(".parquet.tmp")
    return segment_of(file.name[1:].removesuffix(".tmp")) if is_temporary else None


def _settle_markers(root: Location, force: bool) -> Iterator[Recovered]:
    """Uploads whose journal is not in this machine's spool."""
    for name in store.names_in(root / JOURNAL_FOLDER):
        marker = root / JOURNAL_FOLDER / name
        if not name.endswith(UPLOAD_SUFFIX) or (root.journal_folder() / (segment_of(name) + JOURNAL_SUFFIX)).exists():
            continue
        try:
            files = [root / target for target in orjson.loads(store.get(marker))]
        except FileNotFoundError:
            continue
        there = [file for file in _files(root) if segment_of(file.name) == segment_of(name)]
        if set(files) <= set(there):
            store.remove(marker)
            yield Recovered(str(marker), "cleared", detail="All files of this upload had arrived.")
        elif force:
            for file in there:
                store.move(file, _aside(root, file))
            store.remove(marker)
            detail = f"Only {len(there)} of {len(files)} files had arrived. They are kept in {marker.parent}."
            yield Recovered(str(marker), "salvaged", detail=detail)
        else:
            detail = "Its journal is on another machine: run rlrecord recover there, or with --force if that is lost."
            yield Recovered(str(marker), "unsure", detail=detail)


def _remove_unnamed_journals(root: Location) -> None:
    """They hold no batch, and a live writer that loses one makes another."""
    folder = root.journal_folder()
    for name in store.names_in(Location.parse(folder)):
        if name.startswith(".") and name.endswith(f"{JOURNAL_SUFFIX}.tmp"):
            (folder / name).unlink(missing_ok=True)
    remove_if_empty(folder)


def _remove_orphans(root: Location) -> Iterator[Recovered]:
    """Half-written files whose journal has been deleted."""
    for file in _files(root):
        segment = _segment_of_temporary(file)
        if segment and not (root.journal_folder() / (segment + JOURNAL_SUFFIX)).exists():
            with contextlib.suppress(FileNotFoundError):
                os.unlink(file.path)
                disk.sync_folder(Path(file.parent.path))
                yield Recovered(str(file), "cleared", detail="It was half written, and its journal is gone.")
