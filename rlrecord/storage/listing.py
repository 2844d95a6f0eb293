"""Finding the files and journals that some paths and globs stand for, each once.

`folder_view` makes what is found under each folder consistent while writers are running.
"""

import contextlib
import functools
import glob
import os
import re
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from rlrecord.errors import ConfigError, DatasetNotFoundError, OnDamage, ReadError
from rlrecord.storage.files.globs import expand_glob, glob_pattern
from rlrecord.storage.files.location import JOURNAL_FOLDER, POLICY_PREFIX, Location, PathLike, Suffix, segment_of
from rlrecord.storage.folder_view import (
    RLLIB_SUFFIXES,
    Doubt,
    FolderView,
    Listed,
    Opened,
    listed_file,
    view_folder,
    visible_entries,
)
from rlrecord.storage.journal.spooled import spooled_below, spooled_matches

Paths = PathLike | Sequence[PathLike]

_T = TypeVar("_T")
_R = TypeVar("_R")

_REMOTE_THREADS = 32


@dataclass
class Listing:
    """Each file once, under a key that is the same by whichever path or link it was reached."""

    files: dict[Location, Listed] = field(default_factory=dict)
    #: The sources of the segments that have a journal.
    journalled: dict[Location, Opened] = field(default_factory=dict)
    #: The paths, fit to be shown.
    name: str = ""
    doubts: list[Doubt] = field(default_factory=list)
    #: The keys of the files that came with all others of their dataset, and not by a glob, a policy's folder or a name.
    in_whole_datasets: set[Location] = field(default_factory=set)


class _FolderToList(NamedTuple):
    """A folder to list. With a pattern, only its policies' folders are, and only matching paths are kept."""

    folder: Location
    pattern: re.Pattern[str] | None = None


def list_dataset(paths: Paths, storage_options: Mapping[str, Any] | None, on_damage: OnDamage | None) -> Listing:
    """Everything under each path: a dataset, a policy's folder, a file, a folder of datasets, or a glob."""
    locations = parse_paths(paths, storage_options)
    # The policies of a dataset are listed together, so that a batch is in all of them or none.
    views: dict[tuple[Location, bool], FolderView] = {}
    found: list[tuple[Location, Listed | Opened]] = []
    for location, matches in zip(locations, map_at_once(_expand, locations, locations), strict=True):
        count_before, has_rllib_files = len(found), False
        for match in matches:
            if isinstance(match, _FolderToList):
                key, pattern = (match.folder, match.pattern is None), match.pattern
                with _list_errors(location):
                    view = views[key] = views.get(key) or view_folder(*key, on_damage)
                found += [(place, file) for place, file in view.files if not pattern or pattern.match(place.path)]
                has_rllib_files |= view.has_rllib_files
            elif match.location.name.lower().endswith(RLLIB_SUFFIXES):
                has_rllib_files = True
            else:
                found.append((match.location, match))
        if len(found) == count_before:
            raise _nothing_in(location, has_rllib_files)
    real_folder = functools.cache(_resolve_links)
    key_of = functools.cache(lambda place: real_folder(place.parent) / place.name)
    found = [(key_of(place), file) for place, file in found]
    files = {place: file for place, file in found if isinstance(file, Listed)}
    journalled = {place: file for place, file in found if not isinstance(file, Listed)}
    # Two paths may have reached one segment, one before it was sealed and one after.
    if unsealed := {(place.parent, segment_of(place.name)) for place in journalled}:
        files = {place: file for place, file in files.items() if (place.parent, segment_of(place.name)) not in unsealed}
    doubts = list(dict.fromkeys(doubt for view in views.values() for doubt in view.doubts))
    whole = {key_of(place) for (_, is_deep), view in views.items() if is_deep for place, _ in view.files}
    return Listing(files, journalled, ", ".join(map(str, locations)), doubts, whole)


def parse_paths(paths: Paths, storage_options: Mapping[str, Any] | None) -> list[Location]:
    path_list: list[Any] = list(paths) if isinstance(paths, list | tuple) else [paths]
    if not path_list:
        raise ConfigError("The list of paths is empty. Give at least one folder, file or glob.")
    return [Location.parse(path, storage_options) for path in path_list]


def map_at_once(function: Callable[[_T], _R], items: Sequence[_T], locations: Sequence[Location]) -> list[_R]:
    """`function` of each item, on many threads if any location is remote, where a request is mostly waiting."""
    if len(items) < 2 or all(location.is_local for location in locations):
        return list(map(function, items))
    with ThreadPoolExecutor(_REMOTE_THREADS) as pool:
        return list(pool.map(function, items))


def is_policy_folder(folder: Location) -> bool:
    """Whether a folder holds one policy's files.

    Sweeps give their runs names like `policy=ppo` too, but those hold folders, or have journals in a spool.
    """
    if not folder.name.startswith(POLICY_PREFIX):
        return False
    with _list_errors(folder), contextlib.suppress(FileNotFoundError, NotADirectoryError):
        if folder.journal_folders():
            return False
        if folder.is_local:
            return not any(entry.is_dir() for entry in visible_entries(folder))
        subfolders = (info["name"] for info in folder.fs.ls(folder.path, detail=True) if info["type"] == "directory")
        return all(os.path.basename(name.rstrip("/")).startswith((".", "_")) for name in subfolders)
    return True


def _list_errors(location: Location) -> contextlib.AbstractContextManager[None]:
    return location.driver_errors(ReadError, "list", "" if location.is_local else "Check the URL and storage_options.")


def _expand(location: Location) -> list[Listed | _FolderToList]:
    """The single files, and the folders to list, that one path or glob stands for."""
    with _list_errors(location):
        location.fs.invalidate_cache()
        try:
            info = location.fs.info(location.path)
        except (FileNotFoundError, NotADirectoryError):
            info = None
        if info is not None:
            is_file = os.path.isfile(location.path) if location.is_local else info["type"] == "file"
            if is_file and location.name.endswith(Suffix.JOURNAL):
                remedy = "Give the dataset's folder."
                raise ConfigError(f"{location} is a journal, which is read with its dataset. {remedy}")
            return [listed_file(location, info) if is_file else _folder_to_list(location)]
        if glob.has_magic(location.path) and not location.journal_folders():
            return _glob(location)
        # Its first files may still be in a journal.
        if _folder_to_list(location).folder.journal_folders() or spooled_below(location):
            return [_folder_to_list(location)]
        remedy = "Check the path, which should be the one that was recorded to."
        raise DatasetNotFoundError(f"{location} does not exist. {remedy}")


def _folder_to_list(folder: Location) -> _FolderToList:
    """A policy's folder is listed with its dataset, whose journals may hold its latest batches."""
    if is_policy_folder(folder):
        return _FolderToList(folder.parent, re.compile(re.escape(folder.path + "/")))
    # `runs/x/*` finds the journal of a policy that has no folder yet.
    return _FolderToList(folder.parent if folder.name == JOURNAL_FOLDER else folder)


def _glob(location: Location) -> list[Listed | _FolderToList]:
    info_by_path = expand_glob(location) | {path: {"type": "directory"} for path in spooled_matches(location)}
    # The pattern also selects among the policies and files that a journal is going to become.
    pattern = re.compile(rf"{glob_pattern(location)}(/[^/]+)?\Z")
    matches: list[Listed | _FolderToList] = []
    if not info_by_path:
        roots = [root for root in (location.parent, location.parent.parent) if root.journal_folders()]
        if not roots:
            raise DatasetNotFoundError(f"Nothing matches {location}. Check the pattern.")
        matches.append(_FolderToList(roots[0], pattern))
    for path, info in sorted(info_by_path.items()):
        match = location.at(path.rstrip("/"))
        matched_names = match.path[len(os.path.commonpath([match.path, location.path])) :].split("/")
        if any(name.startswith(".") for name in matched_names) or JOURNAL_FOLDER in matched_names[:-1]:
            continue
        if os.path.isdir(match.path) if match.is_local else info["type"] == "directory":
            matches.append(_FolderToList(match.parent, pattern) if is_policy_folder(match) else _folder_to_list(match))
        elif match.parent.name.startswith(POLICY_PREFIX):  # Its segment may be half sealed.
            matches.append(_FolderToList(match.parent.parent, pattern))
        elif match.name.lower().endswith((".parquet", *RLLIB_SUFFIXES)):
            matches.append(listed_file(match, info))
    return list(dict.fromkeys(matches))


def _resolve_links(folder: Location) -> Location:
    return folder.at(os.path.realpath(folder.path)) if folder.is_local else folder


def _nothing_in(location: Location, has_rllib_files: bool) -> DatasetNotFoundError:
    if has_rllib_files:
        return DatasetNotFoundError(
            f"{location} holds JSON or archives, but no rlrecord files. If they are RLlib's recordings, "
            f"convert them first: rlrecord convert {location} DEST"
        )
    remedy = "Check the path, or wait until a batch has been written to it."
    return DatasetNotFoundError(f"{location} holds no recording. {remedy}")
