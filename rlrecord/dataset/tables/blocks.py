"""Frames as plain Python values, a chunk at a time, for printing and for text files."""

from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

from rlrecord.dataset.progress import each_chunk
from rlrecord.dataset.scan import Scan
from rlrecord.dataset.tables import infos, tables
from rlrecord.dataset.tables.frames import Frame, large_values, raw_cells
from rlrecord.dataset.tables.typed import as_cell, cast_typed, items_in

#: The values of some rows under each column's name, with None where a row has none.
ValueBlock = dict[str, list[Any]]

#: About how many numbers a block holds. As Python objects they take many times the memory of an array.
_BLOCK_VALUES = 2**18


def step_blocks(scan: Scan, columns: Iterable[str] | None) -> tuple[list[str], Iterator[ValueBlock]]:
    """The names and the rows of `to_pandas`. Arrays stay arrays."""
    frame = Frame(scan, columns)
    types = frame.key_types()
    names = frame.names(types)

    def blocks() -> Iterator[ValueBlock]:
        for _, chunk in each_chunk(scan.chunks, "Reading"):
            flat = tables.chunk_table(chunk, frame.flat)
            expanded = infos.expand(chunk, frame.prefixes, limit=infos.KeyLimit(None))
            large = {name: found for name in expanded if (found := large_values(expanded[name], types[name]))}
            arrays = dict(zip(flat.column_names, flat.columns, strict=True))
            arrays |= frame.read_cells(chunk)
            for name, kind in types.items():
                arrays[name] = (raw_cells if name in large else cast_typed)(expanded.get(name), kind, chunk.rows)
            row_values = 1 + len(names) + sum(getattr(arrays[name][0], "size", 1) for name in frame.cells)
            row_values += items_in(list(large.values())) // chunk.rows
            block_size = max(1, _BLOCK_VALUES // row_values)
            for start in range(0, chunk.rows, block_size):
                block = {name: _values(arrays[name][start : start + block_size]) for name in names}
                yield block | {name: [as_cell(value, types[name]) for value in block[name]] for name in large}

    return names, blocks()


def frame_block(frame: Any) -> ValueBlock:
    """A whole summary as one block. Its images become lists, so that they are written as those of steps are."""
    cells = {name: column.astype(object).where(column.notna(), None) for name, column in frame.items()}
    return {
        name: [cell.tolist() if getattr(cell, "ndim", 0) > 1 else cell for cell in column.tolist()]
        for name, column in cells.items()
    }


def block_rows(block: ValueBlock) -> Iterator[tuple[Any, ...]]:
    return zip(*block.values(), strict=True)


def _values(column: Any) -> list[Any]:
    """An Arrow or NumPy array as Python values, with times as ISO 8601 text."""
    if not isinstance(column, pa.Array | pa.ChunkedArray):
        return list(column)
    if pa.types.is_timestamp(column.type):
        # A batch has one time, so there are few to format.
        times = column.cast(pa.timestamp("us")).combine_chunks().dictionary_encode()
        texts = [f"{time.isoformat(timespec='microseconds')}Z" for time in times.dictionary.to_pylist()]
        return [texts[code] for code in times.indices.to_numpy().tolist()]
    is_simple = not column.null_count and not pa.types.is_nested(column.type)
    values: list[Any] = column.to_numpy(zero_copy_only=False).tolist() if is_simple else column.to_pylist()
    return values
