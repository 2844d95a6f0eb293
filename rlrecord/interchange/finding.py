"""Finding the files to convert."""

import glob
import os
from collections.abc import Iterator
from typing import Any

from rlrecord.errors import DatasetNotFoundError, ReadError
from rlrecord.interchange.files import FileNames, SourceFile, natural_key
from rlrecord.storage.files.globs import expand_glob
from rlrecord.storage.files.location import Location


def find_files(sources: list[Location], destination: Location, names: FileNames) -> list[SourceFile]:
    """Each file once: in the order of the sources, and within one by name and number.

    Folders are searched for the files that `names` accepts. Whatever lies in `destination` is left out.
    """
    by_real_path: dict[str, SourceFile] = {}
    for source in sources:
        with source.driver_errors(ReadError, "list"):
            files = [file for file in _files_at(source, names) if not f"{file.location}/".startswith(f"{destination}/")]
        if not files:
            raise DatasetNotFoundError(
                f"{source} holds no file that ends in {', '.join(names.suffixes)}, outside the destination. "
                "Check the path, or name the files themselves."
            )
        for file in sorted(files, key=lambda file: natural_key(file.location.path)):
            real_path = os.path.realpath(file.location.path) if source.is_local else str(file.location)
            by_real_path.setdefault(real_path, file)
    return list(by_real_path.values())


def _files_at(source: Location, names: FileNames) -> Iterator[SourceFile]:
    fs = source.fs
    fs.invalidate_cache()
    if fs.exists(source.path):
        matches = {source.path: fs.info(source.path)}
    elif glob.has_magic(source.path):
        matches = expand_glob(source)
        matches = {path: info for path, info in matches.items() if not source.at(path).name.startswith(".")}
        if not matches:
            raise DatasetNotFoundError(f"Nothing matches {source}. Check the pattern.")
    else:
        raise DatasetNotFoundError(f"{source} does not exist. Check the path.")
    for path, info in matches.items():
        if info["type"] == "directory" or (info.get("islink") and fs.isdir(path)):
            inside = _walk(path) if source.is_local else fs.find(path, detail=True).items()
            for inner_path, inner_info in inside:
                if names.accepts(inner_path.removeprefix(path)):
                    yield _source_file(source.at(inner_path), inner_info)
        elif path == source.path or not names.passes_over(source.at(path).name):
            yield _source_file(source.at(path), info)


def _walk(folder: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Unlike fsspec's walk, this follows links and does not pass over a folder that it cannot read."""

    def fail(error: OSError) -> None:
        raise ReadError(f"Cannot list {error.filename}: {error.strerror}.") from error

    seen = set()
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        seen.add(os.path.realpath(parent))
        folders[:] = [name for name in folders if os.path.realpath(f"{parent}/{name}") not in seen]
        yield from ((f"{parent}/{name}", {}) for name in names)


def _source_file(location: Location, info: dict[str, Any]) -> SourceFile:
    if location.is_local:
        status = os.stat(location.path)
        return SourceFile(location, status.st_size, str(status.st_mtime_ns))
    stamp = next((info[key] for key in ("ETag", "etag", "mtime", "LastModified", "created") if key in info), "")
    return SourceFile(location, info["size"] or 0, str(stamp))
