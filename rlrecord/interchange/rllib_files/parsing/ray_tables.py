"""Parquet files as Ray Data writes them, read without Ray's Arrow types, some of which unpickle."""

import base64
import io
import json
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rlrecord.errors import RLRecordError
from rlrecord.format.footer import FOOTER_KEY
from rlrecord.interchange.rllib_files.limits import BadRecord, Budget
from rlrecord.interchange.rllib_files.parsing.pickles import unpickle

PARQUET_MAGIC = b"PAR1"

_BATCH_BYTES = 2**22
_MAX_BATCH_ROWS = 4096
_TENSORS = (b"ray.data.arrow_tensor", b"ray.data.arrow_tensor_v2", b"arrow.fixed_shape_tensor")
# pyarrow hands an extension type's metadata to whatever class is registered for it, and some versions
# of Ray register one that unpickles it. Under these other names of the same length it sees none.
_SCHEMA_KEY, _HIDDEN_SCHEMA_KEY = b"ARROW:schema", b"arrow:schema"
_EXTENSION_KEY, _HIDDEN_EXTENSION_KEY = b"ARROW:extension:name", b"arrow:extension:name"


class TableRows(NamedTuple):
    """Consecutive rows of a table, and the schema that its writer declared."""

    batch: pa.RecordBatch
    schema: pa.Schema

    @property
    def are_alike_steps(self) -> bool:
        """Whether each row is one step, and all have the same columns and policy."""
        arrays = dict(zip(self.batch.schema.names, self.batch.columns, strict=True))
        scalar = next(
            (arrays[name] for name in ("terminateds", "terminals", "dones", "rewards") if name in arrays), None
        )
        if scalar is None or not pa.types.is_primitive(scalar.type):
            return False
        if "module_id" in arrays and len(set(arrays["module_id"].cast(pa.string()).to_pylist())) > 1:
            return False
        return all(array.null_count in (0, len(array)) for array in self.batch.columns)

    def columns(self, budget: Budget) -> dict[str, Any]:
        """An array or a list of rows for each column."""
        fields = zip(self.schema, self.batch.columns, strict=True)
        return {field.name: _column(array, field, budget) for field, array in fields}

    def record(self, row: int, budget: Budget) -> dict[str, Any]:
        """One row, as a line of JSON would give it."""
        fields = zip(self.schema, self.batch.columns, strict=True)
        return {field.name: _objects(array.slice(row, 1), field, budget)[0] for field, array in fields}


def read_table(stream: IO[bytes], budget: Budget) -> Iterator[TableRows]:
    """A table's rows, a few MiB at a time. Raises `BadRecord` where the rest of it cannot be read."""
    try:
        if not stream.seekable():  # Inside an archive.
            stream = _in_memory(stream, budget)
        metadata = _read_footer(stream)
        keys = metadata.metadata or {}
        if FOOTER_KEY in keys:
            raise BadRecord("it is an rlrecord file already, and `rlrecord compact` is what merges those")
        file = pq.ParquetFile(stream, metadata=metadata, pre_buffer=False, buffer_size=2**20)
        schema = file.schema_arrow
        if _HIDDEN_SCHEMA_KEY in keys:
            declared = base64.b64decode(keys[_HIDDEN_SCHEMA_KEY]).replace(_EXTENSION_KEY, _HIDDEN_EXTENSION_KEY)
            schema = pa.ipc.read_schema(pa.py_buffer(declared))
        for number in range(file.num_row_groups):
            group = metadata.row_group(number)
            # Repeated values take next to no room in a file, even before compression.
            values = sum(group.column(index).num_values for index in range(group.num_columns))
            row_bytes = max(1, max(group.total_byte_size, values) // max(1, group.num_rows))
            budget.check(row_bytes)
            budget.reserve(2 * row_bytes)  # A page is unpacked, and then decoded.
            rows = max(1, min(_MAX_BATCH_ROWS, _BATCH_BYTES // row_bytes))
            yield from (TableRows(batch, schema) for batch in file.iter_batches(rows, [number], use_threads=False))
    except (RLRecordError, MemoryError):
        raise
    except (pa.ArrowException, OSError, ValueError) as error:
        raise BadRecord(f"it is not a readable Parquet file ({str(error)[:200]})") from None


def _in_memory(stream: IO[bytes], budget: Budget) -> IO[bytes]:
    """A copy that can seek, of no more bytes than a line may have."""
    copy = io.BytesIO()
    while block := stream.read(min(_BATCH_BYTES, budget.max_line_bytes - copy.tell())):
        budget.reserve(len(block))
        copy.write(block)
    return copy


def _read_footer(stream: IO[bytes]) -> pq.FileMetaData:
    """The Parquet metadata, with the writer's Arrow schema hidden from pyarrow."""
    size = stream.seek(0, io.SEEK_END)
    stream.seek(max(0, size - 8))
    end = stream.read(8)
    length = int.from_bytes(end[:4], "little")
    if end[4:] != PARQUET_MAGIC or length > size - 12:
        raise ValueError("it has no footer, as when its writer died")
    stream.seek(size - 8 - length)
    footer = stream.read(length).replace(_SCHEMA_KEY, _HIDDEN_SCHEMA_KEY)
    return pq.read_metadata(pa.BufferReader(PARQUET_MAGIC + footer + end))


def _extension(field: pa.Field) -> bytes:
    return bytes((field.metadata or {}).get(_HIDDEN_EXTENSION_KEY, b""))


def _column(array: pa.Array, field: pa.Field, budget: Budget) -> Any:
    """An array if the rows are numbers of one shape, None if all are null, and else a list of them."""
    if array.null_count == len(array):
        return None
    numbers = _numbers(array)
    if numbers is None:
        return _objects(array, field, budget)
    if _extension(field) not in _TENSORS:
        return numbers
    text = field.metadata[b"ARROW:extension:metadata"]
    shape = unpickle(text, budget) if text.startswith(b"\x80") else json.loads(text)
    return numbers.reshape(len(array), *(shape["shape"] if isinstance(shape, dict) else shape))


def _numbers(array: pa.Array) -> Any:
    """Numbers, or evenly nested lists of them, as one array; anything else as None."""
    shape = [len(array)]
    while pa.types.is_list(array.type) and not array.null_count and len(array):
        lengths = pc.list_value_length(array).to_numpy()
        if (lengths != lengths[0]).any():
            return None
        shape.append(int(lengths[0]))
        array = array.flatten()
    is_number = pa.types.is_integer(array.type) or pa.types.is_floating(array.type) or pa.types.is_boolean(array.type)
    return array.to_numpy(zero_copy_only=False).reshape(shape) if is_number and not array.null_count else None


def _objects(array: pa.Array, field: pa.Field, budget: Budget) -> list[Any]:
    """A value for each row."""
    extension = _extension(field)
    if array.null_count or not len(array):
        present = array.drop_null()
        decoded = iter(_objects(present, field, budget) if len(present) else ())
        return [next(decoded) if is_valid else None for is_valid in array.is_valid().to_pylist()]
    if extension == b"ray.data.arrow_pickled_object":
        return [unpickle(data, budget) for data in array.to_pylist()]
    if extension == b"ray.data.arrow_variable_shaped_tensor":
        # Shapes of fewer dimensions are padded with -1.
        shapes = [[size for size in shape if size >= 0] for shape in array.field("shape").to_pylist()]
        pairs = zip(array.field("data"), shapes, strict=True)
        return [data.values.to_numpy(zero_copy_only=False).reshape(shape) for data, shape in pairs]
    if extension in _TENSORS and _numbers(array) is not None:
        return list(_column(array, field, budget))
    if pa.types.is_struct(array.type):
        children = zip(field.type, array.flatten(), strict=True)
        inner = {child.name: _objects(rows, child, budget) for child, rows in children}
        return [{name: rows[row] for name, rows in inner.items()} for row in range(len(array))]
    if pa.types.is_list(array.type):
        items = _objects(array.flatten(), field.type.value_field, budget)
        ends = np.cumsum(pc.list_value_length(array).to_numpy()).tolist()
        return [items[start:end] for start, end in zip([0, *ends], ends, strict=False)]
    if pa.types.is_temporal(array.type) or pa.types.is_decimal(array.type):
        array = array.cast(pa.string())
    values: list[Any] = array.to_pylist()
    return values
