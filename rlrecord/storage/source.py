"""What a scan reads from: a Parquet file, or the file that a journal is going to become."""

from collections.abc import Collection
from typing import Protocol

import pyarrow as pa

from rlrecord.format.footer import Footer
from rlrecord.storage.files.location import Location


class Source(Protocol):
    @property
    def location(self) -> Location:
        """The Parquet file or the journal."""

    @property
    def footer(self) -> Footer: ...

    @property
    def size(self) -> int:
        """Bytes on disk."""

    @property
    def is_journal(self) -> bool: ...

    def group_bytes(self, group: int) -> int:
        """About what a row group's values come to without compression."""

    def read(self, group: int, names: Collection[str]) -> dict[str, pa.Array]:
        """Columns of a row group as they are stored, after checking their checksums."""

    def check(self, group: int) -> None:
        """Raise `DamageError` if any byte of a row group fails its checksum."""
