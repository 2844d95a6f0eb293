"""Finding the datasets below a URL that have journals in this machine's spool, and perhaps no file yet."""

import contextlib
import re
from pathlib import Path

from rlrecord.storage.files import store
from rlrecord.storage.files.globs import glob_pattern, split_glob
from rlrecord.storage.files.location import Location, Suffix
from rlrecord.storage.journal.content import JournalContent
from rlrecord.storage.journal.records import JournalRecord, ReadBytes, read_records


def spooled_below(folder: Location) -> list[Location]:
    """Those at any depth. As in a listing, names that begin with a dot or an underscore are passed over."""
    if folder.is_local:
        return []
    spools, found = folder.journal_folder().parent, []
    for name in store.names_in(Location.parse(spools)):
        # A spool's name is a digest, so its journals have to tell their dataset. Its server shows in the digest.
        url = _dataset_of(spools / name)
        for prefix in {f"{folder}/", f"{folder.short_url}/"}:
            below = url.removeprefix(prefix)
            is_visible = url.startswith(prefix) and not re.search("(^|/)[._]", below)
            if is_visible and spools / name in (folder / below).journal_folders():
                found.append(folder / below)
    return list(dict.fromkeys(found))


def spooled_matches(pattern: Location) -> list[str]:
    """The paths that a glob matches among those datasets and the folders above them."""
    if pattern.is_local:
        return []
    matches = re.compile(f"{glob_pattern(pattern)}(?=/|$)")
    return [match[0] for root in spooled_below(split_glob(pattern)[0]) if (match := matches.match(root.path))]


def _dataset_of(spool: Path) -> str:
    """The URL that a spool's journals name, or "" if none can be read, as when they have just been sealed."""

    def first_record(read: ReadBytes) -> object:
        return next(read_records(read, journal.stat().st_size, str(journal)), None)

    for journal in spool.glob(f"*{Suffix.JOURNAL}"):
        # A spool that is shared among users has journals of others.
        with contextlib.suppress(FileNotFoundError, PermissionError):
            if isinstance(record := JournalContent(str(journal), 0).read_with(first_record), JournalRecord):
                return str(record.head.get("dataset", ""))
    return ""
