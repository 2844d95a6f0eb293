"""Which columns are read from files and journals."""

import contextlib

from rlrecord.storage.journal.segment import SegmentFile
from rlrecord.storage.parquet.reading import ParquetFile


@contextlib.contextmanager
def columns_read(monkeypatch):
    """Gives a list, which gains a column's name each time that a row group of it is read."""
    names = []

    def noting(read):
        return lambda source, group, wanted: (names.extend(wanted), read(source, group, wanted))[1]

    with monkeypatch.context() as patch:
        for kind in (ParquetFile, SegmentFile):
            patch.setattr(kind, "read", noting(kind.read))
        yield names
