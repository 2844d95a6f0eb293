"""Whole files on any file system. Each change is atomic, lasts once made, and can be made twice."""

import contextlib
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from rlrecord.errors import WriteError
from rlrecord.storage.files import disk
from rlrecord.storage.files.location import Location

_T = TypeVar("_T")

#: The pauses between the tries of a request to a remote store, on top of its driver's own retries.
RETRY_PAUSES_S = (0.25, 1.0, 4.0)
_PERMANENT_ERRORS = (PermissionError, FileNotFoundError, NotADirectoryError, TypeError, ValueError, RuntimeError)
#: A copy on Azure that makes no progress for this long is given up.
COPY_PATIENCE_S = 600.0
_COPY_POLL_S = 0.2
_OBJECT_STORES = {"s3", "gs", "gcs", "abfs", "az", "memory"}


def writing(location: Location) -> contextlib.AbstractContextManager[None]:
    """Turn a driver's errors into a `WriteError` without credentials."""
    if location.is_local:
        return location.driver_errors(WriteError, "write to", "Choose a folder that can be written to.")
    remedy = "Check that the bucket exists, and that storage_options allow writing and deleting there."
    return location.driver_errors(WriteError, "write to", remedy)


def probe(folder: Location) -> None:
    """Raise now if files cannot be written to a folder."""
    if folder.is_local:
        disk.probe_folder(Path(folder.path))
    else:
        file = folder / f".{os.urandom(6).hex()}.probe"
        put(file, [b""])
        _remove_file(file)


def put(target: Location, buffers: Sequence[Any]) -> None:
    """Make a file of these bytes appear whole or not at all."""
    if target.is_local:
        disk.publish(Path(target.path), buffers)
    elif "abfs" in target.fs.protocol and re.search(r"[\[\]]", target.path):
        # adlfs's `pipe_file` takes a container's top folder for a host, and fails on one with brackets.
        with tempfile.NamedTemporaryFile(buffering=0) as file:
            disk.write_all(file.fileno(), buffers)
            upload(Path(file.name), target)
    else:
        _send(target, lambda path: target.fs.pipe_file(path, b"".join(buffers)))


def upload(file: Path, target: Location) -> None:
    """Make a copy of a local file, which need not fit in memory, appear whole at a URL or not at all."""
    _send(target, lambda path: target.fs.put_file(str(file), path))


def _send(target: Location, write_to: Callable[[str], object]) -> None:
    if _is_object_store(target):
        _retried(write_to, target.path)
    else:
        temporary = target.parent / disk.temporary_name(Path(target.name)).name
        _retried(target.fs.makedirs, target.parent.path, exist_ok=True)
        _retried(write_to, temporary.path)
        move(temporary, target)


def get(file: Location) -> bytes:
    return bytes(_retried(file.fs.cat_file, file.path))


def move(source: Location, target: Location) -> None:
    """Move a file within one file system. On an object store it is briefly in both places."""
    if source.is_local:
        disk.make_folder(Path(target.parent.path))
        os.replace(source.path, target.path)
        disk.sync(target.parent.path)
    elif _is_object_store(source):
        _retried(_copy, source, target)
        _remove_file(source)
    else:
        _retried(target.fs.makedirs, target.parent.path, exist_ok=True)
        source.fs.mv(source.path, target.path)


def remove(file: Location, *, and_empty_folder: bool = True) -> None:
    _remove_file(file)
    if file.is_local:
        with contextlib.suppress(FileNotFoundError):
            disk.sync(file.parent.path)
    if and_empty_folder and not _is_object_store(file):
        with contextlib.suppress(OSError):
            file.fs.rmdir(file.parent.path)


def remove_tree(folder: Location) -> None:
    with contextlib.suppress(FileNotFoundError):
        if folder.is_local:
            shutil.rmtree(folder.path)
        elif _is_object_store(folder):
            for name in find(folder):
                _remove_file(folder / name)
        else:
            folder.fs.rm(folder.path, recursive=True)


def exists(location: Location) -> bool:
    """Whether a file or folder is there. Unlike fsspec's `exists`, this raises when the store refuses to say."""
    return _type_of(location) is not None


def is_file(location: Location) -> bool:
    """Whether a file is there. Unlike fsspec's `isfile`, this raises when the store refuses to say."""
    return os.path.isfile(location.path) if location.is_local else _type_of(location) == "file"


def _type_of(location: Location) -> str | None:
    location.fs.invalidate_cache()
    try:
        return str(_retried(location.fs.info, location.path)["type"])
    except (FileNotFoundError, NotADirectoryError):
        return None


def names_in(folder: Location) -> list[str]:
    """The names of a folder's files and folders, in order; none if it is not a folder."""
    folder.fs.invalidate_cache()
    try:
        if folder.is_local:
            return sorted(os.listdir(folder.path))
        paths = [path.rstrip("/") for path in _retried(folder.fs.ls, folder.path, detail=False)]
    except (FileNotFoundError, NotADirectoryError):
        return []
    return sorted(path.rpartition("/")[2] for path in paths if path != folder.path)


def find(folder: Location) -> list[str]:
    """The path from a folder to each file under it."""
    folder.fs.invalidate_cache()
    paths = _retried(folder.fs.find, folder.path)
    # Mounts and the clouds' consoles stand for a folder by an empty object whose name ends in a slash.
    return [path.removeprefix(f"{folder.path}/") for path in paths if not path.endswith("/")]


def sizes(folder: Location) -> dict[str, int]:
    """The size of each file under a folder, by its path from there."""
    folder.fs.invalidate_cache()
    files = _retried(folder.fs.find, folder.path, detail=True)
    return {path.removeprefix(f"{folder.path}/"): info["size"] for path, info in files.items()}


def _copy(source: Location, target: Location) -> None:
    """Copy an object on the server, and return only once the copy is known to be whole."""
    # s3fs and gcsfs wait for a copy. adlfs only starts it, and Azure refuses another while one is pending.
    is_azure = "abfs" in source.fs.protocol
    if is_azure:
        _await_azure_copy(target)
    source.fs.cp_file(source.path, target.path)
    if is_azure and (status := _await_azure_copy(target)) != "success":
        raise OSError(f"the copy to {target.name} ended as {status!r}")
    source.fs.invalidate_cache()
    expected, found = source.fs.size(source.path), target.fs.size(target.path)
    if found != expected:
        raise OSError(f"the copy to {target.name} has {found} bytes, but its source has {expected}")


def _await_azure_copy(target: Location) -> str | None:
    """How the latest copy to a blob ended, if there was one. adlfs's own `info` leaves that out."""
    from fsspec.asyn import sync

    if not exists(target):
        return None
    container, _, name = target.path.partition("/")
    blob = target.fs.service_client.get_blob_client(container, name)
    progress, since = None, time.monotonic()
    while (copy := sync(target.fs.loop, blob.get_blob_properties).copy).status == "pending":
        if copy.progress != progress:
            progress, since = copy.progress, time.monotonic()
        elif time.monotonic() - since > COPY_PATIENCE_S:
            raise RuntimeError(f"the copy to {target.name} has stood at {progress} bytes for {COPY_PATIENCE_S:g} s")
        time.sleep(_COPY_POLL_S)
    return None if copy.status is None else str(copy.status)


def _remove_file(file: Location) -> None:
    with contextlib.suppress(FileNotFoundError):
        if file.is_local:
            os.unlink(file.path)
        else:
            _retried(file.fs.rm_file, file.path)


def _is_object_store(location: Location) -> bool:
    """Whether a file appears whole by being put, and folders are only prefixes."""
    protocols = location.fs.protocol
    return not _OBJECT_STORES.isdisjoint([protocols] if isinstance(protocols, str) else protocols)


def _retried(request: Callable[..., _T], *args: Any, **kwargs: Any) -> _T:
    """The result of a request to a driver, which is made again after each error that may pass."""
    for pause in RETRY_PAUSES_S:
        try:
            return request(*args, **kwargs)
        except _PERMANENT_ERRORS:
            raise
        except Exception as error:  # The last try raises it.
            # adlfs passes on a refusal as Azure's own error, and gcsfs as a plain `OSError`.
            if getattr(error, "status_code", None) in (401, 403, 404) or str(error).startswith("Forbidden:"):
                raise
            time.sleep(pause)
    return request(*args, **kwargs)
