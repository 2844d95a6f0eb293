"""A dataset's selection as plain data, which is how a `Dataset` is pickled, also into RLlib's checkpoints.

Checkpoints outlive releases, so this dict is a stored format: it names no class of rlrecord, and keys may be
added to it, but none may change.

    name                                 what was opened, for messages
    policies, agents, phases, iterations the wanted ones, or None for all
    runs                                 the same; the first release's pickles lack this key
    unwanted_parts                       see `Selection`; the first release's pickles lack this key
    sources                              for each file, and for each policy in each journal, in the scan's order:
        location, size                   see `Location.to_plain`; the size of a file
        footer                           a file's Parquet footer, as one without wanted rows may be deleted; else None
        journal                          see `Segment.to_plain`, since a journal is removed once sealed; else None
        left_out                         see `Segment.left_out`; the first release's pickles lack this key
        dataset                          see `dataset_ids.py`; the first release's pickles lack this key
        policy                           the policy's id as text
        groups                           which row groups of a file could be read
        kept                             a bit for each of those rows, in written order; None without a filter on rows
"""

from typing import Any

import numpy as np

from rlrecord.dataset.chunk import Chunk, KeptRows, Selection
from rlrecord.dataset.dataset_ids import dataset_id, with_dataset_ids
from rlrecord.dataset.scan import Scan
from rlrecord.storage.file_plan import PlannedPart
from rlrecord.storage.files.location import Location
from rlrecord.storage.footers import Source
from rlrecord.storage.journal.segment import Segment, SegmentFile
from rlrecord.storage.parquet.reading import ParquetFile, footer_bytes

_BY_CONTEXT = ("policies", "agents", "phases", "iterations", "runs")


def scan_to_plain(scan: Scan) -> dict[str, Any]:
    """The dict that the module's docstring describes. Filters on rows are applied, and only their result is kept."""

    def is_wanted(part: PlannedPart) -> bool:
        return scan.selection.wants_policy(part.layout.policy_id) and scan.selection.wants(part.entry)

    by_source: dict[tuple[Location, str], list[Chunk]] = {}
    for source, group in scan.groups:
        chunk = Chunk(source, group, Selection(row_filters=scan.selection.row_filters))
        by_source.setdefault((source.location, str(chunk.policy_id)), []).append(chunk)
    sources, journals = [], {}
    for (location, policy), chunks in by_source.items():
        source = chunks[0].source
        # A union may have one journal's policies as they were at different times.
        if isinstance(source, SegmentFile) and source.segment not in journals:
            journals[source.segment] = source.segment.to_plain(is_wanted)
        masks = (np.ones(chunk.rows, bool) if chunk.mask is None else chunk.mask for chunk in chunks)
        sources.append(
            {
                "location": location.to_plain(),
                "size": source.size,
                "footer": footer_bytes(source.metadata) if isinstance(source, ParquetFile) else None,
                "journal": journals[source.segment] if isinstance(source, SegmentFile) else None,
                "left_out": list(source.segment.left_out) if isinstance(source, SegmentFile) else [],
                "dataset": dataset_id(source.footer),
                "policy": policy,
                "groups": [chunk.group for chunk in chunks],
                "kept": np.packbits(np.concatenate([*masks])).tobytes() if scan.selection.row_filters else None,
            }
        )
    wanted = {key: None if (ids := getattr(scan.selection, key)) is None else list(ids) for key in _BY_CONTEXT}
    return {"name": scan.name, **wanted, "unwanted_parts": sorted(scan.selection.unwanted_parts), "sources": sources}


def scan_from_plain(plain: dict[str, Any]) -> Scan:
    """The scan that `scan_to_plain` was given. No file is touched until its rows are read."""
    groups: list[tuple[Source, int]] = []
    bits: dict[Any, Any] = {}
    dataset_ids: dict[int, str] = {}
    for entry in plain["sources"]:
        chunks = _chunks_of(entry)
        groups += [(chunk.source, chunk.group) for chunk in chunks]
        if entry.get("dataset"):
            dataset_ids |= dict.fromkeys((id(chunk.footer) for chunk in chunks), entry["dataset"])
        if entry["kept"] is not None:
            kept = np.unpackbits(np.frombuffer(entry["kept"], np.uint8))
            masks = np.split(kept, np.cumsum([chunk.rows for chunk in chunks]))  # The last is the bytes' padding.
            bits |= {chunk.key: np.packbits(mask) for chunk, mask in zip(chunks, masks, strict=False) if mask.any()}
    is_filtered = any(entry["kept"] is not None for entry in plain["sources"])
    wanted = {key: plain.get(key) for key in _BY_CONTEXT}
    groups = with_dataset_ids(groups, lambda footer: dataset_ids.get(id(footer), dataset_id(footer)))
    selection = Selection(unwanted_parts=frozenset(plain.get("unwanted_parts", ())))
    return Scan(groups, selection, plain["name"]).narrow(**wanted, row_filter=KeptRows(bits) if is_filtered else None)


def _chunks_of(entry: dict[str, Any]) -> list[Chunk]:
    """A source's row groups. Another release may group a journal's rows otherwise, in the same order."""
    location = Location.from_plain(entry["location"])
    if entry["journal"] is None:
        sealed = ParquetFile.from_footer(location, entry["size"], entry["footer"])
        return [Chunk(sealed, group) for group in entry["groups"]]
    files = Segment.from_plain(location, *entry["journal"]).without(entry.get("left_out", ())).files()
    of_policy = [file for file in files if str(file.footer.policy_id) == entry["policy"]]
    return [Chunk(file, group) for file in of_policy for group in range(len(file.groups))]
