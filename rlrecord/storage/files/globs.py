"""Expanding a glob, whose folders may have brackets and other wildcards in their names."""

import glob
import re
from typing import Any

from fsspec.utils import glob_translate

from rlrecord.storage.files import store
from rlrecord.storage.files.location import Location


def split_glob(location: Location) -> tuple[Location, str]:
    """The folder in which a glob begins, and the rest. A folder that exists as it is spelled is not a pattern."""
    folder = location.parent
    while glob.has_magic(folder.path) and not (store.exists(folder) or folder.journal_folders()):
        folder = folder.parent
    return folder, location.path.removeprefix(folder.path).lstrip("/")


def glob_pattern(location: Location) -> str:
    """A regular expression for the paths that a glob matches, without an anchor at its end."""
    folder, rest = split_glob(location)
    return re.escape(folder.path.rstrip("/") + "/") + re.sub(r"\\[Zz]$", "", glob_translate(rest))


def expand_glob(location: Location) -> dict[str, dict[str, Any]]:
    """What fsspec says of each file and folder that a glob matches, by its path."""
    folder, rest = split_glob(location)
    depth = None if "**" in rest else rest.count("/") + 1
    try:
        if not glob.has_magic(folder.path):
            return dict(location.fs.glob(location.path, detail=True))
        below = location.fs.find(folder.path, maxdepth=depth, withdirs=True, detail=True)
    except FileNotFoundError:  # Older versions of s3fs say so of an empty bucket.
        return {}
    pattern = re.compile(glob_pattern(location))
    return {path: info for path, info in below.items() if pattern.fullmatch(path.rstrip("/"))}
