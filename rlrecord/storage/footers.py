"""Opening many files' footers: at once on a remote store, and once only for a run that is reopened."""

from collections.abc import Sequence

from rlrecord.errors import DamageError, OnDamage
from rlrecord.storage.cache import BoundedCache
from rlrecord.storage.folder_view import Listed
from rlrecord.storage.journal.segment import SegmentFile
from rlrecord.storage.listing import map_at_once
from rlrecord.storage.parquet.reading import ParquetFile

#: What a scan reads from: a Parquet file, or the file that a journal is going to become. Both have a `location`, a
#: `footer`, a `size`, `is_journal`, and the methods `group_bytes`, `read` and `check`, which `ParquetFile` describes.
Source = ParquetFile | SegmentFile
#: Files never change, so one that is listed the same is the same. The limit counts the footers' bytes on disk;
#: parsed, they take a few times as much.
cache = BoundedCache[ParquetFile](32 * 2**20)


def open_files(files: Sequence[Listed], on_damage: OnDamage | None) -> list[ParquetFile]:
    """Read each file's footer. With `on_damage`, a file whose footer is damaged is told to it and left out."""

    def try_open(listed: Listed) -> ParquetFile | DamageError:
        try:
            return ParquetFile.open(listed.location, listed.size) if on_damage else _open_cached(listed)
        except DamageError as error:
            if on_damage is None:
                raise
            return error

    opened = map_at_once(try_open, files, [listed.location for listed in files])
    for error in opened:
        if on_damage and isinstance(error, DamageError):
            on_damage(error)
    return [file for file in opened if isinstance(file, ParquetFile)]


def _open_cached(listed: Listed) -> ParquetFile:
    if (file := cache.get(listed)) is None:
        file = ParquetFile.open(listed.location, listed.size)
        cache.put(listed, file, file.metadata.serialized_size)
    return file
