"""The encodings of arrays: `scalar`, `fixed_list` and `list`, which Parquet holds as numbers, and `bytes`.

In the journal, an array is one buffer. A ragged leaf is two: the number of values in each row, then the values. So is a
wide `new_obs`: which rows are kept, then those rows.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from rlrecord.common.arrays import Array, object_array, untouched_memory
from rlrecord.format.codecs import base
from rlrecord.format.codecs.base import Buffer, Codec, FitsFloat, LeafBuffers
from rlrecord.format.dtypes import cast, is_float, is_number, parse_dtype, promote, raw_bytes
from rlrecord.format.layout import Form, Leaf
from rlrecord.format.objects.values import OnUnstorable

if TYPE_CHECKING:
    from rlrecord.format.columns import Column


class _NumberCodec(Codec):
    """Stores numbers in a dtype that may be wider than the leaf's, so that leaves whose dtypes drift share a column."""

    stores_numbers = journals_raw = True

    def column_for(self, leaf: Leaf, plain: "Column") -> "Column":
        dtype = parse_dtype(plain.dtype)
        # RLlib's scalars and discrete actions change width from batch to batch.
        drifts = self.is_scalar or (dtype.kind == "i" and leaf.path[0] in ("actions", "prev_actions"))
        if not is_number(dtype):  # Its rows are empty, or it would be stored as bytes.
            return replace(plain, stored="uint8")
        if is_float(dtype):
            return replace(plain, stored="float64" if drifts or dtype.itemsize == 8 else "float32")
        return replace(plain, stored="int64") if drifts and plain.dtype not in ("bool", "uint64") else plain

    def merge(self, a: "Column", b: "Column", fits_float: FitsFloat) -> "Column | None":
        if not isinstance(b.codec, _NumberCodec) or b.codec.is_scalar != self.is_scalar:
            return None
        stored = promote(parse_dtype(a.stored), parse_dtype(b.stored))
        if stored.kind == "f" and (a.has_64_bit_ints or b.has_64_bit_ints) and not fits_float(a.name):
            return None
        merged = replace(a, dtype=promote(parse_dtype(a.dtype), parse_dtype(b.dtype)).name, stored=stored.name)
        if a.shape == b.shape:
            return merged if a.encoding == b.encoding else replace(merged, encoding=ListCodec.name)
        only_lengths_differ = a.shape[1:] == b.shape[1:] and 0 not in a.shape[1:]
        return replace(merged, encoding=ListCodec.name, shape=(-1, *a.shape[1:]) if only_lengths_differ else (-1,))

    def arrow_type(self, column: "Column") -> pa.DataType:
        number = pa.from_numpy_dtype(np.dtype(column.stored))
        list_size = math.prod(column.shape) if self.is_fixed_tensor else -1
        return number if self.is_scalar else pa.list_(pa.field("element", number), list_size)

    def parquet_encodings(self, column: "Column") -> dict[str, str]:
        path = column.name if self.is_scalar else f"{column.name}.list.element"
        return {path: "BYTE_STREAM_SPLIT"} if column.stored.startswith("float") else {}


class ScalarCodec(_NumberCodec):
    """One number in each row."""

    name = "scalar"
    is_scalar = True

    def takes(self, form: Form) -> bool:
        return not form.shape

    def assemble(self, column: "Column", leaves: list[LeafBuffers], present: Array | None) -> list[pa.Array]:
        values = base.fill_absent(_joined(column, leaves), present)
        return [pa.array(values, mask=None if present is None else ~present)]


class FixedListCodec(_NumberCodec):
    """A tensor of one shape in every row, flattened."""

    name = "fixed_list"
    # Some versions of pyarrow cannot read a null fixed-size list back from Parquet.
    nullable_as = "list"
    is_fixed_tensor = True

    def takes(self, form: Form) -> bool:
        return form.is_array and form.per == "step" and form.row_bytes > 0

    def assemble(self, column: "Column", leaves: list[LeafBuffers], present: Array | None) -> list[pa.Array]:
        return [pa.FixedSizeListArray.from_arrays(pa.array(_joined(column, leaves)), type=column.arrow_type)]


class ListCodec(_NumberCodec):
    """Flattened tensors that may be null or empty, or differ in length."""

    name = "list"

    def takes(self, form: Form) -> bool:
        return True

    def encode(self, leaf: Leaf, rows: Any, followed: Any, report: OnUnstorable) -> Sequence[Buffer]:
        """Encodes a ragged leaf. Plain arrays never come here, since they go to the journal as they are."""
        return np.array([row.size for row in rows], np.int64), np.concatenate([row.reshape(-1) for row in rows])

    def cut(
        self, leaf: Leaf, buffers: Sequence[Buffer], bounds: list[int], followed: Buffer
    ) -> Iterator[Sequence[Buffer]]:
        if leaf.form.kind != "ragged":
            return super().cut(leaf, buffers, bounds, followed)
        sizes = np.frombuffer(buffers[0], np.int64)
        ends = np.append(0, np.cumsum(sizes)) * parse_dtype(leaf.form.dtype).itemsize
        return ((sizes[start:stop], buffers[1][ends[start] : ends[stop]]) for start, stop in itertools.pairwise(bounds))

    def assemble(self, column: "Column", leaves: list[LeafBuffers], present: Array | None) -> list[pa.Array]:
        sizes = [
            np.frombuffer(buffers[0], np.int64) if form.kind == "ragged" else np.full(count, math.prod(form.shape))
            for form, count, buffers in leaves
        ]
        offsets = np.cumsum(np.append(0, base.fill_absent(np.concatenate([np.empty(0, np.int64), *sizes]), present)))
        buffers = [base.validity_buffer(present), pa.array(offsets, pa.int32()).buffers()[1]]
        numbers = pa.array(_joined(column, leaves))
        return [pa.Array.from_buffers(column.arrow_type, len(offsets) - 1, buffers, children=[numbers])]

    def decode(self, column: "Column", array: pa.Array, notes: pa.Array | None) -> Array:
        if column.is_ragged:
            return object_array(_ragged_rows(array, column.dtype, column.shape))
        return super().decode(column, array, notes)

    def decode_leaf(self, column: "Column", form: Form, array: pa.Array) -> Any:
        if form.kind == "ragged":
            return base.as_written(_ragged_rows(array, form.dtype, form.shape), form)
        if not form.row_bytes:
            return np.zeros((len(array), *form.shape), parse_dtype(form.dtype))
        return super().decode_leaf(column, form, array)


class BytesCodec(Codec):
    """Large tensors, and dtypes that Parquet lacks, as their bytes. A leaf of another dtype or shape does not fit."""

    name = "bytes"
    is_fixed_tensor = journals_raw = True

    def takes(self, form: Form) -> bool:
        return form.is_wide or (not is_number(parse_dtype(form.dtype)) and form.row_bytes > 0)

    def encode(self, leaf: Leaf, rows: Any, followed: Any, report: OnUnstorable) -> Sequence[Buffer]:
        """Encodes a wide `new_obs`. Other arrays never come here, since they go to the journal as they are."""
        new_obs, obs = (raw_bytes(array).reshape(len(rows), -1) for array in (rows, followed))
        kept = unrepeated_rows(new_obs, obs)
        return kept, new_obs if kept.all() else new_obs[kept]

    def cut(
        self, leaf: Leaf, buffers: Sequence[Buffer], bounds: list[int], followed: Buffer
    ) -> Iterator[Sequence[Buffer]]:
        if not leaf.follows:
            yield from super().cut(leaf, buffers, bounds, followed)
            return
        kept, width = np.frombuffer(buffers[0], bool), leaf.form.row_bytes
        ends = np.append(0, np.cumsum(kept)) * width
        for start, stop in itertools.pairwise(bounds):
            rows = buffers[1][ends[start] : ends[stop]]
            if not kept[stop - 1]:  # A last row is always stored, as the row that it repeats is in another slice.
                rows = np.append(rows, followed[stop * width : (stop + 1) * width])
            yield np.append(kept[start : stop - 1], True), rows

    def column_for(self, leaf: Leaf, plain: "Column") -> "Column":
        return replace(plain, follows=leaf.follows or leaf.follows_once_sealed)

    def arrow_type(self, column: "Column") -> pa.DataType:
        return pa.binary(column.row_bytes)

    def assemble(self, column: "Column", leaves: list[LeafBuffers], present: Array | None) -> list[pa.Array]:
        values = [pa.py_buffer(buffers[-1]) for _, _, buffers in leaves]
        kind, width = column.arrow_type, column.row_bytes
        if present is None or present.all():
            arrays = [pa.Array.from_buffers(kind, len(data) // width, [None, data]) for data in values]
            return [pa.chunked_array(arrays)]
        # The memory of null rows is never read, so it is left untouched.
        data = pa.py_buffer(untouched_memory(len(present) * width))
        rows = np.frombuffer(data, np.uint8).reshape(-1, width)
        rows[present] = np.frombuffer(b"".join(values), np.uint8).reshape(-1, width)
        return [pa.Array.from_buffers(kind, len(rows), [base.validity_buffer(present), data])]

    def parquet_value_bytes(self, column: "Column") -> int:
        return column.row_bytes

    def flat_values(self, column: "Column", array: pa.Array) -> Array:
        return byte_rows(array).reshape(-1).view(parse_dtype(column.dtype))


def byte_rows(array: pa.Array) -> Array:
    """A view of a fixed-size binary array as `[rows, width]` bytes. A null row may hold anything."""
    width = array.type.byte_width
    if not len(array):
        return np.empty((0, width), np.uint8)
    return np.frombuffer(array.buffers()[1], np.uint8, len(array) * width, array.offset * width).reshape(-1, width)


def unrepeated_rows(new_obs: Array, obs: Array) -> Array:
    """Which rows of `new_obs` must be stored: the last, and those that differ from the next row of `obs`.

    Both are contiguous `[rows, width]` bytes. `decode.refill` puts the other rows back.
    """
    rows, width = new_obs.shape
    new_buffer, obs_buffer = pa.py_buffer(new_obs), pa.py_buffer(obs)
    kept = np.ones(rows, bool)
    # By episode nearly all rows repeat, and comparing a run of them as one buffer is fastest. In time-major data none
    # does, which a few bytes from all over a row mostly show.
    run_rows, probed = max(16, 2**19 // width), slice(None, None, width // 8 | 1)
    for start in range(0, rows - 1, run_rows):
        stop = min(start + run_rows, rows - 1)
        if new_buffer[start * width : stop * width].equals(obs_buffer[(start + 1) * width : (stop + 1) * width]):
            kept[start:stop] = False
        elif not (new_obs[start:stop, probed] != obs[start + 1 : stop + 1, probed]).any(axis=1).all():
            kept[start:stop] = (new_obs[start:stop] != obs[start + 1 : stop + 1]).any(axis=1)
    return kept


def _joined(column: "Column", leaves: list[LeafBuffers]) -> Array:
    """The numbers of all the leaves end to end, in the stored dtype."""
    stored = parse_dtype(column.stored)
    runs = []
    for dtype_name, run in itertools.groupby(leaves, lambda leaf: leaf[0].dtype):
        if is_number(dtype := parse_dtype(dtype_name)):
            data = [buffers[-1] for _, _, buffers in run]
            values = np.frombuffer(data[0] if len(data) == 1 else b"".join(data), dtype)
            values = values if values.flags.aligned else values.copy()
            runs.append(values if dtype == stored else cast(values, stored))
    return runs[0] if len(runs) == 1 else np.concatenate([np.empty(0, stored), *runs])


def _ragged_rows(array: pa.Array, dtype: str, shape: tuple[int, ...]) -> list[Array]:
    values = cast(array.flatten().to_numpy(zero_copy_only=False), parse_dtype(dtype))
    offsets = array.offsets.to_numpy() if len(array) else np.zeros(1, np.int64)
    return [values[start:stop].reshape(shape) for start, stop in itertools.pairwise((offsets - offsets[0]).tolist())]
