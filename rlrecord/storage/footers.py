"""Opening many files' footers: at once on a remote store, and once only for a run that is reopened."""

from collections.abc import Sequence
from dataclasses import replace

from rlrecord.errors import DamageError, OnDamage
from rlrecord.storage.cache import BoundedCache
from rlrecord.storage.folder_view import Listed
from rlrecord.storage.journal.segment import SegmentFile
from rlrecord.storage.listing import map_at_once
from rlrecord.storage.parquet.reading import ParquetFile

#: What a scan reads from: a Parquet file, or the file that a journal is going to become. Both have a `location`, a
#: `footer`, a `size`, `is_journal`, and the methods `group_bytes`, `read` and `check`, which `ParquetFile` describes.
Source = ParquetFile | SegmentFile
#: Files never change, so one that is listed the same is the same. The limit is in bytes of memory, by `_memory_of`.
cache = BoundedCache[ParquetFile](512 * 2**20)


def open_files(files: Sequence[Listed], on_damage: OnDamage | None) -> list[ParquetFile]:
    """Read each file's footer. With `on_damage`, a file whose footer is damaged is told to it and left out."""

    def try_open(listed: Listed) -> ParquetFile | DamageError:
        try:
            file = ParquetFile.open(listed.location, listed.size)
        except DamageError as error:
            if on_damage is None:
                raise
            return error
        if on_damage is None:
            cache.put(listed, file, _memory_of(file))
        return file

    known = [None] * len(files) if on_damage else cache.get_all(files)
    unknown = [listed for listed, file in zip(files, known, strict=True) if file is None]
    read = iter(map_at_once(try_open, unknown, [listed.location for listed in unknown]))
    opened = [file or next(read) for file in known]
    for error in opened:
        if on_damage and isinstance(error, DamageError):
            on_damage(error)
    # Copies, so that the `metadata` that reading parses goes with the dataset and does not swell the cache.
    return [replace(file) for file in opened if isinstance(file, ParquetFile)]


def _memory_of(file: ParquetFile) -> int:
    """A generous estimate: the footer's bytes, twice as much for its parsed description, and an entry for each part."""
    return 3 * len(file.raw_footer) + 300 * sum(map(len, file.footer.row_groups))
