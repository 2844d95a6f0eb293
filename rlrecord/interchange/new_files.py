"""Files and folders that appear whole or not at all, locally or at a URL. They are written at a local path first."""

import contextlib
import itertools
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from rlrecord.errors import ConfigError, ReadError, RLRecordError, WriteError
from rlrecord.storage.destination import check_renames
from rlrecord.storage.files import store
from rlrecord.storage.files.location import Location


def refuse_to_replace(target: Location, *, overwrite: bool) -> None:
    with target.driver_errors(ReadError, "look for"):
        if not overwrite and store.is_file(target):
            raise ConfigError(f"{target} exists. Choose another name, or add --overwrite.")


@contextlib.contextmanager
def new_file(target: Location, *, overwrite: bool) -> Iterator[Path]:
    """Yields a local path to write what becomes `target` if the block succeeds."""
    with target.driver_errors(ReadError, "look for"):
        if target.fs.isdir(target.path):
            raise ConfigError(f"{target} is a folder; expected the name of a file.")
    refuse_to_replace(target, overwrite=overwrite)
    with (_new_local_file if target.is_local else _uploaded_file)(target) as path:
        yield path


@contextlib.contextmanager
def _new_local_file(target: Location) -> Iterator[Path]:
    """A device or a pipe is written to directly. This needs no locks or syncs, so it also works on Windows."""
    path = Path(target.path)
    if path.exists() and not path.is_file():
        yield path
        return
    path = path.resolve()
    with reporting_write_errors(target):
        path.parent.stat()  # The check would make a missing folder, which is more likely a slip.
        check_renames(target.at(str(path.parent)), target)
    temporary = path.with_name(_hidden_name())
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


@contextlib.contextmanager
def _uploaded_file(target: Location) -> Iterator[Path]:
    with store.writing(target):
        store.probe(target.parent)
    with tempfile.NamedTemporaryFile() as file:
        yield Path(file.name)
        with store.writing(target):
            store.upload(Path(file.name), target)


def new_folder(target: Location, names: Sequence[str]) -> contextlib.AbstractContextManager[Path]:
    """Yields a local folder in which to write the files with these paths. If the block succeeds, they are `target`'s.

    The caller has checked that `target` holds no others. At a URL the last file marks the folder as whole: it is there
    only while all the rest are.
    """
    return (_new_local_folder if target.is_local else _uploaded_folder)(target, names)


@contextlib.contextmanager
def _new_local_folder(target: Location, names: Sequence[str]) -> Iterator[Path]:
    path = Path(target.path).resolve()
    missing_parents = list(itertools.takewhile(lambda parent: not parent.exists(), path.parents))
    temporary, replaced = path.with_name(_hidden_name()), path.with_name(_hidden_name())
    is_replacing = path.exists()  # A folder that appears later is not replaced, since nobody has checked it.
    try:
        with reporting_write_errors(target):
            check_renames(target.at(str(path.parent)), target)
            _make_parents(temporary, names)
            yield temporary
            try:
                if is_replacing:
                    path.rename(replaced)
                temporary.rename(path)
            except BaseException:
                if replaced.exists() and not path.exists():
                    replaced.rename(path)
                raise
            if is_replacing:
                for name in names:
                    (replaced / name).unlink(missing_ok=True)
                for folder, _, _ in os.walk(replaced, topdown=False):
                    os.rmdir(folder)
    except BaseException:
        shutil.rmtree(temporary, ignore_errors=True)
        for parent in missing_parents:
            with contextlib.suppress(OSError):
                parent.rmdir()
        raise


@contextlib.contextmanager
def _uploaded_folder(target: Location, names: Sequence[str]) -> Iterator[Path]:
    with store.writing(target):
        store.probe(target.parent)
    # Hidden files beside the folder, so that what it holds stays whole for as long as the uploads take.
    staged = {name: target.parent / _hidden_name() for name in names}
    with tempfile.TemporaryDirectory() as folder:
        _make_parents(Path(folder), names)
        yield Path(folder)
        try:
            with store.writing(target):
                for name, place in staged.items():
                    store.upload(Path(folder, name), place)
                store.remove(target / names[-1], and_empty_folder=False)
                for name, place in staged.items():
                    store.move(place, target / name)
        except BaseException:
            for place in staged.values():
                with contextlib.suppress(Exception):
                    store.remove(place, and_empty_folder=False)
            raise


@contextlib.contextmanager
def reporting_write_errors(target: Location) -> Iterator[None]:
    """Raise the errors of local files, on the way to `target`, as `WriteError`."""
    try:
        yield
    except RLRecordError:
        raise
    except OSError as error:
        remedy = "Choose a folder" if target.is_local else "It is made in TMPDIR first, so set that to a folder"
        raise WriteError(f"Cannot write {target}: {target.explain(error)}. {remedy} that can be written to.") from error


def _make_parents(folder: Path, names: Sequence[str]) -> None:
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)


def _hidden_name() -> str:
    return f".{os.urandom(6).hex()}.tmp"
