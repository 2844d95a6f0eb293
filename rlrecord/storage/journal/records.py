"""The bytes of a journal: checksummed records, each a whole batch or the run's description.

record = frame, head, body
frame  = magic, head size, body size, head CRC, body CRC, then the CRC of those
head   = a line of JSON, then one line for each part's layout
body   = the parts' buffers

A batch with slices has a CRC for each part in its head instead of one for the body, so that each can be read alone.
"""

import functools
import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import orjson
import pyarrow as pa
from zlib_ng.zlib_ng import crc32

from rlrecord.errors import DamageError, damaged
from rlrecord.format.batch import Batch
from rlrecord.format.codecs.base import Buffer
from rlrecord.format.dtypes import raw_bytes
from rlrecord.format.encode import EncodedPart
from rlrecord.format.footer import PartEntry
from rlrecord.format.layout import Layout, parse_layout
from rlrecord.storage.file_plan import in_slices, is_large
from rlrecord.storage.parquet.image_pages import Page, PagedBuffers, compress_pages, suits_pages

#: Gives `size` bytes from `offset`.
ReadBytes = Callable[[int, int], Any]

MAGIC = b"RLRJ"
_FRAME = struct.Struct("<4sIQII")
FRAME_SIZE = _FRAME.size + 4
# Below this size, one copy is cheaper than handling each buffer by itself.
_JOIN_BYTES = 2**18
_LZ4 = pa.Codec("lz4")


class Checked(NamedTuple):
    """Bytes of a journal that one checksum covers."""

    offset: int
    size: int
    crc: int


class PackedBatch(NamedTuple):
    record: list[Buffer]
    #: What its values come to without compression.
    value_bytes: int
    parts: int
    #: Whether it has slices or pages.
    needs_version_2: bool


@dataclass
class JournalRecord:
    """A record's parsed head, and where its body is. A batch's head has "batch"; any other is a description."""

    head: dict[str, Any]
    layouts: list[Layout]
    body_offset: int
    body_size: int
    body_crc: int

    @property
    def end(self) -> int:
        return self.body_offset + self.body_size

    @functools.cached_property
    def entries(self) -> list[tuple[PartEntry, Layout, int]]:
        """Each part's footer entry (with 0 for its layout's index), layout and uncompressed bytes."""
        if "batch" not in self.head:
            return []
        batch_id, *context = self.head["batch"]
        parts, entries = self.head["parts"], []
        for position, ((rows, agents, extras, size, *_), layout) in enumerate(zip(parts, self.layouts, strict=True)):
            sliced = self.head["slices"][position] if "slices" in self.head else None
            fields = (batch_id, position, len(parts), 0, rows, *context, agents, None if rows else extras, sliced)
            entries.append((PartEntry._make(fields), layout, size))
        return entries

    def around(self, position: int) -> Checked:
        """The bytes to read and check for one part."""
        if "slices" not in self.head:
            return Checked(self.body_offset, self.body_size, self.body_crc)
        *_, offset, _, sizes, _ = self.head["parts"][position]
        return Checked(self.body_offset + offset, sum(sizes), self.head["crcs"][position])


def pack_description(description: dict[str, Any]) -> list[Buffer]:
    return _frame(orjson.dumps(description), [], 0)


def pack_batch(
    batch: Batch, batch_id: int, written_at: int, parts: Sequence[EncodedPart], *, may_slice: bool = True
) -> PackedBatch:
    """A batch's record. With `may_slice`, a large part is stored in slices."""
    body: list[Buffer] = []
    part_heads, part_ends = [], [0]
    value_bytes = offset = 0
    has_slices, has_pages, is_plain = False, False, True
    for part in parts:
        buffers = [buffer for leaf in part.buffers for buffer in leaf]
        sizes = [buffer.nbytes if type(buffer) is np.ndarray else len(buffer) for buffer in buffers]
        size = sum(sizes) + len(part.extras or "")
        if may_slice and is_large(part.layout, size):
            return pack_batch(batch, batch_id, written_at, in_slices(parts), may_slice=False)
        buffer_counts = list(map(len, part.buffers))
        compressed = []  # Each image's buffer, which is its leaf's last: its index, its full size, and any pages.
        for leaf in part.layout.images:
            index = sum(buffer_counts[: leaf + 1]) - 1
            if buffer_counts[leaf] and sizes[index]:
                buffers[index], pages = _compress(part, leaf)
                compressed.append((index, sizes[index], *pages))
                sizes[index] = len(buffers[index])
                has_pages |= bool(pages)
        part_heads.append((part.rows, part.agents, part.extras, size, offset, buffer_counts, sizes, compressed))
        offset += sum(sizes)
        body += buffers
        part_ends.append(len(body))
        value_bytes += size
        has_slices |= part.sliced is not None
        is_plain &= part.layout.has_plain_dtypes
    if value_bytes < _JOIN_BYTES and is_plain and not has_slices:
        body = [b"".join(body)]
    else:
        body = [raw_bytes(buffer) if type(buffer) is np.ndarray else buffer for buffer in body]
    context = (batch_id, batch.kind, batch.env_steps, batch.phase, batch.iteration, written_at)
    document: dict[str, Any] = {"batch": context, "parts": part_heads}
    if has_slices:
        document["slices"] = [part.sliced for part in parts]
        document["crcs"] = [_crc_of(body[start:stop]) for start, stop in itertools.pairwise(part_ends)]
    head = b"\n".join(
        [orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY), *[part.layout.text for part in parts]]
    )
    record = _frame(head, body, 0 if has_slices else _crc_of(body))
    return PackedBatch(record, value_bytes + len(head), len(parts), has_slices or has_pages)


def repack_batch(record: JournalRecord, parts: Sequence[EncodedPart]) -> list[Buffer]:
    """A batch's record anew, from its parts."""
    batch_id, kind, env_steps, phase, iteration, written_at = record.head["batch"]
    batch = Batch([], kind, env_steps, phase, iteration)
    parts = [replace(part, sliced=entry.sliced) for part, (entry, *_) in zip(parts, record.entries, strict=True)]
    return pack_batch(batch, batch_id, written_at, parts, may_slice=False).record


def unpack_part(record: JournalRecord, position: int, data: memoryview) -> EncodedPart:
    """One part of a batch, from the checked bytes that `record.around` names. Only compressed buffers are copied."""
    rows, agents, extras, _, offset, buffer_counts, sizes, compressed = record.head["parts"][position]
    start = 0 if "slices" in record.head else offset
    buffers: list[Any] = [data[start : (start := start + size)] for size in sizes]
    for index, size, *pages in compressed:
        buffers[index] = _paged(buffers[index], size, pages) if pages else _LZ4.decompress(buffers[index], size)
    first = 0
    by_leaf: list[Sequence[Buffer]] = [buffers[first : (first := first + count)] for count in buffer_counts]
    if compressed:  # Pages stand for all of their leaf's buffers, which are one.
        by_leaf = [leaf[0] if leaf and isinstance(leaf[0], PagedBuffers) else leaf for leaf in by_leaf]
    return EncodedPart(record.layouts[position], rows, agents, by_leaf, extras)


def read_records(read: ReadBytes, size: int, file: str, offset: int = 0) -> Iterator[JournalRecord | DamageError]:
    """Each record, or what is wrong with it. Bodies are not read.

    A last record that stops short was never acknowledged, so it is passed over in silence.
    """
    while offset + FRAME_SIZE <= size:
        fields = _parse_frame(read(offset, FRAME_SIZE))
        if fields is None:
            rest = bytes(read(offset, size - offset))
            if not rest.strip(b"\0"):  # After a power cut, a file may have grown without its data.
                return
            yield damaged(file, f"the record at byte {offset} fails its checksum")
            offset += _next_frame(rest)
            continue
        head_size, body_size, head_crc, body_crc = fields
        body_offset = offset + FRAME_SIZE + head_size
        if body_offset + body_size > size:
            return
        head = bytes(read(offset + FRAME_SIZE, head_size))
        if crc32(head) == head_crc:
            head_json, *layouts = head.split(b"\n")
            parsed = list(map(parse_layout, layouts))
            yield JournalRecord(orjson.loads(head_json), parsed, body_offset, body_size, body_crc)
        else:
            yield damaged(file, f"the record at byte {offset} fails its checksum")
        offset = body_offset + body_size


def _compress(part: EncodedPart, leaf: int) -> tuple[bytes, list[tuple[int, int]]]:
    """An image's last buffer as LZ4, or as pages end to end, with the rows and the size of each."""
    data, described = raw_bytes(part.buffers[leaf][-1]), part.layout.leaves[leaf]
    # The file leaves out the rows that repeat another leaf's, so it would have no use for their pages.
    is_whole = not (described.follows or described.follows_once_sealed)
    if is_whole and len(data) == part.rows * described.form.row_bytes and suits_pages(data):
        pages = compress_pages(data, part.rows)
        return b"".join(page.data for page in pages), [(page.rows, len(page.data)) for page in pages]
    return _LZ4.compress(data, asbytes=True), []


def _paged(stored: memoryview, full_size: int, pages: list[list[int]]) -> PagedBuffers:
    start = 0
    return PagedBuffers([Page(rows, stored[start : (start := start + size)]) for rows, size in pages], full_size)


def _crc_of(buffers: list[Buffer]) -> int:
    crc = 0
    for buffer in buffers:
        crc = crc32(buffer, crc)
    return crc


def _frame(head: bytes, body: list[Buffer], body_crc: int) -> list[Buffer]:
    frame = _FRAME.pack(MAGIC, len(head), sum(map(len, body)), crc32(head), body_crc)
    return [frame + crc32(frame).to_bytes(4, "little") + head, *body]


def _parse_frame(frame: Any) -> list[int] | None:
    """The sizes and the CRCs of a record's head and body, or None if these bytes are not a valid frame."""
    if len(frame) < FRAME_SIZE or crc32(frame[:-4]) != int.from_bytes(frame[-4:], "little"):
        return None
    magic, *fields = _FRAME.unpack(frame[:-4])
    return fields if magic == MAGIC else None


def _next_frame(data: bytes) -> int:
    """The offset of the first valid frame after the start of `data`, or its length if there is none."""
    offset = 0
    while (offset := data.find(MAGIC, offset + 1)) > 0:
        if _parse_frame(data[offset : offset + FRAME_SIZE]):
            return offset
    return len(data)
