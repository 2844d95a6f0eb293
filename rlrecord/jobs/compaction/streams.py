"""Which sources `compact` may put in one file: those whose columns and descriptions agree."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import orjson
import pyarrow.compute as pc

from rlrecord.common.arrays import Array
from rlrecord.dataset.chunk import Chunk
from rlrecord.errors import RLRecordWarning
from rlrecord.format.batch import Id
from rlrecord.format.columns import Column, merge_column, merge_columns

ColumnsByName = dict[str, Column]


class FileKind(NamedTuple):
    """What the footers of a series of files have in common."""

    policy_id: Id
    columns: ColumnsByName
    run: dict[str, Any]
    policy: dict[str, Any]


def streams_of(chunks: list[Chunk]) -> tuple[list[FileKind], Array]:
    """The streams, and the index of each chunk's."""
    by_policy: dict[str, list[int]] = {}
    for number, chunk in enumerate(chunks):
        by_policy.setdefault(str(chunk.policy_id), []).append(number)
    streams: dict[Any, tuple[int, FileKind]] = {}
    stream_of_chunk = np.empty(len(chunks), np.int32)
    for numbers in by_policy.values():
        own = [chunks[number] for number in numbers]
        schemas, schema_of_chunk = _schemas(own)
        # A writer only adds to its description, so its last holds for all of its files.
        latest = {chunk.footer.writer_id: chunk.footer for chunk in own}
        for number, chunk, schema in zip(numbers, own, schema_of_chunk, strict=True):
            footer = chunk.footer
            run, policy = footer.run, footer.policy
            last = latest[footer.writer_id]
            if _is_within(run, last.run) and _is_within(policy, last.policy):
                run, policy = last.run, last.policy
            run = {key: value for key, value in run.items() if key != "compacted"}
            key = (footer.policy_id, schema, orjson.dumps([run, policy], option=orjson.OPT_SORT_KEYS))
            stream = FileKind(footer.policy_id, schemas[schema], run, policy)
            stream_of_chunk[number] = streams.setdefault(key, (len(streams), stream))[0]
    return [stream for _, stream in streams.values()], stream_of_chunk


def _is_within(old: Any, new: Any) -> bool:
    if isinstance(old, dict) and isinstance(new, dict):
        return all(key in new and _is_within(value, new[key]) for key, value in old.items())
    return bool(old == new)


def _schemas(chunks: list[Chunk]) -> tuple[list[ColumnsByName], list[int]]:
    """Columns that hold all of one policy's chunks. There are several only if no type holds some column."""
    fits_float = functools.cache(functools.partial(_fits_float, chunks))
    schemas: list[ColumnsByName] = []
    places: dict[tuple[Column, ...], int] = {}
    for columns in dict.fromkeys(tuple(chunk.footer.columns.values()) for chunk in chunks):
        own = {column.name: column for column in columns}
        for place, schema in enumerate(schemas):
            if (merged := merge_columns(schema, own, fits_float)) is not None:
                schemas[place], places[columns] = merged, place
                break
        else:
            places[columns] = len(schemas)
            schemas.append(own)
    if len(schemas) > 1:
        warnings.warn(
            f"The columns {_clashing(schemas, fits_float)} of policy {chunks[0].policy_id!r} have types that fit no "
            f"one schema, so its files have {len(schemas)}. Nothing is lost. Read them with rlrecord.open, or "
            "compact the sources apart.",
            RLRecordWarning,
            stacklevel=2,
        )
    return schemas, [places[tuple(chunk.footer.columns.values())] for chunk in chunks]


def _clashing(schemas: list[ColumnsByName], fits_float: Callable[[str], bool]) -> list[str]:
    first, *others = schemas
    pairs = ((first[name], other[name]) for other in others for name in first.keys() & other.keys())
    return sorted({a.name for a, b in pairs if merge_column(a, b, fits_float) is None})


def _fits_float(chunks: list[Chunk], name: str) -> bool:
    for chunk in chunks:
        column = chunk.footer.columns.get(name)
        if column is not None and column.stored.endswith("int64") and column.encoding != "bytes":
            array = chunk.arrow([name])[name]
            bounds = pc.min_max(array if column.encoding == "scalar" else array.flatten()).as_py()
            if any(abs(bound or 0) > 2**53 for bound in bounds.values()):
                return False
    return True
