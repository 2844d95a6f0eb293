"""The files and journals under one folder, as one consistent view of running writers.

A segment is read from its journal if that exists, and otherwise from its files. A listing is not
atomic, so folders are listed twice, each time with the journals first. The first pass fixes the
latest segment that counts for each writer. One up to it that has no journal in the second pass was
sealed before the rest of that pass, which therefore has all of its files.
"""

import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from rlrecord.errors import DatasetNotFoundError, OnDamage, ReadError
from rlrecord.storage.files.location import JOURNAL_FOLDER, POLICY_PREFIX, Location, Suffix, segment_of, writer_of
from rlrecord.storage.journal.segment import Segment, SegmentFile

RLLIB_SUFFIXES = (".json", ".jsonl", ".zip", ".gz")


class Listed(NamedTuple):
    """A file as a listing saw it."""

    location: Location
    size: int
    #: Changes when the file does.
    stamp: Any


class FolderView(NamedTuple):
    #: Pairs of a location and a file. A file that a journal is going to become has the location where it will be.
    files: list[tuple[Location, Listed | SegmentFile]]
    #: Whether anything looks like one of RLlib's own recordings, which have to be converted first.
    has_rllib_files: bool


class _WalkedFile(NamedTuple):
    folder: Location
    name: str
    #: What fsspec said of a remote file.
    info: dict[str, Any] | None = None


def view_folder(folder: Location, is_deep: bool, on_damage: OnDamage | None) -> FolderView:
    """What a folder holds at one moment: at any depth if `is_deep`, and otherwise only as one dataset."""
    segments = sorted({segment_of(file.name) for file in _walk(folder, is_deep)})
    latest_by_writer = {writer_of(segment): segment for segment in segments}

    def counts(segment: str) -> bool:
        return segment <= latest_by_writer.get(writer_of(segment), "")

    walked = list(_walk(folder, is_deep))
    files: list[tuple[Location, Listed | SegmentFile]] = []
    # By dataset and name: the segments whose files must not be read, and those whose journal went meanwhile.
    hidden, vanished = set(), set()
    for file in walked:
        if file.folder.name != JOURNAL_FOLDER and not file.name.endswith(Suffix.JOURNAL):
            continue
        is_spooled = file.folder.is_local and not folder.is_local
        root = folder if is_spooled else file.folder.parent
        if file.name.endswith(Suffix.UNFINISHED):
            raise DatasetNotFoundError(
                f"{root} is unfinished: the convert or compact that writes it is running or was stopped. "
                "Wait for it, or run it again."
            )
        if file.name.endswith(Suffix.UPLOAD):
            hidden.add((root.path, segment_of(file.name)))
        elif file.name.endswith(Suffix.JOURNAL) and counts(segment_of(file.name)):
            try:
                opened = Segment.open(file.folder / file.name, on_damage)
            except FileNotFoundError:
                vanished.add((root.path, segment_of(file.name)))
                continue
            hidden.add((root.path, opened.name))
            files += [(root / planned.target, planned) for planned in opened.files()]
    if vanished:  # Their files may have come, and their markers gone, after the second pass.
        hidden -= vanished
        walked = list(_walk(folder, is_deep))
    for file in walked:
        segment = segment_of(file.name)
        is_hidden = bool(hidden) and (file.folder.parent.path, segment) in hidden
        if file.name.endswith(".parquet") and counts(segment) and not is_hidden:
            location = file.folder / file.name
            files.append((location, listed_file(location, file.info)))
    return FolderView(files, any(file.name.lower().endswith(RLLIB_SUFFIXES) for file in walked))


def _walk(folder: Location, is_deep: bool) -> Iterator[_WalkedFile]:
    """Each file under a folder, with a dataset's journals before its Parquet files."""
    if folder.is_local:
        yield from _walk_local(folder, is_deep, set())
        return
    yield from _files_in(Location.parse(folder.journal_folder()))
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
    except (FileNotFoundError, NotADirectoryError):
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
