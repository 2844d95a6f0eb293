"""The datasets that a job reads from, and keeping its destination out of them."""

import os
from collections.abc import Iterable

from rlrecord.dataset.scan import Scan
from rlrecord.errors import ConfigError
from rlrecord.storage.files.location import JOURNAL_FOLDER, POLICY_PREFIX, Location
from rlrecord.storage.footers import Source


def datasets_of(sources: Iterable[Source]) -> list[str]:
    """The folders of the datasets that these files and journals lie in, without credentials."""
    folders = dict.fromkeys(source.location.parent for source in sources)
    in_datasets = (folder for folder in folders if folder.name.startswith((POLICY_PREFIX, JOURNAL_FOLDER)))
    return list(dict.fromkeys(str(folder.parent) for folder in in_datasets))


def check_apart(scan: Scan, destination: Location) -> None:
    """Raise if the destination is inside what was opened, or inside a dataset that a glob or a file reaches into."""

    def real(path: str) -> str:
        return (path if "://" in path else os.path.realpath(path)).rstrip("/") + "/"

    opened = [path for path in (scan.name, *scan.name.split(", ")) if "://" in path or os.path.isabs(path)]
    for source in [*opened, *datasets_of(source for source, _ in scan.groups)]:
        if real(str(destination)).startswith(real(source)):
            raise ConfigError(
                f"{destination} is inside {source}, which would then hold every step twice. Choose a folder outside it."
            )
