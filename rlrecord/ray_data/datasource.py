"""A scan as a Ray Data dataset, split by row group."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import ray.data
from ray.data.extensions import ArrowTensorArray

from rlrecord import ray_compat
from rlrecord.dataset.chunk import Chunk
from rlrecord.dataset.scan import Scan
from rlrecord.dataset.tables import tables
from rlrecord.format.columns import Column
from rlrecord.format.dtypes import parse_dtype

#: Makes a chunk's blocks, on a worker. It travels with every task, so it should be small.
ReadChunk = Callable[[Chunk], Iterable[pa.Table]]


class RowGroupDatasource(ray.data.Datasource):
    """A read task for each row group, or for a run of them if Ray asks for fewer tasks.

    Args:
        keeps_rows: Whether `read` gives one row for each of a chunk's, so that footers can count them.
    """

    def __init__(self, chunks: Sequence[Chunk], read: ReadChunk, *, keeps_rows: bool = False) -> None:
        super().__init__()
        self._chunks, self._read, self._keeps_rows = list(chunks), read, keeps_rows

    def get_name(self) -> str:
        return "RLRecord"

    def estimate_inmemory_data_size(self) -> int:
        return _bytes(self._chunks)

    def get_read_tasks(self, parallelism: int, *args: Any, **kwargs: Any) -> list[Any]:
        """The read tasks. The row limit that newer versions of Ray pass is ignored, as they enforce it themselves."""
        count = len(self._chunks)
        runs = ([self._chunks[i] for i in run] for run in np.array_split(range(count), max(1, min(parallelism, count))))
        return [ray.data.ReadTask(_read_function(self._read, run), self._metadata(run)) for run in runs]

    def dataset(self) -> Any:
        """A Ray dataset with a block for each chunk. Left to itself, Ray would cut a few row groups into hundreds."""
        return ray.data.read_datasource(self, override_num_blocks=len(self._chunks))

    def _metadata(self, chunks: list[Chunk]) -> Any:
        # Counting the rows that a filter keeps would read them in this process.
        is_counted = self._keeps_rows and not any(c.selection.row_filters or c.selection.agents for c in chunks)
        return ray_compat.block_metadata(
            num_rows=sum(chunk.rows for chunk in chunks) if is_counted else None,
            size_bytes=_bytes(chunks),
            input_files=list(dict.fromkeys(str(chunk.source.location) for chunk in chunks)),
        )


def to_ray(scan: Scan, names: Sequence[str]) -> Any:
    """A row for each step. An array that every step has is a tensor in its real dtype and shape."""
    columns = tables.common_columns(scan, names)
    schema = tables.table_schema(columns, names)
    if not scan.chunks:
        return ray.data.from_arrow(schema.empty_table())
    tensors = {name: column for name, column in columns.items() if _is_tensor(scan, column)}
    read = functools.partial(_read_steps, schema=schema, tensors=tensors)
    return RowGroupDatasource(scan.chunks, read, keeps_rows=True).dataset()


def _read_function(read: ReadChunk, chunks: list[Chunk]) -> Callable[[], Iterator[pa.Table]]:
    def read_row_groups() -> Iterator[pa.Table]:
        for chunk in chunks:
            yield from read(chunk)

    return read_row_groups


def _read_steps(chunk: Chunk, schema: pa.Schema, tensors: dict[str, Column]) -> Iterator[pa.Table]:
    if chunk.rows:
        plain = tables.chunk_table(chunk, pa.schema([field for field in schema if field.name not in tensors]))
        arrays = tables.chunk_arrays(chunk, tensors, list(tensors))
        as_tensors = {name: ArrowTensorArray.from_numpy(arrays[name]) for name in tensors}
        yield pa.table({name: as_tensors[name] if name in tensors else plain[name] for name in schema.names})


def _is_tensor(scan: Scan, column: Column) -> bool:
    if not column.shape or min(column.shape) < 1 or column.per != "step" or column.holds_objects:
        return False
    dtype = parse_dtype(column.dtype)
    return (
        dtype.kind in "biuf"
        and dtype.isbuiltin == 1
        and all(column.name in c.footer.layouts[entry.layout].index for c in scan.chunks for entry in c.entries)
    )


def _bytes(chunks: Iterable[Chunk]) -> int:
    return sum(int(chunk.source.group_bytes(chunk.group)) for chunk in chunks)
