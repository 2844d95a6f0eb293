"""What a saved dataset's footers say of where it came from."""

import itertools
import time
from collections.abc import Iterable, Sequence
from typing import Any

from rlrecord.dataset.chunk import Chunk
from rlrecord.dataset.scan import Scan
from rlrecord.dataset.trajectories import unfiltered
from rlrecord.dataset.trajectories.index import Trajectories
from rlrecord.format.footer import DERIVED_FROM, Footer
from rlrecord.jobs.saving.views import Edit
from rlrecord.jobs.sources import datasets_of

#: The facts of a run that count a conversion's files and steps, which a copy does not have.
_OF_CONVERSION = ("converted_from", "converted_share")
#: Every footer has the list, so it stays short.
_MOST_SOURCES = 32


def describe_selection(scan: Scan, index: Trajectories) -> dict[str, Any]:
    """The sources and the selection of a save. Of a filter on values, a scan keeps only the result."""
    selection, sources = scan.selection, datasets_of(scan.sources) or [scan.name]
    by_context = {name: getattr(selection, name) for name in ("runs", "policies", "agents", "phases")}
    told: dict[str, Any] = {name: sorted(wanted) for name, wanted in by_context.items() if wanted is not None}
    if selection.iterations is not None:
        told["iterations"] = _spans(selection.iterations)
    if scan.rows < Scan(scan.groups, selection._replace(row_filters=(), unwanted_parts=frozenset())).rows:
        told["by_values"] = True
    more = [f"and {len(sources) - _MOST_SOURCES:,} more"] if len(sources) > _MOST_SOURCES else []
    return {
        "saved_at": time.time_ns() // 1000,
        "sources": sources[:_MOST_SOURCES] + more,
        "source_steps": sum(source.footer.group_rows[group] for source, group in scan.groups),
        "selection": told,
        "selected_steps": scan.rows,
        "left_gaps": unfiltered.may_cut(scan) and bool(index.missing.any()),
    }


def describe_columns(chunks: Sequence[Chunk], edits: Sequence[Edit]) -> dict[str, list[str]]:
    """The names of the columns that a save added, replaced or removed in any of its chunks."""
    names: dict[str, set[str]] = {"added": set(), "replaced": set(), "removed": set()}
    for chunk, edit in zip(chunks, edits, strict=True):
        names["added"] |= edit.new.keys() - chunk.footer.columns.keys()
        names["replaced"] |= edit.new.keys() & chunk.footer.columns.keys()
        names["removed"].update(edit.removed)
    return {verb: sorted(of_verb) for verb, of_verb in names.items()}


def run_after(footer: Footer, save: dict[str, Any]) -> dict[str, Any]:
    """What a copy says of its run."""
    run = {key: value for key, value in footer.run.items() if key not in _OF_CONVERSION}
    return run | {DERIVED_FROM: [*footer.saves, save]}


def _spans(numbers: Iterable[int]) -> list[list[int]]:
    """The first and the last of each run of consecutive numbers."""
    runs = (list(run) for _, run in itertools.groupby(enumerate(sorted(numbers)), lambda item: item[1] - item[0]))
    return [[run[0][1], run[-1][1]] for run in runs]
