"""RLlib's packed values: base64 of an LZ4 frame of a pickle."""

import base64
import binascii
import contextlib
import itertools
import pickle
from typing import Any

import lz4.frame
import numpy as np
import pyarrow as pa

from rlrecord.common.arrays import Array
from rlrecord.interchange.rllib_files.columns.arrays import NUMBER_KINDS
from rlrecord.interchange.rllib_files.limits import UNCHECKED_BYTES, BadRecord, Budget
from rlrecord.interchange.rllib_files.parsing.pickles import LARGE_BYTES, unpickle

#: How base64 spells the magic number of an LZ4 frame.
_MAGIC = "BCJNG"
_SHORTEST = 24
_CHUNK_BYTES = 2**22
_SHORT_FRAME_BYTES = 2**16
_LZ4_MAX_RATIO = 256
_LZ4 = pa.Codec("lz4")


def is_packed(value: Any) -> bool:
    if isinstance(value, str):
        return value.startswith(_MAGIC) and len(value) >= _SHORTEST
    return isinstance(value, bytes) and value.startswith(_MAGIC.encode()) and len(value) >= _SHORTEST


def unpack(text: Any, budget: Budget) -> Any:
    """What RLlib's `unpack` gives, without running the pickle. Raises `BadRecord`."""
    if len(text) >= LARGE_BYTES:
        budget.reserve(len(text))
    try:
        data = _decompress(binascii.a2b_base64(text), budget)
    except (ValueError, TypeError, RuntimeError) as error:
        raise BadRecord(f"a packed value is not base64 of LZ4 ({error})") from None
    if data[:4] == b"\0\0\0\0":
        raise BadRecord(
            "it was packed with pyarrow.serialize, as RLlib did until 2020, and pyarrow has since removed that "
            "format. With the Ray and pyarrow of that time, write it again with compress_columns=[]"
        )
    return unpickle(data, budget)


def unpack_rows(rows: list[Any], budget: Budget) -> list[Any] | Array:
    """Rows that were packed one by one. Many alike arrays are put into one as they come, and so are not held twice."""
    values = (unpack(row, budget) if is_packed(row) else row for row in rows)
    first = next(values)
    size = len(rows) * first.nbytes if type(first) is np.ndarray and first.dtype.kind in NUMBER_KINDS else 0
    # The later rows may be smaller, so a size that does not fit is no reason to refuse them.
    if not UNCHECKED_BYTES < size <= budget.limit or not budget.has_room(size):
        return [first, *values]
    array = np.empty((len(rows), *first.shape), first.dtype)
    for index, value in enumerate(itertools.chain([first], values)):
        if type(value) is not np.ndarray or (value.dtype, value.shape) != (first.dtype, first.shape):
            return [*(array[row, ...] for row in range(index)), value, *values]
        array[index] = value
    return array


def pack(value: Any) -> str:
    """Pack a value so that RLlib's `unpack` reads it."""
    return base64.b64encode(lz4.frame.compress(pickle.dumps(value, protocol=5))).decode()


def _decompress(frame: bytes, budget: Budget) -> bytes | memoryview:
    """Decompress a frame in the fastest of three ways that stays within the budget, whatever size the frame states."""
    stated = lz4.frame.get_frame_info(frame)["content_size"]
    budget.check(stated)
    if LARGE_BYTES <= stated <= len(frame) * _LZ4_MAX_RATIO:
        # pyarrow unpacks in place, into memory that it uses again. What it refuses is judged below.
        budget.reserve(stated)
        with contextlib.suppress(OSError):
            whole = memoryview(_LZ4.decompress(frame, stated)).cast("B")
            budget.spend(stated)
            return whole
    if len(frame) < _SHORT_FRAME_BYTES and len(frame) * _LZ4_MAX_RATIO < budget.left:
        data: bytes = lz4.frame.decompress(frame)
        budget.spent += len(data)
        if budget.spent > UNCHECKED_BYTES:
            budget.reserve(len(data))
        return data
    # A frame that states its size comes out in one call. One that understates it is caught like any other.
    context, rest = lz4.frame.create_decompression_context(), memoryview(frame)
    chunks: list[bytes] = []
    while True:
        room = stated + 1 if stated and not chunks else _CHUNK_BYTES
        # lz4 copies what it has unpacked. A stated size that the frame cannot hold is damage, which shows below.
        budget.reserve(2 * min(room, len(frame) * _LZ4_MAX_RATIO))
        chunk, read, has_ended = lz4.frame.decompress_chunk(context, rest, max_length=room)
        budget.spend(len(chunk))
        chunks.append(chunk)
        if has_ended:
            budget.reserve(sum(map(len, chunks[1:])))
            return b"".join(chunks)
        if not chunk and not read:
            raise ValueError("it ends early")
        rest = rest[read:]
