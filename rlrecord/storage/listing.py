"""Finding the files and journals under some paths, as one consistent view of running writers.

A segment is read from its journal if that exists, and otherwise from its files. A listing is not
atomic, so folders are listed twice, each time with the journals first. The first pass fixes the
latest segment that counts for each writer. One up to it that has no journal in the second pass was
sealed before the rest of that pass, which therefore has all of its files.
"""

import contextlib
import glob
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from fsspec.utils import glob_translate

from rlrecord.errors import ConfigError, DamageError, DatasetNotFoundError, ReadError, RLRecordError
from rlrecord.storage.files.location import (
    JOURNAL_FOLDER,
    JOURNAL_SUFFIX,
    POLICY_PREFIX,
    UNFINISHED_SUFFIX,
    UPLOAD_SUFFIX,
    Location,
    PathLike,
    segment_of,
    writer_of,
)
from rlrecord.storage.journal.segment import Segment, SegmentFile

Paths = PathLike | Sequence[PathLike]
OnDamage = Callable[[DamageError], None]

_T = TypeVar("_T")
_R = TypeVar("_R")

_REMOTE_THREADS = 32
_RLLIB_SUFFIXES = (".json", ".jsonl", ".zip", ".gz")


class Listed(NamedTuple):
    location: Location
    size: int
    #: Changes when the file does.
    stamp: Any


@dataclass
class Listing:
    """Each file once, under a key that is the same by whichever path or link it was reached."""

    files: dict[Location, Listed] = field(default_factory=dict)
    journalled: dict[Location, SegmentFile] = field(default_factory=dict)
    #: The paths, fit to be shown.
    name: str = ""


class _WalkedFile(NamedTuple):
    """A file that a walk came by."""

    folder: Location
    name: str
    #: fsspec's, for a remote file.
    info: dict[str, Any] | None = None


class _Wanted(NamedTuple):
    """A folder to list. With a pattern, only its policies' folders are, and only matching paths are kept."""

    folder: Location
    pattern: re.Pattern[str] | None = None


def list_dataset(paths: Paths, storage_options: Mapping[str, Any] | None, on_damage: OnDamage | None) -> Listing:
    """Everything under each path: a dataset, a policy's folder, a file, a folder of datasets, or a glob."""
    locations = parse_paths(paths, storage_options)
    listing = Listing(name=", ".join(map(str, locations)))
    # The policies of a dataset are listed together, so that a batch is in all of them or none.
    views: dict[tuple[Location, bool], _View] = {}
    for location, matches in zip(locations, map_at_once(_expand, locations, locations), strict=True):
        is_empty, has_rllib_files = True, False
        for match in matches:
            if isinstance(match, _Wanted):
                key = (match.folder, match.pattern is None)
                with _listing(location):
                    view = views[key] = views.get(key) or _View(*key, on_damage)
                is_empty &= not view.add_to(listing, match.pattern)
                has_rllib_files |= view.has_rllib_files
            elif match.location.name.lower().endswith(_RLLIB_SUFFIXES):
                has_rllib_files = True
            else:
                listing.files[_real(match.location.parent) / match.location.name] = match
                is_empty = False
        if is_empty:
            raise _nothing_in(location, has_rllib_files)
    if listing.journalled:
        # Two paths may have reached one segment, one before it was sealed and one after.
        journalled = set(map(_segment_key, listing.journalled))
        listing.files = {key: file for key, file in listing.files.items() if _segment_key(key) not in journalled}
    return listing


def parse_paths(paths: Paths, storage_options: Mapping[str, Any] | None) -> list[Location]:
    given: list[Any] = list(paths) if isinstance(paths, list | tuple) else [paths]
    if not given:
        raise ConfigError("The list of paths is empty. Give at least one folder, file or glob.")
    return [Location.parse(path, storage_options) for path in given]


def map_at_once(function: Callable[[_T], _R], items: Sequence[_T], locations: Sequence[Location]) -> list[_R]:
    """On many threads if any location is remote, where a request is mostly waiting."""
    if len(items) < 2 or all(location.is_local for location in locations):
        return list(map(function, items))
    with ThreadPoolExecutor(_REMOTE_THREADS) as pool:
        return list(pool.map(function, items))


def is_policy_folder(folder: Location) -> bool:
    """Sweeps give their runs names like `policy=ppo` too, but those hold folders, or have journals in a spool."""
    if not folder.name.startswith(POLICY_PREFIX):
        return False
    with _listing(folder), contextlib.suppress(FileNotFoundError, NotADirectoryError):
        if folder.journal_folder().exists():
            return False
        if folder.is_local:
            return not any(entry.is_dir() for entry in _entries(folder))
        inner = (info["name"] for info in folder.fs.ls(folder.path, detail=True) if info["type"] == "directory")
        return all(os.path.basename(name.rstrip("/")).startswith((".", "_")) for name in inner)
    return True


class _View:
    """The files and journals under a folder at one moment."""

    def __init__(self, folder: Location, is_deep: bool, on_damage: OnDamage | None) -> None:
        self.has_rllib_files = False
        self._files: list[Listed] = []
        self._journalled: list[tuple[Location, SegmentFile]] = []
        latest: dict[str, str] = {}
        for segment in sorted({segment_of(found.name) for found in _walk(folder, is_deep)}):
            latest[writer_of(segment)] = segment

        def counts(segment: str) -> bool:
            return segment <= latest.get(writer_of(segment), "")

        entries = list(_walk(folder, is_deep))
        hidden, vanished = set(), set()
        for found in entries:
            if found.folder.name != JOURNAL_FOLDER and not found.name.endswith(JOURNAL_SUFFIX):
                continue
            is_spooled = found.folder.is_local and not folder.is_local
            root = folder if is_spooled else found.folder.parent
            if found.name.endswith(UNFINISHED_SUFFIX):
                raise DatasetNotFoundError(
                    f"{root} is unfinished: the convert or compact that writes it is running or was stopped. "
                    "Wait for it, or run it again."
                )
            if found.name.endswith(UPLOAD_SUFFIX):
                hidden.add((root.path, segment_of(found.name)))
            elif found.name.endswith(JOURNAL_SUFFIX) and counts(segment_of(found.name)):
                try:
                    opened = Segment.open(found.folder / found.name, on_damage)
                except FileNotFoundError:
                    vanished.add((root.path, segment_of(found.name)))
                    continue
                hidden.add((root.path, opened.name))
                self._journalled += [(root / file.target, file) for file in opened.files()]
        if vanished:  # Their files may have come, and their markers gone, after the second pass.
            hidden -= vanished
            entries = list(_walk(folder, is_deep))
        for found in entries:
            self.has_rllib_files |= found.name.lower().endswith(_RLLIB_SUFFIXES)
            segment = segment_of(found.name)
            is_hidden = bool(hidden) and (found.folder.parent.path, segment) in hidden
            if found.name.endswith(".parquet") and counts(segment) and not is_hidden:
                self._files.append(_listed(found.folder / found.name, found.info))

    def add_to(self, listing: Listing, pattern: re.Pattern[str] | None) -> bool:
        """Whether anything was wanted."""
        real: dict[str, Location] = {}

        def key(location: Location) -> Location:
            folder, _, name = location.path.rpartition("/")
            if folder not in real:
                real[folder] = _real(location.parent)
            return real[folder] / name

        files = {key(f.location): f for f in self._files if pattern is None or pattern.match(f.location.path)}
        journalled = {key(at): f for at, f in self._journalled if pattern is None or pattern.match(at.path)}
        listing.files |= files
        listing.journalled |= journalled
        return bool(files or journalled)


@contextlib.contextmanager
def _listing(location: Location) -> Iterator[None]:
    try:
        yield
    except RLRecordError:
        raise
    except Exception as error:  # Each file system's driver has errors of its own.
        remedy = "" if location.is_local else " Check the URL and storage_options."
        cause = error if location.is_local else None
        raise ReadError(f"Cannot list {location}: {location.explain(error)}.{remedy}") from cause


def _expand(location: Location) -> list[Listed | _Wanted]:
    with _listing(location):
        location.fs.invalidate_cache()
        try:
            info = location.fs.info(location.path)
        except (FileNotFoundError, NotADirectoryError):
            info = None
        if info is not None:
            is_file = os.path.isfile(location.path) if location.is_local else info["type"] == "file"
            if is_file and location.name.endswith(JOURNAL_SUFFIX):
                raise ConfigError(
                    f"{location} is a journal, which is read with its dataset. Give the dataset's folder."
                )
            return [_listed(location, info) if is_file else _folder(location)]
        if glob.has_magic(location.path) and not location.journal_folder().exists():
            return _glob(location)
        # Its first files may still be in a journal.
        if _folder(location).folder.journal_folder().exists():
            return [_folder(location)]
        raise DatasetNotFoundError(
            f"{location} does not exist. Check the path, which should be the one that was recorded to."
        )


def _folder(folder: Location) -> _Wanted:
    if is_policy_folder(folder):
        return _Wanted(folder.parent, re.compile(re.escape(folder.path + "/")))
    # `runs/x/*` finds the journal of a policy that has no folder yet.
    return _Wanted(folder.parent if folder.name == JOURNAL_FOLDER else folder)


def _glob(location: Location) -> list[Listed | _Wanted]:
    found = location.fs.glob(location.path, detail=True)
    # Also for the policies and files that a journal is going to become.
    pattern = re.compile(f"{glob_translate(location.path)}|{glob_translate(location.path + '/*')}")
    matches: list[Listed | _Wanted] = []
    if not found:
        roots = [root for root in (location.parent, location.parent.parent) if root.journal_folder().exists()]
        if not roots:
            raise DatasetNotFoundError(f"Nothing matches {location}. Check the pattern.")
        matches.append(_Wanted(roots[0], pattern))
    for path, info in sorted(found.items()):
        match = location.at(path.rstrip("/"))
        below = match.path[len(os.path.commonpath([match.path, location.path])) :].split("/")
        if any(name.startswith(".") for name in below) or JOURNAL_FOLDER in below[:-1]:
            continue
        if os.path.isdir(match.path) if match.is_local else info["type"] == "directory":
            matches.append(_Wanted(match.parent, pattern) if is_policy_folder(match) else _folder(match))
        elif match.parent.name.startswith(POLICY_PREFIX):  # Its segment may be half sealed.
            matches.append(_Wanted(match.parent.parent, pattern))
        elif match.name.lower().endswith((".parquet", *_RLLIB_SUFFIXES)):
            matches.append(_listed(match, info))
    return list(dict.fromkeys(matches))


def _walk(folder: Location, is_deep: bool) -> Iterator[_WalkedFile]:
    if folder.is_local:
        yield from _walk_local(folder, is_deep, set())
    else:
        yield from _files_in(Location.parse(folder.journal_folder()))
        yield from _walk_remote(folder, is_deep)


def _walk_local(folder: Location, is_deep: bool, above: set[str]) -> Iterator[_WalkedFile]:
    real = os.path.realpath(folder.path)
    if real in above:  # A link leads back up.
        return
    # Looked for by name before the folder is read, as it comes and goes.
    yield from _files_in(folder / JOURNAL_FOLDER)
    for entry in _entries(folder):
        if not entry.is_dir():
            yield _WalkedFile(folder, entry.name)
        elif is_deep or (not above and entry.name.startswith(POLICY_PREFIX)):
            yield from _walk_local(folder.at(entry.path), is_deep, above | {real})


def _files_in(folder: Location) -> Iterator[_WalkedFile]:
    return (_WalkedFile(folder, entry.name) for entry in _entries(folder))


def _entries(folder: Location) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder.path) as found:
            return [entry for entry in found if not entry.name.startswith((".", "_"))]
    except (FileNotFoundError, NotADirectoryError):
        return []


def _walk_remote(folder: Location, is_deep: bool) -> Iterator[_WalkedFile]:
    # Object stores list in the order of names, in which the journals come before the policies.
    folder.fs.invalidate_cache()
    for path, info in sorted(folder.fs.find(folder.path, detail=True).items()):
        names = path.removeprefix(folder.path).lstrip("/").split("/")
        is_near = is_deep or names[0].startswith((POLICY_PREFIX, JOURNAL_FOLDER))
        if is_near and not any(name.startswith((".", "_")) and name != JOURNAL_FOLDER for name in names):
            yield _WalkedFile(folder.at(path).parent, names[-1], info)


def _listed(location: Location, info: dict[str, Any] | None) -> Listed:
    if location.is_local or info is None:
        try:
            stat = os.stat(location.path)
        except OSError as error:
            cause = "it is a link to a file that is missing" if os.path.islink(location.path) else None
            raise ReadError(f"Cannot read {location}: {cause or location.explain(error)}.") from error
        return Listed(location, stat.st_size, (stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns))
    stamp = tuple(str(info.get(key)) for key in ("ETag", "etag", "mtime", "LastModified", "created"))
    return Listed(location, info["size"], stamp)


def _real(folder: Location) -> Location:
    return folder.at(os.path.realpath(folder.path)) if folder.is_local else folder


def _segment_key(file: Location) -> tuple[Location, str]:
    return file.parent, segment_of(file.name)


def _nothing_in(location: Location, has_rllib_files: bool) -> DatasetNotFoundError:
    if has_rllib_files:
        return DatasetNotFoundError(
            f"{location} holds JSON or archives, but no rlrecord files. If they are RLlib's recordings, "
            f"convert them first: rlrecord convert {location} DEST"
        )
    return DatasetNotFoundError(
        f"{location} holds no recording. Check the path, or wait until a batch has been written to it."
    )
