"""A file that a command makes, which appears whole or not at all."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from rlrecord.errors import ConfigError, WriteError


def refuse_to_replace(path: Path, *, overwrite: bool) -> None:
    if path.is_file() and not overwrite:
        raise ConfigError(f"{path} exists. Choose another name, or add --overwrite.")


@contextlib.contextmanager
def new_file(path: Path, *, overwrite: bool) -> Iterator[Path]:
    """Yields where to write what becomes `path` if the block succeeds. A device or a pipe is written to directly."""
    if path.is_dir():
        raise ConfigError(f"{path} is a folder; expected the name of a file.")
    if path.exists() and not path.is_file():
        yield path
        return
    refuse_to_replace(path, overwrite=overwrite)
    target = path.resolve()
    temporary = target.with_name(f".{os.urandom(6).hex()}.tmp")
    try:
        temporary.touch()
    except OSError as error:
        raise WriteError(f"Cannot write {path}: {error.strerror}. Choose a folder that can be written to.") from error
    try:
        yield temporary
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)
