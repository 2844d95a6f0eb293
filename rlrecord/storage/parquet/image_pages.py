"""Frames that are compressed once, for the journal, in pages that the Parquet file takes as they are.

Otherwise they are compressed for the journal, restored, and compressed again, which takes twice as long.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rlrecord.common.arrays import Array
from rlrecord.format.codecs.base import Buffer

#: A page's first frame has no earlier one to refer to, so smaller pages would make the file larger.
PAGE_BYTES = 3 * 2**20
#: zstd is slow on what compresses little, and the caller waits. So LZ4 must leave at most this share of a sample.
_SAMPLE_BYTES, _MOST_LEFT = 2**16, 0.25
_ZSTD = pa.Codec("zstd", 1)


class Page(NamedTuple):
    rows: int
    #: The rows' bytes as one zstd frame.
    data: Buffer


class PagedBuffers(Sequence[Buffer]):
    """A leaf's one buffer, which is restored from its pages only if someone asks for it."""

    def __init__(self, pages: list[Page], size: int) -> None:
        self.pages = pages
        self._size = size

    def __len__(self) -> int:
        return 1

    def __getitem__(self, index: Any) -> Any:
        return self._restored[index]

    @cached_property
    def _restored(self) -> list[Buffer]:
        # zstd reads frames that lie end to end as one.
        return [_ZSTD.decompress(b"".join(page.data for page in self.pages), self._size)]


def suits_pages(data: Array) -> bool:
    """Whether a leaf's flat bytes are many, and compress as well as a game's or a grid's frames do."""
    sample = data[len(data) // 2 :][:_SAMPLE_BYTES]
    return len(data) >= PAGE_BYTES and len(pa.compress(sample, "lz4")) <= _MOST_LEFT * len(sample)


def compress_pages(data: Array, rows: int) -> list[Page]:
    """A leaf's flat bytes in pages of about equal size."""
    count = min(rows, len(data) // PAGE_BYTES)
    spans = np.array_split(data.reshape(rows, -1), count)
    return [Page(len(span), _ZSTD.compress(span, asbytes=True)) for span in spans]
