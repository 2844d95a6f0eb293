"""Which files and row groups the parts of one segment go to, and under which columns."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rlrecord.common.arrays import Array
from rlrecord.format.assemble import assemble
from rlrecord.format.columns import Column, are_exact_as_floats, columns_of, merge_columns
from rlrecord.format.encode import EncodedPart
from rlrecord.format.footer import Footer, PartEntry
from rlrecord.format.layout import Layout
from rlrecord.format.renders import RENDER
from rlrecord.format.slices import cut_part
from rlrecord.storage.files.location import policy_folder, writer_of
from rlrecord.storage.parquet.image_pages import Page, PagedBuffers

#: The sizes here count values before compression.
MAX_FILE_BYTES = 64 * 2**20
ROW_GROUP_BYTES = SLICE_BYTES = 8 * 2**20
# Images fill a row group in so few rows that its fixed costs would outweigh them.
_IMAGE_FACTOR = 3
# An env's rewards may be ints in one batch and floats in the next.
_ALWAYS_FLOAT = ("rewards", "prev_rewards")

#: For each policy's folder, the columns of its latest file.
PreviousColumns = dict[str, Mapping[str, Column]]


class PlannedPart(NamedTuple):
    """One part as files are planned: all that is known of it without loading its values."""

    #: Its entry in the footer, with 0 for its layout's index.
    entry: PartEntry
    layout: Layout
    #: Its bytes, uncompressed.
    size: int
    #: Where a `Load` finds the values: a journal's record, or the encoded part itself.
    stored_in: Any


#: Gives the values of these parts, in order.
Load = Callable[[list[PlannedPart]], Iterable[EncodedPart]]


@dataclass
class PlannedFile:
    """One file that a segment will become, with the parts of each of its row groups."""

    #: Its path inside the dataset.
    target: str
    footer: Footer
    groups: list[list[PlannedPart]]
    load: Load

    @property
    def value_bytes(self) -> int:
        return sum(part.size for group in self.groups for part in group)

    def assemble(self, group: int, names: Collection[str]) -> dict[str, pa.Array | list[Page]]:
        """A row group's columns for its file. One that every part has in pages already is given as those."""
        parts = list(self.load(self.groups[group]))
        pages = {name: _pages_of(column, parts) for name, column in self.footer.columns.items()}
        arrays = assemble(self.footer, group, parts, [name for name in names if not pages.get(name)])
        return {name: pages.get(name) or arrays[name] for name in names}


def in_slices(parts: Iterable[EncodedPart]) -> list[EncodedPart]:
    """A batch's parts in flat buffers, with slices in place of each that is too large for one row group."""
    slices: list[EncodedPart] = []
    for part in map(EncodedPart.as_bytes, parts):
        slices += cut_part(part, SLICE_BYTES * _factor(part.layout)) if is_large(part.layout, part.size) else [part]
    return slices


def is_large(layout: Layout, size: int) -> bool:
    """Whether a part is to be sliced. That takes a later format version, so one that is a little too large is not."""
    return size > 2 * SLICE_BYTES * _factor(layout)


def plan_files(
    segment: str,
    description: Mapping[str, Any],
    parts: list[PlannedPart],
    load: Load,
    previous: PreviousColumns,
    newest_apart: int = 0,
    taken: Collection[str] = (),
) -> list[PlannedFile]:
    """A file for each policy, and more where a column changes to a type that cannot be shared or slices overfill one.

    Args:
        description: The writer, its `max_file_bytes`, and what it knew of the run and the policies.
        previous: The columns that each policy's first file keeps, if it can, so that the schema stays the same.
        newest_apart: How many of the newest iterations get their own row group, so that reading one skips the rest.
        taken: The paths, inside the dataset, of files that the segment has already.
    """
    by_policy: dict[Any, list[PlannedPart]] = {}
    for part in parts:
        if part.entry.rows:
            by_policy.setdefault(part.layout.policy_id, []).append(part)
    plans = [
        (policy_id, columns, file_parts)
        for policy_id, policy_parts in by_policy.items()
        for columns, alike in _split_by_columns(policy_parts, load, previous.get(policy_folder(policy_id)))
        for file_parts in _split_by_size(alike, description.get("max_file_bytes", MAX_FILE_BYTES))
    ]
    # Parts without rows need no column, so the first file lists them all, whatever their policy.
    empty = [part for part in parts if not part.entry.rows]
    if empty and not plans:
        layout = empty[0].layout
        plans = [(layout.policy_id, dict(previous.get(policy_folder(layout.policy_id)) or columns_of(layout)), [])]
    writer_id, run = description.get("writer_id") or writer_of(segment), description.get("run", {})
    files: list[PlannedFile] = []
    # Some file systems take two folders that differ in case for one.
    used = {target.lower() for target in taken}
    for policy_id, columns, file_parts in plans:
        names = (f"{segment}_{count:04}.parquet" if count else f"{segment}.parquet" for count in itertools.count())
        target = next(path for name in names if (path := f"{policy_folder(policy_id)}/{name}").lower() not in used)
        used.add(target.lower())
        groups = _row_groups(file_parts, [] if files else empty, newest_apart)
        policy = description.get("policies", {}).get(str(policy_id), {})
        footer = Footer(writer_id, segment, policy_id, run, policy, columns, *_layouts_and_entries(groups))
        files.append(PlannedFile(target, footer, groups, load))
    return files


def _pages_of(column: Column, parts: list[EncodedPart]) -> list[Page] | None:
    """A column's pages, if it has no nulls and all of its values are in pages."""
    if column.follows or column.per != "step":
        return None
    pages: list[Page] = []
    for part in filter(attrgetter("rows"), parts):
        index = part.layout.stored_index.get(column.name)
        if index is None or not isinstance(buffers := part.buffers[index], PagedBuffers):
            return None
        pages += buffers.pages
    return pages


def _split_by_columns(
    parts: list[PlannedPart], load: Load, previous: Mapping[str, Column] | None
) -> Iterator[tuple[dict[str, Column], list[PlannedPart]]]:
    """One policy's parts in runs that can share a file, each as `(the file's columns, its parts)`."""
    fits_float = functools.cache(lambda name: are_exact_as_floats(_64_bit_ints(parts, load, name)))
    columns, start = dict(previous or {}), 0
    seen: set[Layout] = set()
    for index, part in enumerate(parts):
        if part.layout not in seen:
            needed = columns_of(part.layout)
            for column in filter(None, map(needed.get, _ALWAYS_FLOAT)):
                if column.codec.is_scalar and column.stored == "int64" and fits_float(column.name):
                    needed[column.name] = replace(column, stored="float64")
            merged = merge_columns(columns, needed, fits_float) if index or previous else needed
            if merged is None and index:
                yield columns, parts[start:index]
                start, seen = index, set()
            columns = merged or needed
            seen.add(part.layout)
    yield columns, parts[start:]


def _split_by_size(parts: list[PlannedPart], file_bytes: int) -> Iterator[list[PlannedPart]]:
    """These parts in files of about the same size. Only a large batch overfills a segment, so only slices begin one."""
    total = sum(part.size for part in parts)
    share = total / max(1, -(-total // file_bytes))
    start = size = files = 0
    for index, part in enumerate(parts):
        if part.entry.sliced and index > start and size + part.size / 2 > share * (files + 1):
            yield parts[start:index]
            start, files = index, files + 1
        size += part.size
    yield parts[start:]


def _64_bit_ints(parts: list[PlannedPart], load: Load, name: str) -> Iterator[Array]:
    """The values of each leaf of this name that has 64-bit ints. No other part is loaded."""

    def dtype_in(layout: Layout) -> str | None:
        return layout.leaves[layout.index[name]].form.dtype if name in layout.index else None

    for part in load([part for part in parts if dtype_in(part.layout) in ("int64", "uint64")]):
        if buffers := part.buffers[part.layout.index[name]]:
            yield np.frombuffer(buffers[-1], dtype_in(part.layout))


def _layouts_and_entries(groups: list[list[PlannedPart]]) -> tuple[list[Layout], list[list[PartEntry]]]:
    """A file's distinct layouts, and each row group's footer entries, which refer to those by index."""
    layouts: dict[Layout, int] = {}

    def entry_of(part: PlannedPart) -> PartEntry:
        index = layouts.setdefault(part.layout, len(layouts))
        return part.entry._replace(layout=index) if index else part.entry

    entries = [list(map(entry_of, group)) for group in groups]
    return list(layouts), entries


def _row_groups(parts: list[PlannedPart], empty: list[PlannedPart], newest_apart: int) -> list[list[PlannedPart]]:
    """The parts in row groups of a limited size, with the empty ones where they were written among them."""
    firsts = [part for before, part in itertools.pairwise(parts) if part.entry.iteration != before.entry.iteration]
    begin_a_group = set(map(id, firsts[::-1][:newest_apart]))
    groups: list[list[PlannedPart]] = [[]]
    size = 0
    for part in sorted([*parts, *empty], key=attrgetter("entry.key")) if empty else parts:
        if part.entry.rows:
            if size and (size + part.size > ROW_GROUP_BYTES * _factor(part.layout) or id(part) in begin_a_group):
                groups.append([])
                size = 0
            size += max(part.size, 1)
        groups[-1].append(part)
    return groups


def _factor(layout: Layout) -> int:
    return _IMAGE_FACTOR if layout.images or RENDER in layout.index else 1
