"""Finding the files and journals under some paths, as one consistent view of running writers.

A segment is read from its journal if that exists, and otherwise from its files. A listing is not
atomic, so folders are listed twice, each time with the journals first. The first pass fixes which
segments count. One that has no journal in the second pass was sealed before the rest of that pass,
which therefore has all of its files.
"""

import glob
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rlrecord.errors import ConfigError, DamageError, DatasetNotFoundError, ReadError, RLRecordError
from rlrecord.storage.location import (
    JOURNAL_FOLDER,
    JOURNAL_SUFFIX,
    POLICY_PREFIX,
    UPLOAD_SUFFIX,
    Location,
    PathLike,
    segment_of,
)
from rlrecord.storage.segment import Segment, SegmentFile

Paths = PathLike | Sequence[PathLike]
OnDamage = Callable[[DamageError], None]

_RLLIB_SUFFIXES = (".json", ".jsonl", ".zip", ".gz")


class Listed(NamedTuple):
    location: Location
    size: int
    #: Changes when the file does.
    stamp: Any


@dataclass
class Listing:
    files: dict[str, Listed] = field(default_factory=dict)
    journalled: dict[str, SegmentFile] = field(default_factory=dict)
    has_rllib_files: bool = False
    #: The paths, fit to be shown.
    name: str = ""


def list_dataset(paths: Paths, storage_options: Mapping[str, Any] | None, on_damage: OnDamage | None) -> Listing:
    """Everything under each path: a dataset, a policy's folder, a file, a folder of datasets, or a glob."""
    given: list[Any] = list(paths) if isinstance(paths, list | tuple) else [paths]
    if not given:
        raise ConfigError("The list of paths is empty. Give at least one folder, file or glob.")
    listing = Listing()
    for path in given:
        location = Location.parse(path, storage_options)
        own = Listing()
        try:
            for match in _expand(location):
                _list_into(own, match, on_damage)
        except RLRecordError:
            raise
        except Exception as error:  # Each file system's driver has errors of its own.
            cause = error if location.is_local else None
            raise ReadError(f"Cannot list {location}: {location.explain(error)}.") from cause
        if not own.files and not own.journalled:
            raise _nothing_in(location, own)
        listing.name += f", {location}" if listing.name else str(location)
        listing.files |= own.files
        listing.journalled |= own.journalled
    # Two paths may have reached one segment, one before it was sealed and one after.
    sealed = listing.files.keys() & listing.journalled.keys()
    listing.journalled = {key: file for key, file in listing.journalled.items() if key not in sealed}
    return listing


def _expand(location: Location) -> list[Location]:
    location.fs.invalidate_cache()
    if location.fs.exists(location.path) or (not location.is_local and location.journal_folder().exists()):
        return [location]
    if not glob.has_magic(location.path):
        raise DatasetNotFoundError(
            f"{location} does not exist. Check the path, which should be the one that was recorded to."
        )
    matches = [location.at(path.rstrip("/")) for path in sorted(location.fs.glob(location.path))]
    if not matches:
        raise DatasetNotFoundError(f"Nothing matches {location}. Check the pattern.")
    matches = [match for match in matches if not match.name.startswith(".") and match.parent.name != JOURNAL_FOLDER]
    # `runs/x/*` finds the journal of a policy that has no folder yet.
    return [match.parent if match.name == JOURNAL_FOLDER else match for match in matches]


def _list_into(listing: Listing, location: Location, on_damage: OnDamage | None) -> None:
    if location.fs.isfile(location.path):
        if location.name.lower().endswith(_RLLIB_SUFFIXES):
            listing.has_rllib_files = True
        else:
            listed = _listed(location, location.fs.info(location.path))
            listing.files[str(location)] = listed
        return
    counted = {segment_of(listed.location.name) for listed in _walk(location)}
    entries = list(_walk(location))
    folder = location.name if location.name.startswith(POLICY_PREFIX) else None
    hidden, has_vanished = set(), False
    for journal in (listed.location for listed in entries):
        if journal.name.endswith(UPLOAD_SUFFIX):
            hidden.add(segment_of(journal.name))
        elif journal.name.endswith(JOURNAL_SUFFIX):
            try:
                segment = Segment.open(journal, on_damage)
            except FileNotFoundError:
                counted.add(segment_of(journal.name))
                has_vanished = True
                continue
            hidden.add(segment.name)
            is_spooled = journal.is_local and not location.is_local
            root = (location.parent if folder else location) if is_spooled else journal.parent.parent
            for file in segment.files():
                if folder in (None, file.target.partition("/")[0]):
                    listing.journalled[str(root / file.target)] = file
    for listed in _walk(location) if has_vanished else entries:
        name = listed.location.name
        listing.has_rllib_files |= name.lower().endswith(_RLLIB_SUFFIXES)
        if name.endswith(".parquet") and segment_of(name) in counted and segment_of(name) not in hidden:
            listing.files[str(listed.location)] = listed


def _walk(folder: Location) -> Iterator[Listed]:
    root = folder.parent if folder.name.startswith(POLICY_PREFIX) else folder
    if not folder.is_local:
        yield from _walk_local(Location.parse(root.journal_folder()))
    walk = _walk_local if folder.is_local else _walk_remote
    if root is not folder:
        yield from walk(root / JOURNAL_FOLDER)
    yield from walk(folder)


def _walk_local(folder: Location) -> Iterator[Listed]:
    # Looked for by name before the folder is read, as it comes and goes.
    if folder.name != JOURNAL_FOLDER and not folder.name.startswith(POLICY_PREFIX):
        yield from _walk_local(folder / JOURNAL_FOLDER)
    try:
        with os.scandir(folder.path) as found:
            entries = [entry for entry in found if not entry.name.startswith((".", "_"))]
    except (FileNotFoundError, NotADirectoryError):
        return
    for entry in entries:
        if entry.is_dir():
            yield from _walk_local(folder.at(entry.path))
        elif entry.name.endswith(".parquet"):
            stat = entry.stat()
            yield Listed(folder.at(entry.path), stat.st_size, (stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns))
        else:
            yield Listed(folder.at(entry.path), 0, None)


def _walk_remote(folder: Location) -> Iterator[Listed]:
    # Object stores list in the order of names, in which the journals come before the policies.
    folder.fs.invalidate_cache()
    for path, info in sorted(folder.fs.find(folder.path, detail=True).items()):
        names = path.removeprefix(folder.path).split("/")
        if not any(name.startswith((".", "_")) and name != JOURNAL_FOLDER for name in names):
            yield _listed(folder.at(path), info)


def _listed(location: Location, info: dict[str, Any]) -> Listed:
    stamp = tuple(str(info.get(key)) for key in ("ETag", "etag", "mtime", "LastModified", "created"))
    return Listed(location, info["size"], stamp)


def _nothing_in(location: Location, listing: Listing) -> DatasetNotFoundError:
    if listing.has_rllib_files:
        return DatasetNotFoundError(
            f"{location} holds JSON or archives, but no rlrecord files. If they are RLlib's recordings, "
            f"convert them first: rlrecord convert {location} DEST"
        )
    return DatasetNotFoundError(
        f"{location} holds no recording. Check the path, or wait until a batch has been written to it."
    )
