"""What a footer may claim. A checksum shows that a footer is as it was written, not that it is sane.

Everything that later sizes an allocation or a recursion is checked here, before any value is read.
A failed check raises `ValueError`.
"""

import functools
import math
from collections.abc import Iterable
from typing import Any

from rlrecord.format.codecs import CODECS
from rlrecord.format.columns import Column
from rlrecord.format.dtypes import parse_dtype
from rlrecord.format.footer import Footer
from rlrecord.format.layout import Layout
from rlrecord.format.objects.values import MAX_DEPTH

MAX_FOOTER_BYTES = 128 * 2**20
#: A writer seals at this many parts, which keeps its footers well below the limit.
MAX_PARTS = 200_000
MAX_GROUP_ROWS = MAX_ROW_BYTES = 2**31 - 1
#: A row group's column may decode to this much, or to `MAX_EXPANSION` times the size of its file if that is more.
FREE_BYTES = 2**30
#: This is twice the compression ratio that zstd can reach.
MAX_EXPANSION = 2**16

_MAX_DIMENSIONS = 64


def check_footer(footer: Footer, file_size: int) -> None:
    if not all(type(text) is str for text in (footer.writer_id, footer.segment)):
        raise ValueError("its writer and segment are not text")
    if type(footer.policy_id) not in (str, int):
        raise ValueError("its policy is neither text nor a number")
    columns = tuple(footer.columns.values())
    _check_columns(columns)
    if not footer.row_groups or not all(footer.row_groups):
        raise ValueError("it has a row group without parts")
    layouts_with_rows: set[int] = set()
    for group in footer.row_groups:
        batch_ids, positions, parts, layouts, rows, kinds, env_steps, phases, iterations, times, agents, _, sliced = (
            zip(*group, strict=True)
        )
        for index, count in filter(None, sliced):
            _check_counts((index, count - 1 - index), 2**63 - 1, "a slice's place")
        _check_counts((*batch_ids, *positions, *parts, *times), 2**63 - 1, "a batch's number or time")
        _check_counts({*env_steps, *iterations} - {None}, 2**63 - 1, "an iteration or a count of steps")
        _check_counts(layouts, len(footer.layouts) - 1, "a layout's index")
        _check_counts((*rows, sum(rows)), MAX_GROUP_ROWS, "a count of rows")
        if set(map(type, (*kinds, *phases))) != {str} or set(map(type, agents)) != {list}:
            raise ValueError("a part has no kind, phase or agents")
        check_decoded_size(8 * sum(rows), file_size)
        layouts_with_rows.update(layout for layout, count in zip(layouts, rows, strict=True) if count)
    for index, layout in enumerate(footer.layouts):
        _check_layout(layout, columns if index in layouts_with_rows else None)


def check_decoded_size(claimed: int, file_size: int) -> None:
    """Refuses a column of a row group that would decode to far more bytes than its file can hold."""
    if claimed > (limit := max(FREE_BYTES, MAX_EXPANSION * file_size)):
        raise ValueError(f"it claims a column of {claimed:,} bytes, and the limit for a file of its size is {limit:,}")


def _check_counts(counts: Iterable[Any], limit: int, what: str) -> None:
    distinct = set(counts)
    if distinct and (set(map(type, distinct)) != {int} or min(distinct) < 0 or max(distinct) > limit):
        raise ValueError(f"{what} is not a whole number from 0 to {limit:,}")


@functools.lru_cache(maxsize=256)
def _check_columns(columns: tuple[Column, ...]) -> None:
    for column in columns:
        if column.encoding not in CODECS or column.per not in ("step", "sequence"):
            raise ValueError(f"column {column.name!r} has an unknown encoding")
        if not 0 < len(column.path) <= MAX_DEPTH + 1 or len(column.nesting) != len(column.path) - 1:
            raise ValueError(f"column {column.name!r} is not nested 0 to {MAX_DEPTH} levels deep")
        for dtype in (column.dtype, column.stored):
            _check_row(column.name, dtype, column.shape, holds_objects=column.holds_objects)


@functools.lru_cache(maxsize=256)
def _check_layout(layout: Layout, columns: tuple[Column, ...] | None) -> None:
    """Checks a layout, also against the file's columns. Those are None if only parts without rows have it."""
    by_name = {column.name: column for column in columns or ()}
    for leaf in layout.leaves:
        form = leaf.form
        if len(leaf.path) > MAX_DEPTH + 1:
            raise ValueError(f"a layout is nested more than {MAX_DEPTH} levels deep")
        holds_objects = any(codec.holds_objects and codec.takes(form) for codec in CODECS.values())
        _check_row(leaf.name, form.dtype, form.shape, holds_objects=holds_objects)
        if columns is not None and form.per != "part":
            column = by_name.get(leaf.name)
            if column is None or (form.is_array and not column.is_ragged and form.shape != column.shape):
                raise ValueError(f"a layout disagrees with column {leaf.name!r}")


def _check_row(name: str, dtype: str, shape: tuple[int, ...], *, holds_objects: bool) -> None:
    """Refuses a dtype and shape that no row can have."""
    # Bytes from a file must never be taken for pointers.
    if parse_dtype(dtype).hasobject and not holds_objects:
        raise ValueError(f"column {name!r} claims to hold Python objects")
    sizes = shape[1:] if shape[:1] == (-1,) else shape
    if len(shape) > _MAX_DIMENSIONS:
        raise ValueError(f"column {name!r} has more than {_MAX_DIMENSIONS} dimensions")
    _check_counts(sizes, MAX_ROW_BYTES, f"a dimension of column {name!r}")
    if parse_dtype(dtype).itemsize * math.prod(filter(None, sizes)) > MAX_ROW_BYTES:
        raise ValueError(f"a row of column {name!r} is over {MAX_ROW_BYTES:,} bytes")
