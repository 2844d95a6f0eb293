"""Dividing files among tasks without cutting a trajectory whose steps still have to be counted."""

import contextlib
import re

from rlrecord.conversion.column_types import Plan
from rlrecord.conversion.files import SourceFile
from rlrecord.conversion.reading import Problems, read_records

#: `JsonWriter` names its files after their worker, and the new API stack's recorder its folders.
_WRITER = re.compile(r"(?P<folder>.*)/(?:output-[^/]*_worker-(?P<old>\d+)_\d+\.[^/]*|run-(?P<new>[^/-]+)-\d+/[^/]*)")
_TASKS_PER_CPU = 4


def divide(files: list[SourceFile], cpus: int, max_line_bytes: int) -> list[list[SourceFile]]:
    """Files that may continue each other stay together and in order, unless they hold `t` themselves."""
    streams: dict[tuple[str | None, ...], list[SourceFile]] = {}
    for file in files:
        match = _WRITER.fullmatch(str(file.location))
        streams.setdefault(match.groups() if match else (str(file.location.parent),), []).append(file)
    share_bytes = sum(file.size for file in files) / (cpus * _TASKS_PER_CPU)
    shares: list[list[SourceFile]] = []
    for stream in streams.values():
        may_cut = len(stream) > 1 and _has_t(stream[0], max_line_bytes)
        shares.append([])
        size = 0
        for file in stream:
            if may_cut and shares[-1] and size >= share_bytes:
                shares.append([])
                size = 0
            shares[-1].append(file)
            size += file.size
    return shares


def _has_t(file: SourceFile, max_line_bytes: int) -> bool:
    records = read_records(file, Plan(), Problems(skip_bad=True), max_line_bytes, lambda _: None)
    with contextlib.closing(records):
        first = next(records, None)
    return first is not None and all(("t",) in steps.leaves for steps in first.record.policies.values())
