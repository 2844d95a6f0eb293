"""Dividing files among tasks without cutting a trajectory whose steps still have to be counted."""

import contextlib

from rlrecord.interchange.files import SourceFile, by_series
from rlrecord.interchange.rllib_files.columns.column_types import TypePlan
from rlrecord.interchange.rllib_files.parsing.problems import Problems
from rlrecord.interchange.rllib_files.parsing.reading import read_source_records

_TASKS_PER_CPU = 4


def divide(files: list[SourceFile], cpus: int, max_line_bytes: int) -> list[list[SourceFile]]:
    """Files that may continue each other stay together and in order, unless they hold `t` themselves."""
    share_bytes = sum(file.size for file in files) / (cpus * _TASKS_PER_CPU)
    shares: list[list[SourceFile]] = []
    for series in by_series(files):
        may_cut = len(series) > 1 and _has_t(series[0], max_line_bytes)
        shares.append([])
        size = 0
        for file in series:
            if may_cut and shares[-1] and size >= share_bytes:
                shares.append([])
                size = 0
            shares[-1].append(file)
            size += file.size
    return shares


def _has_t(file: SourceFile, max_line_bytes: int) -> bool:
    records = read_source_records(file, TypePlan(), Problems(skip_bad=True), max_line_bytes, lambda _: None)
    with contextlib.closing(records):
        first = next(records, None)
    return first is not None and all(("t",) in steps.leaves for steps in first.record.policies.values())
