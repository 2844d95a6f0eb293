"""Recovering every dataset under some paths."""

import glob
from collections.abc import Iterator, Mapping
from typing import Any

from rlrecord.errors import ConfigError, DatasetNotFoundError
from rlrecord.storage.files import store
from rlrecord.storage.files.location import JOURNAL_FOLDER, POLICY_PREFIX, Location
from rlrecord.storage.journal.recovery import Recovered, recover_dataset
from rlrecord.storage.listing import Paths, is_policy_folder, parse_paths


def recover(
    paths: Paths, *, storage_options: Mapping[str, Any] | None = None, force: bool = False
) -> Iterator[Recovered]:
    roots = [root for location in parse_paths(paths, storage_options) for root in _datasets(location)]
    for root in dict.fromkeys(roots):
        yield from recover_dataset(root, force=force)


def _datasets(location: Location) -> list[Location]:
    with store.writing(location):
        if store.exists(location) or location.journal_folder().exists():
            if location.fs.isfile(location.path):
                raise ConfigError(f"{location} is a file. Give the folder that was recorded to.")
            folders = [location]
        else:
            matches = location.fs.glob(location.path) if glob.has_magic(location.path) else []
            folders = [location.at(path.rstrip("/")) for path in matches if location.fs.isdir(path)]
        if not folders:
            raise DatasetNotFoundError(
                f"{location} does not exist. Check the path, which should be the one that was recorded to."
            )
        tops = [f.parent if f.name == JOURNAL_FOLDER or is_policy_folder(f) else f for f in folders]
        return [root for top in tops for root in _under(top)]


def _under(folder: Location) -> Iterator[Location]:
    """The folder itself, whose journals may all be in a spool, and the datasets below it."""
    yield folder
    below = set()
    for path in store.find(folder):
        *above, inner, _ = ["", *path.split("/")]
        if _is_inner(inner) and not any(name.startswith((".", "_")) for name in above):
            below.add("/".join(above[1:]))
    yield from (folder / path for path in sorted(below) if path)


def _is_inner(name: str) -> bool:
    return name == JOURNAL_FOLDER or name.startswith(POLICY_PREFIX)
