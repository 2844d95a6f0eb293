"""Recovering every dataset under some paths."""

import glob
from collections.abc import Callable, Mapping
from typing import Any

from rlrecord.building.tasks import ProgressCounter
from rlrecord.errors import ConfigError, DatasetNotFoundError
from rlrecord.jobs.options import check_options
from rlrecord.storage.files import store
from rlrecord.storage.files.globs import expand_glob
from rlrecord.storage.files.location import JOURNAL_FOLDER, POLICY_PREFIX, Location
from rlrecord.storage.journal.recovery import Recovery, recover_dataset
from rlrecord.storage.journal.spooled import spooled_below, spooled_matches
from rlrecord.storage.listing import Paths, is_policy_folder, parse_paths


def recover(
    path: Paths,
    *,
    storage_options: Mapping[str, Any] | None = None,
    force: bool = False,
    progress: Callable[[int, int], None] | None = None,
) -> list[Recovery]:
    """Seal the journals of dead writers, and leave live ones alone. It is safe to interrupt and to repeat.

    Args:
        path: A folder, a glob or an fsspec URL, or a list of those. Every dataset under it is recovered.
        storage_options: Options for the file system of a URL.
        force: Take for dead the writers that cannot be checked, such as those of other hosts.
        progress: Called after each folder with the folders that are done, and the total.

    Returns:
        A list with a `Recovery` for each journal or leftover file, which is empty if there were none. A journal that
        cannot be sealed raises no error, so look at each `status`.

    Raises:
        DatasetNotFoundError: A path does not exist.
        ConfigError: An argument is wrong, or a path is a file.

    Example:
        >>> import subprocess, sys
        >>> crash = "import os, rlrecord; w = rlrecord.Writer('runs/crash'); w.write({'t': [0, 1]}); os._exit(1)"
        >>> _ = subprocess.run([sys.executable, "-c", crash])
        >>> [(recovery.status, recovery.rows) for recovery in rlrecord.recover("runs")]
        [('sealed', 2)]
    """
    check_options(progress, force=force)
    roots = dict.fromkeys(root for location in parse_paths(path, storage_options) for root in _datasets(location))
    counter = ProgressCounter(progress, len(roots))
    recoveries: list[Recovery] = []
    for root in roots:
        recoveries += recover_dataset(root, force=force)
        counter.advance()
    return recoveries


def _datasets(location: Location) -> list[Location]:
    """The datasets that a path or a glob names, lies in, or has below it."""
    with store.writing(location):
        if store.exists(location) or location.journal_folders() or spooled_below(location):
            if location.fs.isfile(location.path):
                raise ConfigError(f"{location} is a file. Give the folder that was recorded to.")
            folders = [location]
        else:
            matches = list(expand_glob(location)) if glob.has_magic(location.path) else []
            paths = [*filter(location.fs.isdir, matches), *spooled_matches(location)]
            folders = [location.at(path.rstrip("/")) for path in paths]
        if not folders:
            raise DatasetNotFoundError(
                f"{location} does not exist. Check the path, which should be the one that was recorded to."
            )
        tops = [path.parent if path.name == JOURNAL_FOLDER or is_policy_folder(path) else path for path in folders]
        return [root for top in tops for root in _datasets_under(top)]


def _datasets_under(folder: Location) -> list[Location]:
    """The folder itself, whose journals may all be in a spool, and the datasets below it that are not hidden."""
    below = {root.path.removeprefix(f"{folder.path}/") for root in spooled_below(folder)}
    for path in store.find(folder):
        *above, parent, _ = ["", *path.split("/")]
        is_in_dataset = parent == JOURNAL_FOLDER or parent.startswith(POLICY_PREFIX)
        if is_in_dataset and not any(name.startswith((".", "_")) for name in above):
            below.add("/".join(above[1:]))
    return [folder, *(folder / path for path in sorted(below) if path)]
