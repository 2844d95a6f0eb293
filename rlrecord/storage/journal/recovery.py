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

from rlrecord.errors import DamageError, RLRecordError
from rlrecord.storage.files import disk, store
from rlrecord.storage.files.location import JOURNAL_FOLDER, Location, Suffix, segment_of, writer_of
from rlrecord.storage.journal.appending import Journal, remove_if_empty
from rlrecord.storage.journal.resealing import EarlierSeal, policy_files, segment_of_temporary, set_aside_path
from rlrecord.storage.journal.seal import read_back
from rlrecord.storage.journal.segment import Segment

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
    with store.writing(root):
        for path in _journals(root):
            if outcome := _try_recover(root, path, is_explicit=True, force=force):
                yield outcome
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
        if not root.journal_folders():
            return None
        paths = _journals(root, with_copies=False)
        thread = threading.Thread(target=run, name="rlrecord-recovery", daemon=False)
        thread.start()
    except (OSError, RuntimeError):
        return None
    return thread


def _journals(root: Location, with_copies: bool = True) -> list[Location]:
    """A dataset's journals. Those of a URL are in a spool, and with `with_copies` also where a mirror has put them."""
    folders = list(map(Location.parse, root.journal_folders()))
    if with_copies and not root.is_local:
        folders.append(root / JOURNAL_FOLDER)
    files = [folder / name for folder in folders for name in store.names_in(folder)]
    return [file for file in files if file.name.endswith(Suffix.JOURNAL) and not file.name.startswith(".")]


def _has_journal(root: Location, segment: str) -> bool:
    return any((folder / (segment + Suffix.JOURNAL)).exists() for folder in root.journal_folders())


def _try_recover(root: Location, file: Location, *, is_explicit: bool, force: bool) -> Recovery | None:
    """What became of one journal, or None if it is gone. A failure is returned, and not raised.

    Args:
        is_explicit: Whether a user asked for this. A new writer's recovery leaves alone what needs a user's attention.
    """
    try:
        if not file.is_local:
            return _recover(root, file, None, is_explicit=is_explicit, force=force)
        journal = Journal.claim(Path(file.path))
        if journal is None:
            return Recovery(str(file), "live", detail="Its writer is running.") if store.exists(file) else None
        with contextlib.closing(journal):
            return _recover(root, file, journal, is_explicit=is_explicit, force=force)
    except Exception as error:  # One journal's trouble must not keep the others from being sealed.
        problem = root.scrub(error.problem) if isinstance(error, RLRecordError) else root.explain(error)
        return Recovery(str(file), "failed", detail=f"{problem}.")


def _recover(root: Location, file: Location, journal: Journal | None, *, is_explicit: bool, force: bool) -> Recovery:
    """Seal a journal that has been claimed or, without `journal`, one that lies on an object store."""
    if journal and journal.path.parent != root.journal_folder() and not force and not _has_written_to(root, file):
        detail = (
            "An earlier rlrecord shared this spool among all servers with this URL. If its batches belong on this "
            "server, run rlrecord recover with --force."
        )
        return Recovery(str(file), "unsure" if is_explicit else "failed", detail=detail)
    reason = None if force else _why_unsure(journal, is_explicit)
    advice = "If you know that it is dead, run rlrecord recover with --force."
    unsure = Recovery(str(file), "unsure", detail=f"{reason} {advice}")
    if reason and not is_explicit:
        return unsure
    earlier_seal = EarlierSeal(root, segment_of(file.name))
    # Checking every batch is slow, so it waits until the writer may be taken for dead or has left files.
    if reason and not earlier_seal.files:
        return unsure
    damage: list[DamageError] = []
    segment = read_back(journal, damage.append) if journal else Segment.open(root, file, damage.append)
    if reason and not earlier_seal.supersedes(segment):
        return unsure
    if damage and not is_explicit:
        raise damage[0]
    if not is_explicit and earlier_seal.has_more_to_lose(segment):
        raise RLRecordError("Its files are not all there and whole, and it may be older than they are")
    rows, set_aside = earlier_seal.finish(segment, keep_old=bool(damage))
    details = []
    if damage:
        kept = file.at(file.path + Suffix.DAMAGED)
        store.move(file, kept)
        details.append(f"Damaged records left out: {len(damage)}. The journal is kept as {kept.name}.")
    elif journal:
        journal.remove()
    else:
        store.remove(file)
    if set_aside:
        details.append(f"Files that were damaged or had torn batches, kept in {root / JOURNAL_FOLDER}: {set_aside}.")
    return Recovery(str(file), "salvaged" if details else "sealed", rows, " ".join(details))


def _has_written_to(root: Location, journal: Location) -> bool:
    return any(writer_of(file.name) == writer_of(journal.name) for file in policy_files(root))


def _why_unsure(journal: Journal | None, is_explicit: bool) -> str | None:
    """Why getting its lock does not show that a journal's writer is dead."""
    if journal is None or not journal.is_locked:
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


def _settle_markers(root: Location, force: bool) -> Iterator[Recovery]:
    """Clear the markers whose files have all arrived, and report uploads whose journal is not in this spool."""
    for name in store.names_in(root / JOURNAL_FOLDER):
        marker = root / JOURNAL_FOLDER / name
        if not name.endswith((Suffix.UPLOAD, Suffix.UNFINISHED)) or _has_journal(root, segment_of(name)):
            continue
        try:
            expected = {root / target for target in orjson.loads(store.get(marker))}
        except FileNotFoundError:
            continue
        files = policy_files(root)
        if expected and expected.issubset(files):
            store.remove(marker)
            yield Recovery(str(marker), "cleared", detail="All the files that it lists had arrived.")
        elif name.endswith(Suffix.UNFINISHED):
            continue  # That is for `rlrecord publish`, or another run of its job.
        elif force:
            arrived = [file for file in files if segment_of(file.name) == segment_of(name)]
            for file in arrived:
                store.move(file, set_aside_path(root, file))
            store.remove(marker)
            detail = f"Only {len(arrived)} of {len(expected)} files had arrived. They are kept in {marker.parent}."
            yield Recovery(str(marker), "salvaged", detail=detail)
        else:
            detail = "Its journal is on another machine: run rlrecord recover there, or with --force if that is lost."
            yield Recovery(str(marker), "unsure", detail=detail)


def _remove_unnamed_journals(root: Location) -> None:
    """Remove journals that never got their name. They hold no batch, and a live writer that loses one makes another."""
    for folder in root.journal_folders():
        for name in store.names_in(Location.parse(folder)):
            if name.startswith(".") and name.endswith(f"{Suffix.JOURNAL}.tmp"):
                (folder / name).unlink(missing_ok=True)
        remove_if_empty(folder)


def _remove_orphans(root: Location) -> Iterator[Recovery]:
    """Remove half-written files whose journal has been deleted."""
    for file in policy_files(root):
        segment = segment_of_temporary(file)
        if segment and not _has_journal(root, segment):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(file.path)
                disk.sync(file.parent.path)
                yield Recovery(str(file), "cleared", detail="It was half written, and its journal is gone.")
