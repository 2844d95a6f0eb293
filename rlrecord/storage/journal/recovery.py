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
from rlrecord.storage.file_plan import PreviousColumns
from rlrecord.storage.files import disk, store
from rlrecord.storage.files.location import JOURNAL_FOLDER, POLICY_PREFIX, Location, Suffix, segment_of, writer_of
from rlrecord.storage.journal.appending import Journal, remove_if_empty
from rlrecord.storage.journal.seal import marker_of, publish_segment, read_back
from rlrecord.storage.journal.segment import Segment
from rlrecord.storage.parquet.reading import ParquetFile

_log = logging.getLogger("rlrecord")


class Recovery(NamedTuple):
    """What `recover` did about one journal or leftover file.

    Attributes:
        file: Its path or URL.
        status: `"sealed"` if it is now Parquet, `"live"` if its writer is running, or `"cleared"` if it was a leftover
            without data and was removed. The others need your attention: `"salvaged"` if damaged batches were left
            out, `"unsure"` if its writer cannot be checked from here, and `"failed"`.
        rows: The steps that were sealed.
        detail: The reason or the remedy in a sentence, or "".

    Example:
        >>> with rlrecord.Writer("runs/live") as writer:
        ...     writer.write({"rewards": [1.0]})
        ...     rlrecord.recover("runs/live")
        [Recovery(file='....journal', status='live', rows=0, detail='Its writer is running.')]
    """

    file: str
    status: Literal["sealed", "salvaged", "cleared", "live", "unsure", "failed"]
    rows: int = 0
    detail: str = ""


def this_machine() -> dict[str, Any]:
    """What a journal says of its writer's machine. Processes with the same `boot` see each other's locks."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        boot = None
    return {"host": socket.gethostname(), "boot": boot}


def recover_dataset(root: Location, *, force: bool = False) -> Iterator[Recovery]:
    """Recover one dataset, and save what can be saved of damaged journals.

    Args:
        force: Take for dead the writers that cannot be checked from here. A held lock is still respected.
    """
    for path in _journals(root):
        if outcome := _try_recover(root, path, is_explicit=True, force=force):
            yield outcome
    with store.writing(root):
        yield from _settle_markers(root, force)
        _remove_unnamed_journals(root)
        if root.is_local:
            yield from _remove_orphans(root)


def recover_in_background(root: Location) -> threading.Thread | None:
    """Start a thread that seals the undamaged journals whose writers are certainly dead. It never raises."""

    def run() -> None:
        for path in paths:
            if not threading.main_thread().is_alive():
                return
            outcome = _try_recover(root, path, is_explicit=False, force=False)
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
    return [folder / name for name in names if name.endswith(Suffix.JOURNAL) and not name.startswith(".")]


def _has_journal(root: Location, segment: str) -> bool:
    return (root.journal_folder() / (segment + Suffix.JOURNAL)).exists()


def _try_recover(root: Location, path: Path, *, is_explicit: bool, force: bool) -> Recovery | None:
    """What became of one journal, or None if it is gone. A failure is returned, and not raised.

    Args:
        is_explicit: Whether a user asked for this. A new writer's recovery leaves damaged journals alone.
    """
    try:
        journal = Journal.claim(path)
        if journal is None:
            return Recovery(str(path), "live", detail="Its writer is running.") if path.exists() else None
        with contextlib.closing(journal):
            return _recover(root, journal, is_explicit=is_explicit, force=force)
    except Exception as error:  # One journal's trouble must not keep the others from being sealed.
        problem = root.scrub(error.problem) if isinstance(error, RLRecordError) else root.explain(error)
        return Recovery(str(path), "failed", detail=f"{problem}.")


def _recover(root: Location, journal: Journal, *, is_explicit: bool, force: bool) -> Recovery:
    file = str(journal.path)
    damage: list[DamageError] = []
    # Checking every batch is slow, so it waits until the writer is known to be dead.
    if not force and (reason := _why_unsure(journal, is_explicit)):
        return Recovery(file, "unsure", 0, f"{reason} If you know that it is dead, run rlrecord recover with --force.")
    segment = read_back(journal, damage.append)
    if damage and not is_explicit:
        raise damage[0]
    rows = _seal(root, segment, keep_old=bool(damage))
    if not damage:
        journal.remove()
        return Recovery(file, "sealed", rows)
    kept = Location.parse(file + Suffix.DAMAGED)
    store.move(Location.parse(file), kept)
    detail = f"Damaged records left out: {len(damage)}. The journal is kept as {kept.name}."
    return Recovery(file, "salvaged", rows, detail)


def _why_unsure(journal: Journal, is_explicit: bool) -> str | None:
    """Why getting its lock does not show that a journal's writer is dead."""
    if not journal.is_locked:
        return "This file system has no locks, so its writer cannot be checked."
    writer, here = journal.first_record(), this_machine()
    if writer is None:  # A writer's first record is whole before the journal gets its name.
        return None
    if here["boot"] and writer.get("boot") == here["boot"]:
        return None
    # Under the same name but another boot, it is this machine restarted, or a namesake.
    if writer.get("host") == here["host"] and (is_explicit or not here["boot"]):
        return None
    return f"It was written on {writer.get('host')!r}, whose locks may not be seen from here."


def _seal(root: Location, segment: Segment, *, keep_old: bool) -> int:
    """Publish a segment's files and count their rows. With `keep_old`, an earlier seal's are set aside, not removed."""
    files = _policy_files(root)
    old_files = [file for file in files if segment_of(file.name) == segment.name]
    rows = _rows_if_complete(old_files, segment)
    if rows is None:
        # An earlier seal may have laid the batches out in other files than this one will.
        for file in old_files:
            if keep_old and not store.exists(_set_aside_path(root, file)):
                store.move(file, _set_aside_path(root, file))
            else:
                store.remove(file, and_empty_folder=False)
        published = publish_segment(root, segment, _previous_columns(files, segment.name), is_retry=False)
        rows = sum(sum(file.footer.group_rows) for file in published)
    for file in files:
        if _segment_of_temporary(file) == segment.name:
            store.remove(file, and_empty_folder=False)
    if not root.is_local:
        store.remove(marker_of(root, segment.name))
    return rows


def _policy_files(root: Location) -> list[Location]:
    folders = [root / name for name in store.names_in(root) if name.startswith(POLICY_PREFIX)]
    return [folder / name for folder in folders for name in store.names_in(folder)]


def _open(file: Location) -> ParquetFile:
    return ParquetFile.open(file, file.fs.size(file.path))


def _rows_if_complete(old_files: list[Location], segment: Segment) -> int | None:
    """The rows of an earlier seal that was done but for removing the journal, or None if there was none.

    Its files are kept. Readers may have them open, and after a power cut they can hold more than the journal.
    """
    try:
        files = list(map(_open, old_files))
        for file in files:
            for group in range(len(file.footer.row_groups)):
                file.check(group)
    except FormatError:
        return None
    entries = [entry for file in files for group in file.footer.row_groups for entry in group]
    journalled = [part.entry for part in segment.parts()]
    parts_by_batch = {entry.batch_id: entry.parts for entry in [*entries, *journalled]}
    distinct_parts = {(entry.batch_id, entry.position) for entry in entries}
    is_complete = len(entries) == len(distinct_parts) == sum(parts_by_batch.values())
    return sum(entry.rows for entry in entries) if is_complete else None


def _previous_columns(files: list[Location], segment: str) -> PreviousColumns:
    """The columns of the writer's latest files, which it would have kept to."""
    earlier = [file for file in files if file.name.endswith(".parquet") and segment_of(file.name) < segment]
    latest = {file.parent.name: file for file in earlier if writer_of(file.name) == writer_of(segment)}
    columns: PreviousColumns = {}
    for folder, file in latest.items():
        with contextlib.suppress(FormatError):
            columns[folder] = _open(file).footer.columns
    return columns


def _set_aside_path(root: Location, file: Location) -> Location:
    return root / JOURNAL_FOLDER / file.parent.name / f"{file.name}{Suffix.DAMAGED}"


def _segment_of_temporary(file: Location) -> str | None:
    is_temporary = file.name.startswith(".") and file.name.endswith(".parquet.tmp")
    return segment_of(file.name[1:].removesuffix(".tmp")) if is_temporary else None


def _settle_markers(root: Location, force: bool) -> Iterator[Recovery]:
    """Clear or report the markers of uploads whose journal is not in this machine's spool."""
    for name in store.names_in(root / JOURNAL_FOLDER):
        marker = root / JOURNAL_FOLDER / name
        if not name.endswith(Suffix.UPLOAD) or _has_journal(root, segment_of(name)):
            continue
        try:
            expected = [root / target for target in orjson.loads(store.get(marker))]
        except FileNotFoundError:
            continue
        arrived = [file for file in _policy_files(root) if segment_of(file.name) == segment_of(name)]
        if set(expected) <= set(arrived):
            store.remove(marker)
            yield Recovery(str(marker), "cleared", detail="All files of this upload had arrived.")
        elif force:
            for file in arrived:
                store.move(file, _set_aside_path(root, file))
            store.remove(marker)
            detail = f"Only {len(arrived)} of {len(expected)} files had arrived. They are kept in {marker.parent}."
            yield Recovery(str(marker), "salvaged", detail=detail)
        else:
            detail = "Its journal is on another machine: run rlrecord recover there, or with --force if that is lost."
            yield Recovery(str(marker), "unsure", detail=detail)


def _remove_unnamed_journals(root: Location) -> None:
    """Remove journals that never got their name. They hold no batch, and a live writer that loses one makes another."""
    folder = root.journal_folder()
    for name in store.names_in(Location.parse(folder)):
        if name.startswith(".") and name.endswith(f"{Suffix.JOURNAL}.tmp"):
            (folder / name).unlink(missing_ok=True)
    remove_if_empty(folder)


def _remove_orphans(root: Location) -> Iterator[Recovery]:
    """Remove half-written files whose journal has been deleted."""
    for file in _policy_files(root):
        segment = _segment_of_temporary(file)
        if segment and not _has_journal(root, segment):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(file.path)
                disk.sync(file.parent.path)
                yield Recovery(str(file), "cleared", detail="It was half written, and its journal is gone.")
