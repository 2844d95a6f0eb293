"""The files and journals under one folder, as one consistent view of running writers.

A segment is read from its journal if that exists, and otherwise from its files; `journal/overlap.py` has the exception.
A listing is not atomic, so folders are listed twice, each time with the journals first. The first pass fixes the
latest segment that counts for each writer. One up to it that has no journal in the second pass was
sealed before the rest of that pass, which therefore has all of its files.
"""

import errno
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import orjson

from rlrecord.errors import DamageError, DatasetNotFoundError, OnDamage, ReadError
from rlrecord.storage.files import store
from rlrecord.storage.files.location import JOURNAL_FOLDER, POLICY_PREFIX, Location, Suffix, segment_of, writer_of
from rlrecord.storage.journal.overlap import find_overlap
from rlrecord.storage.journal.sealed_parts import open_sealed
from rlrecord.storage.journal.segment import Segment, SegmentFile
from rlrecord.storage.journal.spooled import spooled_below
from rlrecord.storage.parquet.reading import ParquetFile

RLLIB_SUFFIXES = (".json", ".jsonl", ".zip", ".gz")
#: The files of a segment that has a journal are opened while listing, as their footers decide which of them count.
Opened = ParquetFile | SegmentFile


class Listed(NamedTuple):
    """A file as a listing saw it."""

    location: Location
    size: int
    #: Changes when the file does.
    stamp: Any


class Doubt(NamedTuple):
    """Why the rows that were found may not be the dataset's, with the remedy. `kind` is that of a `Finding`."""

    kind: Literal["gap", "journal"]
    message: str


class FolderView(NamedTuple):
    #: Pairs of a location and a file. A file that a journal is going to become has the location where it will be.
    files: list[tuple[Location, Listed | Opened]]
    #: Whether anything looks like one of RLlib's own recordings, which have to be converted first.
    has_rllib_files: bool
    doubts: list[Doubt]


class _WalkedFile(NamedTuple):
    folder: Location
    name: str
    #: What fsspec said of a remote file.
    info: dict[str, Any] | None = None
    #: The dataset of a file in a spool.
    spooled_for: Location | None = None


@dataclass
class _Journals:
    """What the journals and markers of one pass say. Segments are given by their dataset's path and their name.

    Attributes:
        sources: Those of the segments that have a journal, as in `FolderView.files`.
        hidden: The segments whose files must not be listed.
        vanished: The segments whose journal went before it was opened, with the error that said so.
    """

    sources: list[tuple[Location, Opened]] = field(default_factory=list)
    doubts: list[Doubt] = field(default_factory=list)
    hidden: set[tuple[str, str]] = field(default_factory=set)
    vanished: dict[tuple[str, str], OSError] = field(default_factory=dict)


def view_folder(folder: Location, is_deep: bool, on_damage: OnDamage | None) -> FolderView:
    """What a folder holds at one moment: at any depth if `is_deep`, and otherwise only as one dataset."""
    # A spool that has no journal yet holds only batches that are written after the listing began.
    walk = functools.partial(_walk, folder, is_deep, spooled_below(folder) if is_deep else [])
    counts, walked = _cut_at(walk()), list(walk())
    # The first pass may have seen part of a new dataset being moved in, and the second have come after its marker.
    if not all(counts(segment_of(file.name)) for file in walked):
        counts, walked = _cut_at(walked), list(walk())
    journals = _open_journals(walked, counts, on_damage)
    hidden = journals.hidden - journals.vanished.keys()
    if journals.vanished:  # Their files may have come, and their markers gone, after the second pass.
        walked = list(walk())
        sealed = _by_segment(walked, {name for _, name in journals.vanished})
        for key, error in journals.vanished.items():
            if error.errno == errno.ESTALE and key not in sealed:
                raise error
    files: list[tuple[Location, Listed | Opened]] = [*journals.sources]
    for file in walked:
        name = segment_of(file.name)
        is_hidden = bool(hidden) and (file.folder.parent.path, name) in hidden
        if file.name.endswith(".parquet") and counts(name) and not is_hidden:
            location = file.folder / file.name
            files.append((location, listed_file(location, file.info)))
    return FolderView(files, any(file.name.lower().endswith(RLLIB_SUFFIXES) for file in walked), journals.doubts)


def _open_journals(walked: list[_WalkedFile], counts: Callable[[str], bool], on_damage: OnDamage | None) -> _Journals:
    """Open the journals of the segments that count, and heed the markers of unfinished datasets and uploads."""
    unsettled = {segment_of(file.name) for file in walked if file.name.endswith((Suffix.JOURNAL, Suffix.UPLOAD))}
    sealed, found = _by_segment(walked, unsettled), _Journals()
    for file in walked:
        if file.folder.name != JOURNAL_FOLDER and not file.name.endswith(Suffix.JOURNAL):
            continue
        root, location = file.spooled_for or file.folder.parent, file.folder / file.name
        key = root.path, segment_of(file.name)
        if file.name.endswith(Suffix.UNFINISHED) and not _has_arrived(location, _files_of(root, walked)):
            raise DatasetNotFoundError(
                f"{root} is unfinished: the convert or compact that writes it is running or was stopped. "
                "Wait for it, or run it again, or run the rlrecord publish command that its error gave. "
                "If this is a copy, copy it again."
            )
        if file.name.endswith(Suffix.UPLOAD) and not _has_arrived(location, sealed.get(key, [])):
            found.hidden.add(key)
        elif file.name.endswith(Suffix.JOURNAL) and counts(segment_of(file.name)):
            try:
                segment = Segment.open(root, location, on_damage)
            except FileNotFoundError as error:
                found.vanished[key] = error
                continue
            found.hidden.add(key)
            found.sources += _sources_of(root, segment, sealed.get(key, []), found.doubts)
            if file.spooled_for and file.folder != Location.parse(root.journal_folder()):
                message = (
                    f"Some rows of {root} are from {file.folder}, a spool that an earlier rlrecord shared among all "
                    f"servers with that URL. If they belong on this one, run: rlrecord recover {root} --force"
                )
                found.doubts.append(Doubt("journal", message))
    return found


def _cut_at(walked: Iterable[_WalkedFile]) -> Callable[[str], bool]:
    """A test of whether a segment counts: whether this pass saw it, or a later one of its writer."""
    latest_by_writer = {writer_of(segment): segment for segment in sorted({segment_of(file.name) for file in walked})}
    return lambda segment: segment <= latest_by_writer.get(writer_of(segment), "")


def _has_arrived(marker: Location, files: Iterable[Location]) -> bool:
    """Whether these are all the files that a marker lists. A mirror keeps a marker that it has once seen."""
    try:
        expected = orjson.loads(store.get(marker))
    except (FileNotFoundError, orjson.JSONDecodeError):  # It ended after the files were listed, or is half copied.
        return False
    return bool(expected) and set(expected) <= {f"{file.parent.name}/{file.name}" for file in files}


def _files_of(root: Location, walked: list[_WalkedFile]) -> Iterator[Location]:
    return (file.folder / file.name for file in walked if file.folder.parent.path == root.path)


def _by_segment(walked: list[_WalkedFile], segments: set[str]) -> dict[tuple[str, str], list[Location]]:
    """By dataset and name, the Parquet files of these segments."""
    by_segment: dict[tuple[str, str], list[Location]] = {}
    for file in walked if segments else ():
        if file.name.endswith(".parquet") and segment_of(file.name) in segments:
            by_segment.setdefault((file.folder.parent.path, segment_of(file.name)), []).append(file.folder / file.name)
    return by_segment


def _sources_of(
    root: Location, segment: Segment, sealed: list[Location], doubts: list[Doubt]
) -> list[tuple[Location, Opened]]:
    """The sources of a segment that has a journal, and perhaps these files too. What is amiss is added to `doubts`."""
    opened, is_damaged = [], False
    for location in sorted(sealed, key=lambda location: location.path):
        try:
            opened.append(open_sealed(location))
        except DamageError:
            is_damaged = True
        except OSError:
            if store.exists(location):  # If not, recovery is replacing it from the journal.
                raise
    overlap = find_overlap(segment.entries if opened else [], opened)
    if overlap.lacks_batches or is_damaged:
        message = (
            f"{root} lacks batches: the files of segment {segment.name} are not all there and whole, and its journal "
            "may be older than they are. The batches that are whole are read. If this is a copy, copy it again; "
            f"otherwise run: rlrecord recover {root}"
        )
        doubts.append(Doubt("gap", message))
    planned = segment.without(overlap.parts).files(overlap.targets)
    return [*((file.location, file) for file in overlap.files), *((root / file.target, file) for file in planned)]


def _walk(folder: Location, is_deep: bool, spooled: list[Location]) -> Iterator[_WalkedFile]:
    """Each file under a folder, with a dataset's journals before its Parquet files. See `spooled_below`."""
    if folder.is_local:
        yield from _walk_local(folder, is_deep, set())
        return
    for root in (folder, *spooled):
        for spool in root.journal_folders():
            yield from (file._replace(spooled_for=root) for file in _files_in(Location.parse(spool)))
    # Object stores list in the order of names, in which the journals come before the policies.
    folder.fs.invalidate_cache()
    for path, info in sorted(folder.fs.find(folder.path, detail=True).items()):
        names = path.removeprefix(folder.path).lstrip("/").split("/")
        is_wanted = is_deep or names[0].startswith((POLICY_PREFIX, JOURNAL_FOLDER))
        if is_wanted and not any(name.startswith((".", "_")) and name != JOURNAL_FOLDER for name in names):
            yield _WalkedFile(folder.at(path).parent, names[-1], info)


def _walk_local(folder: Location, is_deep: bool, ancestors: set[str]) -> Iterator[_WalkedFile]:
    real_path = os.path.realpath(folder.path)
    if real_path in ancestors:  # A link leads back up.
        return
    # The journals' folder comes and goes, so it is looked for by name before this folder is read.
    yield from _files_in(folder / JOURNAL_FOLDER)
    for entry in visible_entries(folder):
        if not entry.is_dir():
            yield _WalkedFile(folder, entry.name)
        elif is_deep or (not ancestors and entry.name.startswith(POLICY_PREFIX)):
            yield from _walk_local(folder.at(entry.path), is_deep, ancestors | {real_path})


def _files_in(folder: Location) -> Iterator[_WalkedFile]:
    return (_WalkedFile(folder, entry.name) for entry in visible_entries(folder))


def visible_entries(folder: Location) -> list[os.DirEntry[str]]:
    """A local folder's entries, but for hidden ones and the journals' folder; none if it is not a folder."""
    try:
        with os.scandir(folder.path) as entries:
            return [entry for entry in entries if not entry.name.startswith((".", "_"))]
    except OSError as error:
        # On NFS, the journals' folder goes stale when another machine seals the last of them.
        is_stale = error.errno == errno.ESTALE and folder.name == JOURNAL_FOLDER
        if not (is_stale or isinstance(error, FileNotFoundError | NotADirectoryError)):
            raise
        return []


def listed_file(location: Location, info: dict[str, Any] | None) -> Listed:
    """A file with its size and stamp, which for a remote file are taken from fsspec's `info`."""
    if location.is_local or info is None:
        try:
            stat = os.stat(location.path)
        except OSError as error:
            cause = "it is a link to a file that is missing" if os.path.islink(location.path) else None
            raise ReadError(f"Cannot read {location}: {cause or location.explain(error)}.") from error
        return Listed(location, stat.st_size, (stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns))
    stamp = tuple(str(info.get(key)) for key in ("ETag", "etag", "mtime", "LastModified", "created"))
    return Listed(location, info["size"], stamp)
