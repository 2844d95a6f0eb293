"""One scan of the rows that any of several scans selects.

A segment's name is unique and its parts never change. So a part is known by its segment and its key there, by whichever
path it was reached, and whether it was read from a journal or from the files that were sealed from that.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from rlrecord.common.arrays import Array
from rlrecord.dataset.chunk import Chunk, KeptRows, PartId, Selection
from rlrecord.dataset.dataset_ids import dataset_id, dataset_name, folder_of, with_dataset_ids
from rlrecord.dataset.scan import Scan, scan_order
from rlrecord.errors import QueryError
from rlrecord.storage.footers import Source

#: For each selected part, a packed bit for each of its rows, or None if all are selected.
_SelectedParts = dict[PartId, Array | None]


def unite(scans: Sequence[Scan]) -> Scan:
    """Each selected row once, in the order of any scan. Steps of different datasets never share an episode."""
    if len(scans) == 1:
        return scans[0]
    ids = _dataset_ids(scans)
    groups = with_dataset_ids(_each_part_once(scans), lambda footer: ids[footer.segment])
    groups.sort(key=lambda group: (scan_order(group[0]), group[1]))
    name = ", ".join(dict.fromkeys(scan.name for scan in scans))
    if all(scan.selection == Selection() for scan in scans):
        return Scan(groups, name=name)
    return Scan(groups, _selection(groups, _widest(scans), _selected_parts(scans)), name)


def _dataset_ids(scans: Sequence[Scan]) -> dict[str, str]:
    """By segment, the id of its dataset in the union.

    What one scan has as one dataset stays one. It is also the dataset of an earlier scan with which it shares a segment
    or a folder.
    """
    known: dict[Any, str] = {}  # By a segment's name, and by a folder with the name that it came under.
    for scan in scans:
        by_old_id: dict[str, list[Source]] = {}
        for source in {id(source): source for source, _ in scan.groups}.values():
            by_old_id.setdefault(dataset_id(source.footer), []).append(source)
        for sources in by_old_id.values():
            keys = [(source.footer.segment, (folder_of(source), dataset_name(source))) for source in sources]
            shared = next((known[key] for pair in keys for key in pair if key in known), None)
            # The journal of a dataset at a URL lies in a spool, whose name means nothing to its user.
            name = dataset_name(min(sources, key=lambda source: source.is_journal))
            new_id = shared or _unused(name, set(known.values()))
            for segment, folder in keys:
                known.setdefault(folder, known.setdefault(segment, known.get(folder, new_id)))
    footers = [source.footer for scan in scans for source, _ in scan.groups]
    is_one = len(set(known.values())) == 1
    return {footer.segment: dataset_id(footers[0]) if is_one else known[footer.segment] for footer in footers}


def _unused(name: str, taken: set[str]) -> str:
    numbered = (f"{name} ({number})" for number in itertools.count(2))
    return next(each for each in itertools.chain([name], numbered) if each not in taken)


def _each_part_once(scans: Sequence[Scan]) -> list[tuple[Source, int]]:
    """Row groups that hold all the scans' parts, selected or not. Each segment comes from the scan with most of it."""
    by_segment: dict[str, dict[int, list[Chunk]]] = {}
    for number, scan in enumerate(scans):
        for source, group in scan.groups:
            by_segment.setdefault(source.footer.segment, {}).setdefault(number, []).append(Chunk(source, group))
    groups = []
    for by_scan in by_segment.values():
        held: set[tuple[int, int]] = set()
        fullest_first = sorted(by_scan.values(), key=lambda chunks: -sum(len(chunk.all_entries) for chunk in chunks))
        for chunk in itertools.chain.from_iterable(fullest_first):
            if held.isdisjoint(entry.key for entry in chunk.all_entries):
                held.update(entry.key for entry in chunk.all_entries)
                groups.append((chunk.source, chunk.group))
            elif any(entry.rows and entry.key not in held for entry in chunk.all_entries):
                raise QueryError(
                    f"Two of the datasets each have a different share of {chunk.source.location}, as they were opened "
                    "while it was being written or sealed. Open them again."
                )
    return groups


def _widest(scans: Sequence[Scan]) -> Selection:
    """The conditions on context that the rows of all the scans meet."""

    def any_of(conditions: Iterable[frozenset[Any] | None]) -> frozenset[Any] | None:
        sets = list(conditions)
        return None if None in sets else frozenset().union(*filter(None, sets))

    selections = [scan.selection for scan in scans]
    has_agent_filter = any(selection.agents is not None for selection in selections)
    return Selection(
        any_of(selection.policies for selection in selections),
        any_of(map(_named_agents, scans)) if has_agent_filter else None,
        any_of(selection.phases for selection in selections),
        any_of(selection.iterations for selection in selections),
        runs=any_of(selection.runs for selection in selections),
    )


def _named_agents(scan: Scan) -> frozenset[str] | None:
    """The agents with selected rows, or None if some of those rows name no agent."""
    entries = (entry for chunk in scan.chunks for entry in chunk.entries)
    if scan.selection.agents is None and any(None in entry.agents or not entry.agents for entry in entries):
        return None
    return frozenset(map(str, scan.agents))


def _selected_parts(scans: Sequence[Scan]) -> _SelectedParts:
    selected: _SelectedParts = {}
    for scan in scans:
        for source, group in scan.groups:
            chunk = Chunk(source, group, scan.selection)
            wanted = chunk.wanted_parts()
            mask = chunk.mask if any(wanted) else None
            stops = itertools.accumulate(entry.rows for entry in chunk.all_entries)
            for entry, stop in itertools.compress(zip(chunk.all_entries, stops, strict=True), wanted):
                part = chunk.part_id(entry)
                rows = None if mask is None else mask[stop - entry.rows : stop]
                # A filter on rows keeps no part that is without rows.
                if rows is None or (rows.all() and (entry.rows or not scan.selection.row_filters)):
                    selected[part] = None
                elif rows.any() and (earlier := selected.get(part, 0)) is not None:
                    selected[part] = np.packbits(rows) | earlier
    return selected


def _selection(groups: Sequence[tuple[Source, int]], widest: Selection, selected: _SelectedParts) -> Selection:
    """`widest`, narrowed to the selected parts, so that footers still tell the policies and the columns that remain."""
    chunks = [Chunk(source, group, widest) for source, group in groups]
    wanted = (
        chunk.part_id(entry)
        for chunk in chunks
        for entry in itertools.compress(chunk.all_entries, chunk.wanted_parts())
    )
    selection = widest._replace(unwanted_parts=frozenset(part for part in wanted if part not in selected))
    if all(bits is None for bits in selected.values()):
        return selection
    kept = {}
    for chunk in chunks:
        parts = [(chunk.part_id(entry), entry.rows) for entry in chunk.all_entries]
        if any(part in selected for part, _ in parts):
            masks = [
                np.full(rows, part in selected)
                if (bits := selected.get(part)) is None
                else np.unpackbits(bits, count=rows)
                for part, rows in parts
            ]
            kept[chunk.key] = np.packbits(np.concatenate(masks))
    return selection._replace(row_filters=(KeptRows(kept),))
