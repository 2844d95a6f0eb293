"""Which sources `compact` may put in one file: those whose columns and descriptions agree."""

import functools
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import orjson

from rlrecord.common.arrays import Array
from rlrecord.dataset.chunk import Chunk
from rlrecord.errors import RLRecordWarning
from rlrecord.format.batch import Id
from rlrecord.format.codecs.base import FitsFloat
from rlrecord.format.columns import Column, are_exact_as_floats, merge_column, merge_columns
from rlrecord.format.footer import Footer
from rlrecord.format.layout import ACTIONS_FOR_ENV
from rlrecord.format.leaves import ENV_OBSERVATION_COLUMNS
from rlrecord.format.renders import RENDER_COLUMNS
from rlrecord.jobs.compaction.one_schema import ColumnsByName, stored_alike

#: A run without these must not gain them. That a footer lists the first says what `obs` or `actions` mean, and in a run
#: that does not render, the frames' columns would be taken for the user's.
_TELLING_COLUMNS = (*ENV_OBSERVATION_COLUMNS.values(), ACTIONS_FOR_ENV, *sorted(RENDER_COLUMNS))


class FileKind(NamedTuple):
    """What the footers of new files have in common. Only chunks of one kind may share a file."""

    policy_id: Id
    columns: ColumnsByName
    run: dict[str, Any]
    policy: dict[str, Any]


def file_kinds_of(chunks: list[Chunk]) -> tuple[list[FileKind], Array]:
    """The kinds of file that these chunks need, and for each chunk the index of its kind."""
    by_policy: dict[str, dict[int, Chunk]] = {}
    for number, chunk in enumerate(chunks):
        by_policy.setdefault(str(chunk.policy_id), {})[number] = chunk
    kinds: dict[Any, tuple[int, FileKind]] = {}
    kind_of_chunk = np.empty(len(chunks), np.int32)
    for numbered in by_policy.values():
        schemas, schema_of_chunk = _schemas(list(numbered.values()))
        latest = {chunk.footer.writer_id: chunk.footer for chunk in numbered.values()}
        for (number, chunk), schema in zip(numbered.items(), schema_of_chunk, strict=True):
            footer, last = chunk.footer, latest[chunk.footer.writer_id]
            described = last if _only_adds_to(footer, last) else footer
            run = {key: value for key, value in described.run.items() if key != "compacted"}
            own_keys = {column.path[0] for column in footer.columns.values()}
            lacked = tuple(key for key in _TELLING_COLUMNS if key not in own_keys)
            # Each writer of a named run states its own start. The first one's is kept.
            facts = orjson.dumps([run | {"started": None}, described.policy], option=orjson.OPT_SORT_KEYS)
            if (key := (footer.policy_id, schema, lacked, facts)) not in kinds:
                columns = {name: column for name, column in schemas[schema].items() if column.path[0] not in lacked}
                kinds[key] = len(kinds), FileKind(footer.policy_id, columns, run, described.policy)
            kind_of_chunk[number], _ = kinds[key]
    alike = stored_alike([kind.columns for _, kind in kinds.values()], _fits_float(chunks))
    stored = [kind._replace(columns=columns) for (_, kind), columns in zip(kinds.values(), alike, strict=True)]
    return stored, kind_of_chunk


def _only_adds_to(footer: Footer, last: Footer) -> bool:
    """Whether a writer's last description also holds for an earlier file, of the same run and in the same units."""
    if footer.run.get("compacted"):  # Its writer stands for many.
        return False
    is_same = (footer.run_id, footer.origin, footer.transforms) == (last.run_id, last.origin, last.transforms)
    return is_same and _is_within(footer.run, last.run) and _is_within(footer.policy, last.policy)


def _is_within(old: Any, new: Any) -> bool:
    """Whether `new` says all that `old` does, in dicts to any depth."""
    if isinstance(old, dict) and isinstance(new, dict):
        return all(key in new and _is_within(value, new[key]) for key, value in old.items())
    return bool(old == new)


def _schemas(chunks: list[Chunk]) -> tuple[list[ColumnsByName], list[int]]:
    """Sets of columns that hold all of one policy's chunks, and for each chunk the index of its set.

    There are several only if no type holds some column.
    """
    fits_float = _fits_float(chunks)
    schemas: list[ColumnsByName] = []
    index_of: dict[tuple[Column, ...], int] = {}
    for columns in dict.fromkeys(tuple(chunk.footer.columns.values()) for chunk in chunks):
        by_name = {column.name: column for column in columns}
        for index, schema in enumerate(schemas):
            if (merged := merge_columns(schema, by_name, fits_float)) is not None:
                schemas[index], index_of[columns] = merged, index
                break
        else:
            index_of[columns] = len(schemas)
            schemas.append(by_name)
    first, *others = schemas
    if others:
        pairs = ((first[name], other[name]) for other in others for name in first.keys() & other.keys())
        clashing = sorted({a.name for a, b in pairs if merge_column(a, b, fits_float) is None})
        message = (
            f"The columns {clashing} of policy {chunks[0].policy_id!r} have types that fit no one schema, so its files "
            f"have {len(schemas)}. Nothing is lost. Read them with rlrecord.open, or compact the sources apart."
        )
        warnings.warn(message, RLRecordWarning, stacklevel=2)
    return schemas, [index_of[tuple(chunk.footer.columns.values())] for chunk in chunks]


def _fits_float(chunks: list[Chunk]) -> FitsFloat:
    return functools.cache(lambda name: are_exact_as_floats(_64_bit_ints(chunks, name)))


def _64_bit_ints(chunks: list[Chunk], name: str) -> Iterator[Array]:
    """The column's values in each chunk that stores it as 64-bit ints."""
    for chunk in chunks:
        column = chunk.footer.columns.get(name)
        if column is not None and column.has_64_bit_ints:
            yield column.codec.flat_values(column, chunk.arrow([name])[name].drop_null())
