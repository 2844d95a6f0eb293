"""The bytes of a journal: checksummed records, each a whole batch or the run's description.

record = frame, head, body
frame  = magic, head size, body size, head CRC, body CRC, then the CRC of those
head   = a line of JSON, then one line for each part's layout
body   = the parts' buffers
"""

import functools
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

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

#: Gives `size` bytes from `offset`.
ReadBytes = Callable[[int, int], Any]

MAGIC = b"RLRJ"
_FRAME = struct.Struct("<4sIQII")
FRAME_SIZE = _FRAME.size + 4
# Below this size, one copy is cheaper than handling each buffer by itself.
_JOIN_BYTES = 2**18
_LZ4 = pa.Codec("lz4")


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
            fields = (batch_id, position, len(parts), 0, rows, *context, agents, None if rows else extras)
            entries.append((PartEntry._make(fields), layout, size))
        return entries


def pack_description(description: dict[str, Any]) -> list[Buffer]:
    return _frame(orjson.dumps(description), [])


def pack_batch(batch: Batch, batch_id: int, written_at: int, parts: Sequence[EncodedPart]) -> tuple[list[Buffer], int]:
    """A batch's record, and the uncompressed size of its values."""
    body: list[Buffer] = []
    part_heads = []
    value_bytes = offset = 0
    for part in parts:
        buffers = [buffer for leaf in part.buffers for buffer in leaf]
        sizes = [buffer.nbytes if type(buffer) is np.ndarray else len(buffer) for buffer in buffers]
        size = sum(sizes) + len(part.extras or "")
        buffer_counts = list(map(len, part.buffers))
        lz4_sizes = []  # The index and the uncompressed size of each image's buffer, which is its leaf's last.
        for leaf in part.layout.images:
            index = sum(buffer_counts[: leaf + 1]) - 1
            if buffer_counts[leaf] and sizes[index]:
                lz4_sizes.append((index, sizes[index]))
                buffers[index] = _LZ4.compress(raw_bytes(buffers[index]), asbytes=True)
                sizes[index] = len(buffers[index])
        part_heads.append((part.rows, part.agents, part.extras, size, offset, buffer_counts, sizes, lz4_sizes))
        offset += sum(sizes)
        body += buffers
        value_bytes += size
    context = (batch_id, batch.kind, batch.env_steps, batch.phase, batch.iteration, written_at)
    head = orjson.dumps({"batch": context, "parts": part_heads}, option=orjson.OPT_SERIALIZE_NUMPY)
    head = b"\n".join([head, *(part.layout.text for part in parts)])
    if value_bytes < _JOIN_BYTES and all(part.layout.has_plain_dtypes for part in parts):
        body = [b"".join(body)]
    else:
        body = [raw_bytes(buffer) if type(buffer) is np.ndarray else buffer for buffer in body]
    return _frame(head, body), value_bytes + len(head)


def repack_batch(record: JournalRecord, parts: Sequence[EncodedPart]) -> list[Buffer]:
    """A batch's record anew, from its parts."""
    batch_id, kind, env_steps, phase, iteration, written_at = record.head["batch"]
    return pack_batch(Batch([], kind, env_steps, phase, iteration), batch_id, written_at, parts)[0]


def unpack_part(record: JournalRecord, position: int, body: memoryview) -> EncodedPart:
    """One part of a batch, from the record's checked body. Only compressed buffers are copied."""
    rows, agents, extras, _, start, buffer_counts, sizes, lz4_sizes = record.head["parts"][position]
    buffers: list[Any] = [body[start : (start := start + size)] for size in sizes]
    for index, size in lz4_sizes:
        buffers[index] = _LZ4.decompress(buffers[index], size)
    first = 0
    by_leaf: list[Sequence[Buffer]] = [buffers[first : (first := first + count)] for count in buffer_counts]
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


def _frame(head: bytes, body: list[Buffer]) -> list[Buffer]:
    crc = 0
    for buffer in body:
        crc = crc32(buffer, crc)
    frame = _FRAME.pack(MAGIC, len(head), sum(map(len, body)), crc32(head), crc)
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
