"""Files that may continue each other, and dividing them among tasks without cutting a trajectory that lacks `t`."""

import contextlib
import re

from rlrecord.interchange.files import FileSeries, SourceFile
from rlrecord.interchange.rllib_files.columns.column_types import TypePlan
from rlrecord.interchange.rllib_files.parsing.problems import Problems
from rlrecord.interchange.rllib_files.parsing.reading import read_source_records

#: `JsonWriter` names its files after their worker, and the new API stack's recorder its folders.
_WRITER = re.compile(r"(?P<folder>.*)/(?:output-[^/]*_worker-(?P<old>\d+)_\d+\.[^/]*|run-(?P<new>[^/-]+)-\d+/[^/]*)")
_TASKS_PER_CPU = 4


def series_of(file: SourceFile) -> FileSeries:
    """The same for files that may continue each other: those of one worker, or else those of one folder."""
    match = _WRITER.fullmatch(str(file.location))
    return match.groups() if match else (str(file.location.parent),)


def by_series(files: list[SourceFile]) -> list[list[SourceFile]]:
    grouped: dict[FileSeries, list[SourceFile]] = {}
    for file in files:
        grouped.setdefault(series_of(file), []).append(file)
    return list(grouped.values())


def divide(files: list[SourceFile], cpus: int, max_line_bytes: int) -> list[list[SourceFile]]:
    """The files of each task. A series stays together and in order, unless its files hold `t` themselves."""
    task_bytes = sum(file.size for file in files) / (cpus * _TASKS_PER_CPU)
    task_files: list[list[SourceFile]] = []
    for series in by_series(files):
        may_cut = len(series) > 1 and _has_t(series[0], max_line_bytes)
        task_files.append([])
        size = 0
        for file in series:
            if may_cut and task_files[-1] and size >= task_bytes:
                task_files.append([])
                size = 0
            task_files[-1].append(file)
            size += file.size
    return task_files


def _has_t(file: SourceFile, max_line_bytes: int) -> bool:
    records = read_source_records(file, TypePlan(), Problems(skip_bad=True), max_line_bytes, lambda _: None)
    with contextlib.closing(records):
        first = next(records, None)
    return first is not None and all(("t",) in steps.leaves for steps in first.record.policies.values())
