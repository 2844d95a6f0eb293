"""Which files and row groups the parts of one segment go to, and under which columns."""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from rlrecord.format.columns import Column, columns_of, merge_columns
from rlrecord.format.encode import EncodedPart
from rlrecord.format.footer import Footer, PartEntry
from rlrecord.format.layout import Layout
from rlrecord.storage.files.location import policy_folder

#: Of values before compression, as are the sizes below.
MAX_FILE_BYTES = 64 * 2**20
ROW_GROUP_BYTES = 8 * 2**20
# Images fill a row group in so few rows that its fixed costs would outweigh them.
_IMAGE_FACTOR = 3
# An env's rewards may be ints in one batch and floats in the next.
_ALWAYS_FLOAT = ("rewards", "prev_rewards")

#: For each policy's folder, the columns of its latest file.
KnownColumns = Mapping[str, Mapping[str, Column]]


class Slot(NamedTuple):
    """One part, without its values."""

    #: With 0 for its layout's index.
    entry: PartEntry
    layout: Layout
    #: Its bytes, uncompressed.
    size: int
    #: What a `Load` finds the values by.
    holder: Any


Load = Callable[[list[Slot]], Iterable[EncodedPart]]


class PlannedFile(NamedTuple):
    #: Its path inside the dataset.
    target: str
    footer: Footer
    groups: list[list[Slot]]


def plan_files(
    segment: str,
    description: Mapping[str, Any],
    slots: list[Slot],
    load: Load,
    known: KnownColumns,
    newest_apart: int = 0,
) -> list[PlannedFile]:
    """One file for each policy, and one more wherever a column changes to a type that cannot be shared.

    Args:
        description: The writer, and what it knew of the run and the policies.
        newest_apart: So many of the last iterations each begin a row group.
    """
    by_policy: dict[Any, list[Slot]] = {}
    for slot in slots:
        if slot.entry.rows:
            by_policy.setdefault(slot.layout.policy_id, []).append(slot)
    plans = [
        (policy_id, *plan)
        for policy_id, own in by_policy.items()
        for plan in _by_columns(own, load, known.get(policy_folder(policy_id)))
    ]
    # Parts without rows need no column, so the first file lists them all, whatever their policy.
    empty = [slot for slot in slots if not slot.entry.rows]
    if empty and not plans:
        layout = empty[0].layout
        plans = [(layout.policy_id, dict(known.get(policy_folder(layout.policy_id)) or columns_of(layout)), [])]
    files: list[PlannedFile] = []
    counts: dict[str, int] = {}
    for policy_id, columns, own in plans:
        folder = policy_folder(policy_id)
        # Some file systems take two folders that differ in case for one.
        count = counts[folder.lower()] = counts.get(folder.lower(), -1) + 1
        name = f"{segment}_{count:04}.parquet" if count else f"{segment}.parquet"
        groups = _row_groups(own, [] if files else empty, newest_apart)
        files.append(PlannedFile(f"{folder}/{name}", _footer(segment, description, policy_id, columns, groups), groups))
    return files


def _by_columns(
    slots: list[Slot], load: Load, known: Mapping[str, Column] | None
) -> list[tuple[dict[str, Column], list[Slot]]]:
    fits_float = functools.cache(functools.partial(_fits_float, slots, load))
    plans: list[tuple[dict[str, Column], list[Slot]]] = []
    seen: set[Layout] = set()
    for slot in slots:
        if slot.layout not in seen:
            own = columns_of(slot.layout)
            for name in _ALWAYS_FLOAT:
                if name in own and (own[name].encoding, own[name].stored) == ("scalar", "int64") and fits_float(name):
                    own[name] = replace(own[name], stored="float64")
            if plans and (merged := merge_columns(plans[-1][0], own, fits_float)) is not None:
                plans[-1] = (merged, plans[-1][1])
            else:
                inherited = merge_columns(known, own, fits_float) if known and not plans else None
                plans.append((inherited or own, []))
                seen.clear()
            seen.add(slot.layout)
        plans[-1][1].append(slot)
    return plans


def _fits_float(slots: list[Slot], load: Load, name: str) -> bool:
    def is_wide_int(slot: Slot) -> bool:
        index = slot.layout.index.get(name)
        return index is not None and slot.layout.leaves[index].form.dtype in ("int64", "uint64")

    for part in load(list(filter(is_wide_int, slots))):
        index = part.layout.index[name]
        for buffer in part.buffers[index][-1:]:
            ints = np.frombuffer(buffer, part.layout.leaves[index].form.dtype)
            if len(ints) and not -(2**53) <= int(ints.min()) <= int(ints.max()) <= 2**53:
                return False
    return True


def _footer(
    segment: str, description: Mapping[str, Any], policy_id: Any, columns: dict[str, Column], groups: list[list[Slot]]
) -> Footer:
    layouts: dict[Layout, int] = {}

    def entry_of(slot: Slot) -> PartEntry:
        index = layouts.setdefault(slot.layout, len(layouts))
        return slot.entry._replace(layout=index) if index else slot.entry

    entries = [list(map(entry_of, group)) for group in groups]
    writer_id = description.get("writer_id") or segment.partition("-")[2].partition("-")[0]
    policy = description.get("policies", {}).get(str(policy_id), {})
    return Footer(writer_id, segment, policy_id, description.get("run", {}), policy, columns, list(layouts), entries)


def _row_groups(slots: list[Slot], empty: list[Slot], newest_apart: int) -> list[list[Slot]]:
    changes = [
        index for index in range(1, len(slots)) if slots[index].entry.iteration != slots[index - 1].entry.iteration
    ]
    apart = {id(slots[index]) for index in changes[len(changes) - min(newest_apart, len(changes)) :]}
    groups: list[list[Slot]] = [[]]
    size = 0
    for slot in sorted([*slots, *empty], key=lambda slot: slot.entry[:2]) if empty else slots:
        if slot.entry.rows:
            limit = ROW_GROUP_BYTES * (_IMAGE_FACTOR if slot.layout.images else 1)
            if size and (size + slot.size > limit or id(slot) in apart):
                groups.append([])
                size = 0
            size += max(slot.size, 1)
        groups[-1].append(slot)
    return groups
